"""Linear filters as nodes of a feature graph."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from maxmorph._feature_graph.graph import (
    FeatureGraph,
    Quantizer,
    WeightedSum,
)


def make_stencil(source: int, offsets: Any, weights: Any, constant: float = 0.0) -> WeightedSum:
    """Return the sum of node `source` at (row, column) `offsets`, times `weights`."""
    pairs = zip(np.asarray(offsets).tolist(), np.asarray(weights).tolist(), strict=True)
    # Rounding makes the weights independent of the last bit of the platform's sin and exp.
    taps = tuple((source, y, x, round(w, 9)) for (y, x), w in pairs if round(w, 9))
    return WeightedSum(taps, constant)


def make_finite_difference(source: int, scale: float, *taps: tuple[int, int, float]) -> WeightedSum:
    """Return a stencil of (row, column, weight) `taps`, spaced by half of `scale`."""
    table = np.array(taps)
    return make_stencil(source, table[:, :2].astype(int) * max(round(scale / 2), 1), table[:, 2])


def make_line_means(
    source: int, length: int, orientation_count: int, tap_count: int
) -> list[WeightedSum]:
    """Return, for each orientation, the mean of equally spaced taps on a line through the pixel."""
    tap_count = max(tap_count, 3)
    positions = np.linspace(-1, 1, tap_count) * (length - 1) / 2
    means = []
    for angle in np.arange(orientation_count) * np.pi / orientation_count:
        direction = np.round([np.sin(angle), np.cos(angle)], 9)
        offsets = np.rint(np.outer(positions, direction)).astype(int)
        means.append(make_stencil(source, offsets, np.full(tap_count, 1 / tap_count)))
    return means


def add_gaussian(
    graph: FeatureGraph, source: int, sigma: float, quantizer: Quantizer | None = None
) -> int:
    """Add a separable Gaussian blur. Above sigma 2, five dilated taps follow the blur of half."""
    if sigma <= 2:
        offsets = np.arange(-math.ceil(2.5 * sigma), math.ceil(2.5 * sigma) + 1)
        weights = np.exp(-0.5 * (offsets / sigma) ** 2)
    else:
        source, variance = add_gaussian(graph, source, sigma / 2), 0.75 * sigma**2
        spacing = math.ceil(math.sqrt(variance))
        outer_weight = variance / (4 * spacing**2)
        kernel = [outer_weight, 1 - 2 * outer_weight, outer_weight]
        offsets, weights = spacing * np.arange(-2, 3), np.convolve(kernel, kernel)
    weights = weights / weights.sum()
    source = graph.add_sum(make_stencil(source, np.outer(offsets, (1, 0)), weights))
    return graph.add_sum(make_stencil(source, np.outer(offsets, (0, 1)), weights), quantizer)
