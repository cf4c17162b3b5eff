// Rank filters for large windows of any shape and dtype. A tile is sorted once, which replaces
// each pixel by a distinct ordinal. The window is then a set of ordinals, which changes only by the
// pixels on its edges as it moves, and the rank is found by a short scan from its last position.
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

#include "cpu/morphology/rank_problem.h"
#include "cpu/runtime/thread_pool.h"

namespace maxmorph {
namespace {

using Key = std::uint64_t;

// In pixels, with the halo. The first amortises the radix sort's counters, the second keeps the
// sort near the second-level cache, and the third bounds the memory.
constexpr double kMinTilePixels = 1 << 13, kCachedTilePixels = 1 << 15, kMaxTilePixels = 1 << 22;
constexpr int kMaxDigitBits = 11;
constexpr Size kMovesPerCall = 256, kUpdatesPerCall = 1 << 22;

// An order-preserving map from a pixel's bits to an unsigned integer.
struct KeyEncoding {
  explicit KeyEncoding(DType dtype) : item_size(get_item_size(dtype)) {
    dispatch_pixel_type(dtype, [&]<class T>(T) {
      if (std::is_signed_v<T>) sign_bit = Key{1} << (8 * sizeof(T) - 1);
      if (std::is_floating_point_v<T>) magnitude_mask = sign_bit - 1;
    });
  }

  Key encode(Key bits) const {
    return bits ^ sign_bit ^ (magnitude_mask & -Key{(bits & sign_bit) != 0});
  }
  Key decode(Key key) const {
    return key ^ sign_bit ^ (magnitude_mask & -Key{(key & sign_bit) == 0});
  }

  // Calls body(T{}) with the unsigned type of the pixel's size.
  template <class Body>
  void dispatch_size(Body body) const {
    if (item_size == 1) return body(std::uint8_t{});
    if (item_size == 2) return body(std::uint16_t{});
    if (item_size == 4) return body(std::uint32_t{});
    body(std::uint64_t{});
  }

  Size item_size;
  Key sign_bit = 0, magnitude_mask = 0;
};

// Sorts `count` entries, each a position in `keys`, by key. The position stays in the low 32 bits.
// Returns `entries` or `spare`, whichever has the result.
Key* sort_positions(Key* entries, Key* spare, Size count, const Key* keys, Key min_key,
                    Key max_key) {
  const int range_bits = std::bit_width(max_key - min_key), sorted_bits = std::min(range_bits, 32);
  const int pass_count = divide_up(sorted_bits, kMaxDigitBits);
  if (pass_count == 0) return entries;
  const int digit_bits = divide_up(sorted_bits, pass_count);
  const Key digit_mask = (1 << digit_bits) - 1;
  for (Size i = 0; i < count; ++i) {
    entries[i] |= (keys[entries[i]] - min_key) >> (range_bits - sorted_bits) << 32;
  }
  for (int shift = 32; shift < 32 + sorted_bits; shift += digit_bits) {
    check_interrupt();
    // The two halves have their own counters, since neighbouring pixels often share a digit and
    // consecutive increments of one counter would wait for each other.
    std::uint32_t starts[2][1 << kMaxDigitBits];
    for (auto& half : starts) std::fill_n(half, digit_mask + 1, 0);
    const Size half_count = count / 2;
    const auto for_each_entry = [&](auto visit) {
      for (Size i = 0; i < half_count; ++i) {
        const Key first = entries[i], second = entries[half_count + i];
        visit(starts[0][first >> shift & digit_mask]++, first);
        visit(starts[1][second >> shift & digit_mask]++, second);
      }
      const Key last = entries[count - 1];
      if (count % 2) visit(starts[1][last >> shift & digit_mask]++, last);
    };
    for_each_entry([](std::uint32_t, Key) {});
    for (std::uint32_t digit = 0, total = 0; digit <= digit_mask; ++digit) {
      for (auto& half : starts) total += std::exchange(half[digit], total);
    }
    for_each_entry([&](std::uint32_t index, Key entry) { spare[index] = entry; });
    std::swap(entries, spare);
  }
  // Keys of more than 32 significant bits are rarely equal in those alone.
  const auto has_smaller_key = [&](Key a, Key b) {
    return keys[std::uint32_t(a)] < keys[std::uint32_t(b)];
  };
  for (Size begin = 0, end; range_bits > sorted_bits && begin < count; begin = end) {
    for (end = begin + 1; end < count && entries[end] >> 32 == entries[begin] >> 32;) ++end;
    if (!std::is_sorted(entries + begin, entries + end, has_smaller_key)) {
      std::sort(entries + begin, entries + end, has_smaller_key);
    }
  }
  return entries;
}

// Returns each axis's tile length. A larger tile sorts less halo, but is scanned further.
std::vector<Size> choose_tile_lengths(const RankProblem& problem, double& tile_pixels) {
  const std::vector<TileAxis>& axes = problem.layout.axes;
  std::vector<Size> lengths(axes.size());
  bool is_whole_image;
  const auto scale_tile = [&](double factor) {
    tile_pixels = 1;
    is_whole_image = true;
    for (std::size_t i = 0; i < axes.size(); ++i) {
      const Size halo = axes[i].get_halo();
      lengths[i] = halo ? Split::make_even(axes[i].length, std::ceil(factor * halo)).step : 1;
      tile_pixels *= lengths[i] + halo;
      is_whole_image &= !halo || lengths[i] == axes[i].length;
    }
  };
  scale_tile(1e-9);
  const double max_pixels = std::max(kMaxTilePixels, 2 * tile_pixels);
  double factor = 3;
  for (scale_tile(factor); tile_pixels < kMinTilePixels && !is_whole_image;) {
    scale_tile(factor *= 1.25);
  }
  while (tile_pixels > (factor > 1 ? kCachedTilePixels : max_pixels)) scale_tile(factor /= 1.2);
  return lengths;
}

// The axes with offsets, by decreasing number of runs: most moves are along the last.
std::vector<std::size_t> choose_axis_order(const RankProblem& problem) {
  std::vector<std::size_t> order;
  for (std::size_t axis = 0; axis < problem.runs.size(); ++axis) {
    if (problem.runs[axis].runs.empty()) continue;
    const auto get_cost = [&](std::size_t i) {
      return problem.runs[i].runs.size() +
             1.0 * problem.window_pixels / problem.layout.axes[i].length;
    };
    const auto is_cheaper = [&](std::size_t other) { return get_cost(other) <= get_cost(axis); };
    order.insert(std::ranges::find_if(order, is_cheaper), axis);
  }
  return order;
}

class OrdinalPass final : public Pass {
 public:
  explicit OrdinalPass(const RankProblem& problem);

 private:
  // The offsets that enter and leave the window in a move forward, and in one backward.
  struct AxisEdges {
    std::size_t axis;
    std::vector<OrdinalMoves::Edge> forward, backward;
  };
  class Traversal;

  bool filter_tile(TileLoader& loader, char* result) const override;

  void (*move_window_)(OrdinalWindow&, const OrdinalMoves&);
  KeyEncoding encoding_;
  Size rank_, buffer_bytes_, capacity_ = 1;
  std::vector<Size> strides_;  // of the positions in a tile
  std::vector<AxisEdges> edges_;
};

OrdinalPass::OrdinalPass(const RankProblem& problem)
    : Pass(problem.layout),
      move_window_(problem.kernels.morphology->move_ordinal_window),
      encoding_(problem.dtype),
      rank_(problem.rank),
      strides_(layout_.axes.size()) {
  cycles_per_byte_ = estimate_ordinal_cycles(problem) / layout_.item_size;
  double tile_pixels;
  const std::vector<Size> lengths = choose_tile_lengths(problem, tile_pixels);
  for (std::size_t axis = lengths.size(); axis-- > 0;) {
    layout_.axes[axis].tile_length = lengths[axis];
    strides_[axis] = capacity_;
    capacity_ *= layout_.get_buffer_length(axis);
  }
  capacity_ = round_up(capacity_, OrdinalWindow::kBlockSize);
  // Columns without a halo are independent, like channels, and are loaded together.
  TileAxis& columns = layout_.axes.back();
  if (columns.get_halo() == 0) {
    columns.tile_length = std::min(columns.length, divide_up(kCacheLineBytes, columns.stride));
  }
  buffer_bytes_ = layout_.assign_buffer_strides();
  scratch_bytes_ = buffer_bytes_ + capacity_ * (3 * sizeof(Key) + sizeof(std::uint32_t) + 1);
  for (std::size_t axis : choose_axis_order(problem)) {
    AxisEdges& edges = edges_.emplace_back(AxisEdges{axis, {}, {}});
    for (const auto& [line, positions] : problem.runs[axis].runs) {
      const Size start = get_window_offset(layout_, problem.runs[axis].line_starts[line], strides_);
      const auto get_offset = [&](Size position) -> std::int32_t {
        return start + position * strides_[axis];
      };
      edges.forward.push_back({get_offset(positions.end), get_offset(positions.begin)});
      edges.backward.push_back({get_offset(positions.begin - 1), get_offset(positions.end - 1)});
    }
  }
}

// One channel of one tile, along a boustrophedon path.
class OrdinalPass::Traversal {
 public:
  Traversal(const OrdinalPass& pass, const TileLoader& loader)
      : pass_(pass),
        loader_(loader),
        keys_(reinterpret_cast<Key*>(loader.get_scratch() + pass.buffer_bytes_)),
        entries_(keys_ + pass.capacity_),
        ordinals_(reinterpret_cast<std::uint32_t*>(keys_ + 3 * pass.capacity_)),
        window_{reinterpret_cast<std::uint8_t*>(ordinals_ + pass.capacity_),
                static_cast<std::uint32_t>(pass.rank_), 0, 0} {}

  void run(const char* source, char* result) {
    read_keys(0, source, 0);
    entries_ =
        sort_positions(entries_, entries_ + pass_.capacity_, count_, keys_, min_key_, max_key_);
    for (Size i = 0; i < count_; ++i) ordinals_[std::uint32_t(entries_[i])] = i;

    std::memset(window_.members, 0, pass_.capacity_);
    const AxisEdges& edges = pass_.edges_.back();
    for (const auto [end, begin] : edges.forward) {
      for (Size position = begin; position < end; position += pass_.strides_[edges.axis]) {
        window_.members[ordinals_[position]] = 0xff;
      }
    }
    position_ = ordinals_;
    result_ = result;
    move({}, 0, 0, 1);
    traverse(0);
  }

 private:
  void read_keys(std::size_t axis, const char* source, Size position) {
    const TileAxis& current = pass_.layout_.axes[axis];
    const Size length = current.get_halo() ? loader_.get_tile_length(axis) + current.get_halo() : 1;
    const Size stride = current.buffer_stride;
    if (axis + 1 < pass_.strides_.size()) {
      for (Size i = 0; i < length; ++i) {
        read_keys(axis + 1, source + i * stride, position + i * pass_.strides_[axis]);
      }
      return;
    }
    const KeyEncoding encoding = pass_.encoding_;
    Key min_key = min_key_, max_key = max_key_;
    Key *const keys = keys_ + position, *const entries = entries_ + count_;
    encoding.dispatch_size([&](auto bits) {
      for (Size i = 0; i < length; ++i) {
        std::memcpy(&bits, source + i * stride, sizeof bits);
        const Key key = keys[i] = encoding.encode(bits);
        min_key = std::min(min_key, key);
        max_key = std::max(max_key, key);
        entries[i] = position + i;
      }
    });
    min_key_ = min_key;
    max_key_ = max_key;
    count_ += length;
  }

  // Visits all positions on the axes from `level` on, starting at the current one.
  void traverse(std::size_t level) {
    const AxisEdges& edges = pass_.edges_[level];
    const bool is_backward = backward_levels_ >> level & 1;
    const bool is_innermost = level + 1 == pass_.edges_.size();
    const Size sign = is_backward ? -1 : 1, step = sign * pass_.strides_[edges.axis];
    const Size result_step = sign * pass_.layout_.axes[edges.axis].stride;
    const Size max_moves =
        is_innermost ? std::clamp<Size>(kUpdatesPerCall / edges.forward.size(), 1, kMovesPerCall)
                     : 1;
    for (Size remaining = loader_.get_tile_length(edges.axis) - 1;; remaining -= max_moves) {
      if (!is_innermost) traverse(level + 1);
      if (remaining <= 0) break;
      move(is_backward ? edges.backward : edges.forward, step, result_step,
           std::min(remaining, max_moves));
    }
    backward_levels_ ^= std::uint64_t{1} << level;
  }

  void move(std::span<const OrdinalMoves::Edge> edges, Size step, Size result_step, Size count) {
    if ((update_count_ += count * (edges.size() + 16)) > kUpdatesPerCall) {
      update_count_ = 0;
      check_interrupt();
    }
    std::uint32_t selected[kMovesPerCall];
    pass_.move_window_(window_,
                       {position_, edges.data(), std::ssize(edges), step, count, selected});
    position_ += count * step;
    const KeyEncoding encoding = pass_.encoding_;
    encoding.dispatch_size([&, result = result_, keys = keys_, entries = entries_](auto bits) {
      for (Size i = 0; i < count; ++i) {
        bits = encoding.decode(keys[std::uint32_t(entries[selected[i]])]);
        std::memcpy(result + (i + 1) * result_step, &bits, sizeof bits);
      }
    });
    result_ += count * result_step;
  }

  const OrdinalPass& pass_;
  const TileLoader& loader_;
  Key *const keys_, *entries_;  // by position, and by ordinal once sorted
  std::uint32_t* const ordinals_;
  OrdinalWindow window_;
  Key min_key_ = ~Key{0}, max_key_ = 0;
  Size count_ = 0, update_count_ = 0;
  const std::uint32_t* position_ = nullptr;
  char* result_ = nullptr;
  std::uint64_t backward_levels_ = 0;
};

bool OrdinalPass::filter_tile(TileLoader& loader, char* result) const {
  const bool has_nan = loader.load_tile(loader.get_scratch());
  const TileAxis& columns = layout_.columns();
  const Size column_count = columns.get_halo() ? 1 : loader.get_tile_length(strides_.size() - 1);
  for (Size offset = 0; offset < column_count * columns.stride; offset += layout_.item_size) {
    Traversal(*this, loader).run(loader.get_scratch() + offset, result + offset);
  }
  return has_nan;
}

}  // namespace

double estimate_ordinal_cycles(const RankProblem& problem) {
  double tile_pixels, output_count = 1;
  for (Size length : choose_tile_lengths(problem, tile_pixels)) output_count *= length;
  const double sort_cycles = 8 + 5 * std::min<Size>(problem.layout.item_size, 3);
  const double edge_count = problem.runs[choose_axis_order(problem).back()].runs.size();
  return 45 + 5.5 * edge_count + sort_cycles * tile_pixels / output_count;
}

std::unique_ptr<const Pass> make_ordinal_pass(RankProblem& problem) {
  return std::make_unique<OrdinalPass>(problem);
}

}  // namespace maxmorph
