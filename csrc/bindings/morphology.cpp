#include "bindings/morphology.h"

namespace maxmorph {
namespace {

template <class T>
std::vector<T> unpack_values(std::string_view bytes) {
  std::vector<T> values(bytes.size() / sizeof(T));
  bytes.copy(reinterpret_cast<char*>(values.data()), values.size() * sizeof(T));
  return values;
}

void run_morphology(py::handle image, const std::vector<StageFields>& chain, py::handle out,
                    py::handle context) {
  std::vector<Stage> stages;
  for (const StageFields& fields : chain) stages.push_back(to_stage(fields));
  const Volume source = to_volume(image), result = to_volume(out);
  const LaunchContext launch_context = to_launch_context(context);
  const py::gil_scoped_release released;
  morphology(source, stages, result, launch_context);
}

}  // namespace

Stage to_stage(const StageFields& fields) {
  const auto& [erode, boxes, heights, mode, constant] = fields;
  Stage stage{erode, unpack_values<Span>(boxes), unpack_values<double>(heights), to_mode(mode), {}};
  constant.copy(stage.constant, sizeof stage.constant);
  return stage;
}

Volume to_volume(py::handle array) {
  ArrayView view = to_view(array);
  return {view.data, view.dtype, std::move(view.shape), std::move(view.strides)};
}

void bind_morphology(py::module_& module) { module.def("morphology", run_morphology); }

}  // namespace maxmorph
