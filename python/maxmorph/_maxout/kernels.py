"""The parameters of maxout layers, and the calls that run the kernels on validated arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from maxmorph._arrays.namespace import get_gpu_index, get_namespace
from maxmorph._arrays.validation import as_numeric_array, check_device
from maxmorph._backend.device import CPU, Device
from maxmorph._backend.registry import get_array_device
from maxmorph._utils.errors import ArgumentError
from maxmorph._utils.typing import Array

MAX_WINDOW = 1023
MAX_UNITS = 65_536  # in all output channels together
MAX_CHANNELS = 1024


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class LayerSpec:
    """One layer as the kernels take it. C++ reads the fields by name and trusts them.

    Attributes
    ----------
    weights : ndarray of float32, shape (C_out, K, C_in, h, w), or None
        In C order. None makes the layer morphological: it has one channel, and unit k is the k-th
        pixel of the window.
    bias : ndarray of float32, shape (C_out, K)
        In C order.
    window : tuple of int
        ``(h, w)``.
    is_concave : bool
        Whether the layer takes the minimum of its units instead of the maximum.
    has_skip : bool
        Whether the image's channels follow the previous layer's output in the layer's input.
    restores_known : bool
        Whether known pixels take the image's value, in each output channel that the image has.
    packed_weights : ndarray, optional
        `weights` and `bias` in the format of a GPU's tensor cores, from `pack_layers`.
    allows_float16 : bool
        Whether a GPU may compute 8-bit results in float16.
    allows_normwise_error : bool
        Whether the CPU's rounding errors may be proportional to the largest value in a tile instead
        of a window, and its backward pass may spread a NaN to all gradients. That is faster.
    """

    weights: Array | None
    bias: Array
    window: tuple[int, int]
    is_concave: bool = False
    has_skip: bool = False
    restores_known: bool = False
    packed_weights: Array | None = None
    allows_float16: bool = False
    allows_normwise_error: bool = False

    @property
    def input_channels(self) -> int:
        return 1 if self.weights is None else int(self.weights.shape[2])

    @property
    def output_channels(self) -> int:
        return int(self.bias.shape[0])

    @property
    def unit_count(self) -> int:
        """K, the number of units in each output channel."""
        return int(self.bias.shape[1])


def to_contiguous(array: Array, dtype: type) -> Array:
    """Return an aligned array in C order, without a copy if `array` is one."""
    result: Array = get_namespace(array).ascontiguousarray(array, dtype)
    return result if get_gpu_index(result) is not None or result.flags.aligned else result.copy()


def check_weights(weights: ArrayLike) -> Array:
    """Return weights of shape (K, h, w) or (C_out, K, C_in, h, w) as contiguous float32."""
    array = as_numeric_array("weights", weights)
    shape = array.shape
    if len(shape) not in (3, 5) or not array.size:
        raise ArgumentError(
            "weights",
            f"must have a shape (K, h, w) or (C_out, K, C_in, h, w) without zeros, not {shape}",
        )
    total_units = shape[0] * shape[1] if len(shape) == 5 else shape[0]
    if total_units > MAX_UNITS or shape[-2] > MAX_WINDOW or shape[-1] > MAX_WINDOW:
        raise ArgumentError(
            "weights",
            f"may have at most {MAX_UNITS} units and a window of {MAX_WINDOW} pixels a "
            f"side, not shape {shape}",
        )
    if len(shape) == 5 and max(shape[0], shape[2]) > MAX_CHANNELS:
        raise ArgumentError(
            "weights",
            f"may have at most {MAX_CHANNELS} input or output channels, not shape {shape}",
        )
    return to_contiguous(array, np.float32)


def check_bias(bias: ArrayLike | None, shape: tuple[int, ...]) -> Array:
    """Return a bias of the given shape as contiguous float32, or zeros for None."""
    if bias is None:
        return np.zeros(shape, np.float32)
    array = as_numeric_array("bias", bias)
    if array.shape != shape:
        raise ArgumentError(
            "bias", f"must have shape {shape}, one for each unit, not {array.shape}"
        )
    return to_contiguous(array, np.float32)


def make_layer_spec(
    weights: ArrayLike | None,
    bias: ArrayLike | None = None,
    *,
    window: tuple[int, int] | None = None,
    is_concave: bool = False,
    has_skip: bool = False,
    restores_known: bool = False,
) -> LayerSpec:
    """Validate a layer's parameters.

    The result holds views of contiguous float32 arrays, so it follows in-place edits of their
    values but not of their shapes. `weights` has 3 or 5 dimensions, or is None for a morphological
    layer, which requires `window`.
    """
    if weights is not None:
        weights = check_weights(weights)
        if weights.ndim == 3:
            bias, weights = check_bias(bias, weights.shape[:1])[None], weights[None, :, None]
        else:
            bias, weights = check_bias(bias, weights.shape[:2])[...], weights[...]
        window = weights.shape[3:]
    else:
        height, width = window or (0, 0)
        if min(height, width) < 1 or height * width > MAX_UNITS:
            raise ArgumentError(
                "window",
                f"of a dilation or erosion must have 1 to {MAX_UNITS} pixels, not {window}",
            )
        window, shape = (int(height), int(width)), (1, height * width)
        bias = check_bias(bias, shape if getattr(bias, "ndim", 1) == 2 else shape[1:])
        bias = bias.reshape(shape)
    return LayerSpec(
        weights=weights,
        bias=bias,
        window=window,
        is_concave=is_concave,
        has_skip=has_skip,
        restores_known=restores_known,
    )


def _check_channel_counts(layers: Sequence[LayerSpec]) -> None:
    if layers[0].has_skip:
        raise ArgumentError(
            "layers", "reads the image, so it cannot have a skip connection", index=0
        )
    for index in range(1, len(layers)):
        layer = layers[index]
        expected = layers[index - 1].output_channels + layer.has_skip * layers[0].input_channels
        if layer.input_channels != expected:
            raise ArgumentError(
                "layers",
                f"must have {expected} input channels, not {layer.input_channels}",
                index=index,
            )


def _check_parameter_device(name: str, array: Array | None, device: Device) -> None:
    if array is None or get_gpu_index(array) is None or get_array_device(array) is device:
        return
    with device.activate():
        check_device(name, array, device.xp.empty(0))


def prepare_layers(device: Device, layers: Sequence[LayerSpec]) -> tuple[LayerSpec, ...]:
    """Check that the channel counts of consecutive layers match, and move the layers to `device`.

    Only host arrays are moved. On the CPU, the result shares the arrays of `layers`.
    """
    if len(layers) > 1 or layers[0].has_skip:
        _check_channel_counts(layers)
    for layer in layers:
        if not type(layer.weights) is type(layer.bias) is np.ndarray:
            _check_parameter_device("weights", layer.weights, device)
            _check_parameter_device("bias", layer.bias, device)
    if device is CPU:
        return tuple(layers)
    arrays = [x for layer in layers for x in (layer.weights, layer.bias) if x is not None]
    uploaded = iter(device.upload_parameters(arrays))
    return tuple(
        replace(x, weights=None if x.weights is None else next(uploaded), bias=next(uploaded))
        for x in layers
    )


def run_forward(
    device: Device,
    image: Array,
    layers: Sequence[LayerSpec],
    mode: str,
    cval: float,
    output: Array,
    *,
    missing: Array | None = None,
    argmax_indices: Array | None = None,
) -> None:
    """Run `image` through all layers into `output`. Shapes and dtypes are not checked.

    Parameters
    ----------
    image, output : ndarray, shape (..., C, H, W)
        They have kernel dtypes and any strides, and do not overlap. If C is 1 in both, the channel
        axis may be absent.
    missing : ndarray of bool, optional
        It has the image's shape, and selects the pixels that `restores_known` does not restore. By
        default those are the zeros of the image.
    argmax_indices : ndarray of int32, optional
        It has the output's shape, in C order, and receives the last layer's argmax units.
    """
    device.run_kernel("maxout_forward", image, missing, layers, mode, cval, output, argmax_indices)


def run_backward(
    device: Device,
    image: Array,
    layer: LayerSpec,
    mode: str,
    cval: float,
    output_gradient: Array,
    argmax_indices: Array,
    weight_gradient: Array | None,
    bias_gradient: Array,
    *,
    input_gradient_channels: int,
) -> Array | None:
    """Overwrite the contiguous gradients of one layer's parameters, and return its input's.

    `image` is the layer's whole input, skip channels included. The result is a strided view for
    its first `input_gradient_channels` channels, or None if that is 0.
    """
    height, width = layer.window
    *leading, row_count, column_count = image.shape
    padded = None
    if input_gradient_channels:
        if layer.input_channels > 1:
            leading[-1] = input_gradient_channels
        padded_shape = (*leading, row_count + height - 1, column_count + width - 1)
        padded = device.xp.empty(padded_shape, np.float32)
    device.run_kernel(
        "maxout_backward",
        *(image, layer, mode, cval, output_gradient, argmax_indices),
        *(weight_gradient, bias_gradient, padded, input_gradient_channels),
    )
    top, left = height // 2, width // 2
    return (
        None if padded is None else padded[..., top : top + row_count, left : left + column_count]
    )
