"""Damage detection that infers the black and white levels from each pixel's neighbourhood.

The constants define the results of saved nets. Sums over windows are integers, so thresholds that
lie between two integers do not depend on rounding.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from maxmorph._filter_net.plane_ops import PlaneOps

_WINDOW_SIZE = 47
HALO = _WINDOW_SIZE
# A spike is separated from its neighbours by this fraction of the window's range, and by more than
# this many integer levels. At the second fraction, a single spike is evidence enough.
_MIN_SPIKE_HEIGHT, _MIN_SPIKE_LEVELS, _MIN_LONE_SPIKE_HEIGHT = 1 / 8, 4, 2 / 3
# Image content rarely has this many spikes of exactly one value in a window. In a corner, the
# border's reflections count a spike four times.
_MIN_SPIKE_COUNT = 5
# Impulse noise has no correlation between adjacent pixels; strokes one pixel wide have over 0.12.
_MAX_NOISE_CORRELATION = 0.1
# The ordered pairs of adjacent pixels in a few small clusters.
_MAX_NOISE_PAIR_COUNT = 40.5
MIN_PAGE_SIZE = 40


class LocalExtrema(NamedTuple):
    """Float32 planes, and their minimum and maximum over each pixel's window."""

    values: Any
    low: Any
    high: Any
    is_low: Any
    is_high: Any

    def negate(self) -> LocalExtrema:
        return LocalExtrema(
            self.values * -1, self.high * -1, self.low * -1, self.is_high, self.is_low
        )


def find_local_extrema(planes: Any, ops: PlaneOps) -> LocalExtrema:
    if (invalid := ops.find_non_finite(planes)) is not None:
        planes = ops.zero_masked(planes, invalid)
    values = ops.to_float(planes)
    low, high = (
        ops.compute_window_minima(values, _WINDOW_SIZE),
        ops.compute_window_maxima(values, _WINDOW_SIZE),
    )
    is_low = values == low
    return LocalExtrema(values, low, high, is_low, (values == high) & ~is_low)


class Spikes(NamedTuple):
    # Isolated pixels at the minimum and, as in dense noise, isolated pixels above it.
    evidence: Any
    # Pixels that are damage even without further evidence.
    lone: Any


def find_dark_spikes(
    extrema: LocalExtrema, is_nominal: Any, quantization_step: float, ops: PlaneOps
) -> Spikes:
    """`is_nominal` marks the pixels at the dtype's own black level."""
    values, low, high, is_low, _ = extrema
    count, span = ops.sum_windows(is_low, 3), high - low
    height = ops.compute_window_minima(ops.where(is_low, high, values), 3) - low
    is_sharp = (height > span * _MIN_SPIKE_HEIGHT) & (
        height > _MIN_SPIKE_LEVELS * quantization_step
    )
    is_isolated = (is_low & (count < 1.5)) | (~is_low & (count > 6.5))
    # One pixel or a pair, but not the end of a line.
    is_lone = is_low & (ops.sum_windows(is_low, 5) < 2.5)
    is_certain = is_nominal | (height > span * _MIN_LONE_SPIKE_HEIGHT)
    return Spikes(is_sharp & is_isolated, is_sharp & is_lone & is_certain)


def find_noisy_windows(evidence: Any, ops: PlaneOps) -> Any:
    """Return the pixels whose window's extreme value is that of impulse noise."""
    return ops.sum_windows(evidence, _WINDOW_SIZE) > _MIN_SPIKE_COUNT - 0.5


def find_bilevel_content(extrema: LocalExtrema, ops: PlaneOps) -> Any:
    """Return the pixels whose window has two values, in strokes or regions and not as noise."""
    is_low = extrema.is_low
    is_bilevel = ops.erode(is_low | extrema.is_high, _WINDOW_SIZE)
    # In a small image, the border's reflections would make noise look correlated.
    if ops.is_smaller_than(is_bilevel, MIN_PAGE_SIZE):
        return is_bilevel & ~is_bilevel
    if ops.is_empty(is_bilevel):
        return is_bilevel
    count = ops.sum_windows(is_low, _WINDOW_SIZE)
    pair_count = ops.sum_windows((ops.sum_windows(is_low, 3) - 1) * is_low, _WINDOW_SIZE)
    random_pair_count = count * count * (8 / _WINDOW_SIZE**2)
    margin = (count * 8 - random_pair_count) * _MAX_NOISE_CORRELATION + _MAX_NOISE_PAIR_COUNT
    return is_bilevel & (pair_count > random_pair_count + margin)
