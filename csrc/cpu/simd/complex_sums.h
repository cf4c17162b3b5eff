// The register block of a complex matrix product.
#pragma once

#include "cpu/simd/fft.h"

namespace maxmorph::MAXMORPH_ISA {

// `Count` sums of scalar * z, or of scalar * conjugate(z), where all sums share each vector z. A
// scalar's imaginary part is kLanes floats after its real part, as in one lane of a Complex.
// Karatsuba's method replaces one of four multiply-adds by an addition, and takes more registers.
template <int Count, bool Conjugates, bool UsesKaratsuba = false>
class ComplexSums {
 public:
  // Adds one term to each sum, or with IsFirst assigns it. Sum i takes scalars[i * Stride].
  template <bool IsFirst, int Stride = 1>
  MAXMORPH_INLINE void add_terms(const float* scalars, const Complex* z) {
    const auto add_product = [](Floats& sum, Floats a, Floats b) MAXMORPH_INLINE {
      sum = pin_value(IsFirst ? a * b : sum + a * b);
    };
    const Floats z_im = pin_value(z->im);
    const Floats z_first = pin_value(UsesKaratsuba ? z->re + kSign * z_im : z->re);
    MAXMORPH_UNROLL for (int i = 0; i < Count; ++i, scalars += Stride) {
      const Floats re = pin_value(splat(scalars[0])), im = pin_value(splat(scalars[kLanes]));
      auto& [first, second, third] = sums_[i];
      if constexpr (UsesKaratsuba) {
        // No register is left for z->re, so each use must be a memory operand.
        asm("" : "+r"(z));
        add_product(first, re, z->re);
        add_product(second, im, z_im);
        add_product(third, pin_value(re + im), z_first);
      } else {
        add_product(first, re, z_first);
        add_product(second, im, z_first);
        first = pin_value(Conjugates ? first + im * z_im : first - im * z_im);
        second = pin_value(Conjugates ? second - re * z_im : second + re * z_im);
      }
    }
  }

  MAXMORPH_INLINE Complex get_sum(int i) const {
    const auto& [first, second, third] = sums_[i];
    if (!UsesKaratsuba) return {first, second};
    return {first - kSign * second, third - (first + kSign * second)};
  }

 private:
  static constexpr float kSign = Conjugates ? -1 : 1;

  Floats sums_[Count][3];
};

}  // namespace maxmorph::MAXMORPH_ISA
