"""A sample of training pixels with their features."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from maxmorph._feature_graph.feature_view import ROW_SLACK, FeatureView
from maxmorph._utils.typing import Array


class SampleTable(NamedTuple):
    features: Array  # uint8 (sample, feature)
    labels: Array  # class indices
    weights: Array  # inverse sampling probabilities, scaled to a minimum of 1
    groups: Array  # the index of each sample's cross-validation group

    def select_rows(self, rows: Array | slice) -> SampleTable:
        return SampleTable(*(array[rows] for array in self))

    def select_features(self, indices: Sequence[int]) -> SampleTable:
        return self._replace(features=self.features.take(indices, axis=1))

    def merge_duplicates(self) -> SampleTable:
        """Return one row per distinct pair of features and label, with the summed weights."""
        keys = np.empty((len(self.labels), self.features.shape[1] + 1), np.uint8)
        keys[:, :-1], keys[:, -1] = self.features, self.labels
        rows = keys.view(f"V{keys.shape[1]}").ravel()
        _, first_rows, inverse = np.unique(rows, return_index=True, return_inverse=True)
        return self.select_rows(first_rows)._replace(weights=np.bincount(inverse, self.weights))

    def to_feature_view(self, indices: Sequence[int]) -> FeatureView:
        """Return the features at `indices` as an image of one row."""
        count = len(self.labels)
        memory = np.zeros((len(indices), count + ROW_SLACK), np.uint8)
        memory[:, :count] = self.features.take(indices, axis=1).T
        offsets = memory.shape[1] * np.arange(len(indices))
        return FeatureView(memory.ravel(), offsets, np.zeros_like(offsets), (1, count))
