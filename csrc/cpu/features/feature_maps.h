// Computes an operator's feature maps. Each pixel's terms are added in a fixed order, so that
// results do not depend on the tiling.
#pragma once

#include <span>

#include "cpu/features/params.h"

namespace maxmorph {

// A map of floats or bytes whose inner part is computed, and mirrored into the rest. Kernels may
// overwrite each inner row up to the next multiple of kRowSlack pixels.
struct Frame {
  char* data;
  Size item_bytes, pitch;  // in bytes
  Size height, width;
  Span rows, columns;  // the inner part
};

void mirror_border(const Frame& frame);

// The taps point into the first row. `pitches` has each tap's row pitch in bytes.
void compute_stencil(const Stencil& stencil, std::span<const Size> pitches, const Frame& frame);

// Maps `low` to 0 and `high` to 255, and clips. Takes the luma of three planes, and the mean of any
// other number.
void load_channel(const Stack& image, float low, float high, const Frame& frame);

}  // namespace maxmorph
