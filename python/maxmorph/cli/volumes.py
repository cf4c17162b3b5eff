"""3-D filtering of a Z stack in blocks of slices, so that memory does not grow with its depth."""

import math
from collections.abc import Callable
from weakref import WeakKeyDictionary

import numpy as np

from maxmorph._io.record import Series
from maxmorph._utils.typing import Array
from maxmorph.cli.sources import SourceFile, SourcePage

# (pixels with Z first, mask of nodata) -> result
type VolumeFunction = Callable[[Array, Array | None], Array]

_BLOCK_BYTES = 2**25
_UNNAMED_AXES = "IQ"


class VolumeFilter:
    """A page transform that filters a block of slices at its first page and keeps the results."""

    def __init__(self, function: VolumeFunction, halo: int | None, *, wraps: bool) -> None:
        """`halo` is the radius along Z, or None if `function` needs the whole stack."""
        self._function, self._halo, self._wraps = function, halo, wraps
        self._results: WeakKeyDictionary[SourceFile, dict[int, Array]] = WeakKeyDictionary()

    def __call__(self, page: SourcePage) -> Array:
        results = self._results.setdefault(page.file, {})
        if page.page_index not in results:
            series = page.file.find_series(page.page_index)
            axis = _find_z_axis(series, page)
            if axis is None:
                return self._filter_samples(page)
            results |= self._filter_block(page, series, axis)
        return results.pop(page.page_index)

    def _filter_samples(self, page: SourcePage) -> Array:
        invalid = None if page.invalid_mask is None else np.moveaxis(page.invalid_mask, 2, 0)
        return np.moveaxis(self._function(np.moveaxis(page.unfilled_pixels, 2, 0), invalid), 0, 2)

    def _filter_block(self, page: SourcePage, series: Series, axis: int) -> dict[int, Array]:
        position = np.argwhere(series.page_indices == page.page_index)[0].tolist()
        selection: tuple[int | slice, ...] = *position[:axis], slice(None), *position[axis + 1 :]
        indices = series.page_indices[selection].tolist()
        start, depth = position[axis], len(indices)
        halo = depth if self._halo is None else self._halo
        # The stacks along later axes are interleaved in the file, and each has a block in memory.
        stack_count = math.prod(series.page_indices.shape[axis + 1 :])
        length = max(max(_BLOCK_BYTES // page.unfilled_pixels.nbytes, 2 * halo) // stack_count, 1)
        stop = depth if self._halo is None else min(start + length, depth)
        first, last = max(start - halo, 0), min(stop + halo, depth)
        if self._wraps and last - first < depth:
            first, last = start - halo, stop + halo

        volume = np.empty((last - first, *page.unfilled_pixels.shape), page.unfilled_pixels.dtype)
        invalid = None
        for z in range(first, last):
            index = indices[z % depth]
            keep = start < z < stop and index > page.page_index
            source = page if index == page.page_index else page.file.read_page(index, keep=keep)
            volume[z - first] = source.unfilled_pixels
            if source.invalid_mask is not None:
                invalid = np.zeros(volume.shape, bool) if invalid is None else invalid
                invalid[z - first] = source.invalid_mask
        result = self._function(volume, invalid)
        return {indices[z]: result[z - first].copy() for z in range(start, stop)}


def _find_z_axis(series: Series, page: SourcePage) -> int | None:
    """Return the axis of `series.page_indices` that is Z, or None if Z is the samples of a page."""
    axes, sizes = series.leading_axes, series.page_indices.shape
    if "Z" in axes:
        return axes.index("Z")
    has_samples = page.unfilled_pixels.ndim == 3
    is_unnamed = (
        page.record.metadata.samples_are_slices and series.sample_axis in "S" + _UNNAMED_AXES
    )
    if has_samples and (series.sample_axis == "Z" or (is_unnamed and len(axes) == 0)):
        return None
    unnamed = [i for i, name in enumerate(axes) if name in _UNNAMED_AXES and sizes[i] > 1]
    if len(unnamed) != 1:
        raise ValueError(f"a 3-D footprint needs a Z stack, but the axes are {series.axes}")
    return unnamed[0]
