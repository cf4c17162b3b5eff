// What a GPU back end needs from the library that owns the arrays. The CPU ignores it.
#pragma once

#include <cstdint>
#include <functional>

#include "core/view.h"

namespace maxmorph {

// Float16 uses one product whatever the output's dtype, so that its error can be measured.
enum class TensorCores { Never, WhereFaster, WherePossible, Float16 };

struct LaunchContext {
  std::uintptr_t stream = 0;
  TensorCores tensor_cores = TensorCores::Never;
  // Device memory that stays valid for all work that this call puts on the stream.
  std::function<void*(Size bytes)> allocate;
};

}  // namespace maxmorph
