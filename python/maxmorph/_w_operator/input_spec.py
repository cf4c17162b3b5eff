"""The kind of image that an operator was fitted on, and the checks of new images against it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from maxmorph._arrays.axes import RGB_CHANNEL_COUNT, RGBA_CHANNEL_COUNT
from maxmorph._arrays.data_range import (
    get_data_range_from_dtype,
    get_dtype_name,
    is_signed_data,
    resolve_data_range,
)
from maxmorph._feature_graph.input_image import is_binary_image
from maxmorph._utils.errors import ArgumentError
from maxmorph._utils.typing import Array

type Limits = tuple[float, float]


@dataclass(frozen=True)
class InputSpec:
    """Features see ``(pixel / data_range - offset) / scale``, clipped to 0..1."""

    channel_count: int
    is_binary: bool = False
    data_ranges: dict[str, float] = field(default_factory=dict)  # by dtype name
    offset: float = 0.0
    scale: float = 1.0
    # The training data did not fit its dtype's range and none was given, so `data_ranges` holds a
    # bound of its values. Other images must then be in the same units, whatever their dtype.
    has_learned_range: bool = False
    # False if the checks of `resolve_limits` would reject a training image.
    checks_range: bool = True

    def get_limits(self, dtype: np.dtype[Any], data_range: float | None = None) -> Limits | None:
        """Return the pixel values that map to 0 and 255, or None for binary images."""
        if self.is_binary:
            return None
        return self._to_limits(data_range or self.data_ranges[get_dtype_name(dtype)])

    def _to_limits(self, data_range: float) -> Limits:
        return self.offset * data_range, (self.offset + self.scale) * data_range

    def check_image(self, batch: Array) -> Array:
        """Return `batch`, (..., C, H, W), without alpha, or raise if it is of another kind."""
        count = batch.shape[-3]
        takes_rgb = self.channel_count in (1, RGB_CHANNEL_COUNT)
        if takes_rgb and count in (RGB_CHANNEL_COUNT, RGBA_CHANNEL_COUNT):
            batch = batch[..., :RGB_CHANNEL_COUNT, :, :]
        elif count not in (1, self.channel_count):
            raise ArgumentError(
                "image", f"must have {self.channel_count} channels, as in training, not {count}"
            )
        if batch.dtype.kind == "f" and not np.isfinite(batch).all():
            raise ArgumentError("image", "must be finite, but holds NaN or infinity")
        if self.is_binary and not all(
            is_binary_image(batch[index]) for index in np.ndindex(batch.shape[:-3])
        ):
            raise ArgumentError(
                "image", "must be binary (zero and one other value), as in training; threshold it"
            )
        return batch

    def resolve_limits(
        self, batch: Array, data_range: float | None, is_chunk: bool = False
    ) -> Limits | None:
        """Return `get_limits` for `batch`, after checking its values against them."""
        if self.is_binary:
            return None
        stored = self._get_stored_range(batch.dtype, data_range)
        if stored and not self.checks_range:
            return self._to_limits(data_range or stored)
        is_unsigned = self.offset > -self.scale / 4
        if is_unsigned and not is_chunk and is_signed_data(batch):
            raise ArgumentError("image", "has many negative pixels, unlike the training images")
        try:
            limits = self._to_limits(resolve_data_range([batch], data_range, stored))
        except ArgumentError:
            if not (stored and self.has_learned_range):
                raise
            raise _make_scale_error(batch, self._to_limits(stored)) from None
        # Narrow limits can miss an image that suits `data_range`. A chunk may just be blank.
        is_narrow, (low, high) = self.scale < 1 / 2 or self.offset > 0, limits
        is_checked = is_narrow and batch.size and (self.has_learned_range or not is_chunk)
        if is_checked and (batch.max() < 2 * low - high or batch.min() > 2 * high - low):
            raise _make_scale_error(batch, limits)
        return limits

    def resolve_lazy_range(self, dtype: np.dtype[Any], data_range: float | None) -> float | None:
        """Return the `data_range` for all chunks of an image, without reading its pixels."""
        if self.is_binary:
            return None
        stored = self._get_stored_range(dtype, data_range)
        return data_range or stored or get_data_range_from_dtype(dtype, None)

    def _get_stored_range(self, dtype: np.dtype[Any], given: float | None) -> float | None:
        if not self.has_learned_range:
            return self.data_ranges.get(get_dtype_name(dtype))
        bound = max(self.data_ranges.values())
        low, high = self._to_limits(bound)
        advice = (
            f"the operator was fitted without data_range, on values from {low:g} to {high:g}. "
            "Pass images in those units, or fit it with data_range"
        )
        if given not in (None, bound):
            raise ArgumentError("data_range", f"cannot be applied: {advice}")
        if dtype.itemsize == 1 and bound > 2 * 255:
            raise ArgumentError("image", f"cannot be {dtype}: {advice}")
        return bound


def _make_scale_error(batch: Array, limits: Limits) -> ArgumentError:
    return ArgumentError(
        "image",
        f"has values from {batch.min():g} to {batch.max():g}, but the operator was fitted on "
        f"values from {limits[0]:g} to {limits[1]:g}; convert it to that scale",
    )
