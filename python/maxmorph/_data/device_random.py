"""Random numbers that are generated on a device, and can be captured in a CUDA graph."""

import math

import numpy as np

from maxmorph._backend.device import Device
from maxmorph._utils.typing import Array


class DeviceGenerator:
    """Generates float32 arrays from `seed`, the value of `step` and the number of earlier calls.

    `step` is an int64 counter of shape (1,) on `device`. The kernels read it when they run, so each
    replay of a captured graph gets new numbers.
    """

    def __init__(self, device: Device, seed: int, step: Array) -> None:
        self.device, self._seed, self._step = device, seed, step

    def random(self, shape: tuple[int, ...], dtype: type[np.float32] = np.float32) -> Array:
        """Sample uniformly from [0, 1), with the signature of NumPy's `Generator.random`."""
        return self._fill("random_uniform", self.device.xp.empty(math.prod(shape), dtype), shape)

    def standard_normal(self, shape: tuple[int, ...]) -> Array:
        values = self.device.xp.empty(math.prod(shape), np.float32)
        return self._fill("random_normal", values, shape)

    def poisson(self, rates: Array) -> Array:
        """Sample a count for each rate. Negative and non-finite rates are returned unchanged."""
        return self._fill("random_poisson", rates.ravel().astype(np.float32), rates.shape)

    def _fill(self, kernel: str, values: Array, shape: tuple[int, ...]) -> Array:
        self._seed += 1
        if values.size:
            self.device.run_kernel(kernel, self._seed, self._step, values)
        return values.reshape(shape)
