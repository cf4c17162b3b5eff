// The vector types of the instruction set being compiled, and wrappers for its intrinsics.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__x86_64__)
#include <emmintrin.h>  // far faster to parse
#endif

#define MAXMORPH_INLINE __attribute__((always_inline))
// Unrolls a loop with constant bounds. It compiles faster than `unroll`, which instantiates its
// body for each index.
#define MAXMORPH_UNROLL _Pragma("GCC unroll 16")

namespace maxmorph::MAXMORPH_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));

constexpr float kInfinity = __builtin_inff();

template <class T>
MAXMORPH_INLINE inline T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
MAXMORPH_INLINE inline T max(T a, T b) {
  return a > b ? a : b;
}

// The result may be either operand if one is NaN.
MAXMORPH_INLINE inline Floats max(Floats a, Floats b) {
#if defined(__AVX512F__)
  return _mm512_maskz_max_ps(0xffff, a, b);
#elif defined(__AVX2__)
  return _mm256_max_ps(a, b);
#elif defined(__x86_64__)
  return _mm_max_ps(a, b);
#else
  return a > b ? a : b;
#endif
}

MAXMORPH_INLINE inline Floats splat(float value) { return value - Floats{}; }
MAXMORPH_INLINE inline Ints splat(int value) { return value - Ints{}; }

template <int Value>
struct Constant {
  constexpr operator int() const { return Value; }
};

// Calls body(0) ... body(Count - 1), each with a compile-time constant.
template <int Count, class Body>
MAXMORPH_INLINE inline void unroll(Body body) {
  [&]<int... I>(std::integer_sequence<int, I...>)
      MAXMORPH_INLINE { (body(Constant<I>{}), ...); }(std::make_integer_sequence<int, Count>{});
}

// Calls body(value) with `value`, from 1 to Largest, as a compile-time constant.
template <int Largest, class Body>
MAXMORPH_INLINE inline void dispatch_constant(int value, Body body) {
  unroll<Largest>([&](auto i) MAXMORPH_INLINE {
    if (value == i + 1) body(Constant<i + 1>{});
  });
}

MAXMORPH_INLINE inline Ints get_lane_indices() {
  Ints indices{};
  unroll<kLanes>([&](auto lane) MAXMORPH_INLINE { indices[int{lane}] = lane; });
  return indices;
}

// Returns a bit for each nonzero lane.
MAXMORPH_INLINE inline std::uint32_t get_lane_mask(Ints flags) {
  std::uint32_t bits = 0;
  for (int lane = 0; lane < kLanes; ++lane) bits |= std::uint32_t{flags[lane] != 0} << lane;
  return bits;
}

// Replaces memcpy, which GCC splits into two 128-bit is_replaced for AVX2.
struct __attribute__((packed, may_alias)) Unaligned {
  Floats value;
};

MAXMORPH_INLINE inline Floats load(const float* from) {
  return reinterpret_cast<const Unaligned*>(from)->value;
}

// For a value with several uses, each of which GCC would otherwise make an unaligned memory
// operand.
MAXMORPH_INLINE inline Floats load_to_register(const float* from) {
  Floats value = load(from);
#if defined(__AVX2__)
  asm("" : "+v"(value));
#endif
  return value;
}

MAXMORPH_INLINE inline void store(void* to, Floats value) {
  static_cast<Unaligned*>(to)->value = value;
}

// Stores the first min(count, kLanes) lanes.
MAXMORPH_INLINE inline void store_partial(void* to, Floats value, int count) {
  if (count >= kLanes) return store(to, value);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1u << count) - 1, value);
#else
  // AVX2's masked store is slow on AMD.
  const char* from = reinterpret_cast<const char*>(&value);
  char* next = static_cast<char*>(to);
  for (int bytes = 2 * kLanes; bytes >= 4; bytes /= 2) {
    if (4 * count & bytes) {
      __builtin_memcpy(next, from, bytes);
      next += bytes, from += bytes;
    }
  }
#endif
}

constexpr int kVectorBytes = 4 * kLanes;

template <class T>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kVectorBytes)));
  struct __attribute__((packed, may_alias)) Unaligned {
    Type value;
  };
};

template <class T>
using Vector = typename VectorOf<T>::Type;

// Loads and stores full vectors of any type.
struct FullVectorAccess {
  template <class T>
  MAXMORPH_INLINE Vector<T> load(const char* from) const {
    return reinterpret_cast<const typename VectorOf<T>::Unaligned*>(from)->value;
  }
  template <class T>
  MAXMORPH_INLINE void store(char* to, Vector<T> value) const {
    reinterpret_cast<typename VectorOf<T>::Unaligned*>(to)->value = value;
  }
};

// Loads and stores the first `bytes` bytes of a vector; the others load as zeros.
struct PartialVectorAccess {
  int bytes;

  template <class T>
  MAXMORPH_INLINE Vector<T> load(const char* from) const {
#if defined(__AVX512F__)
    return reinterpret_cast<Vector<T>>(_mm512_maskz_loadu_epi8((1ull << bytes) - 1, from));
#else
    Vector<T> value{};
    __builtin_memcpy(&value, from, bytes);
    return value;
#endif
  }
  template <class T>
  MAXMORPH_INLINE void store(char* to, Vector<T> value) const {
#if defined(__AVX512F__)
    _mm512_mask_storeu_epi8(to, (1ull << bytes) - 1, reinterpret_cast<__m512i>(value));
#else
    __builtin_memcpy(to, &value, bytes);
#endif
  }
};

#if defined(__AVX512F__)
// Bit i is set if `shift_concatenated` accepts i + 1 bytes.
constexpr std::uint64_t kSupportedShifts = 0xaaaa'aaaa'aaaa'aaaa;

// Calls body(bytes), in the form that `shift_concatenated` accepts for lanes of type T.
template <class T, class Body>
MAXMORPH_INLINE inline void dispatch_shift(int bytes, Body body) {
  body(bytes);
}

// Returns the vector at offset `bytes`, a multiple of the lane size, in the concatenation of a, b.
template <class V>
MAXMORPH_INLINE inline V shift_concatenated(V a, V b, int bytes) {
  const auto low = reinterpret_cast<__m512i>(a), high = reinterpret_cast<__m512i>(b);
  if constexpr (sizeof a[0] >= 4) {
    const Ints lanes = get_lane_indices() + (bytes >> 2);
    return reinterpret_cast<V>(
        _mm512_permutex2var_epi32(low, reinterpret_cast<__m512i>(lanes), high));
  } else {
    const Ints pairs = get_lane_indices() * 0x20002 + 0x10000 + (bytes >> 1) * 0x10001;
    return reinterpret_cast<V>(
        _mm512_permutex2var_epi16(low, reinterpret_cast<__m512i>(pairs), high));
  }
}
#elif defined(__AVX2__)
// Each shift is an immediate operand: 1, 2, 3, 4, 6, 8, 12 and 16 bytes.
constexpr std::uint64_t kSupportedShifts = 0b1000'1000'1010'1111;

template <class T, class Body>
MAXMORPH_INLINE inline void dispatch_shift(int bytes, Body body) {
  dispatch_constant<16>(bytes, [&](auto fixed) MAXMORPH_INLINE {
    constexpr int kBytes = decltype(fixed){};
    if constexpr (kSupportedShifts >> (kBytes - 1) & 1 && kBytes % sizeof(T) == 0) body(fixed);
  });
}

template <class V, int Bytes>
MAXMORPH_INLINE inline V shift_concatenated(V a, V b, Constant<Bytes>) {
  const auto low = reinterpret_cast<__m256i>(a), high = reinterpret_cast<__m256i>(b);
  const __m256i middle = _mm256_permute2x128_si256(low, high, 0x21);
  return reinterpret_cast<V>(Bytes == 16 ? middle : _mm256_alignr_epi8(middle, low, Bytes));
}
#else
constexpr std::uint64_t kSupportedShifts = 0;

template <class T, class Body>
void dispatch_shift(int bytes, Body body);
template <class V>
V shift_concatenated(V a, V b, int bytes);
#endif

// Returns the minimum or maximum of each pair of lanes; b where either is NaN.
template <bool IsMinimum, class V>
MAXMORPH_INLINE inline V select_extremum(V a, V b) {
#if defined(__x86_64__) && !defined(__clang__)
  // GCC would compare and blend.
  if constexpr (std::is_same_v<V, Vector<float>>) {
#if defined(__AVX512F__)
    return IsMinimum ? _mm512_maskz_min_ps(0xffff, a, b) : _mm512_maskz_max_ps(0xffff, a, b);
#elif defined(__AVX2__)
    return IsMinimum ? _mm256_min_ps(a, b) : _mm256_max_ps(a, b);
#else
    return IsMinimum ? _mm_min_ps(a, b) : _mm_max_ps(a, b);
#endif
  } else if constexpr (std::is_same_v<V, Vector<double>>) {
#if defined(__AVX512F__)
    return IsMinimum ? _mm512_maskz_min_pd(0xff, a, b) : _mm512_maskz_max_pd(0xff, a, b);
#elif defined(__AVX2__)
    return IsMinimum ? _mm256_min_pd(a, b) : _mm256_max_pd(a, b);
#else
    return IsMinimum ? _mm_min_pd(a, b) : _mm_max_pd(a, b);
#endif
  }
#endif
  if constexpr (IsMinimum) {
    return a < b ? a : b;
  } else {
    return a > b ? a : b;
  }
}

// Like select_extremum, but NaN where either operand is NaN.
template <bool IsMinimum, class V>
MAXMORPH_INLINE inline V select_extremum_or_nan(V a, V b) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<V, Vector<float>>) {
    const __mmask16 is_ordered = _mm512_cmp_ps_mask(a, a, _CMP_ORD_Q);
    return IsMinimum ? _mm512_mask_min_ps(a, is_ordered, a, b)
                     : _mm512_mask_max_ps(a, is_ordered, a, b);
  }
#endif
  // A lane of all ones is a NaN.
  const auto nans = a != a;
  return reinterpret_cast<V>(reinterpret_cast<decltype(a != a)>(select_extremum<IsMinimum>(a, b)) |
                             nans);
}

MAXMORPH_INLINE inline Floats compute_sqrt(Floats value) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(0xffff, value);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(value);
#else
  for (int lane = 0; lane < kLanes; ++lane) value[lane] = __builtin_sqrtf(value[lane]);
  return value;
#endif
}

MAXMORPH_INLINE inline Floats load(const std::uint8_t* from) {
  Ints values;
#if defined(__AVX512F__)
  const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  values = reinterpret_cast<Ints>(_mm512_maskz_cvtepu8_epi32(0xffff, bytes));
#elif defined(__AVX2__)
  values = reinterpret_cast<Ints>(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
#else
  values = Ints{from[0], from[1], from[2], from[3]};
#endif
  return __builtin_convertvector(values, Floats);
}

// Rounded and clipped; NaN becomes 0.
MAXMORPH_INLINE inline void store_bytes(char* to, Floats a, Floats b, Floats c, Floats d) {
  // Adding 2^23 leaves the nearest integer in the lowest bits.
  const auto round_and_clip = [](Floats value) MAXMORPH_INLINE {
    const Floats clipped =
        select_extremum<true>(select_extremum<false>(value, Floats{}), splat(255.0f));
    return reinterpret_cast<Ints>(clipped + 0x1p23f);
  };
#if defined(__AVX2__) && !defined(__AVX512F__)
  const auto pack = [&](Floats low, Floats high) MAXMORPH_INLINE {
    return _mm256_packus_epi32(reinterpret_cast<__m256i>(round_and_clip(low) & 255),
                               reinterpret_cast<__m256i>(round_and_clip(high) & 255));
  };
  const __m256i packed = _mm256_packus_epi16(pack(a, b), pack(c, d));
  const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
  store(to, reinterpret_cast<Floats>(_mm256_permutevar8x32_epi32(packed, order)));
#else
  typedef std::uint8_t Quarter __attribute__((vector_size(kLanes)));
  const Floats all[] = {a, b, c, d};
  unroll<4>([&](auto i) MAXMORPH_INLINE {
    const Quarter bytes = __builtin_convertvector(round_and_clip(all[i]), Quarter);
    __builtin_memcpy(to + i * kLanes, &bytes, kLanes);
  });
#endif
}

constexpr int kTableSize = 32;

// Returns the position, among the floats of add_table_entries' four sums, of one byte of `index`.
MAXMORPH_INLINE constexpr int get_entry_index(int byte) {
  if (kLanes == 8) return byte % 16 / 4 * kLanes + byte / 16 * 4 + byte % 4;
  return byte % 4 * kLanes + byte / 4;
}

// Adds the table's entry for each byte of `index`, which is in its first half unless `IsFullTable`.
// `bytes[i]` holds byte i of each entry.
template <bool IsFullTable>
MAXMORPH_INLINE inline void add_table_entries(
    Floats (&sums)[4], [[maybe_unused]] const float (&table)[kTableSize],
    [[maybe_unused]] const std::uint8_t (&bytes)[4][kTableSize], Vector<std::int8_t> index) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // A shuffle gives zero where its index is negative.
  const auto look_up_half = [&](const std::uint8_t* entries,
                                Vector<std::int8_t> keys) MAXMORPH_INLINE {
    const __m128i table_half = _mm_loadu_si128(reinterpret_cast<const __m128i*>(entries));
    return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table_half),
                               reinterpret_cast<__m256i>(keys));
  };
  __m256i entry_bytes[4];
  unroll<4>([&](auto i) MAXMORPH_INLINE {
    entry_bytes[i] = IsFullTable ? look_up_half(bytes[i], index | (index > 15)) |
                                       look_up_half(bytes[i] + 16, index - 16)
                                 : look_up_half(bytes[i], index);
  });
  const auto add = [&](int first, __m256i low, __m256i high) MAXMORPH_INLINE {
    sums[first] += reinterpret_cast<Floats>(_mm256_unpacklo_epi16(low, high));
    sums[first + 1] += reinterpret_cast<Floats>(_mm256_unpackhi_epi16(low, high));
  };
  add(0, _mm256_unpacklo_epi8(entry_bytes[0], entry_bytes[1]),
      _mm256_unpacklo_epi8(entry_bytes[2], entry_bytes[3]));
  add(2, _mm256_unpackhi_epi8(entry_bytes[0], entry_bytes[1]),
      _mm256_unpackhi_epi8(entry_bytes[2], entry_bytes[3]));
#else
  unroll<4>([&](auto i) MAXMORPH_INLINE {
    const Ints keys = reinterpret_cast<Ints>(index) >> (8 * i);
#if defined(__AVX512F__)
    sums[i] +=
        _mm512_permutex2var_ps(load(table), reinterpret_cast<__m512i>(keys), load(table + 16));
#else
    const Ints low = keys & (kTableSize - 1);
    sums[i] += Floats{table[low[0]], table[low[1]], table[low[2]], table[low[3]]};
#endif
  });
#endif
}

// Replaces signed `bytes` that equal `from` by `to` where value > threshold.
template <class V>
MAXMORPH_INLINE inline V replace_where_greater(V bytes, V from, V to, V value, V threshold) {
#if defined(__AVX512F__)
  const auto to_native = [](V vector) MAXMORPH_INLINE { return reinterpret_cast<__m512i>(vector); };
  const __mmask64 is_greater = _mm512_cmplt_epi8_mask(to_native(threshold), to_native(value));
  const __mmask64 is_replaced =
      _mm512_mask_cmpeq_epi8_mask(is_greater, to_native(bytes), to_native(from));
  return reinterpret_cast<V>(_mm512_mask_mov_epi8(to_native(bytes), is_replaced, to_native(to)));
#else
  const V is_replaced = (bytes == from) & (value > threshold);
#if defined(__AVX2__)
  const auto to_native = [](V vector) MAXMORPH_INLINE { return reinterpret_cast<__m256i>(vector); };
  return reinterpret_cast<V>(
      _mm256_blendv_epi8(to_native(bytes), to_native(to), to_native(is_replaced)));
#else
  return bytes ^ (is_replaced & (from ^ to));
#endif
#endif
}

// Exchanges the odd runs of `Run` lanes in a with the even runs in b.
template <int Run, int... I>
MAXMORPH_INLINE inline void exchange_lane_runs(Floats& a, Floats& b,
                                               std::integer_sequence<int, I...>) {
#if defined(__clang__)
  const Floats even = __builtin_shufflevector(a, b, (I & Run ? kLanes + I - Run : I)...);
  b = __builtin_shufflevector(a, b, (I & Run ? kLanes + I : I + Run)...);
#else
  const Floats even = __builtin_shuffle(a, b, Ints{(I & Run ? kLanes + I - Run : I)...});
  b = __builtin_shuffle(a, b, Ints{(I & Run ? kLanes + I : I + Run)...});
#endif
  a = even;
}

// Transposes each 4 × 4 block of four vectors.
MAXMORPH_INLINE inline void transpose_quads(Floats* rows) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  // GCC needs two instructions for each exchange of single lanes.
  const __m256 low_01 = _mm256_unpacklo_ps(rows[0], rows[1]);
  const __m256 high_01 = _mm256_unpackhi_ps(rows[0], rows[1]);
  const __m256 low_23 = _mm256_unpacklo_ps(rows[2], rows[3]);
  const __m256 high_23 = _mm256_unpackhi_ps(rows[2], rows[3]);
  rows[0] = _mm256_shuffle_ps(low_01, low_23, 0x44);
  rows[1] = _mm256_shuffle_ps(low_01, low_23, 0xee);
  rows[2] = _mm256_shuffle_ps(high_01, high_23, 0x44);
  rows[3] = _mm256_shuffle_ps(high_01, high_23, 0xee);
#else
  constexpr std::make_integer_sequence<int, kLanes> kIndices;
  exchange_lane_runs<1>(rows[0], rows[1], kIndices);
  exchange_lane_runs<1>(rows[2], rows[3], kIndices);
  exchange_lane_runs<2>(rows[0], rows[2], kIndices);
  exchange_lane_runs<2>(rows[1], rows[3], kIndices);
#endif
}

// Sets lane i of columns[j] to get_row(i)[j]. The loads do the exchanges between 128-bit lanes.
template <class GetRow>
MAXMORPH_INLINE inline void load_transposed(GetRow get_row, Floats (&columns)[4]) {
  MAXMORPH_UNROLL for (int i = 0; i < 4; ++i) {
#if defined(__AVX512F__)
    columns[i] = _mm512_maskz_broadcast_f32x4(0xffff, _mm_loadu_ps(get_row(i)));
    MAXMORPH_UNROLL for (int j = 4; j < kLanes; j += 4) {
      columns[i] = _mm512_mask_broadcast_f32x4(columns[i], 0xf << j, _mm_loadu_ps(get_row(i + j)));
    }
#elif defined(__AVX2__)
    columns[i] = _mm256_loadu2_m128(get_row(i + 4), get_row(i));
#else
    columns[i] = load(get_row(i));
#endif
  }
  transpose_quads(columns);
}

template <int Run = 1>
MAXMORPH_INLINE inline void transpose(Floats (&rows)[kLanes]) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if constexpr (Run == 1) {
    transpose_quads(rows), transpose_quads(rows + 4);
    return transpose<4>(rows);
  }
#endif
  MAXMORPH_UNROLL for (int i = 0; i < kLanes; ++i) {
    if (i & Run) continue;
    exchange_lane_runs<Run>(rows[i], rows[i + Run], std::make_integer_sequence<int, kLanes>{});
  }
  if constexpr (2 * Run < kLanes) transpose<2 * Run>(rows);
}

}  // namespace maxmorph::MAXMORPH_ISA
