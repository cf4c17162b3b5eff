// Views of memory that the caller owns. What is constexpr in csrc/core also runs on the GPU.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

namespace maxmorph {

using Size = std::ptrdiff_t;

enum class DType { Bool, U8, I8, U16, I16, U32, I32, U64, I64, F32, F64 };

// An array seen as planes: its last two axes are rows and columns. Strides are in bytes.
struct Stack {
  struct Axis {
    Size length, stride;
  };

  char* data;
  DType dtype;
  Size planes, height, width;
  Size row_stride, column_stride;
  std::vector<Axis> leading_axes;  // the last axis first

  char* at(Size plane, Size y, Size x) const {
    char* pixel = data + y * row_stride + x * column_stride;
    for (const Axis& axis : leading_axes) {
      pixel += plane % axis.length * axis.stride;
      plane /= axis.length;
    }
    return pixel;
  }
};

// The half-open range [begin, end).
struct Span {
  Size begin, end;

  constexpr Size size() const { return end - begin; }
  constexpr bool contains(Size position) const { return position >= begin && position < end; }
};

constexpr Span get_hull(Span a, Span b) {
  return {std::min(a.begin, b.begin), std::max(a.end, b.end)};
}

constexpr Size divide_up(Size value, Size divisor) { return (value + divisor - 1) / divisor; }
constexpr Size round_up(Size value, Size step) { return divide_up(value, step) * step; }

// A partition of [0, length) into spans of `step`; the last may be shorter.
struct Split {
  Size length, step;

  // The fewest spans of at most about `max_step`, as equal as multiples of `alignment` allow.
  static constexpr Split make_even(Size length, Size max_step, Size alignment = 1) {
    return {length, round_up(divide_up(length, divide_up(length, max_step)), alignment)};
  }

  constexpr Size count() const { return divide_up(length, step); }
  constexpr Span operator[](Size index) const {
    return {index * step, std::min((index + 1) * step, length)};
  }
};

struct Box {
  Span planes, rows, columns;
};

// A partition of a stack into boxes, indexed in row-major order.
struct Grid {
  Split planes, rows, columns;

  constexpr Size count() const { return planes.count() * rows.count() * columns.count(); }
  constexpr Box operator[](Size box) const {
    const Size grid_row = box / columns.count();
    return {planes[grid_row / rows.count()], rows[grid_row % rows.count()],
            columns[box % columns.count()]};
  }
};

}  // namespace maxmorph
