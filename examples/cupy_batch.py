"""Restore a batch on the GPU, on a stream of its own, and bring back only the result."""

import cupy
import numpy as np
import skimage.data

import maxmorph as mm

photo = skimage.data.camera()[100:148, 200:248]
clean = np.stack([photo, photo.T])
damaged = mm.Pepper(0.5)(clean, rng=0)
net = mm.load("pepper")

with cupy.cuda.Stream(non_blocking=True):
    batch = cupy.asarray(damaged)
    net(batch, out=batch)
    restored = batch.get()

print(f"damaged   {mm.metrics.psnr(damaged, clean):.1f} dB")
print(f"restored  {mm.metrics.psnr(restored, clean):.1f} dB")
