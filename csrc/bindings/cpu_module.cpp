// The private module maxmorph._cpu, on NumPy arrays.
#include <pybind11/numpy.h>

#include <bit>

#include "bindings/arguments.h"
#include "bindings/morphology.h"
#include "cpu/runtime/dispatch.h"
#include "cpu/runtime/thread_pool.h"

namespace maxmorph {

ArrayView to_view(py::handle object) {
  if (!py::isinstance<py::array>(object)) throw py::type_error("expected a NumPy array");
  const auto array = py::reinterpret_borrow<py::array>(object);
  const py::dtype dtype = array.dtype();
  return {static_cast<char*>(const_cast<void*>(array.data())),
          to_dtype(dtype.kind(), dtype.itemsize()),
          {array.shape(), array.shape() + array.ndim()},
          {array.strides(), array.strides() + array.ndim()}};
}

LaunchContext to_launch_context(py::handle) { return {}; }

namespace {

// Python runs the handlers of signals on its main thread alone.
void watch_for_signals() {
  const py::object main = py::module_::import("threading").attr("main_thread")();
  set_interrupt_poll(std::bit_cast<pthread_t>(main.attr("ident").cast<std::uintptr_t>()), [] {
    const py::gil_scoped_acquire locked;
    if (PyErr_CheckSignals()) throw py::error_already_set();
  });
}

}  // namespace
}  // namespace maxmorph

PYBIND11_MODULE(_cpu, module, pybind11::mod_gil_not_used()) {
  using namespace maxmorph;
  prepare_thread();
  watch_for_signals();
  bind_kernels(module);
  bind_features(module);
  bind_forest(module);
  bind_morphology_plan(module);
  bind_regions(module);
  module.def("get_thread_count", get_thread_count);
  module.def("set_thread_count", set_thread_count);
  module.def("get_instruction_sets", get_instruction_sets);
  module.def("instruction_set", [] { return get_active_kernels().name; });
  module.def("use_instruction_set", use_instruction_set);
}
