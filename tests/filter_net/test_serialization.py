"""Model files."""

import errno
import os
from pathlib import Path

import numpy as np
import pytest

import maxmorph as mm
from tests.support.generators import make_random_net, rewrite_model_file


@pytest.fixture
def saved_path(rng, tmp_path):
    path = tmp_path / "net.npz"
    make_random_net(rng, window=(3, 2), units=4).save(path)
    return path


def test_save_and_load_preserve_net(rng, tmp_path):
    net = make_random_net(rng, ["concave"] * 3, (4, 3), 5, mode="mirror", keep_undamaged=True)
    image = mm.Pepper(0.3)(rng.integers(4096, size=(40, 40), dtype=np.uint16), rng)
    net.fit(image, degrade=mm.Pepper(0.3), steps=2, data_range=4095)
    net.save(str(tmp_path / "ñ et.NPZ"))
    loaded = mm.load(tmp_path / "ñ et.NPZ")
    assert (repr(loaded), loaded.data_ranges) == (repr(net), {"uint16": 4095})
    np.testing.assert_array_equal(loaded(image), net(image))


def test_format_version_1_loads():
    net = mm.load(Path(__file__).parents[1] / "data" / "filter_net_v1.npz")
    assert (net.mode, net.data_ranges, net.keep_undamaged) == ("wrap", {"uint16": 100}, False)
    # max(left + 10, here), then min(here, right - 20)
    assert net(np.array([[50, 90, 30, 40]], np.uint16)).tolist() == [[50, 80, 20, 30]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"header": {"format_version": 99}}, "format version 99.*upgrade"),
        ({"header": {"model": "Other"}}, "model must be one of"),
        ({"header": {"layers": ["convex"]}}, "4 arrays for 1 layers"),
        ({"header": {"layers": 3}}, "layers must be a list"),
        ({"header": {"equivariant": True}}, "bias must be zero"),
        ({"header": {"interpolate": "yes"}}, "interpolate must be True or False"),
        ({"header": {"colour_layers": ["convex"]}}, "lacks 'colour_weights_0'"),
        ({"header": {"mode": "valid"}}, "mode must be one of"),
        ({"header": {"fills": ["red"]}}, "fills must hold"),
        ({"header": {"data_ranges": {"uint8": -1}}}, "data_range must be positive"),
        ({"arrays": {"header": "[1]"}}, "no maxmorph header"),
        ({"arrays": {"bias_0": np.ones(3)}}, r"bias must have shape \(4,\)"),
        ({"arrays": {"weights_1": np.ones((4, 6))}}, "weights must have a shape"),
        ({"arrays": {"weights_1": np.array([print], object)}}, "damaged"),
        ({"removed_key": "header"}, "no maxmorph header"),
        ({"removed_key": "bias_1"}, "lacks 'bias_1'"),
    ],
)
def test_invalid_file_error_names_file_and_cause(saved_path, change, cause):
    with pytest.raises(ValueError, match=f"net.npz.*{cause}"):
        mm.load(rewrite_model_file(saved_path, **change))


def test_truncated_or_corrupted_file_never_loads_as_another_model(saved_path, rng):
    contents, image = saved_path.read_bytes(), rng.random((8, 8))
    expected = mm.load(saved_path)(image)
    messages = []
    for offset in range(0, len(contents), 13):
        for corrupted in (
            contents[:offset],
            contents[:offset] + bytes([contents[offset] ^ 0x55]) + contents[offset + 1 :],
        ):
            saved_path.write_bytes(corrupted)
            try:
                net = mm.load(saved_path)
            except ValueError as error:
                messages.append(str(error))
            else:  # the byte was one that zip ignores
                np.testing.assert_array_equal(net(image), expected)
    assert len(messages) > len(contents) / 13
    assert all("net.npz" in message for message in messages)


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_failed_save_preserves_existing_file(saved_path, monkeypatch, failure):
    def raise_failure(descriptor):
        raise failure

    before = saved_path.read_bytes()
    monkeypatch.setattr(os, "fsync", raise_failure)
    with pytest.raises(type(failure)):
        mm.FilterNet().save(saved_path)
    assert saved_path.read_bytes() == before
    assert list(saved_path.parent.iterdir()) == [saved_path]


@pytest.mark.parametrize(("name", "value"), [("keep_undamaged", 1), ("data_ranges", {"uint8": 0})])
def test_invalid_attribute_does_not_replace_file(saved_path, name, value):
    net, before = mm.load(saved_path), saved_path.read_bytes()
    setattr(net, name, value)
    with pytest.raises((TypeError, ValueError), match="must be"):
        net.save(saved_path)
    assert saved_path.read_bytes() == before


def test_numpy_scalar_data_range_is_saved(saved_path):
    net = mm.load(saved_path)
    net.data_ranges["uint16"] = np.uint16(4095)
    net.save(saved_path)
    assert mm.load(saved_path).data_ranges == {"uint16": 4095}


def test_invalid_path_raises(tmp_path):
    with pytest.raises(ValueError, match=r"ends in \.npz or a pretrained model \(.*pepper, "):
        mm.load("peper")
    with pytest.raises(FileNotFoundError, match=r"absent\.npz"):
        mm.load(tmp_path / "absent.npz")
    with pytest.raises(ValueError, match=r"path must end in \.npz"):
        mm.FilterNet().save(tmp_path / "net")
    with pytest.raises(FileNotFoundError, match=r"absent/net\.npz"):
        mm.FilterNet().save(tmp_path / "absent" / "net.npz")
