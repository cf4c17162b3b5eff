"""The public filters with weights of shape (C_out, K, C_in, h, w)."""

import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage

import maxmorph as mm
from maxmorph._diagnostics import reference
from tests.support.generators import (
    border_modes,
    filter_kinds,
    make_strided_copy,
    random_generators,
)
from tests.support.reference_models import FILTERS, assert_close, compute_maxout


def make_parameters(rng, output_channels, unit_count, input_channels, *window):
    weights = rng.normal(size=(output_channels, unit_count, input_channels, *window))
    weights /= np.sqrt(weights[0, 0].size)
    return weights.astype(np.float32), rng.normal(0, 0.1, weights.shape[:2]).astype(np.float32)


def check_forward(run, kind, planes, weights, bias, axis=-3, **border):
    """`planes` is (..., C, H, W); the filter gets its channels on `axis`."""
    responses = reference.compute_responses(planes, weights, bias, **border)
    expected = responses.max(-1) if kind == "convex" else responses.min(-1)
    arguments = FILTERS[kind], np.moveaxis(planes, -3, axis), weights, bias
    results = [
        run(*arguments, channel_axis=axis, **border),
        *run(*arguments, channel_axis=axis, return_index=True, **border),
    ]
    result, indexed_result, index = (np.moveaxis(x, axis, -3) for x in results)
    assert (result.dtype, index.dtype) == (np.float32, np.int32)
    assert_close(result, expected)
    assert_close(indexed_result, expected)
    assert index.min() >= 0
    assert_close(np.take_along_axis(responses, index[..., None], -1)[..., 0], expected)


def check_backward(run, rng, shape, weight_shape, mode, axis=-3):
    """`shape` is (..., H, W), without the channel axis."""
    weights, _ = make_parameters(rng, *weight_shape)
    image = rng.normal(size=(*shape[:-2], weight_shape[2], *shape[-2:])).astype(np.float32)
    gradient = rng.normal(size=(*shape[:-2], weight_shape[0], *shape[-2:])).astype(np.float32)
    index = rng.integers(weight_shape[1], size=gradient.shape)
    expected = reference.compute_gradients(gradient, image, weights, index, mode, 0.7)
    gradient, image, index = (
        make_strided_copy(rng, np.moveaxis(x, -3, axis)) for x in (gradient, image, index)
    )
    options = {"mode": mode, "cval": 0.7, "channel_axis": axis}
    actual = run(mm.filter_backward, gradient, image, weights, index, **options)
    assert_close(actual.weights, expected[0])
    assert_close(actual.bias, expected[1])
    assert_close(np.moveaxis(actual.image, axis, -3), expected[2])


@pytest.mark.parametrize("mode", reference.PAD_MODES)
def test_reference_responses_are_sums_of_scipy_correlations(rng, mode):
    image, (weights, bias) = rng.normal(size=(3, 6, 7)), make_parameters(rng, 2, 4, 3, 3, 4)
    responses = reference.compute_responses(image, weights, bias, mode, 0.7)
    for channel, unit in np.ndindex(2, 4):
        terms = [
            ndimage.correlate(plane, window, mode=mode, cval=0.7)
            for plane, window in zip(image, weights[channel, unit], strict=True)
        ]
        assert_close(responses[channel, ..., unit], sum(terms) + bias[channel, unit], 1e-12)


@pytest.mark.parametrize("mode", reference.PAD_MODES)
def test_reference_gradients_match_finite_differences(rng, mode):
    weights, bias = (x.astype(float) for x in make_parameters(rng, 2, 3, 2, 3, 2))
    image, gradient = rng.normal(size=(2, 2, 2, 3, 4))
    index = reference.compute_responses(image, weights, bias, mode, 0.7).argmax(-1)

    def compute_loss():
        return (gradient * compute_maxout("convex", image, weights, bias, mode, 0.7)).sum()

    loss = compute_loss()
    gradients = reference.compute_gradients(gradient, image, weights, index, mode, 0.7)
    for array, actual in zip((weights, bias, image), gradients, strict=True):
        expected = np.empty(array.shape)
        for position, value in np.ndenumerate(array):
            array[position] = value + 1e-7
            expected[position] = (compute_loss() - loss) / 1e-7
            array[position] = value
        assert_close(actual, expected)


@settings(max_examples=20)
@given(random_generators, filter_kinds, border_modes, st.sampled_from([8, 50]))
def test_forward_on_random_shapes_and_strides(run_on_backend, rng, kind, mode, max_side):
    weights, bias = make_parameters(rng, *rng.integers(1, [6, 10, 7, 8, 8]))
    shape = (*rng.integers(1, 3, rng.integers(2)), weights.shape[2], *rng.integers(1, max_side, 2))
    planes = make_strided_copy(rng, rng.normal(size=shape).astype(np.float32))
    axis = int(rng.integers(planes.ndim))
    weights = make_strided_copy(rng, weights)
    check_forward(run_on_backend, kind, planes, weights, bias, axis, mode=mode, cval=0.7)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize(
    ("shape", "weight_shape"),
    [
        ((8, 3, 24, 24), (5, 7, 3, 5, 5)),  # tiles of 16, with units of several channels in a batch
        ((4, 3, 32, 63), (5, 7, 3, 5, 5)),  # tiles of 20
        ((4, 3, 38, 72), (2, 7, 3, 2, 3)),
        ((4, 1, 32, 64), (3, 6, 1, 5, 5)),
        ((17, 14, 100), (2, 19, 17, 3, 3)),
        ((4, 90, 100), (3, 3, 4, 11, 10)),  # tiles of 32
        ((2, 130, 130), (2, 3, 2, 33, 4)),  # tiles of 64
        ((1, 100, 100), (9, 3, 1, 7, 7)),
        ((2, 30, 30), (2, 2, 2, 66, 3)),  # too large for any tile
        ((3, 20, 300), (4, 1, 3, 1, 1)),
        ((12, 400, 390), (1, 2, 12, 1, 3)),  # several blocks
    ],
)
def test_each_cpu_form(rng, shape, weight_shape):
    image = rng.random(shape, np.float32)
    check_forward(operator.call, "concave", image, *make_parameters(rng, *weight_shape))


@settings(max_examples=20)
@given(random_generators, border_modes, st.sampled_from([6, 30]))
def test_backward_on_random_shapes_and_strides(run_on_plain_backend, rng, mode, max_side):
    shape = (*rng.integers(1, 3, rng.integers(2)), *rng.integers(1, max_side, 2))
    weight_shape = rng.integers(1, [6, 10, 11, 9, 9])
    axis = int(rng.integers(len(shape) + 1))
    check_backward(run_on_plain_backend, rng, shape, weight_shape, mode, axis)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize(
    ("shape", "weight_shape"),
    [
        ((2, 110, 130), (3, 8, 5, 5, 5)),
        ((60, 70), (2, 3, 19, 3, 3)),
        ((20, 20), (2, 3, 2, 16, 9)),
        ((9, 9), (35, 2, 33, 1, 2)),
    ],
)
def test_backward_on_several_cpu_tiles_and_window_parts(rng, shape, weight_shape):
    check_backward(operator.call, rng, shape, weight_shape, "mirror")


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize(
    ("channel_count", "dtype", "mode"),
    [(4, "u1", "constant"), (7, "f8", "wrap"), (8, "i2", "mirror"), (19, "f4", "reflect")],
)
def test_interleaved_channels_give_the_result_of_planes(rng, channel_count, dtype, mode):
    image = (100 * rng.random((2, 23, 37, channel_count))).astype(dtype)[..., ::-1, :, :]
    parameters = make_parameters(rng, channel_count + 1, 2, channel_count, 3, 4)
    planes, border = np.moveaxis(image, -1, 1).copy(), {"mode": mode, "cval": 7}
    actual = mm.convex_filter(image, *parameters, channel_axis=-1, **border)
    expected = mm.convex_filter(planes, *parameters, channel_axis=1, **border)
    np.testing.assert_array_equal(np.moveaxis(actual, -1, 1), expected)


def test_infinite_gradient_stays_in_its_window_and_unit(run_on_plain_backend, rng):
    image, gradient = rng.random((3, 20, 20), np.float32), rng.random((2, 20, 20), np.float32)
    weights, _ = make_parameters(rng, 2, 4, 3, 3, 3)
    index = rng.integers(4, size=gradient.shape)
    gradient[1, 10, 10] = np.inf
    actual = run_on_plain_backend(
        mm.filter_backward, gradient, image, weights, index, channel_axis=0
    )
    assert np.isinf(actual.image[:, 9:12, 9:12]).all()
    assert np.isfinite(actual.image).sum() == image.size - 27
    is_affected = ~np.isfinite(actual.weights).all((2, 3, 4))
    assert np.argwhere(is_affected).tolist() == [[1, index[1, 10, 10]]]


def test_index_of_another_channels_unit_is_rejected(run_on_plain_backend):
    image, index = np.ones((2, 5, 5)), np.zeros((2, 5, 5), np.int32)
    index[0, 0, 0] = 4
    with pytest.raises(ValueError, match="index must contain unit indices"):
        run_on_plain_backend(
            mm.filter_backward, image, image, np.ones((2, 4, 2, 3, 3)), index, channel_axis=0
        )


@pytest.mark.parametrize("outlier", [np.nan, np.inf, -3e38, 1e30, 1e6, 3e3])
@pytest.mark.parametrize("channel_scales", [(1, 1, 1), (0, 0, 0), (1e6, 1, 1e-4)])
def test_outlier_affects_only_the_windows_that_cover_it(
    run_on_backend, rng, outlier, channel_scales
):
    scales = np.reshape(channel_scales, (3, 1, 1))
    image = (scales * rng.random((3, 48, 48))).astype(np.float32)
    weights, bias = make_parameters(rng, 2, 8, 3, 5, 5)
    weights /= np.where(scales, scales, 1)  # so that all channels contribute equally
    weights[0, 3, 1, 2, 2] = 0  # zero times infinity is NaN in this unit alone
    image[1, [5, 30], [20, 11]] = outlier
    is_covered = ndimage.maximum_filter(image[1] != image[1].clip(0, 1), 5)
    assert is_covered.sum() == 50
    expected = compute_maxout("convex", image, weights, bias)
    actual, index = run_on_backend(
        mm.convex_filter, image, weights, bias, channel_axis=0, return_index=True
    )
    assert_close(actual[:, ~is_covered], expected[:, ~is_covered])
    assert 0 <= index.min() <= index.max() < 8
    if np.isfinite(outlier):
        assert_close(actual[:, is_covered], expected[:, is_covered])
    else:
        np.testing.assert_array_equal(actual[:, is_covered], expected[:, is_covered])


@pytest.mark.parametrize("outlier", [3e38, np.inf])
def test_channel_without_weights_propagates_only_non_finite_pixels(run_on_backend, rng, outlier):
    image = rng.random((3, 36, 36), np.float32)
    weights, bias = make_parameters(rng, 2, 8, 3, 5, 5)
    weights[:, :, 0], image[0, 8:10, 8:10] = 0, outlier
    actual = run_on_backend(mm.convex_filter, image, weights, bias, channel_axis=0)
    np.testing.assert_allclose(actual, compute_maxout("convex", image, weights, bias), atol=2e-5)
    assert np.isnan(actual).sum() == 2 * 36 * np.isinf(outlier)


@pytest.mark.parametrize("zero_rows", [np.s_[10:40], np.s_[:]])
def test_window_of_zeros_gives_exactly_each_channels_bias(run_on_backend, rng, zero_rows):
    image = 255 * rng.random((3, 48, 48), np.float32)
    image[:, zero_rows, 7:] = 0
    image[0, :, :7] = 0
    weights, bias = make_parameters(rng, 3, 6, 3, 5, 5)
    actual, index = run_on_backend(
        mm.concave_filter, image, weights, bias, channel_axis=0, return_index=True
    )
    assert (actual[:, 12:38, 9:] == bias.min(1)[:, None, None]).all()
    assert (index[:, 12:38, 9:] == bias.argmin(1)[:, None, None]).all()
    assert_close(actual, compute_maxout("concave", image, weights, bias))


@pytest.mark.parametrize(
    ("pixel_scale", "weight_scale"),
    [(1e36, 1), (1e-35, 1), (1, 1e36), (1e17, 1e11), (1e-17, 1e-10)],
)
def test_extreme_scales_keep_their_accuracy(run_on_backend, rng, pixel_scale, weight_scale):
    image = pixel_scale * rng.random((3, 36, 36), np.float32)
    weights, bias = make_parameters(rng, 2, 8, 3, 5, 5)
    check_forward(run_on_backend, "convex", image, weight_scale * weights, 0 * bias)


def test_one_channel_weights_equal_three_dimensional_ones(run_on_backend, rng):
    image, (weights, bias) = rng.random((2, 40, 50)), make_parameters(rng, 1, 12, 1, 7, 7)
    np.testing.assert_array_equal(
        run_on_backend(mm.convex_filter, image, weights, bias),
        run_on_backend(mm.convex_filter, image, weights[0, :, 0], bias[0]),
    )


@pytest.mark.parametrize(
    ("shape", "input_channels", "output_channels", "expected_shape"),
    [
        ((8, 9, 3), 3, 5, (8, 9, 5)),
        ((2, 8, 9, 6), 6, 1, (2, 8, 9, 1)),
        ((8, 9), 1, 1, (8, 9)),
        ((8, 9), 1, 2, (8, 9, 2)),
        ((5, 8, 9), 1, 2, (5, 8, 9, 2)),
        ((0, 9, 3), 3, 2, (0, 9, 2)),
    ],
)
def test_default_channel_axis(rng, shape, input_channels, output_channels, expected_shape):
    image = rng.random(shape)
    weights = rng.normal(size=(output_channels, 1, input_channels, 1, 1))
    pixels = image if input_channels > 1 else image[..., None]
    result, index = mm.convex_filter(image, weights, return_index=True)
    assert_close(result, (pixels @ weights[:, 0, :, 0, 0].T).reshape(expected_shape))
    gradients = mm.filter_backward(result, image, weights, index)
    assert [x.shape for x in gradients] == [weights.shape, weights.shape[:2], shape]


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((8, 9, 4), {}, r"channel count, 3, not 4 \(shape \(8, 9, 4\), channel axis 2"),
        ((3, 8, 9), {}, "channel count, 3, not 1 .*no channel axis"),
        ((8, 9, 3), {"channel_axis": 0}, "channel count, 3, not 8"),
        ((8, 9, 3), {"bias": np.zeros(4)}, r"bias must have shape \(2, 4\)"),
        ((8, 9, 3), {"out": np.zeros((8, 9, 3), "f4")}, r"out must have the result's shape"),
        ((8, 9, 3), {"weights": np.ones((2, 4, 3, 3))}, r"\(C_out, K, C_in, h, w\)"),
        ((8, 9, 3), {"weights": np.ones((1025, 1, 3, 1, 1))}, "at most 1024 input or output"),
        ((8, 9, 3), {"weights": np.ones((300, 300, 3, 1, 1))}, "at most 65536 units"),
    ],
)
def test_invalid_arguments_are_rejected(shape, options, message):
    with pytest.raises(ValueError, match=message):
        mm.convex_filter(np.zeros(shape), **{"weights": np.ones((2, 4, 3, 3, 3))} | options)


def test_out_may_overlap_the_image(run_on_backend, rng):
    image, (weights, bias) = rng.random((3, 20, 30), "f4"), make_parameters(rng, 2, 4, 3, 3, 3)

    def filter_in_place(image):
        return mm.convex_filter(image, weights, bias, channel_axis=0, out=image[1:])

    expected = compute_maxout("convex", image, weights, bias)
    assert_close(run_on_backend(filter_in_place, image), expected)


def test_tensors_give_tensors(rng):
    torch = pytest.importorskip("torch")
    image, (weights, bias) = rng.random((2, 3, 20, 30), "f4"), make_parameters(rng, 5, 4, 3, 3, 3)
    expected = mm.convex_filter(image, weights, bias, channel_axis=1, return_index=True)
    expected += mm.filter_backward(expected[0], image, weights, expected[1], channel_axis=1)
    image, weights, bias = map(torch.from_numpy, (image, weights, bias))
    actual = mm.convex_filter(image, weights, bias, channel_axis=1, return_index=True)
    actual += mm.filter_backward(actual[0], image, weights, actual[1], channel_axis=1)
    for tensor, array in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(tensor.numpy(), array, strict=True)


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
@pytest.mark.parametrize(
    ("shape", "input_channels", "channel_axis"),
    [((30, 40, 6), 6, "auto"), ((2, 6, 30, 40), 6, 1), ((30, 40), 1, "auto")],
)
def test_dask_chunks_do_not_change_the_result(rng, shape, input_channels, channel_axis, mode):
    da = pytest.importorskip("dask.array")
    image, parameters = rng.random(shape), make_parameters(rng, 2, 4, input_channels, 5, 4)
    chunks = [length // 2 for length in shape]
    options = {"channel_axis": channel_axis, "mode": mode}
    actual = mm.concave_filter(da.from_array(image, chunks), *parameters, **options)
    expected = mm.concave_filter(image, *parameters, **options)
    assert actual.shape == expected.shape
    assert_close(actual.compute(), expected)


def test_xarray_dimensions_pass_through(rng):
    xarray = pytest.importorskip("xarray")
    image = xarray.DataArray(rng.random((8, 9, 6)), {"band": range(6)}, ("y", "x", "band"))
    weights, _ = make_parameters(rng, 2, 4, 6, 3, 3)
    actual = mm.convex_filter(image, weights)
    assert actual.dims == image.dims
    assert_close(actual.data, mm.convex_filter(image.data, weights))
