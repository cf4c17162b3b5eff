"""`keep_undamaged` for damage of any value, where the layers themselves are the detector.

The layers filter every pixel, and a correction is kept only if it is large against the local
contrast. Both steps are continuous, so rounding errors cannot make a result depend on tiles. The
constants define the results of saved nets.
"""

from typing import Any

from maxmorph._filter_net.plane_ops import PlaneOps

_WINDOW_SIZE = 5
# Three windows in `limit_outliers`, and one in `gate_corrections`.
HALO = 4 * (_WINDOW_SIZE // 2)
# In multiples of the range of an outlier's neighbours.
_MAX_OUTLIER_HEIGHT = 16
# A correction is dropped below this fraction of the result's local range, and whole at twice that.
GATE_THRESHOLD = 0.1


def limit_outliers(values: Any, ops: PlaneOps) -> Any:
    """Clip extreme single pixels and pairs, of which a small fraction would pass the layers."""
    low, high = (
        ops.compute_window_minima(values, _WINDOW_SIZE),
        ops.compute_window_maxima(values, _WINDOW_SIZE),
    )

    def find_isolated(is_extremum: Any) -> Any:
        return is_extremum & (ops.sum_windows(is_extremum, _WINDOW_SIZE) < 2.5)

    is_peak, is_pit = find_isolated(values == high), find_isolated(values == low)
    other_high = ops.compute_window_maxima(ops.where(is_peak, low, values), _WINDOW_SIZE)
    other_low = ops.compute_window_minima(ops.where(is_pit, high, values), _WINDOW_SIZE)
    upper = other_high + (other_high - low) * _MAX_OUTLIER_HEIGHT
    lower = other_low - (high - other_low) * _MAX_OUTLIER_HEIGHT
    return ops.where(values > upper, upper, ops.where(values < lower, lower, values))


def gate_corrections(values: Any, filtered: Any, ops: PlaneOps) -> Any:
    """Return `values` where `filtered` is close to it, and `filtered` where it is far."""
    span = ops.compute_window_maxima(filtered, _WINDOW_SIZE) - ops.compute_window_minima(
        filtered, _WINDOW_SIZE
    )
    threshold, correction = span * GATE_THRESHOLD, filtered - values
    is_positive = correction > 0
    excess = ops.where(is_positive, correction, correction * -1) - threshold
    ramp = values + ops.where(is_positive, excess, excess * -1) * 2
    return ops.where(excess > threshold, filtered, ops.where(excess > 0, ramp, values))
