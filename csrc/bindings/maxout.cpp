#include "bindings/maxout.h"

namespace maxmorph {
namespace {

// `spec` is a maxmorph._maxout.kernels.LayerSpec.
Weights to_weights(py::handle spec) {
  const py::object array = spec.attr("weights");
  if (array.is_none()) {
    const py::tuple window = spec.attr("window");
    const int height = window[0].cast<int>(), width = window[1].cast<int>();
    return {nullptr, 1, height * width, 1, height, width};
  }
  const ArrayView view = to_view(array);
  const auto get_length = [&](int axis) { return static_cast<int>(view.shape.at(axis)); };
  return {.taps = reinterpret_cast<const float*>(view.data),
          .output_channels = get_length(0),
          .unit_count = get_length(1),
          .input_channels = get_length(2),
          .height = get_length(3),
          .width = get_length(4)};
}

void run_maxout_forward(py::handle image, py::handle missing, py::handle specs,
                        std::string_view mode, float cval, py::handle output,
                        py::handle argmax_indices, py::handle context) {
  // The tuple keeps the arrays alive if another thread edits the caller's list.
  const py::tuple spec_tuple(py::reinterpret_borrow<py::object>(specs));
  std::vector<Layer> layers;
  layers.reserve(spec_tuple.size());
  for (const py::handle spec : spec_tuple) layers.push_back(to_layer(spec));
  const ForwardParams params{
      .image = to_stack(image),
      .missing = missing.is_none() ? std::nullopt : std::optional(to_stack(missing)),
      .layers = layers,
      .border = {to_mode(mode), cval},
      .output = to_stack(output),
      .argmax_indices = to_pointer<std::int32_t>(argmax_indices)};
  const LaunchContext launch_context = to_launch_context(context);
  const py::gil_scoped_release unlocked;
  maxout_forward(params, launch_context);
}

void run_maxout_backward(py::handle image, py::handle spec, std::string_view mode, float cval,
                         py::handle output_gradient, py::handle argmax_indices,
                         py::handle weight_gradient, py::handle bias_gradient,
                         py::handle padded_input_gradient, int input_gradient_channels,
                         py::handle context) {
  const BackwardParams params{
      .image = to_stack(image),
      .weights = to_weights(spec),
      .border = {to_mode(mode), cval},
      .output_gradient = to_stack(output_gradient),
      .argmax_indices = to_pointer<std::int32_t>(argmax_indices),
      .weight_gradient = to_pointer<float>(weight_gradient),
      .bias_gradient = to_pointer<float>(bias_gradient),
      .padded_input_gradient = to_pointer<float>(padded_input_gradient),
      .input_gradient_channels = input_gradient_channels,
      .allows_normwise_error = spec.attr("allows_normwise_error").cast<bool>()};
  const LaunchContext launch_context = to_launch_context(context);
  const py::gil_scoped_release unlocked;
  maxout_backward(params, launch_context);
}

}  // namespace

Layer to_layer(py::handle spec) {
  const auto get_flag = [&](const char* name) { return spec.attr(name).cast<bool>(); };
  return {.weights = to_weights(spec),
          .bias = to_pointer<float>(spec.attr("bias")),
          .is_concave = get_flag("is_concave"),
          .has_skip = get_flag("has_skip"),
          .restores_known = get_flag("restores_known"),
          .packed_weights = to_pointer<char>(spec.attr("packed_weights")),
          .allows_float16 = get_flag("allows_float16"),
          .allows_normwise_error = get_flag("allows_normwise_error")};
}

void bind_maxout(py::module_& module) {
  module.def("maxout_forward", run_maxout_forward);
  module.def("maxout_backward", run_maxout_backward);
}

}  // namespace maxmorph
