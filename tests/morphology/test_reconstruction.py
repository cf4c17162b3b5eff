"""Grey reconstruction equals scikit-image's."""

from unittest.mock import Mock

import numpy as np
import pytest
import skimage.morphology
from numpy.testing import assert_array_equal

import maxmorph as mm
from maxmorph import ndimage
from maxmorph.ndimage import _reconstruction
from maxmorph.ndimage._reconstruction import reconstruct_by_iteration
from tests.support.region_images import (
    make_random_field,
    make_spiral,
    randomize_layout,
    sample_shape,
)

# scikit-image 0.26 assigns to an array's shape, which NumPy 2.5 deprecates.
pytestmark = pytest.mark.filterwarnings("ignore:Setting the shape:DeprecationWarning")

DTYPES = ["?", "u1", "u1", "i1", "u2", "i2", "i4", "u8", "f2", "f4", "f8", ">f8"]


def make_random_images(rng, shape, dtype, method):
    """Return a seed and a mask, with seeds everywhere, at a few pixels or at one end."""
    dtype, field = np.dtype(dtype), make_random_field(rng, shape)
    lowered = [
        np.maximum(field - 0.1, 0),
        field * (rng.random(shape) < 0.01),
        field * (np.arange(field.size).reshape(shape) == field.size - 1),
    ][rng.integers(3)]
    pair = np.array([lowered, field]) if method == "dilation" else 1 - np.array([lowered, field])
    if dtype.kind == "b":
        return pair > 0.5
    scale = 255 if dtype.itemsize == 1 else 60_000
    return ((pair - 0.5 * (dtype.kind != "u")) * scale).astype(dtype)


def sample_footprint(rng, ndim):
    sides = 2 * rng.integers(3 if ndim < 4 else 2, size=ndim) + 1
    choices = [None, ndimage.generate_binary_structure(ndim, 1), rng.random(sides) < 0.4]
    return choices[rng.integers(3)]


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("method", ["dilation", "erosion"])
def test_reconstruction_equals_skimage(method, rng):
    for dtype in DTYPES * 6:
        seed, mask = make_random_images(rng, sample_shape(rng, 6000), dtype, method)
        footprint = sample_footprint(rng, mask.ndim)
        expected = skimage.morphology.reconstruction(seed, mask, method, footprint)
        seed, mask = randomize_layout(rng, seed), randomize_layout(rng, mask)
        assert_array_equal(
            ndimage.reconstruction(seed, mask, method, footprint), expected, strict=True
        )


@pytest.mark.parametrize("shape", [(400, 301), (90, 30, 40), (30_000, 3)])
@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_results_do_not_depend_on_the_thread_count(shape, dtype, rng):
    seed, mask = make_random_images(rng, shape, dtype, "dilation")
    expected = skimage.morphology.reconstruction(seed, mask)
    for thread_count in 1, 2, 5:
        mm.set_num_threads(thread_count)
        assert_array_equal(ndimage.reconstruction(seed, mask), expected)


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4", "f8"])
def test_spiral_with_many_levels(dtype, rng):
    spiral = make_spiral(201)
    mask = (spiral * rng.uniform(200, 255, spiral.shape)).astype(dtype)
    seed = (spiral * rng.uniform(0, 200, spiral.shape)).astype(dtype)
    assert_array_equal(
        ndimage.reconstruction(seed, mask), skimage.morphology.reconstruction(seed, mask)
    )


def test_infinities_and_signed_zeros(rng):
    values = np.array([-np.inf, -1e300, -1, -0.0, 0.0, 1e-320, 1, np.inf])
    mask = np.where(make_spiral(151), values[rng.integers(3, 8, (151, 151))], values[0])
    seed = np.minimum(mask, values[rng.integers(3, size=mask.shape)])
    seed[0, 0] = mask[0, 0]
    expected = skimage.morphology.reconstruction(seed, mask)
    assert_array_equal(ndimage.reconstruction(seed, mask), expected)
    assert_array_equal(ndimage.reconstruction(-seed, -mask, "erosion"), -expected)


@pytest.mark.parametrize(("seed_dtype", "mask_dtype"), [("f8", "u1"), ("f8", "f4"), ("i1", "u2")])
def test_mixed_dtypes_equal_skimage(seed_dtype, mask_dtype, rng):
    mask = (rng.random((30, 40)) * 100).astype(mask_dtype)
    seed = (mask - 20.3).astype(seed_dtype)
    expected = skimage.morphology.reconstruction(seed, mask)
    assert_array_equal(ndimage.reconstruction(seed, mask), expected, strict=True)


def test_offset_equals_a_padded_footprint(rng):
    seed, mask = make_random_images(rng, (30, 41), "f4", "dilation")
    footprint = np.array([[1, 0, 1, 1], [0, 1, 1, 0]])
    expected = skimage.morphology.reconstruction(
        seed, mask, footprint=np.pad(footprint, [(1, 0), (0, 1)])
    )
    assert_array_equal(
        ndimage.reconstruction(seed, mask, footprint=footprint, offset=(0, 2)), expected
    )


def test_decomposed_footprint_equals_its_composition(rng):
    seed, mask = make_random_images(rng, (40, 41), "u1", "dilation")
    sequence = skimage.morphology.disk(3, decomposition="sequence")
    footprint = skimage.morphology.footprint_from_sequence(sequence)
    expected = skimage.morphology.reconstruction(seed, mask, footprint=footprint)
    assert_array_equal(ndimage.reconstruction(seed, mask, footprint=sequence), expected)


@pytest.mark.parametrize("method", ["dilation", "erosion"])
def test_iteration_for_gpus_equals_the_kernel(method, rng):
    for _ in range(10):
        seed, mask = make_random_images(rng, (20, 31), "i2", method)
        footprint = rng.random(rng.integers(1, 5, 2)) < 0.6
        centre = tuple(rng.integers(footprint.shape).tolist())
        assert_array_equal(
            reconstruct_by_iteration(seed, mask, method == "erosion", footprint, centre),
            ndimage.reconstruction(seed, mask, method, footprint, centre),
            strict=True,
        )


@pytest.mark.parametrize(("erodes", "sign"), [(False, 1), (True, -1)])
def test_iteration_for_gpus_takes_a_bounded_number_of_passes(erodes, sign, monkeypatch):
    name = "minimum_filter" if erodes else "maximum_filter"
    spread = Mock(wraps=getattr(ndimage, name))
    monkeypatch.setattr(_reconstruction, name, spread)
    mask, seed = np.full(5000, 3 * sign, np.float32), np.zeros(5000, np.float32)
    seed[0] = 2 * sign
    result = reconstruct_by_iteration(seed, mask, erodes, np.ones(3, bool), (1,))
    assert_array_equal(result, np.full_like(mask, 2 * sign), strict=True)
    assert spread.call_count == 512


@pytest.mark.parametrize("shape", [(), (0, 3), (1,)])
def test_degenerate_shapes(shape):
    result = ndimage.reconstruction(np.full(shape, 2), np.full(shape, 3))
    assert_array_equal(result, np.full(shape, 2.0), strict=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"seed": [0, 2, 0]}, "at most mask"),
        ({"method": "erosion"}, "at least mask"),
        ({"mask": [1, np.nan, 1]}, "NaN"),
        ({"seed": [0, np.nan, 0]}, "NaN"),
        ({"mask": [1, 1]}, "shape of seed"),
        ({"method": "opening"}, "method"),
        ({"footprint": [1, 1]}, "odd sides"),
        ({"footprint": [[1]]}, "1 dimensions"),
        ({"footprint": [1, 1], "offset": [2]}, "offset"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        ndimage.reconstruction(**{"seed": [0, 0, 0], "mask": [1, 1, 1]} | arguments)
