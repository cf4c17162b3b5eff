// Breadth-first propagation on a bit-packed image, one word of 64 pixels at a time.
#include "cpu/morphology/binary_propagation.h"

#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include "cpu/runtime/scratch.h"
#include "cpu/runtime/thread_pool.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

namespace maxmorph {
namespace {

using Word = std::uint64_t;
static_assert(std::endian::native == std::endian::little);

constexpr Size kStepsPerInterruptCheck = 1 << 18;

// Returns one bit for each of `Count` bytes, set if it is nonzero. Higher bits are unspecified.
template <int Count>
Word pack_nonzero(const char* source) {
  Word bits = 0;
#ifdef __SSE2__
  for (int i = 0; i < Count; i += 16) {
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(source + i));
    bits |= Word(_mm_movemask_epi8(_mm_cmpeq_epi8(bytes, _mm_setzero_si128()))) << i;
  }
  return ~bits;
#else
  constexpr Word kLow = 0x7f7f'7f7f'7f7f'7f7f;
  for (int i = 0; i < Count; i += 8) {
    Word bytes;
    std::memcpy(&bytes, source + i, 8);
    bits |= ((((bytes & kLow) + kLow) | bytes) & ~kLow) * 0x0002'0408'1020'4081 >> 56 << i;
  }
  return bits;
#endif
}

// The same for the bits in `required_bits`, reading at most `available` bytes.
inline Word pack_nonzero(const char* source, Size available, Word required_bits) {
  if (available >= 64)
    return required_bits >> 16 ? pack_nonzero<64>(source) : pack_nonzero<16>(source);
  char bytes[64] = {};
  std::memcpy(bytes, source, available);
  return pack_nonzero<64>(bytes);
}

// Writes `value` to each byte whose bit is set, accessing at most `available` bytes.
void set_bytes(char* destination, Size available, Word bits, bool value) {
  static constexpr auto kBytes = [] {
    std::array<Word, 256> bytes{};
    for (int i = 0; i < 256 * 8; ++i) bytes[i / 8] |= Word(i / 8 >> i % 8 & 1) * 255 << i % 8 * 8;
    return bytes;
  }();
  if (bits == 0) return;
  if (bits == ~Word{}) return void(std::memset(destination, value, 64));
  if (available < 64 || bits < 16) {
    for (; bits; bits &= bits - 1) destination[std::countr_zero(bits)] = value;
    return;
  }
  const Word values = value * Word{0x0101'0101'0101'0101};
  for (int i = 0; i < 64; i += 8) {
    Word bytes;
    std::memcpy(&bytes, destination + i, 8);
    bytes ^= (bytes ^ values) & kBytes[bits >> i & 255];
    std::memcpy(destination + i, &bytes, 8);
  }
}

// Maps pixels to bits. Each axis is padded by the element's radius, so that an offset is a single
// number and needs no bounds check.
class BitmapLayout {
 public:
  BitmapLayout(const std::vector<Size>& shape, const std::vector<Span>& boxes)
      : shape_(shape), strides_(shape.size()) {
    const std::size_t axis_count = shape.size();
    Size bits = 1, max_offset = 0;
    for (std::size_t axis = axis_count; axis-- > 0;) {
      Size radius = 0;
      for (std::size_t i = axis; i < boxes.size(); i += axis_count) {
        radius = std::max({radius, -boxes[i].begin, boxes[i].end - 1});
      }
      radius = std::min(radius, shape[axis] - 1);
      if (bits == row_) row_ *= shape[axis], row_axis_ = axis;
      strides_[axis] = bits;
      max_offset += radius * bits;
      bits *= shape[axis] + (axis > 0 ? radius : 0);
      if (radius > 0 && bits > 64) bits = round_up(bits, 64);
    }
    margin_ = max_offset / 64 + 1;
    words_ = divide_up(bits, 64) + 2 * margin_;
  }

  Size get_word_count() const { return words_; }

  // Calls visit(span) with the bit offsets from a pixel to the pixels whose box contains it.
  template <class Visit>
  void for_each_span(const Span* box, const Visit& visit, std::size_t axis = 0,
                     Size start = 0) const {
    const Span span{std::max(1 - box[axis].end, 1 - shape_[axis]),
                    std::min(1 - box[axis].begin, shape_[axis])};
    if (axis + 1 == shape_.size()) return visit(Span{start + span.begin, start + span.end});
    for (Size index = span.begin; index < span.end; ++index) {
      for_each_span(box, visit, axis + 1, start + index * strides_[axis]);
    }
  }

  // Calls visit(first pixel, word, first bit, mask in the word) for each segment: a range of
  // pixels that is contiguous both in the image and in one word.
  template <class Visit>
  void for_each_segment(Visit visit) const {
    Size pixel = 0, steps = 0;
    for_each_row(0, 64 * margin_, [&](Size bit) {
      Size index = pixel;
      for (const Size end = pixel += row_; index < end;) {
        if (++steps % kStepsPerInterruptCheck == 0) check_interrupt();
        const int first = bit & 63;
        const Size count = std::min<Size>(64 - first, end - index);
        visit(index, bit >> 6, first, ~Word{} >> (64 - count) << first);
        index += count, bit += count;
      }
    });
  }

 private:
  template <class Visit>
  void for_each_row(std::size_t axis, Size bit, const Visit& visit) const {
    if (axis == row_axis_) return visit(bit);
    for (Size i = 0; i < shape_[axis]; ++i) for_each_row(axis + 1, bit + i * strides_[axis], visit);
  }

  const std::vector<Size>& shape_;
  std::vector<Size> strides_;
  // A row spans the axes from this one on, which have no padding.
  std::size_t row_axis_ = 0;
  Size row_ = 1, margin_, words_;
};

// Maps a word's pixels to their neighbours in the word at `distance`: the union of `count` shifts
// starting at `shift`, towards the high bits if `up` and otherwise towards the low bits.
struct Tap {
  Size distance;
  int shift, count;
  bool up;

  Word operator()(Word bits) const {
    bits = up ? bits << shift : bits >> shift;
    for (int done = 1; done < count; done *= 2) {
      const int added = std::min(done, count - done);
      bits |= up ? bits << added : bits >> added;
    }
    return bits;
  }
};

// A stage's structuring element as operations on words.
struct WordStencil {
  // If `is_unbounded`, the order of changes is irrelevant, so one step may fill a whole word.
  WordStencil(const BitmapLayout& layout, const Stage& stage, std::size_t axis_count,
              bool is_unbounded) {
    for (std::size_t i = 0; i < stage.boxes.size(); i += axis_count) {
      layout.for_each_span(&stage.boxes[i], [&](Span span) {
        fills_up |= is_unbounded && span.contains(1);
        fills_down |= is_unbounded && span.contains(-1);
        for (Size index = span.begin; index < span.end; index = (index | 63) + 1) {
          const int first = index & 63, last = std::min(span.end - 1, index | 63) & 63;
          insert({index >> 6, first, last - first + 1, true}, is_unbounded);
          insert({(index >> 6) + 1, 64 - last, last - std::max(first, 1) + 1, false}, is_unbounded);
        }
      });
    }
  }

  // Adds the `eligible` pixels that are connected to `bits` by offsets of one bit.
  Word fill_word(Word bits, Word eligible) const {
    if (((bits << 1 | bits >> 1) & eligible) == 0) return bits;
    if (fills_up) bits |= (((eligible | bits) + bits) ^ eligible) & eligible;
    if (!fills_down) return bits;
    for (int step = 1; step < 64; step *= 2) {
      bits |= bits >> step & eligible;
      eligible &= eligible >> step;
    }
    return bits;
  }

  std::vector<Tap> taps;
  bool fills_up = false, fills_down = false;

 private:
  void insert(Tap tap, bool is_unbounded) {
    // Offset 0 has no effect, and neither has an offset of one bit after fill_word().
    const bool is_redundant = tap.distance == 0 && tap.shift + tap.count <= 1 + is_unbounded;
    if (tap.count > 0 && !is_redundant) taps.push_back(tap);
  }
};

// The changed pixels whose neighbours are not yet updated, with a list of their nonzero words.
struct Frontier {
  Word* bits;
  Size* words;
  Size count = 0;

  // Branchless, because the outcome is unpredictable on irregular masks.
  void insert(Size word, Word added) {
    const Word before = bits[word];
    bits[word] = before | added;
    words[count] = word;
    count += (before == 0) & (added != 0);
  }
};

// Clears the `eligible` pixels that change. If the iteration count is unbounded, the two frontiers
// may share their bitmap.
void expand_frontier(const WordStencil& stencil, Word* eligible, Frontier frontier, Frontier next,
                     Size iterations) {
  const std::span<const Tap> taps = stencil.taps;
  for (Size steps = 0; iterations > 0 && frontier.count > 0; --iterations) {
    for (const Size word : std::span(frontier.words, frontier.count)) {
      if ((steps += taps.size() + 1) > kStepsPerInterruptCheck) steps = 0, check_interrupt();
      const Word bits = stencil.fill_word(std::exchange(frontier.bits[word], 0), eligible[word]);
      eligible[word] &= ~bits;
      for (const Tap& tap : taps) {
        const Size target = word + tap.distance;
        if (tap.count > 3 && eligible[target] == 0) continue;
        const Word reached = tap(bits) & eligible[target];
        eligible[target] ^= reached;
        next.insert(target, reached);
      }
    }
    std::swap(frontier, next);
    next.count = 0;
  }
}

}  // namespace

void propagate_frontier(const Volume& image, const Stage& stage, const char* changed,
                        const char* mask, Size iterations) {
  const Size size = count_pixels(image);
  const bool is_unbounded = iterations >= size;
  const BitmapLayout layout(image.shape, stage.boxes);
  const Size words = layout.get_word_count(), bitmap_count = is_unbounded ? 3 : 4;
  const Scratch bitmaps(bitmap_count * words * sizeof(Word)), lists(2 * (words + 1) * sizeof(Size));
  // The pixels that can still change, and a copy of their initial state.
  Word *const eligible = bitmaps.as<Word>(), *const initially_eligible = eligible + words;
  std::fill_n(eligible, bitmap_count * words, 0);
  Frontier frontier{eligible + 2 * words, lists.as<Size>()};
  const Frontier next{eligible + (bitmap_count - 1) * words, frontier.words + words + 1};

  char* const pixels = image.data;
  const bool value = !stage.erode;
  layout.for_each_segment([&](Size index, Size word, int first, Word segment) {
    const auto load_bits = [&](const char* source) {
      return pack_nonzero(source + index, size - index, segment >> first) << first;
    };
    const Word has_final_value = value ? load_bits(pixels) : ~load_bits(pixels);
    initially_eligible[word] = eligible[word] |=
        (mask ? load_bits(mask) : segment) & ~has_final_value & segment;
    frontier.insert(word, (changed == pixels ? has_final_value : load_bits(changed)) & segment);
  });
  expand_frontier(WordStencil(layout, stage, image.shape.size(), is_unbounded), eligible, frontier,
                  next, iterations);
  layout.for_each_segment([&](Size index, Size word, int first, Word segment) {
    set_bytes(pixels + index, size - index,
              ((initially_eligible[word] ^ eligible[word]) & segment) >> first, value);
  });
}

}  // namespace maxmorph
