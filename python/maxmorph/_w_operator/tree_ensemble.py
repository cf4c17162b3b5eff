"""Decision trees as plain arrays, in the layout of csrc/cpu/forest/evaluator.h."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from maxmorph import _cpu
from maxmorph._feature_graph.feature_view import FeatureView
from maxmorph._utils.typing import Array
from maxmorph._w_operator.levels import select_classes

LINK_FUNCTIONS = ("logistic", "softmax", "identity")
MAX_TREE_NODES = 2**25
_LEAF = -1


@dataclass(frozen=True, eq=False)
class TreeEnsemble:
    # int32 (node, 2). A split: 256 * feature + threshold, left child. A leaf: -1, row of `values`.
    nodes: Array
    trees: Array  # int32 (tree, 2): the root node, and the first score that the tree adds to
    values: Array  # float32 (row, score)
    link: str
    class_count: int

    def predict_proba(
        self, features: FeatureView, mask: Array | None = None, fill_class: int = 0
    ) -> Array:
        probabilities = features.allocate_probabilities(self.class_count)
        self._evaluator.predict_proba(features, _make_contiguous(mask), fill_class, probabilities)
        return probabilities[..., : features.shape[1]]

    def predict(
        self,
        features: FeatureView,
        mask: Array | None,
        fill_class: int,
        codes: Array,
        threshold: float | None = None,
    ) -> Array:
        if threshold not in (None, 0.5) and self.link != "logistic":
            probabilities = self.predict_proba(features, mask, fill_class)
            return np.asarray(codes.take(select_classes(probabilities, threshold)))
        logit = 0.0 if threshold is None else math.log(threshold / (1 - threshold))
        labels, mask = np.empty(features.shape, np.uint8), _make_contiguous(mask)
        self._evaluator.predict(features, mask, fill_class, logit, codes.tobytes(), labels)
        return labels

    @cached_property
    def _evaluator(self) -> _cpu.TreeEvaluator:
        return _cpu.TreeEvaluator(self.nodes, self.trees, self.values, self.link, self.class_count)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_evaluator"}

    def drop_unused_features(self) -> tuple[TreeEnsemble, list[int]]:
        """Return the ensemble on only the features that it splits on, and their old indices."""
        nodes, is_split = self.nodes.copy(), self.nodes[:, 0] >= 0
        used, new_indices = np.unique(nodes[is_split, 0] >> 8, return_inverse=True)
        nodes[is_split, 0] = 256 * new_indices + (nodes[is_split, 0] & 255)
        return replace(self, nodes=nodes), used.tolist()


def _make_contiguous(mask: Array | None) -> Array | None:
    return None if mask is None else np.ascontiguousarray(mask)


class _Tree(NamedTuple):
    """Arrays indexed by node. Node 0 is the root, and a leaf's children are -1."""

    left: Array
    right: Array
    feature: Array
    threshold: Array  # a greater value goes right
    values: Array  # (node, score)
    first_score: int


def _pack_trees(trees: Sequence[_Tree], link: str, class_count: int) -> TreeEnsemble:
    node_count = sum(len(tree.left) for tree in trees)
    if node_count > MAX_TREE_NODES:
        raise ValueError(
            f"the trees must have at most {MAX_TREE_NODES} nodes, not {node_count}; lower samples"
        )
    nodes, roots, values, first_node, first_row = [], [], [], 0, 0
    for tree in trees:
        is_split = tree.left >= 0
        order = np.concatenate([[0], np.stack([tree.left, tree.right], 1)[is_split].ravel()])
        # The many pure leaves of a deep tree share rows of values, which saves cache.
        unique_values, value_rows = np.unique(
            tree.values[~is_split].astype(np.float32), axis=0, return_inverse=True
        )
        packed = np.full((len(is_split), 2), _LEAF, np.int32)
        thresholds = np.clip(tree.threshold[is_split], 0, 255) // 1
        packed[is_split, 0] = 256 * tree.feature[is_split] + thresholds
        packed[is_split, 1] = first_node + 1 + 2 * np.arange(np.count_nonzero(is_split))
        packed[~is_split, 1] = first_row + value_rows.ravel()
        nodes.append(packed[order])
        values.append(unique_values)
        roots.append((first_node, tree.first_score))
        first_node, first_row = first_node + len(order), first_row + len(unique_values)
    return TreeEnsemble(
        np.concatenate(nodes), np.array(roots, np.int32), np.concatenate(values), link, class_count
    )


def convert_lightgbm(booster: Any, class_count: int) -> TreeEnsemble:
    trees = []
    for index, tree in enumerate(booster.dump_model()["tree_info"]):
        queue, rows = [tree["tree_structure"]], []
        for node in queue:  # breadth first: each split appends its children
            if "leaf_value" in node:
                rows.append((-1, -1, 0, 0, node["leaf_value"]))
            else:
                left = len(queue)
                rows.append((left, left + 1, node["split_feature"], node["threshold"], 0))
                queue += [node["left_child"], node["right_child"]]
        table = np.array(rows, float)
        lefts, rights, features = table[:, :3].astype(int).T
        score = index % booster.num_model_per_iteration()
        trees.append(_Tree(lefts, rights, features, table[:, 3], table[:, 4:], score))
    return _pack_trees(trees, "logistic" if class_count == 2 else "softmax", class_count)


def convert_scikit_learn(estimator: Any, class_count: int) -> TreeEnsemble:
    """Convert a decision tree or a forest, whose training samples may lack some classes."""
    members, trees = getattr(estimator, "estimators_", [estimator]), []
    for member in members:
        tree = member.tree_
        values = np.zeros((tree.node_count, class_count))
        values[:, estimator.classes_] = tree.value[:, 0] / len(members)
        children = tree.children_left, tree.children_right
        trees.append(_Tree(*children, tree.feature, tree.threshold, values, 0))
    return _pack_trees(trees, "identity", class_count)
