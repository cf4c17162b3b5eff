"""NumPy and CuPy views of PyTorch tensors.

Nothing here imports torch: a caller who has a tensor has already done so.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, cast

import numpy as np

from maxmorph._arrays.namespace import get_gpu_index, get_loaded_class, get_namespace
from maxmorph._backend.cpu_runtime import set_num_threads
from maxmorph._backend.registry import get_named_device
from maxmorph._backend.results import map_result_arrays
from maxmorph._utils.errors import ArgumentError, ArgumentTypeError
from maxmorph._utils.typing import Array


def is_tensor(value: object) -> bool:
    return isinstance(value, get_loaded_class("torch", "Tensor"))


def _get_device_name(tensor: Any) -> str:
    return str(tensor.device)


def check_tensor_device(name: str, tensor: Any, image: Any) -> None:
    if (actual := _get_device_name(tensor)) != (expected := _get_device_name(image)):
        raise ArgumentTypeError(name, f"must be on the image's device, {expected}, not {actual}")


@contextmanager
def view_tensors(image: Any) -> Iterator[Callable[[str, Any], Array]]:
    """Yield view(name, tensor), which returns an array for a tensor on the device of `image`.

    Within the block, CuPy uses torch's current stream and torch's allocator.
    """
    torch, device_name = sys.modules["torch"], _get_device_name(image)
    if device_name.partition(":")[0] not in ("cpu", "cuda"):
        raise TypeError(f"a tensor must be on the CPU or a CUDA device, not {device_name}")
    if torch.utils.data.get_worker_info() is not None:  # the loader divides the cores
        set_num_threads(torch.get_num_threads())
    device = get_named_device(device_name)
    xp = device.xp

    def view(name: str, tensor: Any) -> Array:
        check_tensor_device(name, tensor, image)
        tensor = tensor.detach().resolve_neg()
        if tensor.dtype == torch.bfloat16:  # NumPy has no such dtype
            tensor = tensor.float()
        return np.from_dlpack(tensor) if xp is np else _view_with_cupy(xp, tensor)

    def allocate(size: int) -> Any:
        return _get_memory_pointer(xp, image.new_empty(size, dtype=torch.uint8))

    if xp is np:
        yield view
        return
    with (
        torch.cuda.device(device_name),
        device.activate(),
        xp.cuda.Stream.from_external(torch.cuda.current_stream()),
        xp.cuda.using_allocator(allocate),
    ):
        yield view


def call_with_tensors(
    function: Callable[..., Any],
    image: Any,
    arguments: Mapping[str, Any],
    name: str = "image",
    output_name: str = "out",
    keeps_dtype: bool = False,
) -> Any:
    """Return function(image, **arguments) for views of the tensors among them; see `dispatch`."""
    torch, output = sys.modules["torch"], arguments.get(output_name)
    tensors = {key: x for key, x in {name: image, **arguments}.items() if is_tensor(x)}
    for key, tensor in tensors.items():
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ArgumentError(
                key,
                "requires a gradient, which this call would drop: use maxmorph.torch, or detach it",
            )
    dtype = image.dtype if keeps_dtype and output is None else None
    if isinstance(output, torch.dtype):
        dtype, arguments = output, {**arguments, output_name: _to_numpy_dtype(output)}
    elif output is not None and not isinstance(output, (type, str, np.dtype)):
        _check_output(output_name, output)

    def convert(result: Any) -> Any:
        if result is views.get(output_name):
            return tensors[output_name]
        tensor = _to_tensor(result, image)
        is_bfloat16 = dtype == torch.bfloat16 and tensor.dtype == torch.float32
        return tensor.to(dtype) if is_bfloat16 else tensor

    with view_tensors(image) as view:
        views = {key: view(key, tensor) for key, tensor in tensors.items()}
        result = function(views[name], **{key: views.get(key, x) for key, x in arguments.items()})
        if output_name in views:
            output = tensors[output_name]
            if output.dtype == torch.bfloat16 or output.is_neg():  # its view is a copy
                output.copy_(_to_tensor(views[output_name], image))
            torch.autograd.graph.increment_version(output)
        return map_result_arrays(convert, result)


def _check_output(name: str, output: Any) -> None:
    if not is_tensor(output):
        raise ArgumentTypeError(
            name, f"must be a tensor, as the image is, not {type(output).__name__}"
        )
    if any(n > 1 and not stride for n, stride in zip(output.shape, output.stride(), strict=True)):
        raise ArgumentError(name, "must not be an expanded tensor, whose elements share memory")


def _to_numpy_dtype(dtype: Any) -> np.dtype[Any]:
    name = str(dtype).removeprefix("torch.")
    return np.dtype("float32" if name == "bfloat16" else name)


def _get_memory_pointer(cupy: Any, tensor: Any) -> Any:
    """Return a CuPy pointer to the first element of `tensor`, which keeps its storage alive."""
    storage, gpu_index = tensor.untyped_storage(), cupy.cuda.runtime.getDevice()
    memory = cupy.cuda.UnownedMemory(storage.data_ptr(), storage.nbytes(), tensor, gpu_index)
    return cupy.cuda.MemoryPointer(memory, tensor.storage_offset() * tensor.element_size())


def _view_with_cupy(cupy: Any, tensor: Any) -> Array:
    # Both libraries are on one stream, so DLPack's stream exchange is unnecessary. It also fails
    # with CUPY_CUDA_PER_THREAD_DEFAULT_STREAM, whose stream handle torch rejects.
    shape, dtype = tuple(tensor.shape), _to_numpy_dtype(tensor.dtype)
    if not tensor.numel():
        return cast(Array, cupy.empty(shape, dtype))
    strides = tuple(stride * dtype.itemsize for stride in tensor.stride())
    pointer = _get_memory_pointer(cupy, tensor)
    return cast(Array, cupy.ndarray(shape, dtype, memptr=pointer, strides=strides))


def _to_tensor(array: Any, image: Any) -> Any:
    """Return `array` as a tensor on the device of `image`. Call it within `view_tensors`."""
    torch, is_reversed = sys.modules["torch"], any(stride < 0 for stride in array.strides)
    if get_gpu_index(array) is None:
        return torch.from_numpy(array.copy() if is_reversed or not array.flags.writeable else array)
    # The tensor must use torch's own storage: record_stream ignores memory imported by DLPack.
    dtype = getattr(torch, array.dtype.name)
    owner: Any = getattr(array.data.mem, "_owner", None)
    if array.size and not is_reversed and is_tensor(owner):
        storage = owner.untyped_storage()
        offset = (array.data.ptr - storage.data_ptr()) // array.itemsize
        strides = [stride // array.itemsize for stride in array.strides]
        return image.new_empty(0, dtype=dtype).set_(storage, offset, array.shape, strides)
    tensor = image.new_empty(array.shape, dtype=dtype)
    _view_with_cupy(get_namespace(array), tensor)[...] = array
    return tensor
