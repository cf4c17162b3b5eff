"""The architecture options of `maxmorph train`."""

import numpy as np
import skimage.data

import maxmorph as mm


def test_options_reach_net(assert_command_succeeds, assert_command_fails, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    image = skimage.data.chelsea()[100:130, 200:240]
    mm.imwrite("colour.png", image)
    mm.imwrite("grey.png", image[..., 0])
    options = "--window 3 --units 2 --channels 4 --input-channels 3 --skip --equivariant"
    options += " --no-interpolate --degrade pepper:0.3 --steps 3 --seed 0"
    assert_command_succeeds(f"train colour.png {options} -o net.npz")
    expected = mm.FilterNet(
        window=3,
        units=2,
        channels=4,
        input_channels=3,
        skip=True,
        equivariant=True,
        interpolate=False,
    )
    expected.fit(image, degrade=mm.Pepper(0.3), steps=3, rng=0)
    assert repr(mm.load("net.npz")) == repr(expected)
    assert_command_succeeds("apply net.npz colour.png -o result.png")
    np.testing.assert_array_equal(mm.imread("result.png"), expected(image))
    assert_command_fails(f"train grey.png {options} -o x.npz", "grey.png.*3 input channels, not 1")
    assert_command_fails("apply net.npz grey.png -o x.png", "3 input channels, not 1")
    assert_command_fails(
        "train grey.png --from net.npz --skip --degrade pepper:0.3 -o x.npz", "--skip"
    )
