"""The forward pass through the public call, beside the baselines."""

from functools import partial

import numpy as np
import pytest

import maxmorph as mm
from bench.baselines import filter_net
from bench.support.random_nets import MULTI_CHANNEL_NETS, make_random_net

# Each runtime has its fastest formulation of a multi-channel layer; the sweep tries all of them.
FACTORIES = {
    "maxmorph": lambda net, image: net,
    "OpenVINO": partial(filter_net.make_openvino_filter, formulation="split"),
    "ONNX Runtime": partial(filter_net.make_onnx_runtime_filter, formulation="reduce"),
    "PyTorch": filter_net.make_pytorch_filter,
    "PyTorch, channels last": partial(filter_net.make_pytorch_filter, channels_last=True),
}


def time_and_compare(compare_timings, group, library, net, image):
    function = FACTORIES[library](net, image)
    # On the large image a baseline takes seconds for each call.
    rounds = 1 if library != "maxmorph" and len(image) > 512 else None
    result = compare_timings(group, library, lambda: function(image), rounds=rounds)
    interior = (slice(net.halo, -net.halo),) * 2  # the border modes differ
    actual, expected = result.reshape(image.shape)[interior], net(image)[interior]
    assert np.abs(actual - expected).max() < 2e-5 * np.abs(expected).max()


@pytest.mark.parametrize("library", FACTORIES)
@pytest.mark.parametrize("side", [512, 4096])
def test_paper_net(
    compare_timings, add_report_line, paper_net, make_corrupted_photo, side, library
):
    if (side, library) == (4096, "PyTorch") and mm.instruction_set() != "avx512":
        pytest.skip("without AVX-512 one call takes minutes")
    image = make_corrupted_photo((side, side))
    time_and_compare(compare_timings, f"the paper's net, {side}×{side}", library, paper_net, image)
    if (side, library) == (512, "maxmorph"):
        add_report_line("The paper's MATLAB on 512×512, on other hardware: CPU 800 ms, GPU 150 ms")


@pytest.mark.parametrize("library", ["maxmorph", *filter_net.RUNTIMES])
@pytest.mark.parametrize("side", [512, 4096])
@pytest.mark.parametrize("name", MULTI_CHANNEL_NETS)
def test_multi_channel_net(compare_timings, photo, name, side, library):
    rng = np.random.default_rng(0)
    net = make_random_net(rng, **MULTI_CHANNEL_NETS[name], equivariant=True)
    image = np.tile(photo / np.float32(255), (side // len(photo),) * 2)
    if net.input_channels > 1:
        image = np.stack([image, image[::-1], image[:, ::-1]], -1)
    image += 0.1 * rng.standard_normal(image.shape, np.float32)
    time_and_compare(compare_timings, f"{name}, {side}×{side}", library, net, image)
