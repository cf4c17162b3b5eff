// Python's arguments as the kernels take them. Each topic's bindings are compiled into both _cpu
// and _cuda, and trust the shapes and layouts that the Python layer has checked.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string_view>
#include <vector>

#include "core/border.h"
#include "core/launch_context.h"
#include "core/view.h"

namespace maxmorph {

namespace py = pybind11;

// Any array of the module's device; strides are in bytes.
struct ArrayView {
  char* data;
  DType dtype;
  std::vector<Size> shape, strides;
};

// Each module defines these two for its own kind of array.
ArrayView to_view(py::handle array);
LaunchContext to_launch_context(py::handle context);

// From NumPy's letter for the kind, and the size in bytes.
DType to_dtype(char kind, Size size);
Stack to_stack(py::handle array);
Mode to_mode(std::string_view mode);

// The elements of a contiguous array, or null for None.
template <class T>
T* to_pointer(py::handle array) {
  return array.is_none() ? nullptr : reinterpret_cast<T*>(to_view(array).data);
}

// Adds every topic that both devices have.
void bind_kernels(py::module_& module);
void bind_maxout(py::module_& module);
void bind_morphology(py::module_& module);
void bind_patches(py::module_& module);
// For _cpu alone.
void bind_features(py::module_& module);
void bind_forest(py::module_& module);

}  // namespace maxmorph
