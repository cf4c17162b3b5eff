"""The feature graph: a list of nodes, each of which computes a map from earlier maps.

Float maps of intensities run from 0 to `FULL_SCALE`. Classifiers read only maps that are
quantized to uint8.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

FULL_SCALE = 255.0
GREY = -1  # the channel index that selects the luma of three channels, or the mean of others
SOURCE_KINDS = ("channel", "probability")
STENCIL_KINDS = ("sum", "ratio", "hypot", "maximum")
EXTREMUM_KINDS = ("dilation", "erosion")
MAX_HALO = 512
MAX_NODES = 4096
MAX_FEATURE_REFS = 2**14


class FeatureRef(NamedTuple):
    """One input of a classifier: a node's map, read at an offset from the pixel."""

    node: int
    row_offset: int = 0
    column_offset: int = 0


class WeightedSum(NamedTuple):
    taps: tuple[tuple[int, int, int, float], ...] = ()  # node, row offset, column offset, weight
    constant: float = 0.0


class Quantizer(NamedTuple):
    """Maps x to the uint8 `offset + scale * x`; `is_sqrt` takes the product's signed root."""

    scale: float = 1.0
    offset: float = 0.0
    is_sqrt: bool = False


# Applied to sqrt(p) - sqrt(1 - p), which resolves probabilities near 0 and 1 finely.
PROBABILITY_QUANTIZER = Quantizer(FULL_SCALE / 2, FULL_SCALE / 2)


class Node(NamedTuple):
    kind: str
    a: WeightedSum = WeightedSum()  # for an extremum or LBP, one tap that names the source node
    b: WeightedSum = WeightedSum()
    quantizer: Quantizer | None = None
    parameter: int = 0  # the channel index, the class index, or an extremum's radius
    is_disk: bool = False  # an extremum's footprint is a disk, else a square
    level: int = 0  # the index of the level whose probability this is

    @property
    def source(self) -> int:
        return self.a.taps[0][0]

    def get_inputs(self) -> list[FeatureRef]:
        """Return the nodes that this node reads, with offsets that bound its support."""
        if self.kind in STENCIL_KINDS:
            return [FeatureRef(*tap[:3]) for tap in self.a.taps + self.b.taps]
        radius = 1 if self.kind == "lbp" else self.parameter
        return [FeatureRef(self.source, radius, radius)] if self.a.taps else []

    @property
    def cost(self) -> int:
        """The work per pixel in float loads. One pass over a map counts as six."""
        if self.kind in STENCIL_KINDS:
            return 6 + len(self.get_inputs())
        return 12 + self.is_disk * self.parameter


def make_weighted_sum(*terms: tuple[int, float], constant: float = 0.0) -> WeightedSum:
    """Return the sum of (node, weight) `terms`, each read at offset zero."""
    return WeightedSum(tuple((node, 0, 0, weight) for node, weight in terms), constant)


class FeatureGraph:
    """Nodes in topological order. Each `add_*` returns an index, and reuses an equal node."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.is_quantized: list[bool] = []
        self._indices: dict[Node, int] = {}

    def add_node(self, node: Node) -> int:
        if node not in self._indices:
            if len(self.nodes) == MAX_NODES:
                raise ValueError(f"features must need at most {MAX_NODES} feature maps")
            self._indices[node] = len(self.nodes)
            self.nodes.append(node)
            self.is_quantized.append(
                self.is_quantized[node.source]
                if node.kind in EXTREMUM_KINDS
                else node.quantizer is not None or node.kind in ("lbp", "probability")
            )
        return self._indices[node]

    def add_channel(self, channel: int) -> int:
        return self.add_node(Node("channel", parameter=channel))

    def add_probability(self, class_index: int, level: int) -> int:
        """Add the probability that the level of index `level` gives to a class."""
        return self.add_node(Node("probability", parameter=class_index, level=level))

    def add_sum(self, a: WeightedSum, quantizer: Quantizer | None = None) -> int:
        return self.add_node(Node("sum", a, quantizer=quantizer))

    def add_ratio(self, a: WeightedSum, b: WeightedSum, quantizer: Quantizer | None = None) -> int:
        return self.add_node(Node("ratio", a, b, quantizer))

    def add_hypot(self, a: WeightedSum, b: WeightedSum, quantizer: Quantizer | None = None) -> int:
        return self.add_node(Node("hypot", a, b, quantizer))

    def add_maximum(self, a: WeightedSum, b: WeightedSum) -> int:
        return self.add_node(Node("maximum", a, b))

    def add_quantized(self, source: int) -> int:
        """Add `source` rounded to uint8, unless it is quantized already."""
        if self.is_quantized[source]:
            return source
        return self.add_sum(make_weighted_sum((source, 1)), Quantizer())

    def add_lbp(self, source: int) -> int:
        return self.add_node(Node("lbp", make_weighted_sum((source, 1))))

    def add_dilation(self, source: int, radius: int, is_disk: bool = False) -> int:
        tap = make_weighted_sum((source, 1))
        return self.add_node(Node("dilation", tap, parameter=radius, is_disk=is_disk))

    def add_erosion(self, source: int, radius: int, is_disk: bool = False) -> int:
        tap = make_weighted_sum((source, 1))
        return self.add_node(Node("erosion", tap, parameter=radius, is_disk=is_disk))

    def extract_subgraph(
        self, ref_lists: Sequence[Iterable[FeatureRef]]
    ) -> tuple[FeatureGraph, list[list[FeatureRef]]]:
        """Return the nodes that `ref_lists` depend on, and the lists with the new node indices."""
        required = {ref.node for refs in ref_lists for ref in refs}
        for index in reversed(range(len(self.nodes))):
            if index in required:
                required.update(ref.node for ref in self.nodes[index].get_inputs())
        subgraph = FeatureGraph()
        new_indices: dict[int, int] = {}

        def reindex_taps(operand: WeightedSum) -> WeightedSum:
            taps = tuple((new_indices[tap[0]], *tap[1:]) for tap in operand.taps)
            return operand._replace(taps=taps)

        for index in sorted(required):
            node = self.nodes[index]
            node = node._replace(a=reindex_taps(node.a), b=reindex_taps(node.b))
            new_indices[index] = subgraph.add_node(node)
        return subgraph, [
            [ref._replace(node=new_indices[ref.node]) for ref in refs] for refs in ref_lists
        ]
