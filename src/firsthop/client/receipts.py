"""Stores a publisher's receipts, which `audit` verifies against the index's log."""

import logging
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import msgspec

from firsthop.client.state import get_file_stem, get_home_directory
from firsthop.core.errors import MalformedRequest
from firsthop.core.receipts import Receipt
from firsthop.files import open_utf8_file

log = logging.getLogger(__name__)
_decode_receipt = msgspec.json.Decoder(Receipt).decode


def get_audit_directory(home: Path | None, index_url: str) -> Path:
    """Return the directory for the audit state of `index_url`. It is private: receipts name subjects."""
    return get_home_directory(home) / "audit" / get_file_stem(index_url)


def archive_audit_state(home: Path | None, index_url: str) -> Path | None:
    """Rename the audit directory of `index_url`. Return its new path, or None if it did not exist."""
    directory = get_audit_directory(home, index_url)
    return directory.rename(directory.with_suffix(f".{time.time_ns()}")) if directory.exists() else None


class ReceiptStore:
    """An append-only JSON Lines file of receipts for each index, under `home`."""

    def __init__(self, home: Path | None = None) -> None:
        self._home = home

    def add_receipts(self, index_url: str, receipts: Iterable[Receipt]) -> None:
        """Append `receipts` to the file of `index_url`.

        A failure is logged and not raised, because the index has already committed the write.
        """
        # A single append needs no lock. The leading newline ends any line that a crash truncated.
        if lines := b"".join(b"\n" + msgspec.json.encode(receipt) for receipt in receipts):
            path = self._get_receipts_path(index_url)
            try:
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                    file.write(lines)
            except OSError as error:
                log.warning(
                    "The write succeeded, but its receipts were not saved to %s: %s. "
                    "`firsthop history` fetches them from the index.",
                    path,
                    error.strerror,
                )

    def list_receipts(self, index_url: str) -> list[Receipt]:
        """Return the distinct receipts of `index_url` in stored order, skipping truncated lines."""
        receipts: dict[Receipt, None] = {}
        with suppress(FileNotFoundError), self._get_receipts_path(index_url).open("rb") as file:
            for line in file:
                with suppress(ValueError):
                    receipts[_decode_receipt(line)] = None
        return list(receipts)

    def _get_receipts_path(self, index_url: str) -> Path:
        return get_audit_directory(self._home, index_url) / "receipts.jsonl"


def read_receipts(path: Path) -> list[Receipt]:
    """Read a receipt, a list of them or `history --json` output. Raise MalformedRequest for other content."""
    with open_utf8_file(path) as file:
        try:
            document = msgspec.json.decode(file.read())
            if isinstance(document, dict):
                document = document.get("receipts", [document])
            return msgspec.convert(document, list[Receipt])
        except (msgspec.MsgspecError, RecursionError) as error:
            raise MalformedRequest(f"{path} holds no receipts: {error}") from None


def read_checkpoint(path: Path) -> str:
    """Read a checkpoint from `path` without normalizing it, because it is signed."""
    with open_utf8_file(path) as file:
        return file.read()
