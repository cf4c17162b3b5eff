"""The pretrained models, on `coffee`, which is not in their corpus, and on synthetic images."""

from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import skimage.data
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage
from skimage.restoration import denoise_tv_chambolle, inpaint_biharmonic

import maxmorph as mm
from maxmorph import _pretrained
from maxmorph.metrics import psnr

DEGRADATIONS = {
    "denoise": mm.GaussianNoise(0.08),
    "jpeg": mm.JpegCompression(10),
    "pepper": mm.Pepper(0.4),
    "salt-and-pepper": mm.SaltAndPepper(0.4),
    "text": mm.Text(size=14),
    "impulse": mm.RandomImpulse(0.2),
}
DETECTING_MODELS = "pepper", "salt-and-pepper", "text", "impulse"


@pytest.fixture(scope="module")
def colour():
    return skimage.data.coffee()[170:298, 260:420]


@pytest.fixture(scope="module")
def grey(colour):
    return colour.mean(-1).round().astype(np.uint8).clip(1, 254)


@pytest.fixture(params=["grey", "colour"])
def clean(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def smooth_image():
    y, x = np.mgrid[:128, :128]
    return (128 + 50 * np.sin(x / 9) + 40 * np.cos(y / 7)).astype(np.uint8)


def test_each_model_is_equivariant_and_under_one_megabyte():
    paths = list(Path(_pretrained.__file__).parent.glob("*.npz"))
    assert {path.stem for path in paths} == set(DEGRADATIONS)
    for path in paths:
        net = mm.load(path)
        assert net.equivariant
        assert net.colour_layers
        assert path.stat().st_size < 10**6


@pytest.mark.parametrize("sigma", [0.03, 0.1, 0.2])
def test_denoise_beats_best_total_variation(clean, sigma):
    clean, axis = clean / 255, -1 if clean.ndim == 3 else None
    noisy = mm.GaussianNoise(sigma)(clean, 0)
    results = [denoise_tv_chambolle(noisy, k * sigma, channel_axis=axis) for k in (0.5, 0.8, 1.1)]
    assert psnr(mm.load("denoise")(noisy), clean) > max(psnr(x, clean) for x in results) + 4 * sigma


def test_denoise_removes_poisson_and_correlated_noise(clean, rng):
    correlated = clean + mm.GaussianBlur(0.6)(rng.normal(0, 25, clean.shape))
    for noisy in mm.PoissonNoise(30)(clean / 255, 0) * 255, correlated:
        assert psnr(mm.load("denoise")(noisy), clean, 255) > psnr(noisy, clean, 255) + 3


@pytest.mark.parametrize(("quality", "min_gain"), [(10, 1), (60, 0.3)])
def test_jpeg_improves_compressed_photo(clean, quality, min_gain):
    compressed = mm.JpegCompression(quality)(clean)
    assert psnr(mm.load("jpeg")(compressed), clean) > psnr(compressed, clean) + min_gain


@pytest.mark.parametrize(
    ("name", "degrade"),
    [
        ("pepper", mm.Pepper(0.05)),
        ("pepper", mm.Pepper(0.875)),
        ("salt-and-pepper", mm.SaltAndPepper(0.2)),
        ("salt-and-pepper", mm.SaltAndPepper(0.8)),
        ("salt-and-pepper", mm.Salt(0.3)),
        ("text", mm.Text(size=14)),
    ],
    ids=str,
)
def test_model_without_mask_beats_biharmonic_inpainting_with_it(grey, name, degrade):
    damaged = degrade(grey, rng=0)
    restored, mask = mm.load(name)(damaged), damaged != grey
    assert psnr(restored, grey) > psnr(inpaint_biharmonic(damaged, mask), grey / 255)
    assert (restored != grey)[~mask].mean() < 0.002


@pytest.mark.parametrize("p", [0.1, 0.4])
def test_impulse_beats_best_median(clean, p):
    damaged = mm.RandomImpulse(p)(clean, rng=0)
    medians = [ndimage.median_filter(damaged, size, axes=(0, 1)) for size in (3, 5)]
    assert psnr(mm.load("impulse")(damaged), clean) > max(psnr(x, clean) for x in medians) + 2


@pytest.mark.parametrize("name", DETECTING_MODELS)
def test_undamaged_photo_is_nearly_unchanged(clean, name):
    # `impulse` takes the single-pixel highlights on the spoon for damage.
    assert psnr(mm.load(name)(clean), clean) > (35 if name == "impulse" else 45)


@pytest.mark.parametrize("name", DEGRADATIONS)
def test_result_does_not_depend_on_dtype_scale_or_offset(clean, name):
    net, damaged = mm.load(name), DEGRADATIONS[name](clean[:64, :64] // 2 + 60, 0)
    expected = net(damaged)
    conversions = [
        ("u2", 16, 0),
        ("f4", 1 / 255, 0),
        ("f8", 1, 0),
        ("u2", 4, 30_000),
        ("f4", 1, -99.5),
    ]
    # Text is black, so it has no offset.
    for dtype, scale, offset in conversions[: 3 if name == "text" else None]:
        result = (net(damaged.astype(dtype) * scale + offset) - float(offset)) / scale
        assert np.abs(result.clip(0, 255) - expected).max() < 1


@pytest.mark.parametrize("name", DEGRADATIONS)
def test_tile_with_halo_matches_whole_image(photo, name):
    net = mm.load(name)
    halo, image = net.halo, DEGRADATIONS[name](photo[: 2 * net.halo + 50, 200:280], rng=0)
    image[halo : halo + 20, :30], image[halo + 25 : halo + 45, 40:] = 0, 255
    expected = net(image)[halo + 11 : -halo - 11]
    assert np.abs(net(image[11:-11])[halo:-halo].astype(int) - expected).max() <= 1


@pytest.mark.parametrize("name", DETECTING_MODELS)
def test_command_line_refuses_bilevel_page(name, tmp_path, monkeypatch, assert_command_fails):
    monkeypatch.chdir(tmp_path)
    page = Image.new("1", (400, 60), 1)
    ImageDraw.Draw(page).text(
        (10, 10), "Invoice 4711: pay by 3 March", 0, ImageFont.load_default(28)
    )
    page.save("in.tif", compression="group4")
    assert_command_fails(f"apply {name} in.tif -o out.tif", "bilevel.*maxmorph learn.*--missing")


@pytest.mark.parametrize("name", ["pepper", "text"])
def test_black_regions_and_frames_are_kept(grey, name):
    framed = np.pad(grey, 8)
    framed[40:70, 50:90] = 0
    np.testing.assert_array_equal(mm.load(name)(framed), framed)


@pytest.mark.parametrize("p", [0, 0.1, 0.5, 0.8])
def test_salt_and_pepper_keeps_black_and_white_regions(photo, p):
    image = photo[:160, :240].copy()
    image[20:140, 10:110], image[20:140, 130:230] = 0, 255
    restored = mm.load("salt-and-pepper")(mm.SaltAndPepper(p)(image, rng=0))
    assert restored[30:130, 20:100].max() < 3
    assert restored[30:130, 140:220].min() > 252


def test_pepper_keeps_saturated_colours():
    image = np.full((30, 30, 4), (30, 200, 200, 255), np.uint8)
    image[:, :15] = 255, 0, 0, 0
    damaged = image.copy()
    damaged[5, 5, :3] = damaged[20, 25, :3] = 0
    restored = mm.load("pepper")(damaged)
    assert np.abs(restored.astype(int) - image).max() <= 3
    assert (restored != image).any(axis=-1).sum() <= 2


def test_pepper_with_mask_keeps_black_content(rng):
    page = np.where(np.arange(120) % 12 < 3, np.uint8(255), np.uint8(0)) * np.ones((100, 1), "u1")
    missing = rng.random(page.shape) < 0.1
    assert psnr(mm.load("pepper")(page, missing=missing), page) > psnr(page * ~missing, page) + 3


@pytest.mark.parametrize("dtype", ["f8", "i4"])
def test_undamaged_pixels_keep_every_bit(grey, dtype):
    noisy = mm.Pepper(0.3)(grey[:50, :50].astype(dtype) * 1_000_003, rng=0)
    np.testing.assert_array_equal(mm.load("pepper")(noisy)[noisy > 0], noisy[noisy > 0])


@pytest.mark.parametrize("offset", [-1000, -100, 30_000])
def test_pepper_with_mask_does_not_depend_on_offset(grey, rng, offset):
    net, image, missing = mm.load("pepper"), grey.astype(np.int16), rng.random(grey.shape) < 0.3
    result = net(image + offset, missing=missing) - offset
    assert np.abs(result - net(image, missing=missing)).max() <= 1


@pytest.mark.parametrize("width", [3, 6, 10])
def test_wide_lines_and_dense_masks_are_filled(rng, width):
    rows, columns = np.indices((70, 70))
    image = np.where(columns < 3, 20, 200).astype(np.uint8)
    for missing in (
        columns // width == 40 // width,
        (rows + columns) // width == 90 // width,
        rng.random((70, 70)) < 0.97,
    ):
        assert mm.load("pepper")(image, missing=missing & (columns > 15))[:, 25:].min() > 190


@pytest.mark.parametrize(("name", "degrade"), [(x, DEGRADATIONS[x]) for x in DETECTING_MODELS[:2]])
def test_damage_in_single_channels_is_removed(smooth_image, name, degrade):
    planes = np.stack([smooth_image, smooth_image.T, smooth_image[::-1]])
    noisy = type(degrade)(0.1)(planes, 0, channel_axis=None)
    assert psnr(mm.load(name)(noisy, channel_axis=0), planes) > 45


def test_salt_below_dtype_maximum_is_removed(smooth_image):
    noisy = mm.SaltAndPepper(0.2)(smooth_image, rng=0).astype(np.uint16) << 8
    assert psnr(mm.load("salt-and-pepper")(noisy) / 256, smooth_image, 255) > 45


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("size", [22, 40])
def test_antialiased_text_is_removed(smooth_image, mode, size):
    image = Image.fromarray(smooth_image).convert(mode)
    clean = np.array(image)
    for top in range(0, 120, size + 8):
        ImageDraw.Draw(image).text((3, top), "Sample 2027", "black", ImageFont.load_default(size))
    assert psnr(mm.load("text")(np.array(image)), clean) > 35


def test_large_offset_does_not_add_error(smooth_image):
    clean = smooth_image.astype(np.uint16) // 2 + 30_000
    noisy = mm.Pepper(0.1)(clean, rng=0)
    assert np.sqrt(np.mean((mm.load("pepper")(noisy) - clean.astype(float))[noisy == 0] ** 2)) < 1.5


@pytest.mark.parametrize("name", ["impulse", "denoise", "jpeg"])
def test_signed_data_keeps_its_mean(rng, name):
    assert abs(mm.load(name)(rng.normal(0, 30, (128, 128)).astype(np.float32)).mean()) < 3


def test_saturated_hot_pixels_are_removed_and_do_not_spread(rng):
    image = rng.normal(300, 10, (128, 128)).astype(np.uint16)
    is_hot = rng.random(image.shape) < 0.002
    error = mm.load("impulse")(np.where(is_hot, 65535, image).astype(np.uint16)) - 300.0
    assert np.sqrt(np.mean(error[~is_hot] ** 2)) < 10.5
    assert np.sqrt(np.mean(error[is_hot] ** 2)) < 20


@pytest.mark.parametrize("radius", [5, 8, 20, 40])
def test_hole_in_plane_is_filled_on_plane(radius):
    y, x = np.mgrid[:200, :200]
    plane, hole = (800 + 2 * x + y).astype(np.float32), (y - 100) ** 2 + (x - 100) ** 2 < radius**2
    assert np.abs(mm.load("pepper")(plane, missing=hole) - plane).max() < 4


@pytest.mark.parametrize("name", DEGRADATIONS)
def test_nan_does_not_spread(smooth_image, name):
    image = mm.Pepper(0.3)(smooth_image / np.float32(255), rng=0)
    image[64, 64] = np.nan
    assert np.isnan(mm.load(name)(image)).sum() <= 1


def test_masked_values_are_not_read(rng):
    mask = rng.random((64, 64)) < 0.05
    image = np.ma.array(np.where(mask, -9999, 100).astype(np.float32), mask=mask)
    assert np.abs(np.ma.filled(mm.load("pepper")(image), 100) - 100).max() < 1


@pytest.mark.parametrize("chunk_size", [192, 171])
def test_dask_inpainting_does_not_depend_on_chunks(smooth_image, chunk_size):
    net, image = mm.load("pepper"), np.tile(smooth_image, (3, 3))
    hole = np.pad(np.ones((80, 80), bool), 152)
    actual = net(da.from_array(image, chunk_size), missing=hole).compute()
    assert np.abs(actual.astype(int) - net(image, missing=hole)).max() <= 1
