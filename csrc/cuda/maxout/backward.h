// The backward pass, in which each pixel touches its argmax unit alone. Every sum has a fixed
// order, so results are reproducible.
#pragma once

#include "core/maxout.h"
#include "cuda/runtime/device_view.h"

namespace maxmorph::backward_pass {

// The weights are processed in parts: some units of some output channels, by some taps. For their
// gradient, a part has a slot for each tap and one for the bias.
constexpr int kPartUnits = 64, kPartOutputChannels = 8, kPartInputChannels = 16, kPartSize = 16;
constexpr int kSlotCount = 128, kBiasSlot = kSlotCount - 1;
constexpr int kTileHeight = 8, kTileWidth = kWarpSize, kTilePixels = kTileHeight * kTileWidth;

struct Interval {
  int begin, size;
};

// Split, in 32 bits.
struct AxisSplit {
  int length, step, count;

  static AxisSplit make(int length, int max_step) {
    const Split split = Split::make_even(length, max_step);
    return {length, int(split.step), int(split.count())};
  }

  // Takes this axis's digit from a mixed-radix `index`.
  __device__ Interval pop_interval(unsigned& index) const {
    const int begin = index % count * step;
    index /= count;
    return {begin, min(step, length - begin)};
  }
};

// Its units are numbered through all of its output channels.
struct Part {
  Interval input_channels, columns, rows, units, output_channels;

  __device__ int get_unit_count() const { return output_channels.size * units.size; }
  __device__ int get_area() const { return rows.size * columns.size; }
};

struct Partition {
  AxisSplit input_channels, columns, rows, units, output_channels;

  // A part has at most `max_area` taps of a channel, and `max_channels(area)` input channels.
  static Partition make(const Weights& weights, int input_channels, int max_area,
                        int (*max_channels)(int area)) {
    const auto columns = AxisSplit::make(weights.width, kPartSize);
    const auto rows = AxisSplit::make(weights.height, std::min(kPartSize, max_area / columns.step));
    const auto units = AxisSplit::make(weights.unit_count, kPartUnits);
    const int output_step =
        units.count > 1 ? 1 : std::min(kPartOutputChannels, kPartUnits / units.step);
    return {AxisSplit::make(input_channels, max_channels(rows.step * columns.step)), columns, rows,
            units, AxisSplit::make(weights.output_channels, output_step)};
  }

  constexpr unsigned get_count() const {
    return input_channels.count * columns.count * rows.count * units.count * output_channels.count;
  }

  __device__ Part get_part(unsigned index) const {
    return {input_channels.pop_interval(index), columns.pop_interval(index),
            rows.pop_interval(index), units.pop_interval(index),
            output_channels.pop_interval(index)};
  }
};

struct alignas(8) GradientEntry {
  float gradient;
  int unit;  // within a part; kPartUnits, with no gradient, for a unit outside it
};

struct Params {
  DeviceImage image, output_gradient;
  const std::int32_t* argmax_indices;
  Weights weights;
  Border border;
  float *weight_gradient, *bias_gradient, *padded_input_gradient;
  Partition partition;
  TileGrid tiles;
  float* partial_sums;  // [partial sum][the weights, then the biases]
  int partial_sum_count;

  constexpr int get_total_units() const { return weights.output_channels * weights.unit_count; }
  constexpr Size get_weight_count() const {
    return get_total_units() * weights.get_taps_per_unit();
  }
  constexpr Size get_parameter_count() const { return get_weight_count() + get_total_units(); }
  constexpr Size get_padded_height() const { return image.first_plane.height + weights.height - 1; }
  constexpr Size get_padded_width() const { return image.first_plane.width + weights.width - 1; }

  // A part's units are consecutive: it has one output channel, or all units of several.
  __device__ int get_first_unit(const Part& part) const {
    return part.output_channels.begin * weights.unit_count + part.units.begin;
  }

  // The index within a unit of a part's tap.
  __device__ int get_tap_index(const Part& part, int channel, int tap) const {
    const int row = (part.input_channels.begin + channel) * weights.height + part.rows.begin;
    return (row + tap / part.columns.size) * weights.width + part.columns.begin +
           tap % part.columns.size;
  }

  // Stores the entries of one pixel for all of a part's output channels, `stride` apart.
  __device__ void load_entries(const Part& part, unsigned batch_index, Size y, Size x,
                               GradientEntry* entries, int stride) const {
    const Plane plane = output_gradient.get_plane(batch_index, part.output_channels.begin);
    const bool is_inside = plane.contains(y, x);
    const Size first_plane =
        Size{batch_index} * weights.output_channels + part.output_channels.begin;
    const std::int32_t* index = argmax_indices + (first_plane * plane.height + y) * plane.width + x;
    constexpr int kBatch = 4;  // channels whose loads are in flight together
    for (int first = 0; first < part.output_channels.size; first += kBatch) {
      unsigned units[kBatch];
      float gradients[kBatch] = {};
      plane.dispatch_type([&](auto type) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          units[i] = ~0u;
          if (!is_inside || first + i >= part.output_channels.size) continue;
          units[i] = index[(first + i) * plane.height * plane.width] - part.units.begin;
          gradients[i] = static_cast<float>(*reinterpret_cast<const decltype(type)*>(
              plane.get_address(y, x) + (first + i) * output_gradient.channel_stride));
        }
      });
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i >= part.output_channels.size) break;
        entries[(first + i) * stride] =
            units[i] < static_cast<unsigned>(part.units.size)
                ? GradientEntry{gradients[i], (first + i) * part.units.size + int(units[i])}
                : GradientEntry{0, kPartUnits};
      }
    }
  }
};

void launch_weight_gradient(Params params, const LaunchContext& context);
// Computes the gradient of the first `channel_count` input channels.
void launch_input_gradient(Params params, int channel_count, const LaunchContext& context);

}  // namespace maxmorph::backward_pass
