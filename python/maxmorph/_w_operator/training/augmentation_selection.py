"""Selects the augmentations that preserve the labels."""

from __future__ import annotations

from maxmorph._w_operator.training.augmentation import Augmentation
from maxmorph._w_operator.training.budget import TimeBudget
from maxmorph._w_operator.training.candidate_scorer import (
    CandidateScorer,
    record_results,
    sample_features,
)
from maxmorph._w_operator.training.candidates import FeatureGroup
from maxmorph._w_operator.training.context import FitContext
from maxmorph._w_operator.training.presets import AUGMENTATION_PRESET
from maxmorph.features import Detail


def select_augmentation(
    context: FitContext, scorer: CandidateScorer, features: FeatureGroup, budget: TimeBudget
) -> Augmentation:
    """Accept each augmentation whose harm on unaugmented pixels is within its tolerance.

    The folds are pooled, because an augmentation can make one image contradict another.
    """
    options = _make_augmentation_options(context, features)
    selected = Augmentation()
    for name, (option, tolerance) in options.items():
        is_selected = option.adds_noise  # the default if there is no time left
        if not budget.is_spent:
            augmented = sample_features(context, features, option, budget)
            score = scorer.score_training_samples(features, augmented)
            is_selected = not scorer.score_pooled(features).is_better(score, tolerance)
            record_results(context, {name: score}, name if is_selected else None)
        if is_selected:
            selected = Augmentation(*map(max, selected, option))
    return selected


def _make_augmentation_options(
    context: FitContext, features: FeatureGroup
) -> dict[str, tuple[Augmentation, float]]:
    """Return each candidate by name, with the fraction of the loss that it may cost."""
    preset, dataset = AUGMENTATION_PRESET, context.dataset
    if dataset.image_count > preset.max_image_count:
        return {}
    if dataset.input_spec.is_binary:
        return {"flips": (Augmentation(flips=True), 0)}
    options = {"flips": (Augmentation(flips=True), preset.tolerance)}
    # Division by the local contrast makes the features invariant to it. But it amplifies
    # background textures, of which a few images show too few.
    if any(isinstance(x.of, Detail) and x.of.reach for x in features):
        if dataset.image_count <= preset.max_noise_image_count:
            options["noise"] = Augmentation(adds_noise=True), preset.noise_tolerance
    elif context.has_background:  # otherwise only its intensity tells the class of a flat field
        options["random intensities"] = Augmentation(varies_intensity=True), preset.tolerance
    return options
