"""Degradations, applied to images and inside a fit."""

from io import BytesIO

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage, stats

import maxmorph as mm


@pytest.mark.parametrize("p", [0, 0.001, 0.3, 1])
@pytest.mark.parametrize("dtype", ["u1", "f4", "?"])
def test_pepper_zeroes_fraction_p_in_all_channels(p, dtype):
    image = np.ones((400, 500, 3), dtype)
    noisy = mm.Pepper(p)(image, rng=0)
    assert noisy.dtype == dtype
    assert (noisy == noisy[..., :1]).all()
    assert (noisy == 0).mean() == pytest.approx(p, abs=4 * np.sqrt(p * (1 - p) / 200_000))
    assert image.all()


def test_each_image_samples_its_own_probability():
    fractions = (mm.Pepper((0.2, 0.8))(np.ones((200, 100, 100)), rng=0) == 0).mean((1, 2))
    assert 0.18 < fractions.min() < 0.25
    assert 0.75 < fractions.max() < 0.82


def test_same_seed_gives_same_result():
    first, repeated, other = (mm.Pepper(0.5)(np.ones((30, 30)), seed) for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, repeated)
    assert (first != other).any()


@pytest.mark.parametrize("p", [-0.1, 50, np.nan, (0.8, 0.2), (0.1, 0.2, 0.3), "0.5"])
def test_invalid_probability_raises(p):
    with pytest.raises((ValueError, TypeError), match=r"^p must be"):
        mm.Pepper(p)


@pytest.mark.parametrize(
    ("dtype", "data_range"), [("u1", 255), (">u2", 4095), ("f4", 1), ("i8", 255)]
)
def test_salt_and_impulses_span_data_range(dtype, data_range):
    image = np.full((300, 300, 3), 0.4 * data_range, dtype)
    salt, both, impulse = (
        kind(0.5)(image, 0, data_range=data_range)
        for kind in (mm.Salt, mm.SaltAndPepper, mm.RandomImpulse)
    )
    assert salt.dtype == both.dtype == impulse.dtype == image.dtype.newbyteorder("=")
    fractions = [np.mean(x) for x in (salt == data_range, salt == 0, both == data_range, both == 0)]
    assert fractions == pytest.approx([0.5, 0, 0.25, 0.25], abs=0.01)
    values = impulse[impulse != image] / data_range
    assert np.quantile(values, [0, 0.2, 0.8, 1]) == pytest.approx([0, 0.2, 0.8, 1], abs=0.01)


def test_salt_requires_data_range_for_ambiguous_scale():
    with pytest.raises(ValueError, match="data_range"):
        mm.Salt(0.5)(np.full((9, 9), 200.0))


def test_text_covers_image_at_given_spacing():
    image = np.full((300, 400, 3), 9, np.uint8)
    dense, sparse = (mm.Text(size=12, spacing=s)(image, rng=0) for s in (1, 2))
    assert set(np.unique(dense)) == {0, 9}
    assert (dense == 0).mean() == pytest.approx(2 * (sparse == 0).mean(), 0.15)
    assert (dense == 0).reshape(10, 30, 10, 40, 3).any(axis=(1, 3)).all()
    np.testing.assert_array_equal(mm.Text(size=12, spacing=1)(image, rng=0), dense)


@pytest.mark.parametrize(
    "options", [{"font": "absent.ttf"}, {"font": 24}, {"size": 0}, {"spacing": (2, 1)}], ids=str
)
def test_invalid_text_parameter_raises(options):
    with pytest.raises((ValueError, TypeError), match=f"^{next(iter(options))}"):
        mm.Text(**options)


@pytest.mark.parametrize(("dtype", "data_range"), [("u1", 255), (">u2", 4095), ("f8", 1)])
def test_gaussian_noise_is_normal_and_independent_across_channels(dtype, data_range):
    image = np.full((150, 150, 4), data_range // 2, dtype)
    noise = mm.GaussianNoise(0.1)(image, 0, data_range=data_range) - image.astype(float)
    assert not noise[..., 3].any()
    samples = noise[..., :3].reshape(-1, 3) / (0.1 * data_range)
    np.testing.assert_allclose(np.cov(samples.T), np.eye(3), atol=0.03)
    assert stats.kstest(samples.ravel(), "norm").statistic < 0.015


def test_gaussian_noise_clips_integers_but_not_floats():
    assert mm.GaussianNoise(0.05)(np.zeros((99, 99), np.uint8), 0).max() < 80
    assert mm.GaussianNoise(0.05)(np.zeros((99, 99)), 0).min() < -0.1


@pytest.mark.parametrize("rate", [0.05, 3, 9.9, 10, 47.5, 1e5])
def test_poisson_noise_has_poisson_distribution(rate):
    counts = np.rint(mm.PoissonNoise(2 * rate)(np.full((400, 400), 0.5), 0) * 2 * rate)
    values, frequencies = np.unique(counts, return_counts=True)
    assert np.abs(frequencies.cumsum() / counts.size - stats.poisson.cdf(values, rate)).max() < 4e-3


def test_poisson_noise_keeps_negative_and_non_finite_samples():
    image = np.array([[-0.25, 0, np.nan, np.inf]] + [[0, 0, 0, 0]] * 99)
    np.testing.assert_array_equal(mm.PoissonNoise(4)(image, 0), image)


@pytest.mark.parametrize("radius", [0, 0.5, 2])
def test_gaussian_blur_matches_scipy_without_data_range(photo, radius):
    image = photo[100:160, 200:270].astype(np.float32)
    expected = ndimage.gaussian_filter(image, radius)
    np.testing.assert_allclose(mm.GaussianBlur(radius)(image), expected, atol=0.01)


@pytest.mark.parametrize("channel_count", [1, 3])
def test_jpeg_compression_matches_pillow(photo, channel_count):
    image = np.dstack([photo[100 * c : 100 * c + 50, 200:270] for c in range(channel_count)])
    Image.fromarray(image.squeeze()).save(encoded := BytesIO(), "JPEG", quality=10)
    expected = np.asarray(Image.open(encoded)).reshape(image.shape)
    np.testing.assert_array_equal(mm.JpegCompression(10)(image), expected)
    np.testing.assert_array_equal(mm.JpegCompression(10)(image * np.uint16(257)) // 257, expected)


def test_composition_applies_degradations_in_order(photo):
    blur, pepper = mm.GaussianBlur(2), mm.Pepper(0.3)
    assert ((blur + pepper)(photo, 0) == 0).mean() == pytest.approx(0.3, abs=0.01)
    assert ((pepper + blur)(photo, 0) == 0).mean() < 0.001
    assert repr(blur + pepper) == "GaussianBlur(radius=2) + Pepper(p=0.3)"
    assert (mm.Salt(0.1) + pepper).fills == ("black", "white")
    assert (blur + pepper).fills == ()


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (mm.GaussianNoise, "sigma", 25),
        (mm.PoissonNoise, "peak", 0),
        (mm.JpegCompression, "quality", (50, 101)),
        (mm.GaussianBlur, "radius", -1),
    ],
)
def test_invalid_parameter_raises(kind, name, value):
    with pytest.raises(ValueError, match=f"^{name} must be from"):
        kind(value)


def test_fit_learns_to_undo_composed_degradation(photo):
    degrade = mm.GaussianBlur((0, 0.5)) + mm.GaussianNoise(0.1) + mm.JpegCompression((80, 95))
    net = mm.FilterNet(window=3, units=4, start=1)
    net.fit(photo, degrade=degrade, steps=200, patch=24, batch=2, rng=0)
    noisy = degrade(photo, 1)
    assert mm.metrics.psnr(net(noisy), photo) > mm.metrics.psnr(noisy, photo) + 3


def test_noise_on_gpu_matches_cpu(cupy, photo):
    degrade = mm.PoissonNoise((20, 80)) + mm.GaussianNoise((0.02, 0.1))
    image = photo[100:140, 200:250]
    difference = degrade(cupy.asarray(image), 0).get() - degrade(image, 0).astype(int)
    assert (np.abs(difference) > 1).mean() < 0.002
    cpu_losses, gpu_losses = (
        mm.FilterNet(window=3, units=4, start=1)
        .fit(image, degrade=degrade, steps=20, patch=16, batch=2, rng=0, device=device)
        .loss
        for device in ("cpu", "cuda")
    )
    np.testing.assert_allclose(gpu_losses, cpu_losses, 0.02)


@pytest.mark.parametrize("degrade", [mm.JpegCompression(10), mm.Pepper(0.1) + mm.GaussianBlur(1)])
def test_cpu_only_degradation_raises_on_gpu(cupy, photo, degrade):
    with pytest.raises(TypeError, match="CPU only"):
        degrade(cupy.asarray(photo))
    with pytest.raises(TypeError, match="CPU only"):
        mm.FilterNet().fit(photo, degrade=degrade, device="cuda")


def test_command_line_forms_compose(photo, tmp_path, monkeypatch, assert_command_succeeds):
    monkeypatch.chdir(tmp_path)
    mm.imwrite("in.png", photo[:99, :99])
    assert_command_succeeds("degrade in.png --degrade blur:1.5+jpeg:2e+1 -o out.png")
    expected = (mm.GaussianBlur(1.5) + mm.JpegCompression(20))(photo[:99, :99])
    np.testing.assert_array_equal(mm.imread("out.png"), expected)

    mm.imwrite("flat.png", np.full((99, 99), 102, np.uint8))
    assert_command_succeeds(
        "degrade flat.png --degrade poisson:250+gaussian:0.03 -o x.png --seed 0"
    )
    assert mm.imread("x.png").std() == pytest.approx(255 * 0.05, 0.03)


def test_net_trained_on_blur_does_not_amplify_rounding_errors(photo):
    clean, blur = photo[60:220, 180:340], mm.GaussianBlur(1)
    net = mm.FilterNet(["convex"], 9, 1, equivariant=True)
    net.fit(clean, degrade=blur, steps=1500, patch=32, batch=2, learning_rate=0.3, rng=0)
    assert mm.metrics.psnr(net(blur(clean)), clean) > mm.metrics.psnr(blur(clean), clean) + 3
