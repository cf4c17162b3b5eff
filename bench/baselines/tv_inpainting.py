"""Total-variation inpainting, the paper's baseline."""

import numpy as np

ITERATIONS_PER_CHECK = 100


def _compute_gradient(u):
    g = np.zeros((2, *u.shape), u.dtype)
    np.subtract(u[1:], u[:-1], out=g[0, :-1])
    np.subtract(u[:, 1:], u[:, :-1], out=g[1, :, :-1])
    return g


def _compute_divergence(p):
    d = p[0] + p[1]
    d[1:] -= p[0, :-1]
    d[:, 1:] -= p[1, :, :-1]
    return d


def inpaint(image, missing, gap=1e-3):
    """Minimise isotropic TV with the known pixels fixed, by Chambolle and Pock's method.

    It stops once the duality gap shows the TV to be within a fraction `gap` of its minimum.
    """
    known = np.where(missing, 0, image).astype(np.float32) / 255
    free = missing.astype(np.float32)
    u = known + free * known[~missing].mean()
    extrapolated, p = u.copy(), np.zeros((2, *u.shape), np.float32)
    primal_step = 0.01
    dual_step = 1 / (8 * primal_step)
    while True:
        for _ in range(ITERATIONS_PER_CHECK):
            p += dual_step * _compute_gradient(extrapolated)
            p /= np.maximum(np.sqrt(p[0] * p[0] + p[1] * p[1]), 1)
            update = primal_step * free * _compute_divergence(p)
            u += update
            extrapolated = u + update
        # A minimiser lies within 0 to 1, which makes the dual bound finite.
        d = _compute_divergence(p).astype(float)
        lower_bound = -(known * d).sum() - (free * np.maximum(d, 0)).sum()
        total = np.hypot(*_compute_gradient(u)).sum(dtype=float)
        if total - lower_bound <= gap * total:
            return (255 * u).round().clip(0, 255).astype(np.uint8)
