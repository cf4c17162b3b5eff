"""The progress bar of a fit."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def show_progress(enabled: bool | None, activity: str) -> Iterator[Callable[[float, str], None]]:
    """Yield update(completed_fraction, status). If `enabled` is None, only a terminal shows it."""
    if enabled is False:  # Rich is slow to import
        yield lambda fraction, status: None
        return

    from rich.console import Console
    from rich.progress import Progress, TextColumn

    console = Console(stderr=True)
    if not (console.is_terminal or console.is_jupyter if enabled is None else enabled):
        yield lambda fraction, status: None
        return
    columns = *Progress.get_default_columns(), TextColumn("{task.fields[status]}")
    with Progress(*columns, console=console, refresh_per_second=4) as progress:
        task = progress.add_task(activity, total=1, status="")
        yield lambda fraction, status: progress.update(task, completed=fraction, status=status)
