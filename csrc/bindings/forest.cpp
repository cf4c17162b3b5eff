// Bindings of the tree evaluator, which exists on the CPU only.
#include <array>
#include <tuple>

#include "bindings/arguments.h"
#include "cpu/forest/evaluator.h"

namespace maxmorph {
namespace {

// Memory, offsets, pitches, and (height, width).
using FeatureViewFields = std::tuple<py::object, py::object, py::object, std::array<Size, 2>>;

TreeEvaluator make_tree_evaluator(py::handle nodes, py::handle trees, py::handle values,
                                  std::string_view link, Size class_count) {
  const auto count_rows = [](py::handle array) -> std::size_t {
    return to_view(array).shape.at(0);
  };
  const Size width = to_view(values).shape.at(1);
  using enum Link;
  return {{to_pointer<TreeEvaluator::Node>(nodes), count_rows(nodes)},
          {to_pointer<TreeEvaluator::Tree>(trees), count_rows(trees)},
          {to_pointer<float>(values), count_rows(values) * width},
          width,
          link == "logistic" ? Logistic : (link == "softmax" ? Softmax : Identity),
          class_count};
}

TreeInput to_tree_input(const FeatureViewFields& fields, py::handle mask, Size fill_class) {
  const auto& [memory, offsets, pitches, shape] = fields;
  const FeatureView features{to_pointer<std::uint8_t>(memory), to_pointer<Size>(offsets),
                             to_pointer<Size>(pitches), to_view(offsets).shape.at(0)};
  return {features, shape[0], shape[1], to_pointer<bool>(mask), fill_class};
}

void call_predict(const TreeEvaluator& evaluator, const FeatureViewFields& features,
                  py::handle mask, Size fill_class, float logit_threshold, std::string_view codes,
                  py::handle output) {
  const TreeInput input = to_tree_input(features, mask, fill_class);
  std::uint8_t* labels = to_pointer<std::uint8_t>(output);
  const py::gil_scoped_release unlocked;
  evaluator.predict(input, logit_threshold, reinterpret_cast<const std::uint8_t*>(codes.data()),
                    labels);
}

void call_predict_proba(const TreeEvaluator& evaluator, const FeatureViewFields& features,
                        py::handle mask, Size fill_class, py::handle output) {
  const TreeInput input = to_tree_input(features, mask, fill_class);
  const ArrayView probabilities = to_view(output);
  const py::gil_scoped_release unlocked;
  evaluator.predict_proba(input, reinterpret_cast<float*>(probabilities.data),
                          probabilities.shape.back());
}

}  // namespace

void bind_forest(py::module_& module) {
  py::class_<TreeEvaluator>(module, "TreeEvaluator")
      .def(py::init(&make_tree_evaluator))
      .def("predict", call_predict)
      .def("predict_proba", call_predict_proba);
}

}  // namespace maxmorph
