"""Labelling, propagation, hole filling and removal by size equal SciPy's and scikit-image's."""

import numpy as np
import pytest
import scipy.ndimage
import skimage.morphology
from numpy.testing import assert_array_equal

import maxmorph as mm
from maxmorph import ndimage
from maxmorph.ndimage._components import propagate_by_labels
from tests.support.region_images import (
    make_checkerboard,
    make_random_mask,
    make_spiral,
    make_symmetric_structure,
    randomize_layout,
    randomize_storage,
    sample_shape,
)

CASE_COUNT = 150


def assert_same_labels(image, structure=None):
    expected, expected_count = scipy.ndimage.label(np.ascontiguousarray(image), structure)
    labels, count = ndimage.label(image, structure)
    assert_array_equal(labels, expected, strict=True)
    assert count == expected_count


def sample_element_arguments(rng, ndim):
    """Return a structure that contains its origin, often not a connectivity, and its axes."""
    axes = sorted(rng.permutation(ndim)[: rng.integers(1, ndim + 1)].tolist())
    if rng.random() < 0.7:
        return {"structure": make_symmetric_structure(rng, len(axes)), "axes": axes}
    structure = rng.random(rng.integers(1, 5, len(axes))) < 0.5
    centre = [int(rng.integers(side)) for side in structure.shape]
    structure[tuple(centre)] = True
    origin = [index - side // 2 for index, side in zip(centre, structure.shape, strict=True)]
    return {"structure": structure, "origin": origin, "axes": axes}


@pytest.mark.usefixtures("instruction_set")
def test_label_equals_scipy(rng):
    for _ in range(CASE_COUNT):
        mask = make_random_mask(rng, sample_shape(rng))
        assert_same_labels(randomize_storage(rng, mask), make_symmetric_structure(rng, mask.ndim))


@pytest.mark.usefixtures("instruction_set")
def test_propagation_and_hole_filling_equal_scipy(rng):
    for _ in range(CASE_COUNT):
        mask = make_random_mask(rng, sample_shape(rng, 3000))
        seeds = rng.random(mask.shape) < rng.choice([0.002, 0.1])
        arguments = sample_element_arguments(rng, mask.ndim)
        # SciPy's default method accesses memory out of bounds if the element exceeds the image.
        reference = arguments | {"iterations": 0, "brute_force": True}
        outside = scipy.ndimage.binary_dilation(
            np.zeros_like(mask), mask=~mask, border_value=1, **reference
        )
        filled = ndimage.binary_fill_holes(randomize_storage(rng, mask), **arguments)
        assert_array_equal(filled, ~outside, strict=True)

        shared = {"mask": randomize_storage(rng, mask), "border_value": int(rng.integers(2))}
        assert_array_equal(
            ndimage.binary_propagation(randomize_storage(rng, seeds), **shared, **arguments),
            scipy.ndimage.binary_dilation(seeds, **shared | {"mask": mask}, **reference),
            strict=True,
        )
        assert_array_equal(
            ndimage.binary_erosion(~seeds, iterations=0, **shared, **arguments),
            scipy.ndimage.binary_erosion(~seeds, **shared | {"mask": mask}, **reference),
        )


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("name", ["remove_small_objects", "remove_small_holes"])
def test_removal_from_masks_equals_skimage(name, rng):
    for _ in range(CASE_COUNT // 2):
        mask = make_random_mask(rng, sample_shape(rng))
        arguments = {
            "connectivity": int(rng.integers(1, mask.ndim + 1)),
            "max_size": int(rng.choice([0, 1, 2, 7, 64, 1000])),
        }
        assert_array_equal(
            getattr(ndimage, name)(randomize_layout(rng, mask), **arguments),
            getattr(skimage.morphology, name)(mask, **arguments),
            strict=True,
        )


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", ">i2", "i4", "u4", "i8"])
def test_removal_from_labels_equals_skimage(dtype, rng):
    labels = (scipy.ndimage.label(make_random_mask(rng, (70, 91)))[0] % 100).astype(dtype)
    labels[:9, :40], labels[-1, -3:] = 101, 102
    for max_size in 0, 3, 359, 360:
        expected = skimage.morphology.remove_small_objects(labels, max_size=max_size)
        assert_array_equal(ndimage.remove_small_objects(labels.T, max_size=max_size), expected.T)
        copy = labels.copy()
        assert ndimage.remove_small_objects(copy, max_size=max_size, out=copy) is copy
        assert_array_equal(copy, expected)


def test_propagation_for_gpus_equals_scipy(rng):
    for _ in range(20):
        mask = make_random_mask(rng, sample_shape(rng, 2000))
        seeds, structure = rng.random(mask.shape) < 0.01, make_symmetric_structure(rng, mask.ndim)
        expected = scipy.ndimage.binary_dilation(seeds, structure, 0, mask, brute_force=True)
        assert_array_equal(propagate_by_labels(seeds, mask, structure), expected, strict=True)


def test_sparse_labels_need_no_large_table():
    labels = np.array([2**62, 2**62, 5, 0, 0], np.uint64)
    assert ndimage.remove_small_objects(labels, max_size=1).tolist() == [2**62, 2**62, 0, 0, 0]


@pytest.mark.parametrize("name", ["remove_small_objects", "remove_small_holes"])
def test_positional_size_equals_skimage(name, rng):
    mask = rng.random((40, 40)) < 0.5
    with pytest.warns(FutureWarning):
        expected = getattr(skimage.morphology, name)(mask, 3, 2)
    assert_array_equal(getattr(ndimage, name)(mask, 3, 2), expected)


def test_integer_masks_cause_a_warning_at_the_caller():
    image = np.array([1, 0, 1, 1])
    with pytest.warns(UserWarning, match="Only one label") as records:
        assert ndimage.remove_small_objects(image, max_size=2).tolist() == [1, 0, 1, 1]
    assert records[0].filename == __file__
    with pytest.warns(UserWarning, match="boolean array"):
        assert ndimage.remove_small_holes(image, max_size=1).tolist() == [True] * 4


@pytest.mark.parametrize("thread_count", [1, 2, 7])
@pytest.mark.parametrize("shape", [(700, 601), (90, 50, 70), (100_000, 3), (3, 100_000)])
def test_results_do_not_depend_on_the_thread_count(shape, thread_count, rng):
    mm.set_num_threads(thread_count)
    mask = rng.random(shape) < (0.58 if len(shape) == 2 else 0.25)
    # Long runs cross the boundaries between bands.
    mask[::5, ..., 1:] = len(shape) == 2
    assert_same_labels(mask)
    assert_same_labels(mask, np.ones((3,) * len(shape)))
    assert_array_equal(
        ndimage.remove_small_objects(mask, max_size=5),
        skimage.morphology.remove_small_objects(mask, max_size=5),
    )


@pytest.mark.usefixtures("instruction_set")
def test_stripes_and_dithering_with_defects_equal_scipy(rng):
    for _ in range(60):
        shape = (int(rng.integers(2, 60)), int(rng.integers(20, 300)))
        y, x = np.indices(shape, sparse=True)
        pattern = (x + rng.integers(-1, 2) * y) % rng.integers(2, 4) > 0
        image = pattern ^ (rng.random(shape) < rng.choice([0.002, 0.03]))
        assert_same_labels(image, make_symmetric_structure(rng, 2))


def test_worst_case_images():
    spiral = make_spiral(1001)
    assert ndimage.label(spiral)[1] == 1
    seeds = np.zeros_like(spiral)
    seeds[0, 0] = True
    assert_array_equal(ndimage.binary_propagation(seeds, mask=spiral), spiral)
    assert_array_equal(ndimage.binary_fill_holes(~spiral), ~spiral)
    assert ndimage.binary_fill_holes(np.pad(~spiral, 1, constant_values=True)).all()
    for structure in None, np.ones((3, 3)):
        assert_same_labels(make_checkerboard((601, 500)), structure)


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1,), (1, 1)])
@pytest.mark.parametrize("value", [False, True])
def test_degenerate_shapes(shape, value):
    image = np.full(shape, value)
    labels, count = ndimage.label(image)
    assert_array_equal(labels, image.astype(np.int32), strict=True)
    assert count == image.sum()
    assert_array_equal(ndimage.remove_small_objects(image), np.zeros_like(image), strict=True)
    assert_array_equal(ndimage.remove_small_holes(image), np.ones_like(image), strict=True)
    if shape:
        assert_array_equal(ndimage.binary_fill_holes(image), image, strict=True)


def test_label_writes_to_any_output(rng):
    image = (rng.random((20, 31)) < 0.5).astype(np.int32)
    expected, count = scipy.ndimage.label(image)
    assert_array_equal(ndimage.label(image, output="u1")[0], expected.astype("u1"), strict=True)
    for output in np.empty((31, 20), np.int32).T, np.empty(image.shape, ">f4"), image:
        assert ndimage.label(image, output=output) == count
        assert_array_equal(output, expected)


def test_output_may_be_the_input(rng):
    mask = rng.random((30, 70)) < 0.6
    for function, name in [
        (ndimage.binary_fill_holes, "output"),
        (ndimage.remove_small_objects, "out"),
        (ndimage.remove_small_holes, "out"),
    ]:
        copy = mask.copy()
        assert function(copy, **{name: copy}) is copy
        assert_array_equal(copy, function(mask))


def test_structure_functions_equal_scipy(rng):
    for rank in range(-1, 5):
        for connectivity in range(-1, 6):
            structure = ndimage.generate_binary_structure(rank, connectivity)
            expected = scipy.ndimage.generate_binary_structure(rank, connectivity)
            assert_array_equal(structure, expected, strict=True)
            assert structure.flags.writeable
    for _ in range(40):
        structure = rng.integers(2, size=rng.integers(1, 5, rng.integers(1, 4)))
        iterations = int(rng.integers(5))
        expected = scipy.ndimage.iterate_structure(structure, iterations)
        assert_array_equal(ndimage.iterate_structure(structure, iterations), expected, strict=True)
    assert ndimage.iterate_structure(np.ones((3, 3)), 3, (1, -1))[1] == [3, -3]


IMAGE = np.ones((4, 4), bool)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ndimage.label(IMAGE, [1, 1, 1]), RuntimeError, "structure must have shape"),
        (lambda: ndimage.label(IMAGE, np.ones((3, 5))), ValueError, "structure must have shape"),
        (lambda: ndimage.label(IMAGE, np.tri(3)), ValueError, "symmetric"),
        (lambda: ndimage.label(IMAGE * 1j), TypeError, "input"),
        (lambda: ndimage.label(IMAGE, output=np.empty(3)), ValueError, "output"),
        (lambda: ndimage.label([1, 0] * 128, output="i1"), RuntimeError, "bit-depth"),
        (lambda: ndimage.binary_fill_holes(IMAGE, [1]), RuntimeError, "structure"),
        (lambda: ndimage.remove_small_objects(IMAGE * 1.0), TypeError, "bool or integer"),
        (lambda: ndimage.remove_small_objects([2, -1]), ValueError, "negative"),
        (lambda: ndimage.remove_small_objects(IMAGE, 3, max_size=4), ValueError, "min_size"),
        (lambda: ndimage.remove_small_objects(IMAGE, max_size=np.nan), ValueError, "max_size"),
        (lambda: ndimage.remove_small_holes(IMAGE, out=IMAGE * 1), TypeError, "out"),
    ],
)
def test_invalid_arguments_raise(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("name", ["remove_small_objects", "remove_small_holes"])
def test_size_filters_name_an_invalid_parameter(name):
    function, image = getattr(ndimage, name), np.ones((4, 4), bool)
    with pytest.raises(ValueError, match=r"^connectivity must not be NaN"):
        function(image, connectivity=np.nan)
    with pytest.raises(ValueError, match=r"^out must have the input's shape"):
        function(image, out=np.empty(3, bool))
