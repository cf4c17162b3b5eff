"""Sampling of training batches on the device that trains."""

from __future__ import annotations

import functools
import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from maxmorph._arrays.data_range import get_dtype_name
from maxmorph._arrays.dtypes import get_native_dtype
from maxmorph._arrays.namespace import get_gpu_index
from maxmorph._arrays.validation import as_numeric_array
from maxmorph._backend.device import CPU, Device
from maxmorph._data.degradations import Degradation
from maxmorph._data.device_random import DeviceGenerator
from maxmorph._filter_net.array_ops import ArrayOps
from maxmorph._filter_net.interpolation import estimate_large_holes, interpolate
from maxmorph._filter_net.layers import compute_halo, get_channel_counts
from maxmorph._filter_net.training.config import NetworkSpec, TrainingConfig
from maxmorph._filter_net.training.dataset import Dataset, Normalization
from maxmorph._utils.errors import ArgumentError, ArgumentTypeError
from maxmorph._utils.typing import Array


class Batch(NamedTuple):
    """Float32 patches of shape (N, C, H, W), with intensities from 0 to 1."""

    inputs: Array  # with the missing pixels initialised
    targets: Array
    # Float32 (N, 1, H, W): 1 where the error counts. None if it counts everywhere.
    loss_mask: Array | None = None
    # Bool (N, 1, H, W) or (N, C, H, W), for a net with `keep_undamaged`.
    missing: Array | None = None


class _PixelPool(NamedTuple):
    """The images of one channel are concatenated in one row of `pixels`."""

    pixels: Array
    scale: float


class _SizeGroup(NamedTuple):
    """The images that give patches of one size; see PatchSource in csrc/core/patch_sampling.h."""

    batch_shape: tuple[int, int, int]
    image_table: Array


class PatchSampler:
    """A degraded patch is an independent image, so it also teaches the border mode.

    A given target depends on pixels outside the patch, so there the outer `halo` pixels are context
    and do not count in the loss, except along the edges of the image.
    """

    def __init__(
        self,
        device: Device,
        dataset: Dataset,
        normalizations: Mapping[str, Normalization],
        spec: NetworkSpec,
        config: TrainingConfig,
        seed: int,
    ) -> None:
        self._device, self._spec, self.seed = device, spec, seed
        self._halo, self._ops = compute_halo(spec.layers), ArrayOps(device, spec.mode)
        channel_count = get_channel_counts(spec.layers[0])[0]
        self._inputs = _make_pool(device, dataset.inputs, channel_count, normalizations)
        if dataset.targets:
            self._targets = _make_pool(device, dataset.targets, channel_count, normalizations)
        # For a net with one input channel, each plane is an image.
        counts = [math.prod(x.shape[:-2]) // channel_count for x in dataset.inputs]
        shapes = np.repeat(
            np.array([x.shape[-2:] for x in dataset.inputs], np.int64), counts, axis=0
        )

        self._degrade = degrade = config.degrade
        if isinstance(degrade, Degradation):
            self._degrade = degrade.prepare(device, min(config.patch_size, int(shapes.max())), seed)
        elif degrade is not None:
            if device is not CPU:
                raise ArgumentTypeError(
                    "degrade", "must be a named degradation on a GPU, not a function"
                )
            self._passes_rng = _has_rng_parameter(degrade)

        side = config.patch_size + (2 * self._halo if degrade is None else 0)
        indices_by_size = defaultdict(list)
        for index, size in enumerate(np.minimum(shapes, side).tolist()):
            indices_by_size[tuple(size)].append(index)
        self._groups, areas = [], []
        for (height, width), indices in indices_by_size.items():
            # Small images give more patches, up to the number of distinct positions.
            position_count = int((shapes[indices] - (height - 1, width - 1)).prod(axis=1).sum())
            count = min(config.batch_size * side**2 // (height * width), position_count)
            batch_shape = max(config.batch_size, count), height, width
            self._groups.append(_SizeGroup(batch_shape, _make_image_table(device, shapes, indices)))
            areas.append(shapes[indices].prod(axis=1).sum())
        self._cumulative_areas = np.cumsum(areas)

    def sample_group(self, rng: np.random.Generator) -> int:
        """Return the index of a patch size, with a probability proportional to its images' area."""
        return int(self._cumulative_areas.searchsorted(rng.random() * self._cumulative_areas[-1]))

    def sample_fixed_batches(self, count: int) -> list[Batch]:
        rng = np.random.default_rng(self.seed)
        steps = self._device.xp.arange(count, dtype=np.int64)
        return [
            self.sample_batch(self.sample_group(rng), steps[i : i + 1], rng) for i in range(count)
        ]

    def sample_batch(self, group_index: int, step: Array, rng: np.random.Generator) -> Batch:
        """Return the batch of `step`, an int64 counter of shape (1,) on the device."""
        group, degrade, loss_mask, mask = self._groups[group_index], self._degrade, None, None
        if degrade is None:  # no flips: the mapping from inputs to targets may have a direction
            loss_mask = self._device.xp.empty(group.batch_shape, np.float32)
            inputs = self._crop_patches(self._inputs, group, step, flips=False)
            targets = self._crop_patches(
                self._targets, group, step, flips=False, loss_mask=loss_mask
            )
            loss_mask = loss_mask[:, None]
        else:
            targets = self._crop_patches(self._inputs, group, step, flips=True)
            if isinstance(degrade, Degradation):
                generator = DeviceGenerator(self._device, self.seed, step)
                inputs, mask = degrade.degrade_patches(targets, generator)
            else:
                function = functools.partial(degrade, rng=rng) if self._passes_rng else degrade
                inputs = _apply_degrade_function(function, targets)
        if not self._spec.keep_undamaged:
            return Batch(inputs, targets, loss_mask)
        inputs, missing = self._initialize_missing(inputs, mask)
        return Batch(inputs, targets, loss_mask, missing)

    def _initialize_missing(self, inputs: Array, mask: Array | None) -> tuple[Array, Array]:
        """Return the first layer's input and the missing pixels; without `mask`, the zeros."""
        known = inputs if mask is None else inputs * ~mask
        if not self._spec.interpolate:
            return known, known == 0
        missing = known == 0 if mask is None else mask
        estimator = functools.partial(estimate_large_holes, ops=self._ops, empty_value=0.0)
        return interpolate(known, missing, self._ops, estimator), missing

    def _crop_patches(
        self,
        pool: _PixelPool,
        group: _SizeGroup,
        step: Array,
        *,
        flips: bool,
        loss_mask: Array | None = None,
    ) -> Array:
        """The positions depend only on the seed and `step`, so they agree in all channels."""
        xp, channel_count = self._device.xp, len(pool.pixels)
        patches = xp.empty((channel_count, *group.batch_shape), np.float32)
        for channel in range(channel_count):
            source = group.image_table, pool.pixels[channel], pool.scale
            geometry = flips, self._halo, self._spec.mode == "wrap"
            outputs = patches[channel], None if channel else loss_mask
            self._device.run_kernel("sample_patches", self.seed, step, *source, *geometry, *outputs)
        batch: Array = (
            xp.ascontiguousarray(patches.swapaxes(0, 1))
            if channel_count > 1
            else patches[0][:, None]
        )
        return batch


def _has_rng_parameter(function: Callable[..., Array]) -> bool:
    try:
        return "rng" in inspect.signature(function).parameters
    except ValueError:  # a compiled function may have no signature
        return False


def _apply_degrade_function(function: Callable[[Array], Array], clean: Array) -> Array:
    """Call `function` on each patch, as (H, W) or, with several channels, as (H, W, C)."""
    degraded = clean.copy()
    for planes in degraded:
        patch = planes[0] if len(planes) == 1 else np.moveaxis(planes, 0, -1)
        result = as_numeric_array("the result of degrade", function(patch))
        if result.shape != patch.shape or result.dtype.kind != "f":
            raise ArgumentError(
                "degrade",
                f"must return floats of its argument's shape {patch.shape}, "
                f"not {result.dtype} of shape {result.shape}",
            )
        patch[...] = result
    return degraded


def _make_image_table(device: Device, shapes: Array, indices: list[int]) -> Array:
    """Describe the images at `indices` of a pool, given the shapes of all."""
    areas = shapes.prod(axis=1)
    starts = areas.cumsum() - areas
    columns = np.column_stack([starts[indices], shapes[indices], areas[indices].cumsum()])
    table: Array = device.xp.asarray(np.ascontiguousarray(columns, np.int64))
    return table


def _make_pool(
    device: Device,
    arrays: Sequence[Array],
    channel_count: int,
    normalizations: Mapping[str, Normalization],
) -> _PixelPool:
    """Copy arrays of shape (..., C, H, W) to the device, in their own dtype if it is small."""
    dtype = get_native_dtype(arrays[0].dtype)
    keeps_dtype = dtype.itemsize < 4 and dtype.kind != "f"
    keeps_dtype &= all(get_native_dtype(array.dtype) == dtype for array in arrays)
    keeps_dtype &= not normalizations[get_dtype_name(dtype)].offset
    # Host arrays are assembled on the host, so that many small ones take one upload.
    xp = np if all(get_gpu_index(array) is None for array in arrays) else device.xp
    shape = channel_count, sum(array.size for array in arrays) // channel_count
    pixels, start = xp.empty(shape, dtype if keeps_dtype else np.float32), 0
    for array in arrays:
        if not keeps_dtype:
            data_range, offset = normalizations[get_dtype_name(array.dtype)]
            array = array.astype(np.float64)
            array -= offset
            array /= data_range
        stop = start + array.size // channel_count
        for channel in range(channel_count):
            values = array if channel_count == 1 else array[..., channel, :, :]
            pixels[channel, start:stop].reshape(values.shape)[...] = xp.asarray(values)
        start = stop
    scale = 1 / normalizations[get_dtype_name(dtype)].data_range if keeps_dtype else 1.0
    return _PixelPool(device.xp.asarray(pixels), scale)
