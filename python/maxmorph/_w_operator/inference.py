"""The fitted state of an operator, and its application to an array."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from maxmorph._arrays.axes import get_channel_axis, to_channels_first
from maxmorph._arrays.validation import as_image
from maxmorph._data.image_lists import check_on_cpu, to_bool_mask
from maxmorph._feature_graph.executor import GraphExecutor
from maxmorph._feature_graph.graph import FeatureGraph
from maxmorph._feature_graph.input_image import InputImage
from maxmorph._feature_graph.schedule import Schedule
from maxmorph._feature_graph.tiling import Box
from maxmorph._utils.typing import Array, ChannelAxis
from maxmorph._w_operator.config import OperatorConfig
from maxmorph._w_operator.input_spec import InputSpec
from maxmorph._w_operator.levels import Cascade, ConstantLabelValue, Level
from maxmorph._w_operator.tree_ensemble import TreeEnsemble


class SelectionResult(NamedTuple):
    candidate: str
    error: float  # in cross-validation, on top of the choices made before
    is_selected: bool


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedState:
    config: OperatorConfig
    input_spec: InputSpec
    classes: Array
    background_class: int
    constant_value: ConstantLabelValue | None
    graph: FeatureGraph
    levels: list[Level]
    importances: list[dict[str, float]]  # per level, by feature
    selection_results: list[SelectionResult]
    # A level is skipped where the previous one's background probability exceeds this.
    early_exit_threshold: float
    # Of two classes, class 1 is predicted where its probability exceeds this. None for more.
    decision_threshold: float | None
    hints: list[str]  # about the training data, for the summary
    _idle_executors: list[GraphExecutor] = field(default_factory=list)

    @cached_property
    def schedule(self) -> Schedule:
        return Schedule(self.graph, self.levels[-1].refs, [x.refs for x in self.levels[:-1]])

    def predict(
        self,
        image: ArrayLike,
        mask: ArrayLike | None = None,
        *,
        data_range: float | None,
        channel_axis: ChannelAxis,
        return_proba: bool,
        is_chunk: bool = False,
    ) -> Array:
        """Return labels or probabilities. `is_chunk` skips checks that need the whole image."""
        image = check_on_cpu("image", as_image("image", image))
        batch = to_channels_first(image, get_channel_axis(image, channel_axis))
        batch = self.input_spec.check_image(batch)
        limits = self.input_spec.resolve_limits(batch, data_range, is_chunk)
        shape = (*batch.shape[:-3], *batch.shape[-2:])
        masks = None if mask is None else to_bool_mask("mask", mask, shape)

        values = np.eye(len(self.classes), dtype=np.float32) if return_proba else self.classes
        result = np.empty((*shape, *values.shape[1:]), values.dtype)
        with self._acquire_executor() as executor:
            for index in np.ndindex(shape[:-2]):
                item = InputImage(batch[index], limits)
                for tile in item.box.generate_tiles():
                    output = result[index][tile.slices]
                    tile_mask = None if masks is None else masks[index][tile.slices]
                    if tile_mask is None or tile_mask.any():
                        output[...] = self._predict_tile(
                            executor, item, tile, tile_mask, return_proba
                        )
                    if tile_mask is not None:
                        output[~tile_mask] = values[self.background_class]
        return result

    def _predict_tile(
        self,
        executor: GraphExecutor,
        image: InputImage,
        tile: Box,
        mask: Array | None,
        return_proba: bool,
    ) -> Array:
        cascade = Cascade(
            self.levels[:-1], self.constant_value, self.background_class, self._get_exit_threshold()
        )
        previous = cascade.compute_features(executor, image, tile)
        refs, classifier = self.levels[-1]
        features, classes = executor.get_feature_view(refs, tile), self.classes
        if return_proba:
            probabilities = cascade.predict_proba(classifier, features, image, tile, previous, mask)
            return np.moveaxis(probabilities, 0, -1)
        mask = cascade.find_required_pixels(image, tile, previous, mask)
        # The kernel writes one-byte labels itself, which saves a lookup.
        is_byte = classes[0].nbytes == 1
        codes = classes.view(np.uint8) if is_byte else np.arange(len(classes), dtype=np.uint8)
        labels = classifier.predict(
            features, mask, cascade.fill_class, codes, self.decision_threshold
        )
        return labels.view(classes.dtype) if is_byte else classes.take(labels, 0)

    def _get_exit_threshold(self) -> float:
        """Return `early_exit_threshold`, raised so that it never overrules the decision."""
        if (threshold := self.decision_threshold) is None:
            return self.early_exit_threshold
        return max(self.early_exit_threshold, threshold if self.background_class else 1 - threshold)

    @contextmanager
    def _acquire_executor(self) -> Iterator[GraphExecutor]:
        """Take an executor from the pool: new buffers cost nearly as much as computing a tile."""
        try:
            executor = self._idle_executors.pop()
        except IndexError:
            executor = GraphExecutor(self.schedule)
        yield executor
        self._idle_executors.append(executor)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle_executors": []}

    def format_summary(self) -> str:
        channel_count = self.input_spec.channel_count
        kind = {1: "grey", 3: "colour"}.get(channel_count, f"{channel_count}-channel")
        kind = "binary" if self.input_spec.is_binary else kind
        lines = [f"{len(self.classes)} classes from {kind} images; halo {self.schedule.halo}"]
        if self.constant_value is not None:
            value = "zero" if self.constant_value.is_nonzero else "nonzero"
            lines.append(f"Only {value} input pixels are classified; the others have one label")
        if self.decision_threshold not in (None, 0.5):
            label = self.classes[1].tolist()
            lines.append(f"Label {label} needs a probability above {self.decision_threshold:.3g}")
        lines += self.hints
        if self.selection_results:
            lines += ["", "Candidates, with a small model's cross-validation error:"]
            for candidate, error, is_selected in self.selection_results:
                decision = "selected" if is_selected else "rejected"
                lines.append(f"  {decision}  {error:.4f}  {candidate}")
        for index, (refs, classifier) in enumerate(self.levels):
            size = ""
            if isinstance(classifier, TreeEnsemble):
                size = f"{len(classifier.trees)} trees on "
            lines += ["", f"Level {index + 1}: {size}{len(refs)} values"]
            lines += [f"  {value:6.1%}  {name}" for name, value in self.importances[index].items()]
        return "\n".join(lines)
