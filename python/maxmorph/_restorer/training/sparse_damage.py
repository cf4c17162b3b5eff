"""Training of the candidate for sparse damage: a detector, followed by inpainting."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from maxmorph import features, ndimage
from maxmorph._data.synthetic_images import apply_symmetry
from maxmorph._restorer.detector import (
    OverlayDetector,
    compute_overlay_coordinates,
    normalize_intensity,
)
from maxmorph._restorer.inference import Method, blend_images
from maxmorph._restorer.serialization import load_pretrained_net
from maxmorph._restorer.training.augmentation import generate_backgrounds, get_intensity_window
from maxmorph._restorer.training.dataset import Pair
from maxmorph._restorer.training.search import Search
from maxmorph._utils.typing import Array
from maxmorph._w_operator.model import WOperator

# Damage is sparse if this fraction of the pixels has most of the squared error. For Gaussian noise
# it has 56%.
_SPARSE_PIXEL_FRACTION, _MIN_SPARSE_ERROR_FRACTION = 0.15, 0.85
# An overlay colour must account for this fraction of the squared error.
_MIN_OVERLAY_ERROR_FRACTION = 0.05
_TILE_SIZE, _FRAGMENT_RADIUS, _SYNTHETIC_COVERAGE = 128, 24, 0.04
_SAMPLES_PER_SECOND, _MIN_SAMPLES, _MAX_SAMPLES = 4000, 10_000, 400_000
_THRESHOLDS, _SATURATIONS = (0.03, 0.1, 0.3), (0.3, 0.6, 0.9)


def is_sparse(pairs: Sequence[Pair]) -> bool:
    errors = np.sort(np.concatenate([_compute_change(pair).ravel() for pair in pairs])) ** 2
    largest = errors[-round(_SPARSE_PIXEL_FRACTION * len(errors)) :]
    return bool(largest.sum() > _MIN_SPARSE_ERROR_FRACTION * errors.sum())


def try_detector(search: Search) -> None:
    window = get_intensity_window(search.dataset.training)
    pairs = [
        Pair(*(normalize_intensity(planes, window).clip(0, 1) for planes in pair))
        for pair in search.dataset.training
    ]
    min_change = _estimate_min_change(pairs)
    masks = [_compute_change(pair) > min_change for pair in pairs]
    if not any(mask.any() for mask in masks) or search.remaining_seconds <= 0:
        return
    colours = _fit_overlay_colours(pairs, masks)
    budget = search.remaining_seconds * _SAMPLES_PER_SECOND
    sample_count = int(max(min(budget, 100 * (search.steps or np.inf), _MAX_SAMPLES), _MIN_SAMPLES))
    pairs += _synthesize_pairs(pairs, masks, colours, sample_count // 2000, search.rng)
    operator = WOperator(
        features=_select_features(*colours.shape),
        levels=2,
        trees=min(50 + sample_count // 2000, 200),
        samples=sample_count,
    ).fit(
        [compute_overlay_coordinates(pair.image, colours) for pair in pairs],
        [_compute_change(pair) > min_change for pair in pairs],
        rng=search.rng,
        channel_axis=0,
        progress=False,
    )
    method = Method(
        "detector and inpainting",
        load_pretrained_net("pepper").extract_variant(search.dataset.channel_count),
        OverlayDetector(operator, colours, window),
    )
    search.score_candidate(_tune_blending(method, search.dataset.validation))


def _compute_change(pair: Pair) -> Array:
    change: Array = np.abs(pair.image - pair.target).max(0)
    return change


def _estimate_min_change(pairs: Sequence[Pair]) -> float:
    """Return the change above which a pixel is damaged, rather than noisy or barely touched."""
    changes = np.concatenate([_compute_change(pair).ravel() for pair in pairs]).astype(float)
    typical_damage = (changes**3).sum() / max((changes**2).sum(), 1e-30)
    return float(max(0.08 * typical_damage, 5 * np.median(changes)))


def _fit_overlay_colours(pairs: Sequence[Pair], masks: Sequence[Array]) -> Array:
    """Return one colour for the damage that brightens and one for that which darkens, if needed."""
    before, after = (
        np.concatenate([pair[side][:, mask].T for pair, mask in zip(pairs, masks, strict=True)])
        for side in (0, 1)
    )
    changes, colours = (before - after).astype(float), list[Array]()
    errors = np.square(changes).sum(1)
    for sign in 1, -1:
        is_selected = sign * changes.sum(1) >= 0
        if errors[is_selected].sum() < _MIN_OVERLAY_ERROR_FRACTION * errors.sum():
            continue
        points, directions, weights = before[is_selected], changes[is_selected], errors[is_selected]
        # The point that is closest to all lines from a clean pixel through its damaged version.
        # Along parallel lines, as in grey images, the ridge term selects the most extreme pixels.
        prior = np.quantile(points, 0.5 + 0.49 * sign, axis=0)
        ridge, offsets = 1e-3 * weights.sum(), points - prior
        matrix = (weights.sum() + ridge) * np.eye(len(prior)) - directions.T @ directions
        vector = weights @ offsets - (directions * offsets).sum(1) @ directions
        colour = (prior + np.linalg.solve(matrix, vector)).clip(0, 1)
        if not colours or np.abs(colour - colours[0]).max() > 0.1:
            colours.append(colour)
    return np.array(colours, np.float32)


def _decompose_overlay(pair: Pair, colours: Array) -> tuple[Array, Array]:
    """Return a gain and an offset with which `image == gain * target + offset`.

    The gain is one minus the opacity of the colour that explains a pixel's change best.
    """
    change, directions = pair.image - pair.target, colours[..., None, None] - pair.target
    opacities = ((change * directions).sum(1) / (np.square(directions).sum(1) + 1e-4)).clip(0, 1)
    errors = np.square(change - opacities[:, None] * directions).sum(1)
    gain = 1 - np.take_along_axis(opacities, errors.argmin(0)[None], 0)
    return gain, pair.image - gain * pair.target


def _synthesize_pairs(
    pairs: Sequence[Pair],
    masks: Sequence[Array],
    colours: Array,
    count: int,
    rng: np.random.Generator,
) -> list[Pair]:
    """Composite fragments of the observed damage onto new backgrounds."""
    overlays, centres = [], []
    for index, (pair, mask) in enumerate(zip(pairs, masks, strict=True)):
        gain, offset = _decompose_overlay(pair, colours)
        is_near = ndimage.maximum_filter(mask, 3)
        overlay = np.concatenate([(1 - gain) * is_near, offset * is_near, mask[None]])
        overlays.append(np.pad(overlay, [(0, 0), *[(_FRAGMENT_RADIUS, _FRAGMENT_RADIUS)] * 2]))
        centres.append(np.insert(np.argwhere(mask), 0, index, axis=1))
    positions, side = np.concatenate(centres), 2 * _FRAGMENT_RADIUS

    synthetic = []
    for target in generate_backgrounds([pair.target for pair in pairs], _TILE_SIZE, count, rng):
        image, damaged_count = target.copy(), 0
        for index, row, column in positions[rng.integers(len(positions), size=40)].tolist():
            fragment = overlays[index][:, row : row + side, column : column + side]
            fragment = apply_symmetry(fragment, int(rng.integers(8)))
            top, left = rng.integers(_TILE_SIZE - side + 1, size=2)
            region = image[:, top : top + side, left : left + side]
            region += fragment[1:-1] - fragment[0] * region
            damaged_count += fragment[-1].sum()
            if damaged_count > _SYNTHETIC_COVERAGE * _TILE_SIZE**2:
                break
        synthetic.append(Pair(image.clip(0, 1), target))
    return synthetic


def _select_features(overlay_count: int, channel_count: int) -> list[features.Feature]:
    """Damage is a dark detail of the distance from an overlay colour."""
    selected: list[features.Feature] = [features.Raw(1), features.Gradient((0.7, 1.5, 3))]
    for distance in range(0, overlay_count * channel_count, channel_count):
        selected += [
            features.Raw(3, of=distance),
            features.Profile((1, 2, 4, 7), of=distance),
            features.Contrast((1, 3, 8), of=distance),
            features.Hessian((1, 2), of=distance),
            features.Raw(5, of=features.Detail(3, of=distance)),
            features.Raw(3, of=features.Detail(7, of=distance)),
            features.Raw(3, stride=3, of=features.Standardised(4, of=distance)),
        ]
    # On dust, this context restores 0.6 dB more than that of the default operator.
    return [
        *selected,
        features.Raw(3, of="guess"),
        features.Smoothed(2, window=3, stride=4, of="guess"),
        features.Smoothed(4, window=3, stride=10, of="guess"),
        features.Hessian((1, 2, 4), of="guess"),
        features.Profile(of="guess"),
        features.Gradient((1, 2, 4), of="guess"),
    ]


def _tune_blending(method: Method, validation: Sequence[Pair]) -> Method:
    """Return `method` with the threshold and saturation that have the least validation error."""
    net, detector = method.net, method.detector
    assert net is not None
    assert detector is not None
    errors = dict.fromkeys(itertools.product(_THRESHOLDS, _SATURATIONS), 0.0)
    for image, target in validation:
        probability = np.broadcast_to(detector.compute_probability(image), image.shape)
        for threshold in _THRESHOLDS:
            inpainted = net(image, missing=probability > threshold, channel_axis=0)
            for saturation in _SATURATIONS:
                variant = dataclasses.replace(detector, threshold=threshold, saturation=saturation)
                blended = blend_images(image, inpainted, variant.compute_blend_weights(probability))
                errors[threshold, saturation] += float(np.square(blended - target).sum())
    threshold, saturation = min(errors, key=errors.__getitem__)
    detector = dataclasses.replace(detector, threshold=threshold, saturation=saturation)
    return dataclasses.replace(method, detector=detector)
