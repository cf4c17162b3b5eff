"""Directory trees, the closing summary, `--resume` and explicit pairing."""

import json
from pathlib import Path

import numpy as np
import pytest

import maxmorph as mm
from maxmorph._utils.atomic_write import open_atomic
from maxmorph.cli import main


def write_images(*names):
    """Each image has its own constant value, which is its index."""
    for index, name in enumerate(names):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        mm.imwrite(name, np.full((4, 5), index + 1, np.uint8))


def list_files(directory):
    return sorted(str(x.relative_to(directory)) for x in Path(directory).rglob("*") if x.is_file())


def test_recursive_mirrors_the_tree_and_excludes_the_output(capsys):
    write_images("in/a.png", "in/x/a.png", "in/x/y/a.tif")
    Path("in/cycle").symlink_to(".")
    for _ in range(2):
        assert main(["morph", "open", "in", "--recursive", "-o", "in/out", "--overwrite"]) == 0
        assert "skipped 1: 1 link to a directory" in capsys.readouterr().err
    assert list_files("in/out") == ["a.png", "x/a.png", "x/y/a.tif"]
    assert mm.imread("in/out/x/a.png").max() == 2


def test_summary_counts_skipped_entries_on_a_pipe(capsys):
    write_images("in/a.png", "in/b.png", "in/.hidden.png", "in/x/a.png", "out/a.png")
    for name in "notes.txt", "Thumbs.db":
        Path("in", name).touch()
    assert main(["morph", "open", "in", "-o", "out", "--resume"]) == 0
    assert capsys.readouterr().err == (
        "maxmorph: Wrote 1 file: out/b.png; skipped 5: 1 input with an existing output, 1 hidden "
        "entry, 2 files without an image suffix, 1 subdirectory (see --recursive)\n"
    )


def test_resume_removes_stale_temporary_files_but_not_live_ones():
    write_images("in/a.png", "out/b.png")
    Path("out/.maxmorph-0123456789abcdef.tmp").touch()
    with open_atomic("out/live.png"):
        assert main(["morph", "open", "in", "-o", "out", "--resume"]) == 0
    assert list_files("out") == ["a.png", "b.png", "live.png"]


def test_corrupt_page_in_a_stack_keeps_the_previous_output(assert_command_fails, rng):
    mm.imwrite("in.tif", rng.integers(0, 255, (3, 40, 40), np.uint8))
    content = Path("in.tif").read_bytes()
    Path("in.tif").write_bytes(content[:-500] + bytes(500))
    Path("out.tif").write_bytes(b"previous")
    assert_command_fails(
        "morph open in.tif -o out.tif --overwrite", "^maxmorph: in.tif: cannot be read"
    )


@pytest.mark.parametrize(
    ("inputs", "targets", "arguments"),
    [
        ("d/p1.png d/p2.png", "d/p1_2.png d/p2_2.png", "d d --target-suffix _2"),
        ("i/a_1.png i/b_1.png", "t/a_9.tif t/b_9.tif", "i t --input-suffix _1 --target-suffix _9"),
        ("i/x/a.png i/y/a.png", "t/x/a_gt.png t/y/a_gt.png", "i t --recursive"),
    ],
)
def test_pairing_options(capsys, save_mean_filter, inputs, targets, arguments):
    write_images(*inputs.split())
    write_images(*targets.split())
    save_mean_filter("identity.npz", 1)
    assert main(f"eval identity.npz {arguments} --json".split()) == 0
    scores = json.loads(capsys.readouterr().out)["images"]
    assert [(x["file"], x["psnr"]) for x in scores] == [(name, None) for name in inputs.split()]


def test_explicit_suffix_disables_the_inferred_conventions(assert_command_fails):
    write_images("i/a.png", "t/a_gt.png")
    assert_command_fails("eval pepper i t --target-suffix _mask", "i/a.png: no partner")
