"""The detection of `keep_undamaged` in interpolating nets, and the gate of nets without `fills`."""

import dask.array as da
import numpy as np
import pytest
import torch
from PIL import Image

import maxmorph as mm
import maxmorph.onnx
import maxmorph.torch
from maxmorph._filter_net import tiled_inference
from tests.export.test_onnx import make_session_runner
from tests.support.filter_nets import QUICK_FIT, make_identity_inpainter

ALL_FILLS = [("black",), ("white",), ("black", "white"), ()]


def make_detecting_net(fills):
    """Return a net that only interpolates or, without `fills`, takes the mean of 8 neighbours."""
    net = make_identity_inpainter()
    net.fills = fills
    if not fills:
        weights = np.float32([[[1, 1, 1], [1, 0, 1], [1, 1, 1]]]) / 8
        net.layers = [mm.Layer("convex", weights, np.zeros(1, np.float32))]
    return net


@pytest.fixture
def clean(photo):
    return photo[60:170, 180:300] // 2 + 60


@pytest.fixture
def page():
    return mm.Text(size=13)(np.full((110, 120), 255, np.uint8), rng=0)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (256, 0), (16, 0), (3, 20_000)])
@pytest.mark.parametrize("p", [0.03, 0.5, 0.9])
@pytest.mark.parametrize("kind", [mm.Pepper, mm.SaltAndPepper])
def test_impulses_are_found_at_any_scale_and_offset(clean, kind, p, scale, offset):
    noisy = kind(p)(clean, rng=0)
    image = noisy.astype(np.uint16) * scale + offset
    is_changed = make_detecting_net(kind(p).fills)(image) != image
    np.testing.assert_array_equal(is_changed, noisy != clean)


def test_sparse_impulses_are_found(clean):
    noisy = clean.copy()
    noisy[20, 20], noisy[80, 90:92], noisy[100, 10] = 0, 255, 255
    is_changed = make_detecting_net(("black", "white"))(noisy) != noisy
    np.testing.assert_array_equal(is_changed, noisy != clean)


@pytest.mark.parametrize("fills", ALL_FILLS[:3])
def test_clipped_highlights_and_saturated_lines_are_kept(clean, fills):
    image = np.dstack([clean, clean, clean])
    image[30], image[:, 50:53], image[70:74, 80:86] = (255, 0, 0), (0, 0, 255), (255, 255, 90)
    np.testing.assert_array_equal(make_detecting_net(fills)(image), image)


@pytest.mark.parametrize("fills", ALL_FILLS)
def test_bilevel_page_is_refused(page, fills):
    page = 255 - page if fills == ("white",) else page
    for image in page, page > 0, page / 255, page // 2 + 20, np.dstack([page] * 3):
        with pytest.raises(ValueError, match=r"bilevel.*operator.*missing"):
            make_detecting_net(fills)(image)
    missing = np.eye(*page.shape, dtype=bool)
    result = make_detecting_net(fills)(page, missing=missing)
    np.testing.assert_array_equal(result[~missing], page[~missing])


@pytest.fixture(params=["text", "fine print", "dithering"])
def bilevel_page(request, page, clean):
    if request.param == "dithering":
        return np.array(Image.fromarray(clean).convert("1").convert("L"))
    return page if request.param == "text" else mm.Text(size=8)(page | 255, rng=0)


@pytest.mark.parametrize("fills", ALL_FILLS)
def test_bilevel_page_is_kept_where_it_cannot_be_refused(bilevel_page, fills):
    net, batch = make_detecting_net(fills), bilevel_page[None, None] / np.float32(255)
    np.testing.assert_array_equal(net(da.from_array(bilevel_page, 60)).compute(), bilevel_page)
    colour_page = np.dstack([bilevel_page] * 3)
    np.testing.assert_array_equal(net(da.from_array(colour_page, (60, 50, 2))), colour_page)
    np.testing.assert_array_equal(make_session_runner(maxmorph.onnx.from_net(net))(batch), batch)


@pytest.mark.parametrize("max_tile_samples", [1 << 20, 1])
def test_bilevel_page_in_stack_is_kept(
    run_on_plain_backend, monkeypatch, bilevel_page, clean, max_tile_samples
):
    monkeypatch.setattr(tiled_inference, "_MAX_TILE_SAMPLES", max_tile_samples)
    net, stack = make_detecting_net(("black",)), np.stack([bilevel_page, mm.Pepper(0.2)(clean, 0)])
    result = run_on_plain_backend(net, stack)
    np.testing.assert_array_equal(result[0], bilevel_page)
    assert result[1].min() > 0


def test_dask_keeps_bilevel_page_with_grey_alpha(bilevel_page, clean):
    image = da.from_array(np.dstack([bilevel_page] * 3 + [clean]), (60, 50, 3))
    result = make_detecting_net(("black",))(image)
    assert result.chunks == image.chunks
    np.testing.assert_array_equal(result, image)


def test_dask_keeps_bilevel_page_with_grey_masked_pixels(bilevel_page):
    mask = np.eye(*bilevel_page.shape, dtype=bool)
    image = np.ma.array(np.where(mask, np.uint8(128), bilevel_page), mask=mask)
    result = make_detecting_net(("black",))(da.from_array(image, 60, asarray=False)).compute()
    np.testing.assert_array_equal(result[~mask], bilevel_page[~mask])


def test_dask_fills_masked_chunks_of_zeros(clean):
    mask = np.kron(np.eye(3), np.ones((30, 30))) > 0
    net, image = make_detecting_net(("black",)), np.ma.array(clean[:90, :90] * ~mask, mask=mask)
    result = net(da.from_array(image, 30, asarray=False)).compute()
    np.testing.assert_allclose(result, net(image), atol=1)


@pytest.mark.parametrize("max_tile_samples", [1 << 20, 1])
def test_fourth_channel_is_restored_beside_three_empty_ones(monkeypatch, clean, max_tile_samples):
    monkeypatch.setattr(tiled_inference, "_MAX_TILE_SAMPLES", max_tile_samples)
    image = np.stack([np.zeros_like(clean)] * 3 + [mm.Pepper(0.2)(clean, 0)])
    assert make_detecting_net(("black",))(image, channel_axis=0)[3].min() > 0


def test_noise_on_white_margin_is_removed_in_every_chunk(photo):
    image = np.pad(photo[:200, :200] | 1, 200, constant_values=255)
    noisy = da.from_array(mm.Pepper(0.2)(image, 0), 100)
    assert make_detecting_net(("black",))(noisy).min().compute() > 0


@pytest.mark.parametrize("name", ["pepper", "salt-and-pepper", "text", "impulse"])
def test_tiles_give_result_of_whole_image(monkeypatch, photo, name):
    degrade = {"pepper": mm.Pepper(0.8), "text": mm.Text()}.get(name, mm.SaltAndPepper(0.3))
    net, noisy = mm.load(name), degrade(np.hstack([photo[:60]] * 3) / np.float32(255), 0)
    expected = net(noisy), net(noisy.T)
    monkeypatch.setattr(tiled_inference, "_MAX_TILE_SAMPLES", 1)
    np.testing.assert_allclose(net(noisy), expected[0], atol=1e-4)
    np.testing.assert_allclose(net(noisy.T), expected[1], atol=1e-4)


@pytest.mark.parametrize("size", [9, 30, 100])
@pytest.mark.parametrize("p", [0.01, 0.5])
def test_noise_on_constant_image_is_not_a_page(size, p):
    image = np.full((size, size), 200, np.uint8)
    np.testing.assert_array_equal(make_detecting_net(("black",))(mm.Pepper(p)(image, 0)), image)


def test_zeros_of_signed_integers_are_not_damage(rng):
    with pytest.raises(ValueError, match=r"negative.*missing"):
        make_detecting_net(("black",))(rng.normal(0, 30, (40, 40)).astype(np.int16))


@pytest.mark.parametrize("dtype", ["f8", "i4"])
def test_gate_keeps_every_bit_where_corrections_are_small(dtype):
    image = (np.add.outer(np.arange(40), np.arange(50)) * 1_000_003).astype(dtype)
    image[20, 20] += 15_000_000
    is_changed = (make_detecting_net(())(image) != image)[2:-2, 2:-2]
    assert is_changed[18, 18]
    assert is_changed.sum() <= 9


@pytest.mark.parametrize("fills", ALL_FILLS)
def test_back_ends_agree(run_on_plain_backend, clean, page, fills):
    noisy = mm.SaltAndPepper(0.2)(np.stack([clean, clean[::-1]]), rng=0)
    batch, net = (
        np.concatenate([noisy // 2 + 9, noisy, page[None]])[:, None],
        make_detecting_net(fills),
    )
    expected = net(batch, channel_axis=1).astype(int)
    assert (expected != batch)[:4].any(axis=(1, 2, 3)).all()
    assert np.abs(run_on_plain_backend(net, batch, channel_axis=1) - expected).max() <= 1


@pytest.mark.parametrize("fills", ALL_FILLS)
def test_exported_and_chunked_nets_agree(clean, page, fills):
    noisy = mm.SaltAndPepper(0.2)(np.vstack([clean, clean[::-1]]), rng=0)
    batch = np.stack([noisy // 2 + 9, np.vstack([noisy[:110], page])])[:, None]
    net = make_detecting_net(fills)
    expected = net(batch, channel_axis=1).astype(int)
    results = [
        make_session_runner(maxmorph.onnx.from_net(net, dtype="uint8"))(batch),
        net(da.from_array(batch, (1, 1, 100, 70)), channel_axis=1).compute(),
    ]
    for result in results:
        assert np.abs(result - expected).max() <= 1
    floats = batch / np.float32(255)
    result = maxmorph.torch.from_net(net)(torch.from_numpy(floats)).detach().numpy()
    np.testing.assert_allclose(result, net(floats, channel_axis=1), atol=1e-5)


def test_pairs_without_black_damage_train_a_gated_net(clean, tmp_path):
    noisy = mm.Salt(0.05)(clean, rng=0)
    net = mm.FilterNet(["concave", "convex"], window=3, units=9, keep_undamaged=True)
    net.fit(noisy, clean, **QUICK_FIT)
    net.save(tmp_path / "net.npz")
    net = mm.load(tmp_path / "net.npz")
    assert net.fills == ()
    assert mm.metrics.psnr(net(noisy), clean) > mm.metrics.psnr(noisy, clean) + 8
    assert (net(noisy) == noisy).mean() > 0.5
