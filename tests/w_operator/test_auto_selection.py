"""The default fit: feature selection, augmentation, stacking and thresholds."""

import dataclasses

import numpy as np
import pytest
import scipy.ndimage as ndi

import maxmorph as mm
from maxmorph import features as f
from maxmorph._feature_graph.input_image import InputImage
from maxmorph._feature_graph.tiling import Box
from maxmorph._w_operator.config import OperatorConfig
from maxmorph._w_operator.training import thresholds
from maxmorph._w_operator.training.augmentation import Augmentation, augment_group
from maxmorph._w_operator.training.budget import TimeBudget
from maxmorph._w_operator.training.context import FitContext
from maxmorph._w_operator.training.cross_validation import Score
from maxmorph._w_operator.training.dataset import Group, TrainingSet
from maxmorph._w_operator.training.presets import INTENSITY_PRESET
from maxmorph._w_operator.training.sample_table import SampleTable
from tests.support.labelled_images import (
    make_blobs,
    make_page,
    make_random_mask,
    make_training_set,
    make_tree_operator,
)


def fit_default(inputs, targets, **options):
    return mm.WOperator(trees=30, samples=2000).fit(inputs, targets, rng=0, **options)


def get_selected(operator):
    """Return the candidates that the summary lists as selected."""
    rows = [line.split(maxsplit=2) for line in operator.summary().splitlines()]
    return [row[2] for row in rows if row[:1] == ["selected"]]


def test_default_selects_filter_bank_and_beats_raw_tree():
    pairs, (image, ink) = make_training_set(make_page), make_page(9)
    operator = fit_default(*pairs)
    tree_error = mm.metrics.error(make_tree_operator(5).fit(*pairs, rng=0)(image), ink)
    assert mm.metrics.error(operator(image), ink) < min(0.03, tree_error / 2)
    assert any("filter bank" in name for name in get_selected(operator))
    assert [sum(level.values()) for level in operator.importances_] == pytest.approx([1, 1])
    assert next(iter(operator.importances_[0])) in operator.summary()


def test_default_finds_the_informative_fourth_channel(rng):
    def make_pair(seed):
        image, labels = make_blobs(seed)
        channels = [rng.integers(0, 255, (48, 48, 3)), 60 + 100 * image]
        return np.dstack(channels).astype("u1"), labels

    operator, (image, expected) = fit_default(*make_training_set(make_pair)), make_pair(5)
    assert "channel 3" in get_selected(operator)
    assert mm.metrics.f1(operator(image), expected) > 0.98


def test_default_uses_channel_differences(rng):
    def make_pair(seed):
        labels = make_random_mask(seed, (48, 48), 0.3)
        image = np.dstack([rng.integers(40, 200, labels.shape)] * 3)
        image[..., 2] += 12 * labels
        return image.astype("u1"), labels

    operator, (image, expected) = fit_default(*make_training_set(make_pair)), make_pair(5)
    assert "Difference(" in next(iter(operator.importances_[-1]))
    assert mm.metrics.f1(operator(image), expected) > 0.99


@pytest.mark.parametrize("key", [(250, 140, 30), (20, 200, 220), (128, 60, 128)])
def test_default_finds_a_colour_key_as_well_as_raw_pixels(key):
    def make_pair(seed):
        rng, labels = np.random.default_rng(seed), make_page(seed, 64)[1]
        photo = 128 + 600 * ndi.gaussian_filter(rng.normal(size=(64, 64, 3)), (3, 3, 0))
        image = np.where(labels[..., None], key, photo) + rng.normal(0, 3, photo.shape)
        return image.clip(0, 255).astype("u1"), labels

    pairs, (image, expected) = make_training_set(make_pair), make_pair(5)
    raw = mm.WOperator(features="raw", trees=30, samples=2000).fit(*pairs, rng=0)
    raw_f1 = mm.metrics.f1(raw(image), expected)
    assert mm.metrics.f1(fit_default(*pairs)(image), expected) > max(raw_f1 - 0.01, 0.95)


@pytest.fixture(scope="module")
def page_operator():
    """Fitted on pages that are filled with strokes, whose paper and ink vary."""

    def make_pair(seed):
        return render_page(seed, paper=(230, 130, 190, 160)[seed], contrast=0.3 + 0.1 * seed)

    return fit_default(*make_training_set(make_pair, 4))


def render_page(seed, paper, contrast, zoom=1):
    ink = make_page(seed)[1].repeat(zoom, 0).repeat(zoom, 1)
    noise = np.random.default_rng(seed).normal(0, 0.02, ink.shape)
    reflectance = 1 - contrast * ndi.gaussian_filter(ink * 1.0, 0.6) + noise
    illumination = paper * np.linspace(0.6, 1, len(ink))
    return (illumination * reflectance).clip(0, 255).astype("u1"), ink


@pytest.mark.parametrize("paper", [90, 170, 245])
def test_default_keeps_blank_paper_blank(page_operator, paper):
    assert page_operator(render_page(9, paper, contrast=0, zoom=3)[0]).mean() < 0.003


@pytest.mark.parametrize(
    ("paper", "contrast", "zoom"), [(90, 0.5, 1), (245, 0.25, 1), (200, 0.85, 1), (180, 0.4, 2)]
)
def test_default_generalizes_to_other_documents(page_operator, paper, contrast, zoom):
    page, ink = render_page(9, paper, contrast, zoom)
    assert mm.metrics.f1(page_operator(page), ink) > 0.9


def test_default_generalizes_from_clean_pages_to_other_inks():
    def render_ink(seed, ink, paper=(225, 220, 205)):
        strokes = make_page(seed)[1]
        coverage = ndi.gaussian_filter(strokes * 1.0, 0.5)[..., None]
        noise = np.random.default_rng(seed).normal(0, 4, (*strokes.shape, 3))
        return (coverage * ink + (1 - coverage) * paper + noise).clip(0, 255).astype("u1"), strokes

    operator = fit_default(*make_training_set(lambda seed: render_ink(seed, (40, 60, 170))))
    for colours in [(20, 20, 20)], [(200, 30, 30)], [(30,) * 3, (100,) * 3]:
        page, strokes = render_ink(9, *colours)
        assert mm.metrics.f1(operator(page), strokes) > 0.95


def render_objects(labels, level, background=30):
    noise = np.random.default_rng(level).normal(0, 5, labels.shape)
    return (np.where(labels, level, background) + noise).clip(0, 255).astype("u1")


@pytest.mark.parametrize("positive_count", [1, 2])
@pytest.mark.parametrize("make_image", [make_blobs, make_page])
def test_default_rejects_look_alikes_that_only_one_image_has(make_image, positive_count):
    *positives, negative, new = (make_image(seed)[1] for seed in range(positive_count + 2))
    images = [*(render_objects(x, 130) for x in positives), render_objects(negative, 100)]
    operator = fit_default(images, [*positives, negative & False])
    assert mm.metrics.f1(operator(render_objects(new, 130)), new) > 0.98
    assert operator(render_objects(new, 100))[new].mean() < 0.05


def test_default_finds_larger_objects_if_the_illumination_is_constant():
    fields = ndi.gaussian_filter(np.random.default_rng(0).normal(size=(3, 96, 96)), (0, 5, 5))
    blobs = list(fields > np.quantile(fields, 0.85))
    images = [render_objects(x, 59 + i, 200) for i, x in enumerate(blobs)]
    square = np.pad(np.ones((56, 56), bool), 20)
    assert mm.metrics.f1(fit_default(images, blobs)(render_objects(square, 60, 200)), square) > 0.98


@pytest.mark.parametrize("learner", ["boosting", "forest"])
def test_augmentation_does_not_multiply_the_area_of_large_images(learner):
    labels = np.zeros((2000, 2000), bool)
    labels.flat[::1000] = True
    image = np.broadcast_to(np.arange(2000).astype("u1"), labels.shape)
    dataset = TrainingSet([image] * 4, [labels] * 4, None, None, None, "auto")
    config, rng = OperatorConfig(learner=learner), np.random.default_rng(0)
    context = FitContext(dataset, config, rng, TimeBudget(), None)
    tasks = context.plan_tiles(200_000, 24e6, Augmentation(flips=True), context.is_boosting)
    assert 16e6 <= sum(task.group.box.area for task in tasks) <= 32e6


@pytest.mark.parametrize(("seed", "noise_level"), [(0, 0.05), (0, 0.1), (3, 0.05), (3, 0.1)])
def test_default_distinguishes_empty_from_full_field(seed, noise_level):
    rng = np.random.default_rng(seed)

    def render_blobs(blobs):
        return 1.3 + 0.4 * blobs + rng.normal(0, noise_level, blobs.shape)

    blobs = ndi.gaussian_filter(rng.normal(size=(64, 64)), 3) > 0
    operator = fit_default(render_blobs(blobs), blobs)
    assert operator(render_blobs(blobs & False)).mean() < 0.01
    assert operator(render_blobs(blobs | True)).mean() > 0.99


def test_flips_are_selected_only_for_symmetric_tasks():
    images = [make_random_mask(seed, (40, 40)) for seed in range(3)]
    shift = fit_default(images, [ndi.shift(x, (0, 1), order=0, mode="reflect") for x in images])
    dilation = fit_default(images, [ndi.minimum_filter(x, (1, 3)) for x in images])
    assert ("flips" in get_selected(shift), "flips" in get_selected(dilation)) == (False, True)
    assert len(shift.importances_) == 1  # one level makes no errors


@pytest.mark.parametrize("rare_label", [True, False])
def test_probabilities_are_calibrated_and_threshold_favours_rare_class(rare_label, rng):
    image = np.full((64, 64), 60, np.uint8)
    image[:, :32] = 180
    rates = np.where(image > 100, 0.42, 0.02)
    targets = [(rng.random(image.shape) < rates) == rare_label for _ in range(3)]
    operator = mm.WOperator(trees=30, samples=12_000).fit([image] * 3, targets, rng=0)
    probabilities = operator.predict_proba(image)[..., int(rare_label)]
    assert probabilities[:, :32].mean() == pytest.approx(0.42, abs=0.03)
    assert probabilities[:, 32:].mean() == pytest.approx(0.02, abs=0.01)
    assert operator.threshold_ == pytest.approx(1 / 3 if rare_label else 2 / 3, abs=0.001)
    assert np.mean((operator(image) == rare_label) == (image > 100)) > 0.9


def test_scribbles_get_one_level_that_generalizes():
    image, labels = make_blobs(0, 96)
    image = image + np.random.default_rng(0).normal(0, 0.5, image.shape)
    scribbles = np.zeros(image.shape, "u1")
    scribbles[20::30] = 1 + labels[20::30]
    operator = mm.WOperator().fit(image, scribbles, ignore_label=0, rng=0)
    assert len(operator.importances_) == 1
    assert mm.metrics.f1(operator(image) == 2, labels) > 0.9


@pytest.mark.parametrize(
    ("transform", "low_floor"), [(f.Detail(5, 20), 0.01), (f.Standardised(4), 0.001)], ids=repr
)
def test_learned_noise_floor_keeps_blank_paper_blank(transform, low_floor, rng):
    def measure_false_ink(source):
        operator = mm.WOperator(features=f.Raw(1, of=source), trees=20)
        return operator.fit(page, ink, rng=0)(paper).mean()

    ink = make_random_mask(0, (80, 80), 0.1)
    page, paper = (200 + rng.normal(0, 4, (2, 80, 80)) - [100 * ink, 0 * ink]).astype("u1")
    assert measure_false_ink(transform) == 0
    assert measure_false_ink(dataclasses.replace(transform, noise_floor=low_floor)) > 0.01


def test_flips_move_labels_with_pixels(rng):
    pixels = rng.integers(256, size=(1, 20, 30), dtype="u1")
    group = Group(InputImage(pixels, (0, 255)), pixels[0] // 99, Box(2, 9, 5, 11))
    groups = [augment_group(group, Augmentation(flips=True), rng) for _ in range(40)]
    assert len({box for _, _, box in groups}) == 4
    for image, labels, box in groups:
        np.testing.assert_array_equal(image.channels[0] // 99, labels)
        assert image.channels[0][box.slices].sum() == pixels[0][group.box.slices].sum()


def test_random_intensities_are_an_increasing_curve_of_a_copy(rng):
    ramp = np.linspace(-10, 265, 56, dtype="f4")[None, None]  # exceeds the limits
    group = Group(InputImage(ramp.copy(), (0, 255)), np.zeros((1, 56), "u1"), Box(0, 1, 0, 56))
    curves = []
    for _ in range(40):
        (channels, limits), _, _ = augment_group(group, Augmentation(varies_intensity=True), rng)
        curves.append((channels[0, 0, 2:-2] - limits[0]) / np.ptp(limits))
    slopes = np.diff(curves)
    assert (slopes > 0).all()
    assert 0.45 < np.ptp(curves, axis=1).min() < 0.7 < 1.2 < np.ptp(curves, axis=1).max() < 1.57
    assert (slopes[:, -1] / slopes[:, 0]).min() < 0.5 < 2 < (slopes[:, -1] / slopes[:, 0]).max()
    np.testing.assert_array_equal(group.image.channels, ramp)


def test_noise_is_proportional_to_contrast_and_keeps_labels_aligned(rng):
    labels = make_blobs(0, 500)[1].astype("u1")
    image = InputImage(1e9 + 900.0 * labels[None], (1e9, 1e9 + 900))
    group, noise_levels = Group(image, labels, Box(400, 500, 0, 90)), []
    for _ in range(30):
        image, new_labels, box = augment_group(group, Augmentation(adds_noise=True), rng)
        np.testing.assert_array_equal(new_labels[box.slices], labels[group.box.slices])
        pixels = (image.channels[0] - image.limits[0]) / np.ptp(image.limits)
        noise_levels.append((pixels - new_labels).std())
    assert 3 < np.count_nonzero(noise_levels) < 15
    assert 0.25 < max(noise_levels) < 0.7


@pytest.mark.parametrize(
    ("losses", "is_better", "is_consistently_better"),
    [
        ([0.08, 0.09, 0.08, 0.9], True, True),
        ([0.11, 0.12, 0.11, 0.6], True, False),  # the hardest image alone gains
        ([0.096, 0.096, 0.096, 0.96], False, True),  # below the minimum gain
    ],
)
def test_scores_compare_mean_and_relative_gains(losses, is_better, is_consistently_better):
    baseline, score = (Score(np.array(x), 1, 0.001, 0) for x in ([0.1, 0.1, 0.1, 1], losses))
    assert score.is_better(baseline, 0.05) is is_better
    assert score.is_consistently_better(baseline) is is_consistently_better


def test_early_exit_threshold_misses_four_percent_of_each_foreground_class(rng):
    labels = rng.choice(3, 60_000, p=[0.5, 0.495, 0.005])
    background = rng.random(len(labels)) * np.array([1, 0.5, 1])[labels]
    samples = SampleTable(None, labels, 1 + 9 * background, None)

    def tune_threshold(rows):
        return thresholds.tune_early_exit_threshold(
            INTENSITY_PRESET,
            samples._replace(labels=np.where(rows, labels, 0)),
            background[None],
            0,
        )

    is_missed = background[labels == 2] > tune_threshold(labels > 0)
    assert 0.03 < np.average(is_missed, weights=samples.weights[labels == 2]) <= 0.04
    assert tune_threshold(labels == 1) == 0.96


def test_default_finds_a_class_that_only_one_image_has(rng):
    labels = [make_blobs(0)[1], *np.zeros((2, 48, 48), bool)]
    images = [(80 + 60 * x + rng.normal(0, 6, x.shape)).astype("u1") for x in labels]
    assert mm.metrics.f1(fit_default(images, labels)(images[0]), labels[0]) > 0.98
