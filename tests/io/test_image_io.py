"""Image files: every file is made here, mostly by a library other than the one that reads it."""

import os
import struct
import subprocess
import sys
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms, ImageOps
from PIL.PngImagePlugin import putchunk

from maxmorph._io import FORMATS, imread, imwrite


def make_noise(shape, dtype=np.uint8):
    values = np.random.default_rng(0).random(shape)
    if np.dtype(dtype).kind != "f":
        values *= np.iinfo(dtype).max
    return values.astype(dtype)


def assert_identical(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def copy_image(source, destination):
    imwrite(destination, imread(source, stored=True))


GREY, RGB, RGBA = (6, 7), (6, 7, 3), (6, 7, 4)


@pytest.mark.parametrize(
    ("suffix", "dtype", "shape"),
    [
        *[(".PNG", dtype, shape) for dtype in ("u1", "u2") for shape in (GREY, RGB, RGBA)],
        *[(".Tif", dtype, RGBA) for dtype in ("u1", "u2", "i2", "u4", "f2", "f4", "f8")],
        *[(".tiff", "u2", shape) for shape in (GREY, RGB, (3, *GREY), (2, *RGB), (1, 1), (5, 3))],
        (".png", "u1", (1, 1)),
        (".png", "u1", (5, 3)),
        (".webp", "u1", RGB),
        (".webp", "u1", RGBA),
        (".bmp", "u1", GREY),
        (".bmp", "u1", RGB),
        (".gif", "u1", GREY),
        (".pgm", "u1", GREY),
        (".pgm", "u2", GREY),
        (".ppm", "u1", RGB),
        (".btf", "f4", GREY),
        *[(suffix, "u1", shape) for suffix in (".jp2", ".jxl", ".avif") for shape in (GREY, RGBA)],
        *[(suffix, "u2", RGB) for suffix in (".jp2", ".j2k", ".jxl")],
    ],
)
def test_lossless_round_trip(tmp_path, suffix, dtype, shape):
    image = make_noise(shape, dtype)
    path = tmp_path / f"café 1{suffix}"
    imwrite(path, image)
    result = imread(path)
    assert_identical(result, image)
    assert result.flags.writeable


def test_jpeg_round_trip_is_close(tmp_path):
    image = make_noise(RGB)
    imwrite(tmp_path / "a.jpg", image)
    assert np.abs(imread(tmp_path / "a.jpg") - image.astype(int)).mean() < 5


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pgm"])
def test_any_strides_and_byte_order_are_written(tmp_path, suffix):
    image = make_noise(GREY, np.uint16)
    imwrite(tmp_path / f"a{suffix}", image.astype(">u2").T[::-1])
    assert_identical(imread(tmp_path / f"a{suffix}"), image.T[::-1])


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pbm"])
def test_booleans_are_written_as_black_and_white(tmp_path, suffix):
    mask = make_noise(GREY) > 127
    imwrite(tmp_path / f"a{suffix}", mask)
    assert_identical(imread(tmp_path / f"a{suffix}"), mask * np.uint8(255))


@pytest.mark.parametrize(
    ("name", "mode", "expected_mode", "options"),
    [
        ("a.png", "1", "L", {}),
        ("a.png", "P", "RGB", {}),
        ("a.png", "P", "RGBA", {"transparency": 0}),
        ("a.png", "LA", "RGBA", {}),
        ("a.tif", "1", "L", {"compression": "group4"}),
        ("a.tif", "P", "RGB", {}),
        ("a.tif", "LA", "RGBA", {}),
        ("a.tif", "RGB", "RGB", {"compression": "tiff_lzw"}),
        ("a.tif", "CMYK", "RGB", {}),
        ("a.jpg", "CMYK", "RGB", {}),
        ("a.gif", "P", "RGBA", {"transparency": 0, "optimize": False}),
        ("a.bmp", "P", "RGB", {}),
        ("a.bmp", "1", "L", {}),
    ],
)
def test_pixels_match_pillow(tmp_path, name, mode, expected_mode, options):
    path = tmp_path / name
    Image.fromarray(make_noise(RGBA if mode == "LA" else RGB)).convert(mode).save(path, **options)
    with Image.open(path) as image:
        assert_identical(imread(path), np.array(image.convert(expected_mode)))


@pytest.mark.parametrize(
    ("stored", "options", "expected"),
    [
        (np.uint8([[0, 55]]), {"photometric": "miniswhite"}, np.uint8([[255, 200]])),
        (np.uint16([[0, 535]]), {"photometric": "miniswhite"}, np.uint16([[65535, 65000]])),
        (np.bool_([[0, 1]]), {"photometric": "miniswhite"}, np.uint8([[255, 0]])),
        (np.float32([[0, 0.75]]), {"photometric": "miniswhite"}, np.float32([[1, 0.25]])),
        (np.uint8([[1, 15]]), {"bitspersample": 4}, np.uint8([[17, 255]])),
        (np.uint16([[1, 4095]]), {"bitspersample": 12}, np.uint16([[16, 65535]])),
        (np.uint16([[1, 300]]), {"byteorder": ">"}, np.uint16([[1, 300]])),
        (
            np.uint16([[[1, 2]], [[3, 4]], [[5, 600]]]),
            {"photometric": "rgb", "planarconfig": "separate"},
            np.uint16([[[1, 3, 5], [2, 4, 600]]]),
        ),
        (
            np.uint16([[[0, 65535, 535, 0], [0, 0, 0, 65535]]]),
            {"photometric": "separated"},
            np.uint16([[[65535, 0, 65000], [0, 0, 0]]]),
        ),
        (
            np.uint8([[[51, 10, 0, 51], [0, 0, 0, 0]]]),
            {"photometric": "rgb", "extrasamples": ["assocalpha"]},
            np.uint8([[[255, 50, 0, 51], [0, 0, 0, 0]]]),
        ),
        (
            np.uint8([[0, 255]]),
            {"colormap": np.arange(768, dtype=np.uint16).reshape(3, 256)},
            np.uint16([[[0, 256, 512], [255, 511, 767]]]),
        ),
        (
            np.full((16, 16, 3), (200, 100, 50), np.uint8),
            {"photometric": "rgb", "compression": "jpeg", "compressionargs": {"level": 100}},
            np.full((16, 16, 3), (200, 100, 50), np.uint8),
        ),
    ],
)
def test_tiff_samples_are_interpreted(tmp_path, stored, options, expected):
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    assert_identical(imread(tmp_path / "a.tif"), expected)


def test_tiff_without_a_photometric_tag_has_zero_as_black(tmp_path):
    path, image = tmp_path / "a.tif", make_noise(GREY, np.float32)
    tifffile.imwrite(path, image, byteorder="<")
    photometric, thresholding = (struct.pack("<HHI", tag, 3, 1) for tag in (262, 263))
    path.write_bytes(path.read_bytes().replace(photometric, thresholding))
    assert_identical(imread(path), image)


def make_black_only_profile():
    """A CMYK profile in which only the black ink shows, and half of it gives L* = 50."""
    identity, ramp = struct.pack(">9i", *(65536 * np.eye(3, dtype=int).ravel())), bytes(range(256))
    table = b"mft1" + bytes(4) + bytes([4, 3, 2, 0]) + identity
    table += ramp * 4 + bytes([255, 128, 128, 0, 128, 128]) * 2**3 + ramp * 3
    header = struct.pack(">I4xI", 144 + len(table), 0x02100000) + b"prtrCMYKLab "
    header = (header + bytes(12) + b"acsp").ljust(128, b"\0")
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


@pytest.mark.parametrize("name", ["a.jpg", "a.tif"])
def test_cmyk_is_converted_with_its_profile(tmp_path, name):
    inks = Image.new("CMYK", (8, 8), (255, 0, 0, 128))
    inks.save(tmp_path / name, icc_profile=make_black_only_profile())
    np.testing.assert_allclose(imread(tmp_path / name), np.full((8, 8, 3), 119), atol=2)
    with pytest.warns(UserWarning, match="not written: CMYK"):
        copy_image(tmp_path / name, tmp_path / "b.png")
    assert imread(tmp_path / "b.png", stored=True).metadata.icc_profile is None


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
def test_orientation_is_applied(tmp_path, suffix, orientation):
    path, exif = tmp_path / f"a{suffix}", Image.Exif()
    exif[274] = orientation
    Image.fromarray(make_noise(RGB)).save(path, exif=exif)
    with Image.open(path) as image:
        assert_identical(imread(path), np.array(ImageOps.exif_transpose(image)))


def test_alpha_and_resolution_are_rotated_with_the_pixels(tmp_path):
    image = make_noise(RGBA)
    tifffile.imwrite(tmp_path / "a.tif", image, resolution=(100, 200), extratags=[(274, "H", 1, 6)])
    copy_image(tmp_path / "a.tif", tmp_path / "b.png")
    with Image.open(tmp_path / "b.png") as result:
        assert_identical(np.array(result), np.rot90(image, -1))
        assert result.info["dpi"] == pytest.approx((200, 100), 1e-4)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".jpg"])
def test_resolution_and_profile_are_preserved(tmp_path, suffix):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    source, copy = tmp_path / f"a{suffix}", tmp_path / f"b{suffix}"
    Image.fromarray(make_noise(RGB)).save(source, dpi=(300, 600), icc_profile=profile)
    copy_image(source, copy)
    with Image.open(copy) as image:
        assert [float(value) for value in image.info["dpi"]] == pytest.approx([300, 600], 1e-4)
        assert image.info["icc_profile"] == profile


@pytest.mark.parametrize(
    ("suffix", "expected_channels"),
    [(".png", [0, 0, 0, 1]), *((x, [0, 1]) for x in (".tif", ".jp2", ".j2k", ".jxl"))],
)
def test_two_channels_are_bands_if_the_format_has_bands(tmp_path, suffix, expected_channels):
    image = make_noise((6, 7, 2), np.uint16)
    imwrite(tmp_path / f"a{suffix}", image, channel_axis=-1)
    assert_identical(imread(tmp_path / f"a{suffix}", stored=True).samples, image)
    assert_identical(imread(tmp_path / f"a{suffix}"), image[..., expected_channels])


def test_boolean_array_with_a_trailing_channel_axis_is_read_as_uint8(tmp_path):
    mask = make_noise((6, 7, 5)) > 127
    tifffile.imwrite(tmp_path / "a.tif", mask, metadata={"axes": "YXC"})
    assert_identical(imread(tmp_path / "a.tif"), mask * np.uint8(255))


def test_stack_of_width_three_is_not_colour(tmp_path):
    stack = make_noise((5, 6, 3))
    imwrite(tmp_path / "a.tif", stack, channel_axis=None)
    assert imread(tmp_path / "a.tif", stored=True).axes == "IYX"
    assert_identical(tifffile.imread(tmp_path / "a.tif"), stack)


@pytest.mark.parametrize(
    "options",
    [{}, {"imagej": True}, {"imagej": True, "truncate": True}, {"ome": True}, {"volumetric": True}],
)
def test_every_kind_of_stack_gives_every_page(tmp_path, options):
    stack = make_noise((5, 16, 32), np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", stack, **options)
    assert_identical(imread(tmp_path / "a.tif"), stack)


def test_thumbnail_is_not_a_page(tmp_path):
    image = make_noise(GREY)
    with tifffile.TiffWriter(tmp_path / "a.tif") as tiff:
        tiff.write(image)
        tiff.write(image[::2, ::2], subfiletype=1)
    assert_identical(imread(tmp_path / "a.tif"), image)


def test_pages_that_differ_are_read_one_at_a_time(tmp_path):
    path = tmp_path / "a.tif"
    for shape in GREY, RGB:
        tifffile.imwrite(path, make_noise(shape), append=True, metadata=None)
    assert_identical(imread(path, page=1), make_noise(RGB))
    with pytest.raises(ValueError, match=r"a\.tif: its 2 pages differ.*page="):
        imread(path)
    with pytest.raises(ValueError, match="page must be below 2"):
        imread(path, page=2)


def test_frames_of_a_gif_are_pages(tmp_path):
    first, second = (Image.new("RGB", (7, 6), colour) for colour in ("red", "blue"))
    first.save(tmp_path / "a.gif", save_all=True, append_images=[second])
    assert_identical(imread(tmp_path / "a.gif"), np.stack([first, second]))


@pytest.mark.parametrize(
    ("name", "image", "cause"),
    [
        ("a.jpg", make_noise(GREY, np.uint16), "JPEG cannot hold uint16"),
        ("a.ppm", make_noise(RGB, np.uint16), "PPM cannot hold uint16"),
        ("a.png", make_noise(GREY, np.float32), "PNG cannot hold float32"),
        ("a.png", make_noise(GREY, np.int16), "PNG cannot hold int16"),
        ("a.png", make_noise((2, *GREY)), "PNG cannot hold 2 pages"),
        ("a.jpg", make_noise(RGBA), "JPEG cannot hold alpha"),
        ("a.bmp", make_noise(RGBA), "BMP cannot hold alpha"),
        ("a.gif", make_noise(RGB), "GIF cannot hold full colour"),
        ("a.pgm", make_noise(RGB), "PGM cannot hold full colour"),
        ("a.pbm", make_noise(GREY), "only black"),
        ("a.webp", make_noise((1, 20_000)), "cannot be written as WebP"),
        ("a.tif", make_noise(5), "must have shape"),
        ("a.tif", make_noise((2, 2, *GREY)), "must have shape"),
        ("a.tif", make_noise((0, 5)), "not be empty"),
        ("a.tif", np.ones(GREY, complex), "integers or floats"),
        ("a.lsm", make_noise(GREY), "read-only"),
        ("a.avif", make_noise(GREY, np.uint16), "10- or 12-bit AVIF"),
        ("a.xyz", make_noise(GREY), "must end in .png"),
    ],
)
def test_unsupported_array_is_refused_and_the_previous_file_is_kept(tmp_path, name, image, cause):
    path = tmp_path / name
    path.write_bytes(b"earlier")
    with pytest.raises(ValueError, match=f"{name}: .*{cause}"):
        imwrite(path, image)
    assert path.read_bytes() == b"earlier"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("suffix", [suffix for suffix in FORMATS if FORMATS[suffix].writer])
def test_empty_invalid_and_truncated_files_are_refused_by_name(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    imwrite(path, make_noise((40, 40)) > 127)
    complete = path.read_bytes()
    for content in (b"", b"no image in here", complete[: len(complete) * 2 // 3]):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"a{suffix}: cannot be read as"):
            imread(path)


def test_png_with_a_changed_byte_is_refused(tmp_path):
    content = bytearray(imagecodecs.png_encode(make_noise((40, 40))))
    content[len(content) // 2] ^= 1
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(ValueError, match="cannot be read as PNG"):
        imread(tmp_path / "a.png")


@pytest.mark.parametrize(
    "options", [{}, {"compression": "zlib"}, {"imagej": True}, {"imagej": True, "truncate": True}]
)
@pytest.mark.parametrize("fraction", [0.3, 0.6, 0.8])
def test_truncated_stack_is_refused(tmp_path, options, fraction):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, make_noise((5, 40, 40)), **options)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * fraction)])
    with pytest.raises(ValueError, match="cannot be read as TIFF"):
        imread(path)


@pytest.mark.parametrize(
    ("shape", "options", "cause"),
    [
        (RGB, {"photometric": "cielab"}, "CIELAB"),
        (RGB, {"photometric": "ycbcr"}, "YCBCR"),
    ],
)
def test_unsupported_colour_space_is_refused(tmp_path, shape, options, cause):
    tifffile.imwrite(tmp_path / "a.tif", make_noise(shape), **options)
    with pytest.raises(ValueError, match=cause):
        imread(tmp_path / "a.tif")


def test_deep_ppm_and_animated_png_are_refused(tmp_path):
    (tmp_path / "a.ppm").write_bytes(b"P6 1 1 65535 " + bytes(6))
    with pytest.raises(ValueError, match="more than 8 bits"):
        imread(tmp_path / "a.ppm")
    (tmp_path / "a.png").write_bytes(imagecodecs.apng_encode(make_noise((2, *RGB))))
    with pytest.raises(ValueError, match="animated"):
        imread(tmp_path / "a.png")


def test_suffix_alone_decides_the_format(tmp_path):
    Image.fromarray(make_noise(RGB)).save(tmp_path / "a.jpg", "PNG")
    with pytest.raises(ValueError, match="another format"):
        imread(tmp_path / "a.jpg")


def test_missing_file_and_directory_raise_os_errors(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"a\.png"):
        imread(tmp_path / "a.png")
    with pytest.raises(FileNotFoundError, match=r"a\.png"):
        imwrite(tmp_path / "nowhere" / "a.png", make_noise(GREY))


def test_import_loads_no_codec():
    script = "import sys, maxmorph._io; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"PIL", "tifffile", "imagecodecs"} & set(modules)


@pytest.mark.parametrize("suffix", ["png", "tif", "bmp", "pgm"])
def test_too_many_pixels_are_refused_by_the_header(suffix, tmp_path, monkeypatch):
    path = tmp_path / f"x.{suffix}"
    imwrite(path, np.zeros((20, 30), np.uint8))
    monkeypatch.setattr("PIL.Image.MAX_IMAGE_PIXELS", 10)  # which is not ours
    assert imread(path).shape == (20, 30)
    monkeypatch.setattr("maxmorph._io.record.MAX_PIXELS", 599)
    with pytest.raises(ValueError, match=rf"x\.{suffix}.*600 pixels.*limit"):
        imread(path)


@pytest.mark.parametrize(
    ("tags", "dpi"),
    [
        ({271: "a camera"}, None),
        ({282: 300, 283: 600}, (300, 600)),
        ({282: 100, 283: 100, 296: 3}, (254, 254)),
        ({282: 1, 283: 1, 296: 1}, None),
    ],
)
def test_a_jpeg_has_the_resolution_that_its_exif_states(tmp_path, tags, dpi):
    exif = Image.Exif()
    exif.update(tags)
    Image.fromarray(make_noise(RGB)).save(tmp_path / "a.jpg", exif=exif)
    assert imread(tmp_path / "a.jpg", stored=True).metadata.get_resolution("inch") == (
        dpi and pytest.approx(dpi)
    )


@pytest.mark.parametrize("suffix", [".png", ".tif", ".jpg", ".bmp"])
def test_missing_resolution_is_not_invented(tmp_path, suffix):
    imwrite(tmp_path / f"a{suffix}", make_noise(RGB))
    assert imread(tmp_path / f"a{suffix}", stored=True).metadata.resolution is None


@pytest.mark.parametrize("bits", [2, 4])
def test_low_bit_depths_keep_every_level(tmp_path, bits):
    levels = np.arange(16, dtype=np.uint8)[None] % 2**bits
    expected = levels * np.uint8(255 // (2**bits - 1))
    row = np.packbits(np.unpackbits(levels.T, axis=1)[:, -bits:]).tobytes()
    with open(tmp_path / "a.png", "wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        putchunk(file, b"IHDR", struct.pack(">IIBBBBB", 16, 1, bits, 0, 0, 0, 0))
        putchunk(file, b"IDAT", zlib.compress(b"\0" + row))
        putchunk(file, b"IEND")
    tifffile.imwrite(tmp_path / "a.tif", levels, bitspersample=bits)
    tifffile.imwrite(tmp_path / "b.tif", levels[:, ::-1], bitspersample=bits, photometric=0)
    for name in "a.png", "a.tif", "b.tif":
        copy_image(tmp_path / name, tmp_path / f"copy-{name}")
        assert_identical(imread(tmp_path / f"copy-{name}"), expected)


def test_write_protected_file_is_not_replaced(tmp_path, monkeypatch):
    path = tmp_path / "a.png"
    imwrite(path, make_noise(RGB))
    path.chmod(0o444)
    # The owner's bit decides, also for root.
    monkeypatch.setattr(os, "access", lambda name, _: bool(os.stat(name).st_mode & 0o200))
    with pytest.raises(PermissionError, match=r"a\.png"):
        imwrite(path, 0 * make_noise(RGB))
    assert_identical(imread(path), make_noise(RGB))
