"""Validation of the features' parameters."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import field
from functools import partial
from typing import Any

import numpy as np

from maxmorph._arrays.validation import as_numeric_array
from maxmorph._feature_graph.graph import (
    MAX_HALO,
)
from maxmorph._utils.errors import ArgumentError
from maxmorph._utils.validation import check_int, check_positive

MAX_WINDOW = 63


def check_window(name: str, window: Any) -> Any:
    """Return a side, a pair of sides or a footprint as hashable Python values."""
    if np.ndim(window) == 0:
        return check_int(name, window, 1, MAX_WINDOW)
    if np.shape(window) == (2,):
        return tuple(check_int(name, side, 1, MAX_WINDOW) for side in window)
    footprint = as_numeric_array(name, window) != 0
    if footprint.ndim != 2 or max(footprint.shape) > MAX_WINDOW or not footprint.any():
        raise ArgumentError(
            name,
            "must be a size, a pair (height, width), or a footprint with a nonzero element and "
            f"sides of at most {MAX_WINDOW}, not an array of shape {footprint.shape}",
        )
    return tuple(map(tuple, footprint.astype(int).tolist()))


def _check_each(check: Callable[[str, Any], Any], name: str, values: Any) -> tuple[Any, ...]:
    if not np.size(values):
        raise ArgumentError(name, "must hold at least one number")
    return tuple(check(name, value) for value in ([values] if np.ndim(values) == 0 else values))


def check_scale(name: str, value: Any) -> float:
    scale = check_positive(name, value)
    if scale > MAX_HALO:
        raise ArgumentError(name, f"must be at most {MAX_HALO}, not {scale:g}")
    return int(scale) if scale.is_integer() else scale


def check_noise_floor(name: str, value: Any) -> float | None:
    if value is not None and not 1e-4 <= check_positive(name, value) <= 1:
        raise ArgumentError(name, f"must be None or from 0.0001 to 1, not {value}")
    return None if value is None else float(value)


check_length = partial(check_int, lowest=3, highest=MAX_HALO)
check_radius = partial(check_int, lowest=1, highest=MAX_HALO)
check_order = partial(check_int, lowest=0, highest=8)
check_orientations = partial(check_int, lowest=1, highest=32)
check_scales = partial(_check_each, check_scale)
check_radii = partial(_check_each, check_radius)


def define_field[T](default: T, check: Callable[[str, Any], Any], **options: Any) -> T:
    """Return a dataclass field whose value `check(name, value)` validates and normalizes."""
    result: T = field(default=default, metadata={"check": check}, **options)
    return result
