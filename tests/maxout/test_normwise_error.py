"""The CPU's faster forms for layers with `allows_normwise_error`, which training uses."""

from dataclasses import replace

import numpy as np
import pytest

import maxmorph as mm
from maxmorph._backend.device import CPU
from maxmorph._diagnostics import reference
from maxmorph._maxout.kernels import make_layer_spec, run_backward, run_forward
from tests.support.reference_models import assert_close, compute_maxout


def make_case(rng, shape, weight_shape):
    """`shape` is (N, H, W). The gradient is a strided view, like the trainer's."""
    (item_count, height, width), (output_channels, unit_count, input_channels) = (
        shape,
        weight_shape[:3],
    )
    layer = replace(make_layer_spec(rng.normal(size=weight_shape)), allows_normwise_error=True)
    image = rng.random((item_count, input_channels, height, width), np.float32)
    padded = rng.standard_normal((item_count, output_channels, height + 2, width + 3), np.float32)
    gradient = padded[..., 2:, 3:]
    return layer, image, gradient, rng.integers(unit_count, size=gradient.shape, dtype=np.int32)


def compute_gradients(layer, image, gradient, index, channel_count, mode="reflect"):
    sums = np.full_like(layer.weights, np.nan), np.full_like(layer.bias, np.nan)
    arguments = image, layer, mode, 0.7, gradient, index, *sums
    return *sums, run_backward(CPU, *arguments, input_gradient_channels=channel_count)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize(
    ("shape", "weight_shape", "channel_count", "mode"),
    [
        ((16, 32, 64), (6, 3, 6, 5, 5), 6, "reflect"),
        ((21, 31, 47), (5, 2, 11, 5, 5), 8, "mirror"),  # overlapping tiles and unequal partitions
        ((32, 34, 35), (7, 2, 7, 3, 3), 5, "wrap"),
        ((32, 28, 32), (4, 2, 4, 7, 4), 1, "constant"),
        ((16, 32, 64), (9, 1, 3, 5, 5), 0, "nearest"),
        ((256, 16, 7), (3, 2, 2, 5, 14), 2, "reflect"),  # one tile in each item
    ],
)
def test_spectral_backward_matches_the_reference(rng, shape, weight_shape, channel_count, mode):
    layer, image, gradient, index = make_case(rng, shape, weight_shape)
    actual = compute_gradients(layer, image, gradient, index, channel_count, mode)
    expected = reference.compute_gradients(gradient, image, layer.weights, index, mode, 0.7)
    assert_close(actual[0], expected[0])
    assert_close(actual[1], expected[1])
    if channel_count:
        assert_close(actual[2], expected[2][:, :channel_count])
    # Equal rounding would mean that the cost model chose the sparse form.
    sparse_layer = replace(layer, allows_normwise_error=False)
    sparse = compute_gradients(sparse_layer, image, gradient, index, 0, mode)
    assert not np.array_equal(actual[0], sparse[0])


@pytest.mark.parametrize(
    ("shape", "weight_shape", "column_step"),
    [
        ((64, 15, 16), (4, 2, 4, 5, 5), 1),
        ((64, 16, 15), (4, 2, 4, 5, 5), 1),
        ((8, 20, 24), (2, 2, 2, 21, 1), 1),
        ((8, 20, 24), (2, 2, 2, 1, 18), 1),
        ((16, 32, 64), (4, 2, 4, 5, 5), -1),
        ((16, 32, 64), (1, 2, 1, 9, 9), 1),
    ],
)
def test_unsuitable_shapes_take_the_sparse_form(rng, shape, weight_shape, column_step):
    layer, image, gradient, index = make_case(rng, shape, weight_shape)
    arguments = image, gradient[..., ::column_step], index, layer.input_channels
    expected = compute_gradients(replace(layer, allows_normwise_error=False), *arguments)
    np.testing.assert_equal(compute_gradients(layer, *arguments), expected)


def test_thread_count_does_not_change_the_gradients(rng):
    case, results = make_case(rng, (20, 48, 48), (6, 3, 6, 5, 5)), []
    for thread_count in 1, 3:
        mm.set_num_threads(thread_count)
        results.append(compute_gradients(*case, 6))
    np.testing.assert_equal(*results)


def test_unused_unit_has_a_gradient_of_exactly_zero(rng):
    layer, image, gradient, index = make_case(rng, (16, 32, 64), (6, 3, 6, 5, 5))
    index[:, 2] %= 2
    weight_gradient, bias_gradient, _ = compute_gradients(layer, image, gradient, index, 6)
    assert np.argwhere(~weight_gradient.any(axis=(2, 3, 4))).tolist() == [[2, 2]]
    assert np.argwhere(bias_gradient == 0).tolist() == [[2, 2]]


@pytest.mark.usefixtures("instruction_set")
def test_forward_pass_confines_nan_and_is_accurate_in_dark_regions(rng):
    layer, image, _, index = make_case(rng, (4, 32, 64), (4, 4, 5, 5, 5))
    image[0, :, 5:20], image[1, :, :, 9:40], image[2, 3, 16, 16] = 0, 1e-5, np.nan
    actual = np.empty(index.shape, np.float32)
    run_forward(CPU, image, [layer], "reflect", 0, actual, argmax_indices=index)
    expected = compute_maxout("convex", image, layer.weights, layer.bias)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5 * np.nanmax(expected))
    assert np.isnan(actual).sum() == 4 * 25


@pytest.mark.usefixtures("instruction_set")
def test_forward_pass_of_black_patches_gives_the_largest_bias(rng):
    layer, image, _, index = make_case(rng, (4, 32, 64), (4, 4, 5, 5, 5))
    layer = replace(layer, bias=rng.standard_normal(layer.bias.shape, np.float32))
    actual = np.empty(index.shape, np.float32)
    for patches in image, np.zeros_like(image):  # the first call leaves values in the workspace
        run_forward(CPU, patches, [layer], "reflect", 0, actual, argmax_indices=index)
    assert (actual == layer.bias.max(axis=1)[:, None, None]).all()
    assert (index == layer.bias.argmax(axis=1)[:, None, None]).all()
