"""Computes the scheduled nodes of a feature graph, one tile at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import chain
from typing import NamedTuple

import numpy as np

from maxmorph import _cpu
from maxmorph._feature_graph.feature_view import ROW_SLACK, FeatureView, round_up_width
from maxmorph._feature_graph.graph import (
    EXTREMUM_KINDS,
    PROBABILITY_QUANTIZER,
    STENCIL_KINDS,
    FeatureRef,
    Node,
    make_weighted_sum,
)
from maxmorph._feature_graph.input_image import Frame, InputImage
from maxmorph._feature_graph.schedule import Schedule
from maxmorph._feature_graph.tiling import Box
from maxmorph._morphology import stages
from maxmorph._morphology.footprints import disk
from maxmorph._utils.typing import Array

_LBP_OFFSETS = (-1, 0), (-1, 1), (0, 1), (1, 1), (1, 0), (1, -1), (0, -1), (-1, -1)
_DTYPES = {False: np.float32, True: np.uint8}  # keyed by is_quantized
type _KernelCall = Callable[[], None]


class _FeatureMap(NamedTuple):
    """Both boxes are in image coordinates. `inner` is computed; the rest of `outer` mirrors it."""

    array: Array
    outer: Box
    inner: Box

    def locate_box(self, box: Box) -> tuple[Array, int, int]:
        """Return the array, and the row and column in it of the first pixel of `box`."""
        return self.array, box.top - self.outer.top, box.left - self.outer.left

    def get_view(self, box: Box, row_offset: int = 0, column_offset: int = 0) -> Array:
        box = box.translate(row_offset - self.outer.top, column_offset - self.outer.left)
        return self.array[box.slices]

    @property
    def frame(self) -> Frame:
        return self.array, *self.inner.translate(-self.outer.top, -self.outer.left)


class GraphExecutor:
    """Owns the buffers of a schedule's maps, and reuses them from tile to tile."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._buffers: dict[bool, Array] = {
            is_quantized: np.empty((0, 0), dtype) for is_quantized, dtype in _DTYPES.items()
        }
        self._program: list[tuple[Node, _FeatureMap, list[_KernelCall]]] = []
        # For each node: its map's start in the buffer, pitch, top and left.
        self._layouts = np.zeros((len(schedule.graph.nodes), 4), np.intp)
        self._tile = self._image_box = Box(0, 0, 0, 0)

    def compute_tile(
        self,
        image: InputImage,
        tile: Box,
        predict_level: Callable[[int, Box], Array] | None = None,
    ) -> None:
        """Compute all maps for `tile`.

        `predict_level(level, box)` returns (class, row, column) probabilities. It is called once
        for each level that "probability" nodes read, in ascending order.
        """
        if (tile, image.box) != (self._tile, self._image_box):
            self._build_program(tile, image.box)
        probabilities = dict[int, Array]()
        for node, feature_map, calls in self._program:
            for call in calls:
                call()
            if node.kind == "channel":
                image.load_channel(node.parameter, feature_map.inner, feature_map.frame)
            elif node.kind == "probability":
                assert predict_level is not None
                box = tile.expand(*self._schedule.level_margins[node.level]).intersect(image.box)
                if node.level not in probabilities:
                    probabilities[node.level] = predict_level(node.level, box)
                _quantize_probabilities(probabilities[node.level][node.parameter], box, feature_map)

    def get_feature_view(self, refs: Sequence[FeatureRef], box: Box) -> FeatureView:
        """Return the features `refs` on `box`. The view is valid until the next tile."""
        nodes, row_offsets, column_offsets = np.fromiter(chain(*refs), np.intp).reshape(-1, 3).T
        starts, pitches, tops, lefts = self._layouts[nodes].T.copy()
        rows, columns = box.top - tops + row_offsets, box.left - lefts + column_offsets
        memory = self._buffers[True].reshape(-1)
        return FeatureView(memory, starts + rows * pitches + columns, pitches, box.shape)

    def _compute_boxes(self, tile: Box, image_box: Box) -> dict[int, tuple[Box, Box]]:
        """Return the outer and the inner box of each scheduled node."""
        schedule, boxes = self._schedule, dict[int, tuple[Box, Box]]()
        for index, (rows, columns) in sorted(schedule.margins.items()):
            node = schedule.graph.nodes[index]
            row_padding, column_padding = schedule.paddings[index]
            if node.kind in EXTREMUM_KINDS:
                # Whole rows of the source, which are contiguous. Columns beyond the margin are
                # never read.
                top, bottom, _, _ = tile.expand(rows + node.parameter, 0).intersect(image_box)
                outer, inner = boxes[node.source]
                inner, left, right = Box(top, bottom, *inner[2:]), outer.left, outer.right
            else:
                inner = tile.expand(rows, columns).intersect(image_box)
                left = inner.left - -(-column_padding // 32) * 32  # keeps stores aligned
                right = inner.left + round_up_width(inner.shape[1] + column_padding)
            outer = Box(inner.top - row_padding, inner.bottom + row_padding, left, right)
            boxes[index] = outer, inner
        return boxes

    def _build_program(self, tile: Box, image_box: Box) -> None:
        schedule, graph = self._schedule, self._schedule.graph
        boxes = self._compute_boxes(tile, image_box)
        self._tile, self._program = Box(0, 0, 0, 0), []  # stays invalid if an allocation fails
        slot_sizes = dict.fromkeys(_DTYPES, 0)
        for index, (outer, _) in boxes.items():
            is_quantized = graph.is_quantized[index]
            slot_sizes[is_quantized] = max(slot_sizes[is_quantized], outer.area + ROW_SLACK)
        for is_quantized, size in slot_sizes.items():
            if size > self._buffers[is_quantized].shape[1]:
                count = schedule.slot_counts[is_quantized]
                self._buffers[is_quantized] = _allocate_buffer(count, size, _DTYPES[is_quantized])
        maps = {}
        for index, (outer, inner) in boxes.items():
            buffer, slot = self._buffers[graph.is_quantized[index]], schedule.slots[index]
            maps[index] = _FeatureMap(buffer[slot, : outer.area].reshape(outer.shape), outer, inner)
            self._layouts[index] = slot * buffer.shape[1], outer.shape[1], outer.top, outer.left
            node, sources = graph.nodes[index], {i: maps[i] for i in schedule.sources[index]}
            self._program.append((node, maps[index], _bind_kernels(node, sources, maps[index])))
        self._tile, self._image_box = tile, image_box


def _bind_kernels(
    node: Node, sources: dict[int, _FeatureMap], output: _FeatureMap
) -> list[_KernelCall]:
    """Return the calls that compute `output` from the maps in `sources`."""
    if node.kind in STENCIL_KINDS:
        origins = {index: source.locate_box(output.inner) for index, source in sources.items()}
        arguments = origins, node.kind, node.a, node.b, node.quantizer, output.frame
        return [partial(_cpu.compute_stencil, *arguments)]
    if not sources:
        return []
    source, mirror_border = sources[node.source], partial(_cpu.mirror_border, output.frame)
    if node.kind == "lbp":
        return [partial(_compute_lbp, source, output), mirror_border]
    rows = Box(*output.inner[:2], *output.outer[2:])
    stage = _make_stage(node.kind == "erosion", node.parameter, node.is_disk)
    return [
        partial(_cpu.morphology, source.get_view(rows), [stage], output.get_view(rows), None),
        mirror_border,
    ]


@lru_cache(maxsize=64)
def _make_stage(is_erosion: bool, radius: int, is_disk: bool) -> stages.Stage:
    shape, centre = (2 * radius + 1,) * 2, (radius,) * 2
    boxes = (
        stages.encode_runs(disk(radius), centre)
        if is_disk
        else stages.encode_box(shape, shape, centre)
    )
    return stages.Stage(is_erosion, boxes, b"", "reflect", b"")


def _allocate_buffer(slot_count: int, slot_size: int, dtype: type) -> Array:
    # An odd number of cache lines per slot, so that one pixel's maps use different cache sets.
    slot_size = (round_up_width(slot_size) // ROW_SLACK | 1) * ROW_SLACK
    memory: Array = np.zeros(slot_count * slot_size + ROW_SLACK, dtype)
    start = -memory.ctypes.data % 64 // memory.itemsize
    return memory[start : start + slot_count * slot_size].reshape(slot_count, slot_size)


def _quantize_probabilities(probabilities: Array, box: Box, output: _FeatureMap) -> None:
    origin = probabilities, output.inner.top - box.top, output.inner.left - box.left
    p, one_minus_p = make_weighted_sum((0, 1)), make_weighted_sum((0, -1), constant=1)
    _cpu.compute_stencil(
        {0: origin}, "sqrt_difference", p, one_minus_p, PROBABILITY_QUANTIZER, output.frame
    )


def _compute_lbp(source: _FeatureMap, output: _FeatureMap) -> None:
    centre, code = source.get_view(output.inner), np.zeros(output.inner.shape, np.uint8)
    for offset in _LBP_OFFSETS:
        code += code
        code += (source.get_view(output.inner, *offset) > centre).view(np.uint8)
    output.get_view(output.inner)[...] = code
