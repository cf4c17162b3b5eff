"""Synthetic images with known labels, for tests of operators."""

import numpy as np
import scipy.ndimage as ndi

import maxmorph as mm


def make_tree_operator(window=3, **options):
    return mm.WOperator(window, "raw", "tree", **options)


def make_random_mask(seed, shape=(60, 70), density=0.5):
    return np.random.default_rng(seed).random(shape) < density


def make_page(seed, size=72):
    """Return noisy dark strokes under uneven illumination, and their mask."""
    rng = np.random.default_rng(seed)
    ink = np.abs(ndi.gaussian_filter(rng.normal(size=(size, size)), 4)) < 0.012
    illumination = rng.uniform(130, 230) * np.linspace(0.5, 1, size)
    page = illumination * (1 - 0.45 * ink) + rng.normal(0, 7, ink.shape)
    return page.clip(0, 255).astype(np.uint8), ink


def make_blobs(seed, size=48):
    """Return noisy float blobs of value 1 on 0, and their mask."""
    rng = np.random.default_rng(seed)
    field = ndi.gaussian_filter(rng.normal(size=(size, size)), 5)
    labels = field > np.quantile(field, 0.65)
    return labels + rng.normal(0, 0.08, labels.shape), labels


def make_training_set(make_pair, count=3):
    """Return the inputs and the targets for the seeds below `count`."""
    return tuple(map(list, zip(*map(make_pair, range(count)), strict=True)))
