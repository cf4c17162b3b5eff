#pragma once

#include "bindings/arguments.h"
#include "core/maxout.h"

namespace maxmorph {

// `spec` is a maxmorph._maxout.kernels.LayerSpec.
Layer to_layer(py::handle spec);

}  // namespace maxmorph
