"""`Restorer` with its default settings on real degradations.

Usage: python -m bench.quality.restorer [SET...]
"""

import argparse
import time

import numpy as np

import maxmorph as mm
from bench.support import datasets, resumable_runner

PAIRED_SETS = "dust", "stamps", "camera-noise"
SELF_SUPERVISED_SET = "confocal"


def evaluate_restorer(name, training_data, test_images, test_targets):
    start = time.perf_counter()
    restorer = mm.Restorer().fit(*training_data, rng=0)
    seconds = time.perf_counter() - start
    print(name, restorer.summary(), sep="\n", flush=True)
    before, after = (
        np.mean([*map(mm.metrics.psnr, images, test_targets)])
        for images in (test_images, map(restorer, test_images))
    )
    return [name, f"{before:.2f}", f"{after:.2f}", restorer.method_, f"{seconds:.0f} s"]


def main():
    names = [*PAIRED_SETS, SELF_SUPERVISED_SET]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", choices=names)
    rows = []
    for name in parser.parse_args().sets or names:
        if name in PAIRED_SETS:
            training, test = (datasets.read_pairs(f"{name}/{x}")[:2] for x in ("train", "test"))
            rows.append(evaluate_restorer(name, training, *test))
            continue
        frames, references, _ = datasets.read_pairs(name)
        for index, (frame, reference) in enumerate(zip(frames, references, strict=True)):
            rows.append(evaluate_restorer(f"{name} {index + 1}", [frame], [frame], [reference]))
    resumable_runner.print_table(["Set", "Input", "Restored", "Method", "Fit"], rows)


if __name__ == "__main__":
    main()
