// The plain data that the maxout drivers pass to each instruction set's kernels.
#pragma once

#include <cstdint>

#include "core/view.h"

namespace maxmorph {

// A layer that computes sign * max_k(correlate(weights[k]) + bias[k]) in each output channel.
struct PackedLayer {
  // [output channel][input channel][row][column][unit], or null as in core/maxout.h.
  const float* weights;
  const float* bias;  // [output channel][unit]
  int output_channels, unit_count, input_channels, height, width;
  Size tap_count;  // of one unit
  float sign;
};

// The strides, in elements, that all tiles of a layer share.
struct TileLayout {
  const Size* tap_offsets;  // [input channel][row][column], relative to a window in Tile::input
  Size input_pitch;
  Size output_pitch, output_channel_stride;
  Size index_pitch, index_channel_stride;
};

// A rectangle of outputs, in all channels.
struct Tile {
  const float* input;  // the first pixel of the first window
  float* output;
  std::int32_t* argmax_indices;  // or null
  int height, width;
};

struct SpectralLayer {
  PackedLayer packed;
  const float* spectra;
  // For each input channel, the magnitude of its weights relative to the largest channel's.
  const float* channel_gains;
  bool allows_normwise_error;
};

// Maxout through Fourier transforms of size × size pixels, with one tile in each vector lane.
struct SpectralKernel {
  int size;
  // The spectra take this many floats for each input channel and group of `lanes` units.
  Size spectrum_floats;
  // The workspace takes workspace_floats, plus channel_floats for each input channel.
  Size workspace_floats, channel_floats;
  // Writes the spectra of one group of units, which are counted across output channels.
  void (*transform_weights)(const PackedLayer& layer, int group, float* spectra, float* workspace);
  // Filters up to `lanes` tiles. Returns a bit for each tile that requires the direct form.
  std::uint32_t (*filter_tiles)(const SpectralLayer& layer, const TileLayout& layout,
                                const Tile* tiles, int tile_count, float* workspace);
};
constexpr int kSpectralKernelCount = 4;

// One channel of a rectangle of outputs, and the same rectangle of the image and of its mask.
struct RestoreTile {
  const float* image;
  const float* missing;  // nonzero where missing; if null, the zeros of the image are missing
  float* output;
  Size image_pitch, output_pitch;  // the mask has the image's pitch
  int height, width;
};

// Rows of pixels in two layouts: [channel][row][column] and [row][column][channel].
struct ChannelRows {
  float* planes;
  Size plane_pitch, channel_stride;
  float* interleaved;
  Size interleaved_pitch;
  int channel_count, height, width;
};

// A rectangle of outputs, and the input pixels, or their gradients, that its windows cover.
struct BackwardTile {
  // Copies of the outputs' gradients and argmax indices. Rows are padded to kMaxLanes elements.
  float* gradients;
  std::int32_t* indices;
  Size output_pitch, output_channel_stride;
  int height, width, output_channels, unit_count;
  float* pixels;  // [row][column][input channel]
  Size pitch;
  int window_height, window_width, input_channels;
  void* workspace;
};

// A window row is a sequence of window_width * input_channels floats. Weights and their sums are
// [output channel][unit][position in that sequence / lanes][row][lane].
struct BackwardKernels {
  // Both may access up to kMaxLanes floats past the end of a row, but write only interleaved ones.
  void (*interleave_channels)(const ChannelRows& rows);
  void (*deinterleave_channels)(const ChannelRows& rows);
  // Returns the largest index, compared as unsigned.
  std::uint32_t (*copy_indices)(const std::int32_t* source, Size source_pitch, std::int32_t* target,
                                Size target_pitch, int height, int width);
  // Adds to the sums, `strip_width` columns at a time, and overwrites the indices. It requires
  // pitch == output_pitch * input_channels, and a workspace of 4 bytes for each unit.
  void (*add_weight_gradient)(const BackwardTile& tile, int strip_width, float* weight_sums,
                              float* bias_sums);
  // Adds to the pixels. It requires output_pitch == output_channel_stride * output_channels, and
  // a workspace of 8 * (height * output_channels + 16) bytes for each padded column.
  void (*add_input_gradient)(const BackwardTile& tile, const float* weights);
};

constexpr int kSpectralBackwardSize = 20;

// In elements.
struct PlaneStrides {
  Size row, channel;
};

struct SpectralBackwardLayer {
  // From SpectralKernel::transform_weights, for the first `gradient_channels` input channels.
  const float* weight_spectra;
  int output_channels, unit_count, input_channels, gradient_channels, height, width;
  PlaneStrides input, output_gradient, indices, input_gradient;
};

// A square of kSpectralBackwardSize input pixels, and the outputs whose windows it contains.
struct GradientTile {
  const float* input;
  const float* output_gradient;
  const std::int32_t* argmax_indices;
  float* input_gradient;
  int first_row, first_column;  // the outputs before these belong to another tile
};

struct SpectralBackwardKernels {
  Size (*get_workspace_bytes)(const SpectralBackwardLayer& layer);
  // Adds up to `lanes` tiles to their input gradient, and to the parameters' sums in the workspace,
  // which the first call initialises.
  void (*add_tile_gradients)(const SpectralBackwardLayer& layer, const GradientTile* tiles,
                             int tile_count, bool is_first, void* workspace);
  // Writes [group of `lanes` units][each tap, and then the bias][lane], and overwrites the sums.
  void (*write_parameter_gradients)(const SpectralBackwardLayer& layer, void* workspace,
                                    float* target);
};

struct MaxoutKernels {
  void (*filter_direct)(const PackedLayer& layer, const TileLayout& layout, const Tile& tile);
  const SpectralKernel* spectral;
  void (*restore_known_pixels)(const RestoreTile& tile);
  const BackwardKernels* backward;
  const SpectralBackwardKernels* spectral_backward;
};

}  // namespace maxmorph
