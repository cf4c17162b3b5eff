#include "core/noise.h"

#include "cpu/runtime/thread_pool.h"

namespace maxmorph {

void sample_noise(const NoiseParams& params, const LaunchContext&) {
  const Split partitions{params.count, 8192};
  parallel_for(partitions.count(), [&, key = params.random.get_key()](Size partition) {
    const auto [first, end] = partitions[partition];
    for (Size index = first; index < end; ++index) params.sample(key, index);
  });
}

}  // namespace maxmorph
