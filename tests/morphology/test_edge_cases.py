"""Morphology where it differs from SciPy on purpose, on unusual arrays and on invalid arguments."""

import itertools
import subprocess
import sys
import time

import numpy as np
import pytest
import scipy.ndimage as ndi
import skimage.morphology
import xarray
from numpy.testing import assert_array_equal
from PIL import Image

import maxmorph as mm
from maxmorph import ndimage as nd
from tests.morphology.random_arguments import NUMPY_PADDING


@pytest.mark.parametrize("footprint", [[[1, 1]], [[1, 0], [1, 0], [1, 1]], [[0, 9, 2]]], ids=str)
def test_impulse_response_is_the_footprint(footprint):
    image = np.zeros((9, 9), np.uint8)
    image[4, 4] = 200
    result = nd.grey_dilation(image, footprint=footprint)
    assert_array_equal(result, ndi.grey_dilation(image, footprint=footprint))
    assert_array_equal(
        np.argwhere(result == 200) - 4, np.argwhere(footprint) - np.array(np.shape(footprint)) // 2
    )


def test_heights_count_only_inside_the_footprint():
    result = nd.grey_dilation([0.0, 0, 0], footprint=[1, 1, 0], structure=[1, 2, np.nan])
    assert result.tolist() == [2, 2, 2]


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8"])
def test_integers_are_exact_and_saturate(run_on_plain_backend, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    values = [high - 5, low + 1, high - 1, high - 2, high - 20, low, low + 12, high // 2, high]
    image = np.array(values, dtype)

    def clip_values(numbers):
        return [min(max(number, low), high) for number in numbers]

    for height in 10, -10, 1e300:
        assert run_on_plain_backend(
            nd.grey_dilation, image, structure=[height]
        ).tolist() == clip_values(v + int(height) for v in values)
        assert run_on_plain_backend(
            nd.grey_erosion, image, structure=[height]
        ).tolist() == clip_values(v - int(height) for v in values)
    windows = [values[max(i - 1, 0) : i + 2] for i in range(len(values))]
    assert run_on_plain_backend(nd.grey_dilation, image, 3).tolist() == [max(w) for w in windows]
    assert run_on_plain_backend(nd.morphological_gradient, image, 3).tolist() == clip_values(
        max(w) - min(w) for w in windows
    )
    laplace = [max(w) + min(w) - 2 * v for w, v in zip(windows, values, strict=True)]
    assert run_on_plain_backend(nd.morphological_laplace, image, 3).tolist() == clip_values(laplace)
    assert (
        run_on_plain_backend(nd.grey_dilation, image, 3, mode="constant", cval=high - 1)[0]
        == high - 1
    )
    assert (
        run_on_plain_backend(nd.grey_erosion, image, 3, mode="constant", cval=np.inf)[-1]
        == high // 2
    )


def test_heights_are_rounded_to_the_images_type(rng):
    image, heights = rng.random((20, 20), np.float32), rng.random((3, 3))
    expected = ndi.grey_dilation(image, structure=heights.astype(np.float32))
    assert_array_equal(nd.grey_dilation(image, structure=heights), expected)
    assert nd.grey_dilation(np.uint8([5]), structure=[1.7]).tolist() == [7]


def test_output_types():
    image = np.uint8([250, 0, 3])
    assert nd.grey_dilation(image, structure=[10.5], output=float).tolist() == [260.5, 10.5, 13.5]
    assert nd.morphological_laplace(image, 3, output=np.int16).tolist() == [-250, 250, -3]
    assert nd.grey_dilation(image, 1, output=np.int8).tolist() == [127, 0, 3]
    floats = [-1e30, -2.7, 2.7, np.nan, np.inf]
    assert nd.grey_erosion(floats, 1, output="i8").tolist() == [-(2**63), -2, 2, 0, 2**63 - 1]
    assert nd.grey_dilation(np.float16([1, 2]), 3).dtype == np.float16
    assert nd.binary_dilation(image, output=np.empty(3, np.float32)).tolist() == [1, 1, 1]
    assert nd.binary_dilation(image, output=np.uint8).dtype == bool


@pytest.mark.parametrize("value", [1e30, -1e30, np.inf, -np.inf, 7])
@pytest.mark.parametrize("name", ["grey_dilation", "grey_erosion", "grey_closing"])
def test_constant_images_stay_constant(run_on_plain_backend, name, value):
    image = np.full((30, 70), value, np.float32)
    for element in {"size": 25}, {"footprint": ~mm.disk(4)}:
        assert_array_equal(run_on_plain_backend(getattr(nd, name), image, **element), image)


@pytest.mark.parametrize("mode", ["reflect", "constant"])
@pytest.mark.parametrize("name", ["grey_dilation", "grey_erosion"])
def test_extreme_values_next_to_holes_and_borders(run_on_plain_backend, name, mode, rng):
    image = rng.choice(np.float32([1e30, -1e30, 3e38, -3e38, np.inf, -np.inf, 0]), (30, 70))
    with_holes = np.array([[1, 0, 0], [0, 0, 1]], bool)
    for heights in None, np.full(with_holes.shape, 2.0):
        options = {"footprint": with_holes, "structure": heights, "mode": mode}
        expected = getattr(ndi, name)(image, **options)
        assert_array_equal(run_on_plain_backend(getattr(nd, name), image, **options), expected)


@pytest.mark.parametrize("true_value", [7, 255, 256, -1, 0.25])
def test_any_nonzero_value_is_true_in_image_and_mask(run_on_plain_backend, true_value, rng):
    image, mask = rng.random((40, 50)) < 0.01, rng.random((40, 50)) < 0.7
    expected = ndi.binary_dilation(image, iterations=30, mask=mask)
    result = run_on_plain_backend(
        nd.binary_dilation, image * true_value, iterations=30, mask=mask * true_value
    )
    assert_array_equal(result, expected, strict=True)


def test_a_nan_border(run_on_plain_backend):
    for element in {"size": 3}, {"footprint": mm.disk(1)}:
        result = run_on_plain_backend(
            nd.grey_erosion, np.ones((5, 40)), **element, mode="constant", cval=np.nan
        )
        assert_array_equal(result, np.pad(np.ones((3, 38)), 1, constant_values=np.nan))


@pytest.mark.parametrize("mode", NUMPY_PADDING)
@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (2, 3), (5, 1)])
def test_elements_larger_than_the_image(run_on_plain_backend, mode, shape, rng):
    image = rng.integers(-99, 99, shape)
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(image, 20, NUMPY_PADDING[mode]), (41, 41)
    )
    for footprint in rng.random((41, 41)) < 0.003, mm.disk(20), np.ones((41, 41), bool):
        footprint[0, 0] = True
        expected = windows[..., footprint].max(axis=-1)
        assert_array_equal(
            run_on_plain_backend(nd.maximum_filter, image, footprint=footprint, mode=mode), expected
        )
    assert_array_equal(run_on_plain_backend(nd.maximum_filter, image, 10**30, mode=mode), expected)


@pytest.mark.parametrize("shape", [(0, 5), (4, 0), (0,), ()])
def test_empty_and_scalar_images(shape):
    image = np.ones(shape, np.uint8)
    assert_array_equal(nd.grey_closing(image, 3), image, strict=True)
    assert_array_equal(nd.white_tophat(image, 3), 0 * image, strict=True)
    assert_array_equal(nd.binary_dilation(image, iterations=0), image > 0, strict=True)


CALLS = {
    "box": lambda image, **options: nd.grey_opening(image, 4, **options),
    "disk": lambda image, **options: nd.grey_dilation(image, footprint=mm.disk(3), **options),
    "tophat": lambda image, **options: nd.white_tophat(image, 5, **options),
    "binary": lambda image, **options: nd.binary_erosion(image, iterations=2, **options),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_any_layout_and_any_array_like(call, rng, tmp_path):
    image = rng.integers(0, 30, (40, 90), np.uint16)
    np.save(tmp_path / "image.npy", image)
    unaligned = np.frombuffer(b"\0" + image.tobytes(), np.uint16, offset=1).reshape(image.shape)
    for array in (
        image[3:-5, 7:-1],
        image[::-1, ::-2],
        np.broadcast_to(image[0], image.shape),
        np.asfortranarray(image),
        image.astype(">u2"),
        unaligned,
        np.load(tmp_path / "image.npy", mmap_mode="r"),
        image.tolist(),
        Image.fromarray(image),
        xarray.DataArray(image),
    ):
        assert_array_equal(call(array), call(np.array(array, np.uint16, order="C")))


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_output_may_overlap_or_have_any_layout(call, rng):
    original = rng.integers(0, 30, (300, 200), np.uint16)
    expected = call(original[:-1])
    for get_output in (
        lambda memory: memory[:-1],
        lambda memory: memory[1:],
        lambda memory: memory[:0:-1],
        lambda memory: np.empty_like(memory[1:]),
        lambda memory: np.empty(expected.shape, ">u2", order="F"),
    ):
        memory = original.copy()
        output = get_output(memory)
        assert call(memory[:-1], output=output) is output
        assert_array_equal(output, expected)


def test_a_footprint_that_changes_between_calls(photo):
    footprint = mm.disk(2)
    nd.grey_dilation(photo, footprint=footprint)
    footprint[0] = True
    assert_array_equal(
        nd.grey_dilation(photo, footprint=footprint), ndi.grey_dilation(photo, footprint=footprint)
    )


@pytest.mark.slow
def test_more_than_two_to_the_31_pixels():
    image = np.zeros((2**15 + 1, 2**16), np.uint8)
    image[-1, -1] = 9
    result = nd.grey_dilation(image, footprint=mm.disk(1))
    assert result[-2:, -2:].tolist() == [[0, 9], [9, 9]]
    assert np.count_nonzero(result) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_large_disk_needs_little_memory():
    script = """
import re, numpy as np, maxmorph as mm
get_peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
mm.set_num_threads(2)
image, disk = np.ones((2048, 2048), np.uint16), mm.disk(200)
before = get_peak()
mm.ndimage.grey_dilation(image, footprint=disk)
print((get_peak() - before) / image.nbytes)
"""
    assert float(subprocess.check_output([sys.executable, "-c", script])) < 3


def test_propagation_through_a_maze_takes_linear_time():
    maze = np.ones((1001, 1000), bool)
    maze[1::4, :-1] = maze[3::4, 1:] = False
    seed = np.zeros_like(maze)
    seed[0, 0] = True
    start = time.process_time()
    assert_array_equal(nd.binary_dilation(seed, iterations=0, mask=maze), maze)
    assert nd.binary_dilation(seed, iterations=10**30).all()
    assert time.process_time() - start < 5  # half a million sweeps would take minutes


def test_iterations_that_cycle():
    assert nd.binary_dilation([1, 0], [1, 0, 1], iterations=10**12 + 1).tolist() == [False, True]
    with pytest.raises(ValueError, match="never end"):
        nd.binary_dilation([1, 0], [1, 0, 1], iterations=0)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("grey_dilation", {}, "size or footprint or structure"),
        ("grey_dilation", {"footprint": np.zeros((3, 3))}, "footprint must not be all false"),
        ("grey_erosion", {"footprint": np.ones((0, 3))}, "footprint must not be empty"),
        ("grey_erosion", {"footprint": [1, 0, 1]}, "footprint must have 2 dimensions"),
        ("minimum_filter", {"footprint": [1, 1]}, "footprint.shape .* length equal to input rank"),
        ("grey_erosion", {"footprint": "disk"}, "footprint must be an array"),
        ("grey_erosion", {"footprint": [[1]], "structure": [[1, 2]]}, "structure must have"),
        ("grey_erosion", {"structure": [[np.nan]]}, "structure must not hold NaN"),
        ("grey_erosion", {"size": -1}, "size must not be negative"),
        ("grey_erosion", {"size": "3"}, "size must be an integer"),
        ("grey_erosion", {"size": [[3], [3]]}, "size must be an integer"),
        ("grey_erosion", {"size": (3, 3, 3)}, "size must have one value"),
        ("grey_erosion", {"size": 3, "origin": 2}, "origin lies outside"),
        ("grey_erosion", {"size": 3, "mode": "edge"}, "mode must be one of"),
        ("grey_erosion", {"footprint": [[0, 1]], "mode": ["wrap", "mirror"]}, "mode can differ"),
        ("grey_erosion", {"size": 3, "cval": None}, "cval must be a number"),
        ("grey_erosion", {"size": 3, "mode": "constant", "cval": np.nan}, "cval cannot be NaN"),
        ("grey_erosion", {"size": 3, "axes": 2}, "axes .* out of range"),
        ("grey_erosion", {"size": 3, "axes": (0, -2)}, "axes must be unique"),
        ("grey_erosion", {"size": 3, "output": np.empty(3)}, "output must have"),
        ("grey_erosion", {"size": 3, "output": complex}, "output must hold"),
        ("grey_erosion", {"size": 3, "output": [1, 2]}, "output must be an array or"),
        ("grey_erosion", {"size": 3, "output": np.broadcast_to(0, (4, 4))}, "output must be write"),
        ("binary_erosion", {"iterations": 1.5}, "iterations must be an integer"),
        ("binary_erosion", {"mask": [1]}, "mask must have"),
        ("binary_erosion", {"border_value": "x"}, "border_value must be"),
        ("binary_hit_or_miss", {"origin2": 5}, "origin2 lies outside"),
        ("alternating_sequential_filter", {}, "sizes or footprints"),
        ("alternating_sequential_filter", {"sizes": 3}, "sizes must be a sequence"),
        ("alternating_sequential_filter", {"sizes": [3], "first": "open"}, "first must be"),
    ],
)
def test_errors_name_the_argument(name, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        getattr(nd, name)(np.ones((4, 4), np.uint8), **options)


def test_size_with_a_footprint_warns():
    with pytest.warns(UserWarning, match="ignoring size"):
        assert nd.grey_dilation([0, 1, 0], 3, [1]).tolist() == [0, 1, 0]


@pytest.mark.parametrize("name", ["disk", "ball", "diamond"])
def test_round_footprints(name):
    for radius in range(8):
        expected = getattr(skimage.morphology, name)(radius, dtype=bool)
        assert_array_equal(getattr(mm, name)(radius), expected, strict=True)
    with pytest.raises(ValueError, match="radius"):
        getattr(mm, name)(-1)


def test_lines():
    assert mm.line(4).shape == (1, 4)
    assert mm.line(5, 90).shape == (5, 1)
    assert_array_equal(mm.line(8, -45), np.eye(6))
    for length, angle in itertools.product(range(1, 30), range(0, 360, 15)):
        line = mm.line(length, angle)
        assert_array_equal(line, line[::-1, ::-1])
        assert line.sum() == max(line.shape)
        assert ndi.label(line, np.ones((3, 3)))[1] == 1
        assert abs(np.hypot(*np.subtract(line.shape, 1)) + 1 - length) < 1.5


def test_large_non_flat_element_is_processed_row_by_row(rng):
    image, heights = rng.random((40, 60)), rng.random((151, 151))
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(image, 75, "edge"), heights.shape)
    expected = [(row - heights).min((1, 2)) for row in windows]
    assert_array_equal(nd.grey_erosion(image, structure=heights, mode="nearest"), expected)
