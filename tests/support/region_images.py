"""Random and worst-case images for the global morphology functions."""

import numpy as np
import scipy.ndimage

# Lengths around the widths of vectors, words and blocks.
_LENGTHS = {
    1: [1, 2, 9, 63, 64, 65, 300, 1100],
    2: [1, 2, 3, 9, 10, 17, 32, 33, 64, 65, 90, 150],
    3: [1, 2, 3, 5, 12, 33, 50],
    4: [1, 2, 3, 5, 11],
}


def sample_shape(rng, max_size=20_000):
    while True:
        ndim = int(rng.choice([1, 2, 2, 2, 3, 3, 4]))
        shape = tuple(rng.choice(_LENGTHS[ndim], ndim).tolist())
        if np.prod(shape) <= max_size:
            return shape


def make_random_field(rng, shape):
    """Return white or smoothed noise from 0 to 1."""
    return scipy.ndimage.uniform_filter(rng.random(shape), int(rng.choice([1, 1, 3, 7])))


def make_random_mask(rng, shape):
    field = make_random_field(rng, shape)
    density = rng.choice([0.02, 0.3, 0.5, 0.6, 0.8, 0.98, 0.999, 0.9999])
    return field < np.quantile(field, density)


def make_symmetric_structure(rng, ndim):
    """Return a standard or random structure of shape (3, ..., 3) that contains its centre."""
    if rng.random() < 0.5:
        return scipy.ndimage.generate_binary_structure(ndim, rng.integers(1, ndim + 1))
    structure = rng.random((3,) * ndim) < rng.choice([0.15, 0.4])
    structure[(1,) * ndim] = True
    return structure | np.flip(structure)


def randomize_layout(rng, array):
    """Return an equal array in C order, in Fortran order, or with negative strides."""
    choice = rng.integers(5)
    if choice == 0:
        return np.asfortranarray(array)
    return np.flip(np.flip(array).copy()) if choice == 1 else array


def randomize_storage(rng, mask):
    """Return an array with the same nonzero pixels, in a random dtype and layout."""
    value = [True, True, np.uint8(255), np.int8(-2), np.int16(256), np.float32(0.5)][
        rng.integers(6)
    ]
    return randomize_layout(rng, mask * value)


def make_spiral(side):
    """Return a mask with one path, one pixel wide, that winds from (0, 0) to the centre."""
    y, x = np.ogrid[:side, :side]
    depth = np.minimum(np.minimum(y, x), side - 1 - np.maximum(y, x))
    # Each ring is cut below its first corner, and joined there to the next one.
    return (depth % 2 == 0) ^ ((y == x + 1) & (2 * y < side))


def make_checkerboard(shape):
    return sum(np.indices(shape, sparse=True)) % 2 == 0
