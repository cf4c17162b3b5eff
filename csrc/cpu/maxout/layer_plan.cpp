#include "cpu/maxout/layer_plan.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <cmath>

#include "cpu/runtime/thread_pool.h"

namespace maxmorph {
namespace {

// A multiple of every instruction set's register block.
constexpr Size kDirectRows = 16, kDirectColumns = 256;
// With the pixel range of cpu/simd/maxout_tile_batch.cpp, these keep a transform finite and normal.
constexpr float kMaxWeight = 1e12f, kMinWeight = 1e-12f, kMaxBias = 1e36f;
// The spectral form gains little for a linear filter of up to this many taps, whose callers may
// divide by the result and so need each pixel's relative accuracy.
constexpr Size kMaxDirectLinearTaps = 81;
// The number of weights that one packing task handles.
constexpr Size kPackingTaskWeights = 32768;

// Flags that are combined over all units with a bitwise or.
constexpr unsigned kIsOutOfRange = 1, kCombinesPixels = 2;

unsigned classify_unit(std::span<const float> weights, float bias) {
  int nonzero_count = 0, normal_count = 0, bounded_count = 0;
  for (const float weight : weights) {
    nonzero_count += weight != 0;
    normal_count += std::abs(weight) > kMinWeight;
    bounded_count += std::abs(weight) < kMaxWeight;
  }
  const bool is_in_range = bounded_count == std::ssize(weights) &&
                           (normal_count || !nonzero_count) && std::abs(bias) < kMaxBias;
  return (is_in_range ? 0 : kIsOutOfRange) | (nonzero_count > 1 ? kCombinesPixels : 0);
}

float find_max_magnitude(std::span<const float> values) {
  // As integers, magnitudes keep their order, and the loop vectorises.
  std::int32_t peak = 0;
  for (const float value : values) {
    peak = std::max(peak, std::bit_cast<std::int32_t>(value) & 0x7fffffff);
  }
  return std::bit_cast<float>(peak);
}

// Writes PackedLayer::weights, and the largest magnitude for each output and input channel.
// Returns whether the weights suit the spectral form. Units with a single nonzero tap do not: they
// are morphology, which must be exact.
bool pack_weights(const Layer& layer, float sign, float* packed, float* peaks) {
  const Weights& weights = layer.weights;
  const Size tap_count = weights.get_taps_per_unit(), unit_count = weights.unit_count;
  const Size channel_size = tap_count * unit_count,
             plane_size = channel_size / weights.input_channels;
  const Split tasks{weights.output_channels, divide_up(kPackingTaskWeights, channel_size)};
  std::atomic<unsigned> flags = 0;
  parallel_for(tasks.count(), [&](Size task) {
    unsigned task_flags = 0;
    for (auto [channel, end] = tasks[task]; channel < end; ++channel) {
      const float* source = weights.taps + channel * channel_size;
      float* target = packed + channel * channel_size;
      for (Size unit = 0; unit < unit_count; ++unit) {
        task_flags |= classify_unit({source + unit * tap_count, source + (unit + 1) * tap_count},
                                    layer.bias[channel * unit_count + unit]);
      }
      transpose_weights(source, tap_count, unit_count, tap_count, sign, target);
      for (Size i = 0; i < weights.input_channels; ++i, target += plane_size) {
        peaks[channel * weights.input_channels + i] =
            find_max_magnitude({target, target + plane_size});
      }
    }
    flags |= task_flags;
  });
  return flags == kCombinesPixels;
}

// Reduces the peaks of pack_weights to SpectralLayer::channel_gains, in place. Channels may differ
// in scale, and a pixel's contribution to the rounding error is proportional to its weights.
void compute_channel_gains(const Weights& weights, float* peaks) {
  const std::span gains(peaks, weights.input_channels);
  for (Size channel = 1; channel < weights.output_channels; ++channel) {
    const float* channel_peaks = peaks + channel * gains.size();
    for (float& gain : gains) gain = std::max(gain, *channel_peaks++);
  }
  const float max_gain = find_max_magnitude(gains);
  for (float& gain : gains) gain /= max_gain;
}

Size count_parameter_floats(const Weights& weights) {
  return weights.output_channels *
         ((weights.get_taps_per_unit() + 1) * weights.unit_count + weights.input_channels);
}

}  // namespace

void transpose_weights(const float* source, Size unit_stride, Size unit_count, Size tap_count,
                       float sign, float* target) {
  // One cache line of the target at a time.
  for (Size first = 0; first < unit_count; first += kMaxLanes) {
    for (Size tap = 0; tap < tap_count; ++tap) {
      for (Size unit = first; unit < std::min(first + kMaxLanes, unit_count); ++unit) {
        target[tap * unit_count + unit] = sign * source[unit * unit_stride + tap];
      }
    }
  }
}

void compute_weight_spectra(const Kernels& kernels, const SpectralKernel& kernel,
                            const PackedLayer& layer, std::optional<Scratch>& spectra) {
  spectra.emplace(count_spectra_bytes(layer, layer.output_channels, kernels.lanes, kernel));
  parallel_for(divide_up(layer.output_channels * layer.unit_count, kernels.lanes), [&](Size group) {
    const Scratch workspace(kernel.workspace_floats * sizeof(float));
    kernel.transform_weights(layer, group, spectra->as<float>(), workspace.as<float>());
  });
}

LayerSlice::LayerSlice(const Kernels& kernels, const SpectralKernel* spectral_kernel,
                       const SpectralLayer& layer, Span channels)
    : kernels_(kernels), spectral_kernel_(spectral_kernel), layer_(layer), channels_(channels) {
  PackedLayer& packed = layer_.packed;
  packed.output_channels = channels.size();
  if (!spectral_kernel) return;
  packed.weights += channels.begin * packed.unit_count * packed.tap_count;
  packed.bias += channels.begin * packed.unit_count;
  compute_weight_spectra(kernels, *spectral_kernel, packed, spectra_);
  layer_.spectra = spectra_->as<float>();
}

void LayerSlice::filter_tiles(const TileLayout& layout, const Tile* tiles, int tile_count) const {
  std::uint32_t remaining = ~0u;
  if (spectral_kernel_) {
    const Size input_floats = spectral_kernel_->channel_floats * layer_.packed.input_channels;
    const Scratch workspace((spectral_kernel_->workspace_floats + input_floats) * sizeof(float));
    remaining =
        spectral_kernel_->filter_tiles(layer_, layout, tiles, tile_count, workspace.as<float>());
  }
  for (int tile = 0; tile < tile_count; ++tile) {
    if (remaining >> tile & 1) kernels_.maxout->filter_direct(layer_.packed, layout, tiles[tile]);
  }
}

LayerPlan::LayerPlan(const Kernels& kernels, const Layer& layer, OutputShape shape)
    : kernels_(kernels), parameters_(count_parameter_floats(layer.weights) * sizeof(float)) {
  // A minimum is the negated maximum of the negated responses.
  const float sign = layer.is_concave ? -1 : 1;
  const auto [taps, output_channels, unit_count, input_channels, height, width] = layer.weights;
  const Size tap_count = layer.weights.get_taps_per_unit();
  const Size total_units = output_channels * unit_count;
  float* bias = parameters_.as<float>();
  float* gains = bias + total_units;
  float* weights = gains + output_channels * input_channels;
  for (Size unit = 0; unit < total_units; ++unit) bias[unit] = sign * layer.bias[unit];
  const bool allows_spectral = taps && pack_weights(layer, sign, weights, gains) &&
                               (total_units > 1 || tap_count > kMaxDirectLinearTaps);
  if (allows_spectral) compute_channel_gains(layer.weights, gains);
  layer_ = {.packed = {.weights = taps ? weights : nullptr,
                       .bias = bias,
                       .output_channels = output_channels,
                       .unit_count = unit_count,
                       .input_channels = input_channels,
                       .height = height,
                       .width = width,
                       .tap_count = tap_count,
                       .sign = sign},
            .spectra = nullptr,
            .channel_gains = gains,
            .allows_normwise_error = layer.allows_normwise_error};
  form_ = select_form(kernels, layer_.packed, shape, allows_spectral);
  if (get_slice_count() == 1) {
    single_slice_.emplace(kernels, form_.spectral_kernel, layer_, form_.slices[0]);
  }
}

Size LayerPlan::get_tile_height() const {
  const SpectralKernel* kernel = form_.spectral_kernel;
  return kernel ? kernel->size - layer_.packed.height + 1 : kDirectRows;
}

Size LayerPlan::get_tile_width() const {
  const SpectralKernel* kernel = form_.spectral_kernel;
  return kernel ? kernel->size - layer_.packed.width + 1 : kDirectColumns;
}

}  // namespace maxmorph
