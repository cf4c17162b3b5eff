#include "cuda/maxout/backward.h"

namespace maxmorph {

void maxout_backward(const BackwardParams& backward, const LaunchContext& context) {
  backward_pass::Params params{};
  params.weights = backward.weights, params.border = backward.border;
  params.image = DeviceImage::from_stack(backward.image, params.weights.input_channels);
  params.output_gradient =
      DeviceImage::from_stack(backward.output_gradient, params.weights.output_channels);
  params.argmax_indices = backward.argmax_indices;
  params.weight_gradient = backward.weight_gradient, params.bias_gradient = backward.bias_gradient;
  params.padded_input_gradient = backward.padded_input_gradient;
  backward_pass::launch_weight_gradient(params, context);
  backward_pass::launch_input_gradient(params, backward.input_gradient_channels, context);
}

}  // namespace maxmorph
