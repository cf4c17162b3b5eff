// The general kernel of morphology: a dilation of unsigned integers or floats. Erosions and signed
// integers have their order changed on load and on store.
#include "core/morphology.h"
#include "cuda/morphology/pass_plan.h"
#include "cuda/runtime/device_view.h"
#include "cuda/runtime/upload.h"

namespace maxmorph {
namespace {

constexpr int kThreadCount = 256, kWarpCount = kThreadCount / kWarpSize;
constexpr int kColumnsPerThread = kTileColumns / kWarpSize;
constexpr int kCellsPerThread = kTileRows / kWarpCount * kColumnsPerThread;

// The same pixel of two tiles, one above the other, in the high bits of two 16-bit lanes.
struct PixelPair {
  std::uint32_t bits;
};

// An element of the buffer in shared memory, and of the registers.
template <class T>
using Cell = std::conditional_t<sizeof(T) <= 2, PixelPair, T>;
template <class T>
constexpr int kPixelsPerCell = sizeof(T) <= 2 ? 2 : 1;

template <class T>
constexpr Cell<T> make_cell(T first, T second) {
  if constexpr (sizeof(T) <= 2) {
    return {(first | std::uint32_t{second} << 16) << (16 - 8 * sizeof(T))};
  } else {
    return first;
  }
}

template <class T>
constexpr T get_pixel(Cell<T> cell, int index) {
  if constexpr (sizeof(T) <= 2) {
    return cell.bits >> (16 * index + 16 - 8 * sizeof(T));
  } else {
    return cell;
  }
}

template <class T>
__device__ __forceinline__ T get_maximum(T a, T b) {
  return a > b || a != a ? a : b;
}
__device__ __forceinline__ float get_maximum(float a, float b) { return max_or_nan(a, b); }
__device__ __forceinline__ PixelPair get_maximum(PixelPair a, PixelPair b) {
  return {__vmaxu2(a.bits, b.bits)};
}

template <class T>
__device__ __forceinline__ T add_height(T pixel, SaturatingAddend<T> height) {
  if constexpr (std::is_integral_v<T>) pixel = min(max(pixel, height.lowest), height.highest);
  return pixel + height.addend;
}
__device__ __forceinline__ PixelPair add_height(PixelPair pair,
                                                SaturatingAddend<PixelPair> height) {
  const std::uint32_t clamped =
      __vminu2(__vmaxu2(pair.bits, height.lowest.bits), height.highest.bits);
  return {__vadd2(clamped, height.addend.bits)};
}

template <class T>
struct Params {
  const T* source;
  T* result;
  TileGrid tiles;
  Size row_count, column_count;
  int channel_count, outer_axis_count, part_count;
  Border border;
  T constant, order, max_value;
  bool has_heights;
  Table<Size> outer_lengths, outer_offsets;
  Table<ElementPart> parts;
  Table<Round> rounds;
  Table<int> taps;
  Table<SaturatingAddend<Cell<T>>> heights;
  TableStorage tables;
};

// Its own inverse.
template <class T>
__device__ __forceinline__ T change_order(T pixel, T order) {
  if constexpr (std::is_floating_point_v<T>) {
    return pixel * order;
  } else {
    return pixel ^ order;
  }
}

// Returns the cell of the pixels load(0) and load(kTileRows).
template <class T, class Load>
__device__ __forceinline__ Cell<T> load_cell(const Params<T>& params, Load load) {
  T pixels[2] = {};
#pragma unroll
  for (int i = 0; i < kPixelsPerCell<T>; ++i) {
    const T pixel = load(i * kTileRows);
    // Any nonzero byte is a true bool.
    const bool is_clipped = sizeof(T) == 1 && pixel > params.max_value;
    pixels[i] = change_order(is_clipped ? params.max_value : pixel, params.order);
  }
  return make_cell(pixels[0], pixels[1]);
}

// The plane at `offsets` from `plane`, or null for the constant.
template <class T>
__device__ __forceinline__ const T* get_source_plane(const Params<T>& params, unsigned plane,
                                                     const Size* offsets) {
  const T* pixels = params.source;
  Size stride = params.row_count * params.column_count;
#pragma unroll 1
  for (int axis = 0; axis < params.outer_axis_count; ++axis) {
    const unsigned length = params.outer_lengths.get_data(params.tables)[axis];
    const Size index = map_index(params.border, plane % length + offsets[axis], length);
    if (index < 0) return nullptr;
    pixels += index * stride;
    stride *= length, plane /= length;
  }
  return pixels;
}

template <class T>
__device__ __forceinline__ void fill_buffer(const Params<T>& params, const T* plane, Size top,
                                            Size left, const ElementPart& part, Cell<T>* buffer) {
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const Size pitch = params.column_count;
  const Size bottom = top + part.row_count + (kPixelsPerCell<T> - 1) * kTileRows;
  if (plane && top >= 0 && left >= 0 && bottom <= params.row_count &&
      left + part.column_count <= pitch) {
    // Without a branch between them, the loads of several rows are in flight together.
    const T* source = plane + (top + warp) * pitch + left + lane;
#pragma unroll 4
    for (int row = warp; row < part.row_count; row += kWarpCount, source += kWarpCount * pitch) {
#pragma unroll
      for (int x = 0; x < kBufferPitch; x += kWarpSize) {
        buffer[row * kBufferPitch + lane + x] = load_cell(params, [&](int y) {
          return lane + x < part.column_count ? __ldg(source + y * pitch + x) : T{};
        });
      }
    }
    return;
  }
  const auto map_pixel = [&](Size index, Size length) {
    return map_index(params.border, index, length);
  };
#pragma unroll 1
  for (int column = lane; column < kBufferPitch; column += kWarpSize) {
    const Size x = plane && column < part.column_count
                       ? map_column(left + column, pitch, params.channel_count, map_pixel)
                       : -1;
#pragma unroll 2
    for (int row = warp; row < part.row_count; row += kWarpCount) {
      buffer[row * kBufferPitch + column] = load_cell(params, [&](int offset) {
        const Size y = map_pixel(top + row + offset, params.row_count);
        return x < 0 || y < 0 ? params.constant : plane[y * pitch + x];
      });
    }
  }
}

// In place and in ascending order: a batch reads no cell that an earlier one has written.
template <class C>
__device__ __forceinline__ void merge_cells(C* buffer, int cell_count, int shift) {
  constexpr int kBatch = 8;
  for (int first = 0; first + shift < cell_count; first += kBatch * kThreadCount) {
    C merged[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int cell = first + i * kThreadCount + threadIdx.x;
      if (cell + shift < cell_count) merged[i] = get_maximum(buffer[cell], buffer[cell + shift]);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int cell = first + i * kThreadCount + threadIdx.x;
      if (cell + shift < cell_count) buffer[cell] = merged[i];
    }
  }
}

// Calls visit(result, row, column) for each of a thread's results, counted from its first.
template <class C, class Visit>
__device__ __forceinline__ void for_each_result(C (&results)[kCellsPerThread], Visit visit) {
#pragma unroll
  for (int i = 0; i < kCellsPerThread; ++i) {
    visit(results[i], i / kColumnsPerThread * kWarpCount, i % kColumnsPerThread * kWarpSize);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreadCount, 3 - kResidentBlockDeficit)
    morphology_kernel(const __grid_constant__ Params<T> params) {
  using C = Cell<T>;
  C* buffer = &get_shared_memory<C>();
  const int lane = threadIdx.x % kWarpSize, warp = threadIdx.x / kWarpSize;
  const TileGrid::Origin tile = params.tiles.get_origin(blockIdx.x);
  const Round* round = params.rounds.get_data(params.tables);
  C maxima[kCellsPerThread];
  constexpr T kLowest = -std::numeric_limits<T>::infinity();  // 0 for integers
  for_each_result(maxima, [](C& result, int, int) { result = make_cell(kLowest, kLowest); });

  for (int index = 0, tap = 0; index < params.part_count; ++index) {
    const ElementPart part = params.parts.get_data(params.tables)[index];
    const Size* offsets =
        params.outer_offsets.get_data(params.tables) + index * params.outer_axis_count;
    if (index > 0) __syncthreads();
    fill_buffer(params, get_source_plane(params, tile.plane, offsets), tile.y + part.top,
                tile.x + part.left, part, buffer);
    for (const Round* end = round + part.round_count; round != end; ++round) {
      __syncthreads();
#pragma unroll 2
      for (const int last = tap + round->tap_count; tap < last; ++tap) {
        const C* cells =
            buffer + warp * kBufferPitch + lane + params.taps.get_data(params.tables)[tap];
        if (params.has_heights) {
          const SaturatingAddend<C> height = params.heights.get_data(params.tables)[tap];
          for_each_result(maxima, [&](C& result, int row, int column) {
            result = get_maximum(result, add_height(cells[row * kBufferPitch + column], height));
          });
        } else {
          for_each_result(maxima, [&](C& result, int row, int column) {
            result = get_maximum(result, cells[row * kBufferPitch + column]);
          });
        }
      }
      if (round->shift) merge_cells(buffer, part.row_count * kBufferPitch, round->shift);
    }
  }

  const Size y = tile.y + warp, x = tile.x + lane;
  T* first = params.result + (tile.plane * params.row_count + y) * params.column_count + x;
  for_each_result(maxima, [&](C& result, int row, int column) {
#pragma unroll
    for (int i = 0; i < kPixelsPerCell<T>; ++i, row += kTileRows) {
      if (y + row >= params.row_count || x + column >= params.column_count) break;
      const T pixel = change_order(get_pixel<T>(result, i), params.order);
      // A sum that cancels is +0, but its negation is not.
      first[row * params.column_count + column] = params.has_heights ? pixel + T{} : pixel;
    }
  });
}

// `sign_bit` is that of a signed integer type, and else 0.
template <class T>
void run_general_pass(const Pass& pass, const Volume& image, const char* source, char* result,
                      T sign_bit, const LaunchContext& context) {
  const Stage& stage = *pass.stage;
  Params<T> params{};
  params.source = reinterpret_cast<const T*>(source), params.result = reinterpret_cast<T*>(result);
  params.tiles =
      TileGrid::make(count_pixels(image) / (pass.row_count * pass.column_count), pass.row_count,
                     pass.column_count, kPixelsPerCell<T> * kTileRows, kTileColumns);
  params.row_count = pass.row_count, params.column_count = pass.column_count;
  params.channel_count = pass.channel_count;
  params.outer_axis_count = pass.outer_lengths.size(), params.part_count = pass.parts.size();
  params.border = {stage.mode, 0};
  params.max_value = image.dtype == DType::Bool ? 1 : std::numeric_limits<T>::max();
  std::memcpy(&params.constant, stage.constant, sizeof(T));
  if constexpr (std::is_floating_point_v<T>) {
    params.order = stage.erode ? -1 : 1;
  } else {
    params.order = (stage.erode ? params.max_value : 0) ^ sign_bit;
  }

  std::vector<SaturatingAddend<Cell<T>>> heights;
  for (double height : pass.heights) {
    const auto [addend, lowest, highest] =
        make_saturating_addend(stage.erode ? -height : height, params.max_value);
    heights.push_back(
        {make_cell(addend, addend), make_cell(lowest, lowest), make_cell(highest, highest)});
  }
  params.has_heights = !heights.empty();
  TableBuilder tables;
  params.outer_lengths = tables.add_table(pass.outer_lengths);
  params.outer_offsets = tables.add_table(pass.outer_offsets);
  params.parts = tables.add_table(pass.parts), params.rounds = tables.add_table(pass.rounds);
  params.taps = tables.add_table(pass.taps), params.heights = tables.add_table(heights);
  tables.fill_storage(params.tables, context);

  const int row_count = std::ranges::max(pass.parts, {}, &ElementPart::row_count).row_count;
  launch_kernel(morphology_kernel<T>,
                {params.tiles.count, kThreadCount, row_count * kBufferPitch * sizeof(Cell<T>)},
                params, context);
}

}  // namespace

void morphology(const Volume& image, std::span<const Stage> stages, const Volume& result,
                const LaunchContext& context) {
  const std::vector<Pass> passes = plan_passes(image.shape, stages);
  const Size pixel_count = count_pixels(image),
             byte_count = pixel_count * get_item_size(image.dtype);
  char* temporary = passes.size() > 1 ? allocate_array<char>(byte_count, context) : nullptr;
  const char* source = image.data;
  for (std::size_t i = 0; i < passes.size(); ++i) {
    char* target = (passes.size() - i) % 2 ? result.data : temporary;
    if (!try_compact_pass(passes[i], image.dtype, pixel_count, source, target, context)) {
      dispatch_pixel_type(image.dtype, [&](auto pixel) {
        using T = decltype(pixel);
        if constexpr (std::is_floating_point_v<T>) {
          run_general_pass<T>(passes[i], image, source, target, 0, context);
        } else {
          const auto sign_bit = static_cast<std::make_unsigned_t<T>>(std::numeric_limits<T>::min());
          run_general_pass(passes[i], image, source, target, sign_bit, context);
        }
      });
    }
    source = target;
  }
}

}  // namespace maxmorph
