"""Lets urgent writers announce themselves to other processes, because SQLite's write lock has no queue.

An urgent writer holds a shared `flock` on a file beside the database while it waits for the write lock.
"""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def announce_urgent_writer(database_path: Path) -> Iterator[Callable[[], object]]:
    """Yield a function that announces the caller until the block exits. Call it before each lock attempt."""
    with _open_priority_file(database_path, os.O_CREAT) as descriptor:
        yield lambda: descriptor is not None and _try_lock(descriptor, fcntl.LOCK_SH)


def is_urgent_writer_waiting(database_path: Path) -> bool:
    """Return whether any process has announced an urgent writer."""
    with _open_priority_file(database_path, 0) as descriptor:
        # If the shared lock fails too, the holder is another caller of this function.
        return (
            descriptor is not None
            and not _try_lock(descriptor, fcntl.LOCK_EX)
            and _try_lock(descriptor, fcntl.LOCK_SH)
        )


@contextmanager
def _open_priority_file(database_path: Path, flags: int) -> Iterator[int | None]:
    descriptor = None
    with suppress(OSError):  # writes work without the file, but in no particular order
        descriptor = os.open(database_path.with_suffix(".priority"), os.O_RDONLY | flags, 0o644)
    try:
        yield descriptor
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _try_lock(descriptor: int, operation: int) -> bool:
    try:
        fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
