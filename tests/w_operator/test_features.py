"""Each feature against a reference implementation."""

from dataclasses import dataclass

import numpy as np
import pytest
import scipy.ndimage as ndi
from numpy.lib.stride_tricks import sliding_window_view

import maxmorph as mm
from maxmorph import features as f
from maxmorph._feature_graph.executor import GraphExecutor
from maxmorph._feature_graph.graph import FeatureGraph
from maxmorph._feature_graph.input_image import InputImage
from maxmorph._feature_graph.schedule import Schedule
from maxmorph._feature_graph.tiling import Box
from maxmorph.features._base import add_feature


def compute_feature(feature, pixels, box=None):
    """Return the values of `feature` on a grey uint8 image, as (value, row, column)."""
    graph, image = FeatureGraph(), InputImage(pixels[None], (0, 255))
    refs = add_feature(graph, feature, 1)
    executor, box = GraphExecutor(Schedule(graph, refs)), box or image.box
    executor.compute_tile(image, box)
    view = executor.get_feature_view(refs, box)
    table = view.gather_features(*np.indices(box.shape).reshape(2, -1))
    return table.T.reshape(-1, *box.shape).astype(int)


def extract_windows(image, side):
    return sliding_window_view(np.pad(image, side // 2, "symmetric"), (side, side)).astype(float)


def quantize_sqrt(value, offset=0):
    return np.clip(offset + np.sign(value) * np.sqrt(np.abs(value)), 0, 255)


@pytest.fixture
def image(photo):
    return photo[100:170, 200:290]


def test_raw_reads_any_footprint_with_a_stride(image):
    actual = compute_feature(f.Raw([[1, 0], [0, 0], [1, 1]], stride=3), image)
    padded = np.pad(image, 3, "symmetric")
    expected = [padded[:-6, :-6], padded[6:, :-6], padded[6:, 3:-3]]
    np.testing.assert_array_equal(actual, expected)


def test_lbp_bits_are_clockwise_from_north_and_depend_only_on_the_window(instruction_set):
    ring = (0, 1), (0, 2), (1, 2), (2, 2), (2, 1), (2, 0), (1, 0), (0, 0)
    for bit, index in enumerate(ring):
        image = np.full((3, 3), 77, np.uint8)
        image[index] = 78
        assert compute_feature(f.LBP(3), image)[:, 1, 1].tolist() == [128 >> bit]
    flat = compute_feature(f.LBP(5), np.full((9, 70), 77, np.uint8))
    assert (len(flat), flat.any(), f.LBP(5).halo) == (9, False, 2)


def test_moments_against_reference(image, instruction_set):
    windows, (y, x) = extract_windows(image, 5), np.mgrid[-2:3, -2:3] / 2
    moment = lambda w: (windows * w).sum((2, 3))  # noqa: E731
    expected = [image, *(quantize_sqrt(127**2 * moment(w) / moment(1), 128) for w in (x, y))]
    for p, q in (0, 0), (0, 1), (0, 2), (1, 0), (1, 1), (2, 0):
        mean = moment(x**p * y**q) / np.abs(x**p * y**q).sum()
        expected.append(quantize_sqrt(127 * mean, 128) if p % 2 or q % 2 else mean)
    np.testing.assert_allclose(compute_feature(f.Moments(2), image), expected, atol=0.7)


def test_fourier_against_reference(image, instruction_set):
    spectrum = np.abs(np.fft.fft2(extract_windows(image, 7))) / 49
    others = [
        quantize_sqrt(512 * spectrum[..., u, v]) for u, v in [(0, 1), (1, -1), (1, 0), (1, 1)]
    ]
    np.testing.assert_allclose(
        compute_feature(f.Fourier(1), image), [spectrum[..., 0, 0], *others], atol=0.7
    )


@pytest.mark.parametrize("scale", [0.7, 2, 3, 8, 13.5])
def test_smoothing_is_gaussian(image, scale):
    expected = ndi.gaussian_filter(image.astype(float), scale)
    np.testing.assert_allclose(compute_feature(f.Smoothed(scale), image)[0], expected, atol=3)


def test_gradient_and_hessian_of_a_saddle():
    y, x = np.mgrid[-8:9, -8:9]
    image = (100 + x * x - y * y + 2 * x * y + 3 * x).clip(0, 255).astype(np.uint8)
    assert compute_feature(f.Gradient(1), image)[:, 8, 8].tolist() == [
        round(quantize_sqrt(512 * 3)),
        128,
    ]
    eigenvalues = np.linalg.eigvalsh([[2, 2], [2, -2]])[::-1]
    np.testing.assert_allclose(
        compute_feature(f.Hessian(1), image)[:, 8, 8],
        quantize_sqrt(512 * eigenvalues, 128),
        atol=0.6,
    )


def test_gabor_energy_peaks_at_matching_wave_for_any_phase():
    y, x = np.mgrid[:80, :80]
    for orientation, positions in enumerate([x, (x + y) / 2**0.5, y, (y - x) / 2**0.5]):
        for scale, wavelength in enumerate([4, 16]):
            image = (128 + 60 * np.sin(2 * np.pi * positions / wavelength)).astype(np.uint8)
            energies = compute_feature(f.Gabor((4, 16)), image)[1::2, 30:50, 30:50]
            assert (energies.argmax(0) == 4 * scale + orientation).all()
            assert np.ptp(energies[4 * scale + orientation]) < 8


def test_gabor_matches_zero_mean_reference_filter(image, instruction_set):
    y, x = np.mgrid[-6:7, -6:7]
    envelope = np.exp(-2 * (x * x + y * y) / 36)
    envelope /= envelope.sum()
    expected = []
    for angle in np.arange(3) * np.pi / 3:
        wave = np.exp(2j * np.pi * (y * np.sin(angle) + x * np.cos(angle)) / 6)
        response = (extract_windows(image, 13) * envelope * (wave - (wave * envelope).sum())).sum(
            (2, 3)
        )
        expected += [quantize_sqrt(256 * response.real, 128), quantize_sqrt(512 * np.abs(response))]
    np.testing.assert_allclose(compute_feature(f.Gabor(6, 3), image), expected, atol=0.7)


def test_lines_against_reference(image, instruction_set):
    smooth = ndi.gaussian_filter(image.astype(float), 1, radius=3)
    windows, positions = extract_windows(smooth, 9), np.arange(0, 9, 2)
    best = np.maximum(windows[..., 4, positions].mean(-1), windows[..., positions, 4].mean(-1))
    actual = compute_feature(f.Lines(9, 2), image)
    np.testing.assert_allclose(actual[1], quantize_sqrt(256 * (best - smooth), 128), atol=0.7)
    slanted = compute_feature(f.Lines(), 50 + 20 * np.eye(60, dtype=np.uint8))[0]
    assert slanted[30, 30] > 150 > 140 > slanted[30, 35]


@pytest.mark.parametrize("shape", [(1, 1), (2, 3), (5, 70), (66, 4), (64, 128)])
def test_maps_are_mirrored_repeatedly(shape, photo, instruction_set):
    image = photo[200 : 200 + shape[0], 200 : 200 + shape[1]]
    feature = f.Profile(4, window=3, stride=7, of=f.Smoothed(2))
    padded = compute_feature(feature, np.pad(image, feature.halo, "symmetric"))
    inside = (slice(feature.halo, -feature.halo),) * 2
    np.testing.assert_allclose(compute_feature(feature, image), padded[:, *inside], atol=1)


def test_halo_is_independent_of_source():
    assert {f.Raw(9, of=of).halo for of in ("each", "guess", 63)} == {4}


def test_contrast_and_profile_against_reference(image, instruction_set):
    high, low = (
        extreme(image, 7).astype(float) for extreme in (ndi.maximum_filter, ndi.minimum_filter)
    )
    span = high - low + 2
    expected = [quantize_sqrt(255**2 * span / (high + 16)), 255 * (image - low + 1) / span]
    np.testing.assert_allclose(compute_feature(f.Contrast(3), image), expected, atol=0.6)
    steps = ndi.grey_erosion, ndi.grey_opening, ndi.grey_closing, ndi.grey_dilation
    expected = [step(image, footprint=mm.disk(4)) for step in steps]
    np.testing.assert_array_equal(compute_feature(f.Profile(4), image), expected)


def test_detail_and_standardised_are_invariant_to_illumination():
    page = np.full((60, 60), 240.0)
    page[:, 10::20] = 80
    dim, faint = (page / 2).astype(np.uint8), (120 + page / 2).astype(np.uint8)
    page = page.astype(np.uint8)
    for feature, other in (f.Detail(), dim), (f.Detail(reach=20), faint), (f.Standardised(), faint):
        actual, actual_other = compute_feature(feature, page), compute_feature(feature, other)
        assert np.ptp(actual) > 100
        assert np.abs(actual - actual_other).max() < np.ptp(actual) / 4
    np.testing.assert_array_equal(
        compute_feature(f.Detail(bright=True), 255 - page), compute_feature(f.Detail(), page)
    )


@pytest.mark.parametrize("feature_class", f.FEATURE_CLASSES.values())
def test_feature_depends_only_on_halo_and_not_on_tile(feature_class, photo):
    feature, image = feature_class(of=f.Smoothed(1)), photo[:200, :220]
    halo, box = feature.halo, Box(95, 105, 90, 127)
    expected = compute_feature(feature, image)[:, *box.slices]
    zeroed = np.zeros_like(image)
    support = tuple(slice(max(s.start - halo, 0), s.stop + halo) for s in box.slices)
    zeroed[support] = image[support]
    np.testing.assert_array_equal(compute_feature(feature, zeroed, box), expected)


@pytest.mark.parametrize(
    ("create_feature", "message"),
    [
        (lambda: f.Raw(0), "window must be from 1 to 63"),
        (lambda: f.Raw(np.zeros((3, 3))), "a nonzero element"),
        (lambda: f.LBP(2), "3×3"),
        (lambda: f.Hessian(()), "scales must hold"),
        (lambda: f.Smoothed(-1), "scale must be positive"),
        (lambda: f.Raw(of="red"), "of must be one of"),
        (lambda: f.Raw(of=f.Hessian()), "of must be a channel"),
        (lambda: f.Raw(63, stride=40).halo, "at most 512"),
    ],
)
def test_invalid_arguments_are_rejected(create_feature, message):
    with pytest.raises((ValueError, TypeError), match=message):
        create_feature()


def test_subclass_with_new_field_is_usable_and_keeps_inherited_checks(image, tmp_path):
    @dataclass(frozen=True, repr=False)
    class Blur(f.Smoothed):
        sigma: float = 1.0
        window: int = 3

    assert repr(Blur(sigma=3)) == "Blur(sigma=3)"
    expected = compute_feature(f.Smoothed(window=3), image)
    np.testing.assert_array_equal(compute_feature(Blur(sigma=3), image), expected)
    with pytest.raises(ValueError, match="window must be from 1 to 63"):
        Blur(window=0)
    operator = mm.WOperator(features=Blur(), trees=1).fit(image, image > image.mean())
    with pytest.raises(ValueError, match="cannot store the feature Blur"):
        operator.save(tmp_path / "op.npz")
