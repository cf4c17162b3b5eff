#include "cpu/morphology/window_mask.h"

#include <cstring>

namespace maxmorph {

WindowMask::WindowMask(const TileLayout& layout, std::span<const Span> boxes, std::size_t ndim)
    : layout_(layout), strides_(layout.axes.size()) {
  Size count = 1;
  for (std::size_t axis = strides_.size(); axis-- > 0; count *= layout.axes[axis].offsets.size()) {
    strides_[axis] = count;
  }
  mask_.resize(count);
  for (std::size_t i = 0; i < boxes.size(); i += ndim) {
    fill_box(&boxes[i], TileLayout::kSliceAxis, mask_.data());
  }
}

void WindowMask::fill_box(const Span* box, std::size_t axis, char* target) {
  const Span span = box[axis - TileLayout::kSliceAxis];
  target += (span.begin - layout_.axes[axis].offsets.begin) * strides_[axis];
  if (axis + 1 == strides_.size()) {
    std::memset(target, 1, span.size());
    return;
  }
  for (Size i = 0; i < span.size(); ++i) fill_box(box, axis + 1, target + i * strides_[axis]);
}

WindowRuns WindowMask::find_runs(std::size_t axis) const {
  const Size length = layout_.axes[axis].offsets.size(), stride = strides_[axis];
  WindowRuns found{axis, {}, {}};
  for (Size outer = 0; outer < size(); outer += length * stride) {
    for (Size start = outer; start < outer + stride; ++start) {
      const std::size_t previous_count = found.runs.size();
      for (Size end = 0; end < length; ++end) {
        const Size begin = end;
        while (end < length && mask_[start + end * stride]) ++end;
        if (end > begin) found.runs.push_back({found.line_starts.size(), {begin, end}});
      }
      if (found.runs.size() > previous_count) found.line_starts.push_back(start);
    }
  }
  return found;
}

Size get_window_offset(const TileLayout& layout, Size index, std::span<const Size> strides) {
  Size offset = 0;
  for (std::size_t axis = strides.size(); axis-- > 0;) {
    const Size length = layout.axes[axis].offsets.size();
    offset += index % length * strides[axis];
    index /= length;
  }
  return offset;
}

}  // namespace maxmorph
