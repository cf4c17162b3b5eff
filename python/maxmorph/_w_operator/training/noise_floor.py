"""Learns the noise floors of locally normalized features from the training images."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from maxmorph._feature_graph.graph import FULL_SCALE
from maxmorph._w_operator.training.augmentation import Augmentation
from maxmorph._w_operator.training.context import FitContext
from maxmorph.features import Feature
from maxmorph.features._base import get_root_source
from maxmorph.features._transforms import LocalNormalization, add_amplitudes


def set_noise_floors[T: Feature](context: FitContext, features: Sequence[T]) -> list[T]:
    """Return `features` with each missing `noise_floor` set, in their sources too."""
    measure_floor = cache(lambda feature: _measure_noise_floor(context, feature))

    def set_floor[F: Feature](feature: F) -> F:
        if isinstance(feature.of, Feature):
            feature = replace(feature, of=set_floor(feature.of))
        if not isinstance(feature, LocalNormalization) or feature.noise_floor is not None:
            return feature
        if get_root_source(feature) == "guess":  # not available before the first level is fitted
            return feature
        return replace(feature, noise_floor=measure_floor(feature))

    return [set_floor(feature) for feature in features]


def _measure_noise_floor(context: FitContext, feature: LocalNormalization) -> float | None:
    """Return a low quantile of the local amplitude, so that no image is amplified much more."""
    preset = context.preset
    refs = add_amplitudes(context.graph, feature, context.dataset.input_spec.channel_count)
    if not refs:
        return None
    samples = context.sample_by_class(
        refs,
        context.get_sample_count(len(refs), preset.selection_sample_count),
        context.budget.allocate(preset.noise_floor_time_fraction),
        is_weighted=True,
        max_area=preset.selection_area,
        augmentation=Augmentation(),
    )
    quantiles = np.quantile(
        samples.features,
        preset.noise_floor_quantile,
        0,
        weights=samples.weights,
        method="inverted_cdf",
    )
    return max(round(float(quantiles.min() / FULL_SCALE) ** 2, 3), preset.min_noise_floor)
