"""Synthetic clean images for training, made from the colours and textures of a few real ones.

All images here are float32 (C, H, W) with intensities from 0 to 1.
"""

from collections.abc import Sequence

import numpy as np

from maxmorph._data.imaging_degradations import blur_planes
from maxmorph._utils.typing import Array

# Shapes are drawn at this multiple of the resolution, and then averaged for anti-aliasing.
_SUPERSAMPLING = 2


def apply_symmetry(image: Array, index: int) -> Array:
    """Return a view under one of the 8 rotations and reflections of the last two axes."""
    image = image.swapaxes(-1, -2) if index & 4 else image
    return image[..., :: -1 if index & 1 else 1, :: -1 if index & 2 else 1]


def sample_crop(image: Array, shape: tuple[int, int], rng: np.random.Generator) -> Array:
    """Return a random crop of the last two axes. A smaller image is extended by reflection."""
    deficits = [
        (0, max(side - size, 0)) for side, size in zip(shape, image.shape[-2:], strict=True)
    ]
    if np.any(deficits):
        image = np.pad(image, [(0, 0)] * (image.ndim - 2) + deficits, "symmetric")
    top, left = rng.integers(np.subtract(image.shape[-2:], shape) + 1)
    return image[..., top : top + shape[0], left : left + shape[1]]


def jitter_colours(image: Array, rng: np.random.Generator) -> Array:
    """Randomly change the channel order, polarity, saturation, gamma and gain."""
    if rng.random() < 0.5:
        image = image[rng.permutation(len(image))]
    if rng.random() < 0.2:
        image = 1 - image
    grey = image.mean(0)
    image = (grey + (image - grey) * rng.uniform(0.3, 1.4)).clip(0, 1)
    jittered: Array = image ** float(np.exp(rng.uniform(-0.4, 0.5))) * rng.uniform(0.75, 1.25)
    return jittered.clip(0, 1)


def generate_dead_leaves(textures: Sequence[Array], size: int, rng: np.random.Generator) -> Array:
    """Return a square of occluding shapes whose radii follow a power law.

    Such images have the edge statistics of photographs at every scale. Each shape takes its colour
    or texture from one of `textures`.
    """
    side = _SUPERSAMPLING * size
    sources = [
        sample_crop(apply_symmetry(textures[int(index)], int(rng.integers(8))), (side, side), rng)
        for index in rng.integers(len(textures), size=3)
    ]
    canvas = sources[0].copy()
    shape_count = int(np.exp(rng.uniform(np.log(12), np.log(400))))
    min_radius = 0.5 * side / np.sqrt(shape_count)
    radii = np.minimum(min_radius / np.sqrt(1 - rng.random(shape_count)), side / 2 - 1)
    textured_fraction = rng.uniform(0.3, 1)
    for radius in radii.tolist():
        centre = rng.uniform(0, side, 2).tolist()
        box = [slice(max(int(x - radius), 0), min(int(x + radius) + 1, side)) for x in centre]
        rows, columns = (
            (np.arange(span.start, span.stop, dtype=np.float32) - x) / radius
            for span, x in zip(box, centre, strict=True)
        )
        angle = rng.uniform(0, 2 * np.pi)
        cosine, sine = float(np.cos(angle)), float(np.sin(angle))
        u, v = cosine * columns + sine * rows[:, None], cosine * rows[:, None] - sine * columns
        fill = sample_crop(sources[rng.integers(3)], u.shape, rng)
        if rng.random() > textured_fraction:
            fill = fill[:, :1, :1] + 0.2 * (fill - fill.mean((1, 2), keepdims=True))
        fill = fill * _sample_shading(u, v, radius, rng)
        np.copyto(canvas[:, box[0], box[1]], fill, where=_sample_shape(u, v, rng))
    canvas = blur_planes(canvas, rng.uniform(0.3, 1.6))
    blocks = canvas.reshape(-1, size, _SUPERSAMPLING, size, _SUPERSAMPLING)
    image: Array = blocks.mean((2, 4)).clip(0, 1)
    return image


def _sample_shape(u: Array, v: Array, rng: np.random.Generator) -> Array:
    """Return the mask of an ellipse, a rectangle, a triangle or a thin arc in the unit disk."""
    aspect_ratio, kind = float(np.exp(rng.uniform(0, 2))), rng.integers(5)
    mask: Array
    if kind < 2:
        mask = u * u + aspect_ratio * v * v < 1
    elif kind == 2:
        mask = np.maximum(abs(u), aspect_ratio * abs(v)) < 0.7
    elif kind == 3:
        mask = (u > -0.5) & (u + 1.8 * abs(v) * aspect_ratio**0.5 < 1)
    else:
        offset = v - rng.uniform(-0.6, 0.6) * u * u
        mask = (abs(offset) < 0.12 / aspect_ratio) & (u * u + v * v < 1)
    return np.asarray(mask)


def _sample_shading(u: Array, v: Array, radius: float, rng: np.random.Generator) -> Array:
    """Return a gain that is a linear ramp, sometimes with stripes."""
    gain: Array = rng.uniform(0.7, 1.3) + rng.uniform(0, 0.25) * v
    if rng.random() < 0.15:
        frequency = 2 * np.pi * radius / (_SUPERSAMPLING * rng.uniform(3, 14))
        wave = np.sin(frequency * (u + rng.uniform(-0.3, 0.3) * v * v))
        gain = gain + rng.uniform(0.05, 0.4) * np.tanh(rng.uniform(0.5, 3) * wave)
    return gain
