"""A filter changes samples and nothing else."""

import json
import struct
import zlib
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps, PngImagePlugin
from scipy import ndimage

import maxmorph as mm
from maxmorph.cli import main

GEO_KEYS = 1, 1, 0, 2, 1024, 0, 1, 1, 3072, 0, 1, 32633
GEO_TAGS = [
    (33550, "d", 3, (30, 30, 0)),
    (33922, "d", 6, (0, 0, 0, 5e5, 4e6, 0)),
    (34735, "H", len(GEO_KEYS), GEO_KEYS),
    (42113, "s", 0, "0"),
]
LABEL_PALETTE = [0, 0, 0, 128, 0, 0, 0, 128, 0, 128, 128, 0]


@pytest.fixture
def image(rng):
    return rng.integers(1, 255, (24, 32), np.uint8)


@pytest.fixture
def labels():
    labels = np.zeros((24, 32), np.uint8)
    labels[8:20, 4:16], labels[8:20, 16:28] = 1, 2
    return labels


@pytest.fixture
def threshold_operator(image):
    mm.WOperator(1, "raw", "tree").fit(image, image > 128).save("op.npz")


def save_indexed(path, indices, palette, **options):
    image = Image.fromarray(indices)
    image.putpalette(palette)
    image.save(path, **options)


def open_image(path):
    with Image.open(path) as image:
        image.load()
        image.getexif()
        return image


def make_camera_exif(orientation=1):
    exif = Image.Exif()
    exif.update({274: orientation, 271: "Maker", 33432: "copyright notice"})
    exif.get_ifd(ExifTags.IFD.Exif).update({40962: 32, 40963: 24, 33434: 0.004, 37500: b"\1" * 9})
    exif.get_ifd(ExifTags.IFD.GPSInfo).update({1: "N", 2: (48.0, 8.0, 30.5)})
    return exif


def test_geotiff_tags_are_kept(assert_command_succeeds, image):
    statistics = '<GDALMetadata><Item name="STATISTICS_MEAN">9</Item><Item name="A">1</Item>'
    tags = [*GEO_TAGS, (42112, "s", 0, statistics + "</GDALMetadata>")]
    tifffile.imwrite("in.tif", image, extratags=tags, metadata=None)
    assert_command_succeeds("morph open in.tif -o out.tif")
    with tifffile.TiffFile("out.tif") as output:
        written = output.pages[0].tags
        assert [written.valueof(tag[0]) for tag in GEO_TAGS] == [tag[3] for tag in GEO_TAGS]
        assert written.valueof(42112) == '<GDALMetadata><Item name="A">1</Item></GDALMetadata>'


def test_no_resolution_tags_are_added(assert_command_succeeds, image):
    page = Image.fromarray(image)
    page.save("in.tif", save_all=True, append_images=[page])
    assert_command_succeeds("morph open in.tif -o out.tif")
    with tifffile.TiffFile("out.tif") as output:
        assert [282 in page.tags for page in output.pages] == [False, False]


def test_ome_axes_and_pixel_size_are_kept(assert_command_succeeds, rng):
    stack = rng.integers(1, 4000, (2, 5, 32, 32), np.uint16)
    metadata = {"axes": "CZYX", "PhysicalSizeX": 0.2, "PhysicalSizeY": 0.2}
    tifffile.imwrite("in.ome.tif", stack, photometric="minisblack", metadata=metadata)
    assert_command_succeeds("apply pepper in.ome.tif -o out.ome.tif")
    with tifffile.TiffFile("out.ome.tif") as output:
        assert (output.series[0].axes, output.series[0].shape) == ("CZYX", stack.shape)
        assert 'PhysicalSizeX="0.2"' in output.ome_metadata


def make_ome_xml(planes):
    """`planes` has the file name and the directory index of each Z plane."""
    tiff_data = "".join(
        f'<TiffData FirstZ="{z}" IFD="{index}" PlaneCount="1">'
        f'<UUID FileName="{name}">urn:uuid:{name}</UUID></TiffData>'
        for z, (name, index) in enumerate(planes)
    )
    return (
        '<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06"><Image ID="Image:0">'
        f'<Pixels DimensionOrder="XYZCT" Type="uint8" SizeX="32" SizeY="24" SizeZ="{len(planes)}" '
        f'SizeC="1" SizeT="1"><Channel ID="Channel:0:0"/>{tiff_data}</Pixels></Image></OME>'
    )


def test_ome_planes_keep_their_order_and_point_to_the_output(assert_command_succeeds, rng):
    pages = rng.integers(0, 255, (3, 24, 32), np.uint8)
    xml = make_ome_xml([("in.tif", 2), ("in.tif", 0), ("in.tif", 1)])
    tifffile.imwrite("in.tif", pages, photometric="minisblack", description=xml, metadata=None)
    assert_command_succeeds("morph dilate in.tif --footprint box:2,1,1 -o a&b.tif")
    expected = ndimage.grey_dilation(pages[[2, 0, 1]], size=(2, 1, 1))
    Path("in.tif").unlink()
    np.testing.assert_array_equal(tifffile.imread("a&b.tif"), expected)
    assert 'FileName="in.tif"' not in tifffile.tiffcomment("a&b.tif")


def test_multi_file_ome_dataset_is_kept_only_under_its_names(capsys, image):
    Path("in").mkdir()
    for name in "a.tif", "b.tif":
        xml = make_ome_xml([("a.tif", 0), ("b.tif", 0)])
        tifffile.imwrite(f"in/{name}", image, description=xml, metadata=None)
    assert main(["morph", "erode", "in", "-o", "out"]) == 0
    np.testing.assert_array_equal(
        tifffile.imread("out/a.tif"), [ndimage.grey_erosion(image, 3)] * 2
    )
    assert main(["morph", "erode", "in/a.tif", "-o", "in/c.tif"]) == 0
    assert tifffile.imread("in/c.tif").shape == image.shape
    assert capsys.readouterr().err.count("OME-XML of a multi-file dataset") == 1


@pytest.mark.parametrize("kind", ["ome", "imagej", "shaped"])
def test_labels_of_a_colour_stack_get_a_consistent_header(
    assert_command_succeeds, threshold_operator, image, kind
):
    stack = np.stack([np.dstack([image] * 3)] * 2)
    tifffile.imwrite("in.tif", stack, kind=kind, metadata={"axes": "ZYXS"}, extratags=GEO_TAGS)
    assert_command_succeeds("apply op.npz in.tif -o out.tif")
    with tifffile.TiffFile("out.tif") as output:
        assert (output.series[0].kind, output.series[0].axes) == (kind, "ZYX")
        np.testing.assert_array_equal(output.asarray(), [(image > 128) * 255] * 2)
        assert 33550 in output.pages[0].tags
        assert 42113 not in output.pages[0].tags  # 0 is a label now


def test_imagej_tables_are_kept_and_the_range_only_for_the_same_quantity(assert_command_succeeds):
    luts = np.zeros((2, 3, 256), np.uint8)
    luts[0, 1] = luts[1, 0] = np.arange(256)
    metadata = {"axes": "CYX", "LUTs": list(luts), "Labels": ["a", "b"], "Info": "note"}
    metadata |= {"Ranges": (400.0, 600.0, 400.0, 700.0), "min": 400, "max": 600}
    tifffile.imwrite("in.tif", np.full((2, 32, 32), 500, "u2"), kind="imagej", metadata=metadata)
    assert_command_succeeds("apply pepper in.tif -o same.tif")
    assert_command_succeeds("morph gradient in.tif -o gradient.tif")
    with tifffile.TiffFile("in.tif") as source:
        expected = source.imagej_metadata
    for name, removed in ("same.tif", ()), ("gradient.tif", ("Ranges", "min", "max")):
        with tifffile.TiffFile(name) as output:
            remaining = {key: value for key, value in expected.items() if key not in removed}
            np.testing.assert_equal(output.imagej_metadata, remaining)


def test_imagej_scale_in_centimetres_is_kept(assert_command_succeeds, image):
    options = {"resolution": (100, 100), "resolutionunit": "centimeter", "metadata": None}
    tifffile.imwrite("in.tif", image, description="ImageJ=1.54f\nunit=cm\n", **options)
    assert_command_succeeds("morph close in.tif -o out.tif")
    with tifffile.TiffFile("out.tif") as output:
        assert (output.pages[0].resolution, output.pages[0].resolutionunit) == ((100, 100), 3)


@pytest.mark.parametrize("kind", ["imagej", "shaped"])
def test_stack_with_one_directory_keeps_every_page(assert_command_succeeds, rng, kind):
    stack = rng.integers(0, 4000, (5, 24, 32), np.uint16)
    tifffile.imwrite("in.tif", stack, kind=kind, truncate=True)
    assert_command_succeeds("morph dilate in.tif -o out.tif")
    expected = ndimage.grey_dilation(stack, (1, 3, 3))
    np.testing.assert_array_equal(tifffile.imread("out.tif"), expected)


@pytest.mark.parametrize("axes", ["YXC", "YZX"])
def test_named_axes_decide_which_planes_are_filtered(assert_command_succeeds, rng, axes):
    samples = rng.integers(0, 255, (7, 6, 5), np.uint8)
    tifffile.imwrite("in.tif", samples, metadata={"axes": axes})
    assert_command_succeeds("morph dilate in.tif -o out.tif")
    with tifffile.TiffFile("out.tif") as output:
        expected = ndimage.grey_dilation(samples, [3 if axis in "YX" else 1 for axis in axes])
        np.testing.assert_array_equal(output.asarray(), expected)
        assert output.series[0].axes == axes


def test_volumetric_page_keeps_its_z_axis(assert_command_succeeds, rng):
    stack = rng.integers(0, 255, (5, 16, 16), np.uint8)
    tifffile.imwrite("in.tif", stack, volumetric=True, metadata={"axes": "ZYX", "note": 1})
    assert_command_succeeds("morph erode in.tif -o out.tif")
    with tifffile.TiffFile("out.tif") as output:
        np.testing.assert_array_equal(output.asarray(), ndimage.grey_erosion(stack, (1, 3, 3)))
        assert (output.series[0].axes, output.shaped_metadata[0]["note"]) == ("ZYX", 1)


def test_description_of_other_pages_is_removed(capsys, image):
    tifffile.imwrite("in.tif", image, description=json.dumps({"shape": [7, 5]}), metadata=None)
    assert main(["morph", "open", "in.tif", "-o", "out.tif"]) == 0
    assert "does not match the pages" in capsys.readouterr().err
    assert b"shape" not in Path("out.tif").read_bytes()


@pytest.mark.parametrize("photometric", ["miniswhite", "minisblack"])
def test_group_4_is_kept_and_dilation_grows_what_is_bright(
    assert_command_succeeds, rng, photometric
):
    page = Image.fromarray(is_white := rng.random((40, 37)) < 0.1)
    tiffinfo = {262: 0} if photometric == "miniswhite" else {}
    page.save(
        "in.tif", compression="group4", save_all=True, append_images=[page], tiffinfo=tiffinfo
    )
    assert_command_succeeds("morph dilate in.tif -o out.tif")
    with tifffile.TiffFile("out.tif") as output:
        found = [(page.compression, page.photometric.name.lower()) for page in output.pages]
        assert found == [(4, photometric)] * 2
    np.testing.assert_array_equal(open_image("out.tif"), ndimage.maximum_filter(is_white, 3))


@pytest.mark.parametrize("source", ["jpg", "tif"])
@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "avif", "jxl", "jp2"])
def test_exif_and_xmp_are_kept_with_a_consistent_orientation(image, source, suffix):
    colour = np.dstack([ndimage.uniform_filter(image, 9)] * 3)
    xmp = b'<x:xmpmeta tiff:Orientation="6"/>'
    Image.fromarray(colour).save("camera.jpg", exif=make_camera_exif(6), xmp=xmp, quality=100)
    mm.imwrite(f"in.{source}", mm.imread("camera.jpg", stored=True))
    assert main(f"morph dilate in.{source} --footprint box:1,3 -o out.{suffix}".split()) == 0
    if suffix in ("jxl", "jp2"):  # Pillow has no access to their metadata
        mm.imwrite("out.png", mm.imread(f"out.{suffix}", stored=True))
        suffix = "png"
    with Image.open(f"out.{suffix}") as output:
        exif = output.getexif()
        assert (exif[33432], exif.get_ifd(ExifTags.IFD.GPSInfo)[2]) == (
            "copyright notice",
            (48, 8, 30.5),
        )
        details = exif.get_ifd(ExifTags.IFD.Exif)
        assert (details[40962], details[40963], details[37500]) == (*output.size, b"\1" * 9)
        assert output.info["xmp"] == xmp.replace(b"6", b"%d" % exif.get(274, 1))
        expected = ndimage.grey_dilation(mm.imread(f"in.{source}"), (1, 3, 1))
        np.testing.assert_allclose(ImageOps.exif_transpose(output), expected.astype(int), atol=4)


def test_exif_thumbnail_of_the_unfiltered_image_is_removed(assert_command_succeeds, image):
    thumbnail = b"\xff\xd8 thumbnail"
    first = struct.pack("<HHHI4sI", 1, 315, 2, 3, b"me", 26)
    second = struct.pack("<HHHIIHHIII", 2, 513, 4, 1, 56, 514, 4, 1, len(thumbnail), 0)
    Image.fromarray(image).save(
        "in.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0" + first + second + thumbnail
    )
    assert_command_succeeds("morph open in.jpg -o out.jpg")
    assert open_image("out.jpg").getexif()[315] == "me"
    assert thumbnail not in Path("out.jpg").read_bytes()


def test_lost_metadata_is_named_once(capsys, image):
    Path("in").mkdir()
    for name in "abc":
        tifffile.imwrite(f"in/{name}.tif", image, extratags=GEO_TAGS)
    assert main(["morph", "open", "in", "-o", "out", "--format", "png"]) == 0
    (line,) = capsys.readouterr().err.splitlines()
    assert "out/a.png: not written to PNG: GeoTIFF georeferencing, nodata value" in line


@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_imagej_display_table_does_not_change_samples(image, suffix):
    ramp = np.arange(256, dtype=np.uint16) * 256
    colour_map = np.stack([ramp, ramp[::-1], ramp // 2])
    tifffile.imwrite("in.tif", image, kind="imagej", photometric="palette", colormap=colour_map)
    assert main(["morph", "dilate", "in.tif", "-o", f"out.{suffix}"]) == 0
    output = open_image(f"out.{suffix}")
    np.testing.assert_array_equal(output, ndimage.grey_dilation(image, size=3))
    assert output.getpalette() == (colour_map.T >> 8).ravel().tolist()


@pytest.mark.parametrize("suffix", ["png", "gif", "bmp", "tif"])
def test_palette_labels_gain_no_class(assert_command_succeeds, labels, suffix):
    save_indexed(f"in.{suffix}", labels, LABEL_PALETTE, optimize=False)
    assert_command_succeeds(f"morph dilate in.{suffix} -o out.{suffix}")
    output = open_image(f"out.{suffix}")
    np.testing.assert_array_equal(output, ndimage.grey_dilation(labels, 3))
    assert output.getpalette()[:12] == LABEL_PALETTE


def test_network_keeps_the_palette_of_labels(assert_command_succeeds, save_mean_filter, labels):
    save_indexed("in.png", labels, LABEL_PALETTE)
    save_mean_filter("blur.npz", 3)
    assert_command_succeeds("apply blur.npz in.png -o out.png")
    output = open_image("out.png")
    assert (output.mode, np.unique(output).tolist()) == ("P", [0, 1, 2])
    assert 0 < np.count_nonzero(np.array(output) != labels) < 10


def test_palette_option_overrides_the_choice(assert_command_succeeds, labels, image, rng):
    save_indexed("labels.png", labels, LABEL_PALETTE)
    save_indexed("photo.png", image, rng.integers(0, 256, 768).tolist())
    for name, option in ("photo", "auto"), ("labels", "colours"):
        assert_command_succeeds(f"morph dilate {name}.png --palette {option} -o {option}.png")
        expected = ndimage.grey_dilation(mm.imread(f"{name}.png"), (3, 3, 1))
        np.testing.assert_array_equal(open_image(f"{option}.png"), expected)
    assert_command_succeeds("morph dilate photo.png --palette indices -o indices.png")
    np.testing.assert_array_equal(open_image("indices.png"), ndimage.grey_dilation(image, 3))


def test_bilevel_palette_is_filtered_as_displayed(assert_command_succeeds, labels):
    save_indexed("in.png", labels // 2, [255, 255, 255, 0, 0, 0])
    assert_command_succeeds("morph erode in.png -o out.png")
    np.testing.assert_array_equal(open_image("out.png"), ndimage.grey_dilation(labels // 2, 3))


def test_boolean_tiff_is_not_inverted(assert_command_succeeds, image, rng):
    mask = rng.random(image.shape) < 0.05
    mm.imwrite("in.png", image)
    tifffile.imwrite("mask.tif", mask)  # stored with zero as white
    assert_command_succeeds("apply pepper in.png --missing mask.tif -o out.png")
    np.testing.assert_array_equal(mm.imread("out.png")[~mask], image[~mask])
    assert_command_succeeds("morph dilate mask.tif -o dilated.tif")
    np.testing.assert_array_equal(tifffile.imread("dilated.tif"), ndimage.maximum_filter(mask, 3))

    tifffile.imwrite("target.tif", image > 128)
    assert_command_succeeds(
        "learn in.png target.tif --features raw --window 1 --learner tree -o op.npz"
    )
    np.testing.assert_array_equal(mm.load("op.npz")(image) != 0, image > 128)


@pytest.mark.parametrize("band_count", [2, 4, 7])
def test_every_band_is_filtered(assert_command_succeeds, rng, band_count):
    bands = rng.integers(100, 4000, (24, 32, band_count), np.uint16)
    tifffile.imwrite(
        "in.tif", bands, photometric="minisblack", planarconfig="contig", metadata=None
    )
    np.testing.assert_array_equal(mm.imread("in.tif"), bands)
    assert_command_succeeds("morph dilate in.tif -o out.tif")
    np.testing.assert_array_equal(
        tifffile.imread("out.tif"), ndimage.grey_dilation(bands, (3, 3, 1))
    )
    mm.FilterNet(window=3, units=9, bias=False).save("net.npz")
    assert_command_succeeds("apply net.npz in.tif -o net.tif")
    expected = mm.load("net.npz")(bands, channel_axis=-1)
    np.testing.assert_allclose(tifffile.imread("net.tif"), expected.astype(int), atol=1)
    assert_command_succeeds("train in.tif --degrade pepper:0.5 --window 3 --steps 1 -o bands.npz")


@pytest.mark.parametrize("depth", [3, 4])
def test_stack_that_tifffile_stores_as_rgb_keeps_its_shape(assert_command_succeeds, rng, depth):
    stack = rng.integers(0, 255, (depth, 24, 32), np.uint8)
    with pytest.warns(DeprecationWarning, match="stored as RGB"):
        tifffile.imwrite("in.tif", stack)
    for footprint, size in ("square:3", (1, 3, 3)), ("box:3,3,3", 3):
        assert_command_succeeds(
            f"morph erode in.tif --footprint {footprint} -o out.tif --overwrite"
        )
        np.testing.assert_array_equal(tifffile.imread("out.tif"), ndimage.grey_erosion(stack, size))


def test_four_channel_tiff_from_opencv(assert_command_succeeds, rng):
    samples = rng.integers(0, 255, (24, 32, 4), np.uint8)
    cv2.imwrite("in.tif", samples)
    np.testing.assert_array_equal(mm.imread("in.tif"), samples[..., [2, 1, 0, 3]])
    for suffix in "tif", "png":
        assert_command_succeeds(f"morph open in.tif --footprint square:1 -o out.{suffix}")
        np.testing.assert_array_equal(mm.imread(f"out.{suffix}"), mm.imread("in.tif"))


def test_png_with_large_text_or_a_wrong_ancillary_checksum(capsys, image):
    chunks = PngImagePlugin.PngInfo()
    chunks.add_itxt("XML:com.adobe.xmp", "x" * 1_100_000, zip=True)
    chunks.add_text("Title", "corrupt")
    chunks.add_text("Comment", "y" * 2_000_000, zip=True)
    Image.fromarray(image).save("in.png", pnginfo=chunks)
    Path("in.png").write_bytes(Path("in.png").read_bytes().replace(b"corrupt", b"CORRUPT"))
    np.testing.assert_array_equal(mm.imread("in.png"), image)
    assert main(["morph", "open", "in.png", "-o", "out.png"]) == 0
    assert "wrong checksum" in capsys.readouterr().err
    metadata = mm.imread("out.png", stored=True).metadata
    assert metadata.xmp == b"x" * 1_100_000
    assert zlib.decompress(metadata.blocks[-1].data[9:]) == b"y" * 2_000_000


@pytest.mark.parametrize(
    "block", [b"", b"garbage here", b"II*\0\xff\xff\xff\x7f", b"MM\0*\0\0\0\x08\xff\xff\1"]
)
def test_jpeg_with_malformed_exif(image, block):
    Image.fromarray(image).save("clean.jpg")
    Image.fromarray(image).save("in.jpg", exif=b"Exif\0\0" + block)
    np.testing.assert_array_equal(mm.imread("in.jpg"), mm.imread("clean.jpg"))
    assert main(["morph", "open", "in.jpg", "-o", "out.jpg"]) == 0


def test_other_suffixes_are_processed(assert_command_succeeds, image):
    Path("in").mkdir()
    for name in "a.jfif", "b.jpe":
        Image.fromarray(image).save(f"in/{name}", "JPEG")
    for name in "c.btf", "d.lsm":
        tifffile.imwrite(f"in/{name}", image, bigtiff=name == "c.btf")
    for name, codec in {"e.jp2": "jpeg2k", "f.jxl": "jpegxl", "g.avif": "avif"}.items():
        Path("in", name).write_bytes(getattr(imagecodecs, f"{codec}_encode")(image))
    assert_command_succeeds("morph dilate in -o out")
    outputs = sorted(Path("out").iterdir())
    assert [x.name for x in outputs] == [
        "a.jfif",
        "b.jpe",
        "c.btf",
        "d.tif",
        "e.jp2",
        "f.jxl",
        "g.avif",
    ]
    for path in outputs[2:]:
        np.testing.assert_array_equal(mm.imread(path), ndimage.grey_dilation(image, 3))


def test_avif_rotation_is_applied(image):
    Image.fromarray(image).save("in.avif", exif=make_camera_exif(6), quality=100, speed=10)
    np.testing.assert_allclose(mm.imread("in.avif"), np.rot90(image, -1).astype(int), atol=3)


def test_operator_learns_from_bands_and_writes_probabilities(assert_command_succeeds, rng):
    bands = rng.integers(1, 255, (24, 32, 5), np.uint8)
    options = {"photometric": "minisblack", "planarconfig": "contig", "extratags": GEO_TAGS}
    tifffile.imwrite("in.tif", bands, **options)
    mm.imwrite("target.png", bands[..., 4] // 100)
    assert_command_succeeds(
        "learn in.tif target.png --features raw --window 1 --learner tree -o op.npz"
    )
    assert main(["eval", "op.npz", "in.tif", "target.png"]) == 0
    assert main(["apply", "op.npz", "in.tif", "--probabilities", "-o", "out/"]) == 0
    with tifffile.TiffFile("out/in.tif") as output:
        probabilities, page = output.asarray(), output.pages[0]
        assert (page.photometric, page.extrasamples, 33550 in page.tags) == (1, (0, 0), True)
    expected = mm.load("op.npz").predict_proba(bands, channel_axis=-1)
    np.testing.assert_array_equal(probabilities, expected, strict=True)
    np.testing.assert_array_equal(probabilities.argmax(axis=2), bands[..., 4] // 100)


def test_network_with_three_input_channels(assert_command_succeeds, assert_command_fails, rng):
    net = mm.FilterNet(window=3, units=9, channels=4, input_channels=3, bias=False)
    net.save("net.npz")
    rgba = rng.integers(0, 255, (24, 32, 4), np.uint8)
    mm.imwrite("in.png", rgba)
    assert_command_succeeds("apply net.npz in.png -o out.png")
    expected = np.dstack([net(rgba[..., :3]), rgba[..., 3]])
    np.testing.assert_array_equal(mm.imread("out.png"), expected)
    mm.imwrite("grey.png", rgba[..., 0])
    assert_command_fails("apply net.npz grey.png -o x.png", "grey.png: .*3.*1|grey.png: .*1.*3")


@pytest.mark.parametrize(
    ("pixels_per_centimetre", "expected_suffixes"),
    [(118.11, "png jpg bmp"), (1e5, "png bmp"), (1e8, ""), (0.5, "png bmp"), (1 / 3000, "")],
)
@pytest.mark.parametrize("suffix", ["png", "jpg", "bmp"])
def test_resolution_is_kept_or_named(
    capsys, image, pixels_per_centimetre, expected_suffixes, suffix
):
    resolution = (pixels_per_centimetre,) * 2
    tifffile.imwrite("in.tif", image, resolution=resolution, resolutionunit="centimeter")
    assert main(["morph", "open", "in.tif", "-o", f"out.{suffix}"]) == 0
    written = mm.imread(f"out.{suffix}", stored=True).metadata.get_resolution("centimetre")
    is_kept = suffix in expected_suffixes
    assert written == (pytest.approx(resolution, 1e-3) if is_kept else None)
    assert ("resolution" in capsys.readouterr().err) != is_kept


def test_palette_that_the_format_lacks_is_named(capsys, labels):
    save_indexed("in.png", labels, LABEL_PALETTE)
    assert main(["morph", "open", "in.png", "-o", "out.webp"]) == 0
    assert "not written to WebP: palette" in capsys.readouterr().err


@pytest.mark.parametrize("suffix", ["png", "gif", "bmp"])
def test_mask_with_an_inverting_lut_is_not_inverted(
    assert_command_succeeds, threshold_operator, image, labels, suffix
):
    mask = (labels > 0) * np.uint8(255)
    palette = np.arange(255, -1, -1).repeat(3).tolist()
    save_indexed(f"mask.{suffix}", mask, palette, optimize=False)
    mm.imwrite("in.png", image)
    assert_command_succeeds(f"apply op.npz in.png --masks mask.{suffix} -o out.png")
    mm.imwrite("plain.png", mask)
    assert_command_succeeds("apply op.npz in.png --masks plain.png -o expected.png")
    np.testing.assert_array_equal(mm.imread("out.png"), mm.imread("expected.png"))
    assert len(np.unique(mm.imread("out.png"))) == 2


@pytest.mark.parametrize("suffix", ["jpg", "tif"])
def test_photoshop_thumbnail_is_removed_and_other_resources_are_kept(
    assert_command_succeeds, image, suffix
):
    first = b"8BIM\x04\x04\x02ab\0" + (7).to_bytes(4) + b"caption\0"
    thumbnail = b"8BIM\x04\x0c\0\0" + (7).to_bytes(4) + b"preview\0"
    last = b"8BIM\x04\x0b\x01a" + (4).to_bytes(4) + b"link"
    resources = first + thumbnail + last
    if suffix == "tif":
        tifffile.imwrite("in.tif", image, extratags=[(34377, 7, len(resources), resources)])
    else:
        data = b"Photoshop 3.0\0" + resources
        Image.fromarray(image).save(
            "in.jpg", extra=b"\xff\xed" + (len(data) + 2).to_bytes(2) + data
        )
    assert_command_succeeds(f"morph dilate in.{suffix} -o out.{suffix}")
    content = Path(f"out.{suffix}").read_bytes()
    assert first + last in content
    assert b"preview" not in content


def test_codestream_with_four_components_keeps_its_format(assert_command_succeeds, rng):
    samples = rng.integers(0, 255, (24, 32, 4), np.uint8)
    Image.fromarray(samples).save("in.j2k")
    assert_command_succeeds("morph dilate in.j2k -o out.j2k")
    np.testing.assert_array_equal(mm.imread("out.j2k"), ndimage.grey_dilation(samples, (3, 3, 1)))


def test_seeded_noise_differs_between_bands(assert_command_succeeds):
    mm.imwrite("in.tif", np.full((24, 32, 5), 128, np.uint8), channel_axis=-1)
    assert_command_succeeds("degrade in.tif --degrade gaussian:0.1 --seed 0 -o out.tif")
    correlations = np.corrcoef(mm.imread("out.tif").reshape(-1, 5).T)
    assert np.abs(correlations - np.eye(5)).max() < 0.2


def test_eval_writes_a_picture_for_each_band(save_mean_filter, rng):
    for name in "in.tif", "target.tif":
        mm.imwrite(name, rng.integers(0, 255, (24, 32, 2), np.uint8), channel_axis=-1)
    save_mean_filter("net.npz", 3)
    assert main(["eval", "net.npz", "in.tif", "target.tif", "--pictures", "pictures"]) == 0
    assert {path.name for path in Path("pictures").iterdir()} == {"in.png", "in-2.png"}
