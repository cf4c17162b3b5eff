"""The steps of `FilterNet.fit`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from maxmorph._arrays.axes import RGB_CHANNEL_COUNT
from maxmorph._arrays.namespace import get_gpu_index, to_host
from maxmorph._backend.device import CPU, Device
from maxmorph._backend.registry import get_array_device, get_named_device
from maxmorph._data.degradations import Degradation
from maxmorph._filter_net.array_ops import ArrayOps
from maxmorph._filter_net.damage_detection import DamageDetector
from maxmorph._filter_net.layers import Layer, has_bias
from maxmorph._filter_net.plan import get_checked_layers
from maxmorph._filter_net.state import NetState
from maxmorph._filter_net.training.checkpoint import (
    Checkpoint,
    check_checkpoint_path,
    compute_checksum,
)
from maxmorph._filter_net.training.config import NetworkSpec, TrainingConfig
from maxmorph._filter_net.training.dataset import Dataset, Normalization
from maxmorph._filter_net.training.loop import History, TrainingLoop
from maxmorph._filter_net.training.optimizers import OPTIMIZERS
from maxmorph._filter_net.training.parameter_layout import ParameterLayout
from maxmorph._filter_net.training.patch_sampler import PatchSampler
from maxmorph._filter_net.training.step import Trainer
from maxmorph._utils.errors import ArgumentError, ArgumentTypeError
from maxmorph._utils.typing import Seed, StrPath
from maxmorph._utils.validation import make_generator

# Factors on the default learning rate: for a net that has been trained before, and for a net of
# dilations and erosions alone, whose heights must move further than weights do.
_FINE_TUNING_FACTOR = 0.2
_MORPHOLOGICAL_FACTOR = 6
_VALIDATION_BATCH_COUNT = 16
_MAX_CURVE_POINTS_PER_FIT = 200


def fit_net(
    net: NetState,
    dataset: Dataset,
    config: TrainingConfig,
    *,
    data_range: float | None,
    device_name: str | None,
    checkpoint: StrPath | None,
    rng: Seed,
    progress: bool | None,
) -> History:
    """Train `net.layers`, and then `net.colour_layers` on the RGB images."""
    fills = _get_fills(net, config, dataset)
    layers, colour_layers = get_checked_layers(net)
    spec = _make_network_spec(net, layers, config, fills)
    path = None if checkpoint is None else check_checkpoint_path(checkpoint)
    device = _select_device(device_name, dataset)
    colour_dataset = dataset.select_channel_count(RGB_CHANNEL_COUNT)
    trains_colour = bool(colour_layers and colour_dataset.inputs)
    if trains_colour:
        config = dataclasses.replace(config, max_seconds=config.max_seconds / 2)
    stores_range = spec.learns_bias or has_bias(layers) or any(x.is_morphological for x in layers)
    stores_range |= net.keep_undamaged and "white" in fills and not net.interpolate

    def store_layers(trained: list[Layer], total_steps: int) -> None:
        net.layers, net.trained_steps = trained, total_steps
        if not trains_colour:  # colour images would otherwise miss what was learned
            net.colour_layers = None
        if net.keep_undamaged:
            net.fills = fills
        if stores_range:
            # An offset means that the pixels do not fit the range, so a call must still check it.
            ranges = {name: x.data_range for name, x in normalizations.items() if not x.offset}
            net.data_ranges = net.data_ranges | ranges

    def store_colour_layers(trained: list[Layer], total_steps: int) -> None:
        net.colour_layers = trained

    with device.activate():
        normalizations = _get_normalizations(net, dataset, config, data_range, stores_range)
        fit_layers = functools.partial(
            _fit_layers, device, config, normalizations, net.trained_steps, rng, progress
        )
        history = fit_layers(spec, dataset, path, store_layers)
        net.curve = _extend_curve(net.curve, history.loss)
        if colour_layers and trains_colour:
            colour_spec = _make_network_spec(net, colour_layers, config, fills)
            colour_path = path and path.with_suffix(".colour.npz")
            fit_layers(colour_spec, colour_dataset, colour_path, store_colour_layers)
    return history


def _get_fills(net: NetState, config: TrainingConfig, dataset: Dataset) -> tuple[str, ...]:
    """Return the values of the damage that a net with `keep_undamaged` is trained on."""
    if net.keep_undamaged and not net.fills:
        return ()
    if not isinstance(config.degrade, Degradation):
        if net.keep_undamaged and "white" in net.fills:
            raise ValueError(
                "a net that finds white damage needs a named degradation, such as Salt"
            )
        is_any_value = net.keep_undamaged and dataset.targets and not _has_black_damage(dataset)
        return () if is_any_value else ("black",)
    if net.keep_undamaged and not config.degrade.fills:
        raise ArgumentError(
            "keep_undamaged",
            f"needs black or white damage, not {config.degrade!r}, unless the net's fills are ()",
        )
    return config.degrade.fills


def _has_black_damage(dataset: Dataset) -> bool:
    """Return whether the detection of black pixels finds most of the pairs' squared error."""
    detector, ops = DamageDetector(("black",)), ArrayOps(CPU, "reflect")
    detected_error = total_error = 0.0
    for pair in zip(dataset.inputs, dataset.targets, strict=True):
        image, target = (to_host(array).astype(np.float32) for array in pair)
        if pair[0].dtype != pair[1].dtype:  # their scales may differ
            image, target = (x / (np.abs(x).max() or 1) for x in (image, target))
        errors = np.square(image - target, dtype=np.float64)
        detected_error += errors[detector.compute_mask(image, 1, ops)].sum()
        total_error += errors.sum()
    return bool(detected_error >= total_error / 2)


def _make_network_spec(
    net: NetState, layers: list[Layer], config: TrainingConfig, fills: tuple[str, ...]
) -> NetworkSpec:
    learns_bias = config.degrade is None if net.bias is None else net.bias
    return NetworkSpec(
        layers=layers,
        learns_bias=learns_bias and not net.equivariant,
        # Without `fills` the layers get no mask, and learn by themselves to leave good pixels.
        keep_undamaged=net.keep_undamaged and bool(fills),
        interpolate=net.interpolate,
        equivariant=net.equivariant,
        mode=net.mode,
    )


def _select_device(name: str | None, dataset: Dataset) -> Device:
    gpu_arrays = [array for array in dataset.arrays if get_gpu_index(array) is not None]
    if name is None:
        return get_array_device(gpu_arrays[0]) if gpu_arrays else CPU
    device = get_named_device(name)
    if gpu_arrays and device is CPU:
        raise ArgumentTypeError(
            "images", "must be NumPy arrays for device='cpu', but some are on a GPU"
        )
    return device


def _get_normalizations(
    net: NetState,
    dataset: Dataset,
    config: TrainingConfig,
    data_range: float | None,
    stores_range: bool,
) -> dict[str, Normalization]:
    degrade = config.degrade
    is_black_damage = isinstance(degrade, Degradation) and degrade.fills == ("black",)
    is_scale_free = not stores_range and (degrade is None or is_black_damage)
    if net.equivariant:
        # Zero is a special value wherever it marks the damage or replaces it.
        uses_zero = (
            net.keep_undamaged if degrade is None else not (net.keep_undamaged and net.interpolate)
        )
        if is_scale_free and uses_zero:
            return dataset.compute_normalizations(data_range, {}, is_scale_free=True)
        return dataset.compute_equivariant_normalizations(data_range, is_offset_free=is_scale_free)
    dataset.check_outliers(data_range)
    return dataset.compute_normalizations(data_range, net.data_ranges, is_scale_free=is_scale_free)


def _fit_layers(
    device: Device,
    config: TrainingConfig,
    normalizations: Mapping[str, Normalization],
    earlier_steps: int,
    rng: Seed,
    progress: bool | None,
    spec: NetworkSpec,
    dataset: Dataset,
    checkpoint_path: Path | None,
    store_layers: Callable[[list[Layer], int], None],
) -> History:
    """Train one set of layers. `store_layers` gets valid layers and the steps of all their fits."""
    seed, checkpoint = int(make_generator(rng).integers(2**62)), None
    if checkpoint_path is not None:
        layout = ParameterLayout(spec.layers)
        checkpoint = Checkpoint(
            checkpoint_path,
            _get_fit_identity(spec, dataset, normalizations, config, rng),
            layout.join_layers(spec.layers),
            layout.group_learned(spec.learns_bias)[0],
            seed=seed,
            earlier_steps=earlier_steps,
        )
        seed, earlier_steps = checkpoint.seed, checkpoint.earlier_steps
    learning_rate = config.learning_rate or _get_default_learning_rate(spec, config, earlier_steps)
    trainer = Trainer(device, spec, config.loss, config.get_optimizer(spec), learning_rate)

    validation_batches = []
    if config.validation_fraction is not None:
        dataset, validation_set = dataset.split_validation(config.validation_fraction, seed)
        sampler = PatchSampler(device, validation_set, normalizations, spec, config, seed // 2)
        validation_batches = sampler.sample_fixed_batches(_VALIDATION_BATCH_COUNT)
    sampler = PatchSampler(device, dataset, normalizations, spec, config, seed)

    def store_with_total_steps(layers: list[Layer], steps: int) -> None:
        store_layers(layers, earlier_steps + steps)

    loop = TrainingLoop(
        trainer, sampler, validation_batches, config, store_with_total_steps, checkpoint
    )
    return loop.run_rounds(progress)


def _get_default_learning_rate(
    spec: NetworkSpec, config: TrainingConfig, earlier_steps: int
) -> float:
    learning_rate = OPTIMIZERS[config.get_optimizer(spec)].default_learning_rate
    if all(layer.is_morphological for layer in spec.layers):
        learning_rate *= _MORPHOLOGICAL_FACTOR
    return learning_rate * (_FINE_TUNING_FACTOR if earlier_steps else 1)


def _extend_curve(curve: list[tuple[int, float]], losses: Any) -> list[tuple[int, float]]:
    """Return `curve`, subsampled if it is long, followed by block means of `losses`."""
    if not len(losses):
        return curve
    blocks = np.array_split(losses, min(len(losses), _MAX_CURVE_POINTS_PER_FIT))
    steps = (curve[-1][0] if curve else 0) + np.cumsum([len(block) for block in blocks])
    means = [float(block.mean()) for block in blocks]
    stride = len(curve) // (2 * _MAX_CURVE_POINTS_PER_FIT) + 1
    return [*curve[::stride], *zip(steps.tolist(), means, strict=True)]


def _get_fit_identity(
    spec: NetworkSpec,
    dataset: Dataset,
    normalizations: Mapping[str, Normalization],
    config: TrainingConfig,
    rng: Seed,
) -> dict[str, str]:
    """Return header["fit"] of a checkpoint. The keys and the text of the values are file format."""
    shapes = [(layer.kind, layer.weights.shape) for layer in spec.layers]
    host_arrays = map(to_host, dataset.arrays)
    values = {
        "degrade": _get_stable_name(config.degrade),
        "steps": config.max_steps,
        "seconds": config.max_seconds,
        "loss": config.loss,
        "optimizer": config.get_optimizer(spec),
        "learning_rate": config.learning_rate,
        "patch": config.patch_size,
        "batch": config.batch_size,
        "validation": config.validation_fraction,
        "layers": (shapes, spec.learns_bias, spec.keep_undamaged, spec.mode),
        "equivariant": spec.equivariant,
        "interpolate": spec.interpolate,
        "images": compute_checksum(x[i] for x in host_arrays for i in np.ndindex(x.shape[:-2])),
        "data_range": {name: x.data_range for name, x in normalizations.items()},
        "rng": int(rng) if isinstance(rng, Integral) else None,
    }
    return {name: repr(value) for name, value in values.items()}


def _get_stable_name(degrade: Any) -> Any:
    """Identify a function by a value whose repr is the same in another process."""
    if isinstance(degrade, functools.partial):
        scalars = [x for x in (*degrade.args, *degrade.keywords.values()) if np.isscalar(x)]
        return _get_stable_name(degrade.func), scalars
    if isinstance(degrade, Degradation | None):
        return degrade
    return getattr(degrade, "__qualname__", type(degrade).__qualname__)
