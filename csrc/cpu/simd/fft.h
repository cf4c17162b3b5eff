// Small Fourier transforms, unrolled at compile time. Lanes are independent transforms.
// All use the sign of the inverse transform, exp(+2 pi i nk / N), without normalisation.
#pragma once

#include "cpu/simd/simd.h"

namespace maxmorph::MAXMORPH_ISA {

struct Complex {
  Floats re, im;
};

MAXMORPH_INLINE inline Complex operator+(Complex a, Complex b) {
  return {a.re + b.re, a.im + b.im};
}
MAXMORPH_INLINE inline Complex operator-(Complex a, Complex b) {
  return {a.re - b.re, a.im - b.im};
}
MAXMORPH_INLINE inline Complex operator*(float a, Complex b) { return {a * b.re, a * b.im}; }
MAXMORPH_INLINE inline Complex conjugate(Complex a) { return {a.re, -a.im}; }
MAXMORPH_INLINE inline Complex multiply_by_i(Complex a) { return {-a.im, a.re}; }

// Member by member: GCC copies a whole Complex through the stack in narrower pieces.
MAXMORPH_INLINE inline Complex load_complex(const Complex& from) { return {from.re, from.im}; }
MAXMORPH_INLINE inline void store_complex(Complex& to, Complex z) { to.re = z.re, to.im = z.im; }

// cos(2 pi k / n) by its Taylor series, since std::cos is not constexpr.
constexpr double compute_cosine(int k, int n) {
  const double angle = 6.283185307179586477 * k / n;
  double sum = 1, term = 1;
  for (int power = 2; power < 40; power += 2) sum += term *= -angle * angle / (power * (power - 1));
  return sum;
}

template <int K, int N>
constexpr float kCosine = K == 0 ? 1.0 : compute_cosine(K, N);

// z * exp(2 pi i K / N) / kCosine<K, N>. The cosine fuses with the addition that follows.
template <int K, int N>
MAXMORPH_INLINE inline Complex rotate_unscaled(Complex z) {
  constexpr float tangent = compute_cosine(N - 4 * K, 4 * N) / compute_cosine(K, N);
  if constexpr (K == 0) return z;
  return {z.re - tangent * z.im, z.im + tangent * z.re};
}

// Keeps a value in a register, and its computation in source order. Left alone, GCC emits each
// chain of dependent operations in one run, which fills the scheduler with waiting instructions.
MAXMORPH_INLINE inline Floats pin_value(Floats value) {
#if defined(__AVX2__)
  asm volatile("" : "+v"(value));
#endif
  return value;
}

// The constants of a transform of length 5.
constexpr float kCosineGap = (compute_cosine(1, 5) - compute_cosine(2, 5)) / 2;
constexpr float kSine = compute_cosine(1, 20), kSineRatio = compute_cosine(3, 20) / kSine;

// Returns Re(x0 + x1 w^k + x2 w^2k) for w = exp(2 pi i / 5) and k from 0 to 4, for two inputs whose
// operations alternate.
MAXMORPH_INLINE inline void compute_real_ffts_5(const Floats (&x0)[2], const Complex (&x1)[2],
                                                const Complex (&x2)[2], Floats (&output)[2][5]) {
  Floats total[2], gap[2], mean[2], sines[2][2], cosines[2][2];
  MAXMORPH_UNROLL for (int i = 0; i < 2; ++i) {
    total[i] = pin_value(x1[i].re + x2[i].re);
    gap[i] = pin_value(x1[i].re - x2[i].re);
  }
  MAXMORPH_UNROLL for (int i = 0; i < 2; ++i) {
    sines[i][0] = pin_value(x1[i].im + kSineRatio * x2[i].im);
    sines[i][1] = pin_value(kSineRatio * x1[i].im - x2[i].im);
  }
  MAXMORPH_UNROLL for (int i = 0; i < 2; ++i) {
    output[i][0] = pin_value(x0[i] + total[i]);
    mean[i] = pin_value(x0[i] - 0.25f * total[i]);
  }
  MAXMORPH_UNROLL for (int i = 0; i < 2; ++i) {
    cosines[i][0] = pin_value(mean[i] + kCosineGap * gap[i]);
    cosines[i][1] = pin_value(mean[i] - kCosineGap * gap[i]);
  }
  MAXMORPH_UNROLL for (int k = 1; k < 3; ++k) {
    MAXMORPH_UNROLL for (int i = 0; i < 2; ++i) {
      output[i][k] = pin_value(cosines[i][k - 1] - kSine * sines[i][k - 1]);
      output[i][5 - k] = pin_value(cosines[i][k - 1] + kSine * sines[i][k - 1]);
    }
  }
}

// Writes the real and the imaginary parts of a complex transform of length 5.
template <class Input>
MAXMORPH_INLINE inline void compute_complex_fft_5(Input input, Floats (&parts)[2][5]) {
  Complex pairs[2][2];
  MAXMORPH_UNROLL for (int b = 1; b < 3; ++b) {
    const Complex x = input(b), y = input(5 - b);
    pairs[b - 1][0].re = pin_value(x.re + y.re);
    pairs[b - 1][1].im = pin_value(y.re - x.re);
    pairs[b - 1][1].re = pin_value(x.im + y.im);
    pairs[b - 1][0].im = pin_value(x.im - y.im);
  }
  const Complex first = input(0);
  compute_real_ffts_5({first.re, first.im}, pairs[0], pairs[1], parts);
}

// The prime-factor algorithm for 20 = 4 * 5 needs no twiddle factors, and few registers at a time.
// Input 5a + 4b goes to the output whose residues modulo 4 and 5 are the frequencies of a and b.
template <class Input, class Output>
MAXMORPH_INLINE inline void compute_complex_fft_20(Input input, Output output) {
  Floats parts[4][2][5];  // [a][real or imaginary][k]
  MAXMORPH_UNROLL for (int a = 0; a < 4; ++a) {
    compute_complex_fft_5([&](int b) MAXMORPH_INLINE { return input((5 * a + 4 * b) % 20); },
                          parts[a]);
  }
  MAXMORPH_UNROLL for (int k = 0; k < 5; ++k) {
    Floats sums[2][2], differences[2][2];
    MAXMORPH_UNROLL for (int a = 0; a < 2; ++a) {
      MAXMORPH_UNROLL for (int i = 0; i < 2; ++i) {
        sums[a][i] = pin_value(parts[a + 2][i][k] + parts[a][i][k]);
        differences[a][i] = pin_value(parts[a][i][k] - parts[a + 2][i][k]);
      }
    }
    const Complex even{sums[0][0], sums[0][1]}, odd{sums[1][0], sums[1][1]};
    const Complex a{differences[0][0], differences[0][1]}, b{differences[1][0], differences[1][1]};
    output(16 * k % 20, even + odd);
    output((16 * k + 10) % 20, even - odd);
    output((16 * k + 5) % 20, a + multiply_by_i(b));
    output((16 * k + 15) % 20, a - multiply_by_i(b));
  }
}

// As compute_real_fft. The even outputs are finished first, and the input is then read again,
// which costs less than spilling.
template <class Input, class Output>
MAXMORPH_INLINE inline void compute_real_fft_20(Input input, Output output) {
  unroll<2>([&](auto parity) MAXMORPH_INLINE {
    constexpr float kSign = parity ? -1 : 1;
    const auto combine = [&](int k, int j) MAXMORPH_INLINE {
      const Complex x = input(k), y = input(j);
      return Complex{pin_value(x.re + kSign * y.re), pin_value(x.im - kSign * y.im)};
    };
    // The inputs of odd index contribute their real part to even outputs, and their imaginary part
    // to odd outputs.
    const Complex ends = input(0), middle = input(5);
    const Complex x9 = input(9), x1 = input(1), x7 = input(7), x3 = input(3);
    const Complex first = parity ? Complex{pin_value(x9.im + x1.im), pin_value(x1.re - x9.re)}
                                 : Complex{pin_value(x9.re + x1.re), pin_value(x9.im - x1.im)};
    const Complex second = parity ? Complex{pin_value(x7.im + x3.im), pin_value(x7.re - x3.re)}
                                  : Complex{pin_value(x7.re + x3.re), pin_value(x3.im - x7.im)};
    Floats terms[2][5];
    compute_real_ffts_5({ends.re + kSign * ends.im, parity ? middle.im : middle.re},
                        {combine(4, 6), first}, {combine(8, 2), kSign * second}, terms);
    MAXMORPH_UNROLL for (int k = 0; k < 5; ++k) {
      output((16 * k + 5 * parity) % 20, terms[0][k] + kSign * terms[1][k]);
      output((16 * k + 5 * parity + 10) % 20, terms[0][k] - kSign * terms[1][k]);
    }
  });
}

// The frequencies from 0 to 10 of 20 real values. The two ends are real, and output 0 holds both:
// the last one as its imaginary part.
template <class Input, class Output>
MAXMORPH_INLINE inline void compute_real_input_fft_20(Input input, Output output) {
  // The transforms of length 4, at the frequencies 0 and 2, and at 1.
  Floats evens[2][5];
  Complex odds[5];
  MAXMORPH_UNROLL for (int b = 0; b < 5; ++b) {
    Floats x[4];
    MAXMORPH_UNROLL for (int a = 0; a < 4; ++a) x[a] = input((5 * a + 4 * b) % 20);
    const Floats first = pin_value(x[0] + x[2]), second = pin_value(x[1] + x[3]);
    odds[b] = {pin_value(x[0] - x[2]), pin_value(x[1] - x[3])};
    evens[0][b] = pin_value(first + second), evens[1][b] = pin_value(first - second);
  }
  Floats ends[2];
  MAXMORPH_UNROLL for (int i = 0; i < 2; ++i) {
    const auto& t = evens[i];
    const Floats outer = t[1] + t[4], inner = t[2] + t[3];
    const Floats outer_gap = t[1] - t[4], inner_gap = t[2] - t[3];
    const Floats total = outer + inner, gap = outer - inner, mean = t[0] - 0.25f * total;
    const float sine = i ? kSine : -kSine;
    ends[i] = t[0] + total;
    output(i ? 6 : 4,
           Complex{mean + kCosineGap * gap, sine * (outer_gap + kSineRatio * inner_gap)});
    output(i ? 2 : 8,
           Complex{mean - kCosineGap * gap, sine * (kSineRatio * outer_gap - inner_gap)});
  }
  output(0, Complex{ends[0], ends[1]});
  Floats parts[2][5];
  compute_complex_fft_5([&](int b) MAXMORPH_INLINE { return odds[b]; }, parts);
  MAXMORPH_UNROLL for (int k = 1; k < 20; k += 4) {
    const Complex z{parts[0][k % 5], parts[1][k % 5]};
    k < 10 ? output(k, z) : output(20 - k, conjugate(z));
  }
}

// Conjugate-pair split radix over input(First), input(First + Step), ... modulo N * Step.
template <int N, int First = 0, int Step = 1, class Input, class Output>
MAXMORPH_INLINE inline void compute_complex_fft(Input input, Output output) {
  constexpr int kPeriod = N * Step;
  if constexpr (N == 20) {
    compute_complex_fft_20(input, output);
  } else if constexpr (N == 1) {
    output(0, input(First));
  } else if constexpr (N == 2) {
    const Complex a = input(First), b = input((First + Step) % kPeriod);
    output(0, a + b);
    output(1, a - b);
  } else {
    Complex even[N / 2], after[N / 4], before[N / 4];
    compute_complex_fft<N / 2, First, 2 * Step>(
        input, [&](int k, Complex z) MAXMORPH_INLINE { even[k] = z; });
    compute_complex_fft<N / 4, (First + Step) % kPeriod, 4 * Step>(
        input, [&](int k, Complex z) MAXMORPH_INLINE { after[k] = z; });
    compute_complex_fft<N / 4, (First + kPeriod - Step) % kPeriod, 4 * Step>(
        input, [&](int k, Complex z) MAXMORPH_INLINE { before[k] = z; });
    unroll<N / 4>([&](auto k) MAXMORPH_INLINE {
      const Complex a = rotate_unscaled<k, N>(after[k]), b = rotate_unscaled<-k, N>(before[k]);
      const Complex sum = kCosine<k, N> * (a + b), difference = kCosine<k, N> * (a - b);
      output(k, even[k] + sum);
      output(k + N / 2, even[k] - sum);
      output(k + N / 4, even[k + N / 4] + multiply_by_i(difference));
      output(k + 3 * N / 4, even[k + N / 4] - multiply_by_i(difference));
    });
  }
}

// The N real values Re sum_k input(k) exp(2 pi i nk / N), for k from 0 to N / 2. Those two ends
// are real, and input(0) holds both: the last one as its imaginary part.
template <int N, int First = 0, int Step = 1, class Input, class Output>
MAXMORPH_INLINE inline void compute_real_fft(Input input, Output output) {
  constexpr int kPeriod = N * Step;
  const Complex ends = input(0);
  const Floats sum = ends.re + ends.im, difference = ends.re - ends.im;
  if constexpr (N == 20) {
    compute_real_fft_20(input, output);
  } else if constexpr (N == 2) {
    output(First, sum);
    output((First + Step) % kPeriod, difference);
  } else {
    constexpr int kAfter = (First + Step) % kPeriod, kBefore = (First + kPeriod - Step) % kPeriod;
    const Complex middle = input(N / 4);
    Complex even[N / 4];
    even[0] = {sum, middle.re};
    const auto split_pair = [&](int k) MAXMORPH_INLINE {
      const Complex low = input(k), high = conjugate(input(N / 2 - k));
      even[k] = low + high;
      return low - high;
    };
    if constexpr (N == 4) {
      output(kAfter, difference - middle.im);
      output(kBefore, difference + middle.im);
    } else {
      Complex after[N / 8], before[N / 8];
      const Complex eighth = split_pair(N / 8);
      after[0] = {difference - middle.im, kCosine<1, 8> * (eighth.re - eighth.im)};
      before[0] = {difference + middle.im, kCosine<1, 8> * (eighth.re + eighth.im)};
      unroll<N / 8 - 1>([&](auto i) MAXMORPH_INLINE {
        constexpr int k = i + 1;
        const Complex a = split_pair(k), b = multiply_by_i(conjugate(split_pair(N / 4 - k)));
        after[k] = kCosine<k, N> * rotate_unscaled<k, N>(a - b);
        before[k] = kCosine<k, N> * rotate_unscaled<-k, N>(a + b);
      });
      compute_real_fft<N / 4, kAfter, 4 * Step>([&](int k) MAXMORPH_INLINE { return after[k]; },
                                                output);
      compute_real_fft<N / 4, kBefore, 4 * Step>([&](int k) MAXMORPH_INLINE { return before[k]; },
                                                 output);
    }
    compute_real_fft<N / 2, First, 2 * Step>([&](int k) MAXMORPH_INLINE { return even[k]; },
                                             output);
  }
}

}  // namespace maxmorph::MAXMORPH_ISA
