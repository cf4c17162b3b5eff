"""Validation of the arguments that the `ndimage` functions share, and their cache keys."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from maxmorph._arrays.namespace import to_host
from maxmorph._arrays.validation import as_numeric_array
from maxmorph._backend.dask_interop import is_dask_array
from maxmorph._backend.dispatch import dispatch, is_masked_array
from maxmorph._morphology.footprints import compose_footprints
from maxmorph._utils.errors import ArgumentError, ArgumentTypeError
from maxmorph._utils.typing import Array
from maxmorph._utils.validation import check_int, check_real

# An array in hashable form: shape, dtype and bytes.
type ArrayKey = tuple[tuple[int, ...], np.dtype[Any], bytes]
# An array, or scikit-image's decomposition into arrays and their numbers of repetitions.
type Footprint = ArrayLike | Sequence[tuple[Array, int]]


class NdimageValueError(ArgumentError, RuntimeError):
    """An invalid value for which SciPy raises `RuntimeError`. It is also a `ValueError`."""


def check_index(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError as error:
        raise ArgumentTypeError(name, f"must be an integer, not {value!r}: {error}") from None


def check_not_nan(name: str, value: Any) -> float:
    if math.isnan(number := check_real(name, value)):
        raise ArgumentError(name, "must not be NaN")
    return number


def is_sequence(value: object) -> bool:
    return not isinstance(value, str) and bool(np.iterable(value))


def normalize_sequence(name: str, value: Any, count: int) -> list[Any]:
    """Return one value for each of `count` axes, given a sequence or a scalar."""
    values = list(value) if is_sequence(value) else [value] * count
    if len(values) != count:
        raise NdimageValueError(
            name,
            f"must have one value for each of {count} axes, not {len(values)} "
            "(a sequence argument must have length equal to input rank)",
        )
    return values


def normalize_axes(axes: Any, ndim: int) -> list[int]:
    if axes is None:
        return list(range(ndim))
    given = [check_index("axes", axis) for axis in (axes if is_sequence(axes) else [axes])]
    if not all(-ndim <= axis < ndim for axis in given):
        raise ArgumentError("axes", f"{given} are out of range for {ndim} dimensions")
    if len({axis % ndim for axis in given}) < len(given):
        raise ArgumentError("axes", f"must be unique, not {given}")
    return [axis % ndim for axis in given]


def to_input_array(name: str, value: ArrayLike) -> Array:
    """Return a NumPy or CuPy array, but never by dropping a mask or computing a Dask array."""
    if type(value) is np.ndarray and value.dtype.kind in "buif":
        return value
    if is_masked_array(value):
        raise ArgumentTypeError(
            name, "must not be a masked array, whose mask would be ignored: call filled() first"
        )
    if is_dask_array(value):
        raise ArgumentTypeError(name, "must not be a Dask array here: call compute() first")
    return as_numeric_array(name, value)


def to_cache_key(name: str, value: ArrayLike | None) -> ArrayKey | None:
    """Return a small array of any library and device in hashable form."""
    if value is None:
        return None
    if type(value) is np.ndarray and value.dtype.kind in "buif":
        return value.shape, value.dtype, value.tobytes()
    arrays: list[Array] = []
    dispatch(lambda x: arrays.append(to_host(as_numeric_array(name, x))), value, {}, name=name)
    return arrays[0].shape, arrays[0].dtype, arrays[0].tobytes()


def from_cache_key(key: ArrayKey) -> Array:
    shape, dtype, data = key
    return np.frombuffer(data, dtype).reshape(shape)


def expand_footprint(footprint: Any) -> Any:
    """Return scikit-image's ``((array, repetitions), ...)`` as one array, and all else as it is."""
    if not isinstance(footprint, (tuple, list)) or not footprint:
        return footprint
    for part in footprint:
        is_pair = isinstance(part, (tuple, list)) and len(part) == 2
        if not (is_pair and getattr(part[0], "ndim", 0) > 0 and isinstance(part[1], Integral)):
            return footprint
    return _compose_cached(
        tuple(
            (to_cache_key("footprint", array), check_int("footprint's repetitions", count, 0))
            for array, count in footprint
        )
    )


@functools.lru_cache(maxsize=8)
def _compose_cached(parts: tuple[tuple[ArrayKey, int], ...]) -> Array:
    footprint = compose_footprints([(from_cache_key(key) != 0, count) for key, count in parts])
    footprint.flags.writeable = False
    return footprint


def to_footprint_key(name: str, value: Any) -> ArrayKey | None:
    """Return the cache key of a footprint, which may be decomposed."""
    if type(value) is np.ndarray and value.dtype.kind in "buif":
        return value.shape, value.dtype, value.tobytes()
    return None if value is None else to_cache_key(name, expand_footprint(value))


def _to_hashable(value: object) -> object:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    return tuple(value) if isinstance(value, list) else value


def memoize[T](plan: Callable[..., T]) -> Callable[..., T]:
    """Cache a plan, which takes longer to make than a small image takes to filter."""
    cached = functools.lru_cache(maxsize=32)(plan)

    @functools.wraps(plan)
    def call(*arguments: object) -> T:
        try:
            return cached(*arguments)
        except TypeError:
            arguments = tuple(map(_to_hashable, arguments))
        try:
            return cached(*arguments)
        except TypeError:
            pass
        # An invalid argument, which `plan` names, or an unhashable one.
        return plan(*arguments)

    return call
