// Rows of any pixel type to and from float, as loops that the compiler vectorises.
#include "core/dtype.h"
#include "cpu/simd/entry_points.h"
#include "cpu/simd/simd.h"

namespace maxmorph::MAXMORPH_ISA {
namespace {

// Calls body(stride), as a compile-time constant where that lets the loop vectorise. Interleaved
// and reversed rows are specialised only for the usual pixel types, to limit compile time.
template <class T, class Body>
void dispatch_stride(Size stride, Body body) {
  constexpr int kBytes = sizeof(T);
  if (stride == kBytes) return body(Constant<kBytes>{});
  if constexpr (std::is_same_v<T, std::uint8_t> || std::is_same_v<T, std::uint16_t> ||
                std::is_same_v<T, float>) {
    if (stride == 2 * kBytes) return body(Constant<2 * kBytes>{});
    if (stride == 3 * kBytes) return body(Constant<3 * kBytes>{});
    if (stride == 4 * kBytes) return body(Constant<4 * kBytes>{});
    if (stride == -kBytes) return body(Constant<-kBytes>{});
  }
  body(stride);
}

template <class T>
void copy_items(const char* from, Size from_stride, char* to, Size to_stride, Size count) {
  const auto copy = [=](auto from_step, auto to_step) {
    for (Size i = 0; i < count; ++i) {
      T item;
      __builtin_memcpy(&item, from + i * from_step, sizeof item);
      __builtin_memcpy(to + i * to_step, &item, sizeof item);
    }
  };
  if (to_stride != sizeof(T)) return copy(from_stride, to_stride);
  dispatch_stride<T>(from_stride, [=](auto step) { copy(step, Constant<sizeof(T)>{}); });
}

}  // namespace

void load_row(const char* from, Size stride, DType dtype, float* to, Size count) {
  dispatch_dtype(dtype, [=]<class T>(T) {
    dispatch_stride<T>(stride, [=](auto step) {
      for (Size i = 0; i < count; ++i) {
        T pixel;
        __builtin_memcpy(&pixel, from + i * step, sizeof pixel);
        to[i] = static_cast<float>(pixel);
      }
    });
  });
}

void store_row(const float* from, char* to, Size stride, DType dtype, Size count) {
  dispatch_dtype(dtype, [=]<class T>(T) {
    dispatch_stride<T>(stride, [=](auto step) {
      for (Size i = 0; i < count; ++i) {
        const T pixel = saturate_cast(from[i], T{});
        __builtin_memcpy(to + i * step, &pixel, sizeof pixel);
      }
    });
  });
}

void copy_row(const char* from, Size from_stride, char* to, Size to_stride, Size item_bytes,
              Size count) {
  const auto copy = item_bytes == 1   ? copy_items<std::uint8_t>
                    : item_bytes == 2 ? copy_items<std::uint16_t>
                    : item_bytes == 4 ? copy_items<float>
                                      : copy_items<std::uint64_t>;
  copy(from, from_stride, to, to_stride, count);
}

}  // namespace maxmorph::MAXMORPH_ISA
