// Costs are processor cycles. The terms for one channel are fitted to timings on Zen 5, and those
// for further channels and for the backward pass to timings on Zen 3.
#include "cpu/maxout/cost_model.h"

#include <span>

namespace maxmorph {
namespace {

// Larger spectra cost page faults on every call, since a thread does not keep that much memory.
constexpr Size kCachedSpectraBytes = 2 << 20;
constexpr double kCyclesPerUncachedByte = 1.5;
// The limits for a whole layer that could be sliced instead, and for one slice.
constexpr Size kMaxUnslicedBytes = 8 << 20, kMaxSpectraBytes = 256 << 20;
// A block of a layer that is large enough to slice has about this many pixels.
constexpr double kBlockPixels = 50000;
// The spectral backward pass has few tasks for few batch items, which may leave threads idle.
constexpr double kMinBackwardTasks = 4;

double estimate_direct_cost(const PackedLayer& layer, int lanes, OutputShape shape) {
  const double vector_count = shape.item_count * shape.height * divide_up(shape.width, lanes);
  const double tap_count = layer.weights ? layer.tap_count : 1;
  return vector_count * layer.output_channels *
         (std::max(0.5 * layer.unit_count, 1.1) * tap_count + 0.8 * layer.unit_count);
}

// The cost of `output_channels` channels, whose spectra are computed `setup_count` times.
double estimate_spectral_cost(const PackedLayer& layer, Size output_channels, int lanes,
                              OutputShape shape, int size, double setup_count) {
  const Size tile_count = shape.item_count * divide_up(shape.height, size - layer.height + 1) *
                          divide_up(shape.width, size - layer.width + 1);
  const Size total_units = output_channels * layer.unit_count;
  const double batch_count = divide_up(tile_count, lanes);
  const double spectrum_count = divide_up(total_units, lanes) * layer.input_channels * setup_count;
  // With 16 registers, spills slow the transforms more than the direct form.
  const double spill_factor = lanes < kMaxLanes ? 1.25 : 1;
  const double point_cost = size == 16 ? 3.3 : size == 20 ? 3.1 : size == 32 ? 4.2 : 6.5;
  const double transform = spill_factor * size * size * point_cost, product = 1.3 * size * size;
  const double extra_inputs = layer.input_channels - 1, extra_outputs = output_channels - 1;
  return transform * (batch_count * (total_units + 6.0 + 2 * extra_inputs + 1.5 * extra_outputs) +
                      spectrum_count * 3.0) +
         product * batch_count * round_up(total_units, 4) * extra_inputs;
}

}  // namespace

Size count_spectra_bytes(const PackedLayer& layer, Size output_channels, int lanes,
                         const SpectralKernel& kernel) {
  return divide_up(output_channels * layer.unit_count, lanes) * layer.input_channels *
         kernel.spectrum_floats * sizeof(float);
}

LayerForm select_form(const Kernels& kernels, const PackedLayer& layer, OutputShape shape,
                      bool allows_spectral) {
  const int lanes = kernels.lanes;
  const Size channel_count = layer.output_channels;
  const double pixel_count = shape.item_count * shape.height * shape.width;
  double min_cost = estimate_direct_cost(layer, lanes, shape);
  LayerForm best{nullptr, {channel_count, channel_count}, 0};
  // The results of one channel must not change between releases, or seeded fits would.
  const bool is_one_channel = layer.input_channels * channel_count == 1;
  for (const auto& kernel : std::span(kernels.maxout->spectral, kSpectralKernelCount)) {
    if (!allows_spectral || kernel.size < std::max(layer.height, layer.width)) continue;
    if (is_one_channel && kernel.size == 20) continue;
    const auto try_slices = [&](Split slices, double setup_count) {
      const Size bytes = count_spectra_bytes(layer, slices.step, lanes, kernel);
      if (bytes > (slices.step > 1 ? kMaxUnslicedBytes : kMaxSpectraBytes)) return;
      double cost = slices.count() * estimate_spectral_cost(layer, slices.step, lanes, shape,
                                                            kernel.size, setup_count);
      if (bytes > kCachedSpectraBytes && !is_one_channel) cost += kCyclesPerUncachedByte * bytes;
      if (cost < min_cost) min_cost = cost, best = {&kernel, slices, 0};
    };
    try_slices({channel_count, channel_count}, 1);
    const Size slice_count =
        divide_up(count_spectra_bytes(layer, channel_count, lanes, kernel), kCachedSpectraBytes);
    if (slice_count > 1 && channel_count > 1) {
      try_slices({channel_count, std::max<Size>(channel_count / slice_count, 1)},
                 std::max(pixel_count / kBlockPixels, 1.0));
    }
  }
  best.cycles_per_pixel = min_cost / pixel_count;
  return best;
}

bool is_spectral_backward_faster(const Weights& weights, int gradient_channels, int lanes,
                                 OutputShape shape, Split partitions) {
  const auto [taps, output_channels, unit_count, input_channels, height, width] = weights;
  // The results of one channel must not change between releases, or seeded fits would.
  if (input_channels * output_channels == 1) return false;
  constexpr Size kSize = kSpectralBackwardSize;
  const Size total_units = output_channels * unit_count,
             padded_units = round_up(total_units, lanes);
  if (padded_units * input_channels * kSize * kSize * Size{sizeof(float)} > kCachedSpectraBytes)
    return false;
  const Size tile_count =
      divide_up(shape.height, kSize - height + 1) * divide_up(shape.width, kSize - width + 1);
  const double batch_cost =
      2300.0 * total_units + 600 * padded_units +
      450 * (padded_units * input_channels + total_units * gradient_channels) +
      4000 * input_channels + 1800 * output_channels + 3200 * gradient_channels;
  const double partition_cost = batch_cost * divide_up(partitions.step * tile_count, lanes) +
                                2000 * padded_units / lanes * input_channels;
  const Size vector_count = height * (divide_up(width * input_channels, lanes) +
                                      divide_up(width * gradient_channels, lanes));
  const double sparse_cost =
      shape.item_count * shape.height * shape.width *
      (output_channels * (vector_count + 6.0) + 2 * (input_channels + gradient_channels));
  return partition_cost * std::max<double>(partitions.count(), kMinBackwardTasks) < sparse_cost;
}

}  // namespace maxmorph
