"""The pixels of a page as a filter takes them, and the page that holds the filter's result."""

from dataclasses import replace
from typing import Literal

import numpy as np

from maxmorph._io import colour_conversion as colour
from maxmorph._io import rendering, tiff_tags
from maxmorph._io.record import ImageRecord, Metadata, make_interleaved_page, make_page, update_page
from maxmorph._utils.typing import Array

# How an indexed, inverted or CMYK page is filtered: as displayed colours, or as stored samples.
type Interpretation = Literal["colours", "samples"]
# Whether a result keeps a bit depth below 8 and a palette of displayed colours: always if the
# values allow it, never, or if that is exact.
type Layout = Literal["stored", "general", "adaptive"]


def get_pixels(page: ImageRecord, interpretation: Interpretation) -> Array:
    """Return the upright (H, W) or (H, W, C) values of `page`, without alpha."""
    if _needs_rendering(page, interpretation):
        page = rendering.render_page(page)
    return _to_upright_pixels(page, _decode_values(page, interpretation))


def find_invalid_pixels(page: ImageRecord, interpretation: Interpretation) -> Array | None:
    """Return the mask of nodata and masked values in `get_pixels`, or None if there are none."""
    if page.metadata.nodata is None and page.metadata.valid_mask is None:
        return None
    if _needs_rendering(page, interpretation):
        page = rendering.render_page(page)
    invalid = rendering.find_invalid_samples(page)
    return None if invalid is None else _to_upright_pixels(page, invalid[..., _select_data(page)])


def replace_pixels(
    page: ImageRecord,
    pixels: Array,
    interpretation: Interpretation,
    *,
    filled_mask: Array | None = None,
    layout: Layout = "adaptive",
    allows_nodata: bool = False,
) -> ImageRecord:
    """Return `page` with `pixels` in place of `get_pixels(page, interpretation)`.

    Invalid pixels keep their samples, except where the upright (H, W) `filled_mask` is true.
    Unless `allows_nodata`, a valid result that equals the nodata value gets an adjacent value.
    """
    if _needs_rendering(page, interpretation):
        if layout == "adaptive" and np.array_equal(pixels, get_pixels(page, interpretation)):
            return page
        page = rendering.render_page(page)
    values = np.atleast_3d(rendering.undo_orientation(pixels, page.metadata.orientation))
    may_expand = layout != "stored" and _has_few_levels(page)
    if may_expand and (layout == "general" or not _is_representable(values, page)):
        page = rendering.expand_page_depth(page)

    data = _encode_values(page, values, interpretation)
    if data.shape[2] == page.samples.shape[2] or not rendering.find_alpha_indices(page.metadata):
        samples = data
    else:
        samples = page.samples.copy()
        samples[..., _select_data(page)] = data
    if samples.shape != page.samples.shape:
        raise ValueError(f"the result has shape {samples.shape}, not {page.samples.shape}")
    if page.metadata.nodata is not None or page.metadata.valid_mask is not None:
        page, samples = _restore_invalid_samples(page, samples, filled_mask, allows_nodata)
    return _update_samples(page, samples)


def replace_with_nearest_entries(page: ImageRecord, pixels: Array, entries: Array) -> ImageRecord:
    """Return an indexed `page` whose colours are the nearest to `pixels` among `entries`."""
    assert page.metadata.palette is not None
    palette = page.metadata.palette.astype(np.float32)
    indices = page.samples[..., 0].copy()
    colours = rendering.undo_orientation(pixels, page.metadata.orientation)
    previous = rendering.look_up_colours(page.metadata.palette, indices)
    is_changed = (colours != previous[..., :3]).any(axis=2)
    expected = np.column_stack([colours[is_changed], previous[is_changed][:, 3:]])
    nearest, min_distance = indices[is_changed], np.full(len(expected), np.inf, np.float32)
    for entry in entries:
        difference = expected - rendering.look_up_colours(palette, entry)
        distance = (difference**2).sum(axis=1)
        is_nearer = (distance < min_distance) & ~difference[:, 3:].any(axis=1)  # same opacity
        nearest[is_nearer], min_distance[is_nearer] = entry, distance[is_nearer]
    indices[is_changed] = nearest
    return replace_pixels(
        page, rendering.apply_orientation(indices, page.metadata.orientation), "samples"
    )


def replace_with_labels(
    page: ImageRecord, labels: Array, *, allows_bilevel: bool, keeps_roles: bool
) -> ImageRecord:
    """Return a page of upright labels or float probabilities with the geometry of `page`.

    `keeps_roles` means that each sample of `page` is a slice with its own labels.
    """
    source = discard_value_metadata(rendering.convert_nodata_to_mask(page), has_new_bands=True)
    metadata = source.metadata
    samples = np.atleast_3d(rendering.undo_orientation(labels, metadata.orientation))
    was_bilevel = page.samples.dtype == np.bool_ or metadata.bit_depth == 1
    if allows_bilevel and was_bilevel and samples.shape[2] == 1 and samples.dtype == np.uint8:
        samples = samples == 255 if np.isin(samples, (0, 255)).all() else samples
    if keeps_roles:
        roles = metadata
    elif samples.dtype.kind == "f":
        roles = Metadata(extra_samples=("band",) * (samples.shape[2] - 1))
    else:
        roles = make_interleaved_page(samples).metadata
    if metadata.valid_mask is not None:
        samples = samples * metadata.valid_mask[..., None]
    return update_page(
        source,
        samples,
        colour_model=roles.colour_model,
        extra_samples=roles.extra_samples,
        bit_depth=None,
        palette=None,
        is_display_only=False,
        samples_are_slices=False,
        icc_profile=None,
        blocks=tuple(block for block in metadata.blocks if not block.describes_colour),
    )


def discard_value_metadata(page: ImageRecord, *, has_new_bands: bool = False) -> ImageRecord:
    """Remove the display range and calibration, for a result that measures another quantity."""
    tiff = page.metadata.tiff
    if tiff is None:
        return page
    tags = tiff_tags.remove_value_tags(tiff.tags, tiff.byte_order, has_new_bands=has_new_bands)
    return update_page(page, tiff=tiff._replace(tags=tags))


def _needs_rendering(page: ImageRecord, interpretation: Interpretation) -> bool:
    return interpretation == "colours" and page.metadata.colour_model in ("indexed", "cmyk")


def _select_data(page: ImageRecord) -> slice | list[int]:
    """Return the index of the samples other than alpha; a slice, which copies none, if possible."""
    alpha_indices = rendering.find_alpha_indices(page.metadata)
    indices = [i for i in range(page.samples.shape[2]) if i not in alpha_indices]
    return slice(len(indices)) if indices[-1] == len(indices) - 1 else indices


def _to_upright_pixels(page: ImageRecord, values: Array) -> Array:
    upright = rendering.apply_orientation(values, page.metadata.orientation)
    return upright[..., 0] if upright.shape[2] == 1 else upright


def _is_inverted(page: ImageRecord, interpretation: Interpretation) -> bool:
    """Inks are inverted too, so that a larger value is brighter."""
    model = page.metadata.colour_model
    return model == "cmyk" or (model == "inverted" and interpretation == "colours")


def _decode_values(page: ImageRecord, interpretation: Interpretation) -> Array:
    values = page.samples[..., _select_data(page)]
    if page.metadata.colour_model == "indexed":
        return values
    values = colour.expand_bit_depth(values, page.metadata.bit_depth)
    if (alpha := rendering.get_premultiplied_alpha(page)) is not None:
        values = colour.divide_by_alpha(values, alpha)
    return colour.invert(values) if _is_inverted(page, interpretation) else values


def _encode_values(page: ImageRecord, values: Array, interpretation: Interpretation) -> Array:
    """Invert `_decode_values`."""
    metadata = page.metadata
    if metadata.palette is not None:
        # Microscopes store a table of 256 entries with 16-bit samples too.
        last_index = max(len(metadata.palette) - 1, int(page.samples.max()))
        max_index = 2 ** (metadata.bit_depth or 8 * values.itemsize) - 1
        return np.asarray(np.minimum(values, min(last_index, max_index)))
    is_inverted, alpha = _is_inverted(page, interpretation), rendering.get_premultiplied_alpha(page)
    data = colour.invert(values) if is_inverted else values
    if alpha is not None:
        data = colour.multiply_by_alpha(data, alpha)
    data = colour.reduce_bit_depth(data, page.samples.dtype, metadata.bit_depth)
    if alpha is not None or (is_inverted and data.dtype.kind == "f"):  # the round trip is inexact
        is_unchanged = values == _decode_values(page, interpretation)
        data = np.where(is_unchanged, page.samples[..., _select_data(page)], data)
    return data


def _has_few_levels(page: ImageRecord) -> bool:
    """Return whether rounding a result to the stored bit depth would visibly change it."""
    metadata = page.metadata
    has_few_bits = page.samples.dtype == np.bool_ or (metadata.bit_depth or 8) < 8
    return has_few_bits and metadata.colour_model != "indexed"


def _is_representable(values: Array, page: ImageRecord) -> bool:
    bit_depth = page.metadata.bit_depth
    samples = colour.reduce_bit_depth(values, page.samples.dtype, bit_depth)
    return np.array_equal(colour.expand_bit_depth(samples, bit_depth), values)


def _restore_invalid_samples(
    page: ImageRecord, samples: Array, filled_mask: Array | None, allows_nodata: bool
) -> tuple[ImageRecord, Array]:
    """Keep invalid samples as they were, and keep valid results from turning into nodata."""
    metadata, invalid = page.metadata, rendering.find_invalid_samples(page)
    if filled_mask is not None and invalid is not None:
        filled_mask = rendering.undo_orientation(filled_mask, metadata.orientation)
        invalid &= ~filled_mask[..., None]
        if metadata.valid_mask is not None:
            page = update_page(page, valid_mask=metadata.valid_mask | filled_mask)
    if metadata.nodata is not None and samples.dtype != np.bool_ and not allows_nodata:
        collides = rendering.match_nodata(samples, metadata.nodata)
        collides[..., rendering.find_alpha_indices(metadata)] = False
        if collides.any():
            samples = np.where(collides, _get_adjacent_value(samples[collides][:1]), samples)
    return page, samples if invalid is None else np.where(invalid, page.samples, samples)


def _get_adjacent_value(value: Array) -> Array:
    """Return the next value of the dtype towards zero, or above it for zero itself."""
    if value.dtype.kind == "f":
        return np.asarray(np.nextafter(value, (value == 0).astype(value.dtype)))
    return value - 1 if value[0] > 0 else value + 1


def _update_samples(page: ImageRecord, samples: Array) -> ImageRecord:
    metadata, tiff = page.metadata, page.metadata.tiff
    if tiff is not None:
        tags = tiff_tags.remove_statistics(tiff.tags)
        if tags != tiff.tags and not np.array_equal(samples, page.samples, equal_nan=True):
            metadata = replace(metadata, tiff=tiff._replace(tags=tags))
    return make_page(samples, metadata)
