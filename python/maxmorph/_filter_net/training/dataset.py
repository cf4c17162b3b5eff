"""The images of a fit, validated and viewed as (C, H, W)."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from maxmorph._arrays.axes import get_channel_axis, split_alpha, to_channels_first
from maxmorph._arrays.data_range import (
    estimate_bright_level,
    get_dtype_name,
    get_max_magnitude,
    resolve_data_ranges,
)
from maxmorph._data.image_lists import as_images
from maxmorph._filter_net.plan import check_channel_count, resolve_channel_axis
from maxmorph._utils.errors import Argument, ArgumentError
from maxmorph._utils.typing import Array, ChannelAxis

_OUTLIER_RATIO = 50


class Normalization(NamedTuple):
    """Training sees (pixel - offset) / data_range."""

    data_range: float
    offset: float = 0.0


@dataclass(frozen=True)
class Dataset:
    """Each item of `inputs` and `targets` is one argument's image or batch, as (..., C, H, W)."""

    inputs: Sequence[Array]
    targets: Sequence[Array]  # empty without pairs

    @property
    def arrays(self) -> list[Array]:
        return [*self.inputs, *self.targets]

    def select_channel_count(self, channel_count: int) -> Dataset:
        def select(arrays: Sequence[Array]) -> list[Array]:
            return [array for array in arrays if array.shape[-3] == channel_count]

        return Dataset(select(self.inputs), select(self.targets))

    def split_validation(self, fraction: float, seed: int) -> tuple[Dataset, Dataset]:
        """Return the training and validation sets: whole images, or the bottom rows of a few."""
        inputs, targets = unstack_images(self.inputs), unstack_images(self.targets)
        count = len(inputs)
        held_out = set(np.random.default_rng(seed).permutation(count)[: round(fraction * count)])
        by_image = fraction * count >= 1 and len(held_out) < count
        if not by_image and min(image.shape[1] for image in inputs) < 2:
            raise ArgumentError("validation", "needs more images, or images of several rows")

        def select(images: list[Array], is_validation: bool) -> list[Array]:
            if by_image:
                return [x for i, x in enumerate(images) if (i in held_out) == is_validation]
            rows = [min(max(round((1 - fraction) * x.shape[1]), 1), x.shape[1] - 1) for x in images]
            pairs = zip(images, rows, strict=True)
            return [x[:, row:] if is_validation else x[:, :row] for x, row in pairs]

        training, validation = (
            Dataset(select(inputs, x), select(targets, x)) for x in (False, True)
        )
        return training, validation

    def check_outliers(self, data_range: float | None) -> None:
        """Raise if a few hot pixels beyond `data_range` would dominate the squared error."""
        for name, images in ("images", self.inputs), ("targets", self.targets):
            _check_outliers(name, images, data_range or 0)

    def compute_normalizations(
        self, given: float | None, stored: Mapping[str, float], *, is_scale_free: bool
    ) -> dict[str, Normalization]:
        """Return the normalization for each dtype name.

        If `is_scale_free`, any range serves, unless two dtypes must be brought to one scale.
        """
        groups = self._group_by_dtype()
        if is_scale_free and given is None and len(groups) == 1:
            return {name: Normalization(get_max_magnitude(x) or 1.0) for name, x in groups.items()}
        data_ranges = resolve_data_ranges(self.arrays, given, stored)
        return {name: Normalization(data_range) for name, data_range in data_ranges.items()}

    def compute_equivariant_normalizations(
        self, given: float | None, *, is_offset_free: bool
    ) -> dict[str, Normalization]:
        """Return normalizations for an equivariant net, which accepts data on any scale.

        A degradation's strength refers to the data range, so that is used if the pixels fit it. If
        not, or if `is_offset_free`, the extent of the values is. Removing a large offset preserves
        the precision of the float32 gradients.
        """
        groups = self._group_by_dtype()
        if len(groups) > 1 or not is_offset_free:
            try:
                return self.compute_normalizations(given, {}, is_scale_free=False)
            except ArgumentError:
                if self.targets and len(groups) > 1:  # inputs and targets need a common scale
                    raise
        return {name: _normalize_extent(images, given) for name, images in groups.items()}

    def _group_by_dtype(self) -> dict[str, list[Array]]:
        groups = defaultdict(list)
        for array in self.arrays:
            groups[get_dtype_name(array.dtype)].append(array)
        return groups


def make_dataset(
    images: Any, targets: Any, channel_axis: ChannelAxis, input_channels: int
) -> Dataset:
    """Validate the arguments of `fit` for a net with `input_channels`, and drop alpha."""
    inputs = as_images("images", images)
    targets = [] if targets is None else as_images("targets", targets)
    if targets and len(targets) != len(inputs):
        raise ArgumentError(
            "targets", f"must have one image for each of images ({len(inputs)}), not {len(targets)}"
        )
    for index, (image, target) in enumerate(zip(inputs, targets, strict=False)):
        if image.shape != target.shape:
            raise ArgumentError(
                "targets",
                "must have the shape of",
                Argument("images", index),
                f"{image.shape}, not {target.shape}",
                index=index,
            )

    def view_planes(image: Array) -> Array:
        axis = resolve_channel_axis(image, channel_axis, input_channels) if image.ndim > 2 else None
        return to_channels_first(split_alpha(image, axis)[0], get_channel_axis(image, axis))

    dataset = Dataset([view_planes(x) for x in inputs], [view_planes(x) for x in targets])
    for index, planes in enumerate(dataset.inputs):
        check_channel_count(Argument("images", index), input_channels, planes.shape[-3])
    return dataset


def unstack_images(arrays: Sequence[Array]) -> list[Array]:
    """Return each image of each batch, as a (C, H, W) view."""
    return [array[index] for array in arrays for index in np.ndindex(array.shape[:-3])]


def _normalize_extent(images: Sequence[Array], given: float | None) -> Normalization:
    low, high = min(float(x.min()) for x in images), max(float(x.max()) for x in images)
    # Without an offset, integer pixels stay in their dtype during the fit.
    offset = low if low < 0 or low > high - low else 0.0
    return Normalization(given or high - offset or 1.0, offset)


def _check_outliers(name: str, images: Sequence[Array], allowed_magnitude: float) -> None:
    wide_images = {index: image for index, image in enumerate(images) if image.itemsize > 1}
    levels: dict[str, float] = defaultdict(float)
    for image in wide_images.values():
        dtype_name = get_dtype_name(image.dtype)
        levels[dtype_name] = max(levels[dtype_name], estimate_bright_level(image))
    for index, image in wide_images.items():
        level, peak = levels[get_dtype_name(image.dtype)], get_max_magnitude([image])
        if 0 < _OUTLIER_RATIO * level < peak > allowed_magnitude:
            raise ArgumentError(
                name,
                f"must have no outliers, but a few pixels reach {peak:g} where the others stay "
                f"within {level:g}; clip them, or give a",
                Argument("data_range"),
                "that includes them",
                index=index,
            )
