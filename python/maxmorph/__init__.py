"""Small nonlinear image filters, learned from examples and run fast."""

import importlib
from typing import TYPE_CHECKING

from maxmorph._backend.cpu_runtime import get_num_threads, instruction_set, set_num_threads

if TYPE_CHECKING:
    from maxmorph import features, metrics, ndimage
    from maxmorph._data.degradations import Pepper, RandomImpulse, Salt, SaltAndPepper
    from maxmorph._data.imaging_degradations import (
        GaussianBlur,
        GaussianNoise,
        JpegCompression,
        PoissonNoise,
    )
    from maxmorph._data.text_overlay import Text
    from maxmorph._filter_net.layers import Layer
    from maxmorph._filter_net.model import FilterNet
    from maxmorph._io import ImageRecord, Metadata, imread, imwrite
    from maxmorph._maxout.filters import concave_filter, convex_filter, filter_backward
    from maxmorph._morphology.footprints import ball, diamond, disk, line
    from maxmorph._pretrained import load
    from maxmorph._restorer.model import Restorer
    from maxmorph._w_operator.model import WOperator
else:
    # Loaded lazily: a program needs few of them, and a command pays for each at every start.
    _MODULES = {
        "ndimage": "ndimage",
        "Pepper": "_data.degradations",
        "RandomImpulse": "_data.degradations",
        "Salt": "_data.degradations",
        "SaltAndPepper": "_data.degradations",
        "GaussianBlur": "_data.imaging_degradations",
        "GaussianNoise": "_data.imaging_degradations",
        "JpegCompression": "_data.imaging_degradations",
        "PoissonNoise": "_data.imaging_degradations",
        "Text": "_data.text_overlay",
        "Layer": "_filter_net.layers",
        "ImageRecord": "_io",
        "Metadata": "_io",
        "imread": "_io",
        "imwrite": "_io",
        "concave_filter": "_maxout.filters",
        "convex_filter": "_maxout.filters",
        "filter_backward": "_maxout.filters",
        "ball": "_morphology.footprints",
        "diamond": "_morphology.footprints",
        "disk": "_morphology.footprints",
        "line": "_morphology.footprints",
        "load": "_pretrained",
        "features": "features",
        "metrics": "metrics",
        "FilterNet": "_filter_net.model",
        "Restorer": "_restorer.model",
        "WOperator": "_w_operator.model",
    }

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'maxmorph' has no attribute {name!r}")
        module = importlib.import_module(f"maxmorph.{_MODULES[name]}")
        return globals().setdefault(name, getattr(module, name, module))

    def __dir__() -> list[str]:
        return sorted({*globals(), *_MODULES})


__version__ = "0.1.0"

__all__ = [
    "FilterNet",
    "GaussianBlur",
    "GaussianNoise",
    "ImageRecord",
    "JpegCompression",
    "Layer",
    "Metadata",
    "Pepper",
    "PoissonNoise",
    "RandomImpulse",
    "Restorer",
    "Salt",
    "SaltAndPepper",
    "Text",
    "WOperator",
    "ball",
    "concave_filter",
    "convex_filter",
    "diamond",
    "disk",
    "features",
    "filter_backward",
    "get_num_threads",
    "imread",
    "imwrite",
    "instruction_set",
    "line",
    "load",
    "metrics",
    "ndimage",
    "set_num_threads",
]
