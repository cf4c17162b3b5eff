"""`imread` and `imwrite`."""

import math
import os
import warnings
from dataclasses import replace
from typing import Literal, overload

import numpy as np
from numpy.typing import ArrayLike

from maxmorph._arrays.axes import get_channel_axis
from maxmorph._arrays.dtypes import get_native_dtype
from maxmorph._io import rendering, tiff_tags
from maxmorph._io.colour_conversion import expand_bit_depth
from maxmorph._io.formats import get_format, open_image, translate_codec_errors, write_pages
from maxmorph._io.record import (
    ImageFile,
    ImageRecord,
    Metadata,
    Series,
    check_pixel_count,
    find_page_axes,
    make_interleaved_page,
    make_page,
    make_plain_series,
)
from maxmorph._utils.typing import Array, ChannelAxis, StrPath


@overload
def imread(path: StrPath, *, page: int | None = None, stored: Literal[False] = False) -> Array: ...
@overload
def imread(path: StrPath, *, page: int | None = None, stored: Literal[True]) -> ImageRecord: ...
def imread(path: StrPath, *, page: int | None = None, stored: bool = False) -> Array | ImageRecord:
    """Read an image as a viewer shows it, or as it is stored, at the file's full bit depth.

    Parameters
    ----------
    path : str or path-like
        A PNG, TIFF, LSM, JPEG, JPEG 2000, JPEG XL, AVIF, WebP, BMP, GIF or Netpbm file. The suffix
        decides the format.
    page : int, optional
        The index of the one page to return. By default all are returned.
    stored : bool
        Whether to return the stored samples with their axes and metadata.

    Returns
    -------
    numpy.ndarray or ImageRecord
        Grey (H, W), RGB (H, W, 3), RGBA (H, W, 4) or multiband (H, W, C) pixels; grey with alpha
        becomes RGBA. Several pages add a leading axis. With `stored`, an `ImageRecord`.

    Raises
    ------
    OSError
        If the file cannot be opened.
    ValueError
        If it is corrupt or unsupported, or if its pages do not fit in one array.
    """
    name = os.fspath(path)
    with open_image(path) as file:
        series, page_count = file.series, file.page_count
        if page is not None and not -page_count <= page < page_count:
            raise ValueError(f"{name}: page must be below {page_count}, got {page}")
        if page is None:
            with translate_codec_errors(path, "cannot be read whole"):
                check_pixel_count(
                    sum(x.page_indices.size * math.prod(x.page_shape[:2]) for x in series)
                )
        if stored:
            return _read_record(file, page, name)
        # tifffile stores some arrays with other axes as a page's rows or colours.
        has_own_layout = series[0].is_transposed or series[0].sample_axis in ("Z", "T")
        if page is None and len(series) == 1 and has_own_layout:
            record = _read_record(file, None, name)
            return expand_bit_depth(record.samples, record.metadata.bit_depth)

        result = None
        indices = range(page_count) if page is None else [page % page_count]
        for index in indices:
            record = file.read_page(index)
            with translate_codec_errors(path, "cannot be converted to grey or RGB"):
                pixels = _render_pixels(record)
            if len(indices) == 1:
                return np.require(pixels, requirements=["C", "W"])
            if result is None:
                result = np.empty((page_count, *pixels.shape), pixels.dtype)
            if (pixels.shape, pixels.dtype) != (result.shape[1:], result.dtype):
                raise _make_mismatch_error(name, page_count)
            result[index] = pixels
    assert result is not None
    return result


def _render_pixels(page: ImageRecord) -> Array:
    page = rendering.render_page(page)
    if page.samples.shape[2] == 2 and page.metadata.extra_samples == ("alpha",):
        page = rendering.convert_grey_to_rgb(page)  # filters would take a last axis of 2 as a width
    pixels = rendering.apply_orientation(page.samples, page.metadata.orientation)
    return pixels[..., 0] if pixels.shape[2] == 1 else pixels


def _make_mismatch_error(name: str, page_count: int) -> ValueError:
    return ValueError(
        f"{name}: its {page_count} pages differ in size, channels or dtype; "
        "read one at a time with page="
    )


def _read_record(file: ImageFile, page_index: int | None, name: str) -> ImageRecord:
    indices = range(file.page_count) if page_index is None else [page_index % file.page_count]
    is_one_series = len(file.series) == 1 and len(indices) == file.page_count
    if is_one_series:
        indices = file.series[0].page_indices.ravel().tolist()
    pages = [file.read_page(index) for index in indices]
    if len({(page.samples.shape, page.samples.dtype) for page in pages}) > 1:
        raise _make_mismatch_error(name, len(pages))
    # The first directory has the description.
    metadata = pages[indices.index(min(indices))].metadata
    is_in_order = list(indices) == sorted(indices)
    series = (
        file.series[0]
        if is_one_series
        else make_plain_series(0, len(pages), pages[0].samples.shape)
    )
    if not (is_one_series and is_in_order):
        metadata = _remove_descriptions(metadata)
        kind: Literal["plain", "undescribed"] = "undescribed" if is_one_series else "plain"
        series = replace(
            series, kind=kind, page_indices=np.arange(len(pages)).reshape(series.page_indices.shape)
        )
    masks = [page.metadata.valid_mask for page in pages]
    if any(mask is not None for mask in masks):
        page_size = pages[0].samples.shape[:2]
        stacked = np.stack([np.ones(page_size, bool) if x is None else x for x in masks])
        metadata = replace(
            metadata, valid_mask=stacked.reshape(*series.page_indices.shape, *page_size)
        )
    samples = np.require(series.stack_pages([page.samples for page in pages]), requirements="W")
    return ImageRecord(samples, series.axes, replace(metadata, series=series))


def imwrite(
    path: StrPath, image: ArrayLike | ImageRecord, *, channel_axis: ChannelAxis = "auto"
) -> None:
    """Write an image without scaling or clipping it, and atomically replace any previous file.

    Parameters
    ----------
    path : str or path-like
        The suffix decides the format. TIFF holds every dtype, alpha, bands and pages.
    image : array_like or ImageRecord
        Grey (H, W), RGB (H, W, 3) or RGBA (H, W, 4), with or without a leading axis of pages.
        Booleans are written as 0 and 255. A record is written with its axes and metadata.
    channel_axis : int, None or "auto"
        For an array. By default a last axis of length 1, 3 or 4 holds the channels, above two
        dimensions. None means grey. Two channels, or more than four, are written as bands; in a
        format without bands, two are grey and alpha.

    Raises
    ------
    OSError
        If the file cannot be written. A previous file is then unchanged.
    ValueError
        If the array is not an image, or the format cannot hold its dtype, channels or pages.

    Warns
    -----
    UserWarning
        If some metadata of a record is not written.
    """
    name = os.fspath(path)
    samples = np.asarray(image.samples if isinstance(image, ImageRecord) else image)
    if samples.dtype.kind not in "buif" or samples.itemsize > 8:
        raise ValueError(f"{name}: image must hold integers or floats, got {samples.dtype}")
    samples = samples.astype(get_native_dtype(samples.dtype), copy=False)
    if isinstance(image, ImageRecord):
        pages, series = _split_record(replace(image, samples=samples), name)
    else:
        pages, series = _split_array(samples, channel_axis, name)
    if lost := write_pages(path, pages, [series]):
        warnings.warn(f"{name}: not written: {', '.join(sorted(lost))}", stacklevel=2)


def _split_array(
    array: Array, channel_axis: ChannelAxis, name: str
) -> tuple[list[ImageRecord], Series]:
    axis = get_channel_axis(array, channel_axis)
    samples = array[..., None] if axis is None else np.moveaxis(array, axis, -1)
    if samples.ndim not in (3, 4) or samples.size == 0:
        raise ValueError(
            f"{name}: image must have shape (H, W), (H, W, 3) or (H, W, 4), or be a stack of "
            f"those, and not be empty, got {array.shape}"
        )
    stack = expand_bit_depth(samples if samples.ndim == 4 else samples[None], None)
    # `imread` returns two channels only for bands, because it converts grey with alpha to RGBA.
    has_bands = stack.shape[3] > 4 or (stack.shape[3] == 2 and "bands" in get_format(name).features)
    pages = [make_page(x, Metadata()) if has_bands else make_interleaved_page(x) for x in stack]
    return pages, make_plain_series(0, len(pages), stack.shape[1:])


def _split_record(record: ImageRecord, name: str) -> tuple[list[ImageRecord], Series]:
    """Return the pages of `record`, without the metadata that its samples now contradict."""
    samples, axes, metadata = record.samples, record.axes, record.metadata
    if len(axes) != samples.ndim or not {"Y", "X"} <= set(axes) or samples.size == 0:
        raise ValueError(
            f"{name}: axes must name each dimension of the non-empty samples, including Y and X, "
            f"got {axes!r} for shape {samples.shape}"
        )
    series = source = metadata.series
    if series is None or (series.axes, series.shape) != (axes, samples.shape):
        sample_axis = source.sample_axis if source and source.sample_axis in axes else "S"
        page_axes = find_page_axes(axes, sample_axis)
        leading_shape = [size for i, size in enumerate(samples.shape) if i not in page_axes]
        indices = np.arange(math.prod(leading_shape)).reshape(leading_shape)
        series = Series(axes, samples.shape, indices, sample_axis)
        if series.leading_axes not in ("", "I") or sample_axis != "S":
            series = replace(series, kind="undescribed")
        metadata = _remove_descriptions(metadata)
    metadata = _reconcile_metadata(metadata, samples, series, name)
    mask_shape = (*series.page_indices.shape, *series.page_shape[:2])
    if metadata.valid_mask is not None and metadata.valid_mask.shape != mask_shape:
        raise ValueError(
            f"{name}: valid_mask must have shape {mask_shape}, got {metadata.valid_mask.shape}"
        )
    pages = []
    other_metadata = replace(_remove_descriptions(metadata), omitted=metadata.omitted)
    for index, page_samples in enumerate(series.split_pages(samples)):
        page_metadata = other_metadata if index else metadata
        if metadata.valid_mask is not None:
            mask = metadata.valid_mask.reshape(-1, *mask_shape[-2:])[index]
            page_metadata = replace(page_metadata, valid_mask=mask)
        pages.append(make_page(page_samples, page_metadata))
    return pages, series


def _reconcile_metadata(metadata: Metadata, samples: Array, series: Series, name: str) -> Metadata:
    sample_count, source = series.page_shape[2], metadata.series
    if sample_count < metadata.colour_sample_count + len(metadata.extra_samples):
        raise ValueError(
            f"{name}: colour_model {metadata.colour_model!r} with extra_samples "
            f"{metadata.extra_samples} needs more than {sample_count} samples for each pixel"
        )
    if (metadata.colour_model == "indexed") != (metadata.palette is not None):
        raise ValueError(f"{name}: palette must be given if and only if colour_model is 'indexed'")
    fits_depth = samples.dtype.kind in "bu" and int(samples.max()) < 2 ** (metadata.bit_depth or 64)
    if metadata.palette is not None and not (fits_depth and samples.itemsize <= 2):
        raise ValueError(f"{name}: the {samples.dtype} samples are not indices of the palette")
    has_depth = samples.itemsize == math.ceil((metadata.bit_depth or 0) / 8)
    if not (fits_depth and has_depth):
        metadata = replace(metadata, bit_depth=None)
    if metadata.tiff is None:
        return metadata
    tags = tiff_tags.remove_statistics(metadata.tiff.tags)
    if source and source.page_shape[:2] != series.page_shape[:2]:
        remaining = tuple(tag for tag in tags if tag.code not in tiff_tags.GEOREFERENCE_CODES)
        if remaining != tags:
            metadata = replace(metadata, omitted=metadata.omitted | {"GeoTIFF georeferencing"})
        tags = remaining
    assert metadata.tiff is not None
    return replace(metadata, tiff=metadata.tiff._replace(tags=tags))


def _remove_descriptions(metadata: Metadata) -> Metadata:
    """Remove the TIFF descriptions, which state the shape of the source."""
    if metadata.tiff is None:
        return metadata
    descriptions = [tag for tag in metadata.tiff.tags if tiff_tags.get_description_kind(tag)]
    tags = metadata.tiff.tags
    for kind in tiff_tags.DESCRIPTION_NAMES:
        tags = tiff_tags.remove_descriptions(tags, kind)
    omitted = metadata.omitted | tiff_tags.list_tiff_only_metadata(descriptions)
    return replace(metadata, tiff=metadata.tiff._replace(tags=tags), omitted=omitted)
