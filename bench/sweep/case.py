"""The definition of a sweep case, and the inputs from which cases are sampled."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import skimage.data

from bench.support.timing import Call
from maxmorph._utils.typing import Array

MODES = "reflect", "mirror", "nearest", "wrap", "constant"
DTYPES = "uint8", "uint16", "float32"
LAYOUTS = "tiny", "small", "large", "batch", "colour", "strided", "cropped", "transposed"

_PHOTO = skimage.data.camera()


@dataclass
class Comparison:
    call: Call
    baselines: Mapping[str, Call]
    # Whether maxmorph's result and a baseline's agree.
    results_agree: Callable[[Any, Any], bool]
    # The floor is the longer of a copy of `pixels` and `multiply_adds` at the peak rate.
    pixels: Array
    multiply_adds: float = 0


class Case(NamedTuple):
    group: str  # the geometric mean to which the case contributes
    name: str
    prepare: Callable[[], Comparison]


def sample_combinations(
    rng: np.random.Generator, count: int, **options: Sequence[Any]
) -> Iterator[dict]:
    """Yield random combinations, in which each option takes all its values about equally often."""
    columns = {
        name: [values[i] for i in rng.permutation(np.resize(rng.permutation(len(values)), count))]
        for name, values in options.items()
    }
    for i in range(count):
        yield {name: column[i] for name, column in columns.items()}


@dataclass(frozen=True)
class ImageSpec:
    """A photo with noise in its low bits, and with no black or white pixels."""

    layout: str
    shape: tuple[int, ...]
    dtype: str
    seed: int

    @classmethod
    def sample(
        cls, rng: np.random.Generator, layout: str, dtype: str, max_size: float, min_side: int = 0
    ) -> "ImageSpec":
        """Sample a shape with odd sides and at most about `max_size` elements."""
        side = {"tiny": 45, "small": 300, "volume": max_size ** (1 / 3)}.get(layout, math.inf)
        side = min(side, math.sqrt(max_size / (3 if layout == "colour" else 1)))
        lengths = [max(int(side * fraction), min_side) | 1 for fraction in rng.uniform(0.5, 1, 3)]
        shape = {
            "batch": (max(min(lengths[0] * lengths[1] // 64**2, 256), 2), 64, 64),
            "colour": (*lengths[:2], 3),
            "volume": tuple(lengths),
        }.get(layout, tuple(lengths[:2]))
        return cls(layout, shape, dtype, int(rng.integers(2**32)))

    def __str__(self) -> str:
        view = f" {self.layout}" if self.layout in ("strided", "cropped", "transposed") else ""
        return f"{'×'.join(map(str, self.shape))} {self.dtype}{view}"

    @property
    def axes(self) -> tuple[int, ...]:
        """The axes along which to filter."""
        return {"batch": (1, 2), "volume": (0, 1, 2)}.get(self.layout, (0, 1))

    @property
    def data_range(self) -> int:
        return int(np.iinfo(self.dtype).max) if "int" in self.dtype else 1

    def get_interior(self, margin: int) -> tuple[slice, ...]:
        """Return the slices that the border rule does not affect."""
        assert all(self.shape[axis] > 2 * margin for axis in self.axes)
        return tuple(
            slice(margin, length - margin) if axis in self.axes else slice(None)
            for axis, length in enumerate(self.shape)
        )

    def make_array(self, transform: Callable[[Array], Array] = lambda pixels: pixels) -> Array:
        rng = np.random.default_rng(self.seed)
        *leading_shape, height, width = np.roll(self.shape, self.layout == "colour")
        mirrored = np.pad(_PHOTO, [(0, height), (0, width)], "symmetric")
        corners = rng.integers(len(_PHOTO), size=(math.prod(leading_shape), 2))
        planes = np.stack([mirrored[y : y + height, x : x + width] for y, x in corners])
        values = (planes + np.float32(2) + rng.random(planes.shape, np.float32)) / 260
        values = np.moveaxis(values, 0, -1) if self.layout == "colour" else values
        values = values.reshape(self.shape)
        pixels = (
            values > 0.55 if self.dtype == "bool" else (values * self.data_range).astype(self.dtype)
        )
        pixels = np.ascontiguousarray(transform(pixels))
        if self.layout == "strided":
            return pixels.repeat(2, 0).repeat(2, 1)[::2, ::2]
        if self.layout == "cropped":
            return np.pad(pixels, 19)[19:-19, 19:-19]
        return np.asfortranarray(pixels) if self.layout == "transposed" else pixels


def make_agreement_check(tolerance: float, region: Any = ...) -> Callable[[Any, Any], bool]:
    """Compare `region` of two results to `tolerance` of their scale; integers to one level."""

    def check_agreement(actual: Any, expected: Any) -> bool:
        actual = np.asarray(actual)
        expected = np.asarray(expected).reshape(actual.shape)[region]
        if not tolerance:
            return np.array_equal(actual[region], expected)
        error = np.abs(actual[region].astype(float) - expected).max()
        return bool(error <= tolerance * np.abs(actual).max() + (actual.dtype.kind != "f"))

    return check_agreement
