"""Estimation of the noise in images that have no clean version."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from maxmorph._data.imaging_degradations import blur_planes
from maxmorph._utils.typing import Array

_BLOCK_COUNT = 60_000
_WHITE_BLOCK_SIZE, _CORRELATED_BLOCK_SIZE = 5, 8
# The fraction of each intensity bin with least low-frequency energy, that measures white noise.
_SMOOTH_BLOCK_FRACTION = 0.2
_MIN_BLOCKS_PER_BIN, _MAX_BIN_COUNT = 1000, 12
_FLAT_BLOCK_FRACTION = 0.1
_LEVEL_BLUR_SIGMA = 1.2


@dataclass(frozen=True, eq=False)
class NoiseModel:
    """White noise whose variance depends on the intensity, plus stationary correlated noise."""

    # For each channel, increasing intensities and the white variance at each.
    variance_curves: Sequence[tuple[Array, Array]]
    # Maps a standard normal vector to a flattened block (C, size, size) of correlated noise.
    correlated_factor: Array
    # The variance of the correlated noise relative to the white noise, in flat regions.
    correlated_ratio: float

    def sample_white_noise(self, planes: Array, rng: np.random.Generator) -> Array:
        levels = blur_planes(planes, _LEVEL_BLUR_SIGMA)
        variances = [
            np.interp(level, *curve)
            for level, curve in zip(levels, self.variance_curves, strict=True)
        ]
        noise: Array = np.sqrt(np.array(variances, np.float32)) * rng.standard_normal(
            planes.shape, np.float32
        )
        return noise

    def sample_noise(self, planes: Array, rng: np.random.Generator) -> Array:
        (channel_count, height, width), size = planes.shape, _CORRELATED_BLOCK_SIZE
        rows, columns = -(-height // size), -(-width // size)
        blocks = rng.standard_normal((rows * columns, len(self.correlated_factor)))
        blocks = (blocks @ self.correlated_factor.T).reshape(rows, columns, -1, size, size)
        field = blocks.transpose(2, 0, 3, 1, 4).reshape(channel_count, rows * size, -1)
        correlated: Array = field[:, :height, :width].astype(np.float32)
        noise: Array = self.sample_white_noise(planes, rng) + correlated
        return noise


def estimate_noise_model(images: Sequence[Array], rng: np.random.Generator) -> NoiseModel:
    """Fit the model to planes (C, H, W)."""
    blocks = _sample_blocks(images, _WHITE_BLOCK_SIZE, _BLOCK_COUNT, rng)
    curves = [_estimate_variance_curve(channel) for channel in blocks.swapaxes(0, 1)]
    blocks = _sample_blocks(images, _CORRELATED_BLOCK_SIZE + 4, _BLOCK_COUNT // 2, rng)
    return NoiseModel(curves, *_estimate_correlated_noise(blocks))


def _sample_blocks(
    images: Sequence[Array], size: int, count: int, rng: np.random.Generator
) -> Array:
    """Return about `count` distinct blocks, (N, C, size, size)."""
    windows = [np.lib.stride_tricks.sliding_window_view(x, (size, size), (1, 2)) for x in images]
    fraction = count / sum(view[0, ..., 0, 0].size for view in windows)
    blocks = [view[:, rng.random(view.shape[1:3]) < fraction] for view in windows]
    return np.concatenate(blocks, axis=1).swapaxes(0, 1)


def _estimate_variance_curve(blocks: Array) -> tuple[Array, Array]:
    """Estimate the white variance in bins of intensity, from the high frequencies of the DCT.

    The blocks are selected by their low frequencies, whose noise is uncorrelated with that.
    """
    size, levels = _WHITE_BLOCK_SIZE, blocks.mean((1, 2), dtype=np.float64)
    order = levels.argsort()
    levels, indices = levels[order], np.arange(size)
    basis = np.cos(np.pi / size * np.outer(indices, indices + 0.5))
    basis /= np.linalg.norm(basis, axis=1, keepdims=True)
    energies, frequencies = np.square(basis @ blocks[order] @ basis.T), indices[:, None] + indices
    low_energies = energies[:, (frequencies > 0) & (frequencies < size - 1)].mean(1)
    high_energies = energies[:, frequencies >= size].mean(1)
    # Half of the edges are uniform in intensity, since bright objects may have few pixels.
    uniform = levels.searchsorted(np.linspace(levels[0], levels[-1], 4 * _MAX_BIN_COUNT))
    quantiles = np.linspace(0, len(levels), _MAX_BIN_COUNT).astype(int)
    edges = [0]
    for edge in np.union1d(uniform, quantiles).tolist():
        if min(edge - edges[-1], len(levels) - edge) >= _MIN_BLOCKS_PER_BIN:
            edges.append(edge)
    bins, variances = np.split(np.arange(len(levels)), edges[1:]), []
    for members in bins:
        count = int(_SMOOTH_BLOCK_FRACTION * len(members)) + 1
        variances.append(high_energies[members[low_energies[members].argsort()[:count]]].mean())
    return np.array([levels[members].mean() for members in bins]), np.array(variances)


def _estimate_correlated_noise(blocks: Array) -> tuple[Array, float]:
    """Return the part of the flattest blocks' covariance that exceeds white noise, factorized."""
    blocks, size = blocks.astype(np.float64), _CORRELATED_BLOCK_SIZE
    # Flatness is measured on the surrounding frame, so the selection does not bias the interior.
    is_frame = np.pad(np.zeros((size, size), bool), 2, constant_values=True)
    roughness = blocks[..., is_frame].var(-1).sum(-1)
    roughness[roughness == 0] = np.inf  # clipped regions have no noise
    flattest = roughness.argsort()[: max(int(_FLAT_BLOCK_FRACTION * len(blocks)), 1)]
    interiors = blocks[flattest][..., ~is_frame]
    # A constant and a linear ramp are content.
    ramps = np.linalg.qr(
        np.column_stack([np.ones(size**2), *np.indices((size, size)).reshape(2, -1)])
    )[0]
    vectors = (interiors - interiors @ ramps @ ramps.T).reshape(len(interiors), -1)
    eigenvalues, eigenvectors = np.linalg.eigh(vectors.T @ vectors / len(vectors))
    white_variance = max(float(np.median(eigenvalues)), 0)
    # The upper edge of the Marchenko-Pastur distribution, with a margin for overlapping blocks.
    max_white = white_variance * (1 + 1.5 * np.sqrt(vectors.shape[1] / len(vectors))) ** 2
    excess = np.where(eigenvalues > max_white, eigenvalues - white_variance, 0).clip(0)
    return eigenvectors * np.sqrt(excess), float(excess.mean() / max(white_variance, 1e-30))
