// The backward pass, which visits only the argmax unit of each output. Lanes lie along a window
// row, whose channels are interleaved.
#include "cpu/simd/maxout.h"
#include "cpu/simd/simd.h"

namespace maxmorph::MAXMORPH_ISA {
namespace {

// The registers that hold sums, in a part of the window of some rows by some vectors.
constexpr int kMaxSums = 14;

struct WindowPart {
  Size pixel_offset, weight_offset;
  int valid_floats;  // from the part's first lane to the end of the window row
};

Size get_unit_floats(const BackwardTile& tile) {
  const int vector_count = (tile.window_width * tile.input_channels + kLanes - 1) / kLanes;
  return Size{vector_count} * tile.window_height * kLanes;
}

// Calls body(rows, vectors, part), with compile-time constants, for parts that cover the window.
template <int MaxRows, class Body>
MAXMORPH_INLINE inline void for_each_part(const BackwardTile& tile, int row_step, int max_vectors,
                                          Body body) {
  const int height = tile.window_height, row_floats = tile.window_width * tile.input_channels;
  for (int x = 0, vector_count = max_vectors; x < row_floats; x += vector_count * kLanes) {
    while (vector_count > 1 &&
           (vector_count * row_step > kMaxSums || x + (vector_count - 1) * kLanes >= row_floats)) {
      vector_count /= 2;
    }
    for (int y = 0; y < height; y += row_step) {
      const WindowPart part{y * tile.pitch + x, Size{x} * height + y * kLanes, row_floats - x};
      dispatch_constant<MaxRows>(min(row_step, height - y), [&](auto rows) MAXMORPH_INLINE {
        constexpr int kRows = decltype(rows){};
        if (vector_count == 1) return body(rows, Constant<1>{}, part);
        if constexpr (2 * kRows <= kMaxSums) {
          if (vector_count == 2) return body(rows, Constant<2>{}, part);
        }
        if constexpr (4 * kRows <= kMaxSums) body(rows, Constant<4>{}, part);
      });
    }
  }
}

// The outputs of one channel, as one linked list for each unit. A node is the offset of an output
// in `gradients` and `next`; -1 ends a list.
struct UnitLists {
  const std::int32_t *heads, *next;
  const float* gradients;
};

// With the outputs grouped by unit, a unit's sums stay in registers.
template <int Rows, int Vectors>
__attribute__((noinline)) void add_to_weights(const BackwardTile& tile, const UnitLists lists,
                                              const float* pixels, float* sums, float* bias_sums) {
  const Size pitch = tile.pitch, channel_count = tile.input_channels;
  const Size height = tile.window_height, unit_floats = get_unit_floats(tile);
  for (int unit = 0; unit < tile.unit_count; ++unit, sums += unit_floats) {
    Size node = lists.heads[unit];
    if (node < 0) continue;
    Floats block[Vectors][Rows];
    MAXMORPH_UNROLL for (int v = 0; v < Vectors; ++v) {
      MAXMORPH_UNROLL for (int r = 0; r < Rows; ++r) {
        block[v][r] = load(sums + (v * height + r) * kLanes);
      }
    }
    Floats bias_sum = splat(bias_sums ? bias_sums[unit] : 0.0f);
    do {
      const Floats gradient = splat(lists.gradients[node]);
      const float* window = pixels + node * channel_count;
      node = lists.next[node];
      MAXMORPH_UNROLL for (int r = 0; r < Rows; ++r) {
        MAXMORPH_UNROLL for (int v = 0; v < Vectors; ++v) {
          block[v][r] += gradient * load(window + r * pitch + v * kLanes);
        }
      }
      bias_sum += gradient;
    } while (node >= 0);
    if (bias_sums) bias_sums[unit] = bias_sum[0];
    MAXMORPH_UNROLL for (int v = 0; v < Vectors; ++v) {
      MAXMORPH_UNROLL for (int r = 0; r < Rows; ++r) {
        store(sums + (v * height + r) * kLanes, block[v][r]);
      }
    }
  }
}

// Replaces the unit indices of some columns by links, in column-major order.
__attribute__((noinline)) void link_outputs(std::int32_t* indices, int pitch, int height,
                                            int first_column, int end_column, std::int32_t* heads) {
  for (int x = end_column - 1; x >= first_column; --x) {
    for (int node = (height - 1) * pitch + x; node >= 0; node -= pitch) {
      std::int32_t& head = heads[indices[node]];
      indices[node] = head;
      head = node;
    }
  }
}

struct GradientEntry {
  float gradient;
  std::int32_t unit;  // counted across output channels
};

// Writes entries[column][row][output channel].
void transpose_entries(const BackwardTile& tile, GradientEntry* entries, Size column_stride) {
  constexpr int kBlockEntries = kLanes / 2;
  const int row_count = tile.height * tile.output_channels;
  const int total_units = tile.output_channels * tile.unit_count;
  for (int x = 0; x < tile.width; x += kLanes) {
    for (int row = 0, first_unit = 0; row < row_count; row += kBlockEntries) {
      Floats block[kLanes];
      MAXMORPH_UNROLL for (int i = 0; i < kBlockEntries; ++i) {
        const Size offset = min(row + i, row_count - 1) * tile.output_channel_stride + x;
        block[2 * i] = load(tile.gradients + offset);
        block[2 * i + 1] =
            Floats(Ints(load(reinterpret_cast<float*>(tile.indices + offset))) + first_unit);
        first_unit += tile.unit_count;
        if (first_unit == total_units) first_unit = 0;
      }
      transpose(block);
      MAXMORPH_UNROLL for (int i = 0; i < kLanes; ++i) {
        store(entries + (x + i) * column_stride + row, block[i]);
      }
    }
  }
}

// Down a column of outputs, the sums of the window's rows stay in registers, move up by one at
// each step, and serve all output channels.
template <int Rows, int Vectors>
__attribute__((noinline)) void add_to_pixels(const BackwardTile tile, const WindowPart part,
                                             const GradientEntry* entries, Size column_stride,
                                             const float* weights) {
  // The weights of the other lanes are zero, but an infinite gradient would still make them NaN.
  const Ints is_valid = get_lane_indices() < part.valid_floats - (Vectors - 1) * kLanes;
  const Size unit_bytes = get_unit_floats(tile) * sizeof(float), height = tile.window_height;
  for (int x = 0; x < tile.width; ++x) {
    const GradientEntry* entry = entries + x * column_stride;
    float* row = tile.pixels + part.pixel_offset + x * tile.input_channels;
    Floats window[Vectors][Rows + 1];
    MAXMORPH_UNROLL for (int v = 0; v < Vectors; ++v) {
      MAXMORPH_UNROLL for (int r = 0; r <= Rows; ++r) window[v][r] = Floats{};
    }
    const auto add_entry = [&](int shift) MAXMORPH_INLINE {
      const Floats gradient = splat(entry->gradient);
      const Floats* taps = reinterpret_cast<const Floats*>(reinterpret_cast<const char*>(weights) +
                                                           entry->unit * unit_bytes);
      MAXMORPH_UNROLL for (int v = 0; v < Vectors; ++v, taps += height) {
        MAXMORPH_UNROLL for (int r = 0; r < Rows; ++r) {
          window[v][r] = window[v][r + shift] + gradient * taps[r];
        }
      }
    };
    const auto flush_row = [&](int r) MAXMORPH_INLINE {
      MAXMORPH_UNROLL for (int v = 0; v < Vectors; ++v) {
        const Floats sum = v + 1 < Vectors ? window[v][r] : Floats(Ints(window[v][r]) & is_valid);
        store(row + v * kLanes, load(row + v * kLanes) + sum);
      }
      row += tile.pitch;
    };
    for (int y = 0; y < tile.height; ++y) {
      const GradientEntry* const end = entry + tile.output_channels;
      add_entry(1);
      while (++entry != end) add_entry(0);
      flush_row(0);
    }
    MAXMORPH_UNROLL for (int r = 1; r < Rows; ++r) flush_row(r);
  }
}

// Calls body(rows, pixels, pixel_count) for each block of kLanes channels by kLanes pixels.
template <class Body>
MAXMORPH_INLINE inline void for_each_channel_block(const ChannelRows& rows, Body body) {
  const auto [planes, plane_pitch, channel_stride, interleaved, pitch, channel_count, height,
              width] = rows;
  for (int y = 0; y < height; ++y) {
    // A partial vector of channels extends into the next pixel, so it comes first.
    for (int first = (channel_count - 1) / kLanes * kLanes; first >= 0; first -= kLanes) {
      for (int x = 0; x < width; x += kLanes) {
        body(planes + first * channel_stride + y * plane_pitch + x,
             interleaved + y * pitch + x * channel_count + first, channel_count - first, width - x);
      }
    }
  }
}

void interleave_channels(const ChannelRows& rows) {
  const Size channel_stride = rows.channel_stride, pixel_stride = rows.channel_count;
  for_each_channel_block(
      rows, [=](float* plane, float* pixels, int channel_count, int pixel_count) MAXMORPH_INLINE {
        Floats block[kLanes];
        MAXMORPH_UNROLL for (int i = 0; i < kLanes; ++i) {
          block[i] = i < channel_count ? load(plane + i * channel_stride) : Floats{};
        }
        transpose(block);
        MAXMORPH_UNROLL for (int i = 0; i < kLanes; ++i) {
          if (i < pixel_count) store(pixels + i * pixel_stride, block[i]);
        }
      });
}

void deinterleave_channels(const ChannelRows& rows) {
  const Size channel_stride = rows.channel_stride, pixel_stride = rows.channel_count;
  for_each_channel_block(
      rows, [=](float* plane, float* pixels, int channel_count, int pixel_count) MAXMORPH_INLINE {
        Floats block[kLanes];
        MAXMORPH_UNROLL for (int i = 0; i < kLanes; ++i) {
          block[i] = i < pixel_count ? load(pixels + i * pixel_stride) : Floats{};
        }
        transpose(block);
        if (pixel_count >= kLanes) {
          MAXMORPH_UNROLL for (int i = 0; i < kLanes; ++i) {
            if (i < channel_count) store(plane + i * channel_stride, block[i]);
          }
          return;
        }
        Floats copy[kLanes];  // indexed at run time, which would keep `block` out of registers
        MAXMORPH_UNROLL for (int i = 0; i < kLanes; ++i) copy[i] = block[i];
        for (int i = 0; i < min(channel_count, kLanes); ++i) {
          store_partial(plane + i * channel_stride, copy[i], pixel_count);
        }
      });
}

std::uint32_t copy_indices(const std::int32_t* source, Size source_pitch, std::int32_t* target,
                           Size target_pitch, int height, int width) {
  std::uint32_t max_index = 0;
  for (int y = 0; y < height; ++y, source += source_pitch, target += target_pitch) {
    for (int x = 0; x < width; ++x)
      max_index = max<std::uint32_t>(max_index, target[x] = source[x]);
  }
  return max_index;
}

void add_weight_gradient(const BackwardTile& tile, int strip_width, float* weight_sums,
                         float* bias_sums) {
  constexpr int kMaxRows = kMaxSums / 2;
  const int row_parts = (tile.window_height + kMaxRows - 1) / kMaxRows;
  const int row_step = (tile.window_height + row_parts - 1) / row_parts;
  const Size unit_floats = get_unit_floats(tile);
  std::int32_t* heads = static_cast<std::int32_t*>(tile.workspace);
  for (int x = 0; x < tile.width; x += strip_width) {
    for (int channel = 0; channel < tile.output_channels; ++channel) {
      const Size offset = channel * tile.output_channel_stride;
      const Size first_unit = channel * tile.unit_count;
      __builtin_memset(heads, -1, tile.unit_count * sizeof *heads);
      link_outputs(tile.indices + offset, tile.output_pitch, tile.height, x,
                   min(x + strip_width, tile.width), heads);
      const UnitLists lists{heads, tile.indices + offset, tile.gradients + offset};
      for_each_part<kMaxRows>(tile, row_step, 4,
                              [&](auto rows, auto vectors, const WindowPart& part) MAXMORPH_INLINE {
                                add_to_weights<rows, vectors>(
                                    tile, lists, tile.pixels + part.pixel_offset,
                                    weight_sums + first_unit * unit_floats + part.weight_offset,
                                    part.weight_offset == 0 ? bias_sums + first_unit : nullptr);
                              });
    }
  }
}

void add_input_gradient(const BackwardTile& tile, const float* weights) {
  constexpr int kMaxRows = 13;
  GradientEntry* entries = static_cast<GradientEntry*>(tile.workspace);
  // An odd number of cache lines, which spreads the columns over the cache sets.
  const Size column_stride = ((tile.height * tile.output_channels + 7) / 8 | 1) * 8;
  transpose_entries(tile, entries, column_stride);
  // Wider parts reorder the additions. One channel keeps seeded fits reproducible across releases.
  const int max_vectors = tile.input_channels * tile.output_channels > 1 ? 4 : 1;
  for_each_part<kMaxRows>(tile, min(tile.window_height, kMaxRows), max_vectors,
                          [&](auto rows, auto vectors, const WindowPart& part) MAXMORPH_INLINE {
                            add_to_pixels<rows, vectors>(tile, part, entries, column_stride,
                                                         weights + part.weight_offset);
                          });
}

}  // namespace

constinit const BackwardKernels backward_kernels{
    .interleave_channels = interleave_channels,
    .deinterleave_channels = deinterleave_channels,
    .copy_indices = copy_indices,
    .add_weight_gradient = add_weight_gradient,
    .add_input_gradient = add_input_gradient,
};

}  // namespace maxmorph::MAXMORPH_ISA
