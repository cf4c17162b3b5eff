"""Derives an `InputSpec`, with the scale and offset of the features, from training images."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from maxmorph._arrays.data_range import (
    get_dtype_name,
    resolve_data_range,
    resolve_data_ranges,
)
from maxmorph._data.label_encoding import IGNORED
from maxmorph._feature_graph.input_image import MAX_CHANNELS, has_equal_channels, is_binary_image
from maxmorph._utils.errors import ArgumentError
from maxmorph._utils.typing import Array
from maxmorph._w_operator.input_spec import InputSpec, Limits
from maxmorph._w_operator.training.presets import SCALING_PRESET


def infer_input_spec(
    images: Sequence[Array], label_images: Sequence[Array], data_range: float | None
) -> InputSpec:
    """Describe (C, H, W) `images`. `label_images` hold class indices, or IGNORED."""
    counts = {len(image) for image in images} - {1}
    if len(counts) > 1 or max(counts, default=1) > MAX_CHANNELS:
        raise ArgumentError(
            "inputs",
            f"must be grey or have one channel count of at most {MAX_CHANNELS}, "
            f"not {sorted(counts)}",
        )
    if all(map(is_binary_image, images)):
        return InputSpec(1, is_binary=True)
    channel_count = 1 if counts <= {3} and all(map(has_equal_channels, images)) else max(counts)
    data_ranges = _resolve_ranges(images, data_range)
    if data_ranges is None:
        low, high = _add_headroom(
            *_merge_intervals(list(map(_estimate_limits, images, label_images)))
        )
        bound = max(-low, high)
        data_ranges = {get_dtype_name(image.dtype): bound for image in images}
        offset, scale = low / bound, (high - low) / bound
        spec = InputSpec(channel_count, False, data_ranges, offset, scale, has_learned_range=True)
    else:
        low, high = _estimate_relative_limits(images, label_images, data_ranges)
        spec = InputSpec(channel_count, False, data_ranges, low, high - low)
    try:
        for image in images:
            spec.resolve_limits(image, None)
    except ArgumentError:
        return replace(spec, checks_range=False)
    return spec


def _resolve_ranges(images: Sequence[Array], given: float | None) -> dict[str, float] | None:
    """Return `data_range` by dtype name, or None if no dtype's default range suits its images."""
    names = {get_dtype_name(image.dtype) for image in images}
    if given is not None:
        # Among several dtypes that all fit their ranges, `given` is meant for the widest.
        return resolve_data_ranges(sorted(images, key=lambda x: -x.itemsize), given, {})
    ranges, errors = {}, []
    for name in sorted(names):
        group = [image for image in images if get_dtype_name(image.dtype) == name]
        try:
            ranges[name] = resolve_data_range(group, None, None)
        except ArgumentError as error:
            errors.append(error)
    if errors and ranges:  # nothing relates the scale of one dtype to that of the other
        raise errors[0]
    return ranges or None


def _estimate_relative_limits(
    images: Sequence[Array], label_images: Sequence[Array], data_ranges: dict[str, float]
) -> Limits:
    """Return the limits as fractions of `data_range`: 0 and 1 if those resolve the data well."""
    if all(x.dtype == np.uint8 for x in images) and data_ranges["uint8"] == 255:
        return 0.0, 1.0
    low, high = _merge_intervals(
        [
            np.divide(_estimate_limits(image, labels), data_ranges[get_dtype_name(image.dtype)])
            for image, labels in zip(images, label_images, strict=True)
        ]
    )
    if low >= 0 and high <= 1 and high - low >= SCALING_PRESET.min_nominal_span:
        return 0.0, 1.0
    if all(image.dtype == np.int8 for image in images) and data_ranges["int8"] == 127:
        return -128 / 127, 1.0
    return _add_headroom(low, high)


def _estimate_limits(image: Array, labels: Array) -> Limits:
    """Return bounds of the values that matter, disregarding hot pixels and no-data values."""
    preset = SCALING_PRESET
    step = max(labels.size // preset.sample_count, 1) | 1
    values = image[:, *np.divmod(np.arange(0, labels.size, step), labels.shape[1])].astype(float)
    inner = values[(values > values.min()) & (values < values.max())]
    tails = [preset.image_tail, 1 - preset.image_tail]
    bounds = [np.quantile(inner if inner.size else values, tails)]
    # A rare class, such as bright spots, may lie entirely within the image's tails.
    for class_index in np.flatnonzero(np.bincount(labels.ravel())[:IGNORED]):
        pixels = np.flatnonzero(labels == class_index)
        pixels = pixels[:: max(len(pixels) // preset.sample_count, 1) | 1]
        values = image[:, *np.divmod(pixels, labels.shape[1])].astype(float)
        bounds.append(np.quantile(values, [preset.class_tail, 1 - preset.class_tail]))
    return _merge_intervals(bounds)


def _merge_intervals(intervals: Sequence[Limits | Array]) -> Limits:
    return float(min(x[0] for x in intervals)), float(max(x[1] for x in intervals))


def _add_headroom(low: float, high: float) -> Limits:
    span = high - low or abs(high) or 1.0
    margin = SCALING_PRESET.headroom * span
    # Ratio features need a true zero, which is kept unless it would cost too much resolution.
    keeps_zero = 0 <= low <= SCALING_PRESET.max_zero_distance * span
    return 0.0 if keeps_zero else low - margin, high + margin
