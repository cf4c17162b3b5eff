"""Construction of binary structuring elements."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from maxmorph._arrays.namespace import get_namespace
from maxmorph._morphology.arguments import (
    check_index,
    check_not_nan,
    normalize_sequence,
    to_input_array,
)
from maxmorph._morphology.connectivity import get_standard_structure
from maxmorph._morphology.structuring_elements import PerAxis
from maxmorph._utils.typing import Array
from maxmorph.ndimage._binary import binary_dilation
from maxmorph.ndimage._dispatch import dispatch_global


def generate_binary_structure(rank: int, connectivity: int) -> Array:
    """Return the structuring element that connects a pixel to its neighbours.

    Parameters
    ----------
    rank : int
        The number of dimensions.
    connectivity : int
        The greatest number of axes on which a neighbour differs from the centre: 1 gives a cross
        and `rank` a box. Values below 1 count as 1.

    Returns
    -------
    ndarray of bool
        Of shape ``(3,) * rank``.

    Examples
    --------
    >>> import maxmorph as mm
    >>> mm.ndimage.generate_binary_structure(2, 1).astype(int).tolist()
    [[0, 1, 0], [1, 1, 1], [0, 1, 0]]
    """
    rank = check_index("rank", rank)
    return get_standard_structure(rank, check_not_nan("connectivity", connectivity)).copy()


@dispatch_global("structure")
def iterate_structure(structure: ArrayLike, iterations: int, origin: PerAxis | None = None) -> Any:
    """Return the element whose one dilation equals `iterations` dilations by `structure`.

    Parameters
    ----------
    structure : array_like
        Nonzero where the element is.
    iterations : int
        Below 2, the result is a copy of `structure` alone, as in SciPy.
    origin : int or sequence of int, optional
        The origin of `structure`.

    Returns
    -------
    structure : array of bool
    origin : list of int
        The origin of the result; only if `origin` is given.

    Examples
    --------
    >>> import maxmorph as mm
    >>> mm.ndimage.iterate_structure([1, 1, 0], 2).astype(int).tolist()
    [1, 1, 1, 0, 0]
    """
    element = to_input_array("structure", structure)
    iterations = check_index("iterations", iterations)
    if iterations < 2:
        return element.copy()
    sides, extra = np.array(element.shape, int), iterations - 1
    result = get_namespace(element).zeros((iterations * (sides - 1) + 1).tolist(), bool)
    centre = tuple(slice(extra * (side // 2), extra * (side // 2) + side) for side in element.shape)
    result[centre] = element != 0
    result = binary_dilation(result, element, extra)
    if origin is None:
        return result
    return result, [iterations * x for x in normalize_sequence("origin", origin, element.ndim)]
