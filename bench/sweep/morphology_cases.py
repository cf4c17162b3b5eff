"""The sweep's cases for morphology: grey and binary, on arrays, tensors and Dask arrays."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import cv2
import dask.array as da
import diplib as dip
import numpy as np
import scipy.ndimage
import torch

import maxmorph as mm
import maxmorph.torch
from bench.baselines.morphology import make_diplib_call, make_opencv_call
from bench.sweep.case import (
    DTYPES,
    LAYOUTS,
    MODES,
    Case,
    Comparison,
    ImageSpec,
    make_agreement_check,
    sample_combinations,
)
from maxmorph._utils.typing import Array

SIDES = 3, 5, 7, 9, 11, 15, 21
SHAPES = "square", "square", "disk", "disk", "diamond", "line", "row", "column", "random"
SIMPLE = "grey_dilation", "grey_erosion", "maximum_filter", "minimum_filter"
COMPOUND = (
    "grey_opening",
    "grey_closing",
    "white_tophat",
    "black_tophat",
    "morphological_gradient",
    "morphological_laplace",
    "alternating_sequential_filter",
)
BINARY = "binary_dilation", "binary_erosion", "binary_opening", "binary_closing"
MAX_PIXELS = 5e6  # pixels
# SciPy takes seconds beyond this many reads, and is never the fastest in the smaller cases.
MAX_SCIPY_READS = 2e7


def make_element(rng: np.random.Generator, shape: str, side: int, ndim: int = 2) -> Array:
    """Return a footprint, or for "heights" floats."""
    if shape == "heights":
        return -rng.integers(8, size=(side, side)).astype(np.float32)
    footprint = {
        "square": lambda: np.ones((side,) * ndim, bool),
        "disk": lambda: (mm.disk if ndim == 2 else mm.ball)(side // 2),
        "diamond": lambda: mm.diamond(side // 2, ndim),
        "line": lambda: mm.line(side, rng.uniform(20, 160)),
        "row": lambda: np.ones((1, side), bool),
        "column": lambda: np.ones((side, 1), bool),
        "random": lambda: rng.random((side, side)) < 0.5,
    }[shape]()
    footprint = np.pad(footprint, [(0, 1 - length % 2) for length in footprint.shape])
    footprint[tuple(length // 2 for length in footprint.shape)] = True
    return footprint


def compute_halo(name: str, side: int, iterations: int = 1) -> int:
    steps = 4 if name.startswith("alternating") else 2 if name.endswith(("ing", "hat")) else 1
    return steps * iterations * (side // 2)


def compare_filter(
    name: str, spec: ImageSpec, element: Array, mode: str, iterations: int = 1
) -> Comparison:
    image, flat, axes = spec.make_array(), element.dtype == bool, spec.axes
    arguments = {"footprint" if flat else "structure": element, "mode": mode}
    if name in BINARY:
        arguments = {"structure": element, "iterations": iterations}
    elif name.startswith("alternating"):
        arguments = {"footprints": [element], "mode": mode}
    call_arguments = name.replace("binary", "grey"), image, element, axes, iterations
    baselines = {"DIPlib": make_diplib_call(*call_arguments)}
    if flat and len(axes) == 2:
        baselines["OpenCV"] = make_opencv_call(*call_arguments)
    margin = compute_halo(name, max(element.shape), iterations)
    # SciPy's integer sums wrap.
    wraps = "int" in spec.dtype and (name == "morphological_laplace" or not flat)
    is_small = image.size * element.size * iterations < MAX_SCIPY_READS and image.size < 1e6
    if hasattr(scipy.ndimage, name) and is_small and not wraps:
        baselines["SciPy"] = partial(getattr(scipy.ndimage, name), image, **arguments, axes=axes)
    if name in BINARY and np.array_equal(element, mm.diamond(1, image.ndim)):
        function = getattr(dip, name.title().replace("_", ""))
        baselines["DIPlib, binary"] = partial(function, dip.Image(image, None), 1, iterations)
    call = partial(getattr(mm.ndimage, name), image, **arguments, axes=axes)
    is_exact = "int" in spec.dtype or (flat and name != "morphological_laplace")
    return Comparison(
        call,
        baselines,
        make_agreement_check(0 if is_exact else 1e-5, spec.get_interior(margin)),
        image,
    )


def compare_hit_or_miss(spec: ImageSpec, pattern: Array) -> Comparison:
    image, hits, misses = spec.make_array(), pattern > 0, pattern < 0
    pixels, wrapped = image * np.uint8(255), dip.Image(image, None)
    elements = [dip.SE(dip.Image(part, None)) for part in (hits, misses)]
    interior = spec.get_interior(len(pattern) // 2)
    return Comparison(
        partial(mm.ndimage.binary_hit_or_miss, image, hits, misses),
        {
            "OpenCV": partial(cv2.morphologyEx, pixels, cv2.MORPH_HITMISS, pattern),
            "DIPlib": partial(dip.HitAndMiss, wrapped, *elements),
        },
        lambda actual, expected: make_agreement_check(0, interior)(
            actual, np.asarray(expected) != 0
        ),
        image,
    )


def compare_propagation(spec: ImageSpec, density: float) -> Comparison:
    """Keep the components of a mask that contain a seed."""
    mask = spec.make_array()
    seeds = mask & (np.random.default_rng(spec.seed).random(mask.shape) < density)

    def propagate_by_labels() -> Array:
        count, labels = cv2.connectedComponents(mask.view(np.uint8), connectivity=4)
        is_seeded = np.zeros(count, bool)
        is_seeded[labels[seeds]] = True
        return is_seeded.take(labels)

    return Comparison(
        partial(mm.ndimage.binary_dilation, seeds, iterations=0, mask=mask),
        {
            "OpenCV": propagate_by_labels,
            "DIPlib": partial(dip.BinaryPropagation, dip.Image(seeds), dip.Image(mask), 1),
            "SciPy": partial(scipy.ndimage.binary_propagation, seeds, mask=mask),
        },
        make_agreement_check(0),
        mask,
    )


def compare_torch_dilation(spec: ImageSpec, heights: Array, has_backward: bool) -> Comparison:
    image, side = spec.make_array(), len(heights)
    batch = torch.from_numpy(image).reshape(-1, 1, *image.shape[-2:])
    structure = torch.tensor(heights / 64, requires_grad=has_backward)
    torch.set_num_threads(mm.get_num_threads())

    def dilate_by_shifts(x: torch.Tensor, structure: torch.Tensor) -> torch.Tensor:
        padded, (height, width) = torch.nn.functional.pad(x, [side // 2] * 4), x.shape[-2:]
        maximum = None
        for i, addend in enumerate(structure.flip(0, 1).flatten()):
            sums = padded[..., i // side :, i % side :][..., :height, :width] + addend
            maximum = sums if maximum is None else torch.maximum(maximum, sums)
        return maximum

    def dilate_by_unfolding(x: torch.Tensor, structure: torch.Tensor) -> torch.Tensor:
        windows = torch.nn.functional.unfold(x, side, padding=side // 2)
        return (windows + structure.flip(0, 1).reshape(-1, 1)).max(1).values

    def run_pass(function: Callable) -> torch.Tensor:
        result = function(batch, structure)
        if has_backward:
            torch.autograd.grad(result.square().sum(), structure)
        return result.detach().reshape(image.shape)

    baselines = {
        "PyTorch": partial(run_pass, dilate_by_shifts),
        "unfold": partial(run_pass, dilate_by_unfolding),
    }
    call = partial(run_pass, maxmorph.torch.dilation)
    return Comparison(
        call, baselines, make_agreement_check(1e-6, spec.get_interior(side // 2)), image
    )


def compare_dask_erosion(spec: ImageSpec, footprint: Array) -> Comparison:
    image, margin = spec.make_array(), max(footprint.shape) // 2
    lazy = da.from_array(image, [math.ceil(length / 2) for length in image.shape])
    kernel = footprint.astype(np.uint8)

    def erode_with_maxmorph() -> Array:
        result = mm.ndimage.grey_erosion(lazy, footprint=footprint)
        return result.compute(num_workers=mm.get_num_threads())

    def erode_with_opencv() -> Array:
        result = lazy.map_overlap(
            cv2.erode, depth=margin, boundary="none", meta=image[:0, :0], kernel=kernel
        )
        return result.compute(num_workers=mm.get_num_threads())

    return Comparison(
        erode_with_maxmorph,
        {"OpenCV": erode_with_opencv},
        make_agreement_check(0, spec.get_interior(margin)),
        image,
    )


def generate_cases(rng: np.random.Generator) -> Iterator[Case]:
    def make_case(name: str, compare: Callable, *arguments: object) -> Case:
        return Case("morphology", name, partial(compare, *arguments))

    def sample_cases(
        count: int, names: tuple[str, ...], max_size=MAX_PIXELS, **overrides
    ) -> Iterator[Case]:
        options = {"name": names, "shape": SHAPES, "side": SIDES, "layout": (*LAYOUTS, "large")}
        options |= {"dtype": DTYPES, "mode": MODES, "iterations": [1]} | overrides
        for choice in sample_combinations(rng, count, **options):
            name, shape, side, layout, dtype, mode, iterations = choice.values()
            while layout == "batch" and compute_halo(name, side, iterations) > 28:
                side -= 2
            element = make_element(rng, shape, side, 3 if layout == "volume" else 2)
            pixels = (
                max_size if shape in ("square", "row", "column") else max_size * min(9 / side, 1)
            )
            min_side = 2 * compute_halo(name, side, iterations) + 3
            spec = ImageSpec.sample(rng, layout, dtype, pixels, min_side)
            detail = f"{iterations} times" if name in BINARY else mode
            title = f"{name}, {shape} {side}, {detail}, {spec}"
            yield make_case(title, compare_filter, name, spec, element, mode, iterations)

    yield from sample_cases(45, SIMPLE)
    yield from sample_cases(35, COMPOUND, MAX_PIXELS / 2)
    yield from sample_cases(4, SIMPLE, dtype=["int16", "float64"])
    yield from sample_cases(
        4, SIMPLE[:2], 5e5, shape=["heights"], side=SIDES[:4], dtype=["float32"]
    )
    yield from sample_cases(4, SIMPLE, 2e6, layout=["volume"], shape=SHAPES[1:3], side=SIDES[:4])
    binary = {"dtype": ["bool"], "side": SIDES[:4], "max_size": MAX_PIXELS / 2}
    yield from sample_cases(12, BINARY, **binary, iterations=[1, 1, 3])
    repeated = {"side": [3], "shape": ["square", "diamond"], "layout": ["small", "large"]}
    yield from sample_cases(4, BINARY, **binary | repeated, iterations=[10, 40])
    for choice in sample_combinations(rng, 2, layout=["small", "large"], side=[3, 5]):
        spec, side = ImageSpec.sample(rng, choice["layout"], "bool", MAX_PIXELS), choice["side"]
        pattern = np.resize([1, -1, 0], side * side).astype(np.int32)
        pattern = rng.permutation(pattern).reshape(side, side)
        yield make_case(
            f"binary_hit_or_miss, {side}×{side}, {spec}", compare_hit_or_miss, spec, pattern
        )
    for choice in sample_combinations(rng, 2, layout=["small", "large"], density=[1e-4, 1e-2]):
        spec, density = ImageSpec.sample(rng, choice["layout"], "bool", 2e6), choice["density"]
        yield make_case(
            f"propagation, seeds at {density}, {spec}", compare_propagation, spec, density
        )
    for choice in sample_combinations(
        rng, 4, layout=["large", "batch"], side=SIDES[:4], has_backward=[False, True]
    ):
        layout, side, has_backward = choice.values()
        spec = ImageSpec.sample(rng, layout, "float32", 1e7 / side**2)
        title = f"torch dilation{', backward' * has_backward}, heights {side}, {spec}"
        yield make_case(
            title, compare_torch_dilation, spec, make_element(rng, "heights", side), has_backward
        )
    for choice in sample_combinations(rng, 2, shape=["square", "disk"], side=SIDES, dtype=DTYPES):
        shape, side, dtype = choice.values()
        spec, footprint = (
            ImageSpec.sample(rng, "large", dtype, 2e7),
            make_element(rng, shape, side),
        )
        yield make_case(
            f"Dask grey_erosion, {shape} {side}, {spec}", compare_dask_erosion, spec, footprint
        )
