// Runs all layers on one block of the image at a time, so that no layer's whole output is stored.
#include <algorithm>
#include <cmath>
#include <deque>
#include <numeric>
#include <optional>
#include <vector>

#include "core/maxout.h"
#include "cpu/maxout/layer_plan.h"
#include "cpu/maxout/padded_buffer.h"
#include "cpu/runtime/dispatch.h"
#include "cpu/runtime/thread_pool.h"

namespace maxmorph {
namespace {

// Nets that cost fewer cycles per pixel are memory-bound, so their blocks fit the L2 cache.
constexpr double kMemoryBoundCycles = 4;
constexpr Size kMemoryBoundRows = 48, kMemoryBoundColumns = 1024;
// Other nets use larger blocks, which fill more lanes and recompute less of the halo. Blocks that
// buffer more than kFullSideChannels channels shrink to the same memory.
constexpr Size kComputeBoundSide = 704, kMinSide = 64;
constexpr double kFullSideChannels = 3;
// A net with more channels would spend a tenth of its time on the halos of such blocks. So an image
// whose channels have at most this many samples is a single block, which all threads share.
constexpr Size kMaxSharedSamples = (8 << 20) - kRowSlack;
// Less work than this does not repay waking a thread.
constexpr double kMinTaskCycles = 100000;
// The number of samples that one copying task handles.
constexpr Size kBandSamples = 16384;

// Calls body(item, rows) in parallel, for bands that cover the box.
template <class Body>
void for_each_band(const Box& box, Size channel_count, Body body) {
  const Size height = box.rows.size();
  const Split bands = Split::make_even(box.planes.size() * height,
                                       divide_up(kBandSamples, box.columns.size() * channel_count));
  parallel_for(
      bands.count(),
      [&](Size band) {
        for (auto [row, end] = bands[band]; row < end;) {
          const Size top = row % height, count = std::min(end - row, height - top);
          body(box.planes.begin + row / height,
               Span{box.rows.begin + top, box.rows.begin + top + count});
          row += count;
        }
      },
      Schedule::Contiguous);
}

class ForwardPass {
 public:
  explicit ForwardPass(const ForwardParams& params)
      : params_(params),
        image_channels_(params.layers.front().weights.input_channels),
        output_channels_(params.layers.back().weights.output_channels),
        shape_{params.output.planes / output_channels_, params.output.height, params.output.width} {
    for (std::size_t i = 0; i < params.layers.size(); ++i) {
      const Layer& layer = params.layers[i];
      plans_.emplace_back(kernels_, layer, shape_);
      halo_rows_ += layer.weights.height - 1;
      halo_columns_ += layer.weights.width - 1;
      uses_mask_ |= layer.restores_known && params.missing;
      if (i + 1 == params.layers.size()) break;
      Size& count = hidden_channels_[i % 2];
      count = std::max<Size>(count, layer.weights.output_channels);
    }
  }

  void run() const {
    const Grid blocks = plan_blocks();
    // Threads that own whole blocks share no cache lines, which is worth some idle time. The blocks
    // are the same in both cases, so this choice cannot change the result.
    if (!is_shared_block() &&
        4 * round_up(blocks.count(), get_thread_count()) <= 5 * blocks.count()) {
      parallel_for(
          blocks.count(), [&](Size block) { run_block(blocks[block]); }, Schedule::Contiguous);
    } else {
      for (Size block = 0; block < blocks.count(); ++block) run_block(blocks[block]);
    }
  }

 private:
  struct BlockBuffers {
    // The image's channels, then the outputs of the even layers, then those of the odd layers.
    PaddedBuffer activations;
    std::optional<PaddedBuffer> missing;
    std::optional<PaddedBuffer> output;  // unless the kernels can write to params_.output
  };

  Size count_buffer_channels() const {
    return image_channels_ + hidden_channels_[0] + hidden_channels_[1];
  }

  bool is_shared_block() const {
    const Size channel_count = count_buffer_channels();
    const Size sample_count =
        channel_count * (shape_.height + halo_rows_) * get_row_pitch(shape_.width + halo_columns_);
    return plans_.size() > 1 && channel_count > kFullSideChannels &&
           sample_count > kFullSideChannels * kComputeBoundSide * kComputeBoundSide &&
           sample_count <= kMaxSharedSamples;
  }

  // The channels of BlockBuffers::activations that hold the output of a layer other than the last.
  Span get_hidden_channels(std::size_t layer) const {
    const Size first = image_channels_ + layer % 2 * hidden_channels_[0];
    return {first, first + params_.layers[layer].weights.output_channels};
  }

  Grid plan_blocks() const {
    if (is_shared_block()) {
      return {{shape_.item_count, 1}, {shape_.height, shape_.height}, {shape_.width, shape_.width}};
    }
    double cost = 0;
    for (const LayerPlan& plan : plans_) cost += plan.get_cost();
    const LayerPlan& last = plans_.back();
    const bool is_memory_bound = cost < kMemoryBoundCycles && last.get_batch_size() == 1;
    const double channel_count = std::max(count_buffer_channels(), output_channels_);
    const double scale = std::sqrt(std::min(kFullSideChannels / channel_count, 1.0));
    const auto get_side = [&](Size memory_bound_side, Size halo) {
      if (is_memory_bound) return std::max(memory_bound_side, 8 * halo);
      const Size side = scale * std::max(kComputeBoundSide, 8 * halo);
      return std::max({side, 3 * halo, kMinSide});
    };
    const Size height = get_side(kMemoryBoundRows, halo_rows_);
    const Size width = get_side(kMemoryBoundColumns, halo_columns_);
    const Split columns = Split::make_even(shape_.width, width, last.get_tile_width());
    const Size padded_width = std::min(columns.step, shape_.width) + halo_columns_ + kMaxLanes;
    const Size row_budget = height * (width + halo_columns_ + kMaxLanes) / padded_width;
    const Split rows = Split::make_even(shape_.height, row_budget, last.get_tile_height());
    Size item_count = std::max<Size>(row_budget / (shape_.height + halo_rows_), 1);
    // Batch items are independent, so their grouping may follow the thread count.
    const Size thread_count = get_thread_count();
    if ((shape_.item_count % thread_count == 0 || shape_.item_count >= 4 * thread_count) &&
        cost * shape_.item_count * shape_.height * shape_.width > kMinTaskCycles * thread_count) {
      const Size block_count = round_up(divide_up(shape_.item_count, item_count), thread_count);
      item_count = divide_up(shape_.item_count, block_count);
    }
    return {Split::make_even(shape_.item_count, item_count), rows, columns};
  }

  // The part of a layer's output from which the border rule can fill `span`. In wrap mode the
  // output is periodic like the image, so positions outside the image are computed directly.
  Span get_computed_span(Span span, Size length) const {
    if (params_.border.mode == Mode::Wrap) return span;
    Span computed = clip_span(span, length);
    for_each_outside(span, computed, [&](Size position) {
      const Size source = params_.border.map_index(position, length);
      if (source >= 0) computed = get_hull(computed, {source, source + 1});
    });
    return computed;
  }

  void run_block(const Box& block) const {
    // From the last layer to the first: the box that each computes, and the box that it reads.
    const std::size_t depth = plans_.size();
    std::vector<Box> outputs(depth, block), inputs(depth, block);
    Box hull = block;
    for (std::size_t i = depth; i-- > 0;) {
      Box& input = inputs[i];
      input.rows = get_input_span(outputs[i].rows, params_.layers[i].weights.height);
      input.columns = get_input_span(outputs[i].columns, params_.layers[i].weights.width);
      hull.rows = get_hull(hull.rows, input.rows);
      hull.columns = get_hull(hull.columns, input.columns);
      if (i == 0) break;
      outputs[i - 1].rows = get_computed_span(input.rows, shape_.height);
      outputs[i - 1].columns = get_computed_span(input.columns, shape_.width);
    }

    // All channels share one box, so that a skip connection is only another channel offset.
    BlockBuffers buffers{{hull, count_buffer_channels()}, {}, {}};
    if (uses_mask_) buffers.missing.emplace(hull, image_channels_);
    if (!has_float_rows(params_.output, output_channels_)) {
      buffers.output.emplace(block, output_channels_);
    }
    for_each_band(hull, image_channels_, [&](Size item, Span rows) {
      const auto load = [&](const PaddedBuffer& buffer, const Stack& stack) {
        buffer.load_rows(kernels_, stack, params_.border, image_channels_, item, rows);
      };
      load(buffers.activations, params_.image);
      if (uses_mask_) load(*buffers.missing, *params_.missing);
    });
    for (std::size_t i = 0; i < depth; ++i) {
      run_layer(i, outputs[i], buffers);
      if (i + 1 == depth || params_.border.mode == Mode::Wrap) continue;
      const Span channels = get_hidden_channels(i), columns = inputs[i + 1].columns;
      for_each_band(inputs[i + 1], channels.size(), [&](Size item, Span rows) {
        buffers.activations.fill_border(params_.border, channels, {{item, item + 1}, rows, columns},
                                        shape_.height, shape_.width);
      });
    }
    if (!buffers.output) return;
    for_each_band(block, output_channels_, [&](Size item, Span rows) {
      buffers.output->store_rows(kernels_, params_.output, output_channels_, item, rows);
    });
  }

  void compute_tap_offsets(std::size_t index, const PaddedBuffer& buffer, Size* offsets) const {
    const Weights& weights = params_.layers[index].weights;
    const Span hidden = index ? get_hidden_channels(index - 1) : Span{};
    for (Size i = 0; i < weights.input_channels; ++i) {
      const Size channel = i < hidden.size() ? hidden.begin + i : i - hidden.size();
      for (Size y = 0; y < weights.height; ++y, offsets += weights.width) {
        std::iota(offsets, offsets + weights.width,
                  channel * buffer.get_channel_stride() + y * buffer.get_pitch());
      }
    }
  }

  void run_layer(std::size_t index, const Box& box, const BlockBuffers& buffers) const {
    const Layer& layer = params_.layers[index];
    const LayerPlan& plan = plans_[index];
    const PaddedBuffer& activations = buffers.activations;
    const Stack& output = params_.output;
    const bool is_last = index + 1 == plans_.size();
    // The buffer that receives the layer's output, or null for params_.output.
    const PaddedBuffer* target = !is_last         ? &activations
                                 : buffers.output ? &*buffers.output
                                                  : nullptr;
    const Size first_channel = is_last ? 0 : get_hidden_channels(index).begin;
    std::int32_t* argmax_indices = is_last ? params_.argmax_indices : nullptr;

    const Scratch tap_offsets(sizeof(Size) * layer.weights.input_channels * layer.weights.height *
                              layer.weights.width);
    compute_tap_offsets(index, activations, tap_offsets.as<Size>());
    const PlaneStrides strides =
        target ? PlaneStrides{target->get_pitch(), target->get_channel_stride()}
               : get_float_strides(output, output_channels_);
    const TileLayout layout{.tap_offsets = tap_offsets.as<Size>(),
                            .input_pitch = activations.get_pitch(),
                            .output_pitch = strides.row,
                            .output_channel_stride = strides.channel,
                            .index_pitch = shape_.width,
                            .index_channel_stride = shape_.height * shape_.width};
    const Size restored_channels = layer.restores_known ? image_channels_ : 0;

    const Grid grid{{box.planes.size(), 1},
                    {box.rows.size(), plan.get_tile_height()},
                    {box.columns.size(), plan.get_tile_width()}};
    const Split batches{grid.count(), plan.get_batch_size()};
    const auto run_batch = [&](const LayerSlice& slice, Size batch) {
      const Span channels = slice.get_channels();
      Tile tiles[kMaxLanes] = {};
      Size image_offsets[kMaxLanes];
      const float* image = activations.at(0, box.planes.begin, box.rows.begin, box.columns.begin);
      const auto [first, end] = batches[batch];
      for (Size i = 0; i < end - first; ++i) {
        const Box part = grid[first + i];
        const Size item = box.planes.begin + part.planes.begin;
        const Size plane = item * output_channels_ + channels.begin;
        const Size y = box.rows.begin + part.rows.begin, x = box.columns.begin + part.columns.begin;
        tiles[i] = {
            activations.at(0, item, y - layer.weights.height / 2, x - layer.weights.width / 2),
            target ? target->at(first_channel + channels.begin, item, y, x)
                   : reinterpret_cast<float*>(output.at(plane, y, x)),
            argmax_indices ? argmax_indices + (plane * shape_.height + y) * shape_.width + x
                           : nullptr,
            static_cast<int>(part.rows.size()), static_cast<int>(part.columns.size())};
        image_offsets[i] = activations.at(0, item, y, x) - image;
      }
      slice.filter_tiles(layout, tiles, end - first);

      for (Size channel = channels.begin; channel < std::min(channels.end, restored_channels);
           ++channel) {
        const auto get_origin = [&](const PaddedBuffer& buffer) {
          return buffer.at(channel, box.planes.begin, box.rows.begin, box.columns.begin);
        };
        for (Size i = 0; i < end - first; ++i) {
          kernels_.maxout->restore_known_pixels(
              {get_origin(activations) + image_offsets[i],
               uses_mask_ ? get_origin(*buffers.missing) + image_offsets[i] : nullptr,
               tiles[i].output + (channel - channels.begin) * layout.output_channel_stride,
               layout.input_pitch, layout.output_pitch, tiles[i].height, tiles[i].width});
        }
      }
    };
    if (const LayerSlice* slice = plan.get_single_slice()) {
      return parallel_for(
          batches.count(), [&](Size batch) { run_batch(*slice, batch); }, Schedule::Contiguous);
    }
    parallel_for(plan.get_slice_count(), [&](Size index) {
      const LayerSlice slice = plan.make_slice(index);
      parallel_for(batches.count(), [&](Size batch) { run_batch(slice, batch); });
    });
  }

  const Kernels& kernels_ = get_active_kernels();
  const ForwardParams& params_;
  Size image_channels_, output_channels_;
  OutputShape shape_;
  Size hidden_channels_[2] = {};           // the largest outputs of the even and of the odd layers
  Size halo_rows_ = 0, halo_columns_ = 0;  // of both sides together
  bool uses_mask_ = false;
  std::deque<LayerPlan> plans_;
};

}  // namespace

void maxout_forward(const ForwardParams& params, const LaunchContext&) {
  if (params.output.planes * params.output.height * params.output.width == 0) return;
  ForwardPass(params).run();
}

}  // namespace maxmorph
