// Global morphology, for _cpu alone. cpu/regions/regions.h documents the arguments.
#include "bindings/arguments.h"
#include "bindings/morphology.h"
#include "cpu/morphology/binary_propagation.h"
#include "cpu/regions/regions.h"

namespace maxmorph {
namespace {

using Byte = std::uint8_t;

template <class T>
std::span<const T> to_span(std::string_view bytes) {
  return {reinterpret_cast<const T*>(bytes.data()), bytes.size() / sizeof(T)};
}

// An image with the neighbourhood that _morphology.connectivity.Connectivity encodes.
struct BinaryImage {
  BinaryImage(py::handle array, std::string_view shape, std::string_view steps)
      : pixels(to_pointer<Byte>(array)),
        connectivity{to_span<Size>(shape), to_span<std::int8_t>(steps)} {}

  const Byte* pixels;
  regions::Connectivity connectivity;
};

Size label_components(py::handle array, std::string_view shape, std::string_view steps,
                      py::handle output) {
  const BinaryImage image(array, shape, steps);
  auto* const labels = to_pointer<std::uint32_t>(output);
  const py::gil_scoped_release unlocked;
  return regions::label_components(image.pixels, image.connectivity, labels);
}

void remove_small_components(py::handle array, std::string_view shape, std::string_view steps,
                             Size max_size, bool invert, py::handle output) {
  const BinaryImage image(array, shape, steps);
  Byte* const result = to_pointer<Byte>(output);
  const py::gil_scoped_release unlocked;
  regions::remove_small_components(image.pixels, image.connectivity, max_size, invert, result);
}

void propagate_seeds(py::handle mask, std::string_view shape, std::string_view steps,
                     py::handle seeds, bool invert, bool invert_mask, std::uint64_t border_axes,
                     py::handle output) {
  const BinaryImage image(mask, shape, steps);
  const regions::Propagation propagation{to_pointer<Byte>(seeds), image.pixels, invert, invert_mask,
                                         border_axes};
  Byte* const result = to_pointer<Byte>(output);
  const py::gil_scoped_release unlocked;
  regions::propagate_seeds(propagation, image.connectivity, result);
}

void remove_small_labels(py::handle array, Size label_limit, Size max_size, py::handle output) {
  const ArrayView labels = to_view(array);
  Byte* const result = to_pointer<Byte>(output);
  const py::gil_scoped_release unlocked;
  regions::remove_small_labels(labels.data, regions::count_pixels(labels.shape),
                               get_item_size(labels.dtype), label_limit, max_size, result);
}

bool compute_euclidean_transform(py::handle array, std::string_view spacing_bytes,
                                 py::handle distance_array, py::handle index_array) {
  const ArrayView image = to_view(array);
  const auto* const pixels = reinterpret_cast<const Byte*>(image.data);
  const double* const spacings = to_span<double>(spacing_bytes).data();
  double* const distances = to_pointer<double>(distance_array);
  auto* const indices = to_pointer<std::int32_t>(index_array);
  const py::gil_scoped_release unlocked;
  if (!indices) {
    return regions::compute_euclidean_distances(pixels, image.shape, spacings, distances);
  }
  regions::compute_euclidean_features(pixels, image.shape, spacings, indices, distances);
  return indices[0] >= 0;
}

void compute_chamfer_transform(py::handle array, std::string_view shape, std::string_view steps,
                               bool prefers_last, py::handle distance_array,
                               py::handle index_array) {
  const BinaryImage image(array, shape, steps);
  auto* const distances = to_pointer<std::int32_t>(distance_array);
  auto* const indices = to_pointer<std::int32_t>(index_array);
  const py::gil_scoped_release unlocked;
  if (!indices) {
    return regions::compute_chamfer_distances(image.pixels, image.connectivity, distances);
  }
  regions::compute_chamfer_features(image.pixels, image.connectivity, prefers_last, indices,
                                    distances);
}

void reconstruct_by_dilation(py::handle value_array, py::handle mask_array, Size margin,
                             std::string_view offsets) {
  const ArrayView values = to_view(value_array);
  const Byte* const mask = to_pointer<Byte>(mask_array);
  const py::gil_scoped_release unlocked;
  regions::reconstruct_by_dilation(values.data, mask, values.dtype,
                                   {margin, values.shape[0] - margin}, to_span<Size>(offsets));
}

void run_frontier(py::handle array, const StageFields& fields, py::handle changed_array,
                  py::handle mask_array, Size iterations) {
  const Volume image = to_volume(array);
  const Stage stage = to_stage(fields);
  const char *changed = to_pointer<char>(changed_array), *mask = to_pointer<char>(mask_array);
  const py::gil_scoped_release unlocked;
  propagate_frontier(image, stage, changed, mask, iterations);
}

}  // namespace

void bind_regions(py::module_& module) {
  module.def("label_components", label_components);
  module.def("remove_small_components", remove_small_components);
  module.def("propagate_seeds", propagate_seeds);
  module.def("propagate_frontier", run_frontier);
  module.def("remove_small_labels", remove_small_labels);
  module.def("compute_euclidean_transform", compute_euclidean_transform);
  module.def("compute_chamfer_transform", compute_chamfer_transform);
  module.def("reconstruct_by_dilation", reconstruct_by_dilation);
}

}  // namespace maxmorph
