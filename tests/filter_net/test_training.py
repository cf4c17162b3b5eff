"""`FilterNet.fit`."""

import functools
import itertools
import types

import numpy as np
import pytest
import skimage.data
import threadpoolctl
from scipy import ndimage

import maxmorph as mm
from maxmorph._backend.device import CPU
from maxmorph._backend.registry import get_array_device
from maxmorph._filter_net.training import loop
from maxmorph._filter_net.training.config import NetworkSpec
from maxmorph._filter_net.training.dataset import make_dataset
from maxmorph._filter_net.training.parameter_layout import ParameterLayout
from maxmorph._filter_net.training.patch_sampler import Batch
from maxmorph._filter_net.training.step import Trainer
from tests.support import reference_models
from tests.support.filter_nets import (
    HALF_PEPPER,
    QUICK_FIT,
    compute_multichannel_network,
    flatten_parameters,
    make_multichannel_net,
    make_small_net,
)
from tests.support.generators import make_random_net
from tests.support.reference_models import assert_close


@pytest.fixture(scope="module")
def photos():
    return [skimage.data.camera(), skimage.data.chelsea()]


def compute_restored_psnr(net, photo):
    return mm.metrics.psnr(net(HALF_PEPPER(photo, rng=1)), photo)


def compute_gradients(net, *batch):
    spec = NetworkSpec(
        layers=net.layers,
        learns_bias=True,
        keep_undamaged=net.keep_undamaged,
        interpolate=net.interpolate,
        mode=net.mode,
    )
    trainer = Trainer(get_array_device(batch[0]), spec, "squared", "full", 1)
    trainer.compute_gradients(Batch(*batch))
    return trainer.losses, trainer.gradients


def assert_gradients_match(net, gradients, compute_loss):
    """Compare with forward differences. The layers of `net` are float64."""
    base_loss = compute_loss()
    for layer, layer_gradients in zip(net.layers, gradients, strict=True):
        for array, actual in zip(layer[1:], layer_gradients[1:], strict=True):
            expected = np.empty(array.shape)
            for index in np.ndindex(array.shape):
                array[index] += 1e-8
                expected[index] = (compute_loss() - base_loss) / 1e-8
                array[index] -= 1e-8
            assert_close(actual, expected, 1e-4)


@pytest.mark.slow
def test_default_net_generalizes_and_uses_its_units(photos, photo):
    net = mm.FilterNet()
    assert compute_restored_psnr(net, photo) < 23
    history = net.fit(photos, degrade=HALF_PEPPER, steps=2000, rng=0)
    assert compute_restored_psnr(net, photo) > 27
    assert history.loss.shape == (2000,)
    assert history.loss[-50:].mean() < history.loss[0] / 4
    _, weights, bias = net.layers[0]
    _, index = mm.convex_filter(HALF_PEPPER(photo / 255, rng=1), weights, bias, return_index=True)
    assert len(np.unique(index)) > 40


def test_diagonal_adagrad_matches_formula_and_learns(photos, photo, rng):
    net = make_random_net(rng, window=(3, 3), units=3)
    batch = Batch(*rng.random((2, 2, 1, 14, 14), np.float32))
    trainer = Trainer(
        CPU, NetworkSpec(layers=net.layers, learns_bias=True), "squared", "diagonal", 0.01
    )
    trainer.begin_round(0, 2)
    expected, squares = trainer.parameters.copy(), 1e-30
    for _ in range(2):
        trainer.run_step(batch)
        squares = squares + trainer.gradients**2
        expected -= 0.01 * trainer.gradients / np.sqrt(squares)
    assert_close(trainer.parameters, expected)

    net = make_small_net()
    before = compute_restored_psnr(net, photo)
    net.fit(photos, degrade=HALF_PEPPER, steps=600, batch=4, optimizer="diagonal", rng=0)
    assert compute_restored_psnr(net, photo) > before + 1


@pytest.mark.parametrize("keep_undamaged", [False, True])
@pytest.mark.parametrize(
    ("layers", "window", "units"),
    [
        (["convex", "concave", "convex"], (3, 2), 3),
        (["convex", "dilation", "erosion"], (3, 2), 6),
        (["erosion", "dilation"], (5, 17), 85),
    ],
)
def test_gradient_matches_finite_differences(
    run_on_backend, rng, keep_undamaged, layers, window, units
):
    net = make_random_net(rng, layers, window, units, keep_undamaged=keep_undamaged, mode="wrap")
    inputs, targets = (
        HALF_PEPPER(rng.random((2, 12, 9), np.float32), rng),
        rng.random((2, 12, 9), "f4"),
    )
    loss_mask = (rng.random(inputs.shape) < 0.7).astype(np.float32)

    missing = inputs == 0 if keep_undamaged else None
    batch = [None if x is None else x[:, None] for x in (inputs, targets, loss_mask, missing)]
    (loss, *_), vector = run_on_backend(functools.partial(compute_gradients, net), *batch)
    gradients = ParameterLayout(net.layers).split_vector(vector * 2 / loss_mask.sum())
    net.layers = [mm.Layer(kind, w.astype(float), b.astype(float)) for kind, w, b in net.layers]

    def compute_reference_loss():
        return np.mean(
            (reference_models.compute_network(net, inputs) - targets)[loss_mask > 0] ** 2
        )

    assert loss == pytest.approx(compute_reference_loss(), 1e-5)
    assert_gradients_match(net, gradients, compute_reference_loss)


@pytest.mark.parametrize(("channels", "input_channels"), [(3, 2), (2, 3)])
@pytest.mark.parametrize("keep_undamaged", [False, True])
def test_multichannel_gradient_matches_finite_differences(
    run_on_plain_backend, rng, channels, input_channels, keep_undamaged
):
    options = {"skip": True, "bias": True, "interpolate": True, "keep_undamaged": keep_undamaged}
    net = make_multichannel_net(
        rng, 3, (2, 2), 2, channels=channels, input_channels=input_channels, **options
    )
    inputs, targets = rng.random((2, 1, input_channels, 7, 6), np.float32)
    missing = rng.random(inputs.shape) < 0.5 if keep_undamaged else None
    _, vector = run_on_plain_backend(
        functools.partial(compute_gradients, net), inputs, targets, None, missing
    )
    net.layers = [mm.Layer(kind, w.astype(float), b.astype(float)) for kind, w, b in net.layers]

    def compute_reference_loss():
        result = compute_multichannel_network(
            net, inputs[0], missing[0] if keep_undamaged else None
        )
        return np.sum((result - targets[0]) ** 2) / 2

    gradients = ParameterLayout(net.layers).split_vector(vector)
    assert_gradients_match(net, gradients, compute_reference_loss)


@pytest.mark.parametrize("mode", ["reflect", "wrap", "constant"])
def test_fit_on_pairs_recovers_asymmetric_filter(photo, mode):
    kernel = np.array([[0, 0, 0, 0], [0.7, 0, 0, 0], [0, 0, 0, 0.3]])
    inputs = [photo[:200, :300], photo[200:, 300:] / 255]  # types may differ
    targets = [ndimage.correlate(photo[:200, :300] / 255, kernel, mode=mode) / 2 + 0.2]
    targets += [ndimage.correlate(inputs[1], kernel, mode=mode) / 2 + 0.2]
    net = mm.FilterNet(["convex"], (3, 4), 1, mode=mode)
    net.fit(inputs, targets, steps=4000, batch=2, rng=0)
    assert_close(net.layers[0].weights[0], kernel / 2, 0.002)
    assert net.layers[0].bias[0] == pytest.approx(0.2, abs=1e-3)


def test_seeded_fit_is_independent_of_thread_count(photos):
    def fit_net(seed, threads):
        mm.set_num_threads(threads)
        net = mm.FilterNet()
        with threadpoolctl.threadpool_limits(threads):
            net.fit(photos, degrade=mm.Pepper((0.3, 0.8)), steps=130, batch=6, rng=seed)
            assert {pool["num_threads"] for pool in threadpoolctl.threadpool_info()} == {threads}
        return flatten_parameters(net)

    first = fit_net(0, 1)
    np.testing.assert_array_equal(fit_net(0, 3), first)
    assert (fit_net(1, 1) != first).any()


@pytest.mark.parametrize(
    "make_images",
    [
        lambda p: p,
        lambda p: (image for image in (p, p[:70, :90])),
        lambda p: np.stack([p[:64, :64]] * 5),
        lambda p: [p, np.dstack([p] * 3), p / 255, p.astype(">u2") * 257],
        lambda p: [p[100:103, 100:102], p],
        lambda p: p > 100,
    ],
    ids=["one", "generator", "batch", "mixed", "tiny", "bool"],
)
def test_fit_accepts_image_collections(photo, make_images):
    net, before = make_small_net(), photo.copy()
    history = net.fit(make_images(photo), degrade=HALF_PEPPER, **QUICK_FIT)
    assert 0 < history.loss.mean() < 0.1
    assert (flatten_parameters(net) != flatten_parameters(make_small_net())).any()
    np.testing.assert_array_equal(photo, before)


@pytest.mark.parametrize("optimizer", ["full", "eigenbasis", "diagonal"])
def test_zero_loss_leaves_parameters_unchanged(optimizer):
    net = mm.FilterNet(["convex"], 3, 9)
    before = flatten_parameters(net)
    image = np.zeros((30, 30), np.uint8)
    net.fit(image, image, optimizer=optimizer, **QUICK_FIT)
    np.testing.assert_array_equal(flatten_parameters(net), before)


def test_data_range_is_required_and_stored(photo):
    twelve_bits = photo.astype(np.uint16) * 16
    net, reference_net = make_small_net(bias=True), make_small_net(bias=True)
    with pytest.raises(ValueError, match="data_range"):
        net.fit(twelve_bits, degrade=HALF_PEPPER, **QUICK_FIT)
    net.fit(twelve_bits, degrade=HALF_PEPPER, data_range=4080, **QUICK_FIT)
    reference_net.fit(photo, degrade=HALF_PEPPER, **QUICK_FIT)
    assert (net.data_ranges, reference_net.data_ranges) == ({"uint16": 4080}, {"uint8": 255})
    np.testing.assert_array_equal(flatten_parameters(net), flatten_parameters(reference_net))
    assert_close((net(twelve_bits) / 16).clip(0, 255), net(photo), 0.01)
    with pytest.raises(ValueError, match="data_range"):
        net(twelve_bits * 16)
    net.fit(photo, degrade=HALF_PEPPER, **QUICK_FIT)
    assert net.data_ranges == {"uint16": 4080, "uint8": 255}


@pytest.mark.parametrize("scale", [2.0**-20, 2.0**10])
def test_fit_without_bias_is_scale_invariant(photo, scale):
    net, reference_net = make_small_net(), make_small_net()
    net.fit(photo * scale, degrade=HALF_PEPPER, **QUICK_FIT)
    reference_net.fit(photo / 256, degrade=HALF_PEPPER, **QUICK_FIT)
    np.testing.assert_array_equal(flatten_parameters(net), flatten_parameters(reference_net))
    assert not any(layer.bias.any() for layer in net.layers)


@pytest.mark.parametrize("steps", [1, 30, 300])
def test_divergence_names_step_and_keeps_valid_weights(photo, steps):
    net = make_small_net()
    with pytest.raises(FloatingPointError, match="step 2;"):
        net.fit(photo, degrade=HALF_PEPPER, learning_rate=1e30, **QUICK_FIT | {"steps": steps})
    np.testing.assert_array_equal(flatten_parameters(net), flatten_parameters(make_small_net()))


def test_large_final_loss_raises(photo):
    net = make_small_net()
    with pytest.raises(FloatingPointError, match="smaller learning_rate"):
        net.fit(photo, degrade=HALF_PEPPER, learning_rate=30, **QUICK_FIT | {"steps": 300})
    assert compute_restored_psnr(net, photo) > 10


def test_hard_last_batch_is_not_divergence(rng):
    inputs = [np.zeros((48, 48 + i)) for i in range(4)]
    targets = [x + i // 2 * rng.random(x.shape) for i, x in enumerate(inputs)]
    for seed in range(12):
        net = make_small_net()
        net.fit(inputs, targets, steps=3, learning_rate=1e-9, rng=seed)
        assert net.trained_steps == 3


def test_data_range_admits_hot_pixels():
    image = np.pad(np.uint16([[5000]]), 50, constant_values=20)
    assert (
        make_small_net().fit(image, degrade=HALF_PEPPER, data_range=65535, **QUICK_FIT).loss.size
        == 30
    )


def test_fills_are_set_if_initial_weights_are_best(photo):
    net = make_small_net(keep_undamaged=True)
    net.fit(photo, degrade=mm.Salt(0), validation=0.2, **QUICK_FIT)
    assert (net.trained_steps, net.fills) == (0, ("white",))


def test_default_pepper_fit_preserves_black_and_needs_no_range(photo):
    net = make_small_net()
    net.fit(photo, degrade=HALF_PEPPER, **QUICK_FIT)
    image = photo.astype(np.uint16) * 16
    image[100:200, 100:200] = 0
    assert not net(image)[110:190, 110:190].any()


@pytest.mark.parametrize(
    ("input_scale", "target_scale", "data_range"),
    [
        (np.uint16(16), 1 / 255, 4080),
        (np.uint16(16), np.uint8(1), 4080),
        (1 / 255, np.int64(1), 255),
    ],
)
def test_data_range_applies_to_mismatched_dtype(photo, input_scale, target_scale, data_range):
    net = mm.FilterNet(["convex"], 1, 1)  # the identity, which has zero loss if the scales agree
    history = net.fit(photo * input_scale, photo * target_scale, data_range=data_range, **QUICK_FIT)
    assert history.loss[0] < 1e-12


def test_dilation_learns_structuring_element(rng):
    heights, image = -0.2 * rng.random((3, 5)), rng.random((100, 100))
    net = mm.FilterNet(["dilation"], (3, 5))
    net.fit(image, ndimage.grey_dilation(image, structure=heights), steps=600, batch=1, rng=0)
    assert_close(net.layers[0].structure, heights, 0.01)


@pytest.mark.parametrize("layers", [["dilation", "erosion"], ["dilation", "concave"]])
def test_trained_closing_outperforms_flat_closing(photos, photo, layers, tmp_path):
    net = mm.FilterNet(layers)
    before = compute_restored_psnr(net, photo)
    net.fit(photos, degrade=HALF_PEPPER, steps=1000, batch=4, rng=0)
    net.save(tmp_path / "net.npz")
    assert compute_restored_psnr(mm.load(tmp_path / "net.npz"), photo) > before + 2


def test_layers_of_different_shapes_train_together(photo):
    net = make_small_net()
    net.layers[1] = mm.FilterNet(["concave"], (3, 4), 9).layers[0]
    history = net.fit(photo, degrade=HALF_PEPPER, **QUICK_FIT | {"steps": 400})
    assert history.loss[-100:].mean() < history.loss[:20].mean() / 2


def test_interrupt_keeps_trained_weights(photo):
    class Interrupted(mm.Pepper):
        calls = iter(range(120))

        def sample_noise(self, shape, rng):
            if next(self.calls, None) is None:
                raise KeyboardInterrupt
            return super().sample_noise(shape, rng)

    net = make_small_net()
    with pytest.raises(KeyboardInterrupt):
        net.fit(photo, degrade=Interrupted(0.5), **QUICK_FIT | {"steps": 300})
    assert 0 < np.abs(flatten_parameters(net) - flatten_parameters(make_small_net())).max() < 1


@pytest.mark.parametrize(
    "degrade",
    [
        mm.Salt(0.3),
        mm.SaltAndPepper(0.3),
        mm.RandomImpulse(0.2),
        mm.Text(size=12),
        lambda patch, rng: patch + 0.1 * rng.standard_normal(patch.shape),
        functools.partial(ndimage.uniform_filter, size=3),
    ],
    ids=["salt", "both", "impulse", "text", "noise", "blur"],
)
def test_each_degradation_is_learned(photos, photo, degrade):
    clean = photo[100:300, 200:400] / 255
    takes_rng = not isinstance(degrade, functools.partial)
    damaged = degrade(clean, rng=np.random.default_rng(1)) if takes_rng else degrade(clean)
    net = make_small_net(start=1, keep_undamaged=bool(getattr(degrade, "fills", ())))
    net.fit(photos, degrade=degrade, steps=700, patch=32, batch=8, rng=0)
    assert mm.metrics.psnr(net(damaged), clean) > mm.metrics.psnr(damaged, clean) + 2


def test_undetectable_damage_and_ambiguous_range_raise(photo):
    with pytest.raises(ValueError, match="needs black or white damage"):
        make_small_net(keep_undamaged=True).fit(photo, degrade=mm.RandomImpulse(0.1))
    with pytest.raises(ValueError, match="data_range"):
        make_small_net().fit(photo * 1.0, degrade=mm.Salt(0.1))


@pytest.mark.parametrize(("loss", "gain"), [("squared", 0.42), ("rms", 0.42), ("absolute", 0.3)])
def test_loss_converges_to_mean_or_median(rng, loss, gain):
    inputs = np.full((100, 100), 0.9)
    targets = inputs * np.where(rng.random(inputs.shape) < 0.2, 0.9, 0.3)
    net = mm.FilterNet(["convex"], 1, 1, bias=False)
    net.fit(inputs, targets, loss=loss, steps=1500, batch=1, rng=0)
    assert net.layers[0].weights.item() == pytest.approx(gain, abs=0.01)


def test_time_limit_completes_learning_rate_schedule(photo, monkeypatch):
    def fit_net(**limit):
        clock = itertools.count()
        monkeypatch.setattr(loop, "time", types.SimpleNamespace(perf_counter=lambda: next(clock)))
        net = make_small_net()
        return net.fit(photo, degrade=HALF_PEPPER, patch=24, batch=4, rng=0, **limit), net

    history, net = fit_net(seconds=750)
    assert 735 < len(history.loss) == net.trained_steps < 750 <= history.seconds
    reference_net = fit_net(steps=len(history.loss))[1]
    assert compute_restored_psnr(net, photo) == pytest.approx(
        compute_restored_psnr(reference_net, photo), abs=0.15
    )
    assert len(fit_net(seconds=750, steps=20)[0].loss) == 20


def test_validation_keeps_best_weights(rng):
    image = rng.random((100, 100))
    # The held-out rows have a gain of 0.75, which training passes on its way from 1 to 0.
    target = image * np.where(np.arange(100) < 80, 0, 0.75)[:, None]
    net = mm.FilterNet(["convex"], 1, 1, bias=False)
    history = net.fit(image, target, validation=0.2, steps=2000, learning_rate=0.01, batch=1, rng=0)
    best = min(history.validation, key=history.validation.get)
    assert 0 < best == net.trained_steps < max(history.validation) == 2000
    assert net.layers[0].weights.item() == pytest.approx(0.75, abs=0.06)


def test_validation_holds_out_whole_images():
    images = [np.full((5, 6, 3), number, np.uint8) for number in range(10)]
    parts = make_dataset(images, images, "auto", 1).split_validation(0.3, 0)
    training, validation = ({int(image.max()) for image in part.arrays} for part in parts)
    assert (len(training), len(validation), training & validation) == (7, 3, set())


@pytest.mark.slow
def test_fine_tuning_does_not_degrade_pretrained_model(photos, photo):
    net = mm.load("pepper")
    before, steps = compute_restored_psnr(net, photo), net.trained_steps
    net.fit(photos, degrade=HALF_PEPPER, steps=300, batch=4, rng=0)
    assert compute_restored_psnr(net, photo) > before - 0.15
    assert net.trained_steps == steps + 300


@pytest.mark.parametrize("keep_undamaged", [False, True])
def test_prune_removes_only_unused_units(run_on_plain_backend, rng, photo, keep_undamaged):
    net = make_random_net(
        rng, ["convex", "dilation", "concave"], (3, 3), 9, keep_undamaged=keep_undamaged
    )
    net.layers[0].bias[[1, 4]], net.layers[2].bias[0] = -9, 9
    image = HALF_PEPPER(np.dstack([photo[:60, :80]] * 3), rng)
    expected = net(image)
    assert run_on_plain_backend(lambda x: (net.prune([x]), None)[1], image) is None
    assert max(np.abs(layer.bias).max() for layer in net.layers) < 1
    assert len(net.layers[1].bias) == 9
    assert np.abs(net(image).astype(int) - expected).max() <= 1
    assert net.prune(image) == 0


def test_progress_bar_is_shown_only_on_request_in_pipe(photo, capsys):
    make_small_net().fit(photo, degrade=HALF_PEPPER, **QUICK_FIT)
    assert capsys.readouterr() == ("", "")
    make_small_net().fit(photo, degrade=HALF_PEPPER, progress=True, **QUICK_FIT)
    assert "100%" in capsys.readouterr().err


IMAGE = np.ones((20, 20))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"degrade": None}, ValueError, "either targets or degrade"),
        ({"targets": IMAGE}, ValueError, "either targets or degrade"),
        ({"degrade": 0.5}, TypeError, "degrade must be a degradation"),
        ({"images": []}, ValueError, "images must hold at least one"),
        ({"images": "directory"}, TypeError, "images must be arrays"),
        ({"images": [IMAGE, IMAGE[:0]]}, ValueError, r"images\[1\] must have pixels"),
        ({"images": [IMAGE, IMAGE * np.nan]}, ValueError, r"images\[1\] must be finite"),
        ({"degrade": None, "targets": [IMAGE] * 2}, ValueError, "one image for each"),
        ({"degrade": None, "targets": IMAGE[1:]}, ValueError, r"targets\[0\] must have the shape"),
        ({"images": np.pad([[6e4]], 50, constant_values=1)}, ValueError, r"images\[0\].*clip"),
        ({"images": np.ma.masked_equal(IMAGE, 1)}, ValueError, r"images\[0\].*no masked pixels"),
        ({"device": "gpu"}, ValueError, "device must be 'cpu', 'cuda'"),
        ({"steps": 0}, ValueError, "steps must be at least 1"),
        ({"optimizer": "adam"}, ValueError, "optimizer must be one of 'full'"),
        ({"learning_rate": -1}, ValueError, "learning_rate must be positive"),
        ({"degrade": mm.Pepper}, TypeError, "degrade must be a degradation"),
        ({"degrade": lambda x: x[1:]}, ValueError, "degrade must return floats of its"),
        ({"seconds": 0}, ValueError, "seconds must be positive"),
        ({"loss": "l1"}, ValueError, "loss must be one of 'squared'"),
        ({"validation": 1}, ValueError, "validation must be a fraction"),
        ({"checkpoint": "state"}, ValueError, "checkpoint must end in .npz"),
        ({"patch": 0}, ValueError, "patch must be at least 1"),
        ({"rng": "seed"}, TypeError, "rng must be"),
    ],
)
def test_invalid_fit_argument_raises(options, error, message):
    with pytest.raises(error, match=message):
        make_small_net().fit(**{"images": IMAGE, "degrade": HALF_PEPPER, **QUICK_FIT, **options})
