"""Checks of the kernels on the user's hardware.

The CPU's kernels are compared with the float64 reference, and a GPU's with the CPU's.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from maxmorph import ndimage
from maxmorph._backend.cuda import Gpu
from maxmorph._backend.device import CPU, Device
from maxmorph._diagnostics import reference
from maxmorph._maxout.kernels import make_layer_spec, run_backward, run_forward
from maxmorph._morphology.footprints import disk
from maxmorph._utils.typing import Array


class Check(NamedTuple):
    kernel: str
    error: float  # as a fraction of the result's scale
    tolerance: float = 2e-5

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def check_kernels(device: Device) -> Iterator[Check]:
    if isinstance(device, Gpu):
        for probe, _, error in device.run_probes():
            yield Check(probe.name, error, probe.tolerance)
        return
    yield Check("maxout forward, direct", _measure_forward_error(3, 3))
    yield Check("maxout forward, spectral", _measure_forward_error(20, 11))
    yield Check("dilation layer", _measure_dilation_layer_error())
    yield Check("maxout backward", _measure_backward_error())
    yield Check("morphology, flat", _measure_flat_error())
    yield Check("morphology, heights", _measure_non_flat_error())


def _compute_error(actual: Array | None, expected: Array) -> float:
    return float(np.abs(expected - actual).max() / np.abs(expected).max())


def _make_noise(*shapes: tuple[int, ...]) -> list[Array]:
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def _measure_forward_error(unit_count: int, size: int) -> float:
    image, weights, bias = _make_noise((2, 45, 70), (unit_count, size, size), (unit_count,))
    output = np.empty_like(image)
    run_forward(CPU, image, [make_layer_spec(weights, bias)], "reflect", 0, output)
    return _compute_error(output, reference.compute_responses(image, weights, bias).max(-1))


def _measure_dilation_layer_error() -> float:
    window = 3, 19
    image, heights = _make_noise((45, 70), (3 * 19,))
    output = np.empty_like(image)
    run_forward(CPU, image, [make_layer_spec(None, heights, window=window)], "reflect", 0, output)
    expected = reference.compute_local_maximum(image, np.ones(window, bool), heights)
    return _compute_error(output, expected)


def _measure_backward_error() -> float:
    shape, unit_count = (6, 19, 22), 3
    gradient, image, weights = _make_noise(shape, shape, (unit_count, 2, 17))
    indices = np.random.default_rng(0).integers(unit_count, size=shape, dtype=np.int32)
    expected = reference.compute_gradients(gradient, image, weights, indices, "reflect")
    sums = np.empty_like(weights), np.empty(unit_count, np.float32)
    arguments = image, make_layer_spec(weights), "reflect", 0, gradient, indices
    image_gradient = run_backward(CPU, *arguments, *sums, input_gradient_channels=1)
    return float(np.max(list(map(_compute_error, (*sums, image_gradient), expected))))


def _measure_flat_error() -> float:
    (image,), footprint = _make_noise((3, 50, 70)), np.stack([disk(9), ~disk(9)])
    result = ndimage.minimum_filter(image, footprint=footprint)
    return _compute_error(result, -reference.compute_local_maximum(-image, footprint))


def _measure_non_flat_error() -> float:
    image, heights = _make_noise((100, 200), (5, 7))
    result = ndimage.grey_dilation(image, structure=heights[::-1, ::-1])
    expected = reference.compute_local_maximum(image, np.isfinite(heights), heights.ravel())
    return _compute_error(result, expected)
