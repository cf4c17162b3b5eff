// Global morphology on the CPU. All arrays are C-contiguous and not empty, and their shapes are
// the caller's to check. In a binary image, any nonzero byte is foreground.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "core/view.h"

namespace maxmorph::regions {

using Shape = std::span<const Size>;

// An image's shape and a centrally symmetric neighbourhood within 3 x ... x 3.
struct Connectivity {
  Shape shape;
  // [neighbour][axis], each -1, 0 or 1: the neighbours that precede the centre, in C order.
  std::span<const std::int8_t> steps;

  Size count_neighbors() const { return steps.size() / shape.size(); }
  const std::int8_t* get_steps(Size neighbor) const { return &steps[neighbor * shape.size()]; }
};

inline Size count_pixels(Shape shape) {
  Size count = 1;
  for (const Size length : shape) count *= length;
  return count;
}

// NumPy's limit.
constexpr Size kMaxAxes = 64;
using Strides = std::array<Size, kMaxAxes>;

// Returns the strides of C order, in elements.
inline Strides compute_strides(Shape shape) {
  Strides strides;
  for (Size axis = shape.size(), stride = 1; axis-- > 0; stride *= shape[axis]) {
    strides[axis] = stride;
  }
  return strides;
}

// Numbers the connected components from 1, in C order of their first pixels. Returns their count.
Size label_components(const std::uint8_t* image, const Connectivity& connectivity,
                      std::uint32_t* labels);

// In the next two functions, `invert` complements `image` or `seeds`, and the result, which may
// overlap the inputs.

// Keeps the components of more than `max_size` pixels.
void remove_small_components(const std::uint8_t* image, const Connectivity& connectivity,
                             Size max_size, bool invert, std::uint8_t* result);

struct Propagation {
  const std::uint8_t* seeds;  // or null
  const std::uint8_t* mask;
  bool invert, invert_mask;
  // Bit i is set if the first and last indices of axis i are seeds too, within the mask.
  std::uint64_t border_axes;
};

// Keeps the seeds and the components of the mask that touch a seed.
void propagate_seeds(const Propagation& propagation, const Connectivity& connectivity,
                     std::uint8_t* result);

// Zeroes the labels that occur at most `max_size` times. Each label is below `label_limit` and
// has `item_size` bytes. `result` may be `labels`.
void remove_small_labels(const void* labels, Size count, Size item_size, Size label_limit,
                         Size max_size, void* result);

// In the distance transforms, the axis lengths sum to at most 2e9.

// Needs two or more axes. Returns false, with nothing written, if there is no background pixel.
bool compute_euclidean_distances(const std::uint8_t* image, Shape shape, const double* spacings,
                                 double* distances);

// Writes indices[axis][pixel] of the nearest background pixel, and `distances` unless it is null.
// Ties go to the lowest index on the last axis, then on the one before it, and so on. Without a
// background pixel, the index is (-1, 0, ..., 0). `distances` is not written then, or for one axis.
void compute_euclidean_features(const std::uint8_t* image, Shape shape, const double* spacings,
                                std::int32_t* indices, double* distances);

// Counts the steps to the nearest background pixel; -1 if there is none. The neighbours must be all
// those that differ from the centre on at most some number of axes.
void compute_chamfer_distances(const std::uint8_t* image, const Connectivity& connectivity,
                               std::int32_t* distances);

// The same for any neighbours, in two raster passes, with indices[axis][pixel]. The image has fewer
// than 2^31 pixels. Ties go to the first neighbour visited, or with `prefers_last` to the
// background pixel that is last in C order.
void compute_chamfer_features(const std::uint8_t* image, const Connectivity& connectivity,
                              bool prefers_last, std::int32_t* indices, std::int32_t* distances);

// Raises `values` in place to their reconstruction by dilation under `mask`. A value spreads from
// pixel p to p + offset. `pixels` is a multiple of kSweepAlignment long, and both arrays hold the
// dtype's minimum for the greatest |offset| + 1 elements on either side of it.
void reconstruct_by_dilation(void* values, const void* mask, DType dtype, Span pixels,
                             std::span<const Size> offsets);

}  // namespace maxmorph::regions
