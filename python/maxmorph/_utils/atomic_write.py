"""Atomic file replacement: a write leaves either the previous file or the complete new one."""

import errno
import fcntl
import io
import os
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from maxmorph._utils.typing import StrPath

TEMPORARY_PATTERN = ".maxmorph-*.tmp"

_temporary_paths: set[Path] = set()
_aborted = threading.Event()


class _CheckedFile(io.BufferedRandom):
    """A file without a descriptor, so that every write is checked by Python's buffered I/O.

    Pillow and `numpy.ndarray.tofile` write to the descriptor if there is one, and ignore a short
    last write.
    """

    def fileno(self) -> int:
        raise io.UnsupportedOperation("fileno")


@contextmanager
def open_atomic(path: StrPath) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` if the block succeeds."""
    target = Path(os.path.realpath(path))  # follow a symbolic link, as open() does
    temporary = target.with_name(TEMPORARY_PATTERN.replace("*", os.urandom(8).hex()))
    try:
        if target.exists() and not os.access(target, os.W_OK):  # rename ignores the permission
            raise OSError(errno.EACCES, os.strerror(errno.EACCES))
        _temporary_paths.add(temporary)
        if _aborted.is_set():
            raise OSError(errno.EINTR, os.strerror(errno.EINTR))
        with _CheckedFile(io.FileIO(temporary, "x+")) as file:
            with suppress(OSError):  # some file systems have no locks
                fcntl.flock(file.raw.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
            with suppress(FileNotFoundError):
                temporary.chmod(stat.S_IMODE(target.stat().st_mode))
            yield file
            file.flush()
            os.fsync(file.raw.fileno())
            temporary.replace(target)
    except OSError as error:
        if error.errno is None or error.filename not in (None, temporary, str(temporary)):
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        with suppress(OSError):
            temporary.unlink()
        _temporary_paths.discard(temporary)


def abort_writes() -> None:
    """Remove the temporary files of all threads and refuse new ones, before `os._exit`."""
    _aborted.set()
    for temporary in _temporary_paths.copy():
        with suppress(OSError):
            temporary.unlink()


def remove_stale_temporary_files(directory: Path) -> None:
    """Remove the temporary files of killed processes. A running writer holds a lock on its own."""
    for temporary in directory.glob(TEMPORARY_PATTERN):
        with suppress(OSError), open(temporary, "rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            except OSError:  # the file system has no locks
                pass
            temporary.unlink()
