"""Waiting for worker threads without missing Ctrl-C."""

from concurrent.futures import Future, wait

_POLL_SECONDS = 0.1


def wait_for_result[T](future: Future[T]) -> T:
    """A signal that arrives just before an untimed wait would be handled only after it."""
    while not wait([future], _POLL_SECONDS).done:
        pass
    return future.result()
