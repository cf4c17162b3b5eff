"""Sampling probabilities for training pixels, scaled to an expected sample count."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from maxmorph._data.label_encoding import IGNORED
from maxmorph._utils.typing import Array
from maxmorph._w_operator.training.sample_table import SampleTable


class ClassSampler(NamedTuple):
    probabilities: Array  # indexed by class; 0 for IGNORED

    def compute_probabilities(self, labels: Array, predicted: Array | None) -> Array:
        return np.asarray(self.probabilities.take(labels))


class UncertaintySampler(NamedTuple):
    """Samples by the square root of the previous level's error, and by at least `min_priority`."""

    scale: float
    min_priority: float

    def compute_probabilities(self, labels: Array, predicted: Array | None) -> Array:
        """`predicted` holds the previous level's probabilities, with a leading class axis."""
        assert predicted is not None
        errors = np.ones(labels.shape, np.float32)
        for class_index, probabilities in enumerate(predicted):
            errors -= probabilities * (labels == class_index)
        priorities = np.sqrt(np.maximum(errors, self.min_priority**2, out=errors), out=errors)
        priorities *= labels != IGNORED
        priorities *= self.scale
        return np.asarray(priorities)


# A result above 1 counts as 1.
type Sampler = ClassSampler | UncertaintySampler


def make_class_sampler(
    class_counts: Array, sample_count: int, is_balanced: bool, copy_count: int = 1
) -> ClassSampler:
    """Sample uniformly or, if `is_balanced`, by the inverse square root of a class's size."""
    priorities = np.maximum(class_counts, 1) ** (-0.5 if is_balanced else 0.0)
    scale = _solve_scale(priorities, class_counts * copy_count, sample_count)
    probabilities = np.zeros(IGNORED + 1, np.float32)
    probabilities[: len(class_counts)] = priorities * scale
    return ClassSampler(probabilities)


def make_uncertainty_sampler(
    samples: SampleTable,
    oof_probabilities: Array,
    pixel_count: int,
    sample_count: int,
    min_priority: float,
) -> UncertaintySampler:
    """`samples` and their out-of-fold probabilities represent all `pixel_count` pixels."""
    unscaled = UncertaintySampler(1.0, min_priority)
    priorities = unscaled.compute_probabilities(samples.labels, oof_probabilities)
    counts = samples.weights * pixel_count / samples.weights.sum()
    return unscaled._replace(scale=_solve_scale(priorities, counts, sample_count))


def _solve_scale(priorities: Array, counts: Array, sample_count: int) -> float:
    """Return the s for which `counts` times min(s * `priorities`, 1) sums to `sample_count`."""
    low, high = 0.0, 1.001 / float(priorities.min())
    for _ in range(30):
        middle = (low + high) / 2
        if (counts * np.minimum(middle * priorities, 1)).sum() > sample_count:
            high = middle
        else:
            low = middle
    return high
