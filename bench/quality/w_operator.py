"""Scores the default operator, and reproduces the operator paper's Table I. It can be resumed.

Usage: python -m bench.quality.w_operator [TEXT]. With TEXT, only the jobs whose names contain it
are run: "seed" selects the default operator's table, and "tree" the paper's.
"""

import functools
import sys
import time

import numpy as np

import maxmorph as mm
from bench.support import datasets, resumable_runner
from bench.support.operator_tasks import TASK_LOADERS
from maxmorph._w_operator.training.boosting import import_lightgbm
from maxmorph.features import LBP, Moments, Raw

FEATURES = {
    "raw": Raw,
    "LBP": LBP,
    "moments 2": functools.partial(Moments, 2),
    "moments 5": functools.partial(Moments, 5),
}
# Errors on CharS, TexRev, DRIVE and DIBCO. The paper misprints TexRev's for LBP 5; this one follows
# from its precision and recall.
PAPER_ERRORS = {
    (5, "raw"): (0.0142, 0.0546, 0.1165, 0.0488),
    (5, "LBP"): (0.0186, 0.079, 0.1538, 0.1026),
    (5, "moments 2"): (0.0353, 0.0815, 0.1508, 0.0418),
    (5, "moments 5"): (0.0341, 0.0811, 0.1543, 0.0410),
    (7, "raw"): (0.0105, 0.0432, 0.1069, 0.0472),
    (7, "LBP"): (0.0111, 0.0499, 0.1538, 0.0942),
    (7, "moments 2"): (0.0507, 0.0727, 0.2248, 0.0352),
    (7, "moments 5"): (0.0331, 0.0618, 0.2315, 0.0352),
    (9, "raw"): (0.0110, 0.0361, 0.1044, 0.0464),
    (9, "LBP"): (0.0106, 0.0461, 0.1495, 0.1458),
    (9, "moments 2"): (0.0864, 0.0758, 0.2445, 0.0339),
    (9, "moments 5"): (0.0675, 0.0724, 0.2439, 0.0344),
}
SEEDS = (0, 1, 2)
# The constructor's arguments, and those of fit.
VARIANTS = {
    "default": ({}, {}),
    "20 seconds": ({}, {"seconds": 20}),
    "raw": ({"features": "raw"}, {}),
}
CASES = [
    (variant, name)
    for variant in VARIANTS
    for name in (datasets.PAIRED if variant == "20 seconds" else TASK_LOADERS)
]


def score_paper_tree(name, window, feature):
    """Fit one decision tree as in the paper; return its pooled error, precision and recall."""
    pairs = (
        datasets.read_pairs("dibco/2014") if name == "DIBCO" else datasets.read_training_pairs(name)
    )
    source = 1 if name == "STARE" else "grey"  # vessels have the most contrast in green
    operator = mm.WOperator(features=FEATURES[feature](window=window, of=source), learner="tree")
    operator.fit(*pairs, rng=0)
    inputs, targets, masks = datasets.read_test_pairs(name)
    confusion = mm.metrics.confusion([operator(x) for x in inputs], targets, masks)
    scores = confusion.scores(0 if name == "DIBCO" else 255)
    return {key: float(value[0]) for key, value in scores.items()}


def score_variant(name, variant, seed):
    task, (parameters, fit_options) = TASK_LOADERS[name](), VARIANTS[variant]
    import_lightgbm()
    start = time.perf_counter(), time.process_time()
    operator = mm.WOperator(**parameters)
    operator.fit(*task.fit_arguments, rng=seed, **fit_options, **task.fit_options or {})
    seconds, cpu_seconds = time.perf_counter() - start[0], time.process_time() - start[1]
    if (variant, seed) == ("default", 0):  # for bench/speed/bench_w_operator.py
        operator.save(datasets.RESULTS_DIRECTORY / f"operator {name}.npz")
    return {"score": task.compute_score(operator), "seconds": seconds, "cpu": cpu_seconds}


def print_variant_table(results):
    def format_cell(name, variant):
        if (variant, name) not in CASES:
            return ""
        runs = [results[f"{variant} {name} seed {seed}"] for seed in SEEDS]
        scores = [run["score"] for run in runs]
        seconds, cpu_seconds = (np.mean([run[key] for run in runs]) for key in ("seconds", "cpu"))
        return (
            f"{np.mean(scores):.4g} ({min(scores):.4g} to {max(scores):.4g}), "
            f"{seconds:.1f} s, {cpu_seconds:.1f} CPU s"
        )

    print("\nThe mean and the range of the score over the seeds, and the mean time of a fit.\n")
    rows = [[name, *(format_cell(name, variant) for variant in VARIANTS)] for name in TASK_LOADERS]
    resumable_runner.print_table(["Task", *VARIANTS], rows)


def print_paper_table(results):
    def format_cell(name, window, feature, paper_error):
        scores = results[f"tree {name} {window} {feature}"]
        return "{error:.4f} ({:.4f}) {precision:.2f} {recall:.2f}".format(paper_error, **scores)

    print("\nError (the paper's), precision and recall.\n")
    rows = [
        [
            f"{window}×{window}",
            feature,
            *(
                format_cell(name, window, feature, error)
                for name, error in zip(datasets.PAIRED, errors, strict=True)
            ),
        ]
        for (window, feature), errors in PAPER_ERRORS.items()
    ]
    resumable_runner.print_table(["Window", "Feature", *datasets.PAIRED], rows)


def main():
    variant_jobs = {
        f"{variant} {name} seed {seed}": functools.partial(score_variant, name, variant, seed)
        for variant, name in CASES
        for seed in SEEDS
    }
    paper_jobs = {
        f"tree {name} {window} {feature}": functools.partial(
            score_paper_tree, name, window, feature
        )
        for window, feature in PAPER_ERRORS
        for name in datasets.PAIRED
    }
    results = resumable_runner.run_jobs(variant_jobs, *sys.argv[1:2], workers=1)
    results |= resumable_runner.run_jobs(paper_jobs, *sys.argv[1:2])
    if paper_jobs.keys() <= results.keys():
        print_paper_table(results)
    if variant_jobs.keys() <= results.keys():
        print_variant_table(results)


if __name__ == "__main__":
    main()
