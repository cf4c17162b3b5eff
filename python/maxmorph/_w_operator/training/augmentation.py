"""Random flips, noise, and changes of the intensities of training images."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from maxmorph._data.label_encoding import IGNORED
from maxmorph._feature_graph.input_image import InputImage
from maxmorph._feature_graph.tiling import Box
from maxmorph._w_operator.training.dataset import Group
from maxmorph._w_operator.training.presets import AUGMENTATION_PRESET


class Augmentation(NamedTuple):
    flips: bool = False
    varies_intensity: bool = False
    adds_noise: bool = False


def augment_group(group: Group, augmentation: Augmentation, rng: np.random.Generator) -> Group:
    """Return a randomly transformed version of `group`, whose box has the same shape."""
    if augmentation.varies_intensity:
        group = _vary_intensity(group, rng)
    if augmentation.adds_noise and rng.random() < AUGMENTATION_PRESET.noise_probability:
        group = _add_noise(group, rng)
    if augmentation.flips:
        group = _flip_group(group, *(rng.random(2) < 0.5))
    return group


def _flip_group(group: Group, flips_rows: bool, flips_columns: bool) -> Group:
    image, labels, (top, bottom, left, right) = group
    height, width = labels.shape
    rows = (height - bottom, height - top) if flips_rows else (top, bottom)
    columns = (width - right, width - left) if flips_columns else (left, right)
    index = np.s_[..., :: -1 if flips_rows else 1, :: -1 if flips_columns else 1]
    return Group(
        image._replace(channels=image.channels[index]), labels[index], Box(*rows, *columns)
    )


def _crop_group(group: Group) -> Group:
    """Return a float32 copy of the box and its surroundings, with the limits 0 and 1."""
    (image, labels, box), margin = group, AUGMENTATION_PRESET.margin
    assert image.limits is not None
    crop, (low, high) = box.expand(margin, margin).intersect(image.box), image.limits
    # In float64 first, because float32 may not resolve the pixels' offset.
    channels = (image.channels[:, *crop.slices] - np.float64(low)) / (high - low)
    channels = channels.clip(0, 1, out=channels).astype("f4")
    return Group(
        InputImage(channels, (0.0, 1.0)), labels[crop.slices], box.translate(-crop.top, -crop.left)
    )


def _add_noise(group: Group, rng: np.random.Generator) -> Group:
    """Add grey Gaussian noise with a random grain size."""
    from PIL import Image

    preset, group = AUGMENTATION_PRESET, _crop_group(group)
    (channels, _), labels, grain = group.image, group.labels, rng.uniform(*preset.noise_grain)
    noise = rng.standard_normal([math.ceil(length / grain) for length in labels.shape], np.float32)
    noise = np.asarray(Image.fromarray(noise).resize(labels.shape[::-1], Image.Resampling.BILINEAR))
    grey = channels.mean(0)
    counts, sums = (np.bincount(labels.ravel(), x)[:IGNORED] for x in (None, grey.ravel()))
    contrast = np.ptp(sums[counts > 0] / counts[counts > 0]) if counts.any() else 0
    channels += noise * float(rng.uniform(*preset.noise_level) * contrast)
    return group


def _vary_intensity(group: Group, rng: np.random.Generator) -> Group:
    """Apply a gamma curve. Then scale the contrast about the median, and the brightness."""
    preset, group = AUGMENTATION_PRESET, _crop_group(group)
    image, ranges = group.image, (preset.gamma, preset.contrast, preset.brightness)
    gamma, contrast, gain = (float(np.exp(rng.uniform(*np.log(x)))) for x in ranges)
    np.power(image.channels, gamma, out=image.channels)
    rows, columns = (max(length // 32, 1) for length in image.box.shape)
    median = float(np.median(image.channels[:, ::rows, ::columns]))
    if median * gain > 1:  # a saturated background would lose its noise
        gain = 1.0
    low = -(1 - contrast) / contrast * median
    return group._replace(image=image._replace(limits=(low, low + 1 / (gain * contrast))))
