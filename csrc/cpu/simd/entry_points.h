// One instruction set's entry points; cpu/simd/kernel_table.h documents them.
#pragma once

#include "cpu/simd/kernel_table.h"

namespace maxmorph::MAXMORPH_ISA {

void load_row(const char* from, Size stride, DType dtype, float* to, Size count);
void store_row(const float* from, char* to, Size stride, DType dtype, Size count);
void copy_row(const char* from, Size from_stride, char* to, Size to_stride, Size item_bytes,
              Size count);

extern const MaxoutKernels maxout_kernels;
extern const MorphologyKernels morphology_kernels;

extern const FeatureKernels feature_kernels;
extern const ForestKernels forest_kernels;

}  // namespace maxmorph::MAXMORPH_ISA
