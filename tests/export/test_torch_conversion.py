"""`from_net` and `to_net` for multi-channel, equivariant and inpainting nets."""

import numpy as np
import pytest
import torch

import maxmorph as mm
import maxmorph.torch as mt
from tests.support.filter_nets import (
    MULTICHANNEL_OPTIONS,
    make_identity_inpainter,
    make_multichannel_case,
    make_multichannel_net,
)
from tests.support.reference_models import assert_close


@pytest.mark.parametrize("name", MULTICHANNEL_OPTIONS)
def test_module_matches_net_and_converts_back(rng, name):
    net, images = make_multichannel_case(rng, name)
    module = mt.from_net(net)
    converted = mt.to_net(module)
    assert repr(converted) == repr(net)
    for image in images:
        expected = net(image, channel_axis=1)
        for result in module(torch.tensor(image)).detach(), converted(image, channel_axis=1):
            np.testing.assert_allclose(result, expected, rtol=0, atol=2e-5)


def test_inpainting_module_exports_with_dynamic_size(rng):
    net, (image, *_) = make_multichannel_case(rng, "inpainter")
    sizes = {2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC}
    example = torch.rand(2, 3, 9, 11)
    program = torch.export.export(
        mt.from_net(net), (example,), dynamic_shapes=(sizes,), strict=True
    )
    assert_close(program.module()(torch.tensor(image)).detach().numpy(), net(image, channel_axis=1))


@pytest.mark.filterwarnings("ignore:There is a performance drop")  # vmap loops over the detection
def test_inpainting_module_accepts_vmap_and_empty_batch(rng):
    module, images = mt.from_net(make_identity_inpainter()), torch.rand(2, 1, 1, 9, 9) + 1
    images[1, ..., 4, 4] = torch.nan
    assert_close(
        torch.vmap(module)(images).detach().numpy()[:, 0], module(images[:, 0]).detach().numpy()
    )
    assert module(torch.rand(0, 1, 9, 9)).shape == (0, 1, 9, 9)


def test_gradient_flows_through_interpolation(rng):
    damaged = mm.Pepper(0.8)(0.1 + rng.random((1, 1, 30, 30), np.float32), rng, channel_axis=1)
    image = torch.tensor(damaged, requires_grad=True)
    mt.from_net(make_identity_inpainter())(image).sum().backward()
    # Each result is a weighted mean of known pixels.
    assert image.grad.sum().item() == pytest.approx(damaged.size, rel=1e-4)
    assert not image.grad.numpy()[damaged == 0].any()


def test_equivariant_module_stays_equivariant_in_training(rng):
    module = mt.from_net(make_multichannel_net(rng, channels=2, skip=True, equivariant=True))
    image, optimizer = torch.rand(1, 1, 12, 12), torch.optim.Adam(module.parameters(), 0.05)
    before = module(image)
    before.square().mean().backward()
    optimizer.step()
    with torch.no_grad():
        assert (module(image) - before).abs().max() > 0.01
        assert_close(
            module(100 * image + 30_000).numpy(), 100 * module(image).numpy() + 30_000, 3e-6
        )
        assert_close(mt.to_net(module)(image[0, 0].numpy()), module(image)[0, 0].numpy())


def test_multichannel_sequence_becomes_net():
    model = torch.nn.Sequential(
        mt.Convex(3, 2, bias=False, input_channels=3, output_channels=4, equivariant=True),
        mt.Concave(3, 2, bias=False, input_channels=4, output_channels=3, equivariant=True),
    )
    net, image = mt.to_net(model), torch.rand(2, 3, 9, 9)
    assert (net.input_channels, net.channels, net.equivariant) == (3, 4, True)
    assert_close(net(image.numpy(), channel_axis=1), model(image).detach().numpy())


def test_module_rejects_what_net_rejects(rng):
    with pytest.raises(ValueError, match="3 input channels, not 2"):
        mt.from_net(make_multichannel_net(rng, input_channels=3))(torch.rand(1, 2, 9, 9))
    with pytest.raises(ValueError, match="negative pixels"):
        mt.from_net(mm.FilterNet(window=3, units=9, keep_undamaged=True))(torch.randn(1, 1, 30, 30))
