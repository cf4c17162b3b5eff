"""Rank filters on a GPU, which call `cupyx.scipy.ndimage`."""

import sys
import types

import numpy as np
import scipy.ndimage as ndi
from numpy.testing import assert_array_equal

from maxmorph import ndimage
from tests.morphology.random_arguments import make_random_image


def test_rank_filter_stays_on_the_gpu(cupy, request, monkeypatch, rng):
    if request.node.get_closest_marker("emulator"):

        def emulate_rank_filter(array, rank, *, footprint, output, **options):
            assert not np.isnan(options["cval"]), "CuPy cannot compile a NaN cval"
            values = ndi.rank_filter(array.get(), rank, footprint=footprint.get(), **options)
            output[...] = cupy.asarray(values)

        module = types.SimpleNamespace(rank_filter=emulate_rank_filter)
        monkeypatch.setitem(sys.modules, "cupyx.scipy.ndimage", module)
    for dtype, cval in ("?", 1), ("i2", 1), ("f4", 1), ("f4", np.nan):
        image = make_random_image(rng, (20, 30), np.dtype(dtype))
        if dtype == "f4":
            image[4, 5] = np.nan
        options = {"footprint": [[0, 0, 0, 0], [0, 1, 1, 0], [0, 1, 1, 1]], "origin": (-1, 1)}
        options |= {"mode": "constant", "cval": cval}
        result = ndimage.median_filter(cupy.asarray(image), **options)
        assert isinstance(result, cupy.ndarray)
        assert_array_equal(result.get(), ndimage.median_filter(image, **options), strict=True)
