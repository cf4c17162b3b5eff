// Local filters on the CPU. Here, and in core/morphology.h, an image may have any strides, and the
// result is contiguous with its axes in any order.
#pragma once

#include <optional>

#include "cpu/morphology/rank_pass.h"
#include "cpu/simd/kernel_table.h"

namespace maxmorph {

using Chain = std::vector<Stage>;

// Returns the strides of a contiguous array with the axes of `image` in the same order in memory.
std::vector<Size> get_result_strides(const Volume& image);

// The passes of a filter, planned once for the shapes, strides and dtype of its arrays. A large
// image is processed band by band, so that intermediate results stay in the cache.
class Pipeline {
 public:
  static constexpr std::size_t kMaxChains = 4;

  // One chain gives its result. Two or four give the sum of the first half's results less that of
  // the second half's, where an empty chain gives the image: integers saturate once, at the end,
  // and bools give whether the value is positive. With `rank`, the only stage of the only chain is
  // the window of a rank filter.
  Pipeline(const Kernels& kernels, Volume image, const Volume& result, std::vector<Chain> chains,
           std::optional<RankSelection> rank = {});
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;

  // Returns whether a pass read a NaN, which a rank filter does not propagate. Thread-safe.
  bool run(char* image, char* result) const;

 private:
  void permute_axes(std::span<const std::size_t> order);
  bool has_offsets_in_short_rows() const;
  void choose_band_length();

  bool run_bands(char* image, char* result) const;
  bool run_band(char* image, char* result, Span slices, bool is_whole_image) const;
  bool run_chain(const Passes& passes, Band source, Band result, bool is_whole_image) const;
  Band allocate_band(std::optional<Scratch>& memory, Span slices) const;
  char* get_slice(Band band, Size slice) const;
  template <class Body>
  void for_each_part(Span slices, bool is_whole_image, Body body) const;

  const Kernels& kernels_;
  Volume image_;  // with its axes in the order of processing
  std::vector<Chain> chains_;
  std::vector<Passes> passes_;
  // Where the shortest axis is processed first: that temporary result, in the result's axis order.
  std::optional<Volume> planar_result_;
  Size slice_bytes_ = 0;
  Size min_band_length_ = 0;  // 0 if the image must be processed whole
  bool is_contiguous_ = true, needs_copy_ = false;
};

}  // namespace maxmorph
