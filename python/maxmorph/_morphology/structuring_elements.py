"""Conversion of SciPy's descriptions of a structuring element to stages."""

import functools
import math
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, Literal

import numpy as np

from maxmorph._morphology.arguments import (
    ArrayKey,
    NdimageValueError,
    check_index,
    from_cache_key,
    memoize,
    normalize_axes,
    normalize_sequence,
)
from maxmorph._morphology.footprints import MAX_PIXELS, diamond
from maxmorph._morphology.stages import Stage, encode_box, encode_pixel, encode_runs
from maxmorph._utils.errors import Argument, ArgumentError
from maxmorph._utils.typing import Array
from maxmorph._utils.validation import check_border_mode, check_real

type PerAxis = int | Sequence[int] | Array
type Modes = str | Sequence[str]
type Axes = int | Sequence[int] | None
# "dilate" is "maximum" with the element mirrored.
type Step = Literal["minimum", "maximum", "dilate"]

EROSION: tuple[Step, ...] = ("minimum",)
DILATION: tuple[Step, ...] = ("dilate",)
OPENING, CLOSING = EROSION + DILATION, DILATION + EROSION


def _check_size(value: Any) -> int:
    is_float = isinstance(value, float | np.floating) and np.isfinite(value)
    size = int(value) if is_float else check_index("size", value)
    if size < 0:
        raise NdimageValueError("size", f"must not be negative, not {size}")
    return max(size, 1)


def _normalize_origins(name: str, origin: Any, sizes: Sequence[int], step: Step) -> list[int]:
    origins = [check_index(name, value) for value in normalize_sequence(name, origin, len(sizes))]
    if step != "dilate":
        return origins
    return [size % 2 - 1 - value for size, value in zip(sizes, origins, strict=True)]


def _normalize_modes(mode: Modes, count: int) -> list[str]:
    modes = normalize_sequence("mode", mode, count)
    try:
        return [check_border_mode(name) for name in modes]
    except ArgumentError as error:
        raise NdimageValueError(*error.args) from None


def _get_centre(name: str, size: int, origin: int) -> int:
    if not 0 <= size // 2 + origin < size:
        raise ArgumentError(name, f"lies outside the element, whose side is {size}")
    return size // 2 + origin


def _encode_cval(cval: Any, modes: Sequence[str], dtype: np.dtype[Any]) -> bytes:
    if isinstance(cval, np.generic):
        cval = cval.item()
    cval = int(cval) if isinstance(cval, Integral) else check_real("cval", cval)
    return encode_pixel(cval if "constant" in modes else 0, dtype)


def _expand_to_all_axes(
    values: Iterable[int], axes: Iterable[int], ndim: int, default: int
) -> list[int]:
    by_axis = dict(zip(axes, values, strict=True))
    return [by_axis.get(axis, default) for axis in range(ndim)]


def _expand_element(
    footprint: Array, origins: list[int], axes: list[int], ndim: int, origin_name: str
) -> tuple[Array, list[int]]:
    """Return the footprint with all the image's axes, and its centre."""
    # As in SciPy, the order of `axes` never transposes a footprint, and permutes the origins only
    # if some axis is omitted.
    footprint = footprint.reshape(_expand_to_all_axes(footprint.shape, sorted(axes), ndim, 1))
    origins = _expand_to_all_axes(origins, axes, ndim, 0) if len(axes) < ndim else origins
    sides = zip(footprint.shape, origins, strict=True)
    return footprint, [_get_centre(origin_name, size, origin) for size, origin in sides]


def _decode_element(name: str, key: ArrayKey, dtype: type, axes: list[int]) -> Array:
    element = from_cache_key(key)
    if not element.size:
        raise NdimageValueError(name, "must not be empty")
    if element.ndim != len(axes):
        raise NdimageValueError(
            name,
            f"must have {len(axes)} dimensions, not shape {element.shape}: "
            f"{name}.ndim ({element.ndim}) must match len(axes) ({len(axes)})",
        )
    return element.astype(dtype)


def _make_box_stages(
    shape: tuple[int, ...], sides: Iterable[tuple[int, int, int, str]], erode: bool, constant: bytes
) -> list[Stage]:
    """Return a stage for each consecutive mode, given each side's axis, size, origin and mode."""
    ndim = len(shape)
    groups: list[tuple[str, list[int], list[int]]] = []
    for axis, size, origin, mode in sides:
        if size > 1:
            if not groups or groups[-1][0] != mode:
                groups.append((mode, [1] * ndim, [0] * ndim))
            _, sizes, centres = groups[-1]
            sizes[axis], centres[axis] = size, _get_centre("origin", size, origin)
    return [Stage(erode, encode_box(shape, *box), b"", mode, constant) for mode, *box in groups]


def _decode_grey_element(
    footprint: ArrayKey | None, structure: ArrayKey | None, axes: list[int], dtype: np.dtype[Any]
) -> tuple[Array | None, Array | None]:
    """Return the footprint and its heights in C order, each None if not given."""
    if footprint is not None and structure is None:
        shape = footprint[0]
        if len(shape) != len(axes) and from_cache_key(footprint).all():
            # SciPy passes the shape of a flat box on as `size`, and reports it as such.
            normalize_sequence("footprint.shape", shape, len(axes))
    support = None if footprint is None else _decode_element("footprint", footprint, bool, axes)
    if support is not None and not support.any():
        raise NdimageValueError("footprint", "must not be all false")
    if structure is None:
        return support, None
    heights = _decode_element("structure", structure, float, axes)
    if support is None:
        support = np.ones(heights.shape, bool)
    if support.shape != heights.shape:
        raise NdimageValueError(
            "structure", f"must have footprint's shape {support.shape}, not {heights.shape}"
        )
    heights = heights[support]
    if np.isnan(heights).any():
        raise ArgumentError("structure", "must not hold NaN where the footprint is set")
    return support, heights if dtype.kind == "f" else np.rint(heights)


def make_grey_stages(
    steps: tuple[Step, ...],
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    size: PerAxis | None,
    footprint: ArrayKey | None,
    structure: ArrayKey | None,
    mode: Modes,
    cval: Any,
    origin: PerAxis,
    axes: Axes,
) -> tuple[Stage, ...]:
    """Return the stages of consecutive dilations and erosions by one element."""
    axes = normalize_axes(axes, len(shape))
    shape = shape or (1,)
    support, heights = _decode_grey_element(footprint, structure, axes, dtype)
    if support is not None:
        sizes = list(support.shape)
    elif size is not None:
        sizes = [_check_size(value) for value in normalize_sequence("size", size, len(axes))]
    else:
        raise NdimageValueError(
            "size", "or", Argument("footprint"), "or", Argument("structure"), "must be given"
        )
    modes = _normalize_modes(mode, len(axes))
    constant = _encode_cval(cval, modes, dtype)

    stages = []
    for step in steps:
        erode, origins = step == "minimum", _normalize_origins("origin", origin, sizes, step)
        if support is None or (heights is None and support.all()):
            sides = zip(axes, sizes, origins, modes, strict=True)
            stages += _make_box_stages(shape, sides, erode, constant)
            continue
        if len(set(modes)) > 1:
            raise NdimageValueError("mode", "can differ between axes only for a flat box")
        element = np.flip(support) if step == "dilate" else support
        runs = encode_runs(*_expand_element(element, origins, axes, len(shape), "origin"))
        addends = b""
        if heights is not None and heights.any():
            addends = (-heights if erode else heights[::-1]).tobytes()
        stages.append(Stage(erode, runs, addends, modes[0] if modes else "reflect", constant))
    return tuple(stages)


def get_rank_window(
    ndim: int,
    size: PerAxis | None,
    footprint: ArrayKey | None,
    origin: PerAxis,
    axes: list[int],
) -> tuple[Array, list[int]]:
    """Return a rank filter's footprint with all the image's axes, and its centre."""
    if footprint is not None:
        window = _decode_element("footprint", footprint, bool, axes)
        if not window.any():
            raise NdimageValueError("footprint", "must not be all false")
    elif size is not None:
        sizes = [check_index("size", x) for x in normalize_sequence("size", size, len(axes))]
        if min(sizes, default=1) < 1:
            raise NdimageValueError("size", f"must be at least 1, not {min(sizes)}")
        if math.prod(sizes) > MAX_PIXELS:
            raise ArgumentError("size", f"must span at most {MAX_PIXELS:,} pixels, not {sizes}")
        window = np.ones(sizes, bool)
    else:
        raise NdimageValueError("size", "or", Argument("footprint"), "must be given")
    if window.size > MAX_PIXELS:
        raise ArgumentError("footprint", f"must span at most {MAX_PIXELS:,} pixels")
    origins = _normalize_origins("origin", origin, window.shape, "minimum")
    return _expand_element(window, origins, axes, ndim or 1, "origin")


def make_rank_stage(
    window: Array, centres: list[int], mode: str, cval: Any, dtype: np.dtype[Any]
) -> Stage:
    """Return a stage with every offset of `window`. By itself it is a maximum filter."""
    modes = _normalize_modes(mode, 1)
    return Stage(
        False, encode_runs(window, centres), b"", modes[0], _encode_cval(cval, modes, dtype)
    )


def get_default_structure(ndim: int, axes: Axes) -> Array:
    """Return the binary functions' default element: a pixel and its nearest neighbours."""
    return _make_cross(len(normalize_axes(axes, ndim)))


@functools.cache
def _make_cross(ndim: int) -> Array:
    return diamond(1, ndim) if ndim else np.array(True)


@memoize
def make_binary_stages(
    structure: ArrayKey,
    steps: tuple[Step, ...],
    shape: tuple[int, ...],
    border_value: bool,
    origin: PerAxis,
    axes: Axes,
    suffix: str = "",
) -> tuple[Stage, ...]:
    """Return one stage for each step. `suffix` ends the parameters' names in errors."""
    axes = normalize_axes(axes, len(shape))
    shape = shape or (1,)
    support = _decode_element("structure" + suffix, structure, bool, axes)
    origin_name, stages = "origin" + suffix, []
    for step in steps:
        origins = _normalize_origins(origin_name, origin, support.shape, step)
        element = np.flip(support) if step == "dilate" else support
        element, centres = _expand_element(element, origins, axes, len(shape), origin_name)
        is_box = element.all()
        boxes = (
            encode_box(shape, element.shape, centres) if is_box else encode_runs(element, centres)
        )
        stages.append(Stage(step == "minimum", boxes, b"", "constant", bytes([border_value])))
    return tuple(stages)
