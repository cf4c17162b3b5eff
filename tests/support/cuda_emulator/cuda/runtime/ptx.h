// The replacement of csrc/cuda/runtime/ptx.h, written from the PTX manual.
#pragma once

#include <cuda_runtime.h>

#include <array>

namespace maxmorph {

template <class T>
T& get_shared_memory() {
  return *static_cast<T*>(emulator::get_shared_bytes(sizeof(T)));
}

inline float max_or_nan(float a, float b) { return a != a || b != b ? NAN : std::max(a, b); }

inline std::uint16_t to_half(float value) {
  return std::bit_cast<std::uint16_t>(static_cast<_Float16>(value));
}

inline std::uint32_t to_half_pair(float first, float second) {
  return to_half(first) | std::uint32_t{to_half(second)} << 16;
}

inline const std::array<float, 65536> kHalfValues = [] {
  std::array<float, 65536> values;
  for (int i = 0; i < 65536; ++i) values[i] = std::bit_cast<_Float16>(std::uint16_t(i));
  return values;
}();

inline float from_half(std::uint16_t half) { return kHalfValues[half]; }

inline void fence_operand_writes() {}
inline void begin_products() {}
inline void commit_products() {}
inline void wait_for_products() {}
template <class T>
void fence_register(T&) {}

struct ProductOperands {
  float (*sums)[4];
  const std::uint32_t *a, *b;
  int strip_count;
};

inline void multiply_warp(ProductOperands* const* lanes) {
  const auto get_half = [](std::uint32_t word, int index) { return from_half(word >> 16 * index); };
  double a[16][16];  // [inner][row]
  for (int i = 0; i < 32 * 8; ++i) {
    const int lane = i / 8, r = i / 2 % 4, element = i % 2;
    a[lane % 4 * 2 + r / 2 * 8 + element][lane / 4 + r % 2 * 8] =
        get_half(lanes[lane]->a[r], element);
  }
  for (int column = 0; column < 8 * lanes[0]->strip_count; ++column) {
    const std::uint32_t* words = lanes[0]->b + column / 8 * 64 + column % 8 * 4;
    double products[16] = {};  // exact but for their sum's rounding to 53 bits
    for (int k = 0; k < 16; ++k) {
      const double b = get_half(words[k / 8 * 32 + k % 8 / 2], k % 2);
      for (int row = 0; row < 16; ++row) products[row] += a[k][row] * b;
    }
    for (int row = 0; row < 16; ++row) {
      float& sum = lanes[row % 8 * 4 + column % 8 / 2]->sums[column / 8][row / 8 * 2 + column % 2];
      const double exact = sum + products[row];
      const float nearest = exact;
      // The manual leaves the rounding unspecified. Towards zero gives the larger error.
      sum = std::bit_cast<float>(std::bit_cast<std::uint32_t>(nearest) -
                                 (fabs(nearest) > fabs(exact)));
    }
  }
}

template <int Strips>
void multiply_strips(float (&sums)[Strips][4], const std::uint32_t (&a)[4],
                     const std::uint32_t* b) {
  ProductOperands operands{sums, a, b, Strips};
  emulator::run_collective<multiply_warp>(operands);
}

}  // namespace maxmorph
