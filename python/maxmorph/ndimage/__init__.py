"""Morphology with the names and arguments of scipy.ndimage."""

from maxmorph.ndimage._binary import (
    binary_closing,
    binary_dilation,
    binary_erosion,
    binary_hit_or_miss,
    binary_opening,
)
from maxmorph.ndimage._components import (
    binary_fill_holes,
    binary_propagation,
    label,
    remove_small_holes,
    remove_small_objects,
)
from maxmorph.ndimage._distance import (
    distance_transform_bf,
    distance_transform_cdt,
    distance_transform_edt,
)
from maxmorph.ndimage._grey import (
    alternating_sequential_filter,
    black_tophat,
    grey_closing,
    grey_dilation,
    grey_erosion,
    grey_opening,
    maximum_filter,
    minimum_filter,
    morphological_gradient,
    morphological_laplace,
    white_tophat,
)
from maxmorph.ndimage._rank import median_filter, percentile_filter, rank_filter
from maxmorph.ndimage._reconstruction import reconstruction
from maxmorph.ndimage._structures import generate_binary_structure, iterate_structure

__all__ = [
    "alternating_sequential_filter",
    "binary_closing",
    "binary_dilation",
    "binary_erosion",
    "binary_fill_holes",
    "binary_hit_or_miss",
    "binary_opening",
    "binary_propagation",
    "black_tophat",
    "distance_transform_bf",
    "distance_transform_cdt",
    "distance_transform_edt",
    "generate_binary_structure",
    "grey_closing",
    "grey_dilation",
    "grey_erosion",
    "grey_opening",
    "iterate_structure",
    "label",
    "maximum_filter",
    "median_filter",
    "minimum_filter",
    "morphological_gradient",
    "morphological_laplace",
    "percentile_filter",
    "rank_filter",
    "reconstruction",
    "remove_small_holes",
    "remove_small_objects",
    "white_tophat",
]
