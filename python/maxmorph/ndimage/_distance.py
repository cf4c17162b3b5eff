"""Distance transforms: from each nonzero pixel to the nearest zero."""

import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from maxmorph._arrays.namespace import get_namespace, to_host
from maxmorph._arrays.validation import check_device
from maxmorph._backend.registry import get_array_device
from maxmorph._morphology.arguments import NdimageValueError, normalize_sequence, to_input_array
from maxmorph._morphology.connectivity import (
    choose_axis_order,
    get_standard_structure,
    is_fortran_order,
)
from maxmorph._morphology.distance import (
    compute_chamfer_distances,
    compute_chamfer_transform,
    compute_euclidean_distances,
    compute_euclidean_features,
    run_on_host,
)
from maxmorph._morphology.execution import is_output_array
from maxmorph._morphology.operations import get_cupyx_ndimage
from maxmorph._utils.errors import ArgumentError, ArgumentTypeError
from maxmorph._utils.typing import Array
from maxmorph._utils.validation import check_positive
from maxmorph.ndimage._dispatch import dispatch_global

type Sampling = float | Sequence[float] | Array | None

_TAXICAB_NAMES = "taxicab", "cityblock", "manhattan"
# The kernels keep coordinates and distances in 32 bits.
_MAX_LENGTH_SUM = 2_000_000_000
# The greatest ratio of padded to real pixels for which a GPU computes Euclidean distances.
_MAX_PADDING_FACTOR = 8


class _Outputs(NamedTuple):
    """The arrays to fill, each None if it is not requested, and the function's return value."""

    distances: Array | None
    indices: Array | None
    result: Array | tuple[Array, ...] | None


def _check_output(name: str, array: Any, image: Array, shape: tuple[int, ...], dtype: type) -> None:
    if not is_output_array(array):
        raise ArgumentTypeError(name, f"must be an array, not {type(array).__name__}")
    check_device(name, array, image)
    if array.shape != shape:
        raise NdimageValueError(name, f"must have shape {shape}, not {array.shape}")
    if array.dtype.newbyteorder("=") != dtype:
        raise NdimageValueError(name, f"must have dtype {np.dtype(dtype)}, not {array.dtype}")
    if not getattr(array.flags, "writeable", True):
        raise ArgumentError(name, "must be writeable")


def _prepare_outputs(
    image: Array,
    dtype: type,
    return_distances: bool,
    return_indices: bool,
    distances: Array | None,
    indices: Array | None,
) -> _Outputs:
    """Check the given arrays, and allocate the others that are requested."""
    if not return_distances and not return_indices:
        raise NdimageValueError(
            "return_distances", "or return_indices must be True: at least one is required"
        )
    if distances is not None and not return_distances:
        raise NdimageValueError("return_distances", "must be True if distances is supplied")
    if indices is not None and not return_indices:
        raise NdimageValueError("return_indices", "must be True if indices is supplied")
    if sum(image.shape) > _MAX_LENGTH_SUM:
        raise ArgumentError(
            "input", f"must have lengths that sum to at most {_MAX_LENGTH_SUM}, not {image.shape}"
        )
    xp, allocated = get_namespace(image), []
    if distances is not None:
        _check_output("distances", distances, image, image.shape, dtype)
    elif return_distances:
        is_transposed = xp is np and not return_indices and is_fortran_order(image)
        distances = (
            np.empty(image.shape, dtype, "F") if is_transposed else xp.empty(image.shape, dtype)
        )
        allocated.append(distances)
    if indices is not None:
        _check_output("indices", indices, image, (image.ndim, *image.shape), np.int32)
    elif return_indices:
        indices = xp.empty((image.ndim, *image.shape), np.int32)
        allocated.append(indices)
    result = allocated[0] if len(allocated) == 1 else tuple(allocated) or None
    return _Outputs(distances, indices, result)


def _check_sampling(sampling: Sampling, ndim: int) -> list[float]:
    if sampling is None:
        return [1.0] * ndim
    values = normalize_sequence(
        "sampling", to_host(to_input_array("sampling", sampling)).tolist(), ndim
    )
    return [check_positive("sampling", value) for value in values]


def _run_euclidean_transform(
    image: Array, spacings: list[float], distances: Array | None, indices: Array | None
) -> bool:
    """Fill the given arrays, and return whether the image has a background pixel."""
    if get_namespace(image) is np:
        if indices is not None:
            return compute_euclidean_features(image, spacings, distances, indices)
        assert distances is not None
        return compute_euclidean_distances(image, spacings, distances)
    if _is_supported_by_cupyx(image):
        _run_cupyx_transform(image, spacings, distances, indices)
        return True
    return run_on_host(
        lambda x, *outputs: _run_euclidean_transform(x, spacings, *outputs),
        image,
        distances,
        indices,
    )


def _is_supported_by_cupyx(image: Array) -> bool:
    """Return whether CuPy's transform gives SciPy's distances, in memory linear in `image.size`."""
    # CuPy pads the image to a square or cube of its longest side.
    padded_size = max(image.shape) ** image.ndim
    is_compact = padded_size <= _MAX_PADDING_FACTOR * image.size
    return image.ndim in (2, 3) and is_compact and not (image != 0).all()


def _run_cupyx_transform(
    image: Array, spacings: list[float], distances: Array | None, indices: Array | None
) -> None:
    pixels = get_namespace(image).ascontiguousarray(image != 0)
    results = get_cupyx_ndimage().distance_transform_edt(
        pixels, spacings, distances is not None, indices is not None
    )
    results = results if isinstance(results, tuple) else (results,)
    if distances is not None:
        distances[...] = results[0]
    if indices is not None:
        indices[...] = results[-1]


def _run_chamfer_transform(
    image: Array, structure: Array, outputs: _Outputs, *, prefers_last: bool
) -> None:
    distances, indices, _ = outputs
    if distances is None:
        distances = get_namespace(image).empty(image.shape, np.int32)
    # As uint32, the -1 of unreached pixels is the maximum.
    if distances.dtype.kind == "u":
        distances = distances.view(np.dtype(np.int32).newbyteorder(distances.dtype.byteorder))
    if image.ndim == 0:
        distances[...] = -1 if image else 0
    elif image.size:
        compute_chamfer_transform(image, structure, distances, indices, prefers_last=prefers_last)


def _get_chamfer_structure(metric: str | ArrayLike, ndim: int) -> Array:
    if isinstance(metric, str):
        if metric != "chessboard" and metric not in _TAXICAB_NAMES:
            raise NdimageValueError(
                "metric",
                f"must be 'chessboard' or 'taxicab', not {metric!r} (invalid metric provided)",
            )
        return get_standard_structure(ndim, ndim if metric == "chessboard" else 1)
    structure = to_host(to_input_array("metric", metric))
    if structure.shape != (3,) * ndim:
        raise NdimageValueError("metric", f"must have shape {(3,) * ndim}, not {structure.shape}")
    return np.asarray(structure != 0)


@dispatch_global("input", outputs=("distances", "indices"))
def distance_transform_edt(
    input: Any,
    sampling: Sampling = None,
    return_distances: bool = True,
    return_indices: bool = False,
    distances: Any = None,
    indices: Any = None,
) -> Any:
    """Compute the exact Euclidean distance from each pixel to the nearest zero.

    Parameters
    ----------
    input : array_like
        In any number of dimensions. If it has no zero, distances are measured to the index
        ``(-1, 0, ..., 0)``, as in SciPy.
    sampling : float or sequence of float, optional
        The spacing of the pixels along each axis. By default 1.
    return_distances : bool
        Whether to compute the distances.
    return_indices : bool
        Whether to compute the index of the nearest zero. Ties are resolved as in SciPy.
    distances : array of float64, optional
        Receives the distances, which are then not returned.
    indices : array of int32, optional
        Of shape ``(input.ndim, *input.shape)``. Receives the indices, which are then not returned.

    Returns
    -------
    distances : array of float64
        If requested and not supplied.
    indices : array of int32
        If requested and not supplied.

    Examples
    --------
    >>> import maxmorph as mm
    >>> mm.ndimage.distance_transform_edt([[0, 1], [1, 1]], sampling=(3, 4)).tolist()
    [[0.0, 4.0], [3.0, 5.0]]
    """
    image = to_input_array("input", input)
    image = image if image.ndim else image.reshape(1)
    spacings = _check_sampling(sampling, image.ndim)
    with get_array_device(image).activate():
        outputs = _prepare_outputs(
            image, np.float64, return_distances, return_indices, distances, indices
        )
        if image.size:
            _run_euclidean_transform(image, spacings, outputs.distances, outputs.indices)
    return outputs.result


@dispatch_global("input", outputs=("distances", "indices"))
def distance_transform_cdt(
    input: Any,
    metric: str | ArrayLike = "chessboard",
    return_distances: bool = True,
    return_indices: bool = False,
    distances: Any = None,
    indices: Any = None,
) -> Any:
    """Count the steps from each pixel to the nearest zero.

    Parameters
    ----------
    input : array_like
        In any number of dimensions. If it has no zero, all distances are -1.
    metric : {"chessboard", "taxicab"} or array_like
        "cityblock" and "manhattan" mean "taxicab". An array of length 3 on each axis is nonzero
        for the allowed steps; as in SciPy, its first half is mirrored to give the second.
    return_distances : bool
        Whether to compute the distances.
    return_indices : bool
        Whether to compute the index of the nearest zero. Ties are resolved as in SciPy.
    distances : array of int32, optional
        Receives the distances, which are then not returned.
    indices : array of int32, optional
        Of shape ``(input.ndim, *input.shape)``. Receives the indices, which are then not returned.

    Returns
    -------
    distances : array of int32
        If requested and not supplied.
    indices : array of int32
        If requested and not supplied.

    Examples
    --------
    >>> import maxmorph as mm
    >>> mm.ndimage.distance_transform_cdt([[0, 1], [1, 1]], "taxicab").tolist()
    [[0, 1], [1, 2]]
    """
    image = to_input_array("input", input)
    structure = _get_chamfer_structure(metric, image.ndim)
    # The general path would double the time of a 64x64 image.
    if (
        type(image) is np.ndarray
        and isinstance(metric, str)
        and return_distances
        and not return_indices
        and distances is indices is None
        and 1 < image.size < _MAX_LENGTH_SUM // 2
        and choose_axis_order(image) is None
    ):
        return compute_chamfer_distances(image, structure)
    with get_array_device(image).activate():
        outputs = _prepare_outputs(
            image, np.int32, return_distances, return_indices, distances, indices
        )
        _run_chamfer_transform(image, structure, outputs, prefers_last=False)
    return outputs.result


def _run_reversed_euclidean_transform(
    image: Array, spacings: list[float], outputs: _Outputs
) -> bool:
    """Run the Euclidean transform so that ties go to the zero that is last in C order."""
    distances, indices, _ = outputs
    if indices is None:
        return _run_euclidean_transform(image, spacings, distances, None)
    # The transform prefers the lowest index, with the last axis as the most significant.
    reverse = (slice(None, None, -1),) * image.ndim
    axes = range(image.ndim, 0, -1)
    has_background = _run_euclidean_transform(
        image[reverse].T,
        spacings[::-1],
        None if distances is None else distances[reverse].T,
        indices[::-1, *reverse].transpose(0, *axes),
    )
    for axis, length in enumerate(image.shape):
        indices[axis] = length - 1 - indices[axis]
    return has_background


@dispatch_global("input", outputs=("distances", "indices"))
def distance_transform_bf(
    input: Any,
    metric: str = "euclidean",
    sampling: Sampling = None,
    return_distances: bool = True,
    return_indices: bool = False,
    distances: Any = None,
    indices: Any = None,
) -> Any:
    """Compute the result of SciPy's brute-force distance transform, without brute force.

    Parameters
    ----------
    input : array_like
        In any number of dimensions. If it has no zero, distances are ``sqrt(sys.float_info.max)``
        or ``2**32 - 1``, and indices are 0.
    metric : {"euclidean", "taxicab", "chessboard"}
        "cityblock" and "manhattan" mean "taxicab".
    sampling : float or sequence of float, optional
        The spacing of the pixels along each axis, for the Euclidean metric. By default 1.
    return_distances : bool
        Whether to compute the distances.
    return_indices : bool
        Whether to compute the index of the nearest zero. Ties go to the last one in C order.
    distances : array, optional
        Receives the distances, which are then not returned.
    indices : array of int32, optional
        Of shape ``(input.ndim, *input.shape)``. Receives the indices, which are then not returned.

    Returns
    -------
    distances : array
        float64 for the Euclidean metric, otherwise uint32. If requested and not supplied.
    indices : array of int32
        If requested and not supplied.

    Examples
    --------
    >>> import maxmorph as mm
    >>> mm.ndimage.distance_transform_bf([0, 1, 1, 1, 0], "taxicab").tolist()
    [0, 1, 2, 1, 0]
    """
    image = to_input_array("input", input)
    name = metric.lower() if isinstance(metric, str) else None
    if name is None or name not in ("euclidean", "chessboard", *_TAXICAB_NAMES):
        raise NdimageValueError(
            "metric", f"must be 'euclidean', 'taxicab' or 'chessboard', not {metric!r}"
        )
    spacings = _check_sampling(sampling, image.ndim)
    dtype = np.float64 if name == "euclidean" else np.uint32
    with get_array_device(image).activate():
        outputs = _prepare_outputs(
            image, dtype, return_distances, return_indices, distances, indices
        )
        if name != "euclidean":
            structure = _get_chamfer_structure(name, image.ndim)
            has_background = outputs.indices is None or not image.all()
            _run_chamfer_transform(image, structure, outputs, prefers_last=True)
        elif image.ndim and image.size:
            has_background = _run_reversed_euclidean_transform(image, spacings, outputs)
        else:
            has_background = not image.all()
        if name == "euclidean" and outputs.distances is not None:
            if not has_background:
                outputs.distances[...] = math.sqrt(sys.float_info.max)
            elif image.ndim == 0:
                outputs.distances[...] = 0
        if not has_background and outputs.indices is not None:
            outputs.indices[...] = 0
    return outputs.result
