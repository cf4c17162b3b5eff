"""The public image sets, which are no part of the project."""

import functools
import os
from pathlib import Path

import skimage.color

import maxmorph as mm

DATA_DIRECTORY = Path(
    os.environ.get("MAXMORPH_DATA", Path(__file__).parents[3] / "shared" / "data")
)
# Results and checkpoints of the long benchmarks.
RESULTS_DIRECTORY = Path(__file__).parents[2] / "build" / "bench"


def read_images(name):
    if not (DATA_DIRECTORY / name).is_dir():
        raise FileNotFoundError(f"{DATA_DIRECTORY / name} is absent; set MAXMORPH_DATA")
    return [mm.imread(path) for path in sorted((DATA_DIRECTORY / name).iterdir())]


@functools.cache
def read_grey_images(name):
    return [
        (255 * skimage.color.rgb2gray(x)).round().astype("uint8") if x.ndim == 3 else x
        for x in read_images(name)
    ]


def make_paper_texts():
    """A font with Arial's metrics, spaced so that TV inpainting scores as in the paper."""
    spacings = {10: 0.9, 24: 1.1, 32: 1.03}
    return {size: mm.Text("LiberationSans-Regular.ttf", size, s) for size, s in spacings.items()}


_PAIRED = {
    "CharS": (["chars/train"], "chars/test"),
    "TexRev": (["texrev/train"], "texrev/test"),
    "STARE": (["stare/train"], "stare/test"),
    "DIBCO": ([f"dibco/{year}" for year in (2009, 2010, 2011, 2013, 2014)], "dibco/2016"),
}
PAIRED = list(_PAIRED)


def read_pairs(*directories):
    """Return the inputs, the targets, and the masks or None."""
    kinds = ["input", "target"] + ["mask"] * (DATA_DIRECTORY / directories[0] / "mask").is_dir()
    lists = [
        [x for directory in directories for x in read_images(f"{directory}/{kind}")]
        for kind in kinds
    ]
    return (*lists, None)[:3]


def read_training_pairs(name):
    return read_pairs(*_PAIRED[name][0])


def read_test_pairs(name):
    """Binary pages are scored on their foreground pixels."""
    inputs, targets, masks = read_pairs(_PAIRED[name][1])
    return inputs, targets, inputs if name in ("CharS", "TexRev") else masks
