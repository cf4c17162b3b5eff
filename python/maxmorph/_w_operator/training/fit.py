"""The steps of `WOperator.fit`."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from maxmorph._w_operator.config import OperatorConfig
from maxmorph._w_operator.inference import FittedState
from maxmorph._w_operator.levels import Level
from maxmorph._w_operator.training import thresholds
from maxmorph._w_operator.training.budget import TimeBudget
from maxmorph._w_operator.training.candidates import make_context_features
from maxmorph._w_operator.training.context import FitContext, FittedLevel
from maxmorph._w_operator.training.dataset import TrainingSet
from maxmorph._w_operator.training.feature_selection import select_features
from maxmorph._w_operator.training.hints import make_label_hints
from maxmorph._w_operator.training.noise_floor import set_noise_floors
from maxmorph._w_operator.training.stacking import LevelStack
from maxmorph.features import Feature
from maxmorph.features._base import get_root_source


class _FitResult(NamedTuple):
    levels: list[FittedLevel]
    decision_threshold: float = 0.5
    early_exit_threshold: float = 1.0


def fit_operator(
    dataset: TrainingSet,
    config: OperatorConfig,
    rng: np.random.Generator,
    budget: TimeBudget,
    report_progress: Callable[[float, str], None],
) -> FittedState:
    context = FitContext(dataset, config, rng, budget, report_progress)
    if config.selects_features:
        features = select_features(context)
    else:
        features = set_noise_floors(context, config.build_features())
    image_features = [x for x in features if get_root_source(x) != "guess"]
    context_features = [x for x in features if get_root_source(x) == "guess"]
    is_default = config.selects_features and context.is_boosting and not context.has_sparse_labels
    if is_default or context_features or (config.levels or 1) > 1:
        result = _fit_stacked_levels(context, image_features, context_features, is_default)
    else:
        result = _FitResult([_fit_single_level(context, image_features)])
    graph, ref_lists = context.graph.extract_subgraph([x.level.refs for x in result.levels])
    classifiers = [x.level.classifier for x in result.levels]
    report_progress(1, "")
    return FittedState(
        config=config,
        input_spec=dataset.input_spec,
        classes=dataset.classes,
        background_class=dataset.background_class,
        constant_value=dataset.constant_value,
        graph=graph,
        levels=list(map(Level, ref_lists, classifiers)),
        importances=[x.importances for x in result.levels],
        selection_results=context.selection_results,
        early_exit_threshold=result.early_exit_threshold,
        decision_threshold=result.decision_threshold if context.class_count == 2 else None,
        hints=make_label_hints(dataset),
    )


def _fit_single_level(context: FitContext, features: list[Feature]) -> FittedLevel:
    context.report_progress(0.4, "fitting")
    features_by_ref = context.add_features(features)
    samples = context.sample_by_class(
        list(features_by_ref),
        context.get_sample_count(len(features_by_ref)),
        context.budget.allocate(context.preset.sampling_time_fraction),
        is_weighted=context.is_boosting,
        max_area=max(context.preset.last_level_area, context.dataset.pixel_count),
    )
    return context.fit_level(context.learner, samples, features_by_ref, context.budget)


def _fit_stacked_levels(
    context: FitContext,
    image_features: list[Feature],
    context_features: list[Feature],
    is_default: bool,
) -> _FitResult:
    """Fit levels out of fold, and a last one on the pixels that they find hard."""
    dataset, preset, stack = context.dataset, context.preset, LevelStack(context)
    level_count = context.config.levels or (preset.auto_level_count if is_default else 2)

    def start_level(index: int) -> TimeBudget:
        context.report_progress(0.4 + 0.6 * index / level_count, f"level {index + 1}")
        return context.budget.allocate(1 / max(level_count - index, 2))

    # Even a single level is preceded by one that finds the hard pixels.
    stack.append_level(image_features, start_level(0))
    first = stack.fits[0]
    if is_default and context.config.levels is None and not first.has_errors:
        level_count = 1
    if level_count > 1 and not context_features:
        is_binary = dataset.input_spec.is_binary
        context_features = [*make_context_features(context.class_count, is_binary, image_features)]
    if is_default and level_count > 1 and dataset.constant_value is None:
        stack.early_exit_threshold = thresholds.tune_early_exit_threshold(
            preset, first.samples, first.probabilities, dataset.background_class
        )
    features = [*image_features, *context_features]
    for index in range(1, level_count - 1):
        stack.append_level(features, start_level(index))

    context.report_progress(1 - 0.6 / max(level_count, 2), "last level")
    features_by_ref = context.add_features(features, len(stack.fits))
    samples = stack.sample_hard_pixels(
        list(features_by_ref),
        context.get_sample_count(len(features_by_ref)),
        preset.last_level_area,
        context.budget.allocate(preset.sampling_time_fraction),
    )
    last = context.fit_level(context.learner, samples, features_by_ref, context.budget)
    decision_threshold, previous = 0.5, stack.fits[-1]
    if is_default and context.class_count == 2:
        decision_threshold = thresholds.tune_decision_threshold(
            preset, previous.samples, previous.probabilities
        )
    levels = [fit.full_level for fit in stack.fits[: level_count - 1]]
    return _FitResult([*levels, last], decision_threshold, stack.early_exit_threshold)
