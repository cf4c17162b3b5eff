"""Stacks levels. Each is fitted on the out-of-fold probabilities of the one before it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from maxmorph._backend.cpu_runtime import get_num_threads
from maxmorph._feature_graph.graph import FeatureRef
from maxmorph._feature_graph.schedule import Schedule
from maxmorph._utils.typing import Array
from maxmorph._w_operator.levels import Cascade, Level
from maxmorph._w_operator.training.boosting import map_in_parallel
from maxmorph._w_operator.training.budget import TimeBudget
from maxmorph._w_operator.training.context import FitContext, FittedLevel
from maxmorph._w_operator.training.cross_validation import find_held_out
from maxmorph._w_operator.training.importance_sampling import (
    Sampler,
    make_class_sampler,
    make_uncertainty_sampler,
)
from maxmorph._w_operator.training.pixel_sampling import sample_pixels
from maxmorph._w_operator.training.sample_table import SampleTable
from maxmorph.features import Feature


class OutOfFoldFit(NamedTuple):
    samples: SampleTable
    full_level: FittedLevel  # fitted on all samples
    fold_levels: list[Level]  # each fitted without the groups of its fold
    probabilities: Array  # (class, sample), from the level that held the sample out

    @property
    def has_errors(self) -> bool:
        return bool((self.probabilities.argmax(0) != self.samples.labels).any())


class LevelStack:
    """The levels that precede the last one. They are appended one by one."""

    def __init__(self, context: FitContext) -> None:
        self.fits: list[OutOfFoldFit] = []
        self.early_exit_threshold = 1.0
        self._context = context

    def append_level(self, features: Sequence[Feature], budget: TimeBudget) -> None:
        context, preset, learner = self._context, self._context.preset, self._context.learner
        features_by_ref = context.add_features(features, len(self.fits))
        refs = list(features_by_ref)
        count = math.ceil(context.get_sample_count(len(refs)) * preset.stacked_sample_fraction)
        area, sampling_budget = preset.stacked_area, budget.allocate(preset.sampling_time_fraction)
        if self.fits:
            samples = self.sample_hard_pixels(refs, count, area, sampling_budget)
        else:
            samples = context.sample_by_class(
                refs, count, sampling_budget, is_weighted=context.is_boosting, max_area=area
            )
        if context.is_boosting:
            learner = learner._replace(
                tree_count=math.ceil(learner.tree_count * preset.stacked_tree_fraction),
                learning_rate=learner.learning_rate * preset.stacked_rate_factor,
                leaf_count=learner.stacked_leaf_count,
            )
        self.fits.append(_fit_out_of_fold(context, learner, samples, features_by_ref, budget))

    def sample_hard_pixels(
        self, refs: list[FeatureRef], count: int, max_area: float, budget: TimeBudget
    ) -> SampleTable:
        """Sample `refs`; for boosting, mostly where the previous level errs out of fold."""
        context, dataset, previous = self._context, self._context.dataset, self.fits[-1]
        copy_count = context.get_copy_count(context.augmentation, count)
        sampler: Sampler
        if context.is_boosting:
            sampler = make_uncertainty_sampler(
                previous.samples,
                previous.probabilities,
                dataset.class_counts.sum() * copy_count,
                count,
                context.preset.min_sampling_priority,
            )
        else:
            sampler = make_class_sampler(dataset.class_counts, count, False, copy_count)
        tasks = context.plan_tiles(count, max_area, context.augmentation, context.is_boosting)
        cascades = [
            Cascade(
                levels, dataset.constant_value, dataset.background_class, self.early_exit_threshold
            )
            for levels in zip(*(fit.fold_levels for fit in self.fits), strict=True)
        ]
        # The sampler reads the previous level's output even if no ref does.
        output = context.graph.add_probability(context.class_count - 1, len(self.fits) - 1)
        level_refs = [[ref for x in fit.fold_levels for ref in x.refs] for fit in self.fits]
        schedule = Schedule(context.graph, [*refs, FeatureRef(output)], level_refs)
        return sample_pixels(dataset, tasks, schedule, refs, sampler, context.rng, budget, cascades)


def _fit_out_of_fold(
    context: FitContext,
    learner: Any,
    samples: SampleTable,
    features_by_ref: dict[FeatureRef, Feature],
    budget: TimeBudget,
) -> OutOfFoldFit:
    """Fit a level per fold too, because a level is overconfident on its training pixels."""
    fit_count = context.fold_count + 1
    concurrency = get_num_threads() if context.is_boosting else 1

    def fit_fold(fold: int) -> FittedLevel:
        is_held_out = find_held_out(context, samples, fold)  # the last index holds out nothing
        training = samples.select_rows(~is_held_out)
        # The probabilities of a level that lacks a class would mislead the next level.
        if len(np.unique(training.labels)) < len(np.unique(samples.labels)):
            training = samples
        fraction = 1 / math.ceil((fit_count - fold) / concurrency)
        return context.fit_level(learner, training, features_by_ref, budget.allocate(fraction))

    map_folds = map_in_parallel if context.is_boosting else map
    *fold_fits, full_level = map_folds(fit_fold, range(fit_count))
    fold_levels = [fitted.level for fitted in fold_fits]
    probabilities = np.zeros((context.class_count, len(samples.labels)), np.float32)
    indices = {ref: index for index, ref in enumerate(features_by_ref)}
    for fold, (refs, classifier) in enumerate(fold_levels):
        if (is_held_out := find_held_out(context, samples, fold)).any():
            view = samples.select_rows(is_held_out).to_feature_view([indices[x] for x in refs])
            probabilities[:, is_held_out] = classifier.predict_proba(view)[:, 0]
    return OutOfFoldFit(samples, full_level, fold_levels, probabilities)
