"""Features whose output is an image, which other features can read."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass
from functools import partial

from maxmorph._feature_graph.filters import (
    add_gaussian,
)
from maxmorph._feature_graph.graph import (
    FULL_SCALE,
    MAX_HALO,
    FeatureGraph,
    FeatureRef,
    Quantizer,
    WeightedSum,
    make_weighted_sum,
)
from maxmorph._utils.validation import check_bool, check_int
from maxmorph.features._base import (
    ImageTransform,
    add_sources,
)
from maxmorph.features._parameters import (
    check_noise_floor,
    check_radius,
    check_scale,
    define_field,
)


@dataclass(frozen=True, repr=False)
class Smoothed(ImageTransform):
    """A Gaussian blur. With a `window` and a `stride` it gives wide context in few values.

    Parameters
    ----------
    scale : float, default 2
        The standard deviation, in pixels.
    window, stride, of
        See `Feature`.
    """

    scale: float = define_field(2, check_scale)

    def _add_image(self, graph: FeatureGraph, source: int) -> int:
        return add_gaussian(graph, source, self.scale)


@dataclass(frozen=True, repr=False)
class Difference(ImageTransform):
    """Half of the source minus a channel, around 128: ``Difference(2, of=0)`` is red minus blue.

    Parameters
    ----------
    channel : int, default 0
        The channel to subtract.
    window, stride, of
        See `Feature`.
    """

    channel: int = define_field(0, partial(check_int, lowest=0))

    def _check_channels(self, channel_count: int) -> None:
        super()._check_channels(channel_count)
        check_int("channel", self.channel, 0, channel_count - 1)

    def _add_image(self, graph: FeatureGraph, source: int) -> int:
        terms = (source, 0.5), (graph.add_channel(self.channel), -0.5)
        return graph.add_sum(make_weighted_sum(*terms, constant=128))


@dataclass(frozen=True, kw_only=True, repr=False)
class LocalNormalization(ImageTransform):
    """A transform that divides by the hypotenuse of a local amplitude and `noise_floor`."""

    noise_floor: float | None = define_field(None, check_noise_floor)

    @abstractmethod
    def _add_amplitude(self, graph: FeatureGraph, source: int) -> int | None:
        """Add the local amplitude from 0 to `FULL_SCALE`; return None if there is no division."""

    def _add_divisor(self, graph: FeatureGraph, amplitude: int, default_floor: float) -> int:
        floor = WeightedSum(constant=FULL_SCALE * (self.noise_floor or default_floor))
        return graph.add_hypot(make_weighted_sum((amplitude, 1)), floor)


def add_amplitudes(
    graph: FeatureGraph, feature: LocalNormalization, channel_count: int
) -> list[FeatureRef]:
    """Add the maps that `feature` divides by. A value v stands for (v / 255)**2 of full scale."""
    quantizer = Quantizer(FULL_SCALE, is_sqrt=True)
    return [
        FeatureRef(graph.add_sum(make_weighted_sum((amplitude, 1)), quantizer))
        for source in add_sources(graph, feature.of, channel_count, ())
        if (amplitude := feature._add_amplitude(graph, source)) is not None
    ]


@dataclass(frozen=True, repr=False)
class Detail(LocalNormalization):
    """A black top-hat divided by the local background: dark detail becomes bright on dark.

    Parameters
    ----------
    radius : int, default 15
        The background is the closing by a square of this radius.
    reach : int, default 0
        If nonzero, the result is divided by its maximum within this distance, so that faint and
        bold pages look alike.
    bright : bool, default False
        Invert the source first, to extract bright detail.
    noise_floor : float, optional
        With `reach`, the smallest divisor, as a fraction of the background. By default a fit
        takes it from its images, so that blank paper is not amplified more than they were.
    window, stride, of
        See `Feature`.
    """

    radius: int = define_field(15, check_radius)
    reach: int = define_field(0, partial(check_int, lowest=0, highest=MAX_HALO))
    bright: bool = define_field(False, check_bool)

    def _add_background(self, graph: FeatureGraph, source: int) -> tuple[int, int, int]:
        """Return the source in the polarity of dark detail, its blur, and that blur's closing."""
        if self.bright:
            source = graph.add_sum(make_weighted_sum((source, -1), constant=FULL_SCALE))
        # In uint8, because these nodes have the widest margins.
        blurred = add_gaussian(graph, source, 1, Quantizer())
        closing = graph.add_erosion(graph.add_dilation(blurred, self.radius), self.radius)
        return source, blurred, closing

    def _add_amplitude(self, graph: FeatureGraph, source: int) -> int | None:
        if not self.reach:
            return None
        _, blurred, closing = self._add_background(graph, source)
        top_hat = _add_relative_top_hat(graph, closing, blurred, Quantizer(FULL_SCALE))
        return graph.add_dilation(top_hat, self.reach)

    def _add_image(self, graph: FeatureGraph, source: int) -> int:
        image, _, closing = self._add_background(graph, source)
        background = add_gaussian(graph, closing, 2)
        if (amplitude := self._add_amplitude(graph, source)) is None:
            return graph.add_ratio(
                make_weighted_sum((background, 320), (image, -300), constant=160),
                make_weighted_sum((background, 1), constant=8),
            )
        top_hat = _add_relative_top_hat(graph, background, image)
        divisor = self._add_divisor(graph, amplitude, default_floor=0.1)
        return graph.add_ratio(
            make_weighted_sum((top_hat, 180 * FULL_SCALE), (divisor, 25)),
            make_weighted_sum((divisor, 1)),
        )


def _add_relative_top_hat(
    graph: FeatureGraph, background: int, image: int, quantizer: Quantizer | None = None
) -> int:
    # The constant limits the amplification of noise on a dark background.
    divisor = make_weighted_sum((background, 1), constant=8)
    return graph.add_ratio(make_weighted_sum((background, 1), (image, -1)), divisor, quantizer)


@dataclass(frozen=True, repr=False)
class Standardised(LocalNormalization):
    """The difference from the local mean, over the local mean absolute deviation, around 128.

    Parameters
    ----------
    scale : float, default 16
        The standard deviation of the Gaussian that weights both means, in pixels.
    noise_floor : float, optional
        The smallest divisor, as a fraction of the intensity range. By default a fit takes it from
        its images, so that flat areas are not amplified more than they were.
    window, stride, of
        See `Feature`.
    """

    scale: float = define_field(16, check_scale)

    def _add_residual(self, graph: FeatureGraph, source: int) -> int:
        mean = add_gaussian(graph, source, self.scale)
        return graph.add_sum(make_weighted_sum((source, 1), (mean, -1)))

    def _add_amplitude(self, graph: FeatureGraph, source: int) -> int:
        residual = make_weighted_sum((self._add_residual(graph, source), 1))
        return add_gaussian(graph, graph.add_hypot(residual, WeightedSum(constant=1)), self.scale)

    def _add_image(self, graph: FeatureGraph, source: int) -> int:
        amplitude = self._add_amplitude(graph, source)
        divisor = self._add_divisor(graph, amplitude, default_floor=1 / FULL_SCALE)
        return graph.add_ratio(
            make_weighted_sum((self._add_residual(graph, source), 20), (divisor, 128)),
            make_weighted_sum((divisor, 1)),
        )
