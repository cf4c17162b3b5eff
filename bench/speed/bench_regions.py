"""The global morphology functions beside the fastest other library, with the same threads."""

import functools
import itertools
import statistics

import numpy as np
import pytest

import maxmorph as mm
from bench.support import datasets, timing
from bench.sweep import region_cases as cases

# scikit-image 0.26 assigns to an array's shape, which NumPy 2.5 deprecates.
pytestmark = pytest.mark.filterwarnings("ignore:Setting the shape:DeprecationWarning")

MASKS = [
    ("photo", (64, 64)),
    ("text", (256, 256)),
    ("noise", (256, 256)),
    ("photo", (1024, 1024)),
    ("noise", (1024, 1024)),
    ("sparse background", (1024, 1024)),
    ("blobs", (2048, 2048)),
    ("blobs", (100, 128, 128)),
    ("noise", (64, 64, 64)),
    ("spiral", (1024, 1024)),
    ("checkerboard", (1024, 1024)),
    ("noise", (300_000, 3)),
]
GREY_IMAGES = [
    ("photo", (64, 64)),
    ("photo", (256, 256)),
    ("photo", (1024, 1024)),
    ("noise", (700, 700)),
    ("blobs", (64, 96, 96)),
    ("spiral", (700, 700)),
    ("noise", (300_000, 3)),
]
# The comparison of each family, and the arguments of its variants.
FAMILIES = {
    "label": (cases.compare_label, {"faces": (False,), "full": (True,)}),
    "fill_holes": (cases.compare_fill_holes, {"faces": ()}),
    "propagation": (cases.compare_propagation, {"sparse seeds": (1e-4,)}),
    "remove_small": (cases.compare_remove_small, {"objects": (False,), "holes": (True,)}),
    "edt": (cases.compare_edt, {"isotropic": (False,), "anisotropic": (True,)}),
    "cdt": (cases.compare_cdt, {name: (name,) for name in ("chessboard", "taxicab")}),
    "indices": (cases.compare_indices, {x: (f"distance_transform_{x}",) for x in ("edt", "cdt")}),
}


def format_name(kind, shape):
    return f"{kind} {'×'.join(map(str, shape))}"


@functools.cache
def get_masks():
    """Return the generated masks, and those of the public image sets if they are present."""
    rng = np.random.default_rng(0)
    masks = {format_name(*spec): cases.make_mask(*spec, rng) for spec in MASKS}
    if datasets.DATA_DIRECTORY.is_dir():
        for kind, pattern in [
            ("handwriting", "dibco/2016/target/*"),
            ("vessels", "stare/test/target/*"),
            ("nuclei", "microscopy/nuclei_mask3d.tif"),
        ]:
            mask = np.ascontiguousarray(mm.imread(min(datasets.DATA_DIRECTORY.glob(pattern))) != 0)
            masks[format_name(kind, mask.shape)] = ~mask if mask.mean() > 0.6 else mask
    return masks


def report_family(add_report_line, family, comparisons):
    """Time each named comparison, and check that the libraries agree."""
    add_report_line(f"{family + ', ms':60}{'maxmorph':>10}  fastest baseline")
    ratios = {}
    for name, comparison in comparisons:
        result = comparison.call()

        def check(library, other, name=name, comparison=comparison, result=result):
            assert comparison.results_agree(result, other), (name, library)

        times = timing.measure_medians({"maxmorph": comparison.call}, comparison.baselines, check)
        fastest = min(comparison.baselines, key=times.get)
        ratios[name] = times[fastest] / times["maxmorph"]
        add_report_line(
            f"  {name:58}{1000 * times['maxmorph']:10.3f}  {fastest:13}"
            f"{1000 * times[fastest]:9.3f}{ratios[name]:8.2f}×"
        )
    worst = min(ratios, key=ratios.get)
    add_report_line(
        f"{family}: geometric mean {statistics.geometric_mean(ratios.values()):.2f}× in "
        f"{len(ratios)} cases, lowest {ratios[worst]:.2f}× at {worst}"
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_binary_family(family, add_report_line):
    compare, variants = FAMILIES[family]
    comparisons = (
        (f"{name}, {variant}", compare(mask, *arguments))
        for name, mask in get_masks().items()
        for variant, arguments in variants.items()
    )
    report_family(add_report_line, family, comparisons)


def generate_reconstructions():
    rng, dtypes = np.random.default_rng(0), itertools.cycle(cases.GREY_DTYPES)
    for kind, shape in GREY_IMAGES:
        if kind == "spiral":
            # The path is dark, so that erosion follows it from the border.
            image = np.where(cases.make_spiral(shape[0]), rng.random(shape) / 2, 1)
        else:
            image = cases.make_grey_image(kind, shape, rng)
        for task in "h-dome", "fill", "fill":
            dtype = next(dtypes)
            name = f"{format_name(kind, shape)}, {dtype}, {task}"
            yield name, cases.compare_reconstruction(image, dtype, task)


def test_reconstruction(add_report_line):
    report_family(add_report_line, "reconstruction", generate_reconstructions())
