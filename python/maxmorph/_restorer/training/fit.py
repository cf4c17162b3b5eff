"""The steps of `Restorer.fit`."""

from __future__ import annotations

import math
import time
from functools import partial
from typing import Any

import numpy as np

from maxmorph._backend.registry import get_named_device
from maxmorph._restorer.inference import IDENTITY, FittedState
from maxmorph._restorer.training import paired_nets, self_supervised, sparse_damage
from maxmorph._restorer.training.dataset import Pair, prepare_dataset
from maxmorph._restorer.training.noise_model import estimate_noise_model
from maxmorph._restorer.training.search import Restore, Search
from maxmorph._utils.progress import show_progress
from maxmorph._utils.typing import ChannelAxis, Seed
from maxmorph._utils.validation import (
    check_data_range_argument,
    check_int,
    check_positive,
    make_generator,
)

_DEFAULT_PAIRED_SECONDS, _DEFAULT_SELF_SUPERVISED_SECONDS = 120.0, 25.0
# If the detector leads by this many dB, a net gets only this fraction of the budget.
_DECISIVE_GAIN, _SHORT_TRIAL_FRACTION = 3.0, 0.15


def fit_restorer(
    images: Any,
    targets: Any,
    *,
    seconds: float | None,
    steps: int | None,
    rng: Seed,
    data_range: float | None,
    channel_axis: ChannelAxis,
    progress: bool | None,
    device: str | None,
) -> FittedState:
    start_time, generator = time.perf_counter(), make_generator(rng)
    steps = None if steps is None else check_int("steps", steps)
    if seconds is not None:
        seconds = check_positive("seconds", seconds)
    elif steps is not None:
        seconds = math.inf
    else:
        seconds = _DEFAULT_SELF_SUPERVISED_SECONDS if targets is None else _DEFAULT_PAIRED_SECONDS
    get_named_device(device or "cpu")  # an unusable device is reported before any training
    data_range = check_data_range_argument(data_range)
    dataset = prepare_dataset(images, targets, data_range, channel_axis, generator)

    with show_progress(progress, "Training") as report_progress:
        make_search = partial(
            Search,
            dataset,
            seconds=seconds,
            steps=steps,
            device=device,
            rng=generator,
            report_progress=report_progress,
            start_time=start_time,
        )
        if targets is None:
            noise = estimate_noise_model([pair.image for pair in dataset.training], generator)
            search = make_search(self_supervised.make_risk_estimator(dataset, noise, generator))
            search.score_candidate(IDENTITY)
            self_supervised.try_denoisers(search, noise)
        else:
            search = make_search(partial(_compute_mean_squared_error, dataset.validation))
            search.score_candidate(IDENTITY)
            _try_paired_methods(search)
        report_progress(1, search.best.name)
    if search.best.net is not None and search.best.net.data_ranges:
        search.best.net.data_ranges = dict(dataset.data_ranges)  # it was trained on fractions
    return FittedState(
        search.best, dataset.channel_count, dataset.data_ranges, targets is None, search.scores
    )


def _try_paired_methods(search: Search) -> None:
    if all(np.array_equal(*pair) for pair in search.dataset.training):
        return
    initial_name = paired_nets.try_pretrained_nets(search)
    score_without_detector, net_seconds = search.scores[search.best.name], math.inf
    if sparse_damage.is_sparse(search.dataset.training):
        sparse_damage.try_detector(search)
        if search.scores[search.best.name] > score_without_detector + _DECISIVE_GAIN:
            net_seconds = _SHORT_TRIAL_FRACTION * search.seconds
    paired_nets.try_trained_net(search, initial_name, net_seconds)


def _compute_mean_squared_error(pairs: list[Pair], restore: Restore) -> float:
    total = sum(np.square(restore(image) - target).sum(dtype=np.float64) for image, target in pairs)
    return float(total) / sum(pair.target.size for pair in pairs)
