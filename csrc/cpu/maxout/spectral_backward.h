// The spectral form of the backward pass, for layers with several channels and few units.
#pragma once

#include "core/maxout.h"
#include "cpu/simd/kernel_table.h"

namespace maxmorph {

// Computes all gradients and returns true, unless the form is unsuitable or estimated to be slower.
bool try_spectral_backward(const Kernels& kernels, const BackwardParams& params);

}  // namespace maxmorph
