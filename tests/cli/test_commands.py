"""The command line, run in this process in a directory of its own."""

import json
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import maxmorph as mm
from maxmorph.cli import main
from maxmorph.cli.app import COMMANDS

SMALL_NET = "--window 3 --units 9 --steps 2"


def make_image(shape=(24, 28), dtype=np.uint8):
    """Noise with no zeros in it."""
    return np.random.default_rng(0).integers(1, np.iinfo(dtype).max, shape, dtype)


@pytest.fixture(autouse=True)
def use_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("in/a.png", "in/b.tif", "clean/a.tif", "clean/b.tif"):
        Path(name).parent.mkdir(exist_ok=True)
        mm.imwrite(name, make_image())
    mm.FilterNet(window=3, units=9).save("net.npz")


@pytest.mark.parametrize("output", ["x.tif", "new/x.png", "new/", "new", "v1.0/", "clean"])
def test_apply_to_one_file(assert_command_succeeds, output):
    assert_command_succeeds(f"apply net.npz in/a.png -o {output}")
    path = Path(output, "a.png") if Path(output).is_dir() else output
    np.testing.assert_array_equal(mm.imread(path), mm.load("net.npz")(make_image()), strict=True)


def test_directory_input_selects_only_images(assert_command_succeeds):
    for name in ("Thumbs.db", ".DS_Store", "._a.png", "notes.txt"):
        Path("in", name).write_text("no image")
    Path("in/directory.png").mkdir()
    mm.imwrite("in/café au lait.PNG", make_image())
    assert main(["apply", "net.npz", "in", "-o", "out"]) == 0
    assert sorted(os.listdir("out")) == ["a.png", "b.tif", "café au lait.PNG"]
    assert main(["apply", "net.npz", "in", "-o", "tiffs", "--format", "TIF"]) == 0
    assert sorted(os.listdir("tiffs")) == ["a.tif", "b.tif", "café au lait.tif"]


def test_every_page_is_filtered_and_alpha_is_preserved(assert_command_succeeds):
    shapes = [(9, 3), (9, 4, 2), (8, 7, 3), (8, 7, 4)]
    pages = [make_image(shape, np.uint16) for shape in shapes]
    with tifffile.TiffWriter("stack.tif", kind="generic") as tiff:
        for page in map(np.atleast_3d, pages):
            tiff.write(
                page.squeeze(),
                photometric="rgb" if page.shape[2] > 2 else "minisblack",
                extrasamples=None if page.shape[2] % 2 else ["unassalpha"],
                resolution=(300, 600),
            )
    assert_command_succeeds("apply net.npz stack.tif -o out.tif")
    with tifffile.TiffFile("out.tif") as tiff:
        for page, result, channels in zip(pages, tiff.pages, [..., 0, ..., slice(3)], strict=True):
            index = ... if channels is ... else (..., channels)
            page[index] = mm.load("net.npz")(page[index])
            np.testing.assert_array_equal(result.asarray(), page, strict=True)
            assert result.resolution == (300, 600)


def test_corrupt_file_name_is_escaped_and_the_batch_continues(capsys):
    Path("in/[red]\x1b[2J\n.png").write_text("no image")
    assert main(["apply", "net.npz", "in", "-o", "out"]) == 1
    named, summary = capsys.readouterr().err.splitlines()
    assert named.startswith(r"maxmorph: in/[red]\x1b[2J\n.png: cannot be read as PNG")
    assert summary == "maxmorph: 1 of 3 files failed"
    assert sorted(os.listdir("out")) == ["a.png", "b.tif"]


def test_one_corrupt_file_does_not_stop_the_batch(capsys):
    Path("many").mkdir()
    for number in range(100):
        Image.new("L", (2, 2), number).save(f"many/{number}.Tif")
    Path("many/50.Tif").write_bytes(b"II*")
    assert main(["morph", "open", "many", "-o", "out"]) == 1
    assert "many/50.Tif" in capsys.readouterr().err
    results = {int(path.stem): mm.imread(path).max() for path in Path("out").iterdir()}
    assert results == {number: number for number in range(100) if number != 50}


def test_rotated_jpeg_is_aligned_with_its_mask(assert_command_succeeds):
    exif, mask = Image.Exif(), np.zeros((24, 16), bool)
    exif[274], mask[:2, -3:] = 6, True
    stored = np.full((16, 24), 200, np.uint8)
    stored[:3, :2] = 0  # which a viewer shows at the top right
    Image.fromarray(stored).save("turned.jpg", exif=exif, quality=100)
    mm.imwrite("mask.png", mask)
    assert_command_succeeds("apply pepper turned.jpg --missing mask.png -o mended.png")
    assert mm.imread("mended.png").min() > 190


def test_unsupported_dtype_of_the_output_format_is_refused(assert_command_fails):
    mm.imwrite("deep.png", make_image(dtype=np.uint16))
    assert_command_fails("apply net.npz deep.png -o x.jpg", "x.jpg: JPEG cannot hold uint16")


def test_intensity_error_names_the_file_and_the_option(
    assert_command_succeeds, assert_command_fails
):
    assert_command_succeeds(f"train in --degrade pepper:0.5 -o biased.npz --bias {SMALL_NET}")
    mm.imwrite("data_range.tif", make_image().astype(np.float32))
    command = "apply biased.npz data_range.tif -o x.tif"
    assert_command_fails(command, "^maxmorph: data_range.tif: .*--data-range")
    assert_command_succeeds(f"{command} --data-range 255")


def test_existing_output_needs_overwrite(assert_command_succeeds, assert_command_fails):
    assert_command_fails("apply net.npz in -o clean", "clean/b.tif: .*--overwrite")
    assert_command_succeeds("apply net.npz in -o clean --overwrite")
    np.testing.assert_array_equal(mm.imread("clean/b.tif"), mm.load("net.npz")(make_image()))


@pytest.mark.parametrize("link", [os.symlink, os.link])
def test_output_linked_to_an_input_is_refused(assert_command_fails, link):
    link("in/a.png", "alias.png")
    assert_command_fails("apply net.npz in/a.png -o alias.png --overwrite", "also an input")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("frobnicate", "No such command"),
        ("apply net.npz in", "--output"),
        ("apply net.npz in -o out --threads 0", "--threads"),
        ("apply net.npz in -o out --data-range -1", "--data-range"),
        ("apply net.npz in -o out --format xyz", "'xyz' is not one of png"),
        ("apply absent.npz in -o out", "absent.npz"),
        ("apply absent in -o out", "absent"),
        ("apply net.npz in absent.png -o out", "absent.png: No such file"),
        ("apply net.npz . -o out", "no images"),
        ("apply net.npz net.npz -o x.png", "net.npz: an image's name must end in"),
        ("apply net.npz in/a.png -o x.xyz", "x.xyz: an image's name must end in"),
        ("apply net.npz in/a.png -o x.png --format tif", "does not agree"),
        ("apply net.npz in -o x.png", "must be a directory"),
        ("apply net.npz in -o net.npz/out", "Not a directory"),
        ("apply net.npz in -o in --overwrite", "also an input"),
        ("apply net.npz in clean -o out", "in/b.tif and clean/b.tif would both"),
        ("apply net.npz in/a.png clean/a.tif -o out --format png", "would both"),
        ("degrade in/a.png --degrade pepper:0.5 -o x.JPG", "JPEG is lossy"),
        ("degrade in --degrade pepper:0.5 -o out --format jpeg", "JPEG is lossy"),
        ("degrade in --degrade paprika:0.5 -o out", "'paprika' is not one of pepper"),
        ("degrade in --degrade pepper -o out", "expected a probability"),
        ("degrade in --degrade pepper:50 -o out", "pepper:50"),
        ("degrade in --degrade pepper:0.9-0.1 -o out", "pepper:0.9-0.1"),
        ("train in -o x.npz", "either --degrade"),
        ("train in --degrade pepper:0.5 --targets clean -o x.npz", "either --degrade"),
        ("train in --degrade pepper:0.5 -o net.npz", "--overwrite"),
        ("train in --degrade pepper:0.5 -o x.bin", "must end in .npz"),
        ("train in --degrade pepper:0.5 -o net.npz/x.npz", "Not a directory"),
        ("train in --degrade pepper:0.5 -o x.npz --layers convex,flat", "flat"),
        ("train in --degrade pepper:0.5 -o x.npz --mode spiral", "spiral"),
        ("train in --degrade pepper:0.5 -o x.npz --optimizer adam", "adam"),
        (f"train in --degrade pepper:0.5 -o x.npz --learning-rate 1e30 {SMALL_NET}", "diverged"),
        ("train in --targets clean/a.tif -o x.npz", "in/b.tif: no partner"),
        ("train in/a.png --targets clean -o x.npz", "clean/b.tif: no partner"),
        ("train in clean --targets clean -o x.npz", "clean/a.tif, .*in/a.png.* have one name"),
    ],
)
def test_invalid_command_reports_one_line(assert_command_fails, command, message):
    assert_command_fails(command, message)


def test_degrade_drops_whole_pixels_and_keeps_alpha(assert_command_succeeds):
    image = make_image((64, 64, 4))
    mm.imwrite("rgba.png", image)
    assert_command_succeeds("degrade rgba.png --degrade pepper:2.5e-1 -o x.png --seed 0")
    result = mm.imread("x.png")
    dropped = result[..., 0] == 0
    assert dropped.mean() == pytest.approx(0.25, abs=0.03)
    image[dropped, :3] = 0
    np.testing.assert_array_equal(result, image)


def test_seeded_degradation_depends_on_the_file_but_not_the_batch(assert_command_succeeds):
    assert_command_succeeds("degrade in --degrade pepper:0.5-0.875 -o all --seed 1")
    assert_command_succeeds("degrade in/b.tif --degrade pepper:0.5-0.875 -o same.tif --seed 1")
    assert_command_succeeds("degrade in/b.tif --degrade pepper:0.5-0.875 -o other.tif --seed 2")
    damaged = mm.imread("all/b.tif")
    np.testing.assert_array_equal(mm.imread("same.tif"), damaged)
    assert not np.array_equal(mm.imread("other.tif"), damaged)
    assert not np.array_equal(mm.imread("all/a.png"), damaged)


def test_train_matches_fit(assert_command_succeeds):
    colour = make_image((20, 30, 3))
    mm.imwrite("in/b.tif", colour)
    assert_command_succeeds(
        "train in --degrade pepper:0.5-0.875 -o models/x.npz --layers convex,concave,convex "
        f"--no-bias --keep-undamaged --mode nearest --optimizer diagonal --seed 3 {SMALL_NET}"
    )
    layers, pepper = ["convex", "concave", "convex"], mm.Pepper((0.5, 0.875))
    net = mm.FilterNet(layers, window=3, units=9, bias=False, keep_undamaged=True, mode="nearest")
    net.fit([make_image(), colour], degrade=pepper, steps=2, optimizer="diagonal", rng=3)
    damaged = pepper(make_image() / np.float32(255), 0)
    np.testing.assert_array_equal(mm.load("models/x.npz")(damaged), net(damaged))


@pytest.mark.parametrize(
    ("files", "count"), [("in --targets clean", 2), ("in/a.png --targets clean/b.tif", 1)]
)
def test_train_on_pairs(assert_command_succeeds, files, count):
    for name in ("clean/a.tif", "clean/b.tif"):
        mm.imwrite(name, make_image() // 2)
    assert_command_succeeds(f"train {files} -o x.npz --seed 0 {SMALL_NET}")
    net = mm.FilterNet(window=3, units=9)
    net.fit([make_image()] * count, [make_image() // 2] * count, steps=2, rng=0)
    np.testing.assert_array_equal(mm.load("x.npz")(make_image()), net(make_image()))


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ((24, 29), "in/b.tif is 28×24 grey but clean/b.tif is 29×24 grey"),
        ((24, 28, 3), "clean/b.tif is 28×24 colour"),
        ((2, 24, 28), "in/b.tif has 1 page but clean/b.tif has 2"),
    ],
)
def test_shape_mismatch_names_both_files(assert_command_fails, shape, message):
    mm.imwrite("clean/b.tif", make_image(shape))
    assert_command_fails("train in --targets clean -o x.npz", message)


def test_training_image_with_nan_is_named(assert_command_fails):
    mm.imwrite("in/b.tif", np.full((9, 9), np.nan))
    assert_command_fails("train in --degrade pepper:0.5 -o x.npz", "in/b.tif .*NaN")


def test_threads_option_sets_the_thread_count(assert_command_succeeds, monkeypatch):
    counts = []
    monkeypatch.setattr(mm, "set_num_threads", counts.append)
    assert_command_succeeds("apply net.npz in -o out --threads 3")
    assert_command_succeeds(f"train in --degrade pepper:0.5 -o x.npz --threads 5 {SMALL_NET}")
    assert counts == [3, 5]


def test_terminal_gets_progress_and_a_summary(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert main(["apply", "net.npz", "in", "-o", "out"]) == 0
    shown = capsys.readouterr().err
    assert "Filtering" in shown
    assert "Wrote 2 files: out" in shown


def test_interrupt_leaves_no_partial_file(monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    assert main(["apply", "net.npz", "in", "-o", "out"]) == 130
    assert os.listdir("out") == []


@pytest.mark.parametrize("command", ["", *(f"{name} -h" for name in COMMANDS)])
def test_help_has_an_example(capsys, command):
    assert main(command.split()) == 0
    assert re.search(r"Examples?:\n +maxmorph ", capsys.readouterr().out)


def test_module_prints_the_version_without_loading_a_codec():
    command = [sys.executable, "-X", "importtime", "-m", "maxmorph", "--version"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout == f"maxmorph {mm.__version__}\n"
    assert not re.search(r"\| +(PIL|tifffile|imagecodecs|rich)$", result.stderr, re.MULTILINE)


@pytest.mark.parametrize(
    ("operation", "function", "shape", "footprint"),
    [
        ("dilate", mm.ndimage.grey_dilation, "box:2,5", np.ones((2, 5))),
        ("erode", mm.ndimage.grey_erosion, "line:7,-30", mm.line(7, -30)),
        ("open", mm.ndimage.grey_opening, "disk:2.5", mm.disk(2.5)),
        ("close", mm.ndimage.grey_closing, "diamond:2", mm.diamond(2)),
        ("gradient", mm.ndimage.morphological_gradient, "square:4", np.ones((4, 4))),
        ("white-tophat", mm.ndimage.white_tophat, "drawn.png", np.tri(3)),
        ("black-tophat", mm.ndimage.black_tophat, "disk:3", mm.disk(3)),
        (
            "smooth",
            lambda image, **k: mm.ndimage.grey_closing(mm.ndimage.grey_opening(image, **k), **k),
            "disk:1",
            mm.disk(1),
        ),
    ],
)
def test_morph_filters_each_channel(assert_command_succeeds, operation, function, shape, footprint):
    colour = make_image((24, 28, 3), np.uint16)
    mm.imwrite("colour.tif", colour)
    mm.imwrite("drawn.png", 255 * np.tri(3, dtype=np.uint8))
    assert_command_succeeds(
        f"morph {operation} colour.tif --footprint {shape} --mode wrap -o out.tif"
    )
    expected = [function(colour[..., i], footprint=footprint, mode="wrap") for i in range(3)]
    np.testing.assert_array_equal(mm.imread("out.tif"), np.dstack(expected), strict=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("thin in", "not one of 'dilate'"),
        ("open in --footprint star:3", "expected an image file or one of disk:RADIUS"),
        ("open in --footprint line:3", "expected line:LENGTH,ANGLE"),
        ("open in --min-size 3", "only for remove-small"),
        ("open in --footprint disk:-1", "radius must be"),
        ("open in --footprint square:2.5", "a side must be an integer"),
        ("open in --footprint net.npz", "net.npz"),
        ("open in --mode edge", "--mode"),
    ],
)
def test_morph_rejects_invalid_arguments(assert_command_fails, arguments, message):
    assert_command_fails(f"morph {arguments} -o out", message)


def test_info_reports_the_machine_and_checks_its_kernels(emulated_cupy, capsys):
    assert main(["info", "--json", "--threads", "1"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["threads"], facts["gpu"]) == (1, "Shim")
    assert facts["instruction_set"] == mm.instruction_set()
    assert {check["device"] for check in facts["checks"]} == {"cpu", "cuda:0"}


def test_info_reports_a_failing_kernel_and_why_cuda_is_unavailable(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "maxmorph._cuda", None)
    monkeypatch.setattr(mm.ndimage, "minimum_filter", mm.ndimage.maximum_filter)
    assert main(["info"]) == 1
    printed = capsys.readouterr().out
    assert "built without CUDA" in printed
    assert printed.count("FAILED") == 1


@pytest.mark.parametrize(
    "damage", ["salt:0.2", "salt-and-pepper:0.1-0.3", "impulse:0.2", "text:9-12"]
)
def test_each_degradation_has_a_name(assert_command_succeeds, damage):
    assert_command_succeeds(f"degrade in/a.png --degrade {damage} -o x.png")
    assert 0 < (mm.imread("x.png") != make_image()).mean() < 0.5


@pytest.mark.slow
def test_fine_tuning_with_a_checkpoint(assert_command_succeeds, assert_command_fails):
    command = "train in --from text --degrade text:10 --steps 2 --validation 0.5 --loss absolute"
    assert_command_succeeds(f"{command} --checkpoint state.npz -o x.npz")
    assert_command_succeeds(f"{command} --checkpoint state.npz -o y.npz")
    assert repr(mm.load("x.npz")) == repr(mm.load("text").extract_variant(1))
    np.testing.assert_array_equal(*(mm.load(n).layers[0].weights for n in ("x.npz", "y.npz")))
    assert_command_fails(f"{command} --window 3 -o z.npz", "window cannot be set")
    assert_command_fails(f"{command} --checkpoint z.npz -o z.npz", "another file")
    assert_command_fails(f"{command} --checkpoint net.npz -o z.npz", "not a checkpoint")


def test_apply_takes_a_mask(assert_command_succeeds, assert_command_fails):
    mask = make_image() > 200
    mm.imwrite("mask.png", mask)
    assert_command_succeeds("apply pepper in/a.png --missing mask.png -o x.png")
    np.testing.assert_array_equal(mm.imread("x.png"), mm.load("pepper")(make_image(), missing=mask))
    assert_command_fails(
        "apply pepper in/a.png --missing mask.png -o mask.png --overwrite", "mask.png"
    )
    mm.imwrite("mask.jpg", 255 * mask.astype(np.uint8))
    mm.imwrite("layer.png", np.dstack([make_image()] * 4))
    mm.imwrite("white.png", make_image() >= 0)
    for name, cause in {
        "mask.jpg": "lossy",
        "layer.png": "transparent",
        "white.png": "every",
    }.items():
        assert_command_fails(f"apply pepper in/a.png --missing {name} -o y.png", f"{name}.*{cause}")


def test_each_page_has_its_own_mask(assert_command_succeeds):
    mm.imwrite("pages.tif", [make_image()] * 2)
    mm.imwrite("masks.tif", [make_image() > 200, make_image() > 255])
    assert_command_succeeds("apply pepper pages.tif --missing masks.tif -o x.tif")
    assert [(page == make_image()).all() for page in mm.imread("x.tif")] == [False, True]


def test_resume_skips_existing_outputs(assert_command_succeeds, assert_command_fails):
    assert_command_succeeds("apply net.npz in/a.png -o out")
    Path("out/a.png").write_bytes(b"kept")
    assert_command_fails("apply net.npz in -o out", "or --resume")
    assert_command_fails("apply net.npz in -o out --resume --overwrite", "not both")
    assert_command_fails("apply net.npz in -o in --resume", "also an input")
    for _ in range(2):
        assert main(["apply", "net.npz", "in", "-o", "out", "--resume"]) == 0
    assert Path("out/a.png").read_bytes() == b"kept"
    np.testing.assert_array_equal(mm.imread("out/b.tif"), mm.load("net.npz")(make_image()))


def test_batch_writes_files_concurrently(assert_command_succeeds, monkeypatch):
    both_writing = threading.Barrier(2, timeout=20)
    monkeypatch.setattr(os, "fsync", lambda descriptor: both_writing.wait())
    assert_command_succeeds("apply net.npz in -o out --threads 2")
    assert len(list(Path("out").iterdir())) == 2


@pytest.mark.parametrize(
    "command", ["apply net.npz", "morph close", "degrade --degrade salt:0.3 --seed 0"]
)
def test_gpu_batch_matches_cpu(
    assert_command_succeeds, assert_command_fails, emulated_cupy, command
):
    assert_command_succeeds(f"{command} in/a.png -o cpu.png")
    assert_command_succeeds(f"{command} in/a.png -o gpu.png --device cuda")
    np.testing.assert_array_equal(mm.imread("gpu.png"), mm.imread("cpu.png"))
    assert_command_fails(f"{command} in -o out --device tpu", "device must be")


def test_train_prints_json(capsys):
    assert main(f"train in --degrade pepper:0.5 {SMALL_NET} -o x.npz --json".split()) == 0
    figures = json.loads(capsys.readouterr().out)
    curve = mm.load("x.npz").curve
    assert (figures["images"], figures["steps"], [step for step, _ in curve]) == (2, 2, [1, 2])
    assert figures["mean_squared_error"] == pytest.approx(np.mean([error for _, error in curve]))


@pytest.mark.parametrize("suffix", ["tif", "png", "bmp"])
def test_bilevel_depth_is_preserved(assert_command_succeeds, suffix):
    bits = make_image() > 60
    Image.fromarray(bits).save(
        f"a.{suffix}", dpi=(300, 300), compression="group4" if suffix == "tif" else 0
    )
    assert_command_succeeds(f"morph erode a.{suffix} -o b.{suffix}")
    with Image.open(f"b.{suffix}") as result:
        assert (result.mode, round(result.info["dpi"][0])) == ("1", 300)
        np.testing.assert_array_equal(result, mm.ndimage.minimum_filter(bits, 3))
    assert_command_succeeds(f"degrade a.{suffix} --degrade impulse:0.5 -o c.{suffix}")
    assert len(np.unique(mm.imread(f"c.{suffix}"))) > 2


def test_hyperstack_keeps_its_axes_and_units(assert_command_succeeds):
    stack, metadata = (
        make_image((3, 2, 9, 8), np.uint16),
        {"axes": "ZCYX", "unit": "um", "spacing": 2},
    )
    tifffile.imwrite("a.tif", stack, imagej=True, resolution=(4, 5), metadata=metadata | {"max": 9})
    assert_command_succeeds("morph dilate a.tif --footprint square:1 -o b.tif")
    with tifffile.TiffFile("b.tif") as result:
        np.testing.assert_array_equal(result.asarray(), stack)
        assert (result.series[0].axes, result.pages[0].resolution) == ("ZCYX", (4, 5))
        assert (result.imagej_metadata["unit"], result.imagej_metadata["max"]) == ("um", 9)


def test_grey_palette_round_trips_through_gif(assert_command_succeeds):
    Image.fromarray(make_image() // 128 * 200).save("a.gif")
    assert_command_succeeds("morph dilate a.gif --footprint square:1 -o b.gif")
    np.testing.assert_array_equal(mm.imread("b.gif"), mm.imread("a.gif"))


def test_footprints_and_unreadable_images_are_refused_by_name(assert_command_fails):
    for shape in "disk:1e9", "square:100000", "line:1e9,30":
        assert_command_fails(f"morph close in --footprint {shape} -o out", "must span at most")
    assert_command_fails(
        "morph close in/b.tif --footprint in/a.png -o in/a.png --overwrite", "also an input"
    )
    Path("new").mkdir()
    Path("new/a.heic").touch()
    assert_command_fails("apply net.npz new -o out", "a.heic")


def test_palette_labels_are_predicted_as_colours(assert_command_succeeds):
    labels = Image.fromarray(make_image() // 100)
    labels.putpalette([0, 0, 0, 255, 0, 0, 0, 9, 255])
    labels.save("labels.png")
    assert_command_succeeds(
        "learn in/a.png labels.png --features raw --window 1 --learner tree -o op.npz"
    )
    assert_command_succeeds("apply op.npz in/a.png -o found.png")
    np.testing.assert_array_equal(mm.imread("found.png"), labels.convert("RGB"))
