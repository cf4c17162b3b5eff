"""Morphology against SciPy on random calls, and its algebraic properties."""

import inspect

import numpy as np
import pytest
import scipy.ndimage as ndi
from numpy.testing import assert_array_equal

import maxmorph as mm
from tests.morphology.random_arguments import (
    DTYPES,
    MODES,
    choose,
    make_random_footprint,
    make_random_geometry,
    make_random_image,
    make_random_origin,
    make_random_view,
)

CHAINS = ["grey_dilation", "grey_erosion", "grey_opening", "grey_closing"]
DIFFERENCES = ["morphological_gradient", "morphological_laplace", "white_tophat", "black_tophat"]
BINARY = ["binary_dilation", "binary_erosion", "binary_opening", "binary_closing"]


def make_random_call(rng, flat):
    shape, axes, sides = make_random_geometry(rng)
    image = make_random_image(rng, shape, choose(rng, DTYPES))
    options = {"axes": axes, "mode": choose(rng, MODES), "origin": make_random_origin(rng, sides)}
    options["cval"] = int(rng.integers(2 if image.dtype == bool else 100))
    if not flat:
        options["structure"] = rng.integers(-150, 150, sides)
        if image.dtype.kind == "f":
            options["structure"] = rng.normal(0, 50, sides).astype(image.dtype)
    if flat and rng.random() < 0.4:
        options["size"] = sides
        if rng.random() < 0.5:
            options["mode"] = [choose(rng, MODES) for _ in sides]
    elif flat or rng.random() < 0.6:
        options["footprint"] = make_random_footprint(rng, sides)
    return image, options


def clip_to_dtype(values, dtype):
    if dtype.kind == "f":
        return values
    limits = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.clip(values, *limits)


@pytest.fixture
def assert_matches(run_on_plain_backend):
    def compare_results(name, image, options, expected=None):
        if expected is None:
            expected = getattr(ndi, name)(image, **options)
        result = run_on_plain_backend(getattr(mm.ndimage, name), image, **options)
        assert result.dtype == expected.dtype
        assert result.shape == expected.shape
        assert np.array_equal(result, expected, equal_nan=True), (image.shape, image.dtype, options)

    return compare_results


@pytest.fixture
def iterate_trials(request):
    """Like range, but shorter under the CUDA emulator, which is slow."""
    return lambda count: range(count // 4 if request.node.get_closest_marker("emulator") else count)


@pytest.mark.parametrize("name", sorted(set(mm.ndimage.__all__) & set(ndi.__all__)))
def test_signatures_equal_scipy(name):
    actual, expected = (
        [
            (p.name, p.kind, p.default)
            for p in inspect.signature(getattr(module, name)).parameters.values()
        ]
        for module in (mm.ndimage, ndi)
    )
    assert actual == expected


@pytest.mark.parametrize("name", [*CHAINS, "maximum_filter", "minimum_filter"])
def test_flat_elements_equal_scipy(assert_matches, iterate_trials, name):
    rng = np.random.default_rng(list(name.encode()))
    for _ in iterate_trials(250):
        assert_matches(name, *make_random_call(rng, flat=True))


@pytest.mark.parametrize("name", CHAINS[:2])
def test_heights_saturate(assert_matches, iterate_trials, name, rng):
    for _ in iterate_trials(200):
        image, options = make_random_call(rng, flat=False)
        wide = image if image.dtype.kind == "f" else image.astype(float)
        expected = clip_to_dtype(getattr(ndi, name)(wide, **options), image.dtype)
        assert_matches(name, image, options, expected.astype(image.dtype))


@pytest.mark.parametrize("name", CHAINS[2:] + DIFFERENCES)
def test_compound_operations(assert_matches, iterate_trials, name, rng):
    for _ in iterate_trials(200):
        image, options = make_random_call(rng, flat=rng.random() < 0.6)
        if image.dtype.kind != "f" and "structure" in options:
            image = image.astype(np.int64)
        if image.dtype.kind == "f" or (image.dtype == bool and "tophat" in name):
            assert_matches(name, image, options)
        else:
            expected = clip_to_dtype(
                getattr(ndi, name)(image.astype(float), **options), image.dtype
            )
            assert_matches(name, image, options, expected.astype(image.dtype))


@pytest.mark.parametrize("axes", [(1, 0), (2, 0), (-1, 0, 1), 1, ()], ids=str)
@pytest.mark.parametrize("name", ["grey_dilation", "grey_erosion", "binary_dilation"])
def test_axes_in_any_order(assert_matches, name, axes, rng):
    image = rng.integers(0, 99, (9, 8, 7)) * (rng.random((9, 8, 7)) < 0.1)
    sides = [3, 4, 5][: np.size(axes)]
    key = "structure" if name.startswith("binary") else "footprint"
    for _ in range(10):
        origin = rng.integers(0, 1 + (name != "binary_dilation" and np.size(axes) != 2), len(sides))
        footprint = make_random_footprint(rng, sides)
        assert_matches(name, image, {key: footprint, "origin": list(origin), "axes": axes})


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "f8"])
@pytest.mark.parametrize("mode", MODES)
def test_images_of_many_tiles_and_bands(assert_matches, request, dtype, mode, rng):
    is_emulated = request.node.get_closest_marker("emulator")  # a GPU's tiles are small
    mm.set_num_threads(choose(rng, [1, 2, 3]))
    sparse = make_random_footprint(rng, (3, 3)) & (rng.random((3, 3)) < 0.5)
    sparse[0, 0] = True
    for shape, options in [
        ((310, 4099), {"size": (5, 8), "origin": (1, -2)}),
        ((200, 1500), {"size": (45, 90)}),
        ((1100, 1001), {"footprint": sparse, "origin": 1}),
        ((150, 700), {"footprint": mm.disk(6)}),
        ((40, 20, 60), {"size": (23, 3, 4)}),
        ((300, 400, 3), {"footprint": mm.disk(2), "axes": (0, 1)}),
        ((90, 130, 3), {"footprint": mm.ball(2)}),
        ((600_000,), {"size": 70}),
    ]:
        shape = [min(length, 170 // len(shape) + 60) for length in shape] if is_emulated else shape
        image = make_random_image(rng, shape, np.dtype(dtype))
        assert_matches(choose(rng, CHAINS[2:]), image, options | {"mode": mode, "cval": 7})


@pytest.mark.parametrize("name", CHAINS + DIFFERENCES)
def test_results_are_independent_of_strides(instruction_set, name, rng):
    function = getattr(mm.ndimage, name)
    for _ in range(60):
        image, options = make_random_call(rng, flat=rng.random() < 0.8)
        assert_array_equal(
            function(make_random_view(rng, image), **options), function(image, **options)
        )


@pytest.mark.parametrize("mode", [*MODES, ["wrap", "mirror"], ["constant", "wrap"]], ids=str)
def test_views_and_differences_in_bands(instruction_set, mode, rng):
    mm.set_num_threads(choose(rng, [1, 2]))
    for shape, options in [
        ((330, 1001), {"size": (5, 8), "origin": (1, -2)}),
        ((60_000, 5), {"size": (4, 3)}),
        ((100_000, 3), {"size": (9, 1)}),
        ((300, 340, 3), {"size": 3, "axes": (0, 1)}),
    ]:
        image, name = (
            make_random_image(rng, shape, np.dtype("f4")).round(),
            choose(rng, DIFFERENCES),
        )
        options |= {"mode": mode, "cval": 7}
        expected = getattr(ndi, name)(image, **options)
        for array in image, make_random_view(rng, image):
            assert_array_equal(getattr(mm.ndimage, name)(array, **options), expected)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["grey_erosion", "grey_closing", "morphological_gradient"])
def test_views_with_dense_rows(name, mode, rng):
    mm.set_num_threads(choose(rng, [1, 2]))
    for shape, sizes in [
        ((700, 420), [(1, 3), (5, 1), (4, 7)]),
        ((40, 50, 3), [(3, 3, 1), (3, 1, 1)]),
        ((9, 20, 90), [(3, 1, 1), (1, 1, 3), (3, 3, 3)]),
    ]:
        image = make_random_image(rng, shape, np.dtype("f4")).round()
        repeated = np.broadcast_to(image[0], shape)
        for view in image[2:-1, 3:-2], image[::-2], image[:, ::-1], image[..., 1:], repeated:
            for size in sizes:
                expected = getattr(ndi, name)(view, size, mode=mode)
                assert_array_equal(getattr(mm.ndimage, name)(view, size, mode=mode), expected)


@pytest.mark.parametrize("dtype", [x for x in DTYPES if x.kind in "iu"], ids=str)
def test_differences_saturate_once(instruction_set, dtype, rng):
    info = np.iinfo(dtype)
    image = rng.integers(info.min, info.max, 203, dtype, endpoint=True)
    options = {"footprint": [1, 0, 0, 0, 1]}  # without the centre, each part takes either sign
    high, low = (getattr(mm.ndimage, x)(image, **options).astype(object) for x in CHAINS[:2])
    expected = np.clip(high + low - 2 * image.astype(object), info.min, info.max)
    assert mm.ndimage.morphological_laplace(image, **options).tolist() == expected.tolist()


@pytest.mark.parametrize("dtype", ["u1", "u2", "f4", "f8"])
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_rows_of_each_length(instruction_set, dtype, channels, rng):
    image = make_random_image(rng, (2, 333, channels), np.dtype(dtype))
    for size in range(2, 70):
        expected = ndi.maximum_filter(image, size, axes=1)
        assert_array_equal(mm.ndimage.maximum_filter(image, size, axes=1), expected)


def test_nan_appears_exactly_where_a_window_covers_it(assert_matches, iterate_trials, rng):
    calls = [make_random_call(rng, flat=rng.random() < 0.7) for _ in iterate_trials(200)]
    calls += [(np.zeros((130, 900)), {"size": side}) for side in (3, 9, 30, 70)]
    calls += [(np.zeros((130, 900)), {"footprint": mm.disk(9)})]
    for image, options in calls:
        image = image.astype(image.dtype if image.dtype.kind == "f" else choose(rng, ["f4", "f8"]))
        name, with_nan = choose(rng, CHAINS[:2]), image.copy()
        with_nan.flat[rng.integers(image.size)] = np.nan
        expected = getattr(ndi, name)(image, **options)
        flat = options | {"cval": 0}
        if "structure" in flat:
            flat["structure"] = 0 * flat["structure"]
        nan_indicator = np.isnan(with_nan) * (1.0 if name == "grey_dilation" else -1.0)
        expected[getattr(ndi, name)(nan_indicator, **flat) != 0] = np.nan
        assert_matches(name, with_nan, options, expected)


@pytest.mark.parametrize("name", BINARY)
def test_binary_operations_equal_scipy(assert_matches, iterate_trials, name):
    rng = np.random.default_rng(list(name.encode()))
    for _ in iterate_trials(150):
        shape, axes, sides = make_random_geometry(rng)
        sides = [min(side, 5) for side in sides]
        image = make_random_image(rng, shape, np.dtype(bool)) * choose(
            rng, [True, np.uint8(255), 7, 0.5]
        )
        options = {"axes": axes, "border_value": int(rng.integers(2)), "brute_force": True}
        converges = True
        if rng.random() < 0.8:
            structure, origin = (
                rng.random(sides) < choose(rng, [0, 0.4, 0.8, 1]),
                make_random_origin(rng, sides),
            )
            options |= {"structure": structure, "origin": origin}
            converges = structure[tuple(np.array(sides) // 2 + origin)]
        options["iterations"] = choose(rng, [1, 1, 2, 5, 37, 0 if converges else 70])
        if rng.random() < 0.5:
            options["mask"] = 3 * (rng.random(shape) < 0.8)
        assert_matches(name, image, options)


@pytest.mark.parametrize("iterations", [200, 0])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("run_on_plain_backend", [mm.instruction_set()], indirect=True)
def test_iterations_with_a_small_frontier(assert_matches, iterations, masked, rng):
    seeds = np.zeros((30, 2000), bool)
    seeds[15, 1000] = True
    mask = rng.random(seeds.shape) < 0.9 if masked else None
    for structure in None, [[1, 0, 0], [0, 1, 1]], np.ones((1, 2)):
        options = {"structure": structure, "iterations": iterations, "mask": mask}
        assert_matches("binary_dilation", seeds, options)
        assert_matches("binary_erosion", ~seeds, options | {"border_value": 1})


@pytest.mark.parametrize("shape", [(5000,), (70, 131), (12, 13, 65), (400, 1)], ids=str)
@pytest.mark.parametrize("border_value", [0, 1])
def test_propagation(shape, border_value, rng):
    for _ in range(12):
        structure = make_random_footprint(rng, [choose(rng, [1, 3, 3, 5]) for _ in shape])
        structure[tuple(side // 2 for side in structure.shape)] = True
        seeds, mask = rng.random(shape) < 0.003, rng.random(shape) < choose(rng, [0.5, 0.99])
        for name, image in ("binary_dilation", seeds), ("binary_erosion", ~seeds):
            options = {"iterations": 0, "mask": mask, "border_value": border_value}
            expected = getattr(ndi, name)(image, structure, brute_force=True, **options)
            assert_array_equal(getattr(mm.ndimage, name)(image, structure, **options), expected)


@pytest.mark.parametrize("iterations", [0, 3, 40])
@pytest.mark.parametrize("name", ["binary_dilation", "binary_erosion"])
def test_frontiers_across_words_and_rows(name, iterations, rng):
    shapes = [(700,), (90, 2), (30, 20, 3), (5, 1, 70), (3, 4, 5, 6), (2, 300)]
    for shape in 8 * (shapes + [(9, width) for width in (62, 63, 64, 65, 127, 128)]):
        sides = [choose(rng, [1, 2, 3, 5]) for _ in shape]
        sides[-1] = choose(rng, [sides[-1], min(shape[-1], 140)])
        structure, origin = (
            rng.random(sides) < choose(rng, [0.05, 0.5, 1]),
            make_random_origin(rng, sides),
        )
        structure[tuple(np.array(sides) // 2 + origin)] = True
        seeds = rng.random(shape) < choose(rng, [0.003, 0.1])
        image = seeds if name == "binary_dilation" else ~seeds
        options = {"iterations": iterations, "origin": origin, "border_value": choose(rng, [0, 1])}
        options["mask"] = choose(rng, [None, *(rng.random(shape) < x for x in (0.2, 0.6, 0.97))])
        expected = getattr(ndi, name)(image, structure, brute_force=True, **options)
        assert_array_equal(getattr(mm.ndimage, name)(image, structure, **options), expected)


@pytest.mark.parametrize("name", BINARY)
def test_repeated_box_equals_scipy(assert_matches, iterate_trials, name, rng):
    for _ in iterate_trials(20):
        sides, sparse = rng.integers(1, 5, 2).tolist(), rng.random((37, 90)) < 0.002
        options = {"structure": np.ones(sides), "origin": make_random_origin(rng, sides)}
        options |= {"iterations": choose(rng, [2, 5, 40]), "border_value": choose(rng, [0, 1])}
        assert_matches(name, choose(rng, [sparse, ~sparse]), options | {"brute_force": True})


@pytest.mark.parametrize("name", BINARY)
def test_any_nonzero_byte_is_a_true_bool(assert_matches, name, rng):
    """Pillow's bools hold 255."""
    bytes_ = (rng.random((2, 40, 50)) < 0.8) * rng.choice(np.uint8([1, 2, 255]), (2, 40, 50))
    for iterations in 1, 50:
        image, mask = bytes_ != 0
        expected = getattr(ndi, name)(image, iterations=iterations, mask=mask)
        image, mask = bytes_.view(bool)
        assert_matches(name, image, {"iterations": iterations, "mask": mask}, expected)


def test_hit_or_miss(assert_matches, iterate_trials, rng):
    for _ in iterate_trials(200):
        shape, axes, sides = make_random_geometry(rng)
        sides = [min(side, 3) for side in sides]
        options = {"axes": axes}
        for number in "12"[: rng.integers(3)]:
            options["structure" + number] = rng.random(sides) < choose(rng, [0, 0.3, 1])
            if rng.random() < 0.7:
                options["origin" + number] = make_random_origin(rng, sides)
        assert_matches("binary_hit_or_miss", rng.random(shape) < 0.5, options)


def test_duality_order_and_idempotence(instruction_set, rng):
    nd = mm.ndimage
    for _ in range(150):
        shape, axes, sides = make_random_geometry(rng)
        image = make_random_image(rng, shape, choose(rng, DTYPES))
        negate = np.negative if image.dtype.kind == "f" else np.invert
        # On a torus the properties also hold at the border.
        options = {"footprint": make_random_footprint(rng, sides), "axes": axes, "mode": "wrap"}
        options["origin"] = make_random_origin(rng, sides)
        dual = negate(nd.maximum_filter(negate(image), **options))
        assert_array_equal(nd.grey_erosion(image, **options), dual)
        opened, closed = nd.grey_opening(image, **options), nd.grey_closing(image, **options)
        assert (opened <= image).all()
        assert (image <= closed).all()
        assert_array_equal(nd.grey_opening(opened, **options), opened)
        assert_array_equal(nd.grey_closing(closed, **options), closed)


@pytest.mark.parametrize("first", ["opening", "closing"])
def test_alternating_sequential_filter(assert_matches, first, photo):
    pair = [ndi.grey_opening, ndi.grey_closing][:: 1 if first == "opening" else -1]
    image = np.tile(photo, (3, 2))[:, :1000].astype(np.uint16)
    for key, elements in ("size", [2, 3, (5, 7)]), ("footprint", [mm.disk(1), mm.disk(2)]):
        expected = image
        for element in elements:
            for operation in pair:
                expected = operation(expected, **{key: element})
        options = {key + "s": elements, "first": first}
        assert_matches("alternating_sequential_filter", image, options, expected)
