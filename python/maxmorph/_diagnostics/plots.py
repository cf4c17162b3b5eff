"""Plots of models, which need matplotlib, and comparison images of their results."""

from __future__ import annotations

import math
import textwrap
from typing import TYPE_CHECKING

import numpy as np

from maxmorph._data.label_encoding import encode_labels
from maxmorph._filter_net.layers import Layer, get_channel_counts
from maxmorph._filter_net.model import FilterNet
from maxmorph._utils.errors import Argument
from maxmorph._utils.typing import Array
from maxmorph._w_operator.model import WOperator

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_FIGURE_WIDTH = 12  # inches
_TILES_PER_ROW, _MAX_TILES, _MAX_LAYERS, _MAX_FEATURES = 17, 68, 24, 25
_TILE_SIDE, _ROW_PITCH = 0.92, 1.25


def plot_net(net: FilterNet, usage: list[Array] | None = None) -> Figure:
    """Plot the filters of each layer and the training curve. `usage` is from `net.wins`."""
    layer_sets = {"Layer": net.layers, "RGB layer": net.colour_layers or []}
    layers = [layer for x in layer_sets.values() for layer in x][:_MAX_LAYERS]
    names = [f"{name} {i + 1} of {len(x)}" for name, x in layer_sets.items() for i in range(len(x))]
    heights = [0.35 + 0.85 * _count_rows(layer) for layer in layers] + [2.5] * bool(net.curve)
    figure, panels = _create_panels(heights)
    for index, (layer, panel) in enumerate(zip(layers, panels, strict=False)):
        panel.set(
            xlim=(0, _TILES_PER_ROW), ylim=(_ROW_PITCH * _count_rows(layer), 0), aspect="equal"
        )
        panel.set_axis_off()
        panel.set_autoscale_on(False)
        plot_layer = _plot_heights if layer.is_morphological else _plot_filters
        caption = plot_layer(panel, layer, usage[index] if usage and index < len(usage) else None)
        panel.set_title(f"{names[index]}, {layer.kind}: {caption}", loc="left", fontsize=10)
    if net.curve:
        steps, errors = np.transpose(net.curve)
        panels[-1].plot(steps, -10 * np.log10(np.maximum(errors, 1e-20)))
        panels[-1].set(xlabel="Training step", ylabel="PSNR on the training patches, dB")
        panels[-1].grid(alpha=0.3)
    return figure


def _get_tile_grid(layer: Layer) -> tuple[int, int, int]:
    """Return the plotted input channels of a unit, the units in a row, and the plotted units."""
    channel_count = min(get_channel_counts(layer)[0], _TILES_PER_ROW)
    units_per_row = _TILES_PER_ROW // channel_count
    max_unit_count = units_per_row * (_MAX_TILES // _TILES_PER_ROW)
    return channel_count, units_per_row, min(layer.bias.size, max_unit_count)


def _count_rows(layer: Layer) -> int:
    _, units_per_row, unit_count = _get_tile_grid(layer)
    return 2 if layer.is_morphological else math.ceil(unit_count / units_per_row)


def _plot_heights(panel: Axes, layer: Layer, usage: Array | None) -> str:
    shape = layer.weights.shape[1:]
    panel.imshow(layer.bias.reshape(shape), extent=(0, 2.4, 2.4, 0))
    if usage is None:
        return "heights"
    panel.imshow(usage.reshape(shape), cmap="magma", vmin=0, extent=(2.6, 5, 2.4, 0))
    return "heights, and how often each pixel is selected"


def _plot_filters(panel: Axes, layer: Layer, usage: Array | None) -> str:
    """Plot each unit as a strip with one tile for each input channel, the most used first."""
    channel_count, units_per_row, unit_count = _get_tile_grid(layer)
    units = layer.weights.reshape(layer.bias.size, -1, *layer.weights.shape[-2:])
    # Without `usage`, take the first units of every output channel.
    order = np.arange(len(units)).reshape(layer.bias.shape).T.ravel()
    if usage is not None:
        order = np.argsort(-usage.ravel(), kind="stable")
    width = channel_count - 1 + _TILE_SIDE
    for position, unit in enumerate(order[:unit_count]):
        row, column = divmod(position, units_per_row)
        x, y, strip = (
            column * channel_count,
            _ROW_PITCH * row,
            np.hstack([*units[unit, :channel_count]]),
        )
        limit, extent = float(np.abs(strip).max()) or 1, (x, x + width, y + _TILE_SIDE, y)
        panel.imshow(strip, "RdBu_r", vmin=-limit, vmax=limit, extent=extent)
        labels = (
            [f"channel {unit // layer.bias.shape[1]}"]
            if layer.bias.ndim > 1 and channel_count > 1
            else []
        )
        labels += [] if usage is None else [f"{usage.flat[unit]:.1%}"]
        if labels:
            panel.text(x + width / 2, y + 0.96, ", ".join(labels), ha="center", va="top", size=8)
    caption = f"{unit_count} of {len(units)} filters, red where positive"
    if channel_count > 1:
        caption += f", {channel_count} input channels side by side"
    return caption if usage is None else f"{caption}, and how often each is selected"


def plot_operator(operator: WOperator) -> Figure:
    """Plot the importance of each level's features."""
    levels = [list(level.items())[:_MAX_FEATURES] for level in operator.importances_]
    figure, panels = _create_panels([1 + 0.3 * len(importances) for importances in levels])
    for level, (importances, panel) in enumerate(zip(levels, panels, strict=True), 1):
        positions = range(len(importances))
        bars = panel.barh(positions, [100 * importance for _, importance in importances])
        panel.bar_label(bars, fmt="%.1f%%", padding=3)
        # Names come from a file, so they must not be parsed as formulas.
        names = [textwrap.shorten(name, 80) for name, _ in importances]
        panel.set_yticks(positions, names, parse_math=False)
        panel.invert_yaxis()
        panel.margins(x=0.1)
        panel.set_title(f"Level {level}: each feature's fraction of the gain", loc="left")
    return figure


def _create_panels(heights: list[float]) -> tuple[Figure, list[Axes]]:
    from matplotlib.figure import Figure

    figure = Figure((_FIGURE_WIDTH, sum(heights)), layout="constrained")
    panels = figure.subplots(len(heights), squeeze=False, height_ratios=heights)
    return figure, list(panels[:, 0])


def make_comparison_image(
    image: Array, result: Array, target: Array, mask: Array | None, has_labels: bool
) -> Array:
    """Return the input, result, target and error in a row, as uint8 RGB.

    Wrong labels are red. The error of intensities is their absolute difference, times four.
    """
    if has_labels:
        mask = mask if mask is None or mask.any() else None
        classes, indices = encode_labels(
            [result, target], [mask] * 2, ["result", Argument("target", 0)]
        )
        colours = classes if classes.ndim == 2 else np.arange(len(classes))[:, None]
        palette = _to_rgb8(colours[None], 0, float(colours.max(initial=0)))[0]
        panels = [_to_rgb8(image, float(image.min(initial=0)), float(image.max()))]
        panels += [palette.take(x, 0, mode="clip") for x in indices]
        is_wrong = (indices[0] != indices[1])[..., None]
        error = np.where(is_wrong, np.array([255, 0, 0], np.uint8), panels[2] // 4 + 128)
    else:
        low, high = float(target.min(initial=0)), float(target.max())
        panels = [_to_rgb8(x, low, high) for x in (image, result, target)]
        error = _to_rgb8(np.abs(np.subtract(result, target, dtype=np.float32)), 0, (high - low) / 4)
    return np.hstack([*panels, error if mask is None else error * mask[..., None]])


def _to_rgb8(image: Array, low: float, high: float) -> Array:
    scaled = (np.atleast_3d(image)[..., :3].astype(np.float32) - low) * (255 / (high - low or 1))
    pixels = np.rint(np.nan_to_num(scaled).clip(0, 255)).astype(np.uint8)
    return np.broadcast_to(pixels, (*image.shape[:2], 3))
