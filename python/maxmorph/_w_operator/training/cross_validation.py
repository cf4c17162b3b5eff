"""Scores features by grouped cross-validation of a small boosted model."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from maxmorph._utils.typing import Array
from maxmorph._w_operator.training.boosting import map_in_parallel, train_booster
from maxmorph._w_operator.training.context import FitContext
from maxmorph._w_operator.training.sample_table import SampleTable
from maxmorph._w_operator.tree_ensemble import convert_lightgbm


class Score(NamedTuple):
    losses: Array  # the mean Brier loss of each group
    prior_loss: float  # of predicting the class frequencies
    negligible_loss: float
    error: float

    def is_better(self, other: Score, min_gain: float) -> bool:
        """Return whether the mean gain exceeds `negligible_loss` by `min_gain` times the loss."""
        gain = other.losses.mean() - self.losses.mean()
        return bool(gain > min_gain * other.losses.mean() + self.negligible_loss)

    def is_consistently_better(self, other: Score) -> bool:
        """Return whether the groups' mean relative gain exceeds its standard error.

        In `is_better`, the one hardest image can decide.
        """
        scales = np.maximum(other.losses, self.losses) + self.negligible_loss
        gains = (other.losses - self.losses) / scales
        standard_error = gains.std(ddof=1) / np.sqrt(len(gains)) if len(gains) > 1 else 0.0
        return bool(gains.mean() > standard_error)


def find_held_out(context: FitContext, samples: SampleTable, fold: int) -> Array:
    return np.asarray(samples.groups % context.fold_count == fold)


def cross_validate(
    context: FitContext, samples: SampleTable, training_samples: SampleTable | None = None
) -> Score:
    """Score on `samples` the models that are fitted on them, or on `training_samples`."""
    class_count, preset = context.class_count, context.preset
    training = samples if training_samples is None else training_samples
    probabilities = np.zeros((class_count, len(samples.labels)), np.float32)

    def predict_fold(fold: int) -> None:
        is_held_out = find_held_out(context, samples, fold)
        fold_training = training.select_rows(~find_held_out(context, training, fold))
        if is_held_out.any() and len(fold_training.labels):
            params = context.selection_learner
            booster = train_booster(params, fold_training, class_count, context.seed)
            ensemble, used = convert_lightgbm(booster, class_count).drop_unused_features()
            features = samples.select_rows(is_held_out).to_feature_view(used)
            probabilities[:, is_held_out] = ensemble.predict_proba(features)[:, 0]

    map_in_parallel(predict_fold, range(context.fold_count))
    labels, weights = samples.labels, samples.weights
    losses = np.square(probabilities - (np.arange(class_count)[:, None] == labels)).sum(0)
    prior_loss = float(1 - np.square(np.bincount(labels, weights) / weights.sum()).sum())
    _, groups = np.unique(samples.groups, return_inverse=True)
    group_losses = np.bincount(groups, weights * losses) / np.bincount(groups, weights)
    error = float(np.average(probabilities.argmax(0) != labels, weights=weights))
    return Score(group_losses, prior_loss, preset.negligible_loss * prior_loss, error)
