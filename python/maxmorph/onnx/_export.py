"""Export of an inference plan to standard ONNX operators."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike
from onnx import ModelProto, helper

import maxmorph
from maxmorph._arrays.axes import RGB_CHANNEL_COUNT
from maxmorph._filter_net.inpainting import PreparedInput, gate_output, prepare_input
from maxmorph._filter_net.interpolation import estimate_large_holes
from maxmorph._filter_net.model import FilterNet
from maxmorph._filter_net.plan import InferencePlan, get_inference_plan, scale_bias
from maxmorph._maxout.kernels import LayerSpec
from maxmorph._utils.validation import check_choice
from maxmorph.onnx._graph_builder import GraphBuilder, Value
from maxmorph.onnx._plane_ops import CHANNEL_AXIS, COLUMN_AXIS, ROW_AXIS, GraphOps, pad_planes

# The dtypes that float32 represents exactly.
DTYPES = ("float32", "uint8", "uint16", "int16")
_OPSET, _IR_VERSION = 17, 8


def from_net(
    net: FilterNet, *, dtype: DTypeLike = "float32", data_range: float | None = None
) -> ModelProto:
    """Return a model that maps "image" to "result" as ``net(image, channel_axis=1)`` does.

    Parameters
    ----------
    net : FilterNet
        The net to export, with its border mode, damage detection and interpolation.
    dtype : {"float32", "uint8", "uint16", "int16"}
        The dtype of both tensors. Their shape is (N, C, H, W). All four are dynamic, but C is
        fixed for a net with several input channels.
    data_range : float, optional
        The value of full intensity, as for a call of the net.

    Returns
    -------
    onnx.ModelProto
        Its metadata has the net's `halo`, and the `data_range` if the result depends on it.
    """
    if not isinstance(net, FilterNet):
        raise TypeError(f"only a FilterNet can be exported, not a {type(net).__name__}")
    dtype = np.dtype(check_choice("dtype", np.dtype(dtype).name, DTYPES))
    plan, builder = get_inference_plan(net), GraphBuilder()
    data_range = plan.get_unchecked_data_range(dtype, data_range)
    result = _add_pipelines(Value(builder, "image", dtype), plan, data_range)
    if dtype.kind != "f":
        result = result.apply_op("Round").apply_op("Clip", np.iinfo(dtype).min, np.iinfo(dtype).max)
    builder.nodes.append(helper.make_node("Identity", [result.astype(dtype).name], ["result"]))

    channels = net.input_channels if net.input_channels > 1 else "channels"
    tensor_type = helper.np_dtype_to_tensor_dtype(dtype), ["batch", channels, "height", "width"]
    inputs, outputs = (
        [helper.make_tensor_value_info(x, *tensor_type)] for x in ("image", "result")
    )
    model = helper.make_model(
        helper.make_graph(
            builder.nodes, "FilterNet", inputs, outputs, [*builder.constants.values()]
        ),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
        producer_name="maxmorph",
        producer_version=maxmorph.__version__,
        doc_string=repr(net),
    )
    metadata = {"halo": str(plan.halo)}
    if plan.needs_data_range():
        metadata["data_range"] = f"{data_range:g}"
    helper.set_model_props(model, metadata)
    return model


def _add_pipelines(image: Value, plan: InferencePlan, data_range: float) -> Value:
    """Only an image with NaN or infinity runs the many nodes that fill large holes."""
    add_pipeline = functools.partial(_add_pipeline, image, plan, data_range)
    if image.dtype.kind != "f" or not plan.fills_invalid_pixels:
        return add_pipeline(False)
    has_non_finite = (image * 0).apply_op("ReduceSum", keepdims=0).apply_op("IsNaN", dtype=bool)
    return image.builder.add_if(
        has_non_finite, lambda: add_pipeline(True), lambda: add_pipeline(False)
    )


def _add_pipeline(
    image: Value, plan: InferencePlan, data_range: float, has_non_finite: bool
) -> Value:
    ops = GraphOps(plan.mode, has_non_finite=has_non_finite)
    dtype, detector, image = image.dtype, plan.active_detector, ops.to_float(image)

    def detect_damage(planes: Value) -> object:
        assert detector is not None
        mask = detector.compute_mask(planes, data_range, ops, dtype)
        return detector.exclude_bilevel_images(mask, planes, ops, dtype)

    estimator = functools.partial(estimate_large_holes, ops=ops)
    prepared = prepare_input(plan, image, ops, detect_damage=detect_damage, estimator=estimator)
    add_layers = functools.partial(_add_layers, prepared, plan.mode, data_range)
    if plan.colour_layers is None:
        result = add_layers(plan.layers)
    else:
        result = image.builder.add_if(
            image.get_length(CHANNEL_AXIS) == RGB_CHANNEL_COUNT,
            functools.partial(add_layers, plan.colour_layers),
            functools.partial(add_layers, plan.layers),
        )
    unchanged = prepared.unchanged
    if plan.gate is not None:
        result, unchanged = gate_output(image, prepared, result, ops)
    return result if unchanged is None else ops.where(unchanged, image, result)


def _add_layers(
    prepared: PreparedInput, mode: str, data_range: float, layers: Sequence[LayerSpec]
) -> Value:
    # A net with one input channel takes the image's channels as a batch.
    channel_count = layers[0].input_channels
    image, missing = prepared.values.reshape_leading(-1, channel_count), prepared.missing
    if missing is not None:
        missing = missing.apply_op("Expand", prepared.values.get_shape())
        missing = missing.reshape_leading(-1, channel_count)
    values: Value = image
    for layer in scale_bias(layers, data_range):
        if layer.has_skip:
            values = values.apply_op("Concat", image, axis=CHANNEL_AXIS)
        values = _add_layer(values, layer, mode)
        if layer.restores_known:
            values = _restore_known(values, image, missing, layer.output_channels, channel_count)
    return values.apply_op("Reshape", prepared.values.get_shape())


def _restore_known(
    values: Value, image: Value, missing: Value, output_channels: int, image_channels: int
) -> Value:
    if output_channels < image_channels:
        image, missing = (x.slice_axis(CHANNEL_AXIS, 0, output_channels) for x in (image, missing))
    if output_channels <= image_channels:
        return missing.where(values, image)
    restored = missing.where(values.slice_axis(CHANNEL_AXIS, 0, image_channels), image)
    hidden = values.slice_axis(CHANNEL_AXIS, image_channels)
    return restored.apply_op("Concat", hidden, axis=CHANNEL_AXIS)


def _add_layer(planes: Value, layer: LayerSpec, mode: str) -> Value:
    padded, extremum = pad_planes(planes, layer.window, mode), "Min" if layer.is_concave else "Max"
    if layer.weights is not None:
        weights = layer.weights.reshape(-1, *layer.weights.shape[2:])
        responses = padded.apply_op("Conv", weights, layer.bias.ravel())
        if layer.output_channels == 1:
            return responses.apply_op(f"Reduce{extremum}", axes=[CHANNEL_AXIS])
        responses = responses.reshape_leading(-1, *layer.bias.shape)
        return responses.apply_op(f"Reduce{extremum}", axes=[2], keepdims=0)

    # Each unit is one pixel, so shifts replace a convolution that would take h * w times as long.
    height, width = layer.window
    first, *others = (_shift_planes(padded, COLUMN_AXIS, x, width) for x in range(width))
    columns = first.apply_op("Concat", *others, axis=CHANNEL_AXIS)
    rows = [
        (_shift_planes(columns, ROW_AXIS, y, height) + heights).apply_op(
            f"Reduce{extremum}", axes=[CHANNEL_AXIS]
        )
        for y, heights in enumerate(layer.bias.reshape(height, width, 1, 1))
    ]
    return functools.reduce(lambda result, row: result.apply_op(extremum, row), rows)


def _shift_planes(padded: Value, axis: int, offset: int, side: int) -> Value:
    return padded.slice_axis(axis, offset, offset + 1 - side or None)
