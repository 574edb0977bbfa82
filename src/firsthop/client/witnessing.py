"""Fetches the cosigned checkpoints of an index, and the latest checkpoint that each witness has seen."""

import asyncio
import hashlib
import time
from pathlib import Path
from typing import NamedTuple

import msgspec

from firsthop.core import transparency_log
from firsthop.core.errors import Problem, Reason, Unavailable, Unverifiable
from firsthop.core.keys import PublicKey
from firsthop.core.limits import MB
from firsthop.core.witness_policy import WitnessPolicy
from firsthop.files import open_utf8_file
from firsthop.net.http import Fetcher


class WitnessedCheckpoint(NamedTuple):
    """A checkpoint that meets a quorum, and the Unix time of each cosignature by witness name."""

    note: str
    checkpoint: transparency_log.Checkpoint
    timestamps: dict[str, int]


async def fetch_cosigned_notes(fetcher: Fetcher, index_url: str) -> list[str]:
    """Return the index's unverified cosigned checkpoints, newest first.

    Raises Unavailable if they cannot be fetched, and Unverifiable if the response is malformed.
    """
    url = f"{index_url}/log/cosigned"
    response = await fetcher.request(url, max_bytes=MB, trusted_origin=index_url)
    if response.status == 404:
        return []
    if response.status != 200:
        raise Unavailable(f"{url} answered with status {response.status}", reason=Reason.STATUS)
    try:
        return msgspec.json.decode(response.body, type=transparency_log.CosignedNotes).checkpoints
    except ValueError as error:
        raise Unverifiable(f"{url} lists no checkpoints: {error}", reason=Reason.BAD_CHECKPOINT) from None


def select_witnessed_checkpoint(
    notes: list[str], key: PublicKey, policy: WitnessPolicy, max_age: float
) -> WitnessedCheckpoint:
    """Return the first of `notes` that `key` signed and that meets `policy` within `max_age` seconds.

    Raises Unverifiable, with the cause for the newest note, if there is none.
    """
    errors = []
    for note in notes:
        try:
            checkpoint = transparency_log.verify_checkpoint(note, key)
            return WitnessedCheckpoint(note, checkpoint, policy.verify_quorum(note, time.time(), max_age))
        except Unverifiable as error:
            errors.append(error)
    raise (
        errors[0] if errors else Unverifiable("the index has no cosigned checkpoint", reason=Reason.NO_QUORUM)
    )


async def fetch_witness_notes(
    fetcher: Fetcher, policy: WitnessPolicy, origin: str, key: PublicKey
) -> list[str]:
    """Return the latest checkpoint of `origin` from each witness of `policy` that serves one signed by `key`.

    Serving it is optional for a witness, so a failure is not an error.
    """

    async def fetch_note(prefix: str) -> str | None:
        url = f"{prefix.rstrip('/')}/{hashlib.sha256(origin.encode()).hexdigest()}/checkpoint"
        try:
            response = await fetcher.request(url, max_bytes=MB, trusted_origin=prefix)
            note = response.body.decode(errors="surrogateescape")
            return note if transparency_log.verify_checkpoint(note, key).origin == origin else None
        except Problem:
            return None

    notes = await asyncio.gather(*(fetch_note(item.url) for item in policy.witnesses.values() if item.url))
    return [note for note in notes if note]


def read_policy(path: Path) -> WitnessPolicy:
    """Parse the tlog-policy file at `path`. Raise ConfigurationError if it is invalid."""
    with open_utf8_file(path) as file:
        return WitnessPolicy.parse(file.read())
