"""The mixtures of degradations that train the pretrained models. All run on a GPU."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

import maxmorph as mm
from maxmorph._backend.device import Device
from maxmorph._data.degradations import Degradation, Interval, PixelReplacement, sample_parameter
from maxmorph._data.device_random import DeviceGenerator
from maxmorph._data.text_overlay import MaskBank
from maxmorph._utils.typing import Array

type DegradedPatches = tuple[Array, Array | None]


@dataclass(frozen=True)
class Mixture(Degradation):
    """Splits each batch among degradations, in proportion to their weights."""

    components: Sequence[tuple[int, Degradation]]

    @property
    def fills(self) -> tuple[str, ...]:
        return self.components[0][1].fills

    def prepare(self, device: Device, patch_size: int, seed: int) -> Degradation:
        return Mixture(
            [
                (weight, degradation.prepare(device, patch_size, seed + index))
                for index, (weight, degradation) in enumerate(self.components)
            ]
        )

    def degrade_patches(self, clean: Array, rng: DeviceGenerator) -> DegradedPatches:
        ends = np.cumsum([0, *(weight for weight, _ in self.components)])
        ends = (ends * len(clean) // ends[-1]).tolist()
        degraded = clean.copy()
        mask = rng.device.xp.zeros(clean.shape, bool) if self.fills else None
        for start, end, (_, degradation) in zip(ends, ends[1:], self.components, strict=False):
            if start < end:
                degraded[start:end], replaced = degradation.degrade_patches(clean[start:end], rng)
                if mask is not None:
                    mask[start:end] = replaced
        return degraded, mask


@dataclass(frozen=True)
class PerChannel(Degradation):
    """Degrades each channel as an image of its own."""

    degradation: Degradation

    def degrade_patches(self, clean: Array, rng: DeviceGenerator) -> DegradedPatches:
        planes, mask = self.degradation.degrade_patches(clean.reshape(-1, 1, *clean.shape[2:]), rng)
        return planes.reshape(clean.shape), None if mask is None else mask.reshape(clean.shape)


@dataclass(frozen=True)
class Partial(Degradation):
    """Leaves a margin of half of the patches clean, as beside a border or a saturated region."""

    degradation: Degradation

    def degrade_patches(self, clean: Array, rng: DeviceGenerator) -> DegradedPatches:
        xp, (count, _, height, width) = rng.device.xp, clean.shape
        rows, columns = xp.arange(height)[:, None] / height, xp.arange(width) / width
        is_horizontal = rng.random((count, 1, 1, 1)) < 0.5
        positions = xp.where(is_horizontal, rows, columns) - 0.5
        slopes = sample_parameter((-1, 1), (count, 1, 1, 1), rng)
        is_clean = positions * xp.sign(slopes) > abs(slopes) * 1.5 - 0.25
        return xp.where(is_clean, clean, self.degradation.degrade_patches(clean, rng)[0]), None


@dataclass(frozen=True)
class Clipping(Degradation):
    def degrade_patches(self, clean: Array, rng: DeviceGenerator) -> DegradedPatches:
        return rng.device.xp.clip(clean, 0, 1), None


@dataclass(frozen=True)
class CorrelatedNoise(Degradation):
    """Gaussian noise after demosaicing or resampling, with coarser chroma than luma."""

    sigma: Interval
    # The weight of each neighbour in the separable filter of the luma noise.
    side_tap: Interval = (0, 0.5)

    def degrade_patches(self, clean: Array, rng: DeviceGenerator) -> DegradedPatches:
        count, channel_count, height, width = clean.shape

        def sample_field(plane_count: int, pass_count: int, side_taps: Interval) -> Any:
            margin = 2 * pass_count
            field = rng.standard_normal((count, plane_count, height + margin, width + margin))
            side_tap = sample_parameter(side_taps, (count, 1, 1, 1), rng)
            for _ in range(2 * pass_count):
                field = field[..., 1:-1] + side_tap * (field[..., :-2] + field[..., 2:])
                field = field.swapaxes(2, 3)
            return field / rng.device.xp.sqrt((field * field).mean(axis=(1, 2, 3), keepdims=True))

        noise = sample_field(1, 1, self.side_tap)
        if channel_count > 1:
            chroma_gain = sample_parameter((0, 1.2), (count, 1, 1, 1), rng)
            noise = 0.8 * (noise + chroma_gain * sample_field(channel_count, 2, (0, 0.8)))
        return clean + sample_parameter(self.sigma, (count, 1, 1, 1), rng) * noise, None


@dataclass(frozen=True)
class HotPixels(Degradation):
    """Sparse outliers of either sign, up to twice the data range."""

    def degrade_patches(self, clean: Array, rng: DeviceGenerator) -> DegradedPatches:
        shape = len(clean), 1, *clean.shape[2:]
        mask = rng.random(shape) < sample_parameter((0, 0.02), (len(clean), 1, 1, 1), rng)
        return clean + mask * (3 * rng.random(shape) - 1), None


@dataclass(frozen=True)
class Defects(PixelReplacement):
    """Blobs, scratches, and dead rows and columns."""

    def prepare(self, device: Device, patch_size: int, seed: int) -> Degradation:
        shape = 512, patch_size + 32, patch_size + 32
        return MaskBank(device, self.sample_noise(shape, np.random.default_rng(seed))[0])

    def sample_noise(self, shape: tuple[int, ...], rng: Any) -> tuple[Array, float]:
        masks = rng.random(shape) < 0.003
        for mask in masks.reshape(-1, *shape[-2:]):
            kind, radius = rng.random(), int(rng.choice([1, 2, 2, 3, 3, 4, 5, 6, 9, 12]))
            seeds = rng.random(mask.shape) < 0.05 / radius**2
            if kind < 0.5:
                footprint = mm.disk(radius) if kind < 0.35 else np.ones((2 * radius, 2 * radius))
                mask |= mm.ndimage.binary_dilation(seeds, footprint)
            elif kind < 0.75:
                strokes = mm.ndimage.binary_dilation(
                    rng.random(mask.shape) < 0.001, mm.line(31, rng.uniform(0, 180))
                )
                mask |= mm.ndimage.binary_dilation(strokes, np.ones((radius // 2 + 1,) * 2))
            else:
                for _ in range(rng.integers(2, 10)):
                    lines = mask if rng.random() < 0.5 else mask.T
                    start = rng.integers(len(lines))
                    lines[start : start + rng.choice([1, 1, 1, 2, 2, 3, 5])] = True
        return masks, 0.0


NOISE = Mixture(
    [
        (1, mm.GaussianNoise((0, 0.03))),
        (4, mm.GaussianNoise((0.03, 0.09))),
        (2, mm.GaussianNoise((0.08, 0.16))),
        (1, mm.GaussianNoise((0.15, 0.23))),
        (1, Partial(mm.GaussianNoise((0.02, 0.23)) + Clipping())),
        (1, mm.PoissonNoise((5, 120))),
        (1, CorrelatedNoise((0.01, 0.07))),
        (1, mm.PoissonNoise((20, 400)) + CorrelatedNoise((0, 0.03))),
    ]
)
# Weakly correlated noise resembles texture under white noise, which a net would learn to erase.
DISTINCT_NOISE = Mixture(
    [
        (1, mm.GaussianNoise((0, 0.03))),
        (7, mm.GaussianNoise((0.03, 0.09))),
        (3, mm.GaussianNoise((0.08, 0.14))),
        (1, mm.GaussianNoise((0.14, 0.23))),
        (1, Partial(mm.GaussianNoise((0.05, 0.23)) + Clipping())),
        (1, mm.PoissonNoise((5, 60))),
        (1, mm.PoissonNoise((40, 300))),
        (1, CorrelatedNoise((0.01, 0.06), (0.2, 0.5))),
    ]
)
MISSING_PIXELS = Mixture(
    [
        (2, mm.Pepper((0.01, 0.3))),
        (5, mm.Pepper((0.3, 0.8))),
        (5, mm.Pepper((0.7, 0.93))),
        (2, PerChannel(mm.Pepper((0.02, 0.8)))),
        (2, Defects()),
    ]
)
TEXT = Mixture(
    [
        (5, mm.Text(size=(8, 20), spacing=(0.8, 1.3))),
        (9, mm.Text(size=(20, 50), spacing=(0.7, 1.3))),
        (2, Defects()),
    ]
)
IMPULSES = Mixture(
    [
        (3, mm.RandomImpulse(0)),
        (3, mm.RandomImpulse((0, 0.15))),
        (7, mm.RandomImpulse((0.1, 0.5))),
        (2, PerChannel(mm.RandomImpulse((0, 0.4)))),
        (1, HotPixels()),
    ]
)
