"""Nets on a GPU: cached layers, graph capture, and training."""

import numpy as np
import pytest
import skimage.data

import maxmorph as mm
from tests.support.filter_nets import flatten_parameters, make_multichannel_net
from tests.support.generators import make_random_net
from tests.support.reference_models import assert_close

NETS = {
    "plain": lambda rng: make_random_net(rng, window=(3, 3), units=4, bias=False),
    "bias": lambda rng: make_random_net(rng, window=(3, 3), units=4),
    "zeros": lambda rng: make_random_net(rng, window=(3, 3), units=4, keep_undamaged=True),
    "denoiser": lambda rng: make_multichannel_net(rng, channels=2, skip=True, equivariant=True),
    "inpainter": lambda rng: make_multichannel_net(
        rng, input_channels=3, equivariant=True, keep_undamaged=True
    ),
}


@pytest.mark.parametrize("has_mask", [False, True])
@pytest.mark.parametrize("name", NETS)
def test_call_is_captured_and_replayed_on_new_pixels(cupy, rng, name, has_mask):
    """A capture fails on any upload or synchronisation."""
    net = NETS[name](rng)
    first, second = rng.random((2, 20, 24, 3), np.float32) * (rng.random((2, 20, 24, 1)) < 0.7)
    missing = np.pad(np.ones((16, 16), bool), ((2, 2), (3, 5))) if has_mask else None
    with cupy.cuda.Stream(non_blocking=True) as stream:
        image, out = cupy.asarray(first), cupy.asarray(np.zeros_like(first))
        device_mask = cupy.asarray(missing) if has_mask else None
        net(image, missing=device_mask)
        with cupy.cuda.using_allocator((pool := cupy.cuda.MemoryPool()).malloc):
            stream.begin_capture()
            try:
                net(image, missing=device_mask, out=out)
            finally:
                graph = stream.end_capture()
        image[...] = cupy.asarray(second)
        graph.launch()
        stream.synchronize()
        assert_close(out.get(), net(second, missing=missing))
        del pool


def test_net_with_cupy_weights_follows_edits_and_is_captured(cupy, rng):
    net, pixels = NETS["bias"](rng), rng.random((12, 12), np.float32)
    before = net(pixels)
    net.layers[0].weights[...] *= 2
    expected = net(pixels)
    net.layers = [mm.Layer(x.kind, *map(cupy.asarray, x[1:])) for x in net.layers]
    with cupy.cuda.Stream(non_blocking=True) as stream:
        image, out, weights = (
            cupy.asarray(pixels),
            cupy.zeros((12, 12), "f4"),
            net.layers[0].weights,
        )
        weights *= 0.5
        assert_close(net(image).get(), before)
        weights *= 2
        net(image)
        stream.begin_capture()
        try:
            net(image, out=out)
        finally:
            graph = stream.end_capture()
        graph.launch()
        assert_close(out.get(), expected)


def test_cached_layers_follow_edits(cupy, rng):
    net, image = NETS["bias"](rng), rng.random((12, 12), np.float32)
    for edit in (
        lambda: net.layers[0].weights.__imul__(0.5),
        lambda: net.layers[1].bias.fill(0.25),
        lambda: net.layers.reverse(),
        lambda: setattr(net, "mode", "wrap"),
        lambda: net.fit(image, image, steps=3, patch=8, batch=1),
    ):
        before = net(cupy.asarray(image)).get()
        edit()
        assert_close(after := net(cupy.asarray(image)).get(), net(image))
        assert (after != before).any()
    assert_close(net(cupy.asarray(image), data_range=2).get(), net(image, data_range=2))


@pytest.mark.parametrize(
    ("degrade", "input_channels"),
    [(mm.Pepper((0.5, 0.95)), 3), (mm.GaussianNoise(0.1), 1), (None, 3)],
    ids=str,
)
def test_multichannel_fit_matches_cpu(cupy, degrade, input_channels):
    image = skimage.data.chelsea()[100:130, 200:230]
    options = {"steps": 11, "patch": 12, "batch": 1, "loss": "rms", "rng": 0, "degrade": degrade}
    # After so few steps most eigenvalues are zero, so an eigenbasis would depend on rounding.
    options["optimizer"] = "full"
    nets = [
        make_multichannel_net(
            np.random.default_rng(0),
            units=2,
            channels=4,
            input_channels=input_channels,
            skip=True,
            equivariant=True,
            keep_undamaged=isinstance(degrade, mm.Pepper),
        )
        for _ in range(3)
    ]
    targets = None if degrade else image[::-1]
    expected = nets[0].fit(image, targets, **options)
    history = nets[1].fit(image, targets, device="cuda", **options)
    assert_close(history.loss, expected.loss, 3e-3)
    on_cpu, on_gpu, initial = map(flatten_parameters, nets)
    assert np.corrcoef(on_gpu - initial, on_cpu - initial)[0, 1] > 0.99
