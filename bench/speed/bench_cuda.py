"""The GPU kernels beside their hardware floors, PyTorch with cuDNN, and cupyx.scipy.ndimage.

Each timing covers several calls and then waits for the device, so it includes the host's overhead
only where that exceeds the kernels' time.
"""

import functools
import time

import numpy as np
import pytest
import skimage.data

import maxmorph as mm
from maxmorph._backend.cuda import TensorCores, open_gpu

cupy = pytest.importorskip("cupy")

import cupyx.scipy.ndimage  # noqa: E402
import torch  # noqa: E402

from bench.baselines.torch_training import TorchNet, make_training_step  # noqa: E402
from bench.support import disassembly  # noqa: E402

pytestmark = pytest.mark.benchmark(max_time=0.1, min_rounds=5)
# PyTorch keeps its default of TF32 convolutions, which is faster and less accurate than ours.
torch.backends.cudnn.benchmark = True
CALLS_PER_TIMING = 10
NETS = ["paper", "denoise"]
DTYPES = ["float32", "uint8"]
ELEMENTS = {
    "square 3": {"size": 3},
    "disk 2": {"footprint": mm.disk(2)},
    "square 51": {"size": 51},
    "disk 12": {"footprint": mm.disk(12)},
    "heights 7×7": {"structure": np.arange(49, dtype=np.float32).reshape(7, 7) % 5},
    "cube 7": {"size": 7},
    "ball 5": {"footprint": mm.ball(5)},
}


def repeat_and_wait(call, count=CALLS_PER_TIMING):
    for _ in range(count):
        result = call()
    cupy.cuda.runtime.deviceSynchronize()
    return result


@pytest.fixture
def time_on_gpu(compare_timings):
    def run(group, library, call, count=CALLS_PER_TIMING):
        return compare_timings(group, library, lambda: repeat_and_wait(call, count), per=count)

    return run


@functools.cache
def measure_float16_rate():
    """Return the operations per second of a large cuBLAS product."""
    matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.float16)
    repeat_and_wait(lambda: matrix @ matrix, 3)
    start_time = time.perf_counter()
    repeat_and_wait(lambda: matrix @ matrix)
    return 2 * 8192**3 * CALLS_PER_TIMING / (time.perf_counter() - start_time)


@pytest.fixture(scope="session")
def nets(photo):
    """Trained, so that the weights are dense and the argmax units vary as they do in use."""
    paper_net = mm.FilterNet(["convex", "concave"], window=11, units=49, bias=True)
    paper_net.fit(photo, degrade=mm.Pepper(0.5), steps=2000, rng=0, device="cuda")
    return {"paper": paper_net, "denoise": mm.load("denoise")}


@pytest.fixture(scope="session")
def make_input(make_corrupted_photo):
    @functools.cache
    def make(shape, dtype):
        image = make_corrupted_photo(shape)
        return cupy.asarray(np.rint(255 * image).astype(dtype) if dtype == "uint8" else image)

    return make


def time_net(time_on_gpu, net, group, image):
    """Time `net`, and compare a corner of its result with the CPU's."""
    data_range = 255 if image.dtype == np.uint8 else 1
    result = time_on_gpu(group, "maxmorph", lambda: net(image, data_range=data_range))
    expected = net(image[..., :300, :300].get(), data_range=data_range)[..., :200, :200]
    error = np.abs(result[..., :200, :200].get() - expected.astype(np.float64)).max()
    assert error <= (1 if image.dtype == np.uint8 else 2e-5)


def time_step(compare_timings, photo):
    def fit():
        net = mm.FilterNet(bias=True)
        return net.fit(photo, degrade=mm.Pepper(0.5), steps=step_count, rng=0, device="cuda")

    step_count = 5000
    history = compare_timings("a training step on 65,536 pixels", "maxmorph", fit, per=step_count)
    assert history.loss[-100:].mean() < history.loss[0]


def make_noise(shape, dtype):
    return cupy.random.default_rng(0).integers(200, size=shape, dtype=np.uint8).astype(dtype)


class TestHeadline:
    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("name", NETS)
    def test_net(self, time_on_gpu, add_report_line, nets, make_input, name, dtype):
        net, image = nets[name], make_input((4096, 4096), dtype)
        group, pool = f"{name} net, 4096×4096, {dtype}", cupy.cuda.MemoryPool()
        time_net(time_on_gpu, net, group, image)
        with cupy.cuda.using_allocator(pool.malloc):
            repeat_and_wait(lambda: net(image), 1)
        product_count = 1 if dtype == "uint8" else 3
        operations = 2 * product_count * sum(x.weights.size for x in net.layers) * image.size
        add_report_line(
            f"{group}: floor {1e3 * operations / measure_float16_rate():.2f} ms for "
            f"{operations / 1e12:.2f} TFLOP at cuBLAS's {measure_float16_rate() / 1e12:.0f} "
            f"TFLOP/s; {pool.total_bytes() / 2**20:.0f} MB beyond the input"
        )

    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("name", ["square 3", "disk 2"])
    @pytest.mark.parametrize("library", ["maxmorph", "copy (the floor)"])
    def test_dilation(self, time_on_gpu, library, name, dtype):
        image = make_noise((16384, 16384), dtype)
        group = f"dilation, {name}, 16384×16384, {dtype}: {2 * image.nbytes / 2**20:.0f} MB moved"
        dilate = functools.partial(mm.ndimage.grey_dilation, **ELEMENTS[name])
        function = dilate if library == "maxmorph" else lambda array: array.copy()
        result = time_on_gpu(group, library, lambda: function(image))
        expected = function(image[-40:].get())[10:]
        assert np.array_equal(result[-30:].get(), expected)

    def test_step(self, compare_timings, photo):
        time_step(compare_timings, photo)


class TestPyTorch:
    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("name", NETS)
    def test_net(self, time_on_gpu, nets, make_input, name, dtype):
        image = make_input((4096, 4096), dtype)
        time_net(time_on_gpu, nets[name], f"{name} net, 4096×4096, {dtype}", image)

    @pytest.mark.parametrize("is_channels_last", [False, True])
    @pytest.mark.parametrize("is_compiled", [False, True])
    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("name", NETS)
    def test_net_baseline(
        self,
        time_on_gpu,
        add_report_line,
        nets,
        make_input,
        name,
        dtype,
        is_compiled,
        is_channels_last,
    ):
        """For 8-bit results PyTorch works in float16, and is spared the conversions."""
        image = make_input((4096, 4096), "float32")
        precision = torch.float16 if dtype == "uint8" else torch.float32
        module = TorchNet(nets[name], is_channels_last).to("cuda", precision)
        batch = torch.as_tensor(image, device="cuda").to(precision)[None, None]
        module = torch.compile(module, dynamic=False) if is_compiled else module
        group = f"{name} net, 4096×4096, {dtype}"
        library = f"{'compiled' if is_compiled else 'eager'}{', channels last' * is_channels_last}"
        with torch.no_grad():
            result = time_on_gpu(group, library, lambda: module(batch), count=2)
            torch.cuda.reset_peak_memory_stats()
            allocated_bytes = torch.cuda.memory_allocated()
            module(batch)
        megabytes = (torch.cuda.max_memory_allocated() - allocated_bytes) / 2**20
        add_report_line(f"{group}, PyTorch {library}: {megabytes:.0f} MB beyond the input")
        difference = cupy.asarray(result[0, 0].float()) - nets[name](image)
        assert float(abs(difference[50:-50, 50:-50]).max()) < 0.02
        torch.compiler.reset()

    def test_step(self, compare_timings, photo):
        time_step(compare_timings, photo)

    @pytest.mark.parametrize("is_channels_last", [False, True])
    @pytest.mark.parametrize("compile_mode", [None, "default"])
    def test_step_baseline(self, time_on_gpu, nets, photo, compile_mode, is_channels_last):
        """The whole step, with its optimizer, is replayed as one CUDA graph."""
        step = make_training_step(nets["paper"], photo, is_channels_last, "cuda", compile_mode)
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        with torch.cuda.stream(stream):
            repeat_and_wait(step, 3)
        with torch.cuda.graph(graph, stream=stream):
            loss = step()
        library = f"graph{', compiled' * bool(compile_mode)}{', channels last' * is_channels_last}"
        time_on_gpu("a training step on 65,536 pixels", library, graph.replay, count=100)
        assert loss.item() < 0.1
        torch.compiler.reset()


class TestOther:
    @pytest.mark.parametrize("shape", [(64, 512, 512), (512, 512), (1013, 771)], ids=str)
    @pytest.mark.parametrize("dtype", DTYPES)
    def test_net(self, time_on_gpu, nets, make_input, shape, dtype):
        group = f"paper net, {'×'.join(map(str, shape))}, {dtype}"
        time_net(time_on_gpu, nets["paper"], group, make_input(shape, dtype))

    def test_net_with_transfers(self, compare_timings, nets, make_input):
        image, net = make_input((512, 512), "uint8").get(), nets["paper"]
        group = "paper net, 512×512, uint8, with transfers"
        result = compare_timings(group, "maxmorph", lambda: net(cupy.asarray(image)).get())
        assert np.abs(result.astype(int) - net(image)).max() <= 1

    @pytest.mark.parametrize("policy", list(TensorCores)[:3], ids=lambda policy: policy.name)
    @pytest.mark.parametrize(("window", "units"), [(3, 9), (5, 16), (7, 8), (11, 4), (11, 49)])
    def test_cost_model(self, time_on_gpu, monkeypatch, make_input, window, units, policy):
        """WHERE_FASTER should match the faster of the other two."""
        monkeypatch.setattr(open_gpu(None), "tensor_cores", policy)
        image, weights = (
            make_input((2048, 2048), "float32"),
            make_noise((units, window, window), "f4"),
        )
        group, library = f"{window}×{window}, K={units}, 2048×2048", f"tensor cores: {policy.name}"
        result = time_on_gpu(group, library, lambda: mm.convex_filter(image, weights))
        expected = mm.convex_filter(image[:64].get(), weights.get())[:50]
        np.testing.assert_allclose(result[:50].get(), expected, 2e-5)

    @pytest.mark.parametrize("library", ["maxmorph", "cupyx.scipy.ndimage", "copy (the floor)"])
    @pytest.mark.parametrize("dtype", DTYPES)
    @pytest.mark.parametrize("name", ELEMENTS)
    def test_dilation(self, time_on_gpu, name, dtype, library):
        """Each library has the element on the device that it prefers."""
        shape = (256, 256, 256) if name in ("cube 7", "ball 5") else (4096, 4096)
        image, element = make_noise(shape, dtype), ELEMENTS[name]
        on_gpu = {key: x if key == "size" else cupy.asarray(x) for key, x in element.items()}
        if "structure" in on_gpu:  # CuPy rejects heights without a footprint
            on_gpu["footprint"] = cupy.ones(on_gpu["structure"].shape, bool)
        call = {
            "maxmorph": lambda: mm.ndimage.grey_dilation(image, **element),
            "cupyx.scipy.ndimage": lambda: cupyx.scipy.ndimage.grey_dilation(image, **on_gpu),
        }.get(library, image.copy)
        result = time_on_gpu(
            f"dilation, {name}, {'×'.join(map(str, shape))}, {dtype}", library, call
        )
        expected = (
            image.get() if call == image.copy else mm.ndimage.grey_dilation(image.get(), **element)
        )
        assert np.array_equal(result.get(), expected)

    def test_paper_recipe(self, add_report_line):
        photos = [skimage.data.camera(), skimage.data.astronaut(), skimage.data.chelsea()]
        recipe = {"steps": 400_000, "patch": 256, "batch": 1, "optimizer": "diagonal"}
        net, start_time = mm.FilterNet(bias=True), time.perf_counter()
        history = net.fit(photos, degrade=mm.Pepper(0.5), rng=0, device="cuda", **recipe)
        add_report_line(f"The paper's 400,000 steps: {time.perf_counter() - start_time:.0f} s")
        assert history.loss[-1000:].mean() < history.loss[0]

    @pytest.mark.parametrize(
        ("description", "kernel", "opcode"),
        [
            ("two steps of the split product", "tensor_core_kernelILi7ELi2E", "HGMMA"),
            ("two steps of the float16 product", "tensor_core_kernelILi7ELi1E", "HGMMA"),
            ("one column of dilation for 64 uint8", "compact_kernelIhLi1ELi2E", "SHFL"),
            ("one column of dilation for 16 float32", "compact_kernelIjLi1ELi2E", "SHFL"),
        ],
    )
    def test_inner_loop(self, add_report_line, description, kernel, opcode):
        counts = disassembly.count_loop_instructions("sm_90a", kernel, opcode)
        opcodes = ", ".join(f"{count} {name}" for name, count in counts.most_common(6))
        add_report_line(f"sm_90a, {description}: {counts.total()} instructions ({opcodes})")
        assert not counts["LDL"] + counts["STL"]
