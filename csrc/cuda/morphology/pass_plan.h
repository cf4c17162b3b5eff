// A chain of stages as passes of the morphology kernels.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "core/morphology.h"

namespace maxmorph {

// A block of the general kernel copies its tile, with a halo, to a buffer in shared memory.
constexpr int kTileRows = 32, kTileColumns = 64, kMaxHalo = 32;
constexpr int kBufferPitch = kTileColumns + kMaxHalo;

// The offsets of an element that lie in one plane and fit one buffer.
struct ElementPart {
  Size top, left;  // the buffer's offset from the tile
  int row_count, column_count, round_count;
};

// Some reads of the buffer. Then, unless `shift` is 0, each cell takes the maximum of itself and
// the cell `shift` ahead, so that one read of the next round covers twice as many pixels.
struct Round {
  int tap_count, shift;
};

// A small flat element that is a union of centred rectangles, such as a square, disk or diamond.
struct CompactElement {
  static constexpr int kMaxRowRadius = 4, kMaxColumnRadius = 16;

  int column_radius;
  int row_radii[kMaxColumnRadius + 1];  // of columns c and -c; they do not grow with c
};

// One pass over an image, which it treats as planes of rows. Each list is read in order.
struct Pass {
  const Stage* stage;
  std::vector<Size> outer_lengths;  // the last axis first
  Size row_count, column_count;
  int channel_count;  // consecutive columns that make one pixel of the element
  std::optional<CompactElement> compact_element;
  std::vector<ElementPart> parts;
  std::vector<Size> outer_offsets;  // [part][outer axis]
  std::vector<Round> rounds;
  std::vector<int> taps;        // offsets in the buffer
  std::vector<double> heights;  // one for each tap, or none
};

std::vector<Pass> plan_passes(const std::vector<Size>& shape, std::span<const Stage> stages);

// The source column of `column` under the border rule, or -1 for the constant.
template <class MapIndex>
constexpr Size map_column(Size column, Size column_count, int channel_count, MapIndex map_index) {
  if (column >= 0 && column < column_count) return column;
  if (channel_count == 1) return map_index(column, column_count);
  const Size channel = (column % channel_count + channel_count) % channel_count;
  const Size pixel = map_index((column - channel) / channel_count, column_count / channel_count);
  return pixel < 0 ? -1 : pixel * channel_count + channel;
}

// Runs the pass and returns true, if the register kernel supports its element and dtype.
bool try_compact_pass(const Pass& pass, DType dtype, Size pixel_count, const char* source,
                      char* result, const LaunchContext& context);

}  // namespace maxmorph
