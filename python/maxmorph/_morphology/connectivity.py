"""Binary images and their neighbourhoods, in the form that the region kernels take."""

import functools
from typing import Any, NamedTuple

import numpy as np

from maxmorph._arrays.namespace import get_namespace
from maxmorph._morphology.stages import Stage
from maxmorph._utils.typing import Array

# Kernels that vectorize along the last axis are slow if it is shorter than this.
_MIN_ROW_LENGTH = 12
# Beyond this, a stage's element is not expanded to 3**ndim entries.
_MAX_STRUCTURE_AXES = 12


class Connectivity(NamedTuple):
    """An image's shape and a centrally symmetric structure of shape (3, ..., 3)."""

    shape: bytes  # intp
    steps: bytes  # int8, [neighbour][axis]: the neighbours before the centre, in C order
    border_axes: int  # bit i is set if the ends of axis i have neighbours outside the image


@functools.lru_cache(maxsize=32)
def get_standard_structure(ndim: int, connectivity: float) -> Array:
    """Return a read-only structure: the neighbours that differ on at most `connectivity` axes."""
    axis_counts: Array = np.zeros((), np.uint8)
    for _ in range(ndim):
        axis_counts = np.add.outer(axis_counts, np.array([1, 0, 1], np.uint8))
    structure = np.asarray(axis_counts <= max(connectivity, 1))
    structure.flags.writeable = False
    return structure


def encode_connectivity(
    structure: Array, shape: tuple[int, ...], *, squeeze: bool = True
) -> Connectivity:
    """Encode the first half of a bool structure. `squeeze` removes the axes of length 1."""
    return _encode_connectivity(structure.tobytes(), shape, squeeze)


@functools.lru_cache(maxsize=64)
def _encode_connectivity(structure: bytes, shape: tuple[int, ...], squeeze: bool) -> Connectivity:
    shape = shape or (1,)
    positions = np.flatnonzero(np.frombuffer(structure, bool)[: len(structure) // 2])
    steps = np.stack(np.unravel_index(positions, (3,) * len(shape)), axis=-1) - 1
    lengths, has_border = np.array(shape, np.intp), steps.any(axis=0)
    if squeeze and 1 in shape:
        is_kept = lengths > 1
        steps = steps[~steps[:, ~is_kept].any(axis=1)][:, is_kept]
        is_all_border = has_border[~is_kept].any()
        lengths, has_border = lengths[is_kept], has_border[is_kept]
        if is_all_border or not is_kept.any():
            # One leading axis without steps represents the removed ones.
            steps = np.pad(steps, [(0, 0), (1, 0)])
            lengths, has_border = np.insert(lengths, 0, 1), np.insert(has_border, 0, is_all_border)
    border_axes = sum(1 << axis for axis, is_set in enumerate(has_border) if is_set)
    return Connectivity(lengths.tobytes(), steps.astype(np.int8).tobytes(), border_axes)


@functools.lru_cache(maxsize=32)
def find_structure(stage: Stage, ndim: int) -> Array | None:
    """Return the element in shape (3, ..., 3), if it fits, is symmetric and has its centre."""
    spans = stage.get_spans(ndim) + 1
    if ndim > _MAX_STRUCTURE_AXES or ((spans < 0) | (spans > 3)).any():
        return None
    structure = np.zeros((3,) * ndim, bool)
    for box in spans.tolist():
        structure[tuple(slice(*span) for span in box)] = True
    structure.flags.writeable = False
    is_symmetric = (structure == np.flip(structure)).all()
    return structure if is_symmetric and structure[(1,) * ndim] else None


@functools.lru_cache(maxsize=32)
def find_connectivity(
    stage: Stage, shape: tuple[int, ...], transpose: bool = False
) -> Connectivity | None:
    """Return the encoded result of `find_structure`, for the image or for its transpose."""
    if (structure := find_structure(stage, len(shape))) is None:
        return None
    if transpose:
        return encode_connectivity(structure.T, shape[::-1])
    return encode_connectivity(structure, shape)


def to_binary_image(image: Array) -> Array:
    """Return a C-contiguous array of one byte a pixel, which is nonzero where `image` is."""
    if image.itemsize > 1:
        image = get_namespace(image).asarray(image != 0)
    return image if image.flags.c_contiguous else image.copy(order="C")


def is_fortran_order(image: Array) -> bool:
    """Return whether only the transposed image is C-contiguous."""
    return bool(image.flags.f_contiguous and not image.flags.c_contiguous)


def choose_axis_order(image: Array) -> list[int] | None:
    """Return a faster order of the axes for a kernel that works on rows, or None to keep it."""
    if image.ndim < 2 or (image.shape[-1] >= _MIN_ROW_LENGTH and image.flags.c_contiguous):
        return None
    order = list(range(image.ndim))
    if is_fortran_order(image):
        order.reverse()
    if image.shape[order[-1]] < _MIN_ROW_LENGTH:
        longest = max(order, key=image.shape.__getitem__)
        if image.shape[longest] >= 4 * _MIN_ROW_LENGTH:
            order.remove(longest)
            order.append(longest)
    return None if order == sorted(order) else order


def get_kernel_output(
    output: Array | None, shape: tuple[int, ...], dtype: Any, source: Array
) -> Array:
    """Return `output` if a kernel that reads `source` can write to it, or else a new array."""
    if output is None or output.dtype != dtype or not output.flags.carray:
        return np.empty(shape, dtype)
    if np.may_share_memory(output, source):
        return np.empty(shape, dtype)
    return output


def copy_to_output(result: Array, output: Array | None) -> Array:
    """Return `output` with the values of `result`, or `result` if there is no output."""
    if output is None or output is result:
        return result
    output[...] = result
    return output
