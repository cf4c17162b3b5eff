"""Validation of scalar arguments. Each function returns the value as a built-in type."""

import math
from collections.abc import Collection
from numbers import Integral, Real

import numpy as np

from maxmorph._utils.errors import ArgumentError, ArgumentTypeError
from maxmorph._utils.typing import Seed

_MODES = {name: name for name in ("reflect", "mirror", "nearest", "wrap", "constant")} | {
    "grid-mirror": "reflect",
    "grid-wrap": "wrap",
    "grid-constant": "constant",
}


def check_int(name: str, value: object, lowest: int = 1, highest: int | None = None) -> int:
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, Integral)):
        raise ArgumentTypeError(name, f"must be an integer, not {value!r}")
    number = int(value)
    if number < lowest or (highest is not None and number > highest):
        bounds = f"at least {lowest}" if highest is None else f"from {lowest} to {highest}"
        raise ArgumentError(name, f"must be {bounds}, not {number}")
    return number


def check_real(name: str, value: object) -> float:
    if not isinstance(value, (float, int, Real)):  # the abstract class is the slowest to test
        raise ArgumentTypeError(name, f"must be a number, not {value!r}")
    return float(value)


def check_positive(name: str, value: object) -> float:
    number = check_real(name, value)
    if not 0 < number < math.inf:
        raise ArgumentError(name, f"must be positive and finite, not {number}")
    return number


def check_data_range_argument(data_range: object) -> float | None:
    return None if data_range is None else check_positive("data_range", data_range)


def check_interval(name: str, value: object, lowest: float, highest: float) -> tuple[float, float]:
    """Return (low, high) for a pair, and (value, value) for a number."""
    bounds = value if isinstance(value, tuple | list) else (value, value)
    if len(bounds) != 2:
        raise ArgumentError(name, f"must be a number or a pair (low, high), not {value!r}")
    low, high = check_real(name, bounds[0]), check_real(name, bounds[1])
    if not lowest <= low <= high <= highest:
        raise ArgumentError(
            name, f"must be from {lowest} to {highest}, and a range low to high, not {value!r}"
        )
    return low, high


def check_choice(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(name, f"must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def check_border_mode(mode: object) -> str:
    """Return the canonical name of one of `scipy.ndimage`'s border modes."""
    return _MODES[check_choice("mode", mode, _MODES)]


def check_bool(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ArgumentTypeError(name, f"must be True or False, not {value!r}")
    return bool(value)


def make_generator(rng: Seed) -> "np.random.Generator":  # quoted: numpy.random loads lazily
    try:
        return np.random.default_rng(rng)
    except (TypeError, ValueError) as error:
        error_type = ArgumentTypeError if isinstance(error, TypeError) else ArgumentError
        raise error_type(
            "rng", f"must be None, an integer from 0 up or a NumPy Generator, not {rng!r}"
        ) from None
