"""Samples training pixels and their features, tile by tile, optionally with augmentation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from maxmorph._data.label_encoding import IGNORED
from maxmorph._feature_graph.executor import GraphExecutor
from maxmorph._feature_graph.graph import FeatureRef
from maxmorph._feature_graph.schedule import Schedule
from maxmorph._feature_graph.tiling import Box
from maxmorph._utils.typing import Array
from maxmorph._w_operator.levels import Cascade
from maxmorph._w_operator.training.augmentation import Augmentation, augment_group
from maxmorph._w_operator.training.budget import TimeBudget
from maxmorph._w_operator.training.dataset import Group, TrainingSet
from maxmorph._w_operator.training.importance_sampling import Sampler
from maxmorph._w_operator.training.sample_table import SampleTable

_SUBSET_TILE_SIZE = 512


class TileTask(NamedTuple):
    group_index: int
    group: Group  # its box is the tile
    augmentation: Augmentation
    weight: float  # how many pixels each of its pixels represents


def plan_tiles(
    dataset: TrainingSet,
    rng: np.random.Generator,
    area_fraction: float,
    augmentation: Augmentation,
    copy_count: int,
) -> list[TileTask]:
    """Return about `area_fraction` of the labelled tiles of `copy_count` copies of each group.

    The groups alternate, so that any prefix of the list represents them evenly.
    """
    tasks, positions = [], []
    for index, group in enumerate(dataset.groups):
        size = _SUBSET_TILE_SIZE if area_fraction < 1 else None
        tiles = [
            tile
            for tile in group.box.generate_tiles(size)
            if group.labels[tile.slices].min() != IGNORED
        ] * copy_count
        count = math.ceil(len(tiles) * min(area_fraction, 1))
        for rank, tile_index in enumerate(rng.permutation(len(tiles))[:count]):
            tile_group = group._replace(box=tiles[tile_index])
            tasks.append(TileTask(index, tile_group, augmentation, len(tiles) / count))
            positions.append((rank + rng.random()) / count)
    return [tasks[index] for index in np.argsort(positions)]


def sample_pixels(
    dataset: TrainingSet,
    tasks: Sequence[TileTask],
    schedule: Schedule,
    refs: Sequence[FeatureRef],
    sampler: Sampler,
    rng: np.random.Generator,
    budget: TimeBudget,
    fold_cascades: Sequence[Cascade] = (),
) -> SampleTable:
    """Sample labelled pixels, weighted by their inverse sampling probabilities.

    The probabilities that `sampler` and `refs` read come from the one of `fold_cascades` whose
    fit held out the pixel's group. Once `budget` is spent and every class has samples, the
    remaining tasks are skipped.
    """
    executor, blocks, is_missing = GraphExecutor(schedule), [], dataset.class_counts > 0
    for group_index, group, augmentation, weight in tasks:
        if budget.is_spent and not is_missing.any():
            break
        image, label_image, tile = augment_group(group, augmentation, rng)
        predicted = None
        if fold_cascades:
            cascade = fold_cascades[group_index % len(fold_cascades)]
            predicted = cascade.compute_features(executor, image, tile)
        else:
            executor.compute_tile(image, tile)
        labels = np.ascontiguousarray(label_image[tile.slices])
        probabilities = sampler.compute_probabilities(labels, predicted)
        probabilities *= weight
        pixels = np.flatnonzero(rng.random(labels.shape, np.float32) < probabilities)
        weights = weight / np.minimum(probabilities.take(pixels), 1, dtype=float)
        features = _gather_features(executor, refs, tile, pixels)
        blocks.append((features, labels.take(pixels), weights, np.full(len(pixels), group_index)))
        is_missing[blocks[-1][1]] = False
    tables, *others = zip(*blocks, strict=True)
    features = np.empty((sum(map(len, tables)), len(refs)), np.uint8)
    samples = SampleTable(np.concatenate(tables, out=features), *map(np.concatenate, others))
    return samples._replace(weights=samples.weights / samples.weights.min(initial=np.inf))


def _gather_features(
    executor: GraphExecutor, refs: Sequence[FeatureRef], tile: Box, pixels: Array
) -> Array:
    view = executor.get_feature_view(refs, tile)
    return view.gather_features(*np.divmod(pixels, tile.shape[1]))
