#include "cpu/morphology/pipeline.h"

#include <atomic>
#include <cstdlib>
#include <utility>

#include "cpu/morphology/contiguous_copy.h"
#include "cpu/morphology/extremum_pass.h"
#include "cpu/runtime/dispatch.h"
#include "cpu/runtime/thread_pool.h"

namespace maxmorph {
namespace {

constexpr Size kBandBytes = 256 << 10;
// A band is at least this many times as long as its halo, which is computed twice.
constexpr Size kMinBandToHaloRatio = 8;

template <class T>
void permute(T* values, std::span<const std::size_t> order) {
  const std::vector<T> original(values, values + order.size());
  for (std::size_t i = 0; i < order.size(); ++i) values[i] = original[order[i]];
}

// The axes by decreasing stride, in their own order where strides are equal.
std::vector<std::size_t> sort_axes_by_stride(const std::vector<Size>& strides) {
  std::vector<std::size_t> order(strides.size());
  for (std::size_t axis = 0; axis < strides.size(); ++axis) {
    std::size_t position = 0;
    for (std::size_t other = 0; other < strides.size(); ++other) {
      position += other < axis ? strides[other] >= strides[axis] : strides[other] > strides[axis];
    }
    order[position] = axis;
  }
  return order;
}

}  // namespace

std::vector<Size> get_result_strides(const Volume& image) {
  std::vector<Size> strides = image.strides;
  // Equal strides keep the axes in C order.
  const bool is_c_order = is_c_contiguous(image) || std::ranges::count(strides, 0) > 0;
  for (Size& stride : strides) stride = is_c_order ? 0 : std::abs(stride);
  const std::vector<std::size_t> order = sort_axes_by_stride(strides);
  Size stride = get_item_size(image.dtype);
  for (std::size_t i = order.size(); i-- > 0; stride *= image.shape[order[i]]) {
    strides[order[i]] = stride;
  }
  return strides;
}

Pipeline::Pipeline(const Kernels& kernels, Volume image, const Volume& result,
                   std::vector<Chain> chains, std::optional<RankSelection> rank)
    : kernels_(kernels),
      image_(std::move(image)),
      chains_(std::move(chains)),
      passes_(chains_.size()) {
  if (!is_c_contiguous(result)) permute_axes(sort_axes_by_stride(result.strides));
  if (has_offsets_in_short_rows()) {
    const std::size_t ndim = image_.shape.size();
    std::vector<std::size_t> order(ndim);
    planar_result_ = image_;
    Size stride = get_item_size(image_.dtype);
    for (std::size_t i = ndim; i-- > 0; stride *= image_.shape[order[i]]) {
      order[i] = (i + ndim - 1) % ndim;
      planar_result_->strides[order[i]] = stride;
    }
    permute_axes(order);
  }
  slice_bytes_ = count_pixels(image_) / image_.shape[0] * get_item_size(image_.dtype);
  is_contiguous_ = is_c_contiguous(image_);
  for (std::size_t i = 0; i < chains_.size(); ++i) {
    for (const Stage& stage : chains_[i]) {
      if (rank) {
        passes_[i].push_back(plan_rank_pass(kernels, image_, stage, *rank));
      } else {
        plan_extremum_passes(*kernels.morphology, image_, stage, passes_[i]);
      }
    }
    needs_copy_ |=
        !is_contiguous_ && (passes_[i].empty() || !passes_[i][0]->get_layout().can_read(image_));
  }
  choose_band_length();
  // A rank filter's tiles are too expensive to be cut short by bands.
  if (rank && min_band_length_) {
    const TileAxis& axis = passes_[0][0]->get_layout().axes[TileLayout::kSliceAxis];
    min_band_length_ = std::max(min_band_length_, 2 * axis.tile_length);
  }
}

void Pipeline::permute_axes(std::span<const std::size_t> order) {
  permute(image_.shape.data(), order);
  permute(image_.strides.data(), order);
  for (Chain& chain : chains_) {
    for (Stage& stage : chain) {
      for (std::size_t box = 0; box < stage.boxes.size(); box += order.size()) {
        permute(&stage.boxes[box], order);
      }
    }
  }
}

bool Pipeline::has_offsets_in_short_rows() const {
  const std::vector<Size>& shape = image_.shape;
  const std::size_t ndim = shape.size();
  if (ndim < 2 || shape.back() > kMaxShortRowLength || shape[ndim - 2] < 4 * shape.back()) {
    return false;
  }
  for (const Chain& chain : chains_) {
    for (const Stage& stage : chain) {
      for (std::size_t i = ndim - 1; i < stage.boxes.size(); i += ndim) {
        if (has_nonzero_offset(stage.boxes[i])) return true;
      }
    }
  }
  return false;
}

void Pipeline::choose_band_length() {
  if (!needs_copy_ && passes_.size() == 1 && passes_[0].size() == 1) return;
  Size max_halo = 0;
  bool has_wrap = false, has_other_mode = false;
  for (const Passes& passes : passes_) {
    Size chain_halo = 0;
    for (std::size_t i = 0; i < passes.size(); ++i) {
      const TileLayout& layout = passes[i]->get_layout();
      const Size halo = get_hull(layout.axes[TileLayout::kSliceAxis].offsets, {0, 1}).size() - 1;
      // The first pass's halo is at most copied twice.
      chain_halo += i > 0 ? halo : needs_copy_ ? halo / 4 : 0;
      (layout.border.mode == Mode::Wrap ? has_wrap : has_other_mode) = true;
    }
    max_halo = std::max(max_halo, chain_halo);
  }
  // A band that wraps extends beyond the image, where no other border mode is defined.
  if (has_wrap && has_other_mode) return;
  min_band_length_ = std::max(divide_up(kBandBytes, slice_bytes_), kMinBandToHaloRatio * max_halo);
}

bool Pipeline::run(char* image, char* result) const {
  if (!planar_result_) return run_bands(image, result);
  const Scratch planes(image_.shape[0] * slice_bytes_);
  const bool has_nan = run_bands(image, planes.as<char>());
  copy_slices(kernels_, *planar_result_, planes.as<char>(), {0, planar_result_->shape[0]}, result);
  return has_nan;
}

bool Pipeline::run_bands(char* image, char* result) const {
  const Size length = image_.shape[0], thread_count = get_thread_count();
  const Size max_count = min_band_length_ ? length / min_band_length_ : 1;
  if (max_count < 2 * thread_count) return run_band(image, result, {0, length}, true);
  const Split bands{length, divide_up(length, max_count / thread_count * thread_count)};
  std::atomic<bool> has_nan = false;
  parallel_for(bands.count(), [&](Size band) {
    if (run_band(image, result, bands[band], false)) has_nan = true;
  });
  return has_nan;
}

// The whole image is divided among threads step by step; any other band has one thread.
bool Pipeline::run_band(char* image, char* result, Span slices, bool is_whole_image) const {
  Band source{image, {0, image_.shape[0]}, is_contiguous_ ? nullptr : image_.strides.data()};
  std::optional<Scratch> source_memory, term_memory[kMaxChains];
  if (needs_copy_) {
    source.slices = slices;
    for (const Passes& passes : passes_) {
      Span required = slices;
      for (std::size_t i = passes.size(); !is_whole_image && i-- > 0;) {
        required = passes[i]->get_layout().get_source_slices(required);
      }
      source.slices = get_hull(source.slices, required);
    }
    source = allocate_band(source_memory, source.slices);
    for_each_part(source.slices, is_whole_image, [&](Span part) {
      copy_slices(kernels_, image_, image, part, get_slice(source, part.begin));
    });
  }
  const Band target{result + slices.begin * slice_bytes_, slices};
  const std::size_t term_count = passes_.size();
  Band terms[kMaxChains];
  bool has_nan = false, is_target_used = false;
  for (std::size_t i = 0; i < term_count; ++i) {
    terms[i] = source;
    if (passes_[i].empty()) continue;
    terms[i] = std::exchange(is_target_used, true) ? allocate_band(term_memory[i], slices) : target;
    has_nan |= run_chain(passes_[i], source, terms[i], is_whole_image);
  }
  if (term_count == 1) return has_nan;
  for_each_part(slices, is_whole_image, [&](Span part) {
    const char* pointers[kMaxChains];
    for (std::size_t i = 0; i < term_count; ++i) pointers[i] = get_slice(terms[i], part.begin);
    kernels_.morphology->subtract_terms(image_.dtype, pointers, term_count,
                                        get_slice(target, part.begin), part.size() * slice_bytes_);
  });
  return has_nan;
}

bool Pipeline::run_chain(const Passes& passes, Band source, Band result,
                         bool is_whole_image) const {
  // The slices that each pass writes; empty if all write the whole image.
  std::vector<Span> spans(is_whole_image ? 0 : passes.size(), result.slices);
  for (std::size_t i = spans.size(); i-- > 1;) {
    spans[i - 1] = passes[i]->get_layout().get_source_slices(spans[i]);
  }
  std::optional<Scratch> memory[2];
  bool has_nan = false;
  for (std::size_t i = 0; i < passes.size(); ++i) {
    const std::size_t remaining = passes.size() - 1 - i;
    const Band target =
        remaining == 0 || (is_whole_image && remaining % 2 == 0)
            ? result
            : allocate_band(memory[remaining % 2], is_whole_image ? result.slices : spans[i]);
    has_nan |= passes[i]->run(source, target, is_whole_image);
    source = target;
  }
  return has_nan;
}

// `memory` keeps its first size, which must be the largest.
Band Pipeline::allocate_band(std::optional<Scratch>& memory, Span slices) const {
  if (!memory) memory.emplace(slices.size() * slice_bytes_);
  return {memory->as<char>(), slices};
}

char* Pipeline::get_slice(Band band, Size slice) const {
  return band.data + (slice - band.slices.begin) * slice_bytes_;
}

template <class Body>
void Pipeline::for_each_part(Span slices, bool is_whole_image, Body body) const {
  if (!is_whole_image || slices.size() * slice_bytes_ <= kBandBytes) return body(slices);
  const Split parts = Split::make_even(slices.size(), divide_up(kBandBytes, slice_bytes_));
  parallel_for(parts.count(), [&](Size part) { body(parts[part]); });
}

void morphology(const Volume& image, std::span<const Stage> stages, const Volume& result,
                const LaunchContext&) {
  std::vector<Chain> chains(1);
  chains[0].assign(stages.begin(), stages.end());
  Pipeline(get_active_kernels(), image, result, std::move(chains)).run(image.data, result.data);
}

}  // namespace maxmorph
