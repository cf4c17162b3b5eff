"""The channel axis, and the only rule for whether a channel is alpha."""

import numpy as np

from maxmorph._arrays.namespace import get_namespace
from maxmorph._utils.errors import ArgumentError
from maxmorph._utils.typing import Array, ChannelAxis
from maxmorph._utils.validation import check_int

RGB_CHANNEL_COUNT, RGBA_CHANNEL_COUNT = 3, 4


def get_channel_axis(image: Array, channel_axis: ChannelAxis) -> int | None:
    """Return the non-negative index of the channel axis of `image`, or None if it has none."""
    if channel_axis is None:
        return None
    if isinstance(channel_axis, str) and channel_axis == "auto":
        return image.ndim - 1 if image.ndim > 2 and image.shape[-1] in (1, 3, 4) else None
    if image.ndim < 3:
        raise ArgumentError("channel_axis", f"needs at least 3 dimensions, not shape {image.shape}")
    return check_int("channel_axis", channel_axis, -image.ndim, image.ndim - 1) % image.ndim


def has_alpha(image: Array, channel_axis: ChannelAxis, input_channels: int | None = None) -> bool:
    """Return whether the last channel of `image` is alpha.

    It is the fourth of four if `channel_axis` is "auto", unless the model takes four
    `input_channels`.
    """
    return (
        image.ndim > 2
        and image.shape[-1] == RGBA_CHANNEL_COUNT != input_channels
        and channel_axis == "auto"
    )


def split_alpha(
    image: Array, channel_axis: ChannelAxis, input_channels: int | None = None
) -> tuple[Array, Array | None]:
    """Return views of the colour channels and of the alpha channel (or None); see `has_alpha`."""
    if not has_alpha(image, channel_axis, input_channels):
        return image, None
    return image[..., :RGB_CHANNEL_COUNT], image[..., RGB_CHANNEL_COUNT]


def to_planes(array: Array, axis: int | None) -> Array:
    """Return a view of shape (..., C, H, W), or `array` itself if the channel `axis` is None."""
    if axis is None:
        return array
    if (xp := get_namespace(array)) is not np:
        planes: Array = xp.moveaxis(array, axis, -3)
        return planes
    order = list(range(array.ndim))  # `numpy.moveaxis` takes four times as long
    moved = order.pop(axis)
    return array.transpose(*order[:-2], moved, *order[-2:])


def from_planes(planes: Array, axis: int | None) -> Array:
    """Invert `to_planes`."""
    return planes if axis is None else get_namespace(planes).moveaxis(planes, -3, axis)


def to_channels_first(image: Array, axis: int | None) -> Array:
    """Return a view of shape (..., C, H, W), with C = 1 if the channel `axis` is None."""
    return image[..., None, :, :] if axis is None else to_planes(image, axis)
