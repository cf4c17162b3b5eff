"""A reference-counted context, for a process-wide setting that several threads hold at once."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack


class RefcountedContext:
    """Enters `make_context()` at the first `__enter__`, and exits it at the last `__exit__`."""

    def __init__(self, make_context: Callable[[], AbstractContextManager[object]]) -> None:
        self._make_context = make_context
        self._lock = threading.Lock()
        self._reference_count = 0
        self._entered = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._reference_count:
                self._entered.enter_context(self._make_context())
            self._reference_count += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._reference_count -= 1
            if not self._reference_count:
                self._entered.close()
