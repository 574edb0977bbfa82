"""Disk space that is set aside in a file, so that withdrawals and restarts work on SQLite's full disk."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from firsthop.core.errors import Reason, Unavailable
from firsthop.core.limits import MB

RESERVE_BYTES = 64 * MB
"""Twice the WAL's limit: after one complete checkpoint, the WAL's own space is reused."""
_HEADROOM_BYTES = 1 * MB


class DiskReserve:
    """The reserve beside the database at `database_path`. It exists once a server has called `allocate`."""

    def __init__(self, database_path: Path) -> None:
        self._path = database_path.with_suffix(".reserve")

    def allocate(self) -> None:
        """Create the reserve, as large as the disk permits, and leave enough free space to start a server."""
        with suppress(OSError):  # `require_free_space` reports the full disk
            self._path.touch(mode=0o600)
            self._grow_file()
        self.ensure_headroom()

    def require_free_space(self) -> None:
        """Raise Unavailable unless an ordinary write can proceed without using reserved space."""
        with suppress(FileNotFoundError):
            if self._path.stat().st_size < RESERVE_BYTES:
                with suppress(OSError):
                    self._grow_file()
            if self._path.stat().st_size < RESERVE_BYTES or self._get_free_bytes() < _HEADROOM_BYTES:
                raise Unavailable(
                    "the index's disk is full, so it accepts only withdrawals of live bindings",
                    reason=Reason.NOT_WRITABLE,
                )

    def ensure_headroom(self) -> None:
        """Release a part of the reserve if the disk is full."""
        if self._path.exists() and self._get_free_bytes() < _HEADROOM_BYTES:
            self.release_increment()

    def release_increment(self) -> bool:
        """Return a part of the reserve to the file system. Return False if none is left.

        The part is small, because whatever filled the disk may take it.
        """
        try:
            size = self._path.stat().st_size
            os.truncate(self._path, max(size - _HEADROOM_BYTES, 0))
        except OSError:
            return False
        return size > 0

    def _grow_file(self) -> None:
        with self._path.open("r+b", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            # Leave the space that was just released to the urgent write that needs it.
            byte_count = min(RESERVE_BYTES - size, self._get_free_bytes() - 2 * _HEADROOM_BYTES)
            if byte_count <= 0:
                return
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), size, byte_count)
            else:  # macOS
                file.write(bytes(byte_count))

    def _get_free_bytes(self) -> int:
        return shutil.disk_usage(self._path.parent).free
