"""Model files with a valid checksum and wrong contents."""

import copy
import json

import numpy as np
import pytest

import maxmorph as mm
from maxmorph import features as f

REPLACEMENTS = (
    None,
    -1,
    0,
    1,
    2,
    7,
    300,
    2**70,
    0.5,
    np.nan,
    "guess",
    "sum",
    "lbp",
    [],
    {},
    True,
    [[]],
)


def classify_outcome(path, image):
    """Any other exception or result fails the test."""
    try:
        model = mm.load(path)
    except ValueError as error:
        message = str(error)
    else:
        try:
            result = model(image)
        except ValueError:  # the model is valid, but for other inputs
            return "incompatible"
        assert result.shape[:2] == image.shape[:2]
        assert repr(model).startswith(type(model).__name__)
        return "applied"
    assert path.name in message
    return "refused"


def generate_key_paths(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(min(len(value), 99)):
            yield from generate_key_paths(value[key], (*path, key))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", ["net", "operator"])
def test_any_altered_file_is_refused_or_runs(kind, tmp_path, rng):
    saved, image = tmp_path / "model.npz", rng.integers(256, size=(30, 30, 3), dtype=np.uint8)
    if kind == "net":
        model = mm.FilterNet(["convex", "erosion"], 3, 9, keep_undamaged=True)
        model.fit(image, degrade=mm.Salt(0.2), steps=3, rng=0)
    else:
        features = [f.LBP(3), f.Contrast(2, of=f.Detail(3, of=1)), f.Hessian(1, of="guess")]
        model = mm.WOperator(features=features, trees=3).fit(image, image[..., 0] // 99, rng=0)
    model.save(saved)
    with np.load(saved) as archive:
        arrays = dict(archive)
    header = json.loads(str(arrays.pop("header")))
    paths = list(generate_key_paths(header))[1:]
    outcomes = set()
    for _ in range(400):
        changed, tables = copy.deepcopy(header), dict(arrays)
        if rng.random() < 0.7:
            *parents, last = paths[rng.integers(len(paths))]
            container = changed
            for key in parents:
                container = container[key]
            container[last] = REPLACEMENTS[rng.integers(len(REPLACEMENTS))]
        else:
            name = rng.choice(list(arrays))
            table = tables[name].copy()
            table.flat[rng.integers(table.size or 1) :: 999] = np.array(
                rng.integers(-3, 3000)
            ).astype(table.dtype)
            forms = [table, table, table[:-1], table[:0], table.T, table * 1.0, table.sum()]
            tables[name] = forms[rng.integers(len(forms))]
        np.savez(saved, header=json.dumps(changed), **tables)
        outcomes.add(classify_outcome(saved, image[:9, :9]))
    assert {"refused", "applied"} <= outcomes
