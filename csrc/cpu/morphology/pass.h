// One traversal of an image by a local filter, tile by tile.
#pragma once

#include <memory>
#include <vector>

#include "cpu/morphology/tile_loader.h"

namespace maxmorph {

class Pass {
 public:
  virtual ~Pass() = default;

  const TileLayout& get_layout() const { return layout_; }

  // Fills `result`, on several threads if `may_use_threads` and the work justifies them. Returns
  // whether the source contained a NaN.
  bool run(Band source, Band result, bool may_use_threads) const;

 protected:
  explicit Pass(TileLayout layout) : layout_(std::move(layout)) {}

  // Filters the loader's current tile into `result`. Returns whether it contained a NaN.
  virtual bool filter_tile(TileLoader& loader, char* result) const = 0;

  TileLayout layout_;
  Size scratch_bytes_ = 0;      // for each thread
  double cycles_per_byte_ = 0;  // an estimate, which decides the number of threads
};

using Passes = std::vector<std::unique_ptr<const Pass>>;

}  // namespace maxmorph
