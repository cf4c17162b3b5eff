"""Connected components: labelling, propagation, hole filling and removal by size."""

import os
import warnings
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from maxmorph import _cpu
from maxmorph._arrays.dtypes import get_dtype_limits, get_native_dtype
from maxmorph._arrays.namespace import get_gpu_index, get_namespace, to_host
from maxmorph._backend.registry import get_array_device
from maxmorph._morphology.arguments import (
    NdimageValueError,
    check_not_nan,
    expand_footprint,
    to_footprint_key,
    to_input_array,
)
from maxmorph._morphology.connectivity import (
    copy_to_output,
    encode_connectivity,
    find_connectivity,
    find_structure,
    get_kernel_output,
    get_standard_structure,
    is_fortran_order,
    to_binary_image,
)
from maxmorph._morphology.execution import Output, get_output_dtype, is_output_array
from maxmorph._morphology.operations import get_cupyx_ndimage
from maxmorph._morphology.stages import Stage
from maxmorph._morphology.structuring_elements import (
    DILATION,
    Axes,
    PerAxis,
    get_default_structure,
    make_binary_stages,
)
from maxmorph._utils.errors import ArgumentError, ArgumentTypeError
from maxmorph._utils.typing import Array
from maxmorph.ndimage._binary import binary_dilation
from maxmorph.ndimage._dispatch import dispatch_global

_DEFAULT_MAX_SIZE = 64
# Warnings are attributed to the first caller outside the package.
_PACKAGE_PREFIXES = (os.path.dirname(os.path.dirname(__file__)) + os.sep,)


def _check_output_array(output: Any, image: Array) -> Array | None:
    """Validate `output`, and return it if it is an array and not a dtype."""
    if output is None:
        return None
    get_output_dtype(output, image)
    return output if is_output_array(output) else None


def _check_label_structure(structure: ArrayLike | None, ndim: int) -> Array:
    if structure is None:
        return get_standard_structure(ndim, 1)
    element = to_host(to_input_array("structure", expand_footprint(structure))).astype(
        bool, copy=False
    )
    if element.shape != (3,) * ndim:
        raise NdimageValueError("structure", f"must have shape {(3,) * ndim}, not {element.shape}")
    if (data := element.tobytes()) != data[::-1] and (element != np.flip(element)).any():
        raise ArgumentError("structure", "must be symmetric about its centre")
    return element


def _get_max_label(dtype: np.dtype[Any]) -> int:
    """Return the limit up to which `dtype` represents every integer."""
    if dtype.kind == "f":
        return 2 << int(np.finfo(dtype).nmant)
    return get_dtype_limits(dtype)[1]


def _compute_labels(image: Array, structure: Array, output: Array | None) -> tuple[Array, int]:
    """Return the labels, in `output` if the kernel can write to it, and their number."""
    xp = get_namespace(image)
    if image.size <= 1:
        is_foreground = xp.asarray(image != 0)
        return is_foreground.astype(np.int32), int(is_foreground.sum())
    if xp is not np:
        with get_array_device(image).activate():
            labels, count = get_cupyx_ndimage().label(to_binary_image(image), structure)
        return labels, int(count)
    shape, steps, _ = encode_connectivity(structure, image.shape)
    labels = get_kernel_output(output, image.shape, np.int32, image)
    count = _cpu.label_components(to_binary_image(image), shape, steps, labels)
    return (labels if count < 2**31 else labels.view(np.uint32)), count


@dispatch_global("input", outputs=("output",))
def label(input: Any, structure: ArrayLike | None = None, output: Output = None) -> Any:
    """Number the connected components of the nonzero pixels.

    The background is 0, and the components are numbered from 1 in C order of their first pixels.

    Parameters
    ----------
    input : array_like
        In any number of dimensions.
    structure : array_like, optional
        The neighbours of a pixel: of length 3 on each axis, and symmetric about its centre. By
        default those that share a face.
    output : array or dtype, optional
        The array that receives the labels, which may be `input`, or their dtype. By default
        int32, or intp from ``2**31 - 2`` pixels.

    Returns
    -------
    labels : array
        Omitted if `output` is an array.
    count : int
        The number of components.

    Raises
    ------
    RuntimeError
        If the dtype of `output` cannot represent all labels.

    Examples
    --------
    >>> import maxmorph as mm
    >>> labels, count = mm.ndimage.label([1, 1, 0, 1])
    >>> labels.tolist(), count
    ([1, 1, 0, 2], 2)
    """
    image = to_input_array("input", input)
    element = _check_label_structure(structure, image.ndim)
    if output is None:
        labels, count = _compute_labels(image, element, None)
        return (labels if image.size < 2**31 - 2 else labels.astype(np.intp)), count
    dtype = get_output_dtype(output, image)
    destination: Any = output if is_output_array(output) else None
    labels, count = _compute_labels(image, element, destination)
    if count > _get_max_label(dtype):
        raise NdimageValueError("output", f"has insufficient bit-depth: {dtype} for {count} labels")
    if destination is None:
        return labels.astype(dtype, copy=False), count
    copy_to_output(labels, destination)
    return count


def _make_dilation_stage(image: Array, structure: Any, origin: PerAxis, axes: Axes) -> Stage:
    if structure is None:
        structure = get_default_structure(image.ndim, axes)
    element = to_footprint_key("structure", structure)
    return make_binary_stages(element, DILATION, image.shape, False, origin, axes)[0]


def propagate_by_labels(seeds: Array, mask: Array, structure: Array) -> Array:
    """Return the bool `seeds` and the components of `mask` that they touch, on any device."""
    xp = get_namespace(seeds)
    labels, count = _compute_labels(seeds | (mask != 0), structure, None)
    is_selected: Array = xp.zeros(count + 1, bool)
    is_selected[labels[seeds]] = True
    return is_selected.take(labels)


@dispatch_global("input", outputs=("output",))
def binary_propagation(
    input: Any,
    structure: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    output: Output = None,
    border_value: int = 0,
    origin: PerAxis = 0,
    *,
    axes: Axes = None,
) -> Any:
    """Dilate `input` within `mask` until nothing changes.

    Parameters
    ----------
    input : array_like
        The seeds, in any number of dimensions; nonzero is true.
    structure : array_like, optional
        Nonzero where the element is. By default a pixel and the neighbours that share a face.
    mask : array_like, optional
        Only pixels where it is nonzero may change.
    output : array, optional
        The array that receives the result, which may be `input`.
    border_value : int
        The value outside the image. With 1, the border is a seed too.
    origin : int or sequence of int
        Moves the element's centre from index ``side // 2``.
    axes : int or sequence of int, optional
        The axes that the element spans. By default all.

    Returns
    -------
    array
        `output`, or a new array of bools.

    Examples
    --------
    >>> import maxmorph as mm
    >>> mm.ndimage.binary_propagation([1, 0, 0, 0], mask=[1, 1, 0, 1]).tolist()
    [True, True, False, False]
    """
    if mask is not None and get_gpu_index(input) is not None and input.size > 1:
        # On a GPU, iteration would take one pass for each step of the longest path.
        element = find_structure(_make_dilation_stage(input, structure, origin, axes), input.ndim)
        if element is not None:
            destination = _check_output_array(output, input)
            # The first step adds the seeds at the border, and validates the other arguments.
            seeds = binary_dilation(
                input, structure, 1, mask, None, border_value, origin, axes=axes
            )
            with get_array_device(input).activate():
                result = propagate_by_labels(seeds, to_input_array("mask", mask), element)
                return copy_to_output(result, destination)
    return binary_dilation(input, structure, 0, mask, output, border_value, origin, axes=axes)


@dispatch_global("input", outputs=("output",))
def binary_fill_holes(
    input: Any,
    structure: ArrayLike | None = None,
    output: Output = None,
    origin: PerAxis = 0,
    *,
    axes: Axes = None,
) -> Any:
    """Set the background pixels that are not connected to the image's border.

    Parameters
    ----------
    input : array_like
        In any number of dimensions; nonzero is true.
    structure : array_like, optional
        The neighbourhood that connects the background. By default a pixel and the neighbours that
        share a face.
    output : array, optional
        The array that receives the result, which may be `input`.
    origin : int or sequence of int
        Moves the element's centre from index ``side // 2``.
    axes : int or sequence of int, optional
        The axes that the element spans. By default all; ``(1, 2)`` fills each slice of a volume.

    Returns
    -------
    array
        `output`, or a new array of bools.

    Examples
    --------
    >>> import maxmorph as mm
    >>> mm.ndimage.binary_fill_holes([0, 1, 0, 1, 0]).tolist()
    [False, True, True, True, False]
    """
    image = to_input_array("input", input)
    destination = _check_output_array(output, image)
    xp, transpose = get_namespace(image), is_fortran_order(image)
    if xp is np and image.ndim and image.size:
        stage = _make_dilation_stage(image, structure, origin, axes)
        if connectivity := find_connectivity(stage, image.shape, transpose):
            shape, steps, border_axes = connectivity
            pixels = to_binary_image(image.T if transpose else image)
            result = np.empty(pixels.shape, bool)
            _cpu.propagate_seeds(pixels, shape, steps, None, True, True, border_axes, result)
            return copy_to_output(result.T if transpose else result, destination)
    with get_array_device(image).activate():
        seeds = xp.zeros(image.shape, bool)
        outside = binary_propagation(seeds, structure, image == 0, None, 1, origin, axes=axes)
        return copy_to_output(xp.asarray(~outside), destination)


def _check_size_arguments(
    ar: ArrayLike, out: Any, alias_name: str, alias: float | None, max_size: float
) -> tuple[Array, int]:
    """Return the image, and the size limit as an integer from 0 to the number of pixels."""
    image = to_input_array("ar", ar)
    if image.dtype.kind == "f":
        raise ArgumentTypeError("ar", f"must have a bool or integer dtype, not {image.dtype}")
    if out is not None:
        if not is_output_array(out):
            raise ArgumentTypeError("out", f"must be an array, not {type(out).__name__}")
        get_output_dtype(out, image, "out")
    if alias is not None and max_size != _DEFAULT_MAX_SIZE:
        raise ArgumentError(alias_name, "is another name for max_size: pass only one of them")
    name, value = ("max_size", max_size) if alias is None else (alias_name, alias)
    return image, int(min(max(check_not_nan(name, value), 0), image.size))


def _remove_small_components(
    image: Array, connectivity: int, max_size: int, invert: bool, out: Array | None
) -> Array:
    """Remove small components of the foreground, or with `invert` of the background."""
    structure = get_standard_structure(image.ndim, check_not_nan("connectivity", connectivity))
    xp = get_namespace(image)
    if xp is not np or not image.size:
        labels, _ = _compute_labels(xp.asarray((image != 0) ^ invert), structure, None)
        kept: Array = xp.asarray((_remove_small_labels(labels, max_size, None) != 0) ^ invert)
        return kept
    if is_fortran_order(image):
        return _remove_small_components(image.T, connectivity, max_size, invert, None).T
    shape, steps, _ = encode_connectivity(structure, image.shape)
    result = get_kernel_output(out, image.shape, bool, image)
    _cpu.remove_small_components(to_binary_image(image), shape, steps, max_size, invert, result)
    return result


def _remove_small_labels(
    labels: Array, max_size: int, out: Array | None, *, warns: bool = False
) -> Array:
    if not labels.size:
        return labels.copy()
    xp = get_namespace(labels)
    labels = xp.asarray(labels, get_native_dtype(labels.dtype), order="C")
    # As unsigned integers, negative labels are the greatest.
    max_label = int(labels.view(f"u{labels.itemsize}").max())
    if max_label > get_dtype_limits(labels.dtype)[1]:
        raise ArgumentError("ar", f"must not contain negative labels, not {int(labels.min())}")
    if warns and max_label == 1:
        message = "Only one label was provided in ar; pass a bool array to find its components"
        warnings.warn(message, skip_file_prefixes=_PACKAGE_PREFIXES, stacklevel=2)
    indices = labels
    if max_label > max(labels.size, 1 << 16):
        # A table indexed by label would be larger than the image.
        indices = xp.unique(labels.ravel(), return_inverse=True)[1].reshape(labels.shape)
    elif xp is np and labels.flags.aligned:
        result = get_kernel_output(out, labels.shape, labels.dtype, labels)
        _cpu.remove_small_labels(labels, max_label + 1, max_size, result)
        return result
    indices = indices.astype(np.intp, copy=False)
    is_kept = xp.bincount(indices.ravel()) > max_size
    kept: Array = xp.where(is_kept[indices], labels, labels.dtype.type(0))
    return kept


@dispatch_global("ar", outputs=("out",))
def remove_small_objects(
    ar: Any,
    min_size: int | None = None,
    connectivity: int = 1,
    *,
    max_size: int = _DEFAULT_MAX_SIZE,
    out: Any = None,
) -> Any:
    """Zero the objects of at most `max_size` pixels.

    Parameters
    ----------
    ar : array_like of bool or int
        A mask, whose objects are its connected components, or non-negative labels, where the
        pixels of each label are one object.
    min_size : int, optional
        Another name for `max_size`, as in scikit-image 0.26: objects of this size are removed too.
    connectivity : int
        For a mask, the greatest number of axes on which two neighbours differ.
    max_size : int
        The number of pixels of the largest object to remove.
    out : array, optional
        The array that receives the result, which may be `ar`. Its dtype decides whether `ar` is
        read as a mask or as labels.

    Returns
    -------
    array
        `out`, or a new array with the dtype of `ar`.

    Examples
    --------
    >>> import maxmorph as mm
    >>> mm.ndimage.remove_small_objects([True, False, True, True], max_size=1).tolist()
    [False, False, True, True]
    """
    image, limit = _check_size_arguments(ar, out, "min_size", min_size, max_size)
    with get_array_device(image).activate():
        if (image if out is None else out).dtype.kind == "b":
            result = _remove_small_components(image, connectivity, limit, False, out)
        else:
            labels = image if image.dtype.kind != "b" else (image != 0).astype(np.uint8)
            result = _remove_small_labels(labels, limit, out, warns=limit > 0)
        return copy_to_output(result, out)


@dispatch_global("ar", outputs=("out",))
def remove_small_holes(
    ar: Any,
    area_threshold: int | None = None,
    connectivity: int = 1,
    *,
    max_size: int = _DEFAULT_MAX_SIZE,
    out: Any = None,
) -> Any:
    """Set the background components of at most `max_size` pixels, also those at the border.

    Parameters
    ----------
    ar : array_like of bool or int
        Nonzero is true. Integers cause a warning, because their labels are lost.
    area_threshold : int, optional
        Another name for `max_size`, as in scikit-image 0.26: holes of this size are filled too.
    connectivity : int
        The greatest number of axes on which two neighbours in a hole differ.
    max_size : int
        The number of pixels of the largest hole to fill.
    out : array of bool, optional
        The array that receives the result, which may be `ar`.

    Returns
    -------
    array of bool

    Examples
    --------
    >>> import maxmorph as mm
    >>> mm.ndimage.remove_small_holes([True, False, True, False, False], max_size=1).tolist()
    [True, True, True, False, False]
    """
    image, limit = _check_size_arguments(ar, out, "area_threshold", area_threshold, max_size)
    if out is not None and out.dtype.kind != "b":
        raise ArgumentTypeError("out", f"must have dtype bool, not {out.dtype}")
    if image.dtype.kind != "b":
        message = f"ar has dtype {image.dtype}; its labels will be returned as a boolean array"
        warnings.warn(message, skip_file_prefixes=_PACKAGE_PREFIXES, stacklevel=2)
    with get_array_device(image).activate():
        return copy_to_output(_remove_small_components(image, connectivity, limit, True, out), out)
