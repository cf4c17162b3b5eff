"""One training step: forward pass, backward pass and update, without a synchronisation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from maxmorph._arrays.namespace import to_host
from maxmorph._backend.device import Device
from maxmorph._filter_net.initialization import sample_zero_mean_noise
from maxmorph._filter_net.layers import make_layer_specs, project_to_unit_sum
from maxmorph._filter_net.layerwise import LayerActivation, LayerwiseRunner, count_unit_usage
from maxmorph._filter_net.training.config import NetworkSpec
from maxmorph._filter_net.training.optimizers import OPTIMIZERS
from maxmorph._filter_net.training.parameter_layout import ParameterLayout
from maxmorph._filter_net.training.patch_sampler import Batch
from maxmorph._maxout.kernels import run_backward
from maxmorph._utils.typing import Array

STEPS_PER_SYNC = 100
# A unit is dead if its usage is below this fraction of the mean.
_DEAD_UNIT_USAGE = 0.02
_SPLIT_NOISE = 1e-3
# Added to each patch's mean squared error in the "rms" loss, to bound its gradient.
_RMS_EPSILON = 2e-5
_PATCH_AXES = (1, 2, 3)


def _subtract_step(values: Array, direction: Array, learning_rate: Array) -> None:
    values -= direction * learning_rate


class Trainer:
    """Buffers are allocated once and updated in place, so a CUDA graph can capture a step."""

    def __init__(
        self, device: Device, spec: NetworkSpec, loss: str, optimizer: str, learning_rate: float
    ) -> None:
        self.device, self.layout, xp = device, ParameterLayout(spec.layers), device.xp
        self._spec, self._loss, self._learning_rate = spec, loss, learning_rate
        self.parameters: Array = xp.asarray(self.layout.join_layers(spec.layers))
        self.gradients: Array = xp.zeros_like(self.parameters)
        self.losses: Array = xp.zeros(STEPS_PER_SYNC + 1, np.float32)  # of the current round
        self._learning_rates: Array = xp.zeros(STEPS_PER_SYNC, np.float32)
        self._counters: Array = xp.zeros(2, np.int64)
        self.step, self._step_in_round = self._counters[:1], self._counters[1:]

        self.groups, learned_indices = self.layout.group_learned(spec.learns_bias)
        self._learned_indices: Array = xp.asarray(learned_indices)
        # A copy in the optimizer's order, which saves a gather in each step.
        self._learned_values: Array = self.parameters.take(self._learned_indices)
        shapes = [group.shape for group in self.groups]
        self.optimizer = OPTIMIZERS[optimizer](device, shapes, spec.equivariant)

        layers = make_layer_specs(
            self.layout.split_vector(self.parameters),
            keep_undamaged=spec.keep_undamaged,
            interpolate=spec.interpolate,
        )
        # A loss is a sum over pixels, so normwise accuracy suffices. Layers with one channel keep
        # their rounding, so that seeded fits reproduce across releases.
        layers = tuple(
            replace(x, allows_normwise_error=x.input_channels * x.output_channels > 1)
            for x in layers
        )
        self._runner = LayerwiseRunner(device, layers, spec.mode)
        self._layer_gradients = self.layout.split_vector(self.gradients)

        def normalize_error(error: Array, patch_errors: Array) -> None:
            error /= xp.sqrt(patch_errors + _RMS_EPSILON)

        self._normalize_error = device.fuse(normalize_error)
        self._subtract_step = device.fuse(_subtract_step)

    def begin_round(self, step: int, planned_steps: float) -> None:
        """Prepare for up to STEPS_PER_SYNC steps. The host may have changed `parameters`."""
        xp, steps = self.device.xp, step + np.arange(STEPS_PER_SYNC)
        rates = self._learning_rate * self.optimizer.compute_schedule(steps, planned_steps)
        self._learning_rates[...] = xp.asarray(rates.astype(np.float32))
        self._counters[...] = xp.asarray(np.array([step, 0], np.int64))
        self._learned_values[...] = self.parameters.take(self._learned_indices)

    def run_step(self, batch: Batch, is_refresh: bool = False) -> None:
        self.compute_gradients(batch)
        gradient = self.gradients.take(self._learned_indices)
        direction = self.optimizer.compute_direction(gradient, is_refresh)
        learning_rate = self._learning_rates.take(self._step_in_round)
        self._subtract_step(self._learned_values, direction, learning_rate)
        self.parameters[self._learned_indices] = self._learned_values
        self._counters += 1

    def compute_mean_loss(self, batches: Sequence[Batch]) -> float:
        total: Any = 0
        for batch in batches:
            error = self._run_forward(batch)[0]
            fraction = _get_counted_fraction(batch)
            if self._loss == "rms":
                patch_errors = (error * error).mean(axis=_PATCH_AXES) / fraction
                total += self.device.xp.sqrt(patch_errors).mean()
            else:
                losses = abs(error) if self._loss == "absolute" else error * error
                total += losses.mean() / fraction
        return float(total) / len(batches)

    def compute_squared_error(self, parameters: Array, batch: Batch) -> float:
        """Return the mean squared error of other `parameters`, which are on the host."""
        current = self.parameters.copy()
        self.parameters[...] = self.device.xp.asarray(parameters)
        error = self._run_forward(batch)[0]
        self.parameters[...] = current
        return float((error * error).mean() / _get_counted_fraction(batch))

    def _run_forward(self, batch: Batch) -> tuple[Array, list[LayerActivation]]:
        """Return the errors, which are zero outside the loss mask, and the activations."""
        activations = self._runner.compute_activations(batch.inputs, batch.missing)
        error = activations[-1].output - batch.targets
        if batch.loss_mask is not None:
            error *= batch.loss_mask
        return error, activations

    def compute_gradients(self, batch: Batch) -> list[Array]:
        """Record the mean squared error, fill `gradients`, and return each layer's argmax indices.

        For the squared loss, the gradients are those of half the sum of squares.
        """
        gradient: Any
        gradient, activations = self._run_forward(batch)
        squares = gradient * gradient
        loss = squares.mean()
        if batch.loss_mask is not None:
            loss = loss / batch.loss_mask.mean()
        self.losses[self._step_in_round] = loss
        if self._loss == "absolute":
            gradient = self.device.xp.sign(gradient)
        elif self._loss == "rms":
            self._normalize_error(gradient, squares.mean(axis=_PATCH_AXES, keepdims=True))

        layers = self._runner.layers
        for index in reversed(range(len(layers))):
            layer, gradients = layers[index], self._layer_gradients[index]
            if layer.restores_known and batch.missing is not None:
                shared = np.s_[:, : min(batch.inputs.shape[1], layer.output_channels)]
                restored = gradient[shared]
                restored *= batch.missing[shared]
            gradient = run_backward(
                self.device,
                activations[index].input,
                layer,
                self._spec.mode,
                0,
                gradient,
                activations[index].argmax_indices,
                None if gradients.is_morphological else gradients.weights,
                gradients.bias,
                input_gradient_channels=layers[index - 1].output_channels if index else 0,
            )
        return [activation.argmax_indices for activation in activations]

    def correct_row_sums(self) -> None:
        """Remove the rounding error that the updates of an equivariant net accumulate."""
        if self._spec.equivariant:
            layers = self.layout.split_vector(to_host(self.parameters))
            vector = self.layout.join_layers([project_to_unit_sum(layer) for layer in layers])
            self.parameters[...] = self.device.xp.asarray(vector)

    def count_unit_usage(self, argmax_indices: Sequence[Array]) -> list[Array]:
        """Return (C_out, K) counts for each layer. The next forward pass overwrites the indices."""
        pairs = zip(argmax_indices, self._runner.layers, strict=True)
        return [count_unit_usage(indices, layer.unit_count) for indices, layer in pairs]

    def reinitialize_dead_units(
        self, unit_usage: Sequence[Array], rng: np.random.Generator
    ) -> None:
        """Replace each dead unit by a copy of one of the most active, and perturb the two apart.

        A unit that is never selected gets no gradient. This runs on the host, since it is many
        small operations.
        """
        parameters = to_host(self.parameters)
        for layer, usage in zip(self.layout.split_vector(parameters), unit_usage, strict=True):
            if layer.is_morphological or usage.shape[1] < 2:
                continue
            weights = layer.weights.reshape(*usage.shape, -1, layer.weights.shape[-1])
            bias = layer.bias.reshape(usage.shape)
            for channel in range(len(usage)):
                _split_active_units(weights[channel], bias[channel], usage[channel], rng)
        self.parameters[...] = self.device.xp.asarray(parameters)


def _get_counted_fraction(batch: Batch) -> Any:
    return 1 if batch.loss_mask is None else batch.loss_mask.mean()


def _split_active_units(
    weights: Array, bias: Array, usage: Array, rng: np.random.Generator
) -> None:
    """Edit the units of one output channel in place."""
    half, order = len(usage) // 2, np.argsort(usage, kind="stable")
    is_dead = usage[order[:half]] < _DEAD_UNIT_USAGE * usage.sum() / len(usage)
    dead, active = order[:half][is_dead], order[::-1][:half][is_dead]
    perturbation = sample_zero_mean_noise(rng, (half, *weights.shape[1:]), _SPLIT_NOISE)[is_dead]
    weights[dead] = weights[active] + perturbation
    weights[active] -= perturbation
    bias[dead] = bias[active]
