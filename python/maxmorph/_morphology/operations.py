"""Local filters, validated and planned once for a shape and dtype, and applied on any device."""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from maxmorph import _cpu
from maxmorph._arrays.dtypes import normalize_bools
from maxmorph._arrays.namespace import get_namespace, may_share_memory
from maxmorph._backend.registry import get_array_device
from maxmorph._morphology.binary_iteration import iterate_stage
from maxmorph._morphology.differences import subtract_terms
from maxmorph._morphology.execution import prepare_input, to_contiguous, write_output
from maxmorph._morphology.stages import Stage, allocate_result, compute_halos, run_stages
from maxmorph._utils.typing import Array

BOOL = np.dtype(bool)


def get_cupyx_ndimage() -> Any:
    """Return CuPy's `ndimage`, for the functions that have no CUDA kernel of their own."""
    return importlib.import_module("cupyx.scipy.ndimage")


class Operation:
    """One chain of stages, or the sum of the first half of several chains less the second half.

    An empty chain gives the input. A difference saturates to `difference_dtype`, by default that of
    the result. Operations are picklable, and apply to any part of the image they were planned for.
    """

    def __init__(
        self,
        chains: Sequence[Sequence[Stage]],
        working_dtype: np.dtype[Any],
        result_dtype: np.dtype[Any],
        difference_dtype: np.dtype[Any] | None = None,
    ) -> None:
        self.chains, self.working_dtype, self.result_dtype = chains, working_dtype, result_dtype
        self.difference_dtype = result_dtype if difference_dtype is None else difference_dtype

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_cpu_plan"}

    @functools.cached_property
    def _cpu_plan(self) -> _cpu.MorphologyPlan | None:
        """The fused kernel that computes the values from a NumPy array, if there is one."""
        is_fused = (
            self.difference_dtype == self.working_dtype if self.chains[1:] else self.chains[0]
        )
        return _cpu.MorphologyPlan(self.chains) if is_fused else None

    def get_numpy_function(self, ndim: int, dtype: np.dtype[Any]) -> Callable[[Array, None], Array]:
        """Return `apply` for such NumPy arrays: the kernel itself where nothing is converted."""
        is_direct = ndim and dtype == self.working_dtype == self.result_dtype
        return self._cpu_plan.run if is_direct and self._cpu_plan else self.apply

    def compute_halos(self, ndim: int) -> list[int] | None:
        """Return how far an output depends on the input along each axis, or None if unbounded."""
        return list(map(max, zip(*(compute_halos(x, ndim) for x in self.chains), strict=True)))

    def find_periodic_axes(self, ndim: int) -> list[bool]:
        wrapping = [stage for chain in self.chains for stage in chain if stage.mode == "wrap"]
        return [halo > 0 for halo in compute_halos(wrapping, ndim)]

    def apply(self, image: Array, output: Array | None = None, mask: Array | None = None) -> Array:
        """Filter a NumPy or CuPy array. `output` has been validated, and may overlap it."""
        with get_array_device(image).activate():
            source = prepare_input(image, self.working_dtype)
            is_direct = (
                output is not None
                and self.result_dtype == self.working_dtype
                and image.ndim
                and output.flags.c_contiguous
                and not may_share_memory(source, output)
            )
            values = self._compute(source, output if is_direct else None, mask)
            if values is output:
                return values
            return write_output(values, image.shape, output, self.result_dtype)

    def _compute(self, source: Array, out: Array | None, mask: Array | None) -> Array:
        """Return the values, in `out` where that is given and saves a copy."""
        if type(source) is np.ndarray and self._cpu_plan:
            return self._cpu_plan.run(source, out)
        if len(self.chains) == 1:
            return run_stages(source, self.chains[0], out)
        return subtract_terms(self._compute_terms(source), self.difference_dtype)

    def _compute_terms(self, source: Array) -> list[Array]:
        return [run_stages(source, x) if x else normalize_bools(source) for x in self.chains]


class XorOperation(Operation):
    """True where the bool results of two chains differ, as in SciPy's top-hats."""

    _cpu_plan = None

    def _compute(self, source: Array, out: Array | None, mask: Array | None) -> Array:
        first, second = self._compute_terms(source)
        return first ^ second


class IteratedOperation(Operation):
    """Binary stages, each repeated `iterations` times, or below 1 until nothing changes."""

    _cpu_plan = None

    def __init__(
        self, stages: Sequence[Stage], iterations: int, result_dtype: np.dtype[Any]
    ) -> None:
        super().__init__([stages], BOOL, result_dtype)
        self.iterations = iterations

    def compute_halos(self, ndim: int) -> list[int] | None:
        if self.iterations < 1:
            return None
        return [self.iterations * halo for halo in compute_halos(self.chains[0], ndim)]

    def _compute(self, source: Array, out: Array | None, mask: Array | None) -> Array:
        if mask is not None:
            mask = normalize_bools(to_contiguous(mask, BOOL))
        values = normalize_bools(to_contiguous(source, BOOL))
        for stage in self.chains[0]:
            values = iterate_stage(values, stage, self.iterations, mask)
        return values


def _propagate_nans(stages: Sequence[Stage], source: Array, result: Array) -> None:
    """Set `result` to NaN wherever the window of the maximum filter `stages` contains one."""
    xp, maxima = get_namespace(source), run_stages(source, stages)
    xp.copyto(result, maxima, where=xp.isnan(maxima))


class RankOperation(Operation):
    """The value of one rank in each window, or NaN where the window contains one."""

    def __init__(
        self,
        stage: Stage,
        rank: int,
        working_dtype: np.dtype[Any],
        result_dtype: np.dtype[Any],
        method: str = "fastest",
    ) -> None:
        super().__init__([[stage]], working_dtype, result_dtype)
        self.rank, self.method = rank, method

    @functools.cached_property
    def _cpu_plan(self) -> _cpu.MorphologyPlan:
        on_nan = functools.partial(_propagate_nans, self.chains[0])
        return _cpu.MorphologyPlan(self.chains, self.rank, self.method, on_nan)

    def _compute(self, source: Array, out: Array | None, mask: Array | None) -> Array:
        if type(source) is np.ndarray:
            return self._cpu_plan.run(source, out)
        out = allocate_result(source) if out is None else out
        self._select_on_gpu(source, out)
        if source.dtype.kind == "f":  # a test for NaN would wait for the GPU
            _propagate_nans(self.chains[0], source, out)
        return out

    def _select_on_gpu(self, source: Array, out: Array) -> None:
        if not source.size:
            return
        stage = self.chains[0][0]
        spans = stage.get_spans(source.ndim)
        begins = spans[..., 0].min(axis=0, initial=0)
        footprint = np.zeros(spans[..., 1].max(axis=0, initial=1) - begins, bool)
        for run in spans - begins[:, None]:
            footprint[tuple(slice(*span) for span in run)] = True
        if source.dtype == BOOL:
            source, out = normalize_bools(source).view(np.uint8), out.view(np.uint8)
        cval = np.frombuffer(stage.constant, source.dtype).item()
        get_cupyx_ndimage().rank_filter(
            source,
            self.rank,
            footprint=get_namespace(source).asarray(footprint),
            output=out,
            mode=stage.mode,
            # CuPy cannot compile a NaN, and `_propagate_nans` overwrites those windows.
            cval=0 if np.isnan(cval) else cval,
            origin=(-begins - np.array(footprint.shape) // 2).tolist(),
        )
