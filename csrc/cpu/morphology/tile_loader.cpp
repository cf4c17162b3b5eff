#include "cpu/morphology/tile_loader.h"

#include <cmath>
#include <cstring>

namespace maxmorph {
namespace {

// Trailing axes without offsets count as one pixel up to this many items.
constexpr Size kMaxChannels = 64;
// A tile's short rows defeat hardware prefetching once an image exceeds the caches.
constexpr Size kLargeImageBytes = 6 << 20, kLongRowBytes = 4096, kPrefetchedRows = 8;

// Calls body(bytes), with a compile-time constant for the common sizes of a pixel.
template <class Body>
void dispatch_size(Size bytes, Body body) {
  if (bytes == 1) return body(std::integral_constant<Size, 1>{});
  if (bytes == 2) return body(std::integral_constant<Size, 2>{});
  if (bytes == 3) return body(std::integral_constant<Size, 3>{});
  if (bytes == 4) return body(std::integral_constant<Size, 4>{});
  if (bytes == 8) return body(std::integral_constant<Size, 8>{});
  body(bytes);
}

// The index, relative to `available`, that supplies the value at `position`; -1 for the constant.
Size map_position(Size position, Span available, Border border, Size length) {
  if (available.contains(position)) return position - available.begin;
  const Size index = border.map_index(position, length);
  return index < 0 ? -1 : index - available.begin;
}

void fill_columns(char* target, Size pitch, Size row_count, const char* constant_row, Size size) {
  dispatch_size(size, [=](auto bytes) {
    for (Size y = 0; y < row_count; ++y) std::memcpy(target + y * pitch, constant_row, bytes);
  });
}

}  // namespace

std::size_t find_column_axis(std::span<const Size> shape, std::span<const Span> offsets) {
  std::size_t axis = shape.size() - 1;
  for (Size channels = 1; axis > 0 && !has_nonzero_offset(offsets[axis]); --axis) {
    if ((channels *= shape[axis]) > kMaxChannels) break;
  }
  return axis;
}

TileLayout::TileLayout(const Volume& image, const Stage& stage, std::span<const Span> boxes,
                       bool (*slide)(const SlideArgs&))
    : border{stage.mode, 0},
      constant(stage.constant),
      item_size(get_item_size(image.dtype)),
      slide(slide) {
  dispatch_pixel_type(image.dtype, [&](auto pixel) {
    std::memcpy(&pixel, constant, sizeof pixel);
    is_constant_nan = std::isnan(pixel);
  });
  const std::size_t ndim = image.shape.size();
  std::vector<Span> bounds(boxes.begin(), boxes.begin() + ndim);
  for (std::size_t i = ndim; i < boxes.size(); ++i) {
    bounds[i % ndim] = get_hull(bounds[i % ndim], boxes[i]);
  }
  axes.resize(ndim + 1, {1, 0, {0, 1}, 1});
  Size stride = item_size;
  for (std::size_t axis = ndim; axis-- > 0; stride *= image.shape[axis]) {
    axes[axis + 1] = {image.shape[axis], stride, bounds[axis], image.shape[axis]};
  }
  std::size_t last = 1 + find_column_axis(image.shape, bounds);
  if (!has_nonzero_offset(axes[last].offsets)) {
    // All axes after the last one with offsets form one long row.
    while (last > kSliceAxis + 1 && !has_nonzero_offset(axes[last - 1].offsets)) --last;
    if (last > kSliceAxis) {
      const Size length = axes[last - 1].stride / item_size;
      axes[last] = {length, item_size, {0, 1}, length};
    }
  }
  axes.resize(last + 1);
}

Size TileLayout::get_buffer_length(std::size_t axis) const {
  const Size merged = axis + 2 == axes.size() ? merged_rows - 1 : 0;
  return axes[axis].tile_length + axes[axis].get_halo() - merged;
}

Size TileLayout::assign_buffer_strides() {
  Size bytes = columns().stride;
  for (std::size_t axis = axes.size(); axis-- > 0;) {
    axes[axis].buffer_stride = bytes;
    bytes *= get_buffer_length(axis);
    // An odd number of cache lines in a row spreads a column over all cache sets.
    if (axis + 1 == axes.size()) bytes = (divide_up(bytes, kCacheLineBytes) | 1) * kCacheLineBytes;
  }
  return bytes;
}

std::vector<Size> TileLayout::get_buffer_strides() const {
  std::vector<Size> strides(axes.size());
  std::ranges::transform(axes, strides.begin(), &TileAxis::buffer_stride);
  return strides;
}

Split TileLayout::split_axis(std::size_t axis, Span slices) const {
  return {axis == kSliceAxis ? slices.size() : axes[axis].length, axes[axis].tile_length};
}

Size TileLayout::count_tiles(Span slices) const {
  Size count = 1;
  for (std::size_t axis = 0; axis < axes.size(); ++axis) count *= split_axis(axis, slices).count();
  return count;
}

Span TileLayout::get_source_slices(Span slices) const {
  const TileAxis& axis = axes[kSliceAxis];
  const Span covered{slices.begin + axis.offsets.begin, slices.end + axis.offsets.end - 1};
  if (border.mode == Mode::Wrap) return get_hull(slices, covered);
  Span required = slices;
  const Span inside = clip_span(covered, axis.length);
  if (inside.size() > 0) required = get_hull(required, inside);
  for_each_outside(covered, inside, [&](Size position) {
    const Size index = border.map_index(position, axis.length);
    if (index >= 0) required = get_hull(required, {index, index + 1});
  });
  return required;
}

bool TileLayout::can_read(const Volume& view) const {
  Size stride = item_size;
  for (std::size_t axis = view.shape.size(); axis-- > axes.size() - 1 - kSliceAxis;) {
    if (view.shape[axis] > 1 && view.strides[axis] != stride) return false;
    stride *= view.shape[axis];
  }
  return true;
}

bool TileLayout::is_large() const {
  return axes[kSliceAxis].length * axes[kSliceAxis].stride > kLargeImageBytes;
}

Size TileLayout::get_prefetch_distance(Size row_stride) const {
  const bool has_short_rows =
      columns().tile_length < columns().length && rows().buffer_stride < kLongRowBytes;
  return is_large() && has_short_rows ? kPrefetchedRows * row_stride : 0;
}

TileLoader::TileLoader(const TileLayout& layout, Band source, Band result, Size scratch_bytes)
    : layout_(layout),
      axes_(layout.axes),
      row_axis_(axes_.size() - 2),
      pitch_(layout.rows().buffer_stride),
      pixel_bytes_(layout.columns().stride),
      source_(source),
      result_(result),
      memory_(round_up(scratch_bytes, kCacheLineBytes) + 3 * pitch_ + axes_.size() * sizeof(Span) +
              (layout.rows().tile_length + layout.rows().get_halo()) * sizeof(char*)),
      scratch_row_(memory_.as<char>() + round_up(scratch_bytes, kCacheLineBytes)),
      constant_row_(scratch_row_ + pitch_),
      constant_key_row_(constant_row_ + pitch_),
      source_rows_(
          reinterpret_cast<const char**>(constant_key_row_ + pitch_ + axes_.size() * sizeof(Span))),
      tile_(reinterpret_cast<Span*>(constant_key_row_ + pitch_), axes_.size()) {
  if (layout.border.mode != Mode::Constant) return;
  std::uint64_t pixels;
  for (std::size_t i = 0; i < sizeof pixels; ++i) {
    reinterpret_cast<char*>(&pixels)[i] = layout.constant[i & (layout.item_size - 1)];
  }
  const Size word_count = pitch_ / sizeof pixels;
  std::fill_n(reinterpret_cast<std::uint64_t*>(constant_row_), word_count, pixels);
  std::fill_n(reinterpret_cast<std::uint64_t*>(constant_key_row_), word_count,
              pixels ^ layout.key_mask);
}

char* TileLoader::select_tile(Size index) {
  Size offset = -result_.slices.begin * axes_[TileLayout::kSliceAxis].stride;
  for (std::size_t axis = axes_.size(); axis-- > 0;) {
    const Split split = layout_.split_axis(axis, result_.slices);
    const Span span = split[index % split.count()];
    const Size first = axis == TileLayout::kSliceAxis ? result_.slices.begin : 0;
    tile_[axis] = {first + span.begin, first + span.end};
    offset += tile_[axis].begin * axes_[axis].stride;
    index /= split.count();
  }
  const Span outputs = tile_.back(), offsets = layout_.columns().offsets;
  const Span columns{outputs.begin + offsets.begin, outputs.end + offsets.end - 1};
  if (columns.begin != columns_.begin || columns.end != columns_.end) map_columns(columns);
  return result_.data + offset;
}

Size TileLoader::get_alignment_offset() const {
  return -(inside_columns_.begin - columns_.begin) * pixel_bytes_ & (kCacheLineBytes - 1);
}

NextRows TileLoader::get_next_rows() const {
  if (!layout_.is_large()) return {};
  const Size pitch = get_source_stride(row_axis_);
  const char* last_row = source_rows_[tile_[row_axis_].size() + layout_.rows().get_halo() - 1];
  return {reinterpret_cast<std::uintptr_t>(last_row) + pitch, pitch};
}

Size TileLoader::get_source_stride(std::size_t axis) const {
  return source_.strides && axis >= TileLayout::kSliceAxis
             ? source_.strides[axis - TileLayout::kSliceAxis]
             : axes_[axis].stride;
}

// The positions along an axis that the source contains.
Span TileLoader::get_source_span(std::size_t axis) const {
  return axis == TileLayout::kSliceAxis ? source_.slices : Span{0, axes_[axis].length};
}

void TileLoader::map_columns(Span columns) {
  const Span available = get_source_span(row_axis_ + 1);
  const Span inside =
      clip_span({columns.begin - available.begin, columns.end - available.begin}, available.size());
  columns_ = columns;
  inside_columns_ = {inside.begin + available.begin, inside.end + available.begin};
  copies_.clear();
  fetches_.clear();
  if (layout_.border.mode == Mode::Constant) return;
  copies_.reserve(columns.size() - inside_columns_.size());
  for_each_outside(columns, inside_columns_, [&](Size x) {
    const Size source = layout_.border.map_index(x, layout_.columns().length);
    const Size target = (x - columns.begin) * pixel_bytes_;
    if (inside_columns_.contains(source)) {
      copies_.push_back({target, (source - columns.begin) * pixel_bytes_});
    } else if (!fetches_.empty() && fetches_.back().source.end == source &&
               fetches_.back().target + fetches_.back().source.size() * pixel_bytes_ == target) {
      ++fetches_.back().source.end;
    } else {
      fetches_.push_back({target, {source, source + 1}});
    }
  });
}

// `offset` is the position in the source, in bytes, on the axes before `axis`.
bool TileLoader::load_axis(std::size_t axis, Size offset, bool is_outside, char* target,
                           bool is_result) {
  const TileAxis& current = axes_[axis];
  const Size first = tile_[axis].begin + current.offsets.begin;
  const Size count = tile_[axis].size() + current.get_halo();
  const Size target_stride = is_result ? current.stride : current.buffer_stride;
  const Size source_stride = get_source_stride(axis);
  const Span available = get_source_span(axis);
  const Border border = layout_.border;
  bool has_nan = false;
  if (axis < row_axis_) {
    for (Size i = 0; i < count; ++i) {
      const Size index = map_position(first + i, available, border, current.length);
      has_nan |= load_axis(axis + 1, offset + index * source_stride, is_outside || index < 0,
                           target + i * target_stride, is_result);
    }
    return has_nan;
  }
  const Size row_count = count - layout_.merged_rows + 1;
  offset -= get_source_span(row_axis_ + 1).begin * pixel_bytes_;
  const auto load_columns = [&](Span columns, char* first_target) {
    if (columns.size() == 0) return;
    const Size start = offset + columns.begin * pixel_bytes_, length = current.length;
    const char *const data = source_.data, *const constant_row = constant_row_;
    const char** const rows = source_rows_;
    for (Size i = 0; i < count; ++i) {
      const Size y = map_position(first + i, available, border, length);
      rows[i] = is_outside || y < 0 ? constant_row : data + (start + y * source_stride);
    }
    has_nan |= layout_.slide({rows, layout_.merged_rows, first_target, target_stride, row_count,
                              columns.size() * pixel_bytes_, scratch_row_, layout_.uses_van_herk,
                              layout_.get_prefetch_distance(source_stride), layout_.key_mask,
                              is_result ? layout_.key_mask : 0});
  };
  for (const ColumnFetch& fetch : fetches_) load_columns(fetch.source, target + fetch.target);
  load_columns(inside_columns_, target + (inside_columns_.begin - columns_.begin) * pixel_bytes_);
  if (inside_columns_.size() < columns_.size()) pad_rows(target, row_count);
  return has_nan;
}

void TileLoader::pad_rows(char* first_row, Size row_count) const {
  const Size pitch = pitch_;
  if (layout_.border.mode == Mode::Constant) {
    const Size left = (inside_columns_.begin - columns_.begin) * pixel_bytes_;
    const Size right = (columns_.end - inside_columns_.end) * pixel_bytes_;
    fill_columns(first_row, pitch, row_count, constant_key_row_, left);
    fill_columns(first_row + columns_.size() * pixel_bytes_ - right, pitch, row_count,
                 constant_key_row_, right);
    return;
  }
  dispatch_size(pixel_bytes_, [&](auto bytes) {
    constexpr Size kRowsInL1 = 32;
    for (Size y = 0; y < row_count; y += kRowsInL1) {
      char* const begin = first_row + y * pitch;
      char* const end = first_row + std::min(y + kRowsInL1, row_count) * pitch;
      for (const auto [target, source] : copies_) {
        for (char* row = begin; row != end; row += pitch) {
          std::memcpy(row + target, row + source, bytes);
        }
      }
    }
  });
}

}  // namespace maxmorph
