"""A write that fails leaves the previous file and no temporary file."""

import os
import resource
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import ExifTags, Image

import maxmorph as mm
from maxmorph._io import FORMATS


@contextmanager
def limit_file_size(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("suffix", [suffix for suffix in FORMATS if FORMATS[suffix].writer])
def test_short_write_keeps_the_previous_file(suffix, tmp_path, rng):
    path, image = tmp_path / f"out{suffix}", rng.integers(2, size=(200, 200), dtype=np.uint8) * 255
    mm.imwrite(path, image)
    expected = path.read_bytes()
    for size in (0, 1, len(expected) // 2, max(len(expected) - 100, 2), len(expected) - 1):
        with limit_file_size(size), pytest.raises(OSError, match="File too large"):
            mm.imwrite(path, image)
        assert path.read_bytes() == expected
        assert os.listdir(tmp_path) == [path.name]


def test_write_of_a_tiff_with_metadata_fails_at_any_byte(tmp_path, rng):
    """Group 4, the Exif directory and the mask each have their own write calls."""
    path, exif = tmp_path / "out.tif", Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[33434] = 0.004
    bits = rng.random((8, 8)) < 0.5
    metadata = mm.Metadata(exif=exif.tobytes()[6:], valid_mask=~bits)
    record = mm.ImageRecord(bits, "YX", metadata)
    mm.imwrite(path, record)
    expected = path.read_bytes()
    for size in range(len(expected)):
        with limit_file_size(size), pytest.raises(OSError, match="File too large"):
            mm.imwrite(path, record)
    assert (path.read_bytes(), os.listdir(tmp_path)) == (expected, [path.name])
