"""The training loop. It synchronises with the device only between rounds of steps."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from maxmorph._arrays.namespace import to_host
from maxmorph._backend.device import GraphRunner
from maxmorph._filter_net.layers import Layer
from maxmorph._filter_net.training.checkpoint import Checkpoint, TrainingState
from maxmorph._filter_net.training.config import TrainingConfig
from maxmorph._filter_net.training.patch_sampler import Batch, PatchSampler
from maxmorph._filter_net.training.step import STEPS_PER_SYNC, Trainer
from maxmorph._utils.blas_threads import single_blas_thread
from maxmorph._utils.progress import show_progress
from maxmorph._utils.typing import Array

# Dead units are reinitialised after each round until this fraction of the fit; then it converges.
_REINITIALIZE_UNTIL = 0.8
_VALIDATION_COUNT = 20
# A loss has diverged if it exceeds both this value and this multiple of the initial loss.
_DIVERGED_LOSS, _DIVERGED_RATIO = 0.1, 4


class History(NamedTuple):
    """The record of a fit. Errors are for intensities from 0 to 1.

    Attributes
    ----------
    loss : ndarray
        The mean squared error of each step.
    seconds : float
        The duration of the steps.
    validation : dict
        From a number of steps to the loss on the validation patches after them.
    """

    loss: Array
    seconds: float
    validation: dict[int, float]


class TrainingLoop:
    """Calls `store_layers(layers, step)` whenever the layers pass the loss check and validation."""

    def __init__(
        self,
        trainer: Trainer,
        sampler: PatchSampler,
        validation_batches: list[Batch],
        config: TrainingConfig,
        store_layers: Callable[[list[Layer], int], None],
        checkpoint: Checkpoint | None,
    ) -> None:
        self._trainer, self._sampler, self._validation_batches = (
            trainer,
            sampler,
            validation_batches,
        )
        self._config, self._store_layers, self._checkpoint = config, store_layers, checkpoint
        self._step, self._seconds = 0, 0.0
        self._losses = np.empty(0, np.float32)  # its capacity exceeds the step
        self._validation_losses: dict[int, float] = {}
        self._initial_parameters = self._best_parameters = to_host(trainer.parameters).copy()
        self._best_step = 0

    def run_rounds(self, progress: bool | None) -> History:
        checkpoint = self._checkpoint
        with (
            single_blas_thread,
            show_progress(progress, "Training") as update_progress,
            np.errstate(all="ignore"),  # the loss check reports an overflow
            self._trainer.device.capture_graphs() as run_graph,
        ):
            if checkpoint and checkpoint.state:
                self._set_state(checkpoint.state)
            elif self._validation_batches:
                self._validation_losses[0] = self._compute_validation_loss()
                self._store_best_parameters(self._initial_parameters, 0)
            start_time = time.perf_counter() - self._seconds
            try:
                while True:
                    if checkpoint:
                        checkpoint.save_if_due(self._get_state())
                    if self._get_progress() >= 1:
                        break
                    psnr = -10 * np.log10(self._run_round(run_graph, start_time).mean())
                    update_progress(min(self._get_progress(), 1), f"{psnr:.2f} dB")
            finally:
                if checkpoint:
                    checkpoint.save_state()
        losses = self._losses[: self._step].astype(float)
        return History(losses, self._seconds, self._validation_losses)

    def _get_progress(self) -> float:
        return max(self._step / self._config.max_steps, self._seconds / self._config.max_seconds)

    def _estimate_total_steps(self) -> float:
        in_time = self._step * self._config.max_seconds / self._seconds if self._step else math.inf
        return min(self._config.max_steps, in_time)

    def _run_round(self, run_graph: GraphRunner, start_time: float) -> Array:
        """Run up to STEPS_PER_SYNC steps, and return their losses and that of one more batch."""
        trainer, sampler, first_step = self._trainer, self._sampler, self._step
        # A function of the seed and the step, so that a resumed fit draws the same numbers.
        rng = np.random.default_rng([sampler.seed, first_step])

        def run_step() -> None:
            trainer.run_step(sampler.sample_batch(group, trainer.step, rng), is_refresh)

        trainer.begin_round(first_step, self._estimate_total_steps())
        while self._step < min(first_step + STEPS_PER_SYNC, self._config.max_steps):
            group = sampler.sample_group(rng)
            trainer.optimizer.prepare_step(self._step)
            is_refresh = trainer.optimizer.is_refresh_step(self._step)
            run_graph((group, is_refresh), run_step)
            self._step += 1
            if time.perf_counter() - start_time >= self._config.max_seconds:
                break
        trainer.correct_row_sums()
        # One more batch tests the last update.
        batch = sampler.sample_batch(group, trainer.step, rng)
        unit_usage = trainer.count_unit_usage(trainer.compute_gradients(batch))
        losses = to_host(trainer.losses)[: self._step - first_step + 1]
        self._seconds = time.perf_counter() - start_time

        if len(self._losses) <= self._step:
            self._losses = np.resize(self._losses, 2 * self._step + 1)
        self._losses[first_step : self._step + 1] = losses
        if not self._check_divergence(first_step, losses, batch) and self._passes_validation():
            self._store_best_parameters(to_host(trainer.parameters).copy(), self._step)
        if (
            trainer.optimizer.reinitializes_dead_units
            and self._get_progress() < _REINITIALIZE_UNTIL
        ):
            trainer.reinitialize_dead_units(unit_usage, rng)
        return losses

    def _check_divergence(self, first_step: int, losses: Array, last_batch: Batch) -> bool:
        """Return whether the last loss has diverged. Raise if the fit cannot recover."""
        diverged = ~(losses <= max(_DIVERGED_LOSS, _DIVERGED_RATIO * self._losses[0]))
        is_finite = np.isfinite(losses[-1])
        if diverged[-1] and is_finite:  # it may only be a hard batch
            initial_loss = self._trainer.compute_squared_error(self._initial_parameters, last_batch)
            diverged[-1] = losses[-1] > _DIVERGED_RATIO * initial_loss
        if diverged[-1] and (self._get_progress() >= 1 or not is_finite):
            raise FloatingPointError(
                f"the loss diverged at step {first_step + diverged.argmax() + 1}; the net keeps "
                "its last valid weights. Try a smaller learning_rate"
            )
        return bool(diverged[-1])

    def _passes_validation(self) -> bool:
        """Return whether a validation is due and gives the lowest loss, or none is configured."""
        if not self._validation_batches:
            return True
        interval = self._estimate_total_steps() / _VALIDATION_COUNT
        if self._get_progress() < 1 and self._step - max(self._validation_losses) < interval:
            return False
        best_loss = min(self._validation_losses.values())
        self._validation_losses[self._step] = self._compute_validation_loss()
        return self._validation_losses[self._step] < best_loss

    def _compute_validation_loss(self) -> float:
        return self._trainer.compute_mean_loss(self._validation_batches)

    def _store_best_parameters(self, parameters: Array, step: int) -> None:
        self._best_parameters, self._best_step = parameters, step
        if self._checkpoint:
            self._checkpoint.set_weights_checksum(parameters)
        self._store_layers(self._trainer.layout.split_vector(parameters.copy()), step)

    def _get_state(self) -> TrainingState:
        return TrainingState(
            step=self._step,
            seconds=self._seconds,
            best_step=self._best_step,
            validation_losses=dict(self._validation_losses),
            losses=self._losses[: self._step],
            parameters=to_host(self._trainer.parameters).copy(),
            initial_parameters=self._initial_parameters,
            best_parameters=self._best_parameters,
            optimizer_state={
                name: [to_host(array).copy() for array in arrays]
                for name, arrays in self._trainer.optimizer.get_state().items()
            },
        )

    def _set_state(self, state: TrainingState) -> None:
        xp = self._trainer.device.xp
        self._step, self._seconds, self._losses = state.step, state.seconds, state.losses
        self._validation_losses = dict(state.validation_losses)
        self._trainer.parameters[...] = xp.asarray(state.parameters)
        for name, arrays in self._trainer.optimizer.get_state().items():
            for array, saved in zip(arrays, state.optimizer_state[name], strict=True):
                array[...] = xp.asarray(saved)
        self._initial_parameters = state.initial_parameters
        self._store_best_parameters(state.best_parameters, state.best_step)
