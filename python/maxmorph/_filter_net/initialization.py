"""The initial layers of a `FilterNet`."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from maxmorph._filter_net.layers import MORPHOLOGICAL_KINDS, Layer, project_to_unit_sum
from maxmorph._io.model_archive import MAX_PARAMETERS
from maxmorph._maxout.kernels import MAX_WINDOW
from maxmorph._utils.typing import Array
from maxmorph._utils.validation import check_int

# The standard deviation of the noise that separates duplicate units of a flat square.
_DUPLICATE_NOISE = 1e-4
# The norm of the noise on each unit of a channel that starts as a copy of an input channel.
_IDENTITY_NOISE = 0.02
# The same for the further channels of an equivariant net. These must pass on the local mean in any
# case, and as copies they train several times faster than from Gaussian weights.
_HIDDEN_NOISE = 0.1


def check_window(window: int | tuple[int, int]) -> tuple[int, int]:
    sides = window if isinstance(window, list | tuple) else (window, window)
    if len(sides) != 2:
        raise ValueError(f"window must be a size or a pair (height, width), not {window!r}")
    height, width = (check_int("window", side, 1, MAX_WINDOW) for side in sides)
    return height, width


def make_initial_layers(
    kinds: Sequence[str],
    window: tuple[int, int],
    unit_count: int,
    initial_sizes: Sequence[int | None],
    *,
    channels: int,
    input_channels: int,
    skip: bool,
    equivariant: bool,
) -> list[Layer]:
    hidden_count = len(kinds) - 1
    inputs = [input_channels] + [channels + skip * input_channels] * hidden_count
    outputs = [channels] * hidden_count + [input_channels]
    shapes = [
        (c_out, unit_count, c_in, *window) for c_in, c_out in zip(inputs, outputs, strict=True)
    ]
    if sum(math.prod(shape) + math.prod(shape[:2]) for shape in shapes) > MAX_PARAMETERS:
        raise ValueError(
            f"layers, window, units and channels must give at most {MAX_PARAMETERS} parameters"
        )
    is_multichannel = max(inputs) > 1
    if is_multichannel and not set(kinds).isdisjoint(MORPHOLOGICAL_KINDS):
        raise ValueError("layers must be 'convex' or 'concave' with several channels or a skip")

    layers = []
    for depth, (kind, shape, size) in enumerate(zip(kinds, shapes, initial_sizes, strict=True)):
        is_identity = math.prod(shape) == 1 and not is_multichannel
        if kind in MORPHOLOGICAL_KINDS or is_identity or not (is_multichannel or equivariant):
            layers.append(make_flat_layer(kind, window, unit_count, depth, size))
            continue
        # With fewer hidden channels than the image has, the others pass through the skip.
        sources = list(range(min(shape[0], shape[2], channels if depth else input_channels)))
        if depth and skip:
            sources += range(channels + len(sources), channels + shape[0])
        weights = _make_multichannel_weights(shape, depth, 1 if size is None else size, sources)
        for channel in range(len(sources), shape[0]) if equivariant else ():
            weights[channel] *= _HIDDEN_NOISE
            weights[channel, :, channel % shape[2], window[0] // 2, window[1] // 2] += 1
        layer = Layer(kind, weights, np.zeros(shape[:2], np.float32))
        if not is_multichannel:
            layer = Layer(kind, weights[0, :, 0], layer.bias[0])
        layers.append(project_to_unit_sum(layer) if equivariant else layer)
    return layers


def _get_radius(window: tuple[int, int], unit_count: int, size: int | None) -> int:
    """Return the radius of the flat square of side `size`, or of the largest that fits."""
    max_radius = (min(math.isqrt(unit_count), *window) - 1) // 2
    if size is None:
        return max_radius
    if check_int("start", size, 1, 2 * max_radius + 1) % 2 == 0:
        raise ValueError(f"start must be odd, not {size}")
    return size // 2


def _make_flat_square(window: tuple[int, int], unit_count: int, radius: int) -> Array:
    """Return (K, h, w) weights that select the pixels of a centred square, cyclically."""
    (height, width), side = window, 2 * radius + 1
    row, column = np.divmod(np.arange(unit_count) % side**2, side)
    weights = np.zeros((unit_count, height, width), np.float32)
    weights[np.arange(unit_count), height // 2 - radius + row, width // 2 - radius + column] = 1
    return weights


def make_flat_layer(
    kind: str, window: tuple[int, int], unit_count: int, depth: int, size: int | None
) -> Layer:
    """Return a flat dilation or erosion by a square of side `size`.

    The default is the largest square that fits, but the identity for a maxout layer after the first
    two. A second closing would be idempotent too, but is much harder to train from.
    """
    radius = _get_radius(window, unit_count, size)
    if kind in MORPHOLOGICAL_KINDS:
        fills_window = math.prod(window) <= unit_count and size is None
        element = window if fills_window else 2 * (2 * radius + 1,)
        return Layer(kind, np.zeros((0, *element), np.float32), np.zeros(math.prod(element), "f4"))
    radius = 0 if depth > 1 and size is None else radius
    weights = _make_flat_square(window, unit_count, radius)
    duplicates = weights[(2 * radius + 1) ** 2 :]
    if duplicates.size:  # loading a model needs no numpy.random, which takes 10 ms to import
        rng = np.random.default_rng(depth)
        duplicates += sample_zero_mean_noise(rng, duplicates.shape, _DUPLICATE_NOISE)
    return Layer(kind, weights, np.zeros(unit_count, np.float32))


def _make_multichannel_weights(
    shape: tuple[int, ...], depth: int, size: int, sources: Sequence[int]
) -> Array:
    """Return weights whose first outputs copy the input channels `sources`; others are Gaussian."""
    output_channels, unit_count, input_channels, height, width = shape
    rng, window = np.random.default_rng(depth), (height, width)
    noise_shape = (output_channels * unit_count, input_channels * height, width)
    noise = sample_zero_mean_noise(rng, noise_shape, math.prod(shape[2:]) ** -0.5)
    weights = noise.reshape(shape)
    square = _make_flat_square(window, unit_count, _get_radius(window, unit_count, size))
    for channel, source in enumerate(sources):
        weights[channel] *= _IDENTITY_NOISE
        weights[channel, :, source] += square
    return weights


def sample_zero_mean_noise(rng: np.random.Generator, shape: tuple[int, ...], scale: float) -> Array:
    """Return noise with zero mean over the last two axes, which preserves a unit's DC gain."""
    noise: Array = scale * rng.standard_normal(shape, dtype=np.float32)
    noise -= noise.mean(axis=(-2, -1), keepdims=True)
    return noise
