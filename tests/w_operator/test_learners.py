"""LightGBM's threads and time budget, and scikit-learn classifiers as learners."""

import pickle
import signal
import threading
import time

import numpy as np
import pytest
import scipy.ndimage as ndi
from PIL import Image, ImageDraw
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, RidgeClassifier, SGDClassifier
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier, ExtraTreeClassifier

import maxmorph as mm
from maxmorph._w_operator.training import boosting
from maxmorph._w_operator.training.budget import TimeBudget
from maxmorph._w_operator.training.presets import BoostingParams
from maxmorph._w_operator.training.sample_table import SampleTable
from tests.support.labelled_images import make_page, make_random_mask, make_training_set


@pytest.fixture
def samples(rng):
    features = rng.integers(256, size=(2000, 4), dtype="u1")
    return SampleTable(features, features[:, 0] > 99, np.ones(2000), np.zeros(2000, int))


@pytest.fixture
def clock(monkeypatch):
    """Replace the wall clock by one that only boosting iterations advance."""

    class Clock:
        seconds, iteration_seconds, stall_factor = 0.0, 0.1, 1

    booster_class = boosting.import_lightgbm().Booster
    update = booster_class.update

    def update_and_advance(*arguments, **options):
        thread_count = boosting._get_openmp_controller().info()[0]["num_threads"]
        Clock.seconds += Clock.iteration_seconds * (Clock.stall_factor if thread_count > 1 else 1)
        return update(*arguments, **options)

    monkeypatch.setattr(booster_class, "update", update_and_advance)
    monkeypatch.setattr(time, "perf_counter", lambda: Clock.seconds)
    return Clock


@pytest.mark.parametrize("learner", ["tree", "forest", "boosting", ExtraTreeClassifier()])
def test_hit_or_miss_transform_is_learned_exactly(learner):
    def compute_labels(image):
        return ndi.correlate(image * 1, [[0, 1, 0], [2, 4, 0], [0, 0, 8]]) % 3 == 1

    training, image = make_random_mask(0, (90, 90)), make_random_mask(1)
    operator = mm.WOperator(3, "raw", learner).fit(training, compute_labels(training), rng=0)
    tolerance = 0.01 if "Extra" in repr(learner) else 0
    assert np.mean(operator(image) != compute_labels(image)) <= tolerance


@pytest.mark.parametrize("classifier", [LogisticRegression(), RidgeClassifier()])
def test_other_classifiers_work_but_cannot_be_saved(classifier, tmp_path):
    images = [make_random_mask(seed) for seed in (0, 1)]
    medians = [ndi.median_filter(image, 3) for image in images]
    operator = mm.WOperator(3, "raw", classifier).fit(images[0], medians[0], rng=0)
    assert mm.metrics.error(pickle.loads(pickle.dumps(operator))(images[1]), medians[1]) < 0.02
    with pytest.raises(ValueError, match=f"cannot store a {type(classifier).__name__}"):
        operator.save(tmp_path / "op.npz")
    assert not list(tmp_path.iterdir())


def test_forest_bootstraps_pixels_not_patterns():
    def render_text(seed):
        rng, page = np.random.default_rng(seed), Image.new("1", (400, 400))
        for y in range(10, 390, 50):
            text = "".join(rng.choice(list("abcdefghijklmnopqrstuvwxyz  "), 30))
            ImageDraw.Draw(page).text((10, y), text, 1, font_size=20)
        return (np.array(page) != 0) ^ (rng.random((400, 400)) < 0.002)

    training, image = render_text(0), render_text(1)
    operator = mm.WOperator(5, "raw", "forest", trees=20)
    operator.fit(training, ndi.binary_closing(training), rng=0)
    assert (operator(image) != ndi.binary_closing(image)).sum() < 120


@pytest.mark.parametrize(
    "learner",
    [
        DecisionTreeClassifier(min_samples_leaf=10),
        DecisionTreeClassifier(min_samples_split=20),
        RandomForestClassifier(3, max_features=None, max_samples=0.1),
    ],
    ids=str,
)
def test_sample_limits_count_pixels(learner):
    image = make_random_mask(0, (100, 100))
    target = np.roll(image, 1, 1) ^ image
    operator = mm.WOperator((1, 3), "raw", learner).fit(image, target, rng=0)
    assert (operator(image) != target).mean() < 0.01


def test_balanced_class_weights_count_pixels(rng):
    image = np.where(make_random_mask(0, (100, 100)), 200, 50).astype("u1")
    target = rng.random(image.shape) < np.where(image > 99, 0.1, 0.01)
    operator = mm.WOperator(1, "raw", DecisionTreeClassifier(class_weight="balanced"))
    np.testing.assert_array_equal(operator.fit(image, target, rng=0)(image), image > 99)


def test_rng_seeds_nested_estimators():
    image, ink = make_page(0, 40)
    operator = mm.WOperator(3, "raw", make_pipeline(SGDClassifier("log_loss")))
    first, second, third = (
        operator.fit(image, ink, rng=seed).predict_proba(image) for seed in (0, 0, 1)
    )
    np.testing.assert_array_equal(first, second)
    assert not np.array_equal(first, third)


def test_seeded_fit_is_independent_of_thread_count(monkeypatch):
    def fit_and_predict(thread_count):
        mm.set_num_threads(thread_count)
        operator = mm.WOperator(5, "raw", levels=2, trees=5, samples=3000)
        return operator.fit(*make_page(0), rng=4).predict_proba(make_page(1)[0])

    monkeypatch.setattr(boosting, "_MIN_PARALLEL_VALUES", 0)
    np.testing.assert_array_equal(fit_and_predict(1), fit_and_predict(2))


def test_stalled_threads_fall_back_to_one_with_the_same_result(samples, clock, monkeypatch):
    monkeypatch.setattr(boosting, "_MIN_PARALLEL_VALUES", 0)
    mm.set_num_threads(2)
    expected = boosting.train_booster(BoostingParams(40, 0.1), samples, 2, 0)
    clock.seconds, clock.stall_factor = 0, 6
    actual = boosting.train_booster(BoostingParams(40, 0.1), samples, 2, 0)
    assert clock.seconds < 1.3 * 40 * clock.iteration_seconds
    assert actual.model_to_string() == expected.model_to_string()


def test_short_budget_trades_trees_for_learning_rate(samples, clock):
    booster = boosting.train_booster(BoostingParams(100, 0.05), samples, 2, 0, TimeBudget(2.25))
    assert (booster.num_trees(), clock.seconds) == (20, pytest.approx(2.2))
    assert booster.params["learning_rate"] == pytest.approx(0.25)


@pytest.mark.parametrize("seconds", [4, 8])
def test_default_fit_meets_its_budget(seconds, clock):
    mm.set_num_threads(1)
    clock.iteration_seconds = 0.01
    operator = mm.WOperator().fit(*make_training_set(make_page), seconds=seconds, rng=0)
    assert 0.5 * seconds < clock.seconds <= seconds
    image, ink = make_page(9)
    assert mm.metrics.error(operator(image), ink) < 0.05


@pytest.mark.parametrize("learner", ["boosting", "tree", LogisticRegression()], ids=str)
def test_spent_budget_still_gives_an_operator(learner):
    inputs, targets = make_training_set(make_page)
    operator = mm.WOperator(learner=learner).fit(inputs, targets, seconds=1e-6, rng=0)
    assert mm.metrics.f1(operator(inputs[0]), targets[0]) > 0.5


def test_interrupt_cancels_parallel_fits(samples):
    mm.set_num_threads(2)
    started, iteration_limit = threading.Barrier(2), 10**7

    def fit_for_long(index):
        started.wait()
        if index == 0:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return boosting.train_booster(BoostingParams(iteration_limit, 1e-9), samples, 2, 0)

    thread_count = threading.active_count()
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            boosting.map_in_parallel(fit_for_long, range(2))
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert threading.active_count() <= thread_count + 1
