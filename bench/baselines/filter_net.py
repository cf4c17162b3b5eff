"""A FilterNet's forward pass in other libraries, each in the fastest configuration that we know.

They pad with zeros, which their convolutions do at no cost, and use maxmorph's thread count. They
treat every black or white pixel as corrupted, and so skip the detection of uniform regions.

Images are (..., H, W) for a net with one input channel, and (H, W, C) otherwise or for RGB.
"""

import functools
import os
import sys

import cv2
import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

import maxmorph as mm
import maxmorph.onnx
from bench.baselines.torch_training import TorchNet
from maxmorph._arrays.data_range import get_default_range
from maxmorph._filter_net.plan import get_inference_plan, scale_bias

# Both would otherwise send telemetry on import.
sys.modules["openvino_telemetry"] = None
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime  # noqa: E402
import openvino  # noqa: E402

# How a graph takes the maximum over units: a reduction of one convolution's output, an elementwise
# maximum of its slices, or an elementwise maximum of one convolution for each unit.
FORMULATIONS = "reduce", "split", "separate"


def _get_layers(net, dtype):
    return scale_bias(get_inference_plan(net).layers, get_default_range(dtype))


def _is_channels_last(net, image):
    return net.input_channels > 1 or (image.ndim == 3 and image.shape[-1] == 3)


def _to_batch(net, image):
    return image[None] if _is_channels_last(net, image) else image.reshape(-1, 1, *image.shape[-2:])


class _GraphBuilder:
    def __init__(self):
        self.nodes, self.constants = [], []

    def add_constant(self, value, dtype=np.float32):
        name = f"c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def add_node(self, operator, *inputs, output_count=1, **attributes):
        names = [x if isinstance(x, str) else self.add_constant(x) for x in inputs]
        outputs = [f"y{len(self.nodes)}_{i}" for i in range(output_count)]
        self.nodes.append(helper.make_node(operator, names, outputs, **attributes))
        return outputs if output_count > 1 else outputs[0]

    def add_layer(self, values, layer, size, formulation):
        height, width = layer.window
        pads = [height // 2, width // 2, (height - 1) // 2, (width - 1) // 2]
        channel_count, unit_count = layer.bias.shape
        extremum = "Min" if layer.is_concave else "Max"

        def add_convolution(weights, bias):
            weights = weights.reshape(bias.size, -1, height, width)
            return self.add_node("Conv", values, weights, bias.ravel(), pads=pads)

        if unit_count == 1:
            return add_convolution(layer.weights, layer.bias)
        if channel_count == 1:
            responses = add_convolution(layer.weights, layer.bias)
            return self.add_node(f"Reduce{extremum}", responses, axes=[1])
        if formulation == "reduce":
            shape = self.add_constant([-1, channel_count, unit_count, *size], np.int64)
            responses = self.add_node("Reshape", add_convolution(layer.weights, layer.bias), shape)
            return self.add_node(f"Reduce{extremum}", responses, axes=[2], keepdims=0)
        by_unit = layer.weights.swapaxes(0, 1), layer.bias.T
        if formulation == "split":
            units = self.add_node(
                "Split", add_convolution(*by_unit), output_count=unit_count, axis=1
            )
        else:
            units = map(add_convolution, *by_unit)
        return self.add_node(extremum, *units)


def _make_exported_model(net, image):
    """Return maxmorph's own export, which has the net's detection and interpolation."""
    is_channels_last, shape = _is_channels_last(net, image), _to_batch(net, image).shape
    variant = net.extract_variant(shape[-1] if is_channels_last else 1)
    model = maxmorph.onnx.from_net(variant, dtype=image.dtype)
    graph, axes = model.graph, [0, 3, 1, 2] if is_channels_last else [0, 1, 2, 3]
    graph.node.insert(0, helper.make_node("Transpose", ["x"], ["image"], perm=axes))
    graph.node.append(
        helper.make_node("Transpose", ["result"], ["y"], perm=np.argsort(axes).tolist())
    )
    tensor_type = helper.np_dtype_to_tensor_dtype(image.dtype)
    for ends, name in (graph.input, "x"), (graph.output, "y"):
        ends[0].CopyFrom(helper.make_tensor_value_info(name, tensor_type, shape))
    return model.SerializeToString()


def make_onnx_model(net, image, dtype=None, formulation="reduce"):
    """Return a serialised graph from `_to_batch(net, image)` to `dtype`, by default the image's."""
    if net.keep_undamaged and net.interpolate:
        return _make_exported_model(net, image)
    graph, dtype = _GraphBuilder(), np.dtype(dtype or image.dtype)
    add_node, data_range = graph.add_node, get_default_range(dtype)
    input_type, output_type = map(helper.np_dtype_to_tensor_dtype, (image.dtype, dtype))
    shape, is_channels_last = _to_batch(net, image).shape, _is_channels_last(net, image)
    # The channels of an image are a batch for a net with one input channel.
    axes = [0, 3, 1, 2] if net.input_channels > 1 else [3, 0, 1, 2]

    values = add_node("Cast", "x", to=onnx.TensorProto.FLOAT)
    if is_channels_last:
        values = add_node("Transpose", values, perm=axes)
    if net.keep_undamaged:
        if "white" in net.fills:
            values = add_node("Where", add_node("Less", values, data_range), values, 0)
        missing = add_node("Equal", values, 0)
    planes = values
    for layer in _get_layers(net, dtype):
        if layer.has_skip:
            values = add_node("Concat", values, planes, axis=1)
        size = shape[1:3] if is_channels_last else shape[2:]
        values = graph.add_layer(values, layer, size, formulation)
        if layer.restores_known:
            values = add_node("Where", missing, values, planes)
    if is_channels_last:
        values = add_node("Transpose", values, perm=np.argsort(axes).tolist())
    if dtype.kind != "f":
        clipped = add_node("Clip", add_node("Round", values), 0, data_range)
        values = add_node("Cast", clipped, to=output_type)

    inputs = [helper.make_tensor_value_info("x", input_type, shape)]
    outputs = [helper.make_tensor_value_info(values, output_type, shape)]
    proto = helper.make_graph(graph.nodes, "net", inputs, outputs, graph.constants)
    model = helper.make_model(proto, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return model.SerializeToString()


def get_openvino_settings(thread_count):
    return {
        "INFERENCE_PRECISION_HINT": "f32",  # the default is bfloat16 where that is supported
        "INFERENCE_NUM_THREADS": thread_count,
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,  # pinning would outlast the call and bind the other libraries
    }


# Each of the following returns a function of images with the shape and dtype of `image`.


def make_openvino_filter(net, image, dtype=None, thread_count=None, formulation="reduce"):
    core, settings = openvino.Core(), get_openvino_settings(thread_count or mm.get_num_threads())
    model = core.read_model(make_onnx_model(net, image, dtype, formulation))
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda x: request.infer(
        [np.ascontiguousarray(_to_batch(net, x))], share_inputs=True, share_outputs=True
    )[0]


def make_onnx_runtime_filter(net, image, dtype=None, thread_count=None, formulation="reduce"):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count or mm.get_num_threads()
    model = make_onnx_model(net, image, dtype, formulation)
    session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    return lambda x: session.run(None, {"x": _to_batch(net, x)})[0]


def make_pytorch_filter(net, image, channels_last=False):
    """For grey float32 images."""
    module = TorchNet(net, channels_last)
    return torch.inference_mode()(lambda x: module(torch.from_numpy(_to_batch(net, x))).numpy())


def make_opencv_filter(net, image, dtype=None):
    """For one-channel nets. It makes one pass for each unit, which suits a small unit count."""
    cv2.setNumThreads(mm.get_num_threads())
    dtype = np.dtype(dtype or image.dtype)
    layers = _get_layers(net, dtype)

    def filter_image(x):
        for layer in layers:
            # Rounding is monotonic, so a single layer's responses can have the result's dtype.
            depth = -1 if len(layers) == 1 and x.dtype == dtype else cv2.CV_32F
            responses = (
                cv2.filter2D(x, depth, weights, delta=float(bias), borderType=cv2.BORDER_CONSTANT)
                for weights, bias in zip(layer.weights[0, :, 0], layer.bias[0], strict=True)
            )
            select = cv2.min if layer.is_concave else cv2.max
            x = functools.reduce(lambda a, b, select=select: select(a, b, a), responses)
        if x.dtype == dtype:
            return x
        return cv2.add(x, 0, dtype=cv2.CV_8U if dtype == np.uint8 else cv2.CV_16U)

    if image.ndim == 2 or _is_channels_last(net, image):
        return filter_image
    return lambda x: np.stack([filter_image(plane) for plane in x])


RUNTIMES = {"OpenVINO": make_openvino_filter, "ONNX Runtime": make_onnx_runtime_filter}
