// Data-oblivious selection of a rank from each of several overlapping windows.
//
// The windows, one step apart along an axis, are bisected recursively. Each group sorts the pixels
// that all its windows share, and keeps only those that can still have the rank; its halves merge
// their own pixels into them. Sorted sets of pixels are reused wherever they recur. The idea is
// that of Andrew Adams, "Fast Median Filters Using Separable Sorting Networks", applied to runs so
// that it serves any footprint.
#pragma once

#include <vector>

#include "cpu/morphology/rank_problem.h"

namespace maxmorph {

struct SelectionNetwork {
  // Input `line * input_length + position` is the pixel at that position of the runs' line.
  Size input_length, slot_count;
  std::vector<SelectionProgram::Load> loads;
  std::vector<SelectionProgram::Exchange> exchanges;
  std::vector<SelectionProgram::Step> steps;
};

// `output_count` is a power of two. The window must have few enough pixels for 16-bit slots.
SelectionNetwork build_selection_network(const WindowRuns& window, Size rank, Size output_count);

}  // namespace maxmorph
