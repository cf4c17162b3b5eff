"""PNG through imagecodecs, which keeps 16-bit colour. It has no access to ancillary chunks."""

import struct
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from imagecodecs import PNG, png_decode, png_encode

from maxmorph._io.exif import read_exif_fields
from maxmorph._io.record import (
    Block,
    ImageFile,
    ImageRecord,
    check_pixel_count,
    make_interleaved_page,
    update_page,
    validate_resolution,
    wrap_pages,
)
from maxmorph._utils.typing import Array

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_HEADER = struct.Struct(">IIBB3s")  # width, height, bit depth, colour type, methods
_GREY, _INDEXED = 0, 3
_XMP_KEYWORD = b"XML:com.adobe.xmp\0"
_MAX_INFLATED_BYTES = 2**27
_COLOUR_CHUNKS = b"gAMA", b"cHRM", b"sRGB", b"cICP", b"mDCV", b"cLLI", b"pCAL"
_TEXT_CHUNKS = b"tEXt", b"zTXt", b"iTXt"
# Valid only with the bit depth and colour type of the source.
_LAYOUT_CHUNKS = b"sBIT", b"bKGD"


def open_png(file: BinaryIO) -> ImageFile:
    chunks = list(_split_chunks(memoryview(file.read())))
    codes = [code for code, _, _ in chunks]
    if codes[:1] != [b"IHDR"] or b"IDAT" not in codes:
        raise ValueError("it is truncated, or has no header or image data")
    width, height, bit_depth, colour_type, methods = _HEADER.unpack(chunks[0][1])
    check_pixel_count(width * height)
    valid = [(code, bytes(data)) for code, data, is_valid in chunks if code != b"IDAT" and is_valid]
    tables = dict(valid)
    if int.from_bytes(tables.get(b"acTL", b"")[:4]) > 1:
        raise ValueError("animated PNG is not supported")

    # Decoded as grey, an indexed image gives its indices. Ancillary chunks cannot fail the decoder.
    is_indexed = colour_type == _INDEXED
    header = _HEADER.pack(width, height, bit_depth, _GREY if is_indexed else colour_type, methods)
    parts = [_SIGNATURE, _encode_chunk(b"IHDR", header)]
    if b"tRNS" in tables and not is_indexed:
        parts.append(_encode_chunk(b"tRNS", tables[b"tRNS"]))
    parts += [_encode_chunk(code, data) for code, data, _ in chunks if code == b"IDAT"]
    samples = png_decode(b"".join([*parts, _encode_chunk(b"IEND", b"")]))

    fields = _read_ancillary_fields(valid)
    if not all(is_valid for _, _, is_valid in chunks):
        fields["omitted"] = fields.get("omitted", frozenset()) | {"a chunk with a wrong checksum"}
    page = make_interleaved_page(samples, format="PNG", **fields)
    if bit_depth < 8 and samples.ndim == 2:  # the decoder scales these to 8 bits
        samples = samples // (255 // (2**bit_depth - 1))
        is_boolean = bit_depth == 1 and not is_indexed
        page = update_page(page, samples.view(bool) if is_boolean else samples, bit_depth=bit_depth)
    if is_indexed:
        page = update_page(page, colour_model="indexed", palette=_read_palette(tables))
    return wrap_pages([page])


def _split_chunks(content: memoryview) -> Iterator[tuple[bytes, memoryview, bool]]:
    """Yield the code and data of each chunk, and whether its checksum is right."""
    if content[: len(_SIGNATURE)] != _SIGNATURE:
        raise ValueError("the header is corrupt, or is that of another format")
    position = len(_SIGNATURE)
    while position + 12 <= len(content):
        size, code = struct.unpack_from(">I4s", content, position)
        end = position + 8 + size
        if code == b"IEND" or end + 4 > len(content):
            return
        is_valid = zlib.crc32(content[position + 4 : end]) == int.from_bytes(content[end : end + 4])
        if not is_valid and (code[:1].isupper() or code == b"tRNS"):
            raise ValueError(f"its {code.decode('latin-1')} chunk has a wrong checksum")
        yield code, content[position + 8 : end], is_valid
        position = end + 4


def _encode_chunk(code: bytes, data: bytes | memoryview) -> bytes:
    checksum = zlib.crc32(data, zlib.crc32(code))
    return b"".join([struct.pack(">I4s", len(data), code), data, checksum.to_bytes(4)])


def _read_palette(tables: dict[bytes, bytes]) -> Array:
    if not tables.get(b"PLTE"):
        raise ValueError("its palette is missing")
    palette = np.frombuffer(tables[b"PLTE"], np.uint8).reshape(-1, 3)
    if b"tRNS" not in tables:
        return palette
    alpha = tables[b"tRNS"][: len(palette)].ljust(len(palette), b"\xff")
    return np.column_stack([palette, np.frombuffer(alpha, np.uint8)])


def _read_ancillary_fields(chunks: list[tuple[bytes, bytes]]) -> dict[str, Any]:
    fields = read_exif_fields(dict(chunks).get(b"eXIf"))
    fields.pop("resolution", None)  # only pHYs states the resolution of a PNG
    blocks = []
    for code, data in chunks:
        if code == b"pHYs" and len(data) == 9:
            horizontal, vertical, unit = struct.unpack(">IIB", data)
            fields["resolution"] = validate_resolution(horizontal, vertical)
            fields["resolution_unit"] = "metre" if unit else None
        elif code == b"iCCP" and (profile := _inflate(data.partition(b"\0")[2][1:])):
            fields["icc_profile"] = profile
        elif code == b"iTXt" and "xmp" not in fields and (xmp := _read_xmp(data)):
            fields["xmp"] = xmp
        elif code in _TEXT_CHUNKS:
            blocks.append(Block("PNG text", code, data))
        elif code in _COLOUR_CHUNKS:
            blocks.append(Block(f"PNG {code.decode()} chunk", code, data, describes_colour=True))
        elif code in (b"IHDR", b"tRNS", *_LAYOUT_CHUNKS):
            blocks.append(Block("", code, data, describes_colour=True))
        elif _is_safe_to_copy(code) and code not in (b"eXIf", b"pHYs"):
            blocks.append(Block(f"PNG {code.decode()} chunk", code, data))
    return fields | {"blocks": tuple(blocks)}


def _is_safe_to_copy(code: bytes) -> bool:
    """Lower-case first and last letters mark a chunk that does not depend on the pixel values."""
    return code == b"sCAL" or (code.isalpha() and code[:1].islower() and code[3:].islower())


def _read_xmp(data: bytes) -> bytes | None:
    if not data.startswith(_XMP_KEYWORD):
        return None
    flags_end = len(_XMP_KEYWORD) + 2
    text = data[flags_end:].split(b"\0", 2)[-1]  # after the language and the translated keyword
    return _inflate(text) if any(data[len(_XMP_KEYWORD) : flags_end]) else text


def _inflate(data: bytes) -> bytes | None:
    """Return None for a stream that is corrupt or too large."""
    decompressor = zlib.decompressobj()
    try:
        result = decompressor.decompress(data, _MAX_INFLATED_BYTES)
    except zlib.error:
        return None
    return result if decompressor.eof else None


def write_png(file: BinaryIO, page: ImageRecord) -> None:
    samples, metadata = page.samples, page.metadata
    if colour_key := _find_colour_key(page):
        samples = samples[..., :-1]
    bit_depth = 1 if samples.dtype == np.bool_ else metadata.bit_depth
    if bit_depth is not None:  # packed rows are filtered like rows of 8-bit grey
        bits = np.unpackbits(samples.astype(np.uint8), axis=2)[..., -bit_depth:]
        samples = np.packbits(bits.reshape(len(samples), -1), axis=1)
    # A third of the time of adaptive filtering at level 2, and no larger for photographs.
    is_continuous = bit_depth is None and metadata.palette is None
    encoded = png_encode(
        np.ascontiguousarray(samples),
        level=1 if is_continuous else 3,
        strategy=PNG.STRATEGY.RLE if is_continuous else PNG.STRATEGY.DEFAULT,
        filter=PNG.FILTER.PAETH if is_continuous else PNG.FILTER.NONE,
    )
    header_start = len(_SIGNATURE) + 8
    _, height, encoded_depth, colour_type, methods = _HEADER.unpack_from(encoded, header_start)
    layout = bit_depth or encoded_depth, colour_type if metadata.palette is None else _INDEXED
    file.write(_SIGNATURE)
    file.write(
        _encode_chunk(b"IHDR", _HEADER.pack(page.samples.shape[1], height, *layout, methods))
    )
    for code, data in _generate_chunks(page, layout):
        file.write(_encode_chunk(code, data))
    if colour_key:
        file.write(_encode_chunk(b"tRNS", colour_key))
    file.write(memoryview(encoded)[header_start + _HEADER.size + 4 :])


def _find_colour_key(page: ImageRecord) -> bytes | None:
    """Return the source's transparent colour, if it still gives exactly the alpha of `page`."""
    samples, metadata = page.samples, page.metadata
    key = next((block.data for block in metadata.blocks if block.code == b"tRNS"), None)
    if key is None or metadata.extra_samples != ("alpha",) or len(key) != 2 * samples.shape[2] - 2:
        return None
    is_opaque = (samples[..., :-1] != np.frombuffer(key, ">u2")).any(axis=2)
    return (
        key if np.array_equal(samples[..., -1], is_opaque * np.iinfo(samples.dtype).max) else None
    )


def _generate_chunks(page: ImageRecord, layout: tuple[int, int]) -> Iterator[tuple[bytes, bytes]]:
    """Yield the chunks between the header and the image data, in a valid order."""
    metadata = page.metadata
    header = next((block.data for block in metadata.blocks if block.code == b"IHDR"), None)
    has_same_layout = header is not None and _HEADER.unpack(header)[2:4] == layout
    blocks = [
        (block.code, block.data)
        for block in metadata.blocks
        if block.code not in (b"IHDR", b"tRNS")
        and (has_same_layout or block.code not in _LAYOUT_CHUNKS)
    ]
    if metadata.icc_profile:
        yield b"iCCP", b"ICC profile\0\0" + zlib.compress(metadata.icc_profile)
    yield from (block for block in blocks if block[0] != b"bKGD")
    if metadata.palette is not None:
        yield b"PLTE", metadata.palette[: 2 ** layout[0], :3].tobytes()
        if metadata.palette.shape[1] == 4:
            alpha = metadata.palette[: 2 ** layout[0], 3].tobytes()
            yield b"tRNS", alpha.rstrip(b"\xff") or alpha[:1]
    yield from (block for block in blocks if block[0] == b"bKGD")
    if metadata.resolution:
        resolution = metadata.get_resolution("metre") or metadata.resolution
        counts = (min(max(round(value), 1), 2**31 - 1) for value in resolution)
        yield b"pHYs", struct.pack(">IIB", *counts, metadata.resolution_unit is not None)
    if metadata.exif:
        yield b"eXIf", metadata.exif
    if metadata.xmp:
        yield b"iTXt", _XMP_KEYWORD + bytes(4) + metadata.xmp
