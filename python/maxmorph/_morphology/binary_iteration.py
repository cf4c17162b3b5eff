"""Iterated binary dilation or erosion, which stops as soon as the result is known."""

import functools
import math
from typing import NamedTuple

import numpy as np

from maxmorph import _cpu
from maxmorph._arrays.namespace import get_namespace
from maxmorph._morphology.connectivity import choose_axis_order, find_connectivity, to_binary_image
from maxmorph._morphology.stages import Stage, run_stages
from maxmorph._utils.typing import Array

# Without a mask, the number of iterations between two tests for convergence.
_ITERATIONS_PER_TEST = 16
# The cost of a full pass for each pixel, relative to that of one neighbour of a frontier pixel.
_RUN_COST, _MASK_COST = 0.01, 0.15


class _ElementSummary(NamedTuple):
    is_monotone: bool  # the element contains its centre, so no pixel changes twice
    offset_count: float
    run_count: int


@functools.lru_cache(maxsize=32)
def _summarize_element(stage: Stage, ndim: int) -> _ElementSummary:
    spans = stage.get_spans(ndim)
    begins, ends = spans[..., 0], spans[..., 1]
    has_centre = ((begins <= 0) & (ends > 0)).all(axis=1).any()
    offset_count = (ends - begins).prod(axis=1, dtype=float).sum()
    return _ElementSummary(bool(has_centre), float(offset_count), len(spans))


def _apply_stage(image: Array, stage: Stage, count: int, mask: Array | None) -> Array:
    """Apply the stage `count` times, and keep the pixels of `image` outside the mask."""
    if stage.boxes:
        result = run_stages(image, [stage] * count)
    else:
        result = get_namespace(image).full(image.shape, stage.erode)
    if mask is not None:
        result ^= image
        result &= mask
        result ^= image
    return result


def _propagate_on_cpu(image: Array, stage: Stage, mask: Array | None) -> Array:
    """Return the fixed point of a monotone stage, in linear time."""
    has_border_seeds = stage.constant[0] != stage.erode
    if mask is not None and (connectivity := find_connectivity(stage, image.shape)):
        shape, steps, border_axes = connectivity
        result = np.empty(image.shape, bool)
        _cpu.propagate_seeds(
            mask, shape, steps, image, stage.erode, False, border_axes * has_border_seeds, result
        )
        return result
    # One full pass applies everything that the border contributes.
    result = _apply_stage(image, stage, 1, mask) if has_border_seeds else image.copy()
    if (order := choose_axis_order(result)) is None:
        _cpu.propagate_frontier(result, stage, result, mask, result.size)
        return result
    pixels = to_binary_image(result.transpose(order))
    mask = None if mask is None else to_binary_image(mask.transpose(order))
    stage = stage._replace(boxes=stage.get_spans(image.ndim)[:, order].tobytes())
    _cpu.propagate_frontier(pixels, stage, pixels, mask, pixels.size)
    result.transpose(order)[...] = pixels
    return result


def _iterate_monotone_stage(
    image: Array, stage: Stage, remaining: float, mask: Array | None
) -> Array:
    """Run full passes, and on the CPU switch to the frontier once that is cheaper."""
    xp, summary = get_namespace(image), _summarize_element(stage, image.ndim)
    if remaining > image.size:
        remaining = math.inf
        if xp is np and image.size:
            return _propagate_on_cpu(image, stage, mask)
    pass_cost = image.size * (
        _RUN_COST * max(summary.run_count, 3) + _MASK_COST * (mask is not None)
    )
    completed = 0
    while remaining:
        image, changed, count = _run_batch(image, stage, remaining, mask)
        remaining, completed = remaining - count, completed + count
        if not (frontier_size := int(xp.count_nonzero(changed))):
            break
        if xp is not np or not remaining:
            continue
        # The frontier may grow like the surface of a sphere, but visits each pixel only once.
        growth = min(1 + remaining / completed, image.size) ** min(image.ndim - 1, 2)
        max_size = max(frontier_size, min(frontier_size * growth, image.size / remaining))
        if max_size * summary.offset_count < pass_cost:
            _cpu.propagate_frontier(image, stage, changed, mask, int(remaining))
            break
    return image


def _iterate_general_stage(
    image: Array, stage: Stage, remaining: float, mask: Array | None
) -> Array:
    """Run full passes, and skip whole cycles, which Brent's method detects with one saved state."""
    xp = get_namespace(image)
    saved_state, cycle_length, cycle_limit = image, 0, 1
    while remaining:
        image, changed, count = _run_batch(image, stage, remaining, mask)
        remaining, cycle_length = remaining - count, cycle_length + count
        if not xp.count_nonzero(changed):
            break
        if xp.array_equal(image, saved_state):
            if remaining == math.inf:
                raise ValueError(
                    "iterations below 1 would never end: structure lacks its centre, and the "
                    "result does not converge"
                )
            remaining %= cycle_length
        elif cycle_length >= cycle_limit:
            saved_state, cycle_length, cycle_limit = image, 0, 2 * cycle_length
    return image


def _run_batch(
    image: Array, stage: Stage, remaining: float, mask: Array | None
) -> tuple[Array, Array, int]:
    """Run some iterations; return the image, the pixels that the last changed, and the count."""
    count = int(min(remaining, _ITERATIONS_PER_TEST)) if mask is None else 1
    previous = _apply_stage(image, stage, count - 1, None) if count > 1 else image
    image = _apply_stage(previous, stage, 1, mask)
    return image, image != previous, count


def iterate_stage(image: Array, stage: Stage, iterations: int, mask: Array | None) -> Array:
    """Return a new bool image; `iterations` below 1 means until nothing changes.

    `image` and `mask` are C-contiguous bool arrays with at least one axis.
    """
    if iterations == 1:
        return _apply_stage(image, stage, 1, mask)
    is_monotone = _summarize_element(stage, image.ndim).is_monotone
    run = _iterate_monotone_stage if is_monotone else _iterate_general_stage
    return run(image, stage, iterations if iterations > 0 else math.inf, mask)
