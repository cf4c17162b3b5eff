"""A GPU as a device: CuPy owns the memory and the streams, and `_cuda` has the kernels."""

from __future__ import annotations

import copy
import importlib
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from enum import IntEnum
from typing import Any, NamedTuple, Self

import numpy as np

from maxmorph._arrays.namespace import get_gpu_index
from maxmorph._backend.cuda_probes import ARGMAX_PROBE, FORWARD_PROBE, OTHER_PROBES, Probe
from maxmorph._backend.device import CudaUnavailable, Device, GraphRunner
from maxmorph._utils.typing import Array

_MIN_COMPUTE_CAPABILITY = 80
# Each step multiplies the smallest eigenvalue, which is at least RIDGE, by 2.25, and the last few
# converge quadratically.
_NEWTON_SCHULZ_STEPS = 31
_FLOAT16_TOLERANCE = 5e-3


class TensorCores(IntEnum):
    """As in csrc/core/launch_context.h."""

    NEVER = 0
    WHERE_FASTER = 1
    WHERE_POSSIBLE = 2
    FLOAT16 = 3


class ProbeResult(NamedTuple):
    probe: Probe
    tensor_cores: TensorCores
    error: float

    @property
    def passed(self) -> bool:
        return self.error <= self.probe.tolerance


def _compute_newton_factor(identity: Array, product: Array) -> Any:
    return 1.5 * identity - 0.5 * product


class _LaunchContext:
    """The stream and the temporary memory of one call. C++ reads the attributes by name."""

    def __init__(self, gpu: Gpu) -> None:
        self.device, self.tensor_cores = gpu.index, gpu.tensor_cores or TensorCores.NEVER
        self.stream = gpu.xp.cuda.get_current_stream().ptr
        self.blocks: list[Any] = []
        self._empty = gpu.xp.empty

    def allocate(self, size: int) -> int:
        # CuPy reuses a freed block on the same stream only, so it may be freed before it is used.
        self.blocks.append(self._empty(size, np.uint8))
        return int(self.blocks[-1].data.ptr)


class Gpu(Device):
    def __init__(self, cupy: Any, kernels: Any, index: int) -> None:
        self.xp, self.kernels, self.index = cupy, kernels, index
        self.name: str = cupy.cuda.runtime.getDeviceProperties(index)["name"].decode()
        self.tensor_cores: TensorCores | None = None  # until the probes have run
        self._failed_kernels: frozenset[str] = frozenset()
        # CuPy's pool keeps free blocks by stream, so a new stream for each fit would leak them.
        self._idle_streams: list[Any] = []
        self._compute_newton_factor = self.fuse(_compute_newton_factor)

    def activate(self) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = self.xp.cuda.Device(self.index)
        return context

    def run_kernel(self, kernel: str, *arguments: Any) -> None:
        self._verify_at_first_use()
        if kernel in self._failed_kernels:
            raise RuntimeError(
                f"maxmorph's {kernel} kernel gives wrong results on {self.name}: use the CPU, "
                "and report the output of `maxmorph info`"
            )
        getattr(self.kernels, kernel)(*arguments, _LaunchContext(self))

    def pack_weights(self, layer: object) -> Array | None:
        """Return a layer's weights in the tensor cores' format, or None if they do not apply."""
        context = _LaunchContext(self)
        self.kernels.pack_weights(layer, context)
        return context.blocks[0] if context.blocks else None

    def with_tensor_cores(self, policy: TensorCores) -> Self:
        """Return a copy that follows `policy`, whatever the probes found."""
        device = copy.copy(self)
        device.tensor_cores, device._failed_kernels = policy, frozenset()
        return device

    def with_float16(self) -> Self:
        """Return a copy whose maxout layers use float16, unless tensor cores are disabled."""
        self._verify_at_first_use()
        return self.with_tensor_cores(TensorCores.FLOAT16) if self.tensor_cores else self

    def run_probes(self) -> Iterator[ProbeResult]:
        """Compare each kernel with the CPU's."""
        forms = (
            ("float32", TensorCores.NEVER, FORWARD_PROBE.tolerance),
            ("tensor", TensorCores.WHERE_POSSIBLE, FORWARD_PROBE.tolerance),
            ("float16", TensorCores.FLOAT16, _FLOAT16_TOLERANCE),
        )
        cases = [
            (probe._replace(name=f"{probe.name}, {form}", tolerance=limit), policy)
            for probe, probe_forms in ((FORWARD_PROBE, forms), (ARGMAX_PROBE, forms[:2]))
            for form, policy, limit in probe_forms
        ]
        for probe, policy in [*cases, *((probe, TensorCores.NEVER) for probe in OTHER_PROBES)]:
            with self.activate():
                error = probe.measure_error(self.with_tensor_cores(policy))
            yield ProbeResult(probe, policy, error)

    def _verify_at_first_use(self) -> None:
        if self.tensor_cores is not None or self.xp.cuda.get_current_stream().is_capturing():
            return
        failures = [result for result in self.run_probes() if not result.passed]
        self._failed_kernels = frozenset(x.probe.kernel for x in failures if not x.tensor_cores)
        has_failed = any(result.tensor_cores for result in failures)
        self.tensor_cores = TensorCores.NEVER if has_failed else TensorCores.WHERE_FASTER
        if has_failed:
            message = (
                f"maxmorph's tensor-core kernel failed its probe on {self.name}; using float32"
            )
            warnings.warn(message, stacklevel=1)

    def upload_parameters(self, arrays: Sequence[Array]) -> Sequence[Array]:
        # A single upload, since each costs about as much as a layer on a small image.
        host_arrays = [array.ravel() for array in arrays if get_gpu_index(array) is None]
        uploaded, start = self.xp.asarray(np.concatenate(host_arrays)) if host_arrays else None, 0
        device_arrays = []
        for array in arrays:
            if uploaded is not None and get_gpu_index(array) is None:
                array = uploaded[start : (start := start + array.size)].reshape(array.shape)
            device_arrays.append(array)
        return device_arrays

    def fuse(self, function: Callable[..., Any]) -> Callable[..., Any]:
        kernel: Callable[..., Any] = self.xp.fuse(function)
        return kernel

    def matmul(self, left: Array, right: Array, out: Array | None = None) -> Array:
        shape = (*left.shape[:-1], right.shape[-1])
        product: Array = self.xp.empty(shape, left.dtype) if out is None else out
        self.run_kernel("matmul", left, right, product)
        return product

    def map_matrices(self, function: Callable[..., Array], *stacks: Array) -> Array:
        return function(*stacks)

    def compute_inverse_root(self, matrices: Array) -> Array:
        # The coupled Newton-Schulz iteration, since an eigensolver would wait for the host.
        identity = self.xp.eye(matrices.shape[-1])
        root, inverse = matrices, self.xp.broadcast_to(identity, matrices.shape)
        for _ in range(_NEWTON_SCHULZ_STEPS):
            factor = self._compute_newton_factor(identity, self.matmul(inverse, root))
            root, inverse = self.matmul(root, factor), self.matmul(factor, inverse)
        roots: Array = inverse
        return roots

    @contextmanager
    def capture_graphs(self) -> Iterator[GraphRunner]:
        """Replay repeated work as CUDA graphs, on a stream of its own."""
        cuda = self.xp.cuda
        # A graph keeps using its temporaries after they are freed, so they need a private pool.
        temporaries = cuda.MemoryPool()
        graphs: dict[Hashable, Any] = {}

        def run_graph(key: Hashable, work: Callable[[], object]) -> None:
            if key not in graphs:  # the first run compiles and loads the kernels
                graphs[key] = None
                work()
                return
            if graphs[key] is None:
                with cuda.using_allocator(temporaries.malloc):
                    stream.begin_capture()
                    try:
                        work()
                    finally:
                        graphs[key] = stream.end_capture()
            graphs[key].launch()

        cuda.get_current_stream().synchronize()
        try:
            stream = self._idle_streams.pop()
        except IndexError:
            stream = cuda.Stream(non_blocking=True)  # the default stream cannot be captured
        try:
            with stream:
                yield run_graph
        finally:
            stream.synchronize()
            self._idle_streams.append(stream)


_gpus: dict[int, Gpu] = {}


def open_gpu(index: int | None) -> Gpu:
    """Return a GPU by its index, or else CuPy's current one."""
    if index in _gpus:
        return _gpus[index]
    cupy, kernels, count = _import_libraries()
    index = cupy.cuda.runtime.getDevice() if index is None else index
    if index >= count:
        raise ValueError(f"device must be one of the {count} GPUs from cuda:0, not cuda:{index}")
    architecture = int(cupy.cuda.Device(index).compute_capability)
    if architecture < _MIN_COMPUTE_CAPABILITY:
        raise CudaUnavailable(
            f"cuda:{index} has compute capability {architecture / 10}; maxmorph needs 8.0 or later"
        )
    return _gpus.setdefault(index, Gpu(cupy, kernels, index))


def _import_libraries() -> tuple[Any, Any, int]:
    try:
        kernels = importlib.import_module("maxmorph._cuda")
    except ImportError:
        raise CudaUnavailable(
            "this maxmorph was built without CUDA: install the CUDA Toolkit (12 or later), put its "
            "nvcc on PATH, and install maxmorph again"
        ) from None
    required, driver = kernels.get_runtime_version() // 1000, kernels.get_driver_version() // 1000
    if driver < required:
        found = f"the NVIDIA driver supports only CUDA {driver}" if driver else "no NVIDIA driver"
        raise CudaUnavailable(f"{found}: install one for CUDA {required} or later from nvidia.com")
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        raise CudaUnavailable(
            f"CuPy cannot be imported: pip install cupy-cuda{required}x"
        ) from error
    try:
        return cupy, kernels, cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise CudaUnavailable(f"no GPU is usable ({error}): check nvidia-smi") from error
