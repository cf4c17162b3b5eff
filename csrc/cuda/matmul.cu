#include "cuda/matmul.h"
#include "cuda/runtime/device_view.h"

namespace maxmorph {
namespace {

struct Params {
  DeviceImage left, right, result;
  TileGrid tiles;
};

// The matrices are small, so latency dominates: a block issues a whole chunk's loads at once.
constexpr int kTileSize = 16, kChunkDepth = 128;

template <class T>
struct Shared {
  T left[kTileSize][kChunkDepth + 1], right[kChunkDepth][kTileSize];
};

template <class T>
__device__ __forceinline__ T load_element(const Plane& matrix, Size y, Size x) {
  return matrix.contains(y, x) ? *reinterpret_cast<const T*>(matrix.get_address(y, x)) : T{};
}

template <class T>
__global__ void __launch_bounds__(kTileSize* kTileSize)
    matmul_kernel(const __grid_constant__ Params params) {
  auto& shared = get_shared_memory<Shared<T>>();
  const TileGrid::Origin tile = params.tiles.get_origin(blockIdx.x);
  const int row = threadIdx.x / kTileSize, column = threadIdx.x % kTileSize;
  const Size y = tile.y + row, x = tile.x + column;
  const Plane left = params.left.get_plane(tile.plane), right = params.right.get_plane(tile.plane);
  T sum = 0;
  for (int first = 0; first < left.width; first += kChunkDepth) {
    T left_values[kChunkDepth / kTileSize], right_values[kChunkDepth / kTileSize];
#pragma unroll
    for (int i = 0; i < kChunkDepth / kTileSize; ++i) {
      left_values[i] = load_element<T>(left, y, first + i * kTileSize + column);
      right_values[i] = load_element<T>(right, first + i * kTileSize + row, x);
    }
    if (first > 0) __syncthreads();
#pragma unroll
    for (int i = 0; i < kChunkDepth / kTileSize; ++i) {
      shared.left[row][i * kTileSize + column] = left_values[i];
      shared.right[i * kTileSize + row][column] = right_values[i];
    }
    __syncthreads();
    const int depth = min(Size{kChunkDepth}, left.width - first);
#pragma unroll 16
    for (int i = 0; i < depth; ++i) sum += shared.left[row][i] * shared.right[i][column];
  }
  const Plane result = params.result.get_plane(tile.plane);
  if (result.contains(y, x)) *reinterpret_cast<T*>(result.get_address(y, x)) = sum;
}

}  // namespace

void matmul(const Stack& left, const Stack& right, const Stack& result,
            const LaunchContext& context) {
  const DeviceImage output = DeviceImage::from_stack(result);
  const TileGrid tiles = TileGrid::make(output, kTileSize, kTileSize);
  const bool is_double = result.dtype == DType::F64;
  launch_kernel(is_double ? matmul_kernel<double> : matmul_kernel<float>,
                {tiles.count, kTileSize * kTileSize,
                 is_double ? sizeof(Shared<double>) : sizeof(Shared<float>)},
                {DeviceImage::from_stack(left), DeviceImage::from_stack(right), output, tiles},
                context);
}

}  // namespace maxmorph
