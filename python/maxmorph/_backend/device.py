"""The interface of a device, and its implementation for the CPU."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import copy_context
from typing import Any

import numpy as np

from maxmorph import _cpu
from maxmorph._backend.cpu_runtime import get_num_threads
from maxmorph._utils.typing import Array

# Runs work(). For one key, work() must always launch the same kernels on the same buffers.
type GraphRunner = Callable[[Hashable, Callable[[], object]], object]

# Added to the eigenvalues before a root is inverted, as a fraction of their sum.
RIDGE = 1e-9
# Starting a thread takes as long as the eigendecomposition of a smaller matrix.
_MIN_THREADED_COLUMNS = 64


class CudaUnavailable(RuntimeError):
    """No GPU can be used. The message names the missing component and how to install it."""


class Device:
    """The CPU. `maxmorph._backend.cuda.Gpu` overrides each method."""

    xp: Any = np

    def activate(self) -> AbstractContextManager[object]:
        """Return a context in which new arrays and kernels go to this device."""
        return nullcontext()

    def run_kernel(self, kernel: str, *arguments: Any) -> None:
        """Call a kernel, whose signature is in _cpu.pyi."""
        getattr(_cpu, kernel)(*arguments, None)

    def upload_parameters(self, arrays: Sequence[Array]) -> Sequence[Array]:
        """Return small contiguous float32 arrays on this device."""
        return arrays

    def fuse(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return an elementwise function of arrays that takes one launch on a GPU."""
        return function

    def matmul(self, left: Array, right: Array, out: Array | None = None) -> Array:
        product: Array = np.matmul(left, right, out=out)
        return product

    def map_matrices(self, function: Callable[..., Array], *stacks: Array) -> Array:
        """Return function(*stacks), for a function that treats each matrix of a stack alone."""
        thread_count = min(get_num_threads(), len(stacks[0]))
        if thread_count == 1 or stacks[0].shape[-1] < _MIN_THREADED_COLUMNS:
            return function(*stacks)
        from concurrent.futures import ThreadPoolExecutor  # slow to import

        with ThreadPoolExecutor(thread_count) as executor:
            # The context holds NumPy's error state.
            futures = [
                executor.submit(copy_context().run, function, *(x[i : i + 1] for x in stacks))
                for i in range(len(stacks[0]))
            ]
        return np.concatenate([future.result() for future in futures])

    def compute_inverse_root(self, matrices: Array) -> Array:
        """Return the inverse square roots of a stack of positive definite matrices of trace 1."""
        if not np.isfinite(matrices).all():  # eigh would raise; the loss check reports divergence
            return matrices
        values, vectors = np.linalg.eigh(matrices)
        roots: Array = (vectors * values[:, None] ** -0.5) @ vectors.swapaxes(1, 2)
        return roots

    @contextmanager
    def capture_graphs(self) -> Iterator[GraphRunner]:
        """Yield a runner that a GPU implements by capturing and replaying CUDA graphs."""
        yield lambda key, work: work()


CPU = Device()
