// Packing of weights for the tensor cores, for callers that the host compiler builds.
#pragma once

#include "core/maxout.h"

namespace maxmorph {

// Whether the tensor-core kernel supports a layer's shape.
bool can_pack_weights(const Weights& weights);

// Returns the value for Layer::packed_weights, which is one allocation from `context`; or null,
// without an allocation, for an unsupported shape.
const void* pack_weights(const Layer& layer, const LaunchContext& context);

}  // namespace maxmorph
