"""Runs the jobs of a long benchmark, one on each core, and caches each result in a file."""

import json
from concurrent.futures import ProcessPoolExecutor
from itertools import repeat
from multiprocessing import get_context

import numpy as np

import maxmorph as mm
from bench.support import datasets
from maxmorph._utils.atomic_write import open_atomic


def compute_mean_psnr(restore, images, degrade):
    """Score restore(corrupted, mask) on a list or a named set; image i is degraded with seed i."""
    scores = []
    for seed, image in enumerate(
        datasets.read_grey_images(images) if isinstance(images, str) else images
    ):
        mask = degrade.sample_noise(image.shape, np.random.default_rng(seed))[0]
        scores.append(mm.metrics.psnr(restore(degrade(image, seed), mask), image))
    return float(np.mean(scores))


def _compute_or_load(name, compute, threads):
    path = datasets.RESULTS_DIRECTORY / f"{name}.json"
    if not path.exists():
        mm.set_num_threads(threads)
        result = compute()
        with open_atomic(path) as file:
            file.write(json.dumps(result).encode())
        print(name, result, flush=True)
    return json.loads(path.read_text())


def run_jobs(jobs, name_filter="", workers=None):
    workers = workers or mm.get_num_threads()
    datasets.RESULTS_DIRECTORY.mkdir(parents=True, exist_ok=True)
    names = [name for name in jobs if name_filter in name]
    with ProcessPoolExecutor(workers, get_context("spawn"), max_tasks_per_child=1) as executor:
        results = executor.map(
            _compute_or_load,
            names,
            [jobs[name] for name in names],
            repeat(mm.get_num_threads() // workers),
        )
        return dict(zip(names, results, strict=True))


def print_table(header, rows):
    for row in header, ["---"] * len(header), *rows:
        print(f"| {' | '.join(map(str, row))} |")
