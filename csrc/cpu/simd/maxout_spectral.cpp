// The spectral form of maxout, by overlap-save. Each input channel of a tile is transformed once.
// A unit then costs one product for each input channel and one inverse transform, whose last
// butterflies update the running maximum.
#include "cpu/simd/complex_sums.h"
#include "cpu/simd/maxout.h"
#include "cpu/simd/maxout_tile_batch.h"
#include "cpu/simd/plane_transforms.h"

namespace maxmorph::MAXMORPH_ISA {
namespace {

// Units that share one pass over the input spectrum.
constexpr int kBatchUnits = 8;
// Units whose sums over the input channels fit in registers together.
constexpr int kBlockUnits = kLanes >= 16 ? 8 : 4;
// AMD's processors and recent Intel ones add on ports that cannot multiply, but Intel's AVX-512 has
// no such ports.
constexpr bool kUsesKaratsuba = kLanes == 8;

// Lanes are tiles in the input's spectrum, which is [horizontal frequency u][input channel]
// [vertical frequency v], and units in the weights' spectra, which are [u][v][input channel].
template <int N>
struct Spectral {
  using Transforms = PlaneTransforms<N>;
  using Column = typename Transforms::Column;
  static constexpr int kColumns = Transforms::kColumns, kMinOutputs = Transforms::kMinOutputs;
  // With one input channel there is no sum, so products go straight into the butterflies. That is
  // not compiled for the size that only multi-channel layers use.
  static constexpr bool kFusesProducts = N != 20;
  // Comparing the rows of several units after their transforms saves loads and stores of indices.
  // In the sizes for one channel it would change which products the compiler fuses.
  static constexpr bool kDefersArgmax = N == 20;

  struct Workspace {
    Ints zero_windows[N][N];
    union {
      struct {
        Complex pixels[N / 2 * N];
        Ints magnitudes[N][N];
        Column row_spectra[N / 2], weight_spectrum[kColumns];
      } forward;
      struct {
        Floats maximum[N][N];
        Ints argmax[N][N];
        Floats rows[kBatchUnits][N];  // one row of each response
        // [unit][u][y]: transformed back vertically, but not yet horizontally.
        Column responses[kBatchUnits][kColumns];
      } inverse;
    };
    // The input's spectrum follows.
  };

  static void transform_plane(Workspace& work, int height, Column* spectrum, int step) {
    Transforms::transform_plane(work.forward.pixels, height, work.forward.row_spectra, spectrum,
                                step);
  }

  static void transform_weights(const PackedLayer& layer, int group, float* spectra,
                                float* workspace) {
    Workspace& work = *reinterpret_cast<Workspace*>(workspace);
    const int channel_count = layer.input_channels, unit_count = layer.unit_count;
    const int first_unit = group * kLanes;
    const int lane_count = min(kLanes, layer.output_channels * unit_count - first_unit);
    const bool is_contiguous = first_unit % unit_count + kLanes <= unit_count;
    const Size plane_size = Size{layer.height} * layer.width * unit_count;
    constexpr float kScale = Transforms::kProductScale;
    Complex* taps = work.forward.pixels;
    __builtin_memset(taps, 0, (layer.height + 1) / 2 * N * sizeof *taps);
    Complex* const group_spectra =
        reinterpret_cast<Complex*>(spectra) + Size{group} * kColumns * N * channel_count;
    for (int channel = 0; channel < channel_count; ++channel) {
      for (int lane = 0; lane < (is_contiguous ? 1 : lane_count); ++lane) {
        const int unit = first_unit + lane;
        const float* weight = layer.weights + unit % unit_count +
                              (unit / unit_count * channel_count + channel) * plane_size;
        for (int y = 0; y < layer.height; ++y) {
          Floats* row = &taps[y / 2 * N].re + y % 2;
          for (int x = 0; x < layer.width; ++x, weight += unit_count) {
            if (is_contiguous) {
              row[2 * x] = load(weight) * kScale;
            } else {
              reinterpret_cast<float*>(row + 2 * x)[lane] = *weight * kScale;
            }
          }
        }
      }
      transform_plane(work, layer.height, work.forward.weight_spectrum, 1);
      Complex* target = group_spectra + channel;
      for (int u = 0; u < kColumns; ++u) {
        for (int v = 0; v < N; ++v, target += channel_count) {
          const Complex z = load_complex(work.forward.weight_spectrum[u][v]);
          store_complex(*target, Transforms::scale_for_inverse(z, u));
        }
      }
    }
  }

  // Returns column `u` of a unit's spectrum, which is one lane of its group's.
  MAXMORPH_INLINE static const float* get_weights(const SpectralLayer& layer, unsigned unit,
                                                  int u) {
    const Size column_floats = Size{N} * layer.packed.input_channels * 2 * kLanes;
    return layer.spectra + (unit / kLanes * kColumns + u) * column_floats + unit % kLanes;
  }

  // Writes the first `height` elements of the transform of get_product(v).
  template <class GetProduct>
  MAXMORPH_INLINE static void invert_column(GetProduct get_product, Complex* response, int height) {
    compute_complex_fft<N>(get_product, [&](int y, Complex z) MAXMORPH_INLINE {
      if (y < kMinOutputs || y < height) response[y] = z;
    });
  }

  MAXMORPH_INLINE static Complex multiply(const float* weights, const Complex* input, int v) {
    const float re = weights[2 * v * kLanes], im = weights[(2 * v + 1) * kLanes];
    const Complex z = input[v];
    const Floats cross = re * z.im;  // first, so that this is the product that fuses
    return {re * z.re + im * z.im, im * z.re - cross};
  }

  // The first and the last column have real transforms, so they share one complex transform.
  __attribute__((noinline)) static void invert_real_columns(const Column* input, const float* first,
                                                            const float* last, float bias,
                                                            Complex* response, int height) {
    const auto get_product = [&](int v) MAXMORPH_INLINE {
      Complex z = multiply(first, input[0], v) + multiply(last, input[N / 2], v);
      if (v == 0) z.re += bias;
      return z;
    };
    invert_column(get_product, response, height);
  }

  __attribute__((noinline)) static void invert_complex_column(const Complex* input,
                                                              const float* weights,
                                                              Complex* response, int height) {
    invert_column([&](int v) MAXMORPH_INLINE { return multiply(weights, input, v); }, response,
                  height);
  }

  // Fills the responses of `count` units of a layer with one input channel.
  static void invert_products(const SpectralLayer& layer, const Column* input, int first_unit,
                              int count, Workspace& work) {
    const int height = N - layer.packed.height + 1;
    for (int i = 0, unit = first_unit; i < count; ++i, ++unit) {
      invert_real_columns(input, get_weights(layer, unit, 0), get_weights(layer, unit, N / 2),
                          layer.packed.bias[unit], work.inverse.responses[i][0], height);
    }
    for (int u = 1; u < N / 2; ++u) {
      for (int i = 0; i < count; ++i) {
        invert_complex_column(input[u], get_weights(layer, first_unit + i, u),
                              work.inverse.responses[i][u], height);
      }
    }
  }

  // Sums the products over the input channels, for one column of kBlockUnits units.
  __attribute__((noinline)) static void sum_products(const Column* input, const float* weights,
                                                     int channel_count, int frequency_count,
                                                     Column* sums) {
    for (int v = 0; v < frequency_count; ++v) {
      ComplexSums<kBlockUnits, true, kUsesKaratsuba> block;
      const Complex* pixel = *input + v;
      const float* const end = weights + 2 * kLanes * channel_count;
      block.add_terms<true>(weights, pixel);
      while ((weights += 2 * kLanes) != end) block.add_terms<false>(weights, pixel += N + 1);
      MAXMORPH_UNROLL for (int i = 0; i < kBlockUnits; ++i) {
        store_complex(sums[i * kColumns][v], block.get_sum(i));
      }
    }
  }

  // Fills the responses of `count` units of a layer with any number of input channels.
  static void invert_sums(const SpectralLayer& layer, const Column* input, int first_unit,
                          int count, Workspace& work) {
    const int channel_count = layer.packed.input_channels, height = N - layer.packed.height + 1;
    auto& responses = work.inverse.responses;
    for (int u = 0; u < kColumns; ++u) {
      const int frequency_count = Transforms::count_frequencies(u);
      for (int block = 0; block < count; block += kBlockUnits) {
        sum_products(input + u * channel_count, get_weights(layer, first_unit + block, u),
                     channel_count, frequency_count, &responses[block][u]);
        for (int i = block; frequency_count == N && i < min(count, block + kBlockUnits); ++i) {
          Transforms::transform_sequence(responses[i][u], responses[i][u], height);
        }
      }
    }
    for (int i = 0; i < count; ++i) {
      Complex* first = responses[i][0];
      Transforms::merge_real_columns(first, responses[i][N / 2]);
      first[0].re += layer.packed.bias[first_unit + i];
      Transforms::transform_sequence(first, first, height);
    }
  }

  // Transforms one row of a response, and merges it into the running maximum.
  template <bool WithIndices>
  __attribute__((noinline)) static void update_row(const Complex* response, int unit, int width,
                                                   Floats* maximum, Ints* argmax) {
    compute_real_fft<N>([&](int u) MAXMORPH_INLINE { return load_complex(response[u * (N + 1)]); },
                        [&](int x, Floats value) MAXMORPH_INLINE {
                          if (x >= kMinOutputs && x >= width) return;
                          if constexpr (WithIndices) {
                            argmax[x] = value > maximum[x] ? splat(unit) : argmax[x];
                          }
                          maximum[x] = max(value, maximum[x]);
                        });
  }

  __attribute__((noinline)) static void store_row(const Complex* response, Floats* row) {
    compute_real_fft<N>([&](int u) MAXMORPH_INLINE { return load_complex(response[u * (N + 1)]); },
                        [&](int x, Floats value) MAXMORPH_INLINE { row[x] = value; });
  }

  // Merges one row of each of `count` units into the running maximum and its indices.
  static void update_argmax(const Floats* rows, int first_unit, int count, int width,
                            Floats* maximum, Ints* argmax) {
    constexpr int kStep = 4;
    for (int x = 0; x < width; x += kStep) {
      Floats values[kStep];
      Ints indices[kStep], unit = splat(first_unit);
      MAXMORPH_UNROLL for (int i = 0; i < kStep; ++i) {
        values[i] = first_unit ? maximum[x + i] : splat(-kInfinity);
        indices[i] = first_unit ? argmax[x + i] : Ints{};
      }
      for (const Floats* row = rows + x; row < rows + count * N; row += N, unit += 1) {
        MAXMORPH_UNROLL for (int i = 0; i < kStep; ++i) {
          indices[i] = max(indices[i], (row[i] > values[i]) & unit);
          values[i] = max(row[i], values[i]);
        }
      }
      MAXMORPH_UNROLL for (int i = 0; i < kStep; ++i) maximum[x + i] = values[i],
                                                                  argmax[x + i] = indices[i];
    }
  }

  // Merges `count` responses, which are units of one channel, into its running maximum.
  static void merge_units(const PackedLayer& layer, const TileBatch& batch, bool with_indices,
                          int channel, int first_unit, int count,
                          const Column (*responses)[kColumns], Workspace& work) {
    const int height = N - layer.height + 1, width = N - layer.width + 1;
    auto& maximum = work.inverse.maximum;
    auto& argmax = work.inverse.argmax;
    if constexpr (kDefersArgmax) {
      if (with_indices) {
        auto& rows = work.inverse.rows;
        for (int y = 0; y < height; ++y) {
          if (first_unit + count == layer.unit_count) batch.prefetch_output_row(channel, y);
          for (int i = 0; i < count; ++i) store_row(*responses[i] + y, rows[i]);
          update_argmax(*rows, first_unit, count, width, maximum[y], argmax[y]);
        }
        return;
      }
    }
    const auto update = with_indices ? update_row<!kDefersArgmax> : update_row<false>;
    for (int i = 0, unit = first_unit; i < count; ++i, ++unit) {
      for (int y = 0; y < height; ++y) {
        if (unit + 1 == layer.unit_count) batch.prefetch_output_row(channel, y);
        for (int x = 0; unit == 0 && x < width; ++x) maximum[y][x] = splat(-kInfinity);
        update(*responses[i] + y, unit, width, maximum[y], argmax[y]);
      }
    }
  }

  static std::uint32_t filter_tiles(const SpectralLayer& spectral, const TileLayout& layout,
                                    const Tile* tiles, int tile_count, float* workspace) {
    const PackedLayer& layer = spectral.packed;
    Workspace& work = *reinterpret_cast<Workspace*>(workspace);
    auto& [maximum, argmax, rows, responses] = work.inverse;
    Column* input = reinterpret_cast<Column*>(&work + 1);
    TileBatch batch(spectral, layout, tiles, tile_count, N, *work.zero_windows);
    const int channel_count = layer.input_channels;

    // Each transform is deferred until the next read, so that the checks can cancel the last one.
    for (int channel = 0; channel < channel_count; ++channel) {
      if (channel) transform_plane(work, N, input + channel - 1, channel_count);
      batch.gather_channel(channel, work.forward.pixels);
    }
    const std::uint32_t rejected =
        batch.reject_tiles(work.forward.pixels, *work.forward.magnitudes);
    if (!batch.needs_transforms()) {
      for (int channel = 0; channel < layer.output_channels; ++channel) {
        batch.scatter_channel(channel, *maximum, *argmax);
      }
      return rejected;
    }
    transform_plane(work, N, input + channel_count - 1, channel_count);

    const int total_units = layer.output_channels * layer.unit_count;
    auto invert = invert_sums;
    if constexpr (kFusesProducts) invert = channel_count == 1 ? invert_products : invert_sums;
    for (int first = 0, channel = 0, unit = 0; first < total_units; first += kBatchUnits) {
      const int count = min(kBatchUnits, total_units - first);
      invert(spectral, input, first, count, work);
      // A batch can span several output channels, and a channel several batches.
      for (int i = 0; i < count;) {
        const int run = min(count - i, layer.unit_count - unit);
        merge_units(layer, batch, tiles->argmax_indices, channel, unit, run, responses + i, work);
        i += run, unit += run;
        if (unit < layer.unit_count) continue;
        batch.scatter_channel(channel++, *maximum, *argmax);
        unit = 0;
      }
    }
    return rejected;
  }

  static constexpr SpectralKernel kKernel{
      .size = N,
      .spectrum_floats = N * kColumns * sizeof(Complex) / sizeof(float),
      .workspace_floats = sizeof(Workspace) / sizeof(float),
      .channel_floats = kColumns * sizeof(Column) / sizeof(float),
      .transform_weights = transform_weights,
      .filter_tiles = filter_tiles};
};

}  // namespace

constinit const SpectralKernel spectral_kernels[] = {Spectral<16>::kKernel, Spectral<20>::kKernel,
                                                     Spectral<32>::kKernel, Spectral<64>::kKernel};

}  // namespace maxmorph::MAXMORPH_ISA
