// Selects the region kernels of the active instruction set. AVX-512 uses those of AVX2.
#include "cpu/runtime/dispatch.h"

#include "cpu/regions/kernels.h"

namespace maxmorph::regions {

#define MAXMORPH_DECLARE_KERNELS(instruction_set)                       \
  namespace instruction_set {                                           \
  const ComponentKernels& get_component_kernels();                      \
  const DistanceKernels& get_distance_kernels();                        \
  const ReconstructionKernels& get_reconstruction_kernels(DType dtype); \
  }

MAXMORPH_DECLARE_KERNELS(baseline)
#if defined(__x86_64__)
MAXMORPH_DECLARE_KERNELS(avx2)
#else
namespace avx2 = baseline;
#endif

namespace {
bool is_avx2_active() { return get_active_kernels().lanes >= 8; }
}  // namespace

const ComponentKernels& get_component_kernels() {
  return is_avx2_active() ? avx2::get_component_kernels() : baseline::get_component_kernels();
}

const DistanceKernels& get_distance_kernels() {
  return is_avx2_active() ? avx2::get_distance_kernels() : baseline::get_distance_kernels();
}

const ReconstructionKernels& get_reconstruction_kernels(DType dtype) {
  return is_avx2_active() ? avx2::get_reconstruction_kernels(dtype)
                          : baseline::get_reconstruction_kernels(dtype);
}

}  // namespace maxmorph::regions
