"""The interface of degradations, their composition, and those that replace random pixels."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from maxmorph._arrays.axes import get_channel_axis, split_alpha, to_channels_first
from maxmorph._arrays.data_range import resolve_data_range
from maxmorph._arrays.dtypes import get_native_dtype, saturate_cast
from maxmorph._arrays.namespace import get_namespace
from maxmorph._arrays.validation import as_image
from maxmorph._backend.device import CPU, Device
from maxmorph._backend.dispatch import dispatch
from maxmorph._backend.registry import get_array_device
from maxmorph._data.device_random import DeviceGenerator
from maxmorph._utils.errors import ArgumentTypeError
from maxmorph._utils.typing import Array, ChannelAxis, Seed
from maxmorph._utils.validation import check_data_range_argument, check_interval, make_generator

# A constant, or a range (low, high) from which each image samples its own value uniformly.
type Interval = float | tuple[float, float]


class Degradation(ABC):
    """A random corruption of images. `first + second` applies two in that order."""

    supports_gpu: ClassVar[bool] = True

    @property
    def fills(self) -> tuple[str, ...]:
        """The values of corrupted pixels: "black", "white", both, or neither for any value."""
        return ()

    def prepare(self, device: Device, patch_size: int, seed: int) -> Degradation:
        """Return the object whose `degrade_patches` serves a fit on `device`."""
        self._check_device(device)
        return self

    @abstractmethod
    def degrade_patches(self, clean: Array, rng: DeviceGenerator) -> tuple[Array, Array | None]:
        """Return a degraded copy of float patches (N, C, H, W) with intensities from 0 to 1.

        Also return the mask of replaced pixels, (N, 1, H, W) or (N, C, H, W), or None if any pixel
        may have changed. On a GPU this must not synchronize with the host.
        """

    def __add__(self, other: Degradation) -> Degradation:
        if not isinstance(other, Degradation):
            return NotImplemented
        return Composition(self, other)

    def __call__(
        self,
        image: ArrayLike,
        rng: Seed = None,
        *,
        data_range: float | None = None,
        channel_axis: ChannelAxis = "auto",
    ) -> Array:
        """Return a degraded copy of an image. Alpha is unchanged.

        Parameters
        ----------
        image : array_like
            A NumPy or CuPy array, a tensor or a DataArray. Leading axes are a batch.
        rng : int or numpy.random.Generator, optional
            The source of randomness.
        data_range : float, optional
            The intensity of white: by default the dtype's maximum, or 1 for floats.
        channel_axis : int, None or "auto"
            As for `convex_filter`.

        Returns
        -------
        ndarray
            Of the image's shape and dtype. Integers are rounded and clipped; floats are not.
        """
        arguments = {"rng": rng, "data_range": data_range, "channel_axis": channel_axis}
        degraded: Array = dispatch(self._degrade_image, image, arguments, keeps_dtype=True)
        return degraded

    def _degrade_image(
        self, image: ArrayLike, rng: Seed, data_range: float | None, channel_axis: ChannelAxis
    ) -> Array:
        image = as_image("image", image)
        axis, device = get_channel_axis(image, channel_axis), get_array_device(image)
        data_range, generator = check_data_range_argument(data_range), make_generator(rng)
        self._check_device(device)
        with device.activate():
            result: Array = image.astype(get_native_dtype(image.dtype))
            planes = to_channels_first(split_alpha(result, channel_axis)[0], axis)
            if planes.size:
                planes[...] = self._degrade_planes(planes, generator, data_range)
        return result

    def _check_device(self, device: Device) -> None:
        if device is not CPU and not self.supports_gpu:
            raise ArgumentTypeError("device", f"must be the CPU: {self!r} runs on the CPU only")

    def _resolve_data_range(self, planes: Array, data_range: float | None) -> float:
        return resolve_data_range([planes], data_range, None)

    def _degrade_planes(
        self, planes: Array, rng: np.random.Generator, data_range: float | None
    ) -> Array:
        """Degrade planes (..., C, H, W) of any dtype."""
        device, scale = get_array_device(planes), self._resolve_data_range(planes, data_range)
        generator = DeviceGenerator(device, int(rng.integers(2**62)), device.xp.zeros(1, np.int64))
        clean = planes.astype(np.result_type(planes.dtype, np.float32)) / scale
        degraded = self.degrade_patches(clean.reshape(-1, *planes.shape[-3:]), generator)[0]
        values = degraded.reshape(planes.shape) * scale
        return saturate_cast(
            values if planes.dtype.kind == "f" else device.xp.rint(values), planes.dtype
        )


def sample_parameter(interval: Interval, batch_shape: tuple[int, ...], rng: Any) -> Any:
    """Return the constant, or an array of `batch_shape` that is uniform over the range."""
    low, high = interval if isinstance(interval, tuple | list) else (interval, interval)
    low, high = float(low), float(high)
    return low + (high - low) * rng.random(batch_shape, dtype=np.float32) if high > low else low


@dataclass(frozen=True, repr=False)
class Composition(Degradation):
    """Two degradations in sequence."""

    first: Degradation
    second: Degradation

    def __repr__(self) -> str:
        return f"{self.first!r} + {self.second!r}"

    @property
    def fills(self) -> tuple[str, ...]:
        first, second = self.first.fills, self.second.fills
        return tuple(sorted({*first, *second})) if first and second else ()

    def prepare(self, device: Device, patch_size: int, seed: int) -> Degradation:
        first = self.first.prepare(device, patch_size, seed)
        return first + self.second.prepare(device, patch_size, seed + 1)

    def degrade_patches(self, clean: Array, rng: DeviceGenerator) -> tuple[Array, Array | None]:
        degraded, first_mask = self.first.degrade_patches(clean, rng)
        degraded, second_mask = self.second.degrade_patches(degraded, rng)
        if first_mask is None or second_mask is None:
            return degraded, None
        return degraded, first_mask | second_mask

    def _degrade_planes(
        self, planes: Array, rng: np.random.Generator, data_range: float | None
    ) -> Array:
        for degradation in self.first, self.second:
            degradation._check_device(get_array_device(planes))
            planes = degradation._degrade_planes(planes, rng, data_range)
        return planes


class PixelReplacement(Degradation):
    """Replaces some pixels in all colour channels, and keeps every bit of the others."""

    @property
    def fills(self) -> tuple[str, ...]:
        return ("black",)

    @abstractmethod
    def sample_noise(self, shape: tuple[int, ...], rng: Any) -> tuple[Array, Array | float]:
        """Return the mask of replaced pixels, and their intensities from 0 to 1.

        `rng` is a NumPy generator or a `DeviceGenerator`, and determines the device.
        """

    def degrade_patches(self, clean: Array, rng: DeviceGenerator) -> tuple[Array, Array | None]:
        mask, levels = self.sample_noise((len(clean), 1, *clean.shape[2:]), rng)
        degraded = clean * ~mask
        if self.fills != ("black",):
            degraded += mask if self.fills == ("white",) else mask * levels
        return degraded, mask

    def _degrade_planes(
        self, planes: Array, rng: np.random.Generator, data_range: float | None
    ) -> Array:
        xp, is_float = get_namespace(planes), planes.dtype.kind == "f"
        mask, levels = self.sample_noise((*planes.shape[:-3], 1, *planes.shape[-2:]), rng)
        values: Any = False
        if self.fills != ("black",):
            maximum = self._resolve_data_range(planes, data_range)
            scaled = np.atleast_1d(levels) * np.float64(maximum + (not is_float))
            scaled = np.minimum(scaled if is_float else np.floor(scaled), maximum)
            values = xp.asarray(saturate_cast(scaled, planes.dtype))
        degraded: Array = xp.where(xp.asarray(mask), values, planes)
        return degraded


@dataclass(frozen=True)
class _ImpulseNoise(PixelReplacement):
    p: Interval

    def __post_init__(self) -> None:
        check_interval("p", self.p, 0, 1)

    def sample_noise(self, shape: tuple[int, ...], rng: Any) -> tuple[Array, Array | float]:
        probability = sample_parameter(self.p, (*shape[:-2], 1, 1), rng)
        uniform = rng.random(shape, dtype=np.float32)
        return uniform < probability, self._compute_levels(uniform, probability)

    @abstractmethod
    def _compute_levels(self, uniform: Array, probability: Any) -> Array | float:
        """At a replaced pixel, `uniform` is uniformly distributed from 0 to `probability`."""


class Pepper(_ImpulseNoise):
    """Set random pixels to black.

    Parameters
    ----------
    p : float or (float, float)
        The probability for each pixel, or a range from which each image samples its own.

    Examples
    --------
    >>> noisy = Pepper(0.25)(np.full((100, 100), 200, np.uint8), rng=0)
    >>> print(f"{(noisy == 0).mean():.1f}", noisy.max())
    0.3 200
    """

    def _compute_levels(self, uniform: Array, probability: Any) -> float:
        return 0.0


class Salt(_ImpulseNoise):
    """Set random pixels to white.

    Parameters
    ----------
    p : float or (float, float)
        The probability for each pixel, or a range from which each image samples its own.
    """

    @property
    def fills(self) -> tuple[str, ...]:
        return ("white",)

    def _compute_levels(self, uniform: Array, probability: Any) -> float:
        return 1.0


class SaltAndPepper(_ImpulseNoise):
    """Set random pixels to black or white, with equal probability.

    Parameters
    ----------
    p : float or (float, float)
        The probability that a pixel is replaced, or a range from which each image samples its own.
    """

    @property
    def fills(self) -> tuple[str, ...]:
        return ("black", "white")

    def _compute_levels(self, uniform: Array, probability: Any) -> Array:
        is_white: Array = uniform < probability / 2
        return is_white


class RandomImpulse(_ImpulseNoise):
    """Set random pixels to a grey that is uniformly distributed from black to white.

    Parameters
    ----------
    p : float or (float, float)
        The probability for each pixel, or a range from which each image samples its own.
    """

    @property
    def fills(self) -> tuple[str, ...]:
        return ()

    def _compute_levels(self, uniform: Array, probability: Any) -> Array:
        levels: Array = uniform / (probability + 1e-30)
        return levels
