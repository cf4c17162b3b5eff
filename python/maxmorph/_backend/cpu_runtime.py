"""The threads and the instruction set that the CPU kernels use."""

import math
import os
from contextlib import suppress

from maxmorph import _cpu
from maxmorph._utils.validation import check_choice, check_int

MAX_THREADS = 1024


def set_num_threads(threads: int) -> None:
    """Set how many threads a call may use. Results do not depend on it.

    Parameters
    ----------
    threads : int
        From 1 to 1024. The default is ``OMP_NUM_THREADS`` if that is set, and otherwise the number
        of cores that the process's affinity mask and its container's CPU quota allow.
    """
    _cpu.set_thread_count(check_int("threads", threads, 1, MAX_THREADS))


def get_num_threads() -> int:
    """Return how many threads a call may use; see `set_num_threads`."""
    return _cpu.get_thread_count()


def instruction_set() -> str:
    """Return the name of the instruction set in use: "baseline", "avx2" or "avx512"."""
    return _cpu.instruction_set()


def get_default_thread_count() -> int:
    """Return the initial value of `get_num_threads`, from which all other thread counts derive."""
    # Dask and joblib set this variable in their workers, to divide the cores among them.
    limit = os.environ.get("OMP_NUM_THREADS", "")
    if limit.isdecimal() and int(limit) > 0:
        return min(int(limit), MAX_THREADS)
    has_affinity = hasattr(os, "sched_getaffinity")
    core_count = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return math.ceil(min(core_count, read_cpu_quota(), MAX_THREADS))


def read_cpu_quota(root: str = "") -> float:
    """Return the lowest quota, in cores, of this process's cgroups and their ancestors, or inf."""
    quota = math.inf
    for membership in _read_text(f"{root}/proc/self/cgroup").splitlines():
        _, controllers, path = membership.split(":", 2)
        if not controllers:  # version 2
            mount, names = "", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, names = "/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        # A container may mount its own cgroup as the root, so absent directories are skipped.
        components = path.rstrip("/").split("/")
        for depth in range(1, len(components) + 1):
            directory = f"{root}/sys/fs/cgroup{mount}{'/'.join(components[:depth])}"
            fields = " ".join(_read_text(f"{directory}/{name}") for name in names).split()
            if len(fields) == 2 and fields[0].isdecimal():  # "max" and -1 mean no limit
                quota = min(quota, int(fields[0]) / int(fields[1]))
    return quota


def _read_text(path: str) -> str:
    with suppress(OSError), open(path, errors="surrogateescape") as file:
        return file.read()
    return ""


set_num_threads(get_default_thread_count())
if _requested := os.environ.get("MAXMORPH_ISA"):
    _cpu.use_instruction_set(check_choice("MAXMORPH_ISA", _requested, _cpu.get_instruction_sets()))
