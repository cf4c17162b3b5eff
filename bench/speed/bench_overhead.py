"""Python overhead: of a call on a small image, and of the import."""

import os
import subprocess
import sys
import timeit

import numpy as np
import pytest

import maxmorph as mm
from maxmorph._backend.device import CPU

CROP = np.s_[200:232, 200:232]


def record_kernel_calls(call, monkeypatch):
    """Return a function that repeats the kernels' part of a call, with the same arguments."""
    recorded, run = [], CPU.run_kernel

    def record_call(kernel, *arguments):
        recorded.append((getattr(mm._cpu, kernel), (*arguments, None)))
        run(kernel, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(CPU, "run_kernel", record_call)
        call()
    assert recorded
    return lambda: [kernel(*arguments) for kernel, arguments in recorded]


def measure_median_seconds(calls, rounds, number):
    """Time the calls round-robin, so that drift in the machine's speed affects all equally."""
    times = [[timeit.timeit(call, number=number) for call in calls] for _ in range(rounds)]
    return np.median(times, axis=0) / number


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("name", ["convex_filter", "the paper's net", "pepper", "pepper in colour"])
def test_small_call(add_report_line, monkeypatch, photo, paper_net, name, dtype):
    image = mm.Pepper(0.5)(photo[CROP] if dtype == "uint8" else photo[CROP] / np.float32(255), 0)
    colour, pepper = np.dstack([image] * 3), mm.load("pepper")
    _, weights, bias = paper_net.layers[0]
    call = {
        "convex_filter": lambda: mm.convex_filter(image, weights, bias),
        "the paper's net": lambda: paper_net(image),
        "pepper": lambda: pepper(image),
        "pepper in colour": lambda: pepper(colour),
    }[name]
    total, kernels = 1e6 * measure_median_seconds(
        [call, record_kernel_calls(call, monkeypatch)], 200, 5
    )
    add_report_line(
        f"{name}, 32×32 {dtype}: {kernels:.0f} µs in kernels, {total - kernels:.0f} µs more"
    )


def test_import(add_report_line, tmp_path):
    # With bytecode, as after an install.
    variables = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(tmp_path)}

    def time_import(module):
        code = f"import time; t = time.perf_counter(); import {module}; "
        command = [sys.executable, "-c", code + "print(time.perf_counter() - t)"]
        return float(subprocess.check_output(command, env=variables))

    time_import("maxmorph")
    numpy, package = np.median(
        [[time_import("numpy"), time_import("maxmorph")] for _ in range(15)], axis=0
    )
    add_report_line(
        f"import maxmorph: {1000 * package:.0f} ms, {package / numpy:.2f}× "
        f"NumPy's {1000 * numpy:.0f} ms"
    )
