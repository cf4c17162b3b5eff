"""Sequences of layers in one kernel call: skip connections, masks and equivariance."""

import operator
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import maxmorph as mm
from maxmorph._backend.device import CPU
from maxmorph._backend.registry import get_array_device
from maxmorph._diagnostics import reference
from maxmorph._maxout.kernels import make_layer_spec, prepare_layers, run_backward, run_forward
from tests.support.generators import border_modes, make_strided_copy, random_generators
from tests.support.reference_models import assert_close


def make_equivariant_weights(rng, *shape):
    noise = rng.normal(size=shape) / np.sqrt(np.prod(shape[2:]))
    return 0.7 * (noise - noise.mean((2, 3, 4), keepdims=True)) + 1 / np.prod(shape[2:])


def make_random_layers(rng, image_channels, depth):
    layers, previous_channels = [], image_channels
    for index in range(depth):
        has_skip, is_concave, restores_known = map(bool, rng.integers(2, size=3))
        flags = {"is_concave": is_concave, "restores_known": restores_known}
        window = tuple(rng.integers(1, 7, 2))
        if previous_channels == 1 and rng.random() < 0.3:
            heights = rng.normal(0, 0.1, np.prod(window))
            layers.append(make_layer_spec(None, heights, window=window, **flags))
            continue
        has_skip &= index > 0
        shape = *rng.integers(1, [5, 9]), previous_channels + has_skip * image_channels, *window
        weights, bias = make_equivariant_weights(rng, *shape), rng.normal(0, 0.1, shape[:2])
        layers.append(make_layer_spec(weights, bias, has_skip=has_skip, **flags))
        previous_channels = shape[0]
    return layers


def run_layers(layers, image, mode="reflect", missing=None, dtype=np.float32, index=None):
    device = get_array_device(image)
    shape = (*image.shape[:-3], layers[-1].output_channels, *image.shape[-2:])
    output, layers = device.xp.empty(shape, dtype), prepare_layers(device, layers)
    run_forward(device, image, layers, mode, 0.7, output, missing=missing, argmax_indices=index)
    return output if index is None else (output, index)


def check_layers(run, rng, shape, layers, mode):
    image = rng.normal(size=shape).astype(np.float32)
    image[rng.random(shape) < 0.6] = 0
    missing = [None, rng.random(shape) < 0.6][rng.integers(2)]
    expected = reference.compute_layers(image, layers, mode, 0.7, missing)
    image = make_strided_copy(rng, image)
    missing = None if missing is None else make_strided_copy(rng, missing)
    dtype = rng.choice([np.float32, np.float64])
    assert_close(run(partial(run_layers, layers), image, mode, missing, dtype), expected)


@settings(max_examples=25)
@given(random_generators, border_modes, st.sampled_from([6, 45]))
def test_random_layers_match_the_reference(run_on_backend, rng, mode, max_side):
    shape = rng.integers(1, [3, 4, max_side, max_side])
    layers = make_random_layers(rng, shape[1], rng.integers(1, 5))
    check_layers(run_on_backend, rng, shape, layers, mode)


@pytest.mark.parametrize("mode", reference.PAD_MODES)
def test_several_cpu_blocks_match_the_reference(rng, mode):
    shapes = (12, 2, 2, 3, 1), (12, 1, 14, 1, 2), (2, 2, 14, 2, 5)
    layers = [
        make_layer_spec(make_equivariant_weights(rng, *x), has_skip=i > 0, restores_known=i > 0)
        for i, x in enumerate(shapes)
    ]
    check_layers(operator.call, rng, (2, 250, 260), layers, mode)


@pytest.mark.usefixtures("instruction_set")
def test_layer_with_large_spectra_runs_in_slices(rng):
    # The spectra take over 8 MB, and the restored channels span several slices.
    weights = make_equivariant_weights(rng, 15, 36, 14, 5, 5)
    layers = [make_layer_spec(weights, rng.normal(0, 0.1, (15, 36)), restores_known=True)]
    image = rng.random((14, 32, 64), np.float32)
    image[:, rng.random((32, 64)) < 0.5], image[3, 5, 5] = 0, np.nan
    actual, index = run_layers(layers, image, index=np.empty((15, 32, 64), np.int32))
    np.testing.assert_allclose(actual, reference.compute_layers(image, layers), atol=2e-5)
    responses = reference.compute_responses(image, weights, layers[0].bias)
    selected = np.take_along_axis(responses, index[..., None], -1)[..., 0]
    np.testing.assert_allclose(selected, responses.max(-1), atol=2e-5)


def test_broadcast_mask_restores_known_integer_pixels(run_on_backend, rng):
    image, missing = rng.integers(256, size=(3, 30, 31), dtype=np.uint8), rng.random((30, 31)) < 0.5
    layers = [make_layer_spec(make_equivariant_weights(rng, 3, 8, 3, 5, 5), restores_known=True)]

    def restore_image(image, missing):
        mask = get_array_device(image).xp.broadcast_to(missing, image.shape)
        return run_layers(layers, image, missing=mask, dtype=np.uint8)

    actual = run_on_backend(restore_image, image, missing)
    expected = reference.compute_layers(image, layers, missing=np.stack(3 * [missing]))
    np.testing.assert_array_equal(actual[:, ~missing], image[:, ~missing])
    np.testing.assert_allclose(actual, expected.clip(0, 255), atol=0.51)


@pytest.mark.parametrize(("scale", "offset"), [(1, 30_000), (1, -30_000), (1e-3, 30), (300, 0)])
def test_unit_sums_of_one_give_equivariance(run_on_backend, rng, scale, offset):
    shapes = [(4, 8, 1, 5, 5), *2 * [(4, 8, 5, 5, 5)], (1, 8, 5, 5, 5)]
    layers = [
        make_layer_spec(make_equivariant_weights(rng, *x), has_skip=i > 0, is_concave=i % 2 == 1)
        for i, x in enumerate(shapes)
    ]
    signal = rng.integers(100, size=(1, 36, 36)).astype(np.float32)
    actual = run_on_backend(partial(run_layers, layers), scale * signal + offset)
    # 0.05 is 25 units in the last place of 30,000.
    expected = reference.compute_layers(signal, layers)
    np.testing.assert_allclose((actual.astype(float) - offset) / scale, expected, rtol=0, atol=0.05)


@pytest.mark.parametrize("is_concave", [False, True])
def test_infinite_height_excludes_a_non_finite_pixel(run_on_plain_backend, is_concave):
    sign = -1 if is_concave else 1
    image = sign * np.array([[[np.inf, -np.inf, np.nan, 2, 1]]], np.float32)
    heights = sign * np.array([-np.inf, 0, -np.inf])
    layers = [make_layer_spec(None, heights, window=(1, 3), is_concave=is_concave)]
    actual, index = run_on_plain_backend(
        partial(run_layers, layers), image, index=np.empty(image.shape, np.int32)
    )
    np.testing.assert_array_equal(actual, image)
    np.testing.assert_array_equal(reference.compute_layers(image, layers), image)
    assert (index == 1).all()


@pytest.mark.parametrize("channel_count", [1, 4])
def test_input_gradient_can_omit_the_skip_channels(run_on_plain_backend, rng, channel_count):
    layer = make_layer_spec(rng.normal(size=(3, 4, 6, 3, 5)))
    image, gradient = rng.random((2, 6, 20, 21), "f4"), rng.random((2, 3, 20, 21), "f4")
    index = rng.integers(4, size=gradient.shape, dtype=np.int32)

    def compute_gradients(image, gradient, index, *sums):
        device = get_array_device(image)
        arguments = image, *prepare_layers(device, [layer]), "wrap", 0, gradient, index, *sums
        return *sums, run_backward(device, *arguments, input_gradient_channels=channel_count)

    sums = np.empty_like(layer.weights), np.empty_like(layer.bias)
    actual = run_on_plain_backend(compute_gradients, image, gradient, index, *sums)
    expected = reference.compute_gradients(gradient, image, layer.weights, index, "wrap")
    assert_close(actual[0], expected[0])
    assert_close(actual[1], expected[1])
    assert_close(actual[2], expected[2][:, :channel_count])


@pytest.mark.parametrize("mode", ["reflect", "constant", "wrap"])
def test_block_that_threads_share_matches_smaller_blocks(rng, mode):
    """With 13 buffered channels, 360×360 pixels are one shared block, and 360×2160 are several."""
    shapes = (6, 2, 1, 3, 3), (6, 2, 7, 5, 5), (1, 2, 7, 3, 3)
    layers = [
        make_layer_spec(make_equivariant_weights(rng, *shape), has_skip=shape[2] > 1)
        for shape in shapes
    ]
    image = rng.random((2, 1, 360, 360), np.float32)
    wide_image = np.tile(image, 6)
    actual, expected = np.empty_like(image), np.empty_like(wide_image)
    run_forward(CPU, image, layers, mode, 0.7, actual)
    run_forward(CPU, wide_image, layers, mode, 0.7, expected)
    assert_close(actual[..., :356], expected[..., :356])
    assert_close(actual[..., 4:], expected[..., -356:])


def test_thread_count_does_not_change_multi_channel_results(rng):
    image = rng.random((3, 300, 900), np.float32)
    weights = make_equivariant_weights(rng, 9, 2, 3, 3, 3)
    second = make_layer_spec(make_equivariant_weights(rng, 9, 2, 12, 3, 3), has_skip=True)
    results = []
    for thread_count in 1, 3:
        mm.set_num_threads(thread_count)
        output = run_layers([make_layer_spec(weights), second], image)
        index = (output > 0.5).astype(np.int32)
        results.append([output, *mm.filter_backward(output, image, weights, index, channel_axis=0)])
    for first, second in zip(*results, strict=True):
        np.testing.assert_array_equal(first, second)


@pytest.mark.parametrize(
    ("input_channels", "skips", "message"),
    [
        (4, (True, False), r"layers\[0\] reads the image"),
        (4, (False, True), r"layers\[1\] must have 7 input channels, not 4"),
        (7, (False, False), r"layers\[1\] must have 4 input channels, not 7"),
    ],
)
def test_mismatched_channel_counts_are_rejected(input_channels, skips, message):
    shapes = (4, 2, 3, 3, 3), (1, 2, input_channels, 3, 3)
    layers = [make_layer_spec(np.ones(x), has_skip=y) for x, y in zip(shapes, skips, strict=True)]
    with pytest.raises(ValueError, match=message):
        prepare_layers(CPU, layers)
