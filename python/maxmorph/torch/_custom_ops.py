"""The kernels as PyTorch operators, under torch.ops.maxmorph.

Saved `torch.export` programs hold these operators' names and schemas. Each operator takes tensors
whose last two axes are rows and columns, and returns new contiguous tensors. `weight` has one of
three shapes:

| `weight`               | `bias`     | Input             | Result             |
| ---------------------- | ---------- | ----------------- | ------------------ |
| (K, h, w)              | (K,)       | (..., H, W)       | (..., H, W)        |
| (C_out, K, C_in, h, w) | (C_out, K) | (..., C_in, H, W) | (..., C_out, H, W) |
| (0, h, w)              | (h * w,)   | (..., H, W)       | (..., H, W)        |

The last is a dilation or erosion: unit k is the k-th pixel of the window.
"""

from typing import Any

import torch
from torch import Tensor

from maxmorph import ndimage
from maxmorph._arrays.dtypes import to_kernel_dtype
from maxmorph._arrays.validation import as_image
from maxmorph._backend.registry import get_array_device
from maxmorph._backend.torch_interop import check_tensor_device, view_tensors
from maxmorph._maxout.kernels import LayerSpec, make_layer_spec, run_backward, run_forward
from maxmorph._utils.errors import ArgumentError
from maxmorph._utils.typing import Array
from maxmorph._utils.validation import check_border_mode


def is_morphological(weight: Tensor | Array) -> bool:
    return weight.ndim == 3 and weight.shape[0] == 0


def get_window_offsets(structure: Tensor, is_erosion: bool) -> Tensor:
    """Return the value to add to each pixel of the window, for SciPy's `structure`."""
    if structure.ndim != 2 or not structure.is_floating_point():
        raise ArgumentError(
            "structure",
            f"must be floating-point heights of shape (h, w), not {structure.dtype} of shape "
            f"{tuple(structure.shape)}; pass a flat element as footprint=",
        )
    if is_erosion:
        return -structure
    # Mirroring moves the centre of an even side, so that side is padded with -inf.
    height, width = structure.shape
    padding = 0, 1 - width % 2, 0, 1 - height % 2
    return torch.nn.functional.pad(structure, padding, value=-torch.inf).flip(0, 1)


def make_flat_structure(footprint: Tensor, device: torch.device) -> Tensor:
    """Return heights of 0 where the bool `footprint` is set, and -inf elsewhere."""
    return torch.zeros(footprint.shape, device=device).masked_fill(
        ~footprint.to(device), -torch.inf
    )


def _make_layer_spec(weight: Array, bias: Array | None, is_concave: bool) -> LayerSpec:
    if is_morphological(weight):
        return make_layer_spec(None, bias, window=weight.shape[1:], is_concave=is_concave)
    return make_layer_spec(weight, bias, is_concave=is_concave)


def _get_bias_shape(weight: Tensor) -> tuple[int, ...]:
    if is_morphological(weight):
        return (weight.shape[1] * weight.shape[2],)
    return tuple(weight.shape[: 2 if weight.ndim == 5 else 1])


def _get_result_shape(input: Tensor, weight: Tensor) -> tuple[int, ...]:
    if weight.ndim != 5:
        return tuple(input.shape)
    if input.ndim < 3 or input.shape[-3] != weight.shape[2]:
        raise ArgumentError(
            "input",
            f"must have shape (..., {weight.shape[2]}, H, W) for a weight with {weight.shape[2]} "
            f"input channels, not {tuple(input.shape)}",
        )
    return (*input.shape[:-3], weight.shape[0], *input.shape[-2:])


def _allocate_results(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    concave: bool,
    mode: str,
    cval: float,
    with_index: bool,
) -> tuple[Tensor, Tensor]:
    # A single meta tensor dispatches the call here, and the caller would get uninitialised memory.
    for name, tensor in ("weight", weight), ("bias", bias):
        if tensor is not None:
            check_tensor_device(name, tensor, input)
    shape = _get_result_shape(input, weight)
    index = input.new_empty(shape if with_index else (0,), dtype=torch.int32)
    return input.new_empty(shape, dtype=torch.float32), index


@torch.library.custom_op("maxmorph::maxout", mutates_args=())
def maxout(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    concave: bool,
    mode: str,
    cval: float,
    with_index: bool,
) -> tuple[Tensor, Tensor]:
    """Return the float32 result, and the argmax indices or else an empty tensor."""
    result, index = _allocate_results(input, weight, bias, concave, mode, cval, with_index)
    if bias is None:  # allocated on the device, since a CUDA graph cannot capture an upload
        bias = weight.new_zeros(_get_bias_shape(weight), dtype=torch.float32)
    with view_tensors(input) as view:
        planes = to_kernel_dtype(as_image("input", view("input", input)))
        run_forward(
            get_array_device(planes),
            planes,
            [_make_layer_spec(view("weight", weight), view("bias", bias), concave)],
            check_border_mode(mode),
            cval,
            view("result", result),
            argmax_indices=view("index", index) if with_index else None,
        )
    return result, index


def _allocate_gradients(
    gradient: Tensor,
    input: Tensor,
    weight: Tensor,
    index: Tensor,
    mode: str,
    cval: float,
    to_input: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    return (
        input.new_empty(input.shape if to_input else (0,), dtype=torch.float32),
        input.new_empty(weight.shape, dtype=torch.float32),
        input.new_empty(_get_bias_shape(weight), dtype=torch.float32),
    )


@torch.library.custom_op("maxmorph::_maxout_backward", mutates_args=())
def maxout_backward(
    gradient: Tensor,
    input: Tensor,
    weight: Tensor,
    index: Tensor,
    mode: str,
    cval: float,
    to_input: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of the input (or an empty tensor), the weight and the bias."""
    shape = _get_result_shape(input, weight)
    if not gradient.shape == index.shape == shape or index.dtype != torch.int32:
        raise ValueError(f"gradient and the int32 index must have the result's shape {shape}")
    gradients = _allocate_gradients(gradient, input, weight, index, mode, cval, to_input)
    with view_tensors(input) as view:
        planes = to_kernel_dtype(as_image("input", view("input", input)))
        input_gradient, weight_gradient, bias_gradient = (view("result", x) for x in gradients)
        layer = _make_layer_spec(view("weight", weight), bias_gradient, False)  # bias is not read
        strided_gradient = run_backward(
            get_array_device(planes),
            planes,
            layer,
            check_border_mode(mode),
            cval,
            to_kernel_dtype(view("gradient", gradient)),
            view("index", index.contiguous()),
            None if layer.weights is None else weight_gradient,
            bias_gradient,
            input_gradient_channels=layer.input_channels if to_input else 0,
        )
        if strided_gradient is not None:
            input_gradient[...] = strided_gradient
    return gradients


def _save_maxout_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    input, weight, bias, *ctx.options, ctx.with_index = inputs
    ctx.save_for_backward(input, weight, bias, output[1])
    ctx.set_materialize_grads(False)  # otherwise the index would get a gradient of zeros


def _differentiate_maxout(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if gradient is None:
        return (None,) * len(ctx.needs_input_grad)
    input, weight, bias, index = ctx.saved_tensors
    if not ctx.with_index:  # the graph was traced for inference, or under vmap
        index = maxout(input, weight, bias, *ctx.options, True)[1]
    _concave, mode, cval = ctx.options
    is_needed = ctx.needs_input_grad
    gradients = maxout_backward(gradient, input, weight, index, mode, cval, is_needed[0])
    return tuple(gradients[i] if is_needed[i] else None for i in range(len(is_needed)))


def _vmap_maxout(
    info: Any, in_dims: tuple[int | None, ...], *arguments: Any
) -> tuple[tuple[Tensor, Tensor], tuple[int, int | None]]:
    (input, weight, bias, *options), out_dims = arguments, (0, 0 if arguments[-1] else None)
    if in_dims[1] is None and in_dims[2] is None:  # leading axes are a batch already
        if input.ndim <= (3 if weight.ndim == 5 else 2):
            raise ArgumentError("input", "has too few dimensions once vmap has removed one")
        return maxout(input.movedim(in_dims[0], 0), weight, bias, *options), out_dims
    pairs = list(zip(arguments, in_dims, strict=True))
    outputs = [
        maxout(*(x if dim is None else x.select(dim, i) for x, dim in pairs))
        for i in range(info.batch_size)
    ]
    result, index = map(torch.stack, zip(*outputs, strict=True))
    return (result, index if arguments[-1] else index[0]), out_dims


def _allocate_like_input(input: Tensor, *options: Any) -> Tensor:
    return input.new_empty(input.shape, dtype=torch.float32)


@torch.library.custom_op("maxmorph::flat_morphology", mutates_args=())
def flat_morphology(
    input: Tensor, footprint: Tensor, is_erosion: bool, mode: str, cval: float
) -> Tensor:
    """Return the float32 dilation or erosion by a bool `footprint` on the CPU.

    It runs `ndimage`'s kernels, which are faster than `maxout` but give no argmax indices.
    """
    result = _allocate_like_input(input)
    function = ndimage.grey_erosion if is_erosion else ndimage.grey_dilation
    with view_tensors(input) as view:
        planes, output = as_image("input", view("input", input.float())), view("result", result)
        function(planes, None, footprint.numpy(), None, output, mode, cval, axes=(-2, -1))
    return result


def _save_flat_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    input, footprint, *ctx.options = inputs
    ctx.save_for_backward(input, footprint)


def _differentiate_flat(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (input, footprint), (is_erosion, mode, cval) = ctx.saved_tensors, ctx.options
    offsets = get_window_offsets(make_flat_structure(footprint, input.device), is_erosion)
    weight = offsets.new_empty((0, *offsets.shape))
    index = maxout(input, weight, offsets.flatten(), is_erosion, mode, cval, True)[1]
    return maxout_backward(gradient, input, weight, index, mode, cval, True)[0], *[None] * 4


maxout.register_fake(_allocate_results)
maxout.register_autograd(_differentiate_maxout, setup_context=_save_maxout_context)
maxout.register_vmap(_vmap_maxout)
maxout_backward.register_fake(_allocate_gradients)
flat_morphology.register_fake(_allocate_like_input)
flat_morphology.register_autograd(_differentiate_flat, setup_context=_save_flat_context)
