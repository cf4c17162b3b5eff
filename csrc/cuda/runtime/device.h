// The part of the CUDA runtime that the bindings need.
#pragma once

namespace maxmorph {

// 1000 * major + 10 * minor; 0 where no driver is installed.
int get_driver_version();
int get_runtime_version();
void set_device(int device);

}  // namespace maxmorph
