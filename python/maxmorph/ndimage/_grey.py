"""Grey-level morphology."""

import warnings
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from maxmorph._morphology.arguments import ArrayKey, Footprint, to_cache_key, to_footprint_key
from maxmorph._morphology.execution import Output, get_working_dtype
from maxmorph._morphology.operations import Operation, XorOperation
from maxmorph._morphology.structuring_elements import (
    CLOSING,
    DILATION,
    EROSION,
    OPENING,
    Axes,
    Modes,
    PerAxis,
    Step,
    make_grey_stages,
)
from maxmorph._utils.errors import Argument, ArgumentError, ArgumentTypeError
from maxmorph._utils.validation import check_choice
from maxmorph.ndimage._dispatch import apply_local_filter
from maxmorph.ndimage._docstrings import fill_docstring

SIZE_IGNORED_WARNING = "ignoring size because footprint is set"

# The steps of each chain of an `Operation`.
_CHAINS: dict[str, tuple[tuple[Step, ...], ...]] = {
    "dilation": (DILATION,),
    "erosion": (EROSION,),
    "opening": (OPENING,),
    "closing": (CLOSING,),
    "maximum": (("maximum",),),
    "gradient": (DILATION, EROSION),
    "laplace": (DILATION, EROSION, (), ()),
    "white_tophat": ((), OPENING),
    "black_tophat": (CLOSING, ()),
}


def plan_grey_operation(
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    result_dtype: np.dtype[Any],
    name: str,
    size: PerAxis | None,
    footprint: ArrayKey | None,
    structure: ArrayKey | None,
    mode: Modes,
    cval: float,
    origin: PerAxis,
    axes: Axes,
) -> Operation:
    working_dtype = get_working_dtype(dtype, result_dtype, structure is not None)
    arguments = shape, working_dtype, size, footprint, structure, mode, cval, origin, axes
    chains = [make_grey_stages(steps, *arguments) for steps in _CHAINS[name]]
    is_xor = name.endswith("tophat") and working_dtype.kind == result_dtype.kind == "b"
    return (XorOperation if is_xor else Operation)(chains, working_dtype, result_dtype)


def _filter_grey(
    name: str,
    input: Any,
    size: PerAxis | None,
    footprint: Any,
    structure: Any,
    output: Output,
    mode: Modes,
    cval: float,
    origin: PerAxis,
    axes: Axes,
) -> Any:
    if footprint is not None:
        if size is not None:
            warnings.warn(SIZE_IGNORED_WARNING, UserWarning, stacklevel=3)
        footprint = to_footprint_key("footprint", footprint)
    if structure is not None:
        structure = to_cache_key("structure", structure)
    arguments = name, size, footprint, structure, mode, cval, origin, axes
    return apply_local_filter(plan_grey_operation, arguments, input, output)


@fill_docstring
def grey_dilation(
    input: Any,
    size: PerAxis | None = None,
    footprint: Footprint | None = None,
    structure: ArrayLike | None = None,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: PerAxis = 0,
    *,
    axes: Axes = None,
) -> Any:
    """Return the maximum of pixel plus height under the mirrored element, at each pixel.

    Parameters
    ----------
    %(grey_parameters)s

    %(returns)s

    Examples
    --------
    >>> import maxmorph as mm
    >>> mm.ndimage.grey_dilation([0, 0, 5, 0, 0], structure=[1, 2, 0]).tolist()
    [2, 6, 7, 5, 2]
    """
    return _filter_grey(
        "dilation", input, size, footprint, structure, output, mode, cval, origin, axes
    )


@fill_docstring
def grey_erosion(
    input: Any,
    size: PerAxis | None = None,
    footprint: Footprint | None = None,
    structure: ArrayLike | None = None,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: PerAxis = 0,
    *,
    axes: Axes = None,
) -> Any:
    """Return the minimum of pixel minus height under the element, at each pixel.

    Parameters
    ----------
    %(grey_parameters)s

    %(returns)s
    """
    return _filter_grey(
        "erosion", input, size, footprint, structure, output, mode, cval, origin, axes
    )


@fill_docstring
def grey_opening(
    input: Any,
    size: PerAxis | None = None,
    footprint: Footprint | None = None,
    structure: ArrayLike | None = None,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: PerAxis = 0,
    *,
    axes: Axes = None,
) -> Any:
    """Erode, then dilate: remove bright details that the element does not fit in.

    Parameters
    ----------
    %(grey_parameters)s

    %(returns)s
    """
    return _filter_grey(
        "opening", input, size, footprint, structure, output, mode, cval, origin, axes
    )


@fill_docstring
def grey_closing(
    input: Any,
    size: PerAxis | None = None,
    footprint: Footprint | None = None,
    structure: ArrayLike | None = None,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: PerAxis = 0,
    *,
    axes: Axes = None,
) -> Any:
    """Dilate, then erode: fill dark details that the element does not fit in.

    Parameters
    ----------
    %(grey_parameters)s

    %(returns)s
    """
    return _filter_grey(
        "closing", input, size, footprint, structure, output, mode, cval, origin, axes
    )


@fill_docstring
def maximum_filter(
    input: Any,
    size: PerAxis | None = None,
    footprint: Footprint | None = None,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: PerAxis = 0,
    *,
    axes: Axes = None,
) -> Any:
    """Return the maximum under the footprint, which is not mirrored.

    Parameters
    ----------
    %(flat_parameters)s

    %(returns)s
    """
    return _filter_grey("maximum", input, size, footprint, None, output, mode, cval, origin, axes)


@fill_docstring
def minimum_filter(
    input: Any,
    size: PerAxis | None = None,
    footprint: Footprint | None = None,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: PerAxis = 0,
    *,
    axes: Axes = None,
) -> Any:
    """Return the minimum under the footprint.

    Parameters
    ----------
    %(flat_parameters)s

    %(returns)s
    """
    return _filter_grey("erosion", input, size, footprint, None, output, mode, cval, origin, axes)


@fill_docstring
def morphological_gradient(
    input: Any,
    size: PerAxis | None = None,
    footprint: Footprint | None = None,
    structure: ArrayLike | None = None,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: PerAxis = 0,
    *,
    axes: Axes = None,
) -> Any:
    """Return the dilation minus the erosion.

    Parameters
    ----------
    %(grey_parameters)s

    %(returns)s
    """
    return _filter_grey(
        "gradient", input, size, footprint, structure, output, mode, cval, origin, axes
    )


@fill_docstring
def morphological_laplace(
    input: Any,
    size: PerAxis | None = None,
    footprint: Footprint | None = None,
    structure: ArrayLike | None = None,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: PerAxis = 0,
    *,
    axes: Axes = None,
) -> Any:
    """Return the dilation plus the erosion, minus twice the input.

    To keep the negative values of an unsigned image, give a signed `output`.

    Parameters
    ----------
    %(grey_parameters)s

    %(returns)s
    """
    return _filter_grey(
        "laplace", input, size, footprint, structure, output, mode, cval, origin, axes
    )


@fill_docstring
def white_tophat(
    input: Any,
    size: PerAxis | None = None,
    footprint: Footprint | None = None,
    structure: ArrayLike | None = None,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: PerAxis = 0,
    *,
    axes: Axes = None,
) -> Any:
    """Return the input minus its opening: the small bright details.

    Parameters
    ----------
    %(grey_parameters)s

    %(returns)s
    """
    return _filter_grey(
        "white_tophat", input, size, footprint, structure, output, mode, cval, origin, axes
    )


@fill_docstring
def black_tophat(
    input: Any,
    size: PerAxis | None = None,
    footprint: Footprint | None = None,
    structure: ArrayLike | None = None,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: PerAxis = 0,
    *,
    axes: Axes = None,
) -> Any:
    """Return the closing minus the input: the small dark details.

    Parameters
    ----------
    %(grey_parameters)s

    %(returns)s
    """
    return _filter_grey(
        "black_tophat", input, size, footprint, structure, output, mode, cval, origin, axes
    )


def _plan_alternating_filter(
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    result_dtype: np.dtype[Any],
    steps: tuple[Step, ...],
    elements: tuple[tuple[PerAxis | None, ArrayKey | None], ...],
    mode: Modes,
    cval: float,
    axes: Axes,
) -> Operation:
    working_dtype = get_working_dtype(dtype, result_dtype)
    stages = [
        stage
        for size, footprint in elements
        for stage in make_grey_stages(
            steps, shape, working_dtype, size, footprint, None, mode, cval, 0, axes
        )
    ]
    return Operation([stages], working_dtype, result_dtype)


@fill_docstring
def alternating_sequential_filter(
    input: Any,
    sizes: Iterable[PerAxis] | None = None,
    footprints: Iterable[Footprint] | None = None,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    *,
    first: Literal["opening", "closing"] = "opening",
    axes: Axes = None,
) -> Any:
    """Open and close with each element in turn, to remove both bright and dark details.

    Parameters
    ----------
    %(input)s
    sizes, footprints : iterable, optional
        The flat elements, usually from small to large. Give one of the two.
    %(output)s
    %(border)s
    first : {"opening", "closing"}, default "opening"
        The operation that each element is used for first.
    %(axes)s

    %(returns)s

    Examples
    --------
    >>> import maxmorph as mm
    >>> mm.ndimage.alternating_sequential_filter([4, 4, 9, 4, 4, 4, 0, 4, 4, 4], [2, 3]).tolist()
    [4, 4, 4, 4, 4, 4, 4, 4, 4, 4]
    """
    opens_first = check_choice("first", first, ("opening", "closing")) == "opening"
    steps = OPENING + CLOSING if opens_first else CLOSING + OPENING
    if (sizes is None) == (footprints is None):
        raise ArgumentError("sizes", "or", Argument("footprints"), "must be given, but not both")
    name, items = ("footprints", footprints) if sizes is None else ("sizes", sizes)
    if not isinstance(items, Iterable):
        raise ArgumentTypeError(name, f"must be a sequence of elements, not {items!r}")
    elements = tuple(
        (None, to_footprint_key(name, item)) if sizes is None else (item, None) for item in items
    )
    arguments = steps, elements, mode, cval, axes
    return apply_local_filter(_plan_alternating_filter, arguments, input, output)
