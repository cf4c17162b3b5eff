"""From the stored samples of a page to the image that a viewer shows."""

import numpy as np

from maxmorph._io import colour_conversion as colour
from maxmorph._io.exif import reset_xmp_orientation, set_exif_orientation
from maxmorph._io.record import ImageRecord, Metadata, update_page
from maxmorph._utils.typing import Array

# Exif orientation -> whether to swap the axes, then the step of the rows and of the columns.
_ORIENTATIONS = {
    1: (False, 1, 1),
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


def apply_orientation(image: Array, orientation: int) -> Array:
    """Return an upright view of a stored (H, W, ...) array."""
    swaps_axes, row_step, column_step = _ORIENTATIONS[orientation]
    return (image.swapaxes(0, 1) if swaps_axes else image)[::row_step, ::column_step]


def undo_orientation(image: Array, orientation: int) -> Array:
    return apply_orientation(image, {6: 8, 8: 6}.get(orientation, orientation))


def make_upright(page: ImageRecord) -> ImageRecord:
    """Apply the orientation to the samples, and reset it everywhere in the metadata."""
    metadata = page.metadata
    if metadata.orientation == 1:
        return page
    swaps_axes = _ORIENTATIONS[metadata.orientation][0]
    resolution, mask = metadata.resolution, metadata.valid_mask
    return update_page(
        page,
        apply_orientation(page.samples, metadata.orientation),
        orientation=1,
        resolution=resolution[::-1] if resolution and swaps_axes else resolution,
        valid_mask=None if mask is None else apply_orientation(mask, metadata.orientation),
        exif=metadata.exif and set_exif_orientation(metadata.exif, 1, swaps_axes=swaps_axes),
        xmp=metadata.xmp and reset_xmp_orientation(metadata.xmp),
    )


def find_alpha_indices(metadata: Metadata) -> list[int]:
    """Return the indices of the samples that the file declares as alpha."""
    roles = () if metadata.samples_are_slices else metadata.extra_samples
    return [metadata.colour_sample_count + i for i, role in enumerate(roles) if role != "band"]


def get_premultiplied_alpha(page: ImageRecord) -> Array | None:
    """Return the (H, W, 1) alpha by which the colour samples were multiplied, if they were."""
    metadata = page.metadata
    if "premultiplied" not in metadata.extra_samples:
        return None
    index = metadata.colour_sample_count + metadata.extra_samples.index("premultiplied")
    return colour.expand_bit_depth(page.samples[..., index, None], metadata.bit_depth)


def find_invalid_samples(page: ImageRecord) -> Array | None:
    """Return an (H, W, S) mask of the samples that are nodata or masked, or None if none is."""
    samples, nodata, valid_mask = page.samples, page.metadata.nodata, page.metadata.valid_mask
    if nodata is None and valid_mask is None:
        return None
    invalid = np.zeros(samples.shape, bool) if nodata is None else match_nodata(samples, nodata)
    invalid[..., find_alpha_indices(page.metadata)] = False
    if valid_mask is not None:
        invalid |= ~valid_mask[..., None]
    return invalid if invalid.any() else None


def match_nodata(samples: Array, nodata: float) -> Array:
    if nodata != nodata:
        return np.asarray(np.isnan(samples))
    with np.errstate(over="ignore"):  # a float is compared in the samples' precision, as by GDAL
        return np.asarray(samples == nodata)


def convert_nodata_to_mask(page: ImageRecord) -> ImageRecord:
    """Mark nodata by `valid_mask`, before a conversion that changes the meaning of its value."""
    if page.metadata.nodata is None:
        return page
    invalid = find_invalid_samples(page)
    valid_mask = None if invalid is None else ~invalid.any(axis=2)
    return update_page(page, nodata=None, valid_mask=valid_mask)


def expand_page_depth(page: ImageRecord) -> ImageRecord:
    """Return `page` with samples that use all bits of their dtype. Indices keep their values."""
    bit_depth = page.metadata.bit_depth
    if bit_depth is None and page.samples.dtype != np.bool_:
        return page
    if page.metadata.colour_model == "indexed":
        return update_page(page, bit_depth=None)
    samples = colour.expand_bit_depth(page.samples, bit_depth)
    return update_page(convert_nodata_to_mask(page), samples, bit_depth=None)


def look_up_colours(palette: Array, indices: Array) -> Array:
    """Return the colours of `indices`. An index past the palette's end gets its last entry."""
    return np.asarray(palette.take(indices, axis=0, mode="clip"))


def render_page(page: ImageRecord) -> ImageRecord:
    """Convert to grey or RGB with zero as black, at full bit depth and with straight alpha."""
    page = expand_page_depth(page)
    metadata, alpha = page.metadata, get_premultiplied_alpha(page)
    model, count = metadata.colour_model, metadata.colour_sample_count
    if model in ("grey", "rgb") and alpha is None:
        return page
    values, extra_values = page.samples[..., :count], page.samples[..., count:]
    roles = tuple("band" if role == "band" else "alpha" for role in metadata.extra_samples)
    if metadata.palette is not None:
        values = look_up_colours(metadata.palette, values[..., 0])
        roles = ("alpha",) * (values.shape[2] - 3) + roles
        if extra_values.size and extra_values.dtype != values.dtype:
            raise ValueError("a palette and alpha of different bit depths are not supported")
    elif alpha is not None:
        values = colour.divide_by_alpha(values, alpha)
    if model == "inverted":
        values = colour.invert(values)
    elif model == "cmyk":
        values = colour.convert_cmyk_to_rgb(values, metadata.icc_profile)
    return update_page(
        convert_nodata_to_mask(page),
        np.dstack([values, extra_values]) if extra_values.size else values,
        colour_model="grey" if model in ("grey", "inverted") else "rgb",
        extra_samples=roles,
        palette=None,
        is_display_only=False,
        icc_profile=None if model == "cmyk" else metadata.icc_profile,
        omitted=metadata.omitted | ({"CMYK (converted to sRGB)"} if model == "cmyk" else set()),
    )


def convert_grey_to_rgb(page: ImageRecord) -> ImageRecord:
    """Repeat the grey sample of a rendered page, which may have alpha."""
    if page.metadata.colour_model == "rgb":
        return page
    samples = page.samples.take([0, 0, *range(page.samples.shape[2])], axis=2)
    return update_page(page, samples, colour_model="rgb")
