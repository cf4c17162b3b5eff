"""The stage, which is the kernels' unit of work, and the encoding of its fields."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from maxmorph._arrays.dtypes import get_dtype_limits
from maxmorph._arrays.namespace import get_namespace
from maxmorph._backend.registry import get_array_device
from maxmorph._utils.errors import ArgumentError
from maxmorph._utils.typing import Array


class Stage(NamedTuple):
    """One dilation or erosion; csrc/core/morphology.h has the details.

    Bytes reach the kernels faster than arrays do, and are on the host for every device.
    """

    erode: bool
    boxes: bytes  # intp, [box][axis][begin, end]
    heights: bytes  # float64, added to the pixels; empty if flat
    mode: str
    constant: bytes  # one pixel

    def get_spans(self, ndim: int) -> Array:
        return np.frombuffer(self.boxes, np.intp).reshape(-1, ndim, 2)


def allocate_result(image: Array) -> Array:
    """Return an empty array whose axes are in the same order in memory as the image's."""
    if type(image) is not np.ndarray:
        result: Array = get_namespace(image).empty(image.shape, image.dtype)
        return result
    return np.empty(image.shape, image.dtype) if 0 in image.strides else np.empty_like(image)


def run_stages(image: Array, stages: Sequence[Stage], out: Array | None = None) -> Array:
    """Filter an image from `prepare_input`. `out` is C-contiguous and does not overlap it."""
    if out is None:
        out = allocate_result(image)
    if stages and image.size:
        get_array_device(image).run_kernel("morphology", image, stages, out)
    else:
        out[...] = image
    return out


def encode_box(shape: Sequence[int], sizes: Sequence[int], centres: Sequence[int]) -> bytes:
    """Return a box's offsets, without those that cannot change an extremum on this shape."""
    # Every border mode is periodic or constant beyond twice the image's length.
    spans = [
        (-min(centre, 2 * length), min(size - centre, 2 * length + 1))
        for length, size, centre in zip(shape, sizes, centres, strict=True)
    ]
    return np.array(spans, np.intp).tobytes()


def encode_runs(footprint: Array, centres: Sequence[int]) -> bytes:
    """Return a footprint's offsets in C order, as runs along the last axis on which it extends."""
    axis = max((i for i, length in enumerate(footprint.shape) if length > 1), default=0)
    edges = np.argwhere(np.diff(footprint, axis=axis, prepend=False, append=False)) - centres
    spans = np.stack([edges[::2], edges[::2] + 1], axis=-1)
    spans[:, axis, 1] = edges[1::2, axis]
    return spans.astype(np.intp).tobytes()


def encode_pixel(cval: float, dtype: np.dtype[Any]) -> bytes:
    """Return `cval` as a pixel; for integers it is truncated towards zero and clipped."""
    if dtype.kind in "iu":
        if isinstance(cval, float) and math.isnan(cval):
            raise ArgumentError("cval", f"cannot be NaN for an image of {dtype}")
        lowest, highest = get_dtype_limits(dtype)
        cval = int(min(max(cval, lowest), highest))
    with np.errstate(over="ignore"):
        return np.array(cval, dtype).tobytes()


def repeat_box(stage: Stage, iterations: int, shape: tuple[int, ...]) -> Stage | None:
    """Return one stage that equals a repeated binary one, if that is a box around its centre."""
    spans = stage.get_spans(len(shape)).tolist()
    if len(spans) > 1 or not all(begin <= 0 < end for begin, end in spans[0]):
        return None
    sizes = [iterations * (end - begin - 1) + 1 for begin, end in spans[0]]
    centres = [-iterations * begin for begin, _ in spans[0]]
    return stage._replace(boxes=encode_box(shape, sizes, centres))


def compute_halos(stages: Sequence[Stage], ndim: int) -> list[int]:
    """Return how far a result of these consecutive stages depends on the input, on each axis."""
    halos = np.zeros(ndim, np.intp)
    for stage in stages:
        offsets = stage.get_spans(ndim) - [0, 1]
        halos += np.abs(offsets).max(axis=(0, 2), initial=0)
    return list(map(int, halos))
