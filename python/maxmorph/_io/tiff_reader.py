"""TIFF through tifffile's series, one page at a time."""

import itertools
import math
from dataclasses import replace
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from tifffile import COMPRESSION, PHOTOMETRIC, TIFF, TiffFile, TiffFrame, TiffPage, TiffPageSeries

from maxmorph._backend.cpu_runtime import get_num_threads
from maxmorph._io import tiff_tags
from maxmorph._io.exif import encode_exif, read_geometry
from maxmorph._io.ifd import Tag, find_tag, read_directory
from maxmorph._io.record import (
    ColourModel,
    ImageFile,
    ImageRecord,
    Metadata,
    SampleRole,
    Series,
    TiffDirectory,
    check_pixel_count,
    make_page,
    make_plain_series,
)
from maxmorph._utils.typing import Array

COLOUR_MODELS: dict[int, ColourModel] = {
    0: "inverted",
    1: "grey",
    2: "rgb",
    3: "indexed",
    5: "cmyk",
}
SAMPLE_ROLES: dict[int, SampleRole] = {0: "band", 1: "premultiplied", 2: "alpha"}
_PLAIN_KINDS = "generic", "uniform", "geotiff", "mdgel"
_MIN_THREADED_BYTES = 2**21


def get_codec_thread_count(byte_count: int) -> int:
    return get_num_threads() if byte_count >= _MIN_THREADED_BYTES else 1


class _Location(NamedTuple):
    """Where a page is stored."""

    frame: TiffPage | TiffFrame | int  # an int is the file offset of its directory
    plane_index: int = 0  # in a volumetric directory, or in contiguous data after `frame`
    mask_offset: int | None = None
    series_index: int = 0


def open_tiff(file: BinaryIO) -> ImageFile:
    reader = _TiffReader(file)
    return ImageFile(reader.series, reader.read_page)


class _TiffReader:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        # Each file of a multi-file dataset is read on its own.
        self._tiff = TiffFile(file, _multifile=False, is_mmstack=False, is_ndtiff=False)
        self._check_chain()
        self._omitted: set[str] = set()
        self._locations: list[_Location] = []
        self._sources: list[TiffPageSeries] = []
        self._kind = "generic"
        # The last directory that held several pages: their samples, and their common metadata.
        self._cached_planes: dict[int, Array | list[Array]] = {}
        self._cached_metadata: dict[int, Metadata] = {}
        self.series = self._index_described_series() or self._index_plain_pages()

    def _check_chain(self) -> None:
        """Refuse a truncated file, of which tifffile would return the remaining pages."""
        tiff = self._tiff
        directory_count, link_size = len(tiff.pages), tiff.tiff.offsetsize
        if not directory_count:
            raise ValueError("it is truncated or has no pages")
        self._file.seek(tiff.pages.next_page_offset or 0)
        if self._file.read(link_size) != bytes(link_size):
            raise ValueError(f"it is truncated or corrupt after page {directory_count}")
        first = tiff.pages.first
        if directory_count == 1 and tiff.imagej_metadata:
            image_count = tiff.imagej_metadata.get("images", 1)
            expected_size = image_count * first.imagelength * first.imagewidth
            if tiff.series[0].size < expected_size:
                raise ValueError(f"it is truncated before the last of its {image_count} pages")

    def _index_described_series(self) -> list[Series]:
        """Index the series of a file whose metadata names its axes, or return none."""
        tiff = self._tiff
        if not any(getattr(tiff, "is_" + x, False) for x in TIFF.SERIES if x not in _PLAIN_KINDS):
            return []
        try:
            sources = list(tiff.series)
        except (ValueError, RuntimeError, KeyError, IndexError):  # metadata that misfits the pages
            return []
        self._kind = sources[0].kind if sources else "generic"
        if self._kind in _PLAIN_KINDS or any(x.keyframe.is_mask for x in sources):
            return []
        if any(len(source.keyframe.treeindex) > 1 for source in sources):
            self._omitted.add("images in subdirectories")
            sources = [source for source in sources if len(source.keyframe.treeindex) == 1]
        if self._kind != "ome":  # OME-XML refers to directories by index, so none can be left out
            full_size = [source for source in sources if not source.keyframe.is_reduced] or sources
            if len(full_size) < len(sources) and self._kind != "lsm":
                self._omitted.add("reduced-resolution images")
            sources = full_size
        if any(source.is_pyramidal for source in sources):
            self._omitted.add("reduced-resolution images")

        series: list[Series] = []
        locations: list[_Location] = []
        for series_index, source in enumerate(sources):
            frames, each = _list_frames(source), self._describe_series(source, len(locations))
            if frames is None or each is None:
                return []
            if each.is_transposed:
                frames = [(source.keyframe, i) for i in range(each.page_indices.size)]
            elif len(frames) != each.page_indices.size:
                return []
            locations += [_Location(*frame, None, series_index) for frame in frames]
            series.append(each)
        if self._kind == "ome":  # number the pages in the order of their directories
            indices = np.array([getattr(x.frame, "index", -1) for x in locations])
            if sorted(indices) != list(range(len(tiff.pages))):
                return []
            locations = [locations[i] for i in np.argsort(indices)]
            series = [replace(x, page_indices=np.asarray(indices[x.page_indices])) for x in series]
        self._locations, self._sources = locations, sources
        return series

    def _describe_series(self, source: TiffPageSeries, first_index: int) -> Series | None:
        page, axes, shape = source.keyframe, list(source.axes), source.shape
        positions = _match_page_axes(page, shape)
        if positions is None:
            return None
        named = {source.axes.rfind(name) for name in "YX"}
        is_transposed = self._kind == "shaped" and -1 not in named
        is_transposed &= named != {positions["Y"], positions["X"]}
        sample_axis = "S"
        if not is_transposed:
            axes[positions["Y"]], axes[positions["X"]] = "Y", "X"
            if "S" in positions:
                if source.axes.count(axes[positions["S"]]) > 1:
                    axes[positions["S"]] = "S"
                sample_axis = axes[positions["S"]]
        if "S" in axes and sample_axis == "S" and (is_transposed or "S" not in positions):
            sample_axis = ""  # an axis of pages that is named S
        is_native = self._kind in ("shaped", "imagej", "ome") and page.imagedepth == 1
        series = Series(
            "".join(axes),
            shape,
            np.empty(()),
            sample_axis,
            kind=self._kind if is_native else "undescribed",  # type: ignore[arg-type]
            dtype=source.dtype,
            is_contiguous=is_native and self._kind != "ome" and source.dataoffset is not None,
            is_truncated=source.is_truncated,
            is_transposed=is_transposed,
            attributes={} if is_native else _get_calibration(source),
        )
        leading_shape = [size for i, size in enumerate(shape) if i not in series.page_axes]
        indices = first_index + np.arange(math.prod(leading_shape))
        return replace(series, page_indices=indices.reshape(leading_shape))

    def _index_plain_pages(self) -> list[Series]:
        """Index the directories in order. Consecutive ones of one shape form a series."""
        pages, locations, layouts, reduced = self._tiff.pages, self._locations, [], []
        pages.useframes = False
        for frame in pages:
            page = frame.aspage()
            if page.subifds or page.is_reduced:
                self._omitted.add("reduced-resolution images")
            if page.is_reduced and self._kind != "ome":
                reduced.append(page)
            elif page.is_mask and locations:
                locations[-1] = locations[-1]._replace(mask_offset=page.offset)
            elif page.size:
                locations += [_Location(page.offset, i) for i in range(page.imagedepth)]
                layouts += [_get_page_layout(page)] * page.imagedepth
        if not locations and not reduced:
            raise ValueError("it has no pages")
        if not locations:
            self._omitted.clear()
            locations += [_Location(page.offset) for page in reduced]
            layouts = list(map(_get_page_layout, reduced))
        series, first_index = [], 0
        for layout, group in itertools.groupby(layouts):
            shape, is_planar, dtype = layout
            each = make_plain_series(first_index, len(list(group)), shape, is_planar)
            series.append(replace(each, dtype=dtype))
            first_index += series[-1].page_indices.size
        return series

    def read_page(self, index: int) -> ImageRecord:
        location = self._locations[index]
        source = self._sources[location.series_index] if self._sources else None
        series = self.series[location.series_index] if source else None
        frame = (
            self._load_page(location.frame) if isinstance(location.frame, int) else location.frame
        )
        page = frame.keyframe
        assert page is not None
        check_pixel_count(page.imagedepth * page.imagelength * page.imagewidth)
        has_one_depth = np.ndim(page.bitspersample) == 0
        if page.dtype is None or page.dtype.kind not in "buif" or not has_one_depth:
            raise ValueError(f"{page.bitspersample}-bit {page.dtype} samples are not supported")

        if page.imagedepth > 1 or (series and series.is_transposed):
            if frame.offset not in self._cached_planes:
                self._cached_planes = {frame.offset: self._decode_planes(frame, series, source)}
            samples = self._cached_planes[frame.offset][location.plane_index]
        elif location.plane_index:
            block = self._tiff.filehandle.read_array(
                self._tiff.byteorder + page.dtype.char,
                page.size,
                page.dataoffsets[0] + location.plane_index * page.nbytes,
            )
            samples = _interleave_samples(block.reshape(page.shaped))[0]
        else:
            samples = self._decode_frame(frame)[0]

        metadata = self._cached_metadata.get(frame.offset) if location.plane_index else None
        if metadata is None:
            metadata = self._read_metadata(page, frame.offset, location, series)
            self._cached_metadata = {frame.offset: metadata} if location.plane_index else {}
        if metadata.colour_model == "indexed" and samples.dtype == np.bool_:
            samples = samples.astype(np.uint8)
        if location.mask_offset is not None:
            mask_page = self._load_page(location.mask_offset)
            mask = self._decode_frame(mask_page)[0].any(axis=2)
            if mask.shape != samples.shape[:2]:
                raise ValueError(f"its mask has shape {mask.shape}, not {samples.shape[:2]}")
            assert metadata.tiff is not None
            tiff = metadata.tiff._replace(mask_tags=self._read_tags(mask_page.offset))
            metadata = replace(metadata, valid_mask=mask, tiff=tiff)
        return make_page(samples, metadata)

    def _load_page(self, offset: int) -> TiffPage:
        if offset == self._tiff.pages.first.offset:
            return self._tiff.pages.first
        self._tiff.filehandle.seek(offset)
        return TiffPage(self._tiff, index=1)

    def _decode_frame(self, frame: TiffPage | TiffFrame | int) -> Array:
        """Return the (depth, H, W, S) samples of a directory."""
        frame = self._load_page(frame) if isinstance(frame, int) else frame
        page = frame.keyframe
        assert page is not None
        ends = map(sum, zip(frame.dataoffsets, frame.databytecounts, strict=False))
        # tifffile checks uncompressed data itself, whose byte counts some writers overstate.
        if (
            page.compression != COMPRESSION.NONE
            and max(ends, default=0) > page.parent.filehandle.size
        ):
            raise ValueError("it is truncated within a page")
        if 0 in frame.databytecounts and page.dtype is not None and page.dtype.kind == "f":
            # Sparse tiles are nodata, but tifffile replaces a nodata of the dtype's minimum by 0.
            nodata = parse_nodata(find_tag(self._read_tags(page.offset), tiff_tags.GDAL_NODATA))
            page.nodata = nodata or 0
        block = frame.asarray(squeeze=False, maxworkers=get_codec_thread_count(page.nbytes))
        return _interleave_samples(block.reshape(page.shaped))

    def _decode_planes(
        self, frame: TiffPage | TiffFrame, series: Series | None, source: TiffPageSeries | None
    ) -> Array | list[Array]:
        """Return the pages of a volumetric directory or of a transposed series."""
        if series is None or source is None or not series.is_transposed:
            return self._decode_frame(frame)
        check_pixel_count(math.prod(series.shape))
        return series.split_pages(source.asarray().reshape(series.shape))

    def _read_tags(self, offset: int) -> tuple[Tag, ...]:
        return read_directory(
            self._file,
            offset,
            self._tiff.byteorder,
            is_bigtiff=self._tiff.is_bigtiff,
            skipped_codes=tiff_tags.LAYOUT_CODES,
        ).tags

    def _read_metadata(
        self, page: TiffPage, offset: int, location: _Location, series: Series | None
    ) -> Metadata:
        byte_order, omitted = self._tiff.byteorder, set(self._omitted)
        tags = self._read_tags(offset or page.offset)
        for tag in tags:
            if tag.code in tiff_tags.UNCOPYABLE_NAMES:
                omitted.add(tiff_tags.UNCOPYABLE_NAMES[tag.code])
            elif tag.data_type in (13, 18) and tag.children is None:
                omitted.add(f"TIFF directory {tag.code}")
        tags = tuple(
            tag
            for tag in tags
            if tag.code not in tiff_tags.UNCOPYABLE_NAMES
            and (tag.data_type not in (13, 18) or tag.children is not None)
        )
        for kind in {tiff_tags.get_description_kind(tag) for tag in tags}:
            if kind and not self._is_description_valid(kind, tags, series):
                tags = tiff_tags.remove_descriptions(tags, kind)
                omitted.add(f"{tiff_tags.DESCRIPTION_NAMES[kind]} that does not match the pages")
            elif kind and location.plane_index:
                tags = tiff_tags.remove_descriptions(tags, kind)

        geometry = read_geometry(tags, byte_order)
        if series and (scale := series.attributes.get("mpp")):
            geometry |= {"resolution": (1e4 / scale[0], 1e4 / scale[1])}
            geometry |= {"resolution_unit": "centimetre"}
        exif_tags, xmp = tiff_tags.select_exif_tags(tags), find_tag(tags, tiff_tags.XMP)
        directory = TiffDirectory(
            tags,
            byte_order=byte_order,
            is_bigtiff=self._tiff.is_bigtiff,
            is_planar=page.shaped[0] > 1,
            tile_shape=(page.tilelength, page.tilewidth) if page.is_tiled else None,
            compression=int(page.compression),
            predictor=int(page.predictor),
        )
        return Metadata(
            format="TIFF",
            **({} if series and series.is_transposed else self._read_sample_fields(page, series)),
            **geometry,
            nodata=parse_nodata(find_tag(tags, tiff_tags.GDAL_NODATA)),
            icc_profile=page.iccprofile,
            exif=encode_exif(exif_tags, byte_order) if exif_tags else None,
            xmp=xmp and xmp.value.rstrip(b"\0"),
            tiff=directory,
            omitted=frozenset(omitted),
        )

    def _is_description_valid(
        self, kind: str, tags: tuple[Tag, ...], series: Series | None
    ) -> bool:
        """Return false for a description of other pages, which an image editor may have kept."""
        if kind == self._kind or (kind, self._kind) == ("imagej", "ome"):
            return True
        if kind == "imagej":  # with OME-XML, as from Micro-Manager, or of one image
            return self._tiff.is_ome or len(self._locations) == 1
        return kind == "ome" and series is None  # its other planes may be in other files

    def _read_sample_fields(self, page: TiffPage, series: Series | None) -> dict[str, Any]:
        tiff, model = self._tiff, _get_colour_model(page)
        assert page.dtype is not None
        is_scientific = tiff.is_imagej or tiff.is_ome or self._kind == "lsm"
        is_scientific |= any(code in page.tags for code in tiff_tags.GEOREFERENCE_CODES)
        # tifffile stores a boolean array with zero as white.
        is_from_tifffile = tiff.is_shaped or tiff.pages.first.software.startswith("tifffile")
        is_boolean_array = model == "inverted" and page.bitspersample == 1 and is_from_tifffile
        is_packed = page.bitspersample < 8 * page.dtype.itemsize and page.dtype.kind in "bu"
        # tifffile stores a stack of 3 or 4 slices as planar RGB, unless it is told otherwise.
        is_stack = series is not None and self._kind == "shaped" and page.shaped[0] > 1
        if is_stack and series is not None:
            names_axes = '"axes"' in (page.shaped_description or "")
            is_stack = model == "rgb" and not (names_axes and series.sample_axis == "S")
        if model == "indexed" and page.colormap is None:
            raise ValueError("its palette is missing")
        fields = {
            "colour_model": model,
            "extra_samples": tuple(SAMPLE_ROLES.get(role, "band") for role in page.extrasamples),
            "bit_depth": page.bitspersample if is_packed else None,
            "palette": convert_colour_map(page.colormap) if model == "indexed" else None,  # type: ignore[arg-type]
            "is_display_only": is_scientific or is_boolean_array,
            "samples_are_slices": is_stack,
        }
        extra_count = page.samplesperpixel - Metadata(colour_model=model).colour_sample_count
        if extra_count < 0:  # as in LSM files of two channels
            return fields | {"colour_model": "grey", "extra_samples": ()}
        return fields | {"extra_samples": fields["extra_samples"][:extra_count]}  # type: ignore[index]


def _list_frames(source: TiffPageSeries) -> list[tuple[TiffPage | TiffFrame, int]] | None:
    """Return the directory and plane index of each page, or None if a page is missing."""
    page = source.keyframe
    has_one_tag_set = source.kind in ("shaped", "imagej") or source.is_truncated
    if has_one_tag_set and page.imagedepth == 1 and source.dataoffset == page.dataoffsets[0]:
        return [(page, index) for index in range(source.size // page.size)]
    frames = list(source)
    if any(frame is None for frame in frames):
        return None
    return [(frame, i) for frame in frames if frame is not None for i in range(page.imagedepth)]


def _match_page_axes(page: TiffPage, shape: tuple[int, ...]) -> dict[str, int] | None:
    """Locate the axes of `page` at the end of `shape`, which may have extra axes of length 1."""
    positions, position = {}, len(shape)
    for name, size in zip(page.axes[::-1], page.shape[::-1], strict=True):
        position -= 1
        while position >= 0 and shape[position] == 1 != size:
            position -= 1
        if position < 0 or shape[position] != size:
            return None
        positions[name] = position
    return positions


def _get_calibration(source: TiffPageSeries) -> dict[str, Any]:
    keys = "mpp", "coord_scales", "coord_units"
    return {key: source.attrs[key] for key in keys if key in source.attrs}


def _get_page_layout(page: TiffPage) -> tuple[tuple[int, int, int], bool, np.dtype[Any] | None]:
    """Return the shape (H, W, S), whether the samples are planar, and the dtype."""
    return (page.imagelength, page.imagewidth, page.samplesperpixel), page.shaped[0] > 1, page.dtype


def _interleave_samples(block: Array) -> Array:
    """Return a (depth, H, W, S) view of a (planar S, depth, H, W, interleaved S) block."""
    return np.moveaxis(block[..., 0], 0, -1) if len(block) > 1 else block[0]


def _get_colour_model(page: TiffPage) -> ColourModel:
    """Return the colour model of the samples that tifffile decodes from `page`."""
    photometric = page.photometric
    is_jpeg = page.compression in (COMPRESSION.JPEG, COMPRESSION.OJPEG)
    if photometric == PHOTOMETRIC.YCBCR and is_jpeg and page.shaped[4] == page.samplesperpixel == 3:
        return "rgb"
    if photometric == PHOTOMETRIC.MINISWHITE and "PhotometricInterpretation" not in page.tags:
        # tifffile's default suits a fax. Instruments that omit the tag have zero as black.
        return "inverted" if page.bitspersample == 1 else "grey"
    if photometric == PHOTOMETRIC.MASK:
        return "grey"
    if photometric not in COLOUR_MODELS:
        raise ValueError(
            f"the colour space {getattr(photometric, 'name', photometric)} is not supported"
        )
    return COLOUR_MODELS[photometric]


def convert_colour_map(colour_map: Array) -> Array:
    """Return the (N, 3) palette, with 8 bits unless it uses all 16 that TIFF stores."""
    palette = colour_map.reshape(3, -1).T
    high, low = np.divmod(palette, 256)
    if not high.any():  # some writers store 8-bit values unscaled
        return np.asarray(low, np.uint8)
    if not low.any() or np.array_equal(high, low):
        return np.asarray(high, np.uint8)
    return np.asarray(palette, np.uint16)


def parse_nodata(tag: Tag | None) -> float | None:
    text = tag.value.strip(b"\0 ").replace(b",", b".") if tag else b""
    try:
        return int(text) if text.lstrip(b"-").isdigit() else float(text)
    except ValueError:
        return None
