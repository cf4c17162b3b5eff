// Rank filters by selection networks, with one window in each vector lane.
#include <bit>
#include <cmath>

#include "cpu/morphology/selection_network.h"
#include "cpu/runtime/thread_pool.h"

namespace maxmorph {
namespace {

// Keeps a network within 16-bit slots, and its construction within milliseconds.
constexpr Size kMaxWindowPixels = 2048;
constexpr Size kL1Bytes = 32 << 10, kL2BufferBytes = 128 << 10;
// The cycles of a compare-exchange of one vector, which its two stores bound, and of building one.
constexpr double kExchangeCycles = 2.2, kBuildCycles = 60;

class SquareMedianPass final : public Pass {
 public:
  explicit SquareMedianPass(RankProblem& problem)
      : Pass(problem.layout),
        kernel_(problem.kernels.morphology->get_square_median(
            problem.dtype, problem.layout.columns().offsets.size())) {
    cycles_per_byte_ = estimate_square_median_cycles(problem) / layout_.item_size;
    const std::size_t row_axis = layout_.axes.size() - 2;
    const Size row_bytes = layout_.columns().length * layout_.columns().stride;
    const Size max_rows = std::max<Size>(kL1Bytes / 2 / row_bytes, 16);
    problem.layout.axes[row_axis].tile_length =
        Split::make_even(layout_.rows().length, max_rows, 4).step;
    problem.limit_tile(kL1Bytes * 5 / 8, 8192, row_axis);
    layout_ = problem.layout;
    scratch_bytes_ = layout_.assign_buffer_strides();
    // The kernel reads whole groups of four rows, and whole vectors.
    scratch_bytes_ += 3 * layout_.rows().buffer_stride + 2 * kCacheLineBytes;
  }

 private:
  bool filter_tile(TileLoader& loader, char* result) const override {
    char* const buffer = loader.get_scratch() + loader.get_alignment_offset();
    const bool has_nan = loader.load_tile(buffer);
    const std::size_t row_axis = layout_.axes.size() - 2;
    const Size pixel_bytes = layout_.columns().stride;
    loader.for_each_plane(row_axis, buffer, result, [&](const char* source, char* target) {
      kernel_({source, target, layout_.rows().buffer_stride, layout_.rows().stride,
               loader.get_tile_length(row_axis), loader.get_tile_length(row_axis + 1) * pixel_bytes,
               pixel_bytes},
              loader.get_next_rows());
    });
    return has_nan;
  }

  MorphologyKernels::MedianKernel kernel_;
};

// Sharing gains little beyond twice the window's length, and the last group is computed whole.
Size choose_output_count(const RankProblem& problem, std::size_t axis) {
  const std::size_t length = problem.get_window_length(axis);
  const Size count =
      length == 1 ? 1 : std::min(std::bit_ceil(2 * length), std::bit_ceil(length + 16));
  const std::size_t image_length = problem.layout.axes[axis].length;
  return std::min<Size>(count, std::bit_ceil((image_length + 1) / 2));
}

// The cycles for one output, from a fit to the sizes of built networks. `lane_fraction` of the
// lanes hold a pixel.
double estimate_cycles(const RankProblem& problem, std::size_t axis, double lane_fraction) {
  if (problem.window_pixels > kMaxWindowPixels) return INFINITY;
  const double pixels = problem.window_pixels, output_count = choose_output_count(problem, axis);
  const double run_count =
      problem.runs[axis].runs.empty() ? pixels : problem.runs[axis].runs.size();
  const double run_length = pixels / run_count, shared_length = std::min(run_length, output_count);
  const auto count_sort_exchanges = [](double count) {
    return count * (1 + std::log2(count) * std::log2(count) / 5);
  };
  double exchanges = count_sort_exchanges(run_count) * (problem.is_box || run_length < 2 ? 1 : 2) +
                     0.7 * run_count * std::log2(shared_length) * std::log2(pixels);
  if (output_count < run_length) exchanges += count_sort_exchanges(pixels) / output_count;
  const MorphologyKernels& kernels = *problem.kernels.morphology;
  // About three slots are live for each pixel of the window.
  const double cache_factor = 3 * pixels * kernels.slot_bytes > kL1Bytes ? 1.3 : 1;
  const bool compares_and_blends = problem.dtype == DType::I64 || problem.dtype == DType::U64;
  const double lanes = lane_fraction * kernels.vector_bytes / problem.layout.item_size;
  return exchanges * (kExchangeCycles * cache_factor * (compares_and_blends ? 1.3 : 1) / lanes +
                      kBuildCycles * output_count / std::max<Size>(problem.image_pixels, 1 << 16));
}

double estimate_direct_cycles(const RankProblem& problem, std::size_t axis) {
  const Size row_bytes = problem.layout.columns().length * problem.layout.columns().stride;
  const Size slot_bytes = problem.kernels.morphology->slot_bytes;
  return estimate_cycles(problem, axis, 1.0 * row_bytes / round_up(row_bytes, slot_bytes));
}

std::size_t choose_sharing_axis(const RankProblem& problem) {
  std::size_t best = problem.layout.axes.size() - 2;
  for (std::size_t axis = best; axis-- > TileLayout::kSliceAxis;) {
    if (estimate_direct_cycles(problem, axis) < estimate_direct_cycles(problem, best)) best = axis;
  }
  return best;
}

// On an axis without offsets, each pixel of the window is a run.
WindowRuns get_runs(const RankProblem& problem, std::size_t axis) {
  if (problem.get_window_length(axis) > 1) return problem.runs[axis];
  WindowRuns pixels{axis, {}, {}};
  // Positions along the last axis with runs are consecutive in the bounding box.
  std::size_t other = problem.runs.size() - 1;
  while (problem.runs[other].runs.empty()) --other;
  for (const auto& [line, positions] : problem.runs[other].runs) {
    for (Size position = positions.begin; position < positions.end; ++position) {
      pixels.runs.push_back({pixels.line_starts.size(), {0, 1}});
      pixels.line_starts.push_back(problem.runs[other].line_starts[line] + position);
    }
  }
  return pixels;
}

class NetworkPassBase : public Pass {
 protected:
  NetworkPassBase(const RankProblem& problem, const WindowRuns& runs)
      : Pass(problem.layout),
        kernels_(problem.kernels),
        dtype_(problem.dtype),
        slot_bytes_(kernels_.morphology->slot_bytes),
        network_(
            build_selection_network(runs, problem.rank, choose_output_count(problem, runs.axis))),
        output_count_(network_.steps.size()) {
    cycles_per_byte_ = kExchangeCycles * (network_.exchanges.size() + network_.loads.size()) /
                       (output_count_ * kernels_.morphology->vector_bytes);
  }

  // Sets the offset of each input to get_line_offset(line) + position * stride.
  template <class GetLineOffset>
  void assign_input_offsets(const WindowRuns& runs, Size stride, GetLineOffset get_line_offset) {
    for (std::size_t line = 0; line < runs.line_starts.size(); ++line) {
      const Size offset = get_line_offset(line);
      for (Size i = 0; i < network_.input_length; ++i)
        input_offsets_.push_back(offset + i * stride);
    }
  }

  // Computes `tile` in groups of `output_count_` rows.
  void run_network(RankTile tile, char* slots) const {
    const SelectionProgram program{network_.loads.data(), network_.exchanges.data(),
                                   network_.steps.data(), input_offsets_.data()};
    for (Size remaining = tile.row_count; remaining > 0; remaining -= output_count_) {
      tile.row_count = std::min(remaining, output_count_);
      kernels_.morphology->run_selection_program(dtype_, program, tile, slots);
      if (remaining <= output_count_) break;
      tile.source += output_count_ * tile.source_pitch;
      tile.result += output_count_ * tile.result_pitch;
    }
  }

  Size get_slots_bytes() const { return network_.slot_count * slot_bytes_; }

  const Kernels& kernels_;
  const DType dtype_;
  const Size slot_bytes_;
  const SelectionNetwork network_;
  const Size output_count_;
  std::vector<Size> input_offsets_;
};

// Lanes lie along the columns, and work is shared along another axis.
class NetworkPass final : public NetworkPassBase {
 public:
  NetworkPass(RankProblem& problem, const WindowRuns& runs)
      : NetworkPassBase(problem, runs), axis_(runs.axis) {
    TileAxis& axis = problem.layout.axes[axis_];
    axis.tile_length = round_up(std::min<Size>(axis.length, 16), output_count_);
    problem.limit_tile(
        network_.slot_count * slot_bytes_ < kL1Bytes / 4 ? kL1Bytes * 5 / 8 : kL2BufferBytes, 512,
        axis_);
    const Size buffer_bytes = problem.layout.assign_buffer_strides();
    layout_ = problem.layout;
    scratch_bytes_ = get_slots_bytes() + buffer_bytes + kCacheLineBytes + slot_bytes_;
    const std::vector<Size> strides = layout_.get_buffer_strides();
    assign_input_offsets(runs, strides[axis_], [&](std::size_t line) {
      return get_window_offset(layout_, runs.line_starts[line], strides);
    });
  }

 private:
  bool filter_tile(TileLoader& loader, char* result) const override {
    char* const slots = loader.get_scratch();
    char* const buffer = slots + get_slots_bytes() + loader.get_alignment_offset();
    const bool has_nan = loader.load_tile(buffer);
    const TileAxis& axis = layout_.axes[axis_];
    const Size pixel_bytes = layout_.columns().stride;
    const Size row_bytes = loader.get_tile_length(layout_.axes.size() - 1) * pixel_bytes;
    loader.for_each_plane(axis_, buffer, result, [&](const char* source, char* target) {
      run_network({source, target, axis.buffer_stride, axis.stride, loader.get_tile_length(axis_),
                   row_bytes, pixel_bytes},
                  slots);
    });
    return has_nan;
  }

  const std::size_t axis_;
};

// For wide, flat windows, and so for 1-D signals: work is shared along the columns. Each lane
// takes a segment of a row, which is copied to a transposed buffer.
class TransposedNetworkPass final : public NetworkPassBase {
 public:
  TransposedNetworkPass(RankProblem& problem, const WindowRuns& runs)
      : NetworkPassBase(problem, runs),
        lane_count_(slot_bytes_ / layout_.item_size),
        segment_length_(round_up(std::min<Size>(layout_.columns().length, 64), output_count_)),
        input_length_(segment_length_ + layout_.columns().get_halo()) {
    cycles_per_byte_ += 2.0 / layout_.item_size;
    TileAxis& columns = problem.layout.axes.back();
    // A whole number of segments for each lane, also where the tile is a single row.
    const Size full_length = lane_count_ * segment_length_;
    columns.tile_length =
        std::min(columns.length, round_up(divide_up(kL1Bytes, columns.stride), full_length));
    problem.limit_tile(std::max(kL2BufferBytes, 4 * full_length * layout_.item_size), 0, runs.axis);
    buffer_bytes_ = problem.layout.assign_buffer_strides();
    layout_ = problem.layout;
    const std::vector<Size> strides = layout_.get_buffer_strides();
    for (Size start : runs.line_starts)
      line_offsets_.push_back(get_window_offset(layout_, start, strides));
    assign_input_offsets(runs, slot_bytes_,
                         [&](std::size_t line) { return line * input_length_ * slot_bytes_; });
    scratch_bytes_ = get_slots_bytes() + buffer_bytes_ +
                     (line_offsets_.size() * input_length_ + segment_length_) * slot_bytes_;
  }

 private:
  struct Segment {
    char* result;
    Size length;
  };

  bool filter_tile(TileLoader& loader, char* result) const override {
    char* const slots = loader.get_scratch();
    char* const buffer = slots + get_slots_bytes();
    char* const outputs = buffer + buffer_bytes_;
    char* const inputs = outputs + segment_length_ * slot_bytes_;
    const bool has_nan = loader.load_tile(buffer);
    const Size item_size = layout_.item_size, pixel_bytes = layout_.columns().stride;
    const Size halo = layout_.columns().get_halo();

    Segment segments[MorphologyKernels::kMaxSlotBytes];
    Size used_lanes = 0;
    const auto flush = [&] {
      check_interrupt();
      run_network(
          {inputs, outputs, slot_bytes_, slot_bytes_, segment_length_, slot_bytes_, item_size},
          slots);
      for (Size lane = 0; lane < used_lanes; ++lane) {
        kernels_.copy_row(outputs + lane * item_size, slot_bytes_, segments[lane].result,
                          pixel_bytes, item_size, segments[lane].length);
      }
      used_lanes = 0;
    };
    const auto add_segment = [&](const char* source, Segment segment) {
      char* target = inputs + used_lanes * item_size;
      for (Size offset : line_offsets_) {
        kernels_.copy_row(source + offset, pixel_bytes, target, slot_bytes_, item_size,
                          segment.length + halo);
        target += input_length_ * slot_bytes_;
      }
      segments[used_lanes++] = segment;
      if (used_lanes == lane_count_) flush();
    };
    const std::size_t column_axis = layout_.axes.size() - 1;
    const Split split{loader.get_tile_length(column_axis), segment_length_};
    loader.for_each_plane(column_axis, buffer, result, [&](const char* source, char* target) {
      for (Size i = 0; i < split.count(); ++i) {
        for (Size channel = 0; channel < pixel_bytes; channel += item_size) {
          const Size offset = split[i].begin * pixel_bytes + channel;
          add_segment(source + offset, {target + offset, split[i].size()});
        }
      }
    });
    if (used_lanes > 0) flush();
    return has_nan;
  }

  const Size lane_count_, segment_length_, input_length_;
  Size buffer_bytes_;
  std::vector<Size> line_offsets_;  // in the buffer
};

}  // namespace

double estimate_square_median_cycles(const RankProblem& problem) {
  const MorphologyKernels& kernels = *problem.kernels.morphology;
  const Size side = problem.layout.columns().offsets.size();
  const bool applies = problem.is_box && problem.layout.rows().offsets.size() == side &&
                       problem.window_pixels == side * side && problem.rank == side * side / 2 &&
                       kernels.get_square_median(problem.dtype, side);
  return applies ? (side == 3 ? 12.0 : 32.0) * problem.layout.item_size / kernels.vector_bytes
                 : INFINITY;
}

double estimate_network_cycles(const RankProblem& problem) {
  return estimate_direct_cycles(problem, choose_sharing_axis(problem));
}

double estimate_transposed_network_cycles(const RankProblem& problem) {
  const std::size_t axis = problem.layout.axes.size() - 1;
  if (problem.get_window_length(axis) == 1) return INFINITY;
  const TileAxis& columns = problem.layout.columns();
  const Size output_count = choose_output_count(problem, axis);
  const Size lane_count = problem.kernels.morphology->slot_bytes / problem.layout.item_size;
  const Size segment_length = round_up(std::min<Size>(columns.length, 64), output_count);
  const Size segment_count =
      problem.image_pixels / columns.length * divide_up(columns.length, segment_length);
  const double lane_fraction =
      1.0 * problem.image_pixels / (round_up(segment_count, lane_count) * segment_length);
  const double copies =
      1 + problem.runs[axis].line_starts.size() * (1 + 1.0 * columns.get_halo() / segment_length);
  return estimate_cycles(problem, axis, lane_fraction) + 1.5 * copies;
}

std::unique_ptr<const Pass> make_square_median_pass(RankProblem& problem) {
  return std::make_unique<SquareMedianPass>(problem);
}

std::unique_ptr<const Pass> make_network_pass(RankProblem& problem) {
  return std::make_unique<NetworkPass>(problem, get_runs(problem, choose_sharing_axis(problem)));
}

std::unique_ptr<const Pass> make_transposed_network_pass(RankProblem& problem) {
  return std::make_unique<TransposedNetworkPass>(problem, problem.runs.back());
}

}  // namespace maxmorph
