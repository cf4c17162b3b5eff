"""The training images of the pretrained models: CC0, public-domain and synthetic only.

docs/models.md has the credits.
"""

from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import numpy as np
import skimage.data
from PIL import Image

import maxmorph as mm
from maxmorph._data.imaging_degradations import blur_planes
from maxmorph._data.synthetic_images import (
    apply_symmetry,
    generate_dead_leaves,
    jitter_colours,
    sample_crop,
)
from maxmorph._utils.typing import Array

TILE_SIZE = 144
# `coffee`, `hubble_deep_field` and `cell` are held out for the demo, the gallery and the tests.
SKIMAGE_PHOTOS = ["astronaut", "brick", "camera", "chelsea", "grass", "gravel", "rocket", "text"]
# In images/land of Debian's endless-sky-data 0.9.8: the files that its copyright file lists as
# public domain and attributes to Unsplash, NASA or the USGS. Its other files have other terms.
LANDSCAPE_PHOTOS = {
    "badlands": [0, 5, 7, 8],
    "beach": [0, 2, 3, 4, 5, 6],
    "canyon": [0, 7],
    "city": [4, 6, 8, 9, 10, 11, 12],
    "desert": [0, 1, 2],
    "fields": [1, 2, 5, 6, 7, 9],
    "fog": [0, 2, 4],
    "forest": [1, 2, 3, 4, 5],
    "hills": [2],
    "lava": [0, 1, 2, 6],
    "mountain": [1, 3, 4, 5, 6, 7, 8, 9],
    "nasa": list(range(10)),
    "sea": [3, 8],
    "sky": [0, 2, 3, 7, 8, 9],
    "snow": [0, 1, 2, 3, 4, 6, 7, 10],
    "space": list(range(8)),
    "station": [1, 2, 3, 4],
    "water": [0, 8],
}
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


class Composition(NamedTuple):
    """Fractions of the tiles."""

    dead_leaves: float = 0.25
    # Cameras sharpen their photos, which raises the middle frequencies and not the highest.
    sharpened: float = 0.0


def generate_corpus(
    photo_directory: Path, tile_count: int, composition: Composition
) -> tuple[Array, Array]:
    """Return uint8 tiles in grey, (N, 1, H, W), and in colour, (N, 3, H, W)."""
    with ProcessPoolExecutor(mm.get_num_threads(), get_context("spawn")) as pool:
        generate = partial(generate_tile, photo_directory, composition)
        stacked = np.stack(list(pool.map(generate, range(tile_count), chunksize=20)))
    return stacked[:, :1].copy(), stacked[:, 1:].copy()


def generate_tile(photo_directory: Path, composition: Composition, seed: int) -> Array:
    """Return a tile's grey plane followed by its three colour planes."""
    mm.set_num_threads(1)
    rng = np.random.default_rng(seed)
    sample_photos, landscapes = load_photos(photo_directory)
    kind = rng.random()
    if kind > 0.98:
        tile = generate_printed_page(rng)
    elif kind < composition.dead_leaves:
        tile = generate_dead_leaves(sample_photos * 4 + landscapes, TILE_SIZE, rng)
    elif 0.25 <= kind < 0.28:
        tile = generate_star_field(rng)
    else:
        tile = sample_photo_tile(sample_photos if 0.28 <= kind < 0.46 else landscapes, rng)
    if rng.random() < 0.7:
        tile = jitter_colours(tile, rng)
    if rng.random() < 0.04:  # bright objects on a dark background, as in fluorescence microscopy
        tile = blur_planes((tile - np.quantile(tile, rng.uniform(0.3, 0.9))).clip(0), 0.8)
        tile = 0.01 + tile / (tile.max() + 0.05)
    if composition.sharpened and rng.random() < composition.sharpened:
        tile = blur_planes(tile, 0.5)
        tile = tile + rng.uniform(0.5, 2) * (tile - blur_planes(tile, 1))
    luma = np.tensordot(_LUMA_WEIGHTS, tile, 1)[None]
    if rng.random() < 0.6:  # most photos have subsampled chroma
        tile = luma + blur_planes(tile - luma, rng.uniform(0.6, 1.3))
    planes = np.concatenate([luma, tile])
    if rng.random() < 0.15:  # film grain
        planes = planes + rng.normal(0, rng.uniform(0.003, 0.015), luma.shape)
    quantized: Array = np.rint(255 * planes.clip(0, 1)).astype(np.uint8)
    return quantized


@cache
def load_photos(photo_directory: Path) -> tuple[list[Array], list[Array]]:
    """Return scikit-image's photos and the landscapes, as float32 (3, H, W)."""

    def to_planes(image: Image.Image) -> Array:
        return np.ascontiguousarray(
            np.moveaxis(np.array(image.convert("RGB"), np.float32) / 255, -1, 0)
        )

    paths = [
        photo_directory / f"{stem}{number}.jpg"
        for stem, numbers in LANDSCAPE_PHOTOS.items()
        for number in numbers
    ]
    return (
        [to_planes(Image.fromarray(getattr(skimage.data, name)())) for name in SKIMAGE_PHOTOS],
        [to_planes(Image.open(path)) for path in paths],
    )


def sample_photo_tile(photos: list[Array], rng: np.random.Generator) -> Array:
    """Crop and rescale a photo. Flat crops, mostly sky, are accepted less often."""
    while True:
        scale = rng.choice([1, rng.uniform(0.5, 1), rng.uniform(1, 2)], p=[0.35, 0.52, 0.13])
        side = round(TILE_SIZE / scale)
        crop = sample_crop(photos[rng.integers(len(photos))], (side, side), rng)
        if rng.random() < 0.1 + np.abs(np.diff(crop[1], axis=0)).mean() / 0.03:
            break
    resized = [
        Image.fromarray(plane).resize((TILE_SIZE, TILE_SIZE), Image.Resampling.LANCZOS)
        for plane in np.ascontiguousarray(crop)
    ]
    return apply_symmetry(np.array(resized).clip(0, 1), int(rng.integers(8)))


def generate_printed_page(rng: np.random.Generator) -> Array:
    """Return anti-aliased text in a dark colour on a light one."""
    blank = np.ones((2 * TILE_SIZE, 2 * TILE_SIZE), np.float32)
    page = blur_planes(mm.Text(size=(20, 70))(blank, rng), rng.uniform(0.5, 1.5))[::2, ::2]
    foreground, background = rng.uniform(0, 0.3, (3, 1, 1)), rng.uniform(0.8, 1, (3, 1, 1))
    tile: Array = foreground + (background - foreground) * page
    return tile.clip(0, 1).astype(np.float32)


def generate_star_field(rng: np.random.Generator) -> Array:
    """Return point sources under a Gaussian point spread function, on a faint nebula."""
    shape = TILE_SIZE, TILE_SIZE
    is_star = rng.random(shape) < rng.uniform(0.001, 0.02)
    flux = is_star * 0.3 * rng.pareto(1, shape).clip(0, 100) * rng.uniform(0.7, 1.3, (3, *shape))
    nebula = blur_planes(rng.normal(0, 1, shape), rng.uniform(4, 15))
    field: Array = blur_planes(flux, rng.uniform(0.8, 2)) + 0.1 + 0.02 * nebula / nebula.std()
    return field.clip(0, 1).astype(np.float32)
