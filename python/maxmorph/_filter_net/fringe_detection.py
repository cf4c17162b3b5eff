"""Detection of the anti-aliased edges of black text. The constants define saved nets' results."""

from typing import Any

from maxmorph._filter_net.plane_ops import FullPlaneOps

_WINDOW_SIZE, _STROKE_SEARCH_SIZE, _MAX_STROKE_WIDTH = 47, 31, 7
HALO = 3 + _WINDOW_SIZE // 2 + _STROKE_SEARCH_SIZE // 2 + 1
# A pixel beside the core is partly covered if it is darker than its surroundings by this factor.
_MAX_EDGE_RATIO = 0.625
# Text is anti-aliased if this fraction of those pixels is, plus this count. No tie is possible.
_MIN_SOFT_FRACTION, _MIN_SOFT_COUNT = 3 / 16, 4 + 1 / 32
# Thin strokes do not reach black, but are darker than their background by this factor.
_MAX_STROKE_RATIO = 0.55


def find_fringe(values: Any, core: Any, ops: FullPlaneOps) -> Any:
    """Return the pixels that text covers in part, near the black pixels `core` of soft strokes."""
    is_near = ops.dilate(core, 3)
    # Each edge pixel is compared with its darkest neighbour that is further from the core.
    outside = ops.compute_window_minima(
        ops.where(is_near, ops.compute_window_maxima(values, 5), values), 3
    )
    is_edge = is_near & ~core & ops.dilate(~is_near, 3)
    is_soft = is_edge & ops.reduce_channels_all(values < outside * _MAX_EDGE_RATIO)
    edge_count, soft_count = (ops.sum_windows(mask, _WINDOW_SIZE) for mask in (is_edge, is_soft))
    seeds = core & (soft_count > edge_count * _MIN_SOFT_FRACTION + _MIN_SOFT_COUNT)
    if ops.is_empty(seeds):
        return seeds
    background = ops.compute_window_minima(
        ops.compute_window_maxima(values, _MAX_STROKE_WIDTH), _MAX_STROKE_WIDTH
    )
    is_dark = ops.reduce_channels_all(values < background * _MAX_STROKE_RATIO)
    strokes = seeds | (is_dark & ops.dilate(seeds, _STROKE_SEARCH_SIZE))
    # A local maximum between two strokes is background, from which they are inpainted.
    is_peak = ops.reduce_channels_all(values >= ops.compute_window_maxima(values, 3))
    return strokes | (ops.dilate(strokes, 3) & ~is_peak)
