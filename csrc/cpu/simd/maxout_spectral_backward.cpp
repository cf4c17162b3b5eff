// The spectral form of the backward pass, with one tile in each vector lane. A unit's gradient is
// its channel's where the unit is the argmax, and zero elsewhere. Its spectrum is multiplied by the
// weights' spectra and summed over the units for the input gradient, and by the input's spectra
// and summed over the tiles for the weight gradient. Both sums are the conjugates of the required
// spectra, so their inverse transforms are read backwards.
#include "cpu/simd/complex_sums.h"
#include "cpu/simd/maxout.h"
#include "cpu/simd/plane_transforms.h"

namespace maxmorph::MAXMORPH_ISA {
namespace {

constexpr int N = kSpectralBackwardSize;
using Transforms = PlaneTransforms<N>;
using Column = Transforms::Column;
constexpr int kColumns = Transforms::kColumns;
using Spectrum = Column[kColumns];
constexpr Size kSpectrumSize = sizeof(Spectrum) / sizeof(Complex);

struct Workspace {
  union {
    Complex pixels[N / 2 * N];
    Floats gradient[N][N];
  };
  Ints indices[N][N];
  // One group of units. Lanes are tiles, and after transpose_frequency they are units.
  Spectrum gradients[kLanes];
  // The spectra that get_spectra locates follow.
};

struct Spectra {
  Spectrum* input;           // [input channel]
  Spectrum* input_gradient;  // [gradient channel]
  Spectrum* weight_sums;     // [group of units][input channel]; lanes are units
  Floats* bias_sums;         // [group of units]
};

int count_groups(const SpectralBackwardLayer& layer) {
  return (layer.output_channels * layer.unit_count + kLanes - 1) / kLanes;
}

Size get_workspace_bytes(const SpectralBackwardLayer& layer) {
  const Size group_count = count_groups(layer);
  return sizeof(Workspace) + group_count * sizeof(Floats) +
         ((group_count + 1) * layer.input_channels + layer.gradient_channels) * sizeof(Spectrum);
}

Spectra get_spectra(const SpectralBackwardLayer& layer, Workspace& work) {
  Spectrum* input = reinterpret_cast<Spectrum*>(&work + 1);
  Spectrum* input_gradient = input + layer.input_channels;
  Spectrum* weight_sums = input_gradient + layer.gradient_channels;
  return {input, input_gradient, weight_sums,
          reinterpret_cast<Floats*>(weight_sums + count_groups(layer) * layer.input_channels)};
}

// Calls store_element(y, x, vector) for a rectangle, at least four wide, of each lane's plane.
template <class GetPlane, class StoreElement>
MAXMORPH_INLINE inline void gather_plane(GetPlane get_plane, Size pitch, int height, int width,
                                         StoreElement store_element) {
  const float* planes[kLanes];
  MAXMORPH_UNROLL for (int lane = 0; lane < kLanes; ++lane) planes[lane] = get_plane(lane);
  for (int y = 0; y < height; ++y) {
    for (int next = 0; next < width; next += 4) {
      const int x = min(next, width - 4);  // the last block may overlap its predecessor
      const Size offset = y * pitch + x;
      Floats block[4];
      load_transposed([&](int lane) MAXMORPH_INLINE { return planes[lane] + offset; }, block);
      MAXMORPH_UNROLL for (int i = 0; i < 4; ++i) store_element(y, x + i, block[i]);
    }
  }
}

// An address in the first row of each tile, from which to prefetch a column of cache lines.
struct PrefetchRows {
  const float* rows[kLanes];
  Size pitch;  // 0 for no prefetch
};

// Writes the spectrum of one unit's gradient, from its channel's in work.gradient and work.indices.
// The gradient is zero from row and column `Side` on.
template <int Side>
__attribute__((noinline)) void transform_unit_gradient(Workspace& work, int unit,
                                                       const PrefetchRows& prefetch,
                                                       Spectrum& spectrum) {
  Transforms::transform_rows_20(
      [&](int y, int x) MAXMORPH_INLINE {
        if (x == 0 && prefetch.pitch) {
          MAXMORPH_UNROLL for (const float* row : prefetch.rows)
              __builtin_prefetch(row + y * prefetch.pitch);
        }
        if (x >= Side) return Floats{};
        return Floats(Ints(work.gradient[y][x]) & (work.indices[y][x] == unit));
      },
      Side, spectrum, 1);
  for (int u = 0; u < N / 2; ++u) {
    Complex* column = spectrum[u];
    compute_complex_fft<N>(
        [&](int y) MAXMORPH_INLINE { return y < Side ? load_complex(column[y]) : Complex{}; },
        [&](int v, Complex z) MAXMORPH_INLINE { store_complex(column[v], z); });
  }
  Transforms::split_real_columns(spectrum[0], spectrum[N / 2]);
}

// One column of spectra. At each frequency, each channel's sum gets the terms
// (lane j of the channel's scalars) * (vector j), for j below `term_count`.
struct ColumnProduct {
  const float* scalars;
  Complex* vectors;
  Complex* sums;
  int channel_count, term_count, frequency_count;
  bool is_first;  // assigns the sums instead of adding to them
};

// Exchanges the lanes with the spectra at one frequency.
MAXMORPH_INLINE inline void transpose_frequency(Complex* first) {
  MAXMORPH_UNROLL for (int part = 0; part < 2; ++part) {
    Floats* vectors = &first->re + part;
    Floats block[kLanes];
    MAXMORPH_UNROLL for (int i = 0; i < kLanes; ++i) block[i] = vectors[2 * i * kSpectrumSize];
    transpose(block);
    MAXMORPH_UNROLL for (int i = 0; i < kLanes; ++i) vectors[2 * i * kSpectrumSize] = block[i];
  }
}

// For the input gradient, the scalars are weights, in the layout [v][channel]. For the weight
// gradient, they are the input's spectra, and the vectors are conjugated; the first block also
// transposes the vectors, whose shuffles then overlap with its multiply-adds.
template <int Channels, bool IsWeightGradient>
__attribute__((noinline)) void add_block_products(const ColumnProduct& product,
                                                  Size first_channel) {
  constexpr int kStride = (IsWeightGradient ? kSpectrumSize : 1) * 2 * kLanes;
  const float* scalars = product.scalars + first_channel * kStride;
  const Size scalar_step = (IsWeightGradient ? 1 : product.channel_count) * 2 * kLanes;
  Complex* vectors = product.vectors;
  Complex* sums = product.sums + first_channel * kSpectrumSize;
  const Complex* const end = sums + product.frequency_count;
  const Size term_count = product.term_count;
  const bool is_first = product.is_first, transposes = IsWeightGradient && first_channel == 0;
  if (transposes) transpose_frequency(vectors);
  for (; sums != end; ++sums, ++vectors, scalars += scalar_step) {
    if (transposes && sums + 1 != end) transpose_frequency(vectors + 1);
    ComplexSums<Channels, IsWeightGradient> block;
    block.template add_terms<true, kStride>(scalars, vectors);
    const Complex* vector = vectors;
    for (const float* lane = scalars; ++lane != scalars + term_count;) {
      block.template add_terms<false, kStride>(lane, vector += kSpectrumSize);
    }
    if (is_first) {
      MAXMORPH_UNROLL for (int i = 0; i < Channels; ++i)
          store_complex(sums[i * kSpectrumSize], block.get_sum(i));
    } else {
      MAXMORPH_UNROLL for (int i = 0; i < Channels; ++i) {
        Complex& sum = sums[i * kSpectrumSize];
        store_complex(sum, load_complex(sum) + block.get_sum(i));
      }
    }
  }
}

template <bool IsWeightGradient>
void add_products(const ColumnProduct& product) {
  // The channels whose sums fit in 16 registers together.
  constexpr int kMaxChannels = 6;
  int block_count = (product.channel_count + kMaxChannels - 1) / kMaxChannels;
  // Channels are divided evenly, since a block of one or two cannot saturate the multipliers.
  for (int first = 0, count; block_count; first += count, --block_count) {
    count = (product.channel_count - first) / block_count;
    dispatch_constant<kMaxChannels>(count, [&](auto channels) MAXMORPH_INLINE {
      add_block_products<channels, IsWeightGradient>(product, first);
    });
  }
}

// Transforms the columns of a spectrum back in place. It must have scale_for_inverse's factors.
void invert_columns(Spectrum& spectrum) {
  Transforms::merge_real_columns(spectrum[0], spectrum[N / 2]);
  for (int u = 0; u < N / 2; ++u) Transforms::transform_sequence(spectrum[u], spectrum[u]);
}

// After invert_columns, writes row `y` of the plane whose spectrum is the conjugate.
__attribute__((noinline)) void invert_row(const Spectrum& spectrum, int y, Floats* row) {
  const Complex* input = *spectrum + (y ? N - y : 0);
  compute_real_fft<N>([&](int u) MAXMORPH_INLINE { return load_complex(input[u * (N + 1)]); },
                      [&](int x, Floats value) MAXMORPH_INLINE { row[(N - x) % N] = value; });
}

class GradientBatch {
 public:
  GradientBatch(const SpectralBackwardLayer& layer, const GradientTile* tiles, int tile_count,
                Workspace& work)
      : layer_(layer), tiles_(tiles), tile_count_(tile_count), work_(work) {
    for (int lane = 0; lane < kLanes; ++lane) {
      first_rows_[lane] = lane < tile_count ? tiles[lane].first_row : N;
      first_columns_[lane] = get_tile(lane).first_column;
    }
  }

  void add_gradients(bool is_first) const {
    const Spectra spectra = get_spectra(layer_, work_);
    for (int channel = 0; channel < layer_.input_channels; ++channel) {
      gather_input(channel);
      Transforms::transform_plane(work_.pixels, N, nullptr, spectra.input[channel]);
    }
    __builtin_memset(work_.gradient, 0, sizeof work_.gradient);
    constexpr int kUsualSide = Transforms::kMinOutputs;
    const auto transform_gradient = N - min(layer_.height, layer_.width) < kUsualSide
                                        ? transform_unit_gradient<kUsualSide>
                                        : transform_unit_gradient<N>;
    const int total_units = layer_.output_channels * layer_.unit_count;
    // The results of lanes without a unit are not used, but subnormal numbers would be slow.
    if (is_first && total_units < kLanes)
      __builtin_memset(work_.gradients, 0, sizeof work_.gradients);
    for (int group = 0, channel = 0, unit = 0; group * kLanes < total_units; ++group) {
      const int count = min(kLanes, total_units - group * kLanes);
      for (int i = 0; i < count; ++i) {
        if (unit == 0) gather_output_gradient(channel++);
        transform_gradient(work_, unit, plan_prefetch(channel, unit), work_.gradients[i]);
        if (++unit == layer_.unit_count) unit = 0;
      }
      multiply_group(spectra, group, count, is_first);
    }
    for (int channel = 0; channel < layer_.gradient_channels; ++channel) {
      add_input_gradient(channel, spectra.input_gradient[channel]);
    }
  }

 private:
  // Lanes without a tile repeat the last one, and have a gradient of zero.
  const GradientTile& get_tile(int lane) const { return tiles_[min(lane, tile_count_ - 1)]; }

  // The next channel's gradient and indices arrive during this channel's first two transforms.
  PrefetchRows plan_prefetch(int next_channel, int unit) const {
    PrefetchRows prefetch;
    prefetch.pitch = 0;
    if (next_channel == layer_.output_channels || unit > 1) return prefetch;
    const PlaneStrides strides = unit ? layer_.output_gradient : layer_.indices;
    for (int lane = 0; lane < kLanes; ++lane) {
      const GradientTile& tile = get_tile(lane);
      prefetch.rows[lane] =
          (unit ? tile.output_gradient : reinterpret_cast<const float*>(tile.argmax_indices)) +
          next_channel * strides.channel + N - layer_.width;
    }
    prefetch.pitch = strides.row;
    return prefetch;
  }

  __attribute__((noinline)) void gather_input(int channel) const {
    Complex* pixels = work_.pixels;
    gather_plane([&](int lane) { return get_tile(lane).input + channel * layer_.input.channel; },
                 layer_.input.row, N, N,
                 [=](int y, int x, Floats value) { get_pixel_row(pixels, N, y)[2 * x] = value; });
  }

  __attribute__((noinline)) void gather_output_gradient(int channel) const {
    const int height = N - layer_.height + 1, width = N - layer_.width + 1;
    Workspace& work = work_;
    gather_plane(
        [&](int lane) {
          return get_tile(lane).output_gradient + channel * layer_.output_gradient.channel;
        },
        layer_.output_gradient.row, height, width,
        [&](int y, int x, Floats value) { work.gradient[y][x] = value; });
    gather_plane(
        [&](int lane) {
          return reinterpret_cast<const float*>(get_tile(lane).argmax_indices) +
                 channel * layer_.indices.channel;
        },
        layer_.indices.row, height, width,
        [&](int y, int x, Floats value) { work.indices[y][x] = Ints(value); });
    if (!get_lane_mask(first_rows_ | first_columns_)) return;
    // An index of -1 selects no unit.
    for (int y = 0; y < height; ++y) {
      for (int x = 0; x < width; ++x)
        work.indices[y][x] |= (y < first_rows_) | (x < first_columns_);
    }
  }

  void multiply_group(const Spectra& spectra, int group, int unit_count, bool is_first) const {
    const int input_channels = layer_.input_channels, gradient_channels = layer_.gradient_channels;
    Spectrum* gradients = work_.gradients;
    for (int u = 0; u < kColumns; ++u) {
      const int frequency_count = Transforms::count_frequencies(u);
      const float* weights =
          layer_.weight_spectra + Size{group * kColumns + u} * N * gradient_channels * 2 * kLanes;
      add_products<false>({weights, gradients[0][u], spectra.input_gradient[0][u],
                           gradient_channels, unit_count, frequency_count, group == 0});
      add_products<true>({reinterpret_cast<const float*>(spectra.input[0][u]), gradients[0][u],
                          spectra.weight_sums[group * input_channels][u], input_channels,
                          tile_count_, frequency_count, is_first});
    }
    Floats sum = is_first ? Floats{} : spectra.bias_sums[group];
    for (int tile = 0; tile < tile_count_; ++tile) sum += gradients[tile][0][0].re;
    spectra.bias_sums[group] = sum;
  }

  __attribute__((noinline)) void add_input_gradient(int channel, Spectrum& spectrum) const {
    using Quad = float __attribute__((vector_size(16), aligned(4), may_alias));
    invert_columns(spectrum);
    float* planes[kLanes];
    MAXMORPH_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
      planes[lane] = get_tile(lane).input_gradient + channel * layer_.input_gradient.channel;
    }
    const Size pitch = layer_.input_gradient.row;
    for (int y = 0; y < N; ++y) {
      Floats row[N];
      invert_row(spectrum, y, row);
      for (int x = 0; x < N; x += 4) {
        Floats block[4] = {row[x], row[x + 1], row[x + 2], row[x + 3]};
        transpose_quads(block);
        MAXMORPH_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
          const Floats values = block[lane % 4];
          const int first = lane / 4 * 4;
          *reinterpret_cast<Quad*>(planes[lane] + y * pitch + x) +=
              Quad{values[first], values[first + 1], values[first + 2], values[first + 3]};
        }
      }
    }
  }

  const SpectralBackwardLayer& layer_;
  const GradientTile* tiles_;
  int tile_count_;
  Workspace& work_;
  Ints first_rows_{}, first_columns_{};
};

void add_tile_gradients(const SpectralBackwardLayer& layer, const GradientTile* tiles,
                        int tile_count, bool is_first, void* workspace) {
  GradientBatch(layer, tiles, tile_count, *static_cast<Workspace*>(workspace))
      .add_gradients(is_first);
}

void write_parameter_gradients(const SpectralBackwardLayer& layer, void* workspace, float* target) {
  const Spectra spectra = get_spectra(layer, *static_cast<Workspace*>(workspace));
  Spectrum* spectrum = spectra.weight_sums;
  for (int group = 0; group < count_groups(layer); ++group) {
    for (int channel = 0; channel < layer.input_channels; ++channel, ++spectrum) {
      for (int u = 0; u < kColumns; u += N / 2) {
        Complex* column = (*spectrum)[u];
        for (int v = 0; v <= N / 2; ++v) {
          store_complex(column[v], Transforms::scale_for_inverse(load_complex(column[v]), u));
        }
      }
      invert_columns(*spectrum);
      for (int y = 0; y < layer.height; ++y) {
        Floats row[N];
        invert_row(*spectrum, y, row);
        for (int x = 0; x < layer.width; ++x, target += kLanes)
          store(target, Transforms::kProductScale * row[x]);
      }
    }
    store(target, spectra.bias_sums[group]);
    target += kLanes;
  }
}

}  // namespace

constinit const SpectralBackwardKernels spectral_backward_kernels{
    .get_workspace_bytes = get_workspace_bytes,
    .add_tile_gradients = add_tile_gradients,
    .write_parameter_gradients = write_parameter_gradients,
};

}  // namespace maxmorph::MAXMORPH_ISA
