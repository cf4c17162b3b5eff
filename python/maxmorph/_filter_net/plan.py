"""The frozen inference plan that NumPy, CuPy, PyTorch, Dask and ONNX consume."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from maxmorph._arrays.axes import RGB_CHANNEL_COUNT
from maxmorph._arrays.data_range import get_data_range_from_dtype, get_dtype_name
from maxmorph._arrays.namespace import get_gpu_index, get_namespace, to_host
from maxmorph._backend.device import Device
from maxmorph._filter_net import interpolation, residual_gating
from maxmorph._filter_net.damage_detection import DamageDetector, check_fills
from maxmorph._filter_net.layers import (
    Layer,
    check_equivariant,
    check_layers,
    compute_halo,
    get_channel_counts,
    has_bias,
    make_layer_specs,
    project_to_unit_sum,
)
from maxmorph._filter_net.state import NetState
from maxmorph._maxout.kernels import LayerSpec
from maxmorph._maxout.packing import pack_layers
from maxmorph._utils.errors import ArgumentError
from maxmorph._utils.typing import Array, ChannelAxis
from maxmorph._utils.validation import check_data_range_argument

# A net with a bias has one entry for each device, dtype and `data_range`.
_MAX_CACHED_LAYER_SETS = 64


class _LayerCache(dict[tuple[Any, ...], tuple[LayerSpec, ...]]):
    """Device memory does not travel with a pickled plan."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


@dataclass(frozen=True, eq=False, kw_only=True)
class InferencePlan:
    """Everything that determines a net's results. The arrays are private copies on the host."""

    # Biases are for intensities from 0 to 1.
    layers: tuple[LayerSpec, ...]
    colour_layers: tuple[LayerSpec, ...] | None
    mode: str
    # With `keep_undamaged`, one of these is set: the first with `fills`, and the second without.
    detector: DamageDetector | None
    gate: DamageDetector | None
    # Whether missing pixels are initialised by interpolation, or else by zero.
    interpolates: bool
    is_equivariant: bool
    has_bias: bool
    layer_halo: int
    data_ranges: Mapping[str, float]
    _device_layers: _LayerCache = field(default_factory=_LayerCache, init=False, repr=False)

    @property
    def halo(self) -> int:
        """The distance at which an input pixel can affect a result, outside large holes."""
        return max(
            self.get_halo(has_mask=has_mask, has_invalid_pixels=self.fills_invalid_pixels)
            for has_mask in (False, True)
        )

    @property
    def active_detector(self) -> DamageDetector | None:
        """Whichever of `detector` and `gate` is set."""
        return self.detector or self.gate

    @property
    def fills_invalid_pixels(self) -> bool:
        """Whether NaN and infinite pixels count as missing in a call without a mask."""
        return self.interpolates or self.active_detector is not None

    def get_halo(self, *, has_mask: bool, has_invalid_pixels: bool) -> int:
        """Return the halo of one call, with or without `missing` and NaN or masked pixels."""
        if self.detector is None and not has_mask:
            extrapolation_halo = interpolation.get_extrapolation_halo(self.layer_halo)
            halo = self.layer_halo + has_invalid_pixels * extrapolation_halo
            return halo if self.gate is None else max(halo + residual_gating.HALO, self.gate.halo)
        halo = self.layer_halo + (0 if has_mask else self.detector_halo)
        if self.interpolates or (self.detector and (has_mask or has_invalid_pixels)):
            halo += interpolation.LOCAL_HALO
        return halo

    @property
    def detector_halo(self) -> int:
        return self.detector.halo if self.detector else 0

    def needs_data_range(self, *, detects_damage: bool = True) -> bool:
        detector = self.detector if detects_damage else None
        return self.has_bias or (detector is not None and detector.needs_data_range)

    def get_unchecked_data_range(
        self, dtype: np.dtype[Any], data_range: float | None, *, detects_damage: bool = True
    ) -> float:
        """Return `data_range` for pixels that cannot be read: lazy, exported or captured ones."""
        if given := check_data_range_argument(data_range):
            return given
        if not self.needs_data_range(detects_damage=detects_damage):
            return 1.0
        return get_data_range_from_dtype(dtype, self.data_ranges.get(get_dtype_name(dtype)))

    def select_layers(self, channel_count: int) -> tuple[LayerSpec, ...]:
        """Return the layers for an image with `channel_count` channels, not counting alpha."""
        if self.colour_layers and channel_count == RGB_CHANNEL_COUNT:
            return self.colour_layers
        check_channel_count("image", self.layers[0].input_channels, channel_count)
        return self.layers

    def get_device_layers(
        self, device: Device, channel_count: int, dtype: np.dtype[Any], data_range: float
    ) -> tuple[LayerSpec, ...]:
        """Return `select_layers` packed for images of `dtype` on `device`; cached."""
        layers = self.select_layers(channel_count)
        scale = data_range if self.has_bias else 1.0
        key = device, layers is self.layers, dtype, scale
        if (cached := self._device_layers.get(key)) is None:
            if len(self._device_layers) >= _MAX_CACHED_LAYER_SETS:
                self._device_layers.clear()
            cached = pack_layers(device, scale_bias(layers, scale), dtype)
            self._device_layers[key] = cached
        return cached


def check_channel_count(name: str, input_channels: int, channel_count: int) -> None:
    """A net with one input channel filters any number of channels independently."""
    if input_channels not in (1, channel_count):
        raise ArgumentError(
            name, f"must have the net's {input_channels} input channels, not {channel_count}"
        )


def resolve_channel_axis(image: Any, channel_axis: ChannelAxis, input_channels: int) -> ChannelAxis:
    """With "auto", a last axis of the length that a multi-channel net takes is the channel axis."""
    is_match = input_channels > 1 and image.ndim > 2 and image.shape[-1] == input_channels
    return -1 if is_match and channel_axis == "auto" else channel_axis


def scale_bias(layers: Sequence[LayerSpec], data_range: float) -> Sequence[LayerSpec]:
    if data_range == 1:
        return layers
    return [dataclasses.replace(layer, bias=layer.bias * data_range) for layer in layers]


def get_inference_plan(net: NetState) -> InferencePlan:
    """Return the plan of `net`, which is rebuilt only after a change.

    Users may edit the weights in place, so the cache key is their content.
    """
    key = (
        _serialize_layers(net.layers),
        None if net.colour_layers is None else _serialize_layers(net.colour_layers),
        (net.mode, net.keep_undamaged, net.equivariant, net.interpolate, tuple(net.fills)),
        net.detects_fringe,
        dict(net.data_ranges),
    )
    cached = net._plan_cache
    if cached is None or cached[0] != key:
        cached = net._plan_cache = key, _build_inference_plan(net)
    plan: InferencePlan = cached[1]
    return plan


def _serialize_layers(layers: Sequence[Layer]) -> list[Any]:
    return [
        (
            kind,
            weights.shape,
            weights.dtype,
            weights.tobytes(),
            bias.shape,
            bias.dtype,
            bias.tobytes(),
        )
        if type(weights) is type(bias) is np.ndarray
        else _ForeignLayerKey(kind, weights, bias)
        for kind, weights, bias in layers
    ]


@dataclasses.dataclass(eq=False)
class _ForeignLayerKey:
    """The key of a layer whose arrays are not NumPy's, so that their content is read at each call.

    A capturing stream cannot read them, and takes the same arrays as unchanged.
    """

    kind: str
    weights: Any
    bias: Any

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, _ForeignLayerKey)
            and self.kind == other.kind
            and self.weights is other.weights
            and self.bias is other.bias
            and get_gpu_index(self.weights) is not None
            and get_namespace(self.weights).cuda.get_current_stream().is_capturing()
        )


def get_checked_layers(net: NetState) -> tuple[list[Layer], list[Layer] | None]:
    """Return validated copies of `net.layers` and `net.colour_layers`, on the host."""
    layers = _copy_layers(net.layers)
    colour_layers = None if net.colour_layers is None else _copy_layers(net.colour_layers)
    if colour_layers:
        counts = get_channel_counts(layers[0])[0], get_channel_counts(colour_layers[0])[0]
        if counts != (1, RGB_CHANNEL_COUNT):
            raise ValueError(
                f"layers and colour_layers must have 1 and {RGB_CHANNEL_COUNT} input channels, "
                f"not {counts[0]} and {counts[1]}"
            )
    if net.equivariant:
        check_equivariant(layers + (colour_layers or []), net.mode)
    return layers, colour_layers


def _copy_layers(layers: Sequence[Layer]) -> list[Layer]:
    def copy_to_host(array: Array) -> Array:
        return to_host(array).copy()

    return [Layer(kind, copy_to_host(x), copy_to_host(b)) for kind, x, b in check_layers(layers)]


def _build_inference_plan(net: NetState) -> InferencePlan:
    def make_specs(layers: list[Layer]) -> tuple[LayerSpec, ...]:
        return make_layer_specs(
            [project_to_unit_sum(layer) for layer in layers] if net.equivariant else layers,
            keep_undamaged=detector is not None,
            interpolate=net.interpolate,
        )

    layers, colour_layers = get_checked_layers(net)
    detector = gate = None
    if net.keep_undamaged and (fills := check_fills(net.fills)):
        detector = DamageDetector(
            fills,
            net.interpolate,
            requires_unsigned=not net.interpolate,
            detects_fringe=net.detects_fringe and net.interpolate,
        )
    elif net.keep_undamaged:
        gate = DamageDetector((), infers_levels=True)
    return InferencePlan(
        layers=make_specs(layers),
        colour_layers=make_specs(colour_layers) if colour_layers else None,
        mode=net.mode,
        detector=detector,
        gate=gate,
        interpolates=net.interpolate,
        is_equivariant=net.equivariant,
        has_bias=has_bias(layers + (colour_layers or [])),
        layer_halo=max(compute_halo(layers), compute_halo(colour_layers or layers)),
        data_ranges=dict(net.data_ranges),
    )
