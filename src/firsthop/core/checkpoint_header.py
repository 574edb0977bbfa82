"""The HTTP header in which a client presents its newest checkpoints, and receives the current one."""

import base64
from collections.abc import Sequence
from contextlib import suppress

from firsthop.core.transparency_log import remove_cosignatures

CHECKPOINT_HEADER = "firsthop-checkpoint"
_MAX_NOTE_COUNT, _MAX_NOTE_LENGTH = 3, 1500


def encode_checkpoints(notes: Sequence[str]) -> str:
    """Return the header value for the first few of `notes`: comma-separated base64, or "none"."""
    # Proxies reject long headers.
    own_notes = map(remove_cosignatures, notes)
    short_notes = [note for note in own_notes if len(note) <= _MAX_NOTE_LENGTH][:_MAX_NOTE_COUNT]
    return ",".join(base64.b64encode(note.encode()).decode() for note in short_notes) or "none"


def decode_checkpoints(value: str) -> list[str]:
    """Return the unverified notes in the header `value`, skipping items that are not base64 text."""
    notes = []
    for item in value.split(",")[:_MAX_NOTE_COUNT]:
        with suppress(ValueError):
            notes.append(base64.b64decode(item.strip(), validate=True).decode())
    return notes
