"""TIFF through tifffile, one page at a time, with the tags and the encoding of the source."""

import io
import itertools
import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from tifffile import TIFF, TiffFile, TiffWriter

from maxmorph._io import exif, tiff_tags
from maxmorph._io.ifd import (
    ASCII,
    RATIONAL,
    SHORT,
    SIGNED_RATIONAL,
    Tag,
    encode_directory,
    find_tag,
    get_number,
    remove_entries,
)
from maxmorph._io.record import ImageRecord, Metadata, Series, TiffDirectory
from maxmorph._io.tiff_reader import (
    COLOUR_MODELS,
    SAMPLE_ROLES,
    convert_colour_map,
    get_codec_thread_count,
    parse_nodata,
)
from maxmorph._utils.typing import Array

_COMPRESSION, _PHOTOMETRIC = 259, 262
_NONE, _GROUP_4, _LZW, _DEFLATE, _PACKBITS = 1, 4, 5, 8, 32773
_FAX_COMPRESSIONS = 2, 3, _GROUP_4
_PREDICTED_COMPRESSIONS = _LZW, _DEFLATE, 32946, 34925, 50000  # then old Deflate, LZMA, Zstandard
# Twice as fast as the default level, for files that are a few percent larger.
_DEFLATE_LEVEL = 2
# Offsets in a classic TIFF have 32 bits. The margin is for tags.
_MAX_CLASSIC_BYTES = 2**32 - 2**26
_RESOLUTION_CODES = exif.X_RESOLUTION, exif.Y_RESOLUTION, exif.RESOLUTION_UNIT
_PHOTOMETRICS = {model: code for code, model in COLOUR_MODELS.items()}
_EXTRA_SAMPLES = {role: code for code, role in SAMPLE_ROLES.items()}


def write_tiff(
    file: BinaryIO,
    pages: Iterable[ImageRecord],
    series: Sequence[Series],
    path: Path,
    source_path: Path | None,
) -> set[str]:
    """Write `pages`, which form `series`, and return the names of the metadata left out."""
    iterator = iter(pages)
    first_page = next(iterator)
    writer = _TiffFileWriter(file, first_page, series, path, source_path)
    iterator = itertools.chain([first_page], iterator)
    del first_page
    series_of_page = {int(i): each for each in series for i in each.page_indices.flat}
    index = 0
    for page in iterator:
        each = series_of_page[index]
        page_count = each.page_indices.size if each.is_transposed else 1
        if each.is_transposed:
            writer.write_transposed([page, *itertools.islice(iterator, page_count - 1)], each)
        else:
            writer.write_page(page, each)
        index += page_count
    return writer.finish()


class _TiffFileWriter:
    def __init__(
        self,
        file: BinaryIO,
        first_page: ImageRecord,
        series: Sequence[Series],
        path: Path,
        source_path: Path | None,
    ) -> None:
        self._file, self._series, self._path, self._source_path = file, series, path, source_path
        source = _get_directory(first_page.metadata)
        self._byte_order = source.byte_order
        pixel_count = sum(x.page_indices.size * math.prod(x.page_shape[:2]) for x in series)
        size = pixel_count * first_page.samples.shape[2] * first_page.samples.itemsize
        is_large = size * (1.5 if source.compression == _LZW else 1) > _MAX_CLASSIC_BYTES
        # ImageJ cannot read BigTIFF. It stores a large stack after a single directory.
        is_imagej_stack = series[0].kind == "imagej" and series[0].is_contiguous
        self._truncates = is_large and is_imagej_stack and not source.is_bigtiff
        self._is_bigtiff = (
            source.is_bigtiff or path.suffix.lower() == ".btf" or (is_large and not self._truncates)
        )
        self._writer = TiffWriter(
            file, bigtiff=self._is_bigtiff, byteorder=self._byte_order, kind="shaped"
        )
        self._directory_count = 0
        self._formats: dict[Series, tuple[str, int, bool]] = {}
        # Values that tifffile cannot write, by directory index and tag code.
        self._patches: dict[tuple[int, int], Any] = {}
        # tifffile adds a resolution of 1 to a directory that has none.
        self._directories_without_resolution: set[int] = set()
        self._ome_xml: bytes | None = None
        self._omitted: set[str] = set()

    def write_page(self, page: ImageRecord, series: Series) -> None:
        samples, metadata = page.samples, page.metadata
        source = _get_directory(metadata)
        is_planar = source.is_planar and samples.shape[2] > 1
        page_format = samples.dtype.name, samples.shape[2], is_planar
        starts_series = series not in self._formats
        if self._formats.setdefault(series, page_format) != page_format and series.kind != "plain":
            raise ValueError("the pages of one series differ in dtype or sample count")
        mask, is_single_page = (
            metadata.valid_mask,
            len(self._series) == series.page_indices.size == 1,
        )
        if mask is not None and series.kind != "plain" and not is_single_page:
            self._omitted.add("nodata mask")  # its directories would shift those of the series
            mask = None
        is_packed = samples.dtype == np.bool_ or metadata.bit_depth is not None
        is_contiguous = series.is_contiguous and not is_packed and mask is None
        is_contiguous &= metadata.palette is None or samples.shape[2] == 1
        data = np.moveaxis(samples, 2, 0) if is_planar else samples
        data = data[..., 0] if samples.shape[2] == 1 else data
        if is_contiguous and not starts_series:
            self._writer.write(data, contiguous=True, metadata=None)
            self._directory_count += not (self._truncates or series.is_truncated)
            return

        tags = self._update_descriptions(_list_tags(page, source), series, starts_series)
        options = _get_sample_options(page, is_planar) | _get_resolution_options(metadata, source)
        if metadata.palette is not None and samples.shape[2] > 1:  # tifffile refuses this
            self._patches[self._directory_count, _PHOTOMETRIC] = options["photometric"]
            options["photometric"] = _PHOTOMETRICS["grey"]
        if metadata.bit_depth == 1:
            data = data.astype(bool, copy=False)
        if is_contiguous:
            options["truncate"] = self._truncates or series.is_truncated
        else:
            options |= _get_encoding_options(data, metadata, source)
        self._write_directory(data, tags, iccprofile=metadata.icc_profile, **options)
        if mask is not None:
            mask_tags = [x for x in source.mask_tags if x.code != tiff_tags.SUBFILE_TYPE]
            if series.kind in ("shaped", "undescribed") and not mask_tags:
                text = b'{"shape": [%d, %d]}' % mask.shape  # tifffile expects one for each series
                mask_tags = [Tag(tiff_tags.DESCRIPTION, ASCII, text)]
            self._write_directory(
                mask,
                mask_tags,
                photometric="mask",
                subfiletype=4,
                compression=_DEFLATE,
                tile=options.get("tile"),
            )

    def write_transposed(self, pages: Sequence[ImageRecord], series: Series) -> None:
        """Write a whole series whose last axes are not Y and X, as tifffile does."""
        samples, metadata = pages[0].samples, pages[0].metadata
        if samples.shape[2] > 1:
            raise ValueError(f"a series with the axes {series.axes} has no axis for samples")
        data = np.ascontiguousarray(series.stack_pages([page.samples for page in pages]))
        source = _get_directory(metadata)._replace(tile_shape=None)
        options = _get_resolution_options(metadata, source)
        options |= _get_encoding_options(data, metadata, source)
        self._write_directory(data, _list_tags(pages[0], source), photometric=1, **options)
        self._directory_count += math.prod(data.shape[:-2]) - 1

    def _write_directory(self, data: Array, tags: Sequence[Tag], **options: Any) -> None:
        content: Array | Iterator[bytes] = data
        if options.get("compression") == _GROUP_4:
            # tifffile has no encoder, and refuses the code even for encoded strips.
            self._patches[self._directory_count, _COMPRESSION] = _GROUP_4
            content = iter([_encode_group_4(data)])
            options |= {"shape": data.shape, "dtype": bool, "rowsperstrip": len(data)}
            options |= {"compression": _PACKBITS, "tile": None}
        if "resolution" not in options and not find_tag(tags, exif.X_RESOLUTION):
            self._directories_without_resolution.add(self._directory_count)
        if any(tag.children is not None for tag in tags):
            self._writer.filehandle.seek(0, io.SEEK_END)
        self._writer.write(
            content,
            extratags=[self._convert_tag(x) for x in tags if x.code not in _RESOLUTION_CODES],
            software=False,
            metadata=None,
            maxworkers=get_codec_thread_count(data.nbytes),
            **options,
        )
        self._directory_count += 1

    def _convert_tag(self, tag: Tag) -> tuple[int | str, int, int, Any, bool]:
        """Return tifffile's form of `tag`, after writing the directory that it points to."""
        if tag.children is not None:
            handle = self._writer.filehandle
            handle.write(bytes(handle.tell() % 2))
            offset = handle.tell()
            handle.write(
                encode_directory(
                    tag.children, offset, self._byte_order, is_bigtiff=self._is_bigtiff
                )
            )
            # tifffile accepts a pointer tag by its name, but not by its code.
            return TIFF.TAGS[tag.code], 16 if self._is_bigtiff else 4, 1, offset, True
        is_rational = tag.data_type in (RATIONAL, SIGNED_RATIONAL)
        value = tag.unpack(self._byte_order) if is_rational else tag.value
        is_first_only = tag.code not in (tiff_tags.COLOUR_MAP, tiff_tags.GDAL_NODATA, 274)
        return tag.code, tag.data_type, tag.value_count, value, is_first_only

    def _update_descriptions(self, tags: list[Tag], series: Series, is_first: bool) -> list[Tag]:
        """Make the descriptions in `tags` agree with the pages that are written."""
        kinds = {tiff_tags.get_description_kind(tag): i for i, tag in enumerate(tags)}
        kinds.pop(None, None)
        adds_description = series.kind == "undescribed" and is_first
        if not kinds and not adds_description:
            return tags

        from maxmorph._io import tiff_descriptions as descriptions

        page_format = descriptions.PageFormat(*self._formats[series])
        for kind, index in kinds.items():
            text = tags[index].value
            if kind == "imagej":
                text = descriptions.update_imagej_description(text, series, page_format)
            elif kind == "shaped" and series.kind == "plain":  # beside a mask directory
                text = text if page_format.sample_count == series.page_shape[2] else b""
            elif kind == "shaped":
                text = descriptions.make_shaped_description(text, series, page_format)
            elif kind == "ome" and self._directory_count == 0:
                self._ome_xml = text = self._relocate_ome_xml(text, series)
            tags[index] = tags[index]._replace(value=text)
        if adds_description and "shaped" not in kinds:
            text = descriptions.make_shaped_description(None, series, page_format)
            tags.insert(0, Tag(tiff_tags.DESCRIPTION, ASCII, text))
        return [tag for tag in tags if tag.value]

    def _relocate_ome_xml(self, text: bytes, series: Series) -> bytes:
        from maxmorph._io import tiff_descriptions as descriptions

        if self._source_path is not None and self._source_path.name == self._path.name:
            return text
        if series.kind == "ome" or not descriptions.list_ome_file_names(text):
            return descriptions.rename_ome_file(text, self._path.name)
        self._omitted.add("OME-XML of a multi-file dataset (keep the file names to keep it)")
        return b""

    def finish(self) -> set[str]:
        self._writer.close()
        changed = [
            series
            for series, (dtype_name, sample_count, _) in self._formats.items()
            if sample_count != series.page_shape[2] or (series.dtype or dtype_name) != dtype_name
        ]
        if self._ome_xml and changed:
            from maxmorph._io import tiff_descriptions as descriptions

            formats = [(x, descriptions.PageFormat(*self._formats[x])) for x in self._series]
            text = descriptions.update_ome_formats(self._ome_xml, formats)
            self._patches[0, tiff_tags.DESCRIPTION] = text or b""
            if text is None:
                self._omitted.add("OME-XML that would not match the pages")
        if self._patches:
            self._file.seek(0)
            tiff = TiffFile(self._file, is_lsm=False, is_ndpi=False, is_scanimage=False)
            for (index, code), value in self._patches.items():
                tiff.pages[index].aspage().tags[code].overwrite(value)
        remove_entries(
            self._file,
            self._directories_without_resolution,
            _RESOLUTION_CODES,
            self._byte_order,
            is_bigtiff=self._is_bigtiff,
        )
        return self._omitted


def _get_directory(metadata: Metadata) -> TiffDirectory:
    """Return the source's directory, or one with the tags of its Exif block."""
    if metadata.tiff is not None:
        return metadata.tiff
    parsed = metadata.exif and exif.parse_exif(metadata.exif)
    if not parsed:
        return TiffDirectory()
    software = [tag for tag in parsed.tags if tag.code == tiff_tags.SOFTWARE]
    tags = *tiff_tags.select_exif_tags(parsed.tags), *software
    return TiffDirectory(tags, byte_order=parsed.byte_order)


def _list_tags(page: ImageRecord, source: TiffDirectory) -> list[Tag]:
    """Return the source's tags, with those that `page.metadata` contradicts replaced."""
    metadata, order = page.metadata, source.byte_order
    replacements: dict[int, tuple[int, bytes] | None] = {tiff_tags.ICC_PROFILE: None}
    if metadata.orientation != exif.read_geometry(source.tags, order)["orientation"]:
        replacements[exif.ORIENTATION] = SHORT, struct.pack(order + "H", metadata.orientation)
    xmp = find_tag(source.tags, tiff_tags.XMP)
    if metadata.xmp != (xmp and xmp.value.rstrip(b"\0")):
        replacements[tiff_tags.XMP] = (1, metadata.xmp) if metadata.xmp else None
    if repr(metadata.nodata) != repr(parse_nodata(find_tag(source.tags, tiff_tags.GDAL_NODATA))):
        text = str(metadata.nodata).encode()
        replacements[tiff_tags.GDAL_NODATA] = None if metadata.nodata is None else (ASCII, text)
    colour_map = find_tag(source.tags, tiff_tags.COLOUR_MAP)
    if metadata.palette is not None:
        stored = colour_map and convert_colour_map(np.frombuffer(colour_map.value, order + "u2"))
        if stored is None or not np.array_equal(stored, metadata.palette):
            entry_count = 2 ** (metadata.bit_depth or 8 * page.samples.itemsize)
            palette = metadata.palette[:entry_count]
            table = np.zeros((3, entry_count), order + "u2")
            table[:, : len(palette)] = palette.T * np.uint16(257 if palette.itemsize == 1 else 1)
            replacements[tiff_tags.COLOUR_MAP] = SHORT, table.tobytes()
    elif metadata.colour_model == "rgb":
        replacements |= dict.fromkeys((tiff_tags.COLOUR_MAP, 332, 333, 334, 336))  # and the inks
    tags = [tag for tag in source.tags if tag.code not in replacements and tag.value]
    return tags + [Tag(code, *value) for code, value in replacements.items() if value]


def _get_sample_options(page: ImageRecord, is_planar: bool) -> dict[str, Any]:
    metadata, sample_count = page.metadata, page.samples.shape[2]
    extra_count = sample_count - metadata.colour_sample_count
    roles = [_EXTRA_SAMPLES[role] for role in metadata.extra_samples]
    options: dict[str, Any] = {
        "photometric": _PHOTOMETRICS[metadata.colour_model],
        "bitspersample": metadata.bit_depth,
    }
    if sample_count > 1:
        options["planarconfig"] = "separate" if is_planar else "contig"
    if extra_count:
        # OpenCV omits the tag, and readers then differ in how they treat a fourth sample.
        is_undeclared = not roles and metadata.tiff is not None
        options["extrasamples"] = (
            False if is_undeclared else roles + [0] * (extra_count - len(roles))
        )
    return options


def _get_resolution_options(metadata: Metadata, source: TiffDirectory) -> dict[str, Any]:
    order, stored = source.byte_order, exif.read_geometry(source.tags, source.byte_order)
    horizontal, vertical = (find_tag(source.tags, code) for code in _RESOLUTION_CODES[:2])
    is_unchanged = all(getattr(metadata, x) == stored[x] for x in ("resolution", "resolution_unit"))
    if metadata.resolution is None:
        return {}
    if (
        is_unchanged
        and horizontal
        and vertical
        and horizontal.data_type == vertical.data_type == RATIONAL
    ):
        return {
            "resolution": (horizontal.unpack(order)[:2], vertical.unpack(order)[:2]),
            "resolutionunit": int(get_number(source.tags, exif.RESOLUTION_UNIT, order, 2)) or 1,
        }
    if metadata.resolution_unit in ("inch", None):
        return {
            "resolution": metadata.resolution,
            "resolutionunit": metadata.resolution_unit or "none",
        }
    return {"resolution": metadata.get_resolution("centimetre"), "resolutionunit": "centimeter"}


def _get_encoding_options(data: Array, metadata: Metadata, source: TiffDirectory) -> dict[str, Any]:
    """Keep the source's tiles and lossless compression. The default is Deflate, or Group 4."""
    compression, is_bilevel = source.compression, data.dtype == np.bool_
    if is_bilevel and data.ndim == 2 and compression in (None, *_FAX_COMPRESSIONS):
        return {"compression": _GROUP_4}
    if metadata.bit_depth is not None and not is_bilevel:  # tifffile cannot compress packed samples
        compression = _NONE
    elif compression not in (_NONE, _PACKBITS, *_PREDICTED_COMPRESSIONS):
        compression = _DEFLATE
    options: dict[str, Any] = {"compression": compression}
    if compression in (_DEFLATE, 32946):
        options["compressionargs"] = {"level": _DEFLATE_LEVEL}
    if source.predictor != 1 and compression in _PREDICTED_COMPRESSIONS and not is_bilevel:
        options["predictor"] = 3 if data.dtype.kind == "f" else 2
    if source.tile_shape and not any(size % 16 for size in source.tile_shape):
        options["tile"] = source.tile_shape
    return options


def _encode_group_4(bits: Array) -> bytes:
    """Return one strip, from Pillow's libtiff, which stores true as 1."""
    from PIL import Image, TiffImagePlugin

    buffer = io.BytesIO()
    Image.fromarray(bits).save(buffer, "TIFF", compression="group4", strip_size=bits.size + 8)
    buffer.seek(0)
    tags = TiffImagePlugin.TiffImageFile(buffer).tag_v2
    (offset,), (size,) = tags[TiffImagePlugin.STRIPOFFSETS], tags[TiffImagePlugin.STRIPBYTECOUNTS]
    return buffer.getvalue()[offset : offset + size]
