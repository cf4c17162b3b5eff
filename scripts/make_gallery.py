"""Write the before and after pictures in docs/gallery, from images outside the training corpus."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image, ImageDraw, ImageFont

import maxmorph as mm
from maxmorph._utils.typing import Array

OUTPUT_DIRECTORY = Path(__file__).parents[1] / "docs" / "gallery"


def add_caption(image: Array) -> Array:
    canvas = Image.fromarray(image)
    for top in range(15, len(image), 65):
        text = "Proof copy, not for publication"
        ImageDraw.Draw(canvas).text((8, top), text, "black", ImageFont.load_default(26))
    return np.array(canvas)


def add_dust(image: Array, seed: int) -> Array:
    """Composite translucent specks and fibres, as on a scanned negative."""
    rng, layer = np.random.default_rng(seed), Image.new("L", image.shape[1::-1])
    for _ in range(image[..., 0].size // 1200):
        steps = rng.normal(0, 2, 2) + rng.normal(0, 1.5, (rng.choice([2, 2, 3, 12]), 2))
        points = rng.uniform((0, 0), layer.size) + steps.cumsum(0)
        opacity, width = int(rng.integers(190, 256)), int(rng.integers(2, 5))
        ImageDraw.Draw(layer).line(points.ravel().tolist(), opacity, width)
    opacities = mm.GaussianBlur(0.6)(np.asarray(layer) / 255)[..., None]
    dusty: Array = np.rint(image + opacities * (245.0 - image)).astype(np.uint8)
    return dusty


def write_picture(
    name: str, clean: Array, before: Array, restore: Callable[[Array], Array]
) -> None:
    after = restore(before)
    gap = np.full_like(before[:, :6], 255)
    Image.fromarray(np.hstack([before, gap, after])).save(
        OUTPUT_DIRECTORY / f"{name}.webp", quality=85
    )
    print(f"{name}: {mm.metrics.psnr(before, clean):.1f} to {mm.metrics.psnr(after, clean):.1f} dB")


def main() -> None:
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    coffee, cell = skimage.data.coffee(), skimage.data.cell()[270:530, 170:550]
    cup, galaxies = coffee[30:290, 110:490], skimage.data.hubble_deep_field()[380:640, 400:780]
    low_light = mm.PoissonNoise(40) + mm.GaussianNoise(0.03)
    write_picture("denoise", cup, low_light(cup, 0), mm.load("denoise"))
    write_picture("jpeg", cup, mm.JpegCompression(10)(cup), mm.load("jpeg"))
    write_picture("pepper", cup, mm.Pepper(0.7)(cup, 0), mm.load("pepper"))
    write_picture("text", cup, add_caption(cup), mm.load("text"))
    write_picture("impulse", galaxies, mm.RandomImpulse(0.03)(galaxies, 0), mm.load("impulse"))

    noisy = mm.PoissonNoise(30)(cell, 0)
    write_picture("self-supervised", cell, noisy, mm.Restorer().fit(noisy, steps=200, rng=0))
    examples = [coffee[:, :110], coffee[:, 490:], coffee[290:, 110:490]]  # all but the cup
    dusty = [add_dust(example, seed) for seed, example in enumerate(examples)]
    write_picture(
        "dust", cup, add_dust(cup, 9), mm.Restorer().fit(dusty, examples, steps=300, rng=0)
    )


if __name__ == "__main__":
    main()
