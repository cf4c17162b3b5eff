"""The validated options of a fit."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from maxmorph._data.degradations import Degradation
from maxmorph._filter_net.layers import Layer, get_channel_counts
from maxmorph._filter_net.training.optimizers import OPTIMIZERS
from maxmorph._utils.typing import Array
from maxmorph._utils.validation import check_choice, check_int, check_positive

type Degrade = Degradation | Callable[..., Array]

DEFAULT_STEPS = 10_000
LOSSES = ("squared", "absolute", "rms")


@dataclass(frozen=True, kw_only=True)
class NetworkSpec:
    """The properties of a net that training depends on."""

    layers: Sequence[Layer]
    learns_bias: bool = False
    keep_undamaged: bool = False
    interpolate: bool = False
    equivariant: bool = False
    mode: str = "reflect"


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """`max_steps` and `max_seconds` are infinite where they set no limit."""

    degrade: Degrade | None
    max_steps: float
    max_seconds: float
    loss: str
    optimizer: str | None
    learning_rate: float | None
    patch_size: int
    batch_size: int
    validation_fraction: float | None

    def get_optimizer(self, spec: NetworkSpec) -> str:
        is_multichannel = any(max(get_channel_counts(layer)) > 1 for layer in spec.layers)
        return self.optimizer or ("eigenbasis" if is_multichannel else "full")


def make_training_config(
    *,
    degrade: Degrade | None,
    steps: int | None,
    seconds: float | None,
    loss: str,
    optimizer: str | None,
    learning_rate: float | None,
    patch: int,
    batch: int,
    validation: float | None,
) -> TrainingConfig:
    """Validate the arguments of `FilterNet.fit`."""
    if degrade is not None and (isinstance(degrade, type) or not callable(degrade)):
        raise TypeError(
            f"degrade must be a degradation such as Pepper(0.5), or a function, not {degrade!r}"
        )
    default_steps = DEFAULT_STEPS if seconds is None else math.inf
    fraction = None if validation is None else check_positive("validation", validation)
    if fraction is not None and fraction >= 1:
        raise ValueError(f"validation must be a fraction between 0 and 1, not {fraction}")
    if learning_rate is not None:
        learning_rate = check_positive("learning_rate", learning_rate)
    return TrainingConfig(
        degrade=degrade,
        max_steps=default_steps if steps is None else check_int("steps", steps),
        max_seconds=math.inf if seconds is None else check_positive("seconds", seconds),
        loss=check_choice("loss", loss, LOSSES),
        optimizer=None if optimizer is None else check_choice("optimizer", optimizer, OPTIMIZERS),
        learning_rate=learning_rate,
        patch_size=check_int("patch", patch),
        batch_size=check_int("batch", batch),
        validation_fraction=fraction,
    )
