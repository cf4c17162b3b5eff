"""Times several libraries' calls round-robin, so that drift affects all equally."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

type Call = Callable[[], Any]

ROUND_SECONDS, ROUND_COUNT = 0.03, 3  # for each library
# A baseline this many times slower than the best one is not timed again.
MAX_SLOWDOWN = 3
# For longer calls, the warm-up cost of the first call is negligible.
LONG_CALL_SECONDS = 0.1


def time_call(call: Call) -> tuple[float, Any]:
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def wait_until_idle() -> None:
    """Wait until the last library's workers have stopped spinning."""
    for _ in range(100):
        cpu_seconds = time.process_time()
        time.sleep(0.005)
        if time.process_time() - cpu_seconds < 0.001:
            return


def measure_medians(
    subjects: Mapping[str, Call], baselines: Mapping[str, Call], check: Callable[[str, Any], object]
) -> dict[str, float]:
    """Return each call's median seconds. check(name, result) gets each call's first result."""
    calls, seconds = {**subjects, **baselines}, {}
    for name, call in calls.items():
        wait_until_idle()
        seconds[name], result = time_call(call)
        check(name, result)
        del result
        if name in baselines and seconds[name] < LONG_CALL_SECONDS:
            seconds[name] = min(time_call(call)[0] for _ in range(2))
    limit = MAX_SLOWDOWN * min(seconds[name] for name in baselines)
    samples: dict[str, list[float]] = {x: [] for x in calls if x in subjects or seconds[x] <= limit}
    for _ in range(ROUND_COUNT):
        for name, times in samples.items():
            wait_until_idle()
            end = time.perf_counter() + ROUND_SECONDS
            while time.perf_counter() < end:
                times.append(time_call(calls[name])[0])
    return seconds | {name: statistics.median(times) for name, times in samples.items()}
