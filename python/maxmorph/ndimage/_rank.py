"""Rank filters."""

import warnings
from typing import Any, Literal

import numpy as np

from maxmorph._morphology.arguments import (
    ArrayKey,
    Footprint,
    NdimageValueError,
    check_index,
    is_sequence,
    normalize_axes,
    normalize_sequence,
    to_cache_key,
    to_footprint_key,
)
from maxmorph._morphology.execution import Output, get_working_dtype
from maxmorph._morphology.operations import Operation, RankOperation
from maxmorph._morphology.structuring_elements import (
    Axes,
    PerAxis,
    get_rank_window,
    make_rank_stage,
)
from maxmorph._utils.validation import check_real
from maxmorph.ndimage._dispatch import apply_local_filter
from maxmorph.ndimage._docstrings import fill_docstring
from maxmorph.ndimage._grey import SIZE_IGNORED_WARNING, plan_grey_operation

type _Statistic = Literal["median", "rank", "percentile"]


def _get_rank(statistic: _Statistic, value: Any, pixel_count: int) -> int:
    """Return the index of the statistic among a window's pixels in ascending order."""
    if statistic == "median":
        return pixel_count // 2
    if statistic == "rank":
        rank: int = value
        if not -pixel_count <= rank < pixel_count:
            raise NdimageValueError(
                "rank", f"must be within the footprint's {pixel_count} pixels, not {rank}"
            )
        return rank % pixel_count
    percentile = check_real("percentile", value)
    if not -100 <= percentile <= 100:
        raise NdimageValueError("percentile", f"must be from -100 to 100, not {percentile}")
    if percentile < 0:
        percentile += 100
    return min(int(pixel_count * percentile / 100), pixel_count - 1)


def _plan_rank_operation(
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    result_dtype: np.dtype[Any],
    statistic: _Statistic,
    value: Any,
    size: PerAxis | None,
    footprint: ArrayKey | None,
    mode: Any,
    cval: float,
    origin: PerAxis,
    axes: Axes,
) -> Operation:
    axes = normalize_axes(axes, len(shape))
    window, centres = get_rank_window(len(shape), size, footprint, origin, axes)
    pixel_count = int(np.count_nonzero(window))
    rank = _get_rank(statistic, value, pixel_count)
    if is_sequence(mode):
        modes = dict(zip(axes, normalize_sequence("mode", mode, len(axes)), strict=True))
        mode = [modes.get(axis, next(iter(mode), "reflect")) for axis in range(window.ndim)]
    if rank in (0, pixel_count - 1):
        origins = [centre - side // 2 for centre, side in zip(centres, window.shape, strict=True)]
        arguments = None, to_cache_key("footprint", window), None, mode, cval, origins, None
        name = "maximum" if rank else "erosion"
        return plan_grey_operation(shape or (1,), dtype, result_dtype, name, *arguments)
    if is_sequence(mode):
        raise NdimageValueError("mode", "must be a string: a rank filter is not separable")
    working_dtype = get_working_dtype(dtype, result_dtype)
    stage = make_rank_stage(window, centres, mode, cval, working_dtype)
    return RankOperation(stage, rank, working_dtype, result_dtype)


def _filter_rank(
    statistic: _Statistic,
    value: float | None,
    input: Any,
    size: PerAxis | None,
    footprint: Any,
    output: Output,
    mode: str,
    cval: float,
    origin: PerAxis,
    axes: Axes,
) -> Any:
    if footprint is not None:
        if size is not None:
            warnings.warn(SIZE_IGNORED_WARNING, UserWarning, stacklevel=3)
        footprint = to_footprint_key("footprint", footprint)
    arguments = statistic, value, size, footprint, mode, cval, origin, axes
    return apply_local_filter(_plan_rank_operation, arguments, input, output)


@fill_docstring
def median_filter(
    input: Any,
    size: PerAxis | None = None,
    footprint: Footprint | None = None,
    output: Output = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: PerAxis = 0,
    *,
    axes: Axes = None,
) -> Any:
    """Return the median under the footprint, or NaN where that covers one.

    For an even number of pixels it is the larger of the two middle values, not their mean.

    Parameters
    ----------
    %(input)s
    %(rank_parameters)s

    %(returns)s

    Examples
    --------
    >>> import maxmorph as mm
    >>> mm.ndimage.median_filter([1, 1, 90, 2, 3, 3], 3).tolist()
    [1, 1, 2, 3, 3, 3]
    """
    return _filter_rank("median", None, input, size, footprint, output, mode, cval, origin, axes)


@fill_docstring
def rank_filter(
    input: Any,
    rank: int,
    size: PerAxis | None = None,
    footprint: Footprint | None = None,
    output: Output = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: PerAxis = 0,
    *,
    axes: Axes = None,
) -> Any:
    """Return the pixel of a given rank under the footprint, or NaN where that covers one.

    Parameters
    ----------
    %(input)s
    rank : int
        An index into the window's pixels in ascending order: 0 is the minimum, -1 the maximum.
    %(rank_parameters)s

    %(returns)s

    Examples
    --------
    >>> import maxmorph as mm
    >>> mm.ndimage.rank_filter([5, 1, 9, 2, 7], -2, 5, mode="constant").tolist()
    [5, 5, 7, 7, 7]
    """
    rank = check_index("rank", rank)
    return _filter_rank("rank", rank, input, size, footprint, output, mode, cval, origin, axes)


@fill_docstring
def percentile_filter(
    input: Any,
    percentile: float,
    size: PerAxis | None = None,
    footprint: Footprint | None = None,
    output: Output = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: PerAxis = 0,
    *,
    axes: Axes = None,
) -> Any:
    """Return a percentile of the pixels under the footprint, or NaN where that covers one.

    Parameters
    ----------
    %(input)s
    percentile : float
        From -100 to 100; 100 is added to a negative value. Among `n` pixels it selects the rank
        ``int(n * percentile / 100)``, without interpolation.
    %(rank_parameters)s

    %(returns)s

    Examples
    --------
    >>> import maxmorph as mm
    >>> mm.ndimage.percentile_filter([5, 1, 9, 2, 7], 25, 5, mode="wrap").tolist()
    [2, 2, 2, 2, 2]
    """
    return _filter_rank(
        "percentile", percentile, input, size, footprint, output, mode, cval, origin, axes
    )
