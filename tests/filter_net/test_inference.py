"""Calls of one-channel nets."""

import copy
import pickle

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import ndimage

import maxmorph as mm
from maxmorph._diagnostics.reference import PAD_MODES
from tests.support import generators, reference_models
from tests.support.generators import make_random_net
from tests.support.reference_models import assert_close


@given(
    generators.random_generators,
    st.lists(generators.layer_kinds, min_size=1, max_size=5),
    generators.border_modes,
)
def test_random_nets_match_reference(run_on_backend, rng, layers, mode):
    window, keep_undamaged = tuple(rng.integers(1, 12, 2)), bool(rng.integers(2))
    net = make_random_net(
        rng, layers, window, rng.integers(1, 20), mode=mode, keep_undamaged=keep_undamaged
    )
    image = mm.Pepper(0.5)(rng.random(rng.integers(1, rng.choice([6, 50]), 2)), rng)
    assume(image.any())  # an image of zeros alone is a uniform region
    expected = reference_models.compute_network(net, image)
    # Where the weights cancel, the documented error is relative to the input's scale.
    scale = max(np.abs(expected).max(), 0.01 * image.max())
    np.testing.assert_allclose(run_on_backend(net, image), expected, rtol=0, atol=2e-5 * scale)


@pytest.mark.parametrize("mode", PAD_MODES)
@pytest.mark.parametrize(
    ("shape", "window", "units"),
    [((730, 790), (6, 7), 10), ((97, 2049), (2, 2), 2), ((200, 40, 50), (5, 4), 9)],
)
def test_result_is_continuous_across_blocks(rng, mode, shape, window, units):
    layers = ["convex", "concave", "convex"]
    net = make_random_net(rng, layers, window, units, mode=mode, keep_undamaged=True)
    image = mm.Pepper(0.7)(rng.random(shape, np.float32), rng)
    assert_close(net(image), reference_models.compute_network(net, image))


def test_net_starts_as_alternating_sequential_filter(rng):
    image = rng.random((50, 60), np.float32)
    for first in "opening", "closing":
        net = mm.FilterNet.alternating_sequential([3, 5], 5, 25, first=first)
        expected = mm.ndimage.alternating_sequential_filter(image, [3, 5], first=first)
        assert_close(net(image), expected, 5e-3)


@pytest.mark.parametrize("window", [(5, 5), (2, 6)])
def test_halo_is_minimal_for_tiling(rng, window):
    net, image = make_random_net(rng, window=window), rng.random((80, 80), np.float32)
    expected = net(image)[30:50, 30:50]

    def filter_tile(halo):
        return net(image[30 - halo : 50 + halo, 30 - halo : 50 + halo])[halo:-halo, halo:-halo]

    assert_close(filter_tile(net.halo), expected)
    assert np.abs(filter_tile(net.halo - 1) - expected).max() > 1e-3


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        (["convex", "concave"], ndimage.grey_closing),
        (["concave", "convex"], ndimage.grey_opening),
        (["convex"], ndimage.grey_dilation),
        (["dilation", "erosion"], ndimage.grey_closing),
    ],
)
def test_default_net_starts_as_exact_flat_morphology(rng, layers, expected):
    image = rng.random((120, 130), np.float32)
    np.testing.assert_array_equal(mm.FilterNet(layers)(image), expected(image, 7))


@pytest.mark.parametrize(
    ("pairs", "window", "units", "side"), [(1, 11, 48, 5), (1, (4, 9), 60, 3), (3, 11, 49, 7)]
)
def test_other_nets_start_near_largest_closing(rng, pairs, window, units, side):
    image = rng.random((60, 70), np.float32)
    net = mm.FilterNet(["convex", "concave"] * pairs, window, units)
    assert_close(net(image), ndimage.grey_closing(image, side), 2e-3)
    assert all(len(np.unique(layer.weights, axis=0)) == units for layer in net.layers)


@pytest.mark.parametrize("window", [(3, 5), (19, 17)])
def test_layer_structure_matches_scipy(run_on_backend, rng, window):
    net, image = make_random_net(rng, ["dilation", "erosion"], window, 400), rng.random((40, 50))
    dilated = ndimage.grey_dilation(image, structure=net.layers[0].structure)
    assert_close(
        run_on_backend(net, image), ndimage.grey_erosion(dilated, structure=net.layers[1].structure)
    )


SCALES = [("u1", 255), ("u2", 65535), ("u2", 4095), ("f4", 1), ("f8", 255), ("i2", 32767)]


@pytest.mark.parametrize(("dtype", "data_range"), SCALES)
@pytest.mark.parametrize("bias", [True, False])
def test_result_scales_with_data_range(rng, photo, dtype, data_range, bias):
    net = make_random_net(rng, bias=bias)
    normalized = photo[:100, :100] / 400
    image = (normalized * data_range + 0.5 * (dtype[0] != "f")).astype(dtype)
    options = {}
    if bias and (dtype, data_range) in [("u2", 4095), ("f8", 255)]:
        with pytest.raises(ValueError, match="data_range"):
            net(image)
        options = {"data_range": data_range}
    result = net(image, **options)
    assert result.dtype == dtype
    assert_close(
        result / data_range, np.maximum(reference_models.compute_network(net, normalized), 0), 0.02
    )


def test_range_check_accepts_dark_images_and_hot_pixels(rng):
    net = make_random_net(rng)
    dark, hot = np.full((100, 100), 3, np.uint8), rng.random((100, 100))
    hot[0, 0], hot[0, 1] = 1e30, np.nan
    assert (
        np.abs(net(dark) - np.maximum(reference_models.compute_network(net, dark, 255), 0)).max()
        < 0.51
    )
    assert_close(net(hot)[20:], reference_models.compute_network(net, hot)[20:])
    assert net(np.zeros((9, 9), np.uint16)).dtype == np.uint16


@pytest.mark.parametrize("shape", [(40, 50), (40, 50, 3), (2, 40, 50, 3)])
def test_only_missing_pixels_change(run_on_backend, rng, shape):
    net, image = make_random_net(rng), rng.random(shape)
    missing = rng.random((40, 50)) < 0.2
    mask = np.broadcast_to(missing if len(shape) == 2 else missing[..., None], shape)
    expected = np.where(mask, run_on_backend(net, np.where(mask, 0, image)), image)
    image[mask] = np.nan
    np.testing.assert_array_equal(run_on_backend(net, image, missing=missing), expected)
    np.testing.assert_array_equal(run_on_backend(net, image, missing=mask, out=image), expected)


def test_pickle_deepcopy_and_repr(rng):
    net, image = make_random_net(rng, window=(3, 5), mode="wrap"), rng.random((20, 20))
    for clone in pickle.loads(pickle.dumps(net)), copy.deepcopy(net):
        np.testing.assert_array_equal(clone(image), net(image))
    assert repr(net) == (
        "FilterNet(['convex', 'concave'], window=(3, 5), units=12, bias=None, mode='wrap', "
        "keep_undamaged=False)"
    )
    net.layers[1] = mm.Layer("concave", *generators.make_random_units(rng, 2, (7, 7)))
    assert "window=[(3, 5), (7, 7)], units=[12, 2]" in repr(net)


def test_shallow_copy_shares_only_weights(rng):
    net, image = make_random_net(rng), rng.random((20, 20))
    before, clone = net(image), copy.copy(net)
    assert clone.layers[0].weights is net.layers[0].weights
    clone.layers.pop()
    clone.data_ranges["float"] = 2
    clone.fit(image, image, steps=2)
    np.testing.assert_array_equal(net(image), before)


def test_edits_invalidate_plan(rng):
    net, image = make_random_net(rng), mm.Pepper(0.5)(rng.random((20, 20)), rng)
    float64_layer = mm.Layer("concave", rng.normal(size=(2, 3, 3)), np.zeros(2))
    for edit in (
        lambda: net.layers[0].weights.__imul__(0.5),
        lambda: net.layers[1].bias.fill(0.25),
        lambda: setattr(net, "keep_undamaged", True),
        lambda: net.layers.reverse(),
        lambda: net.layers.append(float64_layer),
        lambda: float64_layer.weights.fill(0.125),
    ):
        net(image)
        edit()
        assert_close(net(image), reference_models.compute_network(net, image))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"layers": "convex"}, TypeError, "layers must be a list"),
        ({"layers": []}, ValueError, "number of layers must be from 1"),
        ({"layers": ["convex", "flat"]}, ValueError, "layers must be one of 'convex'"),
        ({"window": 0}, ValueError, "window must be from 1"),
        ({"window": (3, 3, 3)}, ValueError, "window must be a size or a pair"),
        ({"window": 2.5}, TypeError, "window must be an integer"),
        ({"units": 10**9}, ValueError, "units must be from 1"),
        ({"units": 60_000, "window": 1000}, ValueError, "at most .* parameters"),
        ({"start": 2}, ValueError, "start must be odd"),
        ({"start": 9}, ValueError, "start must be from 1 to 7"),
        ({"start": [1]}, ValueError, "start must have a side for each"),
        ({"bias": "no"}, TypeError, "bias must be True or False"),
        ({"mode": "edge"}, ValueError, "mode must be one of"),
    ],
)
def test_invalid_constructor_argument_raises(options, error, message):
    with pytest.raises(error, match=message):
        mm.FilterNet(**options)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"missing": np.ones((4, 4))}, ValueError, r"missing must have the image's shape \(5, 6\)"),
        ({"data_range": 0}, ValueError, "data_range must be positive"),
        ({"out": np.ones((5, 6, 3), np.float32)}, TypeError, "out must have dtype uint8"),
        ({"channel_axis": 3}, ValueError, "channel_axis must be from -3 to 2"),
    ],
)
def test_invalid_call_argument_raises(options, error, message):
    with pytest.raises(error, match=message):
        mm.FilterNet()(np.ones((5, 6, 3), np.uint8), **options)


def test_assigned_attributes_are_validated():
    net = mm.FilterNet()
    net.layers[1] = mm.Layer("concave", np.ones((5, 3, 3)), np.ones(4))
    with pytest.raises(ValueError, match=r"bias must have shape \(5,\)"):
        net(np.ones((9, 9)))
    with pytest.raises(ValueError, match="mode must be one of"):
        mm.FilterNet().mode = "valid"


@pytest.mark.parametrize("name", ["pepper", "impulse"])
@pytest.mark.parametrize("masked", [(), (40, 50), (2, 40, 50, 4)], ids=str)
def test_alpha_passes_through_unless_axis_is_given(rng, name, masked):
    net, image = mm.load(name), rng.integers(0, 3, (2, 40, 50, 4), np.uint8) * 99
    missing = rng.random(masked) < 0.3 if masked else None
    colour_mask = missing[..., :3] if len(masked) == 4 else missing
    expected = np.concatenate([net(image[..., :3], missing=colour_mask), image[..., 3:]], -1)
    np.testing.assert_array_equal(net(image, missing=missing), expected)
    assert (net(image, missing=missing, channel_axis=-1)[..., 3] != image[..., 3]).any()
    buffer = np.concatenate([image.ravel(), [0]], dtype=np.uint8, casting="unsafe")
    source, out = buffer[:-1].reshape(image.shape), buffer[1:].reshape(image.shape)
    np.testing.assert_array_equal(net(source, missing=missing, out=out), expected)


def test_degradation_and_fit_ignore_alpha(rng):
    image = rng.integers(1, 256, (40, 50, 4), np.uint8)
    expected = np.dstack([mm.SaltAndPepper(0.5)(image[..., :3], rng=0), image[..., 3]])
    np.testing.assert_array_equal(mm.SaltAndPepper(0.5)(image, rng=0), expected)
    with_alpha, without_alpha = (
        mm.FilterNet(window=3, units=9).fit(x, degrade=mm.Pepper(0.5), steps=2, rng=0).loss
        for x in (image, image[..., :3])
    )
    np.testing.assert_array_equal(with_alpha, without_alpha)
