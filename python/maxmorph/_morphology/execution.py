"""Conversion of an input to what the kernels read, and of their result to `output`."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from maxmorph._arrays.dtypes import (
    get_kernel_dtype,
    get_native_dtype,
    normalize_bools,
    saturate_cast,
)
from maxmorph._arrays.namespace import get_namespace
from maxmorph._arrays.validation import check_device
from maxmorph._morphology.arguments import NdimageValueError
from maxmorph._utils.errors import ArgumentError, ArgumentTypeError
from maxmorph._utils.typing import Array

type Output = Array | DTypeLike | None


def is_output_array(output: Output) -> bool:
    return hasattr(output, "flags") and not isinstance(output, (type, np.dtype))


def get_output_dtype(output: Any, image: Array, name: str = "output") -> np.dtype[Any]:
    """Validate `output`, the parameter called `name`, and return the dtype of the result."""
    if output is None:
        return get_native_dtype(image.dtype)
    if not is_output_array(output):
        try:
            dtype: np.dtype[Any] = np.dtype(output)
        except (TypeError, ValueError):
            raise ArgumentTypeError(
                name, f"must be an array or a dtype, not {output!r:.60}"
            ) from None
    elif output.shape != image.shape:
        raise NdimageValueError(
            name, f"must have the input's shape {image.shape}, not {output.shape}"
        )
    elif not getattr(output.flags, "writeable", True):
        raise ArgumentError(name, "must be writeable")
    else:
        check_device(name, output, image)
        dtype = output.dtype
    if dtype.kind not in "buif":
        raise ArgumentTypeError(name, f"must hold bools, integers or floats, not {dtype}")
    return dtype


def get_working_dtype(
    input_dtype: np.dtype[Any], result_dtype: np.dtype[Any], has_heights: bool = False
) -> np.dtype[Any]:
    """Return the dtype to filter in. Integer sums with heights get the range of the result."""
    if input_dtype.itemsize > 8:
        raise ArgumentTypeError("input", f"must have at most 64 bits a pixel, not {input_dtype}")
    if has_heights and input_dtype.kind != "f":
        target = result_dtype if result_dtype.itemsize <= 8 else np.float64
        promoted = np.promote_types(input_dtype, target)
        if promoted.kind != "f" or result_dtype.kind == "f":
            return get_kernel_dtype(promoted)
    return get_kernel_dtype(input_dtype)


def to_contiguous(image: Array, dtype: np.dtype[Any]) -> Array:
    """Return the image in C order, with at least one axis."""
    if image.dtype == dtype and image.flags.c_contiguous and image.ndim:
        return image
    contiguous: Array = get_namespace(image).ascontiguousarray(normalize_bools(image), dtype)
    return contiguous


def prepare_input(image: Array, dtype: np.dtype[Any]) -> Array:
    """Return the image as its device's kernels read it. Those of the CPU accept any strides."""
    if type(image) is np.ndarray and image.ndim:
        return image if image.dtype == dtype else image.astype(dtype)
    return to_contiguous(image, dtype)


def write_output(values: Array, shape: tuple[int, ...], output: Any, dtype: np.dtype[Any]) -> Array:
    """Return `values` with this shape and dtype, in `output` if that is an array."""
    values = saturate_cast(values, dtype).reshape(shape)
    if not is_output_array(output):
        return values
    output[...] = values
    filled: Array = output
    return filled
