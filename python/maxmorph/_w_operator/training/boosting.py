"""Runs LightGBM within a time budget, on threads that do not stall on a busy machine.

OpenMP threads wait for each other many times per tree, so one that is descheduled stops them all.
Independent models therefore run side by side on one thread each, and a single large model uses
several threads only while that is measurably faster.
"""

from __future__ import annotations

import functools
import importlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from maxmorph._backend.cpu_runtime import get_num_threads
from maxmorph._utils.futures import wait_for_result
from maxmorph._w_operator.training.budget import TimeBudget
from maxmorph._w_operator.training.presets import BoostingParams
from maxmorph._w_operator.training.sample_table import SampleTable

_MIN_PARALLEL_VALUES = 2**20  # in the sample table
_PROBE_ITERATIONS = 2
_STALL_GRACE_SECONDS = 0.1
_worker = threading.local()  # in a thread of map_in_parallel, has the event `cancelled`


class _Cancelled(Exception):
    """The caller of `map_in_parallel` was interrupted, or another of its calls failed."""


class _Stalled(Exception):
    """Several threads are slower than one."""


@functools.cache
def import_lightgbm() -> Any:
    """Import LightGBM with OpenMP threads that sleep after a short spin.

    libgomp reads GOMP_SPINCOUNT once, when it loads. With its default, one other busy process
    slows a fit by a factor of tens.
    """
    if "GOMP_SPINCOUNT" in os.environ or "OMP_WAIT_POLICY" in os.environ:
        return importlib.import_module("lightgbm")
    os.environ["GOMP_SPINCOUNT"] = "2000"
    try:
        return importlib.import_module("lightgbm")
    finally:
        os.environ.pop("GOMP_SPINCOUNT", None)


@functools.cache
def _get_openmp_controller() -> Any:
    import_lightgbm()
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="openmp")


def _limit_threads(count: int) -> Any:
    # OpenMP's setting is per calling thread. LightGBM's own `num_threads` is per process, so
    # concurrent fits would change each other's.
    return _get_openmp_controller().limit(limits=count)


def map_in_parallel[T, R](function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Call `function`, which runs `train_booster`, on each item. Ctrl-C cancels all calls."""
    items = list(items)
    worker_count = min(get_num_threads(), len(items))
    if worker_count < 2:
        return [function(item) for item in items]
    _get_openmp_controller()
    cancelled = threading.Event()

    def call_function(item: T) -> R:
        _worker.cancelled = cancelled
        return function(item)

    with ThreadPoolExecutor(worker_count) as executor:
        try:
            futures = [executor.submit(call_function, item) for item in items]
            return [wait_for_result(future) for future in futures]
        finally:
            cancelled.set()
            executor.shutdown(wait=False, cancel_futures=True)


def train_booster(
    params: BoostingParams,
    samples: SampleTable,
    class_count: int,
    seed: int,
    budget: TimeBudget | None = None,
) -> Any:
    """Return a LightGBM booster. Without a finite `budget`, it does not depend on threads."""
    lightgbm, budget = import_lightgbm(), budget or TimeBudget()
    is_parallel = samples.features.size >= _MIN_PARALLEL_VALUES and not hasattr(
        _worker, "cancelled"
    )
    thread_count = get_num_threads() if is_parallel else 1
    options = _make_options(params, samples, class_count, seed)
    dataset = lightgbm.Dataset(
        samples.features, samples.labels, weight=samples.weights, params=options
    )
    try:
        with _limit_threads(thread_count):
            dataset.construct()
        return _train_adaptively(params, options, dataset, thread_count, budget)
    except lightgbm.basic.LightGBMError as error:
        if "bad_alloc" in str(error):  # the C API passes on only the exception's text
            raise MemoryError("LightGBM ran out of memory; lower `memory`") from error
        raise


def _train_adaptively(
    params: BoostingParams,
    options: dict[str, Any],
    dataset: Any,
    thread_count: int,
    budget: TimeBudget,
) -> Any:
    if thread_count == 1 and budget.seconds == math.inf:
        return _run_iterations(options, dataset, params.tree_count, 1, budget)
    serial_seconds = seconds = _time_iteration(options, dataset, 1)
    if budget.remaining_seconds < seconds * params.tree_count:
        if thread_count > 1:
            seconds = min(seconds, _time_iteration(options, dataset, thread_count))
        params = params.reduce_trees(int(budget.remaining_seconds / seconds))
        options = options | {"learning_rate": params.learning_rate}
    run = functools.partial(_run_iterations, options, dataset, params.tree_count)
    if thread_count > 1:
        try:
            return run(thread_count, budget, params.min_tree_count, serial_seconds)
        except _Stalled:
            pass
    return run(1, budget, params.min_tree_count)


def _time_iteration(options: dict[str, Any], dataset: Any, thread_count: int) -> float:
    with _limit_threads(thread_count):
        booster = import_lightgbm().Booster(options, dataset)
        start = time.perf_counter()
        for _ in range(_PROBE_ITERATIONS):
            booster.update()
        return (time.perf_counter() - start) / _PROBE_ITERATIONS


def _run_iterations(
    options: dict[str, Any],
    dataset: Any,
    tree_count: int,
    thread_count: int,
    budget: TimeBudget,
    min_tree_count: int = 1,
    serial_seconds: float = math.inf,
) -> Any:
    """Train until `budget` is spent. Raise `_Stalled` if one thread would have been faster."""
    lightgbm, start = import_lightgbm(), time.perf_counter()

    def poll(state: Any) -> None:
        # On the main thread, returning to Python here also lets Ctrl-C's handler run.
        if hasattr(_worker, "cancelled") and _worker.cancelled.is_set():
            raise _Cancelled
        done_count = state.iteration + 1
        if done_count >= min_tree_count and budget.is_spent:
            raise lightgbm.callback.EarlyStopException(state.iteration, [])
        if time.perf_counter() - start > 1.5 * done_count * serial_seconds + _STALL_GRACE_SECONDS:
            raise _Stalled

    with _limit_threads(thread_count):
        return lightgbm.train(
            options, dataset, tree_count, callbacks=[poll], keep_training_booster=True
        )


def _make_options(
    params: BoostingParams, samples: SampleTable, class_count: int, seed: int
) -> dict[str, Any]:
    row_count, feature_count = samples.features.shape
    feature_fraction = params.features_per_tree / feature_count
    return {
        "objective": "binary" if class_count == 2 else "multiclass",
        "num_class": 1 if class_count == 2 else class_count,
        "num_leaves": params.leaf_count,
        "learning_rate": params.learning_rate,
        "max_bin": params.max_bin,
        "feature_fraction": float(np.clip(feature_fraction, params.min_feature_fraction, 1)),
        "feature_fraction_bynode": params.node_feature_fraction,
        "extra_trees": params.has_random_thresholds,
        "lambda_l2": params.lambda_l2 * min(row_count / params.lambda_l2_rows, 1),
        "max_delta_step": params.max_delta_step,
        "min_data_in_leaf": int(min(row_count * params.min_leaf_fraction, params.min_leaf_rows)),
        "min_data_in_bin": 1,
        "bin_construct_sample_cnt": params.binning_sample_count,
        "feature_pre_filter": False,
        "enable_bundle": False,
        "is_enable_sparse": False,
        "use_missing": False,
        # With these two, the result does not depend on the thread count.
        "deterministic": True,
        "force_col_wise": True,
        "num_threads": 0,  # OpenMP's setting; see _limit_threads
        "seed": seed,
        "verbosity": -1,
    }
