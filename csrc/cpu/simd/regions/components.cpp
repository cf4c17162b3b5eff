// Connected components on bitmaps. A pixel's run is found by counting the run starts up to it.
#include "cpu/regions/kernels.h"
#include "cpu/runtime/thread_pool.h"
#include "cpu/simd/regions/vectors.h"

namespace maxmorph::regions::MAXMORPH_ISA {
namespace {

using Words = Vector<Word>;

MAXMORPH_ALWAYS_INLINE int count_bits(Word bits) { return __builtin_popcountll(bits); }
// The bits up to and including the lowest set bit.
MAXMORPH_ALWAYS_INLINE Word mask_through_lowest(Word bits) { return bits ^ (bits - 1); }
MAXMORPH_ALWAYS_INLINE bool is_zero(Words words) { return get_byte_mask(words != 0) == 0; }

MAXMORPH_ALWAYS_INLINE Words load_term(BitTerm term, Size word) {
  const Word* source = term.bitmap + word + (term.offset >> 6);
  const int shift = term.offset & 63;
  return load(source) >> shift | load(source + 1) << 1 << (63 - shift);
}

void pack_bits(const std::uint8_t* pixels, Size pixel_count, bool invert, Word* bitmap) {
  const Word flipped = invert ? 0 : ~Word{};
  for (; pixel_count >= 64; pixel_count -= 64, pixels += 64) {
    Word zeros = 0;
    for (int i = 0; i < 64; i += kVectorBytes) {
      zeros |= Word{get_byte_mask(load(pixels + i) == 0)} << i;
    }
    *bitmap++ = zeros ^ flipped;
  }
  if (pixel_count == 0) return;
  Word bits = 0;
  for (int i = 0; i < pixel_count; ++i) bits |= Word{(pixels[i] == 0) == invert} << i;
  *bitmap = bits;
}

Size index_runs(const RunBitmaps& bitmaps, const Word* has_predecessor, Span words,
                Size run_count) {
  const RunBitmaps runs = bitmaps;
  Word previous = runs.foreground[words.begin - 1];
  for (Size word = words.begin; word < words.end; ++word) {
    const Word bits = runs.foreground[word];
    const Word continued =
        has_predecessor ? (bits << 1 | previous >> 63) & has_predecessor[word] : 0;
    runs.run_starts[word] = bits & ~continued;
    runs.run_counts[word] = run_count;
    run_count += count_bits(bits & ~continued);
    previous = bits;
  }
  return run_count;
}

// Union by lowest index, with path halving. The first step towards the roots is unconditional,
// because on noisy images no branch on the depth can be predicted.
MAXMORPH_ALWAYS_INLINE void merge_sets(RunIndex* parents, RunIndex a, RunIndex b) {
  if (parents[a] == parents[b]) return;
  RunIndex root_a = parents[parents[a]], root_b = parents[parents[b]];
  while ((parents[root_a] ^ root_a) | (parents[root_b] ^ root_b)) {
    root_a = parents[root_a] = parents[parents[root_a]];
    root_b = parents[root_b] = parents[parents[root_b]];
  }
  const RunIndex root = min(root_a, root_b);
  parents[root_a ^ root_b ^ root] = parents[a] = parents[b] = root;
}

MAXMORPH_ALWAYS_INLINE Words find_edges(const EdgeRule& rule, Words edges, Size word) {
  for (Size i = 0; i < rule.required_count; ++i) edges &= load_term(rule.required[i], word);
  for (Size i = 0; i < rule.redundant_count && !is_zero(edges); ++i) {
    const BitClause& clause = rule.redundant[i];
    Words is_redundant = load_term(clause.terms[0], word);
    for (int j = 1; j < clause.count; ++j) is_redundant &= load_term(clause.terms[j], word);
    edges &= ~is_redundant;
  }
  return edges;
}

// The edges of one offset in one word, with the run starts and run counts at both of their ends.
struct WordEdges {
  Word edges, starts, other_starts;
  RunIndex base, other_base;

  RunIndex get_run(Word prefix) const { return base + count_bits(starts & prefix); }
  RunIndex get_other(Word prefix) const { return other_base + count_bits(other_starts & prefix); }
};

MAXMORPH_ALWAYS_INLINE void merge_edges(const WordEdges& word, RunIndex first_run,
                                        RunIndex* parents) {
  for (Word bits = word.edges; bits; bits &= bits - 1) {
    const Word prefix = mask_through_lowest(bits);
    const RunIndex other = word.get_other(prefix);
    if (other >= first_run) merge_sets(parents, word.get_run(prefix), other);
  }
}

// Adds singleton runs, each with one edge, to the sets at the other ends.
MAXMORPH_ALWAYS_INLINE void attach_runs(const WordEdges& word, RunIndex first_run,
                                        RunIndex* parents) {
  // In stripes and dithering, consecutive runs continue consecutive runs: copy whole vectors.
  constexpr int kCount = kLanes<RunIndex>;
  if (const RunIndex count = count_bits(word.edges); count >= 16) {
    const Word first = mask_through_lowest(word.edges),
               last = ~Word{} >> __builtin_clzll(word.edges);
    const RunIndex run = word.get_run(first), other = word.get_other(first);
    // The carry of this addition marks the end of each other run that has an edge.
    const Word inner = ~word.other_starts >> 1;
    const Word other_ends = ((inner + (word.edges & inner)) | word.edges) & ~inner;
    if ((word.get_run(last) - run == count - 1) & (word.get_other(last) - other == count - 1) &
        (RunIndex(count_bits(other_ends)) == count) & (other >= first_run)) {
      for (RunIndex i = 0; i < count; i += kCount) {
        const RunIndex start = min(i, count - kCount);
        store(parents + run + start, load(parents + other + start));
      }
      return;
    }
  }
  for (Word bits = word.edges; bits; bits &= bits - 1) {
    const Word prefix = mask_through_lowest(bits);
    const RunIndex other = word.get_other(prefix);
    if (other >= first_run) parents[word.get_run(prefix)] = parents[other];
  }
}

// Calls Visit for each word of a vector that has edges of one offset.
template <auto Visit>
MAXMORPH_ALWAYS_INLINE void for_each_word(const RunBitmaps& runs, Size group, Size offset,
                                          Words edges, RunIndex first_run, RunIndex* parents) {
  std::uint32_t lanes = get_byte_mask(edges != 0) & 0x0101'0101;
  if (!lanes) return;
  const Words neighbor_starts = load_term({runs.run_starts, offset}, group);
  const Word before_neighbor = (Word{1} << (offset & 63)) - 1;
  for (; lanes; lanes &= lanes - 1) {
    const int lane = __builtin_ctz(lanes) / 8;
    const Size word = group + lane, neighbor_word = word + (offset >> 6);
    const RunIndex other_base = runs.run_counts[neighbor_word] +
                                count_bits(runs.run_starts[neighbor_word] & before_neighbor);
    Visit({edges[lane], runs.run_starts[word], neighbor_starts[lane], runs.run_counts[word],
           other_base},
          first_run, parents);
  }
}

// Returns the first pixel with an edge in each run that starts within its word. The addition
// carries each start bit along its run, up to the first edge or the run's end.
MAXMORPH_ALWAYS_INLINE Words find_first_edges(Words foreground, Words starts, Words edges) {
  const Words passable = (foreground & ~starts) >> 1 & ~edges;
  return (passable + starts) & ~passable & edges;
}

void merge_runs(const RunBitmaps& bitmaps, const EdgeRule* rules, Size rule_count, Span words,
                RunIndex first_run, RunIndex* parents) {
  constexpr Size kBatchSize = 16;
  const RunBitmaps runs = bitmaps;
  for (Size group = words.begin; group < words.end; group += kLanes<Word>) {
    const Words foreground = load(runs.foreground + group);
    if (is_zero(foreground)) continue;
    for (Size batch = 0; batch < rule_count; batch += kBatchSize) {
      const Size count = min(rule_count - batch, kBatchSize);
      Words edges[kBatchSize], all_edges{};
      for (Size i = 0; i < count; ++i) {
        all_edges |= edges[i] = find_edges(rules[batch + i], foreground, group);
      }
      if (is_zero(all_edges)) continue;
      // Most edges are the first of their run, which joins the other's set without a search.
      if (batch == 0 && first_run > 0) {
        Words first_edges = find_first_edges(foreground, load(runs.run_starts + group), all_edges);
        for (Size i = 0; i < count; ++i) {
          const Words chosen = edges[i] & first_edges;
          edges[i] ^= chosen, first_edges ^= chosen;
          for_each_word<attach_runs>(runs, group, rules[i].offset, chosen, first_run, parents);
        }
      }
      for (Size i = 0; i < count; ++i) {
        for_each_word<merge_edges>(runs, group, rules[batch + i].offset, edges[i], first_run,
                                   parents);
      }
    }
  }
}

// A parent precedes its children, so its entry holds the label already.
RunIndex assign_labels(Span runs, RunIndex label_count, RunIndex* parents) {
  constexpr int kCount = kLanes<RunIndex>;
  for (Size begin = runs.begin; begin < runs.end; begin += kCount) {
    RunIndex* const block = parents + begin;
    if (begin + kCount <= runs.end && get_byte_mask(load(block) >= RunIndex(begin)) == 0) {
      for (int i = 0; i < kCount; ++i) block[i] = parents[block[i]];
      continue;
    }
    for (Size run = begin, end = min(begin + kCount, runs.end); run < end; ++run) {
      const RunIndex parent = parents[run];
      parents[run] = label_count += parent == run;
      parents[run] = parents[parent];
    }
  }
  return label_count;
}

// Extends `bits` to their whole runs. `continuing` marks the pixels that continue a run.
MAXMORPH_ALWAYS_INLINE Word fill_runs(Word bits, Word continuing) {
  // The carry of an addition fills towards the high bits.
  const Word continued = continuing >> 1, upward = (continued + (bits & continued)) ^ continued;
  for (int step = 1; step < 64; step *= 2) {
    bits |= (bits & continuing) >> step;
    continuing &= continuing << step;
  }
  return bits | upward;
}

bool flood_fill(const RunBitmaps& bitmaps, const FloodFill& arguments) {
  const RunBitmaps runs = bitmaps;
  const FloodFill fill = arguments;
  Size *queue = fill.queues, *next_queue = queue + fill.word_count + 1, count = 0;
  const auto reach = [&](Size word, Word bits) {
    if (!(bits &= fill.unreached[word])) return;
    fill.unreached[word] ^= bits;
    next_queue[count] = word;
    count += fill.frontier[word] == 0;
    fill.frontier[word] |= bits;
  };
  for (Size word = 0; word < fill.word_count; ++word) reach(word, fill.seeds[word]);
  for (Size visit_count = 0, unchecked_moves = 0; count > 0;) {
    if ((visit_count += count) > fill.max_visit_count) return false;
    Size *const begin = next_queue, *const end = begin + count;
    next_queue = queue, queue = begin, count = 0;
    for (const Size* entry = begin; entry < end; ++entry) {
      if ((unchecked_moves += fill.move_count) > (1 << 20)) unchecked_moves = 0, check_interrupt();
      const Size word = *entry;
      const Word bits =
          fill_runs(fill.frontier[word], runs.foreground[word] & ~runs.run_starts[word]);
      fill.frontier[word] = 0;
      fill.unreached[word] &= ~bits;
      for (const EdgeRule* move = fill.moves; move < fill.moves + fill.move_count; ++move) {
        const Size target = word + (move->offset >> 6);
        const int shift = move->offset & 63;
        const Word targets = fill.unreached[target] >> shift | fill.unreached[target + 1]
                                                                   << 1 << (63 - shift);
        Word sources = bits & targets;
        if (!sources) continue;
        for (Size i = 0; i < move->required_count; ++i)
          sources &= load_term(move->required[i], word)[0];
        reach(target, sources << shift);
        reach(target + 1, sources >> 1 >> (63 - shift));
      }
    }
  }
  for (Size word = 0; word < fill.word_count; word += kLanes<Word>) {
    store(runs.foreground + word, load(runs.foreground + word) & ~load(fill.unreached + word));
  }
  return true;
}

void select_seeded(const RunBitmaps& bitmaps, const Word* seeds, Span words, const RunIndex* labels,
                   std::uint8_t* is_selected) {
  const RunBitmaps runs = bitmaps;
  for (Size word = words.begin; word < words.end; ++word) {
    const Word inside = seeds[word] & runs.foreground[word], starts = runs.run_starts[word];
    for (Word bits = inside & (starts | ~(inside << 1)); bits; bits &= bits - 1) {
      const RunIndex run = runs.run_counts[word] + count_bits(starts & mask_through_lowest(bits));
      is_selected[labels[run]] = 1;
    }
  }
}

void add_sizes(const RunBitmaps& bitmaps, Span words, const RunIndex* labels, Size* sizes) {
  const RunBitmaps runs = bitmaps;
  const RunIndex* label = labels + runs.run_counts[words.begin];
  // The pixels of the current run before the word, less those of earlier runs within it.
  Size pending = 0;
  for (Size word = words.begin; word < words.end; ++word) {
    const Word foreground = runs.foreground[word];
    for (Word starts = runs.run_starts[word]; starts; starts &= starts - 1) {
      const int preceding = count_bits(foreground & (starts - 1) & ~starts);
      sizes[*label++] += pending + preceding;
      pending = -preceding;
    }
    pending += count_bits(foreground);
  }
  sizes[*label] += pending;
}

#if defined(__AVX2__)
// counts[bits][i] is the number of set bits below bit i.
struct PrefixCountTable {
  alignas(32) int counts[128][8] = {};
  constexpr PrefixCountTable() {
    for (int bits = 0; bits < 128; ++bits) {
      for (int i = 1; i < 8; ++i) counts[bits][i] = counts[bits][i - 1] + (bits >> (i - 1) & 1);
    }
  }
};
constexpr PrefixCountTable kPrefixCounts;
#endif

void write_labels(const RunBitmaps& bitmaps, Span words, const RunIndex* labels, RunIndex* output) {
  const RunBitmaps runs = bitmaps;
  for (Size word = words.begin; word < words.end; ++word, output += 64) {
    const Word foreground = runs.foreground[word], starts = runs.run_starts[word];
    const RunIndex* label = labels + runs.run_counts[word];
    if ((foreground == 0) | ((~foreground | starts) == 0)) {
      const auto value = broadcast<RunIndex>(foreground ? *label : 0);
      for (int i = 0; i < 64; i += kLanes<RunIndex>) store(output + i, value);
      continue;
    }
#if defined(__AVX2__)
    for (int i = 0; i < 64; i += 8) {
      const auto candidates = load(label + count_bits(starts << (63 - i)));
      const auto values =
          __builtin_ia32_permvarsi256(reinterpret_cast<Vector<int>>(candidates),
                                      load<int>(kPrefixCounts.counts[starts >> (i + 1) & 127]));
      const Vector<int> lane_bits = Vector<int>{1, 2, 4, 8, 16, 32, 64, 128} << i % 32;
      const auto is_foreground = (broadcast<int>(foreground >> (i & 32)) & lane_bits) == lane_bits;
      store(output + i, reinterpret_cast<Vector<RunIndex>>(values & is_foreground));
    }
#else
    for (int i = 0; i < 64; ++i) {
      label += starts >> i & 1;
      output[i] = *label & -RunIndex(foreground >> i & 1);
    }
#endif
  }
}

void keep_selected(const RunBitmaps& bitmaps, Span words, const RunIndex* labels,
                   const std::uint8_t* is_selected) {
  const RunBitmaps runs = bitmaps;
  const RunIndex* label = labels + runs.run_counts[words.begin];
  Word state = -Word{is_selected[*label]};
  for (Size word = words.begin; word < words.end; ++word) {
    // Each run overwrites the selection from its start to the end of the word.
    Word bits = state;
    for (Word starts = runs.run_starts[word]; starts; starts &= starts - 1) {
      const Word next_state = -Word{is_selected[*++label]};
      bits ^= (state ^ next_state) & (starts | -starts);
      state = next_state;
    }
    runs.foreground[word] &= bits;
  }
}

void unpack_bits(const Word* bitmap, Size word_count, bool invert, std::uint8_t* output) {
  using Bytes = Vector<std::uint8_t>;
  const auto lane_bits = reinterpret_cast<Bytes>(broadcast<Word>(0x8040'2010'0804'0201));
  for (Size word = 0; word < word_count; ++word, output += 64) {
    const Word bits = bitmap[word] ^ -Word{invert};
    for (int i = 0; i < 64; i += kVectorBytes) {
      // Lane j gets the byte that contains bit i + j.
#if defined(__AVX2__)
      const auto copies = reinterpret_cast<Bytes>(broadcast<std::uint32_t>(bits >> i));
      const Bytes bytes = permute<[](int lane) { return lane / 16 * 16 + lane / 8; }>(copies);
#else
      const auto bytes =
          reinterpret_cast<Bytes>(Words{(bits >> i & 255) * 0x0101'0101'0101'0101,
                                        (bits >> (i + 8) & 255) * 0x0101'0101'0101'0101});
#endif
      store(output + i, min(bytes & lane_bits, broadcast<std::uint8_t>(1)));
    }
  }
}

}  // namespace

const ComponentKernels& get_component_kernels() {
  static constexpr ComponentKernels kKernels{
      pack_bits,     index_runs, merge_runs,   assign_labels, flood_fill,
      select_seeded, add_sizes,  write_labels, keep_selected, unpack_bits};
  return kKernels;
}

}  // namespace maxmorph::regions::MAXMORPH_ISA
