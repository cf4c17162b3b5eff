"""The features of a rectangle of pixels, read in place from the feature maps."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from maxmorph._utils.typing import Array

ROW_SLACK = 64  # kRowSlack of csrc/cpu/simd/kernel_table.h


def round_up_width(width: int) -> int:
    return -(-width // ROW_SLACK) * ROW_SLACK


class FeatureView(NamedTuple):
    """Feature f of pixel (y, x) is `memory[offsets[f] + y * pitches[f] + x]`."""

    memory: Array
    offsets: Array
    pitches: Array
    shape: tuple[int, int]

    def gather_features(self, rows: Array, columns: Array) -> Array:
        """Return a (pixel, feature) table for the pixels at `rows` and `columns`."""
        table = np.empty((len(self.offsets), len(rows)), np.uint8)
        for pitch in np.unique(self.pitches):
            indices = rows * pitch + columns
            for i in np.flatnonzero(self.pitches == pitch):
                self.memory[self.offsets[i] :].take(indices, out=table[i], mode="clip")
        return table.T

    def allocate_probabilities(self, class_count: int) -> Array:
        """Return an uninitialized (class, row, padded column) array that kernels may overrun."""
        shape = class_count, self.shape[0], round_up_width(self.shape[1])
        return np.empty(math.prod(shape) + ROW_SLACK, np.float32)[:-ROW_SLACK].reshape(shape)
