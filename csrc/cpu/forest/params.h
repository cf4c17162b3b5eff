// The plain data that the tree evaluator passes to each instruction set's kernels.
#pragma once

#include <cstdint>

#include "core/view.h"

namespace maxmorph {

// Feature f of pixel (y, x) is memory[offsets[f] + y * pitches[f] + x]. The kRowSlack bytes after
// each row are readable.
struct FeatureView {
  const std::uint8_t* memory;
  const Size *offsets, *pitches;
  Size count;
};

// The first pixel of a run in a row: a strip of 4 * lanes pixels, or a segment of kSegmentPixels.
struct Run {
  Size y, x;
};

inline constexpr int kSegmentPixels = 8;

struct LeafValues {
  static constexpr int kLeaves = 32;
  float floats[kLeaves];
  std::uint8_t bytes[4][kLeaves];  // bytes[i][leaf] is byte i of floats[leaf]
};

// Trees of at most LeafValues::kLeaves leaves, evaluated on kStrips strips.
struct SmallTrees {
  static constexpr int kStrips = 4;
  // Pixels in leaf `from` move to leaf `to` if their feature exceeds `threshold`. All start in
  // leaf 0. Each of those three fields is a signed byte, repeated four times.
  struct Split {
    std::uint32_t feature, threshold, from, to;
  };
  struct Tree {
    LeafValues values;
    int split_count;
  };

  const Split* splits;
  const Tree* trees;
  Size tree_count;
  const char* table;  // from gather_strips or gather_segments
  float* scores;      // [strip][pixel]
};

// Maps scores to probabilities. Logistic has one score for two classes; the others one per class.
enum class Link { Logistic, Softmax, Identity };

// One row of scores per class. `pitch` is a multiple of kRowSlack.
struct ScoreRows {
  float* scores;
  Size pitch, class_count, width;
  Link link;
};

struct ForestKernels {
  // Writes table[feature][strip][pixel] minus 128, since not every ISA compares unsigned bytes.
  void (*gather_strips)(const FeatureView& features, const Run* strips, char* table);
  // Writes the same table from as many segments as fill it.
  void (*gather_segments)(const FeatureView& features, const Run* segments, char* table);
  void (*score_small_trees)(const SmallTrees& job);
  // Replaces the scores with probabilities.
  void (*apply_link)(const ScoreRows& job);
  // Writes the code of the highest score, or of whether a logistic one exceeds `logit_threshold`.
  // Overwrites the scores.
  void (*assign_labels)(const ScoreRows& job, float logit_threshold, const std::uint8_t* codes,
                        std::uint8_t* labels);
};

}  // namespace maxmorph
