"""Calls on the data of an `xarray.DataArray`, whose dimensions and coordinates pass through."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

from maxmorph._arrays.axes import get_channel_axis
from maxmorph._arrays.namespace import get_loaded_class
from maxmorph._backend.results import map_result_arrays


def is_data_array(value: object) -> bool:
    return isinstance(value, get_loaded_class("xarray", "DataArray"))


def call_with_data_arrays(
    call: Callable[[Any, Mapping[str, Any]], Any],
    image: Any,
    arguments: Mapping[str, Any],
    output_name: str,
    result_dimension: str | None,
) -> Any:
    """Return call(image.data, arguments) with the labels of `image`; see `dispatch`."""
    unwrapped = {k: _get_data(x, image) if is_data_array(x) else x for k, x in arguments.items()}

    def wrap(values: Any) -> Any:
        if values is unwrapped.get(output_name):
            return arguments[output_name]
        dimensions = _get_dimensions(values.shape, image, arguments, result_dimension)
        if dimensions is None:
            return values
        sizes = dict(zip(dimensions, values.shape, strict=True))
        if result_dimension is None:
            changed = [dim for dim in image.dims if sizes.get(dim) != image.sizes[dim]]
        else:
            changed = [dim for dim in image.dims if dim not in sizes or dim == result_dimension]
        stale = [name for name, x in image.coords.items() if any(d in changed for d in x.dims)]
        coordinates = image.drop_vars(stale).coords
        result = type(image)(values, coordinates, dimensions, attrs=image.attrs)
        result.name = image.name  # the constructor would take a Dask array's name for None
        if result_dimension is None and (values.shape, values.dtype) == (image.shape, image.dtype):
            result.encoding = dict(image.encoding)
        return result

    return map_result_arrays(wrap, call(image.data, unwrapped))


def _get_data(argument: Any, image: Any) -> Any:
    """Return the data of `argument`, with its axes in the image's order if their names match."""
    order = [dimension for dimension in image.dims if dimension in argument.dims]
    return (argument.transpose(*order) if len(order) == argument.ndim else argument).data


def _get_dimensions(
    shape: tuple[int, ...], image: Any, arguments: Mapping[str, Any], result_dimension: str | None
) -> tuple[Hashable, ...] | None:
    """Return the dimension names of a result of `shape`, or None if it is not an image."""
    if result_dimension is None and shape == image.shape:
        return tuple(image.dims)
    if "channel_axis" not in arguments:  # ndimage returns coordinates along a leading axis
        return ("axis", *image.dims) if shape[1:] == image.shape else None
    axis = get_channel_axis(image, arguments["channel_axis"])
    grid = {dim: image.sizes[dim] for i, dim in enumerate(image.dims) if i != axis}
    if result_dimension is None and axis is not None:  # the channel count has changed
        is_on_grid = (*shape[:axis], *shape[axis + 1 :]) == tuple(grid.values())
        return tuple(image.dims) if is_on_grid and len(shape) == image.ndim else None
    if shape[: len(grid)] != tuple(grid.values()) or len(shape) > len(grid) + 1:
        return None
    return (*grid, result_dimension or "channel")[: len(shape)]
