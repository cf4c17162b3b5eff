"""The training images of a `Restorer`, normalized and split for validation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from maxmorph._arrays.axes import (
    RGB_CHANNEL_COUNT,
    get_channel_axis,
    split_alpha,
    to_channels_first,
)
from maxmorph._arrays.data_range import get_dtype_name, get_max_magnitude, resolve_data_ranges
from maxmorph._arrays.namespace import get_gpu_index
from maxmorph._data.image_lists import as_images
from maxmorph._utils.errors import Argument, ArgumentError, ArgumentTypeError
from maxmorph._utils.typing import Array, ChannelAxis

MIN_IMAGE_SIDE = 16
_VALIDATION_FRACTION = 0.25
# With fewer images, a strip of each is more representative than a few whole ones.
_MIN_IMAGES_TO_SPLIT_BY_IMAGE = 12
# Larger sets are subsampled in tiles, which bounds time and memory.
_MAX_PIXELS, _MAX_VALIDATION_PIXELS, _TILE_SIZE = 2**23, 2**20, 256


class Pair(NamedTuple):
    """Float32 planes (C, H, W) as fractions of the data range. Without targets both are equal."""

    image: Array
    target: Array

    def crop(self, rows: slice, columns: slice) -> Pair:
        return Pair(self.image[:, rows, columns], self.target[:, rows, columns])


class Dataset(NamedTuple):
    training: list[Pair]
    validation: list[Pair]
    data_ranges: dict[str, float]

    @property
    def channel_count(self) -> int:
        return len(self.training[0].image)


def prepare_dataset(
    images: Any,
    targets: Any,
    data_range: float | None,
    channel_axis: ChannelAxis,
    rng: np.random.Generator,
) -> Dataset:
    image_planes = _read_planes("images", images, channel_axis)
    target_planes = (
        image_planes if targets is None else _read_planes("targets", targets, channel_axis)
    )
    if len(target_planes) != len(image_planes):
        raise ArgumentError(
            "targets",
            f"must have the length of images ({len(image_planes)}), not {len(target_planes)}",
        )
    is_rgb = all(planes.shape[-3] == RGB_CHANNEL_COUNT for planes in image_planes)
    pairs = []
    for index, (image, target) in enumerate(zip(image_planes, target_planes, strict=True)):
        if image.shape != target.shape:
            raise ArgumentError(
                "targets", "must have the shape of", Argument("images", index), index=index
            )
        if not is_rgb:
            image, target = image[..., None, :, :], target[..., None, :, :]
        pairs += [Pair(image[item], target[item]) for item in np.ndindex(image.shape[:-3])]
    data_ranges = _infer_data_ranges(image_planes + target_planes, data_range)

    def normalize(planes: Array) -> Array:
        scale = np.float64(data_ranges[get_dtype_name(planes.dtype)])
        normalized: Array = (planes / scale).astype(np.float32, order="C")
        return normalized

    pairs = [Pair(*map(normalize, pair)) for pair in _subsample_tiles(pairs, _MAX_PIXELS, rng)]
    training, validation = _split_pairs(pairs, rng)
    return Dataset(training, _subsample_tiles(validation, _MAX_VALIDATION_PIXELS, rng), data_ranges)


def _read_planes(name: str, value: Any, channel_axis: ChannelAxis) -> list[Array]:
    """Return each image as (..., C, H, W), without alpha."""
    stacks = []
    for index, image in enumerate(as_images(name, value)):
        if get_gpu_index(image) is not None:
            raise ArgumentTypeError(
                name, "must be on the CPU; to train on a GPU, set", Argument("device"), index=index
            )
        axis = get_channel_axis(image, channel_axis) if image.ndim > 2 else None
        stacks.append(to_channels_first(split_alpha(image, channel_axis)[0], axis))
        if min(size := stacks[-1].shape[-2:]) < MIN_IMAGE_SIDE:
            raise ArgumentError(
                name, f"must be at least {MIN_IMAGE_SIDE} pixels a side, not {size}", index=index
            )
    return stacks


def _infer_data_ranges(images: Sequence[Array], given: float | None) -> dict[str, float]:
    try:
        return resolve_data_ranges(images, given, {})
    except ArgumentError:
        names = {get_dtype_name(image.dtype) for image in images}
        if given is not None or len(names) > 1:
            raise
        # With one dtype any scale is consistent.
        return {names.pop(): get_max_magnitude(images)}


def _subsample_tiles(pairs: list[Pair], max_pixels: int, rng: np.random.Generator) -> list[Pair]:
    if sum(pair.image[0].size for pair in pairs) <= max_pixels:
        return pairs

    def split_axis(length: int) -> list[slice]:
        edges = np.linspace(0, length, max(length // _TILE_SIZE, 1) + 1).astype(int)
        return [*map(slice, edges[:-1], edges[1:])]

    tiles = [
        pair.crop(rows, columns)
        for pair in pairs
        for rows in split_axis(pair.image.shape[1])
        for columns in split_axis(pair.image.shape[2])
    ]
    tiles = [tiles[index] for index in rng.permutation(len(tiles))]
    # Half of the budget goes to the tiles that changed most, or rare damage could be missed.
    pixel_counts = np.cumsum([tile.image[0].size for tile in tiles])
    count = max(int(pixel_counts.searchsorted(max_pixels)), 2)
    tiles[count // 2 :] = sorted(tiles[count // 2 :], key=lambda tile: -_sum_changes(tile))
    return tiles[:count]


def _sum_changes(pair: Pair) -> float:
    if np.may_share_memory(*pair):
        return 0.0
    return float(np.square(np.subtract(*pair, dtype=np.float32)).sum())


def _split_pairs(pairs: list[Pair], rng: np.random.Generator) -> tuple[list[Pair], list[Pair]]:
    """Hold out a quarter of the pixels, with about a quarter of the degradation."""
    if len(pairs) >= _MIN_IMAGES_TO_SPLIT_BY_IMAGE:
        shuffled = [pairs[index] for index in rng.permutation(len(pairs))]
        ranked, period = sorted(shuffled, key=_sum_changes, reverse=True), 4
        return [x for i, x in enumerate(ranked) if i % period != 1], ranked[1::period]
    training, validation = zip(*map(_split_strip, pairs), strict=True)
    return list(training), list(validation)


def _split_strip(pair: Pair) -> tuple[Pair, Pair]:
    """Hold out the strip, along any of the four edges, whose content is most representative."""
    energy = np.square(pair.image - pair.target).sum(0)
    if not energy.any():
        energy = np.square(np.diff(pair.image, axis=1, prepend=pair.image[:, :1])).sum(0)
    splits, whole = [], slice(None)
    for axis, length in enumerate(energy.shape):
        width = round(_VALIDATION_FRACTION * length)
        for kept, held_out in (np.s_[:-width], np.s_[-width:]), (np.s_[width:], np.s_[:width]):
            splits.append([(whole, span) if axis else (span, whole) for span in (kept, held_out)])
    expected = _VALIDATION_FRACTION * energy.sum()
    training, validation = min(
        splits, key=lambda split: abs(energy[split[1]].sum() ** 0.5 - expected**0.5)
    )
    return pair.crop(*training), pair.crop(*validation)
