// What the methods of a rank filter share: the window's geometry and the tiling.
#pragma once

#include "cpu/morphology/pass.h"
#include "cpu/morphology/window_mask.h"
#include "cpu/simd/kernel_table.h"

namespace maxmorph {

struct RankProblem {
  RankProblem(const Kernels& kernels, const Volume& image, const Stage& stage, Size rank);

  Size get_window_length(std::size_t axis) const { return layout.axes[axis].offsets.size(); }

  // Halves the tile's sides, other than that on `fixed_axis`, until its buffer has at most
  // `max_bytes`. A boundary between columns counts as `row_cost_bytes` of halo.
  void limit_tile(Size max_bytes, Size row_cost_bytes, std::size_t fixed_axis = 0);

  const Kernels& kernels;
  TileLayout layout;
  DType dtype;
  Size rank, window_pixels, image_pixels;
  bool is_box;
  std::vector<WindowRuns> runs;  // for each of the layout's axes; empty where it has no offsets
};

// Each method's estimate of its cycles for one output, which is infinite where it does not apply,
// and its pass.
double estimate_square_median_cycles(const RankProblem& problem);
double estimate_network_cycles(const RankProblem& problem);
double estimate_transposed_network_cycles(const RankProblem& problem);
double estimate_histogram_cycles(const RankProblem& problem);
double estimate_ordinal_cycles(const RankProblem& problem);
std::unique_ptr<const Pass> make_square_median_pass(RankProblem& problem);
std::unique_ptr<const Pass> make_network_pass(RankProblem& problem);
std::unique_ptr<const Pass> make_transposed_network_pass(RankProblem& problem);
std::unique_ptr<const Pass> make_histogram_pass(RankProblem& problem);
std::unique_ptr<const Pass> make_ordinal_pass(RankProblem& problem);

}  // namespace maxmorph
