// Up to kLanes tiles of the spectral form, with one tile in each vector lane.
#pragma once

#include "cpu/maxout/params.h"
#include "cpu/simd/plane_transforms.h"

namespace maxmorph::MAXMORPH_ISA {

// Planes are size × size vectors, and pixels have the layout of get_pixel_row.
class TileBatch {
 public:
  // `zero_windows` is a plane of working memory that lives as long as the batch.
  TileBatch(const SpectralLayer& layer, const TileLayout& layout, const Tile* tiles, int tile_count,
            int size, Ints* zero_windows);

  // Reads one input channel, with zeros beyond each tile's windows.
  void gather_channel(int channel, Complex* pixels);
  // Once all channels are read, returns a bit for each tile that transforms would make inaccurate.
  // `pixels` holds the last channel before and after, and `magnitudes` is a plane of working
  // memory.
  std::uint32_t reject_tiles(Complex* pixels, Ints* magnitudes);
  // Whether any tile that is not rejected has a nonzero pixel, or zero windows were not searched.
  bool needs_transforms() const {
    return allows_normwise_error_ || (get_lane_mask(peak_) & ~rejected_);
  }
  // Requests the cache lines that scatter_channel will write, so that they arrive during
  // transforms.
  MAXMORPH_INLINE void prefetch_output_row(int channel, int y) const {
    const Size offset = channel * layout_.output_channel_stride + y * layout_.output_pitch;
    MAXMORPH_UNROLL for (const float* end : output_ends_) __builtin_prefetch(end + offset, 1);
    if (!tiles_->argmax_indices) return;
    const Size index_offset = channel * layout_.index_channel_stride + y * layout_.index_pitch;
    MAXMORPH_UNROLL for (const std::int32_t* end : index_ends_)
        __builtin_prefetch(end + index_offset, 1);
  }
  // Writes one output channel of the tiles that are not rejected, and overwrites both planes.
  void scatter_channel(int channel, Floats* maximum, Ints* argmax) const;

 private:
  Ints read_pixels(int channel, Complex* pixels) const;
  Ints find_windows_below(const Ints* magnitudes, Floats limit) const;
  void scatter_plane(const Floats* values, char* const* planes, Size pitch, bool is_index) const;
  MAXMORPH_INLINE Ints get_row_widths(int y) const { return widths_ & (y < heights_); }

  const PackedLayer& layer_;
  const float* channel_gains_;
  bool allows_normwise_error_;
  const TileLayout& layout_;
  const Tile* tiles_;
  int tile_count_, size_;
  // The last element of each tile's first row.
  const float* output_ends_[kLanes];
  const std::int32_t* index_ends_[kLanes];
  Ints* zero_windows_;  // -1 for each window of zeros; valid if has_zero_windows_
  bool has_zero_windows_ = false;
  std::uint32_t rejected_ = 0;
  Ints heights_{}, widths_{};  // of the input that each tile's windows cover
  // Magnitudes are the bits of absolute values, which keep their order, with NaN as the largest.
  // All but raw_peak_ are multiplied by the channel's gain, and maximised over the channels.
  Ints raw_peak_{}, peak_{};
  // Every window contains one point of a lattice whose steps are the window's sides.
  static constexpr int kMaxLatticePoints = 64;
  int lattice_point_count_;
  Ints lattice_[kMaxLatticePoints];
};

}  // namespace maxmorph::MAXMORPH_ISA
