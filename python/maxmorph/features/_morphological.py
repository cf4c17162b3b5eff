"""Features that are built from erosions and dilations."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from maxmorph._feature_graph.graph import (
    FULL_SCALE,
    FeatureGraph,
    Quantizer,
    make_weighted_sum,
)
from maxmorph.features._base import Feature
from maxmorph.features._parameters import (
    check_radii,
    define_field,
)


@dataclass(frozen=True, repr=False)
class Contrast(Feature):
    """In each square, the contrast (max - min) / max and the pixel's position from min to max.

    Parameters
    ----------
    radii : int or sequence of int, default (2, 6, 18)
        A square's side is ``2 * radius + 1``.
    window, stride, of
        See `Feature`.
    """

    radii: Sequence[int] = define_field((2, 6, 18), check_radii)

    def _add_maps(self, graph: FeatureGraph, source: int) -> list[int]:
        source, maps = graph.add_quantized(source), []
        for radius in self.radii:
            high, low = graph.add_dilation(source, radius), graph.add_erosion(source, radius)
            span = make_weighted_sum((high, 1), (low, -1), constant=2)
            level = make_weighted_sum((high, 1), constant=16)
            position = make_weighted_sum((source, 1), (low, -1), constant=1)
            maps.append(graph.add_ratio(span, level, Quantizer(FULL_SCALE**2, is_sqrt=True)))
            maps.append(graph.add_ratio(position, span, Quantizer(FULL_SCALE)))
        return maps


@dataclass(frozen=True, repr=False)
class Profile(Feature):
    """The morphological profile: the erosion, opening, closing and dilation by each disk.

    Parameters
    ----------
    radii : int or sequence of int, default (1, 3, 7)
        Of the disks, in pixels.
    window, stride, of
        See `Feature`.
    """

    radii: Sequence[int] = define_field((1, 3, 7), check_radii)

    def _add_maps(self, graph: FeatureGraph, source: int) -> list[int]:
        source, maps = graph.add_quantized(source), []
        for radius in self.radii:
            erosion = graph.add_erosion(source, radius, is_disk=True)
            dilation = graph.add_dilation(source, radius, is_disk=True)
            opening = graph.add_dilation(erosion, radius, is_disk=True)
            maps += [erosion, opening, graph.add_erosion(dilation, radius, is_disk=True), dilation]
        return maps
