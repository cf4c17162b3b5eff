"""The file schema of a `Restorer`. docs/models.md describes it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from maxmorph._filter_net.model import FilterNet
from maxmorph._filter_net.serialization import pack_net, unpack_net
from maxmorph._io import model_archive
from maxmorph._restorer.detector import OverlayDetector
from maxmorph._restorer.inference import FittedState, Method
from maxmorph._utils.typing import Array
from maxmorph._utils.validation import check_bool, check_interval, check_positive, check_real
from maxmorph._w_operator.model import deserialize_operator, serialize_operator

_PRETRAINED_DIRECTORY = Path(__file__).parents[1] / "_pretrained"
_MAX_INTENSITY = 1e30


def load_pretrained_net(name: str) -> FilterNet:
    return unpack_net(*model_archive.read_archive(_PRETRAINED_DIRECTORY / f"{name}.npz"), FilterNet)


def pack_restorer(state: FittedState) -> tuple[dict[str, Any], dict[str, Array]]:
    arrays: dict[str, Array] = {}

    def embed_model(key: str, header: dict[str, Any], entries: Mapping[str, Array]) -> Any:
        arrays.update({f"{key}.{name}": array for name, array in entries.items()})
        return {"format_version": model_archive.FORMAT_VERSIONS[header["model"]], **header}

    net, detector = state.method.net, state.method.detector
    header = {
        "model": "Restorer",
        "method": state.method.name,
        "channels": state.channel_count,
        "data_ranges": dict(state.data_ranges),
        "self_supervised": state.is_self_supervised,
        "scores": dict(state.scores),
        "net": net and embed_model("net", *pack_net(net)),
        "detector": detector
        and {
            "operator": embed_model("operator", *serialize_operator(detector.operator)),
            "overlay_colours": detector.overlay_colours.tolist(),
            "intensity_window": detector.intensity_window,
            "threshold": detector.threshold,
            "saturation": detector.saturation,
        },
    }
    return header, arrays


def unpack_restorer(header: Mapping[str, Any], arrays: Mapping[str, Array]) -> FittedState:
    def select_arrays(key: str, embedded_header: Mapping[str, Any]) -> dict[str, Array]:
        model_archive.check_version(embedded_header)
        prefix = f"{key}."
        return {
            name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)
        }

    channel_count, name = header["channels"], header["method"]
    if type(channel_count) is not int or channel_count not in (1, 3):
        raise ValueError(f"channels must be 1 or 3, not {channel_count!r}")
    scores = {key: check_real("a score", value) for key, value in dict(header["scores"]).items()}
    if name not in scores:
        raise ValueError(f"method must be a key of scores, not {name!r}")
    net = detector = None
    if (record := header["net"]) is not None:
        net = unpack_net(record, select_arrays("net", record), FilterNet)
    if (record := header["detector"]) is not None:
        if net is None:
            raise ValueError("net must not be null if detector is set")
        operator_arrays = select_arrays("operator", record["operator"])
        detector = _unpack_detector(record, operator_arrays, channel_count)
    data_ranges = {
        key: check_positive("data_range", value)
        for key, value in dict(header["data_ranges"]).items()
    }
    is_self_supervised = check_bool("self_supervised", header["self_supervised"])
    method = Method(name, net, detector)
    return FittedState(method, channel_count, data_ranges, is_self_supervised, scores)


def _unpack_detector(
    record: Mapping[str, Any], arrays: Mapping[str, Array], channel_count: int
) -> OverlayDetector:
    operator = deserialize_operator(record["operator"], arrays)
    if len(operator.classes_) != 2:
        raise ValueError(f"operator must have 2 classes, not {len(operator.classes_)}")
    colours = np.array(record["overlay_colours"], np.float32)
    if (
        colours.shape not in [(1, channel_count), (2, channel_count)]
        or not (abs(colours) <= 2).all()
    ):
        raise ValueError(f"overlay_colours must be one or two colours of {channel_count} channels")
    low, high = check_interval(
        "intensity_window", record["intensity_window"], -_MAX_INTENSITY, _MAX_INTENSITY
    )
    check_positive("the width of intensity_window", high - low)
    threshold = check_interval("threshold", record["threshold"], 0, 1)[0]
    saturation = check_positive("saturation", record["saturation"])
    return OverlayDetector(operator, colours, (low, high), threshold, saturation)
