// Fourier transforms of real planes of N × N vectors, in which lanes are independent.
#pragma once

#include "cpu/simd/fft.h"

namespace maxmorph::MAXMORPH_ISA {

// A plane's pixels are N / 2 complex rows, with the even rows as real parts and the odd rows as
// imaginary parts. This returns row `y`, whose elements are two vectors apart.
MAXMORPH_INLINE inline Floats* get_pixel_row(Complex* pixels, int size, unsigned y) {
  return &pixels[y / 2 * size].re + y % 2;
}

// A spectrum has a column for each horizontal frequency u <= N / 2; the rest follows by symmetry.
template <int N>
struct PlaneTransforms {
  static constexpr int kColumns = N / 2 + 1;
  // The odd length spreads a row of adjacent columns over all cache sets.
  using Column = Complex[N + 1];
  // Transforms skip the outputs from here on that no window needs.
  static constexpr int kMinOutputs = N == 20 ? 16 : N / 2;

  // The second half of the first and the last column follows by symmetry too.
  static constexpr int count_frequencies(int u) { return u == 0 || u == N / 2 ? N / 2 + 1 : N; }

  // Writes at least the first `count` outputs, and may run in place.
  __attribute__((noinline)) static void transform_sequence(const Complex* input, Complex* output,
                                                           int count = N) {
    compute_complex_fft<N>([&](int n) MAXMORPH_INLINE { return load_complex(input[n]); },
                           [&](int k, Complex z) MAXMORPH_INLINE {
                             // In the other sizes, a branch would prevent fused multiply-adds.
                             if (N != 20 || k < kMinOutputs || k < count)
                               store_complex(output[k], z);
                           });
  }

  // Normalises the inverse transform of a product of two results of transform_plane, which doubles
  // the spectrum unless N is 20.
  static constexpr float kProductScale = (N == 20 ? 2.0f : 0.5f) / (N * N);

  // Writes the spectrum of pixels that are zero from row `height` on to every `step`-th column of
  // `spectrum`. `rows` is working memory.
  __attribute__((noinline)) static void transform_plane(Complex* pixels, int height, Column* rows,
                                                        Column* spectrum, int step = 1) {
    if constexpr (N == 20) {
      transform_rows_20([&](int y, int x)
                            MAXMORPH_INLINE { return get_pixel_row(pixels, N, y)[2 * x]; },
                        height, spectrum, step);
      for (int u = 0; u < N / 2; ++u) {
        Complex* column = spectrum[u * step];
        for (int y = height; y < N; ++y) store_complex(column[y], Complex{});
        transform_sequence(column, column);
      }
      split_real_columns(spectrum[0], spectrum[N / 2 * step]);
    } else {
      const int pair_count = (height + 1) / 2;
      for (int i = 0; i < pair_count; ++i) transform_sequence(pixels + i * N, rows[i]);
      Complex column[N];
      for (int y = 2 * pair_count; y < N; ++y) store_complex(column[y], Complex{});
      for (int u = 0; u < kColumns; ++u) {
        for (int i = 0; i < pair_count; ++i) {
          const Complex a = load_complex(rows[i][u]);
          const Complex b = conjugate(load_complex(rows[i][u ? N - u : 0]));
          store_complex(column[2 * i], a + b);
          store_complex(column[2 * i + 1], multiply_by_i(b - a));
        }
        transform_sequence(column, spectrum[u * step]);
      }
    }
  }

  // Transforms `height` rows of get_pixel(y, x). The first column gets both real frequencies.
  template <class GetPixel>
  MAXMORPH_INLINE static void transform_rows_20(GetPixel get_pixel, int height, Column* spectrum,
                                                Size step) {
    for (int y = 0; y < height; ++y) {
      compute_real_input_fft_20([&](int x) MAXMORPH_INLINE { return get_pixel(y, x); },
                                [&](int u, Complex z)
                                    MAXMORPH_INLINE { store_complex(spectrum[u * step][y], z); });
    }
  }

  // Separates the transforms of the real and the imaginary part of what `first` was computed from.
  MAXMORPH_INLINE static void split_real_columns(Complex* first, Complex* last) {
    for (int v = 0; v <= N / 2; ++v) {
      const Complex a = 0.5f * load_complex(first[v]),
                    b = 0.5f * conjugate(load_complex(first[v ? N - v : 0]));
      store_complex(first[v], a + b);
      store_complex(last[v], multiply_by_i(b - a));
    }
  }

  // compute_real_fft counts the two real columns once and the others twice, and takes the last
  // column as the imaginary part of the first.
  MAXMORPH_INLINE static Complex scale_for_inverse(Complex z, int u) {
    return u == 0 ? 0.5f * z : u == N / 2 ? multiply_by_i(0.5f * z) : z;
  }

  // Completes the two real columns, as scale_for_inverse left them, and adds them into the first.
  MAXMORPH_INLINE static void merge_real_columns(Complex* first, const Complex* last) {
    for (int v = 0; v <= N / 2; ++v) {
      const Complex a = load_complex(first[v]), b = load_complex(last[v]);
      store_complex(first[N - v], conjugate(a - b));
      store_complex(first[v], a + b);
    }
  }
};

}  // namespace maxmorph::MAXMORPH_ISA
