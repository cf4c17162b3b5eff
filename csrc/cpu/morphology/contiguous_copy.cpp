#include "cpu/morphology/contiguous_copy.h"

namespace maxmorph {
namespace {

// Short rows are copied column by column, this many rows at a time.
constexpr Size kBlockRows = 512;

struct CopyAxis {
  Size length, source_stride, target_stride;
};

void copy_axes(const Kernels& kernels, std::span<const CopyAxis> axes, const char* source,
               char* target) {
  const CopyAxis &outer = axes.front(), &inner = axes.back();
  const Size item_size = inner.target_stride;
  if (axes.size() == 1) {
    kernels.copy_row(source, inner.source_stride, target, item_size, item_size, inner.length);
  } else if (axes.size() == 2 && inner.length <= kMaxShortRowLength) {
    for (Size y = 0; y < outer.length; y += kBlockRows) {
      for (Size x = 0; x < inner.length; ++x) {
        kernels.copy_row(source + y * outer.source_stride + x * inner.source_stride,
                         outer.source_stride, target + y * outer.target_stride + x * item_size,
                         outer.target_stride, item_size, std::min(kBlockRows, outer.length - y));
      }
    }
  } else {
    for (Size i = 0; i < outer.length; ++i) {
      copy_axes(kernels, axes.subspan(1), source + i * outer.source_stride,
                target + i * outer.target_stride);
    }
  }
}

}  // namespace

bool is_c_contiguous(const Volume& image) {
  Size stride = get_item_size(image.dtype);
  for (std::size_t axis = image.shape.size(); axis-- > 0; stride *= image.shape[axis]) {
    if (image.shape[axis] > 1 && image.strides[axis] != stride) return false;
  }
  return true;
}

void copy_slices(const Kernels& kernels, const Volume& image, const char* data, Span slices,
                 char* target) {
  const Size length = image.shape[0];
  for (Size next = slices.begin; next < slices.end;) {
    const Size first = Border{Mode::Wrap, 0}.map_index(next, length);
    const Size count = std::min(slices.end - next, length - first);
    std::vector<CopyAxis> axes;  // merged wherever the strides allow
    Size bytes = get_item_size(image.dtype);
    for (std::size_t i = image.shape.size(); i-- > 0;) {
      const CopyAxis axis{i == 0 ? count : image.shape[i], image.strides[i], bytes};
      if (!axes.empty() &&
          (axis.length == 1 || axis.source_stride == axes[0].source_stride * axes[0].length)) {
        axes[0].length *= axis.length;
      } else {
        axes.insert(axes.begin(), axis);
      }
      bytes *= axis.length;
    }
    copy_axes(kernels, axes, data + first * image.strides[0], target);
    next += count;
    target += bytes;
  }
}

}  // namespace maxmorph
