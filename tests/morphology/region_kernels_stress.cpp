// Runs the region kernels on one thread and on several, for ThreadSanitizer, and compares results.
#include <cstdio>
#include <random>
#include <vector>

#include "cpu/regions/kernels.h"
#include "cpu/regions/regions.h"
#include "cpu/runtime/thread_pool.h"

using namespace maxmorph;
using namespace maxmorph::regions;

// In place of cpu/regions/dispatch.cpp, which would link every other kernel.
namespace maxmorph::regions {
namespace baseline {
const ComponentKernels& get_component_kernels();
const DistanceKernels& get_distance_kernels();
const ReconstructionKernels& get_reconstruction_kernels(DType dtype);
}  // namespace baseline
const ComponentKernels& get_component_kernels() { return baseline::get_component_kernels(); }
const DistanceKernels& get_distance_kernels() { return baseline::get_distance_kernels(); }
const ReconstructionKernels& get_reconstruction_kernels(DType dtype) {
  return baseline::get_reconstruction_kernels(dtype);
}
}  // namespace maxmorph::regions

namespace {

constexpr Size kWidth = 448, kHeight = 700, kSize = kWidth * kHeight, kMargin = 512;

struct Results {
  std::vector<std::uint32_t> labels = std::vector<std::uint32_t>(kSize);
  std::vector<std::uint8_t> masks = std::vector<std::uint8_t>(2 * kSize), reconstruction;
  std::vector<double> distances = std::vector<double>(2 * kSize);
  std::vector<std::int32_t> integers = std::vector<std::int32_t>(6 * kSize);

  bool operator==(const Results&) const = default;
};

Results run_kernels(int thread_count) {
  set_thread_count(thread_count);
  std::mt19937 random;
  Results results;
  std::vector<std::uint8_t> image(kSize), limits(kSize + 2 * kMargin);
  results.reconstruction = limits;
  for (Size i = 0; i < kSize; ++i) {
    // The long runs cross the boundaries between bands.
    image[i] = i / kWidth % 9 == 0 || random() % 5 < 2;
    limits[kMargin + i] = random();
    results.reconstruction[kMargin + i] = i % 5000 ? 0 : limits[kMargin + i];
  }
  const Size shape[] = {kHeight, kWidth}, offsets[] = {-kWidth, -1, 1, kWidth};
  const std::int8_t steps[] = {-1, -1, -1, 0, -1, 1, 0, -1};
  const double spacings[] = {1, 1};
  const Connectivity connectivity{shape, steps};
  std::int32_t* const integers = results.integers.data();

  label_components(image.data(), connectivity, results.labels.data());
  remove_small_labels(results.labels.data(), kSize, 4, kSize, 1, results.labels.data());
  remove_small_components(image.data(), connectivity, 5, false, results.masks.data());
  propagate_seeds({image.data(), &limits[kMargin], false, true, 3}, connectivity,
                  &results.masks[kSize]);
  compute_euclidean_distances(image.data(), shape, spacings, results.distances.data());
  compute_euclidean_features(image.data(), shape, spacings, integers, &results.distances[kSize]);
  compute_chamfer_features(image.data(), connectivity, false, integers + 2 * kSize,
                           integers + 4 * kSize);
  compute_chamfer_distances(image.data(), connectivity, integers + 5 * kSize);
  reconstruct_by_dilation(results.reconstruction.data(), limits.data(), DType::U8,
                          {kMargin, kMargin + kSize}, offsets);
  return results;
}

}  // namespace

int main() {
  const bool is_equal = run_kernels(1) == run_kernels(4);
  std::puts(is_equal ? "region kernels: equal on 1 and 4 threads"
                     : "region kernels: results differ");
  return !is_equal;
}
