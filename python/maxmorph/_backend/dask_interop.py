"""Lazy, chunkwise evaluation of local functions on Dask arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from maxmorph._arrays.axes import get_channel_axis
from maxmorph._arrays.namespace import get_gpu_index, get_loaded_class, to_host
from maxmorph._arrays.validation import as_image, as_numeric_array, broadcast_mask
from maxmorph._backend.cpu_runtime import get_num_threads, set_num_threads
from maxmorph._backend.registry import get_array_device
from maxmorph._utils.errors import ArgumentError, ArgumentTypeError
from maxmorph._utils.refcounted_context import RefcountedContext
from maxmorph._utils.typing import Array, ChannelAxis


def is_dask_array(value: object) -> bool:
    return isinstance(value, get_loaded_class("dask.array", "Array"))


def make_placeholder(name: str, array: Any) -> Array:
    """Return a zero-stride NumPy array with the shape and dtype of `array`, for validation."""
    if np.isnan(array.shape).any():
        raise ArgumentError(name, "has chunks of unknown size: call compute_chunk_sizes() first")
    return np.broadcast_to(np.zeros((), array.dtype), array.shape)


def map_array_chunks(
    function: Callable[..., Array],
    array: Any,
    halos: Sequence[int],
    *,
    wraps: bool | Sequence[bool] = False,
    **masks: Any,
) -> Any:
    """Return function(array, **masks) as a lazy array with the chunks of `array`.

    Parameters
    ----------
    function : callable
        It must be picklable. A trial call on one element determines the result's dtype.
    array : dask.array.Array
    halos : sequence of int
        The radius of dependence along each leading axis. Any further axes reach `function` in one
        chunk, and the result may have any axes in their place.
    wraps : bool or sequence of bool
        Whether opposite edges are adjacent, for all axes or for each.
    **masks : array_like or None
        Each has the length of `array` on the leading axes, and as many axes. `function` gets the
        matching chunk, on the device of the array's chunk. None is not passed on.
    """
    import dask.array as da

    make_placeholder("input", array)
    rank = len(halos)
    periodic = [wraps] * rank if isinstance(wraps, bool) else list(wraps)
    masks = {name: _to_dask_array(name, mask) for name, mask in masks.items() if mask is not None}
    for name, mask in masks.items():
        if mask.ndim != array.ndim or mask.shape[:rank] != array.shape[:rank]:
            raise ArgumentError(
                name, f"must have the input's shape {array.shape}, not {mask.shape}"
            )
    chunks = [_merge_chunks(sizes, halo) for sizes, halo in zip(array.chunks, halos, strict=False)]
    depths = {axis: halo if len(chunks[axis]) > 1 else 0 for axis, halo in enumerate(halos)}
    arrays = [x.rechunk((*chunks, *x.shape[rank:])) for x in (array, *masks.values())]

    apply = partial(_apply_to_blocks, function, list(masks))
    trial = apply([np.zeros((1,) * rank + x.shape[rank:], x.dtype) for x in arrays])
    trailing_chunks = [(length,) for length in trial.shape[rank:]]
    return da.map_overlap(
        partial(_filter_chunk, apply, chunks, depths, periodic),
        *arrays,
        depth=depths,
        boundary=dict.fromkeys(range(array.ndim), "none")
        | {axis: "periodic" for axis in range(rank) if periodic[axis]},
        trim=False,  # Dask cannot trim a result whose other axes have changed
        align_arrays=False,
        chunks=(*chunks, *trailing_chunks),
        drop_axis=list(range(trial.ndim, array.ndim)),
        new_axis=list(range(array.ndim, trial.ndim)) or None,
        meta=da.utils.meta_from_array(array, trial.ndim, trial.dtype),
        token="maxmorph",
    ).rechunk((*array.chunks[:rank], *trailing_chunks))


def map_chunks(
    function: Callable[..., Array],
    image: Any,
    halo: int,
    channel_axis: ChannelAxis,
    *,
    wraps: bool = False,
    per_channel: bool = False,
    **masks: Any,
) -> Any:
    """Return function(image, channel_axis=..., **masks) as a lazy array with the image's chunks.

    This is `map_array_chunks` with `halo` on the rows and columns. `function` gets all channels,
    on the last axis, and each mask with its chunk's shape or without the channel axis. It may
    return any axes after the columns. With `per_channel`, that is one axis of channels, of any
    length, which is moved back to `channel_axis`.
    """
    import dask.array as da

    axis = get_channel_axis(as_image("image", make_placeholder("image", image)), channel_axis)
    arrays = {k: _broadcast_lazily(k, x, image, axis) for k, x in masks.items() if x is not None}
    if axis is not None:
        arrays = {name: da.moveaxis(mask, axis, -1) for name, mask in arrays.items()}
    result = map_array_chunks(
        partial(_apply_to_image, function, None if axis is None else -1),
        image if axis is None else da.moveaxis(image, axis, -1),
        [0] * (image.ndim - 2 - (axis is not None)) + [halo, halo],
        wraps=wraps,
        **arrays,
    )
    if not per_channel or axis is None:
        return result
    result = da.moveaxis(result, -1, axis)
    return result.rechunk(image.chunks) if result.shape == image.shape else result


def check_no_out(out: object, name: str = "out") -> None:
    if out is not None:
        raise ArgumentTypeError(
            name, "cannot be used with a Dask array: call store or to_zarr on the result"
        )


def _to_dask_array(name: str, value: Any) -> Any:
    import dask.array as da

    if is_dask_array(value):
        as_numeric_array(name, make_placeholder(name, value))
        return value
    # The graph carries the mask to workers, whose GPUs may differ from the caller's.
    return da.from_array(to_host(as_numeric_array(name, value)))


def _broadcast_lazily(name: str, value: Any, image: Any, axis: int | None) -> Any:
    """Return `broadcast_mask` as a Dask array."""
    import dask.array as da

    mask = _to_dask_array(name, value)
    placeholders = np.broadcast_to(False, mask.shape), make_placeholder("image", image)
    shape = broadcast_mask(name, *placeholders, axis).shape
    if mask.shape == shape:
        return mask
    mask = da.broadcast_to(mask, [length for i, length in enumerate(shape) if i != axis])
    return mask if axis is None else da.expand_dims(mask, axis)


def _merge_chunks(sizes: tuple[int, ...], halo: int) -> tuple[int, ...]:
    """Merge adjacent chunks until each is as long as `halo`, as `map_overlap` requires."""
    from dask.array.overlap import ensure_minimum_chunksize

    if sum(sizes) <= halo:
        return (sum(sizes),)
    return tuple(ensure_minimum_chunksize(halo, sizes))


def _apply_to_image(
    function: Callable[..., Array], axis: int | None, image: Array, /, **masks: Array
) -> Array:
    masks = {name: x if x.shape == image.shape else x[..., 0] for name, x in masks.items()}
    return function(image, channel_axis=axis, **masks)


def _apply_to_blocks(
    function: Callable[..., Array], mask_names: Sequence[str], blocks: Sequence[Array]
) -> Array:
    array, *masks = blocks
    device = get_array_device(array)
    with device.activate():
        move = to_host if get_gpu_index(array) is None else device.xp.asarray
        return function(array, **dict(zip(mask_names, map(move, masks), strict=True)))


@contextmanager
def _use_single_thread() -> Iterator[None]:
    thread_count = get_num_threads()
    set_num_threads(1)
    try:
        yield
    finally:
        set_num_threads(thread_count)


# Dask already runs one task on each core.
_single_thread_per_task = RefcountedContext(_use_single_thread)


def _filter_chunk(
    apply: Callable[[Sequence[Array]], Array],
    chunks: Sequence[Sequence[int]],
    depths: dict[int, int],
    periodic: Sequence[bool],
    *blocks: Array,
    block_id: tuple[int, ...],
) -> Array:
    with _single_thread_per_task:
        result = apply(blocks)
    interior = []
    for axis, depth in depths.items():
        start = depth if periodic[axis] or block_id[axis] else 0
        interior.append(slice(start, start + chunks[axis][block_id[axis]]))
    return result[tuple(interior)] if interior else result
