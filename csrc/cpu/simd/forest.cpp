// A pixel's leaf index is a byte. Each split moves those pixels of one leaf that pass its test to a
// new leaf, so evaluating a tree needs no branch and no gather.
#include "cpu/forest/params.h"
#include "cpu/simd/entry_points.h"
#include "cpu/simd/simd.h"

namespace maxmorph::MAXMORPH_ISA {
namespace {

using Bytes = Vector<std::int8_t>;
constexpr int kStrips = SmallTrees::kStrips;
static_assert(kVectorBytes <= kRowSlack && LeafValues::kLeaves == kTableSize);

MAXMORPH_INLINE inline Bytes repeat_word(std::uint32_t four_bytes) {
  return reinterpret_cast<Bytes>(splat(static_cast<int>(four_bytes)));
}

// For x <= 0, with a relative error of about 1e-7 times (1 - x).
MAXMORPH_INLINE inline Floats compute_exp(Floats x) {
  const Floats power = max(x * 1.44269504f, splat(-126.0f));
  const Ints exponent = __builtin_convertvector(power - 0.5f, Ints);
  const Floats remainder = (power - __builtin_convertvector(exponent, Floats)) * 0.69314718f;
  Floats series = splat(1.0f);
  unroll<7>([&](auto i)
                MAXMORPH_INLINE { series = 1.0f + series * (remainder * (1.0f / (7 - i))); });
  return series * reinterpret_cast<Floats>((exponent + 127) << 23);
}

void gather_strips(const FeatureView& features, const Run* strips, char* table) {
  Run local_strips[kStrips];
  unroll<kStrips>([&](auto i) MAXMORPH_INLINE { local_strips[i] = strips[i]; });
  for (Size feature = 0, count = features.count; feature < count; ++feature) {
    const char* origin = reinterpret_cast<const char*>(features.memory) + features.offsets[feature];
    const Size pitch = features.pitches[feature];
    unroll<kStrips>([&](auto i) MAXMORPH_INLINE {
      const char* pixels = origin + local_strips[i].y * pitch + local_strips[i].x;
      // There are more feature maps than the hardware prefetcher tracks.
      if constexpr (i * kVectorBytes % 64 == 0) __builtin_prefetch(pixels + 256, 0, 2);
      const Bytes bytes = FullVectorAccess{}.load<std::int8_t>(pixels) ^ repeat_word(0x80808080);
      FullVectorAccess{}.store<std::int8_t>(table + (feature * kStrips + i) * kVectorBytes, bytes);
    });
  }
}

void gather_segments(const FeatureView& features, const Run* segments, char* table) {
  constexpr int kSegments = kStrips * kVectorBytes / kSegmentPixels;
  static_assert(kSegmentPixels == sizeof(std::uint64_t));
  Size starts[kSegments] = {}, pitch = -1;
  for (Size feature = 0, count = features.count; feature < count; ++feature) {
    if (pitch != features.pitches[feature]) {  // consecutive features mostly share a pitch
      pitch = features.pitches[feature];
      for (int i = 0; i < kSegments; ++i) starts[i] = segments[i].y * pitch + segments[i].x;
    }
    const std::uint8_t* origin = features.memory + features.offsets[feature];
    MAXMORPH_UNROLL
    for (int i = 0; i < kSegments; ++i, table += kSegmentPixels) {
      std::uint64_t pixels;
      __builtin_memcpy(&pixels, origin + starts[i], kSegmentPixels);
      pixels ^= 0x8080808080808080;
      __builtin_memcpy(table, &pixels, kSegmentPixels);
    }
  }
}

void score_small_trees(const SmallTrees& job) {
  Floats sums[kStrips][4] = {};
  const SmallTrees::Split* split = job.splits;
  for (const SmallTrees::Tree* tree = job.trees; tree < job.trees + job.tree_count; ++tree) {
    Bytes leaves[kStrips] = {};
    for (const auto* end = split + tree->split_count; split < end; ++split) {
      const Bytes threshold = repeat_word(split->threshold);
      const Bytes from = repeat_word(split->from), to = repeat_word(split->to);
      const char* feature_strips = job.table + Size{split->feature} * kStrips * kVectorBytes;
      unroll<kStrips>([&](auto i) MAXMORPH_INLINE {
        const Bytes pixels =
            FullVectorAccess{}.load<std::int8_t>(feature_strips + i * kVectorBytes);
        leaves[i] = replace_where_greater(leaves[i], from, to, pixels, threshold);
      });
    }
    const auto add_leaf_values = [&](auto has_many_leaves) MAXMORPH_INLINE {
      unroll<kStrips>([&](auto i) MAXMORPH_INLINE {
        add_table_entries<has_many_leaves>(sums[i], tree->values.floats, tree->values.bytes,
                                           leaves[i]);
      });
    };
    tree->split_count < kTableSize / 2 ? add_leaf_values(Constant<false>{})
                                       : add_leaf_values(Constant<true>{});
  }

  float totals[kStrips][4 * kLanes];
  unroll<4 * kStrips>(
      [&](auto i) MAXMORPH_INLINE { store(totals[i / 4] + i % 4 * kLanes, sums[i / 4][i % 4]); });
  for (int i = 0; i < kStrips; ++i) {
    float* scores = job.scores + i * kVectorBytes;
    unroll<kVectorBytes>([&](auto x)
                             MAXMORPH_INLINE { scores[x] = totals[i][get_entry_index(x)]; });
  }
}

void apply_link(const ScoreRows& job) {
  const auto [scores, pitch, class_count, width, link] = job;
  if (link == Link::Identity) return;
  for (float* first = scores; first < scores + width; first += kLanes) {
    if (link == Link::Logistic) {
      const Floats logit = load(first), smaller_odds = compute_exp(-max(logit, -logit));
      const Floats major = 1.0f / (1.0f + smaller_odds), minor = smaller_odds * major;
      store(first, logit > 0 ? minor : major);
      store(first + pitch, logit > 0 ? major : minor);
      continue;
    }
    const float* end = first + class_count * pitch;
    Floats maximum = load(first), total = {};
    for (float* row = first; row < end; row += pitch) maximum = max(maximum, load(row));
    for (float* row = first; row < end; row += pitch) {
      store(row, compute_exp(load(row) - maximum));
      total += load(row);
    }
    for (float* row = first; row < end; row += pitch) store(row, load(row) / total);
  }
}

void assign_labels(const ScoreRows& job, float logit_threshold, const std::uint8_t* codes,
                   std::uint8_t* __restrict labels) {
  const auto [scores, pitch, class_count, width, link] = job;
  float* best = scores;
  if (link == Link::Logistic) {
    const std::uint8_t first = codes[0], second = codes[1];
    for (Size x = 0; x < width; ++x) labels[x] = best[x] > logit_threshold ? second : first;
    return;
  }
  __builtin_memset(labels, codes[0], width);
  for (Size label = 1; label < class_count; ++label) {
    const float* row = scores + label * pitch;
    const std::uint8_t code = codes[label];
    for (Size x = 0; x < width; ++x) labels[x] = row[x] > best[x] ? code : labels[x];
    for (Size x = 0; x < width; ++x) best[x] = max(row[x], best[x]);
  }
}

}  // namespace

extern constinit const ForestKernels forest_kernels{
    .gather_strips = gather_strips,
    .gather_segments = gather_segments,
    .score_small_trees = score_small_trees,
    .apply_link = apply_link,
    .assign_labels = assign_labels,
};

}  // namespace maxmorph::MAXMORPH_ISA
