// Maxout layers and their gradients, as each device implements them. The caller checks shapes.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "core/border.h"
#include "core/launch_context.h"
#include "core/view.h"

namespace maxmorph {

// Without `taps` the layer is morphological: it has one channel, unit k is the k-th pixel of the
// window, and the biases are the heights of the structuring element.
struct Weights {
  const float* taps;  // [output channel][unit][input channel][row][column], or null
  int output_channels, unit_count, input_channels, height, width;

  constexpr Size get_taps_per_unit() const {
    return taps ? Size{input_channels} * height * width : 0;
  }
};

struct Layer {
  Weights weights;
  const float* bias;  // [output channel][unit]
  bool is_concave;
  // The last input channels are the image's; the others are the previous layer's output.
  bool has_skip;
  // In each output channel that the image has too, known pixels take the image's value.
  bool restores_known;
  // For a GPU: the weights as pack_weights wrote them, or null; and whether float16 is accurate
  // enough for 8-bit results.
  const void* packed_weights = nullptr;
  bool allows_float16 = false;
  // Whether the rounding error may be proportional to the largest pixel in a tile, not a window.
  bool allows_normwise_error = false;
};

// With C channels, plane n * C + c of a stack is channel c of batch item n. The image has the first
// layer's input channels, and the output the last layer's output channels.
struct ForwardParams {
  Stack image;
  // Bool, of the image's shape, true where a pixel is missing; strides may be 0. Without it the
  // known pixels are the nonzero ones.
  std::optional<Stack> missing;
  std::span<const Layer> layers;
  Border border;
  Stack output;                  // must not overlap the image
  std::int32_t* argmax_indices;  // of the last layer, in the output's shape and C order; or null
};

void maxout_forward(const ForwardParams& params, const LaunchContext& context);

struct BackwardParams {
  Stack image;  // the layer's input
  Weights weights;
  Border border;
  Stack output_gradient;
  const std::int32_t* argmax_indices;  // in the shape of output_gradient and C order
  float* weight_gradient;
  float* bias_gradient;
  // Null, or [batch item][input_gradient_channels] planes that exceed the image by the window less
  // one. The image's gradient is the part that the border does not cover.
  float* padded_input_gradient;
  int input_gradient_channels;  // the first channels of the image; a skip needs no gradient
  // Whether each gradient's rounding error may be proportional to the largest values in a tile, and
  // a NaN or an infinity may reach all gradients. The indices are then not validated.
  bool allows_normwise_error = false;
};

void maxout_backward(const BackwardParams& params, const LaunchContext& context);

}  // namespace maxmorph
