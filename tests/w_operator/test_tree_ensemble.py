"""The tree evaluator against the libraries that fitted the trees."""

from unittest import mock

import numpy as np
import pytest
from scipy.special import expit
from sklearn.ensemble import RandomForestClassifier
from sklearn.tree import DecisionTreeClassifier

from maxmorph._feature_graph.feature_view import FeatureView
from maxmorph._w_operator.training.boosting import import_lightgbm, train_booster
from maxmorph._w_operator.training.presets import BoostingParams
from maxmorph._w_operator.training.sample_table import SampleTable
from maxmorph._w_operator.tree_ensemble import TreeEnsemble, convert_lightgbm, convert_scikit_learn


def make_problem(rng, class_count, shape=(37, 131)):
    """Return random features as a view, and as a table with noisy labels."""
    memory = rng.integers(256, size=(6, shape[0], shape[1] + 64), dtype=np.uint8)
    memory[5] = 255 * (memory[5] > 100)
    offsets, pitches = memory[0].size * np.arange(6), np.full(6, memory.shape[2])
    table = memory[:, :, : shape[1]].reshape(6, -1).T
    noise = rng.integers(90, size=len(table))
    labels = (table @ [1, 2, -1, 0, 1, 1] + noise) // 170 % class_count
    samples = SampleTable(table, labels, np.ones(len(table)), np.zeros(len(table), int))
    return FeatureView(memory.ravel(), offsets, pitches, shape), samples


def assert_predictions_match(ensemble, view, expected, rng):
    mask = rng.random(view.shape) < 0.01
    expected = expected.T.reshape(-1, *view.shape)
    np.testing.assert_allclose(ensemble.predict_proba(view), expected, atol=1e-5)
    masked = ensemble.predict_proba(view, mask, 1)
    np.testing.assert_allclose(masked[:, mask], expected[:, mask], atol=1e-5)
    assert (np.eye(len(expected))[1] == masked[:, ~mask].T).all()
    codes = np.arange(7, 20, dtype=np.uint8)
    assert (ensemble.predict(view, mask, 1, codes)[~mask] == 8).all()
    class_indices = ensemble.predict(view, None, 0, codes) - 7
    maxima = np.take_along_axis(expected, class_indices[None], 0)[0]
    np.testing.assert_allclose(maxima, expected.max(0), atol=1e-5)


@pytest.mark.parametrize(
    ("class_count", "leaf_count"), [(2, 16), (2, 17), (2, 32), (2, 33), (3, 7), (4, 60)]
)
def test_boosted_trees_match_lightgbm(class_count, leaf_count, instruction_set, rng):
    view, samples = make_problem(rng, class_count)
    params = BoostingParams(8, 0.3, leaf_count=leaf_count)
    booster = train_booster(params, samples, class_count, 0)
    expected = booster.predict(samples.features)
    if class_count == 2:
        expected = np.stack([1 - expected, expected], 1)
    assert_predictions_match(convert_lightgbm(booster, class_count), view, expected, rng)


@pytest.mark.parametrize("density", [0, 0.01, 0.4, 0.9, 1])
def test_mask_does_not_change_probabilities_inside_it(density, instruction_set, rng):
    view, samples = make_problem(rng, 3)
    ensemble = convert_lightgbm(train_booster(BoostingParams(4, 0.3), samples, 3, 0), 3)
    mask = rng.random(view.shape) < density
    mask[::5, -1] = True
    actual, expected = ensemble.predict_proba(view, mask), ensemble.predict_proba(view)
    np.testing.assert_array_equal(actual[:, mask], expected[:, mask])


@pytest.mark.parametrize(
    "estimator",
    [
        DecisionTreeClassifier(random_state=0),
        DecisionTreeClassifier(max_depth=3, random_state=0),
        DecisionTreeClassifier(min_impurity_decrease=1),
        RandomForestClassifier(5, random_state=0),
    ],
)
def test_trees_match_scikit_learn(estimator, instruction_set, rng):
    view, samples = make_problem(rng, 3)
    estimator.fit(samples.features[::3], samples.labels[::3])
    expected = estimator.predict_proba(samples.features)
    assert_predictions_match(convert_scikit_learn(estimator, 3), view, expected, rng)


def test_extreme_scores_give_accurate_probabilities(instruction_set):
    view = FeatureView(np.zeros(0, "u1"), np.zeros(0, int), np.zeros(0, int), (1, 1))
    for score in -1e30, -200, -80, -20, -0.5, 0, 3, 90, 1e30:
        leaf = np.array([[-1, 0]], "i4"), np.zeros((1, 2), "i4"), np.array([[score]], "f4")
        actual = TreeEnsemble(*leaf, "logistic", 2).predict_proba(view).ravel()
        np.testing.assert_allclose(actual, expit([-score, score]), rtol=2e-5, atol=1e-37)


@pytest.mark.parametrize("depth", [4, None])
def test_features_may_have_different_pitches(depth, instruction_set, rng):
    view, samples = make_problem(rng, 3)
    padded = np.pad(view.memory.reshape(6, 37, -1)[0], [(0, 0), (0, 9)])
    view.offsets[0], view.pitches[0] = view.memory.size, padded.shape[1]
    view = view._replace(memory=np.append(view.memory, padded))
    estimator = DecisionTreeClassifier(max_depth=depth).fit(samples.features, samples.labels)
    expected = estimator.predict_proba(samples.features)
    assert_predictions_match(convert_scikit_learn(estimator, 3), view, expected, rng)


@pytest.mark.parametrize(("text", "error_type"), [("std::bad_alloc", MemoryError), ("no", None)])
def test_lightgbm_allocation_failure_raises_memory_error(text, error_type, rng):
    error = import_lightgbm().basic.LightGBMError(text)
    with mock.patch("lightgbm.train", side_effect=error), pytest.raises(error_type or type(error)):
        train_booster(BoostingParams(1, 0.3), make_problem(rng, 2)[1], 2, 0)


def test_duplicate_samples_merge_into_weights():
    table = np.array([[1, 2], [3, 4], [1, 2], [1, 2]], np.uint8)
    samples = SampleTable(table, np.array([0, 1, 0, 1]), np.array([1, 1, 2.5, 1]), np.zeros(4))
    merged = samples.merge_duplicates()
    assert merged.features.tolist() == [[1, 2], [1, 2], [3, 4]]
    assert (merged.labels.tolist(), merged.weights.tolist()) == ([0, 1, 1], [3.5, 1, 1])
