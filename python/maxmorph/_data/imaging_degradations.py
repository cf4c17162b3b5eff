"""Degradations that change every pixel: sensor noise, blur and JPEG compression."""

from __future__ import annotations

import math
from dataclasses import dataclass
from io import BytesIO

import numpy as np

from maxmorph._backend.device import Device
from maxmorph._data.degradations import Degradation, Interval, sample_parameter
from maxmorph._data.device_random import DeviceGenerator
from maxmorph._maxout.filters import convex_filter
from maxmorph._utils.typing import Array
from maxmorph._utils.validation import check_interval

# The standard deviation of the error of rounding to 8 bits.
_ROUNDING_SIGMA = 1 / (255 * 12**0.5)
_MAX_BLUR_RADIUS = 100
_MAX_JPEG_SIDE = 65_500


@dataclass(frozen=True)
class GaussianNoise(Degradation):
    """Add white Gaussian noise, independently in each channel.

    Parameters
    ----------
    sigma : float or (float, float)
        The standard deviation as a fraction of the data range, from 0 to 1, or a range from which
        each image samples its own.

    Examples
    --------
    >>> noisy = GaussianNoise(10 / 255)(np.full((200, 200), 100, np.uint8), rng=0)
    >>> print(f"{noisy.std():.0f}")
    10
    """

    sigma: Interval

    def __post_init__(self) -> None:
        check_interval("sigma", self.sigma, 0, 1)

    def degrade_patches(self, clean: Array, rng: DeviceGenerator) -> tuple[Array, None]:
        sigma = sample_parameter(self.sigma, (len(clean), 1, 1, 1), rng)
        return clean + sigma * rng.standard_normal(clean.shape), None


@dataclass(frozen=True)
class PoissonNoise(Degradation):
    """Replace each sample by a photon count. Negative samples are unchanged.

    Parameters
    ----------
    peak : float or (float, float)
        The expected count at white, from 0.001 to 1e9, or a range from which each image samples
        its own. The counts are scaled back, so the mean intensity is unchanged.

    Examples
    --------
    >>> noisy = PoissonNoise(100)(np.full((200, 200), 0.25), rng=0)
    >>> print(f"{noisy.mean():.2f} {noisy.std():.2f}")
    0.25 0.05
    """

    peak: Interval

    def __post_init__(self) -> None:
        check_interval("peak", self.peak, 0.001, 1e9)

    def degrade_patches(self, clean: Array, rng: DeviceGenerator) -> tuple[Array, None]:
        peak = sample_parameter(self.peak, (len(clean), 1, 1, 1), rng)
        return rng.poisson(clean * peak) / peak, None


@dataclass(frozen=True)
class GaussianBlur(Degradation):
    """Blur with a Gaussian, reflecting at the borders. CPU only.

    Parameters
    ----------
    radius : float or (float, float)
        The standard deviation in pixels, from 0 to 100, or a range from which each image samples
        its own.

    Examples
    --------
    >>> print(GaussianBlur(1)(np.array([[0, 0, 0, 200, 200, 200]], np.uint8)))
    [[  1  12  60 140 188 199]]
    """

    radius: Interval
    supports_gpu = False

    def __post_init__(self) -> None:
        check_interval("radius", self.radius, 0, _MAX_BLUR_RADIUS)

    def prepare(self, device: Device, patch_size: int, seed: int) -> Degradation:
        # From exact values a net learns an inverse filter, which amplifies any rounding error.
        return super().prepare(device, patch_size, seed) + GaussianNoise(_ROUNDING_SIGMA)

    def degrade_patches(self, clean: Array, rng: DeviceGenerator) -> tuple[Array, None]:
        radii = np.broadcast_to(sample_parameter(self.radius, (len(clean),), rng), len(clean))
        return np.stack([*map(blur_planes, clean, radii.tolist())]), None

    def _resolve_data_range(self, planes: Array, data_range: float | None) -> float:
        return 1.0  # a linear filter does not depend on it


def blur_planes(planes: Array, sigma: float) -> Array:
    """Blur the last two axes with a Gaussian that is truncated at four standard deviations."""
    if sigma < 0.1:
        return planes
    offsets = np.arange(-math.ceil(4 * sigma), math.ceil(4 * sigma) + 1)
    taps = np.exp(-0.5 * (offsets / sigma) ** 2)
    for shape in (1, -1, 1), (1, 1, -1):
        planes = convex_filter(planes, (taps / taps.sum()).reshape(shape), channel_axis=None)
    return planes


@dataclass(frozen=True)
class JpegCompression(Degradation):
    """Encode as 8-bit baseline JPEG, and decode. CPU only.

    Three channels are RGB with 4:2:0 chroma subsampling. Other channels are encoded separately.

    Parameters
    ----------
    quality : float or (float, float)
        libjpeg's quality, from 1 to 100, or a range from which each image samples its own.

    Examples
    --------
    >>> ramp = np.arange(64, dtype=np.uint8).reshape(8, 8) // 8 + 125
    >>> print(np.unique(JpegCompression(5)(ramp)))
    [128]
    """

    quality: Interval
    supports_gpu = False

    def __post_init__(self) -> None:
        check_interval("quality", self.quality, 1, 100)

    def degrade_patches(self, clean: Array, rng: DeviceGenerator) -> tuple[Array, None]:
        if max(clean.shape[2:]) > _MAX_JPEG_SIDE:
            raise ValueError(
                f"image must be at most {_MAX_JPEG_SIDE} pixels a side for JPEG, "
                f"got {clean.shape[2:]}"
            )
        qualities = np.broadcast_to(sample_parameter(self.quality, (len(clean),), rng), len(clean))
        images = np.rint(255 * np.nan_to_num(clean).clip(0, 1)).astype(np.uint8)
        for image, quality in zip(images, qualities.tolist(), strict=True):
            for pixels in [np.moveaxis(image, 0, -1)] if len(image) == 3 else image:
                pixels[...] = _round_trip_jpeg(pixels, round(quality))
        return np.where(np.isnan(clean), clean, images.astype(clean.dtype) / 255), None


def _round_trip_jpeg(pixels: Array, quality: int) -> Array:
    from PIL import Image

    encoded = BytesIO()
    Image.fromarray(pixels).save(encoded, "JPEG", quality=quality)
    return np.asarray(Image.open(encoded))
