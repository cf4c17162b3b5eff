"""The regions in which zero is not black, so that layers which start from zeros cannot inpaint.

The error of such layers is proportional to the intensity, and that of interpolation to the
contrast. The rule is local, so results do not depend on tiles.
"""

from functools import partial
from typing import Any

import numpy as np

from maxmorph._filter_net.interpolation import LOCAL_HALO
from maxmorph._filter_net.plane_ops import PlaneOps
from maxmorph._utils.typing import Array

# Interpolation is the more accurate below this range of a window, as a fraction of its maximum.
_MIN_CONTRAST = 0.01
# Values that are negative by less than this fraction of the maximum are ringing or noise.
_MAX_UNDERSHOOT = 1 / 8
_SUBSAMPLING_STEP = 4


def find_offset_regions(known: Array, missing: Array, ops: PlaneOps) -> Any:
    """Return the missing pixels near signed data or a large offset, or None if there are none.

    `known` is zero at the `missing` pixels.
    """
    if known.dtype.kind in "bu" and known.itemsize == 1:  # the error is about one level at most
        return None
    # The test of a subsample, in a smaller window, is a necessary condition that costs little.
    lattice = ..., slice(None, None, _SUBSAMPLING_STEP), slice(None, None, _SUBSAMPLING_STEP)
    radius = LOCAL_HALO // _SUBSAMPLING_STEP - 1
    if ops.is_empty(known < 0) and ops.is_empty(
        _find_offset_windows(known[lattice], missing[lattice], radius, ops)
    ):
        return None
    find_windows = partial(_find_offset_windows, radius=LOCAL_HALO, ops=ops)
    return missing & ops.map_bands(find_windows, LOCAL_HALO, known, missing)


def _find_offset_windows(known: Array, missing: Array, radius: int, ops: PlaneOps) -> Any:
    known = ops.to_float(known)
    high = ops.compute_window_maxima(known, 2 * radius + 1)
    low = ops.compute_window_minima(known + missing * np.finfo(np.float32).max, 2 * radius + 1)
    return (low < high * -_MAX_UNDERSHOOT) | (low > high * (1 - _MIN_CONTRAST))
