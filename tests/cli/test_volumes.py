"""`morph` on stacks: 3-D footprints and streaming."""

import tracemalloc

import numpy as np
import pytest
import tifffile
from scipy import ndimage

import maxmorph as mm


@pytest.mark.parametrize("mode", ["reflect", "mirror", "wrap", "constant"])
@pytest.mark.parametrize(
    ("kind", "axes"), [("imagej", "TZCYX"), ("ome", "CZYXS"), ("generic", "ZYX")]
)
@pytest.mark.parametrize("operation", ["close", "median"])
def test_blocks_of_slices_equal_the_whole_volume(
    assert_command_succeeds, monkeypatch, rng, operation, kind, axes, mode
):
    monkeypatch.setattr("maxmorph.cli.volumes._BLOCK_BYTES", 1)
    sizes = {"T": 2, "Z": 11, "C": 2, "Y": 6, "X": 7, "S": 3}
    stack = rng.integers(0, 255, [sizes[axis] for axis in axes], np.uint8)
    tifffile.imwrite("in.tif", stack, kind=kind, metadata={"axes": axes})
    assert_command_succeeds(f"morph {operation} in.tif --footprint ball:1 --mode {mode} -o out.tif")
    function = ndimage.grey_closing if operation == "close" else ndimage.median_filter
    expected = function(stack, footprint=mm.ball(1), mode=mode, axes=list(map(axes.index, "ZYX")))
    np.testing.assert_array_equal(tifffile.imread("out.tif"), expected)


def test_3d_footprint_needs_a_z_axis(assert_command_fails):
    tifffile.imwrite("in.tif", np.zeros((5, 8, 8), np.uint8), metadata={"axes": "TYX"})
    assert_command_fails(
        "morph open in.tif --footprint ball:1 -o out.tif", "in.tif: .*axes are TYX"
    )


@pytest.mark.parametrize("footprint", ["disk:2", "ball:1"])
def test_memory_does_not_grow_with_the_stack(assert_command_succeeds, monkeypatch, footprint):
    monkeypatch.setattr("maxmorph.cli.volumes._BLOCK_BYTES", 2**18)
    stack = np.zeros((200, 256, 256), np.uint8)
    tifffile.imwrite("in.tif", stack, kind="imagej", metadata={"axes": "ZYX"})
    command = f"morph open in.tif --footprint {footprint} -o out.tif --overwrite"
    assert_command_succeeds(command)  # imports the modules
    tracemalloc.start()
    try:
        assert_command_succeeds(command)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < stack.nbytes / 3


@pytest.mark.parametrize(("shape", "option"), [((30, 30), ""), ((6, 12, 12), "--footprint ball:1")])
def test_fill_holes_and_remove_small(assert_command_succeeds, rng, shape, option):
    for operation, density in ("fill-holes", 0.7), ("remove-small --min-size 4", 0.2):
        mask = rng.random(shape) < density
        mm.imwrite("in.tif", mask)
        assert_command_succeeds(f"morph {operation} in.tif {option} -o out.tif --overwrite")
        labels = ndimage.label(mask)[0]
        large = mask & (np.bincount(labels.ravel())[labels] >= 4)
        expected = ndimage.binary_fill_holes(mask) if operation == "fill-holes" else large
        assert not np.array_equal(expected, mask)
        np.testing.assert_array_equal(mm.imread("out.tif"), expected * 255)


def test_hole_gets_the_label_around_it(assert_command_succeeds, assert_command_fails):
    labels = np.repeat(np.uint16([[3] * 5 + [700] * 5]), 5, axis=0)
    mm.imwrite("in.png", labels * (np.arange(50).reshape(5, 10) % 25 != 12))
    assert_command_succeeds("morph fill-holes in.png -o out.png")
    np.testing.assert_array_equal(mm.imread("out.png"), labels)
    assert_command_fails("morph fill-holes in.png --footprint disk:3 -o x.png", "connectivity")


def test_appended_pages_form_a_stack(assert_command_succeeds, rng):
    stack = rng.integers(0, 255, (5, 6, 7), np.uint8)
    for page in stack:
        tifffile.imwrite("in.tif", page, append=True)
    assert_command_succeeds("morph dilate in.tif --footprint box:3,1,1 -o out.tif")
    np.testing.assert_array_equal(mm.imread("out.tif"), ndimage.grey_dilation(stack, (3, 1, 1)))


@pytest.mark.parametrize(("kind", "dtype"), [("ome", np.uint8), ("shaped", np.uint16)])
def test_separate_images_are_not_a_z_stack(assert_command_fails, kind, dtype):
    with tifffile.TiffWriter("in.tif", kind=kind) as writer:
        writer.write(np.ones((6, 7), np.uint8))
        writer.write(np.ones((6, 7), dtype))
    assert_command_fails("morph dilate in.tif --footprint ball:1 -o out.tif", "needs a Z stack")


def write_slices_as_samples(path, stack, axes=None):
    """Write the layout that tifffile chooses for 3 or 4 slices."""
    metadata = {"axes": axes} if axes else {}
    tifffile.imwrite(path, stack, photometric="rgb", planarconfig="separate", metadata=metadata)


@pytest.mark.parametrize("axes", [None, "ZYX"])
@pytest.mark.parametrize("mask_has_pages", [False, True])
def test_each_slice_that_is_stored_as_a_sample_has_its_own_mask(
    assert_command_succeeds, save_mean_filter, rng, axes, mask_has_pages
):
    stack = rng.integers(0, 255, (4, 16, 20), np.uint8)
    missing = rng.random(stack.shape) < 0.3
    write_slices_as_samples("in.tif", stack, axes)
    if mask_has_pages:
        tifffile.imwrite("mask.tif", missing)
    else:
        write_slices_as_samples("mask.tif", missing * np.uint8(255), axes)
    save_mean_filter("net.npz", 3)
    assert_command_succeeds("apply net.npz in.tif --missing mask.tif -o out.tif")
    expected = mm.load("net.npz")(stack, missing=missing, channel_axis=None)
    np.testing.assert_array_equal(tifffile.imread("out.tif"), expected)


@pytest.mark.parametrize("depth", [3, 4])
def test_operator_learns_and_labels_slices_that_are_stored_as_samples(
    assert_command_succeeds, assert_command_fails, rng, depth
):
    stack = rng.choice(np.uint8([10, 90, 170, 250]), (depth, 16, 20))
    expected = (stack > 128) * np.uint8(255)
    write_slices_as_samples("in.tif", stack, "ZYX")
    write_slices_as_samples("target.tif", expected, "ZYX")
    assert_command_succeeds(
        "learn in.tif target.tif --features raw --window 1 --learner tree -o op.npz"
    )
    assert_command_succeeds("apply op.npz in.tif -o out.tif")
    np.testing.assert_array_equal(tifffile.imread("out.tif"), expected)
    assert mm.imread("out.tif", stored=True).axes == "ZYX"
    assert_command_fails("apply op.npz in.tif --probabilities -o p.tif", "minisblack")
