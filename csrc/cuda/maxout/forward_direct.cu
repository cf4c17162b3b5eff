// The forward pass in float32, for every shape. A block computes one tile of one output channel. A
// thread keeps a column of pixels by a group of units in registers, and the block keeps the tile's
// input and the group's weights in shared memory.
#include <type_traits>

#include "cuda/maxout/params.h"

namespace maxmorph {
namespace {

struct Params {
  LayerParams layer_params;
  TileGrid tiles;
  InvalidTiles invalid;
};

constexpr int kRowsPerThread = 8, kWarpCount = 4, kThreadCount = kWarpCount * kWarpSize;
constexpr int kTileHeight = kWarpCount * kRowsPerThread, kTileWidth = kWarpSize;
// Larger windows are summed in parts of this size.
constexpr int kPartSize = 16;
// Window rows that share one load of pixels into registers.
constexpr int kRowsPerLoad = 4;

using Pixels = float[kTileHeight + kPartSize - 1][kTileWidth + kPartSize - 1];

template <int Units>
struct Shared {
  struct alignas(Units >= 4 ? 16 : 4) Tap {
    float weights[Units];
  };

  Tap taps[kPartSize][kPartSize];
  Pixels pixels;
};

// A rectangle of the window.
struct WindowPart {
  int top, left, height, width;
};

template <class Visit>
__device__ __forceinline__ void for_each_part(const Weights& weights, Visit visit) {
  for (int top = 0; top < weights.height; top += kPartSize) {
    for (int left = 0; left < weights.width; left += kPartSize) {
      visit(WindowPart{top, left, min(kPartSize, weights.height - top),
                       min(kPartSize, weights.width - left)});
    }
  }
}

__device__ __forceinline__ void load_pixels(const LayerParams& layer_params, TileGrid::Origin tile,
                                            int channel, WindowPart part, Pixels& pixels) {
  const Weights& weights = layer_params.layer.weights;
  layer_params.get_input_plane(tile.plane, channel)
      .read_rectangle(layer_params.border, tile.y + part.top - weights.height / 2,
                      tile.x + part.left - weights.width / 2, kTileHeight + part.height - 1,
                      kTileWidth + part.width - 1,
                      [&](int y, int x, float pixel) { pixels[y][x] = pixel; });
}

__device__ __forceinline__ void store_results(const LayerParams& layer_params,
                                              TileGrid::Origin tile, int channel,
                                              RunningArgmax (&results)[kRowsPerThread]) {
  const OutputOrigins origins = layer_params.get_output_origins(tile.plane);
  const Size top = tile.y + threadIdx.x / kWarpSize * kRowsPerThread;
  const Size x = tile.x + threadIdx.x % kWarpSize;
  // Shifting the registers keeps one copy of the epilogue, where unrolling would make eight.
#pragma unroll 1
  for (int row = 0; row < kRowsPerThread && layer_params.output.first_plane.contains(top + row, x);
       ++row) {
    layer_params.store_result(origins, channel, top + row, x, results[0]);
#pragma unroll
    for (int i = 1; i < kRowsPerThread; ++i) results[i - 1] = results[i];
  }
}

// Whether the tensor-core kernel flagged a tile that overlaps this one. Its tiles are as wide as a
// whole number of these, and these as high as a whole number of its.
__device__ __forceinline__ bool is_flagged(const InvalidTiles& invalid, TileGrid::Origin tile,
                                           int channel) {
  const TileGrid& grid = invalid.tiles;
  const unsigned ratio = kTileHeight / grid.tile_height;
  const unsigned first_row = static_cast<unsigned>(tile.y / kTileHeight) * ratio;
  const unsigned column =
      static_cast<unsigned>(tile.x / kTileWidth) / (grid.tile_width / kTileWidth);
  bool is_any_set = false;
  for (unsigned row = first_row; row < min(first_row + ratio, grid.row_count); ++row) {
    const unsigned index = (tile.plane * grid.row_count + row) * grid.column_count + column;
    is_any_set |= invalid.flags[index * invalid.group_count + channel / invalid.channels_per_group];
  }
  return is_any_set;
}

template <int Units>
__device__ __forceinline__ void accumulate_part(const Shared<Units>& shared, WindowPart part,
                                                float (&sums)[Units][kRowsPerThread]) {
  const int top = threadIdx.x / kWarpSize * kRowsPerThread, left = threadIdx.x % kWarpSize;
  for (int x = 0; x < part.width; ++x) {
    for (int y = 0; y < part.height; y += kRowsPerLoad) {
      float pixels[kRowsPerThread + kRowsPerLoad - 1];
#pragma unroll
      for (int i = 0; i < kRowsPerThread - 1; ++i) pixels[i] = shared.pixels[top + y + i][left + x];
#pragma unroll
      for (int offset = 0; offset < kRowsPerLoad; ++offset) {
        if (y + offset >= part.height) break;
        const int newest = kRowsPerThread - 1 + offset;
        pixels[newest] = shared.pixels[top + y + newest][left + x];
        const auto tap = shared.taps[y + offset][x];
#pragma unroll
        for (int unit = 0; unit < Units; ++unit) {
#pragma unroll
          for (int row = 0; row < kRowsPerThread; ++row) {
            sums[unit][row] += tap.weights[unit] * pixels[row + offset];
          }
        }
      }
    }
  }
}

// The largest count of blocks on a multiprocessor at which the kernel spills no registers.
constexpr int get_resident_blocks(int units) { return units == 1 ? 5 : units == 4 ? 3 : 2; }

template <int Units>
__global__ void __launch_bounds__(kThreadCount, get_resident_blocks(Units))
    direct_kernel(const __grid_constant__ Params params) {
  auto& shared = get_shared_memory<Shared<Units>>();
  const LayerParams& layer_params = params.layer_params;
  const Weights& weights = layer_params.layer.weights;
  const int output_channel = blockIdx.x % weights.output_channels;
  const TileGrid::Origin tile = params.tiles.get_origin(blockIdx.x / weights.output_channels);
  if (params.invalid.flags && !is_flagged(params.invalid, tile, output_channel)) return;
  const bool has_one_part =
      weights.input_channels == 1 && weights.height <= kPartSize && weights.width <= kPartSize;
  const int unit_base = output_channel * weights.unit_count;

  RunningArgmax results[kRowsPerThread];
  for (int first_unit = 0; first_unit < weights.unit_count; first_unit += Units) {
    const auto get_unit = [&](int i) { return min(first_unit + i, weights.unit_count - 1); };
    float sums[Units][kRowsPerThread] = {};
    for (int channel = 0; channel < weights.input_channels; ++channel) {
      for_each_part(weights, [&](WindowPart part) {
        if (first_unit == 0 || !has_one_part)
          load_pixels(layer_params, tile, channel, part, shared.pixels);
        for (int tap = threadIdx.x; tap < part.height * part.width; tap += kThreadCount) {
          const int y = tap / part.width, x = tap % part.width;
          const float* taps = weights.taps + part.left + x +
                              (channel * weights.height + part.top + y) * Size{weights.width};
#pragma unroll
          for (int i = 0; i < Units; ++i) {
            shared.taps[y][x].weights[i] =
                taps[(unit_base + get_unit(i)) * weights.get_taps_per_unit()];
          }
        }
        __syncthreads();
        accumulate_part(shared, part, sums);
        __syncthreads();
      });
    }
    const auto reduce_units = [&](auto tracks_unit) {
#pragma unroll
      for (int i = 0; i < Units; ++i) {
        const float bias =
            layer_params.get_sign() * layer_params.layer.bias[unit_base + get_unit(i)];
#pragma unroll
        for (int row = 0; row < kRowsPerThread; ++row) {
          results[row].update<decltype(tracks_unit)::value>(
              layer_params.get_sign() * sums[i][row] + bias, get_unit(i));
        }
      }
    };
    layer_params.argmax_indices ? reduce_units(std::true_type{}) : reduce_units(std::false_type{});
  }
  store_results(layer_params, tile, output_channel, results);
}

// A layer without taps: a dilation or an erosion.
__global__ void __launch_bounds__(kThreadCount, 5)
    morphological_layer_kernel(const __grid_constant__ Params params) {
  auto& pixels = get_shared_memory<Pixels>();
  const LayerParams& layer_params = params.layer_params;
  const TileGrid::Origin tile = params.tiles.get_origin(blockIdx.x);
  const int top = threadIdx.x / kWarpSize * kRowsPerThread, left = threadIdx.x % kWarpSize;
  RunningArgmax results[kRowsPerThread];
  bool is_first_unit = true;
  for_each_part(layer_params.layer.weights, [&](WindowPart part) {
    load_pixels(layer_params, tile, 0, part, pixels);
    __syncthreads();
    for (int y = 0; y < part.height; ++y) {
#pragma unroll 1
      for (int x = 0; x < part.width; ++x) {
        const int unit = (part.top + y) * layer_params.layer.weights.width + part.left + x;
        const float bias = layer_params.layer.bias[unit];
        // Outside the footprint, where an infinite pixel would otherwise give NaN.
        if (layer_params.get_sign() * bias == -INFINITY) continue;
#pragma unroll
        for (int row = 0; row < kRowsPerThread; ++row) {
          if (is_first_unit) results[row].unit = unit;
          results[row].update(layer_params.get_sign() * (pixels[top + row + y][left + x] + bias),
                              unit);
        }
        is_first_unit = false;
      }
    }
    __syncthreads();
  });
  store_results(layer_params, tile, 0, results);
}

}  // namespace

void run_direct_layer(const LayerParams& layer_params, const InvalidTiles& invalid,
                      const LaunchContext& context) {
  const Weights& weights = layer_params.layer.weights;
  const TileGrid tiles = TileGrid::make(layer_params.output, kTileHeight, kTileWidth);
  const auto launch = [&](void (*kernel)(Params), std::size_t shared_bytes) {
    launch_kernel(kernel, {tiles.count * weights.output_channels, kThreadCount, shared_bytes},
                  {layer_params, tiles, invalid}, context);
  };
  if (!weights.taps) return launch(morphological_layer_kernel, sizeof(Pixels));
  if (weights.unit_count == 1) return launch(direct_kernel<1>, sizeof(Shared<1>));
  // A larger group loads fewer pixels for each multiply-add, which is worth some padding.
  if (round_up(weights.unit_count, 7) <= 1.15 * round_up(weights.unit_count, 4)) {
    return launch(direct_kernel<7>, sizeof(Shared<7>));
  }
  launch(direct_kernel<4>, sizeof(Shared<4>));
}

}  // namespace maxmorph
