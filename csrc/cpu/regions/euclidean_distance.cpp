// Exact Euclidean distance and feature transforms, one axis at a time.
#include <cmath>
#include <cstring>

#include "cpu/regions/kernels.h"
#include "cpu/regions/regions.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/thread_pool.h"

namespace maxmorph::regions {
namespace {

constexpr Size kPixelsPerTask = 1 << 14;
constexpr Size kPixelsPerInterruptCheck = 1 << 18;

// Divides the columns for a scan along axis 0. Wide strips keep the memory accesses sequential.
Split split_columns(Size height, Size width) {
  const Size strip_count =
      std::clamp<Size>(height * width / (4 * kPixelsPerTask), 1, get_thread_count());
  return {width, std::min<Size>(round_up(divide_up(width, strip_count), 64), 4096)};
}

// Whether all squared distances are integers below kInfiniteSquare.
bool has_integer_squares(Shape shape, const double* spacings) {
  double diagonal = 0;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (spacings[axis] != std::floor(spacings[axis])) return false;
    diagonal += shape[axis] * spacings[axis] * shape[axis] * spacings[axis];
  }
  return diagonal < kInfiniteSquare;
}

struct FeatureTransform {
  const std::uint8_t* image;
  Shape shape;
  Strides strides;
  Size pixel_count;
  const double* spacings;
  std::int32_t* indices;
  double* distances;
};

// Writes the nearest background index on axis 0, or -1, for a strip of columns.
void scan_first_axis(const FeatureTransform& transform, Span columns) {
  const Size height = transform.shape[0], pitch = transform.strides[0], width = columns.size();
  const Size rows_per_check = divide_up(kPixelsPerInterruptCheck, width);
  const std::uint8_t* __restrict pixels = transform.image + columns.begin;
  std::int32_t* row = transform.indices + columns.begin;
  for (Size x = 0; x < width; ++x) row[x] = pixels[x] ? -1 : 0;
  for (std::int32_t y = 1; y < height; ++y) {
    if (y % rows_per_check == 0) check_interrupt();
    pixels += pitch, row += pitch;
    for (Size x = 0; x < width; ++x) {
      const std::int32_t above = row[x - pitch];
      row[x] = pixels[x] ? above : y;
    }
  }
  for (std::int32_t y = height - 1; y-- > 0;) {
    if ((y + 1) % rows_per_check == 0) check_interrupt();
    row -= pitch;
    for (Size x = 0; x < width; ++x) {
      const std::int32_t above = row[x], below = row[x + pitch];
      row[x] = (below > y) & ((above < 0) | (below - y < y - above)) ? below : above;
    }
  }
}

// A background pixel whose Voronoi cell may intersect the line.
struct Site {
  double squared_offset;  // from the line
  Size position;
};

// Extends the feature transform along one line of `axis` (Maurer, Qi and Raghavan, 2003). The
// floating-point expressions are those of the paper, which SciPy also evaluates, so that rounding
// resolves near ties in the same way.
void transform_line(const FeatureTransform& transform, Size axis, Size start, Site* sites,
                    double* squared_offsets, std::int32_t* buffer) {
  const Size length = transform.shape[axis], stride = transform.strides[axis];
  const double spacing = transform.spacings[axis];
  std::int32_t* const line = transform.indices + start;
  std::memset(squared_offsets, 0, length * sizeof(double));
  for (Size other = 0; other < axis; ++other) {
    const std::int32_t coordinate = start / transform.strides[other] % transform.shape[other];
    const std::int32_t* const source = line + other * transform.pixel_count;
    const double other_spacing = transform.spacings[other];
    for (Size x = 0; x < length; ++x) {
      const double offset =
          ((buffer[other * length + x] = source[x * stride]) - coordinate) * other_spacing;
      squared_offsets[x] += offset * offset;
    }
  }
  Size count = 0;
  for (Size x = 0; x < length; ++x) {
    if ((x + 1) % kPixelsPerInterruptCheck == 0) check_interrupt();
    if (buffer[x] < 0) continue;
    const Site added{squared_offsets[x], x};
    for (; count >= 2; --count) {
      const Site &first = sites[count - 2], &middle = sites[count - 1];
      const double a = (middle.position - first.position) * spacing;
      const double b = (x - middle.position) * spacing, c = a + b;
      const double excess = c * middle.squared_offset - b * first.squared_offset -
                            a * added.squared_offset - a * b * c;
      if (excess <= 0) break;
    }
    sites[count++] = added;
  }
  std::int32_t* const positions = line + axis * transform.pixel_count;
  if (count == 0) {
    for (Size x = 0; x < length; ++x) positions[x * stride] = 0;
    return;
  }
  const bool writes_distances = transform.distances && axis + 1 == Size(transform.shape.size());
  const Site *site = sites, *const last_site = sites + count - 1;
  for (Size x = 0; x < length; ++x) {
    if ((x + 1) % kPixelsPerInterruptCheck == 0) check_interrupt();
    const auto compute_square = [&](const Site& candidate) {
      const double offset = (candidate.position - x) * spacing;
      return candidate.squared_offset + offset * offset;
    };
    double square = compute_square(*site);
    for (double next; site < last_site && (next = compute_square(site[1])) < square; ++site) {
      square = next;
    }
    positions[x * stride] = site->position;
    for (Size other = 0; other < axis; ++other) {
      line[other * transform.pixel_count + x * stride] = buffer[other * length + site->position];
    }
    if (writes_distances) transform.distances[start + x] = std::sqrt(square);
  }
}

}  // namespace

bool compute_euclidean_distances(const std::uint8_t* image, Shape shape, const double* spacings,
                                 double* distances) {
  const Size pixel_count = count_pixels(shape), axis_count = shape.size();
  if (!std::memchr(image, 0, pixel_count)) return false;
  const bool uses_doubles = !has_integer_squares(shape, spacings);
  const Size item_size = uses_doubles ? sizeof(double) : sizeof(std::int32_t);

  Size table_size = 0, line_size = 0, tile_size = 0;
  for (Size axis = 1; axis < axis_count; ++axis) {
    table_size += 2 * (shape[axis] + kLinePadding);
    line_size = std::max(line_size, round_up(shape[axis] + 2 * kLinePadding, 16));
    if (axis + 1 == axis_count) break;
    tile_size = std::max(tile_size, kDistanceBlock * (shape[axis] + 2 * kSearchRadius));
  }
  const Scratch tables(table_size * item_size);
  DistanceAxis axes[kMaxAxes];
  axes[0] = {shape[0], spacings[0], nullptr};
  for (Size axis = 1, centre = 0; axis < axis_count; ++axis) {
    const Size radius = shape[axis] + kLinePadding;
    centre += radius;
    for (Size k = 0; k < radius; ++k) {
      const double square = (k * spacings[axis]) * (k * spacings[axis]);
      if (uses_doubles) {
        tables.as<double>()[centre - k] = tables.as<double>()[centre + k] = square;
      } else {
        tables.as<std::int32_t>()[centre - k] = tables.as<std::int32_t>()[centre + k] =
            std::min<double>(square, kInfiniteSquare);
      }
    }
    axes[axis] = {shape[axis], spacings[axis], tables.as<char>() + centre * item_size};
    centre += radius;
  }

  const EuclideanTransform transform{image, distances, axes, axis_count, pixel_count / shape[0]};
  const DistanceKernels& kernels = get_distance_kernels();
  const Split strips = split_columns(shape[0], transform.slab_size);
  parallel_for(strips.count(),
               [&](Size task) { kernels.scan_first_axis(transform, strips[task]); });
  const Split tasks{shape[0], divide_up(kPixelsPerTask, transform.slab_size)};
  parallel_for(tasks.count(), [&](Size task) {
    const Scratch slab((tile_size ? transform.slab_size + kDistanceBlock : 1) * item_size);
    const Scratch line(line_size * item_size), result(line_size * item_size);
    const Scratch tile((tile_size + 1) * item_size);
    kernels.transform_slabs[uses_doubles](
        transform, tasks[task],
        {slab.as<void>(), line.as<void>(), result.as<void>(), tile.as<void>()});
  });
  return true;
}

void compute_euclidean_features(const std::uint8_t* image, Shape shape, const double* spacings,
                                std::int32_t* indices, double* distances) {
  const Size pixel_count = count_pixels(shape), axis_count = shape.size();
  const FeatureTransform transform{image,   shape,    compute_strides(shape), pixel_count, spacings,
                                   indices, distances};
  const Split strips = split_columns(shape[0], transform.strides[0]);
  parallel_for(strips.count(), [&](Size task) { scan_first_axis(transform, strips[task]); });
  for (Size axis = 1; axis < axis_count; ++axis) {
    const Size length = shape[axis], stride = transform.strides[axis];
    const Split tasks{pixel_count / length, divide_up(kPixelsPerTask, length)};
    parallel_for(tasks.count(), [&](Size task) {
      const Scratch sites(length * sizeof(Site)), squared_offsets(length * sizeof(double));
      const Scratch buffer(axis * length * sizeof(std::int32_t));
      for (Size line = tasks[task].begin; line < tasks[task].end; ++line) {
        transform_line(transform, axis, line / stride * stride * length + line % stride,
                       sites.as<Site>(), squared_offsets.as<double>(), buffer.as<std::int32_t>());
      }
    });
  }
}

}  // namespace maxmorph::regions
