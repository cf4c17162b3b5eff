"""`PlaneOps` on NumPy and CuPy arrays."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from maxmorph import ndimage
from maxmorph._arrays.axes import RGB_CHANNEL_COUNT, RGBA_CHANNEL_COUNT
from maxmorph._arrays.dtypes import normalize_bools, to_kernel_dtype
from maxmorph._backend.device import CPU, Device
from maxmorph._filter_net.plane_ops import (
    EPSILON,
    INVERSE_DISTANCE_RADIUS,
    PYRAMID_FACTOR,
    FullPlaneOps,
    compute_inverse_distance_weights,
    compute_masked_sum,
)
from maxmorph._maxout.kernels import LayerSpec, make_layer_spec, run_forward
from maxmorph._maxout.packing import pack_layers
from maxmorph._utils.typing import Array

_PLANE_AXES = (-2, -1)
# On the CPU, bands bound the size of temporaries.
_BAND_PIXELS, _MIN_BAND_ROWS = 1 << 21, 256


class ArrayOps(FullPlaneOps):
    def __init__(self, device: Device, mode: str) -> None:
        super().__init__(mode)
        self._device, self._xp = device, device.xp

    def to_float(self, planes: Array) -> Array:
        return normalize_bools(planes).astype(np.float32, copy=False)

    def where(self, mask: Array, selected: Any, otherwise: Array) -> Any:
        return self._xp.where(mask, selected, otherwise)

    def zero_masked(self, planes: Array, mask: Array) -> Any:
        if planes.dtype.kind != "f":
            return normalize_bools(planes) * ~mask
        if self._device is not CPU or planes.itemsize > 8:
            return self.where(mask, False, planes)
        # `where` mispredicts branches, and a product of floats would keep NaN.
        bits = planes.view(f"i{planes.itemsize}")
        return (bits * ~mask).view(planes.dtype)

    def find_non_finite(self, planes: Array) -> Any:
        if planes.dtype.kind != "f":
            return None
        if self._device is CPU:
            with np.errstate(all="ignore"):  # a sum needs no temporary array
                if np.isfinite(planes.sum()):
                    return None
        mask = ~self._xp.isfinite(planes)
        return None if self.is_empty(mask) else mask

    def sum_windows(self, planes: Array, side: int) -> Array:
        return self._run_layers(planes, _get_box_layers(self._device, side))

    def correlate_inverse_distance(self, planes: Array) -> Array:
        return self._run_layers(planes, _get_inverse_distance_layers(self._device))

    def diffuse(self, planes: Array, mask: Array, sides: Sequence[int]) -> Array:
        layers = _get_diffusion_layers(self._device, tuple(sides))
        return self._run_layers(planes, layers, self._xp.broadcast_to(mask, planes.shape))

    def _run_layers(
        self, planes: Array, layers: Sequence[LayerSpec], missing: Array | None = None
    ) -> Array:
        output: Array = self._xp.empty(planes.shape, np.float32)
        source = to_kernel_dtype(planes)
        run_forward(self._device, source, layers, self.border_mode, 0, output, missing=missing)
        return output

    def dilate(self, mask: Array, side: int) -> Any:
        return ndimage.maximum_filter(mask, side, mode=self.border_mode, axes=_PLANE_AXES)

    def erode(self, mask: Array, side: int) -> Any:
        return ndimage.minimum_filter(mask, side, mode=self.border_mode, axes=_PLANE_AXES)

    def compute_window_maxima(self, planes: Array, side: int) -> Any:
        return self.dilate(planes, side)

    def compute_window_minima(self, planes: Array, side: int) -> Any:
        return self.erode(planes, side)

    def is_smaller_than(self, planes: Array, side: int) -> bool:
        return bool(max(planes.shape[-2:]) < side)

    def is_empty(self, mask: Array) -> bool:
        return self._device is CPU and not np.count_nonzero(mask)

    def add_masked_mean(self, values: Array, mask: Array, sums: Array, weights: Array) -> Any:
        if self._device is not CPU:
            return _get_fused_function(self._device, compute_masked_sum)(
                values, mask, sums, weights
            )
        # In place, since page faults on new arrays cost more than the arithmetic.
        weights += EPSILON
        sums /= weights
        sums *= mask
        sums += values
        return sums

    def map_bands(self, function: Callable[..., Array], halo: int, *planes: Any) -> Any:
        height, size = planes[0].shape[-2], planes[0].size
        band_rows = max(_BAND_PIXELS * height // max(size, 1), _MIN_BAND_ROWS)
        if self._device is not CPU or height <= band_rows or self.border_mode == "wrap":
            return function(*planes)
        output = None
        for top in range(0, height, band_rows):
            start, stop = max(top - halo, 0), top + band_rows + halo
            band = function(*(None if x is None else x[..., start:stop, :] for x in planes))
            if output is None:
                output = np.empty((*band.shape[:-2], height, band.shape[-1]), band.dtype)
            output[..., top : top + band_rows, :] = band[..., top - start :, :][..., :band_rows, :]
        return output

    def reduce_channels_all(self, mask: Array) -> Array:
        if mask.ndim < 3 or mask.shape[-3] < 2:
            return mask
        count = RGB_CHANNEL_COUNT if mask.shape[-3] == RGBA_CHANNEL_COUNT else mask.shape[-3]
        return functools.reduce(operator.and_, (mask[..., c : c + 1, :, :] for c in range(count)))

    def reduce_planes_all(self, mask: Array, min_side: int) -> Any:
        return mask.all(_PLANE_AXES, keepdims=True) & (not self.is_smaller_than(mask, min_side))

    def sum_blocks(self, planes: Array) -> Any:
        *leading, height, width = planes.shape
        rows, columns = -(-height // PYRAMID_FACTOR), -(-width // PYRAMID_FACTOR)
        padded_shape = (*leading, rows * PYRAMID_FACTOR, columns * PYRAMID_FACTOR)
        if padded_shape != planes.shape:
            padded = self._xp.zeros(padded_shape, planes.dtype)
            padded[..., :height, :width] = planes
            planes = padded
        blocks = planes.reshape(*leading, rows, PYRAMID_FACTOR, columns, PYRAMID_FACTOR)
        sums = blocks.sum(axis=-3, dtype=np.float32)
        # Both NumPy and CuPy reduce a short last axis slowly.
        return functools.reduce(operator.add, (sums[..., i] for i in range(PYRAMID_FACTOR)))

    def upsample(self, coarse: Array, like: Array) -> Any:
        return self.repeat_pixels(coarse)[..., : like.shape[-2], : like.shape[-1]]

    def repeat_pixels(self, coarse: Array) -> Any:
        *leading, rows, columns = coarse.shape
        if self._device is CPU:  # NumPy broadcasts slowly along a short last axis
            return coarse.repeat(PYRAMID_FACTOR, axis=-1).repeat(PYRAMID_FACTOR, axis=-2)
        blocks = self._xp.empty((*leading, rows, PYRAMID_FACTOR, columns, PYRAMID_FACTOR), "f4")
        blocks[...] = coarse[..., None, :, None]
        return blocks.reshape(*leading, rows * PYRAMID_FACTOR, columns * PYRAMID_FACTOR)

    def has_one_pixel(self, planes: Array) -> bool:
        return planes.shape[-2:] == (1, 1)

    def subtract_masks(self, positive: Array, negative: Array) -> Array:
        return positive.astype(np.int8) - negative.astype(np.int8)


# The constant filters stay on their device, so that a call makes no upload.


def _prepare_linear_layers(
    device: Device, filters: Sequence[Array], *, restores_known: bool = False
) -> tuple[LayerSpec, ...]:
    specs = [make_layer_spec(taps[None], restores_known=restores_known) for taps in filters]
    return pack_layers(device, specs, np.dtype(np.float32))


@functools.cache
def _get_box_layers(device: Device, side: int) -> tuple[LayerSpec, ...]:
    return _prepare_linear_layers(device, [np.ones((side, 1)), np.ones((1, side))])


@functools.cache
def _get_inverse_distance_layers(device: Device) -> tuple[LayerSpec, ...]:
    offsets = np.arange(-INVERSE_DISTANCE_RADIUS, INVERSE_DISTANCE_RADIUS + 1.0)
    return _prepare_linear_layers(device, [compute_inverse_distance_weights(offsets)])


@functools.cache
def _get_diffusion_layers(device: Device, sides: tuple[int, ...]) -> tuple[LayerSpec, ...]:
    filters = [np.full((side, side), side**-2) for side in sides]
    return _prepare_linear_layers(device, filters, restores_known=True)


@functools.cache
def _get_fused_function(device: Device, function: Callable[..., Any]) -> Callable[..., Any]:
    return device.fuse(function)
