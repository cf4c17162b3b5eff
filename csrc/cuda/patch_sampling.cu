#include "core/patch_sampling.h"
#include "cuda/runtime/device_view.h"
#include "cuda/runtime/ptx.h"

namespace maxmorph {
namespace {

struct UniformParams {
  Random random;
  float* values;
  Size count;
};

__global__ void fill_uniform_kernel(const UniformParams params) {
  const Size pair = get_element_index();
  if (2 * pair >= params.count) return;
  Random::fill_pair(params.random.get_key(), pair, params.values, params.count);
}

struct PatchParams {
  Random random;
  PatchSource source;
  PatchShape shape;
  float *patches, *loss_mask;
  TileGrid tiles;
};

constexpr int kTileHeight = 8;

__global__ void sample_patches_kernel(const PatchParams params) {
  const PatchSource& source = params.source;
  const PatchShape& shape = params.shape;
  const TileGrid::Origin tile = params.tiles.get_origin(blockIdx.x);
  auto& location = get_shared_memory<PatchLocation>();
  if (threadIdx.x == 0) location = shape.locate_patch(source, params.random.get_key(), tile.plane);
  __syncthreads();
  const Size y = tile.y + threadIdx.x / kWarpSize, x = tile.x + threadIdx.x % kWarpSize;
  if (y >= shape.height || x >= shape.width) return;
  const Size source_index = location.first + y * location.row_step + x * location.column_step;
  const Size target_index = (tile.plane * shape.height + y) * shape.width + x;
  dispatch_dtype(source.dtype, [&](auto type) {
    const auto pixel = reinterpret_cast<const decltype(type)*>(source.pool)[source_index];
    params.patches[target_index] = static_cast<float>(pixel) * source.scale;
  });
  if (params.loss_mask) {
    params.loss_mask[target_index] =
        location.loss_rows.contains(y) && location.loss_columns.contains(x);
  }
}

}  // namespace

void random_uniform(Random random, float* values, Size count, const LaunchContext& context) {
  launch_kernel(fill_uniform_kernel, LaunchShape::make_elementwise(divide_up(count, 2)),
                {random, values, count}, context);
}

void sample_patches(Random random, const PatchSource& source, const PatchShape& shape,
                    float* patches, float* loss_mask, const LaunchContext& context) {
  const TileGrid tiles =
      TileGrid::make(shape.count, shape.height, shape.width, kTileHeight, kWarpSize);
  launch_kernel(sample_patches_kernel,
                {tiles.count, kTileHeight * kWarpSize, sizeof(PatchLocation)},
                {random, source, shape, patches, loss_mask, tiles}, context);
}

}  // namespace maxmorph
