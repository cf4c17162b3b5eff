"""Batches beside their codecs and their filter alone, and the memory of a long stack."""

import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import tifffile

import maxmorph as mm
from bench.support.resident_memory import needs_proc
from bench.support.timing import time_call
from maxmorph.cli import main

ROUND_COUNT = 3
FILE_COUNT = 100


@pytest.mark.parametrize(
    ("command", "suffix"),
    [("apply pepper", "png"), ("morph close", "png"), ("morph close", "tif")],
)
def test_batch(command, suffix, photo, tmp_path, add_report_line):
    if command == "apply pepper":
        filter_image = mm.load("pepper")
        images = [mm.Pepper(0.5)(np.maximum(photo, 1), seed) for seed in range(FILE_COUNT)]
    else:
        filter_image = partial(mm.ndimage.grey_closing, footprint=mm.disk(5))
        command += " --footprint disk:5"
        images = [np.roll(photo, shift) for shift in range(FILE_COUNT)]
    inputs, outputs = tmp_path / "in", tmp_path / "out"
    inputs.mkdir()
    for index, image in enumerate(images):
        mm.imwrite(inputs / f"{index}.{suffix}", image)
    results = list(map(filter_image, images))

    def run_command():
        assert main([*command.split(), str(inputs), "-o", str(outputs), "--overwrite"]) == 0

    def decode_and_encode(index):
        mm.imread(inputs / f"{index}.{suffix}")
        mm.imwrite(outputs / f"{index}.{suffix}", results[index])

    # As many workers as the command has.
    with ThreadPoolExecutor(2 * mm.get_num_threads() + 1) as executor:
        calls = [
            run_command,
            lambda: list(executor.map(decode_and_encode, range(FILE_COUNT))),
            lambda: list(map(filter_image, images)),
        ]
        rounds = [[time_call(call)[0] for call in calls] for _ in range(ROUND_COUNT)]
    total, codecs, filtering = map(statistics.median, zip(*rounds, strict=True))
    add_report_line(
        f"{command}, {FILE_COUNT} {suffix} files: {total:.3f} s; codecs {codecs:.3f} s, "
        f"filter {filtering:.3f} s; {total / (codecs + filtering):.2f}× their sum"
    )


REPORT_PEAK_MEMORY = """
import sys
from pathlib import Path
from maxmorph.cli import main
assert main(sys.argv[1:]) == 0
print(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
"""


@needs_proc
def test_long_stack(photo, tmp_path, add_report_line):
    source, output = tmp_path / "in.ome.tif", tmp_path / "out.ome.tif"
    plane, depth = np.tile(photo * np.uint16(16), (4, 4)), 512
    try:
        tifffile.imwrite(
            source,
            (plane + np.uint16(z) for z in range(depth)),
            shape=(depth, *plane.shape),
            dtype=plane.dtype,
            bigtiff=True,
            metadata={"axes": "ZYX"},
        )
        for footprint, z_offset in ("disk:2", 0), ("ball:2", 2):
            arguments = "morph", "dilate", source, "--footprint", footprint, "-o", output
            command = [sys.executable, "-c", REPORT_PEAK_MEMORY, *arguments]
            seconds, kilobytes = time_call(partial(subprocess.check_output, command))
            add_report_line(
                f"morph dilate {footprint}, {source.stat().st_size / 1e9:.1f} GB stack: "
                f"{int(kilobytes) / 1024:.0f} MB resident, {seconds:.1f} s"
            )
            block = (
                plane + np.arange(300 - z_offset, 301 + z_offset, dtype=np.uint16)[:, None, None]
            )
            element = mm.ball(2) if z_offset else mm.disk(2)[None]
            expected = mm.ndimage.grey_dilation(block, footprint=element)[z_offset]
            np.testing.assert_array_equal(tifffile.imread(output, key=300), expected)
            output.unlink()
    finally:
        for path in source, output:
            path.unlink(missing_ok=True)
