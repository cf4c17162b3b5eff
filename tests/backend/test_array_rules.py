"""The array rules, through both a kernel and a net."""

import numpy as np
import pytest
import xarray
from PIL import Image

import maxmorph as mm
from tests.support import reference_models
from tests.support.generators import make_random_net, make_random_units
from tests.support.reference_models import assert_close

INTEGERS = ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8"]


@pytest.fixture(params=["kernel", "net"])
def apply(request, rng):
    if request.param == "net":
        return make_random_net(rng, bias=False)
    weights, bias = make_random_units(rng, 12, (11, 11))
    return lambda image, **options: mm.convex_filter(image, weights, bias, **options)


@pytest.fixture
def image(rng):
    return rng.random((90, 100), np.float32)


def make_unaligned_copy(array):
    copy = np.empty(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def make_read_only(array):
    array.flags.writeable = False
    return array


LAYOUTS = {
    "crop": lambda a: a[3:-5, 7:-2],
    "negative": lambda a: a[::-1, ::-2],
    "fortran": np.asfortranarray,
    "big-endian": lambda a: a.astype(">f4"),
    "unaligned": make_unaligned_copy,
}
SOURCES = {
    **LAYOUTS,
    "zero rows": lambda a: np.broadcast_to(a[0], a.shape),
    "zero columns": lambda a: np.broadcast_to(a[:, :1], a.shape),
    "read-only": make_read_only,
    "big-endian integers": lambda a: (a * 1000).astype(">u2"),
    "long double": lambda a: a.astype(np.longdouble),
    "list": lambda a: a.tolist(),
    "pillow": lambda a: Image.fromarray((a * 255).astype(np.uint8)).convert("RGB"),
    "xarray": xarray.DataArray,
}


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_any_input_layout_matches_a_contiguous_copy(apply, image, source):
    converted = source(image)
    array = np.asarray(converted)
    contiguous = np.array(array, array.dtype.newbyteorder("="), order="C")
    np.testing.assert_array_equal(np.asarray(apply(converted)), apply(contiguous), strict=True)


@pytest.fixture(scope="module")
def operator():
    image = np.random.default_rng(0).random((30, 30), np.float32)
    return mm.WOperator(3, "raw", "tree").fit(image, image > np.roll(image, 1, 0), rng=0)


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_operator_accepts_any_input_layout(operator, image, source):
    converted = source(image)
    contiguous = np.array(converted, float, order="C")
    expected = operator(contiguous, data_range=contiguous.max())
    assert 0.2 < expected.mean() < 0.8 or np.ptp(contiguous, 0).max() == 0
    np.testing.assert_array_equal(operator(converted, data_range=contiguous.max()), expected)


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_out_may_have_any_layout_and_may_be_the_input(apply, image, layout):
    source, out = layout(image.copy()), layout(np.zeros_like(image))
    expected = apply(source)
    assert apply(source, out=out) is out
    np.testing.assert_array_equal(out, expected)
    assert apply(source, out=source) is source
    np.testing.assert_array_equal(source, expected)


def test_out_may_overlap_a_large_input(apply, rng):
    buffer = rng.random((1503, 802), np.float32)
    expected = apply(buffer[:-3, :-2])
    np.testing.assert_array_equal(apply(buffer[:-3, :-2], out=buffer[3:, 2:]), expected)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("width", [1, 7, 19, 100])
def test_nothing_is_written_around_out(apply, image, width):
    frame = np.full((110, 140), -7, np.float32)
    apply(image[:, :width], out=frame[10:100, 20 : 20 + width])
    assert (frame == -7).sum() == frame.size - 90 * width


def test_memory_maps(apply, image, tmp_path):
    image.tofile(tmp_path / "in")
    source = np.memmap(tmp_path / "in", np.float32, "r", shape=image.shape)
    out = np.memmap(tmp_path / "out", np.float32, "w+", shape=image.shape)
    apply(source, out=out)
    np.testing.assert_array_equal(out, apply(image))


@pytest.mark.parametrize(
    ("shape", "channel_axis", "axis"),
    [
        ((20, 30, 3), "auto", 2),
        ((2, 20, 30, 4), "auto", 3),
        ((20, 30, 1), "auto", 2),
        ((3, 20, 5), "auto", 0),
        ((6, 20, 3), None, 0),
        ((20, 30, 2), -1, 2),
        ((20, 6, 30), 1, 1),
    ],
)
def test_channel_axis_selection(run_on_backend, apply, rng, shape, channel_axis, axis):
    image = rng.random(shape, np.float32)
    planes = np.moveaxis(image, axis, 0)
    expected = [apply(planes[index]) for index in np.ndindex(planes.shape[:-2])]
    expected = np.moveaxis(np.reshape(expected, planes.shape), 0, axis)
    if shape[-1] == 4 and isinstance(apply, mm.FilterNet):
        expected[..., 3] = image[..., 3]
    assert_close(run_on_backend(apply, image, channel_axis=channel_axis), expected)


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0, 5, 5), (0, 0, 3)])
def test_empty_input_gives_empty_output(run_on_backend, apply, shape):
    assert run_on_backend(apply, np.empty(shape)).shape == shape


@pytest.mark.parametrize("dtype", [*INTEGERS, "?", "f2", "f4", "f8"])
def test_every_dtype_is_read_unscaled_and_preserved(run_on_backend, rng, dtype):
    image = rng.integers(-100 * (np.dtype(dtype).kind in "if"), 100, (9, 70)).astype(dtype)
    expected = image.astype(np.float32)
    np.testing.assert_array_equal(
        run_on_backend(mm.convex_filter, image, [[[1]]]), expected, strict=True
    )
    np.testing.assert_array_equal(
        run_on_backend(mm.FilterNet(["convex"], 1, 1), image), image, strict=True
    )


@pytest.mark.parametrize("dtype", [*INTEGERS, "f2"])
@pytest.mark.parametrize("step", [1, 2])
def test_net_rounds_and_clips(run_on_backend, dtype, step):
    limits = np.finfo(dtype) if dtype == "f2" else np.iinfo(dtype)
    image = np.ones((2, 70 * step), dtype)[:, ::step]
    net = mm.FilterNet(["convex"], 1, 1)
    gains = [(1e30, limits.max), (-1e30, limits.min)]
    for gain, expected in gains + ([] if dtype == "f2" else [(2.6, 3), (2.4, 2)]):
        net.layers[0].weights[...] = gain
        assert (run_on_backend(net, image, out=image.base.copy()[:, ::step]) == expected).all()


@pytest.mark.slow
def test_more_than_two_to_the_31_elements(rng):
    image = np.zeros((2**16 + 64, 2**15), np.uint8)  # untouched pages take no memory
    image[-40:, -200:] = rng.integers(256, size=(40, 200))
    net = make_random_net(rng, ["convex"], (2, 2), 2, bias=False)
    result = net(image)
    expected = np.clip(reference_models.compute_network(net, image[-50:, -210:]), 0, 255)
    assert np.abs(result[-50:, -210:] - expected).max() < 0.51
    assert not result[:100].any()


VALID_ARGUMENTS = {"image": np.ones((5, 6)), "weights": np.ones((2, 3, 3)), "bias": np.ones(2)}


@pytest.mark.parametrize(
    ("name", "value", "error", "expectation"),
    [
        ("image", np.ones(5), ValueError, "at least 2 dimensions"),
        ("image", np.ones((5, 6), complex), TypeError, "bools, integers or floats"),
        ("image", "photo.png", TypeError, "bools, integers or floats"),
        ("image", None, TypeError, "bools, integers or floats"),
        ("image", [[1, 2], [3]], ValueError, "rectangular"),
        ("weights", np.ones((3, 3)), ValueError, r"\(K, h, w\)"),
        ("weights", np.ones((0, 3, 3)), ValueError, r"\(K, h, w\)"),
        ("weights", np.ones((2, 1, 1024)), ValueError, "at most"),
        ("bias", np.ones(3), ValueError, r"shape \(2,\)"),
        ("bias", ["a", "b"], TypeError, "floats"),
        ("mode", "valid", ValueError, "'reflect'"),
        ("mode", ["wrap"], ValueError, "'reflect'"),
        ("cval", "0", TypeError, "a number"),
        ("out", np.ones((6, 5), np.float32), ValueError, r"shape \(5, 6\)"),
        ("out", np.ones((5, 6)), TypeError, "float32"),
        ("out", [[0.0] * 6] * 5, TypeError, "NumPy array"),
        ("out", make_read_only(np.ones((5, 6), np.float32)), ValueError, "writeable"),
        ("channel_axis", 0, ValueError, "3 dimensions"),
    ],
)
def test_errors_name_the_argument_and_the_expectation(name, value, error, expectation):
    with pytest.raises(error, match=f"^{name} .*{expectation}"):
        mm.concave_filter(**{**VALID_ARGUMENTS, name: value})


@pytest.mark.parametrize(
    ("name", "value", "error", "expectation"),
    [
        ("gradient", np.ones((6, 5)), ValueError, r"shape \(5, 6\)"),
        ("index", np.zeros((5, 5), int), ValueError, r"shape \(5, 6\)"),
        ("index", np.zeros((5, 6)), TypeError, "integers"),
    ],
)
def test_errors_of_the_backward_pass(name, value, error, expectation):
    image = VALID_ARGUMENTS["image"]
    valid_arguments = {"gradient": image, "image": image, "index": np.zeros((5, 6), int)}
    with pytest.raises(error, match=f"^{name} .*{expectation}"):
        mm.filter_backward(weights=VALID_ARGUMENTS["weights"], **{**valid_arguments, name: value})
