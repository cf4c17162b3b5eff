"""GPU arrays, streams and allocators of other libraries.

Tests with the `cupy` fixture also run under the emulator. Those marked `cuda` need hardware.
"""

import os
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import maxmorph as mm
from maxmorph._arrays.namespace import may_share_memory
from maxmorph._backend.dispatch import dispatch
from tests.support import backends
from tests.support.generators import make_random_net, make_random_units
from tests.support.reference_models import assert_close

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

PRODUCER_STREAM = 0x5550
LEGACY_STREAM = 1
SLEEP_CYCLES = 5 * 10**8


class InterfaceArray:
    """An array of another library that has `__cuda_array_interface__` alone, as Numba's has."""

    def __init__(self, array, stream=None, is_read_only=False):
        self.owner, interface = array, array.__cuda_array_interface__
        data = interface["data"][0], is_read_only
        self.__cuda_array_interface__ = interface | {"stream": stream, "data": data}

    def __array__(self, dtype=None, copy=None):
        raise AssertionError("the array was copied to the host")


class DLPackArray:
    """An array of another library that has DLPack and the array API, as JAX's has."""

    def __init__(self, array):
        self.array, self.consumer_streams = array, []

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, stream=None, **options):
        self.consumer_streams.append(stream)
        return self.array.__dlpack__(stream=stream, **options)

    def __array_namespace__(self):
        return types.SimpleNamespace(from_dlpack=DLPackArray)

    __array__ = InterfaceArray.__array__


@pytest.fixture
def image(rng):
    return mm.Pepper(0.3)(rng.random((40, 50), np.float32) + 0.01, rng)


@pytest.fixture(params=["filter", "net", "ndimage"])
def apply(request, rng):
    """A public function as apply(image, out=None)."""
    if request.param == "ndimage":
        return lambda image, out=None: mm.ndimage.grey_dilation(image, 5, output=out, axes=(-2, -1))
    if request.param == "net":
        return make_random_net(rng, window=(5, 5), bias=False)
    weights, bias = make_random_units(rng, 16, (5, 5))
    return lambda image, out=None: mm.convex_filter(image, weights, bias, out=out)


@pytest.fixture
def real_cupy():
    pytest.importorskip("cupy")
    with backends.use_gpu_library("cuda") as cupy:
        yield cupy


@pytest.fixture
def torch(real_cupy):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    return torch


def test_overlap_of_separately_imported_views_is_detected(cupy):
    array = cupy.zeros((6, 8), np.float32)
    first, second, third = (
        cupy.asarray(InterfaceArray(x)) for x in (array[:3], array[2:], array[3:])
    )
    assert not cupy.may_share_memory(first, second)
    assert may_share_memory(first, second)
    assert may_share_memory(first[::-1, ::-1], second[:1, :1])
    assert not may_share_memory(first, third)
    assert not may_share_memory(third[::-1], first)
    assert not may_share_memory(first[:0], first)


def test_out_may_overlap_an_imported_input(cupy, apply, rng):
    stack = rng.random((3, 70, 140), np.float32)
    on_gpu = cupy.asarray(stack)
    source, out = (cupy.asarray(InterfaceArray(x)) for x in (on_gpu[:-1], on_gpu[1:]))
    apply(source, out=out)
    assert_close(out.get(), apply(stack[:-1]))


def test_foreign_gpu_arrays_stay_on_their_gpu(cupy, apply, image):
    expected = apply(image)
    assert_close(apply(InterfaceArray(cupy.asarray(image))).get(), expected)
    result = apply(DLPackArray(cupy.asarray(image)))
    assert type(result) is DLPackArray
    assert_close(result.array.get(), expected)
    out = InterfaceArray(cupy.zeros(image.shape, np.float32))
    assert apply(InterfaceArray(cupy.asarray(image)), out=out) is out
    assert_close(out.owner.get(), expected)


def test_foreign_gpu_arrays_are_never_copied_or_written_unasked(cupy, image):
    foreign = InterfaceArray(cupy.asarray(image), is_read_only=True)
    with pytest.raises(ValueError, match=r"^out must be writeable"):
        dispatch(mm.convex_filter, foreign, {"weights": [[[1]]], "out": foreign})
    with pytest.raises(TypeError, match=r"^b must be a NumPy or CuPy array"):
        mm.metrics.psnr(image, foreign)


@pytest.mark.emulator
def test_work_is_ordered_between_the_producers_earlier_and_later_work(emulated_cupy, image):
    waits, array = emulated_cupy.state.stream_waits, emulated_cupy.asarray(image)

    def record_waits(foreign):
        waits.clear()
        dispatch(lambda view: waits.append("work"), foreign, {})
        return list(waits)

    with emulated_cupy.cuda.Stream(non_blocking=True) as stream:
        named = record_waits(InterfaceArray(array, PRODUCER_STREAM))
        assert named == [("host", PRODUCER_STREAM), "work", (PRODUCER_STREAM, stream.ptr)]
        unnamed = record_waits(InterfaceArray(array))
        assert unnamed == [(stream.ptr, LEGACY_STREAM), "work", ("host", stream.ptr)]
        assert record_waits(exporter := DLPackArray(array)) == ["work", ("host", stream.ptr)]
        assert exporter.consumer_streams == [stream.ptr]


def test_psnr_on_a_gpu_that_is_not_current(cupy, image):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    with cupy.cuda.Device(1):
        first, second = cupy.asarray(image), cupy.asarray(image / 2)
    assert mm.metrics.psnr(first, second) == pytest.approx(mm.metrics.psnr(image, image / 2))


def test_numpy_mask_with_cupy_dask_chunks(cupy, rng):
    da = pytest.importorskip("dask.array")
    net, stack = make_random_net(rng, window=(3, 3)), rng.random((2, 30, 30), np.float32)
    missing = rng.random((30, 30)) < 0.3
    chunks = da.from_array(stack, (1, 30, 30)).map_blocks(cupy.asarray, dtype=np.float32)
    delayed = net(chunks, missing=missing).to_delayed().ravel()
    blocks = [block.compute(scheduler="synchronous").get() for block in delayed]
    assert_close(np.concatenate(blocks), net(stack, missing=missing))


@pytest.mark.cuda
def test_out_may_overlap_a_view_of_a_tensor(real_cupy, torch, apply):
    for view in real_cupy.from_dlpack, lambda tensor: tensor:
        stack = torch.rand(33, 1024, 1024, device="cuda")
        expected = apply(stack[:-1].clone())
        apply(view(stack[:-1]), out=view(stack[1:]))
        assert torch.equal(stack[1:], expected)


@pytest.mark.cuda
@pytest.mark.parametrize("has_stream", [False, True])
def test_numba_array_is_read_after_its_producer(real_cupy, torch, apply, image, has_stream):
    numba_cuda = pytest.importorskip("numba.cuda")
    stream = numba_cuda.stream() if has_stream else 0
    source = numba_cuda.to_device(image)
    array = numba_cuda.to_device(np.zeros_like(image), stream)
    handle = array.__cuda_array_interface__.get("stream")
    producer = torch.cuda.ExternalStream(handle) if has_stream else torch.cuda.default_stream()
    with real_cupy.cuda.Stream(non_blocking=True):
        apply(array)  # loads the kernels, which synchronises
        with torch.cuda.stream(producer):
            torch.cuda._sleep(SLEEP_CYCLES)
            torch.as_tensor(array, device="cuda").copy_(torch.as_tensor(source, device="cuda"))
        result = apply(array)
        assert isinstance(result, real_cupy.ndarray)
        assert_close(result.get(), apply(image))
        assert apply(array, out=array) is array
    assert_close(array.copy_to_host(), apply(image))


@pytest.mark.cuda
def test_jax_array_gives_a_jax_array_on_its_gpu(real_cupy, apply, image):
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("JAX has no GPU")
    with real_cupy.cuda.Stream(non_blocking=True):
        array = jax.numpy.asarray(image) * 2
        result = apply(array)
    assert isinstance(result, jax.Array)
    assert result.devices() == array.devices()
    assert_close(np.asarray(result), apply(image * 2))
    with pytest.raises(ValueError, match="must be writeable"):
        apply(array, out=array)


@pytest.mark.cuda
def test_record_stream_protects_a_result(torch, apply):
    image = torch.rand(2048, 2048, device="cuda")
    expected, writer, reader = apply(image).clone(), torch.cuda.Stream(), torch.cuda.Stream()
    copy = torch.empty_like(expected)
    torch.full_like(image, -7), torch.cuda._sleep(1), copy.copy_(image)  # loads the kernels
    torch.cuda.synchronize()
    with torch.cuda.stream(writer):
        result = apply(image)
    reader.wait_stream(writer)
    with torch.cuda.stream(reader):
        torch.cuda._sleep(SLEEP_CYCLES)
        copy.copy_(result)
    result.record_stream(reader)
    address = result.data_ptr()
    del result
    with torch.cuda.stream(writer):
        later = [torch.full_like(image, -7) for _ in range(4)]
    torch.cuda.synchronize()
    assert address not in [tensor.data_ptr() for tensor in later]
    assert torch.equal(copy, expected)


@pytest.mark.cuda
def test_tensors_in_bfloat16_pinned_memory_and_inference_mode(torch, apply, image):
    expected, tensor = apply(image), torch.tensor(image, device="cuda")
    assert_close(apply(tensor.cpu().pin_memory()).numpy(), expected)
    assert_close(apply(tensor.bfloat16()).float().cpu().numpy(), expected, 0.05)
    with torch.inference_mode():
        clone = tensor.clone()
        assert_close(apply(clone, out=clone).cpu().numpy(), expected)
        assert apply(tensor[None][:0]).shape == (0, *image.shape)


@pytest.mark.cuda
def test_torch_cuda_graph_replays_a_training_step(torch, rng, image):
    import maxmorph.torch as mt

    module = mt.from_net(make_random_net(rng, window=(5, 5), keep_undamaged=True)).cuda()
    batch, stream = torch.tensor(image, device="cuda")[None, None], torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(2):
            module.zero_grad()
            module(batch).square().sum().backward()
    torch.cuda.synchronize()
    expected = [parameter.grad.cpu().numpy() for parameter in module.parameters()]
    module.zero_grad()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        module(batch).square().sum().backward()
    graph.replay()
    for parameter, gradient in zip(module.parameters(), expected, strict=True):
        assert_close(parameter.grad.cpu().numpy(), gradient)


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore")  # Inductor's own deprecations
def test_torch_compile_with_cuda_graphs(torch, image):
    import maxmorph.torch as mt

    module = mt.from_net(mm.load("salt-and-pepper")).cuda()
    batch = torch.tensor(image, device="cuda")[None, None]
    with torch.no_grad():
        # The compiled module runs first, so that it fills the caches of constant layers.
        compiled = torch.compile(module, mode="reduce-overhead")
        results, expected = [compiled(batch).cpu() for _ in range(4)], module(batch).cpu()
    assert_close(results[-1].numpy(), expected.numpy(), 1e-4)


COMPARE_WITH_CPU = """
import contextlib, sys
import cupy, numpy as np, torch
import maxmorph as mm
from tests.support.reference_models import assert_close

if "async-pool" in sys.argv:
    cupy.cuda.set_allocator(cupy.cuda.MemoryAsyncPool().malloc)
image = mm.Pepper(0.3)(np.random.default_rng(0).random((200, 300), np.float32), rng=0)
for apply in mm.load("pepper"), lambda x: mm.ndimage.grey_dilation(x, footprint=mm.disk(4)):
    expected = apply(image)
    assert_close(apply(cupy.asarray(image)).get(), expected, 1e-4)
    for context in contextlib.nullcontext(), torch.cuda.stream(torch.cuda.Stream()):
        with context:
            tensor = torch.tensor(image / 2, device="cuda")
            torch.cuda._sleep(10**8)
            assert_close(apply(tensor * 2).cpu().numpy(), expected, 1e-4)
net = mm.FilterNet(window=5, units=9)
net.fit([image + 0.01], degrade=mm.Pepper(0.3), steps=60, device="cuda", progress=False)
print("passed")
"""


@pytest.mark.cuda
@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize(
    ("name", "variables"),
    [
        ("per-thread-stream", {"CUPY_CUDA_PER_THREAD_DEFAULT_STREAM": "1"}),
        ("async-pool", {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}),
    ],
)
def test_process_wide_stream_and_allocator_settings(name, variables):
    process = subprocess.run(
        [sys.executable, "-c", COMPARE_WITH_CPU, name],
        cwd=Path(__file__).parents[2],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert process.stdout == "passed\n", process.stderr
