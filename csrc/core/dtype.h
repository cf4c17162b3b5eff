// Pixel types, and conversion to them from float, for every instruction set and the GPU.
#pragma once

#include <math.h>

#include <cstdint>
#include <limits>

#include "core/view.h"

// Always inlined, so that the linker cannot share one instruction set's copy with another.
#if defined(__CUDACC__)
#define MAXMORPH_PORTABLE __host__ __device__ __forceinline__
#else
#define MAXMORPH_PORTABLE __attribute__((always_inline)) inline
#endif

namespace maxmorph {

// NumPy's bool, for which any nonzero byte is true.
struct BoolByte {
  std::uint8_t byte;

  MAXMORPH_PORTABLE explicit operator float() const { return byte != 0; }
};

// Calls body(T{}) for the type that `dtype` names.
template <class Body>
MAXMORPH_PORTABLE void dispatch_dtype(DType dtype, Body body) {
  switch (dtype) {
    case DType::Bool:
      return body(BoolByte{});
    case DType::U8:
      return body(std::uint8_t{});
    case DType::I8:
      return body(std::int8_t{});
    case DType::U16:
      return body(std::uint16_t{});
    case DType::I16:
      return body(std::int16_t{});
    case DType::U32:
      return body(std::uint32_t{});
    case DType::I32:
      return body(std::int32_t{});
    case DType::U64:
      return body(std::uint64_t{});
    case DType::I64:
      return body(std::int64_t{});
    case DType::F32:
      return body(float{});
    case DType::F64:
      return body(double{});
  }
}

// Integers are rounded and clipped, and NaN becomes the lowest.
template <class T>
MAXMORPH_PORTABLE T saturate_cast(float value, T) {
  constexpr T lowest = std::numeric_limits<T>::lowest(), highest = std::numeric_limits<T>::max();
  const float rounded = rintf(value > float{lowest} ? value : float{lowest});
  if constexpr (sizeof(T) < 4) {
    return static_cast<int>(rounded < float{highest} ? rounded : float{highest});
  } else {  // `highest` is not representable as float: it rounds up, out of T's range
    return rounded < static_cast<float>(highest) ? static_cast<T>(rounded) : highest;
  }
}
MAXMORPH_PORTABLE BoolByte saturate_cast(float value, BoolByte) { return {value > 0.5f}; }
MAXMORPH_PORTABLE float saturate_cast(float value, float) { return value; }
MAXMORPH_PORTABLE double saturate_cast(float value, double) { return value; }

}  // namespace maxmorph
