"""maxmorph.torch on the CPU, against the same net from conv2d and dilation by max_pool2d."""

import copy

import pytest
import torch

import maxmorph.torch
from bench.baselines.torch_training import TorchNet
from bench.support import resident_memory

MODULES = {
    "maxmorph": maxmorph.torch.from_net,
    "conv2d, amax": lambda net: TorchNet(net, False, always_amax=True),
    "conv2d, amax, channels last": lambda net: TorchNet(net, True, always_amax=True),
    "conv2d, max": lambda net: TorchNet(net, False),
    "conv2d, max, channels last": lambda net: TorchNet(net, True),
}
# Without a gradient the baseline always takes amax.
CASES = [
    pytest.param(
        with_backward, library, id=f"{'backward' if with_backward else 'forward'}-{library}"
    )
    for with_backward in (False, True)
    for library in MODULES
    if with_backward or ", max" not in library
]
TITLES = {False: "forward", True: "forward and backward"}


@pytest.fixture(scope="module")
def net(paper_net):
    net = copy.copy(paper_net)
    net.mode = "constant"  # as conv2d pads
    return net


def run_pass(module, batch, with_backward):
    module.zero_grad()
    with torch.set_grad_enabled(with_backward):
        result = module(batch)
        if with_backward:
            torch.nn.functional.mse_loss(result, batch).backward()
    return result.detach()


@pytest.mark.parametrize(("with_backward", "library"), CASES)
@pytest.mark.parametrize("shape", [(16, 1, 64, 64), (4, 1, 512, 512)], ids=["patches", "photos"])
def test_time(compare_timings, net, make_corrupted_photo, shape, with_backward, library):
    module, batch = MODULES[library](net), torch.from_numpy(make_corrupted_photo(shape))
    group = f"torch module, {TITLES[with_backward]}, {'×'.join(map(str, shape))}"
    result = compare_timings(group, library, lambda: run_pass(module, batch, with_backward))
    expected = torch.from_numpy(net(batch.numpy()))
    assert (result - expected).abs().max() < 2e-5 * expected.abs().max()


@pytest.mark.parametrize("library", ["maxmorph", "max_pool2d"])
@pytest.mark.parametrize("with_backward", TITLES, ids=["forward", "backward"])
@pytest.mark.parametrize("size", [3, 11])
def test_flat_dilation(compare_timings, size, with_backward, library):
    batch = torch.rand(8, 3, 256, 256, requires_grad=with_backward)
    dilate = {
        "maxmorph": lambda: maxmorph.torch.dilation(batch, size=size),
        "max_pool2d": lambda: torch.nn.functional.max_pool2d(batch, size, 1, size // 2),
    }

    def run_dilation():
        result = dilate[library]()
        if with_backward:
            torch.autograd.grad(result, batch, result.detach())
        return result

    group = f"torch dilation by {size}×{size}, {TITLES[with_backward]}, 8×3×256×256"
    assert torch.equal(compare_timings(group, library, run_dilation), dilate["max_pool2d"]())


def measure_extra_megabytes(net, library, with_backward):
    module, batch = MODULES[library](net), torch.rand(4, 1, 512, 512)
    run_pass(module, batch[:1, :, :32, :32], with_backward)  # loads the code
    return resident_memory.measure_extra_peak(lambda: run_pass(module, batch, with_backward))


@resident_memory.needs_proc
@pytest.mark.parametrize("with_backward", TITLES, ids=["forward", "backward"])
def test_peak_memory(add_report_line, net, with_backward):
    libraries = [case.values[1] for case in CASES if case.values[0] == with_backward]
    peaks = {
        x: resident_memory.run_in_new_process(measure_extra_megabytes, net, x, with_backward)
        for x in libraries
    }
    add_report_line(f"Peak memory of a torch module, {TITLES[with_backward]}, 4×1×512×512")
    for library, peak in peaks.items():
        add_report_line(f"  {library:28}{peak:11.1f} MB")
    assert 5 * peaks.pop("maxmorph") <= min(peaks.values())
