"""Random images, elements and layouts for the morphology tests."""

import numpy as np

DTYPES = [np.dtype(code) for code in "?BbHhIiLlfd"]
MODES = ["reflect", "mirror", "nearest", "wrap", "constant"]
NUMPY_PADDING = {
    "reflect": "symmetric",
    "mirror": "reflect",
    "nearest": "edge",
    "wrap": "wrap",
    "constant": "constant",
}


def choose(rng, choices):
    return choices[rng.integers(len(choices))]


def make_random_image(rng, shape, dtype):
    """Noise whose sums SciPy's doubles hold exactly."""
    if dtype.kind == "b":
        return rng.random(shape) < choose(rng, [0.03, 0.5, 0.97])
    if dtype.kind == "f":
        return rng.normal(0, 100, shape).astype(dtype)
    info = np.iinfo(dtype)
    return rng.integers(max(info.min, -(2**50)), min(info.max, 2**50), shape, dtype, endpoint=True)


def make_random_geometry(rng):
    """Return an image's shape, some of its axes, and an element's sides along them."""
    ndim = choose(rng, [1, 2, 2, 2, 3, 3, 4])
    max_length, max_side = {1: (700, 60), 2: (150, 13), 3: (24, 5), 4: (8, 3)}[ndim]
    shape = [rng.integers(1, choose(rng, [4, max_length, max_length]) + 1) for _ in range(ndim)]
    if ndim > 2 and rng.random() < 0.3:
        shape[-1] = rng.integers(60, 90)
    axes = None
    if rng.random() < 0.4:
        axes = tuple(sorted(rng.choice(ndim, rng.integers(1, ndim + 1), replace=False).tolist()))
    # SciPy reflects wrongly where an element is several times as long as the image.
    sides = [int(rng.integers(1, min(max_side, 2 * shape[i]) + 1)) for i in axes or range(ndim)]
    return tuple(shape), axes, sides


def make_random_footprint(rng, sides):
    footprint = np.asarray(rng.random(sides) < choose(rng, [0.2, 0.6, 0.95, 1]))
    footprint.flat[rng.integers(footprint.size)] = True
    return footprint


def make_random_origin(rng, sides):
    return [int(rng.integers(side)) - side // 2 for side in sides]


def make_random_view(rng, image):
    """Return the same pixels with gaps, reversals and their axes in another order."""
    order = rng.permutation(image.ndim) if rng.random() < 0.6 else np.arange(image.ndim)
    steps = [choose(rng, [1, 1, 1, -1, 2, 3, 4, -2]) for _ in order]
    lengths = [image.shape[axis] for axis in order]
    memory = np.zeros(
        [n * abs(step) + 1 for n, step in zip(lengths, steps, strict=True)], image.dtype
    )
    view = memory[tuple(slice(None, None, step) for step in steps)][tuple(map(slice, lengths))]
    view = view.transpose(np.argsort(order))
    view[...] = image
    return view
