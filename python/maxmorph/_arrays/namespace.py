"""The device, the array module (NumPy or CuPy) and the memory of an array."""

import sys
from typing import Any

import numpy as np

from maxmorph._utils.typing import Array

# kDLCUDA and kDLCUDAManaged of DLPack's DLDeviceType.
_DLPACK_CUDA_TYPES = 2, 13


def get_loaded_class(module: str, name: str) -> Any:
    """Return a class for `isinstance`, or () if its module is not loaded, so none can exist."""
    return getattr(sys.modules.get(module), name, ())


def get_gpu_index(array: object) -> int | None:
    """Return the index of the GPU that holds a CuPy array, and None for any other object."""
    if type(array) is np.ndarray or not isinstance(array, get_loaded_class("cupy", "ndarray")):
        return None
    return int(array.device.id)


def get_dlpack_gpu_index(array: Any) -> int | None:
    """Return the index of the GPU that `array` reports through DLPack, if any."""
    if not hasattr(type(array), "__dlpack_device__"):
        return None
    device_type, index = array.__dlpack_device__()
    return int(index) if device_type in _DLPACK_CUDA_TYPES else None


def is_foreign_gpu_array(value: object) -> bool:
    """Return whether `value` is in GPU memory and belongs to another library than CuPy."""
    if isinstance(value, (np.ndarray, list, type)) or get_gpu_index(value) is not None:
        return False
    return get_dlpack_gpu_index(value) is not None or hasattr(value, "__cuda_array_interface__")


def get_namespace(array: Array) -> Any:
    """Return the module that computes on the device of `array`: NumPy or CuPy."""
    return np if get_gpu_index(array) is None else sys.modules["cupy"]


def to_host(array: Any) -> Array:
    """Return a NumPy copy of a CuPy array, and any other object unchanged."""
    host: Array = array if get_gpu_index(array) is None else array.get()
    return host


def may_share_memory(first: Array, second: Array) -> bool:
    """Return whether the address ranges of two arrays on one device overlap.

    `cupy.may_share_memory` first compares the allocations' base pointers, so it misses the overlap
    of two views that were imported separately from another library.
    """
    if get_gpu_index(first) is None:
        return np.may_share_memory(first, second)
    if not first.size or not second.size:
        return False
    (first_begin, first_end), (second_begin, second_end) = map(_get_byte_bounds, (first, second))
    return first_begin < second_end and second_begin < first_end


def _get_byte_bounds(array: Any) -> tuple[int, int]:
    offsets = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
    begin = array.data.ptr + sum(offset for offset in offsets if offset < 0)
    return begin, begin + sum(map(abs, offsets)) + array.itemsize
