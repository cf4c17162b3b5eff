"""The global morphology functions with other array libraries, Ctrl-C and limited memory."""

import importlib.util
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import maxmorph as mm
from maxmorph import ndimage
from tests.support import backends
from tests.support.region_images import make_checkerboard

TIMEOUT_SECONDS = 2
# Each takes a bool image.
CALLS = {
    "label": lambda x: ndimage.label(x, np.ones((3,) * x.ndim))[0],
    "propagation": lambda x: ndimage.binary_propagation(x ^ x, mask=x, border_value=1),
    "fill_holes": ndimage.binary_fill_holes,
    "small_objects": lambda x: ndimage.remove_small_objects(x, max_size=4),
    "small_labels": lambda x: ndimage.remove_small_objects(3 * ndimage.label(x)[0], max_size=4),
    "small_holes": lambda x: ndimage.remove_small_holes(x, max_size=4),
    "edt": lambda x: ndimage.distance_transform_edt(x, [2, 1, 1.5][: x.ndim]),
    "cdt": ndimage.distance_transform_cdt,
    "bf": ndimage.distance_transform_bf,
    "bf_indices": lambda x: ndimage.distance_transform_bf(x, "taxicab", None, False, True),
    "reconstruction": lambda x: ndimage.reconstruction(ndimage.binary_erosion(x), x),
}
parametrize_calls = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@pytest.fixture
def mask(rng):
    return rng.random((40, 50)) < 0.55


@pytest.fixture
def real_cupy():
    if not importlib.util.find_spec("cupy"):
        pytest.skip("CuPy is not installed")
    with backends.use_gpu_library("cuda") as library:
        yield library


@parametrize_calls
def test_tensors_stay_tensors(call, mask):
    torch = pytest.importorskip("torch")
    result = call(torch.from_numpy(mask))
    assert isinstance(result, torch.Tensor)
    assert_array_equal(result.numpy(), call(mask), strict=True)


def test_tensors_are_filled_in_place(mask):
    torch = pytest.importorskip("torch")
    output = torch.empty(mask.shape, dtype=torch.int32)
    expected, count = ndimage.label(mask)
    assert ndimage.label(torch.from_numpy(mask), output=output) == count
    assert_array_equal(output.numpy(), expected)
    assert ndimage.distance_transform_cdt(torch.from_numpy(mask), distances=output) is None
    assert_array_equal(output.numpy(), ndimage.distance_transform_cdt(mask))


def test_a_bfloat16_seed_does_not_round_the_mask():
    torch = pytest.importorskip("torch")
    seed, mask = torch.tensor([2, 0], dtype=torch.bfloat16), torch.tensor([2, 1.001])
    assert_array_equal(ndimage.reconstruction(seed, mask).numpy(), mask.numpy(), strict=True)


def test_label_and_hit_or_miss_accept_decomposed_footprints(mask):
    parts, box = ((np.ones((3, 1)), 1), (np.ones((1, 3)), 1)), np.ones((3, 3))
    assert_array_equal(ndimage.label(mask, parts)[0], ndimage.label(mask, box)[0])
    assert_array_equal(ndimage.binary_hit_or_miss(mask, parts), ndimage.binary_erosion(mask, box))
    assert_array_equal(
        ndimage.binary_hit_or_miss(~mask, box * 0, parts), ~ndimage.binary_dilation(~mask, box)
    )


def test_data_arrays_keep_their_dimensions(mask):
    xarray = pytest.importorskip("xarray")
    image = xarray.DataArray(mask, dims=("y", "x"))
    labels, count = ndimage.label(image)
    assert (labels.dims, count) == (image.dims, ndimage.label(mask)[1])
    distances, indices = ndimage.distance_transform_edt(image, return_indices=True)
    assert distances.dims == image.dims
    assert_array_equal(indices, ndimage.distance_transform_edt(mask, None, False, True))


@parametrize_calls
def test_dask_arrays_raise(call, mask):
    dask_array = pytest.importorskip("dask.array")
    with pytest.raises(TypeError, match="Dask"):
        call(dask_array.from_array(mask, 20))


@parametrize_calls
def test_masked_arrays_raise(call, mask):
    with pytest.raises(TypeError, match="mask"):
        call(np.ma.masked_array(mask, ~mask))


@pytest.mark.cuda
@parametrize_calls
@pytest.mark.parametrize("shape", [(90,), (40, 50), (12, 20, 17)])
def test_cupy_arrays_stay_on_their_gpu(call, shape, real_cupy, rng):
    image = rng.random(shape) < 0.55
    result, expected = call(real_cupy.asarray(image)), call(image)
    assert isinstance(result, real_cupy.ndarray)
    assert result.dtype == expected.dtype
    assert_allclose(result.get().astype(float), expected, rtol=1e-6)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["distance_transform_edt", "distance_transform_bf"])
@pytest.mark.parametrize("shape", [(90,), (40, 50)])
def test_gpu_indices_point_to_a_nearest_zero(name, shape, real_cupy, rng):
    image = rng.random(shape) < 0.9
    distances, indices = getattr(ndimage, name)(real_cupy.asarray(image), return_indices=True)
    assert not image[tuple(indices.get())].any()
    expected = ndimage.distance_transform_edt(image)
    assert_allclose(np.linalg.norm(indices.get() - np.indices(shape), axis=0), expected)
    assert_allclose(distances.get(), expected, rtol=1e-6)


@pytest.mark.parametrize("backend", backends.GPUS)
@pytest.mark.parametrize(
    ("shape", "density"),
    [
        ((300_000,), 0.99),
        ((100_000, 3), 0.99),
        ((2, 200, 200), 0.9),
        ((3, 4, 3, 4), 0.8),
        ((9, 9), 1),
    ],
)
def test_gpu_distances_of_images_that_cupyx_cannot_take(backend, shape, density, rng):
    """CuPy would pad the first image to 9e10 pixels."""
    function, image = ndimage.distance_transform_edt, rng.random(shape) < density
    with backends.use_backend(f"{backend}-float") as run:
        distances, indices = run(function, image, return_indices=True)
        assert_array_equal(run(function, image), distances)
        brute_force = run(ndimage.distance_transform_bf, image)
    assert_array_equal(brute_force, ndimage.distance_transform_bf(image), strict=True)
    expected_distances, expected_indices = function(image, return_indices=True)
    assert_array_equal(distances, expected_distances, strict=True)
    assert_array_equal(indices, expected_indices, strict=True)


@pytest.mark.parametrize("backend", backends.GPUS)
def test_gpu_chamfer_transform_takes_any_metric(backend, mask):
    metric = [[1, 0, 0], [1, 1, 1], [0, 0, 1]]
    with backends.use_backend(f"{backend}-float") as run:
        result = run(ndimage.distance_transform_cdt, mask, metric)
    assert_array_equal(result, ndimage.distance_transform_cdt(mask, metric), strict=True)


def prepare_long_reconstruction():
    mask = make_checkerboard((1500, 1500)) * 2.0
    return lambda: ndimage.reconstruction(mask / 2, mask, footprint=np.ones((301, 301)))


def prepare_long_labelling():
    image, structure = make_checkerboard((4,) * 10), np.ones((3,) * 10)
    return lambda: ndimage.label(image, structure)


def prepare_long_chamfer_transform():
    image = np.ones((4,) * 10, bool)
    return lambda: ndimage.distance_transform_cdt(image, return_indices=True)


@pytest.mark.parametrize(
    "prepare", [prepare_long_reconstruction, prepare_long_labelling, prepare_long_chamfer_transform]
)
def test_ctrl_c_interrupts_a_kernel_and_the_next_call_works(prepare, mask):
    """Without polling, each call takes several times TIMEOUT_SECONDS."""
    mm.set_num_threads(2)
    expected, call = [function(mask) for function in CALLS.values()], prepare()
    previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    start = time.perf_counter()
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    try:
        with pytest.raises(KeyboardInterrupt):
            call()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)
    assert time.perf_counter() - start < TIMEOUT_SECONDS
    for function, result in zip(CALLS.values(), expected, strict=True):
        assert_array_equal(function(mask), result)


MEMORY_SCRIPT = """
import resource, numpy as np, maxmorph as mm
from maxmorph import ndimage
mm.set_num_threads(2)
image = np.zeros((3, 1_500_000), bool)
image[::2, ::2] = True
labels, distances = np.empty(image.shape, np.int32), np.empty(image.shape)
indices = np.empty((2, *image.shape), np.int32)
ndimage.label(image[:, :100_000])  # starts the workers
for call in (
    lambda: ndimage.label(image, output=labels),
    lambda: ndimage.distance_transform_edt(image, distances=distances),
    lambda: ndimage.distance_transform_edt(image, None, False, True, indices=indices),
):
    with open("/proc/self/statm") as status:
        limit = int(status.read().split()[0]) * resource.getpagesize() + 2**20
    resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))
    try:
        call()
    except MemoryError:
        print("MemoryError")
    resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
print(ndimage.label(image)[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_lack_of_scratch_memory_raises_memory_error():
    process = subprocess.run([sys.executable, "-c", MEMORY_SCRIPT], capture_output=True, text=True)
    assert process.stdout.split() == ["MemoryError"] * 3 + ["1500000"], process.stderr


@pytest.mark.slow
def test_more_than_two_to_the_31_pixels():
    image = np.zeros((46_400, 46_400), bool)
    image[-3:, -3:] = True
    image[-2, -2] = False
    filled = ndimage.binary_fill_holes(image)
    assert filled[-3:, -3:].all()
    assert np.count_nonzero(filled) == 9
