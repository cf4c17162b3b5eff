"""Rectangles in image coordinates, and their division into tiles."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

TILE_SIZE = 1200  # the side of a square tile; a thin tile may be longer


class Box(NamedTuple):
    top: int
    bottom: int
    left: int
    right: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    @property
    def area(self) -> int:
        return (self.bottom - self.top) * (self.right - self.left)

    def translate(self, rows: int, columns: int) -> Box:
        return Box(self.top + rows, self.bottom + rows, self.left + columns, self.right + columns)

    def intersect(self, other: Box) -> Box:
        rows = max(self.top, other.top), min(self.bottom, other.bottom)
        return Box(*rows, max(self.left, other.left), min(self.right, other.right))

    def expand(self, rows: int, columns: int) -> Box:
        return Box(self.top - rows, self.bottom + rows, self.left - columns, self.right + columns)

    def generate_tiles(self, side: int | None = None) -> Iterator[Box]:
        """Yield tiles of nearly equal size that cover the box, the largest first."""
        (height, width), side = self.shape, side or TILE_SIZE
        for rows in _split_range(self.top, height, _get_max_length(width, side)):
            for columns in _split_range(self.left, width, _get_max_length(rows[1] - rows[0], side)):
                yield Box(*rows, *columns)


def _split_range(start: int, length: int, max_length: int) -> list[tuple[int, int]]:
    step = -(-length // -(-length // max_length)) if length else 1
    end = start + length
    return [(begin, min(begin + step, end)) for begin in range(start, end, step)]


def _get_max_length(thickness: int, side: int) -> int:
    # Maps are padded, so a very thin tile takes as much memory as a thicker one.
    return side * side // min(max(thickness, side // 4), side)
