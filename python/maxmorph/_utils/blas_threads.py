"""Limits BLAS to one thread during a fit."""

from typing import Any

from maxmorph._utils.refcounted_context import RefcountedContext


def _limit_blas_threads() -> Any:
    """BLAS threads would contend with the kernels', and their count changes the rounding."""
    from threadpoolctl import threadpool_limits

    return threadpool_limits(1, "blas")


single_blas_thread = RefcountedContext(_limit_blas_threads)
