// Kernel launches and temporary device memory, on the stream of a LaunchContext.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "core/launch_context.h"

namespace maxmorph {

constexpr int kWarpSize = 32;

// For __launch_bounds__. Code for sm_120 needs a few more registers, and would spill them.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1200
constexpr int kResidentBlockDeficit = 1;
#else
constexpr int kResidentBlockDeficit = 0;
#endif

inline void check_status(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // clears the error, which the next call would otherwise report again
  std::string message = std::string("CUDA: ") + cudaGetErrorString(status);
  if (status == cudaErrorUnsupportedPtxVersion) {
    message +=
        " The NVIDIA driver is too old for the PTX that maxmorph has for this GPU: update the "
        "driver, or reinstall maxmorph with CUDAARCHS=native";
  } else if (status == cudaErrorNoKernelImageForDevice) {
    message += ": reinstall maxmorph with CUDAARCHS=native";
  }
  throw std::runtime_error(message);
}

// An attribute of the current device.
inline int get_device_attribute(cudaDeviceAttr attribute) {
  int device, value;
  check_status(cudaGetDevice(&device));
  check_status(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

struct LaunchShape {
  Size block_count;
  int thread_count;
  std::size_t shared_bytes = 0;

  static LaunchShape make_elementwise(Size element_count) {
    return {divide_up(element_count, 256), 256};
  }
};

template <class Params>
void launch_kernel(void (*kernel)(Params), LaunchShape shape, const Params& params,
                   const LaunchContext& context) {
  if (shape.block_count == 0) return;
  if (shape.block_count > 0x7fffffff) {
    throw std::length_error("the array is too large for one kernel launch");
  }
  constexpr std::size_t kDefaultSharedLimit = 48 << 10;
  if (shape.shared_bytes > kDefaultSharedLimit) {
    // Always the device's maximum, so that concurrent launches cannot lower each other's limit.
    const int limit = get_device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
    check_status(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit));
  }
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(shape.block_count);
  config.blockDim = dim3(shape.thread_count);
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = reinterpret_cast<cudaStream_t>(context.stream);
  check_status(cudaLaunchKernelEx(&config, kernel, params));
}

template <class T>
T* allocate_array(Size count, const LaunchContext& context) {
  return static_cast<T*>(context.allocate(count * sizeof(T)));
}

__device__ __forceinline__ Size get_element_index() {
  return Size{blockIdx.x} * blockDim.x + threadIdx.x;
}

}  // namespace maxmorph
