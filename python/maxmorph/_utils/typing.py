"""Type aliases that all packages share."""

import os
from typing import Any, Literal, Protocol, TypeVar

import numpy as np

type Array = np.ndarray[tuple[Any, ...], np.dtype[Any]]
type ChannelAxis = int | Literal["auto"] | None
type Seed = int | np.random.Generator | None


class _Tensor(Protocol):
    def data_ptr(self) -> int: ...


class _DaskArray(Protocol):
    def map_overlap(self, *arguments: Any, **options: Any) -> Any: ...


class _DataArray(Protocol):
    def assign_coords(self, *arguments: Any, **options: Any) -> Any: ...


# A torch tensor, a Dask array or an xarray DataArray, for which the result has the same type.
ForeignArray = TypeVar("ForeignArray", bound=_Tensor | _DaskArray | _DataArray)
StrPath = str | os.PathLike[str]
