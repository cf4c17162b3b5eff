"""Termination of the command's process by a signal."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from maxmorph._utils.atomic_write import abort_writes

_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
# Time for the main thread to unwind, which saves a checkpoint and restores the terminal.
_UNWIND_TIMEOUT_SECONDS = 0.7


def run_with_signal_handling(run_command: Callable[[], int]) -> int:
    """Return `run_command()`, or exit with status 128 + signal number within a second.

    A signal raises KeyboardInterrupt in the main thread. Codecs and scikit-learn do not poll for
    signals, so a watchdog thread exits the process if the main thread does not unwind in time.
    """
    received: list[int] = []

    def handle_signal(number: int, _frame: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    read_descriptor, write_descriptor = os.pipe()
    os.set_blocking(write_descriptor, False)
    signal.set_wakeup_fd(write_descriptor)
    threading.Thread(target=_run_watchdog, args=[read_descriptor], daemon=True).start()
    for number in _SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, handle_signal)
    try:
        return run_command()
    finally:
        if received:
            with suppress(OSError):
                sys.stdout.flush()
            _exit_process(received[0])


def _run_watchdog(wakeup_descriptor: int) -> None:
    while (number := os.read(wakeup_descriptor, 1)[0]) not in _SIGNALS:
        pass
    time.sleep(_UNWIND_TIMEOUT_SECONDS)
    if os.isatty(2):
        with suppress(OSError):
            os.write(2, b"\x1b[?25h\n")  # show the cursor, which a progress bar hides
    _exit_process(number)


def _exit_process(signal_number: int) -> NoReturn:
    abort_writes()
    os._exit(128 + signal_number)  # a normal exit would join threads that are inside a codec
