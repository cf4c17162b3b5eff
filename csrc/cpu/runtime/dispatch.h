// The choice between instruction sets.
#pragma once

#include <string>
#include <vector>

#include "cpu/simd/kernel_table.h"

namespace maxmorph {

// Those that this processor runs, the fastest last.
std::vector<std::string> get_instruction_sets();
void use_instruction_set(const std::string& name);

// Read it once per call: buffers are laid out for one instruction set.
const Kernels& get_active_kernels();

}  // namespace maxmorph
