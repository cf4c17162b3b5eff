"""The labelling tasks on which the default operator is scored."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage

import maxmorph as mm
from bench.support import datasets

SCRIBBLE_SETS = (1, 2, 3)
BLANK_PAPER_YEARS = {2010: 2014, 2016: 2010}  # test year: training year
_CROP_SIZE = 256


class Task(NamedTuple):
    fit_arguments: tuple[Any, ...]
    compute_score: Callable[[Callable[[Any], Any]], float]  # of a function that labels an image
    fit_options: dict[str, Any] | None = None


def _make_scorer(metric, inputs, targets, masks=None, **options):
    def compute_score(predict):
        return float(np.mean(metric([predict(x) for x in inputs], targets, masks, **options)))

    return compute_score


def _load_public_task(name):
    metric = mm.metrics.error if name in ("CharS", "TexRev") else mm.metrics.f1
    scorer = _make_scorer(metric, *datasets.read_test_pairs(name), per_image=name == "DIBCO")
    return Task(datasets.read_training_pairs(name), scorer)


def _load_stamps_task():
    def read_split(split):
        inputs, originals, _ = datasets.read_pairs(f"stamps/{split}")
        pairs = zip(inputs, originals, strict=True)
        return inputs, [np.abs(x.astype(int) - y).max(-1) > 10 for x, y in pairs]

    return Task(read_split("train"), _make_scorer(mm.metrics.f1, *read_split("test")))


def _load_nuclei_task(index):
    image, instances, scribbles = (
        mm.imread(datasets.DATA_DIRECTORY / "microscopy" / f"nuclei_{name}")
        for name in ("img2d.tif", "mask2d.tif", f"scribbles{index}.png")
    )

    def compute_score(predict):
        return mm.metrics.f1(predict(image) == 2, instances > 0)

    return Task((image, scribbles), compute_score, {"ignore_label": 0})


def _read_pages(year):
    inputs, targets, _ = datasets.read_pairs(f"dibco/{year}")
    return [(x, np.atleast_3d(y)[..., 0] == 0) for x, y in zip(inputs, targets, strict=True)]


def crop_densest_text(page, ink):
    """Return the square of the page, and of its ink mask, that holds the most ink."""
    half = _CROP_SIZE // 2
    density = ndimage.uniform_filter(ink.astype(np.float32), _CROP_SIZE)[half:-half, half:-half]
    top, left = np.unravel_index(density.argmax(), density.shape)
    crop = np.s_[top : top + _CROP_SIZE, left : left + _CROP_SIZE]
    return page[crop], ink[crop]


def crop_blank_paper(year, size=128):
    """Return every square of a grid over the year's pages that holds no ink."""
    return [
        page[top : top + size, left : left + size]
        for page, ink in _read_pages(year)
        for top in range(0, len(ink) - size, size)
        for left in range(0, ink.shape[1] - size, size)
        if not ink[top : top + size, left : left + size].any()
    ]


def _load_blank_paper_task(training_year, test_year):
    crops = [crop_densest_text(*pair) for pair in _read_pages(training_year)[:4]]
    blank_crops = crop_blank_paper(test_year)

    def compute_score(predict):
        return float(np.mean([predict(crop).mean() for crop in blank_crops]))

    return Task(tuple(zip(*crops, strict=True)), compute_score)


TASK_LOADERS: dict[str, Callable[[], Task]] = {
    **{x: functools.partial(_load_public_task, x) for x in ("CharS", "TexRev", "STARE", "DIBCO")},
    "stamps": _load_stamps_task,
    **{f"nuclei {i}": functools.partial(_load_nuclei_task, i) for i in SCRIBBLE_SETS},
    **{
        f"blank paper {test_year}": functools.partial(_load_blank_paper_task, year, test_year)
        for test_year, year in BLANK_PAPER_YEARS.items()
    },
}
