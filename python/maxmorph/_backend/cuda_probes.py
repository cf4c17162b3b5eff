"""Small cases that compare every GPU kernel with the CPU's.

A GPU runs them at its first use, since most architectures' machine code has run on no test machine.
Together they reach each instantiation of the kernel templates, and depend on each barrier.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from maxmorph._arrays.namespace import to_host
from maxmorph._backend.device import CPU, Device
from maxmorph._utils.typing import Array


class Probe(NamedTuple):
    name: str
    kernel: str
    run: Callable[[Device], Iterator[Array]]
    tolerance: float = 2e-5

    def measure_error(self, device: Device) -> float:
        """Return the largest difference from the CPU, as a fraction of each result's scale."""
        errors = []
        for actual, expected in zip(self.run(device), self.run(CPU), strict=True):
            difference = to_host(actual).astype(np.float64) - expected
            errors.append(np.abs(difference).max() / np.abs(expected).max())
        return float(np.max(errors))


def _make_layer(device: Device, shape: tuple[int, ...], is_morphological: bool = False) -> Any:
    """Return an object with the fields of `LayerSpec`, for weights of `shape`."""
    rng = np.random.default_rng(shape)
    weights = rng.standard_normal(shape) / np.sqrt(np.prod(shape[2:]))
    return SimpleNamespace(
        weights=None if is_morphological else device.xp.asarray(weights.astype(np.float32)),
        bias=device.xp.asarray(rng.standard_normal(shape[:2], np.float32)),
        window=shape[3:],
        is_concave=shape[0] > 1,
        has_skip=False,
        restores_known=False,
        packed_weights=None,
        allows_float16=False,
        allows_normwise_error=False,
    )


def _make_noise(device: Device, *shape: int) -> Array:
    noise: Array = device.xp.asarray(
        np.random.default_rng(shape).standard_normal(shape, np.float32)
    )
    return noise


def _run_forward(device: Device) -> Iterator[Array]:
    # Passes of 7, 4, 6 and 2 strips on tensor cores; groups of 7, 4 and 1 units in float32.
    shapes = (
        (1, 49, 1, 5, 5),
        (3, 8, 1, 3, 3),
        (2, 20, 3, 3, 4),
        (1, 1, 2, 2, 17),
        (1, 51, 1, 3, 17),
    )
    layers = [_make_layer(device, shape, shape is shapes[-1]) for shape in shapes]
    image = _make_noise(device, 14, 70)
    output = device.xp.empty_like(image)
    device.run_kernel("maxout_forward", image, None, layers, "reflect", 0, output, None)
    yield output


def _run_argmax(device: Device) -> Iterator[Array]:
    # The two largest responses differ by over 1e-4 at each pixel, so rounding changes no index.
    image, layers = _make_noise(device, 6, 40), [_make_layer(device, (1, 49, 1, 3, 3))]
    output, indices = device.xp.empty_like(image), device.xp.empty(image.shape, np.int32)
    device.run_kernel("maxout_forward", image, None, layers, "reflect", 0, output, indices)
    yield from (output, indices)


def _run_backward(device: Device) -> Iterator[Array]:
    xp = device.xp
    for shape in (1, 3, 1, 2, 17), (2, 3, 3, 3, 3):
        output_channels, unit_count, input_channels, height, width = shape
        image = _make_noise(device, 5, input_channels, 9, 12)
        gradient = _make_noise(device, 5, output_channels, 9, 12)
        indices = np.random.default_rng(0).integers(unit_count, size=gradient.shape, dtype=np.int32)
        sums = xp.empty(shape, np.float32), xp.empty(shape[:2], np.float32)
        padded = xp.empty((5, input_channels, 8 + height, 11 + width), np.float32)
        arguments = image, _make_layer(device, shape), "reflect", 0, gradient, xp.asarray(indices)
        device.run_kernel("maxout_backward", *arguments, *sums, padded, input_channels)
        yield from sums
        yield padded[..., height // 2 : height // 2 + 9, width // 2 : width // 2 + 12]


def _make_stage(is_erosion: bool, runs: list[Any], heights: Any = ()) -> tuple[Any, ...]:
    boxes = np.array(runs, np.intp).tobytes()
    return is_erosion, boxes, np.array(heights, np.float64).tobytes(), "reflect", bytes(8)


def _run_morphology(device: Device) -> Iterator[Array]:
    def make_diamond(row_radius: int) -> tuple[Any, ...]:
        rows = range(-row_radius, row_radius + 1)
        runs = [[(y, y + 1), (-1, 2) if y == 0 else (0, 1), (0, 1)] for y in rows]
        return _make_stage(row_radius > 2, runs)

    wide = _make_stage(False, [[(y, y + 1), (-20 - y, 20), (0, 1)] for y in range(-1, 3)])
    non_flat = _make_stage(True, [[(0, 1), (-1, 2), (0, 1)]], (-1, 0, -2))
    general_dtypes = "u1", "i2", "u4", "i8", "f4", "f8"
    cases = [(dtype, 1, [wide, non_flat]) for dtype in general_dtypes]
    cases += [(dtype, 1, [make_diamond(2), make_diamond(4)]) for dtype in ("u1", "i2", "f4")]
    cases += [(dtype, 3, [make_diamond(1)]) for dtype in ("u2", "f4")]
    # These tables exceed the launch parameters, so a kernel copies them to device memory.
    runs = [[(y, y + 1), (-6, 6), (0, 1)] for y in range(-6, 6)]
    cases += [("f8", 1, [_make_stage(False, runs, np.arange(144) % 37)])]
    for dtype, channel_count, stages in cases:
        pixels = np.random.default_rng(0).integers(256, size=(37, 48, channel_count))
        image = device.xp.asarray((pixels * np.linspace(0, 1, 48)[:, None]).astype(dtype))
        output = device.xp.empty_like(image)
        device.run_kernel("morphology", image, stages, output)
        yield output


def _run_matmul(device: Device) -> Iterator[Array]:
    left, right = _make_noise(device, 2, 9, 140), _make_noise(device, 2, 140, 20)
    yield device.matmul(left, right)
    yield device.matmul(left.astype(np.float64), right.astype(np.float64))


def _run_patch_sampling(device: Device) -> Iterator[Array]:
    step, planes = np.array([7], np.int64), np.array([[0, 50, 60, 3000]], np.int64)
    arrays = map(device.xp.asarray, (step, planes, np.arange(3000, dtype=np.uint16)))
    patches = device.xp.empty((6, 20, 40), np.float32)
    device.run_kernel("sample_patches", 1, *arrays, 1.0, False, 0, False, patches, None)
    yield patches


def _run_random(kernel: str, device: Device) -> Iterator[Array]:
    # The Poisson kernel reads its means from the array.
    values = device.xp.asarray(np.linspace(1, 50, 64, dtype=np.float32))
    device.run_kernel(kernel, 1, device.xp.asarray(np.array([7], np.int64)), values)
    yield values


# These two run once for each form of the kernel, except that float16 gives no indices.
FORWARD_PROBE = Probe("maxout forward", "maxout_forward", _run_forward)
ARGMAX_PROBE = Probe("maxout argmax", "maxout_forward", _run_argmax)
OTHER_PROBES = (
    Probe("maxout backward", "maxout_backward", _run_backward),
    Probe("morphology", "morphology", _run_morphology, tolerance=0),
    Probe("matrix product", "matmul", _run_matmul),
    Probe("training patches", "sample_patches", _run_patch_sampling, tolerance=0),
    *(
        Probe(f"{name} noise", f"random_{name}", partial(_run_random, f"random_{name}"))
        for name in ("uniform", "normal", "poisson")
    ),
)
