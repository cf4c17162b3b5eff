"""Inputs with their targets and masks, and errors that name those files."""

import itertools
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from maxmorph._io import get_format
from maxmorph._io.pixels import get_pixels
from maxmorph._io.rendering import find_alpha_indices, look_up_colours, render_page
from maxmorph._utils.errors import Argument, BaseArgumentError
from maxmorph._utils.typing import Array
from maxmorph.cli.file_matching import PairingOptions, list_inputs, match_files
from maxmorph.cli.sources import SourceFile, SourcePage, open_source
from maxmorph.cli.terminal import format_argument, format_count, track_progress

# The palette by which ImageJ's inverting LUT shows zero as white in a PNG, GIF or BMP file.
_INVERTED_RAMP = np.arange(255, -1, -1).repeat(3).reshape(256, 3)

# Packed and deflated bits, so that the masks of a long stack take little memory, and their shape.
type _CompressedMask = tuple[bytes, tuple[int, ...]]


class Pair(NamedTuple):
    source: Path
    target: Path
    mask: Path | None


class Example(NamedTuple):
    """One page of an input, with its target and mask."""

    files: Pair
    page: SourcePage
    target: Array
    mask: Array | None

    @property
    def image(self) -> Array:
        return self.page.pixels


def find_pairs(
    inputs: Sequence[Path], targets: Path, masks: Path | None, options: PairingOptions
) -> list[Pair]:
    sources = list_inputs(inputs, options)

    def find_partners(location: Path, suffix: str | None, allow_unused: bool) -> list[Path]:
        return match_files(
            sources,
            location,
            recursive=options.recursive,
            source_suffix=options.input_suffix,
            suffix=suffix,
            allow_unused=allow_unused,
        )

    target_paths = find_partners(targets, options.target_suffix, False)
    mask_paths = find_partners(masks, options.mask_suffix, True) if masks else [None] * len(sources)
    return list(map(Pair, (source.path for source in sources), target_paths, mask_paths))


def check_distinct_targets(pairs: Sequence[Pair]) -> None:
    for source, target, _ in pairs:
        if source.samefile(target):
            raise ValueError(f"{source} is its own target; use two directories or --target-suffix")


def list_paths(pairs: Sequence[Pair]) -> list[Path]:
    return [path for pair in pairs for path in pair if path is not None]


def read_inputs(paths: Sequence[Path], *, channel_count: int | None = None) -> list[SourcePage]:
    """Read every page. Each band is a page too, unless there are `channel_count` of them."""
    pages = []
    for path in track_progress(paths, "Reading"):
        with open_source(path) as file:
            pages += [x for page in file.iterate_pages() for x in page.split_bands(channel_count)]
    return pages


def read_examples(
    pairs: Sequence[Pair],
    *,
    has_labels: bool,
    activity: str = "Reading",
    channel_count: int | None = None,
) -> Iterator[Example]:
    """Yield every page. Without labels, each band is an example, as in `read_inputs`.

    The `page_index` of an example counts the examples of its file, so it also identifies a band.
    """
    for pair in track_progress(pairs, activity):
        with open_source(pair.source) as source, open_source(pair.target) as target:
            page_pairs, indices = _pair_pages(source, target), itertools.count()
            read_mask = MaskFile(pair.mask).read_mask if pair.mask else lambda _: None
            for page, target_page in page_pairs:
                _check_size(page, pair.target, target_page.unfilled_pixels)
                if has_labels:
                    mask = _exclude_nodata(read_mask(page), page, target_page)
                    labels = _get_labels(target_page, page)
                    yield Example(pair, replace(page, page_index=next(indices)), labels, mask)
                    continue
                bands, target_bands = (x.split_bands(channel_count) for x in (page, target_page))
                if len(bands) != len(target_bands):
                    raise _make_shape_error(page, pair.target, target_page.unfilled_pixels)
                for band, target_band in zip(bands, target_bands, strict=True):
                    mask = _exclude_nodata(read_mask(band), band, target_band)
                    numbered = replace(band, page_index=next(indices))
                    yield Example(pair, numbered, target_band.pixels, mask)


def _pair_pages(source: SourceFile, target: SourceFile) -> Iterator[tuple[SourcePage, SourcePage]]:
    """Pair the pages. Slices that `source` stores as samples count as pages, in both files."""
    source_count, target_count = source.page_count * source.slice_count, target.page_count
    pages, target_pages = source.iterate_pages(), target.iterate_pages()
    if source.slice_count > 1:
        pages, target_pages = source.iterate_bands(), target.iterate_bands()
        target_count *= target.read_page(0, keep=True).band_count
    if source_count != target_count:
        raise ValueError(
            f"{source.path} has {format_count(source_count, 'page')} but "
            f"{target.path} has {target_count}"
        )
    return zip(pages, target_pages, strict=True)


def complete_masks(masks: Sequence[Array | None], images: Sequence[Array]) -> list[Array] | None:
    """Return None if no example has a mask, and otherwise a mask for every example."""
    if all(mask is None for mask in masks):
        return None
    pairs = zip(masks, images, strict=True)
    return [np.ones(image.shape[:2], bool) if mask is None else mask for mask, image in pairs]


def _exclude_nodata(mask: Array | None, *pages: SourcePage) -> Array | None:
    for page in pages:
        if page.invalid_mask is not None:
            is_valid = ~np.atleast_3d(page.invalid_mask).any(axis=2)
            mask = is_valid if mask is None else mask & is_valid
    return mask


def _get_labels(target: SourcePage, source: SourcePage) -> Array:
    """Return the stored values, or the palette's colours if they identify the labels."""
    metadata = target.record.metadata
    if _is_transparent(target):
        raise ValueError(f"{target.path}: labels must not be transparent; flatten them")
    if metadata.palette is not None and target.interpretation == "colours":
        colours = look_up_colours(metadata.palette, np.unique(target.record.samples[..., 0]))
        has_distinct_colours = len(np.unique(colours[:, :3], axis=0)) == len(colours)
        return get_pixels(target.record, "colours" if has_distinct_colours else "samples")
    # A scan with zero as white is read as it is displayed, and so is its cleaned version.
    is_scan = (
        source.record.metadata.colour_model == "inverted" and source.interpretation == "colours"
    )
    if metadata.colour_model == "inverted" and not is_scan:
        return get_pixels(target.record, "samples")
    return target.unfilled_pixels


def _check_size(page: SourcePage, path: Path, image: Array) -> None:
    if image.shape[:2] != page.unfilled_pixels.shape[:2]:
        raise _make_shape_error(page, path, image)


def _make_shape_error(page: SourcePage, path: Path, image: Array) -> ValueError:
    size = format_size(page.unfilled_pixels)
    return ValueError(f"{page.path} is {size} but {path} is {format_size(image)}")


def _is_transparent(page: SourcePage) -> bool:
    if page.interpretation == "samples":
        return False
    rendered = render_page(page.record)
    alpha = rendered.samples[..., find_alpha_indices(rendered.metadata)]
    return bool(alpha.size and alpha.min() != alpha.max())


def get_mask_values(page: SourcePage) -> Array:
    """Return the values whose nonzero pixels are true: the stored ones, whatever is displayed."""
    values, palette = page.unfilled_pixels, page.record.metadata.palette
    # An optimizer may move black to any index of a palette, so black is false if it occurs.
    uses_indices = palette is not None and (
        np.array_equal(palette[:, :3], _INVERTED_RAMP) or np.atleast_3d(values).any(axis=2).all()
    )
    if uses_indices or page.record.metadata.colour_model == "inverted":
        return get_pixels(page.record, "samples")
    return values


class MaskFile:
    """A file with one mask for all pages of an input, or one for each page. Nonzero is true."""

    def __init__(self, path: Path, *, marks_missing: bool = False) -> None:
        self.path, self._marks_missing = path, marks_missing
        with open_source(path) as file:
            if get_format(path).is_lossy:
                raise ValueError(f"{path}: a lossy format corrupts a mask; save it as PNG")
            self._masks: list[_CompressedMask] = []
            self._slice_masks: list[_CompressedMask] = []  # for slices that are stored as samples
            for page in file.iterate_pages():
                channels = self._read_channels(page)
                self._masks.append(_compress_mask(channels.any(axis=2)))
                if page.may_have_slices:
                    self._slice_masks += map(_compress_mask, np.moveaxis(channels, 2, 0))
                else:
                    self._slice_masks.append(self._masks[-1])

    def _read_channels(self, page: SourcePage) -> Array:
        from maxmorph._data.label_encoding import encode_labels

        if _is_transparent(page):
            raise ValueError(f"{self.path}: a mask must not be transparent; flatten it")
        values = get_mask_values(page)
        encode_labels([values], [None], [str(self.path)])  # checks for compression artefacts
        channels = np.atleast_3d(values) != 0
        is_full = (channels if page.may_have_slices else channels.any(axis=2)).all()
        if self._marks_missing and is_full:
            raise ValueError(
                f"{self.path}: it marks every pixel as missing; known pixels must be 0"
            )
        return np.asarray(channels)

    def _select_mask(self, page: SourcePage) -> _CompressedMask:
        if page.band_index is not None and page.may_have_slices:
            slice_count: int = page.record.samples.shape[2]
            if len(self._slice_masks) == page.page_count * slice_count:
                return self._slice_masks[page.page_index * slice_count + page.band_index]
        if len(self._masks) not in (1, page.page_count):
            page_count = format_count(page.page_count, "page")
            raise ValueError(f"{page.path} has {page_count} but {self.path} has {len(self._masks)}")
        return self._masks[page.page_index % len(self._masks)]

    def read_mask(self, page: SourcePage) -> Array:
        data, shape = self._select_mask(page)
        bits = np.frombuffer(zlib.decompress(data), np.uint8)
        mask = np.unpackbits(bits, count=math.prod(shape)).reshape(shape).view(bool)
        _check_size(page, self.path, mask)
        return mask


def _compress_mask(mask: Array) -> _CompressedMask:
    return zlib.compress(np.packbits(mask), 1), mask.shape


def format_size(image: Array) -> str:
    channel_count = image.shape[2] if image.ndim == 3 else 1
    kind = {1: "grey", 3: "colour"}.get(channel_count, f"with {channel_count} channels")
    return f"{image.shape[1]}×{image.shape[0]} {kind}"


@contextmanager
def add_paths_to_errors(paths: Mapping[str, Sequence[object]]) -> Iterator[None]:
    """Replace `parameter[index]` in errors with `paths[parameter][index]`."""

    def format_item(argument: Argument) -> str:
        if argument.parameter in paths and argument.item_index is not None:
            return str(paths[argument.parameter][argument.item_index])
        return format_argument(argument)

    try:
        yield
    except BaseArgumentError as error:
        raise ValueError(error.format_message(format_item)) from error
