"""A forward pass that exposes each layer's input and argmax indices, for training and pruning."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from maxmorph._arrays.namespace import get_namespace, to_host
from maxmorph._backend.device import CPU, Device
from maxmorph._maxout.kernels import LayerSpec, run_forward
from maxmorph._utils.typing import Array


class LayerActivation(NamedTuple):
    input: Array  # including the image's channels, if the layer has a skip
    output: Array
    argmax_indices: Array


def _restore_known(output: Array, missing: Array, known: Array) -> None:
    output *= missing
    output += known


class LayerwiseRunner:
    """Each layer writes into the next one's input buffer, so a skip needs no concatenation."""

    def __init__(self, device: Device, layers: Sequence[LayerSpec], mode: str) -> None:
        self._device, self._mode, self.layers = device, mode, layers
        self._plain_layers = [
            dataclasses.replace(layer, has_skip=False, restores_known=False) for layer in layers
        ]
        self._restore_known = device.fuse(_restore_known)
        # A buffer has the layer's output channels, then the image's if the next layer has a skip.
        next_skips = [layer.has_skip for layer in layers[1:]] + [False]
        self._buffer_kinds = [
            (layer.output_channels, has_skip)
            for layer, has_skip in zip(layers, next_skips, strict=True)
        ]
        self._cached_shape: tuple[int, ...] = ()
        self._cached_buffers: dict[tuple[int, bool], tuple[Array, Array]] = {}

    def iterate_layers(self, image: Array, missing: Array | None) -> Iterator[LayerActivation]:
        """Yield the activations of a float32 `image` (N, C, H, W), allocated one at a time."""

        def allocate_next(kind: tuple[int, bool]) -> tuple[Array, Array]:
            outputs, indices = self._allocate_buffers(image, kind, 1)
            _copy_skip_channels(outputs, image, kind)
            return outputs[0], indices[0]

        return self._run_layers(image, missing, map(allocate_next, self._buffer_kinds))

    def compute_activations(self, image: Array, missing: Array | None) -> list[LayerActivation]:
        """Return all activations, which are valid until the next call.

        Buffers of one kind are stacked, so that a single copy fills their skip channels.
        """
        # New host memory costs page faults. A GPU's pool does not, and a captured graph needs its
        # own buffers.
        if self._device is not CPU or image.shape != self._cached_shape:
            self._cached_shape, counts = image.shape, Counter(self._buffer_kinds)
            self._cached_buffers = {x: self._allocate_buffers(image, x, counts[x]) for x in counts}
        stacks = {}
        for kind, (outputs, indices) in self._cached_buffers.items():
            _copy_skip_channels(outputs, image, kind)
            stacks[kind] = iter([(outputs[i], indices[i]) for i in range(len(outputs))])
        return list(self._run_layers(image, missing, (next(stacks[x]) for x in self._buffer_kinds)))

    def _allocate_buffers(
        self, image: Array, kind: tuple[int, bool], count: int
    ) -> tuple[Array, Array]:
        (channels, has_skip), (batch_size, image_channels, *size) = kind, image.shape
        xp, buffer_channels = self._device.xp, channels + has_skip * image_channels
        outputs = xp.empty((count, batch_size, buffer_channels, *size), np.float32)
        return outputs, xp.empty((count, batch_size, channels, *size), np.int32)

    def _run_layers(
        self, image: Array, missing: Array | None, buffers: Iterator[tuple[Array, Array]]
    ) -> Iterator[LayerActivation]:
        known, layer_input = None if missing is None else image * ~missing, image
        for layer, plain_layer, (buffer, indices) in zip(
            self.layers, self._plain_layers, buffers, strict=True
        ):
            output = buffer[:, : layer.output_channels]
            arguments = layer_input, [plain_layer], self._mode, 0, output
            run_forward(self._device, *arguments, argmax_indices=indices)
            if layer.restores_known and missing is not None and known is not None:
                shared = np.s_[:, : min(image.shape[1], layer.output_channels)]
                self._restore_known(output[shared], missing[shared], known[shared])
            yield LayerActivation(layer_input, output, indices)
            layer_input = buffer


def _copy_skip_channels(outputs: Array, image: Array, kind: tuple[int, bool]) -> None:
    channels, has_skip = kind
    if has_skip:
        outputs[:, :, channels:] = image


def count_unit_usage(argmax_indices: Array, unit_count: int) -> Array:
    """Return how often each unit is selected, as (C_out, K) on the host, from (N, C_out, H, W)."""
    xp, channel_count = get_namespace(argmax_indices), argmax_indices.shape[1]
    offsets = xp.arange(0, channel_count * unit_count, unit_count, dtype=np.int32)
    unit_indices = (argmax_indices + offsets[:, None, None]).ravel()
    counts = xp.bincount(unit_indices, minlength=channel_count * unit_count)
    return to_host(counts).reshape(channel_count, unit_count)
