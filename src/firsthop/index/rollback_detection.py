"""Detects that the database was rolled back, from checkpoints that clients present.

A checkpoint that this index signed and that its log lacks proves that acknowledged changes were lost. The
index then stops answering, as after a restore. Once the operator has accepted a loss, the checkpoints signed
before that must not stop it again. Checkpoints have no timestamp, so each acceptance starts a *generation*,
and later checkpoints carry it in an additional signature line, which verifiers ignore.
"""

import base64
import hmac
import logging
from collections.abc import Iterable
from contextlib import suppress

from firsthop.core import transparency_log as log_format
from firsthop.core.errors import Unavailable, Unverifiable
from firsthop.core.transparency_log import Checkpoint
from firsthop.index import transparency_log
from firsthop.index.context import Index
from firsthop.store import meta_store
from firsthop.store.database import Connection

log = logging.getLogger(__name__)

_GENERATION_KEY = "log-generation"
_EVIDENCE_KEY = "missing-checkpoint"
_ALERT_KEY = "discarded-checkpoint"
_KEY_ID, _GENERATION_BYTES = b"gen1", 8


def get_generation(index: Index, connection: Connection) -> int:
    """Return the time of the last accepted loss in microseconds, or 0 if there was none."""
    stored = meta_store.get_value(connection, _GENERATION_KEY)
    # Version 0.1.0 stored only the time of the last recovery, which may have accepted a loss.
    return int(stored) if stored else index.read_identity(connection).feed_start


def save_generation(index: Index, connection: Connection, *, accept_loss: bool) -> None:
    """Store the generation at the end of a recovery: a new one if `accept_loss`, else the current one."""
    generation = get_generation(index, connection)
    if accept_loss:
        evidence = get_evidence(connection)
        lost_generation = _read_generation(index, evidence) if evidence else 0
        generation = max(int(index.clock() * 1_000_000), generation + 1, lost_generation + 1)
        meta_store.delete_value(connection, _ALERT_KEY)
    meta_store.set_value(connection, _GENERATION_KEY, str(generation).encode())
    meta_store.delete_value(connection, _EVIDENCE_KEY)


def add_generation_line(index: Index, connection: Connection, note: str) -> str:
    """Return the signed checkpoint `note`, with a line for the generation unless that is 0."""
    generation = get_generation(index, connection)
    return note + _format_generation_line(index, note, generation) if generation else note


def get_evidence(connection: Connection) -> str | None:
    """Return the checkpoint that stopped the index, if the log still lacks it."""
    stored = meta_store.get_value(connection, _EVIDENCE_KEY)
    if stored is None or _is_in_log(connection, log_format.parse_unverified_checkpoint(stored.decode())):
        return None
    return stored.decode()


def save_evidence(connection: Connection, note: str) -> None:
    """Store `note` as the checkpoint that a recovery must reach, unless it accepts the loss."""
    meta_store.set_value(connection, _EVIDENCE_KEY, note.encode())


def has_alert(connection: Connection) -> bool:
    """Return whether a client has presented a checkpoint from before the last accepted loss."""
    return meta_store.get_value(connection, _ALERT_KEY) is not None


def check_presented_checkpoints(index: Index, notes: Iterable[str]) -> None:
    """Stop `index`, or raise an alert, if it signed one of `notes` and its log lacks it.

    Other notes are ignored. Blocks, and raises Unavailable if the database fails.
    """
    for note in notes:
        with index.db.read() as connection:
            if not _is_missing(index, connection, note):
                continue
            is_discarded, has_raised_alert = _is_discarded(index, connection, note), has_alert(connection)
        if not is_discarded:
            _stop_index(index, note)
        elif not has_raised_alert:
            log.warning("a client presented a checkpoint that an accepted loss discarded")
            # A failure to store the alert must not fail the request, which may be a revocation.
            with suppress(Unavailable), index.db.write() as connection:
                meta_store.set_value(connection, _ALERT_KEY, note.encode())


def _stop_index(index: Index, note: str) -> None:
    # Decide in a write transaction: only the primary can run one, and it excludes a concurrent recovery.
    with index.db.write() as connection:
        if _is_missing(index, connection, note) and not _is_discarded(index, connection, note):
            save_evidence(connection, note)
            index.mark_recovery_pending(connection)
            log.error(
                "the database was rolled back: a client presented a checkpoint of this index that the log "
                "lacks. The index answers 503 until `firsthop restore --replay SOURCE` or "
                "`firsthop restore --accept-loss`"
            )


def _is_missing(index: Index, connection: Connection, note: str) -> bool:
    identity = index.read_identity(connection)
    try:
        checkpoint = log_format.verify_checkpoint(note, identity.keys[0].public)
    except Unverifiable:
        return False
    # A staging copy has the same key under another URL.
    is_own = checkpoint.origin == log_format.get_log_origin(identity.url)
    return is_own and not identity.recovery_pending and not _is_in_log(connection, checkpoint)


def _is_in_log(connection: Connection, checkpoint: Checkpoint) -> bool:
    return (
        checkpoint.size <= transparency_log.get_tree_size(connection)
        and transparency_log.compute_tree_root(connection, checkpoint.size) == checkpoint.root
    )


def _is_discarded(index: Index, connection: Connection, note: str) -> bool:
    return _read_generation(index, note) < get_generation(index, connection)


def _format_generation_line(index: Index, note: str, generation: int) -> str:
    checkpoint, encoded = log_format.parse_unverified_checkpoint(note), generation.to_bytes(_GENERATION_BYTES)
    secret = index.key_store.derive_secret("log generation")
    value = _KEY_ID + encoded + hmac.digest(secret, encoded + checkpoint.text.encode(), "sha256")
    return f"— {checkpoint.origin}/generation {base64.b64encode(value).decode()}\n"


def _read_generation(index: Index, note: str) -> int:
    """Return the generation in the last line of the well-formed `note`, or 0 if it is not authentic."""
    line = note[:-1].rpartition("\n")[2] + "\n"
    generation = int.from_bytes(base64.b64decode(line.rpartition(" ")[2])[len(_KEY_ID) :][:_GENERATION_BYTES])
    expected_line = _format_generation_line(index, note, generation)
    return generation if hmac.compare_digest(line.encode(), expected_line.encode()) else 0
