"""Nodata pixels stay nodata and do not affect their neighbours."""

import numpy as np
import pytest
import tifffile
from scipy import ndimage

import maxmorph as mm
from maxmorph.cli import main


def write_raster(path, samples, invalid, nodata):
    """`nodata` None writes a mask directory, over samples that would leak visibly."""
    filled = np.where(invalid, 30_000 if nodata is None else nodata, samples).astype(samples.dtype)
    tags = [] if nodata is None else [(42113, "s", 0, str(nodata))]
    with tifffile.TiffWriter(path, kind="generic") as writer:
        writer.write(filled, photometric="minisblack", planarconfig="contig", extratags=tags)
        if nodata is None:
            writer.write(~invalid[..., 0], photometric="mask", subfiletype=4)
    return filled


def compute_reference(operation, samples, invalid):
    def reduce(function, values):
        def reduce_valid(window):
            valid = window[~np.isnan(window)]
            return function(valid) if len(valid) else np.nan

        return ndimage.generic_filter(np.where(invalid, np.nan, values), reduce_valid, (3, 3, 1))

    dilated, eroded = reduce(np.max, samples), reduce(np.min, samples)
    return {
        "dilate": lambda: dilated,
        "open": lambda: reduce(np.max, eroded),
        "gradient": lambda: dilated - eroded,
        "black-tophat": lambda: reduce(np.min, dilated) - samples,
        "median": lambda: reduce(lambda valid: np.sort(valid)[len(valid) // 2], samples),
    }[operation]()


@pytest.mark.parametrize("operation", ["dilate", "open", "gradient", "black-tophat", "median"])
@pytest.mark.parametrize(
    ("dtype", "nodata"),
    [("i2", -9999), ("u2", 65535), ("f4", np.nan), ("f4", -3.4e38), ("u2", None)],
)
def test_morphology_ignores_nodata(assert_command_succeeds, rng, operation, dtype, nodata):
    samples = rng.integers(100, 4000, (9, 11, 2)).astype(dtype)
    invalid = rng.random((9, 11, 1 if nodata is None else 2)) < 0.3
    stored = write_raster("in.tif", samples, invalid, nodata)
    assert_command_succeeds(f"morph {operation} in.tif -o out.tif")
    expected = np.where(invalid, stored, compute_reference(operation, samples, invalid))
    with tifffile.TiffFile("out.tif") as output:
        np.testing.assert_array_equal(output.pages[0].asarray(), expected.astype(dtype))
        if nodata is None:
            assert output.pages[1].is_mask
            np.testing.assert_array_equal(output.pages[1].asarray(), ~invalid[..., 0])


def test_valid_result_does_not_become_nodata(assert_command_succeeds):
    invalid = np.eye(8, dtype=bool)[..., None]
    write_raster("in.tif", np.full((8, 8, 2), 50, np.uint8), invalid, 0)
    assert_command_succeeds("morph gradient in.tif -o out.tif")
    np.testing.assert_array_equal(tifffile.imread("out.tif")[..., :1], ~invalid)


@pytest.mark.parametrize("nodata", [-9999, None])
def test_network_does_not_see_nodata(assert_command_succeeds, save_mean_filter, rng, nodata):
    invalid = rng.random((16, 16, 1)) < 0.3
    stored = write_raster("in.tif", np.full((16, 16, 2), 500, np.int16), invalid, nodata)
    save_mean_filter("blur.npz", 3)
    assert_command_succeeds("apply blur.npz in.tif -o out.tif")
    np.testing.assert_array_equal(tifffile.imread("out.tif", key=0), stored)
    np.testing.assert_array_equal(mm.imread("out.tif"), stored)

    mm.imwrite("missing.png", invalid)  # an explicit request to fill the gaps
    assert_command_succeeds("apply pepper in.tif --missing missing.png -o filled.tif")
    filled = mm.imread("filled.tif", stored=True)
    np.testing.assert_allclose(filled.samples, 500, atol=25)
    assert nodata is not None or filled.metadata.valid_mask.all()


def test_operator_masks_nodata_and_is_not_scored_on_it(capsys, rng):
    image, invalid = rng.integers(1, 255, (16, 16), np.uint8), np.eye(16, dtype=bool)
    mm.WOperator(1, "raw", "tree").fit(image, image > 128).save("op.npz")
    tifffile.imwrite("in.tif", image * ~invalid, extratags=[(42113, "s", 0, "0")], metadata=None)
    assert main(["apply", "op.npz", "in.tif", "-o", "out.tif"]) == 0
    labels = mm.imread("out.tif", stored=True)
    np.testing.assert_array_equal(labels.metadata.valid_mask, ~invalid)
    np.testing.assert_array_equal(labels.samples > 0, (image > 128) & ~invalid)
    mm.imwrite("target.png", (image > 128) ^ invalid)
    assert main(["eval", "op.npz", "in.tif", "target.png", "--json"]) == 0
    assert '"error": 0.0,' in capsys.readouterr().out


def test_sparse_tiles_are_nodata(assert_command_succeeds):
    lowest = np.finfo(np.float32).min
    tags = [(42113, "s", 0, repr(float(lowest)))]
    tiles = iter([np.ones((16, 16), np.float32), None])
    tifffile.imwrite("in.tif", tiles, shape=(16, 32), dtype="f4", tile=(16, 16), extratags=tags)
    assert_command_succeeds("morph erode in.tif -o out.tif")
    assert tifffile.imread("out.tif")[0].tolist() == [1] * 16 + [lowest] * 16
