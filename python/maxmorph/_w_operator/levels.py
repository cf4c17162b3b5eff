"""The levels of an operator: pixel classifiers, the features that they read, and their cascade."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from maxmorph._feature_graph.executor import GraphExecutor
from maxmorph._feature_graph.feature_view import FeatureView
from maxmorph._feature_graph.graph import FeatureRef
from maxmorph._feature_graph.input_image import InputImage
from maxmorph._feature_graph.tiling import Box
from maxmorph._utils.typing import Array

MAX_LEVELS = 4


class PixelClassifier(Protocol):
    """Pixels outside `mask` are not classified: they get `fill_class` with probability 1."""

    def predict_proba(
        self, features: FeatureView, mask: Array | None = None, fill_class: int = 0
    ) -> Array:
        """Return (class, row, column) probabilities in `features.allocate_probabilities`."""

    def predict(
        self,
        features: FeatureView,
        mask: Array | None,
        fill_class: int,
        codes: Array,
        threshold: float | None = None,
    ) -> Array:
        """Return, for each pixel, the uint8 in `codes` that `select_classes` would index."""


def select_classes(probabilities: Array, threshold: float | None) -> Array:
    """Return the index of the most probable class, or whether class 1 exceeds `threshold`."""
    if threshold is None:
        return np.asarray(probabilities.argmax(0))
    return np.asarray(probabilities[1] > threshold).view(np.uint8)


class Level(NamedTuple):
    refs: list[FeatureRef]
    classifier: PixelClassifier


class ConstantLabelValue(NamedTuple):
    """The value of a binary input, zero or nonzero, whose pixels all have the same class."""

    is_nonzero: bool
    class_index: int

    def find_other_pixels(self, image: InputImage, box: Box) -> Array:
        return image.find_pixels(box, is_nonzero=not self.is_nonzero)


class Cascade(NamedTuple):
    """The levels before the last one, and the rules by which a level skips pixels."""

    levels: Sequence[Level]
    constant_value: ConstantLabelValue | None
    background_class: int
    # A level is skipped where the previous one's background probability exceeds this.
    early_exit_threshold: float

    def compute_features(
        self, executor: GraphExecutor, image: InputImage, tile: Box
    ) -> Array | None:
        """Compute the executor's maps on `tile`; return `levels[-1]`'s probabilities, if it ran."""
        outputs: dict[int, tuple[Box, Array]] = {}

        def get_output(index: int, box: Box) -> Array | None:
            if index not in outputs or box.intersect(outputs[index][0]) != box:
                return None
            outer, probabilities = outputs[index]
            return probabilities[:, *box.translate(-outer.top, -outer.left).slices]

        def predict_level(index: int, box: Box) -> Array:
            refs, classifier = self.levels[index]
            features, previous = executor.get_feature_view(refs, box), get_output(index - 1, box)
            outputs[index] = box, self.predict_proba(classifier, features, image, box, previous)
            return outputs[index][1]

        executor.compute_tile(image, tile, predict_level)
        return get_output(len(self.levels) - 1, tile)

    @property
    def fill_class(self) -> int:
        """The class of the pixels that a level skips."""
        constant = self.constant_value
        return self.background_class if constant is None else constant.class_index

    def find_required_pixels(
        self, image: InputImage, box: Box, previous: Array | None, mask: Array | None = None
    ) -> Array | None:
        """Return the pixels of `mask` to classify, given the `previous` level's probabilities."""
        if self.constant_value is not None:
            required = self.constant_value.find_other_pixels(image, box)
        elif previous is not None and self.early_exit_threshold < 1:
            required = previous[self.background_class] <= self.early_exit_threshold
        else:
            return mask
        return required if mask is None else required & mask

    def predict_proba(
        self,
        classifier: PixelClassifier,
        features: FeatureView,
        image: InputImage,
        box: Box,
        previous: Array | None,
        mask: Array | None = None,
    ) -> Array:
        """Return a level's probabilities. Pixels that exit early keep the `previous` ones."""
        required = self.find_required_pixels(image, box, previous, mask)
        probabilities = classifier.predict_proba(features, required, self.fill_class)
        if previous is not None and required is not None and self.constant_value is None:
            np.copyto(probabilities, previous, where=~required)
        return probabilities
