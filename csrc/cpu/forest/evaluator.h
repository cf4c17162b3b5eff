// Evaluates every kind of tree model. A feature is a byte at a fixed offset from the pixel.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "cpu/forest/params.h"

namespace maxmorph {

struct TreeInput {
  FeatureView features;
  Size height, width;
  const bool* mask;  // [row][column]: the pixels to classify, or null for all
  Size fill_class;   // the class of the pixels outside `mask`
};

class TreeEvaluator {
 public:
  // A split's children are nodes[next] and nodes[next + 1]. A leaf has a negative `test`, and its
  // values in row `next`.
  struct Node {
    std::int32_t test;  // 256 * feature + threshold; a greater feature value goes right
    std::int32_t next;
  };
  // A tree adds its leaf's `width` values to the scores from index `output` on.
  struct Tree {
    std::int32_t root, output;
  };

  TreeEvaluator(std::span<const Node> nodes, std::span<const Tree> trees,
                std::span<const float> values, Size width, Link link, Size class_count);

  // Writes the code of the most probable class (the first of equals) to labels[row][column]. With
  // the logistic link, class 1 wins where its log-odds exceed `logit_threshold`.
  void predict(const TreeInput& input, float logit_threshold, const std::uint8_t* codes,
               std::uint8_t* labels) const;
  // Writes probabilities[class][row][column], whose rows are `pitch` floats apart.
  void predict_proba(const TreeInput& input, float* probabilities, Size pitch) const;

 private:
  // The small trees that add to one score, in the vector kernel's layout.
  struct Program {
    std::vector<SmallTrees::Split> splits;
    std::vector<SmallTrees::Tree> trees;

    // Returns false if the tree has too many leaves.
    bool append_tree(const Node* nodes, std::int32_t root, const float* values, Size width);
  };
  // The scores of a band of rows, as [row][class][column]. A logistic score is in class 0's row.
  struct Scores {
    Span rows;
    Size pitch, class_count;
    float* data;

    float* get_row(Size y) const { return data + (y - rows.begin) * class_count * pitch; }
  };

  template <class Finish>
  void compute_scores(const TreeInput& input, Finish finish_row) const;
  void run_programs(const TreeInput& input, const Scores& scores) const;
  void traverse_trees(const TreeInput& input, const Scores& scores) const;

  Size width_, class_count_;
  Link link_;
  std::vector<Program> programs_;
  // Used if any tree is too large for a Program. Here a leaf's `next` is the leaf itself, and its
  // row of values is in `leaf_rows_`.
  std::vector<Node> nodes_;
  std::vector<std::int32_t> leaf_rows_;
  std::vector<Tree> trees_;
  std::vector<float> values_;
};

}  // namespace maxmorph
