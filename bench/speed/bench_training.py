"""The time of a training step, and the quality of the default fit."""

import time

import pytest
import skimage.data

import maxmorph as mm
from bench.baselines.torch_training import make_training_step
from bench.support import resumable_runner

KINDS = ["convex", "concave"] * 4
# The architecture of each net, and the number of steps of its timed fit.
NETS = {
    "the paper's net": ({"bias": True}, 1000),
    "4 channels": (
        {
            "layers": KINDS[:7],
            "window": 5,
            "units": 8,
            "channels": 4,
            "skip": True,
            "equivariant": True,
        },
        100,
    ),
    "6 channels, RGB": (
        {
            "layers": KINDS[:6],
            "window": 5,
            "units": 6,
            "channels": 6,
            "input_channels": 3,
            "equivariant": True,
        },
        100,
    ),
}


def make_case(name, photo):
    """Return the group's title, a new net and its training image."""
    net = mm.FilterNet(**NETS[name][0])
    image = photo if net.input_channels == 1 else skimage.data.astronaut()
    return f"a training step on 65,536 pixels, {name}", net, image


@pytest.mark.benchmark(min_rounds=1)
@pytest.mark.parametrize("name", NETS)
def test_step(compare_timings, photo, name):
    """Time a whole short fit, including its set-up and the frequent early refreshes."""
    (group, _, image), steps = make_case(name, photo), NETS[name][1]

    def fit_net():
        return make_case(name, photo)[1].fit(image, degrade=mm.Pepper(0.5), steps=steps, rng=0)

    history = compare_timings(group, "maxmorph", fit_net, per=steps)
    assert history.loss[-10:].mean() < history.loss[0] / 2


@pytest.mark.parametrize("library", ["PyTorch", "PyTorch, channels last"])
@pytest.mark.parametrize("name", NETS)
def test_step_of_baseline(compare_timings, photo, name, library):
    group, net, image = make_case(name, photo)
    net.fit(image, degrade=mm.Pepper(0.5), steps=20, rng=0)  # for dense weights
    run_step = make_training_step(net, image, channels_last="last" in library)
    assert compare_timings(group, library, run_step) < 0.2


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_default_fit(add_report_line, read_image_set, seed):
    training, classic = read_image_set("bsds400"), read_image_set("classic")
    net, start_time = mm.FilterNet(["convex", "concave"]), time.perf_counter()
    net.fit(training, degrade=mm.Pepper(0.5), rng=seed)
    seconds = time.perf_counter() - start_time
    psnr = resumable_runner.compute_mean_psnr(lambda x, _: net(x), classic, mm.Pepper(0.5))
    add_report_line(
        f"Default fit on bsds400, seed {seed}: {psnr:.2f} dB (paper 31.77) in {seconds:.1f} s"
    )
    assert psnr > 31.77
