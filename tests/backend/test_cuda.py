"""Devices, streams and graphs. The kernels' results are tested with every other back end's."""

import re
import runpy
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import maxmorph as mm
from tests.support import cuda_emulator
from tests.support.generators import make_random_net, make_random_units
from tests.support.reference_models import assert_close

CSRC = Path(__file__).parents[2] / "csrc"
PEPPER = mm.Pepper(0.5)


@pytest.fixture
def image(rng):
    return rng.random((40, 50), np.float32)


def test_out_may_be_the_input_or_overlap_it(cupy, rng, image):
    net, buffer = make_random_net(rng), cupy.asarray(image)
    assert net(buffer, out=buffer) is buffer
    assert_close(buffer.get(), net(image))
    buffer = cupy.asarray(image)
    assert_close(net(buffer[:-3], out=buffer[3:]).get(), net(image[:-3]))


def test_nothing_is_written_around_out(cupy, rng, image):
    surroundings = cupy.full((80, 120), -7, np.float32)
    make_random_net(rng)(cupy.asarray(image), out=surroundings[10:50, 20:70])
    assert (surroundings.get() == -7).sum() == surroundings.size - image.size


def test_arrays_on_another_device_are_rejected(cupy, rng, image):
    weights, _ = make_random_units(rng, 3, (3, 3))
    on_gpu = cupy.asarray(image)
    assert_close(mm.convex_filter(on_gpu, weights).get(), mm.convex_filter(image, weights))
    for name, call in {
        "weights": lambda: mm.convex_filter(image, cupy.asarray(weights)),
        "out": lambda: mm.convex_filter(on_gpu, weights, out=image),
        "missing": lambda: mm.FilterNet()(on_gpu, missing=image > 0.5),
        "output": lambda: mm.ndimage.grey_erosion(on_gpu, 3, output=image),
        "mask": lambda: mm.ndimage.binary_erosion(on_gpu, mask=image),
        "gradient": lambda: mm.filter_backward(image, on_gpu, weights, on_gpu),
        "images": lambda: mm.FilterNet().fit(on_gpu, degrade=PEPPER, device="cpu"),
    }.items():
        with pytest.raises(TypeError, match=f"^{name} must be .*device"):
            call()


def test_cupy_example_restores_its_batch(cupy, capsys):
    runpy.run_path(str(CSRC.parent / "examples" / "cupy_batch.py"))
    corrupted, restored = map(float, re.findall(r"([\d.]+) dB", capsys.readouterr().out))
    assert restored > corrupted + 15


def test_pretrained_model_and_psnr_match_the_cpu(cupy, photo):
    colour = np.dstack([photo[:30, :40], photo[100:130, :40], photo[200:230, :40]])
    noisy, net = PEPPER(cupy.asarray(colour), rng=0), mm.load("pepper")
    expected = net(PEPPER(colour, rng=0))
    restored = net(noisy)
    assert np.abs(restored.get().astype(int) - expected).max() <= 1
    psnr = mm.metrics.psnr(restored, cupy.asarray(colour))
    assert psnr == pytest.approx(mm.metrics.psnr(expected, colour), abs=0.05)


def test_uniform_regions_and_wide_holes_match_the_cpu(cupy, photo):
    image, hole = mm.SaltAndPepper(0.3)(photo[:30, :40], rng=0), np.zeros((30, 40), bool)
    image[:, :10], hole[5:25, 12:30] = 255, True
    net = mm.FilterNet(window=5, units=25, keep_undamaged=True)
    net.fills = ("black", "white")
    assert_close(net(cupy.asarray(image)).get(), net(image), 0.005)
    result = net(cupy.asarray(image), missing=cupy.asarray(hole)).get()
    assert_close(result, net(image, missing=hole), 0.005)


def test_data_outside_the_data_range_is_rejected(cupy, rng):
    with pytest.raises(ValueError, match="data_range"):
        make_random_net(rng)(cupy.asarray(255 * rng.random((80, 80))))


def test_results_are_bitwise_reproducible_across_threads(cupy, rng):
    image, gradient = (cupy.asarray(x) for x in rng.random((2, 3, 60, 70), np.float32))
    weights, bias = make_random_units(rng, 20, (7, 7))

    def run_both_passes(_):
        result, index = mm.convex_filter(image, weights, bias, return_index=True)
        return [x.get() for x in (result, *mm.filter_backward(gradient, image, weights, index))]

    with ThreadPoolExecutor(2) as executor:
        first, *others = executor.map(run_both_passes, range(3))
    for other in others:
        np.testing.assert_equal(other, first)


def test_a_call_can_be_captured_in_a_graph(cupy, rng, image):
    weights, bias = (cupy.asarray(x) for x in make_random_units(rng, 20, (7, 7)))
    source, out = cupy.asarray(image), cupy.empty(image.shape, np.float32)
    expected = mm.convex_filter(2 * source, weights, bias).get()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        mm.convex_filter(source, weights, bias, out=out)
        graph = stream.end_capture()
        source *= 2
        graph.launch()
        np.testing.assert_array_equal(out.get(), expected)


def test_in_place_morphology_can_be_captured_in_a_graph(cupy, image):
    source, expected = cupy.asarray(image), mm.ndimage.grey_closing(2 * image, footprint=mm.disk(3))
    mm.ndimage.grey_closing(source, 3)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        mm.ndimage.grey_closing(source, footprint=mm.disk(3), output=source)
        graph = stream.end_capture()
        source *= 2
        graph.launch()
        np.testing.assert_array_equal(source.get(), expected)


def test_work_goes_to_the_arrays_device_and_its_current_stream(emulated_cupy, rng, image):
    net, stream = make_random_net(rng, bias=False), emulated_cupy.cuda.Stream()
    with emulated_cupy.cuda.Device(1):
        on_gpu = emulated_cupy.asarray(image)
        net(on_gpu)  # runs the probes, and uploads the weights
        stream.__enter__()
    before = emulated_cupy.state.synchronisations
    try:
        assert net(on_gpu).device.id == 1
        assert cuda_emulator.get_last_launch() == (1, stream.ptr)
        mm.ndimage.white_tophat(on_gpu[::2], 3), mm.ndimage.binary_hit_or_miss(on_gpu)
        assert cuda_emulator.get_last_launch() == (1, stream.ptr)
        mm.ndimage.grey_dilation(emulated_cupy.asarray(image), 3)
        assert cuda_emulator.get_last_launch() == (0, 0)
        assert emulated_cupy.state.synchronisations == before
    finally:
        emulated_cupy.state.streams.clear()


@pytest.mark.cuda
@pytest.mark.parametrize("cupy", ["cuda"], indirect=True)
class TestRealHardware:
    @pytest.mark.parametrize("gpu_index", [0, 1])
    def test_a_call_waits_for_earlier_work_on_its_stream(self, cupy, rng, image, gpu_index):
        if gpu_index >= cupy.cuda.runtime.getDeviceCount():
            pytest.skip("the machine has one GPU")
        net = make_random_net(rng, bias=False)
        with cupy.cuda.Device(gpu_index), cupy.cuda.Stream(non_blocking=True):
            source, delay_buffer = cupy.asarray(image), cupy.zeros(2**28, np.float32)
            net(source)
            for _ in range(128):
                delay_buffer += 1
            source *= delay_buffer[-1]
            assert_close(net(source).get(), 128 * net(image))

    def test_more_than_2_to_the_31_elements_are_addressed(self, cupy, rng):
        corner = rng.integers(256, size=(50, 210), dtype=np.uint8)
        image = cupy.zeros((2**16 + 64, 2**15), np.uint8)
        image[-50:, -210:] = cupy.asarray(corner)
        net = make_random_net(rng, ["convex"], bias=False)
        assert np.abs(net(image)[-40:, -200:].get() - net(corner)[10:, 10:].astype(int)).max() <= 1


def make_kernels(driver):
    return types.SimpleNamespace(
        get_driver_version=lambda: driver, get_runtime_version=lambda: 13000
    )


@pytest.mark.parametrize(
    ("modules", "message"),
    [
        ({"maxmorph._cuda": None}, "built without CUDA.*nvcc"),
        ({"maxmorph._cuda": make_kernels(0)}, "no NVIDIA driver: install"),
        ({"maxmorph._cuda": make_kernels(12080)}, "only CUDA 12: install one for CUDA 13"),
        ({"maxmorph._cuda": make_kernels(13000), "cupy": None}, "pip install cupy-cuda13x"),
    ],
)
def test_error_names_the_missing_component(monkeypatch, image, modules, message):
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    with pytest.raises(RuntimeError, match=message):
        mm.FilterNet().fit(image, degrade=PEPPER, device="cuda")


def test_nonexistent_gpu_is_rejected(cupy, image):
    with pytest.raises(ValueError, match="not cuda:99"):
        mm.FilterNet().fit(image, degrade=PEPPER, device="cuda:99")
