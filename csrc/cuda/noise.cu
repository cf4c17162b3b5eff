#include "core/noise.h"
#include "cuda/runtime/device_view.h"
#include "cuda/runtime/ptx.h"

namespace maxmorph {
namespace {

__global__ void noise_kernel(const NoiseParams params) {
  const Size index = get_element_index();
  if (index < params.count) params.sample(params.random.get_key(), index);
}

}  // namespace

void sample_noise(const NoiseParams& params, const LaunchContext& context) {
  launch_kernel(noise_kernel, LaunchShape::make_elementwise(params.count), params, context);
}

}  // namespace maxmorph
