#include "bindings/arguments.h"

#include <stdexcept>

namespace maxmorph {

DType to_dtype(char kind, Size size) {
  const auto select_by_size = [&](DType one, DType two, DType four, DType eight) {
    return size == 1 ? one : size == 2 ? two : size == 4 ? four : eight;
  };
  if (kind == 'b') return DType::Bool;
  if (kind == 'u') return select_by_size(DType::U8, DType::U16, DType::U32, DType::U64);
  if (kind == 'i') return select_by_size(DType::I8, DType::I16, DType::I32, DType::I64);
  if (kind == 'f' && size == 4) return DType::F32;
  if (kind == 'f' && size == 8) return DType::F64;
  throw py::type_error("unsupported dtype");
}

Stack to_stack(py::handle array) {
  const auto [data, dtype, shape, strides] = to_view(array);
  const std::size_t rows = shape.size() - 2;
  Stack stack{data, dtype, 1, shape.at(rows), shape[rows + 1], strides[rows], strides[rows + 1],
              {}};
  for (std::size_t axis = rows; axis-- > 0;) {
    stack.planes *= shape[axis];
    stack.leading_axes.push_back({shape[axis], strides[axis]});
  }
  return stack;
}

Mode to_mode(std::string_view mode) {
  if (mode == "reflect") return Mode::Reflect;
  if (mode == "mirror") return Mode::Mirror;
  if (mode == "nearest") return Mode::Nearest;
  if (mode == "wrap") return Mode::Wrap;
  if (mode == "constant") return Mode::Constant;
  throw std::invalid_argument("unsupported mode");
}

void bind_kernels(py::module_& module) {
  bind_maxout(module);
  bind_morphology(module);
  bind_patches(module);
}

}  // namespace maxmorph
