"""The fitted state of a `Restorer`, and its application to arrays."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from maxmorph._arrays.axes import get_channel_axis, has_alpha, split_alpha, to_channels_first
from maxmorph._arrays.data_range import (
    get_data_range_from_dtype,
    get_dtype_name,
    resolve_data_range,
)
from maxmorph._arrays.dtypes import get_native_dtype, saturate_cast
from maxmorph._arrays.namespace import get_gpu_index
from maxmorph._arrays.validation import as_image, get_output
from maxmorph._backend import dask_interop
from maxmorph._backend.dispatch import dispatch
from maxmorph._backend.registry import get_array_device
from maxmorph._filter_net.model import FilterNet
from maxmorph._restorer.detector import OverlayDetector
from maxmorph._utils.errors import ArgumentError, ArgumentTypeError
from maxmorph._utils.typing import Array, ChannelAxis
from maxmorph._utils.validation import check_data_range_argument


@dataclass(frozen=True, eq=False)
class Method:
    """The identity, a net, or a detector whose mask the net inpaints."""

    name: str
    net: FilterNet | None = None
    detector: OverlayDetector | None = None


IDENTITY = Method("identity")


@dataclass(frozen=True, eq=False)
class FittedState:
    method: Method
    # 3 for RGB. With 1, each channel of an image is restored on its own.
    channel_count: int
    data_ranges: Mapping[str, float]
    is_self_supervised: bool = False
    # The validation PSNR of each candidate, by name.
    scores: Mapping[str, float] = field(default_factory=dict)


def restore_image(
    state: FittedState, image: Any, out: Any, data_range: float | None, channel_axis: ChannelAxis
) -> Any:
    data_range, method = check_data_range_argument(data_range), state.method
    if method.net is not None and method.detector is None:
        return method.net(image, out=out, data_range=data_range, channel_axis=channel_axis)
    return dispatch(
        partial(_restore_array, state),
        image,
        {"out": out, "data_range": data_range, "channel_axis": channel_axis},
        map_dask=partial(_restore_chunks, state),
        keeps_dtype=True,
    )


def _restore_array(
    state: FittedState, image: Any, out: Any, data_range: float | None, channel_axis: ChannelAxis
) -> Array:
    restored = image = as_image("image", image)
    if (net := state.method.net) is not None:
        stored = state.data_ranges.get(get_dtype_name(image.dtype))
        colour = split_alpha(image, channel_axis)[0]
        data_range = resolve_data_range([colour], data_range, stored)
        weights = _compute_weights(state, data_range, image, channel_axis)
        inpainted = net(image, missing=weights > 0, channel_axis=channel_axis)
        restored = blend_images(image, inpainted, weights)
    with get_array_device(image).activate():
        result = get_output(out, image, get_native_dtype(image.dtype))
        result[...] = restored
    return result


def _restore_chunks(
    state: FittedState, image: Any, out: Any, data_range: float | None, channel_axis: ChannelAxis
) -> Any:
    dask_interop.check_no_out(out)
    net, detector = state.method.net, state.method.detector
    if net is None or detector is None:
        return image.copy()
    stored = state.data_ranges.get(get_dtype_name(image.dtype))
    data_range = data_range or get_data_range_from_dtype(image.dtype, stored)
    is_rgba = has_alpha(dask_interop.make_placeholder("image", image), channel_axis)
    weights = dask_interop.map_chunks(
        partial(_compute_chunk_weights, state, data_range, is_rgba),
        image,
        detector.operator.halo,
        channel_axis,
        per_channel=True,
    )
    # The net gets the whole lazy mask, since it fills wide holes from a pyramid across chunks.
    inpainted = net(image, missing=weights > 0, channel_axis=channel_axis)
    return image.map_blocks(blend_images, inpainted, weights, dtype=inpainted.dtype)


def _compute_chunk_weights(
    state: FittedState, data_range: float, is_rgba: bool, image: Array, channel_axis: ChannelAxis
) -> Array:
    return _compute_weights(state, data_range, image, "auto" if is_rgba else channel_axis)


def _compute_weights(
    state: FittedState, data_range: float, image: Array, channel_axis: ChannelAxis
) -> Array:
    """Return the weight of the inpainted value for each sample: 0 in alpha, and 1 for NaN."""
    detector = state.method.detector
    assert detector is not None
    if get_gpu_index(image) is not None:
        raise ArgumentTypeError(
            "image", "must be on the CPU, because this restorer detects damage with decision trees"
        )
    axis, weights = get_channel_axis(image, channel_axis), np.zeros(image.shape, np.float32)
    planes, weight_planes = (
        to_channels_first(split_alpha(array, channel_axis)[0], axis) for array in (image, weights)
    )
    if state.channel_count not in (1, planes.shape[-3]):
        raise ArgumentError(
            "image",
            f"must have the {state.channel_count} channels of the training images, "
            f"not {planes.shape[-3]}",
        )
    if planes.size:
        scaled = planes.astype(np.result_type(planes.dtype, np.float32)) / data_range
        weight_planes[...] = detector.compute_blend_weights(detector.compute_probability(scaled))
        weight_planes[~np.isfinite(scaled)] = 1
    return weights


def blend_images(image: Array, inpainted: Array, weights: Array) -> Array:
    """Interpolate from `image` to `inpainted`, which equals it wherever `weights` is 0."""
    is_partial, blended = (weights > 0) & (weights < 1), inpainted.copy()
    original = image[is_partial].astype(np.float64)
    values = original + weights[is_partial] * (inpainted[is_partial] - original)
    is_float = blended.dtype.kind == "f"
    blended[is_partial] = saturate_cast(values if is_float else np.rint(values), blended.dtype)
    return blended
