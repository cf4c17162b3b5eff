"""The steps of the restoration pipeline that precede the layers, for all back ends.

A back end calls `prepare_input`, runs the layers, calls `gate_output` if the plan has a `gate` and
the caller gave no mask, and copies the `unchanged` pixels from the image.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from maxmorph._filter_net import interpolation, offset_regions, residual_gating
from maxmorph._filter_net.plan import InferencePlan
from maxmorph._filter_net.plane_ops import PlaneOps


class PreparedInput(NamedTuple):
    # The input of the first layer.
    values: Any
    # A layer with `restores_known` copies `values` outside this mask. None without such a layer.
    missing: Any = None
    # The pixels at which the result is the image itself, or None.
    unchanged: Any = None


def prepare_input(
    plan: InferencePlan,
    planes: Any,
    ops: PlaneOps,
    *,
    detect_damage: Callable[[Any], Any],
    estimator: interpolation.HoleEstimator,
    missing: Any = None,
    masked: Any = None,
) -> PreparedInput:
    """Get the mask and initialise the missing pixels.

    `missing` is the caller's mask, which replaces the detection; `masked` is a masked array's.
    """
    declared = find_declared_missing(plan, planes, ops, missing, masked)
    if missing is None and plan.detector is None:
        values, unchanged = planes, declared
        if declared is not None:
            # Invalid pixels stay as they are, and only get values so that they do not spread.
            known = ops.to_float(ops.zero_masked(planes, declared))
            values = interpolation.extrapolate(known, declared, plan.layer_halo, ops)
        if plan.gate is not None:
            values = residual_gating.limit_outliers(ops.to_float(values), ops)
            unchanged = unite_masks(declared, ~detect_damage(planes))
        return PreparedInput(values, None, unchanged)

    # Only `declared` can have large holes.
    mask = declared if missing is not None else unite_masks(detect_damage(planes), declared)
    values = ops.zero_masked(planes, mask)
    if plan.interpolates:
        known = ops.to_float(values)
        values = interpolation.interpolate(
            known, mask, ops, None if declared is None else estimator
        )
    elif plan.detector is not None and declared is not None:
        # The layers cannot reach the middle of a wide hole of zeros.
        holes = interpolation.find_medium_holes(declared, ops)
        if missing is not None and not plan.has_bias:
            holes = unite_masks(holes, offset_regions.find_offset_regions(values, mask, ops))
        if not ops.is_empty(holes):
            known = ops.to_float(values)
            values = ops.where(holes, interpolation.interpolate(known, mask, ops, estimator), known)
            return PreparedInput(values, mask & ~holes, ~mask)
    return PreparedInput(values, None if plan.detector is None else mask, ~mask)


def gate_output(
    planes: Any, prepared: PreparedInput, output: Any, ops: PlaneOps
) -> tuple[Any, Any]:
    """Return the float32 result of a plan with a `gate`, and the new `unchanged` mask."""
    result = residual_gating.gate_corrections(prepared.values, output, ops)
    return result, prepared.unchanged | (result == ops.to_float(planes))


def find_declared_missing(
    plan: InferencePlan, planes: Any, ops: PlaneOps, missing: Any, masked: Any
) -> Any:
    """Return the pixels that are missing without any detection, or None if there are none."""
    declared = unite_masks(missing, masked)
    if declared is None and not plan.fills_invalid_pixels:
        return None
    return unite_masks(declared, ops.find_non_finite(planes))


def unite_masks(first: Any, second: Any) -> Any:
    """Return the union of two masks, where None is the empty mask."""
    if first is None or second is None:
        return second if first is None else first
    return first | second
