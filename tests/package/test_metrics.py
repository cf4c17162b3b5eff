import numpy as np
import pytest
from skimage.metrics import peak_signal_noise_ratio
from sklearn.metrics import precision_recall_fscore_support

import maxmorph as mm


def test_psnr_agrees_with_scikit_image(rng):
    a, b = rng.integers(256, size=(2, 30, 40), dtype=np.uint8)
    expected = pytest.approx(peak_signal_noise_ratio(a, b))
    assert mm.metrics.psnr(a, b) == expected
    assert mm.metrics.psnr(a / 255, b / 255) == expected
    assert mm.metrics.psnr(a * 1.0, b, data_range=255) == expected
    assert mm.metrics.psnr(a, a) == np.inf


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (np.ones((2, 2)), np.ones((2, 1)), "one shape"),
        (np.ones((2, 2)), np.ones((2, 2), np.uint8), "data_range"),
        (np.full((2, 2), 200.0), np.full((2, 2), 100.0), "data_range"),
    ],
)
def test_psnr_rejects_ambiguous_arguments(a, b, message):
    with pytest.raises(ValueError, match=message):
        mm.metrics.psnr(a, b)


NAMES = "error", "precision", "recall", "f1"


def compute_scores(*arguments, **options):
    return [getattr(mm.metrics, name)(*arguments, **options) for name in NAMES]


def test_label_scores_agree_with_scikit_learn(rng):
    results, targets = rng.choice(np.uint8([0, 90, 255]), (2, 3, 20, 30), p=[0.5, 0.1, 0.4])
    masks = rng.random(targets.shape) < 0.7

    def compute_expected(result, target, positive):
        reference = precision_recall_fscore_support(target, result, labels=[positive], average=None)
        return pytest.approx([np.mean(result != target), *(x[0] for x in reference[:3])])

    assert compute_scores(list(results), list(targets), list(masks)) == compute_expected(
        results[masks], targets[masks], 90
    )
    per_image = np.transpose(compute_scores(results, targets, positive=255, per_image=True))
    for row, result, target in zip(per_image, results, targets, strict=True):
        assert row.tolist() == compute_expected(result.ravel(), target.ravel(), 255)


def test_scores_are_independent_of_label_encoding(rng):
    result, target = rng.random((2, 20, 30)) < 0.8
    colours = np.uint8([[255, 0, 0], [0, 0, 255]])
    expected = compute_scores(result, target, positive=False)
    assert compute_scores(result, target * np.uint8(255)) == expected
    assert (
        compute_scores(colours[result * 1], colours[target * 1], positive=(255, 0, 0)) == expected
    )
    with pytest.raises(ValueError, match="use one value"):
        compute_scores(result.astype(np.uint8), target * np.uint8(255))


def test_scores_without_positives():
    empty, single = [[0, 0, 0]], [[0, 1, 0]]
    assert compute_scores(empty, empty) == compute_scores(empty, empty, positive=1) == [0, 1, 1, 1]
    assert compute_scores(single, empty) == compute_scores(empty, single) == [1 / 3, 0, 0, 0]
    assert compute_scores(single, single, empty) == [0, 1, 1, 1]
