"""Selects the first level's features by cross-validation."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from maxmorph._w_operator.training import candidates
from maxmorph._w_operator.training.augmentation_selection import select_augmentation
from maxmorph._w_operator.training.budget import TimeBudget
from maxmorph._w_operator.training.candidate_scorer import (
    CandidateScorer,
    record_results,
)
from maxmorph._w_operator.training.candidates import FeatureGroup
from maxmorph._w_operator.training.context import FitContext
from maxmorph._w_operator.training.cross_validation import Score
from maxmorph._w_operator.training.dataset import has_thin_foreground
from maxmorph._w_operator.training.noise_floor import set_noise_floors
from maxmorph.features import Feature
from maxmorph.features._base import ImageTransform


def select_features(context: FitContext) -> list[Feature]:
    """Return the first level's features, and set `context.augmentation`.

    Candidates that the time budget does not reach are rejected.
    """
    spec, window = context.dataset.input_spec, context.config.window
    if context.has_sparse_labels:  # too few independent pixels to compare models
        return list(candidates.make_sparse_features(spec.channel_count, window))
    budget = context.budget.allocate(context.preset.selection_time_fraction)
    context.report_progress(0, "selecting features")
    if spec.is_binary:
        groups = candidates.make_binary_candidates(window)
        scorer = CandidateScorer(context, groups.values(), budget)
        name = _select_best(context, scorer, groups, budget, 0, requires_consistency=False)
        selected = groups[name]
    else:
        overtime = context.budget.allocate(context.preset.selection_cutoff_fraction)
        transform = _select_transform(context, budget)
        context.report_progress(0.1, "selecting features")
        scorer, selected = _select_intensity_features(context, transform, budget, overtime)
    context.report_progress(0.3, "selecting augmentations")
    context.augmentation = select_augmentation(context, scorer, selected, budget)
    return list(selected)


def _select_transform(context: FitContext, budget: TimeBudget) -> ImageTransform:
    """Select an invariant transform of grey, and then the channel that replaces grey in it."""
    preset, channel_count = context.preset, context.dataset.input_spec.channel_count

    def select_from(transforms: dict[str, ImageTransform]) -> ImageTransform:
        groups = {name: candidates.make_probe(x) for name, x in transforms.items()}
        scorer = CandidateScorer(context, groups.values(), budget, preset.source_sample_count)
        return transforms[_select_best(context, scorer, groups, budget, preset.min_gain)]

    transforms = set_noise_floors(context, candidates.make_transforms())
    transform = select_from({repr(x): x for x in transforms})
    if channel_count == 1 or budget.is_spent:
        return transform
    by_channel = {f"channel {i}": replace(transform, of=i) for i in range(channel_count)}
    return select_from({"grey": transform, **by_channel})


def _select_intensity_features(
    context: FitContext, transform: ImageTransform, budget: TimeBudget, overtime: TimeBudget
) -> tuple[CandidateScorer, FeatureGroup]:
    preset, window = context.preset, context.config.window
    raw = candidates.make_raw_features(context.dataset.input_spec.channel_count, window)
    plain, invariant = "raw pixels + filter bank", "filter bank of Detail"
    suffix = " + wide context"
    banks = {
        plain: candidates.make_filter_bank(transform.of, window) + raw,
        invariant: candidates.make_filter_bank(transform, window),
    }
    for name, source in (plain, transform.of), (invariant, transform):
        banks[name + suffix] = banks[name] + candidates.make_wide_features(source)
    scorer = CandidateScorer(context, banks.values(), budget)
    banks["raw pixels"] = raw

    def select_bank(names: Sequence[str], budget: TimeBudget, min_gain: float) -> str:
        groups = {name: banks[name] for name in names}
        return _select_best(context, scorer, groups, budget, min_gain, requires_consistency=False)

    names = [plain + suffix, invariant + suffix]
    if not overtime.is_spent and _favours_invariance(context, scorer.score_group(banks[names[1]])):
        names.reverse()
    min_gain = preset.min_bank_gain if context.has_background else preset.min_invariant_gain
    # This choice matters most, and may overrun the selection's budget.
    name = select_bank(names, overtime, min_gain)
    if budget.is_spent:
        return scorer, banks[name]
    name = select_bank([name.removesuffix(suffix), name], TimeBudget(), preset.min_gain)
    if name.startswith(plain):
        groups = {"raw pixels": raw, name: banks[name]}
        return scorer, groups[_select_best(context, scorer, groups, TimeBudget(), 0)]
    if select_bank([name, "raw pixels"], TimeBudget(), preset.min_bank_gain) != name:
        return scorer, raw
    # Only intensities may tell one image's objects from another's. No held-out image shows that.
    scores = {x: scorer.score_pooled(banks[x]) for x in (name, "raw pixels")}
    if scores["raw pixels"].is_better(scores[name], preset.min_pooled_gain):
        record_results(context, scores, "raw pixels")
        return scorer, raw
    groups = {name: banks[name], f"{name} + raw pixels": banks[name] + raw}
    return scorer, groups[_select_best(context, scorer, groups, budget, preset.min_bank_gain)]


def _favours_invariance(context: FitContext, score: Score) -> bool:
    """Return whether the invariant bank, which has `score`, wins a tie with the plain one.

    Ties are common, because held-out images seldom show another illumination or a larger object.
    That bank takes every flat field for background, and a faint look-alike for an object.
    """
    fails_on_a_group = score.losses.max() > score.prior_loss
    return context.has_background and not fails_on_a_group and has_thin_foreground(context.dataset)


def _select_best(
    context: FitContext,
    scorer: CandidateScorer,
    groups: Mapping[str, FeatureGroup],
    budget: TimeBudget,
    min_gain: float,
    *,
    requires_consistency: bool = True,
) -> str:
    """Return the name of the first group, unless a later one is better; see `Score`."""
    scores, best = dict[str, Score](), next(iter(groups))
    if budget.is_spent:
        return best
    for name, group in groups.items():
        if len(scores) > 1 and budget.is_spent:
            break
        score = scores[name] = scorer.score_group(group)
        if score.is_better(scores[best], min_gain) and (
            not requires_consistency or score.is_consistently_better(scores[best])
        ):
            best = name
    record_results(context, scores, best)
    return best
