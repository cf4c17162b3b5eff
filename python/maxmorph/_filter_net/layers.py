"""The public `Layer`, and its conversion to the `LayerSpec` that the kernels take."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from maxmorph._arrays.validation import as_numeric_array
from maxmorph._maxout.kernels import (
    MAX_UNITS,
    LayerSpec,
    check_bias,
    check_weights,
    make_layer_spec,
)
from maxmorph._utils.typing import Array
from maxmorph._utils.validation import check_choice, check_int

KINDS = ("convex", "concave", "dilation", "erosion")
MORPHOLOGICAL_KINDS = ("dilation", "erosion")
MAX_LAYERS = 256


class Layer(NamedTuple):
    """One layer of a `FilterNet`: the maximum (convex) or minimum (concave) of K linear units.

    Parameters
    ----------
    kind : {"convex", "concave", "dilation", "erosion"}
        In a dilation or an erosion each unit is one pixel of the window, in row-major order.
    weights : ndarray
        Shape (K, h, w) for one channel, or (C_out, K, C_in, h, w). A dilation or an erosion has
        no weights, and an empty array of shape (0, h, w) gives its window.
    bias : ndarray
        Shape (K,) or (C_out, K), or (h * w,) for a dilation or an erosion. The values are for
        intensities from 0 to 1.
    """

    kind: str
    weights: Array
    bias: Array

    @property
    def is_morphological(self) -> bool:
        """Whether `kind` is "dilation" or "erosion"."""
        return self.kind in MORPHOLOGICAL_KINDS

    @property
    def structure(self) -> Array:
        """The heights of a dilation or an erosion, as `ndimage` takes them for an odd window."""
        if not self.is_morphological:
            raise AttributeError(f"a {self.kind} layer has no structure")
        heights = self.bias.reshape(self.weights.shape[1:])
        return heights[::-1, ::-1] if self.kind == "dilation" else -heights


def check_layers(layers: Sequence[Layer]) -> list[Layer]:
    """Return user-supplied layers with contiguous float32 arrays of consistent shapes."""
    check_int("the number of layers", len(layers), 1, MAX_LAYERS)
    checked = [_check_layer(*layer) for layer in layers]
    find_skips(checked)
    return checked


def _check_layer(kind: str, weights: Array, bias: Array) -> Layer:
    if check_choice("kind", kind, KINDS) not in MORPHOLOGICAL_KINDS:
        weights = check_weights(weights)
        return Layer(kind, weights, check_bias(bias, get_bias_shape(weights.shape)))
    shape = as_numeric_array("weights", weights).shape
    if len(shape) != 3 or shape[0] or not 0 < math.prod(shape[1:]) <= MAX_UNITS:
        raise ValueError(
            f"weights of a dilation or erosion must have a shape (0, h, w) with h * w from 1 to "
            f"{MAX_UNITS}, not {shape}"
        )
    return Layer(kind, np.empty(shape, np.float32), check_bias(bias, (math.prod(shape[1:]),)))


def get_bias_shape(weights_shape: tuple[int, ...]) -> tuple[int, ...]:
    return weights_shape[: 2 if len(weights_shape) == 5 else 1]


def get_channel_counts(layer: Layer) -> tuple[int, int]:
    """Return the numbers of input and output channels."""
    shape = np.shape(layer[1])  # a user may assign plain tuples
    return (shape[2], shape[0]) if len(shape) == 5 else (1, 1)


def find_skips(layers: Sequence[Layer]) -> list[bool]:
    """Return whether each layer also reads the image. Raise if the channels do not chain."""
    image_channels = previous = get_channel_counts(layers[0])[0]
    skips = []
    for index, layer in enumerate(layers):
        input_channels, output_channels = get_channel_counts(layer)
        if input_channels not in (previous, previous + image_channels):
            raise ValueError(
                f"layers[{index}] must have {previous} input channels, or "
                f"{previous + image_channels} with a skip from the image, not {input_channels}"
            )
        skips.append(input_channels > previous)
        previous = output_channels
    if previous != image_channels:
        raise ValueError(
            f"the last layer must have as many output channels as the first has input channels, "
            f"{image_channels}, not {previous}"
        )
    return skips


def make_layer_specs(
    layers: Sequence[Layer], *, keep_undamaged: bool, interpolate: bool
) -> tuple[LayerSpec, ...]:
    """Return views of checked layers.

    With `keep_undamaged`, known pixels are restored after the last layer and after every layer
    before it. A net that starts from zeros needs a whole closing between two restorations, so
    there it is every second layer.
    """
    period = 1 if interpolate else 2
    return tuple(
        make_layer_spec(
            None if layer.is_morphological else layer.weights,
            layer.bias,
            window=layer.weights.shape[1:] if layer.is_morphological else None,
            is_concave=layer.kind in ("concave", "erosion"),
            has_skip=has_skip,
            restores_known=keep_undamaged and (depth % period == 0 or depth == len(layers)),
        )
        for depth, (layer, has_skip) in enumerate(zip(layers, find_skips(layers), strict=True), 1)
    )


def compute_halo(layers: Sequence[Layer]) -> int:
    """Return the radius of the layers' receptive field."""
    return int(max(sum(layer.weights.shape[axis] // 2 for layer in layers) for axis in (-2, -1)))


def has_bias(layers: Sequence[Layer]) -> bool:
    return any(np.count_nonzero(layer.bias) for layer in layers)


def check_equivariant(layers: Sequence[Layer], mode: str) -> None:
    """Raise if a net with these layers cannot commute with a change of brightness and contrast."""
    if mode == "constant":
        raise ValueError("mode cannot be 'constant' in an equivariant net")
    if any(layer.is_morphological for layer in layers):
        raise ValueError("layers of an equivariant net must be 'convex' or 'concave'")
    if has_bias(layers):
        raise ValueError("bias must be zero in every layer of an equivariant net")


def project_to_unit_sum(layer: Layer) -> Layer:
    """Return the nearest layer in which the weights of each unit sum to 1."""
    rows = layer.weights.reshape(layer.bias.size, -1).astype(np.float64)
    rows += (1 - rows.sum(axis=1, keepdims=True)) / rows.shape[1]
    return layer._replace(weights=rows.astype(np.float32).reshape(layer.weights.shape))
