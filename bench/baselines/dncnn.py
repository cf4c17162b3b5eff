"""DnCNN in OpenVINO: 17 layers of 3×3 with 64 channels. For timing only, so weights are random."""

import numpy as np

import maxmorph as mm
from bench.baselines import filter_net

LAYER_COUNT, CHANNEL_COUNT = 17, 64


def compile_dncnn(shape):
    """Return a function of float32 arrays of `shape`, (1, C, H, W). Batch norm is folded."""
    ops, rng = filter_net.openvino.opset13, np.random.default_rng(0)
    values = image = ops.parameter(shape, np.float32)
    counts = [shape[1], *[CHANNEL_COUNT] * (LAYER_COUNT - 1), shape[1]]
    for depth in range(LAYER_COUNT):
        weights = rng.normal(
            0, (2 / (9 * counts[depth])) ** 0.5, (counts[depth + 1], counts[depth], 3, 3)
        )
        values = ops.convolution(values, np.float32(weights), [1, 1], [1, 1], [1, 1], [1, 1])
        if depth < LAYER_COUNT - 1:
            values = ops.relu(ops.add(values, np.full((1, CHANNEL_COUNT, 1, 1), 0.01, np.float32)))
    model = filter_net.openvino.Model([ops.subtract(image, values)], [image])
    settings = filter_net.get_openvino_settings(mm.get_num_threads())
    request = (
        filter_net.openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    )
    return lambda batch: request.infer([batch], share_inputs=True, share_outputs=True)[0]
