#include "cpu/morphology/selection_network.h"

#include <bit>
#include <map>
#include <stdexcept>

namespace maxmorph {
namespace {

// Node i produces the values 2i, an input or a minimum, and 2i + 1, a maximum.
using Value = std::uint32_t;
using Values = std::vector<Value>;

struct Node {
  static constexpr Value kInput = -1;
  Value first, second;  // the operands, or an input's index and kInput
};

class NetworkBuilder {
 public:
  NetworkBuilder(const WindowRuns& window, Size rank, Size output_count)
      : window_(window), rank_(rank) {
    for (const auto& run : window.runs) {
      window_pixels_ += run.positions.size();
      input_length_ = std::max(input_length_, run.positions.end + output_count - 1);
    }
    inputs_.resize(window.line_starts.size() * input_length_, Node::kInput);
    select({0, output_count}, {0, 0}, {}, 0);
  }

  SelectionNetwork allocate_slots() const;

 private:
  // A pixel, and its distance from the end of its run at which windows gain it.
  struct Pixel {
    Size layer;
    std::uint32_t input;
  };
  struct Output {
    Value value;
    std::size_t node_count;  // so far
  };

  Value add_node(Value first, Value second) {
    nodes_.push_back({first, second});
    return 2 * (nodes_.size() - 1);
  }

  // Batcher's odd-even merge, of every `step`-th value.
  void merge(const Value* a, Size a_count, const Value* b, Size b_count, Size step, Value* merged) {
    if (a_count == 0 || b_count == 0) {
      for (Size i = 0; i < a_count + b_count; ++i) merged[i] = (a_count ? a : b)[i * step];
      return;
    }
    const Size count = a_count + b_count;
    if (count == 2) {
      merged[0] = add_node(a[0], b[0]);
      merged[1] = merged[0] + 1;
      return;
    }
    const Size odd_count = a_count / 2 + b_count / 2, even_count = count - odd_count;
    Values halves(count);
    const Value *even = halves.data(), *odd = even + even_count;
    merge(a, (a_count + 1) / 2, b, (b_count + 1) / 2, 2 * step, halves.data());
    merge(a_count > 1 ? a + step : a, a_count / 2, b_count > 1 ? b + step : b, b_count / 2,
          2 * step, halves.data() + even_count);
    merged[0] = even[0];
    merged[count - 1] = even_count > odd_count ? even[even_count - 1] : odd[odd_count - 1];
    for (Size i = 0; i < odd_count && i + 1 < even_count; ++i) {
      merged[2 * i + 1] = add_node(odd[i], even[i + 1]);
      merged[2 * i + 2] = merged[2 * i + 1] + 1;
    }
  }

  Values merge(const Values& a, const Values& b) {
    Values merged(a.size() + b.size());
    merge(a.data(), a.size(), b.data(), b.size(), 1, merged.data());
    return merged;
  }

  // `pixels` are ordered by layer. Splitting them at a power of two of layers makes the parts
  // equal to sets that smaller groups of windows need.
  Values sort(std::span<const Pixel> pixels) {
    if (pixels.empty()) return {};
    if (pixels.size() == 1) {
      Value& input = inputs_[pixels[0].input];
      if (input == Node::kInput) input = add_node(pixels[0].input, Node::kInput);
      return {input};
    }
    Values key;
    for (const Pixel& pixel : pixels) key.push_back(pixel.input);
    Values& sorted = sorted_sets_[std::move(key)];
    if (!sorted.empty()) return sorted;
    std::size_t split = pixels.size() / 2;
    if (const std::size_t layer_range = pixels.back().layer - pixels.front().layer) {
      const Size boundary = pixels.front().layer + std::bit_floor(layer_range);
      for (split = 0; pixels[split].layer < boundary;) ++split;
    }
    const Values first = sort(pixels.first(split));
    return sorted = merge(first, sort(pixels.subspan(split)));
  }

  // The positions of a run that all the windows of `outputs` contain.
  static Span get_shared_positions(Span run, Span outputs) {
    return {run.begin + outputs.end - 1, run.end + outputs.begin};
  }

  // `candidates` are the pixels shared by the `parent` group that may have the rank, in order;
  // `discarded_count` smaller ones were removed.
  void select(Span outputs, Span parent, const Values& candidates, Size discarded_count) {
    const bool is_second_half = parent.size() > 0 && outputs.begin > parent.begin;
    std::vector<Pixel> added;
    Size shared_count = 0;
    for (const auto& [line, run] : window_.runs) {
      Span positions = get_shared_positions(run, outputs);
      shared_count += std::max<Size>(positions.size(), 0);
      const Span inherited = get_shared_positions(run, parent);
      if (parent.size() > 0 && inherited.size() > 0) {
        positions = is_second_half ? Span{inherited.end, positions.end}
                                   : Span{positions.begin, inherited.begin};
      }
      for (Size position = positions.begin; position < positions.end; ++position) {
        added.push_back({position - (is_second_half ? run.end : run.begin),
                         static_cast<std::uint32_t>(line * input_length_ + position)});
      }
    }
    std::sort(added.begin(), added.end(), [](const Pixel& a, const Pixel& b) {
      return a.layer != b.layer ? a.layer < b.layer : a.input < b.input;
    });
    Values merged = merge(candidates, sort(added));
    const Size highest = rank_ - discarded_count;
    const Size lowest = std::max<Size>(highest - (window_pixels_ - shared_count), 0);
    merged.resize(std::min(std::ssize(merged), highest + 1));
    merged.erase(merged.begin(), merged.begin() + lowest);
    if (outputs.size() == 1) {
      outputs_.push_back({merged[0], nodes_.size()});
      return;
    }
    const Size middle = outputs.begin + outputs.size() / 2;
    select({outputs.begin, middle}, outputs, merged, discarded_count + lowest);
    select({middle, outputs.end}, outputs, merged, discarded_count + lowest);
  }

  const WindowRuns& window_;
  const Size rank_;
  Size window_pixels_ = 0, input_length_ = 0;
  std::vector<Node> nodes_;
  std::vector<Output> outputs_;
  Values inputs_;
  std::map<Values, Values> sorted_sets_;
};

// Omits the nodes that no output depends on, and reuses a slot after its value's last use.
SelectionNetwork NetworkBuilder::allocate_slots() const {
  Values use_counts(2 * nodes_.size());
  for (const Output& output : outputs_) ++use_counts[output.value];
  const auto is_used = [&](std::size_t node) {
    return use_counts[2 * node] > 0 || use_counts[2 * node + 1] > 0;
  };
  for (std::size_t node = nodes_.size(); node-- > 0;) {
    if (!is_used(node) || nodes_[node].second == Node::kInput) continue;
    ++use_counts[nodes_[node].first];
    ++use_counts[nodes_[node].second];
  }

  // Slot 0 receives unused values, which keeps the kernel free of branches.
  SelectionNetwork network{input_length_, 1, {}, {}, {}};
  std::vector<std::uint16_t> slots(use_counts.size()), free_slots;
  const auto allocate = [&](Value value) -> std::uint16_t {
    if (use_counts[value] == 0) return 0;
    if (free_slots.empty()) {
      if (network.slot_count > UINT16_MAX) throw std::length_error("too many network slots");
      free_slots.push_back(network.slot_count++);
    }
    slots[value] = free_slots.back();
    free_slots.pop_back();
    return slots[value];
  };
  const auto release = [&](Value value) {
    if (--use_counts[value] == 0) free_slots.push_back(slots[value]);
    return slots[value];
  };
  std::size_t first_node = 0;
  for (const Output& output : outputs_) {
    SelectionProgram::Step step{};
    for (std::size_t node = first_node; node < output.node_count; ++node) {
      if (!is_used(node) || nodes_[node].second != Node::kInput) continue;
      network.loads.push_back({nodes_[node].first, allocate(2 * node)});
      ++step.load_count;
    }
    for (std::size_t node = first_node; node < output.node_count; ++node) {
      if (!is_used(node) || nodes_[node].second == Node::kInput) continue;
      network.exchanges.push_back({release(nodes_[node].first), release(nodes_[node].second),
                                   allocate(2 * node), allocate(2 * node + 1)});
      ++step.exchange_count;
    }
    step.result_slot = release(output.value);
    network.steps.push_back(step);
    first_node = output.node_count;
  }
  return network;
}

}  // namespace

SelectionNetwork build_selection_network(const WindowRuns& window, Size rank, Size output_count) {
  return NetworkBuilder(window, rank, output_count).allocate_slots();
}

}  // namespace maxmorph
