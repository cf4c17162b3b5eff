"""Messages and progress on standard error."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import click

from maxmorph._backend.device import CudaUnavailable
from maxmorph._utils.errors import Argument, BaseArgumentError

# Raised by an invalid argument, an invalid file or an exhausted resource. Anything else is a bug.
USER_ERRORS = (OSError, ValueError, MemoryError, BaseArgumentError, CudaUnavailable)


def format_error(error: Exception) -> str:
    """Return the message of `error`, with option names in place of parameter names."""
    if isinstance(error, OSError) and error.filename is not None:
        return f"{os.fsdecode(error.filename)}: {error.strerror}"
    if isinstance(error, MemoryError):
        return f"out of memory: {error}".removesuffix(": ")
    if isinstance(error, BaseArgumentError):
        return error.format_message(format_argument)
    return str(error)


def format_argument(argument: Argument) -> str:
    """Return the running command's option for a parameter of the library, if it has one."""
    option = "--" + argument.parameter.replace("_", "-")
    context = click.get_current_context(silent=True)
    parameters = context.command.params if context and argument.item_index is None else []
    return option if any(option in parameter.opts for parameter in parameters) else str(argument)


@contextmanager
def prefix_errors(path: Path) -> Iterator[None]:
    """Start the message of any user error with `path`."""
    try:
        yield
    except USER_ERRORS as error:
        message = format_error(error)
        raise ValueError(
            message if message.startswith(str(path)) else f"{path}: {message}"
        ) from error


def escape_control_characters(text: str) -> str:
    """Escape what a terminal would interpret, such as an escape sequence in a file name."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def report_error(message: str) -> None:
    """Print one line, on a terminal or a pipe."""
    sys.stderr.write(f"maxmorph: {escape_control_characters(message)}\n")


def report_result(message: str) -> None:
    """Print one line if standard error is a terminal."""
    if sys.stderr.isatty():
        print(escape_control_characters(message), file=sys.stderr)


def track_progress[T](items: Sequence[T], activity: str) -> Iterator[T]:
    """Yield the items, with a progress bar if standard error is a terminal."""
    if not sys.stderr.isatty():
        yield from items
        return

    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        yield from progress.track(items, description=activity)


def format_count(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count} {noun if count == 1 else plural or noun + 's'}"
