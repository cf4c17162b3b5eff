"""The state that the steps of one fit share, and their common operations."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from maxmorph._feature_graph.graph import MAX_FEATURE_REFS, FeatureGraph, FeatureRef, Node
from maxmorph._feature_graph.schedule import Schedule
from maxmorph._utils.errors import ArgumentError
from maxmorph._w_operator.config import OperatorConfig
from maxmorph._w_operator.inference import SelectionResult
from maxmorph._w_operator.levels import Level
from maxmorph._w_operator.training import presets
from maxmorph._w_operator.training.augmentation import Augmentation
from maxmorph._w_operator.training.budget import TimeBudget
from maxmorph._w_operator.training.dataset import TrainingSet
from maxmorph._w_operator.training.importance_sampling import make_class_sampler
from maxmorph._w_operator.training.learners import fit_classifier, is_tree_learner, make_learner
from maxmorph._w_operator.training.pixel_sampling import TileTask, plan_tiles, sample_pixels
from maxmorph._w_operator.training.sample_table import SampleTable
from maxmorph._w_operator.tree_ensemble import TreeEnsemble
from maxmorph.features import Feature
from maxmorph.features._base import add_feature

# Per value of the sample table: the byte, its copies, and the learner's float and bin.
_BYTES_PER_VALUE = 8
_BYTES_PER_SAMPLE = 64
_MIN_SAMPLE_COUNT = 100
_MIN_BUDGET_SCALE = 0.01


class FittedLevel(NamedTuple):
    level: Level
    importances: dict[str, float]  # by feature, in descending order


class FitContext:
    def __init__(
        self,
        dataset: TrainingSet,
        config: OperatorConfig,
        rng: np.random.Generator,
        budget: TimeBudget,
        report_progress: Callable[[float, str], None],
    ) -> None:
        self.dataset, self.config, self.rng, self.budget = dataset, config, rng, budget
        self.report_progress = report_progress
        self.preset = _select_preset(dataset)
        self.has_sparse_labels = self.preset is presets.SPARSE_PRESET
        self.class_count = len(dataset.classes)
        counts = dataset.class_counts
        self.has_background = counts.max() >= presets.MIN_BACKGROUND_FRACTION * counts.sum()
        self.fold_count = min(self.preset.fold_count, len(dataset.groups))
        self.learner = make_learner(config, self.preset)
        self.is_boosting = isinstance(self.learner, presets.BoostingParams)
        self.seed = int(rng.integers(2**30))
        self.graph = FeatureGraph()
        self.selection_results: list[SelectionResult] = []
        self.augmentation = Augmentation()
        # A level's cost grows with the number of trees per boosting iteration.
        full_size_seconds = self.preset.full_size_seconds * (self.class_count - 1)
        self._budget_scale = min(max(budget.seconds / full_size_seconds, _MIN_BUDGET_SCALE), 1)
        params = self.preset.selection_boosting
        tree_count = round(params.tree_count * math.sqrt(self._budget_scale))
        self.selection_learner = params.reduce_trees(tree_count)

    def add_features(
        self, features: Sequence[Feature], level: int = 0
    ) -> dict[FeatureRef, Feature]:
        """Add `features` of a level to the graph; map each ref to the first feature that has it."""
        channel_count, refs = self.dataset.input_spec.channel_count, dict[FeatureRef, Feature]()
        class_indices = [1] if self.class_count == 2 else range(self.class_count)
        guesses = [Node("probability", parameter=i, level=level - 1) for i in class_indices]
        for feature in features:
            for ref in add_feature(self.graph, feature, channel_count, guesses):
                refs.setdefault(ref, feature)
        if len(refs) > MAX_FEATURE_REFS:
            raise ArgumentError(
                "features", f"must have at most {MAX_FEATURE_REFS} values, not {len(refs)}"
            )
        return refs

    def get_sample_count(self, feature_count: int, maximum: float = math.inf) -> int:
        """Return the number of samples for a level, within the memory and time budgets."""
        preset, config = self.preset, self.config
        if not is_tree_learner(self.learner):
            default = preset.non_tree_sample_count
        elif self.is_boosting and config.selects_features:
            default = preset.auto_sample_count
        else:
            default = preset.sample_count
        capacity = config.memory // (_BYTES_PER_VALUE * feature_count + _BYTES_PER_SAMPLE)
        if capacity < _MIN_SAMPLE_COUNT:
            raise ArgumentError(
                "memory",
                f"is in bytes, and must hold {_MIN_SAMPLE_COUNT} pixels of {feature_count} values",
            )
        scale = self._budget_scale
        count = min(config.samples or default * scale, maximum * scale, capacity)
        return max(int(count), _MIN_SAMPLE_COUNT)

    def get_copy_count(self, augmentation: Augmentation, sample_count: int) -> int:
        """Return how many randomly augmented copies of the training set to sample from."""
        if not any(augmentation):
            return 1
        preset, dataset = presets.AUGMENTATION_PRESET, self.dataset
        count = max(
            preset.group_count / len(dataset.groups), sample_count / dataset.class_counts.sum()
        )
        if not self.is_boosting:  # every tile of every copy is computed; see `plan_tiles`
            count = min(count, self.preset.last_level_area / dataset.pixel_count)
        return min(math.ceil(count), preset.max_copy_count)

    def plan_tiles(
        self, sample_count: int, max_area: float, augmentation: Augmentation, is_weighted: bool
    ) -> list[TileTask]:
        """Plan about `max_area` pixels of tiles, or one copy of all if a rare class needs them.

        Unless the learner `is_weighted`, all tiles are planned, with equal weights.
        """
        copy_count = self.get_copy_count(augmentation, sample_count)
        counts = self.dataset.class_counts[self.dataset.class_counts > 0] * copy_count
        rare_fraction = min(sample_count / counts.min(), 1 / copy_count)
        fraction = max(max_area * self._budget_scale / counts.sum(), rare_fraction)
        fraction = fraction if is_weighted else 1
        return plan_tiles(self.dataset, self.rng, fraction, augmentation, copy_count)

    def sample_by_class(
        self,
        refs: list[FeatureRef],
        sample_count: int,
        budget: TimeBudget,
        *,
        is_weighted: bool,
        max_area: float,
        augmentation: Augmentation | None = None,
    ) -> SampleTable:
        """Sample `refs`: uniformly or, if the learner `is_weighted`, more from rare classes."""
        augmentation = self.augmentation if augmentation is None else augmentation
        tasks = self.plan_tiles(sample_count, max_area, augmentation, is_weighted)
        copy_count = self.get_copy_count(augmentation, sample_count)
        sampler = make_class_sampler(
            self.dataset.class_counts, sample_count, is_weighted, copy_count
        )
        schedule = Schedule(self.graph, refs)
        return sample_pixels(self.dataset, tasks, schedule, refs, sampler, self.rng, budget)

    def fit_level(
        self,
        learner: Any,
        samples: SampleTable,
        features_by_ref: dict[FeatureRef, Feature],
        budget: TimeBudget,
    ) -> FittedLevel:
        """Fit `learner` to `samples`, whose features are the keys of `features_by_ref`."""
        budget = budget.allocate(self.preset.boosting_time_fraction)
        classifier, gains = fit_classifier(learner, samples, self.class_count, self.seed, budget)
        refs, importances = list(features_by_ref), dict[str, float]()
        if gains is not None:
            names = {feature: repr(feature) for feature in set(features_by_ref.values())}
            for feature, gain in zip(features_by_ref.values(), gains, strict=True):
                fraction = float(gain / (gains.sum() or 1))
                importances[names[feature]] = importances.get(names[feature], 0) + fraction
        if isinstance(classifier, TreeEnsemble):
            classifier, used = classifier.drop_unused_features()
            refs = [refs[index] for index in used]
        ranked = sorted(importances.items(), key=lambda item: -item[1])
        return FittedLevel(Level(refs, classifier), dict(ranked))


def _select_preset(dataset: TrainingSet) -> presets.Preset:
    if dataset.input_spec.is_binary:
        return presets.BINARY_PRESET
    limit = min(presets.MAX_SPARSE_FRACTION * dataset.pixel_count, presets.MAX_SPARSE_COUNT)
    return (
        presets.SPARSE_PRESET if dataset.class_counts.sum() <= limit else presets.INTENSITY_PRESET
    )
