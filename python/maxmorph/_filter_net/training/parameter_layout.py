"""All parameters of a net in one vector, so that an update takes few array operations."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from maxmorph._filter_net.layers import Layer
from maxmorph._utils.typing import Array


class LayerGroup(NamedTuple):
    """Layers whose learned parameters form matrices of one shape, with a row for each unit."""

    layer_indices: tuple[int, ...]
    row_count: int
    column_count: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.layer_indices), self.row_count, self.column_count


class ParameterLayout:
    """The vector holds the weights and then the bias of each layer."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self._layers = layers
        self.size = sum(layer.weights.size + layer.bias.size for layer in layers)

    def join_layers(self, layers: Sequence[Layer]) -> Array:
        parts = [array.ravel() for layer in layers for array in (layer.weights, layer.bias)]
        return np.concatenate(parts, dtype=np.float32)

    def split_vector(self, vector: Array) -> list[Layer]:
        """Return layers that are views of `vector`."""
        layers, end = [], 0
        for kind, weights, bias in self._layers:
            start, middle, end = end, end + weights.size, end + weights.size + bias.size
            views = (
                vector[start:middle].reshape(weights.shape),
                vector[middle:end].reshape(bias.shape),
            )
            layers.append(Layer(kind, *views))
        return layers

    def group_learned(self, learns_bias: bool) -> tuple[list[LayerGroup], Array]:
        """Return the groups, and the indices in the vector of their matrices, concatenated.

        The columns of a matrix are the unit's weights, and then its bias if that is learned.
        """
        matrices, layers_by_shape = [], defaultdict(list)
        for index, layer in enumerate(self.split_vector(np.arange(self.size))):
            bias = layer.bias.reshape(-1, 1)
            taps = layer.weights.reshape(bias.size, layer.weights.size // bias.size)
            matrices.append(np.hstack([taps, bias]) if learns_bias or not taps.size else taps)
            layers_by_shape[matrices[-1].shape].append(index)
        groups = [LayerGroup(tuple(indices), *shape) for shape, indices in layers_by_shape.items()]
        ordered = [matrices[index].ravel() for group in groups for index in group.layer_indices]
        return groups, np.concatenate(ordered)
