"""Local `ndimage` functions return the kind of array that they are given."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import numpy as np
import pytest
import scipy.ndimage as ndi
import skimage.morphology
import torch
import xarray
from numpy.testing import assert_array_equal

import maxmorph as mm
from maxmorph import ndimage
from tests.morphology.random_arguments import (
    DTYPES,
    MODES,
    choose,
    make_random_footprint,
    make_random_image,
    make_random_origin,
)

GREY = [
    *("grey_dilation", "grey_erosion", "grey_opening", "grey_closing"),
    *("maximum_filter", "minimum_filter", "median_filter", "white_tophat", "black_tophat"),
    *("morphological_gradient", "morphological_laplace"),
]
BINARY = ["binary_dilation", "binary_erosion", "binary_opening", "binary_closing"]
OPTIONS = {
    **{name: {"size": 3} for name in GREY},
    **{name: {"iterations": 2} for name in BINARY},
    "binary_hit_or_miss": {"structure1": [[1, 0]]},
    "rank_filter": {"rank": 2, "size": 3},
    "percentile_filter": {"percentile": 70, "size": 3},
    "alternating_sequential_filter": {"sizes": [2, 3]},
}


@pytest.fixture
def image(rng):
    return rng.integers(4, size=(20, 30)).astype(np.float32)


@pytest.mark.parametrize(("name", "options"), OPTIONS.items(), ids=list(OPTIONS))
def test_result_has_the_type_of_the_input(name, options, image):
    function = getattr(ndimage, name)
    expected, lazy = function(image, **options), da.from_array(image, (7, 11))
    for array in torch.from_numpy(image), lazy, xarray.DataArray(image), xarray.DataArray(lazy):
        result = function(array, **options)
        assert type(result) is type(array)
        assert_array_equal(np.asarray(result), expected, strict=True)
    assert isinstance(result.data, da.Array)
    with pytest.raises(TypeError, match="input must not be a masked array"):
        function(np.ma.masked_equal(image, 0), **options)


def test_tensors_as_footprint_mask_and_output(image):
    tensor, footprint = torch.from_numpy(image), torch.from_numpy(mm.disk(1))
    expected, output = ndi.median_filter(image, footprint=mm.disk(1)), torch.empty(image.shape)
    assert ndimage.median_filter(tensor, footprint=footprint, output=output) is output
    assert_array_equal(output, expected)
    assert ndimage.median_filter(tensor, 3, output=torch.int16).dtype == torch.int16
    assert ndimage.median_filter(tensor.bfloat16(), 3).dtype == torch.bfloat16
    result = ndimage.binary_dilation(tensor > 2, footprint, 0, mask=tensor > 1)
    assert_array_equal(result, ndi.binary_dilation(image > 2, None, 0, mask=image > 1))
    with pytest.raises(ValueError, match="input requires a gradient"):
        ndimage.grey_dilation(tensor.requires_grad_(), 3)


def test_chunks_give_the_result_of_the_whole_image(rng):
    for _ in range(60):
        shape = choose(rng, [(50,), (23, 31), (9, 12, 14)])
        image = make_random_image(rng, shape, choose(rng, DTYPES))
        sides, name = rng.integers(1, 7, len(shape)).tolist(), choose(rng, GREY + BINARY)
        footprint = make_random_footprint(rng, sides)
        options = {"origin": make_random_origin(rng, sides)}
        if name in BINARY:
            image = rng.random(shape) < choose(rng, [0.05, 0.9])
            options |= {"structure": footprint, "iterations": choose(rng, [1, 2, 40])}
            options["border_value"] = choose(rng, [0, 1])
            options["mask"] = choose(rng, [None, rng.random(shape) < 0.8])
        elif name != "median_filter" and rng.random() < 0.3:
            options |= {"size": sides, "mode": [choose(rng, MODES) for _ in shape]}
        else:
            options |= {"footprint": footprint, "mode": choose(rng, MODES), "cval": 1}
        function = getattr(ndimage, name)
        lazy = da.from_array(image, [int(rng.integers(length // 4, length)) for length in shape])
        result = function(lazy, **options)
        assert result.chunks == lazy.chunks
        assert_array_equal(
            result.compute(scheduler="sync"), function(image, **options), strict=True
        )


def test_chunk_reads_only_its_neighbours_and_only_on_demand(image):
    read_chunks = []

    def read_chunk(block, block_id):
        read_chunks.append(block_id)
        return block

    lazy = da.from_array(image, 5).map_blocks(read_chunk, meta=image[:0, :0])
    result = ndimage.median_filter(lazy, (1, 11), output=np.uint8)
    assert not read_chunks
    assert_array_equal(
        result.blocks[1, 2].compute(), ndi.median_filter(image, (1, 11))[5:10, 10:15]
    )
    assert sorted(read_chunks) == [(1, 1), (1, 2), (1, 3)]
    assert result.dtype == np.uint8


def test_lazy_result_is_picklable(image):
    result = ndimage.median_filter(da.from_array(image, 8), 3)
    assert_array_equal(pickle.loads(pickle.dumps(result)), ndi.median_filter(image, 3))


def test_arguments_that_cannot_be_lazy_are_refused(image):
    lazy = da.from_array(image, 8)
    with pytest.raises(TypeError, match="when iterations is below 1"):
        ndimage.binary_dilation(lazy, iterations=0)
    with pytest.raises(TypeError, match="output"):
        ndimage.grey_dilation(lazy, 3, output=image)
    with pytest.raises(TypeError, match="mask must not be a Dask array"):
        ndimage.binary_dilation(image, mask=lazy)
    for array in image, lazy:
        with pytest.raises(TypeError, match="mask must not be a masked array"):
            ndimage.binary_dilation(array, mask=np.ma.masked_equal(image, 0))


def test_threads_share_a_plan_across_layouts(rng):
    image = rng.integers(256, size=(150, 150), dtype=np.uint8)
    views = 20 * [image, image.T, image[::-1], image[:, ::-1]]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda view: ndimage.median_filter(view, (7, 3)), views))
    expected = 20 * [ndi.median_filter(view, (7, 3)) for view in views[:4]]
    assert_array_equal(results, expected)


@pytest.mark.parametrize(
    "parts",
    [
        skimage.morphology.disk(6, decomposition="sequence"),
        skimage.morphology.disk(4, decomposition="crosses"),
        skimage.morphology.diamond(3, decomposition="sequence"),
        skimage.morphology.footprint_rectangle((5, 9), decomposition="separable"),
    ],
)
def test_decomposed_footprints(parts, rng):
    image = rng.integers(256, size=(40, 50), dtype=np.uint8)
    footprint = skimage.morphology.footprint_from_sequence(parts)
    result, interior = ndimage.grey_opening(image, footprint=parts), np.s_[12:-12, 12:-12]
    assert_array_equal(result, skimage.morphology.opening(image, footprint))
    # scikit-image applies the border mode to each part.
    assert_array_equal(result[interior], skimage.morphology.opening(image, parts)[interior])
    expected = ndi.median_filter(image, footprint=footprint)
    assert_array_equal(ndimage.median_filter(image, footprint=parts), expected)
    expected = ndi.binary_dilation(image > 253, footprint)
    assert_array_equal(ndimage.binary_dilation(image > 253, parts), expected)


def test_invalid_decomposed_footprints(image):
    for parts, message in [
        ([(np.ones((3, 3)), 1), (np.ones(3), 1)], "equally many dimensions"),
        ([(np.ones((3, 3)), -1)], "repetitions must be at least 0"),
        ([(np.ones((3, 3)), 10**9)], "must span at most"),
    ]:
        with pytest.raises(ValueError, match=message):
            ndimage.grey_dilation(image, footprint=parts)
