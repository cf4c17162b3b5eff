"""Build, time, test and sanitize the GPU kernels, offline, and write one report."""

import argparse
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
BUILD_DIRECTORY = ROOT / "build" / "gpu-check"
SITE_DIRECTORY = BUILD_DIRECTORY / "site"
PYTEST = [sys.executable, "-m", "pytest", "-W", "default", "--tb=short", "-q"]
# Most of the tests' time goes to compiling CuPy's kernels.
WORKERS = ["-n", "auto", "--maxprocesses=14", "--dist=worksteal", "-p", "no:benchmark"]
BENCHMARKS = [*PYTEST, "bench/speed/bench_cuda.py", "--benchmark-quiet"]
# Without CuPy's pool, the sanitizer sees each array's true bounds.
RUN_PROBES = """
import cupy, sys
from maxmorph._backend.cuda import open_gpu
cupy.cuda.set_allocator(None)
gpu = open_gpu(None)
results = list(gpu.run_probes())
print(gpu.name, *(f"{result.probe.name}: {result.error:.1e}" for result in results), sep="\\n")
sys.exit(not all(result.passed for result in results))
"""
PROBES = [sys.executable, "-c", RUN_PROBES]
SANITIZER = ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no"]
INSTALL = [
    *(sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation"),
    "--ignore-requires-python",  # the machine's CuPy and PyTorch decide which Python it is
    *("--upgrade", "--target", str(SITE_DIRECTORY), "-Ccmake.define.MAXMORPH_CUDA=ON", str(ROOT)),
]


class Stage(NamedTuple):
    timeout_seconds: int
    command: list[str]


def find_gpu_tests() -> list[str]:
    """Return the test files that use a GPU; the others need libraries that may be missing."""
    pattern = re.compile(r"\b(real_)?cupy\b|run_on_\w*backend|backends\.GPUS|mark\.cuda")
    paths = sorted(ROOT.glob("tests/**/test_*.py"))
    return [str(path) for path in paths if pattern.search(path.read_text())]


STAGES = {
    "build": Stage(180, INSTALL),
    "headline": Stage(60, [*BENCHMARKS, "-k", "TestHeadline"]),
    "probes": Stage(30, PROBES),
    "tests": Stage(
        150, [*PYTEST, *find_gpu_tests(), "-m", "cuda", "--continue-on-collection-errors", *WORKERS]
    ),
    "memcheck": Stage(30, [*SANITIZER, "--tool=memcheck", *PROBES]),
    "racecheck": Stage(30, [*SANITIZER, "--tool=racecheck", *PROBES]),
    "pytorch": Stage(240, [*BENCHMARKS, "-k", "TestPyTorch"]),
    "benchmarks": Stage(120, [*BENCHMARKS, "-k", "TestOther"]),
}
QUICK_STAGES = ["build", "headline", "probes"]


def run_stage(stage: Stage) -> tuple[str, str]:
    """Return the verdict and the output."""
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    search_path = [str(SITE_DIRECTORY), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment["PYTHONPATH"] = os.pathsep.join(search_path)
    log_path = BUILD_DIRECTORY / "stage.log"
    try:
        with log_path.open("w") as log:
            process = subprocess.Popen(
                stage.command, cwd=ROOT, env=environment, stdout=log, stderr=log
            )
    except OSError as error:
        return "FAILED", str(error)
    try:
        verdict = "FAILED" if process.wait(stage.timeout_seconds) else "passed"
    except subprocess.TimeoutExpired:
        verdict = "TIMED OUT"
        process.send_signal(signal.SIGINT)  # pytest then prints its results so far
        try:
            process.wait(2)
        except subprocess.TimeoutExpired:
            process.kill()
    return verdict, log_path.read_text(errors="replace")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "stages", nargs="*", choices=[*STAGES, "quick"], help=f"quick is {' '.join(QUICK_STAGES)}"
    )
    parser.add_argument("--report", type=Path, default=BUILD_DIRECTORY / "report.md")
    arguments = parser.parse_args()
    names = [x for name in arguments.stages for x in (QUICK_STAGES if name == "quick" else [name])]
    BUILD_DIRECTORY.mkdir(parents=True, exist_ok=True)
    report, has_failed = "# GPU check\n", False
    for name in names or STAGES:
        start_time = time.perf_counter()
        verdict, output = run_stage(STAGES[name])
        heading = f"{name}: {verdict} ({time.perf_counter() - start_time:.0f} s)"
        print(heading, flush=True)
        report += f"\n## {heading}\n\n```\n{output.strip()}\n```\n"
        arguments.report.write_text(report)
        has_failed |= verdict != "passed"
        if name == "build" and verdict != "passed":
            break
    print(f"Wrote {arguments.report}")
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
