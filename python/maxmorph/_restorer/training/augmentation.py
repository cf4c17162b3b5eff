"""Random training patches, and clean backgrounds onto which a degradation is transplanted."""

from collections.abc import Iterator, Sequence

import numpy as np

from maxmorph._data.synthetic_images import (
    apply_symmetry,
    generate_dead_leaves,
    jitter_colours,
    sample_crop,
)
from maxmorph._restorer.training.dataset import Pair
from maxmorph._utils.typing import Array

_DEAD_LEAVES_FRACTION = 0.3


def get_intensity_window(pairs: Sequence[Pair]) -> tuple[float, float]:
    """Return the range of the intensities, without a few outliers."""
    samples = np.concatenate([planes.ravel()[::7] for pair in pairs for planes in pair])
    low, high = np.quantile(samples, [1e-4, 1 - 1e-4]).tolist()
    if low >= 0 and high <= 1 and high - low > 0.4:
        return 0.0, 1.0
    return (low, high) if high > low else (low, low + 1)


def sample_patches(
    images: Sequence[Array], size: int, count: int, rng: np.random.Generator
) -> Iterator[Array]:
    """Yield crops of the last two axes, choosing images in proportion to their areas."""
    areas = np.array([image.shape[-2] * image.shape[-1] for image in images])
    for index in rng.choice(len(images), count, p=areas / areas.sum()):
        yield sample_crop(images[int(index)], (size, size), rng)


def generate_backgrounds(
    targets: Sequence[Array], size: int, count: int, rng: np.random.Generator
) -> list[Array]:
    """Return clean squares that vary more than `targets`, whose intensities are from 0 to 1."""
    backgrounds = []
    for crop in sample_patches(targets, size, count, rng):
        if rng.random() < _DEAD_LEAVES_FRACTION:
            crop = generate_dead_leaves(targets, size, rng)
        backgrounds.append(jitter_colours(apply_symmetry(crop, int(rng.integers(8))), rng))
    return backgrounds
