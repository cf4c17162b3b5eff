"""Thresholds that are tuned on out-of-fold probabilities."""

from __future__ import annotations

import numpy as np

from maxmorph._utils.typing import Array
from maxmorph._w_operator.training.presets import Preset
from maxmorph._w_operator.training.sample_table import SampleTable


def tune_decision_threshold(
    preset: Preset, samples: SampleTable, oof_probabilities: Array
) -> float:
    """Return the threshold on class 1's probability that maximizes the rarer class's F1.

    For calibrated probabilities, the best threshold is half of the F1 that it attains.
    """
    weights = samples.weights
    rare_class = int(np.bincount(samples.labels, weights, 2).argmin())
    actual, predicted = samples.labels == rare_class, oof_probabilities[rare_class] > 0.5
    total = weights[actual].sum() + weights[predicted].sum()
    half_f1 = float(weights[actual & predicted].sum() / (total or 1))
    threshold = max(half_f1, preset.min_decision_threshold)
    return round(threshold if rare_class else 1 - threshold, 3)


def tune_early_exit_threshold(
    preset: Preset, samples: SampleTable, oof_probabilities: Array, background_class: int
) -> float:
    """Return a level's background probability above which the next level is skipped."""
    thresholds = [
        np.quantile(
            oof_probabilities[background_class, samples.labels == label],
            1 - preset.early_exit_miss_rate,
            weights=samples.weights[samples.labels == label],
            method="inverted_cdf",
        )
        for label in np.unique(samples.labels)
        if label != background_class
    ]
    return max(preset.min_early_exit_threshold, float(max(thresholds, default=1)))
