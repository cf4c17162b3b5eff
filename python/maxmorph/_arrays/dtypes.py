"""Dtypes that the kernels accept, and conversions between dtypes."""

from typing import Any, cast

import numpy as np

from maxmorph._arrays.namespace import get_gpu_index, get_namespace
from maxmorph._utils.typing import Array


def normalize_bools(array: Array) -> Array:
    """Return `array` with every true byte equal to 1, where its library requires that (CuPy).

    Pillow's true bytes are 255. NumPy and the kernels accept any nonzero byte.
    """
    if array.dtype.kind != "b" or get_gpu_index(array) is None:
        return array
    return cast(Array, array.view(np.uint8) != 0)


def get_kernel_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the nearest dtype that the kernels read and write in place."""
    if dtype.kind == "f" and dtype.itemsize not in (4, 8):
        return np.dtype(np.float32)
    return get_native_dtype(dtype)


def get_native_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def to_kernel_dtype(array: Array) -> Array:
    return array.astype(get_kernel_dtype(array.dtype), copy=False)


def saturate_cast(values: Array, dtype: np.dtype[Any]) -> Array:
    """Cast `values` to `dtype`. For an integer `dtype`, truncate and clip; NaN becomes 0."""
    if values.dtype == dtype:
        return values
    xp = get_namespace(values)
    if dtype.kind in "bf":
        with np.errstate(over="ignore"):
            return values.astype(dtype)
    lowest, highest = get_dtype_limits(dtype)
    if values.dtype.kind != "f":
        low, high = get_dtype_limits(values.dtype)
        if low < lowest or high > highest:
            values = xp.clip(values, max(low, lowest), min(high, highest))
        return values.astype(dtype)
    # `highest` may not be representable as a float, but highest + 1 is a power of two.
    overflows = values >= float(highest + 1)
    result: Array = xp.where(overflows | xp.isnan(values), 0, xp.maximum(values, lowest)).astype(
        dtype
    )
    xp.copyto(result, dtype.type(highest), where=overflows)
    return result


def get_dtype_limits(dtype: np.dtype[Any]) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
