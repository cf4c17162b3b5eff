"""An identity filter returns the same samples, axes and metadata, as other libraries read them."""

import numpy as np
import tifffile
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms, PngImagePlugin

import maxmorph as mm
from maxmorph.cli import main

HEIGHT, WIDTH = 18, 21
ICC_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
XMP = "<x:xmpmeta>café</x:xmpmeta>".encode()
GEO_KEYS = 1, 1, 0, 2, 1024, 0, 1, 1, 3072, 0, 1, 32633
OPTIONAL_TAGS = [
    [
        (33550, "d", 3, (30, 30, 0)),
        (33922, "d", 6, (0, 0, 0, 5e5, 4e6, 0)),
        (34735, "H", 12, GEO_KEYS),
    ],
    [(42113, "s", 0, "1")],
    [(42112, "s", 0, '<GDALMetadata><Item name="STATISTICS_MEAN">1</Item></GDALMetadata>')],
    [(274, "H", 1, 6)],
    [(700, "B", len(XMP), XMP), (315, "s", 0, "Zoë".encode())],
    [(286, "2I", 1, (7, 3)), (65100, "h", 2, (-1, 2))],
]
# The position and size of the encoded data.
ENCODING_TAGS = {273, 278, 279, 324, 325}


def make_samples(shape, dtype, bit_depth=None):
    rng = np.random.default_rng(0)
    if dtype == "?":
        return rng.random(shape) < 0.5
    if np.dtype(dtype).kind == "f":
        return rng.normal(size=shape).astype(dtype)
    limits = np.iinfo(dtype)
    highest = 2**bit_depth - 1 if bit_depth else limits.max
    return rng.integers(limits.min, highest, shape, dtype, endpoint=True)


@st.composite
def draw_tiff(draw):
    """Return the samples and the options of `tifffile.imwrite`."""

    def choose(*values):
        return draw(st.sampled_from(values))

    kind = choose("generic", "shaped", "imagej", "ome")
    leading_axes = (
        choose("", "Z", "CZ", "TZC") if kind != "imagej" else choose("", "Z", "ZC", "TZC")
    )
    photometric = choose("minisblack", "miniswhite", "rgb", "palette", "separated")
    dtypes = ("u1", "u2", "f4") if kind == "imagej" else ("u1", "u2", "i2", "i4", "f4", "f8", "?")
    dtype = choose(*dtypes) if photometric.startswith("minis") else choose("u1", "u2")
    options = {"kind": kind, "byteorder": choose("<", ">"), "photometric": photometric}
    extra_samples = choose((), (0,), (2,), (1,), (0, 0, 0), (2, 0), (0, 2))
    if kind == "imagej":
        dtype = dtype if photometric.startswith("minis") else "u1"
        options["photometric"] = photometric = photometric.replace("separated", "rgb")
    if kind == "imagej" or photometric == "palette" or dtype == "?":
        extra_samples = ()
    if photometric == "palette":
        options["colormap"] = make_samples((3, np.iinfo(dtype).max + 1), "u2")
    sample_count = {"rgb": 3, "separated": 4}.get(photometric, 1) + len(extra_samples)
    page_axes = "YX" if sample_count == 1 else "YXS" if kind == "imagej" else choose("YXS", "SYX")
    if sample_count > 1:
        options["planarconfig"] = "contig" if page_axes == "YXS" else "separate"
        options["extrasamples"] = extra_samples or None

    compression = choose(None, "zlib", "lzw", "zstd", "packbits")
    options |= {"compression": compression, "bigtiff": kind != "imagej" and draw(st.booleans())}
    if compression in ("zlib", "lzw") and dtype != "?":
        options["predictor"] = draw(st.booleans())
    if compression is None and kind == "generic" and dtype[0] == "u" and photometric != "palette":
        options["bitspersample"] = choose(None, 4 if dtype == "u1" else 12)
    if not options.get("bitspersample"):
        options["tile"] = choose(None, (16, 16))
    if draw(st.booleans()):
        options |= {"resolution": (100 / 3, 50), "resolutionunit": choose(1, 2, 3)}
    options["iccprofile"] = choose(None, ICC_PROFILE)
    groups = [group for group in OPTIONAL_TAGS if draw(st.booleans())]
    options["extratags"] = [(*tag, True) for group in groups for tag in group]
    axes = leading_axes + page_axes
    options["metadata"] = {
        "generic": None,
        "shaped": {"axes": axes, "note": [1, 2]},
        "imagej": {"axes": axes, "unit": "um", "spacing": 2.5, "max": 9, "Info": "größe"},
        "ome": {"axes": axes, "PhysicalSizeX": 0.2, "Name": "cells"},
    }[kind]
    sizes = {"T": 2, "Z": 3, "C": 2, "Y": HEIGHT, "X": WIDTH, "S": sample_count}
    shape = [sizes[axis] for axis in axes]
    return make_samples(shape, dtype, options.get("bitspersample")), options


def read_tiff(path):
    with tifffile.TiffFile(path) as tiff:
        tags = [(x.code, x.value) for x in tiff.pages.first.tags if x.code not in ENCODING_TAGS]
        (series,) = tiff.series
        return {
            "samples": series.asarray(),
            "series": (series.kind, series.axes, series.dtype),
            # ImageJ reads an uncompressed stack from the offset of its first page.
            "is_contiguous": series.kind == "imagej" and series.dataoffset is not None,
            "file": (len(tiff.pages), tiff.byteorder, tiff.is_bigtiff),
            "tags": dict(tags),
        }


@settings(max_examples=120, phases=[Phase.generate])
@given(draw_tiff())
def test_tiff_is_unchanged(tiff):
    samples, options = tiff
    tifffile.imwrite("in.tif", samples, **options)
    command = "morph dilate in.tif --footprint square:1 -o out.tif --overwrite"
    if options["photometric"] == "palette" and samples.ndim > 2:
        command += " --palette indices"  # a stack of photographs becomes RGB
    assert main(command.split()) == 0
    np.testing.assert_equal(read_tiff("out.tif"), read_tiff("in.tif"))

    mm.imwrite("copy.tif", record := mm.imread("in.tif", stored=True))
    expected, copy = read_tiff("in.tif"), read_tiff("copy.tif")
    np.testing.assert_array_equal(record.samples, expected["samples"], strict=True)
    for each in expected, copy:
        each["tags"].pop(42112, None)  # the statistics of a record's samples are unknown
    np.testing.assert_equal(copy, expected)


def read_with_pillow(path):
    with Image.open(path) as image:
        samples = np.array(image)
        return {"samples": samples, "mode": image.mode, "palette": image.getpalette(), **image.info}


@given(
    st.sampled_from(
        [
            *[("png", mode) for mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")],
            *[("bmp", mode) for mode in ("1", "L", "P", "RGB")],
            *[("webp", "RGB"), ("webp", "RGBA"), ("gif", "P")],
        ]
    ),
    st.sampled_from([2, 5, 200]),
    st.sets(st.sampled_from(["dpi", "exif", "text", "icc_profile", "transparency"])),
    st.integers(1, 8),
)
def test_other_lossless_formats_are_unchanged(format_and_mode, colour_count, names, orientation):
    suffix, mode = format_and_mode
    image = Image.fromarray(make_samples((HEIGHT, WIDTH, 4), "u1"))
    if mode == "P":
        image = image.convert("RGB").quantize(colour_count)
    elif mode == "I;16":
        image = Image.fromarray(make_samples((HEIGHT, WIDTH), "u2"))
    exif, chunks = Image.Exif(), PngImagePlugin.PngInfo()
    exif.update({274: orientation, 315: "artist"})
    chunks.add_text("Title", "größe", zip=True)
    chunks.add_itxt("XML:com.adobe.xmp", XMP.decode())
    chunks.add(b"gAMA", (45455).to_bytes(4))
    options = {"dpi": (300, 72), "exif": exif, "icc_profile": ICC_PROFILE}
    options = {name: value for name, value in options.items() if name in names}
    options |= {"pnginfo": chunks, "xmp": XMP, "comment": b"note"} if "text" in names else {}
    options |= {"transparency": 1} if mode in ("P", "L") and "transparency" in names else {}
    image.convert(mode).save(f"in.{suffix}", lossless=True, exact=True, **options)
    command = f"morph erode in.{suffix} --footprint square:1 -o out.{suffix} --overwrite"
    assert main(command.split()) == 0
    np.testing.assert_equal(read_with_pillow(f"out.{suffix}"), read_with_pillow(f"in.{suffix}"))
