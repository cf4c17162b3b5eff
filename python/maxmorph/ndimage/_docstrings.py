"""The parameter descriptions that several functions share."""

import inspect
from collections.abc import Callable

_INPUT = """\
input : array_like
    Bools, integers or floats, in any number of dimensions: a NumPy, CuPy, PyTorch, Dask or xarray
    array, or anything that NumPy converts."""
_WINDOW = """\
size : int or sequence of int, optional
    The sides of a flat box.
footprint : array_like or tuple, optional
    Nonzero where the element is, or one of scikit-image's decomposed footprints."""
_OUTPUT = """\
output : array or dtype, optional
    The array for the result, which may be `input`, or its dtype. By default the input's dtype."""
_CVAL = """\
cval : float, default 0.0
    The value outside the image in "constant" mode."""
_MODE = """\
mode : str or sequence of str, default "reflect"
    "reflect", "mirror", "nearest", "wrap" or "constant"; for a flat box, also one for each axis."""
_ORIGIN = """\
origin : int or sequence of int, default 0
    Moves the element's centre from index ``side // 2``."""
_AXES = """\
axes : int or sequence of int, optional
    The axes that the element spans. By default all."""
_HEIGHTS = """\
structure : array_like, optional
    The element's heights. Integer sums saturate."""
_RANK_MODE = """\
mode : str, default "reflect"
    "reflect", "mirror", "nearest", "wrap" or "constant"."""
_STRUCTURE = """\
structure : array_like or tuple, optional
    Nonzero where the element is, or one of scikit-image's decomposed footprints. By default a
    pixel and its nearest neighbours.
iterations : int, default 1
    The number of repetitions; below 1, until nothing changes."""
_MASK = """\
mask : array_like, optional
    Only pixels where it is nonzero may change."""
_BINARY_OUTPUT = """\
output : array, optional
    The array for the result, which may be `input`. By default a new array of bools."""
_BORDER_VALUE = """\
border_value : int, default 0
    The value outside the image."""
_BRUTE_FORCE = """\
brute_force : bool, default False
    Has no effect: the method is chosen from the image."""
_RETURNS = """\
Returns
-------
array
    The result, with the shape of `input` and of its library, or `output` if that is an array."""

_FRAGMENTS = {
    "input": [_INPUT],
    "output": [_OUTPUT],
    "border": [_MODE, _CVAL],
    "axes": [_AXES],
    "binary_output": [_BINARY_OUTPUT],
    "grey_parameters": [_INPUT, _WINDOW, _HEIGHTS, _OUTPUT, _MODE, _CVAL, _ORIGIN, _AXES],
    "flat_parameters": [_INPUT, _WINDOW, _OUTPUT, _MODE, _CVAL, _ORIGIN, _AXES],
    "rank_parameters": [_WINDOW, _OUTPUT, _RANK_MODE, _CVAL, _ORIGIN, _AXES],
    "binary_parameters": [
        *(_INPUT, _STRUCTURE, _MASK, _BINARY_OUTPUT, _BORDER_VALUE, _ORIGIN, _BRUTE_FORCE, _AXES)
    ],
    "binary_chain_parameters": [
        *(_INPUT, _STRUCTURE, _BINARY_OUTPUT, _ORIGIN, _MASK, _BORDER_VALUE, _BRUTE_FORCE, _AXES)
    ],
    "returns": [_RETURNS],
}
_SUBSTITUTIONS = {name: "\n".join(parts) for name, parts in _FRAGMENTS.items()}


def fill_docstring[F: Callable[..., object]](function: F) -> F:
    """Replace each ``%(name)s`` in the function's docstring."""
    if function.__doc__:  # absent under python -OO
        function.__doc__ = inspect.cleandoc(function.__doc__) % _SUBSTITUTIONS
    return function
