"""The two halves of the pipeline on NumPy or CuPy planes of shape (..., C, H, W)."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from maxmorph._arrays.dtypes import get_native_dtype, saturate_cast
from maxmorph._arrays.namespace import may_share_memory
from maxmorph._arrays.validation import run_into_output
from maxmorph._backend.device import Device
from maxmorph._filter_net.array_ops import ArrayOps
from maxmorph._filter_net.inpainting import PreparedInput, gate_output, prepare_input
from maxmorph._filter_net.interpolation import estimate_large_holes
from maxmorph._filter_net.plan import InferencePlan
from maxmorph._maxout.kernels import LayerSpec, run_forward
from maxmorph._utils.typing import Array


def prepare_planes(
    plan: InferencePlan,
    device: Device,
    planes: Array,
    data_range: float,
    missing: Any = None,
    masked: Array | None = None,
    estimate: Array | None = None,
    is_chunk: bool = False,
) -> PreparedInput:
    """Run `prepare_input` on planes of shape (..., C, H, W)."""
    ops, detector = ArrayOps(device, plan.mode), plan.active_detector

    def detect_damage(planes: Array) -> Any:
        assert detector is not None
        planes = planes if masked is None else ops.zero_masked(planes, masked)
        if not is_chunk:  # a chunk is not representative of the image
            detector.check_image(planes)

        def compute_mask(band: Array) -> Any:
            # Operations that mix interleaved and planar channels are several times slower.
            return detector.compute_mask(device.xp.ascontiguousarray(band), data_range, ops)

        mask = ops.map_bands(compute_mask, detector.halo, planes)
        return mask if is_chunk else detector.exclude_bilevel_images(mask, planes, ops)

    def get_estimate(known: Array, mask: Array) -> Any:
        return estimate

    return prepare_input(
        plan,
        planes,
        ops,
        detect_damage=detect_damage,
        estimator=partial(estimate_large_holes, ops=ops) if estimate is None else get_estimate,
        missing=missing,
        masked=masked,
    )


def write_result(
    device: Device,
    layers: Sequence[LayerSpec],
    mode: str,
    planes: Array,
    prepared: PreparedInput,
    target: Array,
    is_gated: bool = False,
) -> None:
    """Run the layers into `target`, which may overlap `planes`, and copy the unchanged pixels."""
    (values, missing, unchanged), xp = prepared, device.xp
    dtype = get_native_dtype(planes.dtype)
    if missing is not None:
        if missing.shape != planes.shape:
            missing = xp.broadcast_to(missing, planes.shape)
        if np.can_cast(dtype, np.float32):  # the kernel restores known pixels through float32
            unchanged = None
    if unchanged is not None and may_share_memory(planes, target):
        planes = planes.copy()

    def run_layers(source: Array, output: Array) -> None:
        run_forward(device, source, layers, mode, 0, output, missing=missing)

    if is_gated:
        run_layers(values, output := xp.empty(planes.shape, np.float32))
        output, unchanged = gate_output(planes, prepared, output, ArrayOps(device, mode))
        target[...] = saturate_cast(output if dtype.kind == "f" else xp.rint(output), dtype)
    else:
        run_into_output(target, values, dtype, run_layers)
    if unchanged is not None:
        xp.copyto(target, planes, where=unchanged)
