// The private module maxmorph._cuda, on arrays with version 2 or 3 of the CUDA array interface.
// The caller passes the stream that their library is working on, so nothing here synchronises.
#include <string>

#include "bindings/maxout.h"
#include "cuda/matmul.h"
#include "cuda/maxout/packing.h"
#include "cuda/runtime/device.h"

namespace maxmorph {

ArrayView to_view(py::handle array) {
  const py::dict interface = array.attr("__cuda_array_interface__");
  const auto type = interface["typestr"].cast<std::string>();
  const Size item_size = std::stol(type.substr(2));
  ArrayView view{reinterpret_cast<char*>(py::tuple(interface["data"])[0].cast<std::uintptr_t>()),
                 to_dtype(type[1], item_size),
                 interface["shape"].cast<std::vector<Size>>(),
                 {}};
  if (interface.contains("strides") && !interface["strides"].is_none()) {
    view.strides = interface["strides"].cast<std::vector<Size>>();
  } else {  // C order
    view.strides.assign(view.shape.size(), item_size);
    for (std::size_t axis = view.shape.size(); axis-- > 1;) {
      view.strides[axis - 1] = view.strides[axis] * view.shape[axis];
    }
  }
  return view;
}

LaunchContext to_launch_context(py::handle context) {
  set_device(context.attr("device").cast<int>());
  return {context.attr("stream").cast<std::uintptr_t>(),
          static_cast<TensorCores>(context.attr("tensor_cores").cast<int>()),
          [context](Size bytes) {
            const py::gil_scoped_acquire locked;
            return reinterpret_cast<void*>(context.attr("allocate")(bytes).cast<std::uintptr_t>());
          }};
}

namespace {

void run_matmul(py::handle left, py::handle right, py::handle out, py::handle context) {
  matmul(to_stack(left), to_stack(right), to_stack(out), to_launch_context(context));
}

void run_pack_weights(py::handle spec, py::handle context) {
  pack_weights(to_layer(spec), to_launch_context(context));
}

}  // namespace
}  // namespace maxmorph

PYBIND11_MODULE(_cuda, module, pybind11::mod_gil_not_used()) {
  using namespace maxmorph;
  bind_kernels(module);
  module.def("matmul", run_matmul);
  module.def("pack_weights", run_pack_weights);
  module.def("get_driver_version", get_driver_version);
  module.def("get_runtime_version", get_runtime_version);
}
