"""Threads, processes and instruction sets of the CPU kernels."""

import math
import multiprocessing
import os
import pickle
import platform
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import maxmorph as mm
from maxmorph import _cpu
from maxmorph._backend import cpu_runtime
from tests.support.generators import make_random_net, make_random_units


def run_python(code, **variables):
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("shape", [(1500, 2200), (40, 50, 60)])
def test_results_are_independent_of_the_thread_count(rng, shape):
    image = rng.random(shape, np.float32)
    net, (weights, bias) = make_random_net(rng), make_random_units(rng, 9, (7, 7))

    def compute_all_outputs(threads):
        mm.set_num_threads(threads)
        result, index = mm.convex_filter(image, weights, bias, return_index=True)
        return net(image), result, index, *mm.filter_backward(result, image, weights, index)

    expected = compute_all_outputs(1)
    for threads in (2, 7):
        for actual, reference in zip(compute_all_outputs(threads), expected, strict=True):
            np.testing.assert_array_equal(actual, reference)


def test_calls_from_several_threads(rng):
    mm.set_num_threads(3)
    net, images = make_random_net(rng), list(rng.random((60, 150, 150), np.float32))
    with ThreadPoolExecutor(4) as executor:
        np.testing.assert_array_equal(list(executor.map(net, images)), [net(x) for x in images])


def test_first_calls_of_a_model_may_be_concurrent(rng, photo):
    degradation = pickle.loads(pickle.dumps(mm.Text(size=12)))
    images = [degradation(photo[top : top + 60, :90], rng) for top in range(0, 320, 20)]
    expected = list(map(mm.load("text"), images))
    for net in mm.load("text"), pickle.loads(pickle.dumps(mm.load("text"))):
        with ThreadPoolExecutor(8) as executor:
            np.testing.assert_array_equal(list(executor.map(net, images)), expected)


def run_in_child(net, image):
    return net(image), len(os.listdir("/proc/self/task"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_child_forked_during_a_call_starts_its_own_workers(rng):
    mm.set_num_threads(3)
    net, image = make_random_net(rng), rng.random((300, 300), np.float32)
    expected, stop = net(image), threading.Event()

    def call_repeatedly():
        while not stop.is_set():
            net(image)

    caller = threading.Thread(target=call_repeatedly)
    caller.start()
    try:
        for _ in range(5):
            with multiprocessing.get_context("fork").Pool(1) as pool:
                result, thread_count = pool.apply_async(run_in_child, (net, image)).get(timeout=30)
            np.testing.assert_array_equal(result, expected)
            assert thread_count >= 3
    finally:
        stop.set()
        caller.join()


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_operators_and_morphology_run_in_a_forked_process(rng):
    mm.set_num_threads(3)
    image = rng.random((600, 600)) < 0.1
    operator = mm.load(Path(__file__).parents[1] / "data" / "operator_v1.npz")
    for call in operator, partial(mm.ndimage.grey_closing, footprint=mm.disk(3)):
        expected = call(image)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            np.testing.assert_array_equal(pool.apply_async(call, [image]).get(30), expected)


@pytest.mark.parametrize(("threads", "error"), [(0, ValueError), (1.5, TypeError)])
def test_invalid_thread_count_is_rejected(threads, error):
    with pytest.raises(error, match=r"^threads must be"):
        mm.set_num_threads(threads)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/pod/task", {"pod/cpu.max": "200000 100000", "pod/task/cpu.max": "max 100000"}, 2),
        ("0::/pod/task", {"cpu.max": "400000 100000", "pod/task/cpu.max": "5000 10000"}, 0.5),
        ("3:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": "300000"}, 3),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1"}, math.inf),
        ("4:cpuset:/", {"cpu/cpu.cfs_quota_us": "300000"}, math.inf),
    ],
)
def test_cpu_quota_is_the_lowest_in_the_cgroup_hierarchy(tmp_path, membership, files, expected):
    files = files | {"cpu/cpu.cfs_period_us": "100000"}
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (contents | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cpu_runtime.read_cpu_quota(str(tmp_path)) == expected


@pytest.mark.parametrize(("quota", "expected"), [(0.2, 1), (2.5, 3), (math.inf, 64)])
def test_default_thread_count_respects_the_cpu_quota(monkeypatch, quota, expected):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    monkeypatch.setattr(cpu_runtime, "read_cpu_quota", lambda: quota)
    assert cpu_runtime.get_default_thread_count() == expected


def test_environment_sets_instruction_set_and_thread_count():
    code = "import maxmorph as mm; print(mm.instruction_set(), mm.get_num_threads())"
    assert run_python(code, MAXMORPH_ISA="baseline", OMP_NUM_THREADS="5").stdout == "baseline 5\n"
    assert run_python(code, MAXMORPH_ISA="").stdout.split()[0] == _cpu.get_instruction_sets()[-1]
    assert "MAXMORPH_ISA must be one of 'baseline'" in run_python(code, MAXMORPH_ISA="z80").stderr


@pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="reads x86-64 ELF"
)
def test_wide_instructions_stay_in_their_own_namespace():
    """The linker keeps one copy of an inline function, and it could be the AVX-512 one."""
    command = ["objdump", "--disassemble", "--demangle", "--no-show-raw-insn", _cpu.__file__]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    _, *parts = re.split(r"^[0-9a-f]+ <(.*)>:$", listing, flags=re.MULTILINE)
    functions = list(zip(parts[::2], parts[1::2], strict=True))
    avx512 = {name for name, body in functions if re.search(r"%zmm|%k[0-7]", body)}
    avx = {name for name, body in functions if re.search(r":\s+v\w+ .*%[xy]mm", body)}
    assert avx512
    assert avx - avx512
    assert not {name for name in avx512 if "maxmorph::avx512::" not in name}
    assert not {name for name in avx if not re.search("maxmorph::(regions::)?avx(2|512)::", name)}
