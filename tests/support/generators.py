"""Random inputs and Hypothesis strategies."""

import json

import numpy as np
from hypothesis import strategies as st

import maxmorph as mm
from maxmorph._diagnostics.reference import PAD_MODES
from tests.support.reference_models import FILTERS

border_modes = st.sampled_from(list(PAD_MODES))
filter_kinds = st.sampled_from(list(FILTERS))
layer_kinds = st.sampled_from(["convex", "concave", "dilation", "erosion"])
random_generators = st.integers(0, 2**32).map(np.random.default_rng)


def make_random_units(rng, units, window):
    weights = rng.normal(size=(units, *window)) / np.sqrt(np.prod(window))
    return weights.astype(np.float32), rng.normal(0, 0.1, units).astype(np.float32)


def make_random_net(rng, layers=("convex", "concave"), window=(11, 11), units=12, **options):
    """Return a net whose units each sum to 1, as those of a trained net nearly do."""
    net = mm.FilterNet(layers, window, units, **options)
    for _, weights, bias in net.layers:
        if not len(weights):
            bias[...] = rng.normal(0, 0.1, len(bias))
            continue
        weights[...], offsets = make_random_units(rng, units, window)
        weights[...] = 0.3 * (weights - weights.mean((1, 2), keepdims=True)) + 1 / weights[0].size
        bias[...] = 0.3 * offsets * (net.bias is not False)
    return net


def make_strided_copy(rng, array):
    """Return a copy with a random axis order, and random positive or negative steps."""
    order = rng.permutation(array.ndim)
    steps = rng.choice([1, 1, 2, -1, -3], array.ndim)
    buffer = np.empty((np.abs(steps) * array.shape)[order], array.dtype)
    view = buffer.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]
    view[...] = array
    return view


def rewrite_model_file(path, header=(), arrays=(), removed_key=None):
    with np.load(path) as archive:
        contents = dict(archive)
    contents["header"] = json.dumps(json.loads(str(contents["header"])) | dict(header))
    contents |= dict(arrays)
    contents.pop(removed_key, None)
    np.savez(path, **contents)
    return path
