"""The descriptions in which tifffile, ImageJ and OME-TIFF record the axes of a series."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from maxmorph._io.record import Series

_OME_TYPES = {"bool": "bit", "float32": "float", "float64": "double"}


class PageFormat(NamedTuple):
    """What a description states about each page."""

    dtype_name: str
    sample_count: int
    is_planar: bool


def make_shaped_description(text: bytes | None, series: Series, page: PageFormat) -> bytes:
    """Return tifffile's JSON for `series` with pages of the format `page`, based on `text`."""
    has_same_shape = page.sample_count == series.page_shape[2] and series.kind == "shaped"
    if text and has_same_shape and (series.is_contiguous or not series.is_truncated):
        return text
    is_json = text is not None and text.startswith(b"{")
    fields = json.loads(text.rstrip(b"\0")) if text and is_json else dict(series.attributes)
    fields.pop("truncated", None)
    page_axes, page_shape = "YX", series.page_shape[:2]
    if page.sample_count > 1:
        name = series.sample_axis if page.sample_count == series.page_shape[2] else "S"
        index = 0 if page.is_planar else 2
        page_axes = page_axes[:index] + name + page_axes[index:]
        page_shape = (*page_shape[:index], page.sample_count, *page_shape[index:])
    layout = {
        "shape": [*series.page_indices.shape, *page_shape],
        "axes": series.leading_axes + page_axes,
    }
    return json.dumps(layout | fields | layout, default=lambda x: np.asarray(x).tolist()).encode()


def update_imagej_description(text: bytes, series: Series, page: PageFormat) -> bytes:
    """Bio-Formats counts the samples of a pixel as channels; remove a count that is outdated."""
    counts_samples = series.sample_axis == "C" or "C" not in series.axes
    if page.sample_count != series.page_shape[2] and counts_samples:
        return re.sub(rb"(?m)^channels=\d+\n?", b"", text)
    return text


def list_ome_file_names(text: bytes) -> set[bytes]:
    """Return the escaped names of the files in which OME-XML locates its planes or itself."""
    pattern = (
        rb"""<(?:\w+:)?(?:UUID|BinaryOnly)\b[^>]*\b(?:FileName|MetadataFile)=("[^"]*"|'[^']*')"""
    )
    return {name[1:-1] for name in re.findall(pattern, text)}


def escape_xml(text: str) -> bytes:
    for character in "&<>\"'":
        text = text.replace(character, f"&#{ord(character)};")
    return re.sub(r"[\0-\x1f\ud800-\udfff]", "?", text).encode()


def rename_ome_file(text: bytes, file_name: str) -> bytes:
    """Point the planes to `file_name`. Readers would otherwise open the unfiltered file."""
    pattern = rb"""(<(?:\w+:)?UUID\b[^>]*\bFileName=)(?:"[^"]*"|'[^']*')"""
    return re.sub(pattern, lambda match: b'%b"%b"' % (match[1], escape_xml(file_name)), text)


def update_ome_formats(text: bytes, formats: Sequence[tuple[Series, PageFormat]]) -> bytes | None:
    """Set the pixel type and sample count of each image, or return None if that is not possible."""
    root = ElementTree.fromstring(text.rstrip(b"\0"))
    images = [x for x in root.findall("{*}Image/{*}Pixels") if x.find("{*}TiffData") is not None]
    if len(images) != len(formats):
        return None
    for pixels, (series, page) in zip(images, formats, strict=True):
        pixel_type = _OME_TYPES.get(page.dtype_name, page.dtype_name)
        if pixel_type != pixels.get("Type"):
            pixels.set("Type", pixel_type)
            pixels.attrib.pop("SignificantBits", None)
        if page.sample_count != series.page_shape[2]:
            channel_count = max(int(pixels.attrib["SizeC"]) // series.page_shape[2], 1)
            pixels.set("SizeC", str(channel_count * page.sample_count))
            pixels.set("Interleaved", str(page.sample_count > 1 and not page.is_planar).lower())
            if pixels.find("{*}Channel") is None:
                return None
            for channel in pixels.findall("{*}Channel"):
                channel.set("SamplesPerPixel", str(page.sample_count))
    # Declare the default namespace by hand: `default_namespace` rejects unqualified attributes.
    namespace = root.tag[: root.tag.find("}") + 1]
    if namespace:
        for element in root.iter():
            element.tag = element.tag.removeprefix(namespace)
        root.set("xmlns", namespace[1:-1])
    return bytes(ElementTree.tostring(root, "utf-8", xml_declaration=True))
