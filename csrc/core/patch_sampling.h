// Random patches and numbers for training. They are a function of a seed and of a step counter in
// device memory, so both devices sample the same ones, and each replay of a CUDA graph new ones.
#pragma once

#include <cstdint>

#include "core/launch_context.h"
#include "core/view.h"

namespace maxmorph {

struct Random {
  std::uint64_t seed;
  const std::int64_t* step;

  // The SplitMix64 sequence.
  static constexpr std::uint64_t compute_hash(std::uint64_t key, std::uint64_t index) {
    std::uint64_t z = key + (index + 1) * 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
  }

  constexpr std::uint64_t get_key() const { return compute_hash(seed, *step); }

  // Writes elements 2 * pair and 2 * pair + 1, where they exist, uniform in [0, 1).
  static constexpr void fill_pair(std::uint64_t key, Size pair, float* values, Size count) {
    const std::uint64_t bits = compute_hash(key, pair);
    values[2 * pair] = static_cast<int>(bits >> 40) * 0x1p-24f;
    if (2 * pair + 1 < count) values[2 * pair + 1] = static_cast<int>(bits & 0xffffff) * 0x1p-24f;
  }
};

// The position of a patch, in elements of the pool, and the pixels that count in the loss.
struct PatchLocation {
  Size first, row_step, column_step;
  Span loss_rows, loss_columns;
};

// Planes that are concatenated in one buffer.
struct PatchSource {
  struct Plane {
    std::int64_t start, height, width, cumulative_pixel_count;
  };

  const Plane* planes;
  Size plane_count;
  const char* pool;
  DType dtype;
  Size item_size;
  float scale;
};

struct PatchShape {
  Size count, height, width;
  bool flip;
  // The margin that the loss excludes, except along a plane's edges if those do not wrap.
  Size halo;
  bool wraps;

  constexpr PatchLocation locate_patch(const PatchSource& source, std::uint64_t key,
                                       Size patch) const {
    // Centred on a uniformly sampled pixel and then clamped, so that edges are sampled often.
    const std::uint64_t pixel_count = source.planes[source.plane_count - 1].cumulative_pixel_count;
    const Size pixel = Random::compute_hash(key, 2 * patch) % pixel_count;
    Size low = 0;
    for (Size high = source.plane_count - 1; low < high;) {
      const Size middle = (low + high) / 2;
      source.planes[middle].cumulative_pixel_count > pixel ? high = middle : low = middle + 1;
    }
    const PatchSource::Plane plane = source.planes[low];
    const Size index_in_plane = plane.cumulative_pixel_count - 1 - pixel;
    const Size max_y = plane.height - height, max_x = plane.width - width;
    const Size y =
        std::min<Size>(std::max<Size>(index_in_plane / plane.width - height / 2, 0), max_y);
    const Size x =
        std::min<Size>(std::max<Size>(index_in_plane % plane.width - width / 2, 0), max_x);
    const std::uint64_t flips = flip ? Random::compute_hash(key, 2 * patch + 1) : 0;
    const bool flips_rows = flips & 1, flips_columns = flips & 2;
    return {plane.start + (y + flips_rows * (height - 1)) * plane.width + x +
                flips_columns * (width - 1),
            flips_rows ? -plane.width : plane.width, flips_columns ? -1 : 1,
            get_loss_span(y, max_y, height), get_loss_span(x, max_x, width)};
  }

  constexpr Span get_loss_span(Size start, Size last_start, Size length) const {
    const bool at_first = wraps ? last_start == 0 : start == 0;
    const bool at_last = wraps ? last_start == 0 : start == last_start;
    return {at_first ? 0 : halo, at_last ? length : length - halo};
  }
};

void random_uniform(Random random, float* values, Size count, const LaunchContext& context);

// Writes contiguous patches and, unless it is null, 1 or 0 in `loss_mask` for each pixel.
void sample_patches(Random random, const PatchSource& source, const PatchShape& shape,
                    float* patches, float* loss_mask, const LaunchContext& context);

}  // namespace maxmorph
