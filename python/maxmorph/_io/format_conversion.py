"""What each format can store, and the conversion of a page to fit one."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from maxmorph._io import rendering, tiff_tags
from maxmorph._io.exif import remove_thumbnail
from maxmorph._io.record import ImageRecord, Metadata, ResolutionUnit, update_page

type Feature = Literal[
    "grey",
    "rgb",
    "cmyk",
    "bands",
    "alpha",
    "bilevel",
    "palette",
    "transparent_index",
    "palette_alpha",
    "pages",
    "resolution",
    "icc_profile",
    "exif",
    "xmp",
    "orientation",
    "blocks",
]

_FIELD_NAMES = {
    "resolution": "resolution",
    "icc_profile": "ICC profile",
    "exif": "Exif",
    "xmp": "XMP",
}
# The relative rounding error above which a resolution is omitted. It is not reached from 50 up.
_RESOLUTION_TOLERANCE = 0.01


@dataclass(frozen=True)
class Capabilities:
    name: str
    features: frozenset[Feature]
    dtypes: tuple[str, ...] | None = ("uint8",)  # None: any
    max_block_size: int = 2**31  # of Exif and of XMP
    # For a resolution that is stored as integers: their unit and their maximum.
    resolution_limit: tuple[ResolutionUnit, int] | None = None


def convert_page(page: ImageRecord, target: Capabilities) -> tuple[ImageRecord, set[str]]:
    """Return `page` in a form that `target` can store, and the names of the metadata that is lost.

    Samples are converted only if the displayed image stays the same; otherwise this raises.
    """
    metadata = page.metadata
    is_same_format = metadata.format == target.name
    if is_same_format and target.name == "TIFF":
        return page, set()
    lost: set[str] = set()
    if metadata.exif:
        page = update_page(page, exif=remove_thumbnail(metadata.exif))
    exif_size = len(page.metadata.exif or b"")
    keeps_exif = "exif" in target.features and 0 < exif_size <= target.max_block_size
    if not (is_same_format and keeps_exif and "orientation" in target.features):
        page = rendering.make_upright(page)
    if not (is_same_format and page.samples.dtype != np.bool_):
        is_bilevel = page.samples.dtype == np.bool_ and page.samples.shape[2] == 1
        if not (is_bilevel and "bilevel" in target.features):
            page = rendering.expand_page_depth(page)
    page = _convert_channels(_convert_colour_model(page, target, lost), target, lost)
    dtype = page.samples.dtype
    if target.dtypes and dtype != np.bool_ and dtype.name not in target.dtypes:
        raise ValueError(f"{dtype} pixels")
    return _remove_metadata(page, target, lost), lost


def _convert_colour_model(page: ImageRecord, target: Capabilities, lost: set[str]) -> ImageRecord:
    metadata, palette = page.metadata, page.metadata.palette
    model, has_one_sample = metadata.colour_model, page.samples.shape[2] == 1
    if palette is not None and metadata.is_display_only and palette.dtype == np.uint16:
        palette = (palette >> 8).astype(np.uint8)
    if palette is not None and has_one_sample and palette.dtype == page.samples.dtype == np.uint8:
        alpha = palette[:, 3:]
        feature: Feature = "palette" if (alpha == 255).all() else "palette_alpha"
        if (alpha != 255).sum() == 1 == (alpha == 0).sum():
            feature = "transparent_index"
        if feature in target.features:
            return update_page(page, palette=palette[:, :3] if feature == "palette" else palette)
    if model in ("indexed", "inverted") and metadata.is_display_only:
        if page.samples.dtype != np.bool_ and metadata.bit_depth != 1:
            lost.add("colour table")
        return update_page(page, colour_model="grey", palette=None)
    if model == "inverted" and page.samples.dtype == np.bool_:
        return update_page(page, ~page.samples, colour_model="grey")
    is_native = model in ("grey", "rgb") or (model == "cmyk" and "cmyk" in target.features)
    is_native &= model != "cmyk" or (page.samples.shape[2], page.samples.itemsize) == (4, 1)
    if is_native and "premultiplied" not in metadata.extra_samples:
        return page
    if model == "indexed":
        lost.add("palette (converted to its colours)")
    return rendering.render_page(page)


def _convert_channels(page: ImageRecord, target: Capabilities, lost: set[str]) -> ImageRecord:
    samples, metadata = page.samples, page.metadata
    extra_count = samples.shape[2] - metadata.colour_sample_count
    if metadata.colour_model == "rgb" and extra_count == 1 and not metadata.extra_samples:
        page = update_page(page, extra_samples=("alpha",))  # OpenCV's TIFF does not declare it
    roles = page.metadata.extra_samples
    has_bands = extra_count > 1 or (extra_count == 1 and roles != ("alpha",))
    if has_bands and ("bands" not in target.features or "alpha" in roles[1:]):
        raise ValueError(f"{samples.shape[2]} bands")
    if "alpha" in roles and "alpha" not in target.features:
        raise ValueError("alpha")
    converted = page
    if metadata.colour_model == "rgb" and "rgb" not in target.features:
        if not (samples == samples[..., :1]).all():
            raise ValueError("full colour")
        converted = update_page(page, samples[..., :1], colour_model="grey")
    elif metadata.colour_model == "grey" and "grey" not in target.features:
        converted = rendering.convert_grey_to_rgb(page)
    if converted is not page and metadata.icc_profile:  # a profile describes one colour model
        lost.add("ICC profile")
        converted = update_page(converted, icc_profile=None)
    return converted


def _can_store_resolution(metadata: Metadata, target: Capabilities) -> bool:
    if metadata.resolution_unit is None:
        return target.name in ("TIFF", metadata.format)
    if target.resolution_limit is None:
        return True
    unit, max_value = target.resolution_limit
    return all(
        value <= max_value and abs(round(value) - value) <= _RESOLUTION_TOLERANCE * value
        for value in metadata.get_resolution(unit) or ()
    )


def _remove_metadata(page: ImageRecord, target: Capabilities, lost: set[str]) -> ImageRecord:
    metadata = page.metadata
    removed = {name for name in _FIELD_NAMES if name not in target.features}
    removed |= {
        x for x in ("exif", "xmp") if len(getattr(metadata, x) or b"") > target.max_block_size
    }
    if not _can_store_resolution(metadata, target):
        removed.add("resolution")
    lost |= {_FIELD_NAMES[name] for name in removed if getattr(metadata, name)}
    if "exif" not in removed and metadata.exif and metadata.tiff is None:
        lost -= {"resolution"} if metadata.format == target.name else set()  # it is in Exif
    page = update_page(page, **dict.fromkeys(removed))
    if metadata.format != target.name or "blocks" not in target.features:
        lost |= {block.name for block in metadata.blocks if block.name}
        page = update_page(page, blocks=())
    if target.name != "TIFF":
        lost |= tiff_tags.list_tiff_only_metadata(metadata.tiff.tags) if metadata.tiff else set()
        lost |= set() if metadata.nodata is None else {"nodata value"}
        lost |= set() if metadata.valid_mask is None else {"nodata mask"}
    return page
