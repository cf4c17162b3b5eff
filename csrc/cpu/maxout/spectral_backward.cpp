// Each task takes whole batch items, so it can add overlapping tiles into their input gradient.
#include "cpu/maxout/spectral_backward.h"

#include <algorithm>
#include <optional>

#include "cpu/maxout/cost_model.h"
#include "cpu/maxout/layer_plan.h"
#include "cpu/maxout/padded_buffer.h"
#include "cpu/runtime/thread_pool.h"

namespace maxmorph {
namespace {

constexpr Size kTileSize = kSpectralBackwardSize;
// Each partition of the items transforms its own weight gradient back, which these tiles amortise.
constexpr Size kMinPartitionTiles = 32, kMaxPartitions = 64;
// The kernel reads rows in blocks of this many pixels.
constexpr Size kMinTileWidth = 4;

class SpectralBackwardPass {
 public:
  SpectralBackwardPass(const Kernels& kernels, const BackwardParams& params)
      : kernels_(kernels),
        params_(params),
        weights_(params.weights),
        shape_{params.output_gradient.planes / weights_.output_channels,
               params.output_gradient.height, params.output_gradient.width},
        rows_{shape_.height, kTileSize - weights_.height + 1},
        columns_{shape_.width, kTileSize - weights_.width + 1},
        gradient_channels_(params.padded_input_gradient ? params.input_gradient_channels : 0) {}

  bool is_suitable() const {
    return rows_.step > 0 && columns_.step >= kMinTileWidth && rows_.length >= rows_.step &&
           columns_.length >= columns_.step &&
           has_float_rows(params_.output_gradient, weights_.output_channels) &&
           is_spectral_backward_faster(weights_, gradient_channels_, kernels_.lanes, shape_,
                                       plan_partitions());
  }

  void run() const {
    const Size lanes = kernels_.lanes, tap_count = weights_.get_taps_per_unit();
    const Size total_units = weights_.output_channels * weights_.unit_count;
    std::optional<Scratch> weight_spectra;
    if (gradient_channels_) transform_weights(weight_spectra);

    const Split partitions = plan_partitions();
    const Size float_count = round_up(total_units, lanes) * (tap_count + 1);
    const Scratch partials(partitions.count() * float_count * sizeof(float));
    float* total = partials.as<float>();
    parallel_for(
        partitions.count(),
        [&](Size index) {
          run_partition(partitions[index], weight_spectra ? weight_spectra->as<float>() : nullptr,
                        total + index * float_count);
        },
        Schedule::Contiguous);
    for (Size index = 1; index < partitions.count(); ++index) {
      add_floats(total + index * float_count, total, float_count);
    }
    for (Size unit = 0; unit < total_units; ++unit) {
      const float* sums = total + unit / lanes * lanes * (tap_count + 1) + unit % lanes;
      for (Size tap = 0; tap < tap_count; ++tap) {
        params_.weight_gradient[unit * tap_count + tap] = sums[tap * lanes];
      }
      params_.bias_gradient[unit] = sums[tap_count * lanes];
    }
  }

 private:
  // The partitions do not depend on the thread count, so neither do the sums.
  Split plan_partitions() const {
    const Size item_count =
        std::max(divide_up(kMinPartitionTiles, rows_.count() * columns_.count()),
                 divide_up(shape_.item_count, kMaxPartitions));
    return Split::make_even(shape_.item_count, item_count);
  }

  // Writes the spectra of the weights of the channels that get a gradient.
  void transform_weights(std::optional<Scratch>& spectra) const {
    const SpectralKernel* kernel = kernels_.maxout->spectral;
    while (kernel->size != kTileSize) ++kernel;
    const Size unit_count = weights_.unit_count, source_taps = weights_.get_taps_per_unit();
    const Size tap_count = gradient_channels_ * weights_.height * weights_.width;
    const Scratch packed(weights_.output_channels * unit_count * tap_count * sizeof(float));
    for (Size channel = 0; channel < weights_.output_channels; ++channel) {
      transpose_weights(weights_.taps + channel * unit_count * source_taps, source_taps, unit_count,
                        tap_count, 1, packed.as<float>() + channel * unit_count * tap_count);
    }
    const PackedLayer layer{.weights = packed.as<float>(),
                            .bias = nullptr,
                            .output_channels = weights_.output_channels,
                            .unit_count = weights_.unit_count,
                            .input_channels = gradient_channels_,
                            .height = weights_.height,
                            .width = weights_.width,
                            .tap_count = tap_count,
                            .sign = 1};
    compute_weight_spectra(kernels_, *kernel, layer, spectra);
  }

  void run_partition(Span items, const float* weight_spectra, float* parameter_gradients) const {
    const auto [item_count, height, width] = shape_;
    const Box windows{items, get_input_span({0, height}, weights_.height),
                      get_input_span({0, width}, weights_.width)};
    const PaddedBuffer input(windows, weights_.input_channels);
    const Stack& gradient = params_.output_gradient;
    const Size padded_width = windows.columns.size(),
               padded_area = windows.rows.size() * padded_width;
    const SpectralBackwardLayer layer{
        .weight_spectra = weight_spectra,
        .output_channels = weights_.output_channels,
        .unit_count = weights_.unit_count,
        .input_channels = weights_.input_channels,
        .gradient_channels = gradient_channels_,
        .height = weights_.height,
        .width = weights_.width,
        .input = {input.get_pitch(), input.get_channel_stride()},
        .output_gradient = get_float_strides(gradient, weights_.output_channels),
        .indices = {width, height * width},
        .input_gradient = {padded_width, padded_area}};
    const SpectralBackwardKernels& backward = *kernels_.maxout->spectral_backward;
    const Scratch workspace(backward.get_workspace_bytes(layer));
    const auto get_input_gradient = [&](Size item) {
      return params_.padded_input_gradient + item * gradient_channels_ * padded_area;
    };

    const Grid grid{{items.size(), 1}, rows_, columns_};
    const Split batches{grid.count(), kernels_.lanes};
    for (Size batch = 0; batch < batches.count(); ++batch) {
      check_interrupt();
      GradientTile tiles[kMaxLanes];
      const auto [first, end] = batches[batch];
      for (Size i = 0; i < end - first; ++i) {
        const auto [planes, rows, columns] = grid[first + i];
        const Size item = items.begin + planes.begin, plane = item * weights_.output_channels;
        if (rows.begin == 0 && columns.begin == 0) {
          input.load_rows(kernels_, params_.image, params_.border, weights_.input_channels, item,
                          windows.rows);
          std::fill(get_input_gradient(item), get_input_gradient(item + 1), 0);
        }
        // The last tile of a row or column overlaps its predecessor.
        const Size y = rows.end - rows_.step, x = columns.end - columns_.step;
        tiles[i] = {.input = input.at(0, item, y + windows.rows.begin, x + windows.columns.begin),
                    .output_gradient = reinterpret_cast<const float*>(gradient.at(plane, y, x)),
                    .argmax_indices = params_.argmax_indices + (plane * height + y) * width + x,
                    .input_gradient = gradient_channels_
                                          ? get_input_gradient(item) + y * padded_width + x
                                          : nullptr,
                    .first_row = static_cast<int>(rows.begin - y),
                    .first_column = static_cast<int>(columns.begin - x)};
      }
      backward.add_tile_gradients(layer, tiles, end - first, batch == 0, workspace.as<void>());
    }
    for (float* plane = get_input_gradient(items.begin); plane != get_input_gradient(items.end);
         plane += padded_area) {
      fold_border(params_.border, windows.rows, windows.columns, height, width, plane);
    }
    backward.write_parameter_gradients(layer, workspace.as<void>(), parameter_gradients);
  }

  const Kernels& kernels_;
  const BackwardParams& params_;
  Weights weights_;
  OutputShape shape_;
  Split rows_, columns_;  // the outputs that each tile counts
  int gradient_channels_;
};

}  // namespace

bool try_spectral_backward(const Kernels& kernels, const BackwardParams& params) {
  if (!params.allows_normwise_error || !params.weights.taps) return false;
  const SpectralBackwardPass pass(kernels, params);
  if (!pass.is_suitable()) return false;
  pass.run();
  return true;
}

}  // namespace maxmorph
