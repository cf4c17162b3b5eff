// The vectorized loops of the global morphology functions. As in cpu/kernels.h, only plain data
// crosses this interface.
#pragma once

#include <cstdint>

#include "core/view.h"

namespace maxmorph::regions {

// 64 consecutive pixels of a flattened binary image, the first in the lowest bit.
using Word = std::uint64_t;
// Runs are numbered from 1 in C order.
using RunIndex = std::uint32_t;

// The number of words in the widest vector. Ranges of words begin at multiples of it.
constexpr Size kWordAlignment = 4;

// A run is a maximal sequence of foreground pixels that are connected along the last axis.
struct RunBitmaps {
  Word* foreground;
  Word* run_starts;
  // For each word, the number of runs that start before it.
  RunIndex* run_counts;
};

// For pixel p, the bit of `bitmap` at p + offset.
struct BitTerm {
  const Word* bitmap;
  Size offset;
};

// The conjunction of the first `count` terms.
struct BitClause {
  BitTerm terms[3];
  int count;
};

// Connects each foreground pixel p to p + offset, with offset < 0, if all `required` terms hold.
// If one of the `redundant` clauses holds, other edges imply the connection, and it is skipped.
struct EdgeRule {
  Size offset;
  const BitTerm* required;
  const BitClause* redundant;
  Size required_count, redundant_count;
};

// A breadth-first search over the words of a bitmap.
struct FloodFill {
  const Word* seeds;
  // One for each neighbour, in both directions. `required` holds at the source pixel.
  const EdgeRule* moves;
  Size move_count, word_count, max_visit_count;
  // A copy of the foreground, and zeros. Both have margins of zeros.
  Word *unreached, *frontier;
  Size* queues;  // 2 * (word_count + 1)
};

struct ComponentKernels {
  // Sets a bit for each nonzero byte, or with `invert` for each zero byte.
  void (*pack_bits)(const std::uint8_t* pixels, Size pixel_count, bool invert, Word* bitmap);
  // Fills run_starts and run_counts, and returns `run_count` plus the number of runs found. A run
  // continues only into pixels that are set in `has_predecessor`, which may be null.
  Size (*index_runs)(const RunBitmaps& runs, const Word* has_predecessor, Span words,
                     Size run_count);
  // Merges the sets of connected runs, skipping edges to runs below `first_run`. The root of a
  // set is its lowest run. Unless `first_run` is 0, the runs that start in `words` must be
  // singletons.
  void (*merge_runs)(const RunBitmaps& runs, const EdgeRule* rules, Size rule_count, Span words,
                     RunIndex first_run, RunIndex* parents);
  // Replaces the parents of `runs` with labels, after those of all earlier runs. Returns
  // `label_count` plus the number of new labels.
  RunIndex (*assign_labels)(Span runs, RunIndex label_count, RunIndex* parents);
  // Reduces the foreground to the components that intersect the seeds. Returns false, with the
  // foreground unchanged, if that takes too many visits.
  bool (*flood_fill)(const RunBitmaps& runs, const FloodFill& fill);
  // Sets is_selected[label] for each run that intersects `seeds`.
  void (*select_seeded)(const RunBitmaps& runs, const Word* seeds, Span words,
                        const RunIndex* labels, std::uint8_t* is_selected);
  // Adds each foreground pixel to sizes[label].
  void (*add_sizes)(const RunBitmaps& runs, Span words, const RunIndex* labels, Size* sizes);
  // Writes 64 labels for each word, starting at output[0]. `labels` must be readable 8 past its
  // end.
  void (*write_labels)(const RunBitmaps& runs, Span words, const RunIndex* labels,
                       RunIndex* output);
  // Removes the runs whose label is not selected from the foreground.
  void (*keep_selected)(const RunBitmaps& runs, Span words, const RunIndex* labels,
                        const std::uint8_t* is_selected);
  // Writes 64 bools for each word.
  void (*unpack_bits)(const Word* bitmap, Size word_count, bool invert, std::uint8_t* output);
};

// The squared distance that stands for infinity in 32-bit integers. Two of them can be added.
constexpr std::int32_t kInfiniteSquare = (1 << 30) - 1;
// The most elements that the distance kernels process together.
constexpr Size kDistanceBlock = 32;
// The radius up to which a direct search of the neighbours is faster than the lower envelope.
constexpr Size kSearchRadius = 32;
// Line buffers and tables of squares extend this far beyond both ends.
constexpr Size kLinePadding = kDistanceBlock + kSearchRadius;

struct DistanceAxis {
  Size length;
  double spacing;
  // squares[k] = (k * spacing)^2 for |k| < length + kLinePadding; null on axis 0.
  const void* squares;
};

// A slab is the part of the image with one index on axis 0. Squared distances are int32 or double.
struct EuclideanTransform {
  const std::uint8_t* image;
  double* distances;
  const DistanceAxis* axes;
  Size axis_count, slab_size;
};

// Uninitialized memory of one task, in elements of the squared distances' type.
struct DistanceBuffers {
  void* slab;    // slab_size + kDistanceBlock
  void* line;    // the greatest length after axis 0, + 2 * kLinePadding
  void* result;  // as `line`
  void* tile;    // kDistanceBlock * (the greatest length of a middle axis + 2 * kSearchRadius)
};

// The chamfer distance of pixels that are not reached yet. No image has a greater one.
constexpr std::uint32_t kFarDistance = 1u << 31;

struct DistanceKernels {
  // Stores the distances along axis 0, as uint32, at the start of each slab of `distances`.
  void (*scan_first_axis)(const EuclideanTransform& transform, Span columns);
  // Completes the transform in a range of slabs. Indexed by whether squares are doubles.
  void (*transform_slabs[2])(const EuclideanTransform& transform, Span slabs,
                             const DistanceBuffers& buffers);
  // Writes the distance to the nearest zero within a row. `readable` bytes may be read.
  void (*compute_row_distances)(const std::uint8_t* pixels, Size width, Size readable,
                                std::uint32_t* distances);
  // Lowers distances[x] to source[x] + 1, or with `has_diagonals` to the least of source[x - 1],
  // source[x] and source[x + 1], plus 1. Returns whether a distance changed.
  bool (*relax_row)(const std::uint32_t* source, Size width, bool has_diagonals,
                    std::uint32_t* distances);
};

// Ranges of pixels in a reconstruction are multiples of this.
constexpr Size kSweepAlignment = 64;

// Pixel p of `values` rises to the maximum of the pixels p + offset, but not above mask[p].
struct GeodesicDilation {
  void* values;
  const void* mask;
  const Size* offsets;
  Size offset_count;
  // Whether the previous pixel in the sweep's direction is a neighbour too.
  bool connects_columns;
};

struct ReconstructionKernels {
  // Dilates in place and returns the number of vectors that changed. Indexed by whether the sweep
  // runs backward.
  Size (*sweep[2])(const GeodesicDilation& dilation, Span pixels);
  // Lists each pixel p that can raise some p + offset, and returns their number.
  Size (*find_sources)(const GeodesicDilation& dilation, Span pixels, Size* sources);
};

// Each instruction set defines these three functions in its own namespace.
const ComponentKernels& get_component_kernels();
const DistanceKernels& get_distance_kernels();
// For U8, U16, F32 and F64.
const ReconstructionKernels& get_reconstruction_kernels(DType dtype);

}  // namespace maxmorph::regions
