"""The library of the input array determines the type of the result."""

from functools import partial
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import pytest
import torch
import xarray
from scipy import ndimage

import maxmorph as mm
from maxmorph._backend import dask_interop
from maxmorph._backend.dispatch import dispatch


def add_mask(image, mask=0, out=None, channel_axis=None):
    assert type(image) is np.ndarray
    return np.add(image, mask, out=out)


def map_add_mask(image, mask=None, out=None, channel_axis=None):
    return dask_interop.map_chunks(add_mask, image, 0, channel_axis, per_channel=True, mask=mask)


@pytest.fixture
def data_array(rng):
    coordinates = {"y": np.arange(6) * 0.5, "x": np.arange(6) + 10, "band": list("rgb"), "time": 7}
    values = rng.random((6, 6, 3), np.float32)
    return xarray.DataArray(values, coordinates, ("y", "x", "band"), "scene", {"units": "K"})


@pytest.mark.parametrize("is_lazy", [False, True])
def test_data_array_keeps_its_labels_and_aligns_a_mask_by_name(data_array, is_lazy):
    mask = data_array.transpose("x", "y", "band") > 0.5
    image = data_array.chunk(4) if is_lazy else data_array
    arguments = {"mask": mask, "channel_axis": "auto"}
    result = dispatch(add_mask, image, arguments, map_dask=map_add_mask)
    assert dask.is_dask_collection(result) == is_lazy
    xarray.testing.assert_identical(result, data_array.copy(data=(data_array + mask).data))


RELEASED = Path(__file__).parents[1] / "data" / "released" / "0.1.0"
PUBLIC_CALLS = {
    "filter": lambda x: mm.convex_filter(x, np.eye(4).reshape(4, 2, 2)),
    "multi-channel filter": lambda x: mm.concave_filter(x, np.ones((2, 1, 3, 3, 3))),
    "net": lambda x: mm.load(RELEASED / "net_bias.npz")(x),
    "labels": lambda x: mm.load(RELEASED / "operator_default_colour.npz")(x),
    "probabilities": lambda x: mm.load(RELEASED / "operator_default_colour.npz").predict_proba(x),
    "morphology": lambda x: mm.ndimage.grey_opening(x, 3, axes=(0, 1)),
    "median": lambda x: mm.ndimage.median_filter(x, 3, axes=(0, 1)),
}


@pytest.mark.parametrize("call", PUBLIC_CALLS.values(), ids=PUBLIC_CALLS)
def test_public_calls_return_the_input_type(rng, call):
    image = rng.integers(256, size=(30, 40, 3), dtype=np.uint8)
    labelled = xarray.DataArray(image, {"x": np.arange(40) / 4}, ("y", "x", "band"))
    expected = call(image)
    for converted in torch.tensor(image), da.from_array(image, 20), labelled, labelled.chunk(20):
        result = call(converted)
        assert type(result) is type(converted)
        assert dask.is_dask_collection(result) == dask.is_dask_collection(converted)
        values = result.numpy() if isinstance(result, torch.Tensor) else np.asarray(result)
        assert (values.shape, values.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(values * 1.0, expected, 1e-5, call is PUBLIC_CALLS["net"])
    xarray.testing.assert_identical(result["x"], labelled["x"])


def test_data_array_as_out_is_filled_and_returned(data_array):
    out = xarray.zeros_like(data_array)
    assert dispatch(add_mask, data_array, {"mask": 1, "out": out}) is out
    np.testing.assert_array_equal(out, data_array + 1)


@pytest.mark.parametrize(
    ("shape", "result_dimension", "expected_dimensions"),
    [
        ((6, 6), "class", ("y", "x")),
        ((6, 6, 3), "class", ("y", "x", "class")),
        ((6, 6, 5), None, ("y", "x", "band")),
    ],
)
def test_stale_channel_coordinates_are_dropped(
    data_array, shape, result_dimension, expected_dimensions
):
    result, count = dispatch(
        lambda image, channel_axis: (np.ones(shape), 4),
        data_array,
        {"channel_axis": "auto"},
        result_dimension=result_dimension,
    )
    assert (result.dims, set(result.coords), count) == (expected_dimensions, {"y", "x", "time"}, 4)


def test_tuple_results_become_tensors_with_any_strides():
    image = torch.arange(6.0).reshape(2, 3)
    flipped, repeated, count = dispatch(
        lambda x: (x[::-1], np.broadcast_to(x[0], x.shape), np.int64(2)), image, {}
    )
    assert torch.equal(flipped, image.flip(0))
    assert torch.equal(repeated, image[0].expand(2, 3))
    assert type(count) is np.int64


def test_torch_dtype_as_output_and_bfloat16_results():
    def convert(image, output):
        return image.astype(output or image.dtype)

    image = torch.ones(2, 2, dtype=torch.bfloat16)
    call = partial(dispatch, convert, image, output_name="output", keeps_dtype=True)
    assert call({"output": None}).dtype == torch.bfloat16
    assert call({"output": torch.float32}).dtype == torch.float32
    assert call({"output": np.int16}).dtype == torch.int16


def test_masked_arrays_and_global_functions_on_dask_are_refused():
    masked = np.ma.masked_less(np.arange(16.0).reshape(4, 4), 3)
    for image in masked, da.from_array(masked, asarray=False):
        with pytest.raises(TypeError, match=r"^input must not be a masked array"):
            dispatch(add_mask, image, {}, name="input", map_dask=map_add_mask)
    assert dispatch(np.ma.count_masked, masked, {}, accepts_masked=True) == 3
    with pytest.raises(TypeError, match=r"global.*compute\(\)"):
        dispatch(add_mask, da.ones((4, 4)), {})


def test_array_chunks_have_a_halo_and_a_border_mode_for_each_axis(rng):
    def filter_masked(array, mask):
        modes = "wrap", "reflect", "wrap"
        return ndimage.maximum_filter(array * mask, (7, 3, 1), mode=modes)

    array, mask = rng.random((13, 11, 5)), rng.random((13, 11, 5)) < 0.3
    lazy = da.from_array(array, (2, 4, 2))
    result = dask_interop.map_array_chunks(
        filter_masked, lazy, (3, 1, 0), wraps=(True, False, True), mask=mask
    )
    assert result.chunks == lazy.chunks
    np.testing.assert_array_equal(result, filter_masked(array, mask))


def test_chunk_function_may_change_the_channel_count(rng):
    image = rng.random((3, 10, 12))
    result = dask_interop.map_chunks(
        lambda x, channel_axis: x[..., :2], da.from_array(image, (1, 5, 5)), 1, 0, per_channel=True
    )
    np.testing.assert_array_equal(result, image[:2])
