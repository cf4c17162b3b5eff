"""Inference on NumPy and CuPy arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from maxmorph._arrays.axes import RGB_CHANNEL_COUNT, get_channel_axis, has_alpha, to_channels_first
from maxmorph._arrays.data_range import get_dtype_name, resolve_data_range
from maxmorph._arrays.dtypes import get_kernel_dtype, get_native_dtype
from maxmorph._arrays.validation import as_image, broadcast_mask, get_output
from maxmorph._backend.device import CPU, Device
from maxmorph._backend.dispatch import is_masked_array
from maxmorph._backend.registry import get_array_device
from maxmorph._filter_net.array_ops import ArrayOps
from maxmorph._filter_net.inpainting import PreparedInput, unite_masks
from maxmorph._filter_net.plan import InferencePlan, resolve_channel_axis
from maxmorph._filter_net.plane_inference import prepare_planes, write_result
from maxmorph._filter_net.tiled_inference import filter_tiles, should_use_tiles
from maxmorph._maxout.kernels import run_forward
from maxmorph._utils.typing import Array, ChannelAxis
from maxmorph._utils.validation import check_data_range_argument

_ALPHA = np.s_[..., RGB_CHANNEL_COUNT]


def filter_array(
    plan: InferencePlan,
    image: Any,
    *,
    out: Array | None = None,
    missing: ArrayLike | None = None,
    data_range: float | None = None,
    channel_axis: ChannelAxis = "auto",
) -> Any:
    """Implement `FilterNet.__call__` for a NumPy, masked or CuPy array."""
    masked = np.ma.getmaskarray(image) if is_masked_array(image) else None
    result: Any = filter_image(
        plan,
        image,
        out=out,
        missing=missing,
        masked=masked,
        data_range=data_range,
        channel_axis=channel_axis,
    )
    if masked is None:
        return result
    if missing is not None or plan.detector is not None:  # inpainting fills the masked pixels
        layout = _get_channel_layout(plan, masked, channel_axis)
        masked = masked & find_unfilled_planes(masked, *layout)
    if out is None:
        return np.ma.array(result, mask=masked.copy(), fill_value=image.fill_value)
    if is_masked_array(result):
        result.mask = masked
    return result


def find_unfilled_planes(masked: Any, axis: int | None, skips_alpha: bool) -> Any:
    """Return a mask, which broadcasts to the image, of alpha and of entirely masked planes."""
    plane_axes = [index for index in range(masked.ndim) if index != axis][-2:]
    is_empty = masked.all(axis=tuple(plane_axes), keepdims=True)
    return (
        is_empty | (np.arange(masked.shape[-1]) == RGB_CHANNEL_COUNT) if skips_alpha else is_empty
    )


def _get_channel_layout(
    plan: InferencePlan, image: Array, channel_axis: ChannelAxis
) -> tuple[int | None, bool]:
    """Return the index of the channel axis, and whether the last channel is alpha."""
    if image.ndim == 2 and channel_axis == "auto":
        return None, False
    channel_axis = resolve_channel_axis(image, channel_axis, plan.layers[0].input_channels)
    return get_channel_axis(image, channel_axis), has_alpha(image, channel_axis)


def view_planes(array: Array, axis: int | None, skips_alpha: bool) -> Array:
    """View an image, or a mask from `broadcast_mask`, as (..., C, H, W) without alpha."""
    return to_channels_first(array[..., :RGB_CHANNEL_COUNT] if skips_alpha else array, axis)


def filter_image(
    plan: InferencePlan,
    image: ArrayLike,
    *,
    data_range: float | None,
    channel_axis: ChannelAxis,
    out: Array | None = None,
    missing: ArrayLike | None = None,
    masked: Array | None = None,
    estimate: Array | None = None,
    is_chunk: bool = False,
) -> Array:
    """Run the pipeline. `masked` and a chunk's `estimate` of large holes have the image's shape."""
    image = as_image("image", image)
    axis, skips_alpha = _get_channel_layout(plan, image, channel_axis)
    device, dtype = get_array_device(image), get_native_dtype(image.dtype)
    with device.activate():
        result = get_output(out, image, dtype)
        # The kernel writes the data of a masked `out`, and not its mask.
        target = view_planes(np.asarray(result) if device is CPU else result, axis, skips_alpha)
        planes = view_planes(image, axis, skips_alpha)
        if missing is not None:
            missing = broadcast_mask("missing", missing, image, axis)
            missing = view_planes(missing, axis, skips_alpha)
        if masked is not None:
            masked = view_planes(masked, axis, skips_alpha)
        data_range = get_call_data_range(plan, device, planes, data_range, missing, masked)
        layers = plan.get_device_layers(device, planes.shape[-3], dtype, data_range)
        if not image.size:
            return result
        # `out` may overlap the image.
        alpha = image[_ALPHA].copy() if skips_alpha else None
        has_mask = missing is not None or masked is not None
        if not (has_mask or plan.fills_invalid_pixels):
            if out is None and image.dtype == get_kernel_dtype(dtype):
                run_forward(device, planes, layers, plan.mode, 0, target)
            else:
                write_result(device, layers, plan.mode, planes, PreparedInput(planes), target)
        elif not has_mask and not is_chunk and should_use_tiles(plan, device, planes, target):
            filter_tiles(plan, layers, planes, target, data_range)
        else:
            estimate = None if estimate is None else view_planes(estimate, axis, skips_alpha)
            arguments = data_range, missing, masked, estimate, is_chunk
            prepared = prepare_planes(plan, device, planes, *arguments)
            is_gated = plan.gate is not None and missing is None
            write_result(device, layers, plan.mode, planes, prepared, target, is_gated)
        if alpha is not None:
            result[_ALPHA] = alpha
    return result


def get_call_data_range(
    plan: InferencePlan,
    device: Device,
    planes: Array,
    given: float | None,
    missing: Any = None,
    masked: Any = None,
) -> float:
    """Return `data_range`, checked against the known pixels where that is possible."""
    given, detects_damage = check_data_range_argument(given), missing is None
    if not plan.needs_data_range(detects_damage=detects_damage):
        return 1.0
    # The check synchronises a GPU's stream.
    if device is not CPU and (given or device.xp.cuda.get_current_stream().is_capturing()):
        return plan.get_unchecked_data_range(planes.dtype, given, detects_damage=detects_damage)
    if (mask := unite_masks(missing, masked)) is not None:
        planes = ArrayOps(device, plan.mode).zero_masked(planes, mask)
    return resolve_data_range([planes], given, plan.data_ranges.get(get_dtype_name(planes.dtype)))
