"""Validation of arguments that are one image or an iterable of images, and of their masks."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from maxmorph._arrays.namespace import get_gpu_index, get_namespace
from maxmorph._arrays.validation import as_image, as_numeric_array
from maxmorph._backend.dispatch import is_masked_array
from maxmorph._backend.registry import get_array_device
from maxmorph._utils.errors import Argument, ArgumentError, ArgumentTypeError
from maxmorph._utils.typing import Array


def as_images(name: str, value: Any, finite: bool = True) -> list[Array]:
    """Return `value` as a non-empty list of images. With `finite`, reject NaN and infinity."""
    if isinstance(value, str | bytes):
        raise ArgumentTypeError(
            name, f"must be arrays, not the string {value!r}; imread opens files"
        )
    is_nested_list = isinstance(value, list) and bool(value) and _is_row(value[0])
    if is_nested_list or hasattr(value, "__array__") or not isinstance(value, Iterable):
        value = [value]
    images = []
    for i, image in enumerate(value):
        if is_masked_array(image) and np.ma.is_masked(image):
            raise ArgumentError(name, "must have no masked pixels: call filled() first", index=i)
        images.append(as_image(Argument(name, i), image))
    if not images:
        raise ArgumentError(name, "must hold at least one image")
    for i, image in enumerate(images):
        if not image.size:
            raise ArgumentError(name, f"must have pixels, not shape {image.shape}", index=i)
        with get_array_device(image).activate():
            if (
                finite
                and image.dtype.kind == "f"
                and not get_namespace(image).isfinite(image).all()
            ):
                raise ArgumentError(name, "must be finite, but holds NaN or infinity", index=i)
    return images


def _is_row(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and np.isscalar(value[0])


def check_on_cpu(name: str, array: Array) -> Array:
    if get_gpu_index(array) is not None:
        raise ArgumentTypeError(name, "must be on the CPU, where operators run; call get() on it")
    return array


def to_bool_mask(name: str, value: ArrayLike, shape: tuple[int, ...]) -> Array:
    """Return a mask as bools of `shape`. It may have colour channels, or no batch axes."""
    mask = check_on_cpu(name, as_numeric_array(name, value))
    allowed_shapes = shape, shape[-2:]
    if (
        mask.shape not in allowed_shapes
        and mask.shape[:-1] in allowed_shapes
        and mask.shape[-1] in (1, 3)
    ):
        mask = np.asarray(mask.any(-1))
    if mask.shape not in allowed_shapes:
        raise ArgumentError(name, f"must have the image's size {shape}, not {mask.shape}")
    return np.broadcast_to(mask.astype(bool, copy=False), shape)
