"""Model files saved by each release give the output that the release recorded."""

from pathlib import Path

import numpy as np
import pytest

import maxmorph as mm
from tests.support.reference_models import assert_close

RELEASED = Path(__file__).parents[1] / "data" / "released"
MODEL_PATHS = sorted(path for path in RELEASED.glob("*/*.npz") if path.name != "expected.npz")


def test_every_recorded_output_has_a_model_file():
    recorded = set()
    for path in RELEASED.glob("*/expected.npz"):
        with np.load(path) as arrays:
            recorded |= {path.with_name(key.partition(".")[0] + ".npz") for key in arrays}
    assert len(recorded) >= 8
    assert recorded == set(MODEL_PATHS)


@pytest.mark.usefixtures("instruction_set")
@pytest.mark.parametrize("path", MODEL_PATHS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_released_model_gives_its_recorded_output_before_and_after_saving(path, tmp_path):
    with np.load(path.with_name("expected.npz")) as arrays:
        image, expected = arrays[f"{path.stem}.input"], arrays[f"{path.stem}.output"]
    model = mm.load(path)
    model.save(tmp_path / "model.npz")
    for result in model(image), mm.load(tmp_path / "model.npz")(image):
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        if isinstance(model, mm.WOperator):
            np.testing.assert_array_equal(result, expected)
        elif expected.dtype.kind == "f":
            assert_close(result, expected)
        else:  # a value near a rounding boundary depends on the instruction set
            assert np.abs(result.astype(int) - expected).max() <= 1
            assert np.mean(result != expected) < 0.001
