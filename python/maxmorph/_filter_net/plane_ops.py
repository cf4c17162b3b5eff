"""The operations from which damage detection and interpolation are written once for all back ends.

A value is a stack of planes, with rows and columns last and any channels before them. It is a
NumPy or CuPy array, a torch tensor or a node of an ONNX graph, and supports arithmetic, comparison
and logical operators.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

INVERSE_DISTANCE_RADIUS = 4
# The ratio of the sides of two consecutive levels of the interpolation pyramid.
PYRAMID_FACTOR = 4
# Keeps 0 / 0 at zero, and is negligible beside the weight of any known pixel.
EPSILON = 1e-12


def compute_inverse_distance_weights(offsets: Any) -> Any:
    """Return distance ** -4, and 1 at the centre, on the grid of the 1-D float `offsets`."""
    return (offsets[:, None] ** 2 + offsets**2).clip(1) ** -2


def compute_masked_sum(values: Any, mask: Any, sums: Any, weights: Any) -> Any:
    """Return `values` plus, inside `mask`, the weighted mean `sums / weights`."""
    return values + sums / (weights + EPSILON) * mask


class PlaneOps(ABC):
    """Each back end implements the abstract methods, and overrides the others for speed."""

    def __init__(self, mode: str) -> None:
        # A constant border would count as data, so every mode but "wrap" reflects.
        self.border_mode = "wrap" if mode == "wrap" else "reflect"

    @abstractmethod
    def to_float(self, planes: Any) -> Any:
        """Convert to float32."""

    @abstractmethod
    def where(self, mask: Any, selected: Any, otherwise: Any) -> Any:
        """As `numpy.where`; `selected` may be a Python float."""

    @abstractmethod
    def find_non_finite(self, planes: Any) -> Any | None:
        """Return the mask of NaN and infinite pixels, or None if it is known to be empty."""

    @abstractmethod
    def sum_windows(self, planes: Any, side: int) -> Any:
        """Return the float32 sum over the centred square of each pixel."""

    @abstractmethod
    def correlate_inverse_distance(self, planes: Any) -> Any:
        """Correlate with `compute_inverse_distance_weights`, without an FFT's rounding error."""

    @abstractmethod
    def compute_window_maxima(self, planes: Any, side: int) -> Any:
        """Return the maximum of float32 planes over the centred square of each pixel."""

    def compute_window_minima(self, planes: Any, side: int) -> Any:
        return self.compute_window_maxima(planes * -1, side) * -1

    def is_smaller_than(self, planes: Any, side: int) -> bool:
        """Return True only if both sides of the planes are known to be below `side`."""
        return False

    def zero_masked(self, planes: Any, mask: Any) -> Any:
        return self.where(mask, 0.0, planes)

    def dilate(self, mask: Any, side: int) -> Any:
        return self.sum_windows(mask, side) > 0.5

    def erode(self, mask: Any, side: int) -> Any:
        return ~self.dilate(~mask, side)

    def diffuse(self, planes: Any, mask: Any, sides: Sequence[int]) -> Any:
        """For each of `sides` in turn, replace the masked pixels by the mean of that square."""
        for side in sides:
            planes = self.where(mask, self.sum_windows(planes, side) / side**2, planes)
        return planes

    def is_empty(self, mask: Any) -> bool:
        """Return True only if the back end can tell without a synchronisation or a graph break."""
        return False

    def add_masked_mean(self, values: Any, mask: Any, sums: Any, weights: Any) -> Any:
        """Return `compute_masked_sum`. It may overwrite `sums` and `weights`."""
        return compute_masked_sum(values, mask, sums, weights)

    def map_bands(self, function: Callable[..., Any], halo: int, *planes: Any) -> Any:
        """Return `function(*planes)`, which may be evaluated in overlapping bands."""
        return function(*planes)


class FullPlaneOps(PlaneOps):
    """The additional operations of damage detection and of the pyramid.

    PyTorch lacks them: it runs both on arrays, inside custom operators.
    """

    @abstractmethod
    def reduce_channels_all(self, mask: Any) -> Any:
        """Return the pixels that are set in every channel, ignoring the fourth of four."""

    @abstractmethod
    def reduce_planes_all(self, mask: Any, min_side: int) -> Any:
        """Return, as 1×1, whether a plane is set everywhere and has a side of `min_side`."""

    @abstractmethod
    def sum_blocks(self, planes: Any) -> Any:
        """Return the float32 sums of disjoint squares of side PYRAMID_FACTOR, padded with zeros."""

    @abstractmethod
    def upsample(self, coarse: Any, like: Any) -> Any:
        """Repeat each pixel PYRAMID_FACTOR times on both axes, and crop to the size of `like`."""

    def has_one_pixel(self, planes: Any) -> bool:
        """Return True only if the planes are known to be 1×1."""
        return False

    def subtract_masks(self, positive: Any, negative: Any) -> Any:
        return self.to_float(positive) - self.to_float(negative)
