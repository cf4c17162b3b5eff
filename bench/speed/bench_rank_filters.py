"""Medians through the public call, against OpenCV, DIPlib, SciPy and scikit-image."""

import itertools

import numpy as np
import pytest
import tifffile

import maxmorph as mm
from bench.baselines.morphology import make_rank_baselines
from bench.support.datasets import DATA_DIRECTORY
from bench.support.morphology_tables import (
    compute_speedup,
    format_header,
    format_row,
    format_summary,
    make_photo_array,
    measure_calls,
)

DTYPES = ["uint8", "uint16", "float32"]


def make_square(side, ndim=2):
    return np.ones((side,) * ndim, bool)


@pytest.fixture
def report_cells(add_report_line):
    def report(title, cells):
        """Time each (name, image, footprint)."""
        add_report_line(format_header(f"{title}, ms"))
        ratios = {}
        for name, image, footprint in cells:
            calls = make_rank_baselines(image, footprint, footprint.sum() // 2, range(image.ndim))
            calls["maxmorph"] = lambda x=image, f=footprint: mm.ndimage.median_filter(
                x, footprint=f
            )
            times = measure_calls(image, calls, max(footprint.shape) // 2)
            cell = f"{'×'.join(map(str, image.shape))} {image.dtype} {name}"
            ratios[cell] = compute_speedup(times)
            add_report_line(format_row(cell, times))
        add_report_line(format_summary(title, ratios))

    return report


def test_squares_that_opencv_has(report_cells, photo):
    def generate_cells():
        windows = [*itertools.product(DTYPES, [3, 5]), *(("uint8", x) for x in (7, 15, 51))]
        for shape, (dtype, side) in itertools.product([(120, 150), (1024, 1024)], windows):
            yield f"square {side}", make_photo_array(photo, shape, dtype), make_square(side)
        noise = np.random.default_rng(0).integers(256, size=(1024, 1024), dtype=np.uint8)
        for side in 7, 15, 51:
            yield f"square {side}, noise", noise, make_square(side)

    report_cells("OpenCV's medians", generate_cells())


def test_wide_dtypes_and_other_footprints(report_cells, photo):
    def generate_cells():
        for dtype, side in itertools.product(DTYPES[1:], [7, 15, 31]):
            yield f"square {side}", make_photo_array(photo, (200, 256), dtype), make_square(side)
        for dtype, radius in itertools.product(DTYPES[::2], [2, 7, 15]):
            yield f"disk {radius}", make_photo_array(photo, (200, 256), dtype), mm.disk(radius)
        noise = np.random.default_rng(0).random(51_200)
        yield "square 21, noise", noise.reshape(200, 256).astype(np.float32), make_square(21)
        for length in 5, 101, 1001:
            yield f"line {length}, noise", noise, make_square(length, 1)

    report_cells("Other medians", generate_cells())


def test_microscopy(report_cells):
    directory = DATA_DIRECTORY / "microscopy"
    if not directory.is_dir():
        pytest.skip(f"{directory} is absent; set MAXMORPH_DATA")
    image, volume = (tifffile.imread(directory / f"nuclei_img{n}d.tif") for n in (2, 3))
    image = np.ascontiguousarray(image[:256, :256])
    cells = [(f"square {side}", image, make_square(side)) for side in (3, 9, 25)]
    cells += [(f"cube {side}", volume, make_square(side, 3)) for side in (3, 5)]
    cells += [("disk 5", image, mm.disk(5)), ("ball 3", volume, mm.ball(3))]
    report_cells("Nuclei", cells)
