"""Maxout filters and grey morphology as differentiable PyTorch modules and functions."""

from maxmorph.torch._conversion import Network, from_net, to_net
from maxmorph.torch._functional import (
    closing,
    concave_filter,
    convex_filter,
    dilation,
    erosion,
    opening,
)
from maxmorph.torch._modules import Closing, Concave, Convex, Dilation, Erosion, Opening

__all__ = [
    "Closing",
    "Concave",
    "Convex",
    "Dilation",
    "Erosion",
    "Network",
    "Opening",
    "closing",
    "concave_filter",
    "convex_filter",
    "dilation",
    "erosion",
    "from_net",
    "opening",
    "to_net",
]
