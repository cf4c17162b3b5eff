"""Maxout layers under `torch.func` transforms and forward-mode differentiation.

A custom operator has no forward-mode rule, and PyTorch then takes its tangent to be zero. Here the
kernel supplies only the argmax indices. The selected units are evaluated with built-in operators,
which PyTorch can differentiate in any mode and to any order.
"""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from maxmorph._utils.validation import check_border_mode
from maxmorph.torch._custom_ops import is_morphological, maxout


def is_transform_active() -> bool:
    """Return whether a `torch.func` transform or a forward-mode level is active."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_derivative_transform_active() -> bool:
    """Return whether anything but `vmap`, for which the operators have a rule, may be active."""
    if not is_transform_active():
        return False
    if torch.compiler.is_compiling() or forward_ad._current_level >= 0:
        return True
    functorch = torch._C._functorch
    return any(x.key() != functorch.TransformType.Vmap for x in functorch.get_interpreter_stack())


def evaluate_selected_units(
    input: Tensor, weight: Tensor, bias: Tensor | None, is_concave: bool, mode: str, cval: float
) -> Tensor:
    """Return the result of the `maxout` operator as a function of built-in operators."""
    detached = input.detach(), weight.detach(), None if bias is None else bias.detach()
    index: Tensor = maxout(*detached, is_concave, mode, cval, True)[1].long()
    (height, width), (row_count, column_count) = weight.shape[-2:], input.shape[-2:]
    padded = _pad(input.float(), height, width, check_border_mode(mode), cval)
    if is_morphological(weight):
        rows = torch.arange(row_count, device=input.device)[:, None] + index // width
        columns = torch.arange(column_count, device=input.device) + index % width
        positions = (rows * padded.shape[-1] + columns).flatten(-2)
        result = padded.flatten(-2).gather(-1, positions).reshape(index.shape)
    else:
        if weight.ndim == 5:  # index the units of all output channels, with input channels last
            channels = torch.arange(weight.shape[0], device=input.device)
            index = index + weight.shape[1] * channels[:, None, None]
            taps, padded = weight.flatten(0, 1), padded.movedim(-3, -1).unsqueeze(-4)
        else:
            taps, padded = weight[:, None], padded[..., None]
        result = torch.zeros((), device=input.device)
        for y in range(height):
            for x in range(width):
                pixels = padded[..., y : y + row_count, x : x + column_count, :]
                result = result + (taps[:, :, y, x].float()[index] * pixels).sum(-1)
    return result if bias is None else result + bias.float().flatten()[index]


def _pad(input: Tensor, height: int, width: int, mode: str, cval: float) -> Tensor:
    """Extend `input` for a window by SciPy's border rule, however large the window is."""
    if mode == "constant":
        padding = width // 2, (width - 1) // 2, height // 2, (height - 1) // 2
        return torch.nn.functional.pad(input, padding, value=cval)
    for dim, side in (-2, height), (-1, width):
        length = input.shape[dim]
        indices = torch.arange(-(side // 2), length + (side - 1) // 2, device=input.device)
        if mode == "nearest":
            indices = indices.clamp(0, length - 1)
        elif mode == "wrap":
            indices = indices % length
        elif mode == "reflect":
            indices = torch.minimum(indices % (2 * length), (-1 - indices) % (2 * length))
        else:
            period = max(2 * length - 2, 1)
            indices = torch.minimum(indices % period, -indices % period)
        input = input.index_select(dim, indices)
    return input
