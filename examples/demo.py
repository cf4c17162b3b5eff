"""Remove low-light noise from a photo, and write it before and after: demo.py [OUTPUT]"""

import sys
import time

import numpy as np
import skimage.data

import maxmorph as mm

path = sys.argv[1] if len(sys.argv) > 1 else "demo.png"
photo = skimage.data.coffee()  # CC0, by Rachel Michetti; it is not in the training corpus
# Simulated shot noise and read noise, so that the result can be scored.
noisy = (mm.PoissonNoise(40) + mm.GaussianNoise(0.03))(photo, rng=0)
net = mm.load("denoise")

start = time.perf_counter()
restored = net(noisy)
milliseconds = 1000 * (time.perf_counter() - start)

mm.imwrite(path, np.hstack([noisy, restored]))
height, width, _ = photo.shape
print(f"noisy     {mm.metrics.psnr(noisy, photo):5.2f} dB  ({width}×{height}, colour)")
print(f"restored  {mm.metrics.psnr(restored, photo):5.2f} dB  in {milliseconds:.1f} ms")
print(f"wrote {path}")
