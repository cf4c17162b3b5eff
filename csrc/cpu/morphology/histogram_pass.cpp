// Rank filters of 8-bit pixels in a box, at a cost independent of its height and width: Simon
// Perreault and Patrick Hébert, "Median Filtering in Constant Time".
#include <cmath>

#include "cpu/morphology/rank_problem.h"
#include "cpu/runtime/thread_pool.h"

namespace maxmorph {
namespace {

// Long enough to amortise the halo, and short enough for the histograms to fit the second-level
// cache.
Size choose_tile_length(const TileAxis& axis) {
  return Split::make_even(axis.length, std::clamp<Size>(4 * axis.get_halo(), 256, 2048)).step;
}

Size get_count_bytes(const RankProblem& problem) {
  return problem.window_pixels <= UINT16_MAX ? 2 : 4;
}

Size count_planes(const RankProblem& problem) {
  return problem.window_pixels /
         (problem.layout.rows().offsets.size() * problem.layout.columns().offsets.size());
}

class HistogramPass final : public Pass {
 public:
  explicit HistogramPass(RankProblem& problem)
      : Pass(problem.layout),
        select_(problem.kernels.morphology->select_by_histogram),
        rank_(problem.rank),
        count_bytes_(get_count_bytes(problem)),
        sign_mask_(problem.dtype == DType::I8 ? 0x80 : 0) {
    cycles_per_byte_ = estimate_histogram_cycles(problem);
    std::vector<TileAxis>& axes = problem.layout.axes;
    for (std::size_t i = 0; i < axes.size(); ++i) {
      axes[i].tile_length = i + 2 < axes.size() ? 1 : choose_tile_length(axes[i]);
    }
    // Two tiles at least, for two threads.
    TileAxis& columns = axes.back();
    if (problem.layout.count_tiles({0, axes[TileLayout::kSliceAxis].length}) == 1 &&
        columns.length > 4 * columns.get_halo()) {
      columns.tile_length = divide_up(columns.length, 2);
    }
    buffer_bytes_ = problem.layout.assign_buffer_strides();
    layout_ = problem.layout;
    scratch_bytes_ = buffer_bytes_ + (columns.tile_length + columns.get_halo() + 2) *
                                         HistogramArgs::kColumnCounts * count_bytes_;
    const std::vector<Size> strides = layout_.get_buffer_strides();
    const Size plane_pixels = problem.window_pixels / count_planes(problem);
    for (Size index = 0; index < problem.window_pixels; index += plane_pixels) {
      plane_offsets_.push_back(get_window_offset(layout_, index, strides));
    }
  }

 private:
  bool filter_tile(TileLoader& loader, char* result) const override {
    char* const buffer = loader.get_scratch();
    loader.load_tile(buffer);
    const TileAxis &rows = layout_.rows(), &columns = layout_.columns();
    const std::size_t row_axis = layout_.axes.size() - 2;
    for (Size channel = 0; channel < columns.stride; ++channel) {
      check_interrupt();
      const RankTile tile{buffer + channel,
                          result + channel,
                          rows.buffer_stride,
                          rows.stride,
                          loader.get_tile_length(row_axis),
                          loader.get_tile_length(row_axis + 1) * columns.stride,
                          columns.stride};
      select_({tile, plane_offsets_.data(), std::ssize(plane_offsets_), rows.offsets.size(),
               columns.offsets.size(), rank_, count_bytes_, sign_mask_, buffer + buffer_bytes_});
    }
    return false;
  }

  void (*select_)(const HistogramArgs&);
  Size rank_, count_bytes_, buffer_bytes_;
  std::uint8_t sign_mask_;
  std::vector<Size> plane_offsets_;
};

}  // namespace

double estimate_histogram_cycles(const RankProblem& problem) {
  if (problem.layout.item_size > 1 || !problem.is_box) return INFINITY;
  const TileAxis &rows = problem.layout.rows(), &columns = problem.layout.columns();
  const double height = choose_tile_length(rows), width = choose_tile_length(columns);
  // Bounds a tile's time between interrupt checks, and the histograms' memory.
  if (rows.get_halo() > 4096 || columns.get_halo() > 4096) return INFINITY;
  const double updates = count_planes(problem) * (1 + rows.get_halo() / (2 * height));
  const double cycles = 22 + (9 * updates + 17 / height) * (1 + columns.get_halo() / width);
  return cycles * get_count_bytes(problem) /
         (problem.kernels.morphology->vector_bytes < 32 ? 1.25 : 2);
}

std::unique_ptr<const Pass> make_histogram_pass(RankProblem& problem) {
  return std::make_unique<HistogramPass>(problem);
}

}  // namespace maxmorph
