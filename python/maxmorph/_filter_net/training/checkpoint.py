"""The state of a fit in a file, from which the same call resumes."""

from __future__ import annotations

import os
import time
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from maxmorph._arrays.namespace import to_host
from maxmorph._filter_net.training.parameter_layout import LayerGroup
from maxmorph._io import model_archive
from maxmorph._utils.typing import Array, StrPath

SECONDS_BETWEEN_WRITES = 30
_VECTOR_KEYS = "parameters", "start", "kept"


@dataclass(frozen=True, kw_only=True)
class TrainingState:
    """The arrays are on the host."""

    step: int
    seconds: float
    best_step: int
    validation_losses: dict[int, float]
    losses: Array
    parameters: Array
    initial_parameters: Array
    best_parameters: Array
    # For each key of `Optimizer.get_state`, one array for each layer group.
    optimizer_state: dict[str, list[Array]]


def compute_checksum(arrays: Iterable[Array]) -> int:
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(repr((array.shape, array.dtype.str)).encode(), checksum)
        checksum = zlib.crc32(np.ascontiguousarray(to_host(array)).data, checksum)
    return checksum


def check_checkpoint_path(path: StrPath) -> Path:
    if not model_archive.is_model_path(path):
        raise ValueError(f"checkpoint must end in .npz, not {os.fspath(path)!r}")
    return Path(path)


class Checkpoint:
    """A checkpoint file. It resumes only a fit with the same `identity`.

    `seed` and `earlier_steps` are those of the call that created the file.
    """

    def __init__(
        self,
        path: Path,
        identity: Mapping[str, str],
        parameters: Array,
        groups: Sequence[LayerGroup],
        *,
        seed: int,
        earlier_steps: int,
    ) -> None:
        self._path, self._identity, self._last_write_time = path, dict(identity), -np.inf
        self.seed, self.earlier_steps = seed, earlier_steps
        self.set_weights_checksum(parameters)
        self.state: TrainingState | None = None
        if path.exists():
            try:
                self.state = self._read_state(parameters, groups)
            except (KeyError, IndexError, TypeError, ValueError) as error:
                raise ValueError(
                    f"cannot resume from the checkpoint {os.fspath(path)!r}: {error}; "
                    "name another file to start a new fit"
                ) from error

    def set_weights_checksum(self, parameters: Array) -> None:
        """Record the parameters that the net is about to get, which may be newer than `state`."""
        self._weights_checksum = compute_checksum([parameters])

    def save_if_due(self, state: TrainingState) -> None:
        """Keep `state`, and write it if it is the first or SECONDS_BETWEEN_WRITES have passed."""
        self.state = state
        if time.monotonic() - self._last_write_time >= SECONDS_BETWEEN_WRITES:
            self.save_state()

    def save_state(self) -> None:
        if (state := self.state) is None:
            return
        header = {
            "model": "checkpoint",
            "fit": self._identity,
            "latest": self._weights_checksum,
            "origin": {"seed": self.seed, "earlier_steps": self.earlier_steps},
            "numbers": {
                "step": state.step,
                "seconds": state.seconds,
                "kept_step": state.best_step,
                "validation": list(state.validation_losses.items()),
            },
        }
        arrays = {
            "losses": state.losses,
            "parameters": state.parameters,
            "start": state.initial_parameters,
            "kept": state.best_parameters,
        }
        for name, group_arrays in state.optimizer_state.items():
            arrays |= {f"optimizer_{name}_{i}": array for i, array in enumerate(group_arrays)}
        self._path.parent.mkdir(parents=True, exist_ok=True)
        model_archive.write_archive(self._path, header, arrays)
        self._last_write_time = time.monotonic()

    def _read_state(self, parameters: Array, groups: Sequence[LayerGroup]) -> TrainingState:
        header, arrays = model_archive.read_archive(self._path)
        if header.get("model") != "checkpoint":
            raise ValueError("the file is not a checkpoint")
        is_version_1 = header["format_version"] == 1
        identity = header["fit"]
        if is_version_1:  # it lacks the options of version 2, and vectors have a trailing zero
            identity = {"equivariant": "False", "interpolate": "False"} | identity
            parameters = np.append(parameters, np.float32(0))
        changed = [key for key, value in self._identity.items() if identity[key] != value]
        # After an interrupt, the same net has the parameters that it was last given.
        accepted = [compute_checksum([arrays[key]]) for key in ("start", "kept")]
        if compute_checksum([parameters]) not in (*accepted, header["latest"]):
            changed.append("initial weights")
        if changed:
            raise ValueError(f"it comes from a fit that differs in {', '.join(changed)}")
        self.seed, self.earlier_steps = header["origin"]["seed"], header["origin"]["earlier_steps"]
        return _unpack_state(header, _migrate_version_1(arrays, groups) if is_version_1 else arrays)


def _unpack_state(header: Mapping[str, Any], arrays: Mapping[str, Array]) -> TrainingState:
    optimizer_state: dict[str, list[Array]] = {}
    for key in arrays:
        if key.startswith("optimizer_"):
            name = key.split("_")[1]
            group_arrays = optimizer_state.setdefault(name, [])
            group_arrays.append(arrays[f"optimizer_{name}_{len(group_arrays)}"])
    numbers = header["numbers"]
    return TrainingState(
        step=numbers["step"],
        seconds=numbers["seconds"],
        best_step=numbers["kept_step"],
        validation_losses=dict(numbers["validation"]),
        losses=arrays["losses"],
        parameters=arrays["parameters"],
        initial_parameters=arrays["start"],
        best_parameters=arrays["kept"],
        optimizer_state=optimizer_state,
    )


def _migrate_version_1(
    arrays: Mapping[str, Array], groups: Sequence[LayerGroup]
) -> dict[str, Array]:
    """Version 1 padded the optimizer's matrices of all layers to one shape."""
    migrated = {"losses": arrays["losses"]} | {key: arrays[key][:-1] for key in _VECTOR_KEYS}
    for name in arrays.keys() - migrated.keys():
        for index, (layer_indices, rows, columns) in enumerate(groups):
            row_count = columns if name in ("products", "whitener") else rows
            matrices = arrays[name][list(layer_indices), :row_count, :columns]
            migrated[f"optimizer_{name}_{index}"] = matrices
    return migrated
