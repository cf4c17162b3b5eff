#include "cpu/morphology/rank_pass.h"

#include <cmath>

#include "cpu/morphology/rank_problem.h"

namespace maxmorph {

RankProblem::RankProblem(const Kernels& kernels, const Volume& image, const Stage& stage, Size rank)
    : kernels(kernels),
      layout(image, stage, stage.boxes,
             kernels.morphology->get_extremum_kernels(image.dtype, false).slide),
      dtype(image.dtype),
      rank(rank),
      image_pixels(count_pixels(image)),
      runs(layout.axes.size()) {
  const WindowMask mask(layout, stage.boxes, image.shape.size());
  window_pixels = mask.count_pixels();
  is_box = window_pixels == mask.size();
  for (std::size_t axis = 0; axis < runs.size(); ++axis) {
    if (get_window_length(axis) > 1) runs[axis] = mask.find_runs(axis);
  }
}

void RankProblem::limit_tile(Size max_bytes, Size row_cost_bytes, std::size_t fixed_axis) {
  const Size pixel_bytes = layout.columns().stride;
  for (;;) {
    double bytes = pixel_bytes, max_ratio = 1;
    TileAxis* longest = nullptr;
    for (std::size_t i = 0; i < layout.axes.size(); ++i) {
      TileAxis& axis = layout.axes[i];
      bytes *= layout.get_buffer_length(i);
      const bool is_column_axis = &axis == &layout.columns();
      const double boundary_cost =
          axis.get_halo() + (is_column_axis ? 1.0 * row_cost_bytes / pixel_bytes : 1.0 / 16);
      const double ratio = axis.tile_length / boundary_cost;
      if (i != fixed_axis && axis.tile_length > 1 && ratio > max_ratio) {
        max_ratio = ratio;
        longest = &axis;
      }
    }
    if (bytes <= max_bytes || !longest) return;
    const Size half = divide_up(longest->tile_length, 2);
    const Size alignment =
        longest == &layout.columns() ? divide_up(kernels.morphology->slot_bytes, pixel_bytes) : 4;
    longest->tile_length = half > alignment ? round_up(half, alignment) : half;
  }
}

std::unique_ptr<const Pass> plan_rank_pass(const Kernels& kernels, const Volume& image,
                                           const Stage& stage, RankSelection selection) {
  const struct {
    RankMethod method;
    double (*estimate_cycles)(const RankProblem&);
    std::unique_ptr<const Pass> (*make_pass)(RankProblem&);
  } candidates[] = {
      {RankMethod::SquareMedian, estimate_square_median_cycles, make_square_median_pass},
      {RankMethod::Network, estimate_network_cycles, make_network_pass},
      {RankMethod::TransposedNetwork, estimate_transposed_network_cycles,
       make_transposed_network_pass},
      {RankMethod::Histogram, estimate_histogram_cycles, make_histogram_pass},
      {RankMethod::Ordinals, estimate_ordinal_cycles, make_ordinal_pass},
  };
  RankProblem problem(kernels, image, stage, selection.rank);
  auto make_pass = make_ordinal_pass;
  double min_cycles = INFINITY;
  for (const auto& candidate : candidates) {
    if (selection.method != RankMethod::Fastest && selection.method != candidate.method) continue;
    const double cycles = candidate.estimate_cycles(problem);
    if (cycles < min_cycles) {
      min_cycles = cycles;
      make_pass = candidate.make_pass;
    }
  }
  return make_pass(problem);
}

}  // namespace maxmorph
