// Views of arrays in a form that a kernel can take as a parameter, and their division into tiles.
#pragma once

#include <stdexcept>

#include "core/border.h"
#include "core/dtype.h"
#include "cuda/runtime/launch.h"
#include "cuda/runtime/ptx.h"

namespace maxmorph {

// The element type of float16 activations, which exist only between the layers of a net.
struct Half {
  std::uint16_t bits;

  __device__ explicit operator float() const { return from_half(bits); }
};

__device__ __forceinline__ Half saturate_cast(float value, Half) { return {to_half(value)}; }

// Out of line: its 64-bit division would otherwise be repeated in every unrolled loop.
inline __device__ __attribute__((noinline)) Size map_outside_index(Mode mode, Size index,
                                                                   Size length) {
  return Border{mode, 0}.map_index(index, length);
}

// Border::map_index, with only the common case inlined.
__device__ __forceinline__ Size map_index(Border border, Size index, Size length) {
  const bool is_inside = static_cast<std::size_t>(index) < static_cast<std::size_t>(length);
  return is_inside ? index : map_outside_index(border.mode, index, length);
}

// One thread's positions in a rectangle that its block covers in row-major order. Advancing needs
// no division.
struct BlockCursor {
  int column_count, row, column, row_step, column_step;

  __device__ explicit BlockCursor(int column_count)
      : column_count(column_count),
        row(threadIdx.x / column_count),
        column(threadIdx.x % column_count),
        row_step(blockDim.x / column_count),
        column_step(blockDim.x % column_count) {}

  __device__ void advance() {
    row += row_step, column += column_step;
    if (column >= column_count) ++row, column -= column_count;
  }
};

// Strides are in bytes.
struct Plane {
  char* data;
  DType dtype;
  bool is_half;  // overrides dtype
  Size height, width, row_stride, column_stride;

  // Calls body(T{}) for the element type. The common types avoid the jump table.
  template <class Body>
  __device__ __forceinline__ void dispatch_type(Body body) const {
    if (is_half) {
      body(Half{});
    } else if (dtype == DType::F32) {
      body(float{});
    } else {
      dispatch_dtype(dtype, body);
    }
  }

  __device__ char* get_address(Size y, Size x) const {
    return data + y * row_stride + x * column_stride;
  }
  __device__ bool contains(Size y, Size x) const {
    return y >= 0 && y < height && x >= 0 && x < width;
  }

  __device__ float load_pixel(const char* address) const {
    float value = 0;
    dispatch_type([&](auto type) {
      value = static_cast<float>(*reinterpret_cast<const decltype(type)*>(address));
    });
    return value;
  }

  __device__ void store_pixel(char* address, float value) const {
    dispatch_type([&](auto type) {
      *reinterpret_cast<decltype(type)*>(address) = saturate_cast(value, type);
    });
  }

  // The block calls visit(row, column, value) once for each pixel of a rectangle, which may extend
  // beyond the border.
  template <class Visit>
  __device__ void read_rectangle(Border border, Size top, Size left, int row_count,
                                 int column_count, Visit visit) const {
    // Loads in flight per thread; issued singly, their latency would dominate.
    constexpr int kBatch = 4;
    const bool is_inside =
        contains(top, left) && contains(top + row_count - 1, left + column_count - 1);
    const char* origin = is_inside ? get_address(top, left) : nullptr;
    for (BlockCursor cursor(column_count); cursor.row < row_count;) {
      const char* addresses[kBatch];
      bool is_constant[kBatch] = {};
      BlockCursor next = cursor;
#pragma unroll
      for (int i = 0; i < kBatch; ++i, next.advance()) {
        if (next.row >= row_count) {
          addresses[i] = data;
        } else if (is_inside) {
          addresses[i] = origin + next.row * row_stride + next.column * column_stride;
        } else {
          const Size y = map_index(border, top + next.row, height);
          const Size x = map_index(border, left + next.column, width);
          is_constant[i] = y < 0 || x < 0;
          addresses[i] = is_constant[i] ? data : get_address(y, x);
        }
      }
      float pixels[kBatch];
      dispatch_type([&](auto type) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          pixels[i] = static_cast<float>(*reinterpret_cast<const decltype(type)*>(addresses[i]));
        }
      });
#pragma unroll
      for (int i = 0; i < kBatch; ++i, cursor.advance()) {
        if (cursor.row >= row_count) continue;
        visit(cursor.row, cursor.column, is_constant[i] ? border.constant : pixels[i]);
      }
    }
  }
};

// A batch of images with channels.
struct DeviceImage {
  static constexpr int kMaxBatchAxes = 8;

  Plane first_plane;
  Size batch_size, channel_stride;
  int channel_count, batch_axis_count;
  Stack::Axis batch_axes[kMaxBatchAxes];

  // With several channels, they are the stack's innermost leading axis.
  static DeviceImage from_stack(const Stack& stack, int channel_count = 1) {
    DeviceImage image{};
    image.first_plane = {stack.data,       stack.dtype,        false, stack.height, stack.width,
                         stack.row_stride, stack.column_stride};
    image.batch_size = stack.planes / channel_count;
    image.channel_count = channel_count;
    auto axis = stack.leading_axes.begin();
    if (channel_count > 1) image.channel_stride = axis++->stride;
    for (int& count = image.batch_axis_count; axis != stack.leading_axes.end(); ++axis) {
      if (axis->length == 1) continue;
      Stack::Axis* inner = count ? &image.batch_axes[count - 1] : nullptr;
      if (inner && inner->stride * inner->length == axis->stride) {
        inner->length *= axis->length;
      } else if (count < kMaxBatchAxes) {
        image.batch_axes[count++] = *axis;
      } else {
        throw std::invalid_argument("an array on the GPU may have 8 strided batch axes at most");
      }
    }
    return image;
  }

  // A contiguous float32 or float16 image of this one's batch size, height and width.
  DeviceImage make_contiguous(char* data, int channels, bool is_half) const {
    const Size item = is_half ? sizeof(Half) : sizeof(float);
    const Size row = first_plane.width * item, plane = first_plane.height * row;
    return {{data, DType::F32, is_half, first_plane.height, first_plane.width, row, item},
            batch_size,
            plane,
            channels,
            1,
            {{batch_size, channels * plane}}};
  }

  __device__ Plane get_plane(unsigned batch_index, int channel = 0) const {
    Plane plane = first_plane;
    plane.data += channel * channel_stride;
#pragma unroll 1
    for (int axis = 0; axis < batch_axis_count; ++axis) {
      const unsigned length = batch_axes[axis].length;
      const unsigned outer = axis + 1 == batch_axis_count ? 0 : batch_index / length;
      plane.data += (batch_index - outer * length) * batch_axes[axis].stride;
      batch_index = outer;
    }
    return plane;
  }
};

// Planes divided into tiles, numbered in row-major order.
struct TileGrid {
  struct Origin {
    unsigned plane;
    Size y, x;
  };

  int tile_height, tile_width;
  unsigned row_count, column_count;
  Size count;

  static TileGrid make(Size plane_count, Size height, Size width, int tile_height, int tile_width) {
    const Size rows = divide_up(height, tile_height), columns = divide_up(width, tile_width);
    return {tile_height, tile_width, unsigned(rows), unsigned(columns),
            plane_count * rows * columns};
  }
  // One plane of tiles for each batch item.
  static TileGrid make(const DeviceImage& image, int tile_height, int tile_width) {
    const Plane& plane = image.first_plane;
    return make(image.batch_size, plane.height, plane.width, tile_height, tile_width);
  }

  __device__ Origin get_origin(unsigned tile) const {
    const unsigned row = tile / column_count;
    return {row / row_count, Size{row % row_count} * tile_height,
            Size{tile % column_count} * tile_width};
  }
};

}  // namespace maxmorph
