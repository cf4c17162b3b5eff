"""Runs the CUDA kernels' own source on the CPU, under a stand-in for CuPy."""

import ctypes
import fcntl
import functools
import importlib.util
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

SOURCE_DIRECTORY = Path(__file__).parent
BUILD_DIRECTORY = (
    SOURCE_DIRECTORY.parents[2]
    / "build"
    / f"cuda_emulator-{sys.implementation.cache_tag}{sys.abiflags}"
)


@functools.cache
def build_module():
    """Build the emulator's `_cuda` where it is out of date, and import it."""
    import pybind11

    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    options = [
        f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        f"-DPython_EXECUTABLE={sys.executable}",
    ]
    commands = (
        ["-S", SOURCE_DIRECTORY, "-B", BUILD_DIRECTORY, *options],
        ["--build", BUILD_DIRECTORY, "--parallel", "4"],
    )
    BUILD_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with open(BUILD_DIRECTORY / "lock", "w") as lock:  # the suite runs in several processes
        fcntl.flock(lock, fcntl.LOCK_EX)
        for arguments in commands:
            subprocess.run(["cmake", *arguments], check=True, env=os.environ | {"PATH": path})
    spec = importlib.util.spec_from_file_location(
        "cuda_emulator._cuda", next(BUILD_DIRECTORY.glob("_cuda*.so"))
    )
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def get_controls():
    """Return the library with the switches and counters of fibers.cpp."""
    return ctypes.CDLL(build_module().__file__)


def get_launch_count():
    return ctypes.c_int.in_dll(get_controls(), "emulator_launch_count").value


def get_last_launch():
    """Return the device and the stream of the latest launch."""
    device = ctypes.c_int.in_dll(get_controls(), "emulator_last_device")
    return device.value, ctypes.c_size_t.in_dll(get_controls(), "emulator_last_stream").value
