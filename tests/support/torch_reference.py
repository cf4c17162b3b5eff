"""Maxout filters in plain float64 PyTorch, and comparisons of tensors."""

import numpy as np
import torch
from torch import nn

from maxmorph._diagnostics.reference import PAD_MODES
from tests.support.reference_models import assert_close


def to_numpy(tensor):
    return tensor.detach().cpu().double().numpy()


def compute_filter(kind, image, weight, bias=None, mode="reflect", cval=0.0):
    """Apply 3-D or 5-D weights with conv2d and amax."""
    is_planar = weight.ndim == 3
    weight = weight[None, :, None] if is_planar else weight
    paddings = [(n // 2, (n - 1) // 2) for n in weight.shape[-2:]]
    batch = image.double().reshape(-1, weight.shape[2], *image.shape[-2:])
    if mode == "constant":
        padded = nn.functional.pad(batch, (*paddings[1], *paddings[0]), value=cval)
    else:
        rows, columns = (
            np.pad(np.arange(length), padding, PAD_MODES[mode]).tolist()
            for length, padding in zip(image.shape[-2:], paddings, strict=True)
        )
        padded = batch[..., rows, :][..., columns]
    offsets = None if bias is None else bias.double().flatten()
    maps = nn.functional.conv2d(padded, weight.double().flatten(0, 1), offsets)
    maps = maps.unflatten(1, weight.shape[:2])
    result = maps.amax(2) if kind == "convex" else maps.amin(2)
    return result.reshape(image.shape if is_planar else (*image.shape[:-3], *result.shape[1:]))


def assert_tensors_close(actual, expected):
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert_close(to_numpy(actual_tensor), to_numpy(expected_tensor))


def assert_same_with_gradients(actual, expected, inputs):
    upstream = torch.randn_like(actual)
    assert_tensors_close(
        *((y, *torch.autograd.grad(y, inputs, upstream.to(y))) for y in (actual, expected))
    )
