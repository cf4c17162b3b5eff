// All inline assembly. The CUDA emulator in tests/ replaces this file.
#pragma once

#include <cstdint>

namespace maxmorph {

// The launch's dynamic shared memory.
template <class T>
__device__ __forceinline__ T& get_shared_memory() {
  extern __shared__ __align__(128) char shared_bytes[];
  return *reinterpret_cast<T*>(shared_bytes);
}

__device__ __forceinline__ float max_or_nan(float a, float b) {
  float maximum;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(maximum) : "f"(a), "f"(b));
  return maximum;
}

// IEEE float16, as bits.
__device__ __forceinline__ std::uint16_t to_half(float value) {
  std::uint16_t half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
  return half;
}

// `first` is in the low bits.
__device__ __forceinline__ std::uint32_t to_half_pair(float first, float second) {
  std::uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

__device__ __forceinline__ float from_half(std::uint16_t half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

// The matrix product. multiply_strips adds A B to `sums`, where A is a warp's 16x16 float16
// matrix, and B is `Strips` strips of 16x8 in shared memory, 64 words each. A word holds two
// consecutive values of the inner dimension. With g = lane / 4 and t = lane % 4:
//   a[r]:                    row g + 8 (r % 2), inner 2 t + 8 (r / 2)
//   b[64 s + 32 h + lane]:   column 8 s + g, inner 2 t + 8 h
//   sums[s][r]:              row g + 8 (r / 2), column 8 s + 2 t + r % 2
// On Hopper the product is asynchronous and shared by four consecutive warps, which must all pass
// the same `b`. So products occur between begin_products and commit_products, `a` and `sums` are
// untouched until wait_for_products, and a thread that wrote `b` calls fence_operand_writes before
// the barrier.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)

__device__ __forceinline__ void fence_operand_writes() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
__device__ __forceinline__ void begin_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
__device__ __forceinline__ void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
__device__ __forceinline__ void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
}

#define MAXMORPH_STRIP(s) "+f"(sums[s][0]), "+f"(sums[s][1]), "+f"(sums[s][2]), "+f"(sums[s][3])
#define MAXMORPH_WGMMA(columns, outputs, inputs, ...)                                   \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32.f16.f16 {" outputs \
               "}, " inputs ", 1, 1, 1, 0;"                                             \
               : __VA_ARGS__                                                            \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(descriptor))

template <int Strips>
__device__ __forceinline__ void multiply_strips(float (&sums)[Strips][4],
                                                const std::uint32_t (&a)[4],
                                                const std::uint32_t* b) {
  // In units of 16 bytes: the address, then the distances between 8x8 matrices along the inner
  // dimension (128 bytes) and along the columns (256 bytes). There is no swizzle.
  const std::uint32_t address = __cvta_generic_to_shared(b);
  const std::uint64_t descriptor = std::uint64_t{16} << 32 | 8 << 16 | (address >> 4 & 0x3fff);
  if constexpr (Strips == 2) {
    MAXMORPH_WGMMA(16, "%0, %1, %2, %3, %4, %5, %6, %7", "{%8, %9, %10, %11}, %12",
                   MAXMORPH_STRIP(0), MAXMORPH_STRIP(1));
  } else if constexpr (Strips == 4) {
    MAXMORPH_WGMMA(32, "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15",
                   "{%16, %17, %18, %19}, %20", MAXMORPH_STRIP(0), MAXMORPH_STRIP(1),
                   MAXMORPH_STRIP(2), MAXMORPH_STRIP(3));
  } else if constexpr (Strips == 6) {
    MAXMORPH_WGMMA(48,
                   "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, "
                   "%17, %18, %19, %20, %21, %22, %23",
                   "{%24, %25, %26, %27}, %28", MAXMORPH_STRIP(0), MAXMORPH_STRIP(1),
                   MAXMORPH_STRIP(2), MAXMORPH_STRIP(3), MAXMORPH_STRIP(4), MAXMORPH_STRIP(5));
  } else if constexpr (Strips == 7) {
    MAXMORPH_WGMMA(56,
                   "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, "
                   "%17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27",
                   "{%28, %29, %30, %31}, %32", MAXMORPH_STRIP(0), MAXMORPH_STRIP(1),
                   MAXMORPH_STRIP(2), MAXMORPH_STRIP(3), MAXMORPH_STRIP(4), MAXMORPH_STRIP(5),
                   MAXMORPH_STRIP(6));
  } else {
    static_assert(Strips == 2, "each width needs its own instruction");
  }
}

#undef MAXMORPH_WGMMA
#undef MAXMORPH_STRIP
#else

__device__ __forceinline__ void fence_operand_writes() {}
__device__ __forceinline__ void begin_products() {}
__device__ __forceinline__ void commit_products() {}
__device__ __forceinline__ void wait_for_products() {}

template <int Strips>
__device__ __forceinline__ void multiply_strips(float (&sums)[Strips][4],
                                                const std::uint32_t (&a)[4],
                                                const std::uint32_t* b) {
  b += threadIdx.x % 32;
#pragma unroll
  for (int s = 0; s < Strips; ++s) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[s][0]), "+f"(sums[s][1]), "+f"(sums[s][2]), "+f"(sums[s][3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[64 * s]), "r"(b[64 * s + 32]));
  }
}

#endif

// Keeps the compiler from moving accesses to `value` across begin_products or wait_for_products.
__device__ __forceinline__ void fence_register(float& value) {
  asm volatile("" : "+f"(value)::"memory");
}
__device__ __forceinline__ void fence_register(std::uint32_t& value) {
  asm volatile("" : "+r"(value)::"memory");
}

}  // namespace maxmorph
