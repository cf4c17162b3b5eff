"""Rank filters against SciPy and against sorted windows, by each method and instruction set."""

import numpy as np
import pytest
import scipy.ndimage as ndi
from numpy.testing import assert_array_equal

import maxmorph as mm
from maxmorph import ndimage
from maxmorph._morphology.operations import RankOperation
from maxmorph._morphology.structuring_elements import make_rank_stage
from tests.morphology.random_arguments import (
    DTYPES,
    MODES,
    NUMPY_PADDING,
    choose,
    make_random_footprint,
    make_random_geometry,
    make_random_image,
    make_random_origin,
    make_random_view,
)

METHODS = ["square median", "network", "transposed network", "histogram", "ordinals"]


def filter_by_method(method, image, footprint, rank, mode="reflect", cval=0):
    centres = [side // 2 for side in footprint.shape]
    stage = make_rank_stage(footprint, centres, mode, cval, image.dtype)
    return RankOperation(stage, rank, image.dtype, image.dtype, method).apply(image)


def filter_by_sorting(image, footprint, rank, mode="reflect", cval=0):
    """Exact for all integers, and for windows of any size, unlike SciPy."""
    widths = [(side // 2, (side - 1) // 2) for side in footprint.shape]
    options = {"constant_values": image.dtype.type(cval)} if mode == "constant" else {}
    padded = np.pad(image, widths, NUMPY_PADDING[mode], **options)
    windows = np.lib.stride_tricks.sliding_window_view(padded, footprint.shape)[..., footprint]
    windows = np.sort(windows, axis=-1)
    # NaN is sorted last.
    return np.where(windows[..., -1] != windows[..., -1], windows[..., -1], windows[..., rank])


def make_full_range_image(rng, shape, dtype):
    """Noise over the dtype's whole range, or few distinct values, or values that nearly tie."""
    if dtype.kind == "b":
        return make_random_image(rng, shape, dtype)
    if dtype.kind == "f":
        values = rng.normal(0, 1, shape) * 10.0 ** rng.integers(-20, 20, shape)
        values = choose(rng, [values, rng.choice([-1e9, 1], shape) + 1e-13 * rng.random(shape)])
        extremes = rng.choice([-np.inf, np.inf, 0], shape)
        return np.where(rng.random(shape) < 0.1, extremes, values).astype(dtype)
    info = np.iinfo(dtype)
    values = rng.integers(info.min, info.max, shape, dtype, endpoint=True)
    return choose(rng, [values, values, values % 3, rng.choice(values.ravel()[:2], shape)])


@pytest.mark.parametrize("name", ["median_filter", "rank_filter", "percentile_filter"])
def test_random_calls_equal_scipy(instruction_set, name):
    rng = np.random.default_rng(list(name.encode()))
    for _ in range(80):
        shape, axes, sides = make_random_geometry(rng)
        image = make_random_image(rng, shape, choose(rng, DTYPES))
        options = {"axes": axes, "mode": choose(rng, MODES), "cval": int(rng.integers(2))}
        # SciPy's 1-D filter ignores a footprint's holes, and takes only a scalar origin.
        origin = make_random_origin(rng, sides)
        options["origin"] = origin[0] if len(shape) == 1 else origin
        if len(shape) == 1 or rng.random() < 0.5:
            options["size"], count = sides, np.prod(sides)
        else:
            options["footprint"] = make_random_footprint(rng, sides)
            count = options["footprint"].sum()
        if name == "rank_filter":
            options["rank"] = int(rng.integers(-count, count))
        elif name == "percentile_filter":
            options["percentile"] = choose(rng, [0, 100, -100, *rng.uniform(-100, 100, 7)])
        result = getattr(ndimage, name)(
            choose(rng, [image, make_random_view(rng, image)]), **options
        )
        assert_array_equal(result, getattr(ndi, name)(image, **options), strict=True)


@pytest.mark.parametrize("method", METHODS[1:])
def test_each_method_equals_sorting(instruction_set, method, rng):
    for _ in range(70):
        shape, axes, sides = make_random_geometry(rng)
        dtype = choose(rng, DTYPES[:3] if method == "histogram" else DTYPES)
        footprint = make_random_footprint(rng, sides) | (method == "histogram")
        if footprint.sum() < 3:
            continue
        footprint = np.expand_dims(
            footprint, [i for i in range(len(shape)) if axes and i not in axes]
        )
        arguments = footprint, int(rng.integers(footprint.sum())), choose(rng, MODES), 1
        image = make_full_range_image(rng, shape, dtype)
        expected = filter_by_sorting(image, *arguments)
        assert_array_equal(filter_by_method(method, image, *arguments), expected, strict=True)


@pytest.mark.parametrize("side", [3, 5])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_small_square_medians(instruction_set, side, dtype, rng):
    for shape in (1, 1, 1), (2, 7, 1), (7, 70, 1), (21, 33, 3), (130, 201, 1):
        image, mode = make_full_range_image(rng, shape, dtype), choose(rng, MODES)
        expected = filter_by_sorting(image, np.ones((side, side, 1), bool), side**2 // 2, mode)
        assert_array_equal(ndimage.median_filter(image, side, mode=mode, axes=(0, 1)), expected)


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize("method", METHODS)
def test_images_of_many_tiles(method, thread_count, rng):
    mm.set_num_threads(thread_count)
    for shape, sides, dtype in [
        ((300, 1100), (3, 3), "u1"),
        ((520, 290), (2, 5), "i1"),
        ((70, 1100), (5, 5), "f4"),
        ((90_000,), (8,), "f8"),
        ((30_000, 3), (3, 3), "u2"),
        ((20, 50, 70), (3, 2, 2), "u1"),
        ((40, 30, 70), (7, 1, 1), "u2"),
    ]:
        image, footprint = make_random_image(rng, shape, np.dtype(dtype)), np.ones(sides, bool)
        arguments = footprint, footprint.size // 2, choose(rng, MODES), 7
        result = filter_by_method(method, make_random_view(rng, image), *arguments)
        assert_array_equal(result, filter_by_sorting(image, *arguments))


@pytest.mark.parametrize(
    ("shape", "footprint"),
    [
        ((40, 45), np.ones((45, 46), bool)),
        ((40, 45), mm.disk(25)),
        ((9, 10, 11), mm.ball(6)),
        ((1500,), np.ones(2047, bool)),
        ((1500,), np.ones(2600, bool)),
        ((5, 6), np.ones((257, 256), bool)),
    ],
)
@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_large_windows(instruction_set, shape, footprint, dtype, rng):
    image, count = make_full_range_image(rng, shape, np.dtype(dtype)), int(footprint.sum())
    arguments = footprint, choose(rng, [1, count // 2, count - 2]), choose(rng, MODES)
    expected = filter_by_sorting(image, *arguments)
    for method in "fastest", *METHODS[1:]:
        assert_array_equal(filter_by_method(method, image, *arguments), expected)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_nan_appears_exactly_where_a_window_covers_it(instruction_set, method, dtype, rng):
    for footprint, cval in (np.ones((3, 3), bool), 0), (mm.disk(2), 0), (mm.disk(1), np.nan):
        image = rng.normal(size=(30, 70)).astype(dtype)
        if cval == 0:
            image[rng.random(image.shape) < 0.01] = choose(rng, [np.nan, -np.nan])
        arguments = footprint, int(footprint.sum()) // 2, "constant", cval
        expected = filter_by_sorting(image, *arguments)
        assert 0 < np.isnan(expected).sum() < image.size
        assert_array_equal(filter_by_method(method, image, *arguments), expected)


def test_holes_in_a_one_dimensional_footprint_count():
    assert ndimage.median_filter([1, 9, 2, 8, 3], footprint=[1, 0, 1, 0, 1]).tolist() == [
        2,
        8,
        2,
        8,
        3,
    ]


def test_float16_byte_order_and_output(rng):
    image = rng.integers(-99, 99, (20, 30))
    expected = ndi.median_filter(image, 4)
    for dtype in "f2", ">i2", ">f8":
        assert_array_equal(ndimage.median_filter(image.astype(dtype), 4), expected)
    assert_array_equal(ndimage.median_filter(image, 4, output="u1"), np.maximum(expected, 0))
    assert ndimage.median_filter(image, 4, output=image) is image
    assert_array_equal(image, expected)


@pytest.mark.parametrize("shape", [(0, 5), (4, 0), (0,), ()])
def test_empty_and_scalar_images(shape):
    image = np.ones(shape, np.uint8)
    assert_array_equal(ndimage.median_filter(image, 3), image, strict=True)


def test_axes_in_any_order(rng):
    image = rng.integers(99, size=(9, 8, 7))
    for axes, origin in ((2, 0), (1, 0)), ((1, 0, 2), (0, 1, -1)):
        options = {"size": (3, 4, 5)[: len(axes)], "axes": axes, "origin": origin}
        for rank in 0, 3:
            expected = ndi.rank_filter(image, rank, **options)
            assert_array_equal(ndimage.rank_filter(image, rank, **options), expected)


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("median_filter", {}, RuntimeError, "size or footprint must be given"),
        ("median_filter", {"size": 0}, RuntimeError, "size must be at least 1"),
        ("median_filter", {"size": 2.5}, TypeError, "size must be an integer"),
        ("median_filter", {"size": 10**9}, ValueError, "size must span at most"),
        ("median_filter", {"size": (3, 3, 3)}, RuntimeError, "size must have one value"),
        ("median_filter", {"footprint": np.zeros((3, 3))}, RuntimeError, "must not be all false"),
        ("median_filter", {"footprint": [1, 1, 1]}, RuntimeError, "must have 2 dimensions"),
        ("median_filter", {"size": 3, "origin": 2}, ValueError, "origin lies outside"),
        ("median_filter", {"size": 3, "mode": "edge"}, RuntimeError, "mode must be one of"),
        ("median_filter", {"size": 3, "mode": ["wrap"] * 2}, RuntimeError, "mode must be a string"),
        ("rank_filter", {"size": 3, "rank": 9}, RuntimeError, "rank must be within"),
        ("rank_filter", {"size": 3, "rank": -10}, RuntimeError, "rank must be within"),
        ("rank_filter", {"size": 3, "rank": 1.0}, TypeError, "rank must be an integer"),
        ("percentile_filter", {"size": 3, "percentile": 101}, RuntimeError, "percentile must be"),
        ("percentile_filter", {"size": 3, "percentile": np.nan}, ValueError, "percentile must be"),
    ],
)
def test_errors_name_the_argument_and_have_scipys_type(name, options, error, message):
    with pytest.raises(error, match=message) as raised:
        getattr(ndimage, name)(np.ones((4, 4), np.uint8), **options)
    assert isinstance(raised.value, ValueError | TypeError)
