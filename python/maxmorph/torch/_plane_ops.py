"""`PlaneOps` on tensors, and custom operators for the steps that have no gradient."""

import dataclasses
import json
from typing import Any

import torch
from torch import Tensor

from maxmorph._arrays.validation import as_image
from maxmorph._backend.registry import get_array_device
from maxmorph._backend.torch_interop import view_tensors
from maxmorph._filter_net import interpolation
from maxmorph._filter_net.array_ops import ArrayOps
from maxmorph._filter_net.damage_detection import DamageDetector
from maxmorph._filter_net.plane_ops import (
    INVERSE_DISTANCE_RADIUS,
    PlaneOps,
    compute_inverse_distance_weights,
)
from maxmorph.torch._functional import apply_maxout
from maxmorph.torch._transforms import is_transform_active


def _is_readable(tensor: Tensor) -> bool:
    """Return whether a branch on the values needs no synchronisation and is not being traced."""
    return (
        not torch.compiler.is_compiling()
        and not torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
        and type(tensor) is Tensor
        and tensor.is_cpu
        and not is_transform_active()
    )


class TensorOps(PlaneOps):
    """Filters are created on the device, since a CUDA graph cannot capture an upload."""

    def to_float(self, planes: Tensor) -> Tensor:
        return planes.float()

    def where(self, mask: Tensor, selected: Any, otherwise: Tensor) -> Tensor:
        return torch.where(mask, selected, otherwise)

    def find_non_finite(self, planes: Tensor) -> Tensor | None:
        if _is_readable(planes) and planes.detach().sum().isfinite():
            return None
        return ~planes.isfinite()

    def is_empty(self, mask: Tensor) -> bool:
        return _is_readable(mask) and not mask.any()

    def sum_windows(self, planes: Tensor, side: int) -> Tensor:
        ones = torch.ones(side, dtype=torch.float32, device=planes.device)
        return self._correlate(self._correlate(planes, ones[:, None]), ones[None])

    def compute_window_maxima(self, planes: Tensor, side: int) -> Tensor:
        heights = planes.new_zeros(side * side)
        element = planes.new_zeros((0, side, side))
        return apply_maxout(planes, element, heights, False, self.border_mode, 0.0)

    def correlate_inverse_distance(self, planes: Tensor) -> Tensor:
        radius = INVERSE_DISTANCE_RADIUS
        offsets = torch.arange(-radius, radius + 1, dtype=torch.float32, device=planes.device)
        return self._correlate(planes, compute_inverse_distance_weights(offsets))

    def _correlate(self, planes: Tensor, weights: Tensor) -> Tensor:
        return apply_maxout(planes.float(), weights[None], None, False, self.border_mode, 0.0)


def encode_detector(detector: DamageDetector) -> tuple[str, str]:
    """Return the `fills` and `options` of `find_damage`."""
    options = dataclasses.asdict(detector)
    return ",".join(options.pop("fills")), json.dumps(options)


def _allocate_mask(
    input: Tensor, fills: str, white: float, mode: str, options: str = "{}"
) -> Tensor:
    return input.new_empty(input.shape, dtype=torch.bool)


# Exported programs store the names of these operators and of their parameters.
@torch.library.custom_op("maxmorph::find_damage", mutates_args=())
def find_damage(input: Tensor, fills: str, white: float, mode: str, options: str = "{}") -> Tensor:
    """Return the mask of a `DamageDetector`. `white` is the data range."""
    detector = DamageDetector(tuple(filter(None, fills.split(","))), **json.loads(options))
    mask = _allocate_mask(input, fills, white, mode)
    with view_tensors(input) as view:
        planes = as_image("input", view("input", input))
        if not planes.size:
            return mask
        detector.check_image(planes)
        ops = ArrayOps(get_array_device(planes), mode)
        damage = detector.compute_mask(planes, white, ops)
        view("mask", mask)[...] = detector.exclude_bilevel_images(damage, planes, ops)
    return mask


def _allocate_estimate(known: Tensor, missing: Tensor, mode: str) -> Tensor:
    return known.new_empty(known.shape)


@torch.library.custom_op("maxmorph::estimate_large_holes", mutates_args=())
def estimate_large_holes(known: Tensor, missing: Tensor, mode: str) -> Tensor:
    """Run `interpolation.estimate_large_holes`, whose number of steps depends on the shape."""
    estimate = _allocate_estimate(known, missing, mode)
    with view_tensors(known) as view:
        arrays = view("known", known), view("missing", missing)
        ops = ArrayOps(get_array_device(arrays[0]), mode)
        view("estimate", estimate)[...] = interpolation.estimate_large_holes(*arrays, ops)
    return estimate


find_damage.register_fake(_allocate_mask)
estimate_large_holes.register_fake(_allocate_estimate)
