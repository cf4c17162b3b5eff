#include "cpu/runtime/dispatch.h"

#include <atomic>
#include <stdexcept>

namespace maxmorph {

namespace baseline {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace avx512 {
extern const Kernels kernels;
}

namespace {

std::vector<const Kernels*> detect_supported_kernels() {
  std::vector<const Kernels*> sets{&baseline::kernels};
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;
  sets.push_back(&avx2::kernels);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    sets.push_back(&avx512::kernels);
  }
#endif
  return sets;
}

std::atomic<const Kernels*> active_kernels{detect_supported_kernels().back()};

}  // namespace

std::vector<std::string> get_instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* set : detect_supported_kernels()) names.push_back(set->name);
  return names;
}

void use_instruction_set(const std::string& name) {
  for (const Kernels* set : detect_supported_kernels()) {
    if (name == set->name) {
      active_kernels = set;
      return;
    }
  }
  throw std::invalid_argument("unsupported instruction set");
}

const Kernels& get_active_kernels() { return *active_kernels; }

}  // namespace maxmorph
