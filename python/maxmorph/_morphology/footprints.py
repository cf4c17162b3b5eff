"""Flat structuring elements, as NumPy arrays of bools."""

import math
from collections.abc import Sequence

import numpy as np

from maxmorph._utils.errors import ArgumentError
from maxmorph._utils.typing import Array
from maxmorph._utils.validation import check_int, check_real

MAX_PIXELS = 2**26


def _check_size(side: float, ndim: int) -> None:
    if side > MAX_PIXELS ** (1 / ndim):
        raise ValueError(f"a footprint must span at most {MAX_PIXELS:,} pixels")


def box(height: int, width: int) -> Array:
    _check_size(check_int("a side", height) * check_int("a side", width), 1)
    return np.ones((height, width), bool)


def _make_norm_ball(radius: float, ndim: int, power: int) -> Array:
    radius = check_real("radius", radius)
    if not 0 <= radius < math.inf:
        raise ArgumentError("radius", f"must be finite and at least 0, not {radius}")
    _check_size(2 * int(radius) + 1, ndim)
    distances = np.abs(np.arange(-int(radius), int(radius) + 1)) ** power
    first, *others = np.ix_(*[distances] * ndim)
    return np.asarray(first <= radius**power - sum(others))


def disk(radius: float) -> Array:
    """Return the pixels within `radius` of the centre of a square.

    Parameters
    ----------
    radius : float
        In pixels. Each side of the array is ``2 * int(radius) + 1``.

    Returns
    -------
    numpy.ndarray of bool

    Examples
    --------
    >>> import maxmorph as mm
    >>> mm.disk(1).astype(int).tolist()
    [[0, 1, 0], [1, 1, 1], [0, 1, 0]]
    """
    return _make_norm_ball(radius, 2, 2)


def ball(radius: float) -> Array:
    """Return the voxels within `radius` of the centre of a cube.

    Parameters
    ----------
    radius : float
        In pixels. Each side of the array is ``2 * int(radius) + 1``.

    Returns
    -------
    numpy.ndarray of bool
    """
    return _make_norm_ball(radius, 3, 2)


def diamond(radius: float, ndim: int = 2) -> Array:
    """Return the pixels that are at most `radius` steps along the axes from the centre.

    Parameters
    ----------
    radius : float
        In pixels. Each side of the array is ``2 * int(radius) + 1``.
    ndim : int, default 2
        The number of dimensions.

    Returns
    -------
    numpy.ndarray of bool
    """
    return _make_norm_ball(radius, check_int("ndim", ndim, 1, 32), 1)


def line(length: int, angle: float = 0.0) -> Array:
    """Return a thin straight line that is symmetric about its centre.

    Parameters
    ----------
    length : int
        From end to end, in pixel widths, so a slanted line has fewer pixels.
    angle : float, default 0.0
        In degrees, anticlockwise from the horizontal with the first row on top.

    Returns
    -------
    numpy.ndarray of bool

    Examples
    --------
    >>> import maxmorph as mm
    >>> mm.line(4, 45).astype(int).tolist()
    [[0, 0, 1], [0, 1, 0], [1, 0, 0]]
    """
    span = check_int("length", length) - 1
    _check_size(span + 1, 2)
    if not math.isfinite(angle := check_real("angle", angle)):
        raise ArgumentError("angle", f"must be finite, not {angle}")
    direction = np.array([-math.sin(math.radians(angle)), math.cos(math.radians(angle))])
    steps = round(span * np.abs(direction).max())
    end = steps * direction / np.abs(direction).max()
    if steps % 2:
        points = np.linspace(0, np.rint(end), steps + 1)
    else:  # counted from the middle pixel, so that both halves round alike
        points = np.outer(np.arange(steps + 1) - steps // 2, end / max(steps, 1))
    rows, columns = (indices - indices.min() for indices in np.rint(points).astype(np.intp).T)
    footprint = np.zeros((rows.max() + 1, columns.max() + 1), bool)
    footprint[rows, columns] = True
    return footprint


def compose_footprints(parts: Sequence[tuple[Array, int]]) -> Array:
    """Return the Minkowski sum of bool footprints, each repeated its number of times."""
    ndim = parts[0][0].ndim
    if any(part.ndim != ndim or not part.size for part, _ in parts):
        raise ArgumentError(
            "footprint", "must have parts that are not empty and have equally many dimensions"
        )
    sides = (1 + sum(count * (part.shape[i] - 1) for part, count in parts) for i in range(ndim))
    _check_size(math.prod(sides), 1)
    footprint = np.ones((1,) * ndim, bool)
    for part, count in parts:
        for _ in range(count if part.size > 1 else min(count, 1)):
            previous = footprint
            footprint = np.zeros(np.add(previous.shape, part.shape) - 1, bool)
            for corner in np.argwhere(part):
                footprint[tuple(map(slice, corner, corner + previous.shape))] |= previous
    return footprint
