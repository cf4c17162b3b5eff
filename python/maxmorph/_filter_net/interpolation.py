"""Interpolation of missing pixels, which initialises them for the layers.

Three regimes depend on the largest square that a hole contains:

- Below 7×7, a pixel is the mean of the known pixels nearby, weighted by distance ** -4.
- From 7×7, that mean is biased towards the nearest edge, so diffusion then approximates the
  harmonic interpolant, which is exact on a ramp.
- From 15×15, the diffusion starts from an estimate that a pyramid computes.

Only the last is not local. Each commutes with `a * x + b`, and has a fixed sequence of operations
for a given shape, so it can be captured in a CUDA graph or exported.

`known` is float32 and zero at the missing pixels; `missing` broadcasts to it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from maxmorph._filter_net.plane_ops import EPSILON, INVERSE_DISTANCE_RADIUS, FullPlaneOps, PlaneOps

# Maps `known` and `missing` to a smooth image that is valid inside large holes.
type HoleEstimator = Callable[[Any, Any], Any]

_MEDIUM_HOLE_SIZE, LARGE_HOLE_SIZE = 7, 15
# An opening of a round hole leaves out its rim, so the dilation is larger by this size.
_RIM_SIZE = 4
_DIFFUSION_SIDES = (9, 9, 9, 7, 5, 3)
_DIFFUSION_HALO = sum(side // 2 for side in _DIFFUSION_SIDES)
# Coarse levels have few pixels and need no fine detail, so they diffuse further.
_LEVEL_DIFFUSION_SIDES = (15, 15, 15, 9, 9, 9)
LEVEL_HALO = sum(side // 2 for side in _LEVEL_DIFFUSION_SIDES)
# How far a known pixel affects the result without a large hole, and how far `missing` does.
LOCAL_HALO = _MEDIUM_HOLE_SIZE - 1 + _RIM_SIZE // 2 + _DIFFUSION_HALO
LARGE_HOLE_HALO = LARGE_HOLE_SIZE - 1 + _RIM_SIZE // 2 + _DIFFUSION_HALO
# Reduces 4 ** 9 = 262,144 pixels a side to one.
_MAX_PYRAMID_LEVELS = 9


def interpolate(known: Any, missing: Any, ops: PlaneOps, estimator: HoleEstimator | None) -> Any:
    """Fill the missing pixels. `estimator` may be None if there is no large hole."""
    medium_cores = ops.erode(missing, _MEDIUM_HOLE_SIZE)
    if ops.is_empty(medium_cores):
        fill = partial(_fill_small_holes, ops=ops)
        return ops.map_bands(fill, INVERSE_DISTANCE_RADIUS, known, missing)
    large_holes = estimate = None
    if estimator is not None and not ops.is_empty(cores := ops.erode(missing, LARGE_HOLE_SIZE)):
        large_holes = _expand_cores(cores, missing, LARGE_HOLE_SIZE, ops)
        estimate = estimator(known, missing)
    arguments = known, missing, medium_cores, large_holes, estimate
    return ops.map_bands(partial(_fill_all_holes, ops=ops), LOCAL_HALO, *arguments)


def find_medium_holes(missing: Any, ops: PlaneOps) -> Any:
    """Return the pixels of the holes that contain a 7×7 square."""
    return _expand_cores(ops.erode(missing, _MEDIUM_HOLE_SIZE), missing, _MEDIUM_HOLE_SIZE, ops)


def extrapolate(known: Any, missing: Any, distance: int, ops: PlaneOps) -> Any:
    """Fill the missing pixels within `distance` of a known pixel, and leave the others zero."""

    def fill_band(known: Any, missing: Any) -> Any:
        return _extend_known(known, missing, ops.erode(missing, _MEDIUM_HOLE_SIZE), distance, ops)

    return ops.map_bands(fill_band, get_extrapolation_halo(distance), known, missing)


def get_extrapolation_halo(distance: int) -> int:
    return _get_mean_radius(distance) + INVERSE_DISTANCE_RADIUS


def _get_mean_radius(distance: int) -> int:
    return max(distance - _MEDIUM_HOLE_SIZE // 2, 1)


def _expand_cores(cores: Any, missing: Any, size: int, ops: PlaneOps) -> Any:
    return ops.dilate(cores, size + _RIM_SIZE) & missing


def _fill_small_holes(known: Any, missing: Any, ops: PlaneOps) -> Any:
    sums, weights = ops.correlate_inverse_distance(known), ops.correlate_inverse_distance(~missing)
    return ops.add_masked_mean(known, missing, sums, weights)


def _extend_known(known: Any, missing: Any, cores: Any, distance: int, ops: PlaneOps) -> Any:
    """Fill small holes, and then the `cores` of other holes by a box mean of the result."""
    values = ops.zero_masked(_fill_small_holes(known, missing, ops), cores)
    side = 2 * _get_mean_radius(distance) + 1
    sums, counts = ops.sum_windows(values, side), ops.sum_windows(~cores, side)
    return ops.add_masked_mean(values, cores & (counts > 0.5), sums, counts)


def _fill_all_holes(
    known: Any, missing: Any, medium_cores: Any, large_holes: Any, estimate: Any, ops: PlaneOps
) -> Any:
    values = _extend_known(known, missing, medium_cores, LARGE_HOLE_SIZE // 2, ops)
    if estimate is not None:
        values = ops.where(large_holes, estimate, values)
    holes = _expand_cores(medium_cores, missing, _MEDIUM_HOLE_SIZE, ops)
    return ops.diffuse(values, holes, _DIFFUSION_SIDES)


def estimate_large_holes(
    known: Any,
    missing: Any,
    ops: FullPlaneOps,
    *,
    empty_value: float = math.nan,
    level_count: int = _MAX_PYRAMID_LEVELS,
) -> Any:
    """Interpolate at lower resolutions. A plane without a known pixel gets `empty_value`."""
    coarse, coarse_missing = downsample_known(known, missing, ops)
    if level_count == 1 or ops.has_one_pixel(coarse) or ops.is_empty(coarse_missing):
        return ops.upsample(ops.where(coarse_missing, empty_value, coarse), known)
    estimate = estimate_large_holes(
        coarse, coarse_missing, ops, empty_value=empty_value, level_count=level_count - 1
    )
    return ops.upsample(refine_level(coarse, coarse_missing, estimate, ops), known)


def downsample_known(known: Any, missing: Any, ops: FullPlaneOps) -> tuple[Any, Any]:
    """Return `known` and `missing` of the next pyramid level."""
    counts = ops.sum_blocks(~missing)
    return ops.sum_blocks(known) / (counts + EPSILON), counts <= 0.5


def refine_level(known: Any, missing: Any, estimate: Any, ops: PlaneOps) -> Any:
    """Fill one pyramid level, given the upsampled solution of the next."""
    return ops.diffuse(ops.where(missing, estimate, known), missing, _LEVEL_DIFFUSION_SIDES)
