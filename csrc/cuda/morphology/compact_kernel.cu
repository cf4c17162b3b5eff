// Dilation by a CompactElement in registers, at the speed of memory. A warp moves down a strip of
// the image with 16 bytes of each row in each lane. Its first and last lanes hold the halo.
#include "cuda/morphology/pass_plan.h"
#include "cuda/runtime/device_view.h"

namespace maxmorph {
namespace {

constexpr int kWarpCount = 4, kVectorBytes = 16, kStripBytes = (kWarpSize - 2) * kVectorBytes;
// Rows whose loads are in flight together.
constexpr int kRowBatch = 4;

struct alignas(kVectorBytes) Vector {
  std::uint32_t words[4];
};

struct Params {
  const char* source;
  char* result;
  TileGrid strips;  // columns are bytes
  Size row_count, row_bytes;
  int channel_count;
  CompactElement element;
  Mode mode;
  // Words of pixels. XOR with `order_mask` turns an erosion or signed pixels into a dilation of
  // unsigned ones, and back.
  std::uint32_t constant, order_mask;
  bool is_bool, is_aligned;
};

// The maximum of each pixel of three words. 8-bit pixels use the 16-bit instruction twice, since
// the high byte of a maximum does not depend on the low bytes.
template <int ItemSize>
__device__ __forceinline__ std::uint32_t get_maximum(std::uint32_t a, std::uint32_t b,
                                                     std::uint32_t c) {
  if constexpr (ItemSize == 1) {
    return __byte_perm(__vimax3_u16x2(a << 8, b << 8, c << 8), __vimax3_u16x2(a, b, c), 0x7351);
  } else if constexpr (ItemSize == 2) {
    return __vimax3_u16x2(a, b, c);
  } else {
    const float first = max_or_nan(__uint_as_float(a), __uint_as_float(b));
    return __float_as_uint(max_or_nan(first, __uint_as_float(c)));
  }
}

// The vector at byte `x` of a row, pixel by pixel through the border rule. Pixels beyond the
// element's radius are left out.
template <class T>
__device__ __attribute__((noinline)) Vector load_at_border(const Params& params, const char* row,
                                                           Size x) {
  const Size halo = params.element.column_radius * params.channel_count;
  const Size first = x / Size{sizeof(T)}, column_count = params.row_bytes / sizeof(T);
  const Size end = min(first + Size{kVectorBytes / sizeof(T)}, column_count + halo);
  std::uint64_t low = 0, high = 0;
#pragma unroll 1
  for (Size column = max(first, -halo); column < end; ++column) {
    const Size source = map_column(column, column_count, params.channel_count, [&](Size i, Size n) {
      return Border{params.mode, 0}.map_index(i, n);
    });
    const T pixel = source < 0 ? T(params.constant) : reinterpret_cast<const T*>(row)[source];
    const int bit = 8 * sizeof(T) * (column - first);
    const std::uint64_t shifted = std::uint64_t{pixel} << bit % 64;
    low |= bit < 64 ? shifted : 0, high |= bit < 64 ? 0 : shifted;
  }
  return {{std::uint32_t(low), std::uint32_t(low >> 32), std::uint32_t(high),
           std::uint32_t(high >> 32)}};
}

// Loads the rows from `first_row`, except those outside `needed_rows`.
template <class T>
__device__ __forceinline__ void load_rows(const Params& params, const char* plane, Size first_row,
                                          Span needed_rows, Size x, Vector* vectors) {
  const char* rows[kRowBatch];
#pragma unroll
  for (int i = 0; i < kRowBatch; ++i) {
    const Size y = needed_rows.contains(first_row + i)
                       ? map_index({params.mode, 0}, first_row + i, params.row_count)
                       : -1;
    rows[i] = y < 0 ? nullptr : plane + y * params.row_bytes;
    vectors[i] = {{params.constant, params.constant, params.constant, params.constant}};
  }
  // Unaligned vectors are read as the five aligned words that cover them.
  const int margin = params.is_aligned ? 0 : 4;
  if (x < margin || x + kVectorBytes + margin > params.row_bytes) {
#pragma unroll
    for (int i = 0; i < kRowBatch; ++i) {
      if (rows[i]) vectors[i] = load_at_border<T>(params, rows[i], x);
    }
  } else if (params.is_aligned) {
#pragma unroll
    for (int i = 0; i < kRowBatch; ++i) {
      if (rows[i]) vectors[i] = *reinterpret_cast<const Vector*>(rows[i] + x);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kRowBatch; ++i) {
      if (!rows[i]) continue;
      const int offset = reinterpret_cast<std::uintptr_t>(rows[i] + x) % 4;
      const auto* words = reinterpret_cast<const std::uint32_t*>(rows[i] + x - offset);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        vectors[i].words[j] = __funnelshift_rc(words[j], words[j + 1], 8 * offset);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 4 * kRowBatch; ++i) vectors[i / 4].words[i % 4] ^= params.order_mask;
}

// Stores the first `byte_count` bytes, as whole words where their alignment allows.
template <class T>
__device__ __attribute__((noinline)) void store_unaligned(char* address, Vector vector,
                                                          int byte_count) {
  auto& words = vector.words;
#pragma unroll 1
  while (byte_count > 0) {
    const bool is_word = byte_count >= 4 && reinterpret_cast<std::uintptr_t>(address) % 4 == 0;
    const int size = is_word ? 4 : sizeof(T);
    if (is_word) {
      *reinterpret_cast<std::uint32_t*>(address) = words[0];
    } else {
      *reinterpret_cast<T*>(address) = words[0];
    }
#pragma unroll
    for (int j = 0; j < 4; ++j)
      words[j] = __funnelshift_rc(words[j], words[min(j + 1, 3)], 8 * size);
    address += size, byte_count -= size;
  }
}

// Dilates by one pixel to each side. A pixel takes up to `PixelWords` words.
template <int ItemSize, int PixelWords>
__device__ __forceinline__ void dilate_columns(Vector& vector, int pixel_bytes) {
  std::uint32_t words[4 + 2 * PixelWords];
#pragma unroll
  for (int j = 0; j < PixelWords; ++j) {
    words[j] = __shfl_up_sync(~0u, vector.words[4 - PixelWords + j], 1);
    words[4 + PixelWords + j] = __shfl_down_sync(~0u, vector.words[j], 1);
  }
#pragma unroll
  for (int j = 0; j < 4; ++j) words[PixelWords + j] = vector.words[j];
  const int spare_bits = ItemSize == 4 ? 0 : 8 * (4 * PixelWords - pixel_bytes);
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const std::uint32_t* right = words + j + 2 * PixelWords;
    vector.words[j] = get_maximum<ItemSize>(__funnelshift_rc(words[j], words[j + 1], spare_bits),
                                            words[j + PixelWords],
                                            __funnelshift_rc(right[-1], right[0], 32 - spare_bits));
  }
}

// Horner's rule over the element's columns, from the outermost: dilate the result by one column,
// and merge the maximum over the next column's rows.
template <int ItemSize, int PixelWords, int RowRadius>
__device__ __forceinline__ void dilate_rows(const Params& params, const Vector* window,
                                            Vector (&results)[kRowBatch]) {
  const auto for_each_word = [](auto visit) {
#pragma unroll
    for (int i = 0; i < 4 * kRowBatch; ++i) visit(i / 4, i % 4);
  };
  Vector maxima[kRowBatch];
  for_each_word([&](int i, int j) { maxima[i].words[j] = window[RowRadius + i].words[j]; });
  const CompactElement& element = params.element;
  int column = element.column_radius;
#pragma unroll
  for (int radius = 0; radius <= RowRadius; ++radius) {
    if (column < 0) break;
    if (radius > 0) {
      for_each_word([&](int i, int j) {
        const Vector* centre = window + RowRadius + i;
        maxima[i].words[j] = get_maximum<ItemSize>(centre[-radius].words[j], maxima[i].words[j],
                                                   centre[radius].words[j]);
      });
    }
    if (element.row_radii[column] != radius) continue;
    if (column == element.column_radius) {
      for_each_word([&](int i, int j) { results[i].words[j] = maxima[i].words[j]; });
    } else {
      for_each_word([&](int i, int j) {
        std::uint32_t& word = results[i].words[j];
        word = get_maximum<ItemSize>(word, maxima[i].words[j], maxima[i].words[j]);
      });
    }
    // Further columns of the same radius need no merge, since dilation keeps the centre.
#pragma unroll 1
    while (--column >= 0) {
#pragma unroll
      for (Vector& result : results) {
        dilate_columns<ItemSize, PixelWords>(result, ItemSize * params.channel_count);
      }
      if (element.row_radii[column] != radius) break;
    }
  }
}

// T is the unsigned integer of a pixel's size; 32-bit pixels are floats.
template <class T, int PixelWords, int RowRadius>
__global__ void __launch_bounds__(kWarpCount* kWarpSize,
                                  RowRadius == 2 ? 4 - kResidentBlockDeficit : 3)
    compact_kernel(const __grid_constant__ Params params) {
  static_assert(2 * RowRadius % kRowBatch == 0);
  const unsigned index = blockIdx.x * kWarpCount + threadIdx.x / kWarpSize;
  if (index >= params.strips.count) return;
  const TileGrid::Origin strip = params.strips.get_origin(index);
  const int lane = threadIdx.x % kWarpSize;
  const Size x = strip.x + (lane - 1) * kVectorBytes;
  const Size plane_offset = strip.plane * params.row_count * params.row_bytes;
  const Size end = min(strip.y + params.strips.tile_height, params.row_count);
  const Span needed_rows{strip.y - params.element.row_radii[0], end + params.element.row_radii[0]};
  const bool is_halo = lane == 0 || lane == kWarpSize - 1;
  const int byte_count = is_halo ? 0 : max(min(params.row_bytes - x, Size{kVectorBytes}), Size{0});

  Vector window[2 * RowRadius + kRowBatch] = {};
#pragma unroll 1
  for (Size y = strip.y - 2 * RowRadius; y < end; y += kRowBatch) {
#pragma unroll
    for (int i = 0; i < 2 * RowRadius; ++i) window[i] = window[i + kRowBatch];
    load_rows<T>(params, params.source + plane_offset, y + RowRadius, needed_rows, x,
                 window + 2 * RowRadius);
    if (y < strip.y) continue;
    Vector results[kRowBatch];
    dilate_rows<sizeof(T), PixelWords, RowRadius>(params, window, results);
#pragma unroll
    for (int i = 0; i < kRowBatch; ++i) {
      if (y + i >= end || byte_count == 0) break;
#pragma unroll
      for (std::uint32_t& word : results[i].words) word ^= params.order_mask;
      if (sizeof(T) == 1 && params.is_bool) {  // any nonzero byte is true
#pragma unroll
        for (std::uint32_t& word : results[i].words) {
          word = (((word & 0x7f7f7f7f) + 0x7f7f7f7f) | word) >> 7 & 0x01010101;
        }
      }
      char* address = params.result + plane_offset + (y + i) * params.row_bytes + x;
      if (params.is_aligned) {
        *reinterpret_cast<Vector*>(address) = results[i];
      } else {
        store_unaligned<T>(address, results[i], byte_count);
      }
    }
  }
}

using Kernel = void (*)(Params);

template <class T, int PixelWords>
Kernel select_row_radius(const CompactElement& element) {
  return element.row_radii[0] <= 2 ? compact_kernel<T, PixelWords, 2>
                                   : compact_kernel<T, PixelWords, CompactElement::kMaxRowRadius>;
}

// Grey images, and colour images with interleaved channels; null for others.
Kernel select_kernel(DType dtype, int channel_count, const CompactElement& element) {
  const Size item_size = get_item_size(dtype), pixel_bytes = item_size * channel_count;
  if (element.column_radius * pixel_bytes > kVectorBytes) return nullptr;
  if (item_size == 1 && pixel_bytes <= 4) return select_row_radius<std::uint8_t, 1>(element);
  if (item_size == 2 && pixel_bytes <= 4) return select_row_radius<std::uint16_t, 1>(element);
  if (element.row_radii[0] <= 2) {
    if (item_size == 2 && pixel_bytes <= 8) return compact_kernel<std::uint16_t, 2, 2>;
    if (dtype == DType::F32 && channel_count == 3) return compact_kernel<std::uint32_t, 3, 2>;
  }
  if (dtype == DType::F32 && channel_count == 1)
    return select_row_radius<std::uint32_t, 1>(element);
  return nullptr;
}

}  // namespace

bool try_compact_pass(const Pass& pass, DType dtype, Size pixel_count, const char* source,
                      char* result, const LaunchContext& context) {
  if (!pass.compact_element) return false;
  const Kernel kernel = select_kernel(dtype, pass.channel_count, *pass.compact_element);
  if (!kernel) return false;

  Params params{};
  params.source = source, params.result = result;
  const Size item_size = get_item_size(dtype);
  params.channel_count = pass.channel_count;
  params.row_count = pass.row_count, params.row_bytes = pass.column_count * item_size;
  params.element = *pass.compact_element, params.mode = pass.stage->mode;
  params.is_bool = dtype == DType::Bool;
  const auto addresses =
      reinterpret_cast<std::uintptr_t>(source) | reinterpret_cast<std::uintptr_t>(result);
  params.is_aligned = (addresses | params.row_bytes) % kVectorBytes == 0;
  for (int byte = 0; byte < 4; ++byte) {
    params.constant |= std::uint32_t(std::uint8_t(pass.stage->constant[byte % item_size]))
                       << 8 * byte;
  }
  const std::uint32_t sign_bits = dtype == DType::I8    ? 0x80808080
                                  : dtype == DType::I16 ? 0x80008000
                                                        : 0;
  params.order_mask = sign_bits ^ (!pass.stage->erode ? 0 : dtype == DType::F32 ? 0x80000000 : ~0u);

  // Tall strips read the halo less often; short ones give a small image enough warps.
  const Size plane_count = pixel_count / (pass.row_count * pass.column_count);
  const Size min_strip_count = 64 * get_device_attribute(cudaDevAttrMultiProcessorCount);
  for (int height = 32; height >= kRowBatch && params.strips.count < min_strip_count; height /= 2) {
    params.strips =
        TileGrid::make(plane_count, params.row_count, params.row_bytes, height, kStripBytes);
  }
  launch_kernel(kernel, {divide_up(params.strips.count, kWarpCount), kWarpCount * kWarpSize},
                params, context);
  return true;
}

}  // namespace maxmorph
