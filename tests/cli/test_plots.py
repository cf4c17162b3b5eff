"""`maxmorph show`, and the pictures of `eval`."""

from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

import maxmorph as mm
from maxmorph._diagnostics import plots
from maxmorph.cli import main


@pytest.fixture(autouse=True)
def image(tmp_path, monkeypatch, photo):
    monkeypatch.chdir(tmp_path)
    image = photo[100:140, 200:250]
    mm.imwrite("photo.png", image)
    mm.WOperator(3, ["raw", "lbp"], "tree").fit(image, image > 99, rng=0).save("op.npz")
    return image


def test_wins_are_fractions_of_pixels():
    net = mm.FilterNet(["convex"], (1, 3), 2)
    net.layers = [mm.Layer("convex", np.float32([[[1, 0, 0]], [[0, 0, 1]]]), np.zeros(2, "f4"))]
    assert net.wins([[1.0, 2, 3, 0]])[0].tolist() == [0.5, 0.5]
    assert net.wins([[1.0, 2, 3, 4]])[0].tolist() == [0, 1]


def test_net_plot_has_filters_usage_and_curve(image):
    net = mm.FilterNet(["convex", "erosion"], 3, 9)
    for _ in range(2):
        net.fit(image, degrade=mm.Pepper(0.3), steps=5, rng=0)
    wins = net.wins(image)
    filters, heights, curve = plots.plot_net(net, wins).axes
    np.testing.assert_array_equal(
        filters.images[0].get_array(), net.layers[0].weights[wins[0].argmax()]
    )
    assert (len(filters.images), filters.texts[0].get_text()) == (9, f"{wins[0].max():.1%}")
    assert len(heights.images) == 2
    assert curve.lines[0].get_xdata().tolist() == list(range(1, 11))


def test_multichannel_plot_has_one_strip_for_each_unit(image):
    net = mm.FilterNet(window=3, units=2, channels=3, skip=True)
    usage = net.wins(image)
    first, second = plots.plot_net(net, usage).axes
    assert (len(first.images), len(second.images)) == (6, 2)
    most_used = net.layers[1].weights[0, usage[1].argmax()]
    np.testing.assert_array_equal(second.images[0].get_array(), np.hstack(most_used))


def test_plot_includes_colour_layers(image):
    net = mm.FilterNet(["convex"], 3, 2)
    net.colour_layers = mm.FilterNet(["concave"], 3, 2, input_channels=3).layers
    grey, colour = plots.plot_net(net, net.wins(image)).axes
    assert colour.get_title("left").startswith("RGB layer 1 of 1, concave: 6 of 6 filters")
    assert (len(grey.images), len(colour.images)) == (2, 6)


def test_operator_plot_has_importances():
    op = mm.load("op.npz")
    [panel] = plots.plot_operator(op).axes
    bars = zip(panel.get_yticklabels(), panel.patches, strict=True)
    assert {name.get_text(): bar.get_width() / 100 for name, bar in bars} == pytest.approx(
        op.importances_[0]
    )


def test_show(assert_command_succeeds, assert_command_fails, capsys):
    mm.FilterNet(window=3, units=9).save("net.npz")
    assert_command_succeeds("show net.npz photo.png -o net.png")
    red, green, blue = np.moveaxis(mm.imread("net.png")[..., :3].astype(int), -1, 0)
    # Each of the 18 units is one positive tap, which is a dark red square.
    assert ndimage.label((red > green + 80) & (red > blue + 50))[1] == 18
    assert_command_succeeds("show op.npz -o op.svg")
    assert "Raw(window=3)" in Path("op.svg").read_text()
    assert_command_fails("show op.npz -o op.svg", "already exists")
    assert_command_fails("show net.npz photo.png -o photo.png --overwrite", "also an input")
    assert_command_fails("show op.npz -o op.doc", "must end in")
    assert main(["show", "op.npz"]) == 0
    assert capsys.readouterr().out == mm.load("op.npz").summary() + "\n"


def test_eval_marks_wrong_labels_on_each_page(image, assert_command_fails, capsys):
    target = (image > 99) * np.uint8(255)
    wrong = target.copy()
    wrong[:3] = ~wrong[:3]
    mm.imwrite("in.tif", [image] * 2)
    mm.imwrite("gt.tif", [target, wrong])
    command = "eval op.npz in.tif gt.tif --pictures seen"
    assert main(command.split()) == 0
    capsys.readouterr()
    for name, wanted in ("in", target), ("in-2", wrong):
        _, result, shown, error = np.hsplit(mm.imread(f"seen/{name}.png"), 4)
        np.testing.assert_array_equal([result[..., 0], shown[..., 0]], [target, wanted])
        np.testing.assert_array_equal((error == [255, 0, 0]).all(-1), wanted != target)
    assert_command_fails(command, "already exists")


def test_eval_draws_a_nets_error(image):
    mm.imwrite("damaged.png", damaged := mm.Pepper(0.5)(image, rng=0))
    assert main(["eval", "pepper", "damaged.png", "photo.png", "--pictures", "seen"]) == 0
    first, *_, error = np.hsplit(mm.imread("seen/damaged.png")[..., 0], 4)
    np.testing.assert_array_equal(first == 0, damaged == 0)
    np.testing.assert_array_equal(error > 0, mm.load("pepper")(damaged) != image)
