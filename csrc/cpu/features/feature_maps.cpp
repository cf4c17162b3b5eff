#include "cpu/features/feature_maps.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "core/border.h"
#include "cpu/runtime/dispatch.h"
#include "cpu/runtime/scratch.h"
#include "cpu/runtime/thread_pool.h"

namespace maxmorph {
namespace {

constexpr Size kBandPixels = 32768;
constexpr Border kMirror{Mode::Reflect, 0};

Size mirror_index(Size position, Span inner) {
  return inner.begin + kMirror.map_index(position - inner.begin, inner.size());
}

// Each reflection doubles the range that the next one can copy from.
template <class T>
void mirror_row(T* row, Span inner, Size width) {
  for (Size begin = inner.begin, count; begin > 0; begin -= count) {
    count = std::min(begin, inner.end - begin);
    std::reverse_copy(row + begin, row + begin + count, row + begin - count);
  }
  for (Size end = inner.end, count; end < width; end += count) {
    count = std::min(width - end, end - inner.begin);
    std::reverse_copy(row + end - count, row + end, row + end);
  }
}

// Calls compute_band(rows, first pixel) for bands of the inner part, and mirrors the rest.
template <class ComputeBand>
void fill_frame(const Frame& frame, ComputeBand compute_band) {
  const Split bands{frame.rows.size(), divide_up(kBandPixels, frame.columns.size())};
  parallel_for(bands.count(), [&](Size band) {
    char* row = frame.data + (frame.rows.begin + bands[band].begin) * frame.pitch;
    compute_band(bands[band], row + frame.columns.begin * frame.item_bytes);
    for (Size y = 0; y < bands[band].size(); ++y, row += frame.pitch) {
      if (frame.item_bytes == 1) {
        mirror_row(row, frame.columns, frame.width);
      } else {
        mirror_row(reinterpret_cast<float*>(row), frame.columns, frame.width);
      }
    }
  });
  for_each_outside({0, frame.height}, frame.rows, [&](Size y) {
    std::memcpy(frame.data + y * frame.pitch,
                frame.data + mirror_index(y, frame.rows) * frame.pitch,
                frame.width * frame.item_bytes);
  });
}

}  // namespace

void mirror_border(const Frame& frame) {
  fill_frame(frame, [](Span, char*) {});
}

void compute_stencil(const Stencil& stencil, std::span<const Size> pitches, const Frame& frame) {
  const Kernels& kernels = get_active_kernels();
  fill_frame(frame, [&](Span rows, char* output) {
    std::vector<Stencil::Tap> taps(stencil.a.taps, stencil.a.taps + stencil.a.tap_count);
    taps.insert(taps.end(), stencil.b.taps, stencil.b.taps + stencil.b.tap_count);
    const auto advance_rows = [&](Size count) {
      for (std::size_t i = 0; i < taps.size(); ++i) taps[i].pixels += count * pitches[i];
    };
    Stencil row = stencil;
    row.a.taps = taps.data(), row.b.taps = taps.data() + row.a.tap_count;
    for (Size y = 0; y < rows.size(); ++y, output += frame.pitch) {
      advance_rows(y ? 1 : rows.begin);
      kernels.features->compute_stencil_row(row, output);
    }
  });
}

void load_channel(const Stack& image, float low, float high, const Frame& frame) {
  const Kernels& kernels = get_active_kernels();
  const Size width = image.width;
  const bool is_identity = image.dtype == DType::U8 && low == 0 && high == 255;
  const auto load_scaled_row = [&](Size plane, Size y, float* row) {
    kernels.load_row(image.at(plane, y, 0), image.column_stride, image.dtype, row, width);
    if (is_identity) return;
    // Without clipping, one hot pixel would saturate every blur that includes it.
    const float minimum = low, maximum = high, scale = 255 / (maximum - minimum);
    for (Size x = 0; x < width; ++x)
      row[x] = (std::clamp(row[x], minimum, maximum) - minimum) * scale;
  };
  fill_frame(frame, [&](Span rows, char* output) {
    const Scratch memory(2 * width * sizeof(float));
    float *first = memory.as<float>(), *other = first + width;
    for (Size y = rows.begin; y < rows.end; ++y, output += frame.pitch) {
      float* grey = reinterpret_cast<float*>(output);
      load_scaled_row(0, y, grey);
      if (image.planes > 1) std::copy_n(grey, width, first);
      for (Size plane = 1; plane < image.planes; ++plane) {
        const float weight = image.planes != 3 ? 1.0f / image.planes : plane == 1 ? 0.587f : 0.114f;
        load_scaled_row(plane, y, other);
        // Summed as differences, so that equal channels give exactly their value.
        for (Size x = 0; x < width; ++x) grey[x] += weight * (other[x] - first[x]);
      }
    }
  });
}

}  // namespace maxmorph
