// Connected components: union-find over the runs of a bit-packed image.
//
// The image is packed without padding, so its shape does not affect the cost. One bitmap for each
// axis marks the pixels that have a predecessor on it, and masks the edges that would wrap around.
#include <cstring>
#include <limits>
#include <optional>
#include <stdexcept>

#include "cpu/regions/kernels.h"
#include "cpu/regions/regions.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/thread_pool.h"

namespace maxmorph::regions {
namespace {

constexpr Size kWordsPerTask = 1024;
// Smaller images are processed faster than a second thread can start on them.
constexpr Size kMinWordsPerBand = 256;
constexpr Size kItemsPerInterruptCheck = 1 << 20;

// A flood fill may visit one word for this many runs of the image.
constexpr Size kRunsPerFloodVisit = 10;

// Calls body(span) for consecutive parts of `range` on the calling thread.
template <class Body>
void for_each_chunk(Span range, Size chunk_size, Body body) {
  for (Size begin = range.begin; begin < range.end; begin += chunk_size) {
    if (begin > range.begin) check_interrupt();
    body(Span{begin, std::min(begin + chunk_size, range.end)});
  }
}

Word load_term(BitTerm term, Size word) {
  const Word* const source = term.bitmap + word + (term.offset >> 6);
  return source[0] >> (term.offset & 63) | source[1] << 1 << (63 - (term.offset & 63));
}

// Inverts bits [begin, end).
void flip_bits(Word* bitmap, Size begin, Size end) {
  if (begin >= end) return;
  for (Size word = begin >> 6; word < end >> 6; ++word) bitmap[word] = ~bitmap[word];
  bitmap[begin >> 6] ^= (Word{1} << (begin & 63)) - 1;
  if (end & 63) bitmap[end >> 6] ^= (Word{1} << (end & 63)) - 1;
}

// Sets all bits but the first `stride` of every `period`.
void fill_predecessor_bitmap(Word* bitmap, Size word_count, Size stride, Size period) {
  // The words repeat after `period` of them.
  Size filled = std::min(word_count, period);
  std::memset(bitmap, 0xff, filled * sizeof(Word));
  for (Size begin = 0; begin < 64 * filled; begin += period) {
    flip_bits(bitmap, begin, std::min(begin + stride, 64 * filled));
  }
  for (; filled < word_count; filled *= 2) {
    std::memcpy(bitmap + filled, bitmap, std::min(filled, word_count - filled) * sizeof(Word));
  }
}

class Components {
 public:
  explicit Components(const Connectivity& connectivity)
      : connectivity_(connectivity),
        axis_count_(connectivity.shape.size()),
        pixel_count_(count_pixels(connectivity.shape)),
        word_count_(round_up(divide_up(pixel_count_, 64), kWordAlignment)),
        strides_(compute_strides(connectivity.shape)),
        // No offset exceeds twice the first stride, and loads take whole vectors.
        margin_(round_up(strides_[0] / 32 + 8, kWordAlignment)),
        bitmaps_((kFirstAxisBitmap + axis_count_) * (word_count_ + 2 * margin_) * sizeof(Word)),
        runs_{get_bitmap(kForeground), get_bitmap(kRunStarts),
              reinterpret_cast<RunIndex*>(get_bitmap(kRunCounts))} {
    for (Size index = 0; index < kFirstAxisBitmap + axis_count_; ++index) {
      std::memset(get_bitmap(index) - margin_, 0, margin_ * sizeof(Word));
      std::memset(get_bitmap(index) + word_count_ - kWordAlignment, 0,
                  (margin_ + kWordAlignment) * sizeof(Word));
    }
    for (Size axis = 0; axis < axis_count_; ++axis) {
      fill_predecessor_bitmap(get_predecessor_bitmap(axis), word_count_ + margin_, strides_[axis],
                              strides_[axis] * connectivity.shape[axis]);
    }
  }

  // Loads the foreground, which includes the seeds if there are any, and finds its runs.
  void load(const std::uint8_t* image, bool invert, const std::uint8_t* seeds = nullptr,
            bool invert_seeds = false) {
    const Split tasks{pixel_count_, 4 * 64 * kWordsPerTask};
    parallel_for(tasks.count(), [&](Size task) {
      const Span pixels = tasks[task];
      Word* const foreground = runs_.foreground + pixels.begin / 64;
      kernels_.pack_bits(image + pixels.begin, pixels.size(), invert, foreground);
      if (!seeds) return;
      Word* const seed_bits = get_bitmap(kSeeds) + pixels.begin / 64;
      kernels_.pack_bits(seeds + pixels.begin, pixels.size(), invert_seeds, seed_bits);
      for (Size i = 0; i < divide_up(pixels.size(), 64); ++i) foreground[i] |= seed_bits[i];
    });
    const Word* const has_predecessor =
        connects_axis(axis_count_ - 1) ? get_predecessor_bitmap(axis_count_ - 1) : nullptr;
    // The extra word gives the total to the last band.
    for_each_chunk({0, word_count_ + 1}, kItemsPerInterruptCheck, [&](Span words) {
      run_count_ = kernels_.index_runs(runs_, has_predecessor, words, run_count_);
    });
  }

  // Assigns a label to each run, and returns the number of labels.
  Size compute_labels() {
    if (run_count_ >= std::numeric_limits<RunIndex>::max()) {
      throw std::length_error("the image must have fewer than 2**32 - 1 runs of connected pixels");
    }
    labels_ = label_memory_.emplace((run_count_ + 9) * sizeof(RunIndex)).as<RunIndex>();
    labels_[0] = 0;
    merge_runs();
    RunIndex label_count = 0;
    for_each_chunk({1, run_count_ + 1}, kItemsPerInterruptCheck, [&](Span runs) {
      label_count = kernels_.assign_labels(runs, label_count, labels_);
    });
    return label_count;
  }

  void add_sizes(Size* sizes) const {
    for_each_chunk({0, word_count_}, 16 * kWordsPerTask,
                   [&](Span words) { kernels_.add_sizes(runs_, words, labels_, sizes); });
  }

  void add_border_seeds(bool has_seeds, std::uint64_t border_axes) {
    Word* const seeds = get_bitmap(kSeeds);
    if (!has_seeds) std::memset(seeds, 0, word_count_ * sizeof(Word));
    for (Size axis = 0; axis < axis_count_; ++axis) {
      if (!(border_axes >> axis & 1)) continue;
      // A pixel is last on the axis if the one a stride later is first.
      const BitTerm next{get_predecessor_bitmap(axis), strides_[axis]};
      for (Size word = 0, end = word_count_; word < end; ++word) {
        seeds[word] |= ~(next.bitmap[word] & load_term(next, word));
      }
    }
  }

  // Reduces the foreground to what a breadth-first search reaches from the seeds. Returns false,
  // with nothing changed, if that takes more than a fraction of the time to label all runs.
  bool try_flood_fill() {
    const Size max_visit_count = run_count_ / kRunsPerFloodVisit;
    const Word* const seeds = get_bitmap(kSeeds);
    for (Size word = 0, end = word_count_, count = 0; word < end; ++word) {
      count += (seeds[word] & runs_.foreground[word]) != 0;
      if (2 * count > max_visit_count) return false;
    }
    const Size move_count = 2 * connectivity_.count_neighbors();
    const Scratch moves((move_count + 1) * sizeof(EdgeRule));
    const Scratch terms((move_count + 1) * axis_count_ * sizeof(BitTerm));
    for (Size i = 0; i < move_count; ++i) {
      moves.as<EdgeRule>()[i] = make_move(connectivity_.get_steps(i / 2), i % 2 ? -1 : 1,
                                          terms.as<BitTerm>() + i * axis_count_);
    }
    const Size padded_count = word_count_ + 2 * margin_;
    const Scratch bitmaps(2 * padded_count * sizeof(Word));
    const Scratch queues(2 * (word_count_ + 1) * sizeof(Size));
    Word* const unreached = bitmaps.as<Word>();
    Word* const frontier = unreached + padded_count;
    std::memcpy(unreached, runs_.foreground - margin_, padded_count * sizeof(Word));
    std::memset(frontier, 0, padded_count * sizeof(Word));
    return kernels_.flood_fill(
        runs_, {seeds, moves.as<EdgeRule>(), move_count, word_count_, max_visit_count,
                unreached + margin_, frontier + margin_, queues.as<Size>()});
  }

  void select_seeded(std::uint8_t* is_selected) const {
    for_each_chunk({0, word_count_}, 16 * kWordsPerTask, [&](Span words) {
      kernels_.select_seeded(runs_, get_bitmap(kSeeds), words, labels_, is_selected);
    });
  }

  void write_labels(RunIndex* output) const {
    write_output(output, kWordsPerTask, [&](Span words, RunIndex* destination) {
      kernels_.write_labels(runs_, words, labels_, destination);
    });
  }

  // Writes the foreground as bools: only the selected labels, unless `is_selected` is null.
  void write_foreground(const std::uint8_t* is_selected, bool invert, std::uint8_t* output) {
    write_output(output, 2 * kWordsPerTask, [&](Span words, std::uint8_t* destination) {
      if (is_selected) kernels_.keep_selected(runs_, words, labels_, is_selected);
      kernels_.unpack_bits(runs_.foreground + words.begin, words.size(), invert, destination);
    });
  }

 private:
  enum BitmapIndex { kForeground, kRunStarts, kRunCounts, kSeeds, kFirstAxisBitmap };

  Word* get_bitmap(Size index) const {
    return bitmaps_.as<Word>() + index * (word_count_ + 2 * margin_) + margin_;
  }
  Word* get_predecessor_bitmap(Size axis) const { return get_bitmap(kFirstAxisBitmap + axis); }

  // Holds for the pixels from which a step of -1 or 1 on the axis stays inside the image.
  BitTerm get_bounds_term(Size axis, int step) const {
    return {get_predecessor_bitmap(axis), step > 0 ? strides_[axis] : 0};
  }

  // Whether the neighbourhood contains `steps` or its negation. The steps are not all zero.
  bool contains(const std::int8_t* steps) const {
    const int sign = -*std::find_if(steps, steps + axis_count_, [](int step) { return step != 0; });
    // The neighbours are sorted.
    for (Size low = 0, high = connectivity_.count_neighbors(); low < high;) {
      const Size middle = (low + high) / 2;
      const std::int8_t* const other = connectivity_.get_steps(middle);
      Size axis = 0;
      while (axis < axis_count_ && other[axis] == sign * steps[axis]) ++axis;
      if (axis == axis_count_) return true;
      other[axis] < sign* steps[axis] ? low = middle + 1 : high = middle;
    }
    return false;
  }

  bool connects_axis(Size axis) const {
    std::int8_t steps[kMaxAxes] = {};
    steps[axis] = -1;
    return contains(steps);
  }

  // Returns a rule that only keeps sign * steps inside the image. The margins do so on axis 0.
  EdgeRule make_move(const std::int8_t* steps, int sign, BitTerm* required) const {
    EdgeRule rule{0, required, nullptr, 0, 0};
    for (Size axis = 0; axis < axis_count_; ++axis) {
      const int step = sign * steps[axis];
      rule.offset += step * strides_[axis];
      if (step && axis > 0) required[rule.required_count++] = get_bounds_term(axis, step);
    }
    return rule;
  }

  // Fills a rule whose arrays have room for axis_count_ + 1 terms and 2 * axis_count_ clauses.
  // An edge is redundant if edges that come earlier in a well-founded order imply it: by fewer
  // nonzero steps, then by a later axis, then by an earlier position, then by a lower offset.
  EdgeRule make_rule(const std::int8_t* steps, BitTerm* required, BitClause* redundant) const {
    EdgeRule rule = make_move(steps, 1, required);
    rule.redundant = redundant;
    Size step_count = 0, last_axis = 0;
    for (Size axis = 0; axis < axis_count_; ++axis) {
      if (steps[axis]) ++step_count, last_axis = axis;
    }
    // Runs already contain the edges along the last axis.
    if (step_count == 1 && last_axis == axis_count_ - 1) return {};
    const Word* const pixels = runs_.foreground;
    required[rule.required_count++] = {pixels, rule.offset};
    for (Size axis = axis_count_; axis-- > 0;) {
      const Size stride = strides_[axis];
      if (!connects_axis(axis)) continue;
      if (steps[axis] == 0 && (step_count > 1 || axis > last_axis)) {
        // The parallel edge one step earlier on this axis.
        redundant[rule.redundant_count++] = {
            {{pixels, -stride}, {pixels, rule.offset - stride}, get_bounds_term(axis, -1)}, 3};
      } else if (steps[axis] != 0 && step_count > 1) {
        // A path of two shorter edges.
        std::int8_t remainder[kMaxAxes];
        std::memcpy(remainder, steps, axis_count_);
        remainder[axis] = 0;
        if (!contains(remainder)) continue;
        redundant[rule.redundant_count++] = {{{pixels, steps[axis] * stride}}, 1};
        if (step_count == 2) continue;
        redundant[rule.redundant_count++] = {{{pixels, rule.offset - steps[axis] * stride}}, 1};
      }
    }
    if (step_count == 2 && steps[0] && steps[last_axis] > 0) {
      // The other three sides of a diamond, as in dithered images.
      std::int8_t mirrored[kMaxAxes];
      std::memcpy(mirrored, steps, axis_count_);
      mirrored[last_axis] = -1;
      const BitTerm side{pixels, -strides_[0] - strides_[last_axis]}, top{pixels, -2 * strides_[0]};
      if (contains(mirrored)) {
        redundant[rule.redundant_count++] = {{side, top, get_bounds_term(last_axis, -1)}, 3};
      }
    }
    return rule;
  }

  // Bands merge their own runs in parallel; the edges between bands follow serially. The sets do
  // not depend on the bands, and so the labels do not depend on the thread count.
  void merge_runs() {
    const Size neighbor_count = connectivity_.count_neighbors();
    const Scratch rule_memory((neighbor_count + 1) * sizeof(EdgeRule));
    const Scratch term_memory((neighbor_count + 1) * (axis_count_ + 1) * sizeof(BitTerm));
    const Scratch clause_memory((neighbor_count + 1) * 2 * axis_count_ * sizeof(BitClause));
    EdgeRule* const rules = rule_memory.as<EdgeRule>();
    Size rule_count = 0, max_offset = 0;
    for (Size i = 0; i < neighbor_count; ++i) {
      const EdgeRule rule =
          make_rule(connectivity_.get_steps(i), term_memory.as<BitTerm>() + i * (axis_count_ + 1),
                    clause_memory.as<BitClause>() + i * 2 * axis_count_);
      if (rule.offset >= 0) continue;
      rules[rule_count++] = rule;
      max_offset = std::max(max_offset, -rule.offset);
    }
    const Size chunk_size = round_up(divide_up(16 * kWordsPerTask, rule_count + 1), kWordAlignment);
    const auto merge = [&](Span range, RunIndex first_run) {
      for_each_chunk(range, chunk_size, [&](Span words) {
        kernels_.merge_runs(runs_, rules, rule_count, words, first_run, labels_);
      });
    };
    // A run of the previous band may extend a whole row into this one.
    const Size seam = round_up((max_offset + connectivity_.shape.back()) / 64 + 1, kWordAlignment);
    const Size band_count = std::clamp<Size>(word_count_ / std::max(4 * seam, kMinWordsPerBand), 1,
                                             get_thread_count() == 1 ? 1 : 2 * get_thread_count());
    const Split bands{word_count_, round_up(divide_up(word_count_, band_count), kWordAlignment)};
    parallel_for(bands.count(), [&](Size band) {
      const Span words = bands[band];
      const RunIndex first_run = runs_.run_counts[words.begin] + 1;
      const RunIndex end_run = runs_.run_counts[words.end] + 1;
      for (RunIndex *const parents = labels_, run = first_run; run < end_run; ++run) {
        parents[run] = run;
      }
      merge(words, first_run);
    });
    for (Size band = 1; band < bands.count(); ++band) {
      merge({bands[band].begin, std::min(bands[band].begin + seam, word_count_)}, 0);
    }
  }

  template <class T, class Write>
  void write_output(T* output, Size words_per_task, Write write) const {
    const Size whole_words = pixel_count_ / 64;
    const Split tasks{whole_words, words_per_task};
    parallel_for(tasks.count(),
                 [&](Size task) { write(tasks[task], output + 64 * tasks[task].begin); });
    T last_word[64];
    write(Span{whole_words, whole_words + 1}, last_word);
    std::memcpy(output + 64 * whole_words, last_word, pixel_count_ % 64 * sizeof(T));
  }

  const ComponentKernels& kernels_ = get_component_kernels();
  const Connectivity& connectivity_;
  const Size axis_count_, pixel_count_, word_count_;
  const Strides strides_;
  const Size margin_;
  const Scratch bitmaps_;
  const RunBitmaps runs_;
  Size run_count_ = 0;
  std::optional<Scratch> label_memory_;
  // For each run, its parent in the union-find forest, and finally its label.
  RunIndex* labels_ = nullptr;
};

template <class T>
void remove_small_labels(const T* labels, Size count, Size label_limit, Size max_size, T* result) {
  const Scratch memory(label_limit * sizeof(Size));
  Size* const sizes = memory.as<Size>();
  std::memset(sizes, 0, label_limit * sizeof(Size));
  // Uniform blocks, which are most of a label image, need one table access each.
  constexpr Size kBlockSize = 16;
  const auto is_uniform = [&](Size begin) {
    return begin + kBlockSize <= count &&
           std::memcmp(labels + begin, labels + begin + 1, (kBlockSize - 1) * sizeof(T)) == 0;
  };
  for_each_chunk({0, count}, kItemsPerInterruptCheck, [&](Span pixels) {
    for (Size begin = pixels.begin; begin < pixels.end; begin += kBlockSize) {
      if (is_uniform(begin)) {
        sizes[labels[begin]] += kBlockSize;
      } else {
        for (Size i = begin; i < std::min(begin + kBlockSize, count); ++i) ++sizes[labels[i]];
      }
    }
  });
  const Split tasks{count, 64 * kWordsPerTask};
  parallel_for(tasks.count(), [=](Size task) {
    const Span pixels = tasks[task];
    for (Size i = pixels.begin; i < pixels.end; ++i) {
      result[i] = labels[i] & -T{sizes[labels[i]] > max_size};
    }
  });
}

}  // namespace

Size label_components(const std::uint8_t* image, const Connectivity& connectivity,
                      std::uint32_t* labels) {
  Components components(connectivity);
  components.load(image, false);
  const Size label_count = components.compute_labels();
  components.write_labels(labels);
  return label_count;
}

void remove_small_components(const std::uint8_t* image, const Connectivity& connectivity,
                             Size max_size, bool invert, std::uint8_t* result) {
  Components components(connectivity);
  components.load(image, invert);
  const Size label_limit = components.compute_labels() + 1;
  const Scratch size_memory(label_limit * sizeof(Size)), selection(label_limit);
  Size* const sizes = size_memory.as<Size>();
  std::uint8_t* const is_selected = selection.as<std::uint8_t>();
  std::memset(sizes, 0, label_limit * sizeof(Size));
  components.add_sizes(sizes);
  for (Size label = 0; label < label_limit; ++label) is_selected[label] = sizes[label] > max_size;
  components.write_foreground(is_selected, invert, result);
}

void propagate_seeds(const Propagation& propagation, const Connectivity& connectivity,
                     std::uint8_t* result) {
  Components components(connectivity);
  components.load(propagation.mask, propagation.invert_mask, propagation.seeds, propagation.invert);
  components.add_border_seeds(propagation.seeds != nullptr, propagation.border_axes);
  if (components.try_flood_fill()) {
    return components.write_foreground(nullptr, propagation.invert, result);
  }
  const Size label_limit = components.compute_labels() + 1;
  const Scratch selection(label_limit);
  std::uint8_t* const is_selected = selection.as<std::uint8_t>();
  std::memset(is_selected, 0, label_limit);
  components.select_seeded(is_selected);
  components.write_foreground(is_selected, propagation.invert, result);
}

void remove_small_labels(const void* labels, Size count, Size item_size, Size label_limit,
                         Size max_size, void* result) {
  const auto run = [&]<class T>(T) {
    if (item_size != sizeof(T)) return;
    remove_small_labels(static_cast<const T*>(labels), count, label_limit, max_size,
                        static_cast<T*>(result));
  };
  run(std::uint8_t{}), run(std::uint16_t{}), run(std::uint32_t{}), run(std::uint64_t{});
}

}  // namespace maxmorph::regions
