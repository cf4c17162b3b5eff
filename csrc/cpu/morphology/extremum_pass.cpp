#include "cpu/morphology/extremum_pass.h"

#include <cmath>
#include <cstring>

#include "cpu/morphology/window_mask.h"
#include "cpu/runtime/thread_pool.h"

namespace maxmorph {
namespace {

// Buffers target the first-level cache while halos stay cheap, and else the second.
constexpr Size kL1BufferBytes = 20 << 10, kL2BufferBytes = 640 << 10;
// In reads: a table is also written, and covers the halo too.
constexpr Size kTableOverhead = 3;
// For each 32 bytes, through the buffer to the result.
constexpr Size kCopyCycles = 8;
constexpr Size kBytesPerInterruptCheck = 1 << 28;
// Up to this size of its bounding box, an element's runs are found anew along the columns.
constexpr Size kMaxMaskPixels = 1 << 12;

// Calls visit(start) for the fewest segments that cover [0, length), overlapping if they must.
template <class Visit>
void for_each_segment(Size length, Size segment_length, Visit visit) {
  for (Size start = 0; start < length; start += segment_length) {
    visit(std::min(start, length - segment_length));
  }
}

// In the padded buffer an offset is a single number. The rows of a box are merged during the
// load. A long run takes few reads, in one of two ways: from tables of the buffer's running extrema
// (Urbach and Wilkinson), or by shifts in registers, each of which lengthens all the runs that have
// been read so far.
class ExtremumPass final : public Pass {
 public:
  // `boxes` are the stage's runs, or a box with offsets on the rows and columns or on one axis.
  ExtremumPass(const ExtremumKernels& kernels, Size vector_bytes, const Volume& image,
               const Stage& stage, std::span<const Span> boxes);

 private:
  // Running extrema over `length` pixels, from `tap_count` reads of the previous table.
  struct Table {
    Size length, first_tap = 0, tap_count = 0, scratch_offset = 0;
  };

  struct Run {
    Size start, length;  // the start is a flat index in the bounding box
  };

  // Also sets `run_axis_`.
  std::vector<Run> list_runs(std::span<const Span> boxes, std::size_t ndim, bool is_flat);
  // Returns the number of reads for each pixel.
  Size choose_tables(std::span<const Run> runs, bool is_flat);
  // Returns the length of a run after each shift, from none on; empty if tables are cheaper.
  std::vector<Size> choose_shifts(std::span<const Run> runs, Size table_reads,
                                  Size vector_bytes) const;
  void choose_tile();
  void assign_table_offsets(std::span<const Run> runs);
  void assign_shift_offsets(std::span<const Run> runs, std::span<const Size> lengths);
  void prepare_addends(DType dtype, const Stage& stage);

  bool filter_tile(TileLoader& loader, char* result) const override;
  void fill_tables(const TileLoader& loader, bool may_contain_nan) const;

  ExtremumKernels kernels_;
  bool is_box_, may_create_nan_ = false;
  std::size_t run_axis_;
  std::vector<Table> tables_;
  std::vector<Size> offsets_;  // the `tap_count_` of the result, then those of the tables
  std::vector<GatherArgs::Shift> shifts_;
  std::vector<char> addends_;
  Size tap_count_ = 0;
};

ExtremumPass::ExtremumPass(const ExtremumKernels& kernels, Size vector_bytes, const Volume& image,
                           const Stage& stage, std::span<const Span> boxes)
    : Pass({image, stage, boxes, kernels.slide}),
      kernels_(kernels),
      is_box_(boxes.size() == image.shape.size() && stage.heights.empty()) {
  layout_.key_mask = kernels.key_mask;
  if (is_box_) {
    layout_.merged_rows = layout_.rows().offsets.size();
    // Van Herk's three comparisons a pixel against sharing rows among outputs. Narrow vectors
    // return to each cache line, which is evicted by then if many rows map to one cache set.
    const Size max_shared_rows =
        vector_bytes >= kCacheLineBytes || layout_.rows().stride % 2048 ? 20 : 6;
    layout_.uses_van_herk = layout_.merged_rows > max_shared_rows;
  }
  const bool is_flat = stage.heights.empty();
  const std::vector<Run> runs = list_runs(boxes, image.shape.size(), is_flat);
  const Size table_reads = choose_tables(runs, is_flat);
  std::vector<Size> lengths;
  if (is_flat && run_axis_ + 1 == layout_.axes.size()) {
    lengths = choose_shifts(runs, table_reads, vector_bytes);
  }
  if (!lengths.empty()) tables_.resize(1);
  choose_tile();
  // The margin is for aligning the buffer, and for reading whole blocks at its end.
  scratch_bytes_ = layout_.assign_buffer_strides() + kGatherBlockBytes + 4 * kCacheLineBytes;
  lengths.empty() ? assign_table_offsets(runs) : assign_shift_offsets(runs, lengths);
  prepare_addends(image.dtype, stage);
  const Size merge_reads = std::min<Size>(layout_.merged_rows, 6);
  cycles_per_byte_ = (offsets_.size() + shifts_.size() + merge_reads + kCopyCycles) / 32.0;
}

std::vector<ExtremumPass::Run> ExtremumPass::list_runs(std::span<const Span> boxes,
                                                       std::size_t ndim, bool is_flat) {
  const std::vector<TileAxis>& axes = layout_.axes;
  const std::size_t column_axis = run_axis_ = axes.size() - 1;
  if (is_box_) return {{0, layout_.columns().offsets.size()}};
  for (std::size_t i = 0; i < boxes.size(); ++i) {
    if (boxes[i].size() > 1) run_axis_ = i % ndim + TileLayout::kSliceAxis;
  }
  std::vector<Run> runs;
  Size box_pixels = 1;
  for (const TileAxis& axis : axes) box_pixels *= axis.offsets.size();
  // The runs lie along another axis if the array's axes were permuted.
  if (is_flat && run_axis_ != column_axis && box_pixels <= kMaxMaskPixels) {
    const WindowRuns found = WindowMask(layout_, boxes, ndim).find_runs(column_axis);
    if (found.runs.size() <= 2 * boxes.size() / ndim && layout_.columns().get_halo() > 0) {
      run_axis_ = column_axis;
      for (const auto& [line, positions] : found.runs) {
        runs.push_back({found.line_starts[line] + positions.begin, positions.size()});
      }
      return runs;
    }
  }
  for (std::size_t first = 0; first < boxes.size(); first += ndim) {
    const Span* box = &boxes[first];
    Size start = 0;
    for (std::size_t i = TileLayout::kSliceAxis; i < axes.size(); ++i) {
      start = start * axes[i].offsets.size() + box[i - TileLayout::kSliceAxis].begin -
              axes[i].offsets.begin;
    }
    runs.push_back({start, box[run_axis_ - TileLayout::kSliceAxis].size()});
  }
  return runs;
}

// Tries lengths that grow by each small factor, up to each limit, for the fewest reads.
Size ExtremumPass::choose_tables(std::span<const Run> runs, bool is_flat) {
  const Size max_length = std::ranges::max(runs, {}, &Run::length).length;
  Size direct_reads = 0;
  for (const Run& run : runs) direct_reads += run.length;
  Size min_reads = direct_reads, best_factor = 2, best_limit = 1;
  for (Size factor = 2; factor <= 5 && is_flat; ++factor) {
    Size reads = direct_reads;
    for (Size length = factor; length <= max_length; length *= factor) {
      reads += factor + kTableOverhead;
      for (const Run& run : runs) {
        if (run.length < length) continue;
        reads += divide_up(run.length, length) - divide_up(run.length, length / factor);
      }
      if (reads < min_reads) min_reads = reads, best_factor = factor, best_limit = length;
    }
  }
  for (Size length = 1; length <= best_limit; length *= best_factor) tables_.push_back({length});
  return min_reads;
}

// Dynamic programming over the lengths. A run is read in segments of the greatest length that it
// reaches. Without a shift by one pixel, shifts are even and a segment takes two adjacent taps.
std::vector<Size> ExtremumPass::choose_shifts(std::span<const Run> runs, Size table_reads,
                                              Size vector_bytes) const {
  const Size pixel_bytes = layout_.columns().stride;
  const auto is_supported = [&](Size pixels) {
    const Size bytes = pixels * pixel_bytes;
    return bytes <= 64 && kernels_.supported_shifts >> (bytes - 1) & 1;
  };
  const Size base = is_supported(1) ? 1 : 2;
  if (!is_supported(base)) return {};
  const Size max_length =
      std::min(base + vector_bytes / pixel_bytes, std::ranges::max(runs, {}, &Run::length).length);
  // The reads of the runs with lengths in `range`, in segments of `length`.
  const auto count_reads = [&](Size length, Span range) {
    Size reads = 0;
    for (const Run& run : runs) {
      if (!range.contains(run.length)) continue;
      reads += run.length / length * base + std::min(run.length % length, base);
    }
    return reads;
  };
  // In reads. Narrow vectors take two shuffles, and less often cross a cache line.
  const double shift_cost = vector_bytes < kCacheLineBytes ? 1.2 : 0.6;
  // A block reads one vector more than it writes.
  const double overhead = layout_.columns().length * pixel_bytes < 4 * vector_bytes ? 1.5 : 1.125;
  struct State {
    double cost;  // of the shifts to this length, and of the shorter runs
    Size previous;
  };
  std::vector<State> states(std::max(max_length, base) + 1, {INFINITY, 0});
  states[base].cost = count_reads(base, {0, base});
  double min_cost = table_reads / overhead;
  Size best_length = 0;
  for (Size length = base; length <= max_length; length += base) {
    const double cost = states[length].cost + count_reads(length, {length, PTRDIFF_MAX});
    if (length > base && cost < min_cost) min_cost = cost, best_length = length;
    for (Size next = length + base; next <= std::min(2 * length, max_length); next += base) {
      if (!is_supported(next - length)) continue;
      const double next_cost =
          states[length].cost + shift_cost + count_reads(length, {length, next});
      if (next_cost < states[next].cost) states[next] = {next_cost, length};
    }
  }
  std::vector<Size> lengths;
  for (Size length = best_length; length > 0; length = states[length].previous) {
    lengths.insert(lengths.begin(), length);
  }
  return lengths;
}

// Halves the side that is longest relative to its halo, until the buffers fit a cache.
void ExtremumPass::choose_tile() {
  std::vector<TileAxis>& axes = layout_.axes;
  const Size pixel_bytes = layout_.columns().stride, buffer_count = is_box_ ? 1 : tables_.size();
  Size rows_read = 1;
  for (std::size_t i = 0; !is_box_ && i + 1 < axes.size(); ++i) rows_read *= axes[i].offsets.size();
  // The cost of a tile boundary across an axis, in pixels. Long rows suit hardware prefetching, as
  // long as those that one output reads fit the first-level cache.
  const double row_bytes = rows_read <= 12 ? 4096 : 192;
  const auto get_boundary_cost = [&](std::size_t i) -> double {
    const double halo = axes[i].get_halo();
    if (i + 1 == axes.size()) return halo + row_bytes / pixel_bytes;
    if (i + 2 == axes.size()) return is_box_ ? std::max(halo / 2, 1.0) : halo + 1;
    return halo + 1.0 / 16;
  };
  for (;;) {
    double bytes = pixel_bytes, max_ratio = 0;
    TileAxis* longest = nullptr;
    for (std::size_t i = 0; i < axes.size(); ++i) {
      bytes *= layout_.get_buffer_length(i);
      const double ratio = axes[i].tile_length / get_boundary_cost(i);
      if (axes[i].tile_length > 1 && ratio > max_ratio) max_ratio = ratio, longest = &axes[i];
    }
    // The larger the buffers, the larger the fraction of halo that is accepted.
    const double total = bytes * buffer_count;
    const double min_ratio = total > 6 * kL2BufferBytes ? 0.75 : total > kL2BufferBytes ? 1.5 : 8;
    if (bytes <= kL1BufferBytes || max_ratio < min_ratio) break;
    const Size half = divide_up(longest->tile_length, 2);
    const Size alignment = longest == &axes.back()    ? divide_up(kGatherBlockBytes, pixel_bytes)
                           : layout_.merged_rows >= 8 ? 8
                                                      : 4;
    longest->tile_length = half > alignment ? round_up(half, alignment) : half;
  }
}

void ExtremumPass::assign_shift_offsets(std::span<const Run> runs, std::span<const Size> lengths) {
  const std::vector<Size> strides = layout_.get_buffer_strides();
  for (std::size_t level = lengths.size(); level-- > 0;) {
    const Span range{level > 0 ? lengths[level] : 0,
                     level + 1 < lengths.size() ? lengths[level + 1] : PTRDIFF_MAX};
    for (const Run& run : runs) {
      if (!range.contains(run.length)) continue;
      const Size start = get_window_offset(layout_, run.start, strides);
      const Size segment_length = std::min(lengths[level], run.length);
      Size next = 0;
      for_each_segment(run.length, segment_length, [&](Size first) {
        for (next = std::max(next, first); next < first + std::min(lengths[0], segment_length);
             ++next) {
          offsets_.push_back(start + next * strides.back());
        }
      });
    }
    if (level == 0) break;
    shifts_.push_back(
        {std::ssize(offsets_), (lengths[level] - lengths[level - 1]) * strides.back()});
  }
  tap_count_ = offsets_.size();
}

void ExtremumPass::assign_table_offsets(std::span<const Run> runs) {
  const auto find_table = [&](Size length) -> const Table& {
    return *std::find_if(tables_.rbegin(), tables_.rend(),
                         [&](const Table& table) { return table.length <= length; });
  };
  const Size spacing = scratch_bytes_;
  for (std::size_t i = 1; i < tables_.size(); ++i) {
    // A table that no run reads is overwritten by the next.
    const bool is_previous_read = std::ranges::any_of(
        runs, [&](const Run& run) { return &find_table(run.length) == &tables_[i - 1]; });
    tables_[i].scratch_offset = tables_[i - 1].scratch_offset + (is_previous_read ? spacing : 0);
  }
  scratch_bytes_ = tables_.back().scratch_offset + spacing;

  const std::vector<Size> strides = layout_.get_buffer_strides();
  const Size step = strides[run_axis_];
  for (const Run& run : runs) {
    const Table& table = find_table(run.length);
    const Size start = table.scratch_offset + get_window_offset(layout_, run.start, strides);
    for_each_segment(run.length, table.length,
                     [&](Size x) { offsets_.push_back(start + x * step); });
  }
  tap_count_ = offsets_.size();
  for (std::size_t i = 1; i < tables_.size(); ++i) {
    tables_[i].first_tap = offsets_.size();
    for_each_segment(tables_[i].length, tables_[i - 1].length,
                     [&](Size x) { offsets_.push_back(x * step); });
    tables_[i].tap_count = offsets_.size() - tables_[i].first_tap;
  }
}

void ExtremumPass::prepare_addends(DType dtype, const Stage& stage) {
  dispatch_pixel_type(dtype, [&]<class T>(T) {
    addends_.resize(stage.heights.size() * sizeof(SaturatingAddend<T>));
    const T max_value = dtype == DType::Bool ? 1 : std::numeric_limits<T>::max();
    for (std::size_t i = 0; i < stage.heights.size(); ++i) {
      SaturatingAddend<T> addend = make_saturating_addend(stage.heights[i], max_value);
      if constexpr (std::is_integral_v<T>) {
        addend.lowest ^= kernels_.key_mask;
        addend.highest ^= kernels_.key_mask;
        if (stage.erode) {  // the keys' order is reversed
          addend = {T(-std::make_unsigned_t<T>(addend.addend)), addend.highest, addend.lowest};
        }
      }
      may_create_nan_ |= !std::isfinite(addend.addend);
      std::memcpy(&addends_[i * sizeof addend], &addend, sizeof addend);
    }
  });
}

bool ExtremumPass::filter_tile(TileLoader& loader, char* result) const {
  if (is_box_ && !has_nonzero_offset(layout_.columns().offsets)) {
    return loader.load_into_result(result);
  }
  char* const buffer = loader.get_scratch() + loader.get_alignment_offset();
  const bool has_nan = loader.load_tile(buffer), may_contain_nan = has_nan || may_create_nan_;
  if (tables_.size() > 1) fill_tables(loader, may_contain_nan);

  const std::size_t column_axis = layout_.axes.size() - 1;
  const Size row_count = loader.get_tile_length(column_axis - 1);
  const Size row_bytes = loader.get_tile_length(column_axis) * layout_.columns().stride;
  const Size source_pitch = layout_.rows().buffer_stride, result_pitch = layout_.rows().stride;
  // With very many taps, one tile takes seconds.
  const Size step = row_count * row_bytes * tap_count_ > kBytesPerInterruptCheck ? 1 : row_count;
  loader.for_each_plane(column_axis - 1, buffer, result, [&](const char* source, char* target) {
    for (Size y = 0; y < row_count; y += step) {
      if (step < row_count) check_interrupt();
      kernels_.gather({source + y * source_pitch, offsets_.data(),
                       addends_.empty() ? nullptr : addends_.data(), tap_count_,
                       target + y * result_pitch, source_pitch, result_pitch, step, row_bytes,
                       may_contain_nan, kernels_.key_mask, shifts_.data(), std::ssize(shifts_),
                       layout_.get_prefetch_distance(result_pitch)});
    }
  });
  return has_nan;
}

// The buffer is one long row here; extrema that span two of its rows are never read.
void ExtremumPass::fill_tables(const TileLoader& loader, bool may_contain_nan) const {
  Size bytes = layout_.rows().buffer_stride;
  for (std::size_t axis = 0; axis + 1 < layout_.axes.size(); ++axis) {
    const Size unused = layout_.axes[axis].tile_length - loader.get_tile_length(axis);
    bytes += (layout_.get_buffer_length(axis) - unused - 1) * layout_.axes[axis].buffer_stride;
  }
  char* const scratch = loader.get_scratch();
  for (std::size_t i = 1; i < tables_.size(); ++i) {
    const Table& table = tables_[i];
    const Size* offsets = &offsets_[table.first_tap];
    bytes -= offsets[table.tap_count - 1];
    kernels_.gather({scratch + tables_[i - 1].scratch_offset, offsets, nullptr, table.tap_count,
                     scratch + table.scratch_offset, 0, 0, 1,
                     round_up(bytes + kCacheLineBytes, kGatherBlockBytes), may_contain_nan});
  }
}

}  // namespace

void plan_extremum_passes(const MorphologyKernels& kernels, const Volume& image, const Stage& stage,
                          Passes& passes) {
  const auto add_pass = [&](std::span<const Span> boxes) {
    passes.push_back(
        std::make_unique<ExtremumPass>(kernels.get_extremum_kernels(image.dtype, stage.erode),
                                       kernels.vector_bytes, image, stage, boxes));
  };
  const std::size_t ndim = image.shape.size();
  if (stage.boxes.size() > ndim || !stage.heights.empty()) return add_pass(stage.boxes);
  // A box's columns and rows share a pass, and each other axis has its own.
  std::vector<Span> remaining = stage.boxes;
  const std::size_t column_axis = find_column_axis(image.shape, remaining);
  for (std::size_t axis = 0; axis + 1 < column_axis; ++axis) {
    if (!has_nonzero_offset(remaining[axis]) ||
        std::ranges::count_if(remaining, has_nonzero_offset) == 1) {
      continue;
    }
    std::vector<Span> line(ndim, Span{0, 1});
    std::swap(line[axis], remaining[axis]);
    add_pass(line);
  }
  add_pass(remaining);
}

}  // namespace maxmorph
