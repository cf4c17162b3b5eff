"""Times every feature through each interface, against its fastest baseline and the floor."""

import argparse
import importlib
import os
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

import maxmorph as mm
from bench.support import peak_flops, resident_memory, timing
from bench.support.resumable_runner import print_table
from bench.sweep.case import Case

# Modules whose generate_cases(rng) yields each Case.
FAMILIES = (
    "maxout_cases",
    "morphology_cases",
    "region_cases",
    "cli_cases",
    "w_operator_cases",
    "rank_cases",
)
# Each is a process of its own, with these variables. ONNX Runtime and DIPlib have no switch for the
# instruction set, so they keep whatever they have.
SETTINGS = {
    "default": {},
    "one thread": {"OMP_NUM_THREADS": "1"},
    "AVX2": {
        "MAXMORPH_ISA": "avx2",
        "ONEDNN_MAX_CPU_ISA": "AVX2",  # OpenVINO, and PyTorch's convolutions
        "ATEN_CPU_CAPABILITY": "avx2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "OPENCV_CPU_DISABLE": "AVX512F,AVX512-COMMON,AVX512-SKX,AVX512-CLX,AVX512-ICL",
        "OPENCV_IPP": "avx2",
        "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    },
}
# Each setting but the default runs one case in this many.
SETTING_STRIDE = 5
# Shorter calls are dominated by Python overhead.
SHORT_CALL_SECONDS = 100e-6


class Result(NamedTuple):
    group: str
    name: str
    seconds: float
    baseline: str
    baseline_seconds: float
    floor: float
    mismatches: list[str]  # the baselines that disagree

    @property
    def ratio(self) -> float:
        return self.baseline_seconds / self.seconds

    def format_cells(self) -> list[str]:
        actual, baseline, floor = (
            np.format_float_positional(1000 * x, 3, fractional=False, trim="-")
            for x in (self.seconds, self.baseline_seconds, self.floor)
        )
        ratio = f"{self.ratio:.2f}×" + "".join(f", DIFFERS from {name}" for name in self.mismatches)
        return [self.name, actual, f"{self.baseline} {baseline}", ratio, floor]


HEADER = ["Case, with times in ms", "maxmorph", "Fastest baseline", "Ratio", "Floor"]


def select_cases(seed: int, setting: str, pattern: str) -> Iterator[Case]:
    for index, family in enumerate(FAMILIES):
        cases = list(
            importlib.import_module(f"bench.sweep.{family}").generate_cases(
                np.random.default_rng([seed, index])
            )
        )
        if setting != "default":
            subset = cases[list(SETTINGS).index(setting) :: SETTING_STRIDE]
            cases = [case._replace(name=f"{case.name}, {setting}") for case in subset]
        yield from (case for case in cases if re.search(pattern, f"{case.group}: {case.name}"))


def measure_case(case: Case, rate: float) -> Result:
    comparison, first_results, mismatches = case.prepare(), {}, []

    def check_result(library: str, result: Any) -> None:
        if library not in comparison.baselines:
            first_results[library] = result
        elif not comparison.results_agree(first_results["maxmorph"], result):
            mismatches.append(library)

    copy = np.ascontiguousarray(comparison.pixels).copy
    times = timing.measure_medians(
        {"maxmorph": comparison.call}, comparison.baselines, check_result
    )
    floor = max(min(timing.time_call(copy)[0] for _ in range(7)), comparison.multiply_adds / rate)
    baseline = min(comparison.baselines, key=times.__getitem__)
    return Result(
        case.group, case.name, times["maxmorph"], baseline, times[baseline], floor, mismatches
    )


def run_setting(seed: int, setting: str, pattern: str) -> list[Result]:
    cases, results = list(select_cases(seed, setting, pattern)), []
    if cases:
        rate, threads = peak_flops.measure_multiply_add_rate(), mm.get_num_threads()
        print(f"\n{threads} × {mm.instruction_set()}, with a peak of {2e-9 * rate:.0f} GFLOP/s\n")
        print_table(HEADER, [])
    for case in cases:
        results.append(measure_case(case, rate))
        print(f"| {' | '.join(results[-1].format_cells())} |", flush=True)
    return results


def print_summary(results: list[Result]) -> None:
    groups = defaultdict(list)
    for result in results:
        groups[result.group].append(result)
    print()
    print_table(
        ["Group", "Cases", "Geometric mean", "Under 2×", "Under 0.9× and above 100 µs"],
        [
            (
                group,
                len(members),
                f"{statistics.geometric_mean(x.ratio for x in members):.2f}×",
                sum(x.ratio < 2 for x in members),
                sum(x.ratio < 0.9 and x.seconds > SHORT_CALL_SECONDS for x in members),
            )
            for group, members in groups.items()
        ],
    )
    ranked = sorted(results, key=lambda result: result.ratio)
    for title, worst in (
        ("above", [x for x in ranked if x.seconds > SHORT_CALL_SECONDS][:12]),
        ("below", [x for x in ranked if x.seconds <= SHORT_CALL_SECONDS][:4]),
    ):
        print(f"\nThe worst cases {title} 100 µs\n")
        print_table(HEADER, [result.format_cells() for result in worst])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regex for 'group: case'")
    parser.add_argument("--seed", type=int, default=int.from_bytes(os.urandom(2)))
    parser.add_argument("--setting", choices=SETTINGS, action="append", help="by default all")
    options, results = parser.parse_args(), []
    print(f"Seed {options.seed}", flush=True)
    for setting in options.setting or SETTINGS:
        if setting == "AVX2" and not options.setting and mm.instruction_set() != "avx512":
            continue  # the default has shown it, or the processor lacks it
        with mock.patch.dict(os.environ, SETTINGS[setting]):
            results += resident_memory.run_in_new_process(
                run_setting, options.seed, setting, options.pattern
            )
    print_summary(results)
    if mismatches := [result.name for result in results if result.mismatches]:
        sys.exit(f"Results differ from a baseline's in: {'; '.join(mismatches)}")


if __name__ == "__main__":
    main()
