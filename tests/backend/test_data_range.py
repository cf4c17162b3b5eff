"""The default of `data_range`, and its check against the pixels."""

import numpy as np
import pytest

import maxmorph as mm
from maxmorph._arrays import data_range
from maxmorph._utils.errors import ArgumentError


@pytest.mark.parametrize("shape", [(256, 256), (512, 512), (480, 640), (400, 600)], ids=str)
@pytest.mark.parametrize("channel", range(3))
def test_range_check_reads_every_channel(shape, channel):
    image = np.full((*shape, 3), 0.5, np.float32)
    image[..., channel] = 200
    with pytest.raises(ArgumentError, match="reach 200") as caught:
        mm.metrics.psnr(image, image)
    assert caught.value.parameter == "data_range"
    image[..., channel] = -200
    assert data_range.is_signed_data(image)


@pytest.mark.parametrize(
    "view",
    [np.asarray, np.transpose, lambda x: x[::-1], lambda x: x.reshape(2, 1, 500, 1000)],
    ids=["contiguous", "transposed", "reversed", "batch"],
)
def test_exactly_one_percent_of_hot_pixels_is_tolerated(rng, view):
    image = np.full((1000, 1000), 0.5, np.float32)
    indices = rng.choice(image.size, 10_002, replace=False)
    image.flat[indices] = [np.nan, 0.5, *[-3, 3] * 5000]
    assert data_range.resolve_data_range([view(image)], None, None) == 1
    image.flat[indices[1]] = 3
    with pytest.raises(ArgumentError, match="reach 3,"):
        data_range.resolve_data_range([view(image)], None, None)


def test_one_bright_pixel_shows_that_the_range_is_in_use():
    image = np.full((700, 700), 4095, np.uint16)
    with pytest.raises(ArgumentError, match="reach 4095"):
        data_range.resolve_data_range([image], None, None)
    assert data_range.resolve_data_range([image], 65535, None) == 65535
    assert data_range.resolve_data_range([image], None, 4095) == 4095
    image[345, 678] = 60_000
    assert data_range.resolve_data_range([image], None, None) == 65535


def test_range_check_on_a_gpu(cupy):
    image = np.full((100, 100), 0.5, np.float32)
    image[0, :3] = np.nan, 7, -9
    assert data_range.get_max_magnitude([cupy.asarray(image)]) == 9
    assert data_range.resolve_data_range([cupy.asarray(image)], None, None) == 1
    with pytest.raises(ArgumentError, match="reach 900"):
        data_range.resolve_data_range([cupy.asarray(image * 100)], None, None)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8"])
def test_default_range_is_the_integer_maximum(dtype):
    assert data_range.get_default_range(np.dtype(dtype)) == float(np.iinfo(dtype).max)


def test_given_range_applies_to_the_dtype_that_needs_it():
    images = [np.full((4, 4), 200, np.uint8), np.full((4, 4), 4000, np.uint16)]
    assert data_range.resolve_data_ranges(images, 4095, {}) == {"uint8": 255, "uint16": 4095}
    with pytest.raises(ArgumentError, match="uint16 pixels reach 4000"):
        data_range.resolve_data_ranges(images, None, {})
