// Chamfer distance and feature transforms with unit steps: a forward and a backward raster pass.
#include <cstring>
#include <limits>

#include "cpu/regions/kernels.h"
#include "cpu/regions/regions.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/thread_pool.h"

namespace maxmorph::regions {
namespace {

constexpr Size kPixelsPerInterruptCheck = 1 << 18;

constexpr Size kMinPixelsPerBand = 1 << 15;
// Within the feature transform, the distance of pixels that no path has reached.
constexpr std::int32_t kUnreached = std::numeric_limits<std::int32_t>::max() - 1;

// A row that the pass has finished, and the steps along the last axis that lead into it.
struct NeighborRow {
  Size offset;
  bool has_step[3];  // for -1, 0 and 1 in the direction of the forward pass
};

// Visits the rows of a range of indices on axis 0, in the order of a pass.
class RowIterator {
 public:
  RowIterator(const Connectivity& connectivity, Span slabs, bool is_backward)
      : connectivity_(connectivity),
        last_axis_(connectivity.shape.size() - 1),
        direction_(is_backward ? -1 : 1),
        strides_(compute_strides(connectivity.shape)),
        width_(connectivity.shape.back()),
        memory_((connectivity.count_neighbors() + 1) * sizeof(NeighborRow)),
        start_(is_backward ? slabs.end * strides_[0] - width_ : slabs.begin * strides_[0]),
        remaining_(slabs.size() * strides_[0] / width_) {
    std::copy(connectivity.shape.begin(), connectivity.shape.end(), lengths_);
    lengths_[0] = slabs.size();
    select_neighbors();
  }

  bool is_done() const { return remaining_ == 0; }
  // The index of the row's first pixel.
  Size get_start() const { return start_; }
  // Those inside the range, in C order of their steps.
  std::span<const NeighborRow> get_neighbors() const { return {memory_.as<NeighborRow>(), count_}; }

  void advance() {
    if (--remaining_ == 0) return;
    start_ += direction_ * width_;
    if ((unchecked_pixels_ += width_ * (count_ + 1)) > kPixelsPerInterruptCheck) {
      unchecked_pixels_ = 0, check_interrupt();
    }
    Size axis = last_axis_ - 1;
    while (++coordinates_[axis] == lengths_[axis]) coordinates_[axis--] = 0;
    // Interior rows share their neighbours.
    const Size coordinate = coordinates_[last_axis_ - 1];
    if (coordinate <= 1 || coordinate + 1 == lengths_[last_axis_ - 1]) select_neighbors();
  }

 private:
  void select_neighbors() {
    NeighborRow* const rows = memory_.as<NeighborRow>();
    count_ = 0;
    for (Size i = 0; i < connectivity_.count_neighbors(); ++i) {
      const std::int8_t* const steps = connectivity_.get_steps(i);
      Size offset = 0;
      bool is_inside = true;
      for (Size axis = 0; axis < last_axis_; ++axis) {
        const Size coordinate = coordinates_[axis] + steps[axis];
        is_inside &= coordinate >= 0 && coordinate < lengths_[axis];
        offset += direction_ * steps[axis] * strides_[axis];
      }
      if (!is_inside || offset == 0) continue;
      if (count_ == 0 || rows[count_ - 1].offset != offset) rows[count_++] = {offset, {}};
      rows[count_ - 1].has_step[steps[last_axis_] + 1] = true;
    }
  }

  const Connectivity& connectivity_;
  const Size last_axis_, direction_;
  const Strides strides_;
  const Size width_;
  const Scratch memory_;
  Size start_, remaining_, unchecked_pixels_ = 0;
  std::size_t count_ = 0;
  // Coordinates are counted from the corner at which the pass starts.
  Size lengths_[kMaxAxes], coordinates_[kMaxAxes] = {};
};

// Runs one pass over `slabs`. With `image`, it first initializes each row. With `stops_early`, it
// ends at the first slab after the initial one in which nothing changes.
void run_distance_pass(const Connectivity& connectivity, Span slabs, bool is_backward,
                       const std::uint8_t* image, bool stops_early, std::uint32_t* distances) {
  const DistanceKernels& kernels = get_distance_kernels();
  const Size width = connectivity.shape.back(), pixel_count = count_pixels(connectivity.shape);
  const Size rows_per_slab = pixel_count / connectivity.shape[0] / width;
  Size rows_until_test = 2 * rows_per_slab;
  bool has_changed = false;
  for (RowIterator rows(connectivity, slabs, is_backward); !rows.is_done(); rows.advance()) {
    const Size start = rows.get_start();
    std::uint32_t* const row = distances + start;
    if (image) kernels.compute_row_distances(image + start, width, pixel_count - start, row);
    for (const NeighborRow& neighbor : rows.get_neighbors()) {
      has_changed |= kernels.relax_row(row + neighbor.offset, width, neighbor.has_step[0], row);
    }
    if (stops_early && --rows_until_test == 0) {
      if (!has_changed) return;
      rows_until_test = rows_per_slab, has_changed = false;
    }
  }
}

// Takes each source pixel's feature, a flat index, where the path through it is better. The source
// is another row.
void relax_pixels(const std::int32_t* __restrict source_distances,
                  const std::int32_t* __restrict source_features, Size count, bool prefers_last,
                  std::int32_t* __restrict distances, std::int32_t* __restrict features) {
  for (Size x = 0; x < count; ++x) {
    const std::int32_t candidate = source_distances[x] + 1, feature = source_features[x];
    const std::int32_t update =
        -(candidate - (prefers_last & (feature > features[x])) < distances[x]);
    distances[x] ^= (distances[x] ^ candidate) & update;
    features[x] ^= (features[x] ^ feature) & update;
  }
}

// The same from each pixel's predecessor in the row. Few pixels change, so branches are
// predictable.
void relax_within_row(Size width, bool is_backward, bool prefers_last, std::int32_t* distances,
                      std::int32_t* features) {
  const Size step = is_backward ? -1 : 1, end = is_backward ? -1 : width;
  for (Size x = is_backward ? width - 2 : 1; x != end; x += step) {
    const std::int32_t candidate = distances[x - step] + 1;
    if (candidate - prefers_last >= distances[x]) continue;
    if (candidate == distances[x] && features[x - step] < features[x]) continue;
    distances[x] = candidate, features[x] = features[x - step];
  }
}

}  // namespace

// The steps of a shortest path can be taken in any order. So those along the last axis come first,
// directly from the image, and then each band of slabs is transformed on its own. What remains are
// paths from other bands, which take one step along axis 0 at a time.
void compute_chamfer_distances(const std::uint8_t* image, const Connectivity& connectivity,
                               std::int32_t* output) {
  const Size pixel_count = count_pixels(connectivity.shape), height = connectivity.shape[0];
  auto* const distances = reinterpret_cast<std::uint32_t*>(output);
  if (!std::memchr(image, 0, pixel_count)) {
    std::fill_n(output, pixel_count, -1);
    return;
  }
  if (connectivity.shape.size() == 1) {
    return get_distance_kernels().compute_row_distances(image, height, height, distances);
  }
  const Size band_count = std::clamp<Size>(std::min(pixel_count / kMinPixelsPerBand, height / 8), 1,
                                           get_thread_count());
  const Split bands{height, divide_up(height, band_count)};
  parallel_for(bands.count(), [&](Size band) {
    run_distance_pass(connectivity, bands[band], false, image, false, distances);
    run_distance_pass(connectivity, bands[band], true, nullptr, false, distances);
  });
  for (Size band = 1; band < bands.count(); ++band) {
    const Span slabs{bands[band].begin - 1, bands[band].end};
    run_distance_pass(connectivity, slabs, false, nullptr, true, distances);
  }
  for (Size band = bands.count() - 1; band-- > 0;) {
    const Span slabs{bands[band].begin, bands[band].end + 1};
    run_distance_pass(connectivity, slabs, true, nullptr, true, distances);
  }
}

void compute_chamfer_features(const std::uint8_t* image, const Connectivity& connectivity,
                              bool prefers_last, std::int32_t* indices, std::int32_t* distances) {
  const Shape shape = connectivity.shape;
  const Size pixel_count = count_pixels(shape);
  const Split tasks{pixel_count, 1 << 16};
  // The plane of axis 0 holds flat indices until the end.
  parallel_for(tasks.count(), [=](Size task) {
    const std::uint8_t* __restrict pixels = image;
    for (std::int32_t i = tasks[task].begin, end = tasks[task].end; i < end; ++i) {
      indices[i] = i;
      distances[i] = pixels[i] ? kUnreached : 0;
    }
  });
  // The step along the last axis is the last neighbour, if there is one.
  const Size width = shape.back(), neighbor_count = connectivity.count_neighbors();
  const std::int8_t* const last_steps = connectivity.steps.data() + connectivity.steps.size();
  const bool connects_columns =
      neighbor_count > 0 &&
      std::count(last_steps - shape.size(), last_steps - 1, 0) + 1 == Size(shape.size());
  for (const bool is_backward : {false, true}) {
    for (RowIterator rows(connectivity, {0, shape[0]}, is_backward); !rows.is_done();
         rows.advance()) {
      std::int32_t* const row = distances + rows.get_start();
      std::int32_t* const features = indices + rows.get_start();
      for (const NeighborRow& neighbor : rows.get_neighbors()) {
        for (int i = 0; i < 3; ++i) {
          if (!neighbor.has_step[i]) continue;
          const Size step = is_backward ? 1 - i : i - 1, begin = step < 0;
          const Size source = begin + neighbor.offset + step;
          relax_pixels(row + source, features + source, width - (step != 0), prefers_last,
                       row + begin, features + begin);
        }
      }
      if (connects_columns) relax_within_row(width, is_backward, prefers_last, row, features);
    }
  }
  parallel_for(tasks.count(), [=](Size task) {
    const Span pixels = tasks[task];
    for (Size i = pixels.begin; i < pixels.end; ++i) distances[i] |= -(distances[i] == kUnreached);
    for (Size axis = shape.size() - 1; axis > 0; --axis) {
      std::int32_t* __restrict coordinates = indices + axis * pixel_count;
      const std::int32_t length = shape[axis];
      for (Size i = pixels.begin; i < pixels.end; ++i) {
        // Exact below 2^31, and unlike integer division it vectorizes.
        const std::int32_t quotient = indices[i] / static_cast<double>(length);
        coordinates[i] = indices[i] - quotient * length;
        indices[i] = quotient;
      }
    }
  });
}

}  // namespace maxmorph::regions
