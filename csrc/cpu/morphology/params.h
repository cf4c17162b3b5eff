// The arguments of the vectorised morphology kernels. Only plain data is shared between
// instruction sets: see cpu/simd/kernel_table.h.
#pragma once

#include <cstdint>

#include "core/view.h"

namespace maxmorph {

constexpr Size kCacheLineBytes = 64;

// Integer kernels compute only maxima, of one type for each size, which keeps the build short. They
// compare keys: pixels XOR a mask that flips the sign bit, or all bits, or both.
using KeyMask = std::uint64_t;

// Row i of the result is the extremum of the source's rows i to i + window - 1.
struct SlideArgs {
  const char* const* source_rows;
  Size window;
  char* result;
  Size result_pitch, row_count, row_bytes;
  char* scratch_row;
  bool uses_van_herk;
  Size prefetch_distance;  // in bytes, ahead in the source; 0 disables prefetching
  KeyMask source_mask, result_mask;
};

// A `gather` in place needs a multiple of this many bytes in a row.
constexpr Size kGatherBlockBytes = 256;

// Each pixel of the result is the extremum of the source's keys at some offsets from it. The
// result may be the source if no offset is negative. Up to three vectors past the last source pixel
// are read and ignored.
struct GatherArgs {
  // Adds, in registers, a copy of each of the first `tap_count` taps that is `bytes` further on.
  struct Shift {
    Size tap_count, bytes;
  };

  const char* source;
  const Size* offsets;  // in bytes
  const void* addends;  // a SaturatingAddend of keys for each offset, or null
  Size tap_count;
  char* result;
  Size source_pitch, result_pitch, row_count, row_bytes;
  bool may_contain_nan;
  KeyMask result_mask = 0;
  // Each is among the kernel's `supported_shifts`, and they sum to at most one vector. Not with
  // `addends`.
  const Shift* shifts = nullptr;
  Size shift_count = 0;
  Size prefetch_distance = 0;  // in bytes, ahead in the result
};

// Dilation or erosion of one pixel type.
struct ExtremumKernels {
  // Returns whether it wrote a NaN.
  bool (*slide)(const SlideArgs& args);
  void (*gather)(const GatherArgs& args);
  // Bit i is set if `gather` can shift by i + 1 bytes.
  std::uint64_t supported_shifts;
  KeyMask key_mask;
};

// Rows of the image that are loaded next. Prefetching them overlaps their reads with computation.
struct NextRows {
  std::uintptr_t address;  // which may lie outside the image
  Size pitch;
};

// A rectangle of outputs of a rank filter. `source` is the first pixel of the first window's
// bounding box.
struct RankTile {
  const char* source;
  char* result;
  Size source_pitch, result_pitch, row_count, row_bytes;
  Size pixel_bytes;  // of all channels
};

// A selection network as a program over slots, each of which holds one value for `slot_bytes`
// bytes of adjacent windows. Step i computes the output in row i.
struct SelectionProgram {
  struct Load {
    std::uint32_t input, slot;
  };
  struct Exchange {
    std::uint16_t first, second, minimum, maximum;  // slots
  };
  struct Step {
    std::uint32_t load_count, exchange_count, result_slot;
  };

  const Load* loads;
  const Exchange* exchanges;
  const Step* steps;
  const Size* input_offsets;  // in bytes, from RankTile::source
};

// A box window over one channel of 8-bit pixels.
struct HistogramArgs {
  // A coarse histogram of 16 bins, and a fine one for each of them.
  static constexpr Size kColumnCounts = 17 * 16;

  RankTile tile;
  // The offsets, in bytes, of the window's planes along all axes before the rows.
  const Size* plane_offsets;
  Size plane_count, window_height, window_width;
  Size rank;
  Size count_bytes;        // 2 or 4
  std::uint8_t sign_mask;  // 0x80 for signed pixels
  char* histograms;        // kColumnCounts for each source column, and two columns more
};

// The set of ordinals in a window, and the last position of the search for the rank.
struct OrdinalWindow {
  static constexpr std::uint32_t kBlockSize = 64;

  std::uint8_t* members;  // 0xff or 0 for each ordinal, padded to a multiple of kBlockSize
  std::uint32_t rank;
  std::uint32_t pivot;        // a multiple of kBlockSize
  std::uint32_t count_below;  // the number of members below the pivot
};

// Moves a window `move_count` times by `step` ordinals. The offsets of the entering and leaving
// pixels are relative to the position before each move.
struct OrdinalMoves {
  struct Edge {
    std::int32_t entering, leaving;
  };

  const std::uint32_t* position;
  const Edge* edges;
  Size edge_count, step, move_count;
  std::uint32_t* selected;  // receives the ordinal of the rank after each move
};

struct MorphologyKernels {
  static constexpr Size kMaxSlotBytes = 128;

  Size vector_bytes;
  ExtremumKernels (*get_extremum_kernels)(DType dtype, bool erode);
  // See Pipeline. `result` may be one of the terms.
  void (*subtract_terms)(DType dtype, const char* const* terms, int term_count, char* result,
                         Size bytes);

  using MedianKernel = void (*)(const RankTile& tile, NextRows next_rows);
  // Returns the median of a square window, or null if none is compiled for these arguments.
  MedianKernel (*get_square_median)(DType dtype, Size side);
  Size slot_bytes;
  // Reads up to `slot_bytes` past the end of a source row. `slots` is aligned to a cache line.
  void (*run_selection_program)(DType dtype, const SelectionProgram& program, const RankTile& tile,
                                char* slots);
  void (*select_by_histogram)(const HistogramArgs& args);
  void (*move_ordinal_window)(OrdinalWindow& window, const OrdinalMoves& moves);
};

}  // namespace maxmorph
