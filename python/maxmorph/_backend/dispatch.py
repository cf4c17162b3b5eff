"""Dispatch on the library of the input array, which determines the type of the result.

| Input                              | `function` gets                | Result                     |
| ---------------------------------- | ------------------------------ | -------------------------- |
| NumPy, CuPy, or any host array     | the same object                | as returned                |
| `torch.Tensor`                     | a NumPy or CuPy view           | a tensor on that device    |
| another library's GPU array        | a CuPy view                    | on that GPU                |
| `dask.array.Array`                 | nothing: `map_dask` is called  | a lazy array               |
| `xarray.DataArray`                 | its data, dispatched again     | a DataArray                |
| `numpy.ma.MaskedArray`             | it, only with `accepts_masked` | as returned                |
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from maxmorph._arrays.namespace import get_gpu_index, get_loaded_class, is_foreign_gpu_array
from maxmorph._backend import dask_interop, gpu_interop, torch_interop, xarray_interop
from maxmorph._utils.errors import ArgumentTypeError


def is_masked_array(value: object) -> bool:
    return isinstance(value, get_loaded_class("numpy.ma", "MaskedArray"))


def is_foreign_array(value: object) -> bool:
    """Return whether `dispatch` does more with `value` than pass it to `function`."""
    if type(value) is np.ndarray or get_gpu_index(value) is not None:
        return False
    return (
        torch_interop.is_tensor(value)
        or dask_interop.is_dask_array(value)
        or xarray_interop.is_data_array(value)
        or is_masked_array(value)
        or is_foreign_gpu_array(value)
    )


def dispatch(
    function: Callable[..., Any],
    image: Any,
    arguments: Mapping[str, Any],
    *,
    map_dask: Callable[..., Any] | None = None,
    name: str = "image",
    output_name: str = "out",
    keeps_dtype: bool = False,
    accepts_masked: bool = False,
    result_dimension: str | None = None,
) -> Any:
    """Return function(image, **arguments), converting arrays from and to the image's library.

    Parameters
    ----------
    function : callable
        It takes NumPy or CuPy arrays and returns one, or a tuple or list with some among its items.
    image : array_like
        The argument whose library decides.
    arguments : mapping
        All other arguments. Arrays of the image's library are converted, and the rest passed on.
    map_dask : callable, optional
        Called like `function` for a Dask image, with arguments that may be Dask arrays; the output
        argument is then None or a dtype. Without it, `function` is global and Dask is refused.
    name, output_name : str
        The public names of the image parameter and of the output parameter.
    keeps_dtype : bool
        Whether the result has the image's dtype by default. It restores bfloat16, which `function`
        sees as float32.
    accepts_masked : bool
        Whether `function` and `map_dask` handle a masked image. Otherwise it is refused.
    result_dimension : str, optional
        For xarray, if the result has no channel axis: the name of its trailing axis, if it has one.
    """
    if type(image) is np.ndarray or not is_foreign_array(image):
        return function(image, **arguments)
    if xarray_interop.is_data_array(image):
        call = partial(
            dispatch,
            function,
            map_dask=map_dask,
            name=name,
            output_name=output_name,
            keeps_dtype=keeps_dtype,
            accepts_masked=accepts_masked,
        )
        return xarray_interop.call_with_data_arrays(
            call, image, arguments, output_name, result_dimension
        )
    if torch_interop.is_tensor(image):
        return torch_interop.call_with_tensors(
            function, image, arguments, name, output_name, keeps_dtype
        )
    is_lazy = dask_interop.is_dask_array(image)
    if not accepts_masked and is_masked_array(image._meta if is_lazy else image):
        raise ArgumentTypeError(
            name, "must not be a masked array, whose mask would be ignored: call filled() first"
        )
    if is_masked_array(image):
        return function(image, **arguments)
    if not is_lazy:
        return gpu_interop.call_with_gpu_arrays(function, image, arguments, output_name)
    if map_dask is None:
        raise ArgumentTypeError(
            name,
            "must not be a Dask array, because this function is global and cannot run chunk by "
            "chunk: call compute() first",
        )
    output = arguments.get(output_name)
    if not isinstance(output, (type, str, np.dtype)):
        dask_interop.check_no_out(output, output_name)
    return map_dask(image, **arguments)
