// What each instruction set provides. Plain data alone crosses this line: an inline function
// called from both sides could be linked in its AVX-512 version.
#pragma once

#include <cstdint>

#include "core/view.h"

namespace maxmorph {

// The widest vector, in floats.
constexpr int kMaxLanes = 16;
// Kernels may read, and ignore, this many floats past the end of a source row.
constexpr Size kRowSlack = 64;

// Each topic's cpu/<topic>/params.h defines its table, so that only its users depend on it.
struct FeatureKernels;
struct ForestKernels;
struct MaxoutKernels;
struct MorphologyKernels;

struct Kernels {
  const char* name;
  int lanes;

  void (*load_row)(const char* from, Size stride, DType dtype, float* to, Size count);
  // Integers are rounded and clipped.
  void (*store_row)(const float* from, char* to, Size stride, DType dtype, Size count);
  void (*copy_row)(const char* from, Size from_stride, char* to, Size to_stride, Size item_bytes,
                   Size count);

  const MaxoutKernels* maxout;
  const MorphologyKernels* morphology;

  const FeatureKernels* features;
  const ForestKernels* forest;
};

}  // namespace maxmorph
