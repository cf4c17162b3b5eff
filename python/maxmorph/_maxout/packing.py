"""Layers in the form that a net keeps on a device between calls."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from maxmorph._arrays.namespace import to_host
from maxmorph._backend.device import CPU, Device
from maxmorph._maxout.kernels import LayerSpec, prepare_layers, run_forward

if TYPE_CHECKING:
    from maxmorph._backend.cuda import Gpu

# In 8-bit levels. Rounded results then differ by one level at most, with a margin of two for the
# pixels that the test image lacks.
_MAX_FLOAT16_ERROR = 0.5


def pack_layers(
    device: Device, layers: Sequence[LayerSpec], dtype: np.dtype[Any]
) -> tuple[LayerSpec, ...]:
    """Return `layers` ready to filter images of `dtype` on `device`, from any stream.

    `layers` holds host arrays. On a GPU they are uploaded and packed, so the result does not
    follow later edits of them.
    """
    if device is CPU:
        return prepare_layers(device, layers)
    gpu = cast("Gpu", device)
    # The result outlives the call, so it must not be in the private pool of a caller's CUDA graph.
    with gpu.xp.cuda.using_allocator(None):
        uploaded = prepare_layers(gpu, layers)
        prepared = tuple(replace(x, packed_weights=gpu.pack_weights(x)) for x in uploaded)
        is_8_bit = dtype.kind in "iu" and dtype.itemsize == 1
        if is_8_bit and measure_float16_error(gpu, prepared, dtype) <= _MAX_FLOAT16_ERROR:
            prepared = tuple(replace(x, allows_float16=True) for x in prepared)
    gpu.xp.cuda.get_current_stream().synchronize()
    return prepared


def measure_float16_error(gpu: Gpu, layers: Sequence[LayerSpec], dtype: np.dtype[Any]) -> float:
    """Return the largest error of float16 on noise that spans the range of the 8-bit `dtype`.

    A bound from the norms of the weights would reject every deep net.
    """
    limits, rng = np.iinfo(dtype), np.random.default_rng(0)
    shape = (layers[0].input_channels, 16, 64)
    noise = rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    # With `restores_known`, only the zeros are computed.
    noise[..., :32] *= rng.random((16, 32)) < 0.5
    image, results = gpu.xp.asarray(noise), []
    for device in gpu, gpu.with_float16():
        output = gpu.xp.empty((layers[-1].output_channels, *shape[1:]), np.float32)
        run_forward(device, image, layers, "reflect", 0, output)
        results.append(to_host(output))
    with np.errstate(invalid="ignore"):
        return float(np.abs(results[0] - results[1]).max())
