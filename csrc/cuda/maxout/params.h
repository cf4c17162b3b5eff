// The parameters and the epilogue that the forward kernels share.
#pragma once

#include "core/maxout.h"
#include "cuda/runtime/device_view.h"
#include "cuda/runtime/ptx.h"

namespace maxmorph {

// The largest response so far. A minimum is the negated maximum of the negated responses.
struct RunningArgmax {
  float value = -INFINITY;
  int unit = 0;

  // A NaN is the maximum, as in numpy.max.
  template <bool TracksUnit = true>
  __device__ void update(float response, int candidate) {
    if constexpr (!TracksUnit) {
      value = max_or_nan(value, response);  // one instruction in place of four
    } else if (!(response <= value) && value == value) {
      value = response, unit = candidate;
    }
  }
};

// Where channel 0 of one batch item starts, in each array of the epilogue.
struct OutputOrigins {
  char *output, *image, *missing;
  std::int32_t* argmax_indices;
};

// One layer of a forward pass.
struct LayerParams {
  DeviceImage input, output;
  DeviceImage image, missing;  // the net's input, and its mask or null data
  Layer layer;
  Border border;
  std::int32_t* argmax_indices;

  __device__ float get_sign() const { return layer.is_concave ? -1.0f : 1.0f; }

  __device__ Plane get_input_plane(unsigned batch_index, int channel) const {
    const bool is_skip = channel >= input.channel_count;
    return (is_skip ? image : input)
        .get_plane(batch_index, is_skip ? channel - input.channel_count : channel);
  }

  __device__ OutputOrigins get_output_origins(unsigned batch_index) const {
    const Size item_size =
        output.channel_count * output.first_plane.height * output.first_plane.width;
    return {output.get_plane(batch_index).data, image.get_plane(batch_index).data,
            missing.get_plane(batch_index).data,
            argmax_indices ? argmax_indices + batch_index * item_size : nullptr};
  }

  // The pixel must lie inside the image.
  __device__ void store_result(const OutputOrigins& origins, int channel, Size y, Size x,
                               RunningArgmax result) const {
    const auto get_offset = [&](const DeviceImage& array) {
      const Plane& plane = array.first_plane;
      return channel * array.channel_stride + y * plane.row_stride + x * plane.column_stride;
    };
    float value = result.value * get_sign() + 0.0f;  // the sum turns a negated 0.0 back
    if (layer.restores_known && channel < image.channel_count) {
      const float original = image.first_plane.load_pixel(origins.image + get_offset(image));
      const bool is_known =
          missing.first_plane.data ? !origins.missing[get_offset(missing)] : original != 0;
      value = is_known ? original : value;
    }
    const Plane& plane = output.first_plane;
    plane.store_pixel(origins.output + get_offset(output), value);
    if (argmax_indices) {
      origins.argmax_indices[(channel * plane.height + y) * plane.width + x] = result.unit;
    }
  }
};

// One byte for each block of the tensor-core kernel, nonzero if its results are not valid.
struct InvalidTiles {
  std::uint8_t* flags;  // [tile][channel group], or null
  TileGrid tiles;
  int channels_per_group, group_count;
};

// Computes the layer in float32: all of it if `invalid.flags` is null, else the flagged tiles.
void run_direct_layer(const LayerParams& params, const InvalidTiles& invalid,
                      const LaunchContext& context);

bool should_use_tensor_cores(const Weights& weights, TensorCores policy, bool is_half);
// With `is_half`, pixels and weights are rounded to float16, and all tiles count as valid.
InvalidTiles run_tensor_core_layer(const LayerParams& params, bool is_half,
                                   const LaunchContext& context);

}  // namespace maxmorph
