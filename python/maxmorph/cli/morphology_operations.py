"""The operations of `maxmorph morph`, on the leading axes of an array that may have nodata."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from maxmorph import ndimage
from maxmorph._arrays.dtypes import get_dtype_limits, saturate_cast
from maxmorph._arrays.namespace import to_host
from maxmorph._utils.typing import Array
from maxmorph.cli.batch import ResultKind

_PAD_MODES: dict[str, Any] = {
    "reflect": "symmetric",
    "mirror": "reflect",
    "nearest": "edge",
    "wrap": "wrap",
    "constant": "constant",
}
_MAX_GATHERED_VALUES = 2**22


@dataclass(frozen=True)
class Settings:
    footprint: Array
    mode: str
    min_size: int
    to_device: Callable[[Array], Array]

    def run_filter(self, name: str, pixels: Array, **options: Any) -> Array:
        """Call a local function of `ndimage` on the axes of the footprint."""
        options = options or {"footprint": self.footprint}
        axes = tuple(range(self.footprint.ndim))
        function = getattr(ndimage, name)
        return to_host(function(self.to_device(pixels), mode=self.mode, axes=axes, **options))


class Operation(NamedTuple):
    """`apply(pixels, invalid_mask, settings)` leaves invalid pixels out of every window."""

    apply: Callable[[Array, Array | None, Settings], Array]
    pass_count: int | None  # the halo in footprint radii; None for a global operation
    result_kind: ResultKind = "selection"


def _get_extremes(dtype: np.dtype[Any]) -> tuple[float, float]:
    return (-np.inf, np.inf) if dtype.kind == "f" else get_dtype_limits(dtype)


def _run_masked_passes(passes: str, pixels: Array, invalid: Array, settings: Settings) -> Array:
    """Dilate for each "d" in `passes` and erode for each "e", with nodata as the neutral value."""
    lowest, highest = _get_extremes(pixels.dtype)
    for code in passes:
        name, neutral = ("grey_dilation", lowest) if code == "d" else ("grey_erosion", highest)
        result = settings.run_filter(name, np.where(invalid, pixels.dtype.type(neutral), pixels))
        # A footprint without its centre can cover nodata alone.
        sign = np.int8(-1 if code == "d" else 1)
        has_no_data = settings.run_filter(name, invalid * sign) == sign
        pixels = np.where(has_no_data, pixels, result)
    return pixels


def _make_composition(name: str, passes: str, subtracted_passes: str | None = None) -> Operation:
    """Return the operation `ndimage.<name>`, which is `passes` minus `subtracted_passes`."""

    def apply_composition(pixels: Array, invalid: Array | None, settings: Settings) -> Array:
        if invalid is None and name == "alternating_sequential_filter":
            return settings.run_filter(name, pixels, footprints=[settings.footprint])
        if invalid is None:
            return settings.run_filter(name, pixels)
        result = _run_masked_passes(passes, pixels, invalid, settings)
        if subtracted_passes is None:
            return result
        subtrahend = _run_masked_passes(subtracted_passes, pixels, invalid, settings)
        with np.errstate(invalid="ignore", over="ignore"):
            difference = np.where(invalid, 0, np.subtract(result, subtrahend, dtype=np.float64))
        return saturate_cast(difference, pixels.dtype)

    pass_count = max(len(passes), len(subtracted_passes or ""))
    return Operation(
        apply_composition, pass_count, "selection" if subtracted_passes is None else "difference"
    )


def _apply_median(pixels: Array, invalid: Array | None, settings: Settings) -> Array:
    if invalid is None:
        return settings.run_filter("median_filter", pixels)
    highest = pixels.dtype.type(_get_extremes(pixels.dtype)[1])
    values = np.where(invalid, highest, pixels)
    result = settings.run_filter("median_filter", values)

    # Each window that covers nodata has its own rank. The invalid values sort last.
    footprint = settings.footprint
    positions = np.argwhere(settings.run_filter("maximum_filter", invalid) & ~invalid)
    channel_axes = pixels.ndim - footprint.ndim
    offsets = np.argwhere(footprint.reshape(footprint.shape + (1,) * channel_axes))
    padding = [(size // 2, size // 2) for size in footprint.shape] + [(0, 0)] * channel_axes
    values, invalid = (np.pad(x, padding, _PAD_MODES[settings.mode]) for x in (values, invalid))
    step = max(_MAX_GATHERED_VALUES // len(offsets), 1)
    for start in range(0, len(positions), step):
        centres = positions[start : start + step]
        window = tuple(np.moveaxis(centres[:, None] + offsets, 2, 0))
        valid_counts = len(offsets) - invalid[window].sum(axis=1)
        medians = np.sort(values[window], axis=1)[np.arange(len(centres)), valid_counts // 2]
        result[*centres.T] = np.where(valid_counts > 0, medians, pixels[*centres.T])
    return result


def get_connectivity(footprint: Array) -> int:
    """Return the number of axes along which `footprint` lets a neighbour differ."""
    for connectivity in range(1, footprint.ndim + 1):
        if np.array_equal(
            footprint, ndimage.generate_binary_structure(footprint.ndim, connectivity)
        ):
            return connectivity
    raise ValueError("--footprint must be a connectivity: diamond:1, square:3, ball:1 or box:3,3,3")


def _make_global_operation(
    function: Callable[[Array, Settings], Array], result_kind: ResultKind
) -> Operation:
    """Return the operation that calls `function` on each channel, with nodata as background."""

    def apply_to_channels(pixels: Array, invalid: Array | None, settings: Settings) -> Array:
        values = pixels if invalid is None else np.where(invalid, pixels.dtype.type(0), pixels)
        if values.ndim == settings.footprint.ndim:
            return function(values, settings)
        return np.stack([function(x, settings) for x in np.moveaxis(values, -1, 0)], axis=-1)

    return Operation(apply_to_channels, None, result_kind)


def _fill_holes(values: Array, settings: Settings) -> Array:
    """Give each hole the lowest value around it, so that no new label appears."""
    foreground = values != 0
    filled = ndimage.binary_fill_holes(settings.to_device(foreground), settings.footprint)
    holes = to_host(filled) & ~foreground
    if not holes.any():
        return values
    highest = values.dtype.type(_get_extremes(values.dtype)[1])
    labels, hole_count = ndimage.label(holes, settings.footprint)
    around = ndimage.minimum_filter(
        np.where(foreground, values, highest), footprint=settings.footprint
    )
    fill_values, hole_labels = np.full(hole_count + 1, highest), labels[holes]
    np.minimum.at(fill_values, hole_labels, around[holes])
    result = values.copy()
    result[holes] = fill_values[hole_labels]
    return result


def _remove_small_objects(values: Array, settings: Settings) -> Array:
    remaining = ndimage.remove_small_objects(
        settings.to_device(values != 0),
        max_size=settings.min_size - 1,
        connectivity=get_connectivity(settings.footprint),
    )
    return np.where(to_host(remaining), values, values.dtype.type(0))


OPERATIONS = {
    "dilate": _make_composition("grey_dilation", "d"),
    "erode": _make_composition("grey_erosion", "e"),
    "open": _make_composition("grey_opening", "ed"),
    "close": _make_composition("grey_closing", "de"),
    "smooth": _make_composition("alternating_sequential_filter", "edde"),
    "gradient": _make_composition("morphological_gradient", "d", "e"),
    "white-tophat": _make_composition("white_tophat", "", "ed"),
    "black-tophat": _make_composition("black_tophat", "de", ""),
    "median": Operation(_apply_median, 1),
    "fill-holes": _make_global_operation(_fill_holes, "selection"),
    "remove-small": _make_global_operation(_remove_small_objects, "erasure"),
}
