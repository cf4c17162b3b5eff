// Float copies of parts of an image, borders included, on which kernels need no bounds checks.
#pragma once

#include "core/border.h"
#include "cpu/maxout/params.h"
#include "cpu/runtime/scratch.h"
#include "cpu/simd/kernel_table.h"

namespace maxmorph {

// Returns a pitch of at least `float_count` floats. An odd number of cache lines in each row
// spreads a column over all cache sets.
constexpr Size get_row_pitch(Size float_count) {
  return (divide_up(float_count, kMaxLanes) | 1) * kMaxLanes;
}

// Whether kernels can access the stack in place: aligned float rows, with one channel stride.
bool has_float_rows(const Stack& stack, Size channel_count);
PlaneStrides get_float_strides(const Stack& stack, Size channel_count);

inline void add_floats(const float* addends, float* sums, Size count) {
  for (Size i = 0; i < count; ++i) sums[i] += addends[i];
}

// In a contiguous plane that covers `rows` and `columns` of a height × width image and its border,
// adds the gradient of each border pixel to the pixel that supplied its value.
void fold_border(Border border, Span rows, Span columns, Size height, Size width, float* plane);

// Channels of a box of floats, addressed in the image's coordinates; the box may exceed the image.
// The box's planes are batch items.
class PaddedBuffer {
 public:
  PaddedBuffer(const Box& box, Size channel_count);

  const Box& get_box() const { return box_; }
  Size get_pitch() const { return pitch_; }
  Size get_channel_stride() const { return box_.planes.size() * box_.rows.size() * pitch_; }
  float* at(Size channel, Size item, Size y, Size x) const {
    const Size row = (item - box_.planes.begin) * box_.rows.size() + y - box_.rows.begin;
    return memory_.as<float>() + channel * get_channel_stride() + row * pitch_ + x -
           box_.columns.begin;
  }

  // Fills `rows` of the first `channel_count` channels of one item from the image and its border.
  void load_rows(const Kernels& kernels, const Stack& image, Border border, Size channel_count,
                 Size item, Span rows) const;
  // Writes `rows` of the first `channel_count` channels of one item, which are inside `output`.
  void store_rows(const Kernels& kernels, const Stack& output, Size channel_count, Size item,
                  Span rows) const;
  // Fills the part of `region` that is outside a height × width image from the part inside it.
  // Regions with different rows can be filled in parallel.
  void fill_border(Border border, Span channels, const Box& region, Size height, Size width) const;

 private:
  // Part of a row of the first `channel_count` channels, with `samples` as its interleaved form.
  ChannelRows get_row(Size channel_count, Size item, Size y, Span columns,
                      const Scratch& samples) const;

  Box box_;
  Size pitch_;
  Scratch memory_;
};

}  // namespace maxmorph
