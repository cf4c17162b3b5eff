"""How time and peak memory grow when a job becomes ten times as large."""

import math
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import maxmorph as mm
from bench.support import resident_memory
from bench.support.timing import Call, time_call
from bench.sweep.case import ImageSpec
from maxmorph._utils.typing import Array
from maxmorph.cli import main

PEPPER = mm.Pepper(0.5)


def make_image(scale: int, side: int, dtype: str = "float32", layout: str = "large") -> Array:
    shape = (round(side * math.sqrt(scale)),) * 2 + (3,) * (layout == "colour")
    return ImageSpec(layout, shape, dtype, 0).make_array()


def make_dense_net(depth: int = 2, units: int = 49) -> mm.FilterNet:
    net = mm.FilterNet(["convex", "concave"] * (depth // 2), units=units)
    for layer in net.layers:
        layer.weights[...] += np.random.default_rng(0).normal(0, 0.003, layer.weights.shape)
    return net


def prepare_fit(
    images: int = 1, side: int = 1, units: int = 49, steps: int = 50, batch: int = 16
) -> Call:
    photos = [make_image(side, 400, "uint8") for _ in range(20 * images)]
    options = {"degrade": PEPPER, "steps": steps, "batch": batch, "rng": 0}
    return lambda: mm.FilterNet(units=units).fit(photos, **options)


def prepare_inpainting(scale: int) -> Call:
    image = make_image(scale, 300, "uint8")
    missing = mm.ndimage.binary_dilation(
        np.random.default_rng(0).random(image.shape) < 3e-4, None, 20
    )
    return partial(mm.load("pepper"), image, missing=missing)


def prepare_backward(scale: int) -> Call:
    image, weights = make_image(scale, 1000), make_dense_net().layers[0].weights
    result, index = mm.convex_filter(image, weights, return_index=True)
    return partial(mm.filter_backward, result, image, weights, index)


def prepare_torch_step(scale: int) -> Call:
    import torch

    import maxmorph.torch

    module, batch = maxmorph.torch.from_net(make_dense_net()), torch.rand(64 * scale, 1, 64, 64)
    module(batch[:1]).sum().backward()  # loads the code
    return lambda: module(batch).square().mean().backward()


def prepare_dask(scale: int) -> Call:
    import dask.array as da

    lazy = da.from_array(np.tile(make_image(1, 1024), (scale, 1)), 512)
    return lambda: make_dense_net()(lazy).max().compute()


def prepare_cli_batch(scale: int) -> Call:
    directory = tempfile.TemporaryDirectory()
    Path(directory.name, "in").mkdir()
    for i in range(10 * scale):
        mm.imwrite(f"{directory.name}/in/{i}.png", make_image(1, 512, "uint8"))
    return lambda: main(
        ["morph", "close", f"{directory.name}/in", "-o", f"{directory.name}/out", "--overwrite"]
    )


def prepare_propagation(scale: int) -> Call:
    mask = make_image(scale, 1500, "bool")
    seeds = mask & (np.random.default_rng(0).random(mask.shape) < 1e-4)
    return partial(mm.ndimage.binary_dilation, seeds, iterations=0, mask=mask)


def make_morphology_job(
    name: str, dtype: str, layout: str = "large", **options: object
) -> Callable:
    function = getattr(mm.ndimage, name)
    return lambda scale: partial(function, make_image(scale, 2048, dtype, layout), **options)


JOBS: dict[str, Callable[[int], Call]] = {
    "net: pixels": lambda n: partial(make_dense_net(), make_image(n, 1000)),
    "net: batch": lambda n: partial(make_dense_net(), np.tile(make_image(1, 64), (100 * n, 1, 1))),
    "net: layers": lambda n: partial(make_dense_net(depth=2 * n), make_image(1, 1000)),
    "net: units": lambda n: partial(make_dense_net(units=49 * n), make_image(1, 1000)),
    "pepper in colour: pixels": lambda n: partial(
        mm.load("pepper"), PEPPER(make_image(n, 400, "uint8", "colour"), 0)
    ),
    "salt-and-pepper: pixels": lambda n: partial(
        mm.load("salt-and-pepper"), mm.SaltAndPepper(0.3)(make_image(n, 600, "uint8"), 0)
    ),
    "pepper with missing: pixels": prepare_inpainting,
    "filter_backward: pixels": prepare_backward,
    "torch, with backward: batch": prepare_torch_step,
    "Dask: chunks": prepare_dask,
    "fit: images": lambda n: prepare_fit(images=n),
    "fit: pixels": lambda n: prepare_fit(side=n),
    "fit: steps": lambda n: prepare_fit(steps=30 * n),
    "fit: batch": lambda n: prepare_fit(steps=20, batch=16 * n),
    "fit: units": lambda n: prepare_fit(steps=20, units=49 * n),
    "a copy, for comparison: pixels": lambda n: make_image(n, 2048, "uint16").copy,
    "dilation by a disk: pixels": make_morphology_job(
        "grey_dilation", "uint8", footprint=mm.disk(5)
    ),
    "closing by a square: pixels": make_morphology_job("grey_closing", "float32", size=15),
    "top-hat of a view: pixels": make_morphology_job("white_tophat", "uint16", "strided", size=51),
    "binary closing, 40 times: pixels": make_morphology_job(
        "binary_closing", "bool", iterations=40
    ),
    "propagation: pixels": prepare_propagation,
    "maxmorph morph: files": prepare_cli_batch,
}


def measure_job(job: str, scale: int) -> tuple[float, float]:
    call = JOBS[job](scale)
    megabytes = resident_memory.measure_extra_peak(call)
    return min(time_call(call)[0] for _ in range(3 if scale == 1 else 2)), megabytes


@resident_memory.needs_proc
@pytest.mark.parametrize("job", JOBS)
def test_tenfold_scaling(add_report_line: Callable[[str], None], job: str) -> None:
    (seconds, megabytes), (scaled_seconds, scaled_megabytes) = (
        resident_memory.run_in_new_process(measure_job, job, n) for n in (1, 10)
    )
    add_report_line(
        f"{job + ' × 10':40}{1000 * seconds:7.1f} to {1000 * scaled_seconds:7.1f} ms, "
        f"{scaled_seconds / seconds:4.1f}×; "
        f"peak with the result {megabytes:4.0f} to {scaled_megabytes:4.0f} MB"
    )
