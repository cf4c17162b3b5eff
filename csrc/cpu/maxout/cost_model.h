// Chooses between the forms of a layer's forward and backward pass.
#pragma once

#include "core/maxout.h"
#include "cpu/maxout/params.h"
#include "cpu/simd/kernel_table.h"

namespace maxmorph {

struct OutputShape {
  Size item_count, height, width;
};

struct LayerForm {
  const SpectralKernel* spectral_kernel;  // null for the direct form
  // The output channels. With several slices, each block recomputes one slice's spectra at a time
  // instead of reading those of the whole layer from memory.
  Split slices;
  double cycles_per_pixel;
};

LayerForm select_form(const Kernels& kernels, const PackedLayer& layer, OutputShape shape,
                      bool allows_spectral);

// `partitions` divides the batch items into the spectral form's tasks.
bool is_spectral_backward_faster(const Weights& weights, int gradient_channels, int lanes,
                                 OutputShape shape, Split partitions);

Size count_spectra_bytes(const PackedLayer& layer, Size output_channels, int lanes,
                         const SpectralKernel& kernel);

}  // namespace maxmorph
