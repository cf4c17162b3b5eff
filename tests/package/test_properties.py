"""Random cases for the kernels of training and operators, and for model files.

The maxout and morphology kernels have theirs in their own directories.
"""

import pickle

import numpy as np
import pytest
import scipy.ndimage as ndi
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.ensemble import ExtraTreesClassifier

import maxmorph as mm
from maxmorph import features as f
from maxmorph._backend.registry import get_array_device
from tests.support import generators
from tests.w_operator.test_features import compute_feature

few_examples = settings(max_examples=20)
dtypes = st.sampled_from(["?", "u1", "i2", "u2", "i4", "u8", "f4", "f8"])
seeds = st.integers(0, 2**62)


def compute_splitmix(key, index):
    z = (key + (index + 1) * 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


@few_examples
@given(seeds, st.integers(0, 10**9), st.sampled_from([1, 2, 7, 300, 16_385]))
def test_random_numbers_are_splitmix64(run_on_plain_backend, seed, step, count):
    def draw(counter, numbers):
        get_array_device(numbers).run_kernel("random_uniform", seed, counter, numbers[:count])
        return numbers

    pairs = [compute_splitmix(compute_splitmix(seed, step), pair) for pair in range(count // 2 + 1)]
    expected = np.ravel([(bits >> 40, bits % 2**24) for bits in pairs])[:count] / 2**24
    numbers = run_on_plain_backend(draw, np.array([step]), np.full(count + 1, -1, np.float32))
    np.testing.assert_array_equal(numbers, [*expected, -1])


@few_examples
@given(
    generators.random_generators, seeds, st.sampled_from(["u2", "i4", "f4", "f8"]), st.booleans()
)
def test_patches_are_crops_whose_halo_counts_only_at_an_edge(
    run_on_plain_backend, rng, seed, dtype, flip
):
    size, halo = rng.integers(2, 40, 2), int(rng.integers(4))
    shapes = size + rng.integers(0, 30, (rng.integers(1, 5), 2))
    ends = shapes.prod(1).cumsum()
    starts = ends - shapes.prod(1)

    def draw(counter, planes, pool, out):
        source = seed, counter, planes, pool, 0.5
        get_array_device(out).run_kernel(
            "sample_patches", *source, flip, halo, False, out[0], out[1]
        )
        return out

    # Each pixel holds its own index in the pool.
    planes, pool = np.column_stack([starts, shapes, ends]), np.arange(ends[-1], dtype=dtype)
    patches, counted = run_on_plain_backend(
        draw, np.array([3]), planes, pool, np.empty((2, 9, *size), "f4")
    )
    for patch, counts in zip(2 * patches, counted, strict=True):
        plane_index = np.searchsorted(ends, patch.min(), "right")
        plane = pool[starts[plane_index] : ends[plane_index]].reshape(shapes[plane_index])
        corner = np.argwhere(plane == patch.min())[0]
        crop = plane[tuple(map(slice, corner, corner + size))]
        views = [crop, crop[::-1], crop[:, ::-1], crop[::-1, ::-1]] if flip else [crop]
        assert any(np.array_equal(patch, view) for view in views)
        in_crop = np.isin(plane, crop)
        interior = ndi.minimum_filter(in_crop, 2 * halo + 1, mode="nearest")
        assert flip or np.array_equal(counts, interior[in_crop].reshape(size))


def make_random_image(rng, shape):
    return rng.integers(256, size=shape, dtype=np.uint8)


@few_examples
@given(generators.random_generators, st.floats(0.7, 2))
def test_stencil_of_any_size_matches_scipy_blur(instruction_set, rng, scale):
    image = generators.make_strided_copy(rng, make_random_image(rng, rng.integers(1, [40, 150])))
    expected = ndi.gaussian_filter(image * 1.0, scale)
    np.testing.assert_allclose(compute_feature(f.Smoothed(scale), image)[0], expected, atol=1.5)


@few_examples
@given(generators.random_generators, st.integers(2, 5), st.sampled_from([2, 9, 32, 33, 200]))
def test_trees_of_any_size_match_scikit_learn(instruction_set, rng, classes, leaves):
    fitted_classifiers = []

    def fit(self, *arguments, **options):
        fitted_classifiers.append(self)
        return original_fit(self, *arguments, **options)

    original_fit, image = ExtraTreesClassifier.fit, make_random_image(rng, (25, 25))
    trees = ExtraTreesClassifier(int(rng.integers(1, 4)), max_leaf_nodes=leaves)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ExtraTreesClassifier, "fit", fit)
        operator = mm.WOperator(3, "raw", trees).fit(image, image % classes, rng=rng)
    image = make_random_image(rng, rng.integers(1, [40, 150]))
    expected = fitted_classifiers[0].predict_proba(
        compute_feature(f.Raw(3), image).reshape(9, -1).T
    )
    actual = operator.predict_proba(image)
    np.testing.assert_allclose(actual, expected.reshape(actual.shape), atol=1e-5)


def make_round_trip_copies(model, directory):
    model.save(directory / "once.npz")
    mm.load(directory / "once.npz").save(directory / "twice.npz")
    return mm.load(directory / "twice.npz"), pickle.loads(pickle.dumps(model))


@few_examples
@given(
    generators.random_generators,
    st.lists(generators.layer_kinds, min_size=1, max_size=4),
    generators.border_modes,
    dtypes,
)
def test_any_net_survives_saving_and_pickling(tmp_path, rng, kinds, mode, dtype):
    options = {"bias": [None, True, False][rng.integers(3)], "keep_undamaged": rng.random() < 0.5}
    window, units = tuple(rng.integers(1, 8, 2).tolist()), int(rng.integers(1, 30))
    net = generators.make_random_net(rng, kinds, window, units, mode=mode, **options)
    net.fills = [("black",), ("white",), ("black", "white")][rng.integers(3)]
    net.trained_steps, net.curve = int(rng.integers(10**6)), [(5, rng.random())]
    image = rng.integers(0, 9, (20, 30)).astype(dtype)
    net.data_ranges = {"float" if dtype[0] == "f" else image.dtype.name: 7 + rng.random()}
    for copy in make_round_trip_copies(net, tmp_path):
        assert repr(copy) == repr(net)
        for name in "fills", "trained_steps", "curve", "data_ranges", "halo":
            assert getattr(copy, name) == getattr(net, name)
        np.testing.assert_array_equal(copy(image), net(image), strict=True)


@settings(max_examples=10)
@given(
    generators.random_generators,
    st.lists(st.sampled_from(list(f.FEATURE_CLASSES)), min_size=1, max_size=2, unique=True),
    st.sampled_from(["boosting", "forest", "tree"]),
    st.sampled_from([(), (3,)]),
    dtypes,
)
def test_any_operator_survives_saving_and_pickling(
    tmp_path, rng, features, learner, channels, dtype
):
    image, other = make_random_image(rng, (2, 24, 24, *channels))
    labels = (50 * rng.integers(rng.integers(2, 5), size=(24, 24))).astype(dtype)
    options = {"levels": int(rng.integers(1, 4)), "trees": None if learner == "tree" else 2}
    operator = mm.WOperator(None, features, learner, **options).fit(image, labels, rng=rng)
    for copy in make_round_trip_copies(operator, tmp_path):
        assert (repr(copy), copy.summary()) == (repr(operator), operator.summary())
        np.testing.assert_array_equal(copy(other), operator(other), strict=True)
        np.testing.assert_array_equal(copy.predict_proba(other), operator.predict_proba(other))
