"""Operator files."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import maxmorph as mm
from maxmorph import features as f
from maxmorph._w_operator.model import deserialize_operator, serialize_operator
from tests.support.generators import rewrite_model_file

IMAGE = np.random.default_rng(0).integers(256, size=(40, 45, 3), dtype=np.uint8)
TARGET = (IMAGE[..., 0] // 128 + np.roll(IMAGE[..., 1], 1, 0) // 200).astype(np.int16) - 1


@pytest.fixture(scope="module")
def operator():
    features = ["raw", f.LBP(mm.disk(2), of=1), f.Contrast(2, of=f.Detail(3, of="grey"))]
    features += [f.Profile(1, of=0), f.Raw(3, of="guess"), f.Hessian(1, of="guess")]
    features += [f.Texture(1, 2, of=f.Difference(1, of=0)), f.Standardised(2, noise_floor=0.1)]
    return mm.WOperator(3, features, levels=3, trees=3).fit(IMAGE, TARGET, rng=0)


@pytest.fixture
def saved_path(operator, tmp_path):
    operator.save(tmp_path / "op.npz")
    return tmp_path / "op.npz"


def test_saved_operator_round_trips(operator, saved_path):
    loaded = mm.load(saved_path)
    assert (repr(loaded), loaded.summary()) == (repr(operator), operator.summary())
    np.testing.assert_array_equal(loaded.predict_proba(IMAGE), operator.predict_proba(IMAGE))
    np.testing.assert_array_equal(loaded(IMAGE), operator(IMAGE), strict=True)


def test_loaded_operator_needs_no_training_library(saved_path):
    code = (
        "import sys; sys.modules.update(lightgbm=None, sklearn=None, scipy=None);"
        "import numpy, maxmorph; print(maxmorph.load(sys.argv[1])(numpy.ones((4, 5), 'u1')).shape)"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", code, saved_path], text=True) == "(4, 5)\n"
    )


def test_format_version_1_is_migrated():
    op = mm.load(Path(__file__).parents[1] / "data" / "operator_v1.npz")
    # The label is 7 within two pixels of a nonzero one; each level has a halo of 1.
    assert op(np.array([[0, 0, 0, 0, 0, 9, 0, 0, 0, 0]], np.uint8)).tolist() == [
        [3, 3, 3, 7, 7, 7, 7, 7, 3, 3]
    ]


def test_format_version_2_is_migrated():
    directory = Path(__file__).parents[1] / "data"
    operator = mm.load(directory / "operator_v2.npz")
    with np.load(directory / "operator_v2_output.npz") as recorded:
        np.testing.assert_array_equal(operator(recorded["image"]), recorded["labels"])
    assert operator.features[0] == f.Raw(3, of=f.Detail(4, 9))


@pytest.mark.parametrize(
    ("level", "message"), [(0, "a step index out of range"), (2, "requires 4 levels, not 3")]
)
def test_guess_of_an_invalid_level_is_rejected(operator, level, message):
    header, arrays = serialize_operator(operator)
    steps = header["steps"]
    index = next(i for i, step in enumerate(steps) if step[0] == "guess")
    if level:
        steps[index][-1] = level
    else:  # the first level reads its own output
        arrays["columns_0"][0, 0] = index
    with pytest.raises(ValueError, match=message):
        deserialize_operator(header, arrays)


@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        ("nodes_1", (0, 1), 0, "a child index out of range"),
        ("nodes_1", (0, 1), 2**31 - 1, "a child index out of range"),
        ("nodes_0", (0, 0), 2**30, "a feature index out of range"),
        ("nodes_0", (-1, 1), 10**6, "a leaf index out of range"),
        ("trees_0", (0, 0), -1, "a root index out of range"),
        ("trees_0", (0, 1), 3, "a score index out of range"),
        ("columns_1", (0, 0), 0, "a step that is not quantized"),
        ("columns_1", (0, 0), 999, "a step index out of range"),
        ("columns_1", (0, 2), -(2**31), "an offset out of range"),
        ("values_1", (0, 0), np.nan, "a leaf value out of range"),
    ],
)
def test_invalid_index_is_rejected(saved_path, name, index, value, message):
    with np.load(saved_path) as archive:
        array = archive[name]
    array[index] = value
    with pytest.raises(ValueError, match=f"op.npz.*{message}"):
        mm.load(rewrite_model_file(saved_path, arrays={name: array}))


def test_threshold_is_saved_apart_from_the_probabilities(tmp_path):
    operator = mm.WOperator(1, "raw", trees=3).fit(IMAGE, TARGET > 0, rng=0)
    operator.threshold_ = 0.125
    operator.save(tmp_path / "op.npz")
    loaded = mm.load(tmp_path / "op.npz")
    assert loaded.threshold_ == 0.125
    np.testing.assert_array_equal(loaded(IMAGE), operator.predict_proba(IMAGE)[..., 1] > 0.125)


def test_version_1_signed_range_and_features_are_migrated(tmp_path):
    features = f.Raw(1, of=f.Standardised(2))
    operator = mm.WOperator(features=features, trees=3).fit(IMAGE, TARGET > 0, rng=0)
    header, arrays = serialize_operator(operator)
    del header["threshold"], header["hints"], header["settings"]["features"]["of"]["noise_floor"]
    header["steps"] = [step[:-1] for step in header["steps"]]
    inputs = {"channels": 3, "two_tone": False, "signed": True, "data_ranges": {"float": 2.0}}
    migrated = deserialize_operator(header | {"format_version": 1, "inputs": inputs}, arrays)
    migrated.save(tmp_path / "op.npz")
    loaded = mm.load(tmp_path / "op.npz")
    assert (loaded.features, loaded.threshold_) == (features, 0.5)
    signed_image = IMAGE / 255 * 4 - 2
    assert np.mean(loaded(signed_image) != operator(IMAGE)) < 0.002
