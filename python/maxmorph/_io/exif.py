"""Exif blocks. They are edited in place, because maker notes hold absolute offsets."""

import io
import re
import struct
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from maxmorph._io.ifd import (
    LONG,
    SHORT,
    Tag,
    encode_directory,
    find_tag,
    get_number,
    read_directory,
)
from maxmorph._io.record import ResolutionUnit, validate_resolution

JPEG_PREFIX = b"Exif\0\0"
ORIENTATION, X_RESOLUTION, Y_RESOLUTION, RESOLUTION_UNIT = 274, 282, 283, 296
_THUMBNAIL_OFFSET, _THUMBNAIL_SIZE = 513, 514
_EXIF_DIRECTORY, _PIXEL_WIDTH, _PIXEL_HEIGHT = 34665, 40962, 40963
_HEADERS: dict[Literal["<", ">"], bytes] = {"<": b"II*\0", ">": b"MM\0*"}
_UNITS: dict[float, ResolutionUnit] = {2: "inch", 3: "centimetre"}


class ParsedExif(NamedTuple):
    byte_order: Literal["<", ">"]
    tags: tuple[Tag, ...]
    link_offset: int


def parse_exif(exif: bytes) -> ParsedExif | None:
    """Return the valid tags of the first directory, or None if there are none."""
    for byte_order, header in _HEADERS.items():
        if exif.startswith(header) and len(exif) >= 8:
            (offset,) = struct.unpack_from(byte_order + "I", exif, 4)
            directory = read_directory(io.BytesIO(exif), offset, byte_order)
            return ParsedExif(byte_order, *directory) if directory.tags else None
    return None


def encode_exif(tags: Sequence[Tag], byte_order: Literal["<", ">"]) -> bytes:
    header = _HEADERS[byte_order] + struct.pack(byte_order + "I", 8)
    return header + encode_directory(tags, len(header), byte_order)


def read_geometry(tags: Sequence[Tag], byte_order: str) -> dict[str, Any]:
    """Return the orientation and resolution fields of `Metadata` from TIFF or Exif tags."""
    orientation = get_number(tags, ORIENTATION, byte_order)
    horizontal = get_number(tags, X_RESOLUTION, byte_order)
    vertical = get_number(tags, Y_RESOLUTION, byte_order, horizontal)
    unit = _UNITS.get(get_number(tags, RESOLUTION_UNIT, byte_order, 2))
    is_placeholder = unit is None and horizontal == vertical == 1
    return {
        "orientation": int(orientation) if orientation in range(1, 9) else 1,
        "resolution": None if is_placeholder else validate_resolution(horizontal, vertical),
        "resolution_unit": unit,
    }


def read_exif_fields(block: bytes | None) -> dict[str, Any]:
    """Return the fields of `Metadata` that an Exif block sets. A malformed block sets none."""
    exif = bytes(block or b"").removeprefix(JPEG_PREFIX)
    parsed = parse_exif(exif)
    if parsed is None:
        is_empty = len(exif) <= 14 and exif[8:] == bytes(len(exif[8:]))
        return {} if is_empty else {"omitted": frozenset({"malformed Exif"})}
    return {"exif": exif, **read_geometry(parsed.tags, parsed.byte_order)}


def remove_thumbnail(exif: bytes) -> bytes:
    """Remove the preview, which shows the image before it was filtered."""
    parsed = parse_exif(exif)
    if parsed is None or parsed.link_offset + 4 > len(exif):
        return exif
    order, result = parsed.byte_order, bytearray(exif)
    (offset,) = struct.unpack_from(order + "I", exif, parsed.link_offset)
    struct.pack_into("I", result, parsed.link_offset, 0)
    tags = read_directory(io.BytesIO(exif), offset, order).tags
    start = int(get_number(tags, _THUMBNAIL_OFFSET, order))
    end = start + int(get_number(tags, _THUMBNAIL_SIZE, order))
    if start >= parsed.link_offset + 4 and exif.startswith(b"\xff\xd8", start):
        result[start:end] = bytes(max(end - start, 0) if end < len(exif) else 0)
    return bytes(result)


def set_exif_orientation(exif: bytes, orientation: int, *, swaps_axes: bool = False) -> bytes:
    """Overwrite the orientation and, with `swaps_axes`, exchange the values for X and Y."""
    parsed = parse_exif(exif)
    if parsed is None:
        return exif
    order, result = parsed.byte_order, bytearray(exif)
    if (tag := find_tag(parsed.tags, ORIENTATION)) and tag.data_type in (SHORT, LONG) and tag.value:
        struct.pack_into(order + "HI"[tag.data_type == LONG], result, tag.offset, orientation)
    if swaps_axes:
        pointer = find_tag(parsed.tags, _EXIF_DIRECTORY)
        tags = (*parsed.tags, *((pointer and pointer.children) or ()))
        for codes in (X_RESOLUTION, Y_RESOLUTION), (_PIXEL_WIDTH, _PIXEL_HEIGHT):
            first, second = (find_tag(tags, code) for code in codes)
            if first and second and len(first.value) == len(second.value):
                result[first.offset : first.offset + len(first.value)] = second.value
                result[second.offset : second.offset + len(first.value)] = first.value
    return bytes(result)


def reset_xmp_orientation(xmp: bytes) -> bytes:
    return re.sub(rb"""(tiff:Orientation(?:>|\s*=\s*["']))[2-8]""", rb"\g<1>1", xmp)
