"""Scales, offsets, dtypes and channels of an operator's input images."""

import numpy as np
import pytest

import maxmorph as mm
from tests.support.labelled_images import (
    make_blobs,
    make_page,
    make_random_mask,
    make_training_set,
    make_tree_operator,
)


def fit_blobs(transform, **options):
    """Return an operator on transformed blobs, and a new transformed image with its labels."""
    inputs, targets = make_training_set(make_blobs, 4)
    inputs = [transform(image) for image in inputs]
    operator = mm.WOperator(3, "raw", trees=10).fit(inputs[:3], targets[:3], rng=0, **options)
    return operator, inputs[3], targets[3]


def add_outliers(image):
    image = 900 + 40 * image
    image[0, 0], image[1, 1] = 1e6, -9999
    return image


SCALES = {
    "floats above 1": lambda x: 1.3 + 0.4 * x,
    "float counts": lambda x: 900 + 40 * x,
    "tiny floats": lambda x: 1e-9 * x,
    "narrow floats": lambda x: 0.5 + 0.001 * x,
    "negative floats": lambda x: -1000 + 30 * x,
    "large offset": lambda x: 1e9 + x,
    "outliers": add_outliers,
    "12 bits": lambda x: (400 + 900 * x).astype("u2"),
    "narrow 16 bits": lambda x: (40_000 + 50 * x).astype("u2"),
    "int16": lambda x: (-800 + 100 * x).astype("i2"),
    "int8": lambda x: (-100 + 50 * x).astype("i1"),
    "int64": lambda x: (70_000 + 100 * x).astype("i8"),
}


@pytest.mark.parametrize("transform", SCALES.values(), ids=SCALES)
def test_scale_and_offset_are_learned_and_saved(transform, tmp_path):
    operator, image, expected = fit_blobs(transform)
    assert mm.metrics.f1(operator(image), expected) > 0.99
    operator.save(tmp_path / "op.npz")
    np.testing.assert_array_equal(
        mm.load(tmp_path / "op.npz").predict_proba(image), operator.predict_proba(image)
    )


def test_rare_bright_classes_are_not_clipped(rng):
    image, labels = rng.normal(100, 5, (200, 200)), np.zeros((200, 200), "u1")
    image[10, 10:15], labels[10, 10:15] = 1000, 1
    image[90, 10:15], labels[90, 10:15] = 3000, 2
    np.testing.assert_array_equal(make_tree_operator(1).fit(image, labels, rng=0)(image), labels)


def test_learned_scale_serves_other_dtypes_and_dask():
    import dask.array as da

    operator, image, _ = fit_blobs(SCALES["12 bits"])
    expected = operator(image)
    np.testing.assert_array_equal(operator(image.astype("f4")), expected)
    np.testing.assert_array_equal(operator(da.from_array(image, 20)).compute(), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda op, x: op(x / 4095), "fitted on values from"),
        (lambda op, x: op(x * np.uint16(16)), "fitted on values from"),
        (lambda op, x: op((x // 16).astype("u1")), "cannot be uint8"),
        (lambda op, x: op(x, data_range=4095), "fitted without data_range"),
    ],
)
def test_image_on_another_scale_than_the_learned_one_is_rejected(call, message):
    operator, image, _ = fit_blobs(SCALES["12 bits"])
    with pytest.raises(ValueError, match=message):
        call(operator, image)


def test_image_outside_a_narrow_learned_interval_is_rejected():
    operator, image, _ = fit_blobs(SCALES["float counts"])
    with pytest.raises(ValueError, match="fitted on values from"):
        operator(image - 500)


def test_dim_training_images_are_accepted_after_fit():
    operator, image, expected = fit_blobs(lambda x: (200 + 100 * x).astype("u2"), data_range=65535)
    assert mm.metrics.f1(operator(image), expected) > 0.99
    assert mm.metrics.f1(operator(image / 65535), expected) > 0.99
    inputs = [image, image * np.uint16(150)]
    assert make_tree_operator().fit(inputs, [expected] * 2)(image).shape == image.shape


def test_one_page_in_every_format_gives_the_same_labels(stacked_operator):
    image = make_page(3)[0]
    labels, rgb = stacked_operator(image), np.dstack([image] * 3)
    for variant in rgb, np.dstack([rgb, image[::-1]]), np.asfortranarray(image), image.tolist():
        np.testing.assert_array_equal(stacked_operator(variant, data_range=255), labels)
    np.testing.assert_array_equal(stacked_operator(rgb.transpose(2, 0, 1), channel_axis=0), labels)
    for variant in image / 255, (image * np.uint16(257)).astype(">u2"):
        assert np.mean(stacked_operator(variant) != labels) < 0.002
    for variant, data_range in (image * np.uint16(16), 4080), (image * 1.0, 255):
        assert np.mean(stacked_operator(variant, data_range=data_range) != labels) < 0.002
        with pytest.raises(ValueError, match="data_range"):
            stacked_operator(variant)


def test_mixed_formats_train_like_one():
    (a, b, c), (x, y, z) = make_training_set(make_page)
    plain = make_tree_operator().fit([a, b, c], [ink * np.uint8(255) for ink in (x, y, z)], rng=0)
    targets = [x, y * np.uint8(255), np.dstack([z * np.uint8(255)] * 3)]
    mixed = make_tree_operator().fit([a, np.dstack([b] * 3), c * np.uint16(257)], targets, rng=0)
    np.testing.assert_array_equal(mixed(make_page(5)[0]), plain(make_page(5)[0]))
    tinted = make_tree_operator().fit([a, np.dstack([b, b, b // 2])], [x, y], rng=0)
    np.testing.assert_array_equal(tinted(a), x)
    with pytest.raises(ValueError, match="data_range"):
        make_tree_operator().fit([a, b * np.uint16(16)], [x, y])


def test_varying_fourth_channel_is_data_and_constant_one_is_alpha(rng):
    def add_noise_channels(image):
        return np.dstack([rng.integers(0, 255, (48, 48, 3)), 60 + 100 * image]).astype("u1")

    operator, image, expected = fit_blobs(add_noise_channels)
    assert mm.metrics.f1(operator(image), expected) > 0.99
    with pytest.raises(ValueError, match="must have 4 channels"):
        operator(image[..., :3])
    operator, image, _ = fit_blobs(lambda x: np.dstack([x, x / 2, x / 3, np.ones_like(x)]))
    np.testing.assert_array_equal(operator(image[..., :3]), operator(image))


def test_grey_image_serves_any_channel_count(rng):
    image = rng.integers(256, size=(30, 30, 5), dtype="u1")
    operator = make_tree_operator(1).fit(image, image[..., 4] > 99, rng=0, channel_axis=-1)
    grey = image[..., 0]
    np.testing.assert_array_equal(operator(grey), operator(np.dstack([grey] * 5), channel_axis=-1))


def test_signed_pixels_keep_their_sign(rng):
    image = rng.uniform(-1, 1, (50, 50))
    operator = make_tree_operator(1).fit(image, image < -0.5, rng=0)
    assert operator([[-0.9, -0.6, -0.4, 0.7]]).tolist() == [[True, True, False, False]]


@pytest.mark.parametrize("foreground", [True, False])
def test_binary_value_with_constant_label_is_not_classified(foreground):
    image = make_random_mask(0, density=0.3)
    target = image & np.roll(image, 1, 0)
    operator = mm.WOperator(3, "raw", trees=1).fit(image == foreground, target == foreground, rng=0)
    assert f"Only {'nonzero' if foreground else 'zero'} input pixels" in operator.summary()
    image = make_random_mask(1)
    probabilities = operator.predict_proba((image == foreground) * np.uint8(200))
    assert (probabilities[~image, int(foreground)] == 0).all()
    assert (probabilities[image, int(foreground)] > 0).all()
    with pytest.raises(ValueError, match="must be binary"):
        operator(make_page(0)[0])
