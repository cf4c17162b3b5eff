"""JPEG 2000, JPEG XL and AVIF through imagecodecs."""

import io
import struct
from typing import Any, BinaryIO

import imagecodecs
import numpy as np

from maxmorph._backend.cpu_runtime import get_num_threads
from maxmorph._io.boxes import CODESTREAM_BOXES, add_avif_metadata, insert_boxes, split_boxes
from maxmorph._io.exif import read_exif_fields, set_exif_orientation
from maxmorph._io.record import (
    Block,
    ImageFile,
    ImageRecord,
    Metadata,
    SampleRole,
    check_pixel_count,
    make_page,
    wrap_pages,
)
from maxmorph._utils.typing import Array

_JP2_EXIF_UUID = b"JpgTiffExif->JP2"
_JP2_XMP_UUID = bytes.fromhex("be7acfcb97a942e89c71999491e3afac")
_ALPHA_CHANNEL_TYPES: dict[int, SampleRole] = {1: "alpha", 2: "premultiplied"}  # in JP2's cdef box
# ITU-T H.273 code points that mean sRGB or nothing.
_DEFAULT_PRIMARIES, _DEFAULT_TRANSFERS = (1, 2), (2, 13)


def _decode_frames(codec: str, content: bytes) -> tuple[dict[str, Any], Array]:
    """Return the header, and the samples with shape (frames, H, W, S)."""
    info = getattr(imagecodecs, codec + "_info")(content)
    frame_count = info.get("frames", 1)
    height, width = info["shape"][frame_count > 1 :][:2]
    check_pixel_count(frame_count * height * width)
    samples = getattr(imagecodecs, codec + "_decode")(content, numthreads=get_num_threads())
    return info, samples.reshape(frame_count, height, width, -1)


def _wrap_frames(frames: Array, info: dict[str, Any], is_rgb: bool, **fields: Any) -> ImageFile:
    is_packed = frames.dtype.kind == "u" and info["bitspersample"] < 8 * frames.itemsize
    metadata = Metadata(
        colour_model="rgb" if is_rgb else "grey",
        bit_depth=info["bitspersample"] if is_packed else None,
        **{"icc_profile": info["iccprofile"]} | fields,
    )
    return wrap_pages([make_page(frame, metadata) for frame in frames])


def _get_samples(page: ImageRecord) -> Array:
    return np.ascontiguousarray(
        page.samples[..., 0] if page.samples.shape[2] == 1 else page.samples
    )


def _get_colour_options(page: ImageRecord) -> tuple[str, str | None]:
    """Return imagecodecs' names of the colour space and of the type of the first extra sample."""
    metadata = page.metadata
    has_extra = page.samples.shape[2] > metadata.colour_sample_count
    extra_type = "unassalpha" if metadata.extra_samples[:1] == ("alpha",) else "unspecified"
    return "rgb" if metadata.colour_model == "rgb" else "gray", extra_type if has_extra else None


def open_jpeg_2000(file: BinaryIO) -> ImageFile:
    content = file.read()
    info, frames = _decode_frames("jpeg2k", content)
    fields: dict[str, Any] = {}
    blocks, header = [], {}
    for code, view, _ in split_boxes(content):
        payload = b"" if code in CODESTREAM_BOXES else bytes(view)
        if code == b"jp2h":
            header = {name: bytes(data) for name, data, _ in split_boxes(payload)}
        elif code == b"uuid" and payload.startswith(_JP2_EXIF_UUID):
            fields |= read_exif_fields(payload[16:])
        elif code == b"uuid" and payload.startswith(_JP2_XMP_UUID):
            fields["xmp"] = payload[16:]
        elif code in (b"uuid", b"asoc", b"xml "):
            blocks.append(Block("JPEG 2000 metadata, such as georeferencing", code, payload))
    if b"res " in header:
        fields["omitted"] = fields.get("omitted", frozenset()) | {"JPEG 2000 resolution"}
    if b"pclr" in header:  # the decoder applies the palette, and the header describes the indices
        info["bitspersample"] = 8 * frames.itemsize
    colour_space = getattr(info["colorspace"], "name", "")
    if colour_space == "CMYK":
        raise ValueError("the colour space CMYK is not supported")
    is_rgb = frames.shape[3] >= 3 and colour_space != "GRAY"
    channel_types = {x[0]: x[1] for x in struct.iter_unpack(">3H", header.get(b"cdef", b"")[2:])}
    roles = tuple(
        _ALPHA_CHANNEL_TYPES.get(channel_types.get(index, 0), "band")
        for index in range(3 if is_rgb else 1, frames.shape[3])
    )
    fields |= {"extra_samples": roles, "blocks": tuple(blocks), "resolution": None}
    return _wrap_frames(frames, info, is_rgb, format="JPEG 2000", **fields)


def write_jpeg_2000(file: BinaryIO, page: ImageRecord, *, codecformat: str) -> None:
    metadata, (colour_space, extra_type) = page.metadata, _get_colour_options(page)
    encoded = imagecodecs.jpeg2k_encode(
        _get_samples(page),
        codecformat=codecformat,
        colorspace="srgb" if colour_space == "rgb" else colour_space,
        extrasample=extra_type,
        planar=False,
        bitspersample=metadata.bit_depth,
        iccprofile=metadata.icc_profile,
        numthreads=get_num_threads(),
    )
    boxes = [(block.code, block.data) for block in metadata.blocks]
    boxes += [(b"uuid", _JP2_EXIF_UUID + metadata.exif)] if metadata.exif else []
    boxes += [(b"uuid", _JP2_XMP_UUID + metadata.xmp)] if metadata.xmp else []
    file.write(insert_boxes(bytes(encoded), boxes))


def open_jpeg_xl(file: BinaryIO) -> ImageFile:
    content = file.read()
    info, frames = _decode_frames("jpegxl", content)
    boxes = {}
    for code, payload, _ in split_boxes(content):
        if code == b"brob" and bytes(payload[:4]) in (b"Exif", b"xml "):  # compressed with Brotli
            code, payload = bytes(payload[:4]), memoryview(imagecodecs.brotli_decode(payload[4:]))
        if code in (b"Exif", b"xml "):
            boxes[code] = bytes(payload)
    block = boxes.get(b"Exif", b"")
    fields = read_exif_fields(block[4 + int.from_bytes(block[:4]) :])
    if "exif" in fields:  # the decoder applies the codestream's orientation, which overrides Exif's
        swaps_axes = info["orientation"] > 4
        fields["exif"] = set_exif_orientation(fields["exif"], 1, swaps_axes=swaps_axes)
    # The decoder synthesizes a profile if the file has none.
    if info["transfer"] in _DEFAULT_TRANSFERS and info["primaries"] in (None, *_DEFAULT_PRIMARIES):
        fields["icc_profile"] = None
    roles = tuple("alpha" if x.name == "ALPHA" else "band" for x in info["extrachannels"])
    fields |= {"orientation": 1, "extra_samples": roles, "xmp": boxes.get(b"xml ")}
    is_rgb = frames.shape[3] - len(roles) == 3
    return _wrap_frames(frames, info, is_rgb, format="JPEG XL", **fields | {"resolution": None})


def write_jpeg_xl(file: BinaryIO, page: ImageRecord) -> None:
    metadata, (colour_space, extra_type) = page.metadata, _get_colour_options(page)
    boxes = [(b"Exif", bytes(4) + metadata.exif)] if metadata.exif else []
    boxes += [(b"xml ", metadata.xmp)] if metadata.xmp else []
    encoded = imagecodecs.jpegxl_encode(
        _get_samples(page),
        lossless=True,
        effort=3,
        photometric=colour_space,
        extrasample=extra_type,
        planar=False,
        frames=False,
        bitspersample=metadata.bit_depth,
        iccprofile=metadata.icc_profile,
        usecontainer=bool(boxes),
        numthreads=get_num_threads(),
    )
    file.write(insert_boxes(bytes(encoded), boxes))


def open_avif(file: BinaryIO) -> ImageFile:
    from PIL.AvifImagePlugin import AvifImageFile

    content = file.read()
    info, frames = _decode_frames("avif", content)
    # imagecodecs ignores the rotation. Pillow, which has 8 bits only, reports it in Exif.
    with AvifImageFile(io.BytesIO(content)) as header:
        fields = read_exif_fields(header.info.get("exif"))
        fields |= {"xmp": header.info.get("xmp"), "resolution": None}
    if info["primaries"] not in _DEFAULT_PRIMARIES or info["transfer"] not in _DEFAULT_TRANSFERS:
        code_points = bytes([info["primaries"], info["transfer"]])
        fields["blocks"] = (Block("colour primaries and transfer", b"", code_points, True),)
    fields["extra_samples"] = ("alpha",) * info["hasalpha"]
    return _wrap_frames(frames, info, frames.shape[3] >= 3, format="AVIF", **fields)


def write_avif(file: BinaryIO, page: ImageRecord) -> None:
    metadata = page.metadata
    if page.samples.dtype == np.uint16 and metadata.bit_depth is None:
        raise ValueError("uint16 is written only from a 10- or 12-bit AVIF; use PNG or TIFF")
    primaries, transfer = metadata.blocks[0].data if metadata.blocks else (None, None)
    encoded = imagecodecs.avif_encode(
        _get_samples(page),
        speed=8,
        bitspersample=metadata.bit_depth,
        primaries=primaries,
        transfer=transfer,
        iccprofile=metadata.icc_profile,
        numthreads=get_num_threads(),
    )
    file.write(add_avif_metadata(bytes(encoded), metadata.exif, metadata.xmp))
