"""Inference on Dask arrays, with results that do not depend on the chunks.

All of the pipeline is local but the estimate of large holes. Where those are possible, a first pass
over the image builds the pyramid lazily, and each chunk of the second pass gets its part of the
estimate. Pyramid levels mark missing pixels by NaN, so that each level is a single Dask array.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from maxmorph._arrays.axes import RGB_CHANNEL_COUNT, get_channel_axis, has_alpha
from maxmorph._arrays.validation import as_image, broadcast_mask
from maxmorph._backend import dask_interop
from maxmorph._backend.device import CPU
from maxmorph._backend.dispatch import is_masked_array
from maxmorph._backend.registry import get_array_device
from maxmorph._filter_net import interpolation
from maxmorph._filter_net.array_ops import ArrayOps
from maxmorph._filter_net.damage_detection import find_nominal_pixels
from maxmorph._filter_net.inference import filter_image, find_unfilled_planes, view_planes
from maxmorph._filter_net.inpainting import find_declared_missing, unite_masks
from maxmorph._filter_net.local_extrema import MIN_PAGE_SIZE
from maxmorph._filter_net.plan import InferencePlan, resolve_channel_axis
from maxmorph._filter_net.plane_ops import PYRAMID_FACTOR
from maxmorph._utils.typing import Array, ChannelAxis

_MIN_LEVEL_CHUNK_SIZE = 256


def filter_dask_array(
    plan: InferencePlan,
    image: Any,
    *,
    out: None = None,
    missing: ArrayLike | None = None,
    data_range: float | None = None,
    channel_axis: ChannelAxis = "auto",
) -> Any:
    import dask.array as da
    from dask.graph_manipulation import clone

    dask_interop.check_no_out(out)
    placeholder = as_image("image", dask_interop.make_placeholder("image", image))
    channel_axis = resolve_channel_axis(image, channel_axis, plan.layers[0].input_channels)
    has_mask = missing is not None
    data_range = plan.get_unchecked_data_range(image.dtype, data_range, detects_damage=not has_mask)
    masked = None
    if is_masked_array(image._meta):
        image, masked = da.ma.getdata(image), da.ma.getmaskarray(image)
    is_inpainting = has_mask or plan.detector is not None
    may_have_nan = image.dtype.kind == "f" and plan.fills_invalid_pixels
    has_invalid_pixels = may_have_nan or masked is not None
    halo = plan.get_halo(has_mask=has_mask, has_invalid_pixels=has_invalid_pixels)
    map_chunks = partial(
        dask_interop.map_chunks,
        channel_axis=channel_axis,
        wraps=plan.mode == "wrap",
        per_channel=True,
        missing=missing,
    )
    skips_alpha = has_alpha(image, channel_axis)
    settings = plan, data_range, skips_alpha

    axis, estimate = get_channel_axis(placeholder, channel_axis), None
    interpolates = is_inpainting and plan.fills_invalid_pixels and (has_mask or has_invalid_pixels)
    if interpolates:
        halo += interpolation.LARGE_HOLE_HALO - interpolation.LOCAL_HALO
    if interpolates and (has_invalid_pixels or _may_have_large_holes(missing, plan.mode)):
        # The first pass reads a clone, or Dask would keep every chunk in memory for the second.
        source, source_mask = (None if x is None else clone(x) for x in (image, masked))
        detector_halo = 0 if has_mask else plan.detector_halo
        level = map_chunks(
            partial(_mark_chunk, *settings), source, detector_halo, masked=source_mask
        )
        if axis is None:
            estimate = _estimate_lazily(level, plan.mode)
        else:
            estimate = da.moveaxis(
                _estimate_lazily(da.moveaxis(level, axis, 0), plan.mode), 0, axis
            )
    filter_chunk = partial(_filter_chunk, *settings)
    result = map_chunks(filter_chunk, image, halo, masked=masked, estimate=estimate)
    if not has_mask and (detector := plan.active_detector) and detector.infers_levels:
        result = _keep_bilevel_image(image, masked, result, axis, skips_alpha)
    if masked is None:
        return result
    if is_inpainting:
        masked = clone(masked) & find_unfilled_planes(clone(masked), axis, skips_alpha)
    return da.ma.masked_array(result, masked)


def _keep_bilevel_image(
    image: Any, masked: Any, result: Any, channel_axis: int | None, skips_alpha: bool
) -> Any:
    """Apply `DamageDetector.exclude_bilevel_images` without reading the whole image.

    A chunk is kept if it, and the first, middle and last chunks of its plane, are black and white.
    """
    plane_axes = [index for index in range(image.ndim) if index != channel_axis][-2:]
    if max(image.shape[index] for index in plane_axes) < MIN_PAGE_SIZE:
        return result
    image_axes = (*plane_axes, *([] if channel_axis is None else [channel_axis]))
    find_bilevel = partial(_find_bilevel_images, image_axes, skips_alpha)
    chunks = {} if channel_axis is None else {channel_axis: -1}
    sources = [x.rechunk(chunks) for x in (image, masked) if x is not None]
    is_bilevel: Any = True
    for fraction in 0, 0.5, 1:
        index = [
            int(fraction * (count - 1)) if axis in plane_axes else slice(None)
            for axis, count in enumerate(image.numblocks)
        ]
        is_bilevel = is_bilevel & find_bilevel(*(x.blocks[*index] for x in sources))
    select, merged = partial(_select_chunk, find_bilevel), result.rechunk(chunks)
    selected = merged.map_blocks(
        select, is_bilevel, *sources, meta=result._meta, chunks=merged.chunks
    )
    return selected.rechunk(result.chunks)


def _find_bilevel_images(
    image_axes: tuple[int, ...], skips_alpha: bool, image: Any, masked: Any = None
) -> Any:
    """Return whether each image is black and white, apart from alpha and masked pixels."""
    is_nominal = unite_masks(find_nominal_pixels(image, image.dtype), masked)
    if skips_alpha:
        is_nominal = is_nominal[..., :RGB_CHANNEL_COUNT]
    return is_nominal.all(image_axes, keepdims=True)


def _select_chunk(
    find_bilevel: Callable[..., Array],
    result: Array,
    is_bilevel: Array,
    image: Array,
    masked: Array | None = None,
) -> Any:
    device = get_array_device(image)
    with device.activate():
        if not is_bilevel.any():
            return result
        is_kept = is_bilevel & find_bilevel(image, masked)
        return device.xp.where(is_kept if masked is None else is_kept & ~masked, image, result)


def _may_have_large_holes(missing: Any, mode: str) -> bool:
    """Only one plane in host memory, such as a map of dead pixels, is read to decide this."""
    if type(missing) is not np.ndarray or missing.ndim != 2 or missing.dtype.kind not in "buif":
        return True
    mask = missing.astype(bool, copy=False)
    return bool(ArrayOps(CPU, mode).erode(mask, interpolation.LARGE_HOLE_SIZE).any())


def _filter_chunk(
    plan: InferencePlan,
    data_range: float,
    skips_alpha: bool,
    image: Array,
    channel_axis: ChannelAxis,
    **arrays: Any,
) -> Array:
    """The channels of a chunk come last."""
    axis: ChannelAxis = "auto" if skips_alpha else channel_axis
    return filter_image(
        plan, image, data_range=data_range, channel_axis=axis, is_chunk=True, **arrays
    )


def _mark_chunk(
    plan: InferencePlan,
    data_range: float,
    skips_alpha: bool,
    image: Array,
    channel_axis: int | None,
    missing: Array | None = None,
    masked: Array | None = None,
) -> Array:
    """Return a float32 copy of a chunk in which every missing pixel is NaN."""
    device = get_array_device(image)
    ops = ArrayOps(device, plan.mode)
    axis = get_channel_axis(image, channel_axis)
    planes = view_planes(image, axis, skips_alpha)
    if missing is not None:
        missing = view_planes(broadcast_mask("missing", missing, image, axis), axis, skips_alpha)
    if masked is not None:
        masked = view_planes(masked, axis, skips_alpha)
    mask = find_declared_missing(plan, planes, ops, missing, masked)
    if missing is None and plan.detector is not None:
        planes = planes if masked is None else ops.zero_masked(planes, masked)
        mask = unite_masks(mask, plan.detector.compute_mask(planes, data_range, ops))
    marked = image.astype(np.float32)
    # Every bit set is a NaN. A masked assignment would mispredict branches.
    bits = view_planes(marked.view(np.int32), axis, skips_alpha)
    bits |= -mask.astype(np.int8)
    return marked


def _estimate_lazily(level: Any, mode: str) -> Any:
    """Return `interpolation.estimate_large_holes` of a level with rows and columns last."""
    if level.numblocks[-2:] == (1, 1):
        return level.map_blocks(_estimate_block, mode, meta=level._meta)
    # Chunks that are multiples of the factor are downsampled independently.
    sizes = [max(_MIN_LEVEL_CHUNK_SIZE, *sizes) for sizes in level.chunks[-2:]]
    aligned_chunks = (*level.chunks[:-2], *(size + -size % PYRAMID_FACTOR for size in sizes))
    level = level.rechunk(aligned_chunks)
    coarse_chunks = level.chunks[:-2] + tuple(
        tuple(-(-size // PYRAMID_FACTOR) for size in sizes) for sizes in level.chunks[-2:]
    )
    coarse = level.map_blocks(_downsample_block, mode, chunks=coarse_chunks, meta=level._meta)
    coarse = coarse.rechunk(aligned_chunks)
    filled = dask_interop.map_array_chunks(
        partial(_refine_block, mode),
        coarse,
        [0] * (level.ndim - 2) + [interpolation.LEVEL_HALO] * 2,
        wraps=mode == "wrap",
        estimate=_estimate_lazily(coarse, mode),
    ).rechunk(coarse_chunks)
    padded_chunks = coarse_chunks[:-2] + tuple(
        tuple(size * PYRAMID_FACTOR for size in sizes) for sizes in coarse_chunks[-2:]
    )
    fine = filled.map_blocks(_upsample_block, mode, chunks=padded_chunks, meta=level._meta)
    return fine[..., : level.shape[-2], : level.shape[-1]]


def _unpack_level(block: Array, mode: str) -> tuple[Array, Array, ArrayOps]:
    device = get_array_device(block)
    ops, missing = ArrayOps(device, mode), device.xp.isnan(block)
    return ops.zero_masked(block, missing), missing, ops


def _estimate_block(block: Array, mode: str) -> Any:
    with get_array_device(block).activate():
        return interpolation.estimate_large_holes(*_unpack_level(block, mode))


def _downsample_block(block: Array, mode: str) -> Any:
    with get_array_device(block).activate():
        known, missing, ops = _unpack_level(block, mode)
        coarse, coarse_missing = interpolation.downsample_known(known, missing, ops)
        return ops.where(coarse_missing, np.nan, coarse)


def _refine_block(mode: str, block: Array, estimate: Array) -> Any:
    known, missing, ops = _unpack_level(block, mode)
    return interpolation.refine_level(known, missing, estimate, ops)


def _upsample_block(block: Array, mode: str) -> Any:
    device = get_array_device(block)
    with device.activate():
        return ArrayOps(device, mode).repeat_pixels(block)
