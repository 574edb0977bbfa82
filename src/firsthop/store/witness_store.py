"""The state of each witness and the cosigned checkpoints, stored as one row of `meta`."""

import msgspec

from firsthop.store import meta_store
from firsthop.store.database import Connection

_ROW_NAME = "witnessing"


class WitnessState(msgspec.Struct):
    """The result of the last submission to one witness."""

    size: int = 0
    """The size that the witness last cosigned."""
    cosigned_at: float | None = None
    error: str | None = None
    reports_fork: bool = False


class CosignedCheckpoint(msgspec.Struct):
    """A checkpoint with the log's signatures, and each witness's signature line by the witness's URL."""

    note: str
    cosignatures: dict[str, str]

    def format_note(self) -> str:
        """Return the checkpoint with all its signatures."""
        return self.note + "".join(self.cosignatures.values())


class Witnessing(msgspec.Struct):
    """All stored witnessing state."""

    witnesses: dict[str, WitnessState] = {}
    """By URL."""
    checkpoints: list[CosignedCheckpoint] = []
    """Newest first."""


def get_witnessing(connection: Connection) -> Witnessing:
    """Return the stored state, which is empty before the first submission."""
    return msgspec.json.decode(meta_store.get_value(connection, _ROW_NAME) or b"{}", type=Witnessing)


def save_witnessing(connection: Connection, witnessing: Witnessing) -> None:
    """Replace the stored state."""
    meta_store.set_value(connection, _ROW_NAME, msgspec.json.encode(witnessing))
