"""Exceptions that identify the offending argument in fields, so that no caller parses text."""

from collections.abc import Callable
from typing import Any, Self


class Argument(str):
    """The name of a parameter, or of one item of a list parameter, such as ``targets[3]``.

    It is a `str`, so every validation function accepts it as `name`.
    """

    parameter: str
    item_index: int | None

    def __new__(cls, parameter: str, index: int | None = None) -> Self:
        self = super().__new__(cls, parameter if index is None else f"{parameter}[{index}]")
        self.parameter, self.item_index = parameter, index
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Argument, (self.parameter, self.item_index)


class BaseArgumentError(Exception):
    """An invalid argument. The message is its name and the parts of `problem`, joined by spaces.

    Parameters
    ----------
    parameter : str or Argument
        The offending parameter.
    *problem : str or Argument
        The rest of the message. An `Argument` refers to another parameter.
    index : int, optional
        The offending item, if the argument is a list.

    Examples
    --------
    >>> error = ArgumentError("targets", "must have the size of", Argument("inputs", 3), index=3)
    >>> str(error), error.parameter, error.index
    ('targets[3] must have the size of inputs[3]', 'targets', 3)
    >>> error.format_message(lambda argument: f"{argument.parameter}/{argument.item_index}.png")
    'targets/3.png must have the size of inputs/3.png'
    """

    def __init__(self, parameter: str, *problem: str, index: int | None = None) -> None:
        argument = parameter if isinstance(parameter, Argument) else Argument(parameter, index)
        super().__init__(argument, *problem)
        self.parameter, self.index = argument.parameter, argument.item_index

    def format_message(self, format_argument: Callable[[Argument], str]) -> str:
        """Return the message with each `Argument` replaced, as by an option or a file name."""
        parts = (format_argument(x) if isinstance(x, Argument) else x for x in self.args)
        return " ".join(parts)

    def __str__(self) -> str:
        return " ".join(self.args)


class ArgumentError(BaseArgumentError, ValueError):
    """An argument has an invalid value."""


class ArgumentTypeError(BaseArgumentError, TypeError):
    """An argument has an invalid type, dtype or device."""
