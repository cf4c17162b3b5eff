// The border rules of scipy.ndimage.
#pragma once

#include <algorithm>

#include "core/view.h"

namespace maxmorph {

enum class Mode { Reflect, Mirror, Nearest, Wrap, Constant };

struct Border {
  Mode mode;
  float constant;

  // The index in [0, length) that supplies the value at `position`, or -1 for `constant`.
  constexpr Size map_index(Size position, Size length) const {
    if (position >= 0 && position < length) return position;
    const auto phase = [position](Size period) {
      const Size remainder =
          position >= -period && position < period ? position : position % period;
      return remainder < 0 ? remainder + period : remainder;
    };
    switch (mode) {
      case Mode::Reflect: {
        const Size index = phase(2 * length);
        return index < length ? index : 2 * length - 1 - index;
      }
      case Mode::Mirror: {
        const Size index = phase(std::max<Size>(2 * length - 2, 1));
        return index < length ? index : 2 * length - 2 - index;
      }
      case Mode::Nearest:
        return position < 0 ? 0 : length - 1;
      case Mode::Wrap:
        return phase(length);
      default:
        return -1;
    }
  }
};

// The input positions, inside the image or not, that the windows of some outputs cover.
constexpr Span get_input_span(Span outputs, Size window) {
  return {outputs.begin - window / 2, outputs.end + (window - 1) / 2};
}

// The part of `span` inside [0, length).
constexpr Span clip_span(Span span, Size length) {
  const Size begin = std::min(std::max<Size>(span.begin, 0), span.end);
  return {begin, std::min(std::max(length, begin), span.end)};
}

// Calls visit(position) for the positions of `outer` that are not in `inner`.
template <class Visit>
void for_each_outside(Span outer, Span inner, Visit visit) {
  for (Size index = outer.begin; index < inner.begin; ++index) visit(index);
  for (Size index = inner.end; index < outer.end; ++index) visit(index);
}

}  // namespace maxmorph
