#include <bit>
#include <functional>
#include <map>
#include <utility>

#include "cuda/morphology/pass_plan.h"

namespace maxmorph {
namespace {

// Trailing axes without an offset join the columns, up to this many values for each pixel.
constexpr Size kMaxChannels = 8;
// A round must save more reads than this, since it covers the halo too and takes two barriers.
constexpr Size kRoundCost = 8;

struct Rectangle {
  Span sides[2];  // rows, columns
  double height;
};

// An axis of the image, or consecutive axes without an offset merged into one.
struct Axis {
  Size length;
  int image_axis;  // -1 if the element has no offset along it
};

std::vector<Axis> merge_axes(const std::vector<Size>& shape, std::span<const Span> boxes) {
  std::vector<Axis> axes{{1, -1}};
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    bool has_offset = false;
    for (std::size_t i = axis; i < boxes.size(); i += shape.size())
      has_offset |= has_nonzero_offset(boxes[i]);
    if (has_offset || axes.back().image_axis >= 0) axes.push_back({1, has_offset ? int(axis) : -1});
    axes.back().length *= shape[axis];
  }
  return axes;
}

std::optional<CompactElement> find_compact_element(std::span<const Rectangle> rectangles) {
  constexpr int kRows = CompactElement::kMaxRowRadius, kColumns = CompactElement::kMaxColumnRadius;
  unsigned row_bits[2 * kColumns + 1] = {};
  for (const auto& [sides, height] : rectangles) {
    const auto [rows, columns] = sides;
    if (rows.begin < -kRows || rows.end > kRows + 1) return {};
    if (columns.begin < -kColumns || columns.end > kColumns + 1) return {};
    for (Size x = columns.begin; x < columns.end; ++x) {
      row_bits[kColumns + x] |= ((1u << rows.size()) - 1) << (kRows + rows.begin);
    }
  }
  CompactElement element{};
  unsigned previous = ~0u;
  for (int x = 0; x <= kColumns; ++x) {
    const unsigned bits = row_bits[kColumns + x];
    if (bits != row_bits[kColumns - x] || bits & ~std::exchange(previous, bits)) return {};
    if (!bits) continue;
    const int radius = std::popcount(bits) / 2;
    if (bits != ((2u << 2 * radius) - 1) << (kRows - radius)) return {};
    element.row_radii[element.column_radius = x] = radius;
  }
  return element;
}

void add_part(Pass& pass, std::vector<Rectangle> pending) {
  Span extent[2] = {pending[0].sides[0], pending[0].sides[1]};
  for (const Rectangle& rectangle : pending) {
    for (int axis : {0, 1}) extent[axis] = get_hull(extent[axis], rectangle.sides[axis]);
  }
  const Size strides[2] = {kBufferPitch, pass.channel_count};
  Size cell[2] = {1, 1};  // the pixels that one read covers
  const auto count_reads = [&](const Rectangle& rectangle, int axis, int factor) {
    return divide_up(rectangle.sides[axis].size(), factor * cell[axis]) *
           divide_up(rectangle.sides[1 - axis].size(), cell[1 - axis]);
  };
  const auto add_round = [&](auto first, Size shift) {
    const std::size_t first_tap = pass.taps.size();
    for (const auto& [sides, height] : std::span(first, pending.end())) {
      for (Size y = sides[0].begin; y < sides[0].end; y += cell[0]) {
        for (Size x = sides[1].begin; x < sides[1].end; x += cell[1]) {
          pass.taps.push_back((std::min(y, sides[0].end - cell[0]) - extent[0].begin) * strides[0] +
                              (std::min(x, sides[1].end - cell[1]) - extent[1].begin) * strides[1]);
          if (!pass.stage->heights.empty()) pass.heights.push_back(height);
        }
      }
    }
    pending.erase(first, pending.end());
    pass.rounds.push_back({int(pass.taps.size() - first_tap), int(shift)});
  };

  const std::size_t first_round = pass.rounds.size();
  for (int axis : {1, 0}) {
    for (;; cell[axis] *= 2) {
      const auto first_short = std::partition(pending.begin(), pending.end(), [&](const auto& r) {
        return r.sides[axis].size() >= 2 * cell[axis];
      });
      Size saved_reads = 0;
      for (auto r = pending.begin(); r != first_short; ++r) {
        saved_reads += count_reads(*r, axis, 1) - count_reads(*r, axis, 2);
      }
      if (saved_reads <= kRoundCost) break;
      add_round(first_short, cell[axis] * strides[axis]);
    }
  }
  add_round(pending.begin(), 0);
  pass.parts.push_back({extent[0].begin, extent[1].begin * pass.channel_count,
                        int(kTileRows + extent[0].size() - 1),
                        int(kTileColumns + (extent[1].size() - 1) * pass.channel_count),
                        int(pass.rounds.size() - first_round)});
}

// The boxes are one pixel thick on all but the last two axes that have offsets.
Pass plan_pass(const std::vector<Size>& shape, const Stage& stage, std::span<const Span> boxes) {
  std::vector<Axis> axes = merge_axes(shape, boxes);
  Pass pass{&stage, {}, 0, 0, 1, {}, {}, {}, {}, {}, {}};
  if (axes.size() > 1 && axes.back().image_axis < 0 && axes.back().length <= kMaxChannels) {
    pass.channel_count = axes.back().length;
    axes.pop_back();
  }
  if (axes.size() < 2) axes.insert(axes.begin(), {1, -1});
  std::reverse(axes.begin(), axes.end());
  if (axes.size() > 2 && axes.back().length == 1) axes.pop_back();
  pass.column_count = axes[0].length * pass.channel_count;
  pass.row_count = axes[1].length;
  for (const Axis& axis : std::span(axes).subspan(2)) pass.outer_lengths.push_back(axis.length);

  const auto get_side = [&](std::size_t box, const Axis& axis) {
    return axis.image_axis < 0 ? Span{0, 1} : boxes[box + axis.image_axis];
  };
  Span extent[2] = {get_side(0, axes[1]), get_side(0, axes[0])};
  for (std::size_t box = 0; box < boxes.size(); box += shape.size()) {
    for (int i : {0, 1}) extent[i] = get_hull(extent[i], get_side(box, axes[1 - i]));
  }
  const Split splits[2] = {Split::make_even(extent[0].size(), kMaxHalo + 1),
                           Split::make_even(extent[1].size(), kMaxHalo / pass.channel_count + 1)};
  // Calls visit(piece, span) for the pieces of a side; with heights, for each pixel.
  const auto split_side = [&](int i, Span span, auto visit) {
    for (Size begin = span.begin, end; begin < span.end; begin = end) {
      const Size piece = (begin - extent[i].begin) / splits[i].step;
      end = stage.heights.empty() ? std::min(span.end, extent[i].begin + splits[i][piece].end)
                                  : begin + 1;
      visit(piece, Span{begin, end});
    }
  };

  std::map<std::pair<std::vector<Size>, Size>, std::vector<Rectangle>> parts;
  auto height = stage.heights.begin();
  for (std::size_t box = 0; box < boxes.size(); box += shape.size()) {
    std::vector<Size> plane;
    for (const Axis& axis : std::span(axes).subspan(2)) plane.push_back(get_side(box, axis).begin);
    split_side(0, get_side(box, axes[1]), [&](Size row_piece, Span rows) {
      split_side(1, get_side(box, axes[0]), [&](Size column_piece, Span columns) {
        parts[{plane, row_piece * splits[1].count() + column_piece}].push_back(
            {{rows, columns}, stage.heights.empty() ? 0 : *height++});
      });
    });
  }
  for (auto& [key, rectangles] : parts) {
    const bool is_in_plane = std::ranges::all_of(key.first, std::logical_not{});
    if (parts.size() == 1 && is_in_plane && stage.heights.empty()) {
      pass.compact_element = find_compact_element(rectangles);
    }
    pass.outer_offsets.insert(pass.outer_offsets.end(), key.first.begin(), key.first.end());
    add_part(pass, std::move(rectangles));
  }
  return pass;
}

}  // namespace

std::vector<Pass> plan_passes(const std::vector<Size>& shape, std::span<const Stage> stages) {
  std::vector<Pass> passes;
  for (const Stage& stage : stages) {
    std::vector<Span> remaining = stage.boxes;
    // A flat box is separable. The last two axes share a pass if they fit the buffer.
    const auto fits_one_pass = [&] {
      const auto axis_count = std::count_if(remaining.begin(), remaining.end(), has_nonzero_offset);
      const auto fits = [](Span side) {
        return has_nonzero_offset(side) && side.size() <= kMaxHalo + 1;
      };
      return axis_count < 2 ||
             (axis_count == 2 && std::all_of(remaining.end() - 2, remaining.end(), fits));
    };
    while (remaining.size() == shape.size() && stage.heights.empty() && !fits_one_pass()) {
      const std::size_t axis =
          std::find_if(remaining.begin(), remaining.end(), has_nonzero_offset) - remaining.begin();
      std::vector<Span> line(shape.size(), Span{0, 1});
      std::swap(line[axis], remaining[axis]);
      passes.push_back(plan_pass(shape, stage, line));
    }
    passes.push_back(plan_pass(shape, stage, remaining));
  }
  return passes;
}

}  // namespace maxmorph
