"""Shared inputs, and a closing table of ratios and figures."""

from collections import defaultdict

import numpy as np
import pytest
import skimage.data

import maxmorph as mm
from bench.support import datasets

_times = defaultdict(dict)
_figures = []


@pytest.fixture(scope="session")
def read_image_set():
    def read_or_skip(name):
        try:
            return datasets.read_images(name)
        except FileNotFoundError as reason:
            pytest.skip(str(reason))

    return read_or_skip


@pytest.fixture(scope="session")
def photo():
    return skimage.data.camera()


@pytest.fixture(scope="session")
def make_corrupted_photo(photo):
    """Make float32 planes of any shape from the photo, with half the pixels dropped."""

    def make_planes(shape):
        height, width = shape[-2:]
        tiled = np.pad(photo, [(0, max(n - 512, 0)) for n in (height, width)], "symmetric")
        planes = np.broadcast_to(tiled[:height, :width] / np.float32(255), shape)
        return mm.Pepper(0.5)(planes, rng=0)

    return make_planes


@pytest.fixture(scope="session")
def paper_net(photo):
    """Trained, so that weights are dense and the argmax units vary as they do in use."""
    net = mm.FilterNet(["convex", "concave"], window=11, units=49, bias=True)
    net.fit(photo, degrade=mm.Pepper(0.5), steps=2000, rng=0)
    return net


@pytest.fixture
def compare_timings(benchmark):
    """Time one library's call in a group, and return its result."""

    def time_library(group, library, call, per=1, rounds=None):
        benchmark.group, benchmark.name = group, library
        call()
        if rounds:  # ONNX Runtime allocates its planned memory on the second call
            result = benchmark.pedantic(call, rounds=rounds, warmup_rounds=1)
        else:
            result = benchmark(call)
        _times[group][library] = benchmark.stats.stats.median / per
        return result

    return time_library


@pytest.fixture
def add_report_line():
    """Add a line to the closing table."""
    return _figures.append


def pytest_terminal_summary(terminalreporter):
    write_line = terminalreporter.write_line
    terminalreporter.section(f"{mm.get_num_threads()} threads, {mm.instruction_set()}; medians")
    for group, times in _times.items():
        write_line(group)
        for library, seconds in times.items():
            ratio = f"{seconds / times['maxmorph']:8.1f}×" if "maxmorph" in times else ""
            write_line(f"  {library:28}{1000 * seconds:11.3f} ms{ratio}")
    for line in _figures:
        write_line(line)
