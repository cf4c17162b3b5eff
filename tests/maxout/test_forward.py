import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import maxmorph as mm
from maxmorph._diagnostics.reference import PAD_MODES
from tests.support import generators, reference_models
from tests.support.generators import make_random_units
from tests.support.reference_models import FILTERS, assert_close


def check_forward(run, kind, image, weights, bias, **border):
    responses = reference_models.compute_responses(image, weights, bias, **border)
    expected = responses.max(-1) if kind == "convex" else responses.min(-1)
    options = {"channel_axis": None, **border}
    result, index = run(FILTERS[kind], image, weights, bias, return_index=True, **options)
    assert (result.dtype, index.dtype) == (np.float32, np.int32)
    assert_close(result, expected)
    assert index.min() >= 0
    assert_close(np.take_along_axis(responses, index[..., None], -1)[..., 0], expected)
    assert_close(run(FILTERS[kind], image, weights, bias, **options), expected)


@given(
    generators.random_generators,
    generators.filter_kinds,
    generators.border_modes,
    st.sampled_from([8, 40, 150]),
)
def test_random_shapes_and_strides(run_on_backend, rng, kind, mode, max_side):
    shape = (*rng.integers(1, 4, rng.integers(3)), *rng.integers(1, max_side, 2))
    image = generators.make_strided_copy(rng, rng.normal(size=shape).astype(np.float32))
    weights, bias = make_random_units(rng, rng.integers(1, 40), rng.integers(1, 15, 2))
    check_forward(
        run_on_backend,
        kind,
        image,
        generators.make_strided_copy(rng, weights),
        bias,
        mode=mode,
        cval=0.7,
    )


@pytest.mark.parametrize(
    ("shape", "unit_count", "window"),
    [
        ((100, 150), 49, (11, 11)),
        ((60, 12, 12), 30, (5, 5)),  # tiles of 16
        ((40, 30, 30), 300, (3, 3)),
        ((150, 170), 17, (24, 31)),  # tiles of 64
        ((130, 130), 9, (2, 33)),
        ((70, 90), 3, (66, 65)),  # too large for any tile
        ((40, 40), 70, (32, 16)),  # the limit of the tensor-core form
        ((140, 35, 2), 2, (2, 2)),  # their tall tiles
        ((1, 2000), 20, (11, 11)),
        ((700, 1), 20, (11, 11)),
        ((1, 1), 2, (9, 4)),
    ],
)
def test_each_kernel_form(run_on_backend, rng, shape, unit_count, window):
    check_forward(
        run_on_backend,
        "convex",
        rng.random(shape, np.float32),
        *make_random_units(rng, unit_count, window),
    )


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize(
    ("shape", "unit_count", "side"), [((300, 2500), 1, 3), ((800, 900), 10, 7)]
)
def test_several_cpu_blocks(rng, shape, unit_count, side):
    check_forward(
        operator.call,
        "convex",
        rng.random(shape, "f4"),
        *make_random_units(rng, unit_count, (side, side)),
    )


@pytest.mark.parametrize("mode", [*PAD_MODES, "grid-mirror", "grid-wrap", "grid-constant"])
@pytest.mark.parametrize("window", [(3, 3), (2, 5), (4, 1), (9, 12)])
def test_one_unit_is_scipys_correlation(run_on_backend, rng, mode, window):
    image, weights = rng.random((7, 8)), rng.normal(size=window)
    expected = ndimage.correlate(image, weights, mode=mode, cval=3)
    assert_close(
        run_on_backend(mm.convex_filter, image, weights[None], mode=mode, cval=3), expected
    )


def test_single_taps_are_exact_morphology(run_on_backend, request, rng):
    image = rng.normal(size=(150, 160)).astype(np.float32)
    if "tensor" in request.node.name:  # split operands hold 22 bits
        image = np.round(image * 2**14)
    weights = np.pad(np.eye(49).reshape(49, 7, 7), [(0, 0), (2, 2), (2, 2)])
    np.testing.assert_array_equal(
        run_on_backend(mm.convex_filter, image, weights), ndimage.grey_dilation(image, 7)
    )
    np.testing.assert_array_equal(
        run_on_backend(mm.concave_filter, image, weights), ndimage.grey_erosion(image, 7)
    )


@pytest.mark.parametrize("kind", FILTERS)
@pytest.mark.parametrize("outlier", [np.nan, np.inf, -np.inf, 1e30, -3e38, 1e6, 3e3, 200])
@pytest.mark.parametrize("background", [1, 0])
def test_outlier_affects_only_the_windows_that_cover_it(
    run_on_backend, rng, kind, outlier, background
):
    image = background * rng.random((130, 140), np.float32)
    is_outlier = rng.random(image.shape) < 5e-4
    image[is_outlier] = outlier
    weights, bias = make_random_units(rng, 24, (11, 10))
    weights[3, 5] = 0  # zero times infinity is NaN in this unit alone
    expected = reference_models.compute_maxout(kind, image, weights, bias)
    result, index = run_on_backend(FILTERS[kind], image, weights, bias, return_index=True)
    is_covered = ndimage.maximum_filter(is_outlier, (11, 10))
    assert 0.02 < is_covered.mean() < 0.2
    assert_close(result[~is_covered], expected[~is_covered])
    assert 0 <= index.min() <= index.max() < 24
    if np.isfinite(outlier):
        assert_close(result[is_covered], expected[is_covered])
    else:
        np.testing.assert_array_equal(result[is_covered], expected[is_covered])


@pytest.mark.parametrize("kind", FILTERS)
def test_a_window_of_zeros_gives_exactly_the_bias(run_on_backend, rng, kind):
    image = 255 * rng.random((150, 150), np.float32)
    image[20:130, 31:99] = 0
    weights, bias = make_random_units(rng, 24, (11, 11))
    result, index = run_on_backend(FILTERS[kind], image, weights, bias, return_index=True)
    expected_unit = bias.argmax() if kind == "convex" else bias.argmin()
    assert (result[25:125, 36:94] == bias[expected_unit]).all()
    assert (index[25:125, 36:94] == expected_unit).all()
    check_forward(run_on_backend, kind, image, weights, bias)


@pytest.mark.parametrize(
    ("pixel_scale", "weight_scale"),
    [(1e36, 1), (1e-35, 1), (1, 1e36), (1, 1e-35), (1e17, 1e11), (1e-17, 1e-10)],
)
def test_extreme_scales_keep_their_accuracy(run_on_backend, rng, pixel_scale, weight_scale):
    weights, _ = make_random_units(rng, 24, (11, 11))
    check_forward(
        run_on_backend,
        "convex",
        pixel_scale * rng.random((100, 100), np.float32),
        weight_scale * weights,
        np.zeros(24),
    )


@pytest.mark.parametrize("disabling_bias", [-np.inf, -1e30])
def test_huge_negative_bias_disables_a_unit(run_on_backend, rng, disabling_bias):
    image = rng.random((100, 100), np.float32)
    weights, bias = make_random_units(rng, 24, (11, 11))
    expected = reference_models.compute_maxout("convex", image, weights[1:], bias[1:])
    bias[0] = disabling_bias
    assert_close(run_on_backend(mm.convex_filter, image, weights, bias), expected)
