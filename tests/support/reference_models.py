"""Float64 reference results, and the tolerance of comparisons with them."""

import numpy as np

import maxmorph as mm
from maxmorph._diagnostics.reference import compute_responses

FILTERS = {"convex": mm.convex_filter, "concave": mm.concave_filter}


def compute_maxout(kind, *arguments, **options):
    return (np.max if kind == "convex" else np.min)(compute_responses(*arguments, **options), -1)


def compute_network(net, image, data_range=1.0):
    values = image = np.asarray(image, np.float64)
    for depth, (kind, weights, bias) in enumerate(net.layers, 1):
        if not len(weights):
            kind = "convex" if kind == "dilation" else "concave"
            weights = np.eye(len(bias)).reshape(-1, *weights.shape[1:])
        values = compute_maxout(kind, values, weights, bias * data_range, net.mode)
        if net.keep_undamaged and (depth % 2 == 0 or depth == len(net.layers)):
            values = np.where(image == 0, values, image)
    return values


def assert_close(actual, expected, tolerance=2e-5):
    """Assert agreement to a fraction `tolerance` of the largest expected magnitude."""
    assert actual.shape == expected.shape
    scale = np.abs(expected).max(initial=0)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)
