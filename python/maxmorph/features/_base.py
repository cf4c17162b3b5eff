"""The base classes of features, and their addition to a feature graph."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from maxmorph._feature_graph.graph import (
    GREY,
    FeatureGraph,
    FeatureRef,
    Node,
    Quantizer,
)
from maxmorph._feature_graph.input_image import MAX_CHANNELS
from maxmorph._feature_graph.schedule import Schedule
from maxmorph._utils.errors import ArgumentTypeError
from maxmorph._utils.typing import Array
from maxmorph._utils.validation import check_choice, check_int
from maxmorph.features._parameters import (
    check_radius,
    check_window,
    define_field,
)

# Square roots give the finest quantization steps to responses near zero, which are the commonest.
SIGNED_QUANTIZER = Quantizer(256, 128, is_sqrt=True)
POSITIVE_QUANTIZER = Quantizer(512, is_sqrt=True)


def _check_source(name: str, value: Any) -> Any:
    if isinstance(value, ImageTransform):
        return value
    if isinstance(value, str):
        return check_choice(name, value, ("each", "grey", "guess"))
    if isinstance(value, Feature):
        raise ArgumentTypeError(
            name, f"must be a channel, Smoothed, Detail, Standardised or Difference, not {value}"
        )
    return check_int(name, value, 0)


@dataclass(frozen=True, kw_only=True, repr=False)
class Feature(ABC):
    """The base class of features, with the keyword arguments that all of them accept.

    Parameters
    ----------
    window : int, (int, int) or footprint, default 1
        The pixels at which the feature's maps are read, centred on element ``(h // 2, w // 2)``.
    stride : int, default 1
        The spacing of those pixels.
    of : {"each", "grey", "guess"}, int or Feature, default "each"
        The source image: each channel, the grey of all channels, one channel, or the output of a
        `Smoothed`, `Detail`, `Standardised` or `Difference`. "guess" is the previous level's
        probabilities, and implies at least two levels.
    """

    window: Any = define_field(1, check_window)  # noqa: RUF009
    stride: int = define_field(1, check_radius)
    of: str | int | ImageTransform = define_field("each", _check_source)  # noqa: RUF009
    # If true, the maps aggregate over the window, and are read at the centre pixel only.
    _aggregates_window: ClassVar[bool] = False

    def __post_init__(self) -> None:
        # A subclass may redeclare a field with a plain default, and keeps the inherited check.
        checks = {
            item.name: item.metadata["check"]
            for base in reversed(type(self).__mro__)
            if dataclasses.is_dataclass(base)
            for item in dataclasses.fields(base)
            if "check" in item.metadata
        }
        for name, check in checks.items():
            object.__setattr__(self, name, check(name, getattr(self, name)))

    def __repr__(self) -> str:
        def format_value(name: str) -> str:
            value = getattr(self, name)
            is_footprint = name == "window" and np.ndim(value) == 2
            return "<{}×{} footprint>".format(*np.shape(value)) if is_footprint else repr(value)

        fields = sorted(dataclasses.fields(self), key=lambda item: bool(item.kw_only))
        changed = [item.name for item in fields if getattr(self, item.name) != item.default]
        arguments = ", ".join(f"{name}={format_value(name)}" for name in changed)
        return f"{type(self).__name__}({arguments})"

    @property
    def halo(self) -> int:
        """The largest distance from a pixel at which the source affects its values."""
        graph = FeatureGraph()
        return Schedule(graph, add_feature(graph, self, MAX_CHANNELS, [Node("probability")])).halo

    def _check_channels(self, channel_count: int) -> None:
        if isinstance(self.of, int):
            check_int("of", self.of, 0, channel_count - 1)

    def _get_footprint(self) -> Array:
        if np.ndim(self.window) == 2:
            return np.array(self.window, bool)
        return np.ones(tuple(np.broadcast_to(self.window, 2)), bool)

    def _get_offsets(self) -> Array:
        footprint = self._get_footprint()
        offsets: Array = np.argwhere(footprint) - np.array(footprint.shape) // 2
        return offsets * self.stride

    @abstractmethod
    def _add_maps(self, graph: FeatureGraph, source: int) -> list[int]:
        """Add the feature's quantized maps of node `source`, and return their nodes."""


class ImageTransform(Feature):
    """A feature whose output is an image, and so can be another feature's `of`."""

    @abstractmethod
    def _add_image(self, graph: FeatureGraph, source: int) -> int:
        """Add the transform of node `source`, not quantized, and return its node."""

    def _add_maps(self, graph: FeatureGraph, source: int) -> list[int]:
        return [graph.add_quantized(self._add_image(graph, source))]


def add_feature(
    graph: FeatureGraph, feature: Feature, channel_count: int, guesses: Sequence[Node] = ()
) -> list[FeatureRef]:
    """Add `feature` to `graph`. ``of="guess"`` reads the probability nodes `guesses`."""
    feature._check_channels(channel_count)
    offsets = [(0, 0)] if feature._aggregates_window else feature._get_offsets().tolist()
    return [
        FeatureRef(node, *offset)
        for source in add_sources(graph, feature.of, channel_count, guesses)
        for node in feature._add_maps(graph, source)
        for offset in offsets
    ]


def add_sources(
    graph: FeatureGraph,
    of: str | int | ImageTransform,
    channel_count: int,
    guesses: Sequence[Node],
) -> list[int]:
    if isinstance(of, ImageTransform):
        of._check_channels(channel_count)
        sources = add_sources(graph, of.of, channel_count, guesses)
        return [of._add_image(graph, source) for source in sources]
    if of == "guess":
        return [graph.add_node(node) for node in guesses]
    if of == "each" and channel_count > 1:
        return [graph.add_channel(channel) for channel in range(channel_count)]
    if isinstance(of, str):
        return [graph.add_channel(GREY)]
    return [graph.add_channel(of)]


def get_root_source(feature: Feature) -> str | int:
    """Return the `of` at the end of a chain of image transforms."""
    return get_root_source(feature.of) if isinstance(feature.of, ImageTransform) else feature.of
