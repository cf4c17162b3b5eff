"""Overlaid text, as a degradation."""

from __future__ import annotations

import math
import os
import string
from dataclasses import dataclass
from typing import Any

import numpy as np

from maxmorph._backend.device import Device
from maxmorph._data.degradations import Degradation, Interval, PixelReplacement
from maxmorph._utils.typing import Array, StrPath
from maxmorph._utils.validation import check_interval

_MIN_FONT_SIZE, _MAX_FONT_SIZE = 4, 1000
# Vowels and the most frequent consonants are repeated, as in English text.
_LETTERS = np.array(list(string.ascii_lowercase + "eeeeetttaaaooiinnsshrrdl"))
# A fit renders this many pages once, each this much larger than a patch.
_PAGE_COUNT, _PAGE_MARGIN = 128, 128


@dataclass(frozen=True)
class Text(PixelReplacement):
    """Cover an image with lines of random words in black, without anti-aliasing.

    Parameters
    ----------
    font : str or path, optional
        A TrueType or OpenType file, or an installed one's name. By default Pillow's own sans serif.
    size : float or (float, float)
        The font size in pixels, or a range from which each image samples its own.
    spacing : float or (float, float)
        The line spacing as a multiple of the size, or a range.

    Examples
    --------
    >>> covered = Text(size=20)(np.full((200, 200), 255, np.uint8), rng=0)
    >>> print(f"{(covered == 0).mean():.1f}")
    0.2
    """

    font: StrPath | None = None
    size: Interval = 24
    spacing: Interval = 1.2

    def __post_init__(self) -> None:
        if not isinstance(self.font, str | os.PathLike | None):
            raise TypeError(f"font must be a file name, not {self.font!r}; for a size, use size=")
        self._load_font(self._check_intervals()[0][0])

    def prepare(self, device: Device, patch_size: int, seed: int) -> Degradation:
        side = patch_size + _PAGE_MARGIN
        pages, _ = self.sample_noise((_PAGE_COUNT, side, side), np.random.default_rng(seed))
        return MaskBank(device, pages)

    def sample_noise(self, shape: tuple[int, ...], rng: Any) -> tuple[Array, float]:
        mask = np.empty(shape, bool)
        for index in np.ndindex(shape[:-2]) if mask.size else ():
            mask[index] = self._render_page(shape[-2], shape[-1], rng)
        return mask, 0.0

    def _check_intervals(self) -> tuple[tuple[float, float], tuple[float, float]]:
        sizes = check_interval("size", self.size, _MIN_FONT_SIZE, _MAX_FONT_SIZE)
        return sizes, check_interval("spacing", self.spacing, 0.25, 100)

    def _load_font(self, size: float) -> Any:
        from PIL import ImageFont

        if self.font is None:
            return ImageFont.load_default(size)
        try:
            return ImageFont.truetype(self.font, size)
        except OSError as error:
            raise ValueError(f"font {os.fspath(self.font)!r} cannot be opened: {error}") from None

    def _render_page(self, height: int, width: int, rng: np.random.Generator) -> Array:
        from PIL import Image, ImageDraw

        size, spacing = (rng.uniform(*bounds) for bounds in self._check_intervals())
        font, page = self._load_font(size), Image.new("1", (width, height))
        drawing = ImageDraw.Draw(page)
        # Fills a line even in a condensed font.
        letter_count = math.ceil(3.5 * width / size) + 8
        for top in np.arange(-size * (1 + spacing * rng.random()), height, size * spacing):
            letters = rng.choice(_LETTERS, letter_count)
            letters = np.where(rng.random(letter_count) < 0.04, np.char.upper(letters), letters)
            words = "".join(np.where(rng.random(letter_count) < 0.18, " ", letters)).split()
            drawing.text((-int(size * rng.random()), int(top)), " ".join(words), 1, font)
        return np.asarray(page).view(np.uint8).astype(bool)


class MaskBank(PixelReplacement):
    """Sets pixels to black under random crops of precomputed masks, which are kept on `device`."""

    def __init__(self, device: Device, masks: Array) -> None:
        self._xp, self._masks = device.xp, device.xp.asarray(masks)

    def sample_noise(self, shape: tuple[int, ...], rng: Any) -> tuple[Array, float]:
        (count, height, width), xp = self._masks.shape, self._xp

        def sample_index(stop: int) -> Any:
            return (rng.random((*shape[:-2], 1, 1), dtype=np.float32) * stop).astype(np.int64)

        top = sample_index(count) * height + sample_index(height - shape[-2] + 1)
        rows = top + xp.arange(shape[-2])[:, None]
        columns = sample_index(width - shape[-1] + 1) + xp.arange(shape[-1])
        return self._masks.take(rows * width + columns), 0.0
