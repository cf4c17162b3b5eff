"""Label values, sparse labels, and the rejection of invalid targets."""

import io

import numpy as np
import pytest
import scipy.ndimage as ndi
from PIL import Image

import maxmorph as mm
from tests.support.labelled_images import make_page, make_random_mask, make_tree_operator

IMAGE, INK = make_page(0, 40)
RED, BLUE = np.array([[255, 0, 0], [0, 0, 255]], np.uint8)
_Y, _X = np.mgrid[:96, :96]
DISTANCES = np.hypot(_Y % 32 - 16, _X % 32 - 16)
DISKS = (DISTANCES < 11) * np.uint8(255)


def compress_jpeg(image, quality):
    Image.fromarray(image).save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return np.asarray(Image.open(buffer))


def make_instance_mask(seed=0, step=8):
    grid = np.random.default_rng(seed).permutation((96 // step) ** 2).reshape(96 // step, -1) + 1
    return (np.kron(grid, np.pad(np.ones((step - 3,) * 2, int), (1, 2)))).astype("u2")


@pytest.mark.parametrize(
    "values",
    [
        np.array([False, True]),
        np.array([0, 1], np.uint8),
        np.array([255, 0], np.uint8),
        np.array([0.25, -3.0]),
        np.array([7, 2**40]),
        np.array([RED, BLUE]),
        np.array([RED, BLUE]) / 255,
        np.array([5, 300, 9], np.uint16),
        np.array([[0, 0, 0, 255], [0, 9, 0, 255], [1, 0, 0, 0]], np.uint8),
    ],
    ids=str,
)
@pytest.mark.parametrize("learner", ["tree", "boosting"])
def test_labels_keep_their_values_and_dtype(values, learner):
    def compute_labels(image):
        return values[ndi.correlate(image * 1, [[1, 1]]) % len(values)]

    training, image = make_random_mask(0), make_random_mask(1)
    operator = mm.WOperator((1, 3), "raw", learner).fit(training, compute_labels(training), rng=0)
    np.testing.assert_array_equal(operator(image), compute_labels(image), strict=True)
    most_probable = operator.predict_proba(image).argmax(-1)
    np.testing.assert_array_equal(operator.classes_[most_probable], compute_labels(image))


@pytest.mark.parametrize(
    ("radii", "values"),
    [
        ((6, 8, 10), (255, 170, 85)),
        ((6, 7, 8, 9, 10), (255, 204, 153, 102, 51)),
        ((6, 7, 10), (255, 254, 1)),
        ((6, 10), (255, 254)),
    ],
)
def test_thin_or_close_exact_labels_are_accepted(radii, values):
    labels = np.select([radius > DISTANCES for radius in radii], values, 0).astype("u1")
    np.testing.assert_array_equal(make_tree_operator().fit(labels, labels)(labels), labels)


@pytest.mark.parametrize(
    "target",
    [
        *(compress_jpeg(DISKS, quality) for quality in (50, 90, 97, 100)),
        compress_jpeg(np.dstack([DISKS] * 3), 98),
        DISKS.reshape(48, 2, 48, 2).mean((1, 3)).astype("u1"),
        np.asarray(Image.fromarray(DISKS).resize((70, 70), Image.Resampling.BILINEAR)),
    ],
)
def test_compressed_or_resized_labels_are_rejected(target):
    with pytest.raises(ValueError, match=r"targets\[0\] has \d+ distinct values.*JPEG"):
        make_tree_operator().fit(target, target)


def test_instance_mask_has_its_own_message():
    with pytest.raises(ValueError, match=r"targets\[0\] has 145 .* instance mask") as raised:
        make_tree_operator().fit(DISKS, make_instance_mask())
    assert "JPEG" not in str(raised.value)


def test_instance_mask_with_few_objects_gets_a_hint():
    instances = make_instance_mask(step=24)
    assert "instance mask" in make_tree_operator(1).fit(DISKS, instances).summary()
    scattered = np.where(make_instance_mask(), make_instance_mask() % 12 + 1, 0)
    assert "instance mask" not in make_tree_operator(1).fit(DISKS, scattered).summary()


@pytest.mark.parametrize(
    ("values", "ignore_label"),
    [
        (np.array([0, 1, 2], "u1"), 0),
        (np.array([-1, 0, 1]), -1),
        (np.array([np.nan, 0, 1]), np.nan),
        (np.array([[0, 0, 0], BLUE, RED], "u1"), 0),
        (np.array([[9, 8, 7], BLUE, RED], "u1"), (9, 8, 7)),
    ],
    ids=str,
)
def test_ignore_label_equals_a_mask(values, ignore_label):
    is_labelled = make_random_mask(0, INK.shape, 0.3)
    scribbles = values[(1 + INK) * is_labelled]
    actual = make_tree_operator().fit(IMAGE, scribbles, ignore_label=ignore_label, rng=0)
    expected = make_tree_operator().fit(IMAGE, values[1 + INK], is_labelled, rng=0)
    np.testing.assert_array_equal(actual.classes_, values[1:])
    np.testing.assert_array_equal(actual(IMAGE), expected(IMAGE))


def test_summary_suggests_ignore_label_for_a_dominant_label():
    scribbles = (1 + INK) * make_random_mask(0, INK.shape, 0.03)
    assert "pass ignore_label=0" in make_tree_operator().fit(IMAGE, scribbles).summary()
    assert "Hint" not in make_tree_operator().fit(IMAGE, scribbles, ignore_label=0).summary()
    assert "Hint" not in make_tree_operator().fit(IMAGE, INK).summary()


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((IMAGE, INK & False), {}, r"targets\[0\].* two classes"),
        ((IMAGE, INK, INK), {}, "two classes or more inside the masks"),
        ((IMAGE, INK, INK & False), {}, "two classes or more inside the masks"),
        ((IMAGE, INK), {"ignore_label": 0}, "besides ignore_label"),
        ((IMAGE, INK), {"ignore_label": (0, 0, 0)}, "ignore_label must be a number"),
        (([IMAGE] * 2, [INK, INK[1:]]), {}, r"targets\[1\] must have the size of inputs\[1\]"),
        (([IMAGE] * 2, [INK]), {}, "one image for each"),
        ((IMAGE, INK, INK[1:]), {}, r"masks\[0\] must have"),
        ((IMAGE, IMAGE), {}, r"targets\[0\] has \d+ distinct values.*JPEG"),
        (([IMAGE] * 2, [INK.astype("u1"), INK * np.uint8(255)]), {}, r"targets\[0\] marks.* 1 and"),
        ((IMAGE, np.where(INK, np.nan, 0)), {}, "NaN"),
        ((np.where(INK, np.nan, 0), INK), {}, r"inputs\[0\] must be finite"),
    ],
)
def test_invalid_examples_are_rejected(arguments, options, message):
    with pytest.raises(ValueError, match=message):
        make_tree_operator().fit(*arguments, **options)
