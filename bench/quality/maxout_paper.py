"""Both tables of the maxout paper. After an interruption, the same command resumes.

Usage: python -m bench.quality.maxout_paper [WORD]. WORD selects the jobs whose names contain it.
"""

import functools
import sys
import time

import numpy as np

import maxmorph as mm
from bench.baselines import tv_inpainting
from bench.support import datasets, resumable_runner

PAPER_I = {  # at each of DENSITIES
    "closing": (28.80, 27.52, 26.45, 24.52),
    "convex-convex": (30.14, 28.90, 27.26, 26.01),
    "convex-concave": (31.77, 30.02, 28.60, 26.38),
    "convex-concave, range": (31.33, 30.21, 28.56, 25.33),
    "TV": (32.80, 30.93, 28.99, 26.60),
}
PAPER_II = {"convex-concave": (34.49, 32.97, 31.88), "TV": (36.88, 35.01, 33.71)}
DENSITIES = (0.5, 0.625, 0.75, 0.875)
PEPPERS = [mm.Pepper(p) for p in DENSITIES]
LAYERS = {
    "closing": ["dilation", "erosion"],
    "convex-convex": ["convex", "convex"],
    "convex-concave": ["convex", "concave"],
    "concave-convex": ["concave", "convex"],
}
RANKED = "convex-convex", "convex-concave"
RECIPE = {"steps": 400_000, "patch": 256, "batch": 1, "optimizer": "diagonal"}


def train_and_score(name, layers, degrade, test_degradations, **options):
    net = mm.FilterNet(LAYERS[layers], bias=True)
    checkpoint_path = datasets.RESULTS_DIRECTORY / f"{name}.npz"
    history = net.fit(
        datasets.read_grey_images("bsds400"),
        degrade=degrade,
        rng=0,
        checkpoint=checkpoint_path,
        **options,
    )
    scores = [
        resumable_runner.compute_mean_psnr(lambda x, _: net(x), "classic", test)
        for test in test_degradations
    ]
    return {"psnr": scores, "seconds": history.seconds}


def score_total_variation(degrade):
    start_time = time.perf_counter()
    psnr = resumable_runner.compute_mean_psnr(tv_inpainting.inpaint, "classic", degrade)
    return {"psnr": [psnr], "seconds": (time.perf_counter() - start_time) / 4}


def generate_jobs():
    def make_job(name, *arguments, **options):
        return name, functools.partial(train_and_score, name, *arguments, **options)

    yield make_job("recipe", "convex-concave", PEPPERS[0], PEPPERS[:1], **RECIPE)
    yield make_job(
        "convex-concave, range", "convex-concave", mm.Pepper((0.5, 0.875)), PEPPERS, loss="rms"
    )
    yield make_job("salt", "concave-convex", mm.Salt(0.5), [mm.Salt(0.5)])
    for layers in RANKED:
        yield make_job(f"{layers}, diagonal", layers, PEPPERS[0], PEPPERS[:1], optimizer="diagonal")
    for pepper in PEPPERS:
        for layers in list(LAYERS)[:3]:
            yield make_job(f"{layers} {pepper.p}", layers, pepper, [pepper])
        yield f"TV {pepper.p}", functools.partial(score_total_variation, pepper)
    for size, text in datasets.make_paper_texts().items():
        yield make_job(f"convex-concave {size}", "convex-concave", text, [text])
        yield f"TV {size}", functools.partial(score_total_variation, text)


def print_comparison(title, columns, paper, results):
    def format_row(row):
        if row in results:
            measured = results[row]["psnr"]
        else:
            measured = [results[f"{row} {column}"]["psnr"][0] for column in columns]
        return [f"{a:.2f} ({b:.2f})" for a, b in zip(measured, paper[row], strict=True)]

    print()
    resumable_runner.print_table([title, *columns], [[row, *format_row(row)] for row in paper])


def main():
    results = resumable_runner.run_jobs(dict(generate_jobs()), *sys.argv[1:2])
    if len(sys.argv) > 1:
        return
    print("\nMean PSNR over the four classic images, with the paper's in brackets.")
    print_comparison("Table I, p", DENSITIES, PAPER_I, results)
    print_comparison("Table II, size", list(datasets.make_paper_texts()), PAPER_II, results)
    for size, text in datasets.make_paper_texts().items():
        print(f"Text of size {size} covers {np.mean(text(np.ones((4, 512, 512)), 0) == 0):.1%}")
    diagonal = [f"{layers}, diagonal" for layers in RANKED]
    for name in "recipe", "salt", *diagonal, *(f"TV {p}" for p in DENSITIES):
        print(f"{name}: {results[name]['psnr'][0]:.2f} dB, {results[name]['seconds']:.1f} s")


if __name__ == "__main__":
    main()
