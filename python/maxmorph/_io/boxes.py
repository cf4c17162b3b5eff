"""Metadata in the boxes of JPEG 2000, JPEG XL and AVIF files, which imagecodecs does not expose."""

import struct
from collections.abc import Iterator, Sequence

CODESTREAM_BOXES = b"jp2c", b"jxlc", b"jxlp"


def split_boxes(content: bytes) -> Iterator[tuple[bytes, memoryview, int]]:
    """Yield the type, payload and offset of each box. A bare codestream has none."""
    position = 0
    while position + 8 <= len(content) and content[0] != 0xFF:
        size, code = struct.unpack_from(">I4s", content, position)
        start = position + (16 if size == 1 else 8)
        size = int.from_bytes(content[start - 8 : start]) if size == 1 else size
        end = max(position + size, start) if size else len(content)
        yield code, memoryview(content)[start:end], position
        position = end


def _encode_box(code: bytes, payload: bytes) -> bytes:
    return struct.pack(">I4s", len(payload) + 8, code) + payload


def insert_boxes(content: bytes, boxes: Sequence[tuple[bytes, bytes]]) -> bytes:
    """Insert (type, payload) boxes before the codestream of a JPEG 2000 or JPEG XL file."""
    offset = next((x for code, _, x in split_boxes(content) if code in CODESTREAM_BOXES), 0)
    return b"".join([content[:offset], *(_encode_box(*box) for box in boxes), content[offset:]])


def add_avif_metadata(content: bytes, exif: bytes | None, xmp: bytes | None) -> bytes:
    """Add items that describe the primary image of a still AVIF file from libavif."""
    items = [(b"Exif\0", bytes(4) + exif)] if exif else []
    items += [(b"mime\0application/rdf+xml\0", xmp)] if xmp else []
    if not items:
        return content
    payload, start = next(
        (x, offset) for code, x, offset in split_boxes(content) if code == b"meta"
    )
    boxes = {code: bytearray(data) for code, data, _ in split_boxes(bytes(payload[4:]))}
    locations, infos = boxes[b"iloc"], boxes[b"iinf"]
    references = boxes.setdefault(b"iref", bytearray(4))
    # Version 0 has 16-bit identifiers. 0x44 is the size of an extent's offset and length.
    if locations[:6] != b"\0\0\0\0\x44\0" or infos[0] or references[0] or boxes[b"pitm"][0]:
        raise ValueError("the encoder's item tables have an unsupported layout")

    item_count, data_offset = int.from_bytes(locations[6:8]), len(content) + 8
    for item_id, (item_type, data) in enumerate(items, 0x8000):
        locations += struct.pack(">3H2I", item_id, 0, 1, data_offset, len(data))
        infos += _encode_box(b"infe", struct.pack(">I2H", 2 << 24, item_id, 0) + item_type)
        references += _encode_box(b"cdsc", struct.pack(">2H", item_id, 1) + boxes[b"pitm"][4:6])
        data_offset += len(data)
    struct.pack_into(">H", locations, 6, item_count + len(items))
    struct.pack_into(">H", infos, 4, int.from_bytes(infos[4:6]) + len(items))

    # The data follows the meta box, so every extent moves by as much as that box grows.
    growth = 4 + sum(len(data) + 8 for data in boxes.values()) - len(payload)
    position = 8
    while position < len(locations):
        extent_count, position = (
            int.from_bytes(locations[position + 4 : position + 6]),
            position + 6,
        )
        for _ in range(extent_count):
            (offset,) = struct.unpack_from(">I", locations, position)
            struct.pack_into(">I", locations, position, offset + growth)
            position += 8
    meta = bytes(payload[:4]) + b"".join(_encode_box(code, bytes(x)) for code, x in boxes.items())
    rest, data = content[start + 8 + len(payload) :], b"".join(data for _, data in items)
    return b"".join([content[:start], _encode_box(b"meta", meta), rest, _encode_box(b"mdat", data)])
