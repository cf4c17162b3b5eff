"""The candidates that are a single net, for training from pairs."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from maxmorph._data.synthetic_images import apply_symmetry
from maxmorph._filter_net.model import FilterNet
from maxmorph._restorer.detector import normalize_intensity
from maxmorph._restorer.inference import Method
from maxmorph._restorer.serialization import load_pretrained_net
from maxmorph._restorer.training.augmentation import (
    generate_backgrounds,
    get_intensity_window,
    sample_patches,
)
from maxmorph._restorer.training.dataset import Pair
from maxmorph._restorer.training.search import PATCH_SIZE, Search
from maxmorph._utils.errors import ArgumentError
from maxmorph._utils.typing import Array

# The nets that process every pixel can be fine-tuned on any pairs.
_TRAINABLE_NAMES = "denoise", "jpeg", "impulse"
_FIXED_NAMES = "pepper", "salt-and-pepper", "text"
_TRANSPLANTED_FRACTION = 0.75
# Above this correlation with the target's detail, the residual is no additive noise.
_MAX_NOISE_CORRELATION = 0.25
# The tones change if the patch means have more than this fraction of the squared error.
_MAX_MEAN_ERROR_FRACTION = 0.3


def try_pretrained_nets(search: Search) -> str:
    """Score the pretrained nets as they are, and return the name of the best to fine-tune."""
    scores: dict[str, float] = {}
    for name in *_TRAINABLE_NAMES, *_FIXED_NAMES:
        if scores and search.remaining_seconds < 0.7 * search.seconds:
            break
        net = load_pretrained_net(name).extract_variant(search.dataset.channel_count)
        try:
            scores[name] = search.score_candidate(Method(f"pretrained {name}", net))
        except ArgumentError:  # a bilevel image
            continue
    # A net that leaves the images alone scores like the identity, but is no better start for it.
    min_score = search.scores["identity"] + 1
    best = max(_TRAINABLE_NAMES, key=lambda name: scores.get(name, -np.inf))
    return best if best != "impulse" or scores[best] > min_score else "denoise"


def try_trained_net(search: Search, initial_name: str, max_seconds: float) -> None:
    """Fine-tune a pretrained net or, for a change of tones, train a net with biases."""
    pairs, channel_count = search.dataset.training, search.dataset.channel_count
    stacks = [np.stack(pair) for pair in pairs]
    size = min(PATCH_SIZE, max(min(stack.shape[-2:]) for stack in stacks))
    patches = np.stack(list(sample_patches(stacks, size, search.get_patch_count(), search.rng)))
    if _changes_tones(patches[:256]):
        name = "net with biases"
        net = FilterNet(
            ["convex", "concave"] * 2,
            window=5,
            units=6,
            channels=channel_count + 3,
            input_channels=channel_count,
            skip=True,
            bias=True,
        )
    else:
        name = f"fine-tuned {initial_name}"
        net = load_pretrained_net(initial_name).extract_variant(channel_count)
        if _is_additive_noise(patches[:256]):
            _transplant_residuals(patches, pairs, search.rng)
    if search.train_net(net, patches[:, 0], patches[:, 1], max_seconds):
        search.score_candidate(Method(name, net))


def _changes_tones(patches: Array) -> bool:
    """An equivariant net cannot change brightness or contrast."""
    image_means, target_means = np.moveaxis(patches.mean((-2, -1), dtype=np.float64), 1, 0)
    mean_error = np.square(image_means - target_means).mean()
    pixel_error = np.square(patches[:, 0] - patches[:, 1]).mean(dtype=np.float64)
    return bool(mean_error > _MAX_MEAN_ERROR_FRACTION * pixel_error)


def _is_additive_noise(patches: Array) -> bool:
    """Blur and compression remove a part of the target's detail; noise is independent of it."""
    details = np.diff(patches.astype(np.float64), axis=-1)
    target, residual = details[:, 1], details[:, 0] - details[:, 1]
    bound = _MAX_NOISE_CORRELATION * np.sqrt(np.square(target).sum() * np.square(residual).sum())
    return bool(abs((target * residual).sum()) <= bound)


def _transplant_residuals(patches: Array, pairs: Sequence[Pair], rng: np.random.Generator) -> None:
    """Move most patches' noise to new backgrounds, in place, so that few pairs do not overfit."""
    low, high = window = get_intensity_window(pairs)
    targets = [normalize_intensity(pair.target, window).clip(0, 1) for pair in pairs]
    count, size = int(_TRANSPLANTED_FRACTION * len(patches)), patches.shape[-1]
    backgrounds = generate_backgrounds(targets, 2 * size, count // 8 + 1, rng)
    for patch, background in zip(
        patches, sample_patches(backgrounds, size, count, rng), strict=False
    ):
        residual = (patch[0] - patch[1]) * rng.uniform(0.7, 1.5)
        patch[1] = low + (high - low) * background
        patch[0] = patch[1] + residual
    for patch in patches:
        patch[...] = apply_symmetry(patch, int(rng.integers(8))).copy()
