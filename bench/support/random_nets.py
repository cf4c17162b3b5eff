"""Nets with dense random weights, whose speed is that of trained ones."""

import numpy as np

import maxmorph as mm

# The arguments of `make_random_net` for the two multi-channel nets of docs/benchmarks.md.
MULTI_CHANNEL_NETS = {
    "4 channels": {"depth": 7, "window": 5, "units": 8, "channels": 4, "skip": True},
    "6 channels, RGB": {"depth": 6, "window": 5, "units": 6, "channels": 6, "input_channels": 3},
}


def make_random_net(
    rng: np.random.Generator, depth: int, window: int, units: int, **options
) -> mm.FilterNet:
    """Return alternating convex and concave layers in which each unit's weights sum to 1."""
    net = mm.FilterNet((["convex", "concave"] * depth)[:depth], window, units, **options)
    for _, weights, bias in net.layers:
        values = 1 + rng.normal(size=(bias.size, weights.size // bias.size))
        weights[...] = (values / values.sum(axis=1, keepdims=True)).reshape(weights.shape)
        bias[...] = 0 if net.equivariant else rng.normal(0, 0.01, bias.shape)
    return net
