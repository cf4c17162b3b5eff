// Runs a net one layer at a time, with at most two buffers of activations.
#include "cuda/maxout/params.h"

namespace maxmorph {
namespace {

// Precision follows the output: float16 serves 8-bit results, if the net's probe allowed it.
bool should_use_half(const ForwardParams& params, TensorCores policy) {
  if (policy == TensorCores::Float16) return true;
  const bool is_8_bit = params.output.dtype == DType::U8 || params.output.dtype == DType::I8;
  return policy != TensorCores::Never && is_8_bit &&
         std::ranges::all_of(params.layers, &Layer::allows_float16);
}

}  // namespace

void maxout_forward(const ForwardParams& params, const LaunchContext& context) {
  const std::span<const Layer> layers = params.layers;
  if (params.output.planes * params.output.height * params.output.width == 0) return;
  const bool is_half = should_use_half(params, context.tensor_cores);
  const int image_channels = layers.front().weights.input_channels;
  LayerParams layer_params{};
  layer_params.input = layer_params.image = DeviceImage::from_stack(params.image, image_channels);
  if (params.missing)
    layer_params.missing = DeviceImage::from_stack(*params.missing, image_channels);
  layer_params.border = params.border;

  Size buffer_bytes[2] = {};
  const Size channel_bytes = layer_params.image.batch_size * params.image.height *
                             params.image.width * (is_half ? sizeof(Half) : sizeof(float));
  for (std::size_t i = 0; i + 1 < layers.size(); ++i) {
    const Size bytes = layers[i].weights.output_channels * channel_bytes;
    buffer_bytes[i % 2] = std::max(buffer_bytes[i % 2], bytes);
  }
  char* buffers[2] = {};
  for (std::size_t i = 0; i < layers.size(); ++i) {
    layer_params.layer = layers[i];
    const int channels = layer_params.layer.weights.output_channels;
    if (i + 1 < layers.size()) {
      if (i < 2) buffers[i] = allocate_array<char>(buffer_bytes[i], context);
      layer_params.output = layer_params.image.make_contiguous(buffers[i % 2], channels, is_half);
    } else {
      layer_params.output = DeviceImage::from_stack(params.output, channels);
      layer_params.argmax_indices = params.argmax_indices;
    }
    if (!should_use_tensor_cores(layer_params.layer.weights, context.tensor_cores, is_half)) {
      run_direct_layer(layer_params, {}, context);
    } else if (const InvalidTiles invalid = run_tensor_core_layer(layer_params, is_half, context);
               invalid.flags) {
      run_direct_layer(layer_params, invalid, context);
    }
    layer_params.input = layer_params.output;
  }
}

}  // namespace maxmorph
