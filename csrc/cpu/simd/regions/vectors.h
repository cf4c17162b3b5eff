// Vector operations of the region kernels. They use the compiler's builtins, because parsing
// <immintrin.h> would take longer than compiling the kernels.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#define MAXMORPH_ALWAYS_INLINE __attribute__((always_inline)) inline

namespace maxmorph::regions::MAXMORPH_ISA {

#if defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T>
struct VectorTraits {
  typedef T Type __attribute__((vector_size(kVectorBytes)));
  struct __attribute__((packed, may_alias)) Unaligned {
    Type value;
  };
};

template <class T>
using Vector = typename VectorTraits<T>::Type;

template <class T>
MAXMORPH_ALWAYS_INLINE Vector<T> load(const T* source) {
  return reinterpret_cast<const typename VectorTraits<T>::Unaligned*>(source)->value;
}

template <class T>
MAXMORPH_ALWAYS_INLINE void store(T* destination, Vector<T> value) {
  reinterpret_cast<typename VectorTraits<T>::Unaligned*>(destination)->value = value;
}

template <class T>
MAXMORPH_ALWAYS_INLINE Vector<T> broadcast(T value) {
  return value - Vector<T>{};
}

// For scalars and vectors without NaN. On float vectors, GCC would compare and blend.
template <class V>
MAXMORPH_ALWAYS_INLINE V min(V a, V b) {
#if defined(__AVX2__) && !defined(__clang__)
  if constexpr (std::is_same_v<V, Vector<float>>) return __builtin_ia32_minps256(a, b);
  if constexpr (std::is_same_v<V, Vector<double>>) return __builtin_ia32_minpd256(a, b);
#endif
  return a < b ? a : b;
}

template <class V>
MAXMORPH_ALWAYS_INLINE V max(V a, V b) {
#if defined(__AVX2__) && !defined(__clang__)
  if constexpr (std::is_same_v<V, Vector<float>>) return __builtin_ia32_maxps256(a, b);
  if constexpr (std::is_same_v<V, Vector<double>>) return __builtin_ia32_maxpd256(a, b);
#endif
  return a > b ? a : b;
}

// Returns one bit for each byte of the result of a comparison.
template <class V>
MAXMORPH_ALWAYS_INLINE std::uint32_t get_byte_mask(V comparison) {
#if defined(__AVX2__)
  return __builtin_ia32_pmovmskb256(reinterpret_cast<Vector<char>>(comparison));
#elif defined(__SSE2__)
  return __builtin_ia32_pmovmskb128(reinterpret_cast<Vector<char>>(comparison));
#else
  const auto bits = reinterpret_cast<Vector<std::uint64_t>>(comparison) & 0x8040'2010'0804'0201;
  return (bits[0] * 0x0101'0101'0101'0101 >> 56) | (bits[1] * 0x0101'0101'0101'0101 >> 56 << 8);
#endif
}

template <class V>
constexpr int kLaneCount = sizeof(V) / sizeof(V{}[0]);

template <auto GetSourceLane, class V, int... Lane>
MAXMORPH_ALWAYS_INLINE V permute(V value, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(value, value, GetSourceLane(Lane)...);
#else
  return __builtin_shuffle(value, decltype(value < value){GetSourceLane(Lane)...});
#endif
}

// Lane i of the result is lane GetSourceLane(i) of `value`.
template <auto GetSourceLane, class V>
MAXMORPH_ALWAYS_INLINE V permute(V value) {
  return permute<GetSourceLane>(value, std::make_integer_sequence<int, kLaneCount<V>>{});
}

// The operand of one step of a parallel prefix scan (Sklansky's), for Step = 1, 2, 4, ...: the
// later half of each group of 2 * Step lanes gets the last lane of the earlier half. The other
// lanes get themselves, so the scan's operation must be idempotent.
template <int Step, bool IsBackward, class V>
MAXMORPH_ALWAYS_INLINE V get_scan_operand(V value) {
  return permute<[](int lane) {
    if (IsBackward) return lane & Step ? lane : (lane | (Step - 1)) + 1;
    return lane & Step ? (lane & ~(Step - 1)) - 1 : lane;
  }>(value);
}

// Broadcasts the lane at which a scan ends.
template <bool IsBackward, class V>
MAXMORPH_ALWAYS_INLINE V broadcast_final_lane(V value) {
  return permute<[](int) { return IsBackward ? 0 : kLaneCount<V> - 1; }>(value);
}

template <bool IsBackward, int Step = 1, class V>
MAXMORPH_ALWAYS_INLINE V scan_minimum(V value) {
  if constexpr (Step < kLaneCount<V>) {
    value = min(value, get_scan_operand<Step, IsBackward>(value));
    return scan_minimum<IsBackward, 2 * Step>(value);
  } else {
    return value;
  }
}

template <class T>
MAXMORPH_ALWAYS_INLINE Vector<T> make_lane_indices() {
  Vector<T> indices{};
  for (int lane = 0; lane < kLanes<T>; ++lane) indices[lane] = lane;
  return indices;
}

}  // namespace maxmorph::regions::MAXMORPH_ISA
