"""Scores candidate groups of features on one shared sample of pixels."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from maxmorph._w_operator.inference import SelectionResult
from maxmorph._w_operator.training.augmentation import Augmentation
from maxmorph._w_operator.training.budget import TimeBudget
from maxmorph._w_operator.training.candidates import FeatureGroup
from maxmorph._w_operator.training.context import FitContext
from maxmorph._w_operator.training.cross_validation import Score, cross_validate
from maxmorph._w_operator.training.sample_table import SampleTable
from maxmorph.features import Feature


class CandidateScorer:
    """Samples the features of all `groups` once, and cross-validates any subset of them."""

    def __init__(
        self,
        context: FitContext,
        groups: Iterable[FeatureGroup],
        budget: TimeBudget,
        max_count: int | None = None,
    ) -> None:
        features = [feature for group in groups for feature in group]
        self._context = context
        self._indices = {ref: index for index, ref in enumerate(context.add_features(features))}
        self._samples = sample_features(context, features, Augmentation(), budget, max_count)
        self._scores: dict[FeatureGroup, Score] = {}
        self._pooled_scores: dict[FeatureGroup, Score] = {}

    def get_samples(self, group: FeatureGroup) -> SampleTable:
        refs = self._context.add_features(group)
        return self._samples.select_features([self._indices[ref] for ref in refs])

    def score_group(self, group: FeatureGroup) -> Score:
        if group not in self._scores:
            self._scores[group] = cross_validate(self._context, self.get_samples(group))
        return self._scores[group]

    def score_pooled(self, group: FeatureGroup) -> Score:
        """Score with folds that pool the pixels of all images."""
        if group not in self._pooled_scores:
            self._pooled_scores[group] = self.score_training_samples(group, self.get_samples(group))
        return self._pooled_scores[group]

    def score_training_samples(self, group: FeatureGroup, training: SampleTable) -> Score:
        """Score as `score_pooled` does, but the models that are fitted on `training`."""
        samples, training = (
            x._replace(groups=np.arange(len(x.labels)) % self._context.fold_count)
            for x in (self.get_samples(group), training)
        )
        return cross_validate(self._context, samples, training)


def sample_features(
    context: FitContext,
    features: Sequence[Feature],
    augmentation: Augmentation,
    budget: TimeBudget,
    max_count: int | None = None,
) -> SampleTable:
    preset, refs = context.preset, list(context.add_features(features))
    return context.sample_by_class(
        refs,
        context.get_sample_count(len(refs), max_count or preset.selection_sample_count),
        budget.allocate(preset.sampling_time_fraction),
        is_weighted=True,
        max_area=preset.selection_area,
        augmentation=augmentation,
    )


def record_results(context: FitContext, scores: Mapping[str, Score], best: str | None) -> None:
    """Add `scores` to the summary, in place of earlier results for the same candidates."""
    earlier = [result for result in context.selection_results if result.candidate not in scores]
    results = [SelectionResult(name, score.error, name == best) for name, score in scores.items()]
    context.selection_results = earlier + results
