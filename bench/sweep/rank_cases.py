"""The sweep's cases for median and rank filters."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import maxmorph as mm
from bench.baselines.morphology import make_rank_baselines
from bench.sweep.case import (
    DTYPES,
    LAYOUTS,
    MODES,
    Case,
    Comparison,
    ImageSpec,
    make_agreement_check,
    sample_combinations,
)
from bench.sweep.morphology_cases import make_element
from maxmorph._utils.typing import Array

MAX_PIXELS = 4e6
# Pixels times window size, which keeps a call of SciPy or DIPlib near a tenth of a second.
MAX_READS = 1.5e7


def compare_rank_filter(
    spec: ImageSpec, is_noise: bool, footprint: Array, rank: int, mode: str
) -> Comparison:
    def shuffle_pixels(pixels: Array) -> Array:
        return np.random.default_rng(spec.seed).permuted(pixels) if is_noise else pixels

    image = spec.make_array(shuffle_pixels)
    return Comparison(
        partial(mm.ndimage.rank_filter, image, rank, None, footprint, mode=mode, axes=spec.axes),
        make_rank_baselines(image, footprint, rank, spec.axes),
        make_agreement_check(0, spec.get_interior(max(footprint.shape) // 2)),
        image,
    )


def generate_cases(rng: np.random.Generator) -> Iterator[Case]:
    def sample_cases(count: int, is_for_opencv: bool = False, **overrides) -> Iterator[Case]:
        options = {"shape": ["square"], "side": [3], "layout": LAYOUTS, "dtype": DTYPES}
        options |= {"mode": MODES, "is_noise": [False, False, True], "percentile": [50]} | overrides
        for choice in sample_combinations(rng, count, **options):
            shape, side, layout, dtype, mode, is_noise, percentile = choice.values()
            footprint = make_element(rng, shape, side, 3 if layout == "volume" else 2)
            pixel_count = int(footprint.sum())
            max_size = MAX_PIXELS / side if is_for_opencv else MAX_READS / pixel_count
            spec = ImageSpec.sample(rng, layout, dtype, max_size, side + 2)
            rank = pixel_count * percentile // 100
            statistic = "median" if percentile == 50 else f"percentile {percentile}"
            name = f"{statistic}, {shape} {side}, {mode}, {spec}{', noise' * is_noise}"
            prepare = partial(compare_rank_filter, spec, is_noise, footprint, rank, mode)
            yield Case("rank filters", name, prepare)

    yield from sample_cases(14, True, side=[3, 5])
    yield from sample_cases(7, True, side=[7, 9, 11, 15, 21, 31, 51], dtype=["uint8"])
    yield from sample_cases(6, side=[7, 9, 15, 31], dtype=["uint16", "float32", "float64"])
    shapes = ["disk", "disk", "diamond", "row", "column", "random"]
    yield from sample_cases(8, shape=shapes, side=[5, 9, 15, 25], percentile=[50, 50, 20, 75])
    yield from sample_cases(4, shape=["square", "disk"], side=[3, 5, 7], layout=["volume"])
