"""Interrupted fits and their checkpoints."""

import errno
import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import maxmorph as mm
from maxmorph._filter_net.training import checkpoint
from maxmorph._filter_net.training.step import Trainer
from tests.support.filter_nets import (
    HALF_PEPPER,
    QUICK_FIT,
    flatten_parameters,
    make_small_net,
)


def make_interrupting_pepper(calls):
    """Return pepper noise that raises KeyboardInterrupt once, after `calls` patches."""
    counter = itertools.count()

    def degrade(patch, rng):
        if next(counter) == calls:
            raise KeyboardInterrupt
        return patch * (rng.random(patch.shape) > 0.5)

    return degrade


@pytest.mark.parametrize("same_net", [False, True])
@pytest.mark.parametrize(
    "extra_options",
    [{}, {"optimizer": "diagonal"}, {"optimizer": "eigenbasis"}, {"validation": 0.2}],
    ids=str,
)
def test_resumed_fit_is_bit_identical(photo, tmp_path, same_net, extra_options):
    options = QUICK_FIT | {"steps": 450} | extra_options
    uninterrupted, net = make_small_net(), make_small_net()
    expected = uninterrupted.fit(photo, degrade=make_interrupting_pepper(-1), **options)
    options["checkpoint"] = tmp_path / "state.npz"
    with pytest.raises(KeyboardInterrupt):
        net.fit(photo, degrade=make_interrupting_pepper(1100), **options)
    net = net if same_net else make_small_net()
    history = net.fit(
        photo, degrade=make_interrupting_pepper(1200), **options
    )  # too few for a fresh start
    np.testing.assert_array_equal(flatten_parameters(net), flatten_parameters(uninterrupted))
    np.testing.assert_array_equal(history.loss, expected.loss)
    assert (history.validation, net.trained_steps) == (
        expected.validation,
        uninterrupted.trained_steps,
    )


def test_resumed_multichannel_fit_is_bit_identical(photo, tmp_path):
    options = QUICK_FIT | {"steps": 200, "batch": 1}
    uninterrupted, interrupted, resumed = (
        mm.FilterNet(["convex"] * 3, 3, 2, channels=2, skip=True, equivariant=True)
        for _ in range(3)
    )
    uninterrupted.fit(photo, degrade=make_interrupting_pepper(-1), **options)
    options["checkpoint"] = tmp_path / "state.npz"
    with pytest.raises(KeyboardInterrupt):
        interrupted.fit(photo, degrade=make_interrupting_pepper(150), **options)
    resumed.fit(photo, degrade=make_interrupting_pepper(120), **options)
    np.testing.assert_array_equal(flatten_parameters(resumed), flatten_parameters(uninterrupted))


def test_checkpoint_of_format_version_1_resumes(tmp_path):
    """The file is from step 200 of this fit, whose layers have matrices of two shapes."""
    path = shutil.copy(Path(__file__).parents[1] / "data" / "checkpoint_v1.npz", tmp_path)
    with np.load(path) as archive:
        saved_losses = archive["losses"]
    y, x = np.mgrid[:32, :32]
    image = ((7 * x + 3 * y + x * y) % 200 + 20).astype(np.uint8)
    options = {"degrade": mm.Pepper(0.3), "steps": 300, "patch": 16, "batch": 2, "rng": 0}
    for _ in range(2):  # the second call reads the file that the first has migrated
        net = mm.FilterNet(["convex", "concave", "erosion"], 3, 9)
        history = net.fit(image, checkpoint=path, **options)
        np.testing.assert_array_equal(history.loss[:200], saved_losses)
        assert net.trained_steps == 300
        # The release that wrote the file continues to this mean.
        assert history.loss[200:].mean() == pytest.approx(0.018477, rel=0.01)


def test_checkpoint_rejects_different_fit(photo, tmp_path):
    path, options = tmp_path / "state.npz", {"images": photo, "degrade": HALF_PEPPER, **QUICK_FIT}
    make_small_net().fit(checkpoint=path, **options)
    before = path.read_bytes()
    for net, change, cause in [
        (make_small_net(), {"steps": 31}, "steps"),
        (make_small_net(), {"images": photo[::-1]}, "images"),
        (make_small_net(), {"degrade": mm.Pepper(0.4)}, "degrade"),
        (make_small_net(mode="wrap"), {}, "layers"),
        (make_small_net(interpolate=True), {}, "interpolate"),
        (make_small_net(start=1), {}, "initial weights"),
    ]:
        with pytest.raises(ValueError, match=rf"state\.npz.*differs in {cause};"):
            net.fit(checkpoint=path, **options | change)
    assert path.read_bytes() == before
    make_small_net().save(path)
    with pytest.raises(ValueError, match="not a checkpoint"):
        make_small_net().fit(checkpoint=path, **options)


def test_full_disk_preserves_previous_checkpoint(photo, tmp_path, monkeypatch):
    options = QUICK_FIT | {
        "steps": 300,
        "degrade": HALF_PEPPER,
        "checkpoint": tmp_path / "state.npz",
    }
    writes = itertools.count()

    def fsync(descriptor):
        if next(writes) > 1:
            raise OSError(errno.ENOSPC, "No space left")

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "SECONDS_BETWEEN_WRITES", 0)
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(OSError, match="No space"):
            make_small_net().fit(photo, **options)
    net, reference_net = make_small_net(), make_small_net()
    net.fit(photo, **options)
    reference_net.fit(photo, **options | {"checkpoint": None})
    np.testing.assert_array_equal(flatten_parameters(net), flatten_parameters(reference_net))


def test_same_net_resumes_after_interrupt_between_rounds(photo, tmp_path, monkeypatch):
    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    options = QUICK_FIT | {
        "steps": 300,
        "degrade": HALF_PEPPER,
        "checkpoint": tmp_path / "new" / "state.npz",
    }
    net = make_small_net()
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "reinitialize_dead_units", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            net.fit(photo, **options)
    net.fit(photo, **options)
    assert net.trained_steps == 300
