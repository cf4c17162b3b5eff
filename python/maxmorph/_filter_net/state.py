"""The attributes of a `FilterNet`, for the modules that its methods call."""

from typing import Any, Protocol

from maxmorph._filter_net.layers import Layer


class NetState(Protocol):
    """Users may assign any of these, so each reader validates what it uses."""

    layers: list[Layer]
    colour_layers: list[Layer] | None
    bias: bool | None
    keep_undamaged: bool
    equivariant: bool
    interpolate: bool
    detects_fringe: bool
    fills: tuple[str, ...]
    trained_steps: int
    curve: list[tuple[int, float]]
    data_ranges: dict[str, float]
    # The cache key and the result of `get_inference_plan`.
    _plan_cache: tuple[object, Any] | None

    @property
    def mode(self) -> str: ...

    @property
    def input_channels(self) -> int: ...
