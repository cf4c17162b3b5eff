"""Descriptors of the pixels in a window."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from maxmorph import ndimage
from maxmorph._feature_graph.filters import (
    make_stencil,
)
from maxmorph._feature_graph.graph import (
    FeatureGraph,
    Quantizer,
)
from maxmorph._utils.errors import ArgumentError
from maxmorph._utils.typing import Array
from maxmorph.features._base import (
    POSITIVE_QUANTIZER,
    Feature,
)
from maxmorph.features._parameters import (
    check_order,
    define_field,
)


@dataclass(frozen=True, repr=False)
class Raw(Feature):
    """The pixel values in the window.

    Parameters
    ----------
    window : int, (int, int) or footprint, default 5
    stride, of
        See `Feature`.
    """

    window: Any = 5

    def _add_maps(self, graph: FeatureGraph, source: int) -> list[int]:
        return [graph.add_quantized(source)]


@dataclass(frozen=True, repr=False)
class LBP(Feature):
    """Local binary patterns: one bit per brighter neighbour, clockwise from north, the top bit.

    Parameters
    ----------
    window : int, (int, int) or footprint, default 5
        Patterns are read on its erosion by 3×3, so that they depend on the window only.
    stride, of
        See `Feature`.
    """

    window: Any = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self._get_footprint().any():
            raise ArgumentError("window", "of LBP must contain a 3×3 square")

    def _get_footprint(self) -> Array:
        inner: Array = ndimage.binary_erosion(super()._get_footprint(), np.ones((3, 3), bool))
        return inner

    def _add_maps(self, graph: FeatureGraph, source: int) -> list[int]:
        return [graph.add_lbp(source)]


@dataclass(frozen=True, repr=False)
class Moments(Feature):
    """The pixel, the window's centroid, and the window's geometric moments.

    Parameters
    ----------
    order : int, default 2
        The largest p + q of the moments, from 0 to 8.
    window : int, (int, int) or footprint, default 5
        The pixels over which the moments are summed.
    stride, of
        See `Feature`.
    """

    order: int = define_field(2, check_order)
    window: Any = field(default=5, kw_only=True)
    _aggregates_window = True

    def _add_maps(self, graph: FeatureGraph, source: int) -> list[int]:
        offsets = self._get_offsets()
        y, x = offsets.T / max(np.abs(offsets).max(), 1)
        mass = make_stencil(source, offsets, np.ones(len(x)), constant=1e-3)
        maps = [graph.add_quantized(source)]
        for coordinate in x, y:
            moment = make_stencil(source, offsets, coordinate)
            maps.append(graph.add_ratio(moment, mass, Quantizer(127**2, 128, is_sqrt=True)))
        for p in range(self.order + 1):
            for q in range(self.order + 1 - p):
                weights = x**p * y**q
                weights /= np.abs(weights).sum() or 1
                quantizer = Quantizer(127, 128, is_sqrt=True) if p % 2 or q % 2 else Quantizer()
                maps.append(graph.add_sum(make_stencil(source, offsets, weights), quantizer))
        return maps


@dataclass(frozen=True, repr=False)
class Fourier(Feature):
    """The magnitudes of the lowest frequencies of the window's Fourier transform.

    Parameters
    ----------
    order : int, default 2
        The highest frequency along each axis, in cycles per window, from 0 to 8.
    window : int, (int, int) or footprint, default 7
        The pixels that are transformed.
    stride, of
        See `Feature`.
    """

    order: int = define_field(2, check_order)
    window: Any = field(default=7, kw_only=True)
    _aggregates_window = True

    def _add_maps(self, graph: FeatureGraph, source: int) -> list[int]:
        offsets, maps = self._get_offsets(), []
        phases = offsets / (self.stride * np.array(self._get_footprint().shape))
        for u in range(self.order + 1):
            for v in range(-self.order if u else 0, self.order + 1):
                basis = np.exp(2j * np.pi * phases @ [u, v]) / len(offsets)
                real, imag = (make_stencil(source, offsets, w) for w in (basis.real, basis.imag))
                maps.append(
                    graph.add_hypot(real, imag, POSITIVE_QUANTIZER if u or v else Quantizer())
                )
        return maps
