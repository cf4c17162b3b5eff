"""What a user's type checker makes of the public calls. mypy reads this, and nothing runs it."""

from typing import assert_type

import dask.array as da
import numpy as np
import torch

import maxmorph as mm
import maxmorph.torch
from maxmorph._utils.typing import Array


def check_call_types(net: mm.FilterNet, array: Array, tensor: torch.Tensor, lazy: da.Array) -> None:
    assert_type(net(array, out=array), Array)
    assert_type(net([[1, 2]]), Array)
    assert_type(net(tensor, out=tensor, missing=tensor), torch.Tensor)
    assert_type(net(lazy, missing=lazy), da.Array)

    weights = np.ones((1, 3, 3))
    assert_type(mm.convex_filter(array, weights), Array)
    assert_type(mm.convex_filter(array, weights, return_index=True), tuple[Array, Array])
    assert_type(mm.concave_filter(tensor, weights), torch.Tensor)
    assert_type(mm.concave_filter(lazy, weights), da.Array)

    assert_type(maxmorph.torch.dilation(tensor, tensor), torch.Tensor)
    assert_type(maxmorph.torch.to_net(maxmorph.torch.from_net(net)), mm.FilterNet)
    # Strict mypy reports these comments if the calls should ever pass.
    net(array, data_range="255")  # type: ignore[call-overload]
    maxmorph.torch.from_net(array)  # type: ignore[arg-type]
