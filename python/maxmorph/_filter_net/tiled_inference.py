"""Inference with damage detection on large host arrays, in memory that does not grow with them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from maxmorph._arrays.namespace import may_share_memory
from maxmorph._backend.device import CPU, Device
from maxmorph._feature_graph.tiling import Box
from maxmorph._filter_net import residual_gating
from maxmorph._filter_net.array_ops import ArrayOps
from maxmorph._filter_net.damage_detection import find_bilevel_images
from maxmorph._filter_net.inpainting import PreparedInput
from maxmorph._filter_net.plan import InferencePlan
from maxmorph._filter_net.plane_inference import prepare_planes, write_result
from maxmorph._maxout.kernels import LayerSpec
from maxmorph._utils.typing import Array

# Detection has up to 35 bytes of temporaries for each sample.
_MAX_TILE_SAMPLES = 1 << 19
# The halos of tiles cost time, which a moderate image does not repay in memory.
_MIN_TILE_COUNT = 4


def should_use_tiles(plan: InferencePlan, device: Device, planes: Array, target: Array) -> bool:
    """Return whether detection would need large temporaries, and the whole pipeline is local."""
    return (
        planes.size > _MIN_TILE_COUNT * _MAX_TILE_SAMPLES
        and device is CPU
        and plan.active_detector is not None
        and plan.mode != "wrap"
        and not may_share_memory(planes, target)
        and ArrayOps(CPU, plan.mode).find_non_finite(planes) is None
    )


def filter_tiles(
    plan: InferencePlan,
    layers: Sequence[LayerSpec],
    planes: Array,
    target: Array,
    data_range: float,
) -> None:
    """Run detection, interpolation and the layers on one part of `planes` at a time."""
    detector, ops = plan.active_detector, ArrayOps(CPU, plan.mode)
    assert detector is not None
    detector.check_image(planes)
    image_box = Box(0, planes.shape[-2], 0, planes.shape[-1])
    halo = plan.get_halo(has_mask=False, has_invalid_pixels=False)
    output_halo = plan.layer_halo + (plan.gate is not None) * residual_gating.HALO

    def filter_tile(source: Array, output: Array, tile: Box) -> None:
        outer, inner = (tile.expand(x, x).intersect(image_box) for x in (halo, output_halo))
        source = source[..., *outer.slices]
        prepared = prepare_planes(plan, CPU, source, data_range, is_chunk=True)
        # The layers cost most, and need less context than the detection.
        crop = ..., *inner.translate(-outer.top, -outer.left).slices
        prepared = PreparedInput(*(None if x is None else x[crop] for x in prepared))
        result = np.empty(source[crop].shape, output.dtype)
        write_result(CPU, layers, plan.mode, source[crop], prepared, result, plan.gate is not None)
        output[..., *tile.slices] = result[..., *tile.translate(-inner.top, -inner.left).slices]

    side = max(math.isqrt(_MAX_TILE_SAMPLES // planes.shape[-3]) - 2 * halo, 4 * halo)
    for images in _split_batch(planes.shape):
        source, output = planes[images], target[images]
        is_bilevel = detector.infers_levels
        for tile in image_box.generate_tiles(side):
            filter_tile(source, output, tile)
            if np.any(is_bilevel):
                is_bilevel = is_bilevel & find_bilevel_images(source[..., *tile.slices], ops)
        if np.any(is_bilevel):
            np.copyto(output, source, where=is_bilevel)


def _split_batch(shape: tuple[int, ...]) -> Iterator[tuple[Any, ...]]:
    """Yield indices of groups of images (C, H, W) that have at most the samples of one tile."""
    if len(shape) <= 3:
        yield ()
        return
    step = max(_MAX_TILE_SAMPLES // math.prod(shape[-3:]), 1)
    for index in np.ndindex(shape[:-4]):
        for start in range(0, shape[-4], step):
            yield *index, slice(start, start + step)
