#include "cpu/morphology/pass.h"

#include <atomic>

#include "cpu/runtime/thread_pool.h"

namespace maxmorph {
namespace {

// About the cost of starting a task on another thread.
constexpr double kMinThreadedCycles = 24'000;
constexpr Size kTilesPerInterruptCheck = 4;

}  // namespace

bool Pass::run(Band source, Band result, bool may_use_threads) const {
  const Size tile_count = layout_.count_tiles(result.slices);
  const double cycles =
      cycles_per_byte_ * result.slices.size() * layout_.axes[TileLayout::kSliceAxis].stride;
  const Size thread_count = may_use_threads && cycles > kMinThreadedCycles ? get_thread_count() : 1;
  std::atomic<bool> has_nan = false;
  const auto filter_tiles = [&](Span tiles) {
    TileLoader loader(layout_, source, result, scratch_bytes_);
    for (Size tile = tiles.begin; tile < tiles.end; ++tile) {
      if ((tile + 1) % kTilesPerInterruptCheck == 0) check_interrupt();
      if (filter_tile(loader, loader.select_tile(tile))) has_nan = true;
    }
  };
  if (thread_count == 1 || tile_count == 1) {
    filter_tiles({0, tile_count});
    return has_nan;
  }
  // Neighbouring tiles stay on one thread, which has their halos in its cache.
  const Size task_count = thread_count * (cycles > 50 * kMinThreadedCycles ? 8 : 1);
  const Split tasks{tile_count, divide_up(tile_count, task_count)};
  parallel_for(tasks.count(), [&](Size task) { filter_tiles(tasks[task]); });
  return has_nan;
}

}  // namespace maxmorph
