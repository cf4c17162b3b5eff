"""Responses of linear filters at several scales and orientations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from maxmorph._feature_graph.filters import (
    add_gaussian,
    make_finite_difference,
    make_line_means,
    make_stencil,
)
from maxmorph._feature_graph.graph import (
    FeatureGraph,
    Quantizer,
    WeightedSum,
    make_weighted_sum,
)
from maxmorph.features._base import (
    POSITIVE_QUANTIZER,
    SIGNED_QUANTIZER,
    Feature,
)
from maxmorph.features._parameters import (
    check_length,
    check_orientations,
    check_scale,
    check_scales,
    define_field,
)


@dataclass(frozen=True, repr=False)
class Gabor(Feature):
    """The even response and the energy of Gabor filters with a bandwidth of about an octave.

    Parameters
    ----------
    wavelengths : float or sequence of float, default (4, 8, 16)
        In pixels.
    orientations : int, default 4
        The number of equally spaced directions, from 1 to 32.
    window, stride, of
        See `Feature`.
    """

    wavelengths: Sequence[float] = define_field((4, 8, 16), check_scales)
    orientations: int = define_field(4, check_orientations)

    def _add_maps(self, graph: FeatureGraph, source: int) -> list[int]:
        return [
            node
            for wavelength in self.wavelengths
            for node in self._add_wavelength(graph, source, wavelength)
        ]

    def _add_wavelength(self, graph: FeatureGraph, source: int, wavelength: float) -> list[int]:
        # Long wavelengths use dilated taps, on a source that is low-pass filtered to match.
        spacing = max(int(wavelength / 4), 1)
        if spacing > 1:
            source = add_gaussian(graph, source, spacing / 2)
        radius = math.ceil(wavelength / spacing)
        offsets = spacing * np.arange(-radius, radius + 1)
        envelope = np.exp(-2 * offsets**2 / wavelength**2)
        envelope /= envelope.sum()
        vertical, horizontal = np.outer(offsets, (1, 0)), np.outer(offsets, (0, 1))
        mean = graph.add_sum(make_stencil(source, vertical, envelope))
        mean = graph.add_sum(make_stencil(mean, horizontal, envelope))
        maps = []
        for angle in np.arange(self.orientations) * np.pi / self.orientations:
            # The complex filter is separable into a column kernel and a row kernel.
            phases = np.outer([np.sin(angle), np.cos(angle)], offsets / wavelength)
            column, row = envelope * np.exp(2j * np.pi * phases)
            cosine, sine = (
                graph.add_sum(make_stencil(source, vertical, w)) for w in (column.real, column.imag)
            )
            even_taps, odd_taps = (
                make_stencil(cosine, horizontal, a).taps + make_stencil(sine, horizontal, b).taps
                for a, b in [(row.real, -row.imag), (row.imag, row.real)]
            )
            dc_taps = make_stencil(mean, [(0, 0)], [-(column.sum() * row.sum()).real]).taps
            even = make_weighted_sum((graph.add_sum(WeightedSum(even_taps + dc_taps)), 1))
            maps.append(graph.add_sum(even, SIGNED_QUANTIZER))
            maps.append(graph.add_hypot(even, WeightedSum(odd_taps), POSITIVE_QUANTIZER))
        return maps


@dataclass(frozen=True, repr=False)
class Gradient(Feature):
    """At each scale, the Gaussian gradient magnitude, and the pixel minus its Gaussian blur.

    Parameters
    ----------
    scales : float or sequence of float, default (1, 2, 4, 8)
        The Gaussians' standard deviations, in pixels.
    window, stride, of
        See `Feature`.
    """

    scales: Sequence[float] = define_field((1, 2, 4, 8), check_scales)

    def _add_maps(self, graph: FeatureGraph, source: int) -> list[int]:
        maps = []
        for scale in self.scales:
            blurred = add_gaussian(graph, source, scale)
            dy = make_finite_difference(blurred, scale, (1, 0, 0.5), (-1, 0, -0.5))
            dx = make_finite_difference(blurred, scale, (0, 1, 0.5), (0, -1, -0.5))
            high_pass = graph.add_sum(
                make_weighted_sum((source, 1), (blurred, -1)), Quantizer(128, 128, is_sqrt=True)
            )
            maps += [graph.add_hypot(dy, dx, POSITIVE_QUANTIZER), high_pass]
        return maps


@dataclass(frozen=True, repr=False)
class Hessian(Feature):
    """At each scale, both eigenvalues of the Hessian, which respond to ridges and blobs.

    Parameters
    ----------
    scales : float or sequence of float, default (1, 2, 4, 8)
        The Gaussians' standard deviations, in pixels.
    window, stride, of
        See `Feature`.
    """

    scales: Sequence[float] = define_field((1, 2, 4, 8), check_scales)

    def _add_maps(self, graph: FeatureGraph, source: int) -> list[int]:
        maps = []
        edges, corners = [(1, 0), (-1, 0), (0, 1), (0, -1)], [(1, 1), (1, -1), (-1, 1), (-1, -1)]
        for scale in self.scales:
            differentiate = partial(
                make_finite_difference, add_gaussian(graph, source, scale), scale
            )
            trace = differentiate((0, 0, -4), *((y, x, 1) for y, x in edges))
            gap = graph.add_hypot(
                differentiate(*((y, x, 1 if y else -1) for y, x in edges)),
                differentiate(*((y, x, y * x / 2) for y, x in corners)),
            )
            for sign in 1, -1:
                maps.append(
                    graph.add_sum(WeightedSum((*trace.taps, (gap, 0, 0, sign))), SIGNED_QUANTIZER)
                )
        return maps


@dataclass(frozen=True, repr=False)
class Lines(Feature):
    """The mean along the brightest line through the pixel, minus the local mean and the pixel.

    The two maps respond to faint vessels and cracks. For dark ones, use ``of=Detail()``.

    Parameters
    ----------
    length : int, default 21
        Of the lines, in pixels.
    orientations : int, default 12
        The number of equally spaced directions, from 1 to 32.
    window, stride, of
        See `Feature`.
    """

    length: int = define_field(21, check_length)
    orientations: int = define_field(12, check_orientations)

    def _add_maps(self, graph: FeatureGraph, source: int) -> list[int]:
        blurred = add_gaussian(graph, source, 1)
        tap_count = min(self.length // 2 | 1, 63)
        means = make_line_means(blurred, self.length, self.orientations, tap_count)
        maximum = means[0]
        for mean in means[1:]:
            maximum = make_weighted_sum((graph.add_maximum(maximum, mean), 1))
        return [
            graph.add_sum(WeightedSum((*maximum.taps, (baseline, 0, 0, -1))), SIGNED_QUANTIZER)
            for baseline in (add_gaussian(graph, source, 4), blurred)
        ]


@dataclass(frozen=True, repr=False)
class Texture(Feature):
    """At each scale, the local mean of the absolute difference between the image and its blur.

    Parameters
    ----------
    scales : float or sequence of float, default (1, 4)
        The standard deviations of the blurs, in pixels.
    smoothing : float, default 8
        The standard deviation of the Gaussian that weights the mean.
    window, stride, of
        See `Feature`.
    """

    scales: Sequence[float] = define_field((1, 4), check_scales)
    smoothing: float = define_field(8, check_scale)

    def _add_maps(self, graph: FeatureGraph, source: int) -> list[int]:
        maps = []
        for scale in self.scales:
            high_pass = make_weighted_sum((source, 1), (add_gaussian(graph, source, scale), -1))
            magnitude = graph.add_hypot(high_pass, WeightedSum())
            maps.append(add_gaussian(graph, magnitude, self.smoothing, POSITIVE_QUANTIZER))
        return maps
