"""Quality metrics: PSNR for restored images, and classification scores for label images."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple, overload

import numpy as np
from numpy.typing import ArrayLike

from maxmorph._arrays.axes import get_channel_axis
from maxmorph._arrays.data_range import get_default_range, get_dtype_name, resolve_data_range
from maxmorph._arrays.dtypes import normalize_bools
from maxmorph._arrays.namespace import to_host
from maxmorph._arrays.validation import as_numeric_array, check_device
from maxmorph._backend.dispatch import dispatch
from maxmorph._backend.registry import get_array_device
from maxmorph._data import label_encoding
from maxmorph._data.image_lists import as_images, to_bool_mask
from maxmorph._utils.errors import Argument, ArgumentError
from maxmorph._utils.typing import Array
from maxmorph._utils.validation import check_data_range_argument

__all__ = ["Confusion", "confusion", "error", "f1", "precision", "psnr", "recall"]

_NO_POSITIVE_CLASS = -1


def psnr(a: ArrayLike, b: ArrayLike, data_range: float | None = None) -> float:
    """Return the peak signal-to-noise ratio in dB, which is infinite for equal images.

    Parameters
    ----------
    a, b : array_like
        Images of one shape, on one device. A Dask array is computed, and loaded whole.
    data_range : float, optional
        The value of full intensity. By default it is the dtype's maximum, or 1 for floats; it is
        required if the dtypes differ or the pixels exceed that default.

    Examples
    --------
    >>> round(psnr([[0, 0]], [[51, 51]], data_range=255), 2)
    13.98
    """
    arguments = {"b": b, "data_range": check_data_range_argument(data_range)}
    return float(dispatch(_compute_psnr, a, arguments, map_dask=_compute_psnr, name="a"))


def _compute_psnr(a: ArrayLike, b: ArrayLike, data_range: float | None) -> float:
    a, b = as_numeric_array("a", a), as_numeric_array("b", b)
    check_device("b", b, a)
    if a.shape != b.shape or not a.size:
        raise ValueError(f"a and b must have one shape, without zeros, not {a.shape} and {b.shape}")
    if data_range is None and get_dtype_name(a.dtype) != get_dtype_name(b.dtype):
        raise ArgumentError("data_range", f"is needed, since a is {a.dtype} and b is {b.dtype}")
    device = get_array_device(a)
    with device.activate():
        data_range = data_range or resolve_data_range([a, b], get_default_range(a.dtype), None)
        difference = device.xp.subtract(normalize_bools(a), normalize_bools(b), dtype=np.float64)
        mse = float(device.xp.square(difference).mean())
    return 20 * math.log10(data_range) - 10 * math.log10(mse) if mse else math.inf


class Confusion(NamedTuple):
    """The confusion matrix of each image.

    Attributes
    ----------
    classes : ndarray
        The labels that occur in the results or the targets.
    counts : ndarray, shape (images, classes, classes)
        Pixel counts, with the target's class in rows and the result's in columns.
    """

    classes: Array
    counts: Array

    def find_positive_index(self, positive: Any = None) -> int:
        """Return the index of the label `positive` in `classes`, or -1 if no pixel is positive.

        The default is the targets' rarest class, and the highest of several equally rare ones.
        """
        if positive is None:
            totals = self.counts.sum((0, 2))
            if len(totals) < 2:
                return _NO_POSITIVE_CLASS
            if np.count_nonzero(totals) > 1:
                totals = np.where(totals, totals, totals.max() + 1)
            return len(totals) - 1 - int(totals[::-1].argmin())
        label = as_numeric_array("positive", positive)
        if label.shape not in ((), self.classes.shape[1:]):
            raise ArgumentError(
                "positive", f"must be one label, such as {self.classes[0].tolist()}"
            )
        if self.classes.dtype == bool or label.dtype == bool:
            is_equal = self.classes.astype(bool) == label.astype(bool)
        else:
            is_equal = self.classes == label
        matches = np.flatnonzero(is_equal if is_equal.ndim == 1 else is_equal.all(1))
        if len(self.classes) > 1 and len(matches) != 1:
            raise ArgumentError(
                "positive", f"must be one of {self.classes.tolist()}, not {positive!r}"
            )
        return int(matches[0]) if len(matches) else _NO_POSITIVE_CLASS

    def scores(self, positive: Any = None, per_image: bool = False) -> dict[str, Array]:
        """Return `error`, `precision`, `recall` and `f1` by name, as arrays; see `error`."""
        counts = self.counts if per_image else self.counts.sum(0, keepdims=True)
        is_positive = np.arange(len(self.classes)) == self.find_positive_index(positive)
        correct, total = counts.diagonal(axis1=1, axis2=2), counts.sum((1, 2))
        true_positives, actual, predicted = (
            x @ is_positive for x in (correct, counts.sum(2), counts.sum(1))
        )
        return {
            "error": _divide(total - correct.sum(1), total, 0),
            "precision": _divide(true_positives, predicted, actual == 0),
            "recall": _divide(true_positives, actual, predicted == 0),
            "f1": _divide(2 * true_positives, actual + predicted, 1),
        }


def _divide(numerator: Array, denominator: Array, zero_division: Any) -> Array:
    quotient: Array = np.where(denominator, numerator / np.maximum(denominator, 1), zero_division)
    return quotient


def confusion(result: Any, target: Any, mask: Any = None) -> Confusion:
    """Count the pixels of each pair of target label and result label.

    Parameters
    ----------
    result, target : array_like, or list of them
        Label images. Labels may be numbers or RGB colours, and leading axes are a batch.
    mask : array_like, or list of them, optional
        Nonzero where pixels are counted.

    Examples
    --------
    >>> confusion([[0, 1, 1]], [[0, 0, 1]]).counts.tolist()
    [[[1, 1], [0, 1]]]
    """
    results, targets = as_images("result", result, False), as_images("target", target, False)
    masks = [None] * len(targets) if mask is None else as_images("mask", mask)
    if not len(results) == len(targets) == len(masks):
        raise ValueError("result, target and mask must have the same number of images")
    items = [
        (*item, index)
        for index, images in enumerate(zip(results, targets, masks, strict=True))
        for item in _split_batch(index, *images)
    ]
    results, targets, masks, indices = map(list, zip(*items, strict=True))
    names: list[str] = [Argument(name, i) for name in ("result", "target") for i in indices]
    classes, encoded = label_encoding.encode_labels(results + targets, masks * 2, names)
    counts, class_count = [], len(classes)
    for predicted, actual, selected in zip(encoded, encoded[len(items) :], masks, strict=False):
        pairs = actual * np.uint16(class_count) + predicted
        pairs = pairs.ravel() if selected is None else pairs[selected]
        counts.append(np.bincount(pairs, minlength=class_count**2))
    return Confusion(classes, np.reshape(counts, (len(items), class_count, class_count)))


def _split_batch(
    index: int, result: Array, target: Array, mask: Array | None
) -> list[tuple[Array, Array, Array | None]]:
    """Return the result, target and mask of each image of a batch, on the host."""
    shape, target_shape = (x.shape[: get_channel_axis(x, "auto")] for x in (result, target))
    if shape != target_shape:
        raise ArgumentError(
            Argument("target", index),
            "must have the size of",
            Argument("result", index),
            f"{shape}, not {target_shape}",
        )
    result, target = to_host(result), to_host(target)
    if mask is not None:
        mask = to_bool_mask(Argument("mask", index), to_host(mask), shape)
    return [
        (result[i], target[i], None if mask is None else mask[i]) for i in np.ndindex(shape[:-2])
    ]


def _compute_score(name: str, matrices: Confusion, positive: Any, per_image: bool) -> float | Array:
    scores = matrices.scores(positive, per_image)[name]
    return scores if per_image else float(scores[0])


@overload
def error(
    result: Any,
    target: Any,
    mask: Any = ...,
    *,
    positive: Any = ...,
    per_image: Literal[False] = ...,
) -> float: ...
@overload
def error(
    result: Any, target: Any, mask: Any = ..., *, positive: Any = ..., per_image: Literal[True]
) -> Array: ...
def error(
    result: Any, target: Any, mask: Any = None, *, positive: Any = None, per_image: bool = False
) -> float | Array:
    """Return the fraction of pixels whose label is wrong; 0 if `mask` selects none.

    Parameters
    ----------
    result, target, mask
        As for `confusion`.
    positive : label, optional
        The positive class; by default the rarest in `target`.
    per_image : bool
        Return an array with one score per image, instead of one score for all pixels pooled.

    Examples
    --------
    >>> error([[0, 0, 1, 1]], [[0, 0, 0, 1]])
    0.25
    """
    return _compute_score("error", confusion(result, target, mask), positive, per_image)


@overload
def precision(
    result: Any,
    target: Any,
    mask: Any = ...,
    *,
    positive: Any = ...,
    per_image: Literal[False] = ...,
) -> float: ...
@overload
def precision(
    result: Any, target: Any, mask: Any = ..., *, positive: Any = ..., per_image: Literal[True]
) -> Array: ...
def precision(
    result: Any, target: Any, mask: Any = None, *, positive: Any = None, per_image: bool = False
) -> float | Array:
    """Return the fraction of predicted positives that are true.

    With no predicted positives it is 1 if `target` has none either, and otherwise 0.

    Parameters
    ----------
    result, target, mask
        As for `confusion`.
    positive : label, optional
        The positive class; by default the rarest in `target`.
    per_image : bool
        Return an array with one score per image, instead of one score for all pixels pooled.

    Examples
    --------
    >>> precision([[0, 0, 1, 1]], [[0, 0, 0, 1]])
    0.5
    """
    return _compute_score("precision", confusion(result, target, mask), positive, per_image)


@overload
def recall(
    result: Any,
    target: Any,
    mask: Any = ...,
    *,
    positive: Any = ...,
    per_image: Literal[False] = ...,
) -> float: ...
@overload
def recall(
    result: Any, target: Any, mask: Any = ..., *, positive: Any = ..., per_image: Literal[True]
) -> Array: ...
def recall(
    result: Any, target: Any, mask: Any = None, *, positive: Any = None, per_image: bool = False
) -> float | Array:
    """Return the fraction of the target's positives that are predicted.

    With no positives in `target` it is 1 if none is predicted, and otherwise 0.

    Parameters
    ----------
    result, target, mask
        As for `confusion`.
    positive : label, optional
        The positive class; by default the rarest in `target`.
    per_image : bool
        Return an array with one score per image, instead of one score for all pixels pooled.

    Examples
    --------
    >>> recall([[0, 0, 1, 1]], [[0, 0, 0, 1]])
    1.0
    """
    return _compute_score("recall", confusion(result, target, mask), positive, per_image)


@overload
def f1(
    result: Any,
    target: Any,
    mask: Any = ...,
    *,
    positive: Any = ...,
    per_image: Literal[False] = ...,
) -> float: ...
@overload
def f1(
    result: Any, target: Any, mask: Any = ..., *, positive: Any = ..., per_image: Literal[True]
) -> Array: ...
def f1(
    result: Any, target: Any, mask: Any = None, *, positive: Any = None, per_image: bool = False
) -> float | Array:
    """Return the harmonic mean of `precision` and `recall`; 1 if neither image has positives.

    Parameters
    ----------
    result, target, mask
        As for `confusion`.
    positive : label, optional
        The positive class; by default the rarest in `target`.
    per_image : bool
        Return an array with one score per image, instead of one score for all pixels pooled.

    Examples
    --------
    >>> f1([[0, 0, 1, 1]], [[0, 0, 0, 1]])
    0.6666666666666666
    """
    return _compute_score("f1", confusion(result, target, mask), positive, per_image)
