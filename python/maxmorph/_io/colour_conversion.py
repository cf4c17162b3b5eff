"""Conversions between stored samples and grey or RGB values that span their dtype."""

from typing import Any

import numpy as np

from maxmorph._arrays.data_range import get_default_range
from maxmorph._utils.typing import Array


def expand_bit_depth(samples: Array, bit_depth: int | None) -> Array:
    """Scale booleans or samples of `bit_depth` bits to the range of an unsigned dtype."""
    if samples.dtype == np.bool_:
        return samples * np.uint8(255)
    if samples.dtype.kind != "u" or bit_depth is None:
        return samples
    scale = get_default_range(samples.dtype) / (2**bit_depth - 1)
    return _round_to_dtype(samples * scale, samples.dtype)


def reduce_bit_depth(values: Array, dtype: np.dtype[Any], bit_depth: int | None) -> Array:
    """Invert `expand_bit_depth` for samples of `dtype`, rounding to the nearest level."""
    if dtype == np.bool_:
        return values > 127
    if dtype.kind != "u" or bit_depth is None:
        return values
    return _round_to_dtype(values * ((2**bit_depth - 1) / get_default_range(dtype)), dtype)


def invert(values: Array) -> Array:
    return 1 - values if values.dtype.kind == "f" else ~values


def convert_cmyk_to_rgb(inks: Array, icc_profile: bytes | None) -> Array:
    """Convert to sRGB through the profile, or as ideal inks if there is none."""
    if icc_profile:
        from imagecodecs import cms_profile, cms_transform

        return cms_transform(
            np.ascontiguousarray(inks),
            icc_profile,
            cms_profile("srgb"),
            colorspace="cmyk",
            outcolorspace="rgb",
        )
    reflectance = invert(inks)
    black_factor = reflectance[..., 3:] / get_default_range(inks.dtype)
    return _round_to_dtype(reflectance[..., :3] * black_factor, inks.dtype)


def divide_by_alpha(values: Array, alpha: Array) -> Array:
    """Undo the premultiplication of (H, W, C) values by (H, W, 1) alpha."""
    opacity = np.where(alpha > 0, alpha / get_default_range(alpha.dtype), 1)
    return _round_to_dtype(values / opacity, values.dtype)


def multiply_by_alpha(values: Array, alpha: Array) -> Array:
    return _round_to_dtype(values * (alpha / get_default_range(alpha.dtype)), values.dtype)


def _round_to_dtype(values: Array, dtype: np.dtype[Any]) -> Array:
    if dtype.kind != "f":
        values = np.rint(values).clip(np.iinfo(dtype).min, get_default_range(dtype))
    return values.astype(dtype)
