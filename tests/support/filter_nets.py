"""Small nets and training options for tests, and a float64 reference of multi-channel nets."""

import numpy as np
from scipy import ndimage

import maxmorph as mm

QUICK_FIT = {"steps": 30, "patch": 24, "batch": 4, "rng": 0}
HALF_PEPPER = mm.Pepper(0.5)


def make_small_net(**options):
    return mm.FilterNet(window=5, units=12, **options)


def flatten_parameters(net):
    return np.concatenate([array.ravel() for layer in net.layers for array in layer[1:]])


def make_multichannel_net(rng, layer_count=3, window=3, units=3, **options):
    """Return a net with random units whose weights sum to 1, and a bias only if `bias` is set."""
    net = mm.FilterNet(
        (["convex", "concave"] * layer_count)[:layer_count], window, units, **options
    )
    for layer in net.layers:
        rows = layer.weights.reshape(layer.bias.size, -1)
        noise = rng.normal(0, 0.5 / np.sqrt(rows.shape[1]), rows.shape)
        rows[...] = noise - noise.mean(axis=1, keepdims=True) + 1 / rows.shape[1]
        layer.bias[...] = rng.normal(0, 0.03, layer.bias.shape) * bool(net.bias)
    return net


def make_grey_and_colour_net(rng, **options):
    net = make_multichannel_net(rng, channels=2, skip=True, **options)
    net.colour_layers = make_multichannel_net(rng, channels=4, input_channels=3, **options).layers
    return net


MULTICHANNEL_OPTIONS = {
    "bias": {"channels": 3, "skip": True, "bias": True},
    "narrow": {"channels": 2, "input_channels": 3, "keep_undamaged": True, "mode": "wrap"},
    "denoiser": {"channels": 4, "input_channels": 3, "equivariant": True},
    "inpainter": {"equivariant": True, "keep_undamaged": True},
}


def make_multichannel_case(rng, name):
    """Return a net, and (N, C, H, W) inputs with zeros and, if it handles them, holes of NaN."""
    make_net = make_grey_and_colour_net if name == "inpainter" else make_multichannel_net
    net = make_net(rng, **MULTICHANNEL_OPTIONS[name])
    image = rng.random((2, 3, 45, 38), np.float32) * (rng.random((45, 38)) < 0.4)
    if net.interpolate or net.keep_undamaged:
        image[0, :, 20:, 9:30] = image[1, 1, 3:11, 4:12] = np.nan
    images = [image, image[..., :3, :2].copy() + np.float32(0.1)]
    return net, images if net.input_channels > 1 else [*images, image[:, :2].copy()]


def make_identity_inpainter(**options):
    """Return a net whose result is its initialisation of the missing pixels."""
    return mm.FilterNet(["convex"], 1, 1, equivariant=True, keep_undamaged=True, **options)


def compute_multichannel_network(net, image, missing=None):
    """Return the layers' result on `image` (C, H, W). Only `missing` pixels change, if given."""
    values = image = np.asarray(image, np.float64)
    for depth, (kind, weights, bias) in enumerate(net.layers, 1):
        if weights.shape[2] > len(values):
            values = np.concatenate([values, image])
        responses = np.zeros((*bias.shape, *image.shape[1:])) + bias[..., None, None]
        for output, unit, channel in np.ndindex(weights.shape[:3]):
            taps = weights[output, unit, channel].astype(np.float64)
            responses[output, unit] += ndimage.correlate(values[channel], taps, mode=net.mode)
        values = responses.max(axis=1) if kind == "convex" else responses.min(axis=1)
        if missing is not None and (net.interpolate or depth % 2 == 0 or depth == len(net.layers)):
            count = min(len(values), len(image))
            values[:count] = np.where(missing[:count], values[:count], image[:count])
    return values
