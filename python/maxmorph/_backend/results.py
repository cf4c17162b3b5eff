"""Traversal of a function's result, for conversion back to the caller's array library."""

from collections.abc import Callable
from typing import Any

import numpy as np


def map_result_arrays(convert: Callable[[Any], Any], result: Any) -> Any:
    """Apply `convert` to `result`, or to the arrays among the items of a tuple or list."""
    if isinstance(result, (tuple, list)):
        make = getattr(result, "_make", type(result))
        return make(map_result_arrays(convert, item) for item in result)
    is_array = hasattr(result, "shape") and not isinstance(result, np.generic)
    return convert(result) if is_array else result
