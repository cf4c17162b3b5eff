// Differences of images that saturate, without a wider type.
#include "core/dtype.h"
#include "cpu/simd/morphology.h"

namespace maxmorph::MAXMORPH_ISA {
namespace {

template <class V>
MAXMORPH_INLINE inline V subtract_saturated(V a, V b) {
  return max(a, b) - b;
}

// Positive and negative parts are summed separately. One can overflow only where the other is zero.
template <class T, bool IsBool, int Pairs, class Load>
MAXMORPH_INLINE inline Vector<T> subtract_integers(Load load) {
  using U = std::make_unsigned_t<T>;
  using V = Vector<U>;
  constexpr U kSign = std::is_signed_v<T> ? U{1} << (8 * sizeof(U) - 1) : 0;
  const auto load_key = [&](int i) MAXMORPH_INLINE {
    const V pixels = reinterpret_cast<V>(load(i)) ^ kSign;
    return IsBool ? min(pixels, V{} + 1) : pixels;
  };
  if constexpr (Pairs == 1 && kSign == 0) return subtract_saturated(load_key(0), load_key(1));
  V positive{}, negative{};
  unroll<Pairs>([&](auto i) MAXMORPH_INLINE {
    const V plus = load_key(i), minus = load_key(Pairs + i);
    positive += min(subtract_saturated(plus, minus), ~positive);
    negative += min(subtract_saturated(minus, plus), ~negative);
  });
  constexpr U kHighest = IsBool ? 1 : U(kSign - 1);
  return reinterpret_cast<Vector<T>>(min(subtract_saturated(positive, negative), V{} + kHighest) -
                                     min(subtract_saturated(negative, positive), V{} + kSign));
}

template <class T, bool IsBool, int Pairs>
void subtract_rows(const char* const* term_pointers, char* result, Size bytes) {
  const char* terms[2 * Pairs];
  unroll<2 * Pairs>([&](auto i) MAXMORPH_INLINE { terms[i] = term_pointers[i]; });
  const auto subtract_vector = [&](auto access, Size x) MAXMORPH_INLINE {
    const auto load = [&](int i) MAXMORPH_INLINE { return access.template load<T>(terms[i] + x); };
    if constexpr (!std::is_floating_point_v<T>) {
      access.template store<T>(result + x, subtract_integers<T, IsBool, Pairs>(load));
    } else if constexpr (Pairs == 1) {
      access.template store<T>(result + x, load(0) - load(1));
    } else {
      access.template store<T>(result + x, load(0) + load(1) - load(2) - load(3));
    }
  };
  Size x = 0;
  for (; x + kVectorBytes <= bytes; x += kVectorBytes) subtract_vector(FullVectorAccess{}, x);
  if (x < bytes) subtract_vector(PartialVectorAccess{static_cast<int>(bytes - x)}, x);
}

}  // namespace

void subtract_terms(DType dtype, const char* const* terms, int term_count, char* result,
                    Size bytes) {
  dispatch_dtype(dtype, [&]<class Pixel>(Pixel) {
    constexpr bool kIsBool = std::is_same_v<Pixel, BoolByte>;
    using T = std::conditional_t<kIsBool, std::uint8_t, Pixel>;
    dispatch_constant<2>(term_count / 2, [&](auto pairs) {
      subtract_rows<T, kIsBool, pairs>(terms, result, bytes);
    });
  });
}

}  // namespace maxmorph::MAXMORPH_ISA
