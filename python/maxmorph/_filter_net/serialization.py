"""The schema of a net's file; docs/models.md describes it. Keys are file format."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from maxmorph._filter_net.damage_detection import check_fills
from maxmorph._filter_net.layers import Layer
from maxmorph._filter_net.plan import get_checked_layers
from maxmorph._filter_net.state import NetState
from maxmorph._utils.typing import Array
from maxmorph._utils.validation import check_bool, check_int, check_interval, check_positive

# The values of the keys that a version 1 file lacks.
_VERSION_1_DEFAULTS = {
    "equivariant": False,
    "interpolate": False,
    "colour_layers": None,
    "detects_fringe": False,
}
_COLOUR_PREFIX = "colour_"


def pack_net(net: NetState) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the JSON header and the arrays of `net`."""
    layers, colour_layers = get_checked_layers(net)
    header = {
        "model": "FilterNet",
        "layers": [layer.kind for layer in layers],
        "colour_layers": [layer.kind for layer in colour_layers] if colour_layers else None,
        "bias": net.bias,
        "mode": net.mode,
        "keep_undamaged": net.keep_undamaged,
        "equivariant": net.equivariant,
        "interpolate": net.interpolate,
        "fills": check_fills(net.fills),
        "detects_fringe": net.detects_fringe,
        "trained_steps": net.trained_steps,
        "data_ranges": {name: float(value) for name, value in net.data_ranges.items()},
        "curve": net.curve,
    }
    return header, _pack_layers(layers, "") | _pack_layers(colour_layers or [], _COLOUR_PREFIX)


def unpack_net[Net: NetState](
    header: Mapping[str, Any], arrays: Mapping[str, Array], net_type: Callable[..., Net]
) -> Net:
    """Invert `pack_net`, and validate every value."""
    if header.get("format_version") == 1:
        header = {**header, **_VERSION_1_DEFAULTS}
    net = net_type(
        header["layers"],
        window=1,
        units=1,
        bias=header["bias"],
        mode=header["mode"],
        keep_undamaged=header["keep_undamaged"],
        equivariant=header["equivariant"],
        interpolate=header["interpolate"],
    )
    net.layers = _unpack_layers(header["layers"], arrays, "")
    if header["colour_layers"] is not None:
        net.colour_layers = _unpack_layers(header["colour_layers"], arrays, _COLOUR_PREFIX)
    net.layers, net.colour_layers = get_checked_layers(net)
    if len(arrays) != 2 * (layer_count := len(net.layers) + len(net.colour_layers or [])):
        raise ValueError(f"it has {len(arrays)} arrays for {layer_count} layers")
    net.fills = check_fills(header["fills"])
    net.detects_fringe = check_bool("detects_fringe", header["detects_fringe"])
    net.trained_steps = check_int("trained_steps", header["trained_steps"], 0)
    net.curve = [
        (check_int("curve step", step, 0, 2**53), check_interval("curve loss", loss, 0, 1e38)[0])
        for step, loss in header.get("curve", ())
    ]
    data_ranges = dict(header["data_ranges"])
    net.data_ranges = {name: check_positive("data_range", x) for name, x in data_ranges.items()}
    return net


def _pack_layers(layers: Sequence[Layer], prefix: str) -> dict[str, Array]:
    arrays = {f"{prefix}weights_{i}": layer.weights for i, layer in enumerate(layers)}
    return arrays | {f"{prefix}bias_{i}": layer.bias for i, layer in enumerate(layers)}


def _unpack_layers(kinds: Sequence[str], arrays: Mapping[str, Array], prefix: str) -> list[Layer]:
    return [
        Layer(kind, arrays[f"{prefix}weights_{i}"], arrays[f"{prefix}bias_{i}"])
        for i, kind in enumerate(kinds)
    ]
