"""A failed allocation raises MemoryError, and calls leak nothing."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

PRELUDE = """
import os, resource, sys
import numpy as np
import maxmorph as mm

def read_used_bytes(resident=False):
    with open("/proc/self/statm") as status:
        return int(status.read().split()[resident]) * resource.getpagesize()

def set_address_limit(free_bytes):
    size = resource.RLIM_INFINITY if free_bytes is None else read_used_bytes() + free_bytes
    resource.setrlimit(resource.RLIMIT_AS, (size, resource.RLIM_INFINITY))

rng = np.random.default_rng(0)
"""


def run_script(script, *arguments, **variables):
    command = [sys.executable, "-W", "ignore", "-c", PRELUDE + script, *arguments]
    # A forked child would inherit the stacks of BLAS's threads, and need no room for its own.
    variables = os.environ | {"OPENBLAS_NUM_THREADS": "1"} | variables
    process = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)
    assert (process.returncode, process.stderr) == (0, "")
    return process.stdout.split()


ADDRESS_LIMIT_SCRIPT = """
image, weights = rng.random((400, 400), np.float32), rng.random((8, 9, 9), np.float32)
out, index = np.empty_like(image), np.zeros(image.shape, np.int32)

def run_kernels():
    mm.ndimage.grey_closing(image, footprint=mm.disk(4), output=out)
    mm.convex_filter(out.T, weights)
    return mm.filter_backward(out, image, weights, index).weights

mm.set_num_threads(1)
expected = run_kernels()
stack = resource.getrlimit(resource.RLIMIT_STACK)[0]
stack = 2**21 if stack == resource.RLIM_INFINITY else stack
# A thread's stack just fits, or its first variables, or some of its scratch memory.
for free_bytes in [*range(stack - 2**13, stack + 2**15, 2**12), *range(0, stack + 2**22, 2**19)]:
    if not (child := os.fork()):
        mm.set_num_threads(4)
        set_address_limit(free_bytes)
        try:
            outcome = 0 if np.array_equal(run_kernels(), expected) else 2
        except MemoryError:
            outcome = 1
        set_address_limit(None)
        os._exit(outcome if np.array_equal(run_kernels(), expected) else 3)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


def test_any_address_limit_gives_the_result_or_a_recoverable_memory_error():
    assert set(run_script(ADDRESS_LIMIT_SCRIPT)) <= {"0", "1"}


SCRATCH_SCRIPT = """
mm.set_num_threads(4)
mm.convex_filter(np.ones((300, 300)), np.ones((8, 9, 9)))  # starts the workers
image = np.ones((32, 800, 800), np.float32)
out, weights = np.empty_like(image), np.ones((1, 301, 1))
mm.imwrite(sys.argv[1] + "/large.png", np.zeros((8000, 8000), np.uint8))
mm.imread(sys.argv[1] + "/large.png")
mm.FilterNet(["convex"], 101, 1000).save(sys.argv[1] + "/large.npz")
for call in (
    lambda: mm.convex_filter(image, weights, out=out),
    lambda: mm.ndimage.grey_opening(image, 5, mode="wrap", output=out),
    lambda: mm.imread(sys.argv[1] + "/large.png"),
    lambda: mm.load(sys.argv[1] + "/large.npz"),
):
    set_address_limit(2**20)
    try:
        call()
    except MemoryError:
        print("MemoryError")
    set_address_limit(None)
"""


def test_workers_scratch_memory_and_files_raise_memory_error(tmp_path):
    # A thread's own arena would be address space in reserve, beyond the reach of a later limit.
    assert run_script(SCRATCH_SCRIPT, tmp_path, MALLOC_ARENA_MAX="1") == ["MemoryError"] * 4


LEAK_SCRIPT = """
import contextlib, gc
mm.set_num_threads(2)
image, weights = rng.integers(1, 256, (24, 24), np.uint8), rng.random((4, 3, 3), np.float32)
index, net = np.zeros(image.shape, np.int32), mm.FilterNet(window=3, units=9, keep_undamaged=True)
operator = mm.load(sys.argv[1])

def call_with_invalid_index():
    with contextlib.suppress(ValueError):
        mm.filter_backward(image, image, weights, index + 9)

def measure_usage():
    gc.collect()
    references = sum(map(sys.getrefcount, (image, weights, index, net, operator)))
    return np.array([read_used_bytes(resident=True), sys.getallocatedblocks(), references])

for call in (
    lambda: mm.convex_filter(image, weights, return_index=True),
    lambda: mm.filter_backward(image, image, weights, index),
    call_with_invalid_index,
    lambda: net(image),
    lambda: mm.ndimage.grey_closing(image, footprint=mm.disk(2)),
    lambda: mm.ndimage.binary_dilation(image > 250, iterations=2),
    lambda: operator(image > 128),
):
    for _ in range(500):
        call()
    before = measure_usage()
    for _ in range(10_000):
        call()
    print(",".join(map(str, measure_usage() - before)))
"""


@pytest.mark.slow
def test_ten_thousand_calls_leak_nothing(request):
    rows = run_script(LEAK_SCRIPT, request.path.parents[1] / "data" / "operator_v1.npz")
    assert len(rows) == 7
    for row in rows:
        resident, objects, references = map(int, row.split(","))
        assert resident < 10_000 * 16, rows  # half of the smallest block from malloc, for each call
        assert objects < 500, rows
        assert references == 0, rows
