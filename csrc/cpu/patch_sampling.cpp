#include "core/patch_sampling.h"

#include <algorithm>

#include "cpu/runtime/dispatch.h"
#include "cpu/runtime/thread_pool.h"

namespace maxmorph {

void random_uniform(Random random, float* values, Size count, const LaunchContext&) {
  const Split partitions{divide_up(count, 2), 8192};
  parallel_for(partitions.count(), [&, key = random.get_key()](Size partition) {
    const auto [first, end] = partitions[partition];
    for (Size pair = first; pair < end; ++pair) Random::fill_pair(key, pair, values, count);
  });
}

void sample_patches(Random random, const PatchSource& source, const PatchShape& shape,
                    float* patches, float* loss_mask, const LaunchContext&) {
  const Kernels& kernels = get_active_kernels();
  parallel_for(shape.count, [&, key = random.get_key()](Size patch) {
    const PatchLocation location = shape.locate_patch(source, key, patch);
    const float scale = source.scale;
    for (Size y = 0; y < shape.height; ++y) {
      const Size row = (patch * shape.height + y) * shape.width;
      kernels.load_row(source.pool + (location.first + y * location.row_step) * source.item_size,
                       location.column_step * source.item_size, source.dtype, patches + row,
                       shape.width);
      for (Size x = 0; x < shape.width; ++x) patches[row + x] *= scale;
      for (Size x = 0; loss_mask && x < shape.width; ++x) {
        loss_mask[row + x] = location.loss_rows.contains(y) && location.loss_columns.contains(x);
      }
    }
  });
}

}  // namespace maxmorph
