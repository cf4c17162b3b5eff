// One instruction set's morphology kernels; cpu/morphology/params.h documents them.
#pragma once

#include "cpu/morphology/params.h"
#include "cpu/simd/simd.h"

namespace maxmorph::MAXMORPH_ISA {

// At least two vectors, so that decoding an instruction of a SelectionProgram is no bottleneck.
constexpr Size kSlotBytes = 2 * kVectorBytes > kCacheLineBytes ? 2 * kVectorBytes : kCacheLineBytes;
static_assert(kSlotBytes <= MorphologyKernels::kMaxSlotBytes);

void subtract_terms(DType dtype, const char* const* terms, int term_count, char* result,
                    Size bytes);
MorphologyKernels::MedianKernel get_square_median(DType dtype, Size side);
void run_selection_program(DType dtype, const SelectionProgram& program, const RankTile& tile,
                           char* slots);
void select_by_histogram(const HistogramArgs& args);
void move_ordinal_window(OrdinalWindow& window, const OrdinalMoves& moves);

// The integer type of T's size that every instruction set compares fastest, and the mask that maps
// T to it in order.
template <class T>
using Key = std::conditional_t<sizeof(T) == 1, std::uint8_t, std::make_signed_t<T>>;
template <class T>
constexpr KeyMask kSignMask =
    std::is_same_v<T, Key<T>> ? 0
                              : ~KeyMask{0} / std::make_unsigned_t<T>(-1) << (8 * sizeof(T) - 1);

template <class T>
MAXMORPH_INLINE inline Vector<T> load_vector(const char* source) {
  return FullVectorAccess{}.load<T>(source);
}

template <class T>
MAXMORPH_INLINE inline void store_vector(char* target, Vector<T> value) {
  FullVectorAccess{}.store<T>(target, value);
}

// Stores the first `bytes`, from 1, or the whole vector if it has fewer.
template <class T>
MAXMORPH_INLINE inline void store_prefix(char* target, Vector<T> value, Size bytes) {
  if (__builtin_expect(bytes >= kVectorBytes, 1)) return store_vector<T>(target, value);
  PartialVectorAccess{static_cast<int>(bytes)}.store<T>(target, value);
}

}  // namespace maxmorph::MAXMORPH_ISA
