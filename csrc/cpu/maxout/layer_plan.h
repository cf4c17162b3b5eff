// One layer, packed for the faster of the direct and the spectral form.
#pragma once

#include <optional>

#include "core/maxout.h"
#include "cpu/maxout/cost_model.h"
#include "cpu/maxout/params.h"
#include "cpu/runtime/scratch.h"
#include "cpu/simd/kernel_table.h"

namespace maxmorph {

// Writes sign * weights of one output channel as [tap][unit], from rows of `unit_stride` taps.
void transpose_weights(const float* source, Size unit_stride, Size unit_count, Size tap_count,
                       float sign, float* target);
// Allocates and computes the spectra of all units.
void compute_weight_spectra(const Kernels& kernels, const SpectralKernel& kernel,
                            const PackedLayer& layer, std::optional<Scratch>& spectra);

// Some output channels of a layer, with the spectra of their weights if the form is spectral.
class LayerSlice {
 public:
  LayerSlice(const Kernels& kernels, const SpectralKernel* spectral_kernel,
             const SpectralLayer& layer, Span channels);

  Span get_channels() const { return channels_; }
  // The outputs of `tiles` start at the slice's first channel.
  void filter_tiles(const TileLayout& layout, const Tile* tiles, int tile_count) const;

 private:
  const Kernels& kernels_;
  const SpectralKernel* spectral_kernel_;
  SpectralLayer layer_;
  Span channels_;
  std::optional<Scratch> spectra_;
};

class LayerPlan {
 public:
  // The form depends on the weights and on `shape`, never on the thread count.
  LayerPlan(const Kernels& kernels, const Layer& layer, OutputShape shape);

  // The largest tile that filter_tiles accepts, and the largest number of tiles.
  Size get_tile_height() const;
  Size get_tile_width() const;
  Size get_batch_size() const { return form_.spectral_kernel ? kernels_.lanes : 1; }
  // The estimated processor cycles for all channels of one output pixel.
  double get_cost() const { return form_.cycles_per_pixel; }

  // Returns the only slice, or null if the layer has several, which make_slice creates on demand.
  const LayerSlice* get_single_slice() const { return single_slice_ ? &*single_slice_ : nullptr; }
  Size get_slice_count() const { return form_.slices.count(); }
  LayerSlice make_slice(Size index) const {
    return {kernels_, form_.spectral_kernel, layer_, form_.slices[index]};
  }

 private:
  const Kernels& kernels_;
  Scratch parameters_;
  SpectralLayer layer_;
  LayerForm form_;
  std::optional<LayerSlice> single_slice_;
};

}  // namespace maxmorph
