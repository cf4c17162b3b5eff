"""Distance and feature transforms of checked arguments.

Each function takes an image with at least one axis and one pixel, and the arrays to fill. They
have the right shape and dtype, and any layout.
"""

import functools
import struct
from collections.abc import Callable, Sequence

import numpy as np

from maxmorph import _cpu
from maxmorph._arrays.namespace import get_namespace, to_host
from maxmorph._morphology.connectivity import (
    choose_axis_order,
    copy_to_output,
    encode_connectivity,
    get_kernel_output,
    get_standard_structure,
    to_binary_image,
)
from maxmorph._utils.errors import ArgumentError
from maxmorph._utils.typing import Array


def run_on_host[T](
    transform: Callable[..., T],
    image: Array,
    distances: Array | None,
    indices: Array | None,
) -> T:
    """Return transform(image, distances, indices), computed on host copies of CuPy arrays."""
    outputs = distances, indices
    buffers = [
        None if output is None else np.empty(output.shape, output.dtype) for output in outputs
    ]
    result = transform(to_host(image != 0), *buffers)
    for output, buffer in zip(outputs, buffers, strict=True):
        if output is not None:
            output[...] = get_namespace(image).asarray(buffer)
    return result


def _run_euclidean_kernel(
    image: Array, spacings: Sequence[float], distances: Array | None, indices: Array | None
) -> bool:
    """Return whether the image has a background pixel. If not, `distances` is unspecified."""
    pixels = to_binary_image(image)
    distance_buffer = index_buffer = None
    if distances is not None:
        distance_buffer = get_kernel_output(distances, distances.shape, np.float64, pixels)
    if indices is not None:
        index_buffer = get_kernel_output(indices, indices.shape, np.int32, pixels)
    encoded = struct.pack(f"{len(spacings)}d", *spacings)
    has_background = _cpu.compute_euclidean_transform(
        pixels, encoded, distance_buffer, index_buffer
    )
    for buffer, output in (distance_buffer, distances), (index_buffer, indices):
        if buffer is not None:
            copy_to_output(buffer, output)
    return has_background


def _write_distances_to(
    indices: Sequence[Array | int], spacings: Sequence[float], distances: Array
) -> None:
    """Write each pixel's distance to the position whose coordinates are in `indices`."""
    coordinates: Sequence[Array] = np.indices(distances.shape, sparse=True)
    terms = zip(indices, coordinates, spacings, strict=True)
    np.sqrt(sum(np.square((index - x) * spacing) for index, x, spacing in terms), out=distances)


def compute_euclidean_distances(image: Array, spacings: Sequence[float], distances: Array) -> bool:
    """Fill `distances`, and return whether the image has a background pixel."""
    pixels, result, lengths = image, distances, list(spacings)
    if 1 in image.shape:
        lengths = [spacing for spacing, n in zip(spacings, image.shape, strict=True) if n > 1]
        pixels, result = image.squeeze(), distances.squeeze()
    if (order := choose_axis_order(pixels)) is not None:
        pixels, result = pixels.transpose(order), result.transpose(order)
        lengths = [lengths[axis] for axis in order]
    while pixels.ndim < 2:
        pixels, result, lengths = pixels[None], result[None], [1.0, *lengths]
    if _run_euclidean_kernel(pixels, lengths, result, None):
        return True
    _write_distances_to([-1] + [0] * (image.ndim - 1), spacings, distances)
    return False


def compute_euclidean_features(
    image: Array, spacings: Sequence[float], distances: Array | None, indices: Array
) -> bool:
    """Fill `indices` and `distances`, and return whether the image has a background pixel."""
    has_background = _run_euclidean_kernel(image, spacings, distances, indices)
    if distances is not None and (image.ndim == 1 or not has_background):
        _write_distances_to(list(indices), spacings, distances)
    return has_background


@functools.lru_cache(maxsize=32)
def _is_standard_structure(structure: bytes, ndim: int) -> bool:
    """Return whether `generate_binary_structure` can produce it, so that all axes are alike."""
    return any(structure == get_standard_structure(ndim, n + 1).tobytes() for n in range(ndim))


def compute_chamfer_distances(image: Array, structure: Array) -> Array:
    """Return a standard metric's distances for a NumPy image, without reordering its axes."""
    shape, steps, _ = encode_connectivity(structure, image.shape)
    distances = np.empty(image.shape, np.int32)
    _cpu.compute_chamfer_transform(to_binary_image(image), shape, steps, False, distances, None)
    return distances


def compute_chamfer_transform(
    image: Array, structure: Array, distances: Array, indices: Array | None, *, prefers_last: bool
) -> None:
    """Fill the int32 `distances`, and `indices` if it is given.

    Ties go to the neighbour that SciPy's chamfer passes visit first, or with `prefers_last` to
    the background pixel that is last in C order.
    """
    is_standard = _is_standard_structure(structure.tobytes(), image.ndim)
    if (indices is not None or not is_standard) and image.size >= 2**31:
        raise ArgumentError(
            "input",
            f"must have fewer than 2**31 pixels for indices or this metric, not {image.size}",
        )
    if get_namespace(image) is not np:
        if is_standard:
            compute_chamfer_by_doubling(image, structure, distances, indices)
        else:
            run_on_host(
                lambda x, *outputs: compute_chamfer_transform(
                    x, structure, *outputs, prefers_last=prefers_last
                ),
                image,
                distances,
                indices,
            )
        return
    needs_indices = indices is not None or not is_standard
    if not needs_indices and (order := choose_axis_order(image)) is not None:
        image, distances = image.transpose(order), distances.transpose(order)
    pixels = to_binary_image(image)
    shape, steps, _ = encode_connectivity(structure, image.shape, squeeze=not needs_indices)
    distance_buffer = get_kernel_output(distances, image.shape, np.int32, pixels)
    index_buffer = None
    if needs_indices:
        index_buffer = get_kernel_output(indices, (image.ndim, *image.shape), np.int32, pixels)
    _cpu.compute_chamfer_transform(
        pixels, shape, steps, prefers_last, distance_buffer, index_buffer
    )
    copy_to_output(distance_buffer, distances)
    if index_buffer is not None:
        copy_to_output(index_buffer, indices)


def compute_chamfer_by_doubling(
    image: Array, structure: Array, distances: Array, indices: Array | None
) -> None:
    """Compute a standard metric's transform with array operations, as with `prefers_last`.

    The steps of a shortest path can be taken in any order. So each direction is handled once,
    with jumps of 1, 2, 4, ... steps.
    """
    xp = get_namespace(image)
    # A key holds the distance, above the background pixel's index counted from the end.
    shift = image.size.bit_length()
    unreached = sum(image.shape) << shift
    keys = xp.arange(image.size - 1, -1, -1, dtype=np.int64).reshape(image.shape)
    keys = xp.where(image != 0, keys + unreached, keys)
    for direction in (np.argwhere(structure) - 1).tolist():
        lengths = [length for length, step in zip(image.shape, direction, strict=True) if step]
        for level in range((min(lengths, default=1) - 1).bit_length()):
            jump = 1 << level
            parts = {0: slice(None), 1: slice(jump, None), -1: slice(-jump)}
            target = keys[tuple(parts[step] for step in direction)]
            source = keys[tuple(parts[-step] for step in direction)]
            xp.minimum(target, source + (jump << shift), out=target)
    distances[...] = xp.where(keys < unreached, keys >> shift, -1)
    if indices is not None:
        features = image.size - 1 - (keys & ((1 << shift) - 1))
        for axis in reversed(range(image.ndim)):
            indices[axis] = features % image.shape[axis]
            features //= image.shape[axis]
