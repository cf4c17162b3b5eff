"""Fits a classifier to a sample table, with LightGBM or scikit-learn."""

from __future__ import annotations

import math
import time
from typing import Any, NamedTuple

import numpy as np

from maxmorph._backend.cpu_runtime import get_num_threads
from maxmorph._feature_graph.feature_view import FeatureView
from maxmorph._utils.typing import Array
from maxmorph._w_operator.config import OperatorConfig
from maxmorph._w_operator.levels import PixelClassifier, select_classes
from maxmorph._w_operator.training.boosting import train_booster
from maxmorph._w_operator.training.budget import TimeBudget
from maxmorph._w_operator.training.presets import BoostingParams, Preset
from maxmorph._w_operator.training.sample_table import SampleTable
from maxmorph._w_operator.tree_ensemble import convert_lightgbm, convert_scikit_learn

_BLOCK_BYTES = 2**22
# Under a time budget, a scikit-learn fit starts on this many rows, and grows by this factor.
_PILOT_ROW_COUNT = 1000
_MAX_GROWTH = 8


class EstimatorClassifier(NamedTuple):
    """A fitted scikit-learn classifier that is not a tree model, and so needs a feature table."""

    estimator: Any
    class_count: int

    def predict_proba(
        self, features: FeatureView, mask: Array | None = None, fill_class: int = 0
    ) -> Array:
        probabilities = features.allocate_probabilities(self.class_count)[..., : features.shape[1]]
        probabilities[...] = 0
        if mask is not None:
            probabilities[fill_class] = ~mask
        y, x = np.nonzero(np.ones(features.shape, bool) if mask is None else mask)
        block_size = _BLOCK_BYTES // len(features.offsets)
        for start in range(0, len(y), block_size):
            rows, columns = y[start : start + block_size], x[start : start + block_size]
            table = _scale_to_unit_interval(features.gather_features(rows, columns))
            if hasattr(self.estimator, "predict_proba"):
                class_indices = self.estimator.classes_[:, None]
                probabilities[class_indices, rows, columns] = self.estimator.predict_proba(table).T
            else:
                probabilities[self.estimator.predict(table), rows, columns] = 1
        return probabilities

    def predict(
        self,
        features: FeatureView,
        mask: Array | None,
        fill_class: int,
        codes: Array,
        threshold: float | None = None,
    ) -> Array:
        probabilities = self.predict_proba(features, mask, fill_class)
        return np.asarray(codes.take(select_classes(probabilities, threshold)))


def _scale_to_unit_interval(table: Array) -> Array:
    return np.divide(table, 255, dtype=np.float32)


def is_tree_learner(learner: Any) -> bool:
    if isinstance(learner, BoostingParams):
        return True
    from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier
    from sklearn.tree import DecisionTreeClassifier, ExtraTreeClassifier

    forests = RandomForestClassifier, ExtraTreesClassifier
    return type(learner) in (DecisionTreeClassifier, ExtraTreeClassifier, *forests)


def make_learner(config: OperatorConfig, preset: Preset) -> Any:
    """Return `BoostingParams` or an unfitted scikit-learn classifier."""
    if not isinstance(config.learner, str):
        return config.learner
    if config.learner == "boosting":
        params = preset.auto_boosting if config.selects_features else preset.boosting
        return params._replace(tree_count=config.trees or params.tree_count)
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.tree import DecisionTreeClassifier

    if config.learner == "tree":
        return DecisionTreeClassifier()
    tree_count = config.trees or preset.forest_tree_count
    return RandomForestClassifier(tree_count, n_jobs=get_num_threads())


def fit_classifier(
    learner: Any, samples: SampleTable, class_count: int, seed: int, budget: TimeBudget
) -> tuple[PixelClassifier, Array | None]:
    """Return the fitted classifier, and each feature's importance if the learner reports it."""
    if isinstance(learner, BoostingParams):
        table = samples.merge_duplicates() if learner.merges_duplicates else samples
        booster = train_booster(learner, table, class_count, seed, budget)
        return convert_lightgbm(booster, class_count), booster.feature_importance("gain")
    estimator = _fit_within_budget(learner, samples, seed, budget)
    importances = getattr(estimator, "feature_importances_", None)
    if is_tree_learner(estimator):
        return convert_scikit_learn(estimator, class_count), importances
    return EstimatorClassifier(estimator, class_count), importances


def _fit_within_budget(learner: Any, samples: SampleTable, seed: int, budget: TimeBudget) -> Any:
    """Fit on growing subsets while `budget` allows, since scikit-learn cannot stop midway."""
    if budget.seconds == math.inf:
        return _fit_estimator(learner, samples, seed)
    order = np.random.default_rng(seed).permutation(len(samples.labels))
    class_representatives = np.unique(samples.labels, return_index=True)[1]
    row_count = _PILOT_ROW_COUNT
    while True:
        start = time.perf_counter()
        subset = samples.select_rows(np.union1d(order[:row_count], class_representatives))
        estimator = _fit_estimator(learner, subset, seed)
        # Trees take about n log n steps, and kernel methods n**2.
        exponent = 1.25 if is_tree_learner(learner) else 2
        growth = (budget.remaining_seconds / (time.perf_counter() - start)) ** (1 / exponent)
        if row_count >= len(order) or growth < 1.5:
            return estimator
        row_count = int(row_count * min(growth, _MAX_GROWTH))


def _fit_estimator(learner: Any, samples: SampleTable, seed: int) -> Any:
    """Fit a clone of `learner` to `samples`, which are uniformly sampled and need no weights."""
    from sklearn.base import clone

    estimator = clone(learner)
    unseeded = [
        name
        for name, value in estimator.get_params().items()
        if name.rpartition("__")[2] == "random_state" and value is None
    ]
    estimator.set_params(**{name: seed + index for index, name in enumerate(unseeded)})
    if not is_tree_learner(estimator):
        return estimator.fit(_scale_to_unit_interval(samples.features), samples.labels)
    if not _is_weighting_exact(estimator.get_params()):
        return estimator.fit(samples.features, samples.labels)
    merged = samples.merge_duplicates()
    return estimator.fit(merged.features, merged.labels, sample_weight=merged.weights)


def _is_weighting_exact(parameters: dict[str, Any]) -> bool:
    """Return whether a row of weight n gives these trees the same splits as n equal rows."""
    return (
        not parameters.get("bootstrap")
        and parameters["class_weight"] is None
        and (parameters["min_samples_leaf"], parameters["min_samples_split"]) == (1, 2)
    )
