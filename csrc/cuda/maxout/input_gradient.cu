// The gradient of the padded input, and the folding of its border into the image.
#include "cuda/maxout/backward.h"

namespace maxmorph::backward_pass {
namespace {

template <int Channels>
struct alignas(4 * Channels) ChannelWeights {
  float values[Channels];
};

// An odd pitch spreads the units over the banks.
constexpr int get_weight_pitch(int area) { return area | 1; }
constexpr int get_entry_plane_size(int part_height, int part_width) {
  return (kTileHeight + part_height - 1) * (kTileWidth + part_width - 1);
}

// Each thread gathers one pixel of the padded gradient, in `Channels` input channels, from the
// outputs whose windows cover it. Shared memory holds ChannelWeights [unit][tap], then
// GradientEntry [output channel][plane].
template <int Channels>
__global__ void __launch_bounds__(kTilePixels, 3)
    input_gradient_kernel(const __grid_constant__ Params params) {
  const Partition& partition = params.partition;
  const Weights& weights = params.weights;
  const int pitch = get_weight_pitch(partition.rows.step * partition.columns.step);
  auto* shared_weights = &get_shared_memory<ChannelWeights<Channels>>();
  auto* entries = reinterpret_cast<GradientEntry*>(shared_weights + (kPartUnits + 2) * pitch);
  const unsigned group_count = partition.input_channels.count;
  const TileGrid::Origin tile = params.tiles.get_origin(blockIdx.x / group_count);
  const int row = threadIdx.x / kTileWidth, column = threadIdx.x % kTileWidth;
  float sums[Channels] = {};
  for (unsigned index = blockIdx.x % group_count; index < partition.get_count();
       index += group_count) {
    const Part part = partition.get_part(index);
    // A row of zeros for entries outside the part saves a branch.
    if (threadIdx.x < pitch) shared_weights[kPartUnits * pitch + threadIdx.x] = {};
    const int area = part.get_area(), unit_step = kTilePixels / area;
    const int tap = threadIdx.x % area, tap_index = params.get_tap_index(part, 0, tap);
    const int unit_count = threadIdx.x < unit_step * area ? part.get_unit_count() : 0;
#pragma unroll 4
    for (int unit = threadIdx.x / area; unit < unit_count; unit += unit_step) {
      const int layer_unit = params.get_first_unit(part) + unit;
      ChannelWeights<Channels> values;
#pragma unroll
      for (int i = 0; i < Channels; ++i) {
        const int offset = min(i, part.input_channels.size - 1) * weights.height * weights.width;
        values.values[i] =
            weights.taps
                ? weights.taps[layer_unit * weights.get_taps_per_unit() + tap_index + offset]
                : tap_index == layer_unit;
      }
      shared_weights[unit * pitch + tap] = values;
    }
    const int entry_pitch = kTileWidth + part.columns.size - 1;
    const int plane_size = get_entry_plane_size(part.rows.size, part.columns.size);
    const Size top = tile.y - (part.rows.begin + part.rows.size - 1);
    const Size left = tile.x - (part.columns.begin + part.columns.size - 1);
    for (int i = threadIdx.x; i < plane_size; i += kTilePixels) {
      params.load_entries(part, tile.plane, top + i / entry_pitch, left + i % entry_pitch,
                          entries + i, plane_size);
    }
    __syncthreads();
    for (int channel = 0; channel < part.output_channels.size; ++channel) {
      for (int y = 0; y < part.rows.size; ++y) {
        const GradientEntry* last = entries + channel * plane_size + column + part.columns.size -
                                    1 + (row + part.rows.size - 1 - y) * entry_pitch;
#pragma unroll 4
        for (int x = 0; x < part.columns.size; ++x) {
          const GradientEntry entry = last[-x];
          const auto values = shared_weights[entry.unit * pitch + y * part.columns.size + x];
#pragma unroll
          for (int i = 0; i < Channels; ++i) sums[i] += entry.gradient * values.values[i];
        }
      }
    }
    __syncthreads();
  }
  const Size y = tile.y + row, x = tile.x + column;
  const Size height = params.get_padded_height(), width = params.get_padded_width();
  unsigned group = blockIdx.x;
  const Interval channels = partition.input_channels.pop_interval(group);
  const Size first_plane = Size{tile.plane} * partition.input_channels.length + channels.begin;
#pragma unroll
  for (int i = 0; i < Channels; ++i) {
    if (y >= height || x >= width || i >= channels.size) break;
    params.padded_input_gradient[((first_plane + i) * height + y) * width + x] = sums[i];
  }
}

template <int Channels>
void launch_padded_gradient(Params params, int channel_count, const LaunchContext& context) {
  const Partition partition = params.partition = Partition::make(
      params.weights, channel_count, kSlotCount / Channels, [](int) { return Channels; });
  params.tiles = TileGrid::make(params.image.batch_size, params.get_padded_height(),
                                params.get_padded_width(), kTileHeight, kTileWidth);
  const int height = partition.rows.step, width = partition.columns.step;
  const std::size_t shared_bytes =
      sizeof(ChannelWeights<Channels>) * (kPartUnits + 2) * get_weight_pitch(height * width) +
      sizeof(GradientEntry) * partition.output_channels.step * get_entry_plane_size(height, width);
  launch_kernel(input_gradient_kernel<Channels>,
                {params.tiles.count * partition.input_channels.count, kTilePixels, shared_bytes},
                params, context);
}

// Calls visit(padded index) for `index` itself and for each copy of it in the border.
template <class Visit>
__device__ void for_each_copy(Border border, Size index, Size length, int window, Visit visit) {
  const int radius = window / 2;
  visit(index + radius);
  if (index > radius && index < length - 1 - radius) return;
#pragma unroll 1
  for (int i = 0; i < window - 1; ++i) {
    const Size padded = i < radius ? i : i + length;
    if (map_index(border, padded - radius, length) == index) visit(padded);
  }
}

// Adds the border's gradient to the pixels that it copies. This is safe in place: a thread writes
// one pixel of the image, and reads only that pixel and the border.
__global__ void __launch_bounds__(kTilePixels) fold_kernel(const __grid_constant__ Params params) {
  const Plane& shape = params.image.first_plane;
  const Weights& weights = params.weights;
  const TileGrid::Origin tile = params.tiles.get_origin(blockIdx.x);
  const Size y = tile.y + threadIdx.x / kTileWidth, x = tile.x + threadIdx.x % kTileWidth;
  if (!shape.contains(y, x)) return;
  const Size width = params.get_padded_width();
  float* plane = params.padded_input_gradient + tile.plane * params.get_padded_height() * width;
  float sum = 0;
  for_each_copy(params.border, y, shape.height, weights.height, [&](Size row) {
    for_each_copy(params.border, x, shape.width, weights.width,
                  [&](Size column) { sum += plane[row * width + column]; });
  });
  plane[(y + weights.height / 2) * width + x + weights.width / 2] = sum;
}

}  // namespace

void launch_input_gradient(Params params, int channel_count, const LaunchContext& context) {
  params.tiles =
      TileGrid::make(params.image.batch_size * channel_count, params.image.first_plane.height,
                     params.image.first_plane.width, kTileHeight, kTileWidth);
  if (!params.padded_input_gradient || params.tiles.count == 0) return;
  if (channel_count == 1) {
    launch_padded_gradient<1>(params, channel_count, context);
  } else {
    launch_padded_gradient<4>(params, channel_count, context);
  }
  if (params.border.mode != Mode::Constant) {
    launch_kernel(fold_kernel, {params.tiles.count, kTilePixels}, params, context);
  }
}

}  // namespace maxmorph::backward_pass
