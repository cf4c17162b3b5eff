"""JPEG, WebP, BMP, GIF and Netpbm through Pillow."""

import importlib
from typing import Any, BinaryIO

import numpy as np
from PIL import Image, ImageFile, ImageSequence

from maxmorph._io import photoshop, record
from maxmorph._io.exif import JPEG_PREFIX, read_exif_fields
from maxmorph._io.record import Block, ImageRecord, Metadata, make_interleaved_page, update_page
from maxmorph._utils.typing import Array

_PLUGIN_MODULES = {"JPEG": "Jpeg", "WEBP": "WebP", "BMP": "Bmp", "GIF": "Gif", "PPM": "Ppm"}
# The JPEG segments that are copied besides Exif, XMP and the ICC profile, by marker and prefix.
_JPEG_SEGMENT_NAMES = {
    ("APP1", b"http://ns.adobe.com/xmp/extension/\0"): "extended XMP",
    ("APP13", photoshop.JPEG_PREFIX): "IPTC and Photoshop metadata",
    ("COM", b""): "JPEG comment",
}
_JPEG_MARKERS = {"APP1": b"\xff\xe1", "APP13": b"\xff\xed", "COM": b"\xff\xfe"}


def _open_header(plugin: str, file: BinaryIO) -> ImageFile.ImageFile:
    """`Image.open` would detect the format, and refuse a phone's photo for its pixel count."""
    module = importlib.import_module(f"PIL.{_PLUGIN_MODULES[plugin]}ImagePlugin")
    factory, accepts = Image.OPEN[plugin]
    if accepts and not accepts(file.read(16)):
        raise ValueError("the header is corrupt, or is that of another format")
    file.seek(0)
    if plugin == "JPEG":  # without Pillow's parser of Exif, which rejects malformed blocks
        factory = type("JpegFile", (module.JpegImageFile,), {"getexif": lambda _: Image.Exif()})
    return factory(file, "")


def open_with_pillow(file: BinaryIO, *, name: str, plugin: str) -> record.ImageFile:
    with _open_header(plugin, file) as image:
        if _is_deep_colour_ppm(image):
            raise ValueError("colour PPM of more than 8 bits is not supported; use PNG or TIFF")
        frame_count = getattr(image, "n_frames", 1)
        record.check_pixel_count(image.width * image.height * frame_count)
        fields = _read_fields(image) | {"format": name}
        if frame_count == 1:
            return record.wrap_pages([_convert_frame(image, fields)])
        # Frames have their own palettes, and later ones may be transparent.
        frames = [np.array(frame.convert("RGBA")) for frame in ImageSequence.Iterator(image)]
        has_alpha = image.has_transparency_data or any(x[..., 3].min() < 255 for x in frames)
        channels = 0 if image.mode == "L" and not has_alpha else slice(3 + has_alpha)
        return record.wrap_pages(
            [make_interleaved_page(x[..., channels], **fields) for x in frames]
        )


def _is_deep_colour_ppm(image: ImageFile.ImageFile) -> bool:
    """Return whether Pillow would truncate to 8 bits, which only the decoder's arguments show."""
    if image.format != "PPM" or image.mode != "RGB":
        return False
    arguments = image.tile[0].args
    return isinstance(arguments, tuple) and arguments[-1] > 255


def _read_fields(image: Image.Image) -> dict[str, Any]:
    info = image.info
    fields = read_exif_fields(info.get("exif"))
    fields |= {"icc_profile": info.get("icc_profile") or None, "xmp": info.get("xmp") or None}
    # Pillow reports 72 dpi for a JPEG whose JFIF header has no unit.
    if "dpi" in info and (image.format != "JPEG" or info.get("jfif_unit") in (1, 2)):
        resolution = record.validate_resolution(*map(float, info["dpi"]))
        fields |= {"resolution": resolution, "resolution_unit": "inch"}
    elif fields.get("resolution_unit") is None:
        fields["resolution"] = None
    if "mp" in info:
        fields["omitted"] = fields.get("omitted", frozenset()) | {"additional JPEG frames"}
    blocks = [
        Block(name, _JPEG_MARKERS[marker], data)
        for segment_marker, data in getattr(image, "applist", ())
        for (marker, prefix), name in _JPEG_SEGMENT_NAMES.items()
        if segment_marker == marker and data.startswith(prefix)
    ]
    if image.format == "GIF" and info.get("comment"):
        blocks.append(Block("GIF comment", b"", info["comment"]))
    return fields | {"blocks": tuple(blocks)}


def _convert_frame(image: Image.Image, fields: dict[str, Any]) -> ImageRecord:
    if image.mode == "CMYK":
        return record.make_page(np.array(image), Metadata(colour_model="cmyk", **fields))
    if image.mode == "P":
        page = make_interleaved_page(np.array(image), **fields)
        palette = np.array(image.getpalette("RGB") or [0, 0, 0], np.uint8).reshape(-1, 3)
        if (transparent_index := image.info.get("transparency")) is not None:
            palette = np.pad(palette, [(0, max(transparent_index + 1 - len(palette), 0)), (0, 0)])
            alpha = (np.arange(len(palette)) != transparent_index) * np.uint8(255)
            palette = np.column_stack([palette, alpha])
        return update_page(page, colour_model="indexed", palette=palette)
    if image.mode == "I":  # 16-bit PGM
        samples: Array = np.array(image, np.uint16)
    elif image.mode == "1":
        samples = np.array(image).view(np.uint8) != 0  # Pillow's true is the byte 255
    elif image.mode == "F":
        samples = np.array(image)
    else:
        mode = ("L" if image.mode in ("L", "LA") else "RGB") + "A" * image.has_transparency_data
        samples = np.array(image if image.mode == mode else image.convert(mode))
    return make_interleaved_page(samples, **fields)


def write_with_pillow(file: BinaryIO, page: ImageRecord, *, plugin: str, **options: Any) -> None:
    importlib.import_module(f"PIL.{_PLUGIN_MODULES[plugin]}ImagePlugin")
    samples, metadata = np.ascontiguousarray(page.samples), page.metadata
    if metadata.colour_model == "cmyk":
        image = Image.frombytes("CMYK", samples.shape[1::-1], samples.tobytes())
    else:
        image = Image.fromarray(samples[..., 0] if samples.shape[2] == 1 else samples)
    if metadata.palette is not None:
        image.putpalette(metadata.palette[:, :3].tobytes())
        if metadata.palette.shape[1] == 4:
            options["transparency"] = int(metadata.palette[:, 3].argmin())
    dpi = metadata.get_resolution("inch")
    if dpi or plugin == "BMP":  # whose default is 96
        options["dpi"] = dpi or (0, 0)
    if metadata.exif:
        options["exif"] = JPEG_PREFIX + metadata.exif
    if metadata.xmp:
        options["xmp"] = metadata.xmp
    if plugin == "JPEG":
        options["extra"] = b"".join(map(_encode_jpeg_segment, metadata.blocks))
    elif metadata.blocks:
        options["comment"] = metadata.blocks[0].data
    image.save(file, plugin, icc_profile=metadata.icc_profile, **options)


def _encode_jpeg_segment(block: Block) -> bytes:
    data, prefix = block.data, photoshop.JPEG_PREFIX
    if data.startswith(prefix):
        data = prefix + photoshop.remove_thumbnail_resources(data.removeprefix(prefix))
    return block.code + (len(data) + 2).to_bytes(2) + data


def write_pbm(file: BinaryIO, page: ImageRecord, *, plugin: str) -> None:
    samples = page.samples
    if samples.dtype != np.bool_ and not np.isin(samples, (0, 255)).all():
        raise ValueError("it holds only black (0) and white (255); use PNG or TIFF")
    write_with_pillow(file, update_page(page, samples != 0), plugin=plugin)
