"""Peak resident memory beyond input and output, each case in a process of its own."""

import numpy as np
import pytest

import maxmorph as mm
from bench.support import resident_memory
from bench.support.random_nets import MULTI_CHANNEL_NETS, make_random_net


def measure_extra_megabytes(net, dtype):
    row = np.random.default_rng(0).random(8192) * (255 if dtype == "uint8" else 1)
    image = np.tile(row.astype(dtype), (8192, 1))
    if net.input_channels > 1:
        image = np.stack([image] * net.input_channels, -1)
    return resident_memory.measure_extra_peak(lambda: net(image)) - image.nbytes / 2**20


@resident_memory.needs_proc
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("model", ["the paper's net", "pepper", *MULTI_CHANNEL_NETS])
def test_peak_memory(add_report_line, request, model, dtype):
    if model in MULTI_CHANNEL_NETS:
        options = MULTI_CHANNEL_NETS[model]
        net = make_random_net(np.random.default_rng(0), **options, equivariant=True)
    else:
        net = mm.load(model) if model == "pepper" else request.getfixturevalue("paper_net")
    extra = resident_memory.run_in_new_process(measure_extra_megabytes, net, dtype)
    add_report_line(
        f"Peak memory beyond input and output, {model}, 8192×8192 {dtype}: {extra:.1f} MB"
    )
    assert extra < 64
