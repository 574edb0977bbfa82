"""Saves the checkpoints that a client presents to an index, so that the index can detect a rollback."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from firsthop.client.receipts import get_audit_directory
from firsthop.core.errors import Unverifiable
from firsthop.core.transparency_log import parse_unverified_checkpoint
from firsthop.files import write_atomically

AUDITOR_FILE, _PUBLISHER_FILE = "checkpoint", "publisher-checkpoint"


class CheckpointStore:
    """The newest checkpoints of `index_url` under `home`. The index verifies them, so this class does not.

    File errors are ignored: they must not change the outcome of a write.
    """

    def __init__(self, home: Path | None, index_url: str) -> None:
        self._directory = get_audit_directory(home, index_url)

    def list_notes(self) -> list[str]:
        """Return the checkpoints of the last publisher request and of the last audit."""
        return list(dict.fromkeys(filter(None, map(self._read_note, (_PUBLISHER_FILE, AUDITOR_FILE)))))

    def save_note(self, note: str, presented_notes: Iterable[str]) -> None:
        """Save `note`, the response to `presented_notes`, unless a concurrent request saved a later one."""
        saved_note = self._read_note(_PUBLISHER_FILE)
        with suppress(OSError, Unverifiable):
            size = parse_unverified_checkpoint(note).size
            if note != saved_note and (
                saved_note in (None, *presented_notes)
                or parse_unverified_checkpoint(saved_note or "").size < size
            ):
                self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
                with write_atomically(self._directory / _PUBLISHER_FILE) as file:
                    file.write(note.encode())

    def _read_note(self, file_name: str) -> str | None:
        with suppress(OSError, UnicodeDecodeError):
            return (self._directory / file_name).read_bytes().decode()
        return None
