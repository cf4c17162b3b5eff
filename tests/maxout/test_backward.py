import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import maxmorph as mm
from maxmorph._diagnostics import reference
from maxmorph._diagnostics.reference import PAD_MODES
from tests.support import generators, reference_models
from tests.support.generators import make_random_units
from tests.support.reference_models import FILTERS, assert_close


@pytest.mark.parametrize("kind", FILTERS)
@pytest.mark.parametrize("mode", PAD_MODES)
@pytest.mark.parametrize(("shape", "window"), [((2, 6, 7), (3, 4)), ((2, 5), (6, 3))])
def test_finite_differences(run_on_plain_backend, rng, kind, mode, shape, window):
    arguments = [
        rng.normal(size=shape),
        *(a.astype(float) for a in make_random_units(rng, 4, window)),
    ]
    gradient = rng.normal(size=shape)
    _, index = run_on_plain_backend(
        FILTERS[kind], *arguments, mode=mode, cval=0.5, return_index=True
    )
    actual = run_on_plain_backend(
        mm.filter_backward, gradient, *arguments[:2], index, mode=mode, cval=0.5
    )

    def compute_loss():
        return (
            gradient * reference_models.compute_maxout(kind, *arguments, mode=mode, cval=0.5)
        ).sum()

    for argument, actual_gradient in zip(
        arguments, (actual.image, actual.weights, actual.bias), strict=True
    ):
        expected, initial_loss = np.empty(argument.shape), compute_loss()
        for position in np.ndindex(argument.shape):
            value = argument[position]
            argument[position] = value + 1e-7
            expected[position] = (compute_loss() - initial_loss) / 1e-7
            argument[position] = value
        assert_close(actual_gradient, expected)


def check_backward(run, rng, shape, unit_count, window, mode):
    image, gradient = rng.normal(size=(2, *shape)).astype(np.float32)
    weights, _ = make_random_units(rng, unit_count, window)
    index = rng.integers(unit_count, size=shape)
    arguments = [generators.make_strided_copy(rng, a) for a in (gradient, image, weights, index)]
    actual = run(mm.filter_backward, *arguments, mode=mode, cval=0.7, channel_axis=None)
    expected = reference.compute_gradients(gradient, image, weights, index, mode, 0.7)
    for actual_gradient, expected_gradient in zip(actual, expected, strict=True):
        assert actual_gradient.dtype == np.float32
        assert_close(actual_gradient, expected_gradient)


@given(generators.random_generators, generators.border_modes, st.sampled_from([6, 40, 120]))
def test_random_shapes_and_strides(run_on_plain_backend, rng, mode, max_side):
    shape = (*rng.integers(1, 4, rng.integers(2)), *rng.integers(1, max_side, 2))
    check_backward(
        run_on_plain_backend, rng, shape, rng.integers(2, 40), rng.integers(1, 20, 2), mode
    )


@pytest.mark.parametrize(
    ("shape", "unit_count", "window"),
    [
        ((2, 300, 330), 49, (11, 11)),
        ((800, 800), 3, (2, 3)),
        ((50, 60), 5, (40, 35)),
        ((40, 70), 150, (12, 12)),
        ((17_000, 1, 2), 2, (1, 2)),
    ],
)
def test_many_tiles_and_large_windows(run_on_plain_backend, rng, shape, unit_count, window):
    check_backward(run_on_plain_backend, rng, shape, unit_count, window, "mirror")


def test_colour_images_with_and_without_the_image_gradient(run_on_plain_backend, rng):
    image, gradient = rng.random((2, 20, 30, 3), np.float32)
    weights, bias = make_random_units(rng, 5, (3, 3))
    _, index = run_on_plain_backend(mm.convex_filter, image, weights, bias, return_index=True)
    actual = run_on_plain_backend(mm.filter_backward, gradient, image, weights, index)
    gradient_planes, planes, index_planes = np.moveaxis([gradient, image, index], -1, 1)
    expected = reference.compute_gradients(
        gradient_planes, planes, weights, index_planes.astype(int), "reflect", 0
    )
    assert_close(actual.image, np.moveaxis(expected[2], 0, -1))
    without_image = run_on_plain_backend(
        mm.filter_backward, gradient, image, weights, index, image_gradient=False
    )
    assert without_image.image is None
    assert_close(without_image.weights, expected[0])


def test_an_infinite_gradient_stays_in_its_window_and_unit(run_on_plain_backend, rng):
    image, gradient = rng.random((2, 40, 40), np.float32)
    weights, _ = make_random_units(rng, 4, (3, 3))
    index = rng.integers(4, size=image.shape)
    gradient[20, 20] = np.inf
    actual = run_on_plain_backend(mm.filter_backward, gradient, image, weights, index)
    assert np.isinf(actual.image[19:22, 19:22]).all()
    assert np.isfinite(actual.image).sum() == image.size - 9
    assert np.isfinite(actual.weights).all((1, 2)).tolist() == [
        k != index[20, 20] for k in range(4)
    ]


def test_an_empty_image_has_zero_gradients(run_on_plain_backend):
    empty = np.empty((0, 5), np.int32)
    actual = run_on_plain_backend(mm.filter_backward, empty, empty, np.ones((2, 3, 3)), empty)
    assert actual.image.shape == (0, 5)
    assert not actual.weights.any()
    assert not actual.bias.any()


@pytest.mark.parametrize(
    "invalid_index", [np.int32(-1), np.int32(4), np.int64(2**32), np.uint64(2**63)]
)
def test_index_out_of_range_is_rejected(run_on_plain_backend, invalid_index):
    image = np.ones((300, 300))
    index = np.zeros(image.shape, invalid_index.dtype)
    index[-1, -1] = invalid_index
    with pytest.raises(ValueError, match="index must contain unit indices"):
        run_on_plain_backend(mm.filter_backward, image, image, np.ones((4, 3, 3)), index)
