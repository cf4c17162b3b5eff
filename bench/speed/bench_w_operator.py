"""Trees and whole operators against their baselines. Inference times are per million pixels."""

import functools
from unittest import mock

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from skimage.feature import multiscale_basic_features
from skimage.filters import threshold_sauvola
from skimage.future import fit_segmenter, predict_segmenter
from sklearn.ensemble import RandomForestClassifier

import maxmorph as mm
from bench.support import datasets, operator_tasks
from maxmorph._w_operator.training import learners

pytestmark = pytest.mark.skipif(not datasets.DATA_DIRECTORY.is_dir(), reason="set MAXMORPH_DATA")


def extract_green(image):
    return np.ascontiguousarray(image if image.ndim == 2 else image[..., 1])


@functools.cache
def fit_trees(name, learner):
    """Return an operator on raw 9×9 windows, the library's own model, and a test image."""
    inputs, targets, masks = datasets.read_training_pairs(name)
    converter_name = "convert_lightgbm" if learner == "boosting" else "convert_scikit_learn"
    with mock.patch.object(
        learners, converter_name, wraps=getattr(learners, converter_name)
    ) as spy:
        operator = mm.WOperator(9, "raw", learner).fit(
            list(map(extract_green, inputs)), targets, masks, rng=0
        )
    return operator, spy.call_args.args[0], extract_green(datasets.read_test_pairs(name)[0][0])


@pytest.mark.parametrize("is_maxmorph", [True, False])
@pytest.mark.parametrize(
    ("name", "learner"), [("STARE", "boosting"), ("STARE", "tree"), ("CharS", "tree")]
)
def test_trees(compare_timings, name, learner, is_maxmorph):
    """maxmorph starts from the image; the baseline from extracted windows of the foreground."""
    operator, model, image = fit_trees(name, learner)
    group, mask = f"{learner} on {name}, raw 9×9", (image != 0) | (name != "CharS")
    if is_maxmorph:
        compare_timings(group, "maxmorph", lambda: operator(image), image.size / 1e6)
        return
    table = sliding_window_view(np.pad(image, 4, "symmetric"), (9, 9))[mask].reshape(-1, 81)
    table = table.astype(np.float32)
    baseline, options = "scikit-learn", {}
    if learner == "boosting":
        baseline, options = "LightGBM", {"num_threads": mm.get_num_threads()}
    result = compare_timings(
        group, baseline, lambda: model.predict(table, **options), image.size / 1e6
    )
    np.testing.assert_array_equal(operator(image)[mask], operator.classes_[(result > 0.5) * 1])


def fit_scikit_image(name):
    """Follow its gallery: multi-scale features, and 50 trees of depth 10."""
    inputs, targets, masks = datasets.read_training_pairs(name)
    rng, rows, labels = np.random.default_rng(0), [], []

    def compute_features(image):
        image, axis = (image, -1) if name == "STARE" else (extract_green(image), None)
        threads = mm.get_num_threads()
        maps = multiscale_basic_features(image, sigma_min=1, workers=threads, channel_axis=axis)
        return maps.reshape(-1, maps.shape[-1])

    for i, (image, target) in enumerate(zip(inputs, targets, strict=True)):
        candidates = np.flatnonzero(masks[i]) if masks else target.size
        indices = rng.choice(candidates, 200_000 // len(inputs), replace=False)
        rows.append(compute_features(image)[indices])
        labels.append(target.ravel()[indices])
    forest = RandomForestClassifier(50, max_depth=10, n_jobs=mm.get_num_threads(), random_state=0)
    forest.fit(np.concatenate(rows), np.concatenate(labels))
    return lambda image: forest.predict(compute_features(image)).reshape(image.shape[:2])


@pytest.mark.benchmark(min_rounds=3)
@pytest.mark.parametrize("library", ["maxmorph", "scikit-image"])
@pytest.mark.parametrize("name", ["STARE", "DIBCO"])
def test_default_operator(compare_timings, add_report_line, name, library):
    """Times the whole test set, whose pages are of many sizes."""
    path = datasets.RESULTS_DIRECTORY / f"operator {name}.npz"
    if not path.exists():
        pytest.skip("run bench/quality/w_operator.py first")
    predict = mm.load(path) if library == "maxmorph" else fit_scikit_image(name)
    inputs, targets, masks = datasets.read_test_pairs(name)
    pixels = sum(target.size for target in targets) / 1e6
    result = compare_timings(
        f"default operator on {name}", library, lambda: list(map(predict, inputs)), pixels
    )
    f1 = np.mean(mm.metrics.f1(result, targets, masks, per_image=name == "DIBCO"))
    add_report_line(f"F1 on {name}, {library}: {f1:.3f}")


@pytest.mark.parametrize("library", ["maxmorph", "scikit-image"])
@pytest.mark.parametrize("index", operator_tasks.SCRIBBLE_SETS)
def test_scribbles(compare_timings, add_report_line, index, library):
    """Times the fit and the labelling of the same image."""
    task = operator_tasks.TASK_LOADERS[f"nuclei {index}"]()
    image, scribbles = task.fit_arguments

    def segment_image():
        if library == "maxmorph":
            return mm.WOperator().fit(image, scribbles, ignore_label=0, rng=0)(image)
        threads = mm.get_num_threads()
        features = multiscale_basic_features(image, sigma_min=1, workers=threads)
        forest = RandomForestClassifier(50, max_depth=10, n_jobs=threads, random_state=0)
        return predict_segmenter(features, fit_segmenter(scribbles, features, forest))

    labels = compare_timings(f"scribble set {index}", library, segment_image, rounds=1)
    add_report_line(
        f"F1 on scribble set {index}, {library}: {task.compute_score(lambda _: labels):.3f}"
    )


@pytest.mark.parametrize("year", operator_tasks.BLANK_PAPER_YEARS)
def test_sauvola_on_blank_paper(add_report_line, year):
    def binarize_page(page):
        grey = np.atleast_3d(page).mean(-1).astype(np.uint8)
        return grey < threshold_sauvola(grey, 25)

    fraction = operator_tasks.TASK_LOADERS[f"blank paper {year}"]().compute_score(binarize_page)
    add_report_line(f"Blank paper of {year} marked as ink, Sauvola: {fraction:.2%}")
