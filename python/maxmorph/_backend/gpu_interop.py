"""Calls on other libraries' GPU arrays, through DLPack or `__cuda_array_interface__`."""

from collections.abc import Callable, Mapping
from typing import Any

from maxmorph._arrays.namespace import get_dlpack_gpu_index, is_foreign_gpu_array
from maxmorph._backend.registry import get_named_device
from maxmorph._backend.results import map_result_arrays
from maxmorph._utils.errors import ArgumentError

_LEGACY_DEFAULT_STREAM = 1  # cudaStreamLegacy


def call_with_gpu_arrays(
    function: Callable[..., Any], image: Any, arguments: Mapping[str, Any], output_name: str
) -> Any:
    """Return function(image, **arguments) for CuPy views of the foreign arrays among them.

    The work runs on CuPy's current stream, after the work that produces the arrays, and before any
    that their library starts later. The result belongs to the image's library if that implements
    the array API standard (JAX), and is a CuPy array otherwise (Numba).
    """
    foreign = {name: x for name, x in arguments.items() if is_foreign_gpu_array(x)}
    if output_name in foreign and _get_interface(foreign[output_name]).get("data", (0, False))[1]:
        raise ArgumentError(output_name, "must be writeable")
    device = get_named_device(f"cuda:{_get_gpu_index(image)}")
    cupy, producer_streams = device.xp, set[int | None]()

    def view(array: Any) -> Any:
        if get_dlpack_gpu_index(array) is not None and not _get_interface(array).get("stream"):
            producer_streams.add(None)
            return cupy.from_dlpack(array)  # the producer makes the current stream wait
        producer_streams.add(stream := _get_interface(array).get("stream"))
        if not stream:  # Numba names no stream for its default one
            _wait_for_stream(cupy, cupy.cuda.get_current_stream().ptr, _LEGACY_DEFAULT_STREAM)
        return cupy.asarray(array)  # this waits for a named stream

    def convert(result: Any) -> Any:
        if result is views.get(output_name):
            return arguments[output_name]
        if hasattr(image, "__array_namespace__") and isinstance(result, cupy.ndarray):
            return image.__array_namespace__().from_dlpack(result)
        return result

    with device.activate():
        source, views = view(image), {name: view(x) for name, x in foreign.items()}
        try:
            result = function(source, **{**arguments, **views})
        finally:
            # Once the views are released, the producer may overwrite or reuse the memory.
            current = cupy.cuda.get_current_stream()
            for stream in producer_streams:
                if stream:
                    _wait_for_stream(cupy, stream, current.ptr)
                else:
                    current.synchronize()
        return map_result_arrays(convert, result)


def _get_interface(array: Any) -> Mapping[str, Any]:
    return getattr(array, "__cuda_array_interface__", {})


def _get_gpu_index(array: Any) -> int:
    if (index := get_dlpack_gpu_index(array)) is not None:
        return index
    runtime, pointer = get_named_device("cuda").xp.cuda.runtime, _get_interface(array)["data"][0]
    return int(runtime.pointerGetAttributes(pointer).device if pointer else runtime.getDevice())


def _wait_for_stream(cupy: Any, waiting: int, awaited: int) -> None:
    """Order later work on the stream `waiting` after earlier work on `awaited`, on the device."""
    event, runtime = cupy.cuda.Event(disable_timing=True), cupy.cuda.runtime
    runtime.eventRecord(event.ptr, awaited)
    runtime.streamWaitEvent(waiting, event.ptr)
