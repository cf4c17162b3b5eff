"""The sweep cases of maxout filters: forward and backward, on arrays, tensors and Dask arrays."""

import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Iterator
from functools import partial

import dask.array as da
import numpy as np
import torch

import maxmorph as mm
import maxmorph.torch
from bench.baselines import filter_net
from bench.baselines.torch_training import TorchNet, make_training_step
from bench.support.random_nets import make_random_net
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

WINDOWS = 3, 5, 7, 9, 11, 15, 21
UNIT_COUNTS = 1, 2, 4, 9, 16, 32, 49, 128
DEGRADATIONS = {
    "pepper": mm.Pepper(0.5),
    "salt-and-pepper": mm.SaltAndPepper(0.3),
    "text": mm.Pepper(0.2),
    "impulse": mm.RandomImpulse(0.25),
}
# Images are sized so that a baseline needs at most about this many multiply-adds.
MAX_MULTIPLY_ADDS = 4e9
TOLERANCE = 3e-5


def count_weights(net: mm.FilterNet) -> int:
    return sum(layer.weights.size for layer in net.layers)


def count_multiply_adds(net: mm.FilterNet, image: Array) -> int:
    return image.size // net.input_channels * count_weights(net)


def is_multi_channel(net: mm.FilterNet) -> bool:
    return any(layer.bias.ndim == 2 and layer.bias.shape[0] > 1 for layer in net.layers)


def describe_net(net: mm.FilterNet) -> str:
    _, weights, bias = net.layers[0]
    height, width = weights.shape[-2:]
    channels = ""
    if is_multi_channel(net):
        channels = f", {net.input_channels} to {len(bias)} channels" + ", skip" * net.skip
    return f"{len(net.layers)} of {height}×{width}, K={bias.shape[-1]}{channels}, {net.mode}"


def sample_image_spec(
    rng: np.random.Generator, net: mm.FilterNet, layout: str, dtype: str, budget: float
) -> ImageSpec:
    """Sample an image. If it has no interior, the net takes the baselines' border mode."""
    unit_count = sum(layer.bias.size for layer in net.layers)
    max_size = min(budget / (count_weights(net) + 30 * unit_count), 4e6 / net.input_channels)
    spec = ImageSpec.sample(rng, layout, dtype, max_size, 33 if is_multi_channel(net) else 0)
    if net.input_channels > 1:
        spec = dataclasses.replace(spec, layout="colour", shape=(*spec.shape, net.input_channels))
    if min(spec.shape[axis] for axis in spec.axes) <= 2 * net.halo and not net.keep_undamaged:
        net.mode = "constant"
    return spec


def make_image(spec: ImageSpec, degrade: Callable | None = None) -> Array:
    return spec.make_array(partial(degrade, rng=spec.seed)) if degrade else spec.make_array()


def make_interior_check(net: mm.FilterNet, spec: ImageSpec) -> Callable:
    # A net that keeps undamaged pixels is exported with its own border rule.
    margin = 0 if net.mode == "constant" or net.keep_undamaged else net.halo
    return make_agreement_check(TOLERANCE, spec.get_interior(margin))


def get_runtime_factories(net: mm.FilterNet) -> dict[str, Callable]:
    if not is_multi_channel(net):
        return filter_net.RUNTIMES
    return {
        f"{runtime} ({formulation})": partial(make_filter, formulation=formulation)
        for runtime, make_filter in filter_net.RUNTIMES.items()
        for formulation in filter_net.FORMULATIONS
    }


def make_torch_baselines(net: mm.FilterNet) -> dict[str, torch.nn.Module]:
    return {"PyTorch": TorchNet(net, False), "PyTorch, channels last": TorchNet(net, True)}


def to_tensor(net: mm.FilterNet, image: Array) -> torch.Tensor:
    """Return an (N, C, H, W) view of the image."""
    if net.input_channels > 1:
        return torch.from_numpy(image).permute(2, 0, 1)[None]
    return torch.from_numpy(image).reshape(-1, 1, *image.shape[-2:])


def compare_forward(
    net: mm.FilterNet, spec: ImageSpec, as_function: bool = False, degrade: Callable | None = None
) -> Comparison:
    """With `as_function`, the net's only layer runs through `convex_filter`, to float32."""
    image, dtype = make_image(spec, degrade), np.float32 if as_function else None
    filters = {name: make(net, image, dtype) for name, make in get_runtime_factories(net).items()}
    if not is_multi_channel(net):
        if net.layers[0].bias.size < 10:
            filters["OpenCV"] = filter_net.make_opencv_filter(net, image, dtype)
        if spec.dtype == "float32" and spec.layout != "colour" and not net.keep_undamaged:
            filters["PyTorch"] = filter_net.make_pytorch_filter(net, image, channels_last=True)
    call = partial(net, image, data_range=spec.data_range)
    if as_function:
        call = partial(mm.convex_filter, image, *net.layers[0][1:], mode=net.mode)
    return Comparison(
        call,
        {name: partial(function, image) for name, function in filters.items()},
        make_interior_check(net, spec),
        image,
        count_multiply_adds(net, image),
    )


def compare_backward(net: mm.FilterNet, spec: ImageSpec) -> Comparison:
    """The gradients of the weights, the bias and the image, after the forward pass."""
    image, (_, weights, bias) = make_image(spec), net.layers[0]
    result, index = mm.convex_filter(image, weights, bias, mode=net.mode, return_index=True)
    gradient, interior = np.zeros_like(result), spec.get_interior(net.halo)
    gradient[interior] = result[interior]  # so that the border modes do not matter

    def make_baseline(module: torch.nn.Module) -> Callable:
        batch = to_tensor(net, image).requires_grad_()
        arguments = module(batch), [*module.parameters(), batch], to_tensor(net, gradient)
        return partial(torch.autograd.grad, *arguments, retain_graph=True)

    return Comparison(
        partial(mm.filter_backward, gradient, image, weights, index, mode=net.mode),
        {name: make_baseline(module) for name, module in make_torch_baselines(net).items()},
        # Rounding can resolve a near tie to either unit.
        lambda actual, expected: all(map(make_agreement_check(0.02), actual[:2], expected)),
        image,
        2 * count_multiply_adds(net, image) // bias.shape[-1],
    )


def compare_modules(net: mm.FilterNet, spec: ImageSpec, with_backward: bool) -> Comparison:
    image = make_image(spec)
    batch = to_tensor(net, image)

    def run_module(module: torch.nn.Module) -> torch.Tensor:
        with torch.set_grad_enabled(with_backward):
            result = module(batch)
            if with_backward:
                module.zero_grad()
                torch.nn.functional.mse_loss(result, batch).backward()
        return result.detach().permute(0, 2, 3, 1).reshape(image.shape)

    return Comparison(
        partial(run_module, maxmorph.torch.from_net(net)),
        {name: partial(run_module, module) for name, module in make_torch_baselines(net).items()},
        make_interior_check(net, spec),
        image,
        count_multiply_adds(net, image),
    )


def compare_training(net: mm.FilterNet, spec: ImageSpec, steps: int = 10) -> Comparison:
    """A short fit with its set-up. The optimisers differ, so the losses need only be small."""
    image, (_, weights, bias) = make_image(spec), net.layers[0]
    kinds = [layer.kind for layer in net.layers]

    def fit_new_net() -> float:
        new_net = mm.FilterNet(kinds, weights.shape[1:], len(bias), bias=True, mode=net.mode)
        return new_net.fit(image, degrade=mm.Pepper(0.5), steps=steps, rng=0).loss[-1]

    def make_baseline(channels_last: bool) -> Callable:
        run_step = make_training_step(net, image, channels_last)
        return lambda: [run_step() for _ in range(steps)][-1]

    return Comparison(
        fit_new_net,
        {"PyTorch": make_baseline(False), "PyTorch, channels last": make_baseline(True)},
        lambda *losses: all(loss < 0.5 for loss in losses),
        image,
        steps * 16 * 64**2 * count_weights(net),
    )


def compare_dask(net: mm.FilterNet, spec: ImageSpec, degrade: Callable | None = None) -> Comparison:
    """Each baseline has one thread for each task, and a compiled model for each chunk shape."""
    image = make_image(spec, degrade)
    chunks = [math.ceil(length / 3) for length in image.shape[:2]] + list(image.shape[2:])
    lazy, thread_count = da.from_array(image, chunks), mm.get_num_threads()

    def make_baseline(make_filter: Callable) -> Callable:
        @functools.cache
        def get_filter(shape: tuple[int, ...], thread_id: int) -> Callable:
            return make_filter(net, np.empty(shape, image.dtype), thread_count=1)

        def filter_chunk(chunk: Array) -> Array:
            return get_filter(chunk.shape, threading.get_ident())(chunk).reshape(chunk.shape).copy()

        def compute_result() -> Array:
            depth = dict.fromkeys((0, 1), net.halo)
            mapped = lazy.map_overlap(filter_chunk, depth, "none", meta=image[:0, :0])
            return mapped.compute(num_workers=thread_count)

        for _ in range(2):  # to compile the models
            compute_result()
        return compute_result

    return Comparison(
        lambda: net(lazy, data_range=spec.data_range).compute(num_workers=thread_count),
        {name: make_baseline(make) for name, make in get_runtime_factories(net).items()},
        make_interior_check(net, spec),
        image,
        count_multiply_adds(net, image),
    )


def sample_net_cases(
    rng: np.random.Generator,
    group: str,
    count: int,
    title: str,
    compare: Callable,
    budget_factor: float = 1,
    **choices,
) -> Iterator[Case]:
    defaults = {"layout": LAYOUTS, "depth": [1], "window": WINDOWS, "units": UNIT_COUNTS}
    choices = defaults | {"mode": MODES, "dtype": DTYPES} | choices
    for options in sample_combinations(rng, count, **choices):
        layout, dtype = options.pop("layout"), options.pop("dtype")
        net = make_random_net(rng, **options)
        spec = sample_image_spec(rng, net, layout, dtype, budget_factor * MAX_MULTIPLY_ADDS)
        yield Case(group, f"{title}, {describe_net(net)}, {spec}", partial(compare, net, spec))


def sample_pretrained_cases(
    rng: np.random.Generator, count: int, prefix: str, compare: Callable, layouts, budget_factor=1
) -> Iterator[Case]:
    for options in sample_combinations(
        rng, count, name=list(DEGRADATIONS), layout=layouts, dtype=DTYPES
    ):
        name, layout, dtype = options.values()
        net = mm.load(name)
        spec = sample_image_spec(rng, net, layout, dtype, budget_factor * MAX_MULTIPLY_ADDS)
        prepare = partial(compare, net, spec, degrade=DEGRADATIONS[name])
        yield Case("maxout", f"{prefix}{name}, {spec}", prepare)


def generate_one_channel_cases(rng: np.random.Generator) -> Iterator[Case]:
    sample = partial(sample_net_cases, rng, "maxout")
    grey = {"layout": ["small", "large", "batch"], "dtype": ["float32"]}
    paper = {"depth": [2], "window": [11], "units": [49]}
    yield from sample(24, "convex_filter", partial(compare_forward, as_function=True))
    yield from sample(24, "net", compare_forward, depth=[1, 2, 2, 4, 8, 16])
    yield from sample(3, "the paper's net", compare_forward, **paper, **grey)
    yield from sample_pretrained_cases(rng, 8, "", compare_forward, LAYOUTS)
    yield from sample(8, "filter_backward", compare_backward, 1 / 4, **grey)
    for title, with_backward in ("torch forward", False), ("torch backward", True):
        compare = partial(compare_modules, with_backward=with_backward)
        yield from sample(8, title, compare, 1 / 4, depth=[1, 2, 4], **grey)
    photo = {"layout": ["small"], "dtype": ["uint8"], "depth": [2]}
    small_nets = {"window": WINDOWS[:5], "units": UNIT_COUNTS[:5]}
    yield from sample(4, "fit, 10 steps", compare_training, **photo, **small_nets)
    yield from sample(4, "Dask net", compare_dask, 4, depth=[1, 2], layout=["large", "colour"])
    yield from sample_pretrained_cases(rng, 1, "Dask ", compare_dask, ["large"], 4)


def generate_multi_channel_cases(rng: np.random.Generator) -> Iterator[Case]:
    shapes = {"window": WINDOWS[:5], "units": [2, 4, 8, 16, 32, 64], "layout": ["small", "large"]}
    sample = partial(sample_net_cases, rng, "multi-channel maxout", **shapes)
    layer = {"input_channels": [2, 3, 4, 8, 16]}
    net = {
        "input_channels": [1, 1, 3, 3, 2, 8],
        "channels": [2, 4, 6, 8, 12, 16],
        "depth": [2, 3, 4],
        "skip": [False, True],
    }
    floats = {"dtype": ["float32"]}
    yield from sample(10, "convex_filter", partial(compare_forward, as_function=True), **layer)
    yield from sample(12, "net", compare_forward, **net)
    yield from sample(3, "filter_backward", compare_backward, 1 / 4, **layer, **floats)
    for title, with_backward in ("torch forward", False), ("torch backward", True):
        compare = partial(compare_modules, with_backward=with_backward)
        yield from sample(4, title, compare, 1 / 4, **net, **floats)
    yield from sample(3, "Dask net", compare_dask, 2, **net, layout=["large"])


def generate_cases(rng: np.random.Generator) -> Iterator[Case]:
    yield from generate_one_channel_cases(rng)
    yield from generate_multi_channel_cases(rng)
