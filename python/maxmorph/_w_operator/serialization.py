"""The file schema of an operator. Decoding checks every index before C++ can use it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from maxmorph import features
from maxmorph._data.label_encoding import MAX_CLASSES
from maxmorph._feature_graph.graph import (
    GREY,
    MAX_FEATURE_REFS,
    MAX_HALO,
    SOURCE_KINDS,
    STENCIL_KINDS,
    FeatureGraph,
    FeatureRef,
    Node,
    Quantizer,
    WeightedSum,
)
from maxmorph._feature_graph.input_image import MAX_CHANNELS
from maxmorph._io.model_archive import FORMAT_VERSIONS
from maxmorph._utils.typing import Array
from maxmorph._utils.validation import (
    check_bool,
    check_choice,
    check_int,
    check_positive,
    check_real,
)
from maxmorph._w_operator.config import MAX_TREES, OperatorConfig, check_decision_threshold
from maxmorph._w_operator.inference import FittedState, SelectionResult
from maxmorph._w_operator.input_spec import InputSpec
from maxmorph._w_operator.levels import MAX_LEVELS, ConstantLabelValue, Level
from maxmorph._w_operator.tree_ensemble import LINK_FUNCTIONS, MAX_TREE_NODES, TreeEnsemble

# A feature's name in a file: its class, and its keys besides "window", "stride" and "of".
_FEATURE_SCHEMAS: dict[str, tuple[type[features.Feature], tuple[str, ...]]] = {
    "raw": (features.Raw, ()),
    "lbp": (features.LBP, ()),
    "moments": (features.Moments, ("order",)),
    "fourier": (features.Fourier, ("order",)),
    "gabor": (features.Gabor, ("wavelengths", "orientations")),
    "gradient": (features.Gradient, ("scales",)),
    "hessian": (features.Hessian, ("scales",)),
    "lines": (features.Lines, ("length", "orientations")),
    "texture": (features.Texture, ("scales", "smoothing")),
    "contrast": (features.Contrast, ("radii",)),
    "profile": (features.Profile, ("radii",)),
    "smoothed": (features.Smoothed, ("scale",)),
    "difference": (features.Difference, ("channel",)),
    "detail": (features.Detail, ("radius", "reach", "bright", "noise_floor")),
    "standardised": (features.Standardised, ("scale", "noise_floor")),
}
# A node kind's name in a file: its name in the graph.
_NODE_KINDS = {
    "channel": "channel",
    "guess": "probability",
    "sum": "sum",
    "ratio": "ratio",
    "length": "hypot",
    "larger": "maximum",
    "lbp": "lbp",
    "dilation": "dilation",
    "erosion": "erosion",
}
_NODE_NAMES = {kind: name for name, kind in _NODE_KINDS.items()}


def encode_operator(state: FittedState) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the JSON header and the arrays of a model file."""
    arrays, links = {"classes": state.classes}, []
    for index, (refs, classifier) in enumerate(state.levels):
        if not isinstance(classifier, TreeEnsemble):
            raise ValueError(
                f"a file cannot store a {type(state.config.learner).__name__}, only trees: use the "
                "learner 'boosting', 'forest' or 'tree', or pickle the operator"
            )
        links.append(classifier.link)
        rows = [(ref.node, ref.row_offset, ref.column_offset) for ref in refs]
        arrays[f"columns_{index}"] = np.array(rows, np.int32).reshape(-1, 3)
        arrays[f"nodes_{index}"] = classifier.nodes
        arrays[f"trees_{index}"] = classifier.trees
        arrays[f"values_{index}"] = classifier.values
    constant = state.constant_value
    header = {
        "model": "WOperator",
        "format_version": FORMAT_VERSIONS["WOperator"],
        "settings": _encode_config(state.config),
        "inputs": _encode_input_spec(state.input_spec),
        "background": state.background_class,
        "paper": None if constant is None else [constant.is_nonzero, constant.class_index],
        "steps": [_encode_node(node) for node in state.graph.nodes],
        "links": links,
        "importances": state.importances,
        "trials": [[x.candidate, x.error, x.is_selected] for x in state.selection_results],
        "settled": state.early_exit_threshold,
        "threshold": state.decision_threshold,
        "hints": state.hints,
    }
    return header, arrays


def decode_operator(header: Mapping[str, Any], arrays: Mapping[str, Array]) -> FittedState:
    """Invert `encode_operator`. Invalid content raises KeyError, TypeError or ValueError."""
    classes = arrays["classes"]
    if header["format_version"] == 1:
        header = _migrate_version_1(header, len(classes))
    if header["format_version"] <= 2:
        header = _migrate_version_2(header)
    if classes.dtype.kind not in "buif" or classes.shape[1:] not in ((), (3,), (4,)):
        raise ValueError(f"classes cannot be {classes.dtype} of shape {classes.shape}")
    class_count = check_int("the number of classes", len(classes), 2, MAX_CLASSES)
    input_spec = _decode_input_spec(header["inputs"])
    graph = _decode_graph(header["steps"], input_spec.channel_count, class_count)
    levels = _decode_levels(list(header["links"]), arrays, graph, class_count)
    if len(header["importances"]) != len(levels):
        raise ValueError(f'header["importances"] must have {len(levels)} items, one per level')
    constant_value, early_exit_threshold = None, _check_finite("settled", header["settled"])
    if header["paper"] is not None:
        is_nonzero, class_index = header["paper"]
        constant_value = ConstantLabelValue(
            check_bool("paper", is_nonzero), check_int("paper", class_index, 0, class_count - 1)
        )
        if early_exit_threshold != 1:
            raise ValueError(
                'header["settled"] must be 1 when header["paper"] is set, '
                f"not {early_exit_threshold}"
            )
    state = FittedState(
        config=_decode_config(header["settings"]),
        input_spec=input_spec,
        classes=classes,
        background_class=check_int("background", header["background"], 0, class_count - 1),
        constant_value=constant_value,
        graph=graph,
        levels=levels,
        importances=[
            {name: _check_finite("importances", value) for name, value in dict(record).items()}
            for record in header["importances"]
        ],
        selection_results=[
            SelectionResult(str(name), _check_finite("trials", error), check_bool("trials", flag))
            for name, error, flag in header["trials"]
        ],
        early_exit_threshold=early_exit_threshold,
        decision_threshold=check_decision_threshold("threshold", header["threshold"], class_count),
        hints=[str(hint) for hint in header["hints"]],
    )
    _ = state.schedule  # raises if the halo is too large
    return state


def _migrate_version_1(header: Mapping[str, Any], class_count: int) -> dict[str, Any]:
    """Return the version 2 header that gives the same labels.

    Version 1 added the decision threshold to the leaf values, from which it cannot be recovered.
    """
    inputs = dict(header["inputs"])
    offset = -1.0 if check_bool("signed", inputs["signed"]) else 0.0
    inputs |= {"offset": offset, "scale": 1 - offset, "learned_range": False, "check_range": True}
    return {
        "settled": 1,
        **header,
        "inputs": inputs,
        "threshold": 0.5 if class_count == 2 else None,
        "hints": [],
    }


def _migrate_version_2(header: Mapping[str, Any]) -> dict[str, Any]:
    """Return the version 3 header. Version 2 has no noise floors, and at most two levels."""

    def add_noise_floors(value: Any) -> Any:
        if isinstance(value, dict):
            return value | {"noise_floor": None, "of": add_noise_floors(value["of"])}
        return [add_noise_floors(item) for item in value] if isinstance(value, list) else value

    settings = dict(header["settings"])
    return {
        **header,
        "settings": settings | {"features": add_noise_floors(settings["features"])},
        "steps": [[*step, 0] for step in header["steps"]],
    }


def _check_finite(name: str, value: Any) -> float:
    if not abs(number := check_real(name, value)) < 1e30:
        raise ValueError(f"{name} must be finite, not {number}")
    return number


def _encode_config(config: OperatorConfig) -> dict[str, Any]:
    learner = config.learner
    if not isinstance(learner, str):
        learner = "forest" if hasattr(learner, "n_estimators") else "tree"
    return {
        "window": config.window,
        "features": _encode_features(config.features),
        "learner": learner,
        "levels": config.levels,
        "trees": config.trees,
        "samples": config.samples,
        "memory": config.memory,
    }


def _decode_config(record: Mapping[str, Any]) -> OperatorConfig:
    return OperatorConfig(
        window=record["window"],
        features=_decode_features(record["features"]),
        learner=record["learner"],
        levels=record["levels"],
        trees=record["trees"],
        samples=record["samples"],
        memory=record["memory"],
    )


def _encode_features(value: Any) -> Any:
    """Encode a feature, a tuple of features, a feature name or a channel as JSON values."""
    if isinstance(value, tuple):
        return [_encode_features(item) for item in value]
    if not isinstance(value, features.Feature):
        return value
    for name, (feature_class, keys) in _FEATURE_SCHEMAS.items():
        if type(value) is feature_class:
            parameters = {key: getattr(value, key) for key in ("window", "stride", *keys)}
            return {"feature": name, **parameters, "of": _encode_features(value.of)}
    raise ValueError(
        f"a file cannot store the feature {type(value).__name__}, only the classes of "
        "maxmorph.features: pickle the operator"
    )


def _decode_features(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode_features(item) for item in value]
    if not isinstance(value, dict):
        return value
    name = check_choice("feature", value["feature"], _FEATURE_SCHEMAS)
    feature_class, keys = _FEATURE_SCHEMAS[name]
    parameters = {key: value[key] for key in ("window", "stride", *keys)}
    return feature_class(**parameters, of=_decode_features(value["of"]))


def _encode_input_spec(spec: InputSpec) -> dict[str, Any]:
    return {
        "channels": spec.channel_count,
        "two_tone": spec.is_binary,
        "data_ranges": spec.data_ranges,
        "offset": spec.offset,
        "scale": spec.scale,
        "learned_range": spec.has_learned_range,
        "check_range": spec.checks_range,
    }


def _decode_input_spec(record: Mapping[str, Any]) -> InputSpec:
    data_ranges = dict(record["data_ranges"])
    return InputSpec(
        channel_count=check_int("channels", record["channels"], 1, MAX_CHANNELS),
        is_binary=check_bool("two_tone", record["two_tone"]),
        data_ranges={name: check_positive("data_range", x) for name, x in data_ranges.items()},
        offset=_check_finite("offset", record["offset"]),
        scale=check_positive("scale", _check_finite("scale", record["scale"])),
        has_learned_range=check_bool("learned_range", record["learned_range"])
        and bool(data_ranges),
        checks_range=check_bool("check_range", record["check_range"]),
    )


def _encode_node(node: Node) -> list[Any]:
    operands = [[operand.taps, operand.constant] for operand in (node.a, node.b)]
    quantizer = node.quantizer
    encoded = None if quantizer is None else [quantizer.scale, quantizer.offset, quantizer.is_sqrt]
    return [_NODE_NAMES[node.kind], *operands, encoded, node.parameter, node.is_disk, node.level]


def _decode_graph(records: Any, channel_count: int, class_count: int) -> FeatureGraph:
    graph = FeatureGraph()
    for index, record in enumerate(records):
        if graph.add_node(_decode_node(record, index, channel_count, class_count)) != index:
            raise ValueError(f"step {index} duplicates an earlier step")
    return graph


def _decode_node(record: Any, index: int, channel_count: int, class_count: int) -> Node:
    def decode_operand(taps: Any, constant: Any) -> WeightedSum:
        checked_taps = tuple(
            (
                check_int("a tap's source step", source, 0, index - 1),
                check_int("a tap's row offset", row_offset, -MAX_HALO, MAX_HALO),
                check_int("a tap's column offset", column_offset, -MAX_HALO, MAX_HALO),
                _check_finite("a tap's weight", weight),
            )
            for source, row_offset, column_offset, weight in taps
        )
        return WeightedSum(checked_taps, _check_finite("a step's constant", constant))

    name, a, b, quantizer, parameter, is_disk, level = record
    kind = _NODE_KINDS[check_choice("a step's kind", name, _NODE_KINDS)]
    if quantizer is not None:
        scale, offset, is_sqrt = quantizer
        quantizer = Quantizer(
            _check_finite("a quantizer's scale", scale),
            _check_finite("a quantizer's offset", offset),
            check_bool("a quantizer's root flag", is_sqrt),
        )
    bounds = {"channel": (GREY, channel_count - 1), "probability": (0, class_count - 1)}
    node = Node(
        kind,
        decode_operand(*a),
        decode_operand(*b),
        quantizer,
        check_int("a step's parameter", parameter, *bounds.get(kind, (0, MAX_HALO))),
        check_bool("a step's disk flag", is_disk),
        check_int("a step's level", level, 0, MAX_LEVELS - 2 if kind == "probability" else 0),
    )
    tap_count = 0 if kind in SOURCE_KINDS else 1
    if kind not in STENCIL_KINDS and (quantizer or node.b.taps or len(node.a.taps) != tap_count):
        raise ValueError(f"a step of kind {name!r} must have {tap_count} taps and no quantizer")
    return node


def _decode_levels(
    links: list[Any], arrays: Mapping[str, Array], graph: FeatureGraph, class_count: int
) -> list[Level]:
    level_count = check_int("the number of levels", len(links), 1, MAX_LEVELS)
    if len(arrays) != 1 + 4 * level_count:
        raise ValueError(
            f"{level_count} levels need {1 + 4 * level_count} arrays, not {len(arrays)}"
        )
    guess_levels = {i: x.level for i, x in enumerate(graph.nodes) if x.kind == "probability"}
    if (required_count := max(guess_levels.values(), default=-1) + 2) > level_count:
        raise ValueError(
            f"a step of kind 'guess' requires {required_count} levels, not {level_count}"
        )
    # A level may read only nodes that precede its own output and that of the later levels.
    node_counts = [
        min((i for i, level in guess_levels.items() if level >= index), default=len(graph.nodes))
        for index in range(level_count)
    ]
    return [
        _decode_level(arrays, index, link, class_count, graph.is_quantized[: node_counts[index]])
        for index, link in enumerate(links)
    ]


def _decode_level(
    arrays: Mapping[str, Array], index: int, link: Any, class_count: int, is_quantized: list[bool]
) -> Level:
    def get_table(name: str, dtype: type, width: int, max_rows: int) -> Array:
        array = arrays[f"{name}_{index}"]
        if array.dtype != dtype or array.shape[1:] != (width,) or len(array) > max_rows:
            raise ValueError(f"{name}_{index} cannot be {array.dtype} of shape {array.shape}")
        return np.ascontiguousarray(array)

    def check_range(description: str, values: Array, start: Any, stop: Any) -> None:
        if not ((values >= start) & (values < stop)).all():
            raise ValueError(f"level {index + 1} has {description} out of range")

    width = class_count if check_choice("link", link, LINK_FUNCTIONS) == "identity" else 1
    if link == "logistic" and class_count != 2:
        raise ValueError(f"a logistic level must have 2 classes, not {class_count}")
    refs = get_table("columns", np.int32, 3, MAX_FEATURE_REFS)
    nodes = get_table("nodes", np.int32, 2, MAX_TREE_NODES)
    trees = get_table("trees", np.int32, 2, MAX_TREES * MAX_CLASSES)
    values = get_table("values", np.float32, width, MAX_TREE_NODES)
    check_range("a step index", refs[:, 0], 0, len(is_quantized))
    if not np.array(is_quantized, bool)[refs[:, 0]].all():
        raise ValueError(f"level {index + 1} reads a step that is not quantized")
    check_range("an offset", refs[:, 1:], -MAX_HALO, MAX_HALO + 1)
    is_split = nodes[:, 0] >= 0
    check_range("a feature index", nodes[is_split, 0], 0, 256 * len(refs))
    # Children must follow their parents, so that every traversal terminates.
    check_range("a child index", nodes[is_split, 1], np.flatnonzero(is_split) + 1, len(nodes) - 1)
    check_range("a leaf index", nodes[~is_split, 1], 0, len(values))
    check_range("a root index", trees[:, 0], 0, len(nodes))
    check_range("a score index", trees[:, 1], 0, class_count if link == "softmax" else 1)
    check_range("a leaf value", values, 0 if link == "identity" else -1e30, math.inf)
    ensemble = TreeEnsemble(nodes, trees, values, link, class_count)
    return Level([FeatureRef(*row) for row in refs.tolist()], ensemble)
