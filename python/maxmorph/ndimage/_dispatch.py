"""Application of the `ndimage` functions to the arrays of each library."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from maxmorph._arrays.validation import as_numeric_array, check_device
from maxmorph._backend import dask_interop
from maxmorph._backend.dispatch import dispatch, is_foreign_array
from maxmorph._morphology.arguments import NdimageValueError, memoize, to_input_array
from maxmorph._morphology.execution import get_output_dtype, is_output_array
from maxmorph._morphology.operations import Operation
from maxmorph._utils.errors import ArgumentError, ArgumentTypeError
from maxmorph._utils.typing import Array

# Takes the input's shape and dtype, the result's dtype, and the hashable arguments.
type Planner = Callable[..., Operation]


@memoize
def _plan_operation(
    planner: Planner,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    output_dtype: np.dtype[Any] | None,
    *arguments: Any,
) -> Operation:
    placeholder = as_numeric_array("input", np.empty(1, dtype))
    result_dtype = get_output_dtype(None, placeholder) if output_dtype is None else output_dtype
    return planner(shape, dtype, result_dtype, *arguments)


@functools.lru_cache(maxsize=32)
def _get_numpy_function(
    planner: Planner,
    arguments: tuple[Any, ...],
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    result_dtype: np.dtype[Any] | None,
) -> Callable[[Array, None], Array]:
    operation = _plan_operation(planner, shape, dtype, result_dtype, *arguments)
    return operation.get_numpy_function(len(shape), dtype)


def apply_local_filter(
    planner: Planner,
    arguments: tuple[Any, ...],
    image: Any,
    output: Any,
    mask: Any = None,
    default_dtype: np.dtype[Any] | None = None,
) -> Any:
    """Return the result of `planner`'s operation as the kind of array that `image` is.

    With `default_dtype` only an `output` array changes the result's dtype, as in SciPy's binary
    functions.
    """
    if type(image) is np.ndarray and output is None and mask is None:
        # Each Python call on this path costs a small image about 5% of its time.
        try:
            function = _get_numpy_function(
                planner, arguments, image.shape, image.dtype, default_dtype
            )
        except TypeError:  # an unhashable argument, or an invalid one that is reported below
            pass
        else:
            return function(image, None)
    return _dispatch_local_filter(planner, arguments, image, output, mask, default_dtype)


def _dispatch_local_filter(
    planner: Planner,
    arguments: tuple[Any, ...],
    image: Any,
    output: Any,
    mask: Any,
    default_dtype: np.dtype[Any] | None,
) -> Any:
    def plan(image: Array, output: Any) -> Operation:
        dtype = get_output_dtype(output, image)
        if default_dtype is not None and not is_output_array(output):
            dtype = default_dtype
        return _plan_operation(planner, image.shape, image.dtype, dtype, *arguments)

    def filter_array(image: Any, output: Any, mask: Any) -> Array:
        image = to_input_array("input", image)
        operation = plan(image, output)
        if mask is not None:
            mask = to_input_array("mask", mask)
            check_device("mask", mask, image)
            if mask.shape != image.shape:
                raise NdimageValueError(
                    "mask", f"must have the input's shape {image.shape}, not {mask.shape}"
                )
        return operation.apply(image, output if is_output_array(output) else None, mask)

    def filter_chunks(image: Any, output: Any, mask: Any) -> Any:
        operation = plan(dask_interop.make_placeholder("input", image), output)
        if not image.ndim:
            raise ArgumentError("input", "must have at least 1 dimension if it is a Dask array")
        halos = operation.compute_halos(image.ndim)
        if halos is None:
            raise ArgumentTypeError(
                "input",
                "must not be a Dask array when iterations is below 1, because the result is then "
                "global: give a number of iterations, or call compute() first",
            )
        if mask is not None and not dask_interop.is_dask_array(mask):
            mask = to_input_array("mask", mask)
        halos = [min(halo, length) for halo, length in zip(halos, image.shape, strict=True)]
        wraps = operation.find_periodic_axes(image.ndim)
        return dask_interop.map_array_chunks(operation.apply, image, halos, wraps=wraps, mask=mask)

    if type(image) is np.ndarray:
        return filter_array(image, output, mask)
    return dispatch(
        filter_array,
        image,
        {"output": output, "mask": mask},
        map_dask=filter_chunks,
        name="input",
        output_name="output",
        keeps_dtype=True,
    )


def dispatch_global[**P, R](
    name: str, outputs: tuple[str, ...] = ()
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Return a decorator for a global function, whose body then sees NumPy or CuPy arrays.

    `name` is the first parameter, whose library decides, and `outputs` are those written in place.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def call(*positional: P.args, **keywords: P.kwargs) -> R:
            image = positional[0] if positional else keywords.get(name)
            if type(image) is np.ndarray or not is_foreign_array(image):
                return function(*positional, **keywords)
            arguments = inspect.signature(function).bind(*positional, **keywords).arguments
            del arguments[name]
            output_name = next((x for x in outputs if arguments.get(x) is not None), "output")
            result: R = dispatch(function, image, arguments, name=name, output_name=output_name)
            return result

        return call

    return decorate
