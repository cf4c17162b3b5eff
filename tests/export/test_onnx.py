"""Exported nets, run by ONNX Runtime."""

import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import skimage.data
from hypothesis import given, settings

import maxmorph as mm
import maxmorph.onnx
from maxmorph.cli import main
from tests.support import generators
from tests.support.filter_nets import MULTICHANNEL_OPTIONS, make_multichannel_case
from tests.support.generators import make_random_net
from tests.support.reference_models import assert_close


def make_session_runner(model):
    onnx.checker.check_model(model, full_check=True)
    assert {node.domain for node in model.graph.node} == {""}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    return lambda image: session.run(["result"], {"image": image})[0]


def assert_within_rounding(actual, expected):
    """Integers may differ by one level in a few pixels."""
    assert actual.dtype == expected.dtype
    if actual.dtype.kind == "f":
        return assert_close(actual, expected)
    difference = np.abs(actual - expected.astype(int))
    assert difference.max() <= 1
    assert difference.mean() < 0.02


@settings(max_examples=15)
@given(generators.random_generators, generators.border_modes)
def test_random_nets_match_at_any_size(rng, mode):
    layers = rng.choice(["convex", "concave", "dilation", "erosion"], rng.integers(1, 5)).tolist()
    window, keep_undamaged = tuple(rng.integers(1, 9, 2)), bool(rng.integers(2))
    net = make_random_net(
        rng, layers, window, rng.integers(1, 40), mode=mode, keep_undamaged=keep_undamaged
    )
    run = make_session_runner(mm.onnx.from_net(net))
    for max_side in 2, 6, 60:
        shape = *rng.integers(1, 5, 2), *rng.integers(1, max_side, 2)
        image = rng.random(shape, np.float32) * (rng.random(shape[-2:]) < 0.6)
        assert_close(run(image), net(image, channel_axis=1))


@pytest.mark.parametrize("fills", [("black",), ("white",), ("black", "white")], ids="+".join)
@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("mode", ["reflect", "wrap"])
def test_detection_matches_numpy(rng, fills, channels, mode):
    net = make_random_net(rng, window=(3, 3), mode=mode, keep_undamaged=True)
    net.fills = fills
    image = rng.choice(np.float32([0, 0, 0.3, 0.6, 1, 1]), (2, channels, 70, 80))
    image[..., :9, :30] = image[..., 40:46, 5:11] = 0
    image[..., 20:50, 40:] = rng.random((30, 40)) < 0.8
    image[..., 50:, 20:45] = 1
    result, expected = make_session_runner(mm.onnx.from_net(net))(image), net(image, channel_axis=1)
    assert_close(result, expected)
    np.testing.assert_array_equal(result == image, expected == image)


@pytest.mark.parametrize(
    ("dtype", "data_range"), [("uint8", None), ("uint16", 4095), ("int16", 32767), ("float32", 255)]
)
def test_dtypes_and_data_ranges_match(rng, dtype, data_range):
    net = make_random_net(rng, window=(3, 3))
    net.layers[1].weights[...] *= 4  # so that integers are clipped
    net.layers[1].bias[...] -= 1.5
    image = (rng.random((1, 1, 50, 60)) * (data_range or 255)).astype(dtype)
    model = mm.onnx.from_net(net, dtype=dtype, data_range=data_range)
    assert_within_rounding(
        make_session_runner(model)(image), net(image, data_range=data_range, channel_axis=1)
    )
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    assert metadata == {"halo": "2", "data_range": str(data_range or 255)}


@pytest.mark.parametrize("name", MULTICHANNEL_OPTIONS)
def test_multichannel_nets_match(rng, name):
    net, images = make_multichannel_case(rng, name)
    run = make_session_runner(mm.onnx.from_net(net))
    for image in images:
        np.testing.assert_allclose(run(image), net(image, channel_axis=1), rtol=0, atol=2e-5)


def test_invalid_argument_raises(rng):
    with pytest.raises(TypeError, match="only a FilterNet"):
        mm.onnx.from_net("pepper")
    with pytest.raises(ValueError, match=r"^dtype must be one of"):
        mm.onnx.from_net(mm.FilterNet(), dtype=np.int64)
    with pytest.raises(ValueError, match="data_range"):
        mm.onnx.from_net(make_random_net(rng), dtype=np.uint16)


def test_command_exports_pretrained_model(tmp_path):
    path = tmp_path / "new" / "pepper.onnx"
    assert main(["export", "pepper", "-o", str(path), "--dtype", "uint8"]) == 0
    damaged = mm.Pepper(0.5)(skimage.data.coffee()[:90, :120], rng=0)
    damaged[30:60, 40:80] = 0
    result = make_session_runner(onnx.load(path))(damaged.transpose(2, 0, 1)[None])
    assert_within_rounding(result[0].transpose(1, 2, 0), mm.load("pepper")(damaged))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("pepper -o net.npz", "must end in .onnx"),
        ("pepper -o old.onnx", "--overwrite"),
        ("absent.npz -o new.onnx", "absent.npz"),
        ("pepper -o new.onnx --dtype int64", "--dtype must be one of"),
        ("net.npz -o new.onnx --dtype uint16", "--data-range"),
    ],
)
def test_command_rejects_invalid_arguments(rng, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    make_random_net(rng).save("net.npz")
    (tmp_path / "old.onnx").write_text("old")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(["export", *arguments.split()]) != 0
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_command_names_missing_package(tmp_path, monkeypatch, capsys):
    monkeypatch.delattr(mm, "onnx")
    monkeypatch.setitem(sys.modules, "maxmorph.onnx", None)
    assert main(["export", "pepper", "-o", str(tmp_path / "net.onnx")]) != 0
    assert "pip install onnx" in capsys.readouterr().err
