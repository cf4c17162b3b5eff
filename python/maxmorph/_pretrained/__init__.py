"""Loading of model files, and of the pretrained models in this directory."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, Literal, overload

from maxmorph._io import model_archive
from maxmorph._utils.typing import StrPath
from maxmorph._utils.validation import check_choice

if TYPE_CHECKING:
    from maxmorph._filter_net.model import FilterNet
    from maxmorph._restorer.model import Restorer
    from maxmorph._w_operator.model import WOperator

_PRETRAINED_DIRECTORY = Path(__file__).parent


@overload
def load(
    model: Literal["denoise", "jpeg", "pepper", "salt-and-pepper", "impulse", "text"],
) -> FilterNet: ...
@overload
def load(model: StrPath) -> FilterNet | Restorer | WOperator: ...
def load(model: StrPath) -> FilterNet | Restorer | WOperator:
    """Load a saved or a pretrained model. No code from the file is executed.

    Parameters
    ----------
    model : str or path-like
        A path that ends in .npz, or the name of a pretrained model: "denoise", "jpeg", "pepper",
        "salt-and-pepper", "text" or "impulse".

    Returns
    -------
    FilterNet, Restorer or WOperator
        A new object at each call.

    Examples
    --------
    >>> print(load("pepper")([[8, 8, 8], [8, 0, 8], [8, 8, 8]])[1])
    [8 8 8]
    """
    if not isinstance(model, str | os.PathLike):
        raise TypeError(f"model must be a name or a path, not {type(model).__name__}")
    name = os.fspath(model)
    path = Path(name) if model_archive.is_model_path(name) else _find_pretrained(name)
    try:
        header, arrays = model_archive.read_archive(path)
        return _import_model_type(header["model"])._restore(header, arrays)
    except KeyError as error:
        raise ValueError(f"cannot load the model {name!r}: it lacks {error}") from error
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"cannot load the model {name!r}: {error}") from error


def _import_model_type(name: object) -> type[FilterNet | Restorer | WOperator]:
    """Import only the package that the file needs."""
    name = check_choice("model", name, ("FilterNet", "Restorer", "WOperator"))
    if name == "FilterNet":
        from maxmorph._filter_net.model import FilterNet

        return FilterNet
    if name == "Restorer":
        from maxmorph._restorer.model import Restorer

        return Restorer
    from maxmorph._w_operator.model import WOperator

    return WOperator


def _find_pretrained(name: str) -> Path:
    paths = {path.stem: path for path in sorted(_PRETRAINED_DIRECTORY.glob("*.npz"))}
    if name not in paths:
        raise ValueError(
            f"model must be a file that ends in .npz or a pretrained model ({', '.join(paths)}), "
            f"not {name!r}"
        )
    return paths[name]
