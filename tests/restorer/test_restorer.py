"""`Restorer`: the selection of a method, inference, files and the command line."""

import json
import pickle
import time

import dask.array as da
import numpy as np
import pytest
import skimage.data
import torch

import maxmorph as mm
from maxmorph._restorer.training.noise_model import estimate_noise_model
from maxmorph.cli import main
from maxmorph.metrics import psnr
from tests.support.generators import rewrite_model_file


def add_dust(image, seed, colour=240):
    """Composite soft, translucent specks."""
    centres = np.random.default_rng(seed).random(image.shape[:2]) < 0.002
    opacity = 0.85 * mm.GaussianBlur(0.6)(mm.ndimage.binary_dilation(centres, mm.disk(2)) * 1.0)
    opacity = opacity[..., None] if image.ndim == 3 else opacity
    return np.rint(image + opacity * (np.float32(colour) - image)).astype(np.uint8)


@pytest.fixture(scope="module")
def crops():
    coffee = skimage.data.coffee()
    return coffee[20:150, 120:280], coffee[200:320, 150:300]


@pytest.fixture(scope="module")
def dust_restorer(crops):
    return mm.Restorer().fit(add_dust(crops[0], 0), crops[0], steps=1, rng=0)


@pytest.fixture(scope="module")
def noise_restorer(crops):
    clean = crops[0][:80, :80]
    return mm.Restorer().fit(mm.GaussianNoise(0.06)(clean, 0), clean, steps=2, rng=0)


@pytest.fixture(params=["dust_restorer", "noise_restorer"])
def restorer(request):
    return request.getfixturevalue(request.param)


def test_sparse_damage_selects_detector(dust_restorer, crops):
    dusty = add_dust(crops[1], 1)
    assert dust_restorer.method_ == "detector and inpainting"
    assert psnr(dust_restorer(dusty), crops[1]) > psnr(dusty, crops[1]) + 8
    assert (dust_restorer(crops[1]) == crops[1]).mean() > 0.98
    assert "dB  detector and inpainting (selected)" in dust_restorer.summary()


def test_detector_handles_dark_and_bright_damage_far_from_zero(crops):
    def damage(image, seed):
        return add_dust(add_dust(image, seed, 250), seed + 10, 0) + np.uint16(30_000)

    training, test = (crop[..., 1] // 2 + 60 for crop in crops)
    restorer = mm.Restorer().fit(damage(training, 0), training + np.uint16(30_000), steps=1, rng=0)
    errors = [np.std(x - 30_000.0 - test) for x in (restorer(damage(test, 1)), damage(test, 1))]
    assert restorer.detector_ is not None
    assert errors[0] < errors[1] / 3


def test_noise_selects_denoiser(noise_restorer, crops):
    noisy = mm.GaussianNoise(0.06)(crops[1], 1)
    assert noise_restorer.method_.endswith("denoise")
    assert psnr(noise_restorer(noisy), crops[1]) > psnr(noisy, crops[1]) + 6
    assert (
        max(noise_restorer.scores_.values()) < noise_restorer.scores_[noise_restorer.method_] + 0.03
    )


def test_tone_change_trains_net_with_biases(crops):
    bright = crops[0][:32, :32, 0].astype(np.uint16) * 16
    restorer = mm.Restorer().fit(bright // 2, bright, steps=150, rng=0, data_range=4095)
    assert restorer.method_ == "net with biases"
    assert psnr(restorer(bright // 2), bright, 4095) > psnr(bright // 2, bright, 4095) + 6


@pytest.mark.parametrize("is_equal", [True, False])
def test_identity_is_selected_with_warning_if_nothing_helps(crops, is_equal):
    image = mm.GaussianNoise(0.1)(crops[0][:48, :48, 0], 0)
    target = image if is_equal else mm.GaussianNoise(0.004)(image, 1)
    with pytest.warns(UserWarning, match="no method improved"):
        restorer = mm.Restorer().fit(image, target, steps=1, rng=0)
    assert restorer.halo == 0
    assert "unchanged" in restorer.summary()
    np.testing.assert_array_equal(restorer(image), image)
    np.testing.assert_array_equal(restorer.to_net()(image), image)


@pytest.mark.parametrize("degrade", [mm.GaussianNoise(0.05), mm.PoissonNoise(40)], ids=str)
def test_self_supervised_fit_denoises_and_estimates_its_psnr(crops, degrade):
    clean = crops[0][..., 1] / 255
    noisy = degrade(clean, 0)
    restorer = mm.Restorer().fit(noisy, steps=2, rng=0)
    assert psnr(restorer(noisy), clean) > psnr(noisy, clean) + 5
    assert restorer.scores_["identity"] == pytest.approx(psnr(noisy, clean), abs=1.5)
    assert restorer.scores_[restorer.method_] == pytest.approx(psnr(restorer(noisy), clean), abs=4)


def test_noise_model_separates_white_and_correlated_noise(photo, rng):
    clean = photo[None, :256] / np.float32(255)
    white = rng.normal(0, 0.05, clean.shape)
    for noise, is_white in (white, True), (2 * mm.GaussianBlur(0.7)(white), False):
        model = estimate_noise_model([np.float32(clean + noise)], rng)
        assert model.sample_noise(clean, rng).std() == pytest.approx(noise.std(), 0.15)
        assert (model.correlated_ratio < 1) == is_white


def test_short_time_budget_ends_fit(crops):
    clean, start = crops[0][:48, :48, 0], time.perf_counter()
    restorer = mm.Restorer().fit(mm.GaussianNoise(0.1)(clean, 0), clean, seconds=0.01, rng=0)
    assert list(restorer.scores_) == ["identity", "pretrained denoise"]
    assert time.perf_counter() - start < 60


def test_array_types_and_dtypes_agree(restorer, crops):
    image = add_dust(crops[1], 1)
    expected, rgba = restorer(image), np.dstack([image, image[..., 0]])
    results = [
        restorer(da.from_array(rgba, (70, 80, 4))).compute()[..., :3],
        restorer(torch.from_numpy(image)).numpy(),
        np.moveaxis(restorer(np.moveaxis(image, -1, 0), channel_axis=0), 0, -1),
        restorer(image * np.uint16(257)) / 257,
        restorer(copy := image.copy(), out=copy),
    ]
    for result in results:
        assert np.abs(result - expected.astype(float)).max() <= 1
    np.testing.assert_array_equal(restorer(rgba)[..., 3], rgba[..., 3])


def test_tile_with_halo_matches_whole_image(restorer):
    image, halo = add_dust(skimage.data.coffee()[: 2 * restorer.halo + 40, :60], 2), restorer.halo
    assert (
        np.abs(
            restorer(image[9:-9])[halo:-halo] - restorer(image)[9 + halo : -9 - halo].astype(int)
        ).max()
        <= 1
    )


def test_nan_does_not_spread(restorer, crops):
    image = crops[1][:50, :50] / 255
    image[20, 20] = np.nan
    assert np.isnan(restorer(image)).sum() <= 3


def test_wrong_channel_count_raises(restorer, crops):
    with pytest.raises(ValueError, match=r"3 .*channels.*not 1"):
        restorer(crops[1][..., 0])


def test_gpu_runs_net_but_not_detector(cupy, dust_restorer, noise_restorer, crops):
    image = crops[1][:12, :12]
    assert (
        np.abs(noise_restorer(cupy.asarray(image)).get() - noise_restorer(image).astype(int)).max()
        <= 1
    )
    with pytest.raises(TypeError, match="decision trees"):
        dust_restorer(cupy.asarray(image))


def test_saved_and_pickled_restorers_give_same_result(restorer, crops, tmp_path):
    image = add_dust(crops[1][:60, :60], 1)
    restorer.save(tmp_path / "r.npz")
    for copy in mm.load(tmp_path / "r.npz"), pickle.loads(pickle.dumps(restorer)):
        np.testing.assert_array_equal(copy(image), restorer(image))
        assert copy.summary() == restorer.summary()


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ({"format_version": 2}, "upgrade maxmorph"),
        ({"net": {"model": "FilterNet", "format_version": 99}}, "upgrade maxmorph"),
        ({"net": None}, "net must not be null"),
        ({"channels": 2}, "channels must be"),
        ({"channels": 1}, "overlay_colours must be"),
        ({"method": "other"}, "method must be"),
    ],
)
def test_invalid_file_raises(dust_restorer, tmp_path, header, cause):
    dust_restorer.save(tmp_path / "r.npz")
    with pytest.raises(ValueError, match=f"r.npz.*{cause}"):
        mm.load(rewrite_model_file(tmp_path / "r.npz", header))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"targets": np.zeros((20, 21))}, r"targets\[0\] must have the shape of images\[0\]"),
        ({"targets": [np.zeros((20, 20))] * 2}, "targets must have the length"),
        ({"images": np.zeros((9, 20))}, "at least 16 pixels"),
        ({"images": np.full((20, 20), np.nan)}, "must be finite"),
        ({"seconds": 0}, "seconds must be positive"),
    ],
)
def test_invalid_fit_argument_raises(arguments, message):
    with pytest.raises(ValueError, match=message):
        mm.Restorer().fit(**{"images": np.zeros((20, 20))} | arguments)


def test_unfitted_restorer_raises():
    with pytest.raises(ValueError, match="call fit first"):
        mm.Restorer()(np.zeros((20, 20)))


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys, crops):
    monkeypatch.chdir(tmp_path)
    clean = crops[0][:64, :64, 1]
    mm.imwrite("clean.png", clean)
    mm.imwrite("noisy.png", mm.GaussianNoise(0.08)(clean, 0))

    def run(command):
        assert main(command.split()) == 0
        return capsys.readouterr()

    return run


@pytest.mark.parametrize("option", ["--targets clean.png", "--self-supervised"])
def test_command_line_trains_evaluates_and_exports_restorer(run_command, option):
    figures = json.loads(run_command(f"train noisy.png {option} --steps 1 -o r.npz --json").out)
    assert figures["method"] == mm.load("r.npz").method_ != "identity"
    scores = json.loads(run_command("eval r.npz noisy.png clean.png --json").out)["mean"]
    assert scores["input_psnr"] == pytest.approx(
        psnr(mm.imread("noisy.png"), mm.imread("clean.png"))
    )
    assert scores["psnr"] > scores["input_psnr"] + 5
    assert run_command("show r.npz").out == mm.load("r.npz").summary() + "\n"
    assert run_command("export r.npz -o r.onnx") == ("", "")


def test_command_line_with_detector(run_command, assert_command_fails, dust_restorer, crops):
    dust_restorer.save("r.npz")
    mm.imwrite("dusty.png", dusty := add_dust(crops[1], 1))
    message = run_command("apply r.npz dusty.png -o out.png").err
    np.testing.assert_array_equal(result := mm.imread("out.png"), dust_restorer(dusty))
    assert f"changed {100 * (result != dusty).any(-1).mean():.3g}% of the pixels" in message
    assert_command_fails("export r.npz -o r.onnx", "decision trees")
    assert_command_fails("apply r.npz dusty.png -o x.png --device cuda", "decision trees")
    assert_command_fails("apply r.npz dusty.png -o x.png --missing clean.png", "finds the damage")


def test_command_line_reports_when_nothing_helps(run_command, assert_command_fails):
    mm.imwrite("same.png", mm.imread("clean.png"))
    assert "no method improved" in run_command("train same.png --targets clean.png -o r.npz").err
    command = "train same.png --targets clean.png --keep-undamaged --window 3 --steps 2 -o n.npz"
    assert_command_fails(command, "finds no damage")
    assert_command_fails("train noisy.png --self-supervised --units 4 -o n.npz", "--units cannot")


def test_architecture_option_trains_plain_net(run_command):
    run_command("train noisy.png --targets clean.png --layers convex,concave --steps 1 -o n.npz")
    assert isinstance(mm.load("n.npz"), mm.FilterNet)


def test_self_supervised_fine_tuning_beats_pretrained_net_on_photon_counts():
    clean = 0.8 * mm.GaussianBlur(1)(skimage.data.gravel()[:160, :160] / 255) ** 4
    noisy = mm.PoissonNoise(25)(clean, 0)
    restorer = mm.Restorer().fit(noisy, steps=100, rng=0)
    assert restorer.method_ == "fine-tuned denoise"
    assert psnr(restorer(noisy), clean, 1) > psnr(mm.load("denoise")(noisy), clean, 1) + 0.2
