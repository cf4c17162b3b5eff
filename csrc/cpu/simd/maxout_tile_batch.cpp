#include "cpu/simd/maxout_tile_batch.h"

namespace maxmorph::MAXMORPH_ISA {
namespace {

// A transform spreads the rounding error of a tile's largest pixel over the whole tile, so a
// window whose pixels are all this many times smaller requires the direct form.
constexpr float kMaxDynamicRange = 256;
// Beyond these magnitudes a transform could overflow, or underflow to subnormal numbers.
constexpr float kMaxPixel = 1e18f, kMinPixel = 1e-18f;
constexpr int kMaxSize = 64;
constexpr int kCacheLineFloats = 16;

MAXMORPH_INLINE inline Ints get_magnitude(Floats value) { return Ints(value) & 0x7fffffff; }

}  // namespace

TileBatch::TileBatch(const SpectralLayer& layer, const TileLayout& layout, const Tile* tiles,
                     int tile_count, int size, Ints* zero_windows)
    : layer_(layer.packed),
      channel_gains_(layer.channel_gains),
      allows_normwise_error_(layer.allows_normwise_error),
      layout_(layout),
      tiles_(tiles),
      tile_count_(tile_count),
      size_(size),
      zero_windows_(zero_windows),
      lattice_point_count_(size / layer_.height * (size / layer_.width)) {
  for (int lane = 0; lane < tile_count; ++lane) {
    heights_[lane] = tiles[lane].height + layer_.height - 1;
    widths_[lane] = tiles[lane].width + layer_.width - 1;
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    const Tile& tile = tiles[min(lane, tile_count - 1)];
    output_ends_[lane] = tile.output + tile.width - 1;
    if (tile.argmax_indices) index_ends_[lane] = tile.argmax_indices + tile.width - 1;
  }
}

// Returns the largest magnitude in each lane.
Ints TileBatch::read_pixels(int channel, Complex* pixels) const {
  const int size = size_;
  const auto get_offset = [&](int channel) {
    return layout_
        .tap_offsets[min(channel, layer_.input_channels - 1) * layer_.height * layer_.width];
  };
  const Size next_offset = get_offset(channel + 1) - get_offset(channel);
  const float* rows[kLanes];
  int min_height = size, min_width = size;
  for (int lane = 0; lane < kLanes; ++lane) {
    rows[lane] = tiles_[min(lane, tile_count_ - 1)].input + get_offset(channel);
    min_height = min(min_height, heights_[lane]), min_width = min(min_width, widths_[lane]);
  }
  Ints peaks[4] = {};
  const Size pitch = layout_.input_pitch;
  const auto read_row = [&](int y, auto is_full, auto get_row) MAXMORPH_INLINE {
    Floats* row = get_pixel_row(pixels, size, y);
    const Ints widths = get_row_widths(y);
    for (int x = 0; x < size; x += 4, row += 8) {
      Floats block[4];
      load_transposed([&](int lane) MAXMORPH_INLINE { return get_row(lane) + x; }, block);
      MAXMORPH_UNROLL for (int i = 0; i < 4; ++i) {
        if (!is_full) block[i] = Floats(Ints(block[i]) & (x + i < widths));
        row[2 * i] = block[i];
        peaks[i] = max(peaks[i], get_magnitude(block[i]));
      }
    }
    // The next channel arrives while this one is transformed.
    for (int x = size - 1; next_offset && x >= 0; x -= kCacheLineFloats) {
      MAXMORPH_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
        __builtin_prefetch(get_row(lane) + next_offset + x);
      }
    }
  };
  const int full_height = min_width == size ? min_height : 0;
  for (int y = 0; y < full_height; ++y) {
    read_row(y, Constant<true>{}, [&](int lane) MAXMORPH_INLINE { return rows[lane] + y * pitch; });
  }
  // The rows below a tile may lie outside the buffer, so its first row is read in their place.
  for (int y = full_height; y < size; ++y) {
    const Ints offsets = (y < heights_) & static_cast<int>(y * pitch);
    read_row(y, Constant<false>{},
             [&](int lane) MAXMORPH_INLINE { return rows[lane] + offsets[lane]; });
  }
  return max(max(peaks[0], peaks[1]), max(peaks[2], peaks[3]));
}

void TileBatch::gather_channel(int channel, Complex* pixels) {
  const float gain = channel_gains_[channel];
  const Ints channel_peak = read_pixels(channel, pixels);
  raw_peak_ = max(raw_peak_, channel_peak);
  peak_ = max(peak_, get_magnitude(gain * Floats(channel_peak)));
  if (allows_normwise_error_ || lattice_point_count_ > kMaxLatticePoints) return;
  Ints* point = lattice_;
  for (int y = layer_.height - 1; y < size_; y += layer_.height) {
    const Floats* row = get_pixel_row(pixels, size_, y);
    for (int x = layer_.width - 1; x < size_; x += layer_.width, ++point) {
      // A point outside a tile is in none of its windows.
      const Ints magnitude =
          get_magnitude(gain * row[2 * x]) | (~(x < get_row_widths(y)) & 0x7fffffff);
      *point = channel ? max(*point, magnitude) : magnitude;
    }
  }
}

// Counts the windows with no magnitude above `limit`, and marks them in zero_windows_.
Ints TileBatch::find_windows_below(const Ints* magnitudes, Floats limit) const {
  const int size = size_, height = layer_.height, width = layer_.width;
  Ints count{}, column_runs[kMaxSize];
  for (int x = 0; x < size; ++x) column_runs[x] = Ints{};
  for (int y = 0; y < size; ++y, magnitudes += size) {
    const Ints widths = get_row_widths(y);
    Ints* flags = zero_windows_ + max(y - height + 1, 0) * size;
    Ints row_run{};
    for (int x = 0; x < size; ++x) {
      row_run = (row_run + 1) & ~(magnitudes[x] > Ints(limit));
      if (x < width - 1) continue;
      const Ints column_run = (column_runs[x] + 1) & (row_run > width - 1);
      column_runs[x] = column_run;
      if (y < height - 1) continue;
      const Ints is_below = (x < widths) & (column_run > height - 1);
      count -= is_below;
      flags[x - width + 1] = is_below;
    }
  }
  return count;
}

std::uint32_t TileBatch::reject_tiles(Complex* pixels, Ints* magnitudes) {
  const Floats peak = Floats(peak_), limit = peak / kMaxDynamicRange;
  rejected_ =
      get_lane_mask(~(((peak == 0) | (peak > kMinPixel)) & (Floats(raw_peak_) < kMaxPixel)));
  if (allows_normwise_error_) return rejected_;
  if (lattice_point_count_ <= kMaxLatticePoints) {
    Ints is_above = splat(-1);
    for (int i = 0; i < lattice_point_count_; ++i) is_above &= lattice_[i] > Ints(limit);
    if (!get_lane_mask(~is_above)) return rejected_;
  }

  const int size = size_;
  for (int channel = 0; channel < layer_.input_channels; ++channel) {
    if (layer_.input_channels > 1) read_pixels(channel, pixels);
    const float gain = channel_gains_[channel];
    for (int y = 0; y < size; ++y) {
      const Floats* row = get_pixel_row(pixels, size, y);
      Ints* maxima = magnitudes + y * size;
      for (int x = 0; x < size; ++x) {
        const Ints magnitude = get_magnitude(gain * row[2 * x]);
        maxima[x] = channel ? max(maxima[x], magnitude) : magnitude;
      }
    }
  }
  const Ints low_count = find_windows_below(magnitudes, limit);
  has_zero_windows_ = get_lane_mask(low_count);
  // Windows of zeros are exact without the direct form.
  if (has_zero_windows_) {
    rejected_ |= get_lane_mask(low_count != find_windows_below(magnitudes, Floats{}));
  }
  return rejected_;
}

void TileBatch::scatter_plane(const Floats* values, char* const* planes, Size pitch,
                              bool is_index) const {
  Ints heights{}, widths{};
  int min_height = size_, min_width = size_;
  for (int lane = 0; lane < kLanes; ++lane) {
    if (lane < tile_count_ && !(rejected_ >> lane & 1)) {
      heights[lane] = tiles_[lane].height, widths[lane] = tiles_[lane].width;
    }
    min_height = min(min_height, heights[lane]), min_width = min(min_width, widths[lane]);
  }
  const int size = size_, height = size - layer_.height + 1, width = size - layer_.width + 1;
  const float sign = layer_.sign;
  for (int y = 0; y < height; ++y, values += size) {
    for (int next = 0; next < width; next += kLanes) {
      // The last block overlaps its predecessor, so that a full tile needs no partial store.
      const int x = max(min(next, width - kLanes), 0);
      Floats block[kLanes];
      MAXMORPH_UNROLL for (int i = 0; i < kLanes; ++i) block[i] = values[x + i];
      if (!is_index) {
        // Adding zero turns -0.0 into 0.0.
        MAXMORPH_UNROLL for (int i = 0; i < kLanes; ++i) block[i] = block[i] * sign + 0.0f;
      }
      transpose(block);
      const Size offset = (y * pitch + x) * Size{sizeof(float)};
      if (y < min_height && x + kLanes <= min_width) {
        MAXMORPH_UNROLL for (int i = 0; i < kLanes; ++i) store(planes[i] + offset, block[i]);
        continue;
      }
      Floats copy[kLanes];  // indexed at run time, which would keep `block` out of registers
      MAXMORPH_UNROLL for (int i = 0; i < kLanes; ++i) copy[i] = block[i];
      const Ints counts = (widths & (y < heights)) - x;
      for (int i = 0; i < tile_count_; ++i) {
        if (counts[i] > 0) store_partial(planes[i] + offset, copy[i], counts[i]);
      }
    }
  }
}

void TileBatch::scatter_channel(int channel, Floats* maximum, Ints* argmax) const {
  const bool with_indices = tiles_->argmax_indices;
  if (has_zero_windows_) {
    // A window of zeros gives exactly the largest bias.
    const float* bias = layer_.bias + channel * layer_.unit_count;
    int best = 0;
    for (int unit = 1; unit < layer_.unit_count; ++unit) {
      if (bias[unit] > bias[best]) best = unit;
    }
    const Floats max_bias = splat(bias[best]);
    for (int i = 0, count = (size_ - layer_.height + 1) * size_; i < count; ++i) {
      const Ints is_zero = zero_windows_[i] < 0;
      maximum[i] = is_zero ? max_bias : maximum[i];
      if (with_indices) argmax[i] = is_zero ? splat(best) : argmax[i];
    }
  }
  char* planes[kLanes] = {};
  for (int i = 0; i < tile_count_; ++i) {
    planes[i] = reinterpret_cast<char*>(tiles_[i].output + channel * layout_.output_channel_stride);
  }
  scatter_plane(maximum, planes, layout_.output_pitch, false);
  if (!with_indices) return;
  for (int i = 0; i < tile_count_; ++i) {
    planes[i] =
        reinterpret_cast<char*>(tiles_[i].argmax_indices + channel * layout_.index_channel_stride);
  }
  scatter_plane(reinterpret_cast<const Floats*>(argmax), planes, layout_.index_pitch, true);
}

}  // namespace maxmorph::MAXMORPH_ISA
