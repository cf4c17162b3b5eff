"""Exact differences of images on any device, where no fused kernel applies."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from maxmorph._arrays.dtypes import get_dtype_limits
from maxmorph._arrays.namespace import get_namespace
from maxmorph._utils.typing import Array


def subtract_terms(terms: Sequence[Array], dtype: np.dtype[Any]) -> Array:
    """Return the sum of the first half of `terms` less that of the second half.

    For integers the result is exact within the range of `dtype`, to which the caller casts it.
    """
    added, subtracted = terms[: len(terms) // 2], terms[len(terms) // 2 :]
    xp, term_dtype = get_namespace(terms[0]), terms[0].dtype

    def compute_sum(sum_dtype: DTypeLike, extract: Callable[[Array], Array] = lambda x: x) -> Array:
        result = extract(added[0]).astype(sum_dtype)
        for term in added[1:]:
            result += extract(term)
        for term in subtracted:
            result -= extract(term)
        return result

    if "f" in (term_dtype.kind, dtype.kind):
        with np.errstate(over="ignore", invalid="ignore"):
            return compute_sum(np.promote_types(term_dtype, dtype))
    if term_dtype.kind == dtype.kind == "u" and len(terms) == 2:
        difference: Array = xp.maximum(*terms)
        difference -= terms[1]
        return difference
    if term_dtype.itemsize < 8:
        sums = compute_sum(f"i{2 * term_dtype.itemsize}")
        return sums > 0 if dtype.kind == "b" else sums

    # No dtype is wider, so the two halves of each number are summed separately.
    low = compute_sum(np.int64, lambda term: (term & 0xFFFFFFFF).astype(np.int64))
    high = compute_sum(np.int64, lambda term: (term >> 32).astype(np.int64)) + (low >> 32)
    wide_dtype = np.dtype(np.int64 if dtype.kind == "i" else np.uint64)
    lowest, highest = get_dtype_limits(wide_dtype)
    exact: Array = ((high << 32) | (low & 0xFFFFFFFF)).astype(wide_dtype)
    xp.copyto(exact, wide_dtype.type(lowest), where=high < lowest >> 32)
    xp.copyto(exact, wide_dtype.type(highest), where=high > highest >> 32)
    return exact
