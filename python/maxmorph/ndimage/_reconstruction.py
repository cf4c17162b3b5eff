"""Grey reconstruction by dilation or erosion."""

import functools
import math
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from maxmorph import _cpu
from maxmorph._arrays.dtypes import normalize_bools
from maxmorph._arrays.namespace import get_namespace, to_host
from maxmorph._arrays.validation import check_device
from maxmorph._backend.registry import get_array_device
from maxmorph._morphology.arguments import check_index, expand_footprint, to_input_array
from maxmorph._morphology.connectivity import (
    choose_axis_order,
    get_standard_structure,
)
from maxmorph._utils.errors import ArgumentError
from maxmorph._utils.typing import Array
from maxmorph._utils.validation import check_choice
from maxmorph.ndimage._dispatch import dispatch_global
from maxmorph.ndimage._grey import maximum_filter, minimum_filter

# kSweepAlignment in csrc/cpu/regions/kernels.h.
_SWEEP_ALIGNMENT = 64
# On a GPU, the number of geodesic steps between two tests for convergence, which synchronize.
_STEPS_PER_SYNC = 16
# Each step is a pass over the image, so a spiral would take quadratic time without this limit.
_MAX_STEP_COUNT = 512


class _PaddedLayout(NamedTuple):
    """A flat buffer in which a neighbour is at a constant offset, and needs no bounds check."""

    shape: tuple[int, ...]  # the image's, with padding at the end of each axis but the first
    margin: int  # elements before and after the image
    size: int  # of the buffer
    offsets: bytes  # intp


@functools.lru_cache(maxsize=32)
def _make_layout(
    shape: tuple[int, ...], footprint: bytes, sides: tuple[int, ...], centre: tuple[int, ...]
) -> _PaddedLayout:
    steps = np.argwhere(np.frombuffer(footprint, bool).reshape(sides)) - centre
    steps = steps[(abs(steps) < shape).all(axis=1) & steps.any(axis=1)]
    radii = abs(steps).max(axis=0, initial=0).tolist()
    padded = shape[0], *(n + radius for n, radius in zip(shape[1:], radii[1:], strict=True))
    offsets = steps @ [math.prod(padded[axis + 1 :]) for axis in range(len(shape))]
    margin, size = (
        -(-count // _SWEEP_ALIGNMENT) * _SWEEP_ALIGNMENT
        for count in (int(abs(offsets).max(initial=0)) + 1, math.prod(padded))
    )
    return _PaddedLayout(padded, margin, size + 2 * margin, offsets.astype(np.intp).tobytes())


def _check_footprint(footprint: Any, offset: Any, ndim: int) -> tuple[Array, tuple[int, ...]]:
    """Return the footprint as bools on the host, and the index of its centre."""
    if footprint is None:
        element = get_standard_structure(ndim, ndim)
    else:
        element = np.asarray(to_host(to_input_array("footprint", expand_footprint(footprint))) != 0)
    if element.ndim != ndim:
        raise ArgumentError("footprint", f"must have {ndim} dimensions, not shape {element.shape}")
    if offset is None:
        if not all(side % 2 for side in element.shape):
            raise ArgumentError(
                "footprint", f"must have odd sides without offset, not {element.shape}"
            )
        return element, tuple(side // 2 for side in element.shape)
    indices = to_host(to_input_array("offset", offset)).ravel().tolist()
    centre = tuple(check_index("offset", index) for index in indices)
    if len(centre) != ndim or not all(
        0 <= i < n for i, n in zip(centre, element.shape, strict=True)
    ):
        raise ArgumentError(
            "offset", f"must be an index into a footprint of {element.shape}, not {centre}"
        )
    return element, centre


@functools.cache
def _get_dtypes(seed: np.dtype[Any], mask: np.dtype[Any]) -> tuple[np.dtype[Any], np.dtype[Any]]:
    """Return the narrowest kernel dtype that loses nothing, and scikit-image's result dtype."""
    if mask.kind == "f" and mask.itemsize <= 4:
        return np.dtype(np.float32), np.dtype(np.float32)
    for candidate in np.uint8, np.uint16, np.float32:
        if np.can_cast(seed, candidate) and np.can_cast(mask, candidate):
            return np.dtype(candidate), np.dtype(np.float64)
    return np.dtype(np.float64), np.dtype(np.float64)


def _reconstruct_on_cpu(
    seed: Array, mask: Array, erodes: bool, footprint: Array, centre: tuple[int, ...]
) -> Array:
    working_dtype, result_dtype = _get_dtypes(seed.dtype, mask.dtype)
    result = np.empty_like(mask, result_dtype, subok=False)
    destination = result
    if (order := choose_axis_order(mask)) is not None:
        seed, mask, footprint, destination = (
            array.transpose(order) for array in (seed, mask, footprint, result)
        )
        centre = tuple(centre[axis] for axis in order)
    layout = _make_layout(seed.shape, footprint.tobytes(), footprint.shape, centre)
    is_float = working_dtype.kind == "f"
    buffers = np.full((2, layout.size), -np.inf if is_float else 0, working_dtype)
    images = buffers[:, layout.margin : layout.margin + math.prod(layout.shape)]
    values, limits = images.reshape(2, *layout.shape)[:, *map(slice, seed.shape)]
    # Erosion is dilation in the reversed order of values.
    reverse = np.negative if is_float else np.invert
    for source, buffer in (seed, values), (mask, limits):
        if erodes:
            reverse(source, out=buffer, dtype=working_dtype, casting="unsafe")
        else:
            buffer[...] = source
    _cpu.reconstruct_by_dilation(buffers[0], buffers[1], layout.margin, layout.offsets)
    if erodes:
        reverse(values, out=destination)
    else:
        destination[...] = values
    return result


def reconstruct_by_iteration(
    seed: Array, mask: Array, erodes: bool, footprint: Array, centre: tuple[int, ...]
) -> Array:
    """Repeat a geodesic dilation or erosion on any device, and complete long paths on the CPU."""
    xp = get_namespace(seed)
    _, dtype = _get_dtypes(seed.dtype, mask.dtype)
    values, limits = seed.astype(dtype), mask.astype(dtype)
    # A pixel reads the mirrored footprint, and itself.
    element = footprint.copy()
    element[centre] = True
    arguments: dict[str, Any] = {
        "footprint": np.flip(element),
        "origin": [n - 1 - i - n // 2 for i, n in zip(centre, element.shape, strict=True)],
        "mode": "constant",
        "cval": math.inf if erodes else -math.inf,
    }
    spread, clip = (minimum_filter, xp.maximum) if erodes else (maximum_filter, xp.minimum)
    for _ in range(_MAX_STEP_COUNT // _STEPS_PER_SYNC):
        for _ in range(_STEPS_PER_SYNC):
            previous, values = values, clip(spread(values, **arguments), limits)
        if xp.array_equal(previous, values):
            return values
    result: Array = xp.asarray(
        _reconstruct_on_cpu(to_host(values), to_host(limits), erodes, footprint, centre)
    )
    return result


@dispatch_global("seed")
def reconstruction(
    seed: Any,
    mask: ArrayLike,
    method: Literal["dilation", "erosion"] = "dilation",
    footprint: Any = None,
    offset: ArrayLike | None = None,
) -> Any:
    """Dilate `seed` under `mask`, or erode it above `mask`, until nothing changes.

    Parameters
    ----------
    seed : array_like
        The values that spread, in any number of dimensions. They must be at most those of `mask`
        for dilation, and at least those for erosion.
    mask : array_like
        The limit of each pixel, with the shape of `seed`.
    method : {"dilation", "erosion"}
        Whether high or low values spread.
    footprint : array_like or sequence of (array, int), optional
        Nonzero at the pixels to which the centre's value spreads; it may be one of scikit-image's
        decomposed footprints. By default a box of side 3.
    offset : sequence of int, optional
        The index of the footprint's centre. Without it, the footprint's sides must be odd.

    Returns
    -------
    array
        As in scikit-image, float32 if `mask` is float16 or float32, and otherwise float64.

    Raises
    ------
    ValueError
        If `seed` is on the wrong side of `mask`, or either contains NaN.

    Examples
    --------
    >>> import maxmorph as mm
    >>> mm.ndimage.reconstruction([4, 0, 0, 0], [5, 6, 2, 7]).tolist()
    [4.0, 4.0, 2.0, 2.0]
    """
    values, limits = to_input_array("seed", seed), to_input_array("mask", mask)
    check_device("mask", limits, values)
    if limits.shape != values.shape:
        raise ArgumentError(
            "mask", f"must have the shape of seed, {values.shape}, not {limits.shape}"
        )
    erodes = check_choice("method", method, ("dilation", "erosion")) == "erosion"
    element, centre = _check_footprint(footprint, offset, values.ndim)
    with get_array_device(values).activate():
        values, limits = normalize_bools(values), normalize_bools(limits)
        if not (values >= limits if erodes else values <= limits).all():
            raise ArgumentError(
                "seed",
                f"must be at {'least' if erodes else 'most'} mask at every pixel for "
                f"reconstruction by {method}, and neither may contain NaN",
            )
        if values.size <= 1:
            return values.astype(_get_dtypes(values.dtype, limits.dtype)[1])
        run = _reconstruct_on_cpu if get_namespace(values) is np else reconstruct_by_iteration
        return run(values, limits, erodes, element, centre)
