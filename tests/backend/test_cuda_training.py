"""Training on a GPU."""

import numpy as np
import pytest

import maxmorph as mm
from maxmorph._backend import cuda
from maxmorph._backend.device import CPU, RIDGE
from tests.support import cuda_emulator
from tests.support.generators import make_random_net
from tests.support.reference_models import assert_close

PEPPER = mm.Pepper(0.5)


@pytest.fixture
def image(rng):
    return rng.random((40, 50), np.float32)


@pytest.mark.parametrize("rank", [3, 30])
def test_newton_schulz_agrees_with_the_eigensolver(cupy, rng, rank):
    factors = rng.normal(size=(2, rank, 30)) * np.logspace(0, -4, 30)
    matrices = factors.swapaxes(1, 2) @ factors
    matrices = matrices / np.trace(matrices, 0, 1, 2)[:, None, None] + RIDGE * np.eye(30)
    roots = cuda.open_gpu(None).compute_inverse_root(cupy.asarray(matrices)).get()
    assert_close(roots, CPU.compute_inverse_root(matrices), 1e-5)


@pytest.mark.parametrize("optimizer", ["full", "eigenbasis", "diagonal"])
@pytest.mark.parametrize("pairs", [False, True])
def test_training_loss_matches_the_cpu_at_each_step(cupy, photo, optimizer, pairs):
    images = [photo[:90, :100], photo[200:210, 300:330] / 255]
    options = {"steps": 40, "patch": 16, "batch": 3, "rng": 0, "optimizer": optimizer}
    if pairs:
        options["targets"] = [np.roll(image, 1, 0) for image in images]
    else:
        options["degrade"] = mm.Pepper((0.2, 0.6))
    on_cpu, on_gpu = (
        make_random_net(np.random.default_rng(0), window=(3, 3), units=4) for _ in "12"
    )
    on_cpu.keep_undamaged = on_gpu.keep_undamaged = not pairs
    expected = on_cpu.fit(images, **options).loss
    np.testing.assert_allclose(on_gpu.fit(images, device="cuda", **options).loss, expected, 0.02)
    assert_close(on_gpu.layers[0].weights, on_cpu.layers[0].weights, 0.02)


@pytest.mark.parametrize(
    ("degrade", "loss"),
    [
        (mm.Salt(0.2), "squared"),
        (mm.SaltAndPepper((0.1, 0.3)), "absolute"),
        (mm.RandomImpulse((0.1, 0.3)), "rms"),
        (mm.Text(size=10), "squared"),
    ],
    ids=str,
)
def test_named_degradations_train_on_the_gpu(cupy, photo, tmp_path, degrade, loss):
    options = {"steps": 20, "patch": 16, "batch": 2, "rng": 0, "loss": loss, "validation": 0.2}
    photo = photo[:120, :160]
    on_cpu, on_gpu = (
        make_random_net(np.random.default_rng(0), window=(3, 3), units=4) for _ in "12"
    )
    expected = on_cpu.fit(photo, degrade=degrade, **options)
    options["checkpoint"] = tmp_path / "state.npz"
    history = on_gpu.fit(photo, degrade=degrade, device="cuda", **options)
    np.testing.assert_allclose(history.loss, expected.loss, 0.02)
    assert history.validation == pytest.approx(expected.validation, 0.02)
    np.testing.assert_array_equal(degrade(cupy.asarray(photo), 0).get(), degrade(photo, 0))


def test_training_and_pruning_use_the_gpu_of_the_images(emulated_cupy, image):
    with emulated_cupy.cuda.Device(1):
        on_gpu = emulated_cupy.asarray(image)
    net = mm.FilterNet(window=3, units=9, bias=True)
    net.fit(on_gpu, degrade=PEPPER, steps=2, patch=8, batch=1)
    net.prune(on_gpu)
    assert cuda_emulator.get_last_launch()[0] == 1


def test_function_as_degradation_is_rejected(cupy, photo):
    with pytest.raises(TypeError, match="named degradation"):
        mm.FilterNet().fit(photo, degrade=np.sqrt, device="cuda")


def train_and_restore(cupy, photo, step_count):
    net = mm.FilterNet(window=5, units=9)
    net.fit(cupy.asarray(photo), degrade=PEPPER, steps=step_count, patch=32, batch=2, rng=0)
    return net(PEPPER(photo, rng=1))


def test_training_on_gpu_images_is_bitwise_reproducible(cupy, photo):
    np.testing.assert_array_equal(*(train_and_restore(cupy, photo, 20) for _ in range(2)))


@pytest.mark.cuda
@pytest.mark.parametrize("cupy", ["cuda"], indirect=True)
def test_training_on_gpu_images_converges(cupy, photo):
    assert mm.metrics.psnr(train_and_restore(cupy, photo, 400), photo) > 22


def test_divergence_keeps_the_last_finite_weights(cupy, photo):
    net, options = mm.FilterNet(window=3, units=9), {"steps": 5, "patch": 16, "batch": 1}
    with pytest.raises(FloatingPointError, match="step 2;"):
        net.fit(photo, degrade=PEPPER, learning_rate=1e30, device="cuda", **options)
    assert all(np.isfinite(layer.weights).all() for layer in net.layers)


def test_consecutive_fits_share_a_stream_and_so_its_free_memory(cupy):
    streams = []
    for _ in range(2):
        with cuda.open_gpu(None).capture_graphs():
            streams.append(cupy.cuda.get_current_stream())
    assert streams[0].ptr == streams[1].ptr != cupy.cuda.get_current_stream().ptr


def test_layers_of_many_shapes_train_in_a_graph(cupy, photo):
    net = mm.FilterNet()  # pruning, too, gives each layer its own number of units
    net.layers = [mm.FilterNet(["convex"], window=2, units=k).layers[0] for k in range(2, 11)]
    history = net.fit(photo, degrade=PEPPER, steps=3, patch=8, batch=1, rng=0, device="cuda")
    assert np.isfinite(history.loss).all()


def test_steps_within_a_round_do_not_synchronize(emulated_cupy, photo):
    def count_synchronizations(step_count):
        before = emulated_cupy.state.synchronisations
        net = mm.FilterNet(window=3, units=4)
        net.fit(photo, degrade=PEPPER, steps=step_count, patch=8, batch=1, rng=0, device="cuda")
        return emulated_cupy.state.synchronisations - before

    assert count_synchronizations(100) == count_synchronizations(2) < 15
