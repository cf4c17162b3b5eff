"""The initial layers of the pretrained models."""

from dataclasses import dataclass

import numpy as np

import maxmorph as mm
from maxmorph._utils.typing import Array


@dataclass(frozen=True)
class NoiseEstimator:
    """Three layers whose output is the mean of the channels plus the local noise level.

    A small net spends much of its capacity on telling noise from texture; this wider context gains
    0.15 dB at a sigma of 15. The first layer takes the magnitude of a high-pass filter. The others
    average it along rows and then columns, and select the quietest of `box_count` shifted boxes.
    All three are trained with the rest of the net.
    """

    window_size: int
    box_size: int
    box_count: int

    def make_layers(self, channel_count: int) -> list[mm.Layer]:
        # In colour, the difference between green and the other channels has the least texture.
        channel_weights = np.array([1] if channel_count == 1 else [-1, 2, -1])
        high_pass = np.multiply.outer(channel_weights, np.outer([1, -2, 1], [1, -2, 1]))
        magnitude = np.stack([high_pass, -high_pass]) / np.linalg.norm(high_pass)
        magnitude[..., 1, 1] += 1 / channel_count

        boxes = np.zeros((self.box_count, 1 + channel_count, 1, self.window_size))
        starts = np.linspace(0, self.window_size - self.box_size, self.box_count, dtype=int)
        for unit, start in zip(boxes, starts, strict=True):
            unit[0, :, start : start + self.box_size] = 1 / self.box_size
        # The image is subtracted before the averaging, and added again after it.
        boxes[:, 1:] = -boxes[:, :1] / channel_count
        boxes[:, 1:, :, self.window_size // 2] += 1 / channel_count
        return [
            _make_layer("convex", magnitude[None]),
            _make_layer("concave", boxes[None]),
            _make_layer("concave", boxes[None].swapaxes(3, 4)),
        ]


@dataclass(frozen=True)
class Architecture:
    """Layers of 5×5, convex and concave in turn, each with a skip from the input."""

    layer_count: int
    channels: int
    units: int
    input_channels: int = 1
    noise_estimator: NoiseEstimator | None = None

    def make_net(self) -> mm.FilterNet:
        net = mm.FilterNet(
            (["convex", "concave"] * self.layer_count)[: self.layer_count],
            5,
            self.units,
            channels=self.channels,
            input_channels=self.input_channels,
            skip=True,
            equivariant=True,
        )
        if self.noise_estimator:
            # The estimate becomes input channel 0, and the last hidden channel starts as its copy.
            kind, weights, _ = net.layers[0]
            weights = np.insert(weights, 0, 0, axis=2)
            weights[-1, :, 0, 2, 2] += 1
            weights[-1, :, 1 + (self.channels - 1) % self.input_channels, 2, 2] -= 1
            estimator = self.noise_estimator.make_layers(self.input_channels)
            net.layers = [*estimator, _make_layer(kind, weights), *net.layers[1:]]
        return net


def expand_to_colour(grey_layers: list[mm.Layer], chroma_side_tap: float) -> list[mm.Layer]:
    """Return layers that apply `grey_layers` to the mean of RGB, and a linear filter to chroma.

    The grey net's image channels become three each. Chroma is the same in all units of a channel,
    so it commutes with their maximum.
    """
    taps = np.array([0, chroma_side_tap, 1 - 2 * chroma_side_tap, chroma_side_tap, 0])
    chroma_weights = (np.eye(3) - 1 / 3)[:, None, :, None, None] * np.outer(taps, taps)
    layers = []
    for kind, grey_weights, _ in grey_layers:
        output_count, _, input_count = grey_weights.shape[:3]
        repeats = np.ones(input_count, int)
        repeats[[0, -1]] = 3  # the first channel is the image's estimate, and the last its skip
        weights = np.repeat(grey_weights / repeats[:, None, None], repeats, axis=2)
        weights = np.repeat(weights, [3] + [1] * (output_count - 1), axis=0)
        weights[:3, :, :3] += chroma_weights
        layers.append(_make_layer(kind, weights))
    return layers


def _make_layer(kind: str, weights: Array) -> mm.Layer:
    return mm.Layer(kind, weights.astype(np.float32), np.zeros(weights.shape[:2], np.float32))
