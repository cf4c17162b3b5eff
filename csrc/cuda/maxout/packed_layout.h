// A layer's weights as the tensor cores' B operand.
#pragma once

#include "cuda/maxout/packing.h"
#include "cuda/runtime/ptx.h"

namespace maxmorph {

// Tensor cores truncate each sum, so the error grows with the number of taps.
constexpr int kMaxTaps = 512, kMaxWindowSize = 32;
// One step of the product takes 8 pairs of taps. A strip is 8 units, and 64 words for each step.
constexpr int kPairsPerStep = 8, kUnitsPerStrip = 8, kWordsPerStrip = 64;
// Scaling by a power of two puts the largest magnitude just above 2^kScaledExponent.
constexpr int kScaledExponent = 14;

// Dividing by two to this power scales `magnitude`. The lower limit keeps the reciprocal finite.
__device__ __forceinline__ int get_scale_exponent(float magnitude) {
  const int exponent = static_cast<int>(__float_as_uint(magnitude) >> 23) - 127;
  return magnitude == 0 ? 0 : max(exponent - kScaledExponent, -126);
}

// Two values as float16, and the residuals of that rounding: 22 bits of each in all.
struct SplitPair {
  std::uint32_t high, low;
};

__device__ __forceinline__ SplitPair split_pair(float first, float second) {
  const std::uint32_t high = to_half_pair(first, second);
  return {high, to_half_pair(first - from_half(high & 0xffff), second - from_half(high >> 16))};
}

// With the layer's sign, response = scale * product + bias.
struct alignas(16) UnitInfo {
  float scale, bias, weight_sum;
};

// A pair is the same tap of channels 2 p and 2 p + 1, which share plane p in shared memory. An
// unpaired last channel has a plane to itself, and pairs each even column with the next.
struct TapPair {
  int plane, y, x;
};

// A block computes a group of output channels, in passes of `strips_per_pass` strips. The buffer
// holds [group][high, low][pass][step][strip][word], and then UnitInfo [group][strip][unit].
struct PackedLayout {
  int step_count, strips_per_channel, strips_per_pass, pass_count;
  int channels_per_group, group_count;

  static PackedLayout make(const Weights& weights);

  constexpr int get_strips_per_group() const { return pass_count * strips_per_pass; }
  constexpr int get_units_per_group() const { return get_strips_per_group() * kUnitsPerStrip; }
  // Of one group's high or low parts.
  constexpr Size get_part_words() const {
    return Size{get_strips_per_group()} * step_count * kWordsPerStrip;
  }
  constexpr Size get_unit_info_offset() const { return group_count * 2 * get_part_words(); }
  constexpr Size get_byte_count() const {
    return 4 * get_unit_info_offset() + sizeof(UnitInfo) * group_count * get_units_per_group();
  }
};

constexpr int count_pairs(const Weights& weights) {
  const int unpaired_columns = weights.input_channels % 2 * ((weights.width + 1) / 2);
  return weights.height * (weights.input_channels / 2 * weights.width + unpaired_columns);
}

constexpr TapPair get_tap_pair(const Weights& weights, int index) {
  const int area = weights.height * weights.width;
  const int plane = std::min(index / area, weights.input_channels / 2);
  const bool is_unpaired = plane == weights.input_channels / 2;
  const int row_length = is_unpaired ? (weights.width + 1) / 2 : weights.width;
  index -= plane * area;
  return {plane, index / row_length, index % row_length * (is_unpaired ? 2 : 1)};
}

}  // namespace maxmorph
