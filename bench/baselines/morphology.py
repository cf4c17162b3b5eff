"""The functions of maxmorph.ndimage in OpenCV, DIPlib, SciPy and scikit-image.

Compound functions need elements with odd sides. Each library uses its fastest call, its default
border mode and maxmorph's number of threads, and allocates its result.
"""

from collections.abc import Callable, Sequence
from functools import partial

import cv2
import diplib as dip
import numpy as np
import scipy.ndimage
import skimage.filters.rank

import maxmorph as mm
from bench.support.timing import Call
from maxmorph._utils.typing import Array

cv2.setNumThreads(mm.get_num_threads())
dip.SetNumberOfThreads(mm.get_num_threads())

# Beside OpenCV, the other libraries are timed only up to this many pixels times window size. They
# take seconds beyond it, and are several times slower than OpenCV below it.
MAX_SLOW_READS = 5e6

type Step = Callable[[object], object]


def _compose(name: str, dilate: Step, erode: Step, subtract: Callable) -> Step:
    """`name` is that of the grey function, also for a binary one."""
    return {
        "grey_dilation": dilate,
        "grey_erosion": erode,
        "maximum_filter": dilate,
        "minimum_filter": erode,
        "grey_opening": lambda x: dilate(erode(x)),
        "grey_closing": lambda x: erode(dilate(x)),
        "white_tophat": lambda x: subtract(x, dilate(erode(x))),
        "black_tophat": lambda x: subtract(erode(dilate(x)), x),
        "morphological_gradient": lambda x: subtract(dilate(x), erode(x)),
        "morphological_laplace": lambda x: subtract(subtract(dilate(x), x), subtract(x, erode(x))),
        "alternating_sequential_filter": lambda x: erode(dilate(dilate(erode(x)))),
    }[name]


def _mirror_element(name: str, element: Array) -> Array:
    return element if name == "maximum_filter" else np.flip(element).copy()


def make_opencv_call(
    name: str, image: Array, footprint: Array, axes: Sequence[int], iterations=1
) -> Call:
    pixels = image.view(np.uint8) if image.dtype == bool else image
    kernel, mirrored = footprint.astype(np.uint8), _mirror_element(name, footprint).astype(np.uint8)
    function = _compose(
        name,
        lambda x: cv2.dilate(x, mirrored, iterations=iterations),
        lambda x: cv2.erode(x, kernel, iterations=iterations),
        cv2.subtract,
    )
    compound_codes = {
        "grey_opening": cv2.MORPH_OPEN,
        "grey_closing": cv2.MORPH_CLOSE,
        "white_tophat": cv2.MORPH_TOPHAT,
        "black_tophat": cv2.MORPH_BLACKHAT,
        "morphological_gradient": cv2.MORPH_GRADIENT,
    }
    if name in compound_codes and np.array_equal(kernel, mirrored):  # it reuses its buffers

        def function(x: Array) -> Array:
            return cv2.morphologyEx(x, compound_codes[name], kernel, iterations=iterations)

    if axes[0]:  # a batch, whose result is a list
        return lambda: [function(plane) for plane in pixels]
    if pixels.flags.f_contiguous:
        transposed_call = make_opencv_call(name, pixels.T, footprint.T, axes, iterations)
        return lambda: transposed_call().T
    return lambda: function(pixels)


def make_diplib_call(
    name: str, image: Array, element: Array, axes: Sequence[int], iterations=1
) -> Call:
    """An element of floats holds heights."""
    element = np.expand_dims(element, [axis for axis in range(image.ndim) if axis not in axes])

    def make_step(function: Callable, values: Array) -> Step:
        is_box = values.dtype == bool and values.all()
        shape = (
            dip.SE(values.shape[::-1], "rectangular") if is_box else dip.SE(dip.Image(values, None))
        )

        def repeat_step(x: dip.Image) -> dip.Image:
            for _ in range(iterations):
                x = function(x, shape)
            return x

        return repeat_step

    wrapped = dip.Image(image, None)
    function = _compose(
        name,
        make_step(dip.Dilation, _mirror_element(name, element)),
        make_step(dip.Erosion, element),
        lambda a, b: dip.Subtract(a, b, wrapped.DataType()),
    )
    return lambda: function(wrapped)


def make_rank_baselines(
    image: Array, footprint: Array, rank: int, axes: Sequence[int]
) -> dict[str, Call]:
    """Return each library's call that applies. The footprint has odd sides."""
    side, count = len(footprint), int(footprint.sum())
    is_median, baselines = rank == count // 2, {}
    is_square = footprint.shape == (side, side) and footprint.all()
    has_kernel = image.dtype == np.uint8 or (side <= 5 and image.dtype.name != "float64")
    if is_median and is_square and has_kernel:
        if axes[0]:
            baselines["OpenCV"] = lambda: [cv2.medianBlur(plane, side) for plane in image]
        elif image.flags.f_contiguous:
            baselines["OpenCV"] = lambda: cv2.medianBlur(image.T, side).T
        else:
            baselines["OpenCV"] = partial(cv2.medianBlur, image, side)
        if image.size * count > MAX_SLOW_READS:
            return baselines
    window = np.expand_dims(footprint, [axis for axis in range(image.ndim) if axis not in axes])
    kernel = dip.Kernel(dip.Image(window, None))
    percentile = 100 * rank / (count - 1)
    baselines["DIPlib"] = partial(dip.PercentileFilter, dip.Image(image, None), percentile, kernel)
    baselines["SciPy"] = partial(scipy.ndimage.rank_filter, image, rank, footprint=window)
    # Its histogram has a bin for each value, which is slow for more than 12 bits.
    if is_median and image.ndim in (2, 3) and image.dtype.kind == "u" and image.max() < 4096:
        baselines["scikit-image"] = partial(skimage.filters.rank.median, image, window)
    return baselines
