// The optimiser's small matrix products. CuPy refuses to call cuBLAS while a graph is captured.
#pragma once

#include "core/launch_context.h"
#include "core/view.h"

namespace maxmorph {

// Plane by plane. All three hold float32, or all float64.
void matmul(const Stack& left, const Stack& right, const Stack& result,
            const LaunchContext& context);

}  // namespace maxmorph
