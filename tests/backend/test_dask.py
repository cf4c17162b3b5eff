"""Dask arrays: lazy, and equal to the whole image for any chunks."""

import dask
import dask.array as da
import numpy as np
import pytest
from dask.callbacks import Callback
from hypothesis import given, settings

import maxmorph as mm
from maxmorph._backend import dask_interop
from tests.support import generators
from tests.support.generators import make_random_net, make_random_units
from tests.support.reference_models import FILTERS, assert_close


@pytest.fixture(autouse=True)
def _use_synchronous_scheduler():
    with dask.config.set(scheduler="synchronous"):
        yield


def chunk_randomly(rng, array):
    """Uneven chunks along every axis, some of them thinner than a halo."""
    cuts = [np.unique([0, n, *rng.integers(n, size=rng.integers(4))]) for n in array.shape]
    return da.from_array(array, [tuple(np.diff(positions).tolist()) for positions in cuts])


def compute_and_check(lazy):
    """Compute `lazy`, asserting that each chunk has the declared shape and dtype."""

    def check_block(block, block_info):
        assert (block.shape, block.dtype) == (block_info[None]["chunk-shape"], lazy.dtype)
        return block

    return lazy.map_blocks(check_block, meta=lazy._meta).compute()


@settings(max_examples=30)
@given(generators.random_generators, generators.border_modes)
def test_chunked_result_matches_the_whole_image(rng, mode):
    layers = rng.choice(["convex", "concave", "dilation", "erosion"], rng.integers(1, 4)).tolist()
    keep = bool(rng.integers(2))
    net = make_random_net(rng, layers, tuple(rng.integers(1, 9, 2)), mode=mode, keep_undamaged=keep)
    image = mm.Pepper(0.5)(rng.random(rng.integers(1, 100, 2), np.float32), rng)
    lazy = chunk_randomly(rng, image)
    assert net(lazy).chunks == lazy.chunks
    assert_close(compute_and_check(net(lazy)), net(image))


@pytest.mark.parametrize("kind", FILTERS)
@pytest.mark.parametrize("mode", ["constant", "wrap"])
def test_convex_and_concave_filters(rng, kind, mode):
    image, units = (
        rng.integers(256, size=(40, 50), dtype=np.uint8),
        make_random_units(rng, 4, (6, 3)),
    )
    lazy = FILTERS[kind](da.from_array(image, 16), *units, mode=mode, cval=9)
    assert_close(compute_and_check(lazy), FILTERS[kind](image, *units, mode=mode, cval=9))


@pytest.mark.parametrize(
    ("shape", "channel_axis"),
    [
        ((70, 80, 3), "auto"),
        ((2, 70, 80, 4), "auto"),
        ((3, 70, 80), 0),
        ((2, 70, 3, 80), 2),
        ((5, 70, 3), None),
    ],
    ids=str,
)
@pytest.mark.parametrize("fills", [("black",), ("black", "white")], ids="+".join)
def test_damage_is_found_as_in_the_whole_image(rng, shape, channel_axis, fills):
    net = make_random_net(rng, window=(3, 3), keep_undamaged=True)
    net.fills = fills
    image = rng.choice(np.uint8([0, 0, 90, 160, 255]), shape)
    image[tuple(slice(20, 50) if n > 50 else slice(None) for n in shape)] = 0
    lazy = chunk_randomly(rng, image)
    result = net(lazy, channel_axis=channel_axis)
    assert result.chunks == lazy.chunks
    assert (
        np.abs(compute_and_check(result) - net(image, channel_axis=channel_axis).astype(int)).max()
        <= 1
    )


def test_a_last_chunk_of_three_columns_is_not_colour(rng):
    net, stack = make_random_net(rng, window=(3, 1)), rng.random((2, 9, 13), np.float32)
    assert_close(compute_and_check(net(da.from_array(stack, (2, 9, 5)))), net(stack))


@pytest.mark.parametrize("shape", [(60, 70), (2, 60, 70), (2, 60, 70, 3)], ids=str)
@pytest.mark.parametrize("is_lazy", [False, True])
def test_missing_pixels(rng, shape, is_lazy):
    net, image = mm.load("pepper"), rng.random((2, 60, 70, 3), np.float32)
    mask = rng.random(shape) < 0.3
    missing = chunk_randomly(rng, mask) if is_lazy else mask
    result = net(da.from_array(image, (1, 60, 35, 1)), missing=missing)
    assert_close(compute_and_check(result), net(image, missing=mask))


def test_call_is_lazy_and_snapshots_the_weights(rng):
    net, image, started = make_random_net(rng), rng.random((50, 50), np.float32), []
    expected = net(image)
    with Callback(start=started.append):
        first = net(da.from_array(image, 20))
        net.layers[0].weights[...] *= 2
        second = net(da.from_array(image, 20))
        huge = net(da.zeros((10**6, 10**6), chunks=10**5))
    assert not started
    assert huge.shape == (10**6, 10**6)
    results = dask.compute(first, second)
    assert_close(results[0], expected)
    assert_close(results[1], net(image))


def test_a_dark_chunk_does_not_change_the_scale(rng):
    net, image = make_random_net(rng), rng.integers(4096, size=(60, 60), dtype=np.uint16)
    image[:, :45] //= 1000
    lazy = da.from_array(image, 20)
    with pytest.raises(ValueError, match="data_range"):
        net(lazy)
    net.data_ranges["uint16"] = 4095
    assert np.abs(compute_and_check(net(lazy)) - net(image).astype(int)).max() <= 1
    with pytest.raises(ValueError, match="data_range"):
        net(lazy.astype(np.float32)).compute()


@pytest.mark.parametrize("shape", [(0, 9), (9, 0), (0, 9, 9)], ids=str)
def test_empty_images(shape):
    assert compute_and_check(mm.load("pepper")(da.zeros(shape, chunks=4))).shape == shape


def test_each_task_takes_one_thread():
    def fill_with_thread_count(image, channel_axis):
        return np.full(image.shape, mm.get_num_threads())

    mm.set_num_threads(3)
    lazy = dask_interop.map_chunks(fill_with_thread_count, da.zeros((40, 40), chunks=10), 1, "auto")
    assert (lazy.compute(scheduler="threads") == 1).all()
    assert mm.get_num_threads() == 3


@pytest.mark.parametrize("shape", [(30, 40), (30, 40, 3), (2, 30, 40, 3)], ids=str)
@pytest.mark.parametrize("extra", [(), (5,)], ids=str)
@pytest.mark.parametrize("halo", [0, 2])
def test_a_function_may_change_the_dtype_and_the_last_axes(rng, shape, extra, halo):
    def compute_labels(image, channel_axis, mask):
        grey = image if channel_axis is None else image.sum(channel_axis)
        labels = (mm.ndimage.maximum_filter(grey, 2 * halo + 1, axes=(-2, -1)) * 50).astype("u2")
        return np.multiply.outer(labels * mask, np.ones(extra, "u2"))

    image, axis = rng.random(shape), -1 if len(shape) > 2 else None
    mask = rng.random((30, 40)) < 0.8
    lazy = dask_interop.map_chunks(
        compute_labels, chunk_randomly(rng, image), halo, "auto", mask=mask
    )
    np.testing.assert_array_equal(
        compute_and_check(lazy), compute_labels(image, axis, mask), strict=True
    )


def test_chunks_on_a_gpu_stay_there(emulated_cupy, rng):
    net, image = make_random_net(rng), rng.random((2, 30, 30), np.float32)
    lazy = da.from_array(image, (1, 30, 30)).map_blocks(emulated_cupy.asarray, dtype=np.float32)
    blocks = dask.compute(*net(lazy).to_delayed().ravel())
    assert_close(np.concatenate([block.get() for block in blocks]), net(image))


def test_invalid_arguments_are_rejected_before_computing():
    net, image = mm.FilterNet(window=3, units=9), da.zeros((20, 20), chunks=10)
    for error, message, call in [
        (TypeError, "to_zarr", lambda: net(image, out=np.zeros((20, 20)))),
        (ValueError, "2 dimensions", lambda: net(image[0])),
        (TypeError, "^image must", lambda: net(image.astype(complex))),
        (ValueError, "compute_chunk_sizes", lambda: net(image[image[:, 0] > 0])),
        (ValueError, "^missing must", lambda: net(image, missing=image[1:] > 0)),
        (ValueError, "^data_range", lambda: net(image, data_range=-1)),
        (ValueError, "^channel_axis", lambda: net(image, channel_axis=0)),
        (ValueError, "^weights", lambda: mm.convex_filter(image, [1])),
        (TypeError, "^return_index", lambda: mm.convex_filter(image, [[[1]]], return_index=True)),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_hole_that_covers_whole_chunks_is_filled():
    net, image = mm.load("pepper"), np.full((400, 20), 90, np.uint8)
    missing = np.zeros(image.shape, bool)
    missing[50:350] = True
    result = net(da.from_array(image * ~missing, 50), missing=missing).compute()
    np.testing.assert_array_equal(result, image)
