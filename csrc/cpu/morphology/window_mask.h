// A flat structuring element as a mask over its bounding box, from which its runs along any axis
// are found.
#pragma once

#include "cpu/morphology/tile_loader.h"

namespace maxmorph {

// A window's maximal runs of pixels along one axis.
struct WindowRuns {
  struct Run {
    std::size_t line;  // an index into `line_starts`
    Span positions;    // within the bounding box
  };

  std::size_t axis;
  std::vector<Run> runs;
  // For each line that has a run, the flat index in the bounding box of its position 0.
  std::vector<Size> line_starts;
};

class WindowMask {
 public:
  // `boxes` are those of `layout`, for an image of `ndim` axes.
  WindowMask(const TileLayout& layout, std::span<const Span> boxes, std::size_t ndim);

  Size size() const { return mask_.size(); }
  Size count_pixels() const { return std::ranges::count(mask_, 1); }
  WindowRuns find_runs(std::size_t axis) const;

 private:
  void fill_box(const Span* box, std::size_t axis, char* target);

  const TileLayout& layout_;
  std::vector<Size> strides_;
  std::vector<char> mask_;
};

// Converts a flat index in the bounding box of the layout's window to an offset under `strides`.
Size get_window_offset(const TileLayout& layout, Size index, std::span<const Size> strides);

}  // namespace maxmorph
