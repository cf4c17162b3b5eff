"""Concurrent calls give the serial results, and the extension modules do not enable the GIL.

This file needs only NumPy, pytest and the build tools, so that it runs where other libraries have
no free-threaded build: `python3.14t -m pytest --noconftest tests/backend/test_free_threading.py`.
"""

import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import maxmorph as mm
from tests.support import backends

THREAD_COUNT = 8
IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))


def assert_concurrent_results_match(calls, images, to_host=np.asarray):
    """The concurrent calls come first, so that they also race to fill the caches."""
    barrier = threading.Barrier(len(images), timeout=60)

    def run_calls(image):
        return [to_host(call(image)) for call in calls]

    def run_calls_together(image):
        barrier.wait()
        return [run_calls(image) for _ in range(5)]

    with ThreadPoolExecutor(len(images)) as executor:
        results = list(executor.map(run_calls_together, images))
    for image, repetitions in zip(images, results, strict=True):
        np.testing.assert_equal(repetitions, [run_calls(image)] * 5)


def make_images(side):
    return list(np.random.default_rng(0).integers(0, 9, (THREAD_COUNT, side, side), np.uint8))


def test_concurrent_cpu_calls():
    weights = np.random.default_rng(1).standard_normal((9, 5, 5))
    operator = mm.load(Path(__file__).parents[1] / "data" / "operator_v1.npz")

    def compute_weight_gradient(image):
        result, index = mm.convex_filter(image, weights, return_index=True)
        return mm.filter_backward(result, image, weights, index).weights

    calls = [
        mm.load("pepper"),
        compute_weight_gradient,
        lambda image: operator(image > 4),
        lambda image: mm.ndimage.grey_closing(image, footprint=mm.disk(3)),
        lambda image: mm.ndimage.binary_dilation(image > 7, iterations=0, mask=image > 3),
    ]
    assert_concurrent_results_match(calls, make_images(100))
    assert not (IS_FREE_THREADED and sys._is_gil_enabled())


@pytest.mark.parametrize("library", backends.GPUS)
def test_concurrent_gpu_calls(library):
    # Tensor cores take these weights, so the kernels call back into Python to allocate memory.
    weights = np.random.default_rng(1).standard_normal((16, 5, 5))
    calls = [
        mm.FilterNet(window=3, units=9, keep_undamaged=False),
        lambda image: mm.convex_filter(image, weights),
        lambda image: mm.ndimage.grey_closing(image, footprint=mm.disk(3)),
    ]
    with backends.use_gpu_library(library) as cupy:
        images = list(map(cupy.asarray, make_images(8 if library == "emulator" else 100)))
        assert_concurrent_results_match(calls, images, cupy.ndarray.get)
    if library == "emulator":  # CuPy itself may enable the GIL
        assert not (IS_FREE_THREADED and sys._is_gil_enabled())
