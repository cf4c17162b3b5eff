"""The only owner of `data_range`, the pixel value of full intensity: its default and its check."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from maxmorph._arrays.namespace import get_gpu_index, get_namespace, to_host
from maxmorph._utils.errors import ArgumentError
from maxmorph._utils.typing import Array

# A value above _EXCESS_FACTOR * data_range is out of range. A few such values are hot pixels.
_EXCESS_FACTOR = 2
_MAX_EXCESS_FRACTION = 0.01
_MAX_NEGATIVE_FRACTION = 0.1
_SAMPLE_COUNT = 4096
# Elements per block of a scan on the CPU, which bounds temporaries and keeps them in cache.
_BLOCK_SIZE = 2**18


def get_dtype_name(dtype: np.dtype[Any]) -> str:
    """Return the key under which a model stores the range of `dtype`. All floats share one."""
    return "float" if dtype.kind == "f" else dtype.name


def get_default_range(dtype: np.dtype[Any]) -> float:
    """Return the maximum of an integer dtype, and 1 for any other."""
    return float(2 ** (8 * dtype.itemsize - (dtype.kind == "i")) - 1 if dtype.kind in "ui" else 1)


def get_data_range(dtype: np.dtype[Any], given: float | None, stored: float | None) -> float:
    """Return the caller's range, or else the model's, or else the dtype's. It checks nothing."""
    return given or stored or get_default_range(dtype)


def get_data_range_from_dtype(dtype: np.dtype[Any], stored: float | None) -> float:
    """Return `data_range` without reading pixels, or raise if `dtype` leaves it ambiguous."""
    data_range = get_data_range(dtype, None, stored)
    if dtype.itemsize > 1 and _get_underuse_threshold(dtype, data_range, stored):
        raise ArgumentError(
            "data_range",
            f"is required for lazy or exported {dtype} input, "
            f"whose pixels may or may not reach {data_range:g}",
        )
    return data_range


def resolve_data_range(images: Sequence[Array], given: float | None, stored: float | None) -> float:
    """Return `data_range` for images of one dtype, after checking it against every pixel.

    It raises if over 1% of the values exceed twice the range or, unless the range is `given`, if
    all values are so small that they are probably on another scale. NaN is ignored.
    """
    dtype = images[0].dtype
    data_range = get_data_range(dtype, given, stored)
    if dtype.itemsize == 1 and data_range == get_default_range(dtype):
        return data_range
    peak, limit = get_max_magnitude(images), _EXCESS_FACTOR * data_range
    if peak > limit:
        tolerated_count = max(_MAX_EXCESS_FRACTION * sum(image.size for image in images), 1)
        is_mismatch = _count_magnitudes_above(images, limit) > tolerated_count
    else:
        is_mismatch = not given and 0 < peak <= _get_underuse_threshold(dtype, data_range, stored)
    if is_mismatch:
        raise ArgumentError(
            "data_range",
            f"must be set to the value of full intensity: the {dtype} pixels reach {peak:g}, "
            f"but the range in use is {data_range:g}",
        )
    return data_range


def resolve_data_ranges(
    images: Sequence[Array], given: float | None, stored: Mapping[str, float]
) -> dict[str, float]:
    """Return `data_range` by dtype name, for images of several dtypes.

    `given` applies to the dtypes whose pixels do not fit their stored or default range, or to the
    first dtype if all fit.
    """
    groups = defaultdict(list)
    for image in images:
        groups[get_dtype_name(image.dtype)].append(image)
    data_ranges, mismatched = {}, []
    for name, group in groups.items():
        try:
            data_ranges[name] = resolve_data_range(group, None, stored.get(name))
        except ArgumentError:
            mismatched.append(name)
    for name in mismatched or list(groups)[:1]:
        data_ranges[name] = resolve_data_range(groups[name], given, stored.get(name))
    return data_ranges


def get_max_magnitude(images: Sequence[Array]) -> float:
    """Return the largest absolute value in `images`, ignoring NaN; 0 if there is none."""
    peak = 0.0
    for block in _iterate_blocks(images):
        highest = float(block.max())
        if math.isnan(highest):
            xp = get_namespace(block)
            block = xp.where(xp.isnan(block), 0, block)
            highest = float(block.max())
        peak = max(peak, highest, -float(block.min()) if block.dtype.kind in "if" else 0)
    return peak


def estimate_bright_level(image: Array) -> float:
    """Estimate the 0.999 quantile of the nonzero magnitudes from a sample."""
    sample = np.abs(_sample_values(image), dtype=np.float64)
    return float(np.quantile(sample[sample > 0], 0.999, method="lower")) if sample.any() else 0.0


def is_signed_data(image: Array) -> bool:
    """Estimate from a sample whether `image` is signed, as opposed to ringing just below zero."""
    if image.dtype.kind not in "if" or not image.size:
        return False
    sample = _sample_values(image)
    if not np.count_nonzero(sample < 0):
        return False
    sample = sample.astype(np.float64)
    positive = sample[sample > 0]
    threshold = -float(np.median(positive)) / 4 if positive.size else 0.0
    return bool(np.count_nonzero(sample < threshold) > _MAX_NEGATIVE_FRACTION * sample.size)


def _get_underuse_threshold(dtype: np.dtype[Any], data_range: float, stored: float | None) -> float:
    """Return the peak at or below which an image is probably on another scale than `data_range`."""
    if dtype.kind == "f":  # 0 to 1, where 0 to 255 is expected
        return 1.0 if data_range > 4 else 0.0
    # 14 bits in uint16, or 12 bits if the model was trained on all 16.
    return data_range / (16 if stored else 4) if data_range == get_default_range(dtype) else 0.0


def _count_magnitudes_above(images: Sequence[Array], limit: float) -> int:
    bound = np.float64(limit)  # a Python float would be cast to float16, and could overflow
    return sum(int(((x > bound) | (x < -bound)).sum()) for x in _iterate_blocks(images))


def _iterate_blocks(images: Sequence[Array]) -> Iterator[Array]:
    """Yield non-empty views that cover `images`. A GPU array is one block."""
    for image in images:
        if image.size > _BLOCK_SIZE and get_gpu_index(image) is None:
            axis = max(
                range(image.ndim), key=lambda i: abs(image.strides[i]) * (image.shape[i] > 1)
            )
            block_count = min(math.ceil(image.size / _BLOCK_SIZE), image.shape[axis])
            if block_count == image.shape[axis]:
                yield from _iterate_blocks(list(np.moveaxis(image, axis, 0)))
            else:
                yield from np.array_split(image, block_count, axis)
        elif image.size:
            yield image


def _sample_values(image: Array) -> Array:
    if image.size <= _SAMPLE_COUNT:
        return to_host(image).ravel()
    # A step that is coprime with the size visits every channel equally often.
    step = round(image.size * 0.6180339887)
    while math.gcd(step, image.size) != 1:
        step += 1
    indices = np.arange(_SAMPLE_COUNT) * step % image.size
    if get_gpu_index(image) is None:
        return np.asarray(image.flat[indices])
    return to_host(image.take(get_namespace(image).asarray(indices)))
