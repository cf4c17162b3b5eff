"""The in-memory form of an image file: stored samples, named axes and metadata."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from maxmorph._io.ifd import Tag
from maxmorph._utils.typing import Array

MAX_PIXELS = 2**32

type ColourModel = Literal["grey", "inverted", "indexed", "rgb", "cmyk"]
type SampleRole = Literal["alpha", "premultiplied", "band"]
type ResolutionUnit = Literal["inch", "centimetre", "metre"]

_METRES_PER_UNIT = {"inch": 0.0254, "centimetre": 0.01, "metre": 1.0}


def check_pixel_count(pixel_count: int) -> None:
    """Refuse an image by its header, before anything is decoded."""
    if pixel_count > MAX_PIXELS:
        raise ValueError(f"it has {pixel_count:,} pixels, and the limit is {MAX_PIXELS:,}")


class Block(NamedTuple):
    """An opaque PNG chunk, JPEG segment or container box, which only its own format can store."""

    name: str  # reported if the block is not written; empty if that needs no report
    code: bytes
    data: bytes
    describes_colour: bool = False


class TiffDirectory(NamedTuple):
    """The tags of a TIFF page other than its layout, and how its samples are encoded."""

    tags: tuple[Tag, ...] = ()
    mask_tags: tuple[Tag, ...] = ()
    byte_order: Literal["<", ">"] = "<"
    is_bigtiff: bool = False
    is_planar: bool = False
    tile_shape: tuple[int, int] | None = None
    compression: int | None = None
    predictor: int = 1


@dataclass(frozen=True, eq=False)
class Series:
    """Pages that form one N-dimensional array."""

    axes: str
    shape: tuple[int, ...]
    page_indices: Array  # over the axes other than Y, X and `sample_axis`
    sample_axis: str = "S"
    # What records the axes: nothing, a description in the file, or one that the writer adds.
    kind: Literal["plain", "shaped", "imagej", "ome", "undescribed"] = "plain"
    dtype: np.dtype[Any] | None = None
    is_contiguous: bool = False  # uncompressed, with no gap between pages
    is_truncated: bool = False  # only the first page has a directory
    is_transposed: bool = False  # the file's directories do not hold (Y, X) planes
    attributes: dict[str, Any] = field(default_factory=dict)  # for an added description

    @property
    def page_axes(self) -> list[int]:
        return find_page_axes(self.axes, self.sample_axis)

    @property
    def page_shape(self) -> tuple[int, ...]:
        """(H, W, S)."""
        return (*(self.shape[axis] for axis in self.page_axes), 1)[:3]

    @property
    def leading_axes(self) -> str:
        """The axes of `page_indices`."""
        return "".join(name for i, name in enumerate(self.axes) if i not in self.page_axes)

    def stack_pages(self, pages: Sequence[Array]) -> Array:
        """Return the array of `axes` that has the given (H, W, S) pages."""
        stack = pages[0][None] if len(pages) == 1 else np.stack(pages)
        axes = self.page_axes
        stack = stack.reshape(*self.page_indices.shape, *pages[0].shape[: len(axes)])
        return np.moveaxis(stack, range(-len(axes), 0), axes)

    def split_pages(self, samples: Array) -> list[Array]:
        """Invert `stack_pages`. The pages are views."""
        axes = self.page_axes
        stack = np.moveaxis(samples, axes, range(-len(axes), 0))
        return [np.atleast_3d(stack[index]) for index in np.ndindex(self.page_indices.shape)]


def find_page_axes(axes: str, sample_axis: str) -> list[int]:
    """Return the indices of Y, X and, if there is one, the sample axis."""
    return [axes.rindex(name) for name in "YX" + sample_axis if name in axes]


def make_plain_series(
    first_index: int, page_count: int, page_shape: Sequence[int], is_planar: bool = False
) -> Series:
    """Return the series of consecutive (H, W, S) pages whose leading axis has no name."""
    indices = np.arange(first_index, first_index + page_count)
    axes, shape = "YXS"[: 2 + (page_shape[2] > 1)], tuple(page_shape)
    if is_planar:
        axes, shape = "SYX", (shape[2], *shape[:2])
    if page_count == 1:
        return Series(axes, shape[: len(axes)], indices.reshape(()))
    return Series("I" + axes, (page_count, *shape[: len(axes)]), indices)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Metadata:
    """What a file says about its samples. Use `dataclasses.replace` to change a field.

    Parameters
    ----------
    format : str, optional
        The name of the format that was read, such as "TIFF".
    colour_model : {"grey", "inverted", "indexed", "rgb", "cmyk"}
        The meaning of the first 1, 3 or 4 samples of a pixel. "inverted" has zero as white.
    extra_samples : tuple of {"alpha", "premultiplied", "band"}
        The meaning of the other samples. One that is not listed is a band.
    bit_depth : int, optional
        The bits in a sample, if fewer than the dtype has.
    palette : numpy.ndarray, optional
        The (N, 3) RGB or (N, 4) RGBA colours of an indexed image.
    is_display_only : bool
        Whether the palette or the inversion is a display setting, so that the samples are the data.
    samples_are_slices : bool
        Whether the samples are the slices of a stack that tifffile stored as planar RGB or RGBA.
    nodata : float, optional
        The sample value that marks missing data.
    valid_mask : numpy.ndarray, optional
        TIFF's mask directory: false where data is missing, without the sample axis.
    orientation : int
        The Exif orientation, from 1 to 8.
    resolution : (float, float), optional
        Horizontal and vertical pixels per `resolution_unit`.
    resolution_unit : {"inch", "centimetre", "metre"}, optional
        None if the file gives no unit.
    icc_profile, exif, xmp : bytes, optional
        As stored. `exif` starts with its TIFF header.
    blocks, tiff, series, omitted
        Opaque: the format's own metadata, and the names of content that was not read.
    """

    format: str | None = None
    colour_model: ColourModel = "grey"
    extra_samples: tuple[SampleRole, ...] = ()
    bit_depth: int | None = None
    palette: Array | None = None
    is_display_only: bool = False
    samples_are_slices: bool = False
    nodata: float | None = None
    valid_mask: Array | None = None
    orientation: int = 1
    resolution: tuple[float, float] | None = None
    resolution_unit: ResolutionUnit | None = None
    icc_profile: bytes | None = None
    exif: bytes | None = None
    xmp: bytes | None = None
    blocks: tuple[Block, ...] = ()
    tiff: TiffDirectory | None = None
    series: Series | None = None
    omitted: frozenset[str] = frozenset()

    @property
    def colour_sample_count(self) -> int:
        return {"rgb": 3, "cmyk": 4}.get(self.colour_model, 1)

    def get_resolution(self, unit: ResolutionUnit) -> tuple[float, float] | None:
        """Return the horizontal and vertical pixels per `unit`, or None if they are unknown."""
        if self.resolution is None or self.resolution_unit is None:
            return None
        scale = _METRES_PER_UNIT[unit] / _METRES_PER_UNIT[self.resolution_unit]
        return self.resolution[0] * scale, self.resolution[1] * scale

    def __repr__(self) -> str:
        return f"<Metadata of a {self.colour_model} {self.format or 'new'} image>"


def validate_resolution(horizontal: float, vertical: float) -> tuple[float, float] | None:
    """Return the pair, or None if it is a placeholder such as 0 or 0/0."""
    is_valid = 0 < horizontal < math.inf and 0 < vertical < math.inf
    return (horizontal, vertical) if is_valid else None


@dataclass(frozen=True, eq=False)
class ImageRecord:
    """An image as its file stores it. `imread(path, stored=True)` returns one; `imwrite` takes one.

    Parameters
    ----------
    samples : numpy.ndarray
        The stored values: palette indices, inverted values and packed bits are not converted.
    axes : str
        One of tifffile's axis codes for each dimension, such as "TZCYX". Y and X are required, and
        S is the samples of a pixel.
    metadata : Metadata
        The interpretation of the samples, and everything else that the file holds.

    Examples
    --------
    >>> ImageRecord(np.zeros((5, 8, 8), np.uint16), "ZYX").metadata.colour_model
    'grey'
    """

    samples: Array
    axes: str
    metadata: Metadata = field(default_factory=Metadata)


def make_page(samples: Array, metadata: Metadata) -> ImageRecord:
    """Return a page, the unit of streaming: a record with the axes "YXS"."""
    return ImageRecord(samples if samples.ndim == 3 else samples[..., None], "YXS", metadata)


def make_interleaved_page(samples: Array, **fields: Any) -> ImageRecord:
    """Return a page of 1 to 4 samples that are grey or RGB, each with or without alpha."""
    sample_count = samples.shape[2] if samples.ndim == 3 else 1
    metadata = Metadata(
        colour_model="rgb" if sample_count >= 3 else "grey",
        extra_samples=("alpha",) if sample_count in (2, 4) else (),
        **fields,
    )
    return make_page(samples, metadata)


def update_page(page: ImageRecord, samples: Array | None = None, **fields: Any) -> ImageRecord:
    """Return `page` with other samples, other metadata fields, or both."""
    metadata = replace(page.metadata, **fields) if fields else page.metadata
    return make_page(page.samples if samples is None else samples, metadata)


class ImageFile(NamedTuple):
    """An open file, whose pages are decoded on demand."""

    series: Sequence[Series]
    read_page: Callable[[int], ImageRecord]

    @property
    def page_count(self) -> int:
        return count_pages(self.series)


def count_pages(series: Sequence[Series]) -> int:
    return sum(each.page_indices.size for each in series)


def wrap_pages(pages: Sequence[ImageRecord]) -> ImageFile:
    """Return the `ImageFile` of decoded pages that have one shape."""
    return ImageFile([make_plain_series(0, len(pages), pages[0].samples.shape)], pages.__getitem__)
