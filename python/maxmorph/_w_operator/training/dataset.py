"""The labelled images of a fit: validated, and divided into cross-validation groups."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from maxmorph._arrays.axes import get_channel_axis, split_alpha, to_channels_first
from maxmorph._arrays.validation import as_numeric_array
from maxmorph._data.image_lists import as_images, check_on_cpu, to_bool_mask
from maxmorph._data.label_encoding import IGNORED, encode_labels
from maxmorph._feature_graph.input_image import InputImage
from maxmorph._feature_graph.tiling import Box
from maxmorph._utils.errors import Argument, ArgumentError
from maxmorph._utils.typing import Array, ChannelAxis
from maxmorph._w_operator.levels import ConstantLabelValue
from maxmorph._w_operator.training.input_scaling import infer_input_spec
from maxmorph._w_operator.training.presets import MAX_THIN_CORE_FRACTION, THIN_EROSION_SIZE
from maxmorph.ndimage import minimum_filter


class Group(NamedTuple):
    """An image, or a region of the only image, that cross-validation holds out as a whole."""

    image: InputImage
    labels: Array  # the class index of each pixel of the image, or IGNORED
    box: Box


class TrainingSet:
    def __init__(
        self,
        inputs: Any,
        targets: Any,
        masks: Any,
        ignore_label: Any,
        data_range: float | None,
        channel_axis: ChannelAxis,
    ) -> None:
        arrays, targets, masks, names = _unbatch_examples(inputs, targets, masks, channel_axis)
        if ignore_label is not None:
            masks = [
                _exclude_label(x, m, ignore_label) for x, m in zip(targets, masks, strict=True)
            ]
        self.classes, label_images = encode_labels(targets, masks, names)
        if len(self.classes) < 2:
            raise ArgumentError(
                names[0],
                "and the other targets must have two classes or more inside the masks and besides",
                Argument("ignore_label"),
                f"but have only {self.classes.tolist()}",
            )
        self.background_class = int(np.argmax(self._count_classes(label_images)))
        for labels, mask in zip(label_images, masks, strict=True):
            if mask is not None:
                labels[~mask] = IGNORED

        self.labelled_counts = self._count_classes(label_images)
        self.pixel_count = sum(labels.size for labels in label_images)
        self.input_spec = infer_input_spec(arrays, label_images, data_range)
        images = [InputImage(x, self.input_spec.get_limits(x.dtype)) for x in arrays]
        groups = [Group(x, y, x.box) for x, y in zip(images, label_images, strict=True)]
        self.constant_value = self._find_constant_value(groups)
        if self.constant_value is not None:
            for image, labels, box in groups:
                labels[~self.constant_value.find_other_pixels(image, box)] = IGNORED
        self.class_counts = self._count_classes(label_images)  # of the pixels to learn from
        groups = [group for group in groups if group.labels.min() != IGNORED]
        self.image_count = len(groups)
        self.groups = groups if len(groups) > 1 else _split_into_regions(groups[0])

    def _count_classes(self, label_images: Sequence[Array]) -> Array:
        indices = range(len(self.classes))
        return np.array([sum(np.count_nonzero(x == i) for x in label_images) for i in indices])

    def _find_constant_value(self, groups: list[Group]) -> ConstantLabelValue | None:
        if not self.input_spec.is_binary:
            return None
        nonzero = self._count_classes(
            [labels[image.find_pixels(box, is_nonzero=True)] for image, labels, box in groups]
        )
        zero = self._count_classes([group.labels for group in groups]) - nonzero
        for is_nonzero, counts, other_counts in (False, zero, nonzero), (True, nonzero, zero):
            if np.count_nonzero(counts) == 1 and np.count_nonzero(other_counts) > 1:
                return ConstantLabelValue(is_nonzero, int(np.argmax(counts)))
        return None


def has_thin_foreground(dataset: TrainingSet) -> bool:
    """Return whether the classes besides the commonest consist of strokes or specks."""
    background, pixel_count, core_count = int(dataset.class_counts.argmax()), 0, 0
    for _, labels, box in dataset.groups:
        is_foreground = (labels[box.slices] != background) & (labels[box.slices] != IGNORED)
        pixel_count += int(np.count_nonzero(is_foreground))
        core_count += int(np.count_nonzero(minimum_filter(is_foreground, THIN_EROSION_SIZE)))
    return core_count <= MAX_THIN_CORE_FRACTION * pixel_count


def _exclude_label(target: Array, mask: Array | None, ignore_label: Any) -> Array:
    """Return `mask` without the pixels of `target` that equal `ignore_label`."""
    label = as_numeric_array("ignore_label", ignore_label)
    if label.shape not in ((), (3,), (4,)) or label.size > np.prod(target.shape[2:]):
        raise ArgumentError(
            "ignore_label", f"must be a number, or a colour of the targets, not {ignore_label!r}"
        )
    pixels = np.atleast_3d(target)[..., : max(label.size, 3)]
    is_equal = np.isnan(pixels) if np.isnan(label).any() else pixels == label
    is_labelled: Array = ~is_equal.all(-1)
    return is_labelled if mask is None else is_labelled & mask


def _drop_constant_alpha(images: list[Array], channel_axis: ChannelAxis) -> list[Array]:
    """Drop the fourth channels, unless they vary and all colour images have one."""
    colours, alphas = zip(*(split_alpha(image, channel_axis) for image in images), strict=True)
    has_rgb = any(image.ndim > 2 and image.shape[-1] == 3 for image in images)
    is_varying = any(alpha is not None and alpha.min() != alpha.max() for alpha in alphas)
    return images if is_varying and not has_rgb else list(colours)


def _split_into_regions(group: Group) -> list[Group]:
    """Split an image into up to 4×4 regions with about equally many labelled pixels."""

    def split_at_quartiles(counts: Array) -> list[tuple[int, int]]:
        quartiles = np.searchsorted(np.cumsum(counts), counts.sum() * np.arange(1, 4) / 4) + 1
        return list(pairwise(np.unique([0, *quartiles, len(counts)]).tolist()))

    is_labelled = group.labels != IGNORED
    boxes = [
        Box(top, bottom, *columns)
        for top, bottom in split_at_quartiles(is_labelled.sum(1))
        for columns in split_at_quartiles(is_labelled[top:bottom].sum(0))
    ]
    return [group._replace(box=box) for box in boxes if is_labelled[box.slices].any()]


def _unbatch_examples(
    inputs: Any, targets: Any, masks: Any, channel_axis: ChannelAxis
) -> tuple[list[Array], list[Array], list[Array | None], list[str]]:
    """Return each 2-D example's (C, H, W) input, target, mask and target's argument name."""
    inputs, targets = as_images("inputs", inputs), as_images("targets", targets, finite=False)
    masks = [None] * len(inputs) if masks is None else as_images("masks", masks)
    for name, images in ("targets", targets), ("masks", masks):
        if len(images) != len(inputs):
            raise ArgumentError(
                name, f"must have one image for each of inputs ({len(inputs)}), not {len(images)}"
            )
    inputs = [check_on_cpu(Argument("inputs", i), image) for i, image in enumerate(inputs)]
    inputs, examples = _drop_constant_alpha(inputs, channel_axis), []
    for i, (image, target, mask) in enumerate(zip(inputs, targets, masks, strict=True)):
        input_name, target_name = Argument("inputs", i), Argument("targets", i)
        axis = get_channel_axis(image, channel_axis) if image.ndim > 2 else None
        batch = to_channels_first(image, axis)
        shape = (*batch.shape[:-3], *batch.shape[-2:])
        if check_on_cpu(target_name, target).shape not in [
            shape,
            *((*shape, n) for n in (1, 3, 4)),
        ]:
            raise ArgumentError(
                target_name, "must have the size of", input_name, f"{shape}, not {target.shape}"
            )
        if target.shape == (*shape, 1):
            target = target[..., 0]
        mask = None if mask is None else to_bool_mask(Argument("masks", i), mask, shape)
        examples += [
            (batch[index], target[index], None if mask is None else mask[index], target_name)
            for index in np.ndindex(shape[:-2])
        ]
    inputs, targets, masks, names = map(list, zip(*examples, strict=True))
    return inputs, targets, masks, names
