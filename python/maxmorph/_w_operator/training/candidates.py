"""The groups of features that an automatic fit chooses from."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations, pairwise
from typing import Any

from maxmorph import features as f
from maxmorph.features._base import ImageTransform

type FeatureGroup = tuple[f.Feature, ...]
type Source = str | int | ImageTransform

_MAX_FULL_CHANNELS = 4  # with more, groups that cover every channel are smaller


def make_transforms() -> list[ImageTransform]:
    """Return the illumination-invariant versions of grey, the most invariant first."""
    return [
        f.Detail(15, reach, bright, of="grey") for reach in (128, 0) for bright in (False, True)
    ]


def make_probe(source: Source) -> FeatureGroup:
    """Return a few features by which sources are compared."""
    return (
        f.Raw(1, of=source),
        f.Smoothed(2, of=source),
        f.Gradient((2, 8), of=source),
        f.Hessian((1, 2, 4), of=source),
    )


def make_filter_bank(source: Source, window: Any) -> FeatureGroup:
    """Return local features. Wider ones let a model recognize the training images."""
    features: FeatureGroup = (
        f.Raw(3 if window is None else window, of=source),
        f.Smoothed(1, window=3, stride=3, of=source),
        f.Gradient((1, 2, 4), of=source),
        f.Hessian((1, 2, 4), of=source),
        f.Gabor((8,), of=source),
    )
    if isinstance(source, ImageTransform):  # in a flat field of a plain channel, it is noise
        features += (f.Contrast(of=f.Smoothed(1, of=source)),)
    return features


def make_raw_features(channel_count: int, window: Any) -> FeatureGroup:
    """Return a window of every channel, and the differences between channels."""
    is_full = channel_count <= _MAX_FULL_CHANNELS
    features: FeatureGroup = (f.Raw(window or (5 if is_full else 3)),)
    for difference in _make_differences(channel_count):
        features += (difference, f.Gradient((1, 4) if is_full else (1,), of=difference))
    return features


def make_wide_features(source: Source) -> FeatureGroup:
    """Return what a filter bank lacks for faint lines, textures and large regions."""
    features: FeatureGroup = (
        f.Gradient((8,), of=source),
        f.Hessian((8,), of=source),
        *(f.Smoothed(scale, window=3, stride=2 * scale, of=source) for scale in (2, 8)),
        f.Lines(15, 8, of=source),
        f.Texture(of=source),
    )
    if isinstance(source, ImageTransform):  # its closing loses some faint lines
        features += (f.Gradient(of=source.of), f.Hessian((2, 4), of=source.of))
        if source.of != "grey":  # the other channels tell look-alikes apart
            features += (f.Gradient((4, 8), of="grey"), f.Hessian((2, 4), of="grey"))
    return features


def _make_differences(channel_count: int) -> list[f.Difference]:
    channels = range(channel_count)
    pairs = combinations(channels, 2) if channel_count <= _MAX_FULL_CHANNELS else pairwise(channels)
    return [f.Difference(second, of=first) for first, second in pairs]


def make_binary_candidates(window: Any) -> dict[str, FeatureGroup]:
    """Return the alternatives for binary images, by their names in the summary."""
    context = (
        f.Smoothed(1, window=9, stride=2),
        f.Smoothed(2, window=7, stride=5),
        f.Gradient(),
        f.Hessian(),
    )
    raw_features = [f.Raw(side) for side in ([window] if window else [5, 11])]
    return {**{repr(x): (x,) for x in raw_features}, "wide context": (f.Raw(window or 3), *context)}


def make_sparse_features(channel_count: int, window: Any) -> FeatureGroup:
    """Return rotation-invariant features: a few scribbles cannot teach anything about direction."""
    scales = (1, 2, 4, 8, 16) if channel_count <= _MAX_FULL_CHANNELS else (1, 4)
    differences = _make_differences(channel_count)
    return (
        f.Raw(window or 1),
        *(f.Smoothed(scale) for scale in scales),
        f.Gradient(scales),
        f.Hessian(scales),
        *(f.Smoothed(scale, of=x) for x in differences for scale in (1, 4)),
    )


def make_context_features(
    class_count: int, is_binary: bool, image_features: Sequence[f.Feature]
) -> FeatureGroup:
    """Return the features that a level computes from the previous one's probabilities."""
    if class_count == 2 and is_binary and all(isinstance(x, f.Raw) for x in image_features):
        # A task that is decided by local shapes needs the same kind of context.
        return (
            f.Raw(7, of="guess"),
            f.Smoothed(2, window=5, stride=4, of="guess"),
            f.Hessian((1, 3), of="guess"),
        )
    features: FeatureGroup = (
        f.Raw(3, of="guess"),
        f.Smoothed(2, window=3, stride=4, of="guess"),
        f.Smoothed(4, window=3, stride=10, of="guess"),
        f.Hessian((1, 2), of="guess"),
    )
    if class_count > 2:  # these features are computed for every class
        return features
    if is_binary:
        blurs = (f.Smoothed(scale, of="guess") for scale in (1, 8, 16, 32))
        return (*features, f.Hessian((4,), of="guess"), f.Profile(of="guess"), *blurs)
    features += (
        f.Smoothed(1, window=3, stride=3, of="guess"),
        f.Smoothed(2, window=5, stride=4, of="guess"),
    )
    if any(isinstance(feature, f.Lines) for feature in image_features):
        features += (f.Lines(15, 8, of="guess"), f.Lines(35, 8, of="guess"))
    return features
