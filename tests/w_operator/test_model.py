"""`WOperator`'s interface and inference, on tasks with known results."""

import copy
import dataclasses
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.ndimage as ndi
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.validation import check_is_fitted

import maxmorph as mm
from maxmorph import features as f
from maxmorph._feature_graph import tiling
from tests.support.labelled_images import (
    make_page,
    make_random_mask,
    make_training_set,
    make_tree_operator,
)

IMAGE, INK = make_page(0, 40)


def test_second_level_extends_the_halo():
    def make_pair(seed):
        points = make_random_mask(seed, (90, 90), 0.004)
        return points, ndi.binary_dilation(points, np.ones((5, 5)))

    pairs, (image, expected) = make_training_set(make_pair), make_pair(5)
    features = [f.Raw(3), f.Raw(3, of="guess")]
    single = mm.WOperator(features=features[:1], trees=40).fit(*pairs, rng=0)
    stacked = mm.WOperator(features=features, trees=40).fit(*pairs, rng=0)
    assert (single.halo, stacked.halo) == (1, 2)
    assert mm.metrics.recall(single(image), expected) < 0.5
    assert mm.metrics.f1(stacked(image), expected) > 0.97


@pytest.mark.parametrize("levels", [3, 4])
def test_each_further_level_reads_the_previous_one(levels, tmp_path):
    def make_pair(seed):
        points = make_random_mask(seed, (90, 90), 0.003)
        return points, ndi.maximum_filter(points, 2 * levels + 1)

    pairs, (image, expected) = make_training_set(make_pair), make_pair(5)
    features = [f.Raw(3), f.Raw(3, of="guess")]
    operator = mm.WOperator(features=features, levels=levels, trees=30).fit(*pairs, rng=0)
    operator.save(tmp_path / "op.npz")
    loaded = mm.load(tmp_path / "op.npz")
    assert (loaded.halo, len(loaded.importances_)) == (levels, levels)
    assert mm.metrics.f1(loaded(image), expected) > 0.97


def test_early_exit_returns_first_level_probabilities(stacked_operator, tmp_path):
    image, operator = make_page(4)[0], copy.copy(stacked_operator)
    operator._state = dataclasses.replace(operator._state, early_exit_threshold=0.8)
    operator.save(tmp_path / "op.npz")
    operator = mm.load(tmp_path / "op.npz")
    actual, expected = operator.predict_proba(image), stacked_operator.predict_proba(image)
    is_skipped = (actual != expected).any(-1)
    assert 0.3 < is_skipped.mean() < 0.95
    assert 0 < actual[is_skipped, 1].min() < actual[is_skipped, 1].max() < 0.2
    np.testing.assert_array_equal(operator(image), stacked_operator(image) & ~is_skipped)
    operator.threshold_ = 0.1
    np.testing.assert_array_equal(operator(image), operator.predict_proba(image)[..., 1] > 0.1)


@pytest.mark.parametrize("learner", ["boosting", "forest", LogisticRegression()], ids=str)
def test_threshold_changes_labels_and_not_probabilities(learner):
    trees = 8 if isinstance(learner, str) else None
    operator = mm.WOperator(3, "raw", learner, trees=trees).fit(IMAGE, INK, rng=0)
    image = make_page(1, 40)[0]
    probabilities, default_labels = operator.predict_proba(image), operator(image)
    assert operator.threshold_ == 0.5
    operator.threshold_ = 0.2
    np.testing.assert_array_equal(operator.predict_proba(image), probabilities)
    np.testing.assert_array_equal(operator(image), probabilities[..., 1] > 0.2)
    assert operator(image).sum() > default_labels.sum()


def test_results_are_independent_of_tiles_threads_and_pixels_beyond_halo(
    stacked_operator, monkeypatch
):
    image, halo = make_page(7, 190)[0], stacked_operator.halo
    expected = stacked_operator.predict_proba(image)
    cropped = stacked_operator.predict_proba(image[90 - halo : 100 + halo, : 10 + halo])
    np.testing.assert_array_equal(cropped[halo:-halo, :10], expected[90:100, :10])
    monkeypatch.setattr(tiling, "TILE_SIZE", 53)
    mm.set_num_threads(3)
    np.testing.assert_array_equal(stacked_operator.predict_proba(image), expected)
    np.testing.assert_array_equal(stacked_operator(image), expected[..., 1] > 0.5)


def test_probability_maps_with_different_margins_across_tiles(monkeypatch, rng):
    """The last class has the narrower margin, so its rows end furthest into their slack."""
    image = rng.integers(256, size=(40, 200), dtype="u1")
    shifted = np.pad(image, [(0, 0), (10, 0)], "symmetric")[:, :-10]
    target = np.where(image > 200, 2, (image < 60) | (shifted < 60))
    features = [f.Raw(1), f.Raw((1, 3), stride=10, of="guess")]
    operator = mm.WOperator(features=features, learner="tree").fit(image, target, rng=0)
    expected = operator(image)
    monkeypatch.setattr(tiling, "TILE_SIZE", 45)
    np.testing.assert_array_equal(operator(image), expected)
    assert np.mean(expected != target) < 0.05


def measure_peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_thin_image_takes_little_memory(stacked_operator):
    operator = pickle.loads(pickle.dumps(stacked_operator))
    assert measure_peak_bytes(lambda: operator(np.full((200_000, 1), 99, "u1"))) < 30 * 2**20


def test_sampling_respects_memory_limit():
    image = make_random_mask(0, (600, 600))
    make_tree_operator().fit(IMAGE, INK, rng=0)  # imports the training code
    operator = make_tree_operator(21, memory=2**21)
    peak = measure_peak_bytes(lambda: operator.fit(image, np.roll(image, 1, 0), rng=0))
    assert peak < image.size * 21**2 / 8


def test_small_shapes_batches_and_masks(stacked_operator):
    image = make_page(3)[0]
    labels, mask = stacked_operator(image), make_random_mask(0, image.shape)
    for shape in (1, 1), (1, 9), (0, 5), (2, 2):
        assert stacked_operator(image[: shape[0], : shape[1]]).shape == shape
    batch_labels = stacked_operator(np.stack([image, image]), mask * 7)
    np.testing.assert_array_equal(batch_labels[1], labels & mask)
    assert not stacked_operator(image, np.zeros_like(mask)).any()
    assert (stacked_operator.predict_proba(image, mask)[~mask] == [1, 0]).all()


def test_unused_feature_maps_are_dropped():
    image = make_page(0)[0]
    operator = mm.WOperator(features=[f.Raw(1), f.Hessian(), f.Gabor()], learner="tree")
    assert operator.fit(image, image > 99, rng=0).halo == 0
    flat, labels = np.full((20, 20), 9, "u1"), make_random_mask(0, (20, 20), 0.1)
    assert not mm.WOperator(3, "raw").fit(flat, labels, rng=0)(flat).any()


def test_parameters_follow_scikit_learn_conventions():
    features = [f.Raw(3), "lbp"]
    operator = mm.WOperator(mm.disk(2), features, DecisionTreeClassifier(max_depth=3))
    assert operator.features is features
    assert operator.get_params()["learner__max_depth"] == 3
    assert operator.set_params(window=3, learner__max_depth=2) is operator
    cloned = clone(operator.fit(IMAGE, INK, rng=0))
    assert (cloned.window, cloned.features, cloned.learner.max_depth) == (3, features, 2)
    np.testing.assert_array_equal(operator.predict(IMAGE), operator(IMAGE))
    check_is_fitted(operator)
    assert not hasattr(cloned, "classes_")
    for call in check_is_fitted, lambda unfitted: unfitted.predict(IMAGE):
        with pytest.raises(NotFittedError):
            call(cloned)


def test_invalid_set_params_changes_nothing():
    operator = mm.WOperator()
    for parameters, message in [
        ({"window": 3, "levels": 5}, "levels must be from 1 to 4"),
        ({"window": 3, "depth": 3}, "depth is not a parameter"),
        ({"learner__depth": 3}, "learner__depth is not a parameter"),
    ]:
        with pytest.raises(ValueError, match=message):
            operator.set_params(**parameters)
    assert repr(operator) == "WOperator()"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda op: mm.WOperator(features="hog"), "features must be one of"),
        (lambda op: mm.WOperator(features=[]), "at least one feature"),
        (lambda op: mm.WOperator(5, f.Raw()), "window is for features given by name"),
        (lambda op: mm.WOperator(learner=LogisticRegression), "an instance"),
        (lambda op: make_tree_operator(trees=3), "trees requires learner"),
        (lambda op: make_tree_operator(memory=4).fit(IMAGE, INK), "in bytes"),
        (lambda op: make_tree_operator().fit(IMAGE, INK, seconds=0), "seconds must be positive"),
        (lambda op: mm.WOperator(None, f.Difference(2)).fit(IMAGE, INK), "channel must be from"),
        (lambda op: setattr(op, "threshold_", 1), "threshold_ must be above 0 and below 1"),
        (lambda op: op(IMAGE, INK[1:]), "mask must have"),
        (lambda op: op(np.full((5, 5), np.inf)), "finite"),
        (lambda op: op(IMAGE / 255 - 0.9), "negative"),
        (lambda op: op(np.zeros((5, 5, 2), "u1"), channel_axis=2), "channels"),
    ],
)
def test_invalid_calls_are_rejected(stacked_operator, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(stacked_operator)


def test_gpu_array_is_rejected(stacked_operator, emulated_cupy):
    with pytest.raises(TypeError, match="must be on the CPU"):
        stacked_operator(emulated_cupy.asarray(IMAGE))


def test_dask_arrays_match_numpy(stacked_operator):
    import dask.array as da

    image, mask = np.dstack([make_page(7, 150)[0]] * 3), make_random_mask(0, (150, 150))
    lazy = da.from_array(image, chunks=(70, 50, 1))
    np.testing.assert_array_equal(
        stacked_operator(lazy, mask).compute(), stacked_operator(image, mask), strict=True
    )
    np.testing.assert_array_equal(
        stacked_operator.predict_proba(lazy).compute(), stacked_operator.predict_proba(image)
    )
    with pytest.raises(ValueError, match="data_range"):
        stacked_operator(lazy.astype(np.uint16))
    with pytest.raises(ValueError, match="data_range"):
        stacked_operator(lazy.astype(np.float32)).compute()


def test_tensors_match_numpy(stacked_operator):
    import torch

    labels = stacked_operator(torch.from_numpy(IMAGE), torch.from_numpy(INK))
    assert torch.equal(labels, torch.from_numpy(stacked_operator(IMAGE, INK)))


def test_threads_can_share_an_operator(stacked_operator):
    images = [make_page(seed, 50 + 9 * seed)[0] for seed in range(12)]
    with ThreadPoolExecutor(4) as executor:
        results = list(executor.map(stacked_operator, images))
    for image, labels in zip(images, results, strict=True):
        np.testing.assert_array_equal(labels, stacked_operator(image))
    assert len(pickle.dumps(stacked_operator)) < 100_000  # without its buffers
