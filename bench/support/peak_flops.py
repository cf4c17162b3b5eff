"""The processor's rate of float32 multiply-adds, on maxmorph's instruction set and threads."""

import ctypes
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import maxmorph as mm
from bench.support.timing import time_call

_FLAGS = {
    "baseline": ["-DLANES=4"],
    "avx2": ["-DLANES=8", "-mavx2", "-mfma"],
    "avx512": ["-DLANES=16", "-mavx512f"],
}


def measure_multiply_add_rate() -> float:
    with tempfile.TemporaryDirectory() as directory:
        library, source = Path(directory, "peak.so"), Path(__file__).with_suffix(".cpp")
        flags = "-O3", "-ffp-contract=fast", "-shared", "-fPIC", *_FLAGS[mm.instruction_set()]
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", library], check=True)
        kernel = ctypes.CDLL(library).multiply_add
    kernel.restype = ctypes.c_double

    def run_kernel(_: int) -> float:
        return kernel(ctypes.c_long(10**7), ctypes.c_float(0.5), (ctypes.c_float * 16)())

    threads = mm.get_num_threads()
    with ThreadPoolExecutor(threads) as executor:
        runs = [time_call(lambda: sum(executor.map(run_kernel, range(threads)))) for _ in range(10)]
    return max(count / seconds for seconds, count in runs)
