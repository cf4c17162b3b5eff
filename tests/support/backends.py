"""Every back end of the kernels, behind one interface that takes and returns NumPy arrays."""

import contextlib
import importlib.util
import inspect
import sys
import types

import numpy as np
import pytest

import maxmorph as mm
from maxmorph import _cpu
from maxmorph._arrays.namespace import get_gpu_index
from maxmorph._backend import cuda
from tests.support import cuda_emulator
from tests.support.cuda_emulator import cupy as emulated_cupy

GPUS = [pytest.param("emulator", marks=pytest.mark.emulator)]
if importlib.util.find_spec("cupy"):
    GPUS.append(pytest.param("cuda", marks=pytest.mark.cuda))
FORMS = {"float": cuda.TensorCores.NEVER, "tensor": cuda.TensorCores.WHERE_POSSIBLE}
BACKENDS = _cpu.get_instruction_sets() + [
    pytest.param(f"{gpu.values[0]}-{form}", marks=gpu.marks) for gpu in GPUS for form in FORMS
]
# For kernels that have no tensor-core form.
PLAIN_BACKENDS = [b for b in BACKENDS if isinstance(b, str) or "tensor" not in b.values[0]]


def make_emulated_kernels():
    """Return the emulator's `_cuda`, with launches that a graph can capture."""

    def make_capturable(kernel):
        return lambda *arguments: emulated_cupy.enqueue(lambda: kernel(*arguments))

    kernels = {
        name: f for name, f in vars(cuda_emulator.build_module()).items() if inspect.isbuiltin(f)
    }
    module = types.ModuleType("maxmorph._cuda")
    vars(module).update({name: make_capturable(kernel) for name, kernel in kernels.items()})
    return module


@contextlib.contextmanager
def use_gpu_library(name):
    """Yield CuPy or its stand-in, with newly opened GPUs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cuda, "_gpus", {})
        if name == "emulator":
            patch.setitem(sys.modules, "cupy", emulated_cupy)
            patch.setitem(sys.modules, "maxmorph._cuda", make_emulated_kernels())
        try:
            gpu = cuda.open_gpu(None)
        except cuda.CudaUnavailable as reason:
            pytest.skip(str(reason))
        gpu.tensor_cores = cuda.TensorCores.WHERE_FASTER  # the probes have tests of their own
        yield gpu.xp


@contextlib.contextmanager
def use_instruction_set(name):
    previous = mm.instruction_set()
    _cpu.use_instruction_set(name)
    yield name
    _cpu.use_instruction_set(previous)


@contextlib.contextmanager
def use_backend(name):
    """Yield run(function, *arguments), which moves arrays to the back end and results back."""
    gpu, _, form = name.partition("-")
    if not form:
        with use_instruction_set(name):
            yield lambda function, *arguments, **options: function(*arguments, **options)
        return
    with use_gpu_library(gpu) as cupy:
        cuda.open_gpu(None).tensor_cores = FORMS[form]

        def run(function, *arguments, **options):
            out = options.get("out")
            options = {key: upload(cupy, value) for key, value in options.items()}
            result = function(*(upload(cupy, value) for value in arguments), **options)
            if out is not None:
                out[...] = options["out"].get()
            return download(result)

        yield run


def upload(cupy, value):
    """Copy an array to the GPU with the same order of axes, reversals and gaps."""
    if not isinstance(value, np.ndarray):
        return value
    if value.flags.c_contiguous:
        return cupy.asarray(value)
    order = np.argsort([-abs(stride) for stride in value.strides])
    steps = tuple(slice(None, None, -2 if stride < 0 else 2) for stride in value.strides)
    buffer = cupy.empty(tuple(2 * value.shape[axis] for axis in order), value.dtype)
    view = cupy.moveaxis(buffer, list(range(value.ndim)), order.tolist())[steps]
    view[...] = cupy.asarray(value)
    return view


def download(result):
    if isinstance(result, tuple):
        return getattr(result, "_make", tuple)(map(download, result))
    assert result is None or get_gpu_index(result) is not None
    return None if result is None else result.get()
