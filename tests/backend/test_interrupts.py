"""SIGINT ends long calls promptly, and later calls work."""

import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import pytest

import maxmorph as mm
from tests.support.generators import make_random_units

# Each call below takes far longer uninterrupted. The documented limit is one second, on idle cores.
TIMEOUT_SECONDS = 2


@contextmanager
def schedule_alarm(handler, delay=0.1, interval=0.0):
    previous_handler = signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, delay, interval)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)


def assert_interrupted(call):
    started = time.perf_counter()
    with pytest.raises(KeyboardInterrupt), schedule_alarm(signal.default_int_handler):
        call()
    assert time.perf_counter() - started < TIMEOUT_SECONDS


def make_constant_array(*shape):
    return np.broadcast_to(np.float32(1), shape)


LONG_CALLS = {
    "many blocks": lambda: mm.FilterNet(["convex", "concave"] * 50)(
        make_constant_array(8000, 8000)
    ),
    "few blocks": lambda: mm.convex_filter(
        make_constant_array(700, 700), make_constant_array(150, 67, 67)
    ),
    # A thread takes a whole block, which alone takes long.
    "long blocks": lambda: mm.convex_filter(
        make_constant_array(16, 700, 700), make_constant_array(150, 67, 67)
    ),
    "rank network": lambda: mm.ndimage.median_filter(make_constant_array(15_000, 15_000), 13),
    "rank ordinals": lambda: mm.ndimage.median_filter(make_constant_array(3000, 3000), 1001),
    "morphology": lambda: mm.ndimage.grey_dilation(
        make_constant_array(8000, 8000), structure=make_constant_array(75, 75)
    ),
    "long tiles": lambda: mm.ndimage.grey_dilation(
        make_constant_array(1500, 1500), structure=make_constant_array(801, 801)
    ),
}


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("call", LONG_CALLS.values(), ids=LONG_CALLS)
def test_interrupted_kernel_leaves_the_next_call_correct(call, threads, rng):
    mm.set_num_threads(threads)
    image, units = rng.random((300, 300)), make_random_units(rng, 9, (7, 7))
    expected = mm.convex_filter(image, *units)
    assert_interrupted(call)
    np.testing.assert_array_equal(mm.convex_filter(image, *units), expected)


def test_interrupted_in_place_call_leaves_the_image_unchanged():
    image = np.ones((700, 700), np.float32)
    assert_interrupted(lambda: mm.convex_filter(image, make_constant_array(150, 67, 67), out=image))
    assert (image == 1).all()


def test_signal_handler_may_call_a_kernel(rng):
    mm.set_num_threads(2)
    image, units = rng.random((100, 256)), make_random_units(rng, 8, (67, 67))
    expected, handler_results = mm.convex_filter(image, *units), []
    with schedule_alarm(
        lambda *_: handler_results.append(mm.convex_filter([[3]], [[[2]]]).item()), 0.01, 0.01
    ):
        while len(handler_results) < 20:
            np.testing.assert_array_equal(mm.convex_filter(image, *units), expected)
    assert set(handler_results) == {6}


BOOSTING_SCRIPT = """
import signal, lightgbm, numpy as np, maxmorph as mm
signal.signal(signal.SIGINT, signal.default_int_handler)
update = lightgbm.Booster.update
lightgbm.Booster.update = lambda *arguments, **options: print() or update(*arguments, **options)
image, noise = np.random.default_rng(0).integers(256, size=(2, 300, 300), dtype=np.uint8)
mm.WOperator(7, "raw", "boosting", trees=5000).fit(image, noise > 128)
"""


@pytest.mark.slow
def test_boosting_stops_between_rounds():
    command = [sys.executable, "-u", "-c", BOOSTING_SCRIPT]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        try:
            assert child.stdout.readline(), child.stderr.read()
            child.send_signal(signal.SIGINT)
            assert child.wait(TIMEOUT_SECONDS) == -signal.SIGINT
        finally:
            child.kill()
