// The forward pass as an implicit matrix product on tensor cores: pixels by taps, times taps by
// units. With one part, operands are float16. With two, each operand is scaled by a power of two
// and split into a high and a low float16 part, and three of the four products are summed.
#include <type_traits>
#include <utility>

#include "cuda/maxout/packed_layout.h"
#include "cuda/maxout/params.h"

namespace maxmorph {
namespace {

constexpr int kWarpCount = 8, kThreadCount = kWarpCount * kWarpSize;
// A warp multiplies two blocks of 16 pixels at a time, so the block covers four rows of the tile.
constexpr int kTileWidth = 64, kPixelBlocks = 2, kRowsPerRound = 4, kMaxTileHeight = 32;
// Below this scaled magnitude the low part is subnormal, and the split loses precision.
constexpr float kPrecisionThreshold = 0x1p-4f;

// Of the nonzero magnitudes, the smallest; and the extreme values. NaN is ignored.
struct Range {
  float min_magnitude = INFINITY, min = INFINITY, max = -INFINITY;

  __device__ void merge(const Range& other) {
    min_magnitude = fminf(min_magnitude, other.min_magnitude);
    min = fminf(min, other.min), max = fmaxf(max, other.max);
  }

  __device__ void reduce_lanes(int lane_count) {
    for (int mask = lane_count / 2; mask > 0; mask /= 2) {
      merge({__shfl_xor_sync(~0u, min_magnitude, mask), __shfl_xor_sync(~0u, min, mask),
             __shfl_xor_sync(~0u, max, mask)});
    }
  }
};

struct alignas(8) UnitScale {
  float scale, bias;
};
struct alignas(16) UnitScalePair {
  UnitScale units[2];
};
struct alignas(8) PairOffsets {
  int first, second;
};
struct alignas(16) Words {
  std::uint32_t words[4];
};
struct alignas(16) Floats {
  float values[4];
};

// In shared memory, since the products need nearly every register.
struct BlockState {
  OutputOrigins origins;
  Size top, left;
  int row_count, first_channel, channel_count;
  Range ranges[kWarpCount];
};

// Byte offsets into shared memory, which begins with the weights.
struct SharedLayout {
  int pixels, scales, offsets, results, state, byte_count;
  int pitch, plane_words, part_words;  // of the pixels: [part][plane][row][pitch]

  static SharedLayout make(const Weights& weights, const PackedLayout& packed, int part_count,
                           int tile_height) {
    SharedLayout layout{};
    // This pitch puts the end of one window row and the start of the next in different banks.
    layout.pitch = kTileWidth + weights.width + 8;
    layout.plane_words = (tile_height + weights.height - 1) * layout.pitch;
    layout.part_words = round_up(divide_up(weights.input_channels, 2) * layout.plane_words, 4);
    const auto reserve = [&](Size bytes) {
      return std::exchange(layout.byte_count, layout.byte_count + round_up(bytes, 16));
    };
    reserve(4 * part_count * packed.get_part_words());
    layout.pixels = reserve(4 * part_count * layout.part_words);
    layout.scales = reserve(sizeof(UnitScale) * packed.get_units_per_group());
    layout.offsets = reserve(sizeof(PairOffsets) * 4 * (packed.step_count + 1));
    layout.results = reserve(sizeof(RunningArgmax) * kThreadCount * packed.channels_per_group);
    layout.state = reserve(sizeof(BlockState));
    return layout;
  }
};

struct Params {
  LayerParams layer_params;
  PackedLayout packed;
  SharedLayout shared;
  InvalidTiles invalid;
};

template <class T>
__device__ __forceinline__ T* get_shared(int byte_offset) {
  return reinterpret_cast<T*>(&get_shared_memory<char>() + byte_offset);
}

template <int Parts>
__device__ __forceinline__ void load_weights(const Params& params, int group) {
  const auto* source = static_cast<const Words*>(params.layer_params.layer.packed_weights) +
                       group * 2 * params.packed.get_part_words() / 4;
  const int count = Parts * params.packed.get_part_words() / 4;
#pragma unroll 4
  for (int i = threadIdx.x; i < count; i += kThreadCount) get_shared<Words>(0)[i] = source[i];
  fence_operand_writes();

  // One step more than needed, since the products' loop loads a step ahead.
  const Weights& weights = params.layer_params.layer.weights;
  for (int i = threadIdx.x; i < kPairsPerStep * (params.packed.step_count + 1); i += kThreadCount) {
    const TapPair pair = get_tap_pair(weights, min(i, count_pairs(weights) - 1));
    get_shared<int>(params.shared.offsets)[i / 8 * 8 + i % 4 * 2 + i / 4 % 2] =
        4 * (pair.plane * params.shared.plane_words + pair.y * params.shared.pitch + pair.x);
  }
}

// Copies the tile's input to shared memory, and returns the range of this thread's pixels. The two
// values of a pair are two float16 of one word, or with two parts a float32 in each part.
template <int Parts>
__device__ __forceinline__ Range load_pixels(const Params& params, TileGrid::Origin tile) {
  constexpr int kRowBatch = 3, kColumnBatch = (kTileWidth + kMaxWindowSize) / kWarpSize;
  const LayerParams& layer_params = params.layer_params;
  const Weights& weights = layer_params.layer.weights;
  const Plane& shape = layer_params.input.first_plane;
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const int row_count = params.invalid.tiles.tile_height + weights.height - 1;
  const int column_count = kTileWidth + weights.width;  // one more completes the last pair
  Size columns[kColumnBatch];
#pragma unroll
  for (int j = 0; j < kColumnBatch; ++j) {
    const int column = min(lane + j * kWarpSize, column_count - 1);
    columns[j] = map_index(layer_params.border, tile.x - weights.width / 2 + column, shape.width);
  }

  Range range;
  for (int first_row = warp; first_row < row_count; first_row += kRowBatch * kWarpCount) {
    Size rows[kRowBatch];
#pragma unroll
    for (int i = 0; i < kRowBatch; ++i) {
      const int row = min(first_row + i * kWarpCount, row_count - 1);
      rows[i] = map_index(layer_params.border, tile.y - weights.height / 2 + row, shape.height);
    }
    for (int channel = 0; channel < weights.input_channels; ++channel) {
      const Plane plane = layer_params.get_input_plane(tile.plane, channel);
      const char* addresses[kRowBatch][kColumnBatch];
      float pixels[kRowBatch][kColumnBatch];
      const auto for_each_load = [](auto visit) {
#pragma unroll
        for (int k = 0; k < kRowBatch * kColumnBatch; ++k)
          visit(k / kColumnBatch, k % kColumnBatch);
      };
      for_each_load([&](int i, int j) {
        addresses[i][j] = plane.get_address(max(rows[i], Size{0}), max(columns[j], Size{0}));
      });
      plane.dispatch_type([&](auto type) {
        for_each_load([&](int i, int j) {
          pixels[i][j] =
              static_cast<float>(*reinterpret_cast<const decltype(type)*>(addresses[i][j]));
        });
      });

      const bool is_unpaired = channel % 2 == 0 && channel + 1 == weights.input_channels;
      const int second_offset = Parts == 1 ? sizeof(Half) : 4 * params.shared.part_words;
      const int first_word =
          channel / 2 * params.shared.plane_words + first_row * params.shared.pitch + lane;
      for_each_load([&](int i, int j) {
        const int column = lane + j * kWarpSize;
        if (first_row + i * kWarpCount >= row_count || column >= column_count) return;
        const float pixel =
            rows[i] < 0 || columns[j] < 0 ? layer_params.border.constant : pixels[i][j];
        const int word = first_word + i * kWarpCount * params.shared.pitch + j * kWarpSize;
        const int offset = params.shared.pixels + 4 * word + channel % 2 * second_offset;
        using Value = std::conditional_t<Parts == 1, Half, float>;
        const Value value = saturate_cast(pixel, Value{});
        *get_shared<Value>(offset) = value;
        if (is_unpaired && column > 0) *get_shared<Value>(offset - 4 + second_offset) = value;
        range.merge({pixel == 0 ? INFINITY : fabsf(pixel), pixel, pixel});
      });
    }
  }
  return range;
}

// Whether, in some channel, one of this thread's windows has nonzero pixels, all of them at most
// `threshold`. Large weights may make up for a channel's small scale, so each is checked alone.
__device__ __forceinline__ bool has_imprecise_window(const Params& params, float threshold) {
  const Weights& weights = params.layer_params.layer.weights;
  const SharedLayout& shared = params.shared;
  const auto is_imprecise = [&](const float* window) {
    bool has_nonzero = false;
    for (int y = 0; y < weights.height; ++y) {
#pragma unroll 1
      for (int x = 0; x < weights.width; ++x) {
        const float magnitude = fabsf(window[y * shared.pitch + x]);
        if (magnitude > threshold) return false;
        has_nonzero |= magnitude != 0;
      }
    }
    return has_nonzero;
  };
  const int tile_height = params.invalid.tiles.tile_height;
  for (int channel = 0; channel < weights.input_channels; ++channel) {
    const float* column = get_shared<float>(shared.pixels) + channel % 2 * shared.part_words +
                          channel / 2 * shared.plane_words + threadIdx.x % kTileWidth;
    for (int y = threadIdx.x / kTileWidth; y < tile_height; y += kRowsPerRound) {
      if (is_imprecise(column + y * shared.pitch)) return true;
    }
  }
  return false;
}

// pixel = operand * scale + shift.
struct TileScale {
  float scale, shift;
  bool is_valid;
};

// Replaces the float32 pixels by their high and low parts.
__device__ __forceinline__ TileScale split_pixels(const Params& params, Range range) {
  Range* ranges = get_shared<BlockState>(params.shared.state)->ranges;
  range.reduce_lanes(kWarpSize);
  if (threadIdx.x % kWarpSize == 0) ranges[threadIdx.x / kWarpSize] = range;
  __syncthreads();
  range = ranges[threadIdx.x % kWarpCount];
  range.reduce_lanes(kWarpCount);

  // An offset would cost the operands significant bits. Within a factor of two, the subtraction is
  // exact.
  const float shift = range.min >= 0.5f * range.max   ? range.min
                      : range.max <= 0.5f * range.min ? range.max
                                                      : 0.0f;
  const int exponent =
      get_scale_exponent(fmaxf(fabsf(range.min - shift), fabsf(range.max - shift)));
  const float scale = ldexpf(1.0f, exponent), inverse = ldexpf(1.0f, -exponent);
  const float threshold = kPrecisionThreshold * scale;
  if (shift == 0 && range.min_magnitude < threshold) {
    if (__syncthreads_or(has_imprecise_window(params, threshold))) return {scale, shift, false};
  }

  Floats* high = get_shared<Floats>(params.shared.pixels);
  Floats* low = high + params.shared.part_words / 4;
  for (int i = threadIdx.x; i < params.shared.part_words / 4; i += kThreadCount) {
    const Floats first = high[i], second = low[i];
    Words high_words, low_words;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const SplitPair split =
          split_pair((first.values[j] - shift) * inverse, (second.values[j] - shift) * inverse);
      high_words.words[j] = split.high, low_words.words[j] = split.low;
    }
    reinterpret_cast<Words&>(high[i]) = high_words, reinterpret_cast<Words&>(low[i]) = low_words;
  }
  return {scale, shift, true};
}

__device__ __forceinline__ void load_unit_scales(const Params& params, int group, TileScale tile) {
  const int count = params.packed.get_units_per_group();
  const auto* words = static_cast<const std::uint32_t*>(params.layer_params.layer.packed_weights);
  const auto* infos =
      reinterpret_cast<const UnitInfo*>(words + params.packed.get_unit_info_offset());
  for (int i = threadIdx.x; i < count; i += kThreadCount) {
    const UnitInfo info = infos[group * count + i];
    const float scale = tile.scale * info.scale;
    // If the scale underflows, NaN flags the tile for the float32 kernel.
    get_shared<UnitScale>(params.shared.scales)[i] = {scale == 0 ? NAN : scale,
                                                      fmaf(tile.shift, info.weight_sum, info.bias)};
  }
}

template <int Strips>
using Sums = float[kPixelBlocks][Strips][4];

// Multiplies the 32 windows from byte `window_offset` of shared memory by one pass of the weights.
template <int Strips, int Parts>
__device__ __forceinline__ void multiply_windows(const Params& params, int window_offset, int pass,
                                                 Sums<Strips>& sums) {
  struct Operands {
    std::uint32_t words[Parts][kPixelBlocks][4];
  };
  const PairOffsets* offsets = get_shared<PairOffsets>(params.shared.offsets) + threadIdx.x % 4;
  const auto load_operands = [&](int step) {
    const PairOffsets offset = offsets[4 * step];
    Operands operands;
#pragma unroll
    for (int i = 0; i < Parts * kPixelBlocks * 4; ++i) {
      const int part = i / (4 * kPixelBlocks), block = i / 4 % kPixelBlocks, r = i % 4;
      const int base = window_offset + 4 * part * params.shared.part_words;
      operands.words[part][block][r] = get_shared<std::uint32_t>(
          base + (r < 2 ? offset.first : offset.second))[16 * block + 8 * (r % 2)];
    }
    return operands;
  };
  const auto fence_registers = [&](Operands& operands) {
#pragma unroll
    for (int i = 0; i < kPixelBlocks * Strips * 4; ++i) {
      fence_register(sums[i / (4 * Strips)][i / 4 % Strips][i % 4]);
    }
#pragma unroll
    for (int i = 0; i < Parts * kPixelBlocks * 4; ++i) {
      fence_register(operands.words[i / (4 * kPixelBlocks)][i / 4 % kPixelBlocks][i % 4]);
    }
  };

  constexpr int kStepWords = Strips * kWordsPerStrip;
  const int step_count = params.packed.step_count, part_words = params.packed.get_part_words();
  const std::uint32_t* weights = get_shared<std::uint32_t>(0) + pass * step_count * kStepWords;
  // Loads the next step's operands while this step's products run.
  const auto run_step = [&](int step, Operands& current, Operands& next) {
    const std::uint32_t* high = weights + step * kStepWords;
    fence_registers(current);
    begin_products();
#pragma unroll
    for (int block = 0; block < kPixelBlocks; ++block) {
      multiply_strips(sums[block], current.words[0][block], high);
      if constexpr (Parts == 2) {
        multiply_strips(sums[block], current.words[1][block], high);
        multiply_strips(sums[block], current.words[0][block], high + part_words);
      }
    }
    commit_products();
    next = load_operands(step + 1);
    wait_for_products();
    fence_registers(current);
  };
  Operands even = load_operands(0), odd;
#pragma unroll 1
  for (int step = 0; step < step_count; step += 2) {
    run_step(step, even, odd);
    if (step + 1 < step_count) run_step(step + 1, odd, even);
  }
}

// Of two pixels, a lane keeps the one that its bit `mask` selects, and sends its partner the other.
template <bool TracksUnit>
__device__ __forceinline__ RunningArgmax exchange_pixels(RunningArgmax first, RunningArgmax second,
                                                         int mask) {
  const bool keeps_second = threadIdx.x & mask;
  RunningArgmax kept = keeps_second ? second : first;
  const RunningArgmax sent = keeps_second ? first : second;
  const float value = __shfl_xor_sync(~0u, sent.value, mask);
  kept.update<TracksUnit>(value, TracksUnit ? __shfl_xor_sync(~0u, sent.unit, mask) : 0);
  return kept;
}

// The maxima of the pixels lane / 4 + 8 i so far, and the position among the group's units.
struct Reduction {
  RunningArgmax maxima[4];
  int channel = 0, strip = 0;
};

// Adds one pass to the reduction. Each finished channel goes to the thread's column of `results`.
template <int Strips, bool TracksUnit>
__device__ __forceinline__ void reduce_units(const Params& params, const Sums<Strips>& sums,
                                             int pass, Reduction& reduction) {
  const UnitScalePair* scales =
      get_shared<UnitScalePair>(params.shared.scales) + pass * Strips * 4 + threadIdx.x % 4;
  RunningArgmax(&maxima)[4] = reduction.maxima;
#pragma unroll
  for (int strip = 0; strip < Strips; ++strip) {
    const UnitScalePair pair = scales[4 * strip];
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int pixel = i % 4, column = i / 4;
      const float sum = sums[pixel / 2][strip][pixel % 2 * 2 + column];
      maxima[pixel].update<TracksUnit>(
          sum * pair.units[column].scale + pair.units[column].bias,
          reduction.strip * kUnitsPerStrip + threadIdx.x % 4 * 2 + column);
    }
    if (++reduction.strip < params.packed.strips_per_channel) continue;
    const RunningArgmax result =
        exchange_pixels<TracksUnit>(exchange_pixels<TracksUnit>(maxima[0], maxima[1], 1),
                                    exchange_pixels<TracksUnit>(maxima[2], maxima[3], 1), 2);
    if (reduction.channel < params.packed.channels_per_group) {
      get_shared<RunningArgmax>(
          params.shared.results)[reduction.channel * kThreadCount + threadIdx.x] = result;
    }
    reduction = {.maxima = {}, .channel = reduction.channel + 1};
  }
}

// Returns whether all results of this thread are finite.
template <int Strips, int Parts>
__device__ __forceinline__ bool compute_tile(const Params& params) {
  const LayerParams& layer_params = params.layer_params;
  const BlockState& state = *get_shared<BlockState>(params.shared.state);
  const int lane = threadIdx.x % kWarpSize, first_column = threadIdx.x % kTileWidth - lane;
  bool is_finite = true;
  for (int first_row = 0; first_row < state.row_count; first_row += kRowsPerRound) {
    const int row = first_row + threadIdx.x / kTileWidth;
    const int window_offset =
        params.shared.pixels + 4 * (row * params.shared.pitch + first_column + lane / 4);
    Reduction reduction;
    for (int pass = 0; pass < params.packed.pass_count; ++pass) {
      Sums<Strips> sums = {};
      multiply_windows<Strips, Parts>(params, window_offset, pass, sums);
      if (Parts == 2 && layer_params.argmax_indices) {
        reduce_units<Strips, true>(params, sums, pass, reduction);
      } else {
        reduce_units<Strips, false>(params, sums, pass, reduction);
      }
    }
    const Size y = state.top + row, x = state.left + first_column + lane % 4 * 8 + lane / 4;
    if (!layer_params.output.first_plane.contains(y, x)) continue;
#pragma unroll 1
    for (int channel = 0; channel < state.channel_count; ++channel) {
      RunningArgmax result =
          get_shared<RunningArgmax>(params.shared.results)[channel * kThreadCount + threadIdx.x];
      result.unit = min(result.unit, layer_params.layer.weights.unit_count - 1);
      is_finite &= fabsf(result.value) < INFINITY;
      layer_params.store_result(state.origins, state.first_channel + channel, y, x, result);
    }
  }
  return is_finite;
}

template <int Strips, int Parts>
__global__ void __launch_bounds__(kThreadCount, 2)
    tensor_core_kernel(const __grid_constant__ Params params) {
  const int group = blockIdx.x % params.packed.group_count;
  const TileGrid::Origin tile =
      params.invalid.tiles.get_origin(blockIdx.x / params.packed.group_count);
  if (threadIdx.x == 0) {
    BlockState& state = *get_shared<BlockState>(params.shared.state);
    state.origins = params.layer_params.get_output_origins(tile.plane);
    state.top = tile.y, state.left = tile.x;
    const DeviceImage& output = params.layer_params.output;
    state.row_count =
        min(Size{params.invalid.tiles.tile_height}, output.first_plane.height - tile.y);
    state.first_channel = group * params.packed.channels_per_group;
    state.channel_count =
        min(params.packed.channels_per_group, output.channel_count - state.first_channel);
  }
  load_weights<Parts>(params, group);
  const Range range = load_pixels<Parts>(params, tile);
  const TileScale scale = Parts == 2 ? split_pixels(params, range) : TileScale{1, 0, true};
  load_unit_scales(params, group, scale);
  __syncthreads();
  // The split turns an infinity into NaN, so such tiles need the float32 kernel too.
  const bool is_valid = scale.is_valid && compute_tile<Strips, Parts>(params);
  if constexpr (Parts == 2) {
    const bool is_invalid = __syncthreads_or(!is_valid);
    if (threadIdx.x == 0) params.invalid.flags[blockIdx.x] = is_invalid;
  }
}

template <int Parts>
auto select_kernel(int strips_per_pass) {
  switch (strips_per_pass) {
    case 2:
      return tensor_core_kernel<2, Parts>;
    case 4:
      return tensor_core_kernel<4, Parts>;
    case 6:
      return tensor_core_kernel<6, Parts>;
    default:
      return tensor_core_kernel<7, Parts>;
  }
}

// The tallest tile that keeps every multiprocessor busy, with two blocks on each if they fit.
int choose_tile_height(const LayerParams& layer_params, const PackedLayout& packed,
                       int part_count) {
  const auto get_bytes = [&](int height) {
    return SharedLayout::make(layer_params.layer.weights, packed, part_count, height).byte_count;
  };
  int limit = get_device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  constexpr int kReservedBytes = 1024;  // by the driver, for each block
  if (get_bytes(2 * kRowsPerRound) <= limit / 2 - kReservedBytes)
    limit = limit / 2 - kReservedBytes;
  const int multiprocessor_count = get_device_attribute(cudaDevAttrMultiProcessorCount);
  int height = kMaxTileHeight;
  for (; height > kRowsPerRound; height /= 2) {
    const Size block_count =
        TileGrid::make(layer_params.output, height, kTileWidth).count * packed.group_count;
    if (get_bytes(height) <= limit && block_count >= multiprocessor_count) break;
  }
  return height;
}

}  // namespace

bool should_use_tensor_cores(const Weights& weights, TensorCores policy, bool is_half) {
  if (policy == TensorCores::Never || !can_pack_weights(weights)) return false;
  const PackedLayout packed = PackedLayout::make(weights);
  if (SharedLayout::make(weights, packed, is_half ? 1 : 2, kRowsPerRound).byte_count >
      get_device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)) {
    return false;
  }
  if (policy == TensorCores::WherePossible) return true;
  // Costs for each pixel, in float32 multiply-adds.
  const double padded_products = 2.0 * packed.group_count * packed.get_part_words();
  const double tensor_cost = (is_half ? 0.1 : 0.2) * padded_products + 200;
  return tensor_cost <
         double(weights.get_taps_per_unit()) * weights.unit_count * weights.output_channels;
}

InvalidTiles run_tensor_core_layer(const LayerParams& layer_params, bool is_half,
                                   const LaunchContext& context) {
  const int part_count = is_half ? 1 : 2;
  const PackedLayout packed = PackedLayout::make(layer_params.layer.weights);
  const int tile_height = choose_tile_height(layer_params, packed, part_count);
  const TileGrid tiles = TileGrid::make(layer_params.output, tile_height, kTileWidth);
  const Size block_count = tiles.count * packed.group_count;
  Params params{layer_params,
                packed,
                SharedLayout::make(layer_params.layer.weights, packed, part_count, tile_height),
                {is_half ? nullptr : allocate_array<std::uint8_t>(block_count, context), tiles,
                 packed.channels_per_group, packed.group_count}};
  if (!layer_params.layer.packed_weights)
    params.layer_params.layer.packed_weights = pack_weights(layer_params.layer, context);
  launch_kernel(
      is_half ? select_kernel<1>(packed.strips_per_pass) : select_kernel<2>(packed.strips_per_pass),
      {block_count, kThreadCount, std::size_t(params.shared.byte_count)}, params, context);
  return params.invalid;
}

}  // namespace maxmorph
