"""Other libraries' calls for the global morphology functions, by library name.

Inputs are converted to each library's types outside the timed call, and results are left in them.
"""

from functools import partial

import cc3d
import cv2
import diplib as dip
import edt
import fill_voids
import numpy as np
import scipy.ndimage
import skimage.morphology

import maxmorph as mm
from bench.support.timing import Call
from maxmorph._utils.typing import Array

# Above this many pixels, the slowest baselines take seconds; smaller cases show that they lose.
MAX_SLOW_BASELINE_PIXELS = 3e5
# Connectivity as a number of neighbours, by the number of axes.
NEIGHBOR_COUNTS = {2: (4, 8), 3: (6, 18, 26)}


def to_diplib(image: Array) -> dip.Image:
    dip.SetNumberOfThreads(mm.get_num_threads())
    return dip.Image(image, None)


def to_opencv(mask: Array) -> Array:
    cv2.setNumThreads(mm.get_num_threads())
    return mask.view(np.uint8)


def get_label_calls(mask: Array, connectivity: int) -> dict[str, Call]:
    structure = scipy.ndimage.generate_binary_structure(mask.ndim, connectivity)
    neighbors = NEIGHBOR_COUNTS[mask.ndim][connectivity - 1]
    calls = {
        "SciPy": lambda: scipy.ndimage.label(mask, structure)[0],
        "DIPlib": partial(dip.Label, to_diplib(mask), connectivity),
        "cc3d": partial(cc3d.connected_components, mask, connectivity=neighbors, binary_image=True),
    }
    if mask.ndim == 2:
        pixels = to_opencv(mask)
        calls["OpenCV"] = lambda: cv2.connectedComponents(pixels, connectivity=neighbors)[1]
    return calls


def get_fill_holes_calls(mask: Array) -> dict[str, Call]:
    def flood_from_border() -> Array:
        padded = cv2.copyMakeBorder(to_opencv(mask), 1, 1, 1, 1, cv2.BORDER_CONSTANT, value=0)
        cv2.floodFill(padded, None, (0, 0), 2)
        return padded[1:-1, 1:-1] != 2

    calls = {
        "DIPlib": partial(dip.FillHoles, to_diplib(mask), 1),
        "fill_voids": partial(fill_voids.fill, mask),
    }
    if mask.size < MAX_SLOW_BASELINE_PIXELS:
        calls["SciPy"] = partial(scipy.ndimage.binary_fill_holes, mask)
    return calls | ({"OpenCV": flood_from_border} if mask.ndim == 2 else {})


def get_propagation_calls(seeds: Array, mask: Array) -> dict[str, Call]:
    def select_labels() -> Array:
        count, labels = cv2.connectedComponents(to_opencv(mask), connectivity=4)
        is_selected = np.zeros(count, bool)
        is_selected[labels[seeds]] = True
        return is_selected.take(labels)

    calls = {"DIPlib": partial(dip.BinaryPropagation, to_diplib(seeds), to_diplib(mask), 1)}
    if mask.size < MAX_SLOW_BASELINE_PIXELS:
        calls["SciPy"] = partial(scipy.ndimage.binary_propagation, seeds, mask=mask)
    return calls | ({"OpenCV": select_labels} if mask.ndim == 2 else {})


def get_remove_small_calls(mask: Array, max_size: int, holes: bool) -> dict[str, Call]:
    def select_labels() -> Array:
        pixels = to_opencv(~mask if holes else mask)
        _, labels, statistics, _ = cv2.connectedComponentsWithStats(pixels, connectivity=4)
        is_kept = statistics[:, cv2.CC_STAT_AREA] > max_size
        is_kept[0] = False
        return (is_kept ^ holes).take(labels)

    def remove_dust() -> Array:
        neighbors = NEIGHBOR_COUNTS[mask.ndim][0]
        kept = cc3d.dust(~mask if holes else mask, max_size + 1, neighbors, binary_image=True)
        return ~kept if holes else kept

    name = "remove_small_holes" if holes else "remove_small_objects"
    area_filter = dip.BinaryAreaClosing if holes else dip.BinaryAreaOpening
    outside = "object" if holes else "background"
    calls = {
        "scikit-image": partial(getattr(skimage.morphology, name), mask, max_size=max_size),
        "DIPlib": partial(area_filter, to_diplib(mask), max_size + 1, 1, outside),
        "cc3d": remove_dust,
    }
    return calls | ({"OpenCV": select_labels} if mask.ndim == 2 else {})


def get_edt_calls(mask: Array, sampling: tuple[float, ...] | None) -> dict[str, Call]:
    """All but SciPy return float32, which is half the memory of our float64."""
    image = to_diplib(mask)
    if sampling:
        image.SetPixelSize(list(sampling[::-1]), "m")
    calls = {
        "DIPlib": partial(dip.EuclideanDistanceTransform, image, "object", "separable"),
        "edt": partial(edt.edt, mask, sampling, parallel=mm.get_num_threads()),
    }
    if mask.size < MAX_SLOW_BASELINE_PIXELS:
        calls["SciPy"] = partial(scipy.ndimage.distance_transform_edt, mask, sampling)
    if mask.ndim == 2 and not sampling:
        calls["OpenCV"] = partial(
            cv2.distanceTransform, to_opencv(mask), cv2.DIST_L2, cv2.DIST_MASK_PRECISE
        )
    return calls


def get_cdt_calls(mask: Array, metric: str) -> dict[str, Call]:
    calls = {}
    if mask.ndim > 2 or mask.size < MAX_SLOW_BASELINE_PIXELS:
        calls["SciPy"] = partial(scipy.ndimage.distance_transform_cdt, mask, metric)
    if mask.ndim == 2:
        norm = cv2.DIST_C if metric == "chessboard" else cv2.DIST_L1
        calls["OpenCV"] = partial(cv2.distanceTransform, to_opencv(mask), norm, 3)
    return calls


def get_reconstruction_calls(seed: Array, mask: Array, method: str) -> dict[str, Call]:
    """DIPlib returns the input's dtype, and we return floats, as scikit-image does."""
    images = to_diplib(seed), to_diplib(mask)
    calls = {"DIPlib": partial(dip.MorphologicalReconstruction, *images, mask.ndim, method)}
    if mask.size < MAX_SLOW_BASELINE_PIXELS / 3:
        calls["scikit-image"] = partial(skimage.morphology.reconstruction, seed, mask, method)
    return calls
