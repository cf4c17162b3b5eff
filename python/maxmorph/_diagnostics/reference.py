"""Slow float64 reference implementations of the kernels, for the tests and `maxmorph info`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from maxmorph._maxout.kernels import LayerSpec
from maxmorph._utils.typing import Array

PAD_MODES: dict[str, Any] = {
    "reflect": "symmetric",
    "mirror": "reflect",
    "nearest": "edge",
    "wrap": "wrap",
    "constant": "constant",
}


def _pad_image(image: Array, window: tuple[int, ...], mode: str, cval: float) -> Array:
    margins = [(0, 0)] * (image.ndim - 2) + [(n // 2, (n - 1) // 2) for n in window]
    options = {"constant_values": cval} if mode == "constant" else {}
    padded: Array = np.pad(image, margins, PAD_MODES[mode], **options)
    return padded


def compute_responses(
    image: Array, weights: Array, bias: Array, mode: str = "reflect", cval: float = 0.0
) -> Array:
    """Return the response of every unit, on a new last axis.

    Weights (K, h, w) map an image (..., H, W) to (..., H, W, K), and weights (C_out, K, C_in, h, w)
    map an image (..., C_in, H, W) to (..., C_out, H, W, K).
    """
    image = np.asarray(image, np.float64)
    if weights.ndim == 3:
        arguments = image[..., None, :, :], weights[None, :, None], np.asarray(bias)[None]
        return compute_responses(*arguments, mode, cval)[..., 0, :, :, :]
    window = weights.shape[3:]
    windows = sliding_window_view(_pad_image(image, window, mode, cval), window, (-2, -1))
    with np.errstate(invalid="ignore"):
        # Row by row, since tensordot copies its windows.
        rows = [
            np.tensordot(row, weights, ([-4, -2, -1], [2, 3, 4]))
            for row in np.moveaxis(windows, -4, 0)
        ]
        responses: Array = np.moveaxis(np.stack(rows, -4) + bias, -2, -4)
    return responses


def _compute_pixel_responses(image: Array, layer: LayerSpec, mode: str, cval: float) -> Array:
    """Return the responses of a morphological layer, in which an infinite height masks a pixel."""
    padded = _pad_image(image, layer.window, mode, cval)
    pixels = sliding_window_view(padded, layer.window, (-2, -1)).reshape(*image.shape, -1)
    is_excluded = layer.bias[0] == (np.inf if layer.is_concave else -np.inf)
    responses: Array = np.where(is_excluded, 0, pixels) + layer.bias[0]
    return responses


def compute_layers(
    image: Array,
    layers: Sequence[LayerSpec],
    mode: str = "reflect",
    cval: float = 0.0,
    missing: Array | None = None,
) -> Array:
    """Return what `run_forward` computes for an image (..., C, H, W) and layers on the host."""
    values = image = np.asarray(image, np.float64)
    missing = image == 0 if missing is None else missing
    for layer in layers:
        if layer.has_skip:
            values = np.concatenate([values, image], -3)
        if layer.weights is None:
            responses = _compute_pixel_responses(values, layer, mode, cval)
        else:
            responses = compute_responses(values, layer.weights, layer.bias, mode, cval)
        values = responses.min(-1) if layer.is_concave else responses.max(-1)
        if layer.restores_known:
            shared = np.s_[..., : min(image.shape[-3], layer.output_channels), :, :]
            values[shared] = np.where(missing[shared], values[shared], image[shared])
    return values


def compute_local_maximum(image: Array, footprint: Array, heights: Array | float = 0) -> Array:
    """Return the largest sum of pixel and height under a footprint, in "reflect" mode."""
    padded = np.pad(image, [(n // 2, (n - 1) // 2) for n in footprint.shape], "symmetric")
    neighbours = sliding_window_view(padded, footprint.shape)[..., footprint]
    maximum: Array = (neighbours + heights).max(-1)
    return maximum


def compute_gradients(
    gradient: Array, image: Array, weights: Array, index: Array, mode: str, cval: float = 0.0
) -> tuple[Array, Array, Array]:
    """Return the gradients of the weights, the bias and the image; see `compute_responses`."""
    if weights.ndim == 3:
        gradient, image, index = (x[..., None, :, :] for x in (gradient, image, index))
        results = compute_gradients(gradient, image, weights[None, :, None], index, mode, cval)
        return results[0][0, :, 0], results[1][0], results[2][..., 0, :, :]
    output_channels, unit_count, input_channels, *window = weights.shape
    total_units, (height, width) = output_channels * unit_count, image.shape[-2:]
    units = index.astype(np.intp) + unit_count * np.arange(output_channels)[:, None, None]
    gradient, flat_weights = gradient.astype(np.float64), weights.reshape(-1, *weights.shape[2:])
    padded = _pad_image(image.astype(np.float64), tuple(window), mode, cval)
    # The flat index of the pixel that supplies each padded pixel; image.size for the constant.
    sources = _pad_image(
        np.arange(image.size).reshape(image.shape), tuple(window), mode, image.size
    )
    weight_gradient, image_gradient = np.zeros(flat_weights.shape), np.zeros(image.size + 1)
    for channel, y, x in np.ndindex(input_channels, *window):
        shifted = np.s_[..., channel : channel + 1, y : y + height, x : x + width]
        products = (gradient * padded[shifted]).ravel()
        weight_gradient[:, channel, y, x] = np.bincount(units.ravel(), products, total_units)
        contributions = (gradient * flat_weights[units, channel, y, x]).sum(-3).ravel()
        image_gradient += np.bincount(sources[shifted].ravel(), contributions, image.size + 1)
    bias_gradient = np.bincount(units.ravel(), gradient.ravel(), total_units)
    return (
        weight_gradient.reshape(weights.shape),
        bias_gradient.reshape(output_channels, unit_count),
        image_gradient[:-1].reshape(image.shape),
    )
