"""The region on which each node of a graph is computed, and the buffer that holds it."""

from __future__ import annotations

from collections.abc import Sequence

from maxmorph._feature_graph.graph import EXTREMUM_KINDS, MAX_HALO, FeatureGraph, FeatureRef

type Extent = tuple[int, int]  # rows, columns


class Schedule:
    """A node is computed on a tile plus its `margins`, clipped to the image.

    Beyond the image's border its map is mirrored by its `paddings`, the largest offsets at which
    it is read. `level_refs` are the inputs of each model behind "probability" nodes.
    """

    def __init__(
        self,
        graph: FeatureGraph,
        refs: Sequence[FeatureRef],
        level_refs: Sequence[Sequence[FeatureRef]] = (),
    ) -> None:
        self.graph = graph
        self.margins: dict[int, Extent] = {}
        self.paddings: dict[int, Extent] = {}
        last_readers: dict[int, int] = {}

        def require_inputs(
            inputs: Sequence[FeatureRef], reader: int, margin: Extent, padding: Extent | None
        ) -> None:
            for node, row_offset, column_offset in inputs:
                radius = abs(row_offset), abs(column_offset)
                required = margin[0] + radius[0], margin[1] + radius[1]
                self.margins[node] = _merge_extents(self.margins.get(node, required), required)
                self.paddings[node] = _merge_extents(
                    self.paddings.get(node, (0, 0)), padding or radius
                )
                last_readers.setdefault(node, reader)

        require_inputs(refs, len(graph.nodes), (0, 0), None)
        self.level_margins: dict[int, Extent] = {}
        for index, node in reversed(list(enumerate(graph.nodes))):
            if index not in self.margins:
                continue
            margin, inputs = self.margins[index], node.get_inputs()
            if node.kind == "probability":
                previous = self.level_margins.get(node.level, margin)
                self.level_margins[node.level] = _merge_extents(previous, margin)
                inputs = list(level_refs[node.level]) if level_refs else []
            # An extremum handles the border itself, but has the row length of its source.
            padding = (0, self.paddings[index][1]) if node.kind in EXTREMUM_KINDS else None
            require_inputs(inputs, index, margin, padding)
        self.halo = max(map(max, self.margins.values()), default=0)
        if self.halo > MAX_HALO:
            raise ValueError(f"features must have a halo of at most {MAX_HALO}, not {self.halo}")
        self.sources = {
            index: {ref.node for ref in graph.nodes[index].get_inputs()} for index in self.margins
        }
        self.slots, self.slot_counts = _allocate_slots(graph, last_readers)


def _merge_extents(a: Extent, b: Extent) -> Extent:
    return max(a[0], b[0]), max(a[1], b[1])


def _allocate_slots(
    graph: FeatureGraph, last_readers: dict[int, int]
) -> tuple[dict[int, int], dict[bool, int]]:
    """Return each node's buffer slot, and the number of slots, keyed by `is_quantized`."""
    slots: dict[int, int] = {}
    live_until: dict[bool, list[int]] = {False: [], True: []}
    for index in sorted(last_readers):
        ends = live_until[graph.is_quantized[index]]
        slot = next((i for i, end in enumerate(ends) if end < index), len(ends))
        ends[slot : slot + 1] = [last_readers[index]]
        slots[index] = slot
    return slots, {is_quantized: len(ends) for is_quantized, ends in live_until.items()}
