"""`learn`, `eval`, and `apply` with an operator."""

import json
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

import maxmorph as mm
from maxmorph.cli import main
from maxmorph.cli.file_matching import match_files
from maxmorph.cli.jobs import list_images

TREE = "--features raw --window 1 --learner tree"


def make_scan(seed):
    return np.random.default_rng(seed).choice(
        np.uint8([20, 90, 200, 250]), (20, 24), p=[0.1, 0.1, 0.4, 0.4]
    )


def binarize(image):
    return (image > 128) * np.uint8(255)


ANTIALIASED_DISK = (
    255 * np.pad(mm.disk(15), [(5, 4), (9, 8)]).reshape(20, 2, 24, 2).mean((1, 3))
).astype("u1")


def write_image(name, image):
    Path(name).parent.mkdir(exist_ok=True)
    mm.imwrite(name, image)


@pytest.fixture(autouse=True)
def use_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for i in 1, 2, 10:
        write_image(f"in/p{i}.png", make_scan(i))
        write_image(f"gt/p{i}_gt.bmp", binarize(make_scan(i)))
    mm.WOperator(1, "raw", "tree").fit(make_scan(0), make_scan(0) > 128).save("bools.npz")


def run_eval(capsys, arguments):
    assert main(f"eval {arguments} --json".split()) == 0
    return json.loads(capsys.readouterr().out)


def test_learn_apply_and_eval(assert_command_succeeds, capsys):
    assert_command_succeeds(f"learn in gt -o op.npz {TREE}")
    Image.fromarray(np.dstack([make_scan(5)] * 3 + [make_scan(6)])).save("new.tif", dpi=(300, 300))
    assert_command_succeeds("apply op.npz new.tif -o out.tif")
    result = mm.imread("out.tif", stored=True)
    np.testing.assert_array_equal(result.samples, binarize(make_scan(5)))
    assert result.metadata.resolution == (300, 300)

    wrong = binarize(make_scan(1))
    wrong[0] = 0
    write_image("gt/p1_gt.bmp", wrong)
    results = run_eval(capsys, "op.npz in gt")
    assert (results["positive"], results["images"][0]["file"]) == (0, "in/p1.png")
    assert [image["f1"] < 1 for image in results["images"]] == [True, False, False]
    assert results["pooled"]["error"] == pytest.approx(
        np.sum(make_scan(1)[0] > 128) / 3 / wrong.size
    )
    assert results["pooled"]["precision"] == 1 > results["pooled"]["recall"]
    assert run_eval(capsys, "bools.npz in gt --positive 255")["pooled"]["recall"] == 1
    assert main(["eval", "op.npz", "in", "gt"]) == 0
    assert f"{results['mean']['f1']:.4f}  mean" in capsys.readouterr().out


def test_learn_prints_the_summary_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert main(["learn", "in", "gt", "-o", "op.npz", "--samples", "300", "--seed", "0"]) == 0
    assert "selected" in capsys.readouterr().err
    assert mm.metrics.error(mm.load("op.npz")(make_scan(7)), binarize(make_scan(7))) < 0.02


def test_drive_dataset_layout_is_paired(assert_command_succeeds, capsys):
    field = np.zeros((20, 24), np.uint8)
    field[3:-3, 3:-3] = 255
    for i in 21, 22:
        write_image(
            f"images/{i}_training.tif",
            np.dstack([make_scan(i + 9), make_scan(i), make_scan(i + 5)]),
        )
        write_image(f"1st_manual/{i}_manual1.gif", ~binarize(make_scan(i)) & field)
        write_image(f"mask/{i}_training_mask.gif", field)
    assert_command_succeeds(f"learn images 1st_manual --masks mask -o op.npz {TREE}")
    assert run_eval(capsys, "op.npz images 1st_manual --masks mask")["pooled"]["f1"] == 1
    assert run_eval(capsys, "op.npz images 1st_manual")["pooled"]["f1"] < 0.8
    assert_command_succeeds("apply op.npz images/22_training.tif --masks mask -o out.png")
    np.testing.assert_array_equal(mm.imread("out.png"), ~binarize(make_scan(22)) & field)


def test_labels_of_a_jpeg_are_written_as_png(assert_command_succeeds):
    write_image("photos/a.jpg", make_scan(1))
    assert_command_succeeds("apply bools.npz photos -o out")
    assert set(np.unique(mm.imread("out/a.png"))) == {0, 255}


def test_eval_of_a_network(capsys, photo):
    write_image("clean.png", photo[:50, :60])
    write_image("damaged.png", damaged := mm.Pepper(0.5)(photo[:50, :60], rng=0))
    expected = mm.metrics.psnr(mm.load("pepper")(damaged), photo[:50, :60])
    assert run_eval(capsys, "pepper damaged.png clean.png")["mean"] == {
        "psnr": expected,
        "input_psnr": mm.metrics.psnr(damaged, photo[:50, :60]),
    }
    assert run_eval(capsys, "pepper clean.png clean.png")["mean"] == {
        "psnr": None,
        "input_psnr": None,
    }


@pytest.mark.parametrize(
    ("files", "command", "message"),
    [
        ({"gt/p1_skeleton.png": make_scan(1)}, "", "p1_gt.bmp, gt/p1_skeleton.png: .* one name"),
        ({"in/p3.png": make_scan(1)}, "", "in/p3.png: no partner"),
        (
            {"gt/p2_gt.bmp": make_scan(1)[1:]},
            "",
            "in/p2.png is 24×20 grey but gt/p2_gt.bmp is 24×19",
        ),
        ({"t.jpg": binarize(make_scan(1))}, "learn in/p1.png t.jpg -o x.npz", "t.jpg.*JPEG"),
        ({"t.jpg": binarize(make_scan(1))}, "eval bools.npz in/p1.png t.jpg", "t.jpg.*JPEG"),
        ({"t.png": 0 * make_scan(1)}, "learn in/p1.png t.png -o x.npz", "t.png.*two classes"),
        ({"t.png": ANTIALIASED_DISK}, "learn in/p1.png t.png -o x.npz", "t.png.*resizing"),
        (
            {"t.png": binarize(make_scan(1)) | np.eye(20, 24, dtype="u1")},
            "eval bools.npz in/p1.png t.png",
            r"t.png .*\[0, 1, 255\]",
        ),
        (
            {"m.png": 0 * make_scan(1)},
            "eval bools.npz in gt --masks m.png",
            "m.png: it is all black",
        ),
        ({"m.png": ANTIALIASED_DISK}, "eval bools.npz in gt --masks m.png", "m.png.*resizing"),
        ({}, "learn in in -o x.npz", "its own target"),
        ({}, "learn in gt -o bools.npz", "already exists"),
        ({}, "learn in gt --features hog -o x.npz", "features must be one of"),
        ({}, "learn in gt -o x.npz --device cuda", "only on the CPU"),
        ({}, "apply bools.npz in/p1.png -o x.jpg", "lossy"),
        ({}, "apply bools.npz in -o out --missing gt", "takes --masks"),
        ({}, "eval bools.npz in gt --positive 3", "positive must be one of"),
        ({}, "train in --from bools.npz --targets gt -o x.npz", "this is an operator"),
    ],
)
def test_invalid_operator_command_reports_one_line(assert_command_fails, files, command, message):
    for name, image in files.items():
        write_image(name, image)
    assert_command_fails(command or "learn in gt -o x.npz", message)


@pytest.mark.parametrize(
    ("inputs", "targets"),
    [
        ("p1 p10 p1_b", "p1_gt p10_gt p1_b_gt"),
        ("H01 H02", "H01_GT h02_estGT"),
        ("a_scan b_scan", "a-clean b-clean"),
        ("21_test", "21_manual1"),
        ("1 11", "1gt 11gt"),
        ("caf\u00e9 x", "cafe\u0301 x"),
    ],
)
def test_naming_conventions_are_matched(inputs, targets):
    files = [
        [Path(f"{n}/{x}.png") for x in names.split()] for n, names in enumerate([inputs, targets])
    ]
    for path in files[0] + files[1]:
        write_image(path, make_scan(0))
    assert match_files(list_images(files[0]).images, Path("1")) == files[1]


@pytest.mark.parametrize(
    ("inputs", "targets"),
    [("p1", "p10"), ("p_1 p_2", "p_1_1 p_2_1"), ("a1 b1", "a2 b2"), ("img_A1", "img_B7")],
)
def test_different_numbers_are_not_matched(inputs, targets):
    for directory, names in enumerate([inputs, targets]):
        for name in names.split():
            write_image(f"{directory}/{name}.png", make_scan(0))
    with pytest.raises(ValueError, match="no partner"):
        match_files(list_images([Path("0")]).images, Path("1"))


def test_unused_mask_is_not_matched_to_another_input(assert_command_fails):
    for name in "p1b_mask", "p2_mask":
        write_image(f"masks/{name}.png", binarize(make_scan(0)))
    assert_command_fails("apply bools.npz in/p1.png --masks masks -o x.png", "p1.png: no partner")


def test_dark_slice_uses_the_data_range_of_its_stack(assert_command_succeeds, capsys):
    stack = np.stack([make_scan(1) * np.uint16(gain) for gain in (10, 250)])
    write_image("stack.tif", stack)
    write_image("labels.tif", stack > 30_000)
    assert_command_succeeds(f"learn stack.tif labels.tif -o op.npz {TREE}")
    assert_command_succeeds("apply op.npz stack.tif -o out.tif")
    np.testing.assert_array_equal(mm.imread("out.tif"), mm.imread("labels.tif"))
    assert run_eval(capsys, "op.npz stack.tif labels.tif")["pooled"]["error"] == 0
    assert_command_succeeds("degrade stack.tif --degrade salt:0.5 -o salted.tif")
    assert mm.imread("salted.tif")[0].max() == 65535


@pytest.mark.parametrize("slice_count", [3, 4])
def test_grey_operator_labels_each_slice_of_a_short_stack(assert_command_succeeds, slice_count):
    stack = np.stack([make_scan(seed) for seed in range(slice_count)])
    tifffile.imwrite("stack.tif", stack, photometric="rgb", planarconfig="separate")
    write_image("labels.png", make_scan(1) > 128)
    assert_command_succeeds(f"learn in/p1.png labels.png -o op.npz {TREE}")
    assert_command_succeeds("apply op.npz stack.tif -o out.tif")
    expected = [mm.load("op.npz")(image) != 0 for image in stack]
    np.testing.assert_array_equal(tifffile.imread("out.tif") != 0, expected)


def test_learn_from_scribbles_within_a_time_budget(assert_command_succeeds):
    scribbles = (1 + (make_scan(1) > 128)).astype("u1")
    scribbles[::2] = 0
    write_image("scribbles.png", scribbles)
    options = "--ignore-label 0 --seconds 60 --trees 30 --features raw --window 1"
    assert_command_succeeds(f"learn in/p1.png scribbles.png -o op.npz {options}")
    np.testing.assert_array_equal(mm.load("op.npz")(make_scan(5)), 1 + (make_scan(5) > 128))
