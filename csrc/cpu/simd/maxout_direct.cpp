// The direct form of maxout: lanes are adjacent pixels, and the sums of a block of rows by units
// stay in registers.
#include "cpu/simd/maxout.h"
#include "cpu/simd/simd.h"

namespace maxmorph::MAXMORPH_ISA {
namespace {

template <int Rows, bool WithIndices>
struct RunningArgmax {
  Floats value[Rows];
  Ints unit[Rows];

  // The first NaN is the maximum, as in numpy.argmax.
  MAXMORPH_INLINE void update(int row, Floats response, int response_unit) {
    const Floats maximum = value[row];
    value[row] = select_extremum_or_nan<false>(response, maximum);
    if constexpr (WithIndices) {
      const Ints replacement = maximum == maximum ? splat(response_unit) : unit[row];
      unit[row] = response <= maximum ? unit[row] : replacement;
    }
  }
};

// Updates `argmax` with the responses of `Units` units, starting at `first_unit`.
template <int Units, int Rows, bool WithIndices>
MAXMORPH_INLINE inline void reduce_units(const PackedLayer& layer, const TileLayout& layout,
                                         int first_unit, const float* const (&rows)[Rows],
                                         RunningArgmax<Rows, WithIndices>& argmax) {
  Floats sums[Units][Rows];
  MAXMORPH_UNROLL for (int u = 0; u < Units; ++u) {
    MAXMORPH_UNROLL for (int r = 0; r < Rows; ++r) sums[u][r] = splat(layer.bias[first_unit + u]);
  }
  const float* weights = layer.weights + first_unit;
  // One loop over all taps: GCC moves the sums between registers around an inner loop.
  const Size* offset = layout.tap_offsets;
  const Size* const end = offset + layer.tap_count;
  do {
    Floats pixels[Rows];
    MAXMORPH_UNROLL for (int r = 0; r < Rows; ++r) {
      pixels[r] = Units > 1 ? load_to_register(rows[r] + *offset) : load(rows[r] + *offset);
    }
    MAXMORPH_UNROLL for (int u = 0; u < Units; ++u) {
      MAXMORPH_UNROLL for (int r = 0; r < Rows; ++r) sums[u][r] += weights[u] * pixels[r];
    }
    weights += layer.unit_count;
  } while (++offset != end);
  MAXMORPH_UNROLL for (int u = 0; u < Units; ++u) {
    MAXMORPH_UNROLL for (int r = 0; r < Rows; ++r) argmax.update(r, sums[u][r], first_unit + u);
  }
}

// The call keeps `argmax` in memory. With 16 registers GCC would spill the pixels instead.
template <int Units, int Rows, bool WithIndices>
__attribute__((noinline)) void reduce_units_out_of_line(const PackedLayer& layer,
                                                        const TileLayout& layout, int first_unit,
                                                        const float* const (&rows)[Rows],
                                                        RunningArgmax<Rows, WithIndices>& argmax) {
  reduce_units<Units>(layer, layout, first_unit, rows, argmax);
}

// A morphological layer, whose units are the pixels of the window. A height of -inf excludes its
// pixel, even an infinite or NaN one.
template <int Rows, bool WithIndices>
MAXMORPH_INLINE inline void reduce_pixels(const PackedLayer& layer, const TileLayout& layout,
                                          const float* const (&rows)[Rows],
                                          RunningArgmax<Rows, WithIndices>& argmax) {
  int first = 0;
  while (first + 1 < layer.unit_count && layer.bias[first] == -kInfinity) ++first;
  MAXMORPH_UNROLL for (int r = 0; r < Rows; ++r) argmax.unit[r] = splat(first);
  for (int unit = first; unit < layer.unit_count; ++unit) {
    if (layer.bias[unit] == -kInfinity) continue;
    const Size offset = layout.tap_offsets[unit];
    MAXMORPH_UNROLL for (int r = 0; r < Rows; ++r) {
      argmax.update(r, layer.sign * load(rows[r] + offset) + layer.bias[unit], unit);
    }
  }
}

// Computes the first output channel. MaxUnits is 0 for a morphological layer.
template <int Rows, int MaxUnits, bool WithIndices>
__attribute__((noinline)) void filter_blocks(const PackedLayer layer, const TileLayout layout,
                                             const Tile tile) {
  // Units are divided evenly, since a block of one or two cannot saturate the multipliers.
  const int block_count = MaxUnits ? (layer.unit_count - 1) / max(MaxUnits, 1) + 1 : 1;
  const int min_units = layer.unit_count / block_count, remainder = layer.unit_count % block_count;
  for (int top = 0; top < tile.height; top += Rows) {
    for (int x = 0; x < tile.width; x += kLanes) {
      Size y[Rows];  // rows past the end repeat the last one
      const float* rows[Rows];
      RunningArgmax<Rows, WithIndices> argmax;
      MAXMORPH_UNROLL for (int r = 0; r < Rows; ++r) {
        y[r] = min(top + r, tile.height - 1);
        rows[r] = tile.input + y[r] * layout.input_pitch + x;
        argmax.value[r] = splat(-kInfinity);
        argmax.unit[r] = Ints{};
      }
      if constexpr (MaxUnits == 0) {
        reduce_pixels(layer, layout, rows, argmax);
      } else {
        for (int block = 0, first = 0, count; block < block_count; ++block, first += count) {
          count = min_units + (block < remainder);
          dispatch_constant<MaxUnits>(count, [&](auto units) MAXMORPH_INLINE {
            // Blocks of one unit have an instantiation of their own, with more rows.
            if constexpr (units == 1 && MaxUnits > 2) {
              return;
            } else if constexpr (kRegisters == 16 && MaxUnits > 2) {
              reduce_units_out_of_line<units>(layer, layout, first, rows, argmax);
            } else {
              reduce_units<units>(layer, layout, first, rows, argmax);
            }
          });
        }
      }
      MAXMORPH_UNROLL for (int r = 0; r < Rows; ++r) {
        // Adding zero turns -0.0 into 0.0.
        store_partial(tile.output + y[r] * layout.output_pitch + x,
                      argmax.value[r] * layer.sign + 0.0f, tile.width - x);
        if constexpr (WithIndices) {
          store_partial(tile.argmax_indices + y[r] * layout.index_pitch + x, Floats(argmax.unit[r]),
                        tile.width - x);
        }
      }
    }
  }
}

template <bool WithIndices>
void filter_channel(const PackedLayer& layer, const TileLayout& layout, const Tile& tile) {
  if (!layer.weights) return filter_blocks<4, 0, WithIndices>(layer, layout, tile);
  // With few units, more rows give the multipliers enough independent sums.
  if (layer.unit_count == 1) return filter_blocks<8, 1, WithIndices>(layer, layout, tile);
  if constexpr (kRegisters == 16) {
    if (layer.unit_count < 4) return filter_blocks<4, 2, WithIndices>(layer, layout, tile);
  }
  filter_blocks<kRegisters / 8, 6, WithIndices>(layer, layout, tile);
}

void filter_direct(const PackedLayer& layer, const TileLayout& layout, const Tile& tile) {
  const Size weight_count = layer.tap_count * layer.unit_count;
  for (int channel = 0; channel < layer.output_channels; ++channel) {
    PackedLayer channel_layer = layer;
    if (layer.weights) channel_layer.weights += channel * weight_count;
    channel_layer.bias += channel * layer.unit_count;
    Tile channel_tile = tile;
    channel_tile.output += channel * layout.output_channel_stride;
    if (tile.argmax_indices) {
      channel_tile.argmax_indices += channel * layout.index_channel_stride;
      filter_channel<true>(channel_layer, layout, channel_tile);
    } else {
      filter_channel<false>(channel_layer, layout, channel_tile);
    }
  }
}

void restore_known_pixels(const RestoreTile& tile) {
  const auto [image, missing, output, image_pitch, output_pitch, height, width] = tile;
  // A pixel is known if its flag is zero in a mask, or nonzero in the image.
  const float* flags = missing ? missing : image;
  const int inversion = missing ? -1 : 0;
  for (int y = 0; y < height; ++y) {
    const float *image_row = image + y * image_pitch, *flag_row = flags + y * image_pitch;
    float* output_row = output + y * output_pitch;
    if (width < kLanes) {
      for (int x = 0; x < width; ++x) {
        if ((flag_row[x] != 0) != (inversion != 0)) output_row[x] = image_row[x];
      }
      continue;
    }
    const auto restore_vector = [&](int x) MAXMORPH_INLINE {
      const Ints is_known = (load(flag_row + x) != 0) ^ inversion;
      return is_known ? load(image_row + x) : load(output_row + x);
    };
    // The last vector overlaps its predecessor. Loading it first avoids a store-forwarding stall.
    const Floats last = restore_vector(width - kLanes);
    for (int x = 0; x < width - kLanes; x += kLanes) store(output_row + x, restore_vector(x));
    store(output_row + width - kLanes, last);
  }
}

}  // namespace

extern constinit const MaxoutKernels maxout_kernels{
    .filter_direct = filter_direct,
    .spectral = spectral_kernels,
    .restore_known_pixels = restore_known_pixels,
    .backward = &backward_kernels,
    .spectral_backward = &spectral_backward_kernels,
};

}  // namespace maxmorph::MAXMORPH_ISA
