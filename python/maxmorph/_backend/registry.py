"""Lookup of a device by array or by name."""

import re

from maxmorph._arrays.namespace import get_gpu_index
from maxmorph._backend.device import CPU, Device
from maxmorph._utils.errors import ArgumentError
from maxmorph._utils.typing import Array


def get_array_device(array: Array) -> Device:
    index = get_gpu_index(array)
    return CPU if index is None else _get_gpu(index)


def get_named_device(name: object) -> Device:
    match = re.fullmatch(r"cpu|cuda(?::([0-9]+))?", name) if isinstance(name, str) else None
    if not match:
        raise ArgumentError("device", f"must be 'cpu', 'cuda' or 'cuda:N', not {name!r}")
    return CPU if name == "cpu" else _get_gpu(int(match[1]) if match[1] else None)


def _get_gpu(index: int | None) -> Device:
    from maxmorph._backend.cuda import open_gpu  # imported here, as most programs use no GPU

    return open_gpu(index)
