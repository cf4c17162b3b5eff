#include "cuda/runtime/device.h"
#include "cuda/runtime/launch.h"

namespace maxmorph {

int get_driver_version() {
  int version = 0;
  check_status(cudaDriverGetVersion(&version));
  return version;
}

int get_runtime_version() { return CUDART_VERSION; }

void set_device(int device) { check_status(cudaSetDevice(device)); }

}  // namespace maxmorph
