// The tiling of an N-dimensional image, and the copy of a tile with its halo to a padded buffer.
// Dilation, erosion and the rank filters all read their input this way.
#pragma once

#include <span>
#include <vector>

#include "core/morphology.h"
#include "cpu/morphology/params.h"
#include "cpu/runtime/scratch.h"

namespace maxmorph {

// Consecutive slices of an image along its first axis. Under Mode::Wrap they may extend beyond it.
struct Band {
  char* data;
  Span slices;
  // Null for C order. Only a source may have other strides: see TileLayout::can_read().
  const Size* strides = nullptr;
};

struct TileAxis {
  Size length, stride;
  Span offsets;  // of the element's bounding box
  Size tile_length = 0, buffer_stride = 0;

  Size get_halo() const { return offsets.size() - 1; }
};

// Returns the axis along which vectors lie, given the offsets on each. Short trailing axes without
// offsets, such as colour, become part of a pixel.
std::size_t find_column_axis(std::span<const Size> shape, std::span<const Span> offsets);

struct TileLayout {
  // Axis 0 has length 1, so that even a 1-D image has rows.
  static constexpr std::size_t kSliceAxis = 1;

  // `boxes` replace those of `stage`, which must outlive the layout. Each tile is the whole image
  // until the caller reduces `tile_length`.
  TileLayout(const Volume& image, const Stage& stage, std::span<const Span> boxes,
             bool (*slide)(const SlideArgs&));

  const TileAxis& rows() const { return axes[axes.size() - 2]; }
  const TileAxis& columns() const { return axes.back(); }
  Size get_buffer_length(std::size_t axis) const;
  // Sets each axis's `buffer_stride` from the tile lengths, and returns the buffer's size in bytes.
  Size assign_buffer_strides();
  std::vector<Size> get_buffer_strides() const;

  Split split_axis(std::size_t axis, Span slices) const;
  Size count_tiles(Span slices) const;
  // The slices of the source that these slices of the result depend on.
  Span get_source_slices(Span slices) const;
  // Whether `view`, of the planned shape, can be the source without a copy: its rows are dense.
  bool can_read(const Volume& view) const;
  // Whether the image is unlikely to stay in the caches.
  bool is_large() const;
  // The distance in bytes at which to prefetch rows, or 0 where the hardware suffices.
  Size get_prefetch_distance(Size row_stride) const;

  // The last axis holds the columns. Its stride is the size of a pixel with all its channels.
  std::vector<TileAxis> axes;
  Border border;
  const char* constant;
  bool is_constant_nan = false;
  Size item_size;
  // Copies rows, or writes the extremum of each `merged_rows` consecutive rows.
  bool (*slide)(const SlideArgs&);
  KeyMask key_mask = 0;  // turns pixels into the values of the buffer
  Size merged_rows = 1;
  bool uses_van_herk = false;
};

// One thread's state for loading tiles.
class TileLoader {
 public:
  // Also allocates `scratch_bytes` for the caller.
  TileLoader(const TileLayout& layout, Band source, Band result, Size scratch_bytes);

  // Aligned to a cache line.
  char* get_scratch() const { return memory_.as<char>(); }
  // Makes tile `index` current, and returns the address of its first pixel in the result.
  char* select_tile(Size index);
  Size get_tile_length(std::size_t axis) const { return tile_[axis].size(); }
  // The offset of a buffer, below kCacheLineBytes, that aligns the columns inside the image.
  Size get_alignment_offset() const;

  // Copies the current tile and its halo. Returns whether it may contain a NaN.
  bool load_tile(char* buffer) {
    return load_axis(0, 0, false, buffer, false) || layout_.is_constant_nan;
  }
  // The same with the result's strides, for a layout that has a halo only in its merged rows.
  bool load_into_result(char* result) { return load_axis(0, 0, false, result, true); }

  // The rows of the source below those that were loaded last. The pitch is 0 for a small image.
  NextRows get_next_rows() const;

  // Calls visit(buffer, result) for each plane of the tile that spans `plane_axis` and the columns.
  template <class Visit>
  void for_each_plane(std::size_t plane_axis, const char* buffer, char* result, Visit visit,
                      std::size_t axis = TileLayout::kSliceAxis) const {
    axis += axis == plane_axis;
    if (axis > row_axis_) return visit(buffer, result);
    for (Size i = 0; i < tile_[axis].size(); ++i) {
      for_each_plane(plane_axis, buffer + i * axes_[axis].buffer_stride,
                     result + i * axes_[axis].stride, visit, axis + 1);
    }
  }

 private:
  // Byte offsets in a buffer row: of a column outside the image, and of the column that it repeats.
  struct ColumnCopy {
    Size target, source;
  };
  // Columns of the image that lie outside the tile, and their byte offset in a buffer row.
  struct ColumnFetch {
    Size target;
    Span source;
  };

  Size get_source_stride(std::size_t axis) const;
  Span get_source_span(std::size_t axis) const;
  void map_columns(Span columns);
  bool load_axis(std::size_t axis, Size offset, bool is_outside, char* target, bool is_result);
  void pad_rows(char* first_row, Size row_count) const;

  const TileLayout& layout_;
  const std::vector<TileAxis>& axes_;
  const std::size_t row_axis_;
  const Size pitch_, pixel_bytes_;
  const Band source_, result_;
  const Scratch memory_;
  char *const scratch_row_, *const constant_row_, *const constant_key_row_;
  const char** const source_rows_;
  const std::span<Span> tile_;
  Span columns_{}, inside_columns_{};
  std::vector<ColumnCopy> copies_;
  std::vector<ColumnFetch> fetches_;
};

}  // namespace maxmorph
