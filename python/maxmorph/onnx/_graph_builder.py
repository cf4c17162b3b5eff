"""A builder of ONNX graphs from NumPy-like expressions."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from maxmorph._utils.typing import Array


class GraphBuilder:
    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: dict[tuple[Any, ...], TensorProto] = {}
        self._node_indices = itertools.count()

    def add_constant(self, array: Array) -> Value:
        key = array.dtype, array.shape, array.tobytes()
        if key not in self.constants:
            self.constants[key] = numpy_helper.from_array(array, f"constant_{len(self.constants)}")
        return Value(self, self.constants[key].name, array.dtype)

    def add_node(self, op_type: str, inputs: list[Value], dtype: Any, **attributes: Any) -> Value:
        name = f"{op_type}_{next(self._node_indices)}"
        input_names = [value.name for value in inputs]
        self.nodes.append(helper.make_node(op_type, input_names, [name], name, **attributes))
        return Value(self, name, dtype)

    def add_if(
        self, condition: Value, then_branch: Callable[[], Value], else_branch: Callable[[], Value]
    ) -> Value:
        """Add a node that evaluates only one of two float32 expressions."""
        branches = self._build_subgraph(then_branch), self._build_subgraph(else_branch)
        return self.add_node(
            "If", [condition], np.float32, then_branch=branches[0], else_branch=branches[1]
        )

    def _build_subgraph(self, expression: Callable[[], Value]) -> GraphProto:
        outer_nodes, self.nodes = self.nodes, []
        name = expression().name
        nodes, self.nodes = self.nodes, outer_nodes
        output = helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * 4)
        return helper.make_graph(nodes, f"{name}_branch", [], [output])


class Value:
    """A tensor in a graph, with NumPy's operators."""

    def __init__(self, builder: GraphBuilder, name: str, dtype: Any) -> None:
        self.builder, self.name, self.dtype = builder, name, np.dtype(dtype)

    def apply_op(self, op_type: str, *operands: Any, dtype: Any = None, **attributes: Any) -> Value:
        """Add a node with this value as its first input, and by default with its dtype.

        Among `operands`, a scalar takes this value's dtype and a list is int64.
        """
        inputs = [self, *map(self._to_value, operands)]
        dtype = self.dtype if dtype is None else dtype
        return self.builder.add_node(op_type, inputs, dtype, **attributes)

    def _to_value(self, operand: Any) -> Value:
        if isinstance(operand, Value):
            return operand
        if not isinstance(operand, np.ndarray):
            operand = np.array(operand, np.int64 if isinstance(operand, list) else self.dtype)
        return self.builder.add_constant(operand)

    def astype(self, dtype: Any) -> Value:
        if self.dtype == dtype:
            return self
        tensor_dtype = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        return self.apply_op("Cast", dtype=dtype, to=tensor_dtype)

    def get_shape(self, start: int = 0) -> Value:
        return self.apply_op("Shape", dtype=np.int64, start=start)

    def get_length(self, axis: int) -> Value:
        return self.get_shape().apply_op("Gather", axis)

    def slice_axis(self, axis: int, start: int, stop: int | None = None) -> Value:
        stop = np.iinfo(np.int64).max if stop is None else stop
        return self.apply_op("Slice", [start], [stop], [axis])

    def reshape_leading(self, *lengths: int) -> Value:
        """Give a 4-D value other leading axes, and keep its rows and columns."""
        leading = self.builder.add_constant(np.array(lengths, np.int64))
        return self.apply_op("Reshape", leading.apply_op("Concat", self.get_shape(2), axis=0))

    def where(self, selected: Value | float, otherwise: Value) -> Value:
        operands = otherwise._to_value(selected), otherwise
        return self.apply_op("Where", *operands, dtype=otherwise.dtype)

    def __add__(self, other: Any) -> Value:
        return self.apply_op("Add", other)

    def __sub__(self, other: Any) -> Value:
        return self.apply_op("Sub", other)

    def __mul__(self, other: Any) -> Value:
        return self.apply_op("Mul", self._to_value(other).astype(self.dtype))

    def __truediv__(self, other: Any) -> Value:
        return self.apply_op("Div", other)

    def __and__(self, other: Value) -> Value:
        return self.apply_op("And", other)

    def __or__(self, other: Value) -> Value:
        return self.apply_op("Or", other)

    def __invert__(self) -> Value:
        return self.apply_op("Not")

    def __eq__(self, other: Any) -> Value:  # type: ignore[override]
        return self.apply_op("Equal", other, dtype=bool)

    def __gt__(self, other: Any) -> Value:
        return self.apply_op("Greater", other, dtype=bool)

    def __ge__(self, other: Any) -> Value:
        return self.apply_op("GreaterOrEqual", other, dtype=bool)

    def __lt__(self, other: Any) -> Value:
        return self.apply_op("Less", other, dtype=bool)

    def __le__(self, other: Any) -> Value:
        return self.apply_op("LessOrEqual", other, dtype=bool)
