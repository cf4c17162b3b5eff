"""The pages of an input file, as the pixel arrays that models and filters take."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

import numpy as np

from maxmorph import ndimage
from maxmorph._arrays.data_range import get_dtype_name, get_max_magnitude, resolve_data_range
from maxmorph._io import ImageRecord, open_image
from maxmorph._io.formats import translate_codec_errors
from maxmorph._io.pixels import Interpretation, find_invalid_pixels, get_pixels
from maxmorph._io.record import ImageFile, Series, make_plain_series, update_page
from maxmorph._io.rendering import look_up_colours
from maxmorph._utils.errors import ArgumentError
from maxmorph._utils.typing import Array

type PaletteOption = Literal["auto", "indices", "colours"]

# An indexed image that uses at most this many entries is taken to be labels.
_MAX_LABEL_ENTRIES = 32


@dataclass(frozen=True, eq=False)
class SourcePage:
    """One page of an input file, or one band of it."""

    file: "SourceFile"
    page_index: int
    record: ImageRecord
    interpretation: Interpretation
    unfilled_pixels: Array  # upright, (H, W) or (H, W, C), without alpha
    invalid_mask: Array | None  # of nodata, in the shape of the pixels
    band_index: int | None = None  # None for a whole page

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def page_count(self) -> int:
        return self.file.page_count

    @functools.cached_property
    def pixels(self) -> Array:
        """The pixels, with the nearest valid value in place of nodata, so that it cannot leak."""
        if self.invalid_mask is None:
            return self.unfilled_pixels
        bands = np.atleast_3d(self.unfilled_pixels).transpose(2, 0, 1)
        masks = np.atleast_3d(self.invalid_mask).transpose(2, 0, 1)
        filled = np.dstack(list(map(_fill_with_nearest, bands, masks)))
        return filled.reshape(self.unfilled_pixels.shape)

    @property
    def channel_axis(self) -> int | None:
        """The argument for a model, which would otherwise infer it from the shape."""
        return -1 if self.unfilled_pixels.ndim == 3 else None

    @property
    def band_count(self) -> int:
        """The number of independent bands, which is 1 for grey and for RGB."""
        pixels, metadata = self.unfilled_pixels, self.record.metadata
        if pixels.ndim == 2:
            return 1
        has_colour = metadata.colour_model in ("rgb", "indexed", "cmyk")
        is_rgb = has_colour and pixels.shape[2] == 3 and not self.may_have_slices
        return 1 if is_rgb else int(pixels.shape[2])

    @property
    def may_have_slices(self) -> bool:
        """Whether the samples are slices of a stack, by their axis or by tifffile's default."""
        return self.file.slice_count > 1 or self.record.metadata.samples_are_slices

    def split_bands(self, channel_count: int | None = None) -> list[Self]:
        """Return each band as a grey page, unless a model takes all as its `channel_count`."""
        if self.band_count == 1 or (
            self.band_count == channel_count and self.file.slice_count == 1
        ):
            return [self]
        pixels, invalid = self.unfilled_pixels, self.invalid_mask
        return [
            replace(
                self,
                unfilled_pixels=pixels[..., index],
                invalid_mask=None if invalid is None else invalid[..., index],
                band_index=index,
            )
            for index in range(self.band_count)
        ]

    def get_data_range(self, given: float | None, stored: Mapping[str, float]) -> float | None:
        """Return `given`, or the range of the whole file, which a dark page or band misstates."""
        if given is not None or (self.page_count == 1 and self.band_index is None):
            return given
        dtype = self.unfilled_pixels.dtype
        return self.file.find_data_range(dtype, stored.get(get_dtype_name(dtype)))


def _fill_with_nearest(band: Array, invalid: Array) -> Array:
    if invalid.all() or not invalid.any():
        return np.where(invalid, band.dtype.type(0), band)
    indices = ndimage.distance_transform_edt(invalid, return_distances=False, return_indices=True)
    return np.asarray(band[tuple(indices)])


class SourceFile:
    """An open input file, and the choices that hold for all of its pages."""

    def __init__(
        self, path: Path, image: ImageFile, palette: PaletteOption, selects_values: bool
    ) -> None:
        self.path, self.series, self.page_count = path, image.series, image.page_count
        self._read_record, self._palette = image.read_page, palette
        self._selects_values = selects_values
        # The slices in each page. tifffile stores a Z or T axis of length 3 or 4 as samples.
        has_slices = len(self.series) == 1 and self.series[0].sample_axis in ("Z", "T")
        self.slice_count = self.series[0].page_shape[2] if has_slices else 1
        self._prefetched: dict[int, SourcePage] = {}
        self._data_ranges: dict[tuple[np.dtype[np.generic], float | None], float | None] = {}
        self._label_entries: list[Array | None] = []

    def read_page(self, index: int, *, keep: bool = False) -> SourcePage:
        """Decode a page. With `keep`, the next call for `index` returns it without decoding."""
        page = self._prefetched.pop(index, None) or self._decode_page(index)
        if keep:
            self._prefetched[index] = page
        return page

    def iterate_pages(self) -> Iterator[SourcePage]:
        return map(self.read_page, range(self.page_count))

    def iterate_bands(self) -> Iterator[SourcePage]:
        return (band for page in self.iterate_pages() for band in page.split_bands())

    def find_series(self, page_index: int) -> Series:
        """Return the series of a page. Pages of one shape that were appended singly form one."""
        first = self.series[0]
        # The images of an OME file are separate acquisitions, such as stage positions.
        has_single_pages = len(self.series) == self.page_count > 1 and first.kind != "ome"
        if has_single_pages and all(
            (x.page_shape, x.dtype) == (first.page_shape, first.dtype) for x in self.series
        ):
            return make_plain_series(0, self.page_count, first.page_shape)
        return next(series for series in self.series if page_index in series.page_indices)

    def _decode_page(self, index: int) -> SourcePage:
        record = self._read_record(index)
        if self._palette != "auto" and record.metadata.colour_model in ("indexed", "inverted"):
            record = update_page(record, is_display_only=self._palette == "indices")
        interpretation = self._choose_interpretation(record)
        with translate_codec_errors(self.path, "cannot be converted to grey or RGB"):
            pixels = get_pixels(record, interpretation)
        invalid_mask = find_invalid_pixels(record, interpretation)
        return SourcePage(self, index, record, interpretation, pixels, invalid_mask)

    def _choose_interpretation(self, record: ImageRecord) -> Interpretation:
        metadata = record.metadata
        if metadata.is_display_only and metadata.colour_model in ("indexed", "inverted"):
            return "samples"
        if not self._selects_values:  # a weighted sum of indices has no meaning
            return "colours"
        if metadata.colour_model == "cmyk":
            return "samples"
        entries = self.find_label_entries(record)
        if entries is None or metadata.palette is None:
            return "colours"
        # A bilevel scan has its two entries in either order.
        colours = sorted(look_up_colours(metadata.palette, entries)[:, :3].tolist())
        white = [np.iinfo(metadata.palette.dtype).max] * 3
        return "colours" if colours == [[0, 0, 0], white] else "samples"

    def find_label_entries(self, record: ImageRecord) -> Array | None:
        """Return the palette entries that the file uses, if `record` is a page of labels."""
        if record.metadata.palette is None or self._palette != "auto":
            return None
        if not self._label_entries:
            entries = np.empty(0, np.intp)
            for index in range(self.page_count):
                page = record if self.page_count == 1 else self._read_record(index)
                if page.metadata.palette is not None:
                    entries = np.union1d(entries, np.unique(page.samples[..., 0]))
                if len(entries) > _MAX_LABEL_ENTRIES:
                    break
            self._label_entries.append(entries if len(entries) <= _MAX_LABEL_ENTRIES else None)
        return self._label_entries[0]

    def find_data_range(self, dtype: np.dtype[np.generic], stored: float | None) -> float | None:
        """Return the `stored` or default range of `dtype` if some page fits it, or else None."""
        if (dtype, stored) not in self._data_ranges:
            self._data_ranges[dtype, stored] = None
            for page in map(self._decode_page, range(self.page_count)):
                values, invalid = page.unfilled_pixels, page.invalid_mask
                values = values if invalid is None else values[~invalid]
                if values.dtype == dtype and get_max_magnitude([values]):
                    with suppress(ArgumentError):  # a model that needs the range raises it again
                        self._data_ranges[dtype, stored] = resolve_data_range(
                            [values], None, stored
                        )
                        break
        return self._data_ranges[dtype, stored]


@contextmanager
def open_source(
    path: Path, *, palette: PaletteOption = "auto", selects_values: bool = False
) -> Iterator[SourceFile]:
    """Open an input. `selects_values` means that the filter returns only values of its input."""
    with open_image(path) as image:
        yield SourceFile(path, image, palette, selects_values)
