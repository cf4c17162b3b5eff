// The subset of CUDA C++ that the kernels use, with a fiber for each thread.
#pragma once

#include <math.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <functional>

#define __global__
#define __device__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __syncthreads() emulator::synchronize_block(__FILE__, __LINE__, false)
#define __syncthreads_or(vote) emulator::synchronize_block(nullptr, 0, vote)
#define CUDART_VERSION 13000

struct dim3 {
  unsigned x;
  dim3(unsigned x = 1) : x(x) {}
};
extern dim3 threadIdx, blockIdx, blockDim, gridDim;

using cudaStream_t = struct Stream*;
enum cudaError_t {
  cudaSuccess,
  cudaErrorLaunchFailure,
  cudaErrorNoKernelImageForDevice,
  cudaErrorUnsupportedPtxVersion,
};
enum cudaDeviceAttr { cudaDevAttrMaxSharedMemoryPerBlockOptin, cudaDevAttrMultiProcessorCount };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  std::size_t dynamicSmemBytes;
  cudaStream_t stream;
};

namespace emulator {

cudaError_t run_grid(const cudaLaunchConfig_t& config, const void* kernel,
                     const std::function<void()>& run_thread);
cudaError_t set_shared_limit(const void* kernel, int byte_count);
// Returns whether any thread's `vote` is true.
bool synchronize_block(const char* file, int line, bool vote);
void* get_shared_bytes(std::size_t byte_count);

// Waits for all lanes of the warp, and then calls combine(their 32 operands) once. A warp with a
// lane missing is reported as a deadlock.
void synchronize_warp(void* operands, void (*combine)(void* const* lanes));

template <auto Combine, class Operands>
void run_collective(Operands& operands) {
  synchronize_warp(&operands,
                   [](void* const* lanes) { Combine(reinterpret_cast<Operands* const*>(lanes)); });
}

template <class T>
struct Shuffle {
  T value, result;
  unsigned source_lane;

  static void combine(Shuffle* const* lanes) {
    for (int i = 0; i < 32; ++i) lanes[i]->result = lanes[lanes[i]->source_lane]->value;
  }
};

// A lane whose source is outside the warp keeps its own value.
template <class T>
T shuffle_from(T value, unsigned source_lane) {
  Shuffle<T> operands{value, {}, source_lane < 32 ? source_lane : threadIdx.x % 32};
  run_collective<Shuffle<T>::combine>(operands);
  return operands.result;
}

inline void combine_votes(unsigned* const* lanes) {
  unsigned votes = 0;
  for (int i = 0; i < 32; ++i) votes |= *lanes[i] << i;
  for (int i = 0; i < 32; ++i) *lanes[i] = votes;
}

template <class Operation>
std::uint32_t map_halfwords(std::uint32_t a, std::uint32_t b, Operation operation) {
  return (operation(a & 0xffff, b & 0xffff) & 0xffff) | operation(a >> 16, b >> 16) << 16;
}

}  // namespace emulator

template <class Params>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Params),
                               const Params& params) {
  static_assert(sizeof(Params) <= 4096 && std::is_trivially_copyable_v<Params>);
  return emulator::run_grid(*config, reinterpret_cast<const void*>(kernel),
                            [&] { kernel(params); });
}

template <class Params>
cudaError_t cudaFuncSetAttribute(void (*kernel)(Params), cudaFuncAttribute, int value) {
  return emulator::set_shared_limit(reinterpret_cast<const void*>(kernel), value);
}

cudaError_t cudaSetDevice(int device);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
const char* cudaGetErrorString(cudaError_t);
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

template <class T>
T min(T a, T b) {
  return std::min(a, b);
}
template <class T>
T max(T a, T b) {
  return std::max(a, b);
}

template <class T>
T __ldg(const T* address) {
  return *address;
}

inline std::uint32_t __float_as_uint(float value) { return std::bit_cast<std::uint32_t>(value); }
inline float __uint_as_float(std::uint32_t bits) { return std::bit_cast<float>(bits); }
inline int __ffs(unsigned bits) { return bits ? std::countr_zero(bits) + 1 : 0; }

inline std::uint32_t __byte_perm(std::uint32_t a, std::uint32_t b, std::uint32_t selector) {
  const std::uint64_t bytes = std::uint64_t{b} << 32 | a;
  std::uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

inline std::uint32_t __funnelshift_rc(std::uint32_t low, std::uint32_t high, unsigned shift) {
  return (std::uint64_t{high} << 32 | low) >> std::min(shift, 32u);
}

inline std::uint32_t __vadd2(std::uint32_t a, std::uint32_t b) {
  return emulator::map_halfwords(a, b, std::plus{});
}
inline std::uint32_t __vminu2(std::uint32_t a, std::uint32_t b) {
  return emulator::map_halfwords(a, b, std::ranges::min);
}
inline std::uint32_t __vmaxu2(std::uint32_t a, std::uint32_t b) {
  return emulator::map_halfwords(a, b, std::ranges::max);
}
inline std::uint32_t __vimax3_u16x2(std::uint32_t a, std::uint32_t b, std::uint32_t c) {
  return __vmaxu2(__vmaxu2(a, b), c);
}

template <class T>
T __shfl_xor_sync(unsigned, T value, int mask) {
  return emulator::shuffle_from(value, threadIdx.x % 32 ^ mask);
}
template <class T>
T __shfl_up_sync(unsigned, T value, unsigned delta) {
  return emulator::shuffle_from(value, threadIdx.x % 32 - delta);
}
template <class T>
T __shfl_down_sync(unsigned, T value, unsigned delta) {
  return emulator::shuffle_from(value, threadIdx.x % 32 + delta);
}

inline unsigned __ballot_sync(unsigned, bool vote) {
  unsigned votes = vote;
  emulator::run_collective<emulator::combine_votes>(votes);
  return votes;
}
