#include "cpu/maxout/padded_buffer.h"

#include <algorithm>
#include <vector>

namespace maxmorph {
namespace {

struct BorderColumn {
  Size x, source_x;  // source_x is -1 for the constant
};

std::vector<BorderColumn> find_border_columns(Border border, Span columns, Size width) {
  const Span inside = clip_span(columns, width);
  std::vector<BorderColumn> result(columns.size() - inside.size());
  BorderColumn* next = result.data();
  for_each_outside(columns, inside, [&](Size x) { *next++ = {x, border.map_index(x, width)}; });
  return result;
}

// Strided rows of fewer channels are converted faster than they are transposed.
constexpr Size kMinTransposedChannels = 4;

// Returns the stride of the samples if a row has all channels of each pixel in turn, or else 0.
Size get_interleaved_stride(const Stack& stack, Size channel_count) {
  if (channel_count < kMinTransposedChannels) return 0;
  const auto [length, stride] = stack.leading_axes[0];
  return length == channel_count && stack.column_stride == length * stride ? stride : 0;
}

}  // namespace

bool has_float_rows(const Stack& stack, Size channel_count) {
  Size address_bits = reinterpret_cast<Size>(stack.data) | stack.row_stride;
  for (const Stack::Axis& axis : stack.leading_axes) address_bits |= axis.stride;
  return stack.dtype == DType::F32 && stack.column_stride == sizeof(float) &&
         address_bits % sizeof(float) == 0 &&
         (channel_count == 1 || stack.leading_axes[0].length == channel_count);
}

PlaneStrides get_float_strides(const Stack& stack, Size channel_count) {
  constexpr Size kBytes = sizeof(float);
  return {stack.row_stride / kBytes, channel_count > 1 ? stack.leading_axes[0].stride / kBytes : 0};
}

void fold_border(Border border, Span rows, Span columns, Size height, Size width, float* plane) {
  const auto at = [&](Size y, Size x) {
    return plane + (y - rows.begin) * columns.size() + x - columns.begin;
  };
  for_each_outside(rows, {0, height}, [&](Size y) {
    const Size source = border.map_index(y, height);
    if (source >= 0) add_floats(at(y, columns.begin), at(source, columns.begin), columns.size());
  });
  for_each_outside(columns, {0, width}, [&](Size x) {
    const Size source = border.map_index(x, width);
    for (Size y = 0; source >= 0 && y < height; ++y) *at(y, source) += *at(y, x);
  });
}

PaddedBuffer::PaddedBuffer(const Box& box, Size channel_count)
    : box_(box),
      pitch_(get_row_pitch(box.columns.size())),
      memory_((channel_count * get_channel_stride() + kRowSlack) * sizeof(float)) {}

void PaddedBuffer::load_rows(const Kernels& kernels, const Stack& image, Border border,
                             Size channel_count, Size item, Span rows) const {
  const Size left = box_.columns.begin, stride = image.column_stride;
  const Span inside = clip_span(box_.columns, image.width);
  const auto border_columns = find_border_columns(border, box_.columns, image.width);
  const Size sample_stride = get_interleaved_stride(image, channel_count);
  if (sample_stride) {
    const Scratch samples((inside.size() * channel_count + kRowSlack) * sizeof(float));
    for (Size y = rows.begin; y < rows.end; ++y) {
      const Size source_y = border.map_index(y, image.height);
      if (source_y < 0) continue;
      kernels.load_row(image.at(item * channel_count, source_y, inside.begin), sample_stride,
                       image.dtype, samples.as<float>(), inside.size() * channel_count);
      kernels.maxout->backward->deinterleave_channels(
          get_row(channel_count, item, y, inside, samples));
    }
  }
  for (Size channel = 0; channel < channel_count; ++channel) {
    const char* plane = image.at(item * channel_count + channel, 0, 0);
    float* row = at(channel, item, rows.begin, left);
    for (Size y = rows.begin; y < rows.end; ++y, row += pitch_) {
      const Size source_y = border.map_index(y, image.height);
      if (source_y < 0) {
        std::fill_n(row, box_.columns.size(), border.constant);
        continue;
      }
      const char* source_row = plane + source_y * image.row_stride;
      if (!sample_stride) {
        kernels.load_row(source_row + inside.begin * stride, stride, image.dtype,
                         row + inside.begin - left, inside.size());
      }
      for (const auto [x, source_x] : border_columns) {
        if (source_x < 0) {
          row[x - left] = border.constant;
        } else if (inside.contains(source_x)) {
          row[x - left] = row[source_x - left];
        } else {
          kernels.load_row(source_row + source_x * stride, stride, image.dtype, row + x - left, 1);
        }
      }
    }
  }
}

void PaddedBuffer::store_rows(const Kernels& kernels, const Stack& output, Size channel_count,
                              Size item, Span rows) const {
  const Span columns = box_.columns;
  if (const Size sample_stride = get_interleaved_stride(output, channel_count)) {
    const Scratch samples((columns.size() * channel_count + kRowSlack) * sizeof(float));
    for (Size y = rows.begin; y < rows.end; ++y) {
      kernels.maxout->backward->interleave_channels(
          get_row(channel_count, item, y, columns, samples));
      kernels.store_row(samples.as<float>(), output.at(item * channel_count, y, columns.begin),
                        sample_stride, output.dtype, columns.size() * channel_count);
    }
    return;
  }
  for (Size channel = 0; channel < channel_count; ++channel) {
    char* row = output.at(item * channel_count + channel, rows.begin, columns.begin);
    for (Size y = rows.begin; y < rows.end; ++y, row += output.row_stride) {
      kernels.store_row(at(channel, item, y, columns.begin), row, output.column_stride,
                        output.dtype, columns.size());
    }
  }
}

ChannelRows PaddedBuffer::get_row(Size channel_count, Size item, Size y, Span columns,
                                  const Scratch& samples) const {
  return {.planes = at(0, item, y, columns.begin),
          .plane_pitch = pitch_,
          .channel_stride = get_channel_stride(),
          .interleaved = samples.as<float>(),
          .interleaved_pitch = 0,
          .channel_count = static_cast<int>(channel_count),
          .height = 1,
          .width = static_cast<int>(columns.size())};
}

void PaddedBuffer::fill_border(Border border, Span channels, const Box& region, Size height,
                               Size width) const {
  const Size left = region.columns.begin;
  const Span inside = clip_span(region.columns, width);
  const auto border_columns = find_border_columns(border, region.columns, width);
  for (Size channel = channels.begin; channel < channels.end; ++channel) {
    for (Size item = region.planes.begin; item < region.planes.end; ++item) {
      float* row = at(channel, item, region.rows.begin, left);
      for (Size y = region.rows.begin; y < region.rows.end; ++y, row += pitch_) {
        const Size source_y = border.map_index(y, height);
        if (source_y < 0) {
          std::fill_n(row, region.columns.size(), border.constant);
          continue;
        }
        const float* source = row + (source_y - y) * pitch_;
        if (source_y != y) {
          std::copy_n(source + inside.begin - left, inside.size(), row + inside.begin - left);
        }
        for (const auto [x, source_x] : border_columns) {
          row[x - left] = source_x < 0 ? border.constant : source[source_x - left];
        }
      }
    }
  }
}

}  // namespace maxmorph
