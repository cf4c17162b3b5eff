"""The sweep's cases for connected components, distance transforms and reconstruction."""

import math
from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np
import scipy.ndimage
import skimage.data

from bench.baselines import regions as baselines
from bench.sweep.case import Case, Comparison, make_agreement_check, sample_combinations
from maxmorph import ndimage
from maxmorph._utils.typing import Array
from tests.support.region_images import make_checkerboard, make_spiral

MASK_KINDS = "photo", "text", "blobs", "noise", "sparse background"
GREY_KINDS = "photo", "blobs", "noise"
GREY_DTYPES = "uint8", "uint16", "float32", "float64"


def make_grey_image(kind: str, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Return float32 values from 0 to 1. A photo's slices are shifted copies of it."""
    noise = rng.random(shape, np.float32)
    if kind == "noise":
        return noise
    if kind == "blobs":
        for _ in range(2):
            noise = scipy.ndimage.uniform_filter(noise, 9)
        return (noise - noise.min()) / np.ptp(noise)
    source = skimage.data.page() if kind == "text" else skimage.data.camera()
    depth, height, width = (1, *shape)[-3:]
    y, x = rng.integers(source.shape)
    tiled = np.pad(source, [(0, height + depth), (0, width)], "symmetric")
    slices = [tiled[y + z : y + z + height, x : x + width] for z in range(depth)]
    return (np.reshape(slices, shape) + noise) / 256


def make_mask(kind: str, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    if kind == "spiral":
        return make_spiral(shape[0])
    if kind == "checkerboard":
        return make_checkerboard(shape)
    if kind == "sparse background":
        mask = np.ones(shape, bool)
        mask.flat[rng.integers(mask.size, size=1 + mask.size // 20_000)] = False
        return mask
    image = make_grey_image(kind, shape, rng)
    return image < np.quantile(image.ravel()[::7], 0.15 if kind == "text" else 0.5)


def make_scipy_check(reference: Callable[[], Array]) -> Callable[[Array, Array], bool]:
    """Return an agreement check that compares our result with SciPy's, not with the baseline's.

    DIPlib, cc3d, fill_voids and OpenCV's flood fill each differ from SciPy on some images, and
    they number components in other orders.
    """
    get_expected = cache(reference)
    return lambda result, _: np.allclose(result, get_expected(), rtol=1e-14, atol=0)


def compare_label(mask: Array, is_fully_connected: bool) -> Comparison:
    connectivity = mask.ndim if is_fully_connected else 1
    structure = ndimage.generate_binary_structure(mask.ndim, connectivity)
    calls = baselines.get_label_calls(mask, connectivity)
    check = make_scipy_check(calls["SciPy"])
    return Comparison(lambda: ndimage.label(mask, structure)[0], calls, check, mask)


def compare_fill_holes(mask: Array) -> Comparison:
    calls = baselines.get_fill_holes_calls(mask)
    check = make_scipy_check(partial(scipy.ndimage.binary_fill_holes, mask))
    return Comparison(partial(ndimage.binary_fill_holes, mask), calls, check, mask)


def compare_propagation(mask: Array, seed_density: float) -> Comparison:
    seeds = mask & (np.random.default_rng(1).random(mask.shape) < seed_density)
    seeds.flat[mask.argmax()] = True
    ours = partial(ndimage.binary_propagation, seeds, mask=mask)
    calls = baselines.get_propagation_calls(seeds, mask)
    return Comparison(ours, calls, make_agreement_check(0), mask)


def compare_remove_small(mask: Array, holes: bool) -> Comparison:
    function = ndimage.remove_small_holes if holes else ndimage.remove_small_objects
    calls = baselines.get_remove_small_calls(mask, 64, holes)
    return Comparison(partial(function, mask, max_size=64), calls, make_agreement_check(0), mask)


def compare_edt(mask: Array, is_anisotropic: bool) -> Comparison:
    sampling = (2.5, 0.7, 0.7)[: mask.ndim] if is_anisotropic else None
    ours = partial(ndimage.distance_transform_edt, mask, sampling)
    calls = baselines.get_edt_calls(mask, sampling)
    check = make_scipy_check(partial(scipy.ndimage.distance_transform_edt, mask, sampling))
    return Comparison(ours, calls, check, mask)


def compare_indices(mask: Array, name: str) -> Comparison:
    ours, theirs = (
        partial(getattr(module, name), mask, return_distances=False, return_indices=True)
        for module in (ndimage, scipy.ndimage)
    )
    return Comparison(ours, {"SciPy": theirs}, make_agreement_check(0), mask)


def compare_cdt(mask: Array, metric: str) -> Comparison:
    ours = partial(ndimage.distance_transform_cdt, mask, metric)
    return Comparison(ours, baselines.get_cdt_calls(mask, metric), make_agreement_check(0), mask)


def compare_reconstruction(image: Array, dtype: str, task: str) -> Comparison:
    """The "h-dome" task has seeds everywhere; in "fill" they spread from the border by erosion."""
    scale = np.iinfo(dtype).max if "int" in dtype else 1
    mask = (image * (0.999 * scale)).astype(dtype)
    if task == "h-dome":
        seed, method = (np.maximum(image - 0.15, 0) * (0.999 * scale)).astype(dtype), "dilation"
    else:
        seed, method = mask.copy(), "erosion"
        seed[(slice(1, -1),) * mask.ndim] = mask.max()
    ours = partial(ndimage.reconstruction, seed, mask, method)
    calls = baselines.get_reconstruction_calls(seed, mask, method)
    return Comparison(ours, calls, make_agreement_check(0), mask)


def sample_shape(size: str, rng: np.random.Generator) -> tuple[int, ...]:
    ndim, pixel_count = {
        "tiny": (2, 4e3),
        "small": (2, 1e5),
        "large": (2, 3e6),
        "volume": (3, 2e6),
    }[size]
    return tuple(math.ceil(pixel_count ** (1 / ndim) * x) for x in rng.uniform(0.5, 1, ndim))


def generate_cases(rng: np.random.Generator) -> Iterator[Case]:
    def prepare(
        make_image: Callable, compare: Callable, seed: int, **arguments: object
    ) -> Comparison:
        return compare(make_image(np.random.default_rng(seed)), **arguments)

    def generate_family(group: str, compare: Callable, count: int, **options) -> Iterator[Case]:
        is_grey = compare is compare_reconstruction
        options |= {"kind": GREY_KINDS if is_grey else MASK_KINDS}
        options |= {"size": ["tiny", "small", "large", "volume"]}
        for arguments in sample_combinations(rng, count, **options):
            kind, shape = arguments.pop("kind"), sample_shape(arguments.pop("size"), rng)
            make_image = partial(make_grey_image if is_grey else make_mask, kind, shape)
            details = "".join(f"{name} {value}, " for name, value in arguments.items())
            function = compare.__name__.removeprefix("compare_")
            name = f"{function}, {details}{kind} {'×'.join(map(str, shape))}"
            seed = int(rng.integers(2**32))
            yield Case(group, name, partial(prepare, make_image, compare, seed, **arguments))

    yield from generate_family("components", compare_label, 6, is_fully_connected=[False, True])
    yield from generate_family("components", compare_fill_holes, 4)
    yield from generate_family("components", compare_propagation, 4, seed_density=[1e-4, 1e-2])
    yield from generate_family("components", compare_remove_small, 4, holes=[False, True])
    yield from generate_family("distances", compare_edt, 6, is_anisotropic=[False, False, True])
    yield from generate_family("distances", compare_cdt, 4, metric=["chessboard", "taxicab"])
    yield from generate_family(
        "reconstruction", compare_reconstruction, 6, dtype=GREY_DTYPES, task=["h-dome", "fill"]
    )
