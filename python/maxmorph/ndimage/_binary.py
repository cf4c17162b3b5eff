"""Binary morphology. Any nonzero pixel is true."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from maxmorph._morphology.arguments import (
    ArrayKey,
    Footprint,
    check_index,
    from_cache_key,
    to_cache_key,
    to_footprint_key,
)
from maxmorph._morphology.execution import Output
from maxmorph._morphology.footprints import diamond
from maxmorph._morphology.operations import BOOL, IteratedOperation, Operation
from maxmorph._morphology.stages import Stage, encode_box, repeat_box
from maxmorph._morphology.structuring_elements import (
    CLOSING,
    DILATION,
    EROSION,
    OPENING,
    Axes,
    PerAxis,
    Step,
    get_default_structure,
    make_binary_stages,
)
from maxmorph.ndimage._dispatch import apply_local_filter
from maxmorph.ndimage._docstrings import fill_docstring

# Up to this many iterations, running them all costs less than testing for convergence.
_MAX_UNROLLED_ITERATIONS = 32
# A repeated 2-D cross is a diamond, which takes one pass. Up to this radius its rows fit a vector.
_MAX_DIAMOND_RADIUS, _MAX_DIAMOND_ITERATIONS = 16, 64
_CROSS = diamond(1)


def _plan_binary_operation(
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    result_dtype: np.dtype[Any],
    steps: tuple[Step, ...],
    structure: ArrayKey | None,
    iterations: int,
    has_mask: bool,
    border_value: int,
    origin: PerAxis,
    axes: Axes,
) -> Operation:
    if not isinstance(border_value, np.bool_):
        border_value = check_index("border_value", border_value)
    key: Any = structure or to_cache_key("structure", get_default_structure(len(shape), axes))
    stages = make_binary_stages(key, steps, shape, bool(border_value), origin, axes)
    if not has_mask and iterations >= 1 and stages[0].boxes:
        boxes = [box for stage in stages if (box := repeat_box(stage, iterations, shape or (1,)))]
        if len(boxes) == len(stages):
            return Operation([boxes], BOOL, result_dtype)
        is_cross = np.array_equal(from_cache_key(key) != 0, _CROSS) and not np.any(origin)
        if is_cross and iterations <= _MAX_DIAMOND_ITERATIONS:
            parts = np.array_split(range(iterations), math.ceil(iterations / _MAX_DIAMOND_RADIUS))
            keys = [to_cache_key("structure", diamond(len(part))) for part in parts]
            chain = [
                make_binary_stages(part, (step,), shape, bool(border_value), 0, axes)[0]
                for step in steps
                for part in keys
            ]
            return Operation([chain], BOOL, result_dtype)
        if iterations <= _MAX_UNROLLED_ITERATIONS:
            return Operation([[x for x in stages for _ in range(iterations)]], BOOL, result_dtype)
    return IteratedOperation(stages, iterations, result_dtype)


def _filter_binary(
    steps: tuple[Step, ...],
    input: Any,
    structure: Footprint | None,
    iterations: int,
    mask: ArrayLike | None,
    output: Output,
    border_value: int,
    origin: PerAxis,
    axes: Axes,
) -> Any:
    if type(iterations) is not int:  # not in the cached plan, whose key 2 equals 2.0
        iterations = check_index("iterations", iterations)
    key = to_footprint_key("structure", structure)
    arguments = steps, key, iterations, mask is not None, border_value, origin, axes
    return apply_local_filter(_plan_binary_operation, arguments, input, output, mask, BOOL)


@fill_docstring
def binary_dilation(
    input: Any,
    structure: Footprint | None = None,
    iterations: int = 1,
    mask: ArrayLike | None = None,
    output: Output = None,
    border_value: int = 0,
    origin: PerAxis = 0,
    brute_force: bool = False,
    *,
    axes: Axes = None,
) -> Any:
    """Return true wherever the mirrored element covers a true pixel.

    Parameters
    ----------
    %(binary_parameters)s

    %(returns)s

    Examples
    --------
    >>> import maxmorph as mm
    >>> mm.ndimage.binary_dilation([1, 0, 0, 0], iterations=0, mask=[1, 1, 0, 1]).tolist()
    [True, True, False, False]
    """
    return _filter_binary(
        DILATION, input, structure, iterations, mask, output, border_value, origin, axes
    )


@fill_docstring
def binary_erosion(
    input: Any,
    structure: Footprint | None = None,
    iterations: int = 1,
    mask: ArrayLike | None = None,
    output: Output = None,
    border_value: int = 0,
    origin: PerAxis = 0,
    brute_force: bool = False,
    *,
    axes: Axes = None,
) -> Any:
    """Return true wherever the element covers only true pixels.

    The default `border_value` also erodes from the image's edges.

    Parameters
    ----------
    %(binary_parameters)s

    %(returns)s
    """
    return _filter_binary(
        EROSION, input, structure, iterations, mask, output, border_value, origin, axes
    )


@fill_docstring
def binary_opening(
    input: Any,
    structure: Footprint | None = None,
    iterations: int = 1,
    output: Output = None,
    origin: PerAxis = 0,
    mask: ArrayLike | None = None,
    border_value: int = 0,
    brute_force: bool = False,
    *,
    axes: Axes = None,
) -> Any:
    """Erode `iterations` times, then dilate as many times.

    Parameters
    ----------
    %(binary_chain_parameters)s

    %(returns)s
    """
    return _filter_binary(
        OPENING, input, structure, iterations, mask, output, border_value, origin, axes
    )


@fill_docstring
def binary_closing(
    input: Any,
    structure: Footprint | None = None,
    iterations: int = 1,
    output: Output = None,
    origin: PerAxis = 0,
    mask: ArrayLike | None = None,
    border_value: int = 0,
    brute_force: bool = False,
    *,
    axes: Axes = None,
) -> Any:
    """Dilate `iterations` times, then erode as many times.

    The default `border_value` clears the pixels along the image's edges.

    Parameters
    ----------
    %(binary_chain_parameters)s

    %(returns)s
    """
    return _filter_binary(
        CLOSING, input, structure, iterations, mask, output, border_value, origin, axes
    )


def _plan_hit_or_miss(
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    result_dtype: np.dtype[Any],
    hits: Any,
    misses: ArrayKey | None,
    hit_origin: PerAxis,
    miss_origin: PerAxis,
    axes: Axes,
) -> Operation:
    def make_stage(step: Step, structure: ArrayKey | None, origin: PerAxis, suffix: str) -> Stage:
        (stage,) = make_binary_stages(structure, (step,), shape, False, origin, axes, suffix)
        if stage.boxes:
            return stage
        # An empty element gives a constant, as does a single pixel whose height saturates.
        ones = [1] * len(shape or (1,))
        centre = encode_box(ones, ones, [0] * len(ones))
        return stage._replace(boxes=centre, heights=np.float64(1 if stage.erode else -1).tobytes())

    hits = hits or to_cache_key("structure1", get_default_structure(len(shape), axes))
    misses = misses or to_cache_key("structure2", from_cache_key(hits) == 0)
    erosion = make_stage("minimum", hits, hit_origin, "1")
    dilation = make_stage("maximum", misses, miss_origin, "2")
    return Operation([[erosion], [dilation]], BOOL, result_dtype, difference_dtype=BOOL)


@fill_docstring
def binary_hit_or_miss(
    input: Any,
    structure1: Footprint | None = None,
    structure2: Footprint | None = None,
    output: Output = None,
    origin1: PerAxis = 0,
    origin2: PerAxis | None = None,
    *,
    axes: Axes = None,
) -> Any:
    """Return true wherever `structure1` covers only true pixels and `structure2` only false ones.

    Pixels outside the image are false.

    Parameters
    ----------
    %(input)s
    structure1 : array_like, optional
        Nonzero where pixels must be true. By default a pixel and its nearest neighbours.
    structure2 : array_like, optional
        Nonzero where pixels must be false. By default the complement of `structure1`.
    %(binary_output)s
    origin1, origin2 : int or sequence of int, optional
        Move each element's centre from index ``side // 2``. By default `origin2` is `origin1`.
    %(axes)s

    %(returns)s

    Examples
    --------
    >>> import maxmorph as mm
    >>> mm.ndimage.binary_hit_or_miss([1, 0, 1, 1], [0, 1, 0]).tolist()
    [True, False, False, False]
    """
    hits = to_footprint_key("structure1", structure1)
    misses = to_footprint_key("structure2", structure2)
    arguments = hits, misses, origin1, origin1 if origin2 is None else origin2, axes
    return apply_local_filter(_plan_hit_or_miss, arguments, input, output, None, BOOL)
