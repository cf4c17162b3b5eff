"""Border padding and `PlaneOps` on ONNX values of shape (N, C, H, W)."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from maxmorph._arrays.axes import RGBA_CHANNEL_COUNT
from maxmorph._filter_net.plane_ops import (
    INVERSE_DISTANCE_RADIUS,
    PYRAMID_FACTOR,
    FullPlaneOps,
    compute_inverse_distance_weights,
)
from maxmorph.onnx._graph_builder import Value

CHANNEL_AXIS, ROW_AXIS, COLUMN_AXIS = 1, 2, 3


def pad_planes(planes: Value, window: Sequence[int], mode: str) -> Value:
    """Add the pixels that a window reads outside the image."""
    before, after = [side // 2 for side in window], [(side - 1) // 2 for side in window]
    if mode == "constant":
        return planes.apply_op("Pad", [0, 0, *before, 0, 0, *after])
    # Pad lacks SciPy's "reflect", and cannot mirror an image that is smaller than the window.
    for axis, leading, trailing in zip((ROW_AXIS, COLUMN_AXIS), before, after, strict=True):
        if leading:
            length = planes.get_length(axis)
            indices = _map_indices(_make_range(-leading, length + trailing), length, mode)
            planes = planes.apply_op("Gather", indices, axis=axis)
    return planes


def _make_range(start: int, stop: Value) -> Value:
    return stop.builder.add_constant(np.array(start, np.int64)).apply_op("Range", stop, 1)


def _map_indices(positions: Value, length: Value, mode: str) -> Value:
    """As `Border::map_index` in csrc/core/border.h. Mod takes the sign of its divisor."""
    if mode == "nearest":
        return positions.apply_op("Max", 0).apply_op("Min", length - 1)
    if mode == "wrap":
        return positions.apply_op("Mod", length)
    period = length * 2 if mode == "reflect" else (length * 2 - 2).apply_op("Max", 1)
    phase = positions.apply_op("Mod", period)
    return phase.apply_op("Min", (period - 1 if mode == "reflect" else period) - phase)


def _pool_separably(op_type: str, planes: Value, side: int, padding: int = 0) -> Value:
    planes = planes.apply_op(op_type, kernel_shape=[side, 1], pads=[padding, 0] * 2)
    return planes.apply_op(op_type, kernel_shape=[1, side], pads=[0, padding] * 2)


class GraphOps(FullPlaneOps):
    def __init__(self, mode: str, *, has_non_finite: bool) -> None:
        super().__init__(mode)
        self._has_non_finite = has_non_finite

    def _pad_float(self, planes: Value, side: int) -> Value:
        return pad_planes(self.to_float(planes), (side, side), self.border_mode)

    def to_float(self, planes: Value) -> Value:
        return planes.astype(np.float32)

    def where(self, mask: Value, selected: Value | float, otherwise: Value) -> Value:
        return mask.where(selected, otherwise)

    def find_non_finite(self, planes: Value) -> Value | None:
        if not self._has_non_finite:
            return None
        return planes.apply_op("IsNaN", dtype=bool) | planes.apply_op("IsInf", dtype=bool)

    def sum_windows(self, planes: Value, side: int) -> Value:
        return _pool_separably("AveragePool", self._pad_float(planes, side), side) * side**2

    def correlate_inverse_distance(self, planes: Value) -> Value:
        offsets = np.arange(-INVERSE_DISTANCE_RADIUS, INVERSE_DISTANCE_RADIUS + 1.0)
        weights = compute_inverse_distance_weights(offsets).astype(np.float32)
        padded = self._pad_float(planes, len(offsets)).reshape_leading(-1, 1)
        return padded.apply_op("Conv", weights[None, None]).apply_op("Reshape", planes.get_shape())

    def compute_window_maxima(self, planes: Value, side: int) -> Value:
        return _pool_separably("MaxPool", self._pad_float(planes, side), side)

    def dilate(self, mask: Value, side: int) -> Value:
        return self.compute_window_maxima(mask, side) > 0

    def diffuse(self, planes: Value, mask: Value, sides: Sequence[int]) -> Value:
        # Symmetric filters preserve the border's symmetry, so one padding serves all of them.
        halo = sum(side // 2 for side in sides)
        planes, mask = (
            self._pad_float(planes, 2 * halo + 1),
            self._pad_float(mask, 2 * halo + 1) > 0,
        )
        for side in sides:
            planes = mask.where(_pool_separably("AveragePool", planes, side, side // 2), planes)
        return planes.apply_op("Slice", [halo] * 2, [-halo] * 2, [ROW_AXIS, COLUMN_AXIS])

    def reduce_channels_all(self, mask: Value) -> Value:
        count = mask.get_length(CHANNEL_AXIS)
        stop = (count - (count == RGBA_CHANNEL_COUNT).astype(np.int64)).apply_op("Unsqueeze", [0])
        colours = self.to_float(mask).apply_op("Slice", [0], stop, [CHANNEL_AXIS])
        return colours.apply_op("ReduceMin", axes=[CHANNEL_AXIS]) > 0

    def reduce_planes_all(self, mask: Value, min_side: int) -> Value:
        side = mask.get_length(ROW_AXIS).apply_op("Max", mask.get_length(COLUMN_AXIS))
        minima = self.to_float(mask).apply_op("ReduceMin", axes=[ROW_AXIS, COLUMN_AXIS])
        return (minima > 0) & (side >= min_side)

    def sum_blocks(self, planes: Value) -> Value:
        trailing = planes.get_shape(ROW_AXIS).apply_op("Neg").apply_op("Mod", PYRAMID_FACTOR)
        pads = planes.builder.add_constant(np.zeros(6, np.int64)).apply_op(
            "Concat", trailing, axis=0
        )
        padded, block = self.to_float(planes).apply_op("Pad", pads), [PYRAMID_FACTOR] * 2
        return padded.apply_op("AveragePool", kernel_shape=block, strides=block) * PYRAMID_FACTOR**2

    def upsample(self, coarse: Value, like: Value) -> Value:
        for axis in ROW_AXIS, COLUMN_AXIS:
            indices = _make_range(0, like.get_length(axis)) / PYRAMID_FACTOR
            coarse = coarse.apply_op("Gather", indices, axis=axis)
        return coarse
