"""Training and validation of a denoiser without clean images."""

from __future__ import annotations

import time
from collections.abc import Callable

import numpy as np

from maxmorph._data.synthetic_images import apply_symmetry
from maxmorph._filter_net.model import FilterNet
from maxmorph._restorer.inference import Method
from maxmorph._restorer.serialization import load_pretrained_net
from maxmorph._restorer.training.augmentation import sample_patches
from maxmorph._restorer.training.dataset import Dataset, Pair
from maxmorph._restorer.training.noise_model import NoiseModel
from maxmorph._restorer.training.search import PATCH_SIZE, Restore, Search
from maxmorph._utils.typing import Array

# The step of the finite difference that estimates a denoiser's divergence, in units of the noise.
_PROBE_SCALE = 0.1
# A fit takes one step for this many training pixels.
_PIXELS_PER_STEP, _MIN_STEPS, _MAX_FIT_COUNT = 800, 100, 8
# The part of the budget that decides whether fine-tuning helps.
_TRIAL_FRACTION = 0.35
# Only the pretrained net has seen images at their full resolution.
_PRETRAINED_WEIGHT = 0.25
# Beyond this ratio of correlated to white noise, adjacent rows are not independent.
_MAX_CORRELATED_RATIO = 1.0


def make_risk_estimator(
    dataset: Dataset, noise: NoiseModel, rng: np.random.Generator
) -> Callable[[Restore], float]:
    """Return Stein's unbiased estimator of a denoiser's mean squared error, by Monte Carlo.

    See Ramani, Blu and Unser, "Monte-Carlo SURE: a black-box optimization of regularization
    parameters for general denoising algorithms".
    """
    images = [pair.image for pair in dataset.validation]
    probes = [noise.sample_noise(image, rng) for image in images]
    sample_count = sum(image.size for image in images)
    noise_energy = sum(np.square(probe).sum(dtype=np.float64) for probe in probes)

    def estimate_risk(restore: Restore) -> float:
        total = -noise_energy
        for image, probe in zip(images, probes, strict=True):
            restored = restore(image)
            derivative = (restore(image + _PROBE_SCALE * probe) - restored) / _PROBE_SCALE
            total += (np.square(restored - image) + 2 * probe * derivative).sum(dtype=np.float64)
        # The estimate is a difference, and is not resolved below a few percent of the noise.
        return float(max(total, 0.02 * noise_energy)) / sample_count

    return estimate_risk


def try_denoisers(search: Search, noise: NoiseModel) -> None:
    """Score the pretrained denoiser, and the same net fine-tuned on the images' own rows.

    The even rows are the input and the mean of the adjacent odd rows is the target, whose noise is
    independent of it. This does not use `noise`, so training cannot exploit errors of the model
    by which it is validated.
    """
    dataset, name = search.dataset, "fine-tuned denoise"
    net = load_pretrained_net("denoise").extract_variant(dataset.channel_count)
    search.score_candidate(Method("pretrained denoise", net))
    if noise.correlated_ratio > _MAX_CORRELATED_RATIO or search.remaining_seconds <= 0:
        return
    tuned_nets = _fine_tune_copies(search, net, dataset.training, _TRIAL_FRACTION)
    if tuned_nets:
        search.score_candidate(Method(name, _average_nets(net, tuned_nets)))
    if search.best.name != name:
        return
    # The images are usually those to restore, so the held-out pixels are worth training on too.
    later_nets = _fine_tune_copies(search, net, dataset.training + dataset.validation, 1)
    if later_nets:
        search.replace_best(Method(name, _average_nets(net, tuned_nets + later_nets)))


def _fine_tune_copies(
    search: Search, net: FilterNet, pairs: list[Pair], budget_fraction: float
) -> list[FilterNet]:
    """Spend the budget on several short fits, since a long one memorizes the targets' noise."""
    inputs, targets = _sample_row_pairs(pairs, search.get_patch_count(), search.rng)
    max_steps = max(sum(pair.image[0].size for pair in pairs) // _PIXELS_PER_STEP, _MIN_STEPS)
    fit_count = _MAX_FIT_COUNT if search.steps is None else max(search.steps // max_steps // 2, 1)
    deadline = time.perf_counter() + budget_fraction * search.remaining_seconds
    tuned_nets, fit_seconds = [], 0.0
    for _ in range(min(fit_count, _MAX_FIT_COUNT)):
        copy, start_time = net.extract_variant(net.input_channels), time.perf_counter()
        seconds = deadline - start_time
        if seconds <= fit_seconds or not search.train_net(
            copy, inputs, targets, seconds, max_steps
        ):
            break
        tuned_nets.append(copy)
        fit_seconds = time.perf_counter() - start_time
    return tuned_nets


def _sample_row_pairs(pairs: list[Pair], count: int, rng: np.random.Generator) -> Array:
    """Return the inputs and the targets, stacked as (2, count, C, H, W)."""
    stacks = [
        np.stack([image[:, 1:-1], (image[:, :-2] + image[:, 2:]) / 2])[:, :, phase::2]
        for pair in pairs
        for image in (pair.image, pair.image.swapaxes(1, 2))
        for phase in (0, 1)
    ]
    size = min(PATCH_SIZE, max(min(stack.shape[-2:]) for stack in stacks))
    patches = sample_patches(stacks, size, count, rng)
    return np.stack([apply_symmetry(x, int(rng.integers(8))) for x in patches], axis=1)


def _average_nets(pretrained: FilterNet, tuned_nets: list[FilterNet]) -> FilterNet:
    """Average the weights, which is valid because all nets are close to `pretrained`."""
    average = tuned_nets[0].extract_variant(pretrained.input_channels)
    for index, layer in enumerate(pretrained.layers):
        mean = np.mean([net.layers[index].weights for net in tuned_nets], axis=0)
        weights = mean + _PRETRAINED_WEIGHT * (layer.weights - mean)
        average.layers[index] = layer._replace(weights=weights)
    return average
