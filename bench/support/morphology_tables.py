"""Inputs, timings and table rows for the benchmarks of local morphology."""

import statistics

import numpy as np

from bench.support import timing

BASELINES = ["OpenCV", "DIPlib", "SciPy", "scikit-image"]


def make_photo_array(photo, shape, dtype):
    """The photo, repeated, with noise in the bits that it lacks."""
    tiled = np.pad(photo, [(0, max(n - 512, 0)) for n in shape[-2:]], "symmetric")
    values = tiled[: shape[-2], : shape[-1]] + np.random.default_rng(0).random(shape, np.float32)
    return (values * (255 if dtype == "uint16" else 0.999)).astype(dtype)


def measure_calls(image, calls, margin):
    """Check that all agree away from the border, and return their median seconds."""
    expected, interior = calls["maxmorph"](), (slice(margin, -margin),) * image.ndim

    def check_result(library, result):
        assert library == "copy" or np.array_equal(np.asarray(result)[interior], expected[interior])

    baselines = {baseline: calls[baseline] for baseline in BASELINES if baseline in calls}
    return timing.measure_medians(
        {"maxmorph": calls["maxmorph"], "copy": image.copy}, baselines, check_result
    )


def compute_speedup(times):
    return min(times[baseline] for baseline in BASELINES if baseline in times) / times["maxmorph"]


def format_header(title):
    return f"{title:38}" + "".join(
        f"{name:>13}" for name in ["copy", "maxmorph", *BASELINES, "ratio"]
    )


def format_row(name, times):
    cells = (
        f"{1000 * times[key]:13.4f}" if key in times else f"{'-':>13}"
        for key in ["copy", "maxmorph", *BASELINES]
    )
    return f"{name:38}{''.join(cells)}{compute_speedup(times):12.2f}×"


def format_summary(title, ratios):
    worst = min(ratios, key=ratios.get)
    return (
        f"{title}, against the fastest baseline in {len(ratios)} cells: geometric mean "
        f"{statistics.geometric_mean(ratios.values()):.2f}×, worst {ratios[worst]:.2f}× at {worst}"
    )
