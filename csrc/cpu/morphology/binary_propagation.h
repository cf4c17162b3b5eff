// Iterated binary dilation or erosion that visits only the neighbours of changed pixels.
#pragma once

#include "core/morphology.h"

namespace maxmorph {

// Applies a flat stage, whose element contains its centre, up to `iterations` times in place to a
// C-contiguous bool image. `changed` marks the pixels that the previous iteration changed; if it is
// image.data, it means all pixels that have their final value. Only pixels that are set in `mask`
// change; a null mask allows all. The contribution of the border must be in the image already.
void propagate_frontier(const Volume& image, const Stage& stage, const char* changed,
                        const char* mask, Size iterations);

}  // namespace maxmorph
