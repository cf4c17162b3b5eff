"""The distance transforms equal SciPy's, including the indices of ties."""

import numpy as np
import pytest
import scipy.ndimage
from numpy.testing import assert_allclose, assert_array_equal

import maxmorph as mm
from maxmorph import ndimage
from maxmorph._morphology.distance import compute_chamfer_by_doubling
from tests.support.region_images import make_random_mask, randomize_storage, sample_shape

CASE_COUNT = 120
NAMES = ["distance_transform_edt", "distance_transform_cdt", "distance_transform_bf"]


def assert_equals_scipy(name, image, rtol=0.0, **arguments):
    """Compare the distances alone and with indices, which different kernels compute."""
    function, reference = getattr(ndimage, name), getattr(scipy.ndimage, name)
    expected = reference(np.array(image, order="C"), return_indices=True, **arguments)
    distances, indices = function(image, return_indices=True, **arguments)
    assert_array_equal(indices, expected[1], strict=True)
    for result in distances, function(image, **arguments):
        assert_allclose(result, expected[0], rtol, strict=True)


@pytest.mark.usefixtures("instruction_set")
def test_edt_equals_scipy(rng):
    for _ in range(CASE_COUNT):
        image = randomize_storage(rng, make_random_mask(rng, sample_shape(rng)))
        integers, reals = rng.integers(1, 5, image.ndim), rng.uniform(0.1, 3, image.ndim)
        sampling = [None, None, integers, 0.1, reals][choice := rng.integers(5)]
        assert_equals_scipy(NAMES[0], image, 1e-15 * (choice > 2), sampling=sampling)


@pytest.mark.usefixtures("instruction_set")
def test_cdt_equals_scipy(rng):
    for _ in range(CASE_COUNT):
        image = randomize_storage(rng, make_random_mask(rng, sample_shape(rng)))
        metric = ["chessboard", "taxicab", rng.random((3,) * image.ndim) < 0.4][rng.integers(3)]
        assert_equals_scipy(NAMES[1], image, metric=metric)


def test_metric_of_any_dtype_is_read_as_bools(rng):
    image = rng.random((20, 30)) < 0.95
    expected = scipy.ndimage.distance_transform_cdt(image, "chessboard")
    assert_array_equal(ndimage.distance_transform_cdt(image, np.ones((3, 3))), expected)


def test_bf_equals_scipy(rng):
    for _ in range(CASE_COUNT):
        image = randomize_storage(rng, make_random_mask(rng, sample_shape(rng, 1500)))
        metric = ["euclidean", "Euclidean", "cityblock", "chessboard"][rng.integers(4)]
        sampling = [None, rng.integers(1, 9, image.ndim) / 4][rng.integers(2)]
        assert_equals_scipy(NAMES[2], image, metric=metric, sampling=sampling)


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize("shape", [(500, 333), (9, 110, 150), (40_000, 3), (2, 40_000), (300_000,)])
def test_large_distances_equal_scipy(shape, thread_count, rng):
    mm.set_num_threads(thread_count)
    image = np.ones(shape, bool)
    image.flat[rng.integers(image.size, size=12)] = False
    assert_equals_scipy(NAMES[0], image)
    assert_equals_scipy(NAMES[1], image)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("shape", [(1,), (5,), (1, 1), (4, 20), (3, 1, 4)])
@pytest.mark.parametrize("value", [0, 1])
def test_constant_images_equal_scipy(name, shape, value):
    assert_equals_scipy(name, np.full(shape, value))
    if name == NAMES[2]:
        assert_equals_scipy(name, np.full(shape, value), metric="taxicab")


@pytest.mark.parametrize("name", NAMES)
def test_empty_and_scalar_images(name):
    distances, indices = getattr(ndimage, name)(np.ones((3, 0)), return_indices=True)
    assert (distances.shape, indices.shape) == ((3, 0), (2, 3, 0))
    assert getattr(ndimage, name)(0).item() == 0


@pytest.mark.parametrize("name", NAMES)
def test_supplied_arrays_are_filled_and_not_returned(name, rng):
    function, image = getattr(ndimage, name), rng.random((20, 30)) < 0.9
    expected_distances, expected_indices = function(image, return_indices=True)
    for order in "CF":
        distances = np.array(image, expected_distances.dtype, order=order)
        indices = np.empty(expected_indices.shape, np.int32, order)
        assert (
            function(distances, return_indices=True, distances=distances, indices=indices) is None
        )
        assert_array_equal(distances, expected_distances)
        assert_array_equal(indices, expected_indices)
    assert_array_equal(function(image, return_distances=False, return_indices=True), indices)
    assert_array_equal(function(image, return_indices=True, distances=distances), indices)
    swapped = np.empty(image.shape, distances.dtype.newbyteorder())
    function(image, distances=swapped)
    assert_array_equal(swapped, distances)


def test_array_implementation_for_gpus_equals_the_kernel(rng):
    for _ in range(30):
        image = make_random_mask(rng, sample_shape(rng, 2000))
        metric, connectivity = [("taxicab", 1), ("chessboard", image.ndim)][rng.integers(2)]
        distances = np.empty(image.shape, np.int32)
        indices = np.empty((image.ndim, *image.shape), np.int32)
        structure = ndimage.generate_binary_structure(image.ndim, connectivity)
        compute_chamfer_by_doubling(image, structure, distances, indices)
        expected = ndimage.distance_transform_bf(image, metric, return_indices=True)
        assert_array_equal(distances, expected[0])
        assert_array_equal(indices, expected[1])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"return_distances": False}, "at least one"),
        ({"indices": np.empty((2, 4, 4), np.int32)}, "return_indices must be True"),
        ({"distances": np.empty((4, 4), np.int8)}, "distances must have dtype"),
        ({"distances": np.empty(4)}, "distances must have shape"),
        ({"return_indices": True, "indices": np.empty((2, 4, 4))}, "indices must have dtype"),
    ],
)
def test_invalid_outputs_raise(name, arguments, message):
    with pytest.raises(RuntimeError, match=message):
        getattr(ndimage, name)(np.eye(4), **arguments)


@pytest.mark.parametrize(
    ("name", "arguments", "error"),
    [
        (NAMES[0], {"sampling": (1, 2, 3)}, RuntimeError),
        (NAMES[0], {"sampling": (1, 0)}, ValueError),
        (NAMES[0], {"sampling": np.nan}, ValueError),
        (NAMES[1], {"metric": "euclidean"}, ValueError),
        (NAMES[1], {"metric": np.ones((5, 5))}, ValueError),
        (NAMES[2], {"metric": "chamfer"}, RuntimeError),
    ],
)
def test_invalid_metrics_raise(name, arguments, error):
    with pytest.raises(error, match=next(iter(arguments))):
        getattr(ndimage, name)(np.eye(4), **arguments)
