// Euclidean and chamfer distances.
//
// The squared Euclidean transform is separable: on each axis, every line f becomes
// min over j of f[j] + squares[x - j]. Small distances are found by searching outward from x, and
// the others by divide and conquer, since the minimizing j is monotone in x.
#include "cpu/regions/kernels.h"
#include "cpu/runtime/thread_pool.h"
#include "cpu/simd/regions/vectors.h"

namespace maxmorph::regions::MAXMORPH_ISA {
namespace {

// Stored in the memory of the float64 result.
typedef std::uint32_t __attribute__((may_alias)) AxisDistance;

constexpr int kBlockVectors = 4;
template <class T>
constexpr Size kBlockSize = kBlockVectors * kLanes<T>;
template <class T>
constexpr T kInfinity = std::is_integral_v<T> ? kInfiniteSquare : __builtin_inf();
constexpr Size kPixelsPerInterruptCheck = 1 << 18;

// Calls check_interrupt() once for every kPixelsPerInterruptCheck pixels of work.
struct InterruptTimer {
  Size pixel_count = 0;

  MAXMORPH_ALWAYS_INLINE void add_pixels(Size count) {
    if ((pixel_count += count) > kPixelsPerInterruptCheck) pixel_count = 0, check_interrupt();
  }
};

void scan_first_axis(const EuclideanTransform& transform, Span columns) {
  const Size height = transform.axes[0].length, width = columns.end - columns.begin;
  const Size pitch = 2 * transform.slab_size;
  const std::uint8_t* __restrict pixels = transform.image + columns.begin;
  AxisDistance* row = reinterpret_cast<AxisDistance*>(transform.distances) + columns.begin;
  InterruptTimer timer;
  // Distances of `height` and above stand for infinity.
  for (Size x = 0; x < width; ++x) row[x] = pixels[x] ? height : 0;
  for (Size y = 1; y < height; ++y) {
    pixels += transform.slab_size, row += pitch;
    for (Size x = 0; x < width; ++x) row[x] = (row[x - pitch] + 1) & -AxisDistance{pixels[x] != 0};
    timer.add_pixels(width);
  }
  for (Size y = 1; y < height; ++y) {
    row -= pitch;
    for (Size x = 0; x < width; ++x) row[x] = min<std::uint32_t>(row[x], row[x + pitch] + 1);
    timer.add_pixels(width);
  }
}

// Transforms a block of contiguous elements, of which the first `count` matter, along an axis
// with the given stride. Returns false if a minimum may be beyond kSearchRadius.
template <class T>
MAXMORPH_ALWAYS_INLINE bool search_neighbors(const T* source, Size stride, Size count,
                                             const DistanceAxis& axis, T* result) {
  const T* squares = static_cast<const T*>(axis.squares);
  Vector<T> best[kBlockVectors];
  for (int i = 0; i < kBlockVectors; ++i) best[i] = load(source + i * kLanes<T>);
  if (count < kBlockSize<T>) {
    for (int i = 0; i < kBlockVectors; ++i) {
      best[i] = make_lane_indices<T>() < T(count - i * kLanes<T>) ? best[i] : Vector<T>{};
    }
  }
  for (Size radius = 1; radius < axis.length; radius += 2) {
    const Vector<T> largest = max(max(best[0], best[1]), max(best[2], best[3]));
    if (get_byte_mask(largest > squares[radius]) == 0) break;
    if (radius >= kSearchRadius) return false;
    for (Size k = radius; k < radius + 2; ++k) {
      const T *before = source - k * stride, *after = source + k * stride;
      for (int i = 0; i < kBlockVectors; ++i) {
        const Vector<T> nearest = min(load(before + i * kLanes<T>), load(after + i * kLanes<T>));
        best[i] = min(best[i], nearest + squares[k]);
      }
    }
  }
  for (int i = 0; i < kBlockVectors; ++i) store(result + i * kLanes<T>, best[i]);
  return true;
}

// Returns the first j in [first, last] that minimizes line[j] + costs[j].
template <class T>
MAXMORPH_ALWAYS_INLINE Size find_argmin(const T* line, const T* costs, Size first, Size last) {
  const auto load_sum = [&](Size j) { return load(line + j) + load(costs + j); };
  Vector<T> best = load_sum(first);
  for (Size j = first + kLanes<T>; j <= last; j += 2 * kLanes<T>) {
    best = min(best, min(load_sum(j), load_sum(j + kLanes<T>)));
  }
  best = broadcast_final_lane<false>(scan_minimum<false>(best));
  for (Size j = first; j <= last; j += kLanes<T>) {
    const std::uint32_t matches = get_byte_mask(load_sum(j) == best);
    if (matches) return min<Size>(j + __builtin_ctz(matches) / sizeof(T), last);
  }
  return last;
}

// Transforms positions [begin, end) of a line, whose minimizers are in [first, last].
template <class T>
__attribute__((noinline)) void compute_envelope(const T* line, const T* squares, Size begin,
                                                Size end, Size first, Size last, T* result) {
  if (end - begin + last - first > kPixelsPerInterruptCheck) check_interrupt();
  while (end - begin > kBlockSize<T> && last - first > 2) {
    const Size middle = begin + (end - begin + kBlockSize<T>) / (2 * kBlockSize<T>)*kBlockSize<T>;
    const Size split = find_argmin(line, squares - middle, first, last);
    compute_envelope(line, squares, begin, middle, first, split, result);
    begin = middle, first = split;
  }
  for (Size x = begin; x < end; x += kBlockSize<T>) {
    Vector<T> best[kBlockVectors];
    for (int i = 0; i < kBlockVectors; ++i) best[i] = broadcast(kInfinity<T>);
    for (Size j = first; j <= last; ++j) {
      for (int i = 0; i < kBlockVectors; ++i) {
        best[i] = min(best[i], load(squares + x - j + i * kLanes<T>) + line[j]);
      }
    }
    for (int i = 0; i < kBlockVectors; ++i) store(result + x + i * kLanes<T>, best[i]);
  }
}

template <class T>
__attribute__((noinline)) void fill_infinity(T* destination, Size count) {
  for (Size i = 0; i < count; i += kLanes<T>) store(destination + i, broadcast(kInfinity<T>));
}

template <class T>
MAXMORPH_ALWAYS_INLINE void copy_block(const T* source, T* destination) {
  for (int i = 0; i < kBlockSize<T>; i += kLanes<T>) store(destination + i, load(source + i));
}

// Transforms `count` adjacent lines of a middle axis in place. Their elements are `stride` apart.
template <class T>
void transform_columns(T* columns, Size stride, Size count, const DistanceAxis& axis, T* tile,
                       T* line, T* result) {
  constexpr Size kPitch = kBlockSize<T>;
  const Size length = axis.length;
  for (Size y = 0; y < length; ++y) copy_block(columns + y * stride, tile + y * kPitch);
  Size done = 0;
  for (; done < length; ++done) {
    T* const row = columns + done * stride;
    if (!search_neighbors(tile + done * kPitch, kPitch, count, axis,
                          count < kPitch ? result : row)) {
      break;
    }
    if (count < kPitch) __builtin_memcpy(row, result, count * sizeof(T));
  }
  if (done == length) return;
  for (Size x = 0; x < count; ++x) {
    for (Size y = 0; y < length; ++y) line[y] = tile[y * kPitch + x];
    compute_envelope(line, static_cast<const T*>(axis.squares), done, length, 0, length - 1,
                     result);
    for (Size y = done; y < length; ++y) tile[y * kPitch + x] = result[y];
  }
  for (Size y = done; y < length; ++y) {
    __builtin_memcpy(columns + y * stride, tile + y * kPitch, count * sizeof(T));
  }
}

template <class T>
MAXMORPH_ALWAYS_INLINE void write_square_roots(const T* __restrict squares, Size count,
                                               double* __restrict distances) {
  if (count >= kBlockSize<T>) {
    Vector<T> largest = load(squares);
    for (int i = 1; i < kBlockVectors; ++i) largest = max(largest, load(squares + i * kLanes<T>));
    if (get_byte_mask(largest > 0) == 0) {
      for (int i = 0; i < kBlockSize<T>; i += kLanes<double>)
        store(distances + i, Vector<double>{});
      return;
    }
  }
  count = min(count, kBlockSize<T>);
  for (Size i = 0; i < count; ++i) distances[i] = __builtin_sqrt(squares[i]);
}

// Transforms a padded line of the last axis and takes the square roots.
template <class T>
void transform_line(const T* line, const DistanceAxis& axis, T* result, double* distances) {
  const Size length = axis.length;
  bool has_envelope = false;
  for (Size x = 0; x < length; x += kBlockSize<T>) {
    if (!has_envelope && !search_neighbors(line + x, 1, length - x, axis, result + x)) {
      compute_envelope(line, static_cast<const T*>(axis.squares), x, length, 0, length - 1, result);
      has_envelope = true;
    }
    write_square_roots(result + x, length - x, distances + x);
    if ((x + kBlockSize<T>) % kPixelsPerInterruptCheck == 0) check_interrupt();
  }
}

template <class T>
void square_distances(const AxisDistance* __restrict distances, Size count,
                      const DistanceAxis& axis, T* __restrict squares) {
  const std::uint32_t limit = axis.length;
  const T spacing = axis.spacing;
  for (Size i = 0; i < count; ++i) {
    const T distance = static_cast<std::int32_t>(min<std::uint32_t>(distances[i], limit)) * spacing;
    squares[i] = distances[i] < limit ? distance * distance : kInfinity<T>;
  }
}

template <class T>
void transform_slabs(const EuclideanTransform& transform, Span slabs,
                     const DistanceBuffers& buffers) {
  T* const slab = static_cast<T*>(buffers.slab);
  T* const line = static_cast<T*>(buffers.line) + kLinePadding;
  T* const result = static_cast<T*>(buffers.result);
  const DistanceAxis& last_axis = transform.axes[transform.axis_count - 1];
  const Size size = transform.slab_size, width = last_axis.length;
  const bool has_middle_axes = transform.axis_count > 2;
  InterruptTimer timer;
  fill_infinity(line - kLinePadding, kLinePadding);
  fill_infinity(line + width, kLinePadding);
  for (Size index = slabs.begin; index < slabs.end; ++index) {
    double* const distances = transform.distances + index * size;
    square_distances(reinterpret_cast<const AxisDistance*>(distances), size, transform.axes[0],
                     has_middle_axes ? slab : line);
    if (has_middle_axes) fill_infinity(slab + size, kBlockSize<T>);
    Size stride = size;
    for (const DistanceAxis* axis = transform.axes + 1; axis < &last_axis; ++axis) {
      constexpr Size kMargin = kSearchRadius * kBlockSize<T>;
      T* const tile = static_cast<T*>(buffers.tile) + kMargin;
      const Size extent = stride;
      stride /= axis->length;
      fill_infinity(tile - kMargin, kMargin);
      fill_infinity(tile + axis->length * kBlockSize<T>, kMargin);
      fill_infinity(line + axis->length, kLinePadding);
      for (T* plane = slab; plane < slab + size; plane += extent) {
        for (Size x = 0; x < stride; x += kBlockSize<T>) {
          const Size count = min(stride - x, kBlockSize<T>);
          transform_columns(plane + x, stride, count, *axis, tile, line, result);
          timer.add_pixels(count * axis->length);
        }
      }
      fill_infinity(line + width, kLinePadding);
    }
    for (Size start = 0; start < size; start += width) {
      if (has_middle_axes) __builtin_memcpy(line, slab + start, width * sizeof(T));
      transform_line(line, last_axis, result, distances + start);
      timer.add_pixels(width);
    }
  }
}

// For each pattern of zeros among 8 pixels, each pixel's distance to the nearest of them.
struct LocalDistanceTable {
  alignas(32) std::uint32_t distances[256][8] = {};
  constexpr LocalDistanceTable() {
    for (int x = 0; x < 8; ++x) distances[0][x] = kFarDistance;
    for (int zeros = 1; zeros < 256; ++zeros) {
      for (int x = 0, lowest = __builtin_ctz(zeros); x < 8; ++x) {
        const std::uint32_t own = x < lowest ? lowest - x : x - lowest;
        const std::uint32_t others = distances[zeros & (zeros - 1)][x];
        distances[zeros][x] = own < others ? own : others;
      }
    }
  }
};
constexpr LocalDistanceTable kLocalDistances;

// Returns a bit for each zero among the first min(count, 64) pixels.
MAXMORPH_ALWAYS_INLINE Word find_zeros(const std::uint8_t* pixels, Size count, Size readable) {
  Word zeros = 0;
  if (readable < 64) {
    for (Size i = 0; i < count; ++i) zeros |= Word{pixels[i] == 0} << i;
    return zeros;
  }
  for (int i = 0; i < 64; i += kVectorBytes)
    zeros |= Word{get_byte_mask(load(pixels + i) == 0)} << i;
  return count < 64 ? zeros & ((Word{1} << count) - 1) : zeros;
}

void compute_row_distances(const std::uint8_t* pixels, Size width, Size readable,
                           std::uint32_t* distances) {
  using Distance = std::uint32_t;
  const Vector<Distance> lanes = make_lane_indices<Distance>();
  // The nearest zeros before and after the current 64 pixels, or positions that are far enough.
  Size previous_zero = -Size{kFarDistance}, next_zero = -1;
  for (Size x = 0; x < width; x += 64) {
    if ((x + 64) % kPixelsPerInterruptCheck == 0) check_interrupt();
    const Word zeros = find_zeros(pixels + x, width - x, readable - x);
    for (Size start = x + 64; next_zero < x + 64; start += 64) {
      if (start >= width) {
        next_zero = width + kFarDistance;
        break;
      }
      const Word later = find_zeros(pixels + start, width - start, readable - start);
      if (later) next_zero = start + __builtin_ctzll(later);
    }
    // For each group of 8 pixels, the distance from its start to the next zero in a later group.
    Distance after[8];
    after[7] = next_zero - x - 56;
    for (int i = 7; i > 0; --i) {
      after[i - 1] = min(after[i], kLocalDistances.distances[zeros >> 8 * i & 255][0]) + 8;
    }
    Distance partial[64], before = x - previous_zero;
    Distance* const output = x + 64 <= width ? distances + x : partial;
    for (int i = 0; i < 8; ++i) {
      const unsigned group = zeros >> 8 * i & 255;
      for (int j = 0; j < 8; j += kLanes<Distance>) {
        const auto outside = min(before + j + lanes, after[i] - j - lanes);
        store(output + 8 * i + j, min(outside, load(kLocalDistances.distances[group] + j)));
      }
      before = min<Distance>(before + 8, kLocalDistances.distances[group][7] + 1);
    }
    previous_zero = x + 64 - before;
    if (output == partial) __builtin_memcpy(distances + x, partial, (width - x) * sizeof(Distance));
  }
}

bool relax_row(const std::uint32_t* source, Size width, bool has_diagonals,
               std::uint32_t* distances) {
  using Distances = Vector<std::uint32_t>;
  constexpr int kCount = kLanes<std::uint32_t>;
  if (width <= kCount) {
    bool has_changed = false;
    for (Size x = 0; x < width; ++x) {
      const Size left = x - (has_diagonals && x > 0), right = x + (has_diagonals && x + 1 < width);
      const std::uint32_t candidate = min(source[x], min(source[left], source[right])) + 1;
      has_changed |= candidate < distances[x];
      distances[x] = min(distances[x], candidate);
    }
    return has_changed;
  }
  Distances changes{};
  const auto relax = [&](Size x, Distances nearest) {
    const Distances previous = load(distances + x), result = min(previous, nearest + 1);
    store(distances + x, result);
    changes |= previous ^ result;
  };
  // The last vector may overlap the one before it.
  const Size last = width - kCount;
  if (!has_diagonals) {
    for (Size x = 0; x < last; x += kCount) relax(x, load(source + x));
    relax(last, load(source + last));
  } else {
    const Distances head = load(source), tail = load(source + last);
    const Distances left = permute<[](int lane) { return lane - (lane > 0); }>(head);
    const Distances right = permute<[](int lane) { return lane + (lane + 1 < kCount); }>(tail);
    relax(0, min(min(left, head), load(source + 1)));
    for (Size x = kCount; x < last; x += kCount) {
      relax(x, min(min(load(source + x - 1), load(source + x)), load(source + x + 1)));
    }
    relax(last, min(min(load(source + last - 1), tail), right));
  }
  return get_byte_mask(changes != 0) != 0;
}

}  // namespace

const DistanceKernels& get_distance_kernels() {
  static constexpr DistanceKernels kKernels{
      scan_first_axis,
      {transform_slabs<std::int32_t>, transform_slabs<double>},
      compute_row_distances,
      relax_row};
  return kKernels;
}

}  // namespace maxmorph::regions::MAXMORPH_ISA
