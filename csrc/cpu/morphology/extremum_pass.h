// Dilation and erosion as passes.
#pragma once

#include "cpu/morphology/pass.h"

namespace maxmorph {

// Appends the passes that make up `stage`, which must outlive them.
void plan_extremum_passes(const MorphologyKernels& kernels, const Volume& image, const Stage& stage,
                          Passes& passes);

}  // namespace maxmorph
