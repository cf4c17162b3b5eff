"""The restoration pipeline: masks, the initialisation of missing pixels, and its locality."""

import numpy as np
import pytest
import skimage.data

import maxmorph as mm
from maxmorph._filter_net import array_ops
from tests.support.filter_nets import (
    compute_multichannel_network,
    make_identity_inpainter,
    make_multichannel_net,
)
from tests.support.generators import make_random_net
from tests.support.reference_models import assert_close


def make_holes(rng, shape, density=0.3):
    """Return a mask with small, medium and large holes, one of them in a corner."""
    mask = rng.random(shape) < density
    mask[5:14, 20:30] = mask[-22:, -25:] = True
    return mask


@pytest.mark.parametrize("radius", [5, 8, 12, 20, 40, 80])
def test_hole_in_ramp_is_filled_with_ramp(radius):
    y, x = np.mgrid[:200, :200]
    ramp, hole = (800 + 2 * x + y).astype(np.float32), (y - 100) ** 2 + (x - 100) ** 2 < radius**2
    result = make_identity_inpainter()(np.where(hole, 0, ramp), missing=hole)
    assert np.abs(result - ramp).max() < 0.7 + radius / 50


def test_small_holes_take_inverse_distance_mean(rng):
    image, missing = rng.random((9, 9), np.float32), rng.random((9, 9)) < 0.5
    missing[4, 4] = True
    y, x = np.mgrid[-4:5, -4:5]
    weights = np.maximum(x**2 + y**2, 1.0) ** -2 * ~missing
    result = make_identity_inpainter()(image, missing=missing)
    assert result[4, 4] == pytest.approx(np.average(image, weights=weights), rel=1e-6)


@pytest.mark.parametrize("density", [0.3, 0.9, 0.995])
def test_interpolation_is_equivariant_and_bounded(run_on_plain_backend, rng, density):
    net, image = make_identity_inpainter(), np.rint(100 * rng.random((40, 50), np.float32))
    missing = make_holes(rng, image.shape, density)
    expected = net(image, missing=missing)
    assert image[~missing].min() - 0.01 <= expected.min() <= expected.max() <= 100.01
    result = run_on_plain_backend(net, image + 30_000, missing=missing)
    np.testing.assert_allclose(result - 30_000, expected, rtol=0, atol=0.1)


def test_layers_restore_known_pixels_of_interpolated_input(run_on_backend, rng):
    options = {"equivariant": True, "keep_undamaged": True}
    net = make_multichannel_net(rng, channels=4, input_channels=3, skip=True, **options)
    image, missing = rng.random((3, 20, 24), np.float32), rng.random((3, 20, 24)) < 0.5
    image[:, :6] = 0  # known pixels may be zero
    initial = make_identity_inpainter()(image, missing=missing, channel_axis=0)
    result = run_on_backend(net, image, missing=missing, channel_axis=0)
    assert_close(result, compute_multichannel_network(net, initial, missing))
    np.testing.assert_array_equal(result[~missing], image[~missing])


@pytest.mark.parametrize("interpolate", [False, True])
def test_nan_infinity_and_masked_pixels_count_as_missing(rng, interpolate):
    net = make_random_net(rng, window=(3, 3), keep_undamaged=True, interpolate=interpolate)
    image = 0.1 + 0.8 * rng.random((40, 50), np.float32)
    missing = make_holes(rng, image.shape)
    expected = net(image, missing=missing)
    np.testing.assert_array_equal(net(np.where(missing, np.nan, image)), expected)
    masked = np.ma.array(np.where(missing, np.float32(-9999), image), mask=missing)
    result = net(masked)
    assert not result.mask.any()
    np.testing.assert_array_equal(result, expected)
    net = make_identity_inpainter()
    infinite = np.where(missing, np.inf, image)
    np.testing.assert_array_equal(net(infinite), net(image, missing=missing))


def test_denoiser_keeps_invalid_pixels_without_spreading_them(run_on_plain_backend, rng):
    net = make_multichannel_net(rng, window=7, channels=2, equivariant=True)
    missing = make_holes(rng, (40, 50), 0.05)
    image = np.where(missing, np.float32(np.nan), np.float32(30_000))
    result = run_on_plain_backend(net, image)
    np.testing.assert_allclose(result, image, rtol=0, atol=0.1)
    masked = net(np.ma.array(np.where(missing, -9999, 500).astype(np.int16), mask=missing))
    np.testing.assert_array_equal(masked.mask, missing)
    np.testing.assert_array_equal(masked.data, np.where(missing, -9999, 500))


def test_plane_without_known_pixel_stays_nan():
    stack = np.stack([np.full((20, 20), np.nan), np.pad([[7.0]], (0, 19), constant_values=np.nan)])
    result = make_identity_inpainter()(stack)
    assert np.isnan(result[0]).all()
    assert_close(result[1], np.full((20, 20), 7.0))


@pytest.mark.parametrize("side", [7, 14, 30])
def test_net_that_starts_from_zeros_fills_wide_holes(side):
    y, x = np.mgrid[:70, :80]
    image, hole = (60 + y + x // 2).astype(np.uint8), np.zeros((70, 80), bool)
    hole[9 : 9 + side, 12 : 12 + side] = True
    result = mm.FilterNet(window=3, units=9, keep_undamaged=True)(image, missing=hole)
    assert np.abs(result.astype(int) - image).max() <= 2


def test_net_that_starts_from_zeros_rejects_signed_data_without_mask(rng):
    image = rng.normal(size=(40, 40))
    with pytest.raises(ValueError, match="negative pixels"):
        mm.FilterNet(window=3, units=9, keep_undamaged=True)(image)
    np.testing.assert_array_equal(make_identity_inpainter()(image), image)


@pytest.mark.parametrize("dtype", [np.int16, np.float32])
@pytest.mark.parametrize("offset", [-1000, -50, 30_000])
def test_net_that_starts_from_zeros_interpolates_offset_data(
    run_on_plain_backend, rng, dtype, offset
):
    net = make_random_net(rng, window=(3, 3), keep_undamaged=True, bias=False)
    image, missing = (offset + rng.integers(100, size=(30, 40))).astype(dtype), np.zeros((30, 40))
    missing[::2, ::2] = 1  # this covers every sample of a regular subsampling
    result = run_on_plain_backend(net, image, missing=missing)
    expected = make_identity_inpainter()(image, missing=missing)
    np.testing.assert_allclose(result, expected, rtol=0, atol=1 if dtype is np.int16 else 0.02)


def test_offset_regions_are_local(rng):
    da = pytest.importorskip("dask.array")
    net = make_random_net(rng, window=(3, 3), keep_undamaged=True, bias=False)
    plain = rng.integers(1, 100, size=(30, 420)).astype(np.int32)
    plain[::9, ::9] = -5  # an undershoot, which is not signed data
    image, missing = plain.copy(), rng.random(plain.shape) < 0.3
    image[:, :90] += 30_000
    image[:, -50:] -= 60
    result = net(image, missing=missing)
    np.testing.assert_array_equal(result[:, 130:330], net(plain, missing=missing)[:, 130:330])
    assert np.abs(result - make_identity_inpainter()(image, missing=missing))[:, 130:330].max() > 9
    lazy = net(da.from_array(image, (30, 70)), missing=missing)
    np.testing.assert_allclose(lazy.compute(scheduler="synchronous"), result, rtol=0, atol=1)


@pytest.mark.parametrize("is_lazy", [False, True])
def test_inpainting_keeps_mask_of_alpha_and_of_empty_planes(rng, is_lazy):
    mask = rng.random((2, 12, 14, 4)) < 0.2
    mask[1, ..., 1] = True
    image = np.ma.array(np.full(mask.shape, 500, np.uint16), mask=mask)
    if is_lazy:
        image = pytest.importorskip("dask.array").from_array(image, 7, asarray=False)
    result = make_identity_inpainter()(image)
    result = result.compute(scheduler="synchronous") if is_lazy else result
    expected = np.zeros_like(mask)
    expected[1, ..., 1], expected[..., 3] = True, mask[..., 3]
    np.testing.assert_array_equal(result.mask, expected)
    assert (result.compressed() == 500).all()


def test_dask_reads_integer_image_once_if_mask_has_no_large_hole(rng):
    da = pytest.importorskip("dask.array")
    image, reads = rng.integers(1, 255, (90, 80), np.uint8), []
    net, missing = make_identity_inpainter(), rng.random(image.shape) < 0.9

    def read_chunk(chunk):
        reads.append(chunk.size)
        return chunk

    lazy = da.from_array(image, (45, 80)).map_blocks(read_chunk, meta=image[:0, :0])
    result = net(lazy, missing=missing).compute(scheduler="synchronous")
    np.testing.assert_allclose(result, net(image, missing=missing), rtol=0, atol=1)
    assert sum(reads) == image.size


@pytest.mark.parametrize("interpolate", [False, True])
@pytest.mark.parametrize("keep_undamaged", [False, True])
def test_halo_bounds_result_with_mask(rng, interpolate, keep_undamaged):
    options = {"interpolate": interpolate, "keep_undamaged": keep_undamaged, "bias": False}
    net = make_random_net(rng, window=(3, 3), **options)
    image, missing = 1000 + 40 * rng.random((210, 210), np.float32), rng.random((210, 210)) < 0.9
    missing[100:112, 95:109] = True
    tile = np.s_[100 - net.halo : 110 + net.halo, 100 - net.halo : 110 + net.halo]
    result = net(image[tile], missing=missing[tile])[net.halo : -net.halo, net.halo : -net.halo]
    assert_close(result, net(image, missing=missing)[100:110, 100:110], 2e-6)


def test_bands_do_not_change_result(rng, monkeypatch):
    image, missing = rng.random((120, 40), np.float32), make_holes(rng, (120, 40), 0.85)
    denoiser = make_multichannel_net(rng, equivariant=True)

    def compute_results():
        inpainted = [make_identity_inpainter()(image, missing=x) for x in (missing, image < 0.3)]
        return [
            *inpainted,
            make_identity_inpainter()(image * ~missing),
            denoiser(np.where(missing, np.nan, image)),
        ]

    expected = compute_results()
    monkeypatch.setattr(array_ops, "_BAND_PIXELS", 1)
    monkeypatch.setattr(array_ops, "_MIN_BAND_ROWS", 17)
    np.testing.assert_allclose(compute_results(), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("input_channels", [1, 3])
def test_training_improves_on_interpolation(input_channels):
    clean, test_image = skimage.data.chelsea(), skimage.data.astronaut()[40:140, 160:280].clip(1)
    options = {"equivariant": True, "keep_undamaged": True, "input_channels": input_channels}
    net = mm.FilterNet(window=5, units=3, channels=3, skip=True, **options)
    net.fit(clean, degrade=mm.Pepper(0.6), steps=400, patch=24, batch=4, rng=0)
    damaged = mm.Pepper(0.6)(test_image, rng=0)
    interpolated_psnr = mm.metrics.psnr(make_identity_inpainter()(damaged), test_image)
    assert mm.metrics.psnr(net(damaged), test_image) > interpolated_psnr + 0.5


def test_patch_without_known_pixel_keeps_loss_finite(photo):
    net = mm.FilterNet(window=3, units=2, equivariant=True, keep_undamaged=True)
    history = net.fit(photo, degrade=mm.Pepper(1), steps=3, patch=20, batch=2, rng=0)
    assert np.isfinite(history.loss).all()


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
@pytest.mark.parametrize("interpolate", [False, True])
@pytest.mark.parametrize("source", ["mask", "nan", "masked array"])
def test_dask_result_does_not_depend_on_chunks(rng, mode, interpolate, source):
    da = pytest.importorskip("dask.array")
    options = {"mode": mode, "interpolate": interpolate, "keep_undamaged": True}
    net = make_multichannel_net(rng, 1, input_channels=3, **options)
    image = np.cumsum(rng.random((190, 130, 4), np.float32), axis=0) + 1
    hole = np.zeros(image.shape[:2], bool)
    hole[10:175, 15:] = True
    image[..., :3] *= rng.random((190, 130, 1)) < 0.8
    holes = np.dstack([hole, hole, hole, np.zeros_like(hole)])
    arguments = {"missing": hole} if source == "mask" else {}
    if source == "nan":
        image[holes] = np.nan
    elif source == "masked array":
        image = np.ma.array(image, mask=holes)
    result = net(da.from_array(image, (63, 65, 2), asarray=False), **arguments)
    actual, expected = result.compute(scheduler="synchronous"), net(image, **arguments)
    assert_close(np.ma.filled(actual, -1), np.ma.filled(expected, -1))


def test_dask_pyramid_of_several_lazy_levels_matches_numpy(rng):
    da = pytest.importorskip("dask.array")
    image = np.cumsum(rng.random((2, 1230, 21), np.float32), axis=1) + 1
    image[:, 30:1150] = np.nan
    net = make_identity_inpainter()
    result = net(da.from_array(image, (1, 250, 21))).compute(scheduler="synchronous")
    assert_close(result, net(image))


def test_dask_denoiser_keeps_invalid_pixels(rng):
    da = pytest.importorskip("dask.array")
    net = make_multichannel_net(rng, channels=2, equivariant=True)
    image, missing = rng.random((60, 70), np.float32), make_holes(rng, (60, 70))
    for invalid in np.where(missing, np.nan, image), np.ma.array(image, mask=missing):
        result = net(da.from_array(invalid, 25, asarray=False)).compute(scheduler="synchronous")
        expected = np.ma.filled(net(invalid), np.nan)
        np.testing.assert_allclose(np.ma.filled(result, np.nan), expected, rtol=0, atol=2e-5)
