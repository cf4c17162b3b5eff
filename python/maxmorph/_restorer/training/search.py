"""The budget, the progress and the scored candidates of one fit."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from maxmorph._filter_net.layers import compute_halo
from maxmorph._filter_net.model import FilterNet
from maxmorph._restorer.inference import IDENTITY, FittedState, Method, restore_image
from maxmorph._restorer.training.dataset import Dataset
from maxmorph._utils.typing import Array

type Restore = Callable[[Array], Array]

# A multiple of the spectral kernel's 16-pixel tiles for 5×5 windows.
PATCH_SIZE = 64
_PATCHES_PER_STEP = 4
# A later candidate is more complex, so it must be better by this many dB.
_MIN_GAIN = 0.02
_MIN_ERROR = 1e-20


@dataclass
class Search:
    """`seconds` is infinite if only `steps` limits the fit."""

    dataset: Dataset
    # Returns the validation mean squared error of a function of planes.
    compute_error: Callable[[Restore], float]
    seconds: float
    steps: int | None
    device: str | None
    rng: np.random.Generator
    report_progress: Callable[[float, str], None]
    start_time: float
    best: Method = IDENTITY
    scores: dict[str, float] = field(default_factory=dict)
    _validation_seconds: float = 0.0

    @property
    def remaining_seconds(self) -> float:
        """The time that is left after two more validations."""
        elapsed = time.perf_counter() - self.start_time
        return self.seconds - elapsed - 2 * self._validation_seconds

    def score_candidate(self, method: Method) -> float:
        """Record and return the validation PSNR, and select `method` if it is the best so far."""
        if (score := self._compute_score(method)) == -math.inf:
            return score
        self.scores[method.name] = score
        if score > self.scores[self.best.name] + _MIN_GAIN:
            self.best = method
        elapsed = time.perf_counter() - self.start_time
        self.report_progress(min(elapsed / self.seconds, 1), self.best.name)
        return score

    def replace_best(self, method: Method) -> None:
        """Select a refit of the best candidate on all pixels, unless it scores worse.

        Its own score is optimistic, so the recorded one stays.
        """
        if self._compute_score(method) >= self.scores[self.best.name]:
            self.best = method

    def _compute_score(self, method: Method) -> float:
        state, start = FittedState(method, self.dataset.channel_count, {}), time.perf_counter()
        error = self.compute_error(lambda planes: restore_image(state, planes, None, 1.0, -3))
        self._validation_seconds = max(self._validation_seconds, time.perf_counter() - start)
        return -10 * math.log10(max(error, _MIN_ERROR)) if math.isfinite(error) else -math.inf

    def train_net(
        self,
        net: FilterNet,
        images: Array,
        targets: Array,
        max_seconds: float,
        max_steps: int | None = None,
    ) -> bool:
        """Train on patches (N, C, H, W), and return whether there was time and it converged."""
        seconds = 0.95 * min(max_seconds, self.remaining_seconds)
        if seconds <= 0:
            return False
        self.report_progress(
            1 - min(self.remaining_seconds / min(self.seconds, 1e9), 1), "training"
        )
        # With its halo a patch is a whole image, all of whose pixels count in the loss.
        size, halo = max(images.shape[-2:]), compute_halo(net.layers)
        side = max(size - 2 * halo, 1)
        # `fit` takes more patches from images that are smaller than a patch with its halo.
        batch_size = math.ceil(_PATCHES_PER_STEP * (size / (side + 2 * halo)) ** 2)
        try:
            net.fit(
                images,
                targets,
                steps=min(filter(None, [self.steps, max_steps]), default=None),
                seconds=seconds if math.isfinite(seconds) else None,
                loss="rms",
                patch=side,
                batch=batch_size,
                rng=self.rng,
                data_range=1.0,
                channel_axis=1,
                progress=False,
                device=self.device,
            )
        except FloatingPointError:
            return False
        return True

    def get_patch_count(self) -> int:
        """Return a number of training patches that the budget can use."""
        return int(max(min(2000, 40 * self.seconds, _PATCHES_PER_STEP * (self.steps or 2000)), 16))
