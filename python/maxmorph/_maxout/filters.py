"""The public convex and concave filters, and their backward pass."""

from __future__ import annotations

from functools import partial
from typing import Any, Literal, NamedTuple, overload

import numpy as np
from numpy.typing import ArrayLike

from maxmorph._arrays.axes import from_planes, get_channel_axis, to_planes
from maxmorph._arrays.dtypes import to_kernel_dtype
from maxmorph._arrays.namespace import to_host
from maxmorph._arrays.validation import as_image, as_numeric_array, check_device, run_into_output
from maxmorph._backend import dask_interop
from maxmorph._backend.device import CPU
from maxmorph._backend.dispatch import dispatch
from maxmorph._backend.registry import get_array_device
from maxmorph._maxout.kernels import (
    check_bias,
    check_weights,
    make_layer_spec,
    prepare_layers,
    run_backward,
    run_forward,
    to_contiguous,
)
from maxmorph._utils.errors import ArgumentError, ArgumentTypeError
from maxmorph._utils.typing import Array, ChannelAxis, ForeignArray
from maxmorph._utils.validation import check_border_mode, check_real

_FLOAT32 = np.dtype(np.float32)


class Gradients(NamedTuple):
    """The gradients of a loss with respect to a filter's arguments.

    Attributes
    ----------
    weights, bias : ndarray of float32
        They have the shapes of the weights and of the bias.
    image : ndarray of float32, or None
        It has the image's shape, unless it was not requested.
    """

    weights: Array
    bias: Array
    image: Array | None


def _resolve_auto_axis(image: Any, weights: Any, channel_axis: ChannelAxis) -> ChannelAxis:
    """Replace "auto" by the last axis if its length is the input channel count of 5-D weights."""
    weight_shape: tuple[int, ...] = getattr(weights, "shape", ())
    if len(weight_shape) != 5 or not (isinstance(channel_axis, str) and channel_axis == "auto"):
        return channel_axis
    shape: tuple[int, ...] = getattr(image, "shape", ())
    return -1 if len(shape) > 2 and shape[-1] == weight_shape[2] else channel_axis


def _get_channel_layout(
    image: Array, weights: Array, channel_axis: ChannelAxis
) -> tuple[int | None, int | None, tuple[int, ...]]:
    """Return the image's channel axis, and the channel axis and the shape of the result."""
    if weights.ndim == 3:
        axis = get_channel_axis(image, channel_axis)
        return axis, axis, image.shape
    axis = get_channel_axis(image, _resolve_auto_axis(image, weights, channel_axis))
    output_channels, _, input_channels, *_ = weights.shape
    channel_count = 1 if axis is None else image.shape[axis]
    if channel_count != input_channels:
        location = "no channel axis" if axis is None else f"channel axis {axis}"
        raise ArgumentError(
            "image",
            f"must have the weights' input channel count, {input_channels}, not {channel_count} "
            f"(shape {image.shape}, {location})",
        )
    if axis is not None:
        return axis, axis, (*image.shape[:axis], output_channels, *image.shape[axis + 1 :])
    if output_channels == 1:
        return None, None, image.shape
    return None, image.ndim, (*image.shape, output_channels)


def _filter_array(
    image: ArrayLike,
    *,
    weights: ArrayLike,
    bias: ArrayLike | None,
    is_concave: bool,
    mode: str,
    cval: float,
    out: Array | None,
    return_index: bool,
    channel_axis: ChannelAxis,
) -> Any:
    image = as_image("image", image)
    device = get_array_device(image)
    index: Array | None = None

    def run_kernel(source: Array, target: Array) -> None:
        nonlocal index
        source, target = to_planes(source, input_axis), to_planes(target, output_axis)
        if return_index:
            index = device.xp.empty(target.shape, np.int32)
        run_forward(device, source, layers, mode, cval, target, argmax_indices=index)

    with device.activate():
        weights = as_numeric_array("weights", weights)
        layers = prepare_layers(device, [make_layer_spec(weights, bias, is_concave=is_concave)])
        input_axis, output_axis, shape = _get_channel_layout(image, weights, channel_axis)
        result = run_into_output(out, image, _FLOAT32, run_kernel, shape)
    return result if index is None else (result, from_planes(index, output_axis))


def _filter_chunks(
    image: Any,
    *,
    weights: ArrayLike,
    bias: ArrayLike | None,
    channel_axis: ChannelAxis,
    **options: Any,
) -> Any:
    dask_interop.check_no_out(options["out"])
    if options["return_index"]:
        raise ArgumentTypeError("return_index", "cannot be used with a Dask array")
    # Copies, so that the lazy result does not follow later edits.
    weights = np.array(to_host(check_weights(weights)))
    bias = np.array(to_host(check_bias(bias, weights.shape[: 1 if weights.ndim == 3 else 2])))
    placeholder = as_image("image", dask_interop.make_placeholder("image", image))
    return dask_interop.map_chunks(
        partial(_filter_array, weights=weights, bias=bias, **options),
        image,
        max(weights.shape[-2:]) // 2,
        _get_channel_layout(placeholder, weights, channel_axis)[0],
        wraps=options["mode"] == "wrap",
        per_channel=True,
    )


def _apply_filter(
    image: Any,
    weights: ArrayLike,
    bias: ArrayLike | None,
    is_concave: bool,
    mode: str,
    cval: float,
    out: Any,
    return_index: bool,
    channel_axis: ChannelAxis,
) -> Any:
    arguments = {
        "weights": weights,
        "bias": bias,
        "is_concave": is_concave,
        "mode": check_border_mode(mode),
        "cval": check_real("cval", cval),
        "out": out,
        "return_index": return_index,
        "channel_axis": _resolve_auto_axis(image, weights, channel_axis),
    }
    return dispatch(_filter_array, image, arguments, map_dask=_filter_chunks)


@overload
def convex_filter(
    image: ForeignArray,
    weights: ArrayLike,
    bias: ArrayLike | None = ...,
    *,
    mode: str = ...,
    cval: float = ...,
    out: ForeignArray | None = ...,
    channel_axis: ChannelAxis = ...,
) -> ForeignArray: ...
@overload
def convex_filter(
    image: ArrayLike,
    weights: ArrayLike,
    bias: ArrayLike | None = ...,
    *,
    mode: str = ...,
    cval: float = ...,
    out: Array | None = ...,
    return_index: Literal[False] = ...,
    channel_axis: ChannelAxis = ...,
) -> Array: ...
@overload
def convex_filter(
    image: ArrayLike,
    weights: ArrayLike,
    bias: ArrayLike | None = ...,
    *,
    mode: str = ...,
    cval: float = ...,
    out: Array | None = ...,
    return_index: Literal[True],
    channel_axis: ChannelAxis = ...,
) -> tuple[Array, Array]: ...
def convex_filter(
    image: Any,
    weights: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    mode: str = "reflect",
    cval: float = 0.0,
    out: Any = None,
    return_index: bool = False,
    channel_axis: ChannelAxis = "auto",
) -> Any:
    """Compute ``max_k(correlate(image, weights[k]) + bias[k])`` without storing the K responses.

    Parameters
    ----------
    image : array_like
        Two or more dimensions of any real dtype. It is not scaled. A CuPy array or a torch tensor
        is filtered on its device, on the current stream, and a Dask array lazily.
    weights : array_like, shape (K, h, w) or (C_out, K, C_in, h, w)
        With three dimensions, each channel is filtered independently. With five, each of C_out
        output channels has K units, and each unit sums over the C_in input channels. The window is
        centred on element ``(h // 2, w // 2)``, as in `scipy.ndimage.correlate`.
    bias : array_like, shape (K,) or (C_out, K), optional
        Zeros by default.
    mode : {"reflect", "mirror", "nearest", "wrap", "constant"}
        How the image is extended beyond its edges, as in `scipy.ndimage`.
    cval : float
        The value beyond the edges in "constant" mode.
    out : ndarray, optional
        A float32 array of the result's shape. It may overlap the image.
    return_index : bool
        Whether to return the index of the argmax unit too, which `filter_backward` requires.
    channel_axis : int, None or "auto"
        The axis of the channels; other axes before the last two are a batch. With "auto", it is
        the last of three or more axes if its length is 1, 3, 4 or C_in.

    Returns
    -------
    result : ndarray of float32
        It has the image's shape, except that five-dimensional weights give C_out channels. If the
        image has no channel axis and C_out exceeds 1, they are on a new last axis.
    index : ndarray of int32
        It has the result's shape, and is returned only if `return_index` is true.

    Examples
    --------
    The larger of each pixel and its left neighbour:

    >>> convex_filter([[1, 5, 2, 0]], [[[1, 0]], [[0, 1]]])
    array([[1., 5., 5., 2.]], dtype=float32)

    The absolute difference of two channels:

    >>> weights = np.reshape([[1, -1], [-1, 1]], (1, 2, 2, 1, 1))
    >>> convex_filter([[[1, 5, 2]], [[4, 4, 4]]], weights, channel_axis=0)
    array([[[3., 1., 2.]]], dtype=float32)
    """
    return _apply_filter(image, weights, bias, False, mode, cval, out, return_index, channel_axis)


@overload
def concave_filter(
    image: ForeignArray,
    weights: ArrayLike,
    bias: ArrayLike | None = ...,
    *,
    mode: str = ...,
    cval: float = ...,
    out: ForeignArray | None = ...,
    channel_axis: ChannelAxis = ...,
) -> ForeignArray: ...
@overload
def concave_filter(
    image: ArrayLike,
    weights: ArrayLike,
    bias: ArrayLike | None = ...,
    *,
    mode: str = ...,
    cval: float = ...,
    out: Array | None = ...,
    return_index: Literal[False] = ...,
    channel_axis: ChannelAxis = ...,
) -> Array: ...
@overload
def concave_filter(
    image: ArrayLike,
    weights: ArrayLike,
    bias: ArrayLike | None = ...,
    *,
    mode: str = ...,
    cval: float = ...,
    out: Array | None = ...,
    return_index: Literal[True],
    channel_axis: ChannelAxis = ...,
) -> tuple[Array, Array]: ...
def concave_filter(
    image: Any,
    weights: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    mode: str = "reflect",
    cval: float = 0.0,
    out: Any = None,
    return_index: bool = False,
    channel_axis: ChannelAxis = "auto",
) -> Any:
    """Compute ``min_k(correlate(image, weights[k]) + bias[k])`` without storing the K responses.

    Parameters
    ----------
    image : array_like
        Two or more dimensions of any real dtype. It is not scaled. A CuPy array or a torch tensor
        is filtered on its device, on the current stream, and a Dask array lazily.
    weights : array_like, shape (K, h, w) or (C_out, K, C_in, h, w)
        With three dimensions, each channel is filtered independently. With five, each of C_out
        output channels has K units, and each unit sums over the C_in input channels. The window is
        centred on element ``(h // 2, w // 2)``, as in `scipy.ndimage.correlate`.
    bias : array_like, shape (K,) or (C_out, K), optional
        Zeros by default.
    mode : {"reflect", "mirror", "nearest", "wrap", "constant"}
        How the image is extended beyond its edges, as in `scipy.ndimage`.
    cval : float
        The value beyond the edges in "constant" mode.
    out : ndarray, optional
        A float32 array of the result's shape. It may overlap the image.
    return_index : bool
        Whether to return the index of the argmin unit too, which `filter_backward` requires.
    channel_axis : int, None or "auto"
        The axis of the channels; other axes before the last two are a batch. With "auto", it is
        the last of three or more axes if its length is 1, 3, 4 or C_in.

    Returns
    -------
    result : ndarray of float32
        It has the image's shape, except that five-dimensional weights give C_out channels. If the
        image has no channel axis and C_out exceeds 1, they are on a new last axis.
    index : ndarray of int32
        It has the result's shape, and is returned only if `return_index` is true.

    Examples
    --------
    >>> concave_filter([[1, 5, 2, 0]], [[[1, 0]], [[0, 1]]])
    array([[1., 1., 2., 0.]], dtype=float32)
    """
    return _apply_filter(image, weights, bias, True, mode, cval, out, return_index, channel_axis)


def _compute_gradients(
    image: ArrayLike,
    *,
    gradient: ArrayLike,
    weights: ArrayLike,
    index: ArrayLike,
    mode: str,
    cval: float,
    image_gradient: bool,
    channel_axis: ChannelAxis,
) -> Gradients:
    image = as_image("image", image)
    gradient, index = as_numeric_array("gradient", gradient), as_numeric_array("index", index)
    device = get_array_device(image)
    with device.activate():
        weights = as_numeric_array("weights", weights)
        (layer,) = prepare_layers(device, [make_layer_spec(weights)])
        input_axis, output_axis, shape = _get_channel_layout(image, weights, channel_axis)
        for name, array in ("gradient", gradient), ("index", index):
            check_device(name, array, image)
            if array.shape != shape:
                owner = "image" if shape == image.shape else "result"
                raise ArgumentError(
                    name, f"must have the {owner}'s shape {shape}, not {array.shape}"
                )
        if index.dtype.kind not in "ui":
            raise ArgumentTypeError("index", f"must be an array of integers, not {index.dtype}")
        # The CPU kernel checks the range itself, but a narrowing cast could hide an invalid index.
        needs_check = index.size and (device is not CPU or not np.can_cast(index.dtype, np.int32))
        if needs_check and not 0 <= int(index.min()) <= int(index.max()) < layer.unit_count:
            raise ArgumentError("index", "must contain unit indices from 0 to K - 1")
        weight_gradient = device.xp.empty(weights.shape, np.float32)
        bias_gradient = device.xp.empty(weights.shape[: 1 if weights.ndim == 3 else 2], np.float32)
        planes = run_backward(
            device,
            to_planes(to_kernel_dtype(image), input_axis),
            layer,
            mode,
            cval,
            to_planes(to_kernel_dtype(gradient), output_axis),
            to_contiguous(to_planes(index, output_axis), np.int32),
            weight_gradient,
            bias_gradient,
            input_gradient_channels=layer.input_channels if image_gradient else 0,
        )
    input_gradient = None if planes is None else from_planes(planes, input_axis)
    return Gradients(weight_gradient, bias_gradient, input_gradient)


def filter_backward(
    gradient: ArrayLike,
    image: ArrayLike,
    weights: ArrayLike,
    index: ArrayLike,
    *,
    mode: str = "reflect",
    cval: float = 0.0,
    image_gradient: bool = True,
    channel_axis: ChannelAxis = "auto",
) -> Gradients:
    """Backpropagate a gradient through `convex_filter` or `concave_filter`.

    Parameters
    ----------
    gradient : array_like
        The gradient of the loss with respect to the filter's result.
    image, weights : array_like
        The filter's arguments. Dask arrays are not supported.
    index : array_like
        The unit indices that the filter returned with ``return_index=True``.
    mode, cval, channel_axis
        The filter's options.
    image_gradient : bool
        Whether to compute the gradient of the image, which a net's first layer does not need.

    Returns
    -------
    Gradients
        The float32 arrays ``weights``, ``bias`` and ``image`` (or None).

    Examples
    --------
    >>> image, weights = [[1, 5, 2, 0]], [[[1, 0]], [[0, 1]]]
    >>> result, index = convex_filter(image, weights, return_index=True)
    >>> filter_backward(np.ones_like(result), image, weights, index).image
    array([[1., 2., 1., 0.]], dtype=float32)
    """
    arguments = {
        "gradient": gradient,
        "weights": weights,
        "index": index,
        "mode": check_border_mode(mode),
        "cval": check_real("cval", cval),
        "image_gradient": image_gradient,
        "channel_axis": _resolve_auto_axis(image, weights, channel_axis),
    }
    gradients: Gradients = dispatch(_compute_gradients, image, arguments)
    return gradients
