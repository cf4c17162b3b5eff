"""Image file directories as raw tags, for TIFF and Exif.

tifffile and Pillow decode tag values, which loses their type and encoding, and tifffile cannot
write the Exif and GPS directories. These functions copy the bytes.
"""

import io
import struct
from collections.abc import Collection, Iterable, Sequence
from typing import BinaryIO, NamedTuple

ASCII, SHORT, LONG, RATIONAL, SIGNED_RATIONAL = 2, 3, 4, 5, 10
# Data type -> struct format of one value.
_VALUE_FORMATS = dict(
    enumerate(("B", "B", "H", "I", "II", "b", "B", "h", "i", "ii", "f", "d", "I"), start=1)
) | {16: "Q", 17: "q", 18: "Q"}
# The tags that point to the Exif, GPS and interoperability directories.
_POINTER_CODES = 34665, 34853, 40965
_MAX_DEPTH = 2


class Tag(NamedTuple):
    code: int
    data_type: int
    value: bytes  # in the byte order of the file
    offset: int = 0  # of the value
    children: "tuple[Tag, ...] | None" = None  # the directory that the tag points to

    @property
    def value_count(self) -> int:
        return len(self.value) // struct.calcsize("<" + _VALUE_FORMATS[self.data_type])

    def unpack(self, byte_order: str) -> tuple[int, ...]:
        """Return the values. A rational gives its numerator and its denominator."""
        return struct.unpack(
            byte_order + _VALUE_FORMATS[self.data_type] * self.value_count, self.value
        )


class Directory(NamedTuple):
    tags: tuple[Tag, ...]
    link_offset: int  # of the pointer to the next directory


def find_tag(tags: Iterable[Tag], code: int) -> Tag | None:
    return next((tag for tag in tags if tag.code == code), None)


def get_number(tags: Iterable[Tag], code: int, byte_order: str, default: float = 0) -> float:
    """Return the first value of a numeric tag, or `default` if it is absent or invalid."""
    tag = find_tag(tags, code)
    if tag is None or not tag.value:
        return default
    values = tag.unpack(byte_order)
    if tag.data_type in (RATIONAL, SIGNED_RATIONAL):
        return values[0] / values[1] if values[1] else default
    return values[0]


def read_directory(
    file: BinaryIO,
    offset: int,
    byte_order: str,
    *,
    is_bigtiff: bool = False,
    skipped_codes: frozenset[int] = frozenset(),
    depth: int = 0,
) -> Directory:
    """Read the tags at `offset`, except invalid ones and `skipped_codes`."""
    count_format, entry_format, offset_format = _get_formats(byte_order, is_bigtiff)
    file_size = file.seek(0, io.SEEK_END)
    start, entry_size = offset + struct.calcsize(count_format), struct.calcsize(entry_format)
    if offset < 8 or start > file_size:
        return Directory((), file_size)
    file.seek(offset)
    (entry_count,) = struct.unpack(count_format, file.read(start - offset))
    entries = file.read(min(entry_count, (file_size - start) // entry_size) * entry_size)
    tags: list[Tag] = []
    remaining_bytes = file_size  # the bound stops entries that all share one large value
    for index, (code, data_type, count, inline) in enumerate(
        struct.iter_unpack(entry_format, entries)
    ):
        if code in skipped_codes or data_type not in _VALUE_FORMATS:
            continue
        size = count * struct.calcsize("<" + _VALUE_FORMATS[data_type])
        if size <= len(inline):
            tag = Tag(
                code, data_type, inline[:size], start + (index + 1) * entry_size - len(inline)
            )
        else:
            (value_offset,) = struct.unpack(offset_format, inline)
            if value_offset + size > file_size or size > remaining_bytes:
                continue
            remaining_bytes -= size
            file.seek(value_offset)
            tag = Tag(code, data_type, file.read(size), value_offset)
        if code in _POINTER_CODES:
            is_pointer = count == 1 and data_type in (LONG, 13, 16, 18)
            if not is_pointer or depth == _MAX_DEPTH or find_tag(tags, code):
                continue
            (child_offset,) = tag.unpack(byte_order)
            child = read_directory(
                file, child_offset, byte_order, is_bigtiff=is_bigtiff, depth=depth + 1
            )
            tag = tag._replace(children=child.tags)
        tags.append(tag)
    return Directory(tuple(tags), start + len(entries))


def encode_directory(
    tags: Sequence[Tag], offset: int, byte_order: str, *, is_bigtiff: bool = False
) -> bytes:
    """Return a directory and its values, to be written at the even file position `offset`."""
    count_format, entry_format, offset_format = _get_formats(byte_order, is_bigtiff)
    inline_size = struct.calcsize(offset_format)
    tags = sorted((x for x in tags if is_bigtiff or x.data_type < 16), key=lambda tag: tag.code)
    entries, values = bytearray(struct.pack(count_format, len(tags))), bytearray()
    values_offset = offset + len(entries) + len(tags) * struct.calcsize(entry_format) + inline_size
    for tag in tags:
        position = values_offset + len(values)
        data_type, count, inline = tag.data_type, tag.value_count, tag.value
        if tag.children is not None:
            data_type, inline = 16 if is_bigtiff else LONG, struct.pack(offset_format, position)
            values += encode_directory(tag.children, position, byte_order, is_bigtiff=is_bigtiff)
        elif len(inline) > inline_size:
            inline = struct.pack(offset_format, position)
            values += tag.value + bytes(len(tag.value) % 2)
        entries += struct.pack(entry_format, tag.code, data_type, count, inline)
    return bytes(entries + bytes(inline_size) + values)


def remove_entries(
    file: BinaryIO,
    directory_indices: set[int],
    codes: Collection[int],
    byte_order: str,
    *,
    is_bigtiff: bool,
) -> None:
    """Remove the tags `codes` from some directories of a valid TIFF file, in place."""
    count_format, entry_format, offset_format = _get_formats(byte_order, is_bigtiff)
    count_size, entry_size, link_size = map(
        struct.calcsize, (count_format, entry_format, offset_format)
    )
    file.seek(link_size)  # the header's link follows as many bytes as it has
    link = file.read(link_size)
    for index in range(max(directory_indices, default=-1) + 1):
        offset = file.seek(struct.unpack(offset_format, link)[0])
        (entry_count,) = struct.unpack(count_format, file.read(count_size))
        entries, link = file.read(entry_count * entry_size), file.read(link_size)
        if index in directory_indices:
            remaining = [x for x in struct.iter_unpack(entry_format, entries) if x[0] not in codes]
            file.seek(offset)
            file.write(struct.pack(count_format, len(remaining)))
            file.write(b"".join(struct.pack(entry_format, *entry) for entry in remaining) + link)


def _get_formats(byte_order: str, is_bigtiff: bool) -> tuple[str, str, str]:
    """Return the struct formats of the entry count, an entry and an offset."""
    count, entry, offset = ("Q", "HHQ8s", "Q") if is_bigtiff else ("H", "HHI4s", "I")
    return byte_order + count, byte_order + entry, byte_order + offset
