// The interface of dilation and erosion on each device. The caller validates the shapes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <span>
#include <type_traits>
#include <vector>

#include "core/border.h"
#include "core/dtype.h"
#include "core/launch_context.h"
#include "core/view.h"

namespace maxmorph {

// An array with at least one axis and one element. Strides are in bytes. On a GPU it is
// C-contiguous.
struct Volume {
  char* data;
  DType dtype;
  std::vector<Size> shape, strides;
};

inline Size count_pixels(const Volume& image) {
  Size count = 1;
  for (Size length : image.shape) count *= length;
  return count;
}

inline bool has_nonzero_offset(Span offsets) { return offsets.begin != 0 || offsets.end != 1; }

// result[p] = the maximum, or with `erode` the minimum, of image[p + offset] + height over the
// offsets of a structuring element. Integer sums saturate, and NaN propagates.
struct Stage {
  bool erode;
  // The element as boxes of offsets, [box][axis], in host memory. It is one flat box of any shape,
  // or else runs: boxes that are one pixel thick on all axes but one, which they share.
  std::vector<Span> boxes;
  // Empty if flat; else one for each offset, box by box. Integral values for integer images.
  std::vector<double> heights;
  Mode mode;
  // The bytes of one pixel, for Mode::Constant.
  char constant[8];
};

// Applies one or more stages to `image`, each with its own border mode, and writes `result`, which
// has the image's shape and dtype and does not overlap it.
void morphology(const Volume& image, std::span<const Stage> stages, const Volume& result,
                const LaunchContext& context);

// Adds a height to a pixel as clamp(pixel, lowest, highest) + addend. For integers the addition
// wraps, and the clamp makes the result saturate; floats need no clamp.
template <class T>
struct SaturatingAddend {
  T addend, lowest, highest;
};

// `max_value` is 1 for bool.
template <class T>
SaturatingAddend<T> make_saturating_addend(double height,
                                           T max_value = std::numeric_limits<T>::max()) {
  if constexpr (std::is_floating_point_v<T>) {
    return {static_cast<T>(height), 0, 0};
  } else {
    using Wide = __int128;
    const Wide min_value = std::numeric_limits<T>::min(), range = max_value - min_value;
    const Wide addend =
        std::clamp(static_cast<Wide>(std::clamp(height, -1e20, 1e20)), -range, range);
    return {static_cast<T>(addend), static_cast<T>(std::max(min_value, min_value - addend)),
            static_cast<T>(std::min<Wide>(max_value, max_value - addend))};
  }
}

// Calls body(T{}) with the arithmetic type of a pixel, which is std::uint8_t for bool.
template <class Body>
void dispatch_pixel_type(DType dtype, Body body) {
  dispatch_dtype(dtype, [&](auto pixel) {
    body(std::conditional_t<std::is_same_v<decltype(pixel), BoolByte>, std::uint8_t,
                            decltype(pixel)>{});
  });
}

inline Size get_item_size(DType dtype) {
  Size bytes = 0;
  dispatch_dtype(dtype, [&](auto pixel) { bytes = sizeof pixel; });
  return bytes;
}

}  // namespace maxmorph
