"""The input of a feature graph: an image and the linear map of its values to 0..255."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from maxmorph import _cpu
from maxmorph._arrays.dtypes import to_kernel_dtype
from maxmorph._feature_graph.graph import GREY
from maxmorph._feature_graph.tiling import Box
from maxmorph._utils.typing import Array

MAX_CHANNELS = 64
# A buffer, and the top, bottom, left and right of the part to compute. The rest is mirrored.
type Frame = tuple[Array, int, int, int, int]


def is_binary_image(channels: Array) -> bool:
    """Return whether each pixel is zero in all channels, or one other value in all of them."""
    if channels.dtype != bool and np.count_nonzero(channels) != np.count_nonzero(
        channels == (channels.max(initial=0) or 1)
    ):
        return False
    return has_equal_channels(channels)


def has_equal_channels(channels: Array) -> bool:
    return all(np.array_equal(channels[0], channel) for channel in channels[1:])


class InputImage(NamedTuple):
    channels: Array  # (channel, row, column)
    # The pixel values that map to 0 and 255. None for a binary image: nonzero maps to 255.
    limits: tuple[float, float] | None

    @property
    def box(self) -> Box:
        return Box(0, self.channels.shape[1], 0, self.channels.shape[2])

    def find_pixels(self, box: Box, *, is_nonzero: bool) -> Array:
        """Return the mask of the nonzero pixels of a binary image, or of the zero ones."""
        pixels = self.channels[0][box.slices]
        return np.asarray(pixels != 0 if is_nonzero else pixels == 0)

    def load_channel(self, channel: int, box: Box, output: Frame) -> None:
        """Write a channel, scaled to 0..255. A one-channel image serves every channel index."""
        pixels = self.channels[:, *box.slices]
        if self.limits is None:
            pixels = self.find_pixels(box, is_nonzero=True)[None]
        elif channel != GREY:
            pixels = pixels[channel % len(pixels), None]
        low, high = self.limits or (0.0, 1.0)
        # The kernel computes in float32, which cannot resolve an extreme scale or a large offset.
        if not max(1e-30, abs(low) / 1024) < high - low < 1e30:
            pixels, low, high = (pixels - np.float64(low)) / (high - low), 0.0, 1.0
        _cpu.load_channel(to_kernel_dtype(pixels), low, high, output)
