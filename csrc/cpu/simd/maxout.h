// One instruction set's maxout kernels, which cpu/maxout/params.h documents.
#pragma once

#include "cpu/maxout/params.h"

namespace maxmorph::MAXMORPH_ISA {

extern const SpectralKernel spectral_kernels[kSpectralKernelCount];
extern const BackwardKernels backward_kernels;
extern const SpectralBackwardKernels spectral_backward_kernels;

}  // namespace maxmorph::MAXMORPH_ISA
