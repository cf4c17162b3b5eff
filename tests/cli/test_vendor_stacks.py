"""Stacks whose headers cannot be copied keep their axes and pixel size."""

import struct
from pathlib import Path

import numpy as np
import pytest
import tifffile
from scipy import ndimage

from maxmorph.cli import main


@pytest.mark.parametrize("channel_count", [1, 3, 4])
def test_lsm(capsys, rng, channel_count):
    stack = rng.integers(0, 4000, (5, channel_count, 12, 14), np.uint16)
    header = np.zeros((), tifffile.TIFF.CZ_LSMINFO)
    fields = {"MagicNumber": 0x0400494C, "StructureSize": header.nbytes, "DimensionTime": 1}
    fields |= {"DimensionX": 14, "DimensionY": 12, "DimensionZ": 5, "VoxelSizeZ": 2e-6}
    fields |= {"DimensionChannels": channel_count, "VoxelSizeX": 5e-7, "VoxelSizeY": 5e-7}
    for name, value in fields.items():
        header[name] = value
    with tifffile.TiffWriter("in.lsm", kind="generic", byteorder="<") as writer:
        for index, planes in enumerate(stack):
            writer.write(
                planes.squeeze(),
                photometric="rgb" if channel_count > 2 else "minisblack",
                planarconfig="separate",
                extrasamples=False,
                extratags=[] if index else [(34412, "B", header.nbytes, header.tobytes())],
            )
            writer.write(np.zeros((3, 4, 4), np.uint8), photometric="rgb", subfiletype=1)
    assert main(["morph", "dilate", "in.lsm", "--footprint", "box:3,3,3", "-o", "out/"]) == 0
    assert capsys.readouterr().err.endswith("not written to TIFF: LSM metadata\n")
    with tifffile.TiffFile("in.lsm") as source, tifffile.TiffFile("out/in.tif") as output:
        expected = ndimage.grey_dilation(stack, (3, 1, 3, 3)).squeeze()
        np.testing.assert_array_equal(output.asarray(), expected)
        assert output.series[0].axes == source.series[0].axes
        assert output.pages[0].get_resolution("micrometer") == pytest.approx((2, 2))
        assert output.shaped_metadata[0]["coord_scales"]["Z"] == pytest.approx(2)


def test_metamorph_stack(capsys, rng):
    stack = rng.integers(0, 4000, (4, 12, 14), np.uint16)
    # Six integers for each plane: a Z distance and two timestamps. The tag counts planes.
    planes = [1, 2, 2459000, 0, 2459000, 0] * 4
    tags = [(33628, "I", 2, (0, 1)), (33629, "2I", 12, planes)]
    tifffile.imwrite("in.tif", stack[0], extratags=tags, metadata=None, byteorder="<")
    content = Path("in.tif").read_bytes()
    content = content.replace(*(struct.pack("<HHI", 33629, 5, count) for count in (12, 4)))
    Path("in.tif").write_bytes(content + stack[1:].astype("<u2").tobytes())
    assert main(["morph", "erode", "in.tif", "-o", "out.tif"]) == 0
    assert "MetaMorph metadata" in capsys.readouterr().err
    with tifffile.TiffFile("out.tif") as output:
        np.testing.assert_array_equal(output.asarray(), ndimage.grey_erosion(stack, (1, 3, 3)))
        assert output.series[0].axes == "ZYX"
