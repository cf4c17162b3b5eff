// Rank filters as passes: the window, and the choice among the methods.
#pragma once

#include "cpu/morphology/pass.h"
#include "cpu/simd/kernel_table.h"

namespace maxmorph {

// A method other than `Fastest` is for tests and benchmarks. Where it does not apply, or would
// exceed its limits, `Ordinals` replaces it.
enum class RankMethod { Fastest, SquareMedian, Network, TransposedNetwork, Histogram, Ordinals };

struct RankSelection {
  Size rank;  // from 0, in ascending order
  RankMethod method = RankMethod::Fastest;
};

// `stage` gives the window and the border mode, and must outlive the pass. The result is
// unspecified where the window contains a NaN.
std::unique_ptr<const Pass> plan_rank_pass(const Kernels& kernels, const Volume& image,
                                           const Stage& stage, RankSelection selection);

}  // namespace maxmorph
