"""Rebuild the pretrained models from CC0, public-domain and synthetic images.

Usage: python -m scripts.pretrained.train PHOTO_DIRECTORY [NAME...] [--device cuda]

An interrupted run resumes from its checkpoints; delete them after changing a recipe.
"""

import argparse
import copy
import functools
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import maxmorph as mm
from maxmorph._data.degradations import Degradation
from maxmorph._filter_net.layers import compute_halo
from maxmorph._utils.typing import Array
from scripts.pretrained import corpus, degradations
from scripts.pretrained.architectures import Architecture, NoiseEstimator, expand_to_colour
from scripts.pretrained.corpus import Composition

JPEG_PATCH_SIZE, TILE_COUNT = 48, 2400
_ROOT = Path(__file__).parents[2]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The grey net is trained first."""

    # An architecture, or the recipe whose grey net is fine-tuned.
    start: Architecture | str
    # Likewise. By default the colour net starts as the grey net on the mean of RGB.
    colour_start: Architecture | str | None = None
    # None stands for JPEG compression, which is applied once before the fit.
    degradation: Degradation | None
    steps: tuple[int, int]  # for grey and for colour
    patch_size: int = 32
    batch_size: int = 16
    optimizer: str = "full"
    keep_undamaged: bool = True
    # The weight of each neighbour in the colour net's initial filter of chroma.
    chroma_side_tap: float = 0.0
    composition: Composition = field(default_factory=Composition)
    fine_tuning_rate: float = 0.015


RECIPES = {
    "large denoiser": Recipe(
        start=Architecture(12, 8, 2, noise_estimator=NoiseEstimator(41, 21, 3)),
        colour_start=Architecture(10, 8, 2, 3, NoiseEstimator(25, 25, 1)),
        degradation=degradations.NOISE,
        steps=(18_000, 14_000),
        patch_size=64,
        batch_size=12,
        optimizer="eigenbasis",
        keep_undamaged=False,
        composition=Composition(dead_leaves=0.05),
    ),
    "denoise": Recipe(
        start="large denoiser",
        colour_start="large denoiser",
        degradation=degradations.DISTINCT_NOISE,
        steps=(12_000, 8000),
        patch_size=64,
        optimizer="eigenbasis",
        keep_undamaged=False,
        composition=Composition(dead_leaves=0.02, sharpened=0.6),
        fine_tuning_rate=0.03,
    ),
    "pepper": Recipe(
        start=Architecture(7, 4, 8), degradation=degradations.MISSING_PIXELS, steps=(15_000, 1800)
    ),
    "text": Recipe(start="pepper", degradation=degradations.TEXT, steps=(3500, 800)),
    "small denoiser": Recipe(
        start=Architecture(8, 6, 4),
        degradation=degradations.NOISE,
        steps=(19_000, 0),
        patch_size=48,
        keep_undamaged=False,
    ),
    "jpeg": Recipe(
        start="small denoiser",
        degradation=None,
        steps=(2400, 500),
        patch_size=JPEG_PATCH_SIZE,
        keep_undamaged=False,
        chroma_side_tap=0.2,
    ),
    "impulse": Recipe(
        start="small denoiser", degradation=degradations.IMPULSES, steps=(9000, 1600)
    ),
}
# The other recipes are only starting points.
MODEL_NAMES = ["denoise", "pepper", "text", "jpeg", "impulse"]


def make_jpeg_pairs(tiles: Array) -> tuple[Array, Array]:
    """Compress the tiles, and cut patches at random offsets from the grid of blocks."""
    rng, pairs, size = np.random.default_rng(0), [], JPEG_PATCH_SIZE
    for tile in [*tiles, *tiles.swapaxes(2, 3)[..., ::-1]]:
        quality = rng.uniform(6, 18) if rng.random() < 0.55 else 18 * 5.3 ** rng.random()
        pair = np.stack([mm.JpegCompression(quality)(tile, channel_axis=0), tile])
        for top, left in rng.integers(corpus.TILE_SIZE - size, size=(5, 2)):
            pairs.append(pair[..., top : top + size, left : left + size])
    inputs, targets = np.stack(pairs, axis=1)
    return inputs, targets


class ModelBuilder:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._generate_corpus = functools.cache(
            functools.partial(corpus.generate_corpus, arguments.photo_directory, arguments.tiles)
        )
        self._train_grey_net = functools.cache(self._train_grey_net_uncached)

    def build_model(self, name: str) -> None:
        net = copy.deepcopy(self._train_grey_net(name))
        net.colour_layers, net.detects_fringe = self._train_colour_net(name).layers, name == "text"
        net.save(self._arguments.output / f"{name}.npz")
        if name == "pepper":  # once the mask is known, the value of the damage is irrelevant
            net.fills = ("black", "white")
            net.save(self._arguments.output / "salt-and-pepper.npz")

    def _train_grey_net_uncached(self, name: str) -> mm.FilterNet:
        recipe = RECIPES[name]
        if isinstance(start := recipe.start, str):
            net = copy.deepcopy(self._train_grey_net(start))
        else:
            net = start.make_net()
        if recipe.keep_undamaged and recipe.degradation:
            net.keep_undamaged, net.fills = True, recipe.degradation.fills
        self._fit_net(net, name)
        return net

    def _train_colour_net(self, name: str) -> mm.FilterNet:
        recipe = RECIPES[name]
        if isinstance(start := recipe.colour_start, str):
            net = self._train_colour_net(start)
        elif start:
            net = start.make_net()
        else:
            net = copy.deepcopy(self._train_grey_net(name))
            net.layers = expand_to_colour(net.layers, recipe.chroma_side_tap)
        self._fit_net(net, name)
        return net

    def _fit_net(self, net: mm.FilterNet, name: str) -> None:
        recipe, arguments, is_colour = RECIPES[name], self._arguments, net.input_channels > 1
        tiles = self._generate_corpus(recipe.composition)[is_colour]
        checkpoint = arguments.checkpoints / f"{name}-{tiles.shape[1]}.npz"
        # With its halo, a patch of a pair is a whole image, all of whose pixels count in the loss.
        patch_size = recipe.patch_size - (0 if recipe.degradation else 2 * compute_halo(net.layers))
        history = net.fit(
            *([tiles] if recipe.degradation else make_jpeg_pairs(tiles)),
            degrade=recipe.degradation,
            steps=max(round(arguments.step_factor * recipe.steps[is_colour]), 1),
            loss="rms",
            optimizer=recipe.optimizer,
            learning_rate=recipe.fine_tuning_rate if net.trained_steps else None,
            patch=patch_size,
            batch=arguments.batch_factor * recipe.batch_size,
            checkpoint=checkpoint,
            rng=0,
            channel_axis=1,
            device=arguments.device,
        )
        print(f"{checkpoint.stem}: {len(history.loss)} steps, {history.seconds:.0f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo_directory", type=Path, help="images/land of endless-sky-data")
    parser.add_argument("names", nargs="*", choices=MODEL_NAMES, help="default: all")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--output", type=Path, default=_ROOT / "python/maxmorph/_pretrained")
    parser.add_argument("--checkpoints", type=Path, default=_ROOT / "build/models")
    parser.add_argument("--tiles", type=int, default=TILE_COUNT, help="the size of the corpus")
    parser.add_argument("--step-factor", type=float, default=1, help="scales every recipe's steps")
    parser.add_argument("--batch-factor", type=int, default=1, help="scales every recipe's batch")
    arguments = parser.parse_args()
    arguments.checkpoints.mkdir(parents=True, exist_ok=True)
    builder = ModelBuilder(arguments)
    for name in arguments.names or MODEL_NAMES:
        builder.build_model(name)


if __name__ == "__main__":
    main()
