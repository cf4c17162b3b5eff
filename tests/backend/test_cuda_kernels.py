"""The GPU kernels' specialised paths, their probes at first use, and their machine code."""

import ctypes
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

import maxmorph as mm
from bench.support import disassembly
from maxmorph._backend import cuda
from maxmorph._backend.device import CPU
from maxmorph._diagnostics import self_test
from maxmorph._maxout.kernels import make_layer_spec, run_forward
from maxmorph._maxout.packing import pack_layers
from tests.support import cuda_emulator
from tests.support.generators import make_random_net
from tests.support.reference_models import assert_close

ROOT = Path(__file__).parents[2]
DIAMOND = ndimage.iterate_structure(ndimage.generate_binary_structure(2, 1), 3)
COMPACT_FOOTPRINTS = [
    *(np.ones(shape, bool) for shape in [(3, 3), (1, 9), (7, 1), (9, 5), (3, 33)]),
    *(mm.disk(radius) for radius in (1, 2, 3, 4)),
    DIAMOND,
    np.pad(np.ones((5, 1), bool), [(0, 0), (2, 2)])
    | np.pad(np.ones((1, 5), bool), [(2, 2), (0, 0)]),
]
# Each lacks one property of a compact element: symmetry, convexity, or the centre.
OTHER_FOOTPRINTS = [
    np.ones((2, 4), bool),
    np.tri(3, dtype=bool),
    ~mm.disk(2),
    np.eye(3, dtype=bool),
]


@pytest.mark.parametrize("dtype", ["?", "u1", "i1", "u2", "i2", "f4"])
@pytest.mark.parametrize("shape", [(70, 496), (9, 501), (2, 3), (11, 176, 3), (6, 35, 4)], ids=str)
def test_small_elements_match_the_cpu_at_any_alignment(cupy, rng, dtype, shape):
    values = rng.integers(-(2**15), 2**15, 1 + np.prod(shape))
    values = (values > 0 if dtype == "?" else values).astype(dtype)
    modes = ["reflect", "mirror", "nearest", "wrap", "constant"]
    for index, footprint in enumerate(COMPACT_FOOTPRINTS + OTHER_FOOTPRINTS):
        name, start = ("minimum_filter", "maximum_filter")[index % 2], int(rng.random() < 0.3)
        options = {"footprint": footprint, "mode": rng.choice(modes), "cval": 1, "axes": (0, 1)}
        image, on_gpu = (
            array[start:][: values.size - 1].reshape(shape)
            for array in (values, cupy.asarray(values))
        )
        actual = getattr(mm.ndimage, name)(on_gpu, **options).get()
        np.testing.assert_array_equal(actual, getattr(mm.ndimage, name)(image, **options))


@pytest.mark.parametrize("radius", [2, 20])
def test_morphology_passes_its_element_with_the_launch(emulated_cupy, rng, radius):
    image, before = emulated_cupy.asarray(rng.random((9, 9))), cuda_emulator.get_launch_count()
    mm.ndimage.grey_dilation(image, footprint=mm.disk(radius))
    assert cuda_emulator.get_launch_count() - before == 1


def test_element_too_large_for_the_launch_parameters_matches_the_cpu(cupy, rng):
    image, heights = rng.random((20, 30)), rng.random((25, 25))
    actual = mm.ndimage.grey_dilation(cupy.asarray(image), structure=heights).get()
    np.testing.assert_array_equal(actual, mm.ndimage.grey_dilation(image, structure=heights))


def make_averaging_layers(rng, gain=1):
    """Return two layers with a skip connection. `gain` scales the hidden activations."""
    first, second = rng.random((4, 8, 3, 5, 5)), rng.random((3, 6, 7, 3, 3))
    first, second = (x / x.sum((2, 3, 4), keepdims=True) for x in (first, second))
    second[:, :, :4] /= gain
    return [
        make_layer_spec(first * gain),
        make_layer_spec(second, is_concave=True, has_skip=True),
    ]


def filter_image(device, layers, image):
    output = device.xp.empty(image.shape, image.dtype)
    run_forward(device, device.xp.asarray(image), layers, "mirror", 0, output)
    return output if device is CPU else output.get()


@pytest.mark.parametrize(("gain", "allows_float16"), [(1, True), (1e4, False), (1e-9, False)])
def test_8_bit_results_use_float16_only_where_it_is_accurate(cupy, rng, gain, allows_float16):
    gpu, layers = cuda.open_gpu(None), make_averaging_layers(rng, gain)
    image = rng.integers(256, size=(3, 40, 70), dtype=np.uint8)
    packed = pack_layers(gpu, layers, image.dtype)
    assert [layer.allows_float16 for layer in packed] == [allows_float16] * 2
    difference = filter_image(gpu, packed, image) - filter_image(CPU, layers, image).astype(int)
    assert np.abs(difference).max() <= 1
    assert (np.count_nonzero(difference) > 20) == allows_float16


def test_float16_error_is_measured_in_the_first_call_on_a_gpu(cupy, rng, monkeypatch):
    monkeypatch.setattr(cuda.Gpu, "run_probes", lambda self: [])
    gpu = cuda.open_gpu(None)
    gpu.tensor_cores = None
    packed = pack_layers(gpu, make_averaging_layers(rng, 1e4), np.dtype(np.uint8))
    assert not any(layer.allows_float16 for layer in packed)


def test_cached_layers_do_not_use_the_allocator_of_the_caller(cupy, rng):
    with cupy.cuda.using_allocator(lambda size: pytest.fail(f"{size} bytes were allocated")):
        packed = pack_layers(cuda.open_gpu(None), make_averaging_layers(rng), np.dtype(np.float32))
    assert all(layer.packed_weights is not None for layer in packed)


@pytest.mark.parametrize("gain", [1, 1e4, 1e-9, 1e9])
def test_other_results_keep_float32_accuracy(cupy, rng, gain):
    gpu, layers = cuda.open_gpu(None), make_averaging_layers(rng, gain)
    packed = pack_layers(gpu, layers, np.dtype(np.uint8))
    image = 255 * rng.random((3, 40, 70), np.float32)
    assert_close(filter_image(gpu, packed, image), filter_image(CPU, layers, image), 1e-5)


@pytest.mark.parametrize("offset", [30_000, -30_000])
def test_an_offset_costs_tensor_cores_no_accuracy(cupy, rng, offset):
    gpu = cuda.open_gpu(None).with_tensor_cores(cuda.TensorCores.WHERE_POSSIBLE)
    layers = make_averaging_layers(rng)
    image = 100 * rng.random((3, 20, 70), np.float32)
    actual = filter_image(gpu, pack_layers(gpu, layers, image.dtype), image + offset)
    # The spacing of float32 is 0.002 there.
    assert np.abs(actual - offset - filter_image(CPU, layers, image)).max() < 0.008


FILTER_ON_GPU = """
import cupy, numpy as np, maxmorph as mm
from maxmorph._backend import cuda
cuda.open_gpu(None).tensor_cores = cuda.TensorCores.WHERE_POSSIBLE
image, weights = np.random.default_rng(0).random((2, 49, 11, 11), np.float32)
actual = mm.convex_filter(cupy.asarray(image[0]), weights).get()
np.testing.assert_allclose(actual, mm.convex_filter(image[0], weights), 2e-5)
"""


@pytest.mark.cuda
@pytest.mark.parametrize("cupy", ["cuda"], indirect=True)
def test_ptx_alone_matches_the_cpu(cupy):
    """GPUs newer than the build compile the PTX. CuPy launches no kernel of its own here."""
    environment = os.environ | {"CUDA_FORCE_PTX_JIT": "1"}
    process = subprocess.run(
        [sys.executable, "-c", FILTER_ON_GPU], env=environment, capture_output=True
    )
    assert process.returncode == 0, process.stderr.decode()


def test_first_use_runs_the_probes_and_enables_tensor_cores(cupy):
    gpu = cuda.open_gpu(None)
    gpu.tensor_cores = None
    mm.ndimage.grey_dilation(cupy.zeros((4, 4)), 3)
    assert gpu.tensor_cores is cuda.TensorCores.WHERE_FASTER


def test_self_test_covers_every_kernel_and_passes(cupy):
    gpu = cuda.open_gpu(None)
    assert all(check.passed for check in self_test.check_kernels(gpu))
    exported = {name for name in dir(gpu.kernels) if not name.startswith(("_", "get_"))}
    assert exported - {result.probe.kernel for result in gpu.run_probes()} == {"pack_weights"}


def find_barriers():
    for path in sorted(ROOT.glob("csrc/cuda/**/*.*")):
        for line_number, line in enumerate(path.read_text().splitlines(), 1):
            if "__syncthreads()" in line:
                yield path.name, line_number


def test_tensor_cores_that_fail_their_probe_are_not_used(emulated_cupy, monkeypatch, rng):
    monkeypatch.setattr(cuda, "_FLOAT16_TOLERANCE", 0)
    gpu, image = cuda.open_gpu(None), rng.random((40, 50), np.float32)
    gpu.tensor_cores, net = None, make_random_net(rng, units=49)
    with pytest.warns(UserWarning, match="failed its probe"):
        assert_close(net(emulated_cupy.asarray(image)).get(), net(image))
    assert gpu.tensor_cores is cuda.TensorCores.NEVER


def test_kernel_without_a_fallback_raises_after_a_failed_probe(emulated_cupy):
    drop_barrier = cuda_emulator.get_controls().emulator_drop_barrier
    cuda.open_gpu(None).tensor_cores, image = None, emulated_cupy.zeros((4, 4))
    drop_barrier(b"kernel.cu", min(n for name, n in find_barriers() if name == "kernel.cu"))
    try:
        with pytest.raises(RuntimeError, match="morphology kernel gives wrong results"):
            mm.ndimage.grey_dilation(image, 3)
    finally:
        drop_barrier(b"", 0)
    assert not mm.convex_filter(image, np.ones((1, 1, 1))).get().any()


def test_driver_too_old_for_the_ptx_is_named(emulated_cupy):
    status = ctypes.c_int.in_dll(cuda_emulator.get_controls(), "emulator_launch_status")
    status.value = 3  # cudaErrorUnsupportedPtxVersion
    try:
        with pytest.raises(RuntimeError, match="driver is too old for the PTX"):
            mm.ndimage.grey_dilation(emulated_cupy.zeros((4, 4)), 3)
    finally:
        status.value = 0


PROBE_WITHOUT_BARRIER = """
import sys
from maxmorph._backend import cuda
from tests.support import backends, cuda_emulator
with backends.use_gpu_library("emulator"):
    cuda_emulator.get_controls().emulator_drop_barrier(sys.argv[1].encode(), int(sys.argv[2]))
    print("running", flush=True)
    print(all(result.passed for result in cuda.open_gpu(None).run_probes()))
"""


@pytest.mark.slow
@pytest.mark.emulator
@pytest.mark.parametrize(("name", "line_number"), [("none", 0), *find_barriers()])
def test_probes_detect_each_missing_barrier(name, line_number):
    """In a subprocess, since an index read from poisoned memory may crash it."""
    command = [sys.executable, "-c", PROBE_WITHOUT_BARRIER, name, str(line_number)]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    verdict = process.stdout.partition("running\n")[2].strip()
    has_crashed = "running" in process.stdout and (
        process.returncode < 0 or "CUDA: deadlock" in process.stderr
    )
    assert verdict == str(name == "none") or (has_crashed and name != "none"), process.stderr


@pytest.mark.skipif(not importlib.util.find_spec("maxmorph._cuda"), reason="built without CUDA")
def test_each_architecture_has_machine_code_without_spills():
    stack_bytes = disassembly.read_stack_bytes()
    architectures = {architecture for architecture, _ in stack_bytes}
    assert architectures >= {"sm_80", "sm_87", "sm_90a", "sm_100", "sm_120"}
    assert any("tensor_core_kernel" in kernel for _, kernel in stack_bytes)
    assert not {key: size for key, size in stack_bytes.items() if size}
