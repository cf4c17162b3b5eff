// Bindings of the kernels that compute an operator's feature maps. They exist on the CPU only.
#include <optional>
#include <tuple>

#include "bindings/arguments.h"
#include "cpu/features/feature_maps.h"

namespace maxmorph {
namespace {

// Taps as (source, row offset, column offset, weight), and a constant.
using WeightedSumFields = std::pair<std::vector<std::tuple<Size, Size, Size, float>>, float>;
using QuantizerFields = std::tuple<float, float, bool>;
// An array, and the top, bottom, left and right of its inner part.
using FrameFields = std::tuple<py::object, Size, Size, Size, Size>;
// An array, and the row and column in it that correspond to the first output pixel.
using SourceFields = std::tuple<py::object, Size, Size>;

Frame to_frame(const FrameFields& fields) {
  const auto& [array, top, bottom, left, right] = fields;
  const auto [data, dtype, shape, strides] = to_view(array);
  const Size item_bytes = dtype == DType::U8 ? 1 : sizeof(float);
  return {data, item_bytes, strides.at(0), shape[0], shape.at(1), {top, bottom}, {left, right}};
}

Stencil::Operation to_stencil_operation(std::string_view name) {
  using enum Stencil::Operation;
  if (name == "ratio") return Ratio;
  if (name == "hypot") return Hypot;
  if (name == "maximum") return Maximum;
  return name == "sqrt_difference" ? SqrtDifference : Sum;
}

void call_compute_stencil(const std::unordered_map<Size, SourceFields>& sources,
                          std::string_view operation, const WeightedSumFields& a,
                          const WeightedSumFields& b, std::optional<QuantizerFields> quantizer,
                          const FrameFields& output) {
  const Frame frame = to_frame(output);
  std::vector<Stencil::Tap> taps;
  std::vector<Size> pitches;
  for (const WeightedSumFields* sum : {&a, &b}) {
    for (const auto& [source, row_offset, column_offset, weight] : sum->first) {
      const auto& [array, y, x] = sources.at(source);
      const auto [data, dtype, shape, strides] = to_view(array);
      const bool is_quantized = dtype == DType::U8;
      const Size column = (x + column_offset) * (is_quantized ? 1 : 4);
      taps.push_back({data + (y + row_offset) * strides.at(0) + column, weight, is_quantized});
      pitches.push_back(strides[0]);
    }
  }
  const auto [scale, offset, is_sqrt] = quantizer.value_or(QuantizerFields{});
  const Stencil::Quantizer quantizer_params{scale, offset, is_sqrt};
  const Stencil stencil{{taps.data(), std::ssize(a.first), a.second},
                        {taps.data() + a.first.size(), std::ssize(b.first), b.second},
                        to_stencil_operation(operation),
                        quantizer ? &quantizer_params : nullptr,
                        frame.columns.size()};
  const py::gil_scoped_release unlocked;
  compute_stencil(stencil, pitches, frame);
}

void call_load_channel(py::handle planes, float low, float high, const FrameFields& output) {
  const Stack image = to_stack(planes);
  const Frame frame = to_frame(output);
  const py::gil_scoped_release unlocked;
  load_channel(image, low, high, frame);
}

void call_mirror_border(const FrameFields& output) {
  const Frame frame = to_frame(output);
  const py::gil_scoped_release unlocked;
  mirror_border(frame);
}

}  // namespace

void bind_features(py::module_& module) {
  module.def("compute_stencil", call_compute_stencil);
  module.def("load_channel", call_load_channel);
  module.def("mirror_border", call_mirror_border);
}

}  // namespace maxmorph
