"""Nets with several channels, skip connections, equivariance, and separate layers for RGB."""

import copy
import pickle

import numpy as np
import pytest
import skimage.data

import maxmorph as mm
from maxmorph._diagnostics.reference import PAD_MODES
from tests.support.filter_nets import (
    QUICK_FIT,
    compute_multichannel_network,
    flatten_parameters,
    make_grey_and_colour_net,
    make_multichannel_net,
)
from tests.support.generators import make_strided_copy
from tests.support.reference_models import assert_close


@pytest.fixture(scope="module")
def colour_photo():
    return skimage.data.chelsea()[80:176, 150:262]


@pytest.mark.parametrize("seed", range(10))
def test_random_nets_match_reference(run_on_backend, seed):
    rng = np.random.default_rng(seed)
    input_channels, keep_undamaged = int(rng.integers(1, 4)), seed % 3 == 0
    net = make_multichannel_net(
        rng,
        int(rng.integers(2, 5)),
        tuple(rng.integers(1, 6, 2)),
        int(rng.integers(1, 7)),
        channels=int(rng.integers(2, 6)),
        input_channels=input_channels,
        skip=seed % 2 == 0,
        bias=True,
        keep_undamaged=keep_undamaged,
        mode=list(PAD_MODES)[seed % 5],
    )
    image = rng.random((input_channels, *rng.integers(8, 30, 2)), np.float32)
    image *= rng.random(image.shape[1:]) < 0.6
    expected = compute_multichannel_network(net, image, image == 0 if keep_undamaged else None)
    assert_close(run_on_backend(net, make_strided_copy(rng, image), channel_axis=0), expected)


def test_constructor_sets_shapes_and_starts_near_identity(colour_photo):
    options = {"channels": 6, "input_channels": 3, "skip": True, "equivariant": True}
    net = mm.FilterNet(["convex", "concave", "convex"], 5, 4, **options)
    shapes = [layer.weights.shape[:3] for layer in net.layers]
    assert shapes == [(6, 4, 3), (6, 4, 9), (3, 4, 9)]
    assert {name: getattr(net, name) for name in options} == options
    assert mm.metrics.psnr(net(colour_photo), colour_photo) > 40
    assert repr(net) == (
        "FilterNet(['convex', 'concave', 'convex'], window=(5, 5), units=4, channels=6, "
        "input_channels=3, skip=True, equivariant=True, bias=None, mode='reflect', "
        "keep_undamaged=False)"
    )


def test_narrow_net_with_skip_starts_near_identity(colour_photo):
    net = mm.FilterNet(
        ["convex", "concave", "convex"], 3, 2, channels=2, input_channels=3, skip=True
    )
    assert mm.metrics.psnr(net(colour_photo), colour_photo) > 40


def test_start_sets_flat_square_in_each_channel(rng):
    image = rng.random((30, 30, 3), np.float32)
    net = mm.FilterNet(window=3, units=9, channels=4, input_channels=3, start=3)
    assert_close(net(image), mm.ndimage.grey_closing(image, (3, 3, 1)), 0.05)


def test_rgb_net_accepts_batches_and_alpha(rng):
    net = make_multichannel_net(rng, input_channels=3)
    images = rng.random((2, 12, 14, 4), np.float32)
    result = net(images)
    assert_close(result[1, ..., :3], net(images[1, ..., :3]))
    np.testing.assert_array_equal(result[..., 3], images[..., 3])
    net = make_multichannel_net(rng, input_channels=4)
    np.testing.assert_array_equal(net(images), net(images, channel_axis=-1))


def test_wrong_channel_count_names_both_counts(rng):
    net = make_multichannel_net(rng, input_channels=3)
    with pytest.raises(ValueError, match=r"^image must have the net's 3 input channels, not 1"):
        net(np.ones((9, 9)))
    with pytest.raises(ValueError, match="3 input channels, not 5"):
        net(np.ones((5, 9, 9)), channel_axis=0)
    with pytest.raises(
        ValueError, match=r"^images\[1\] must have the net's 3 input channels, not 1"
    ):
        net.fit([np.ones((9, 9, 3)), np.ones((9, 9))], degrade=mm.Pepper(0.5))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"channels": 2, "start": 0}, "start must be from 1"),
        ({"channels": 0}, "channels must be from 1"),
        ({"layers": ["convex", "erosion"], "channels": 2}, "'convex' or 'concave' with several"),
        ({"layers": ["dilation"], "equivariant": True}, "must be 'convex' or 'concave'"),
        ({"equivariant": True, "bias": True}, "bias cannot be combined with equivariant"),
        ({"equivariant": True, "mode": "constant"}, "mode cannot be 'constant'"),
    ],
)
def test_invalid_architecture_raises(options, message):
    with pytest.raises(ValueError, match=message):
        mm.FilterNet(**options)


def test_inconsistent_layers_raise(rng):
    net, image = make_multichannel_net(rng, channels=4), np.ones((9, 9))
    first, middle, last = net.layers
    for layers, message in [
        ([first, first, last], r"layers\[1\] must have 4 input channels, or 5 .*, not 1"),
        ([first, middle], "last layer must have as many output channels"),
    ]:
        net.layers = layers
        with pytest.raises(ValueError, match=message):
            net(image)


def assert_equivariant(run_on_backend, net, signal):
    """`signal` spans 100, so the tolerance is 0.15% of it."""
    expected = run_on_backend(net, signal)
    for gain, offset in (1, 30_000), (1, -30_000), (0.01, -0.5), (655, 0):
        result = run_on_backend(net, np.float32(gain) * signal + np.float32(offset))
        np.testing.assert_allclose((result - offset) / gain, expected, rtol=0, atol=0.15)


@pytest.mark.parametrize("input_channels", [1, 3])
def test_equivariance_holds_before_and_after_training(run_on_backend, colour_photo, input_channels):
    options = {"channels": 4, "input_channels": input_channels, "skip": True, "equivariant": True}
    net = mm.FilterNet(["convex", "concave", "convex"], 3, 4, **options)
    signal = np.rint(colour_photo[:20, :24] / np.float32(2.55))
    assert_equivariant(run_on_backend, net, signal)
    initial = flatten_parameters(net)
    net.fit(colour_photo, degrade=mm.GaussianNoise(0.1), steps=100, patch=16, batch=2, rng=0)
    assert np.abs(flatten_parameters(net) - initial).max() > 0.05
    assert_equivariant(run_on_backend, net, signal)


@pytest.mark.parametrize("optimizer", ["full", "eigenbasis", "diagonal"])
def test_training_keeps_unit_sums_and_zero_bias(photo, optimizer):
    net = mm.FilterNet(window=3, units=4, channels=2, equivariant=True)
    net.fit(photo, photo // 2, optimizer=optimizer, **QUICK_FIT)
    for layer in net.layers:
        np.testing.assert_allclose(layer.weights.sum(axis=(2, 3, 4)), 1, atol=1e-6)
        assert not layer.bias.any()


def test_eigenbasis_trains_deep_net_faster_than_full_matrix(photo):
    def compute_final_loss(optimizer):
        net = mm.FilterNet(["convex", "concave"] * 3, 3, 2, channels=4, skip=True, equivariant=True)
        options = {"steps": 600, "patch": 24, "batch": 4, "optimizer": optimizer, "rng": 0}
        return net.fit(photo, degrade=mm.GaussianNoise(0.1), **options).loss[-200:].mean()

    assert compute_final_loss("eigenbasis") < 0.98 * compute_final_loss("full")


def test_hidden_channels_of_equivariant_net_start_near_image(photo):
    net = mm.FilterNet(["convex"] * 3, 5, 2, channels=4, skip=True, equivariant=True)
    hidden = mm.convex_filter(photo[None], net.layers[0].weights, channel_axis=0)
    assert np.abs(hidden - photo).mean() < 2


def test_edited_equivariant_net_stays_equivariant(rng):
    net = make_multichannel_net(rng, channels=2, equivariant=True)
    net.layers[0].weights[...] *= 2
    assert_close(net(np.full((9, 9), 500.0)), np.full((9, 9), 500.0))
    net.layers[0].bias[0, 0] = 1
    with pytest.raises(ValueError, match="bias must be zero"):
        net(np.ones((9, 9)))


@pytest.mark.parametrize("offset", [30_000, -50])
def test_equivariant_fit_does_not_depend_on_offset(photo, rng, offset):
    clean = photo[100:200, 200:300] / 2.55
    noisy = clean + rng.normal(0, 10, clean.shape)

    def compute_trained_error(offset):
        net = mm.FilterNet(window=3, units=4, channels=2, equivariant=True)
        net.fit(noisy + offset, clean + offset, **QUICK_FIT | {"steps": 300})
        return np.sqrt(np.mean((net(noisy) - clean) ** 2))

    assert compute_trained_error(offset) == pytest.approx(compute_trained_error(0), rel=0.03)
    assert compute_trained_error(offset) < 6


def test_colour_net_learns_to_mix_channels(colour_photo):
    targets = colour_photo[..., [2, 0, 1]]
    net = mm.FilterNet(["convex"], 1, 1, input_channels=3, equivariant=True)
    net.fit(colour_photo, targets, steps=600, learning_rate=0.4, patch=16, batch=2, rng=0)
    assert_close(net.layers[0].weights[:, 0, :, 0, 0], np.eye(3)[[2, 0, 1]], 0.02)


def test_degrade_function_gets_colour_patches(colour_photo):
    shapes = set()

    def swap_channels(patch):
        shapes.add(patch.shape)
        return patch[..., ::-1]

    net = mm.FilterNet(["convex"], 1, 1, input_channels=3)
    net.fit(
        colour_photo, degrade=swap_channels, steps=600, learning_rate=0.4, patch=16, batch=2, rng=0
    )
    assert shapes == {(16, 16, 3)}
    assert mm.metrics.psnr(net(colour_photo[..., ::-1]), colour_photo) > 40


def test_dead_units_are_reinitialized_in_every_channel(photo):
    net = mm.FilterNet(["convex", "convex"], 3, 4, channels=3, bias=True)
    net.layers[0].bias[[0, 1, 2], [1, 3, 0]] = -9
    net.fit(photo, degrade=mm.Pepper(0.3), **QUICK_FIT | {"steps": 200})
    assert net.layers[0].bias.min() > -1


def test_prune_keeps_units_that_any_channel_needs(run_on_plain_backend, rng):
    net = make_multichannel_net(rng, 2, units=4, channels=2, input_channels=3, skip=True, bias=True)
    net.layers[0].bias[[0, 0, 1], [0, 2, 3]] = -9
    image = rng.random((20, 20, 3), np.float32)
    expected, usage = net(image), net.wins(image)
    assert (usage[0] > 0).tolist() == [[False, True, False, True], [True, True, True, False]]
    removed = []
    run_on_plain_backend(lambda x: removed.append(net.prune(x)), image)
    assert (removed, net.layers[0].weights.shape[:2]) == ([2], (2, 3))
    assert_close(net(image), expected)


def test_colour_layers_serve_only_rgb_images(rng, tmp_path):
    net = make_grey_and_colour_net(rng, equivariant=True)
    grey_net, colour_net = net.extract_variant(1), net.extract_variant(3)
    assert (grey_net.input_channels, colour_net.input_channels) == (1, 3)
    net.save(tmp_path / "net.npz")
    image = rng.random((14, 16, 4), np.float32)
    for model in (
        net,
        mm.load(tmp_path / "net.npz"),
        pickle.loads(pickle.dumps(net)),
        copy.copy(net),
    ):
        assert repr(model) == f"{grey_net!r}\nFor RGB: {colour_net!r}"
        np.testing.assert_array_equal(model(image), colour_net(image))
        np.testing.assert_array_equal(model(image[..., 0]), grey_net(image[..., 0]))
        assert_close(model(image, channel_axis=-1), grey_net(image, channel_axis=-1))


def test_fit_trains_colour_layers_or_removes_them(rng, colour_photo, tmp_path):
    net = make_grey_and_colour_net(rng, equivariant=True)
    grey_net, colour_net = net.extract_variant(1), net.extract_variant(3)
    options = QUICK_FIT | {"degrade": mm.GaussianNoise(0.1)}
    images = [colour_photo[..., 0], colour_photo]
    net.fit(images, checkpoint=tmp_path / "state.npz", **options)
    grey_net.fit(images, **options)
    colour_net.fit(colour_photo, **options)
    for variant, expected in (net, grey_net), (net.extract_variant(3), colour_net):
        np.testing.assert_array_equal(flatten_parameters(variant), flatten_parameters(expected))
    assert net.trained_steps == 30
    net.fit(colour_photo[..., 0], **options)
    assert net.colour_layers is None
