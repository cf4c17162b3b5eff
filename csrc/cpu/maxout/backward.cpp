// Divides the backward pass into tiles whose sums do not depend on the thread count.
#include <algorithm>
#include <cmath>
#include <optional>
#include <stdexcept>

#include "core/maxout.h"
#include "cpu/maxout/padded_buffer.h"
#include "cpu/maxout/params.h"
#include "cpu/maxout/spectral_backward.h"
#include "cpu/runtime/dispatch.h"
#include "cpu/runtime/thread_pool.h"

namespace maxmorph {
namespace {

// Tiles with more than kFullSideChannels channels shrink to the same memory.
constexpr Size kTileSide = 96, kMinTileSide = 16;
constexpr double kFullSideChannels = 4;
// Each partition of the tiles has its own partial sums of the weight gradient, and is one task.
constexpr Size kMaxPartitions = 64, kMaxPartialFloats = 8 << 20;
// The weight gradient reads a strip of a tile once for each unit, so the strip should fit the L1
// cache, but also give each unit enough outputs to amortise loading and storing its sums.
constexpr Size kStripFloats = 3500, kMinOutputsPerUnit = 16;

class BackwardPass {
 public:
  explicit BackwardPass(const BackwardParams& params)
      : params_(params),
        weights_(params.weights),
        item_count_(params.output_gradient.planes / weights_.output_channels),
        height_(params.output_gradient.height),
        width_(params.output_gradient.width),
        total_units_(weights_.output_channels * weights_.unit_count) {
    const double channel_count = std::max(weights_.input_channels, weights_.output_channels);
    const double scale = std::sqrt(std::min(kFullSideChannels / channel_count, 1.0));
    tile_side_ = std::max<Size>(scale * kTileSide, kMinTileSide);
  }

  void compute_parameter_gradients() const {
    const Grid tiles{{item_count_, 1},
                     Split::make_even(height_, tile_side_),
                     Split::make_even(width_, tile_side_)};
    const Size weight_floats = count_packed_floats(weights_.input_channels);
    const Size float_count = round_up(weight_floats + total_units_, kMaxLanes);
    const Size partition_count =
        std::min({kMaxPartitions, divide_up(kMaxPartialFloats, float_count),
                  divide_up(item_count_ * height_ * width_, tile_side_ * tile_side_)});
    const Split partitions =
        Split::make_even(tiles.count(), divide_up(tiles.count(), partition_count));
    const Scratch partials(partitions.count() * float_count * sizeof(float));

    // Sums are hierarchical, since one running float total loses precision on a large image.
    parallel_for(partitions.count(), [&](Size partition) {
      float* partial = partials.as<float>() + partition * float_count;
      const Scratch tile_sums(float_count * sizeof(float));
      const auto [first, end] = partitions[partition];
      for (Size tile = first; tile < end; ++tile) {
        check_interrupt();
        float* sums = tile == first ? partial : tile_sums.as<float>();
        std::fill_n(sums, float_count, 0);
        add_parameter_gradients(tiles[tile], sums, sums + weight_floats);
        if (tile != first) add_floats(sums, partial, float_count);
      }
    });
    float* total = partials.as<float>();
    for (Size partition = 1; partition < partitions.count(); ++partition) {
      add_floats(total + partition * float_count, total, float_count);
    }
    for_each_tap(weights_.input_channels, [&](Size index, Size packed_index) {
      params_.weight_gradient[index] = total[packed_index];
    });
    std::copy_n(total + weight_floats, total_units_, params_.bias_gradient);
  }

  void compute_input_gradient() const {
    const int channel_count = params_.input_gradient_channels;
    const Scratch packed(count_packed_floats(channel_count) * sizeof(float));
    std::fill_n(packed.as<float>(), count_packed_floats(channel_count), 0);
    for_each_tap(channel_count, [&](Size index, Size packed_index) {
      packed.as<float>()[packed_index] = weights_.taps[index];
    });

    // Each task owns one tile of the gradient, and visits every output whose window overlaps it.
    const Size height = height_ + weights_.height - 1, width = width_ + weights_.width - 1;
    const Grid tiles{{item_count_, 1},
                     Split::make_even(height, tile_side_ + 4 * weights_.height),
                     Split::make_even(width, tile_side_ + 4 * weights_.width)};
    parallel_for(tiles.count(), [&](Size index) {
      const auto [items, rows, columns] = tiles[index];
      const Box outputs{items, clip_span({rows.begin - weights_.height + 1, rows.end}, height_),
                        clip_span({columns.begin - weights_.width + 1, columns.end}, width_)};
      const Box windows = get_window_box(outputs);
      const Size pitch = get_row_pitch(windows.columns.size() * channel_count);
      const Size float_count = windows.rows.size() * pitch + kRowSlack;
      const Scratch sums(float_count * sizeof(float));
      std::fill_n(sums.as<float>(), float_count, 0);
      add_input_gradient(outputs, packed.as<float>(), sums.as<float>(), pitch);

      float* source = sums.as<float>() + (rows.begin - outputs.rows.begin) * pitch +
                      (columns.begin - outputs.columns.begin) * channel_count;
      float* target = params_.padded_input_gradient +
                      (items.begin * channel_count * height + rows.begin) * width + columns.begin;
      if (channel_count > 1) {
        return backward_.deinterleave_channels({target, width, height * width, source, pitch,
                                                channel_count, static_cast<int>(rows.size()),
                                                static_cast<int>(columns.size())});
      }
      for (Size y = 0; y < rows.size(); ++y) {
        std::copy_n(source + y * pitch, columns.size(), target + y * width);
      }
    });
    parallel_for(item_count_ * channel_count, [&](Size plane) {
      fold_border(params_.border, get_input_span({0, height_}, weights_.height),
                  get_input_span({0, width_}, weights_.width), height_, width_,
                  params_.padded_input_gradient + plane * height * width);
    });
  }

 private:
  // The size of all units' weights for the first `channel_count` channels, in the kernels' layout.
  Size count_packed_floats(Size channel_count) const {
    if (!weights_.taps) return 0;
    return total_units_ * round_up(weights_.width * channel_count, kernels_.lanes) *
           weights_.height;
  }

  // Calls visit(index in the caller's layout, index in the kernels' layout).
  template <class Visit>
  void for_each_tap(Size channel_count, Visit visit) const {
    if (!weights_.taps) return;
    const Size lanes = kernels_.lanes, height = weights_.height, width = weights_.width;
    const Size unit_floats = count_packed_floats(channel_count) / total_units_;
    const Size tap_count = weights_.get_taps_per_unit();
    for (Size unit = 0; unit < total_units_; ++unit) {
      for (Size x = 0, position = 0; x < width; ++x) {
        for (Size channel = 0; channel < channel_count; ++channel, ++position) {
          const Size lane = position & (lanes - 1);
          const Size index = unit * tap_count + channel * height * width + x;
          const Size packed_index = unit * unit_floats + (position - lane) * height + lane;
          for (Size y = 0; y < height; ++y) visit(index + y * width, packed_index + y * lanes);
        }
      }
    }
  }

  // Calls visit(y, x, unit, gradient) for a tile with one output channel.
  template <class Visit>
  static void for_each_output(const BackwardTile& tile, Visit visit) {
    for (Size x = 0; x < tile.width; ++x) {
      for (Size y = 0, offset = x; y < tile.height; ++y, offset += tile.output_pitch) {
        visit(y, x, tile.indices[offset], tile.gradients[offset]);
      }
    }
  }

  Box get_window_box(const Box& outputs) const {
    return {outputs.planes, get_input_span(outputs.rows, weights_.height),
            get_input_span(outputs.columns, weights_.width)};
  }

  // Copies the outputs' gradients and argmax indices to `memory`, with the given strides.
  BackwardTile load_tile(const Box& outputs, Size pitch, Size channel_stride,
                         std::optional<Scratch>& memory) const {
    const auto [items, rows, columns] = outputs;
    const int height = rows.size(), width = columns.size();
    const Size count = std::max(height * pitch, weights_.output_channels * channel_stride);
    memory.emplace(count * (sizeof(float) + sizeof(std::int32_t)));
    const BackwardTile tile{.gradients = memory->as<float>(),
                            .indices = memory->as<std::int32_t>() + count,
                            .output_pitch = pitch,
                            .output_channel_stride = channel_stride,
                            .height = height,
                            .width = width,
                            .output_channels = weights_.output_channels,
                            .unit_count = weights_.unit_count,
                            .pixels = nullptr,
                            .pitch = 0,
                            .window_height = weights_.height,
                            .window_width = weights_.width,
                            .input_channels = weights_.input_channels,
                            .workspace = nullptr};
    const Stack& gradient = params_.output_gradient;
    for (Size channel = 0; channel < weights_.output_channels; ++channel) {
      const Size plane = items.begin * weights_.output_channels + channel;
      const char* row = gradient.at(plane, rows.begin, columns.begin);
      for (Size y = 0; y < height; ++y, row += gradient.row_stride) {
        kernels_.load_row(row, gradient.column_stride, gradient.dtype,
                          tile.gradients + channel * channel_stride + y * pitch, width);
      }
      const std::uint32_t max_index = backward_.copy_indices(
          params_.argmax_indices + (plane * height_ + rows.begin) * width_ + columns.begin, width_,
          tile.indices + channel * channel_stride, pitch, height, width);
      if (max_index >= static_cast<std::uint32_t>(weights_.unit_count)) {
        throw std::invalid_argument("index must contain unit indices from 0 to K - 1");
      }
    }
    return tile;
  }

  void add_parameter_gradients(const Box& outputs, float* weight_sums, float* bias_sums) const {
    const Box windows = get_window_box(outputs);
    const auto [items, rows, columns] = windows;
    const Size pitch = get_row_pitch(columns.size());
    std::optional<Scratch> memory;
    BackwardTile tile = load_tile(outputs, pitch, outputs.rows.size() * pitch, memory);
    if (!weights_.taps) {
      return for_each_output(
          tile, [&](Size, Size, int unit, float gradient) { bias_sums[unit] += gradient; });
    }
    const int channel_count = weights_.input_channels;
    const PaddedBuffer planes(windows, channel_count);
    planes.load_rows(kernels_, params_.image, params_.border, channel_count, items.begin, rows);
    tile.pixels = planes.at(0, items.begin, rows.begin, columns.begin);
    tile.pitch = pitch * channel_count;
    std::optional<Scratch> interleaved;
    if (channel_count > 1) {
      interleaved.emplace((rows.size() * tile.pitch + kRowSlack) * sizeof(float));
      backward_.interleave_channels(
          {tile.pixels, pitch, planes.get_channel_stride(), interleaved->as<float>(), tile.pitch,
           channel_count, static_cast<int>(rows.size()), static_cast<int>(columns.size())});
      tile.pixels = interleaved->as<float>();
    }
    const Scratch workspace(weights_.unit_count * sizeof(std::int32_t));
    tile.workspace = workspace.as<void>();
    const Size strip_outputs = std::max<Size>(kStripFloats / (channel_count + 1),
                                              kMinOutputsPerUnit * weights_.unit_count);
    const Split strips = Split::make_even(tile.width, divide_up(strip_outputs, tile.height));
    backward_.add_weight_gradient(tile, strips.step, weight_sums, bias_sums);
  }

  void add_input_gradient(const Box& outputs, const float* packed_weights, float* sums,
                          Size pitch) const {
    const Size padded_width = get_row_pitch(outputs.columns.size());
    std::optional<Scratch> memory;
    BackwardTile tile =
        load_tile(outputs, padded_width * weights_.output_channels, padded_width, memory);
    if (!weights_.taps) {
      return for_each_output(tile, [&](Size y, Size x, int unit, float gradient) {
        sums[(y + unit / weights_.width) * pitch + x + unit % weights_.width] += gradient;
      });
    }
    const Scratch workspace(8 * (tile.height * tile.output_channels + 16) * padded_width);
    tile.pixels = sums;
    tile.pitch = pitch;
    tile.input_channels = params_.input_gradient_channels;
    tile.workspace = workspace.as<void>();
    backward_.add_input_gradient(tile, packed_weights);
  }

  const Kernels& kernels_ = get_active_kernels();
  const BackwardKernels& backward_ = *kernels_.maxout->backward;
  const BackwardParams& params_;
  Weights weights_;
  Size item_count_, height_, width_, total_units_, tile_side_;
};

}  // namespace

void maxout_backward(const BackwardParams& params, const LaunchContext&) {
  const Stack& gradient = params.output_gradient;
  if (gradient.planes * gradient.height * gradient.width == 0) {
    const Size total_units = params.weights.output_channels * params.weights.unit_count;
    std::fill_n(params.weight_gradient, total_units * params.weights.get_taps_per_unit(), 0);
    std::fill_n(params.bias_gradient, total_units, 0);
    return;
  }
  if (try_spectral_backward(get_active_kernels(), params)) return;
  const BackwardPass pass(params);
  pass.compute_parameter_gradients();
  if (params.padded_input_gradient) pass.compute_input_gradient();
}

}  // namespace maxmorph
