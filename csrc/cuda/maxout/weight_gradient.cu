// The gradients of the weights and biases, as partial sums over tiles and then their reduction.
#include "cuda/maxout/backward.h"

namespace maxmorph::backward_pass {
namespace {

// Tiles in one float32 running sum, which would otherwise lose digits on a large image.
constexpr int kTilesPerSum = 16;
constexpr Size kMaxPartialFloats = 1 << 24;

// The sums are in registers: a warp has every kTileHeight-th unit, and a lane every 32nd slot.
constexpr int kUnitsPerWarp = kPartUnits / kTileHeight, kSlotsPerLane = kSlotCount / kWarpSize;
using Sums = float[kUnitsPerWarp][kSlotsPerLane];

// Adds the windows of the pixels whose argmax is one of this warp's units.
__device__ __forceinline__ void accumulate_windows(const GradientEntry* entries,
                                                   const float* pixels, const Part& part, int pitch,
                                                   const int (&offsets)[kSlotsPerLane],
                                                   Sums& sums) {
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
#pragma unroll
  for (int i = 0; i < kUnitsPerWarp; ++i) {
    const int unit = warp + i * kTileHeight;
    if (unit >= part.get_unit_count()) break;
    const GradientEntry* row_entries = entries + unit / part.units.size * kTilePixels;
#pragma unroll 1
    for (int row = 0; row < kTileHeight; ++row, row_entries += kTileWidth) {
      unsigned columns = __ballot_sync(~0u, row_entries[lane].unit == unit);
      for (; columns; columns &= columns - 1) {
        const int column = __ffs(columns) - 1;
        const float gradient = row_entries[column].gradient;
#pragma unroll
        for (int j = 0; j < kSlotsPerLane; ++j) {
          const float pixel = pixels[row * pitch + column + offsets[j]];
          sums[i][j] += gradient * (lane + j * kWarpSize == kBiasSlot ? 1.0f : pixel);
        }
      }
    }
  }
}

// Moves `sums` to `partial_sum`, which is uninitialised if `is_first`.
__device__ __forceinline__ void flush_sums(const Params& params, const Part& part,
                                           float* partial_sum, bool is_first, Sums& sums) {
  const bool owns_bias =
      part.input_channels.begin == 0 && part.rows.begin == 0 && part.columns.begin == 0;
#pragma unroll
  for (int j = 0; j < kSlotsPerLane; ++j) {
    const int slot = threadIdx.x % kWarpSize + j * kWarpSize, channel = slot / part.get_area();
    const bool is_tap = params.weights.taps && channel < part.input_channels.size;
    const Size stride = is_tap ? params.weights.get_taps_per_unit() : 1;
    float* first = partial_sum + params.get_first_unit(part) * stride +
                   (is_tap ? params.get_tap_index(part, channel, slot % part.get_area())
                           : params.get_weight_count());
#pragma unroll
    for (int i = 0; i < kUnitsPerWarp; ++i) {
      const int unit = threadIdx.x / kWarpSize + i * kTileHeight;
      if ((is_tap || (slot == kBiasSlot && owns_bias)) && unit < part.get_unit_count()) {
        first[unit * stride] = is_first ? sums[i][j] : first[unit * stride] + sums[i][j];
      }
      sums[i][j] = 0;
    }
  }
}

// Consecutive taps lie in consecutive banks, within a channel and across channels.
constexpr int get_pixel_pitch(int part_width) { return kTileWidth + part_width; }
constexpr int get_pixel_plane_size(int part_height, int part_width) {
  const int size = (kTileHeight + part_height - 1) * get_pixel_pitch(part_width);
  return size + ((part_height * part_width - size) & (kWarpSize - 1));
}

// Shared memory holds GradientEntry [output channel][pixel], then float [input channel][plane].
__global__ void __launch_bounds__(kTilePixels, 2)
    weight_gradient_kernel(const __grid_constant__ Params params) {
  const int sum_index = blockIdx.x % params.partial_sum_count;
  const Part part = params.partition.get_part(blockIdx.x / params.partial_sum_count);
  GradientEntry* entries = &get_shared_memory<GradientEntry>();
  float* pixels = reinterpret_cast<float*>(entries + part.output_channels.size * kTilePixels);
  const int row = threadIdx.x / kTileWidth, column = threadIdx.x % kTileWidth;
  const int pitch = get_pixel_pitch(part.columns.size);
  const int plane_size = get_pixel_plane_size(part.rows.size, part.columns.size);
  int offsets[kSlotsPerLane];
#pragma unroll
  for (int j = 0; j < kSlotsPerLane; ++j) {
    const int slot = min(column + j * kWarpSize, part.input_channels.size * part.get_area() - 1);
    const int tap = slot % part.get_area();
    offsets[j] = slot / part.get_area() * plane_size + tap / part.columns.size * pitch +
                 tap % part.columns.size;
  }

  Sums sums = {};
  int tile_count = 0;
  for (Size index = sum_index; index < params.tiles.count; index += params.partial_sum_count) {
    const TileGrid::Origin tile = params.tiles.get_origin(index);
    params.load_entries(part, tile.plane, tile.y + row, tile.x + column, entries + threadIdx.x,
                        kTilePixels);
    for (int channel = 0; channel < part.input_channels.size; ++channel) {
      params.image.get_plane(tile.plane, part.input_channels.begin + channel)
          .read_rectangle(params.border, tile.y + part.rows.begin - params.weights.height / 2,
                          tile.x + part.columns.begin - params.weights.width / 2,
                          kTileHeight + part.rows.size - 1, kTileWidth + part.columns.size - 1,
                          [&](int y, int x, float pixel) {
                            pixels[channel * plane_size + y * pitch + x] = pixel;
                          });
    }
    __syncthreads();
    accumulate_windows(entries, pixels, part, pitch, offsets, sums);
    __syncthreads();
    if (++tile_count % kTilesPerSum == 0 ||
        index + params.partial_sum_count >= params.tiles.count) {
      flush_sums(params, part, params.partial_sums + sum_index * params.get_parameter_count(),
                 tile_count <= kTilesPerSum, sums);
    }
  }
}

constexpr int kReductionWarps = 16;
using ReductionShared = double[kReductionWarps][kWarpSize];

// A lane for each parameter, and a warp for every kReductionWarps-th partial sum.
__global__ void __launch_bounds__(kReductionWarps* kWarpSize)
    reduction_kernel(const __grid_constant__ Params params) {
  auto& sums = get_shared_memory<ReductionShared>();
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const Size index = Size{blockIdx.x} * kWarpSize + lane, count = params.get_parameter_count();
  double sum = 0;
#pragma unroll 8
  for (int i = warp; index < count && i < params.partial_sum_count; i += kReductionWarps) {
    sum += params.partial_sums[i * count + index];
  }
  sums[warp][lane] = sum;
  __syncthreads();
  if (warp > 0 || index >= count) return;
  for (int other = 1; other < kReductionWarps; ++other) sum += sums[other][lane];
  const Size unit = index - params.get_weight_count();
  (unit < 0 ? params.weight_gradient[index] : params.bias_gradient[unit]) = sum;
}

}  // namespace

void launch_weight_gradient(Params params, const LaunchContext& context) {
  const Partition partition = params.partition =
      Partition::make(params.weights, params.weights.input_channels, kBiasSlot,
                      [](int area) { return std::min(kBiasSlot / area, kPartInputChannels); });
  params.tiles = TileGrid::make(params.image, kTileHeight, kTileWidth);
  const Size parameter_count = params.get_parameter_count();
  const Size resident_blocks = 2 * get_device_attribute(cudaDevAttrMultiProcessorCount);
  params.partial_sum_count =
      std::min({params.tiles.count, std::max<Size>(resident_blocks / partition.get_count(), 1),
                divide_up(kMaxPartialFloats, parameter_count)});
  params.partial_sums = allocate_array<float>(params.partial_sum_count * parameter_count, context);
  // A smaller last part may need up to a warp of padding more than a full one.
  const std::size_t shared_bytes =
      sizeof(GradientEntry) * partition.output_channels.step * kTilePixels +
      sizeof(float) * partition.input_channels.step *
          (get_pixel_plane_size(partition.rows.step, partition.columns.step) + kWarpSize);
  launch_kernel(weight_gradient_kernel,
                {Size{partition.get_count()} * params.partial_sum_count, kTilePixels, shared_bytes},
                params, context);
  launch_kernel(
      reduction_kernel,
      {divide_up(parameter_count, kWarpSize), kReductionWarps * kWarpSize, sizeof(ReductionShared)},
      params, context);
}

}  // namespace maxmorph::backward_pass
