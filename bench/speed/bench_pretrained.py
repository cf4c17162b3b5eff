"""The time of the pretrained models, beside inpainting that is given the mask and beside DnCNN."""

import numpy as np
import pytest
import skimage.data
from skimage.restoration import inpaint_biharmonic

import maxmorph as mm
from bench.baselines import dncnn, tv_inpainting


@pytest.mark.parametrize("library", ["maxmorph", "biharmonic", "TV"])
def test_pepper(compare_timings, photo, library):
    damaged, net = mm.Pepper(0.5)(photo, rng=0), mm.load("pepper")
    calls = {
        "maxmorph": lambda: net(damaged),
        "biharmonic": lambda: 255 * inpaint_biharmonic(damaged, damaged == 0),
        "TV": lambda: tv_inpainting.inpaint(damaged, damaged == 0),
    }
    restored = compare_timings("restoring 512×512 uint8 at p=0.5", library, calls[library])
    assert mm.metrics.psnr(restored, photo, data_range=255) > 28


@pytest.mark.parametrize("library", ["maxmorph", "DnCNN in OpenVINO"])
@pytest.mark.parametrize("kind", ["grey", "colour"])
def test_denoise(compare_timings, photo, kind, library):
    clean = (photo if kind == "grey" else skimage.data.astronaut()) / np.float32(255)
    noisy, group = mm.GaussianNoise(0.1)(clean, rng=0), f"denoising 512×512 float32, {kind}"
    if library == "maxmorph":
        net = mm.load("denoise")
        assert mm.metrics.psnr(compare_timings(group, library, lambda: net(noisy)), clean) > 28
    else:
        batch = np.ascontiguousarray(np.moveaxis(np.atleast_3d(noisy), -1, 0)[None])
        run_dncnn = dncnn.compile_dncnn(batch.shape)
        assert np.isfinite(compare_timings(group, library, lambda: run_dncnn(batch))).all()
