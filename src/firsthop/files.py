"""File helpers: atomic writes, and reading of UTF-8 text files."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO

from firsthop.core.errors import FileError


@contextmanager
def write_atomically(path: Path, mode: int = 0o600, *, overwrite: bool = True) -> Iterator[BinaryIO]:
    """Yield a temporary file that is moved to `path`, with permissions `mode`, if the block succeeds.

    Raise FileExistsError if `overwrite` is false and `path` exists, and OSError if the write fails.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    file_descriptor, temporary_name = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    temporary_path = Path(temporary_name)
    try:
        with os.fdopen(file_descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(file_descriptor)
        temporary_path.chmod(mode)
        if overwrite:
            temporary_path.replace(path)
        else:
            path.hardlink_to(temporary_path)
    finally:
        temporary_path.unlink(missing_ok=True)


def create_private_file(path: Path, content: bytes) -> None:
    """Write `content` to a new file at `path` with mode 0600. Raise FileExistsError if `path` exists."""
    with write_atomically(path, overwrite=False) as file:
        file.write(content)


@contextmanager
def open_utf8_file(path: Path) -> Iterator[TextIO]:
    """Open `path` as UTF-8 with an optional byte-order mark. Raise FileError if decoding fails."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeDecodeError:
        raise FileError(f"{path} is not UTF-8 text; save it again as UTF-8") from None
