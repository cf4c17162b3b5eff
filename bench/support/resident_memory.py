"""Resident memory, as Linux counts it."""

import re
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import pytest

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def read_megabytes(field, process="self"):
    status = Path(f"/proc/{process}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+) kB", status)[1]) / 1024


def measure_extra_peak(call):
    """Return the peak resident megabytes that `call` adds."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = read_megabytes("VmRSS")
    call()
    return read_megabytes("VmHWM") - before


def run_in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        return executor.submit(function, *arguments).result()
