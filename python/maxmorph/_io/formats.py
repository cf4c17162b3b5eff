"""The table from file suffix to codec, and page-wise reading and writing."""

import os
import pkgutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from maxmorph._io.format_conversion import Capabilities, Feature, convert_page
from maxmorph._io.record import ImageFile, ImageRecord, Series, count_pages
from maxmorph._utils.atomic_write import open_atomic
from maxmorph._utils.typing import StrPath


@dataclass(frozen=True, kw_only=True)
class Format(Capabilities):
    """A codec. Its functions are named as "module:function", and imported on first use."""

    reader: str
    writer: str | None
    read_options: dict[str, Any] = field(default_factory=dict)
    write_options: dict[str, Any] = field(default_factory=dict)
    is_lossy: bool = False


def _make_format(
    name: str, reader: str, writer: str | None, *features: Feature, **fields: Any
) -> Format:
    return Format(name, frozenset(features), reader=reader, writer=writer, **fields)


def _make_pillow_format(
    name: str, plugin: str, *features: Feature, options: dict[str, Any] | None = None, **fields: Any
) -> Format:
    return _make_format(
        name,
        "pillow_codec:open_with_pillow",
        fields.pop("writer", "pillow_codec:write_with_pillow"),
        *features,
        read_options={"name": name, "plugin": plugin},
        write_options={"plugin": plugin, **(options or {})},
        **fields,
    )


_COLOUR: tuple[Feature, ...] = "grey", "rgb", "alpha"
_EMBEDDED: tuple[Feature, ...] = "icc_profile", "exif", "xmp"
_16_BITS = "uint8", "uint16"

# fmt: off
_TIFF = _make_format(
    "TIFF", "tiff_reader:open_tiff", "tiff_writer:write_tiff",
    *_COLOUR, *_EMBEDDED, "cmyk", "bands", "bilevel", "palette", "pages", "resolution", dtypes=None,
)
_JPEG = _make_pillow_format(
    "JPEG", "JPEG", "grey", "rgb", "cmyk", *_EMBEDDED, "resolution", "orientation", "blocks",
    options={"quality": 95, "subsampling": "4:4:4"}, is_lossy=True, max_block_size=65_504,
    resolution_limit=("inch", 2**16 - 1),
)
FORMATS = {
    ".png": _make_format(
        "PNG", "png_codec:open_png", "png_codec:write_png", *_COLOUR, *_EMBEDDED, "bilevel",
        "palette", "transparent_index", "palette_alpha", "resolution", "orientation", "blocks",
        dtypes=_16_BITS, resolution_limit=("metre", 2**31 - 1),
    ),
    **dict.fromkeys((".tif", ".tiff", ".btf"), _TIFF),
    ".lsm": _make_format("LSM", "tiff_reader:open_tiff", None),
    **dict.fromkeys((".jpg", ".jpeg", ".jpe", ".jfif"), _JPEG),
    ".webp": _make_pillow_format(
        "WebP", "WEBP", "rgb", "alpha", *_EMBEDDED, "orientation",
        options={"lossless": True, "exact": True},  # exact: keep the colour under zero alpha
    ),
    ".jp2": _make_format(
        "JPEG 2000", "box_codecs:open_jpeg_2000", "box_codecs:write_jpeg_2000",
        *_COLOUR, *_EMBEDDED, "bands", "orientation", "blocks",
        dtypes=(*_16_BITS, "int8", "int16"), write_options={"codecformat": "jp2"},
    ),
    ".j2k": _make_format(
        "JPEG 2000", "box_codecs:open_jpeg_2000", "box_codecs:write_jpeg_2000",
        "grey", "rgb", "bands",
        dtypes=(*_16_BITS, "int8", "int16"), write_options={"codecformat": "j2k"},
    ),
    ".jxl": _make_format(
        "JPEG XL", "box_codecs:open_jpeg_xl", "box_codecs:write_jpeg_xl",
        *_COLOUR, *_EMBEDDED, "bands", dtypes=(*_16_BITS, "float16", "float32"),
    ),
    ".avif": _make_format(
        "AVIF", "box_codecs:open_avif", "box_codecs:write_avif", *_COLOUR, *_EMBEDDED, "blocks",
        dtypes=_16_BITS,
    ),
    ".bmp": _make_pillow_format(
        "BMP", "BMP", "grey", "rgb", "bilevel", "palette", "resolution",
        resolution_limit=("metre", 2**31 - 1),
    ),
    ".gif": _make_pillow_format(
        "GIF", "GIF", "grey", "palette", "transparent_index", "blocks",
        options={"optimize": False},  # which would renumber the palette
    ),
    ".pbm": _make_pillow_format("PBM", "PPM", "grey", "bilevel", writer="pillow_codec:write_pbm"),
    ".pgm": _make_pillow_format("PGM", "PPM", "grey", dtypes=_16_BITS),
    ".pnm": _make_pillow_format("PNM", "PPM", "grey", "rgb", "bilevel"),
    ".ppm": _make_pillow_format("PPM", "PPM", "grey", "rgb"),
}
# fmt: on


def get_format(path: StrPath, *, for_writing: bool = False) -> Format:
    """Return the format that the suffix of `path` names, in upper or lower case."""
    suffix = Path(path).suffix.lower()
    if suffix not in FORMATS:
        raise ValueError(f"{os.fspath(path)}: an image's name must end in {', '.join(FORMATS)}")
    if for_writing and FORMATS[suffix].writer is None:
        raise ValueError(f"{os.fspath(path)}: {FORMATS[suffix].name} is read-only; use TIFF")
    return FORMATS[suffix]


def _import_codec(name: str | None) -> Any:
    return pkgutil.resolve_name(f"maxmorph._io.{name}")


@contextmanager
def open_image(path: StrPath) -> Iterator[ImageFile]:
    """Open an image file. Its errors, also those of `read_page`, name `path`."""
    file_format = get_format(path)
    failure = f"cannot be read as {file_format.name}"
    with open(path, "rb") as file:
        with translate_codec_errors(path, failure):
            image = _import_codec(file_format.reader)(file, **file_format.read_options)

        def read_page(index: int) -> ImageRecord:
            with translate_codec_errors(path, failure):
                page: ImageRecord = image.read_page(index)
                return page

        yield ImageFile(image.series, read_page)


class _PageError(BaseException):
    """Carries an error of the page iterator through the codec, whose errors are translated."""


def write_pages(
    path: StrPath,
    pages: Iterable[ImageRecord],
    series: Sequence[Series],
    source_path: Path | None = None,
) -> set[str]:
    """Write `pages`, which form `series`, atomically and one at a time.

    Return the names of the metadata that is not written.
    """
    file_format, name = get_format(path, for_writing=True), os.fspath(path)
    page_count, lost = count_pages(series), set[str]()
    if page_count > 1 and "pages" not in file_format.features:
        raise ValueError(f"{name}: {file_format.name} cannot hold {page_count} pages; use TIFF")

    def convert_pages() -> Iterator[ImageRecord]:
        try:
            for page in pages:
                try:
                    converted, lost_names = convert_page(page, file_format)
                except ValueError as error:
                    message = f"{name}: {file_format.name} cannot hold {error}; use TIFF"
                    raise ValueError(message) from None
                lost.update(lost_names, converted.metadata.omitted)
                yield converted
        except Exception as error:
            raise _PageError(error) from None

    write, converted_pages = _import_codec(file_format.writer), convert_pages()
    try:
        with (
            open_atomic(path) as file,
            translate_codec_errors(path, f"cannot be written as {file_format.name}"),
        ):
            if "pages" in file_format.features:
                lost |= write(file, converted_pages, series, Path(path), source_path)
            else:
                write(file, next(converted_pages), **file_format.write_options)
    except _PageError as wrapper:
        raise wrapper.args[0] from wrapper.args[0].__cause__
    return lost


@contextmanager
def translate_codec_errors(path: StrPath, failure: str) -> Iterator[None]:
    """Name `path` in errors. A codec can raise any type on corrupt input; it becomes ValueError."""
    try:
        yield
    except MemoryError as error:
        raise MemoryError(f"{os.fspath(path)}: {failure}") from error
    except Exception as error:
        if isinstance(error, OSError) and error.errno is not None:
            raise OSError(error.errno, error.strerror, os.fspath(path)) from error
        cause = str(error) or type(error).__name__
        raise ValueError(f"{os.fspath(path)}: {failure}: {cause}") from error
