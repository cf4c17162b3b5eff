"""Validation of array arguments: images, masks and `out`."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from maxmorph._arrays.dtypes import (
    get_kernel_dtype,
    get_native_dtype,
    normalize_bools,
    to_kernel_dtype,
)
from maxmorph._arrays.namespace import (
    get_gpu_index,
    get_namespace,
    is_foreign_gpu_array,
    may_share_memory,
)
from maxmorph._utils.errors import ArgumentError, ArgumentTypeError
from maxmorph._utils.typing import Array


def check_device(name: str, array: object, image: Array) -> None:
    if get_gpu_index(array) != get_gpu_index(image):
        expected, actual = map(_format_device, (image, array))
        raise ArgumentTypeError(name, f"must be on the image's device, {expected}, not {actual}")


def _format_device(array: object) -> str:
    index = get_gpu_index(array)
    return "cpu" if index is None else f"cuda:{index}"


def as_numeric_array(name: str, value: ArrayLike) -> Array:
    """Return `value` as a NumPy or CuPy array of real numbers, on the device where it is."""
    if type(value) is np.ndarray or get_gpu_index(value) is not None:
        array = cast(Array, value)
    elif is_foreign_gpu_array(value):  # numpy.asarray could copy it to the host
        raise ArgumentTypeError(
            name,
            f"must be a NumPy or CuPy array here, not a {type(value).__name__} on a GPU: "
            "convert it with cupy.asarray, or copy it to the host",
        )
    else:
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise ArgumentError(name, f"must be a rectangular array: {error}") from None
    if array.dtype.kind not in "buif":
        actual = array.dtype if array.ndim else type(value).__name__
        raise ArgumentTypeError(
            name, f"must be an array of bools, integers or floats, not {actual}"
        )
    return array


def as_image(name: str, value: ArrayLike) -> Array:
    image = as_numeric_array(name, value)
    if image.ndim < 2:
        raise ArgumentError(name, f"must have at least 2 dimensions, not shape {image.shape}")
    return image


def broadcast_mask(name: str, value: ArrayLike, image: Array, axis: int | None) -> Array:
    """Return a bool array that broadcasts to `image`, from a mask with or without `axis`."""
    xp, mask = get_namespace(image), as_numeric_array(name, value)
    check_device(name, mask, image)
    mask = normalize_bools(mask).astype(bool, copy=False)
    if mask.shape == image.shape:
        return mask
    shape = tuple(length for i, length in enumerate(image.shape) if i != axis)
    if mask.shape not in (shape, shape[-2:]):
        raise ArgumentError(name, f"must have the image's shape {shape}, not {mask.shape}")
    mask = xp.broadcast_to(mask, shape)
    return mask if axis is None else cast(Array, xp.expand_dims(mask, axis))


def get_output(
    out: Array | None, image: Array, dtype: np.dtype[Any], shape: tuple[int, ...] | None = None
) -> Array:
    """Validate and return `out`, or allocate an array. `shape` is by default that of `image`."""
    xp, expected_shape = get_namespace(image), image.shape if shape is None else shape
    if out is None:
        return cast(Array, xp.empty(expected_shape, dtype))
    check_device("out", out, image)
    if not isinstance(out, xp.ndarray):
        raise ArgumentTypeError("out", f"must be a NumPy array, not {type(out).__name__}")
    if out.shape != expected_shape:
        owner = "image" if expected_shape == image.shape else "result"
        raise ArgumentError(
            "out", f"must have the {owner}'s shape {expected_shape}, not {out.shape}"
        )
    if get_native_dtype(out.dtype) != dtype:
        raise ArgumentTypeError("out", f"must have dtype {dtype}, not {out.dtype}")
    if xp is np and not out.flags.writeable:
        raise ArgumentError("out", "must be writeable")
    return cast(Array, out)


def run_into_output(
    out: Array | None,
    image: Array,
    dtype: np.dtype[Any],
    run: Callable[[Array, Array], object],
    shape: tuple[int, ...] | None = None,
) -> Array:
    """Call run(source, target) on non-overlapping arrays of kernel dtypes, and return the result.

    The result is `get_output(out, image, dtype, shape)`.
    """
    xp, source, kernel_dtype = get_namespace(image), to_kernel_dtype(image), get_kernel_dtype(dtype)
    result = get_output(out, image, dtype, shape)
    if result.dtype == kernel_dtype and (out is None or not may_share_memory(source, out)):
        run(source, result)
        return result
    target = xp.empty(result.shape, kernel_dtype)
    run(source, target)
    if dtype == np.float16:
        largest = float(np.finfo(dtype).max)
        xp.copyto(target, xp.clip(target, -largest, largest), where=xp.isfinite(target))
    result[...] = target
    return result
