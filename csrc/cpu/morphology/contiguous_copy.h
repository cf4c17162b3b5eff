// Copies of strided images in C order.
#pragma once

#include "core/morphology.h"
#include "cpu/simd/kernel_table.h"

namespace maxmorph {

// Rows up to this length leave vectors nearly empty.
constexpr Size kMaxShortRowLength = 12;

bool is_c_contiguous(const Volume& image);

// Copies `slices` along the first axis, beyond whose ends the image repeats. `data` replaces
// `image.data`.
void copy_slices(const Kernels& kernels, const Volume& image, const char* data, Span slices,
                 char* target);

}  // namespace maxmorph
