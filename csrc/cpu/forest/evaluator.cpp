#include "cpu/forest/evaluator.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "cpu/runtime/dispatch.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/thread_pool.h"

namespace maxmorph {
namespace {

constexpr Size kBandPixels = 8192;

constexpr std::uint32_t repeat_byte(Size value) { return 0x01010101u * value; }

// Returns bytes, because NumPy treats any nonzero byte as true.
const std::uint8_t* get_mask_row(const TreeInput& input, Size y) {
  if (!input.mask) return nullptr;
  return reinterpret_cast<const std::uint8_t*>(input.mask) + y * input.width;
}

// Returns one bit for each of up to 64 flags, set if the flag is nonzero.
std::uint64_t pack_flags(const std::uint8_t* flags, Size count) {
  static_assert(std::endian::native == std::endian::little);
  std::uint8_t ones[64] = {};
  for (Size i = 0; i < count; ++i) ones[i] = flags[i] != 0;
  std::uint64_t bits = 0;
  for (int i = 0; i < 64; i += 8) {
    std::uint64_t word;
    std::memcpy(&word, ones + i, 8);
    bits |= word * 0x0102040810204080 >> 56 << i;  // the product's top byte collects the word flags
  }
  return bits;
}

template <class Visit>
void for_each_in_mask(const std::uint8_t* mask, Size width, Visit visit) {
  for (Size first = 0; first < width; first += 64) {
    const Size count = std::min<Size>(width - first, 64);
    std::uint64_t bits = ~0ull >> (64 - count);
    if (mask) bits &= pack_flags(mask + first, count);
    for (; bits; bits &= bits - 1) visit(first + std::countr_zero(bits));
  }
}

// Returns the first column from `x` on that is in the mask, or one of at least `width`.
Size find_in_mask(const std::uint8_t* mask, Size x, Size width) {
  while (mask && x < width && !mask[x]) ++x;
  return x;
}

template <class T>
void fill_outside_mask(const std::uint8_t* mask, T* row, Size width, T value) {
  if (!mask) return;
  for (Size x = 0; x < width; ++x) row[x] = mask[x] ? row[x] : value;
}

}  // namespace

bool TreeEvaluator::Program::append_tree(const Node* nodes, std::int32_t root, const float* values,
                                         Size width) {
  SmallTrees::Tree tree{};
  std::int32_t leaf_nodes[LeafValues::kLeaves] = {root};
  for (int leaf = 0; leaf <= tree.split_count; ++leaf) {
    Node node = nodes[leaf_nodes[leaf]];
    for (; node.test >= 0; node = nodes[node.next]) {
      if (++tree.split_count == LeafValues::kLeaves) return false;
      leaf_nodes[tree.split_count] = node.next + 1;
      splits.push_back({static_cast<std::uint32_t>(node.test >> 8),
                        repeat_byte((node.test & 255) ^ 128), repeat_byte(leaf),
                        repeat_byte(tree.split_count)});
    }
    tree.values.floats[leaf] = values[node.next * width];
    std::uint8_t bytes[4];
    std::memcpy(bytes, &tree.values.floats[leaf], 4);
    for (int i = 0; i < 4; ++i) tree.values.bytes[i][leaf] = bytes[i];
  }
  trees.push_back(tree);
  return true;
}

TreeEvaluator::TreeEvaluator(std::span<const Node> nodes, std::span<const Tree> trees,
                             std::span<const float> values, Size width, Link link, Size class_count)
    : width_(width), class_count_(class_count), link_(link) {
  programs_.resize(link == Link::Logistic ? 1 : class_count);
  const bool are_small = std::ranges::all_of(trees, [&](const Tree& tree) {
    for (Size i = 0; i < width; ++i) {
      if (!programs_[tree.output + i].append_tree(nodes.data(), tree.root, &values[i], width)) {
        return false;
      }
    }
    return true;
  });
  if (are_small) return;
  programs_.clear();
  trees_.assign(trees.begin(), trees.end());
  values_.assign(values.begin(), values.end());
  nodes_.assign(nodes.begin(), nodes.end());
  leaf_rows_.resize(nodes.size());
  for (std::int32_t i = 0; i < std::ssize(nodes); ++i) {
    if (nodes[i].test < 0) leaf_rows_[i] = nodes[i].next, nodes_[i] = {255, i};
  }
}

// Calls finish_row(y, scores, pitch) for each row.
template <class Finish>
void TreeEvaluator::compute_scores(const TreeInput& input, Finish finish_row) const {
  const Split bands{input.height, divide_up(kBandPixels, input.width)};
  const Size pitch = round_up(input.width, kRowSlack);
  parallel_for(bands.count(), [&](Size band) {
    const Size floats = bands[band].size() * class_count_ * pitch;
    const Scratch memory(floats * sizeof(float));
    const Scores scores{bands[band], pitch, class_count_, memory.as<float>()};
    std::fill_n(scores.data, floats, 0.0f);
    programs_.empty() ? traverse_trees(input, scores) : run_programs(input, scores);
    for (Size y = scores.rows.begin; y < scores.rows.end; ++y)
      finish_row(y, scores.get_row(y), pitch);
  });
}

void TreeEvaluator::predict(const TreeInput& input, float logit_threshold,
                            const std::uint8_t* codes, std::uint8_t* labels) const {
  const Kernels& kernels = get_active_kernels();
  compute_scores(input, [&](Size y, float* scores, Size pitch) {
    std::uint8_t* row = labels + y * input.width;
    kernels.forest->assign_labels({scores, pitch, class_count_, input.width, link_},
                                  logit_threshold, codes, row);
    fill_outside_mask(get_mask_row(input, y), row, input.width, codes[input.fill_class]);
  });
}

void TreeEvaluator::predict_proba(const TreeInput& input, float* probabilities, Size pitch) const {
  const Kernels& kernels = get_active_kernels();
  compute_scores(input, [&](Size y, float* scores, Size scores_pitch) {
    kernels.forest->apply_link({scores, scores_pitch, class_count_, input.width, link_});
    for (Size label = 0; label < class_count_; ++label) {
      float* row = probabilities + (label * input.height + y) * pitch;
      std::copy_n(scores + label * scores_pitch, input.width, row);
      fill_outside_mask<float>(get_mask_row(input, y), row, input.width, label == input.fill_class);
    }
  });
}

void TreeEvaluator::run_programs(const TreeInput& input, const Scores& scores) const {
  const Kernels& kernels = get_active_kernels();
  const Size width = input.width, strip_pixels = 4 * kernels.lanes;
  const Size batch_pixels = SmallTrees::kStrips * strip_pixels;
  // Segments are slower to gather than strips, but hold fewer pixels outside a sparse mask.
  const std::uint8_t* band_mask = get_mask_row(input, scores.rows.begin);
  const Size area = scores.rows.size() * width;
  const bool is_sparse = band_mask && 3 * std::count(band_mask, band_mask + area, 0) > area;
  const Size run_pixels = is_sparse ? kSegmentPixels : strip_pixels;
  const auto gather = is_sparse ? kernels.forest->gather_segments : kernels.forest->gather_strips;
  const Size capacity = batch_pixels / run_pixels;
  const Scratch table(input.features.count * batch_pixels), totals(batch_pixels * sizeof(float));
  const Scratch runs(capacity * sizeof(Run));
  Run* batch = runs.as<Run>();
  Size count = 0;
  const auto run_batch = [&] {
    std::fill(batch + count, batch + capacity, batch[0]);
    gather(input.features, batch, table.as<char>());
    for (Size output = 0; output < std::ssize(programs_); ++output) {
      const auto& [splits, trees] = programs_[output];
      kernels.forest->score_small_trees(
          {splits.data(), trees.data(), std::ssize(trees), table.as<char>(), totals.as<float>()});
      for (Size i = 0; i < count; ++i) {
        const auto [y, x] = batch[i];
        std::copy_n(totals.as<float>() + i * run_pixels, std::min(run_pixels, width - x),
                    scores.get_row(y) + output * scores.pitch + x);
      }
    }
    count = 0;
  };
  for (Size y = scores.rows.begin; y < scores.rows.end; ++y) {
    check_interrupt();
    const std::uint8_t* mask = get_mask_row(input, y);
    for (Size x = find_in_mask(mask, 0, width); x < width;
         x = find_in_mask(mask, x + run_pixels, width)) {
      batch[count++] = {y, x};
      if (count == capacity) run_batch();
    }
  }
  if (count) run_batch();
}

// Interleaves several pixels over a few tree levels, so that no branch depends on a pixel and cache
// misses overlap.
void TreeEvaluator::traverse_trees(const TreeInput& input, const Scores& scores) const {
  constexpr int kInterleave = 8, kLevels = 4;
  struct Cursor {
    std::uint32_t pixel, node;
  };
  struct PixelOffsets {
    std::uint32_t pixel, score;
  };
  const FeatureView& features = input.features;
  const Node* nodes = nodes_.data();
  // Rows can be batched if all features have the same pitch.
  const Size pitch = features.pitches[0], width = input.width;
  const bool has_uniform_pitch =
      std::count(features.pitches, features.pitches + features.count, pitch) == features.count;
  const Split groups{scores.rows.size(), has_uniform_pitch ? scores.rows.size() : 1};
  const Size capacity = groups.step * width + kInterleave;
  const Scratch memory[] = {Scratch(features.count * sizeof(char*)),
                            Scratch(capacity * sizeof(PixelOffsets)),
                            Scratch(capacity * sizeof(Cursor)),
                            Scratch(((groups.step - 1) * pitch + width) * sizeof(std::uint32_t))};
  auto* starts = memory[0].as<const std::uint8_t*>();
  auto* offsets = memory[1].as<PixelOffsets>();
  auto* cursors = memory[2].as<Cursor>();
  auto* last_nodes = memory[3].as<std::uint32_t>();

  for (Size group = 0; group < groups.count(); ++group) {
    const Size top = scores.rows.begin + groups[group].begin;
    Size count = 0;
    for (Size y = 0; y < groups[group].size(); ++y) {
      const std::uint32_t pixel = y * pitch, score = scores.get_row(top + y) - scores.data;
      for_each_in_mask(get_mask_row(input, top + y), width,
                       [&](std::uint32_t x) { offsets[count++] = {pixel + x, score + x}; });
    }
    for (Size i = 0; i < features.count; ++i) {
      starts[i] = features.memory + features.offsets[i] + top * features.pitches[i];
    }
    for (const auto [root, output] : trees_) {
      check_interrupt();
      for (Size i = 0; i < count; ++i)
        cursors[i] = {offsets[i].pixel, static_cast<std::uint32_t>(root)};
      for (Size active_count = count, remaining_count = 0; active_count > 0;
           active_count = remaining_count, remaining_count = 0) {
        std::fill_n(cursors + active_count, kInterleave, cursors[active_count - 1]);
        for (Size first = 0; first < active_count; first += kInterleave) {
          std::uint32_t current[kInterleave];
#pragma GCC unroll 8
          for (int i = 0; i < kInterleave; ++i) current[i] = cursors[first + i].node;
#pragma GCC unroll 64
          for (int step = 0; step < kLevels * kInterleave; ++step) {
            const int i = step % kInterleave;
            const std::uint32_t test = nodes[current[i]].test;
            const std::uint8_t value = starts[test >> 8][cursors[first + i].pixel];
            current[i] = nodes[current[i]].next + (value > static_cast<std::uint8_t>(test));
          }
#pragma GCC unroll 8
          for (int i = 0; i < kInterleave; ++i) {
            const std::uint32_t pixel = cursors[first + i].pixel;
            cursors[remaining_count] = {pixel, last_nodes[pixel] = current[i]};
            remaining_count += (nodes[current[i]].next != static_cast<std::int32_t>(current[i])) &
                               (first + i < active_count);
          }
        }
      }
      for (Size j = 0, stride = width_; j < stride; ++j) {
        float* sums = scores.data + (output + j) * scores.pitch;
        for (Size i = 0; i < count; ++i) {
          sums[offsets[i].score] += values_[leaf_rows_[last_nodes[offsets[i].pixel]] * stride + j];
        }
      }
    }
  }
}

}  // namespace maxmorph
