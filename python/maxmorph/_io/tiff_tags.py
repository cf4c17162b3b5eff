"""Which TIFF tags are copied, and the edits that keep them consistent with new samples."""

import re
import struct
from collections.abc import Iterable, Sequence
from typing import Literal

from maxmorph._io.ifd import Tag, find_tag
from maxmorph._io.photoshop import remove_thumbnail_resources

SUBFILE_TYPE, DESCRIPTION, SOFTWARE, COLOUR_MAP, XMP = 254, 270, 305, 320, 700
ICC_PROFILE, GDAL_METADATA, GDAL_NODATA = 34675, 42112, 42113
IMAGEJ_BLOCK_SIZES, IMAGEJ_BLOCKS = 50838, 50839
_PHOTOSHOP_RESOURCES = 34377

# The layout and encoding of the samples, which the writer sets anew.
LAYOUT_CODES = frozenset(
    (
        *(255, 256, 257, 258, 259, 262, 266, 273, 277, 278, 279, 284, 288, 289, 292, 293, 317),
        *(322, 323, 324, 325, 326, 327, 328, 330, 338, 339, 347, 400, *range(512, 522)),
        *(529, 530, 531, 532, 32995, 32996, 32997, 32998, 40965, 50674),
    )
)
# Tags that hold file offsets or the unfiltered pixels, so that a copy would be wrong.
UNCOPYABLE_NAMES = {
    **dict.fromkeys(range(33628, 33632), "MetaMorph metadata"),
    **dict.fromkeys((33471, 33560), "Olympus SIS metadata"),
    **dict.fromkeys((34361, 34362, 34386), "FluoView metadata"),
    **dict.fromkeys((65420, 65426, 65432), "NDPI indices"),
    34412: "LSM metadata",
    37724: "Photoshop layers",
    43314: "NIH Image header",
    51192: "Dectris metadata",
}
GEOREFERENCE_CODES = frozenset((33550, 33920, 33922, 34264, 34735, 34736, 34737, 50844))
# Descriptive tags that an Exif block has too: description, make, model, date, artist, host,
# copyright, the Exif and GPS directories, and Windows' rating and text fields.
EXIF_CODES = frozenset(
    (DESCRIPTION, 271, 272, 306, 315, 316, 33432, 34665, 34853, 18246, 18249, *range(40091, 40096))
)
_SAMPLE_EXTREMA_CODES = frozenset((280, 281, 340, 341))
# Tags that `Metadata` has a field for, or whose loss changes no meaning.
_UNREPORTED_CODES = _SAMPLE_EXTREMA_CODES | {
    *(SUBFILE_TYPE, 263, 264, 265, 274, 282, 283, 296, 297),
    *(SOFTWARE, COLOUR_MAP, XMP, ICC_PROFILE, GDAL_NODATA),
}
DESCRIPTION_NAMES = {"ome": "OME-XML", "imagej": "ImageJ metadata", "shaped": "tifffile metadata"}


def get_description_kind(tag: Tag) -> Literal["ome", "imagej", "shaped"] | None:
    """Return which convention `tag` follows, if it is a description of the axes."""
    text = tag.value.strip(b"\0 \r\n\t") if tag.code == DESCRIPTION else b""
    if text.endswith(b"OME>"):
        return "ome"
    if text.startswith((b"ImageJ=", b"SCIFIO=")):
        return "imagej"
    is_json = text.startswith(b"{") and b'"shape":' in text and b'"mibi.' not in text
    return "shaped" if is_json or text.startswith(b"shape=") else None


def remove_descriptions(tags: Iterable[Tag], kind: str) -> tuple[Tag, ...]:
    """Remove the metadata of one convention."""
    other_codes = (IMAGEJ_BLOCK_SIZES, IMAGEJ_BLOCKS) if kind == "imagej" else ()
    return tuple(x for x in tags if get_description_kind(x) != kind and x.code not in other_codes)


def select_exif_tags(tags: Iterable[Tag]) -> list[Tag]:
    return [tag for tag in tags if tag.code in EXIF_CODES and not get_description_kind(tag)]


def list_tiff_only_metadata(tags: Iterable[Tag]) -> set[str]:
    """Return the names of the metadata in `tags` that no other format can store."""
    from tifffile import TIFF

    names = set()
    for tag in tags:
        if kind := get_description_kind(tag):
            has_only_shape = re.fullmatch(rb'{"shape": [^]]*](, "axes": "\w*")?}\0*', tag.value)
            names |= set() if has_only_shape else {DESCRIPTION_NAMES[kind]}
        elif tag.code in (IMAGEJ_BLOCK_SIZES, IMAGEJ_BLOCKS):
            names.add(DESCRIPTION_NAMES["imagej"])
        elif tag.code in GEOREFERENCE_CODES:
            names.add("GeoTIFF georeferencing")
        elif tag.code not in EXIF_CODES and tag.code not in _UNREPORTED_CODES:
            names.add(f"TIFF tag {TIFF.TAGS.get(tag.code, str(tag.code))}")
    return names


def remove_statistics(tags: Iterable[Tag]) -> tuple[Tag, ...]:
    """Remove what summarizes the samples: extrema, means, histograms and Photoshop's thumbnail."""
    pattern = rb'\s*<Item name="STATISTICS_[^<]*</Item>'
    result = []
    for tag in tags:
        if tag.code == GDAL_METADATA:
            result.append(tag._replace(value=re.sub(pattern, b"", tag.value)))
        elif tag.code == _PHOTOSHOP_RESOURCES:
            result.append(tag._replace(value=remove_thumbnail_resources(tag.value)))
        elif tag.code not in _SAMPLE_EXTREMA_CODES:
            result.append(tag)
    return tuple(result)


def remove_value_tags(
    tags: Sequence[Tag], byte_order: str, *, has_new_bands: bool
) -> tuple[Tag, ...]:
    """Remove statistics, display ranges and value offsets; for new bands, all band properties."""
    gdal_items = rb"sample=" if has_new_bands else rb'role="offset"'
    result = []
    for tag in _remove_imagej_ranges(remove_statistics(tags), byte_order):
        value = tag.value
        if get_description_kind(tag) == "imagej":
            value = re.sub(rb"(?m)^(min|max|cf|c\d|vunit)=[^\n\0]*\n?", b"", value)
        elif tag.code == GDAL_METADATA:
            value = re.sub(rb"\s*<Item [^>]*%b[^<]*</Item>" % gdal_items, b"", value)
        if not (has_new_bands and tag.code in (COLOUR_MAP, 301, 332, 333, 334, 336)):  # or inks
            result.append(tag._replace(value=value))
    return tuple(result)


def _remove_imagej_ranges(tags: Sequence[Tag], byte_order: str) -> Sequence[Tag]:
    """ImageJ's tag holds a magic number, a (type, block count) pair for each type, then blocks."""
    sizes_tag, blocks_tag = find_tag(tags, IMAGEJ_BLOCK_SIZES), find_tag(tags, IMAGEJ_BLOCKS)
    if sizes_tag is None or blocks_tag is None or not sizes_tag.value:
        return tags
    sizes, data = list(sizes_tag.unpack(byte_order)), blocks_tag.value
    range_type, index = int.from_bytes(b"rang"), 1
    for position in range(4, min(sizes[0], len(data)) - 7, 8):
        block_type, block_count = struct.unpack_from(byte_order + "II", data, position)
        if block_type == range_type:
            start, end = sum(sizes[:index]), sum(sizes[: index + block_count])
            data = data[:position] + data[position + 8 : start] + data[end:]
            sizes = [sizes[0] - 8, *sizes[1:index], *sizes[index + block_count :]]
            packed_sizes = struct.pack(f"{byte_order}{len(sizes)}I", *sizes)
            edited = [sizes_tag._replace(value=packed_sizes), blocks_tag._replace(value=data)]
            others = [tag for tag in tags if tag.code not in (IMAGEJ_BLOCK_SIZES, IMAGEJ_BLOCKS)]
            return others + edited if len(sizes) > 1 else others
        index += block_count
    return tags
