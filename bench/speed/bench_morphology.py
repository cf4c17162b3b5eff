"""Dilation through the public call, against OpenCV, DIPlib and SciPy, with the same threads."""

import itertools

import numpy as np
import scipy.ndimage as ndi

import maxmorph as mm
from bench.baselines.morphology import make_diplib_call, make_opencv_call
from bench.support.morphology_tables import (
    compute_speedup,
    format_header,
    format_row,
    format_summary,
    make_photo_array,
    measure_calls,
)

SHAPES = [(256, 256), (777, 1033), (2048, 2048)]
MAX_SCIPY_PIXELS = 256**2
DTYPES = ["uint8", "uint16", "float32"]
FOOTPRINTS = {
    **{f"square {side}": np.ones((side, side), bool) for side in (3, 7, 15, 51)},
    **{f"disk {radius}": mm.disk(radius) for radius in (2, 5, 12, 25)},
    "line 31 at 30°": mm.line(31, 30),
    "random 9×9": np.random.default_rng(0).random((9, 9)) < 0.5,
}


def make_flat_calls(image, footprint, operation="dilation"):
    name, axes = "grey_" + operation, range(image.ndim)
    calls = {
        "maxmorph": lambda: getattr(mm.ndimage, name)(image, footprint=footprint),
        "DIPlib": make_diplib_call(name, image, footprint, axes),
        "SciPy": lambda: getattr(ndi, name)(image, footprint=footprint),
    }
    # SciPy takes seconds on larger images, and is never the fastest on smaller ones.
    if image.size > MAX_SCIPY_PIXELS:
        del calls["SciPy"]
    return calls | (
        {"OpenCV": make_opencv_call(name, image, footprint, axes)} if image.ndim == 2 else {}
    )


def test_flat_dilation(add_report_line, photo):
    add_report_line(format_header("dilation, ms"))
    ratios = {}
    for shape, dtype, name in itertools.product(SHAPES, DTYPES, FOOTPRINTS):
        image, footprint = make_photo_array(photo, shape, dtype), FOOTPRINTS[name]
        calls = make_flat_calls(image, footprint)
        times = measure_calls(image, calls, max(footprint.shape))
        cell = f"{shape[0]}×{shape[1]} {dtype} {name}"
        ratios[cell] = compute_speedup(times)
        add_report_line(format_row(cell, times))
    add_report_line(format_summary("Flat dilation", ratios))


def test_opening(add_report_line, photo):
    add_report_line(format_header("opening, ms"))
    for dtype, name in itertools.product(["uint8", "float32"], ["square 3", "disk 5"]):
        image = make_photo_array(photo, (2048, 2048), dtype)
        times = measure_calls(image, make_flat_calls(image, FOOTPRINTS[name], "opening"), 11)
        add_report_line(format_row(f"2048×2048 {dtype} {name}", times))


def test_heights(add_report_line, photo):
    image = make_photo_array(photo, (2048, 2048), "float32")
    heights = -np.random.default_rng(0).random((7, 7), np.float32)
    calls = {
        "maxmorph": lambda: mm.ndimage.grey_dilation(image, structure=heights),
        "DIPlib": make_diplib_call("grey_dilation", image, heights, (0, 1)),
        "SciPy": lambda: ndi.grey_dilation(image, structure=heights),
    }
    add_report_line(format_header("non-flat 7×7, ms"))
    add_report_line(format_row("2048×2048 float32", measure_calls(image, calls, 7)))


def test_ball(add_report_line, photo):
    add_report_line(format_header("ball 5, ms"))
    for dtype in "uint8", "float32":
        volume = make_photo_array(photo, (256, 256, 256), dtype)
        add_report_line(
            format_row(
                f"256×256×256 {dtype}",
                measure_calls(volume, make_flat_calls(volume, mm.ball(5)), 5),
            )
        )
