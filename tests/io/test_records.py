"""`imread(stored=True)`, and `imwrite` of a record."""

from dataclasses import replace

import numpy as np
import pytest
import tifffile

import maxmorph as mm


@pytest.fixture
def record(tmp_path, rng):
    stack = rng.integers(0, 4000, (2, 5, 8, 9), np.uint16)
    metadata = {"axes": "CZYX", "PhysicalSizeX": 0.2}
    tags = [(33550, "d", 3, (30, 30, 0), True)]
    tifffile.imwrite(tmp_path / "in.tif", stack, kind="ome", metadata=metadata, extratags=tags)
    return mm.imread(tmp_path / "in.tif", stored=True)


def test_new_dtype_updates_the_ome_xml(tmp_path, record):
    samples = record.samples / np.float32(4000)
    mm.imwrite(tmp_path / "out.tif", replace(record, samples=samples))
    with tifffile.TiffFile(tmp_path / "out.tif") as output:
        np.testing.assert_array_equal(output.asarray(), samples, strict=True)
        pixels = tifffile.xml2dict(output.ome_metadata)["OME"]["Image"]["Pixels"]
        assert (pixels["Type"], pixels["PhysicalSizeX"]) == ("float", 0.2)


def test_new_shape_removes_the_metadata_that_contradicts_it(tmp_path, record):
    samples = record.samples[:, :3, 2:]
    with pytest.warns(UserWarning, match="not written: GeoTIFF georeferencing, OME-XML$"):
        mm.imwrite(tmp_path / "out.tif", replace(record, samples=samples))
    with tifffile.TiffFile(tmp_path / "out.tif") as output:
        np.testing.assert_array_equal(output.asarray(), samples)
        assert (output.series[0].axes, output.is_ome) == ("CZYX", False)


@pytest.mark.parametrize("axes", ["YX", "ZYX", "TYXS", "SYX", "YXC"])
def test_new_record_round_trips(tmp_path, rng, axes):
    samples = rng.integers(0, 255, (3, 4, 5, 6)[: len(axes)], np.uint8)
    metadata = mm.Metadata(nodata=7, resolution=(10, 20), resolution_unit="centimetre")
    mm.imwrite(tmp_path / "a.tif", mm.ImageRecord(samples, axes, metadata))
    result = mm.imread(tmp_path / "a.tif", stored=True)
    order = [result.axes.index(axis) for axis in axes]
    np.testing.assert_array_equal(result.samples.transpose(order), samples)
    assert (result.metadata.nodata, result.metadata.get_resolution("metre")) == (7, (1000, 2000))


def test_stored_samples_are_not_converted(tmp_path):
    path, samples = tmp_path / "a.tif", np.uint16([[1, 2, 4095]])
    tags = [(274, "H", 1, 6)]
    tifffile.imwrite(path, samples, photometric="miniswhite", bitspersample=12, extratags=tags)
    result = mm.imread(path, stored=True)
    np.testing.assert_array_equal(result.samples, samples, strict=True)
    metadata = result.metadata
    assert (metadata.colour_model, metadata.bit_depth, metadata.orientation) == ("inverted", 12, 6)


@pytest.mark.parametrize(
    ("axes", "fields", "message"),
    [
        ("ZYX", {}, "axes must name each dimension"),
        ("YX", {"colour_model": "rgb"}, "needs more than 1 samples"),
        ("YX", {"colour_model": "indexed"}, "palette must be given"),
        ("YX", {"valid_mask": np.ones((2, 2), bool)}, r"valid_mask must have shape \(4, 5\)"),
    ],
)
def test_inconsistent_record_is_refused(tmp_path, axes, fields, message):
    record = mm.ImageRecord(np.zeros((4, 5), np.uint8), axes, mm.Metadata(**fields))
    with pytest.raises(ValueError, match=message):
        mm.imwrite(tmp_path / "a.tif", record)


def test_three_named_slices_are_not_read_as_colours(tmp_path, rng):
    stack = rng.integers(0, 255, (3, 8, 9), np.uint8)
    with pytest.warns(DeprecationWarning, match="stored as RGB"):
        tifffile.imwrite(tmp_path / "a.tif", stack, metadata={"axes": "ZYX"})
    np.testing.assert_array_equal(mm.imread(tmp_path / "a.tif"), stack)
