"""The scripts in examples/ do what they say. The demo's and CuPy's tests are with their topics."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import skimage.data
import zarr

import maxmorph as mm

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_video(tmp_path, monkeypatch):
    source, destination = str(tmp_path / "in.avi"), str(tmp_path / "out.avi")
    scene = skimage.data.coffee()
    frames = [mm.Pepper(0.2)(scene[:48, left : left + 64], rng=0) for left in (0, 50, 100)]
    writer = cv2.VideoWriter(source, cv2.VideoWriter.fourcc(*"FFV1"), 25, (64, 48))
    for frame in frames:
        writer.write(frame)
    writer.release()

    monkeypatch.setattr(sys, "argv", ["video.py", source, destination])
    runpy.run_path(str(EXAMPLES / "video.py"))
    reader = cv2.VideoCapture(destination)
    for frame in frames:
        np.testing.assert_array_equal(reader.read()[1], mm.load("pepper")(frame))
    assert not reader.read()[0]


@pytest.mark.slow
def test_pytorch_model(capsys):
    runpy.run_path(str(EXAMPLES / "pytorch_model.py"))
    before, after = map(float, re.findall(r"([\d.]+) dB", capsys.readouterr().out))
    assert after > before + 2


@pytest.mark.slow
def test_large_zarr(tmp_path, photo):
    damaged, paths = mm.Pepper(0.5)(photo, rng=0), [tmp_path / "in.zarr", tmp_path / "out.zarr"]
    zarr.create_array(paths[0], data=damaged, chunks=(128, 192))  # the last are thinner than a halo
    subprocess.run([sys.executable, EXAMPLES / "large_zarr.py", *paths], check=True, timeout=200)
    restored = zarr.open_array(paths[1])
    assert (restored.chunks, restored.dtype) == ((128, 192), np.uint8)
    assert np.abs(restored[...] - mm.load("pepper")(damaged).astype(int)).max() <= 1
