"""Hints in the summary about targets that are valid, but probably not what the user meant."""

from __future__ import annotations

import numpy as np

from maxmorph._w_operator.training.dataset import TrainingSet
from maxmorph._w_operator.training.presets import DOMINANT_LABEL_FRACTION, MIN_INSTANCE_COUNT
from maxmorph.ndimage import label


def make_label_hints(dataset: TrainingSet) -> list[str]:
    hints, counts = [], dataset.labelled_counts
    if (fraction := counts.max() / dataset.pixel_count) >= DOMINANT_LABEL_FRACTION:
        value = dataset.classes[counts.argmax()].tolist()
        hints.append(
            f"Hint: label {value} covers {fraction:.1%} of the pixels. If it marks unlabelled "
            f"pixels, pass ignore_label={value} (--ignore-label on the command line)"
        )
    if len(counts) > MIN_INSTANCE_COUNT and _has_one_object_per_label(dataset):
        hints.append(
            "Hint: each label is one object, as in an instance mask. If the objects are of one "
            "class, give them one value, as in `labels > 0`"
        )
    return hints


def _has_one_object_per_label(dataset: TrainingSet) -> bool:
    labels, footprint = dataset.groups[0].labels, np.ones((3, 3), bool)
    return all(
        label(labels == index, footprint)[1] <= 1
        for index in range(len(dataset.classes))
        if index != dataset.background_class
    )
