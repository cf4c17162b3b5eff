"""Differentiable maxout filters and grey morphology."""

from collections.abc import Sequence

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from maxmorph._maxout.kernels import MAX_WINDOW
from maxmorph._utils.errors import ArgumentError, ArgumentTypeError
from maxmorph._utils.validation import check_int
from maxmorph.torch._custom_ops import (
    flat_morphology,
    get_window_offsets,
    make_flat_structure,
    maxout,
)
from maxmorph.torch._transforms import (
    evaluate_selected_units,
    is_derivative_transform_active,
    is_transform_active,
)

type Size = int | tuple[int, int]
type Footprint = Tensor | ArrayLike

# For each step of an operation, whether it is an erosion.
DILATION, EROSION, OPENING, CLOSING = (False,), (True,), (True, False), (False, True)


def get_result_dtype(input: Tensor) -> torch.dtype:
    """Return the input's floating-point dtype; at least float32 under autocast."""
    if not input.is_floating_point():
        return torch.float32
    device_type = input.device.type
    if device_type in ("cpu", "cuda") and torch.is_autocast_enabled(device_type):
        return torch.promote_types(input.dtype, torch.float32)
    return input.dtype


def check_window(name: str, window: Size) -> tuple[int, int]:
    sides = window if isinstance(window, (list, tuple)) else (window, window)
    if len(sides) != 2:
        raise ArgumentError(name, f"must be a size or a pair (height, width), not {window!r}")
    return check_int(name, sides[0], 1, MAX_WINDOW), check_int(name, sides[1], 1, MAX_WINDOW)


def check_footprint(footprint: Footprint) -> Tensor:
    """Return `footprint` as a bool tensor, on the CPU unless it is a tensor on another device."""
    if not isinstance(footprint, Tensor):
        footprint = torch.asarray(footprint, device="cpu", copy=True)
    if footprint.ndim != 2 or not footprint.numel():
        raise ArgumentError("footprint", f"must have shape (h, w), not {tuple(footprint.shape)}")
    footprint = footprint != 0
    # Reading the values would synchronise a GPU, or break a traced graph.
    is_readable = footprint.is_cpu and not (torch.compiler.is_compiling() or is_transform_active())
    if is_readable and not footprint.any():
        raise ArgumentError("footprint", "must have a nonzero element")
    return footprint


def project_to_unit_sum(weight: Tensor) -> Tensor:
    """Return the nearest weights for which the taps of each unit sum to 1."""
    dims = (-3, -2, -1) if weight.ndim == 5 else (-2, -1)
    tap_count = weight.shape[-2] * weight.shape[-1] * (weight.shape[2] if weight.ndim == 5 else 1)
    return weight + (1 - weight.sum(dims, keepdim=True)) / tap_count


def _requires_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def apply_maxout(
    input: Tensor, weight: Tensor, bias: Tensor | None, is_concave: bool, mode: str, cval: float
) -> Tensor:
    """Return the float32 result of one layer; `_custom_ops` lists the shapes."""
    if is_derivative_transform_active():
        return evaluate_selected_units(input, weight, bias, is_concave, mode, cval)
    with_index = _requires_gradient(input, weight, bias)
    result: Tensor = maxout(input, weight, bias, is_concave, mode, cval, with_index)[0]
    return result


def _apply_filter(
    input: Tensor, weight: Tensor, bias: Tensor | None, is_concave: bool, mode: str, cval: float
) -> Tensor:
    if weight.ndim not in (3, 5) or not weight.numel():
        raise ArgumentError(
            "weight",
            "must have a shape (K, h, w) or (C_out, K, C_in, h, w) without zeros, "
            f"not {tuple(weight.shape)}",
        )
    return apply_maxout(input, weight, bias, is_concave, mode, cval).to(get_result_dtype(input))


def convex_filter(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    mode: str = "reflect",
    cval: float = 0.0,
) -> Tensor:
    """Compute ``max_k(correlate(input, weight[k]) + bias[k])`` in float32.

    Parameters
    ----------
    input : Tensor, shape (..., H, W) or (..., C_in, H, W)
    weight : Tensor, shape (K, h, w) or (C_out, K, C_in, h, w)
        With 3 dimensions, every plane is filtered separately by the same units. With 5, each unit
        sums over the input channels, and the result has shape (..., C_out, H, W).
    bias : Tensor, shape (K,) or (C_out, K), optional
    mode : {"reflect", "mirror", "nearest", "wrap", "constant"}
        The border rule, by SciPy's name: PyTorch's "reflect" is "mirror".
    cval : float
        The value outside the image in "constant" mode.

    Examples
    --------
    >>> convex_filter(torch.tensor([[1.0, 5, 2, 0]]), torch.eye(2)[:, None])
    tensor([[1., 5., 5., 2.]])
    """
    return _apply_filter(input, weight, bias, False, mode, cval)


def concave_filter(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    mode: str = "reflect",
    cval: float = 0.0,
) -> Tensor:
    """Compute ``min_k(correlate(input, weight[k]) + bias[k])`` in float32.

    Parameters
    ----------
    input, weight, bias, mode, cval
        As for `convex_filter`.
    """
    return _apply_filter(input, weight, bias, True, mode, cval)


def apply_morphology(
    steps: Sequence[bool],
    input: Tensor,
    structure: Tensor | None,
    flat_footprint: Tensor | None,
    mode: str,
    cval: float,
) -> Tensor:
    """Run `steps` with `structure` or a flat bool footprint. If both are given, they are equal."""
    values = input
    needs_maxout = _requires_gradient(input) or is_transform_active()
    if flat_footprint is not None and flat_footprint.is_cpu and not needs_maxout:
        for is_erosion in steps:
            values = flat_morphology(values, flat_footprint, is_erosion, mode, cval)
        return values.to(get_result_dtype(input))
    if structure is None:
        assert flat_footprint is not None
        structure = make_flat_structure(flat_footprint, input.device)
    for is_erosion in steps:
        offsets = get_window_offsets(structure, is_erosion)
        weight = torch.empty((0, *offsets.shape), device=offsets.device)
        values = apply_maxout(values, weight, offsets.flatten(), is_erosion, mode, cval)
    return values.to(get_result_dtype(input))


def _resolve_element(
    input: Tensor, structure: Tensor | None, footprint: Footprint | None, size: Size | None
) -> tuple[Tensor | None, Tensor | None]:
    """Return the `structure` and `flat_footprint` of `apply_morphology`."""
    if (size is None) == (structure is None and footprint is None):
        raise ArgumentTypeError("size", "is required without footprint or structure, and only then")
    if structure is not None and not isinstance(structure, Tensor):
        raise ArgumentTypeError(
            "structure",
            f"must be a tensor of heights, not {type(structure).__name__}; "
            "pass a flat element as footprint= or size=",
        )
    if size is not None:
        window = check_window("size", size)
        flat = torch.ones(window, dtype=torch.bool, device="cpu")
        return torch.zeros(window, device=input.device), flat
    if footprint is None:
        return structure, None
    flat = check_footprint(footprint)
    if structure is None:
        return None, flat
    if flat.shape != structure.shape:
        raise ArgumentError(
            "footprint",
            f"must have the shape of structure, {tuple(structure.shape)}, not {tuple(flat.shape)}",
        )
    return structure.masked_fill(~flat.to(structure.device), -torch.inf), None


def dilation(
    input: Tensor,
    structure: Tensor | None = None,
    *,
    footprint: Footprint | None = None,
    size: Size | None = None,
    mode: str = "reflect",
    cval: float = 0.0,
) -> Tensor:
    """Compute `scipy.ndimage.grey_dilation` of each plane, in float32.

    For a flat element, pass `footprint` or `size`. The second positional argument holds heights.

    Parameters
    ----------
    input : Tensor, shape (..., H, W)
    structure : Tensor of floats, shape (h, w), optional
        Heights, which are added to the pixels and receive a gradient. ``-inf`` excludes a pixel.
    footprint : Tensor or array_like, shape (h, w), optional
        Nonzero on the element; kornia calls it `kernel`. With `structure`, it selects the heights
        that count. A footprint on the CPU allows a faster kernel where no gradient is needed.
    size : int or (int, int), optional
        The sides of a flat rectangle, instead of `footprint` and `structure`.
    mode, cval
        As for `convex_filter`.

    Examples
    --------
    >>> image = torch.tensor([[0.0, 0, 5, 0, 0]])
    >>> dilation(image, footprint=torch.ones(1, 3))
    tensor([[0., 5., 5., 5., 0.]])
    >>> dilation(image, structure=torch.tensor([[-1.0, 0, -2]]))
    tensor([[0., 4., 5., 3., 0.]])
    """
    element = _resolve_element(input, structure, footprint, size)
    return apply_morphology(DILATION, input, *element, mode, cval)


def erosion(
    input: Tensor,
    structure: Tensor | None = None,
    *,
    footprint: Footprint | None = None,
    size: Size | None = None,
    mode: str = "reflect",
    cval: float = 0.0,
) -> Tensor:
    """Compute `scipy.ndimage.grey_erosion` of each plane.

    Parameters
    ----------
    input, structure, footprint, size, mode, cval
        As for `dilation`.

    Examples
    --------
    >>> erosion(torch.tensor([[0.0, 5, 5, 5, 0]]), size=(1, 3))
    tensor([[0., 0., 5., 0., 0.]])
    """
    element = _resolve_element(input, structure, footprint, size)
    return apply_morphology(EROSION, input, *element, mode, cval)


def opening(
    input: Tensor,
    structure: Tensor | None = None,
    *,
    footprint: Footprint | None = None,
    size: Size | None = None,
    mode: str = "reflect",
    cval: float = 0.0,
) -> Tensor:
    """Compute `scipy.ndimage.grey_opening` of each plane: an erosion, then a dilation.

    Parameters
    ----------
    input, structure, footprint, size, mode, cval
        As for `dilation`.

    Examples
    --------
    >>> opening(torch.tensor([[5.0, 5, 0, 5, 0]]), size=(1, 3))
    tensor([[5., 5., 0., 0., 0.]])
    """
    element = _resolve_element(input, structure, footprint, size)
    return apply_morphology(OPENING, input, *element, mode, cval)


def closing(
    input: Tensor,
    structure: Tensor | None = None,
    *,
    footprint: Footprint | None = None,
    size: Size | None = None,
    mode: str = "reflect",
    cval: float = 0.0,
) -> Tensor:
    """Compute `scipy.ndimage.grey_closing` of each plane: a dilation, then an erosion.

    Parameters
    ----------
    input, structure, footprint, size, mode, cval
        As for `dilation`.

    Examples
    --------
    >>> closing(torch.tensor([[0.0, 0, 5, 0, 5]]), size=(1, 3))
    tensor([[0., 0., 5., 5., 5.]])
    """
    element = _resolve_element(input, structure, footprint, size)
    return apply_morphology(CLOSING, input, *element, mode, cval)
