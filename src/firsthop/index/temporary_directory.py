"""Temporary directories for copies of the database and its secret. A later run removes abandoned ones."""

import fcntl
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX, _LOCK_FILE = ".firsthop-tmp-", "owner.lock"


@contextmanager
def create_temporary_directory(parent_directory: Path) -> Iterator[Path]:
    """Yield a private directory in `parent_directory`, locked for as long as this process uses it."""
    remove_abandoned_directories(parent_directory)
    with (
        tempfile.TemporaryDirectory(dir=parent_directory, prefix=_PREFIX) as name,
        Path(name, _LOCK_FILE).open("w") as lock_file,
    ):
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        # A subdirectory, so that the caller can rename it, and no content is deleted after the lock file.
        content_directory = Path(name, "content")
        content_directory.mkdir(mode=0o700)
        try:
            yield content_directory
        finally:
            shutil.rmtree(content_directory, ignore_errors=True)


def remove_abandoned_directories(parent_directory: Path) -> None:
    """Delete the temporary directories in `parent_directory` whose process was killed."""
    for content_directory in parent_directory.glob(f"{_PREFIX}*/content"):
        directory = content_directory.parent
        # OSError: a running process holds the lock, or the directory belongs to another user.
        with suppress(OSError), (directory / _LOCK_FILE).open("a") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(directory)
