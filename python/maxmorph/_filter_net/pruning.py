"""Unit usage, and the removal of unused units."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from maxmorph._arrays.axes import RGB_CHANNEL_COUNT
from maxmorph._backend.registry import get_array_device
from maxmorph._filter_net.inference import get_call_data_range
from maxmorph._filter_net.layers import Layer
from maxmorph._filter_net.layerwise import LayerwiseRunner, count_unit_usage
from maxmorph._filter_net.plan import InferencePlan, get_checked_layers, get_inference_plan
from maxmorph._filter_net.plane_inference import prepare_planes
from maxmorph._filter_net.state import NetState
from maxmorph._filter_net.training.dataset import make_dataset, unstack_images
from maxmorph._utils.typing import Array, ChannelAxis


def compute_usage_fractions(
    net: NetState, images: Any, data_range: float | None, channel_axis: ChannelAxis
) -> list[Array]:
    """Implement `FilterNet.wins`."""
    plan = get_inference_plan(net)
    inputs = make_dataset(images, None, channel_axis, net.input_channels).inputs
    counts = _measure_unit_usage(plan, inputs, net.input_channels, data_range)
    return [
        (usage / usage.sum(axis=1, keepdims=True)).reshape(np.shape(layer.bias))
        for layer, usage in zip(net.layers, counts, strict=True)
    ]


def prune_net(
    net: NetState, images: Any, data_range: float | None, channel_axis: ChannelAxis
) -> int:
    """Implement `FilterNet.prune`."""
    plan, (layers, colour_layers) = get_inference_plan(net), get_checked_layers(net)
    dataset = make_dataset(images, None, channel_axis, net.input_channels)
    unit_count = _count_units(net)
    counts = _measure_unit_usage(plan, dataset.inputs, net.input_channels, data_range)
    net.layers = list(map(_remove_unused_units, layers, counts))
    if colour_layers and (rgb_images := dataset.select_channel_count(RGB_CHANNEL_COUNT).inputs):
        counts = _measure_unit_usage(plan, rgb_images, RGB_CHANNEL_COUNT, data_range)
        net.colour_layers = list(map(_remove_unused_units, colour_layers, counts))
    return unit_count - _count_units(net)


def _count_units(net: NetState) -> int:
    return sum(np.size(layer.bias) for layer in (*net.layers, *(net.colour_layers or ())))


def _measure_unit_usage(
    plan: InferencePlan, images: Sequence[Array], input_channels: int, data_range: float | None
) -> list[Array]:
    """Return for each layer the (C_out, K) counts of the pixels at which a unit is selected.

    `images` have shape (..., C, H, W), and `input_channels` selects the set of layers.
    """
    counts: list[Array] = [
        np.zeros(layer.bias.shape) for layer in plan.select_layers(input_channels)
    ]
    for planes in unstack_images(images):
        device = get_array_device(planes)
        with device.activate():
            scale = get_call_data_range(plan, device, planes, data_range)
            values, missing, _ = prepare_planes(plan, device, planes, scale)
            shape = (-1, input_channels, *planes.shape[1:])
            if missing is not None:
                missing = device.xp.broadcast_to(missing, planes.shape).reshape(shape)
            layers = plan.get_device_layers(device, input_channels, np.dtype(np.float32), scale)
            activations = LayerwiseRunner(device, layers, plan.mode).iterate_layers(
                values.astype(np.float32).reshape(shape), missing
            )
            for total, activation in zip(counts, activations, strict=True):
                total += count_unit_usage(activation.argmax_indices, total.shape[1])
    return counts


def _remove_unused_units(layer: Layer, usage: Array) -> Layer:
    """Keep the used units in order. All output channels keep as many as the one that uses most."""
    if layer.is_morphological:
        return layer
    unit_count = np.count_nonzero(usage, axis=1).max()
    indices = np.sort(np.argsort(usage == 0, axis=1, kind="stable")[:, :unit_count], axis=1)
    index = indices[0] if layer.weights.ndim == 3 else (np.arange(len(usage))[:, None], indices)
    return Layer(layer.kind, layer.weights[index], layer.bias[index])
