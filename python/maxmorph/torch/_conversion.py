"""Conversion between a `FilterNet` and a module."""

import copy
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from maxmorph._arrays.axes import RGB_CHANNEL_COUNT
from maxmorph._filter_net.inpainting import gate_output, prepare_input
from maxmorph._filter_net.layers import Layer, get_bias_shape
from maxmorph._filter_net.model import FilterNet
from maxmorph._filter_net.plan import check_channel_count, get_checked_layers, get_inference_plan
from maxmorph._maxout.kernels import LayerSpec
from maxmorph._utils.typing import Array
from maxmorph.torch._custom_ops import get_window_offsets
from maxmorph.torch._functional import (
    apply_maxout,
    get_result_dtype,
    project_to_unit_sum,
)
from maxmorph.torch._modules import Closing, Concave, Convex, Dilation, Erosion, Opening
from maxmorph.torch._plane_ops import TensorOps, encode_detector, estimate_large_holes, find_damage

_CHANNEL_AXIS = -3


class _NetLayer(nn.Module):
    """A `maxmorph.Layer`, whose arrays are parameters where the net would learn them."""

    weight: Tensor
    bias: Tensor

    def __init__(self, layer: Layer, spec: LayerSpec, learns_bias: bool, equivariant: bool) -> None:
        super().__init__()
        self.kind, self.equivariant, self.is_concave = layer.kind, equivariant, spec.is_concave
        self.has_skip, self.restores_known = spec.has_skip, spec.restores_known
        weight, bias = torch.tensor(layer.weights), torch.tensor(layer.bias)
        self.weight = nn.Buffer(weight) if layer.is_morphological else nn.Parameter(weight)
        self.bias = nn.Parameter(bias) if learns_bias or layer.is_morphological else nn.Buffer(bias)

    def compute_weight(self) -> Tensor:
        return project_to_unit_sum(self.weight) if self.equivariant else self.weight

    def extra_repr(self) -> str:
        return f"{self.kind}, window={tuple(self.weight.shape[-2:])}, units={self.bias.shape[-1]}"


class Network(nn.Module):
    """A `FilterNet` on floating tensors of shape (N, C, H, W) or (C, H, W).

    Parameters
    ----------
    net, data_range
        As for `from_net`.

    Attributes
    ----------
    layers, colour_layers : ModuleList
        Each item has `kind`, `weight` and `bias`, as a `maxmorph.Layer` does. The weights of an
        equivariant net are projected in the forward pass. `colour_layers` may be empty.
    data_range : float
        The value of full intensity, by which the biases are multiplied.
    """

    def __init__(self, net: FilterNet, data_range: float | None = None) -> None:
        super().__init__()
        if not isinstance(net, FilterNet):
            raise TypeError(f"net must be a FilterNet, not {type(net).__name__}")
        self._net, self._plan = copy.deepcopy(net), get_inference_plan(net)
        plan, (layers, colour_layers) = self._plan, get_checked_layers(net)
        learns_bias = (plan.has_bias if net.bias is None else net.bias) and not net.equivariant

        def convert_layers(layers: Sequence[Layer], specs: Sequence[LayerSpec]) -> nn.ModuleList:
            pairs = zip(layers, specs, strict=True)
            return nn.ModuleList(_NetLayer(*pair, learns_bias, net.equivariant) for pair in pairs)

        self.layers = convert_layers(layers, plan.layers)
        self.colour_layers = convert_layers(colour_layers or (), plan.colour_layers or ())
        self.data_range = plan.get_unchecked_data_range(np.dtype(np.float32), data_range)
        self.mode, self.keep_undamaged = net.mode, net.keep_undamaged
        self._input_channels, self._ops = net.input_channels, TensorOps(net.mode)
        detector = plan.active_detector
        self._fills, self._options = encode_detector(detector) if detector else ("", "")

    def forward(self, input: Tensor) -> Tensor:
        if not input.is_floating_point():
            raise TypeError(
                f"input must hold floats from 0 to {self.data_range:g}, not {input.dtype}"
            )
        channel_count = input.shape[_CHANNEL_AXIS] if input.ndim > 2 else 1
        layers, input_channels = self.layers, self._input_channels
        if len(self.colour_layers) and channel_count == RGB_CHANNEL_COUNT:
            layers, input_channels = self.colour_layers, RGB_CHANNEL_COUNT
        if input_channels > 1:
            check_channel_count("input", input_channels, channel_count)
        image, missing, unchanged = prepared = prepare_input(
            self._plan,
            input,
            self._ops,
            detect_damage=self._detect_damage,
            estimator=self._estimate_large_holes,
        )
        if input_channels == 1:  # the image's channels are a batch
            image = image.unsqueeze(_CHANNEL_AXIS)
            missing = None if missing is None else missing.unsqueeze(_CHANNEL_AXIS)
        result = self._run_layers(cast(Sequence[_NetLayer], layers), image, missing).view_as(input)
        if self._plan.gate is not None:
            result, unchanged = gate_output(input, prepared, result, self._ops)
        if unchanged is not None:
            result = torch.where(unchanged, input, result)
        return result.to(get_result_dtype(input))

    def _detect_damage(self, planes: Tensor) -> Tensor:
        mask: Tensor = find_damage(
            planes.detach(), self._fills, self.data_range, self.mode, self._options
        )
        return mask

    def _estimate_large_holes(self, known: Tensor, missing: Tensor) -> Tensor:
        estimate: Tensor = estimate_large_holes(known.detach(), missing, self.mode)
        return estimate

    def _run_layers(
        self, layers: Sequence[_NetLayer], image: Tensor, missing: Tensor | None
    ) -> Tensor:
        values = image
        for layer in layers:
            if layer.has_skip:
                values = torch.cat([values, image.float()], _CHANNEL_AXIS)
            bias = layer.bias if self.data_range == 1 else layer.bias * self.data_range
            weight = layer.compute_weight()
            values = apply_maxout(values, weight, bias, layer.is_concave, self.mode, 0.0)
            if layer.restores_known and missing is not None:
                values = _restore_known(values, image, missing)
        return values

    def extra_repr(self) -> str:
        return (
            f"mode={self.mode!r}, keep_undamaged={self.keep_undamaged}, "
            f"data_range={self.data_range:g}"
        )


def _restore_known(values: Tensor, image: Tensor, missing: Tensor) -> Tensor:
    count = min(values.shape[_CHANNEL_AXIS], image.shape[_CHANNEL_AXIS])
    shared = ..., slice(count), slice(None), slice(None)
    restored = torch.where(missing[shared], values[shared], image[shared])
    if count == values.shape[_CHANNEL_AXIS]:
        return restored
    return torch.cat([restored.float(), values[..., count:, :, :]], _CHANNEL_AXIS)


def from_net(net: FilterNet, *, data_range: float | None = None) -> Network:
    """Return a trainable module with a copy of the net's weights, and the same results.

    Parameters
    ----------
    net : FilterNet
        The net to convert.
    data_range : float, optional
        The value of full intensity in the module's input. Only a net with a bias or with white
        damage needs it. The default is the net's stored range for floats, or else 1.

    Examples
    --------
    >>> module = from_net(FilterNet(["convex", "concave"], window=3, units=9))
    >>> module(torch.tensor([[[[7.0, 7, 0, 7, 7]]]])).detach()
    tensor([[[[7., 7., 7., 7., 7.]]]])
    """
    return Network(net, data_range)


def to_net(module: nn.Module) -> FilterNet:
    """Return a `FilterNet` with a copy of the module's weights, and the same results.

    Parameters
    ----------
    module : torch.nn.Module
        A module from `from_net`, a filter module of `maxmorph.torch`, or an `nn.Sequential` of
        filter modules with one border mode. The biases of filter modules are taken to be for
        intensities from 0 to 1.
    """
    if isinstance(module, Network):
        net = copy.deepcopy(module._net)
        net.layers = _extract_net_layers(module.layers)
        net.colour_layers = _extract_net_layers(module.colour_layers) or None
        if module.data_range != 1 and get_inference_plan(net).needs_data_range():
            net.data_ranges["float"] = module.data_range
        return net
    filters = list(module) if isinstance(module, nn.Sequential) else [module]
    layers = [layer for x in filters for layer in _extract_filter_layers(x)]
    borders = {(x.mode, x.cval if x.mode == "constant" else 0) for x in filters}
    if len(borders) != 1 or any(cval for _, cval in borders):
        raise ValueError("a FilterNet has one mode for all its layers, and a cval of 0")
    net = FilterNet([layer.kind for layer in layers], window=1, units=1, mode=str(filters[0].mode))
    net.layers = layers
    net.equivariant = net.mode != "constant" and all(
        getattr(x, "equivariant", False) for x in filters
    )
    net.layers = get_checked_layers(net)[0]
    return net


def _extract_net_layers(modules: nn.ModuleList) -> list[Layer]:
    layers = cast(Sequence[_NetLayer], modules)
    return [Layer(x.kind, _to_array(x.compute_weight()), _to_array(x.bias)) for x in layers]


def _extract_filter_layers(module: nn.Module) -> list[Layer]:
    if isinstance(module, Convex | Concave):
        weights = _to_array(module.compute_weight())
        bias = np.zeros(get_bias_shape(weights.shape), np.float32)
        kind = "convex" if isinstance(module, Convex) else "concave"
        return [Layer(kind, weights, bias if module.bias is None else _to_array(module.bias))]
    for module_type, kinds in (
        (Dilation, ["dilation"]),
        (Erosion, ["erosion"]),
        (Opening, ["erosion", "dilation"]),
        (Closing, ["dilation", "erosion"]),
    ):
        if isinstance(module, module_type):
            return [_make_morphological_layer(kind, module.structure) for kind in kinds]
    raise TypeError(f"a FilterNet cannot hold a {type(module).__name__}")


def _make_morphological_layer(kind: str, structure: Tensor) -> Layer:
    heights = _to_array(get_window_offsets(structure, kind == "erosion"))
    return Layer(kind, np.empty((0, *heights.shape), np.float32), heights.ravel())


def _to_array(tensor: Tensor) -> Array:
    return np.array(np.from_dlpack(tensor.detach().to("cpu", torch.float32)), order="C")
