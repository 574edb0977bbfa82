"""Submits checkpoints to witnesses by C2SP tlog-witness. It runs as a job, off the write path."""

import asyncio
import base64
import logging
import re
from collections.abc import Iterable
from functools import cache

from firsthop.core import transparency_log as log_format
from firsthop.core.cosignatures import WITNESS_KEY_TYPES, VerifierKey, parse_verifier_key, verify_cosignature
from firsthop.core.errors import ConfigurationError, Problem, Reason, Unavailable, Unverifiable
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.merkle_proofs import build_consistency_proof
from firsthop.core.urls import normalize_index_url
from firsthop.index import transparency_log
from firsthop.index.checkpoint_signer import CheckpointSigner
from firsthop.index.context import Index
from firsthop.net.http import Fetcher
from firsthop.store import witness_store
from firsthop.store.database import Connection
from firsthop.store.witness_store import CosignedCheckpoint, Witnessing, WitnessState

log = logging.getLogger(__name__)

_MAX_RESPONSE_BYTES = 64 * 1024
_MAX_ATTEMPTS = 3
_MAX_STORED_CHECKPOINTS = 8
_STATUS_CAUSES = {
    403: "it does not accept the log's key; give its operator the `verifierKey` of `firsthop audit --json`",
    404: "it does not know the log; give its operator the `verifierKey` of `firsthop audit --json`",
}


def parse_witness_settings(settings: Iterable[str]) -> dict[str, VerifierKey]:
    """Map the URL of each URL=VKEY in `settings` to its key. Raise ConfigurationError if one is invalid."""
    keys = {}
    for setting in settings:
        url, separator, key = setting.strip().partition("=")
        if not separator or "+" in url.partition("://")[2].partition("/")[0]:
            raise ConfigurationError(f"--witness takes URL=VKEY, not {format_truncated_repr(setting)}")
        keys[normalize_index_url(url)] = parse_verifier_key(key, WITNESS_KEY_TYPES)
    return keys


def get_witness_states(connection: Connection, settings: Iterable[str]) -> dict[str, WitnessState]:
    """Return the state of each witness in `settings`, by URL."""
    states = witness_store.get_witnessing(connection).witnesses
    return {url: states.get(url, WitnessState()) for url in parse_witness_settings(settings)}


class WitnessSubmitter:
    """Collects cosignatures from the witnesses in the settings of `index`."""

    def __init__(self, index: Index, signer: CheckpointSigner) -> None:
        self._index, self._signer = index, signer
        self._keys = parse_witness_settings(index.settings.witnesses)
        self._fetcher = Fetcher(index.settings.network, index.limits)

    async def aclose(self) -> None:
        """Close the HTTP connections."""
        await self._fetcher.aclose()

    async def submit_checkpoint(self) -> None:
        """Submit the current checkpoint to each witness that has not cosigned it recently.

        A witness's failure is stored and logged. Raises Unavailable if the database is unavailable.
        """
        db = self._index.db
        stored = await db.run_read_transaction(witness_store.get_witnessing)
        note = (await db.run_read_transaction(self._signer.get_checkpoint)).decode()
        async with asyncio.TaskGroup() as group:
            for url in self._keys:
                if not self._is_recently_cosigned(stored, url, note):
                    group.create_task(self._submit_to_witness(url, note, stored.witnesses.get(url)))

    def _is_recently_cosigned(self, stored: Witnessing, url: str, note: str) -> bool:
        if not any(item.note == note and url in item.cosignatures for item in stored.checkpoints):
            return False
        age = self._index.clock() - (stored.witnesses[url].cosigned_at or 0)
        return 0 <= age < self._index.limits.witness_refresh

    async def _submit_to_witness(self, url: str, note: str, previous: WitnessState | None) -> None:
        previous, line = previous or WitnessState(), None
        size = log_format.parse_unverified_checkpoint(note).size
        try:
            line = await self._request_cosignature(url, note, min(previous.size, size), size)
            state = WitnessState(size, self._index.clock())
        except Problem as problem:
            # A fork stays reported through an outage, until the witness cosigns again.
            is_fork = problem.reason == Reason.FORK or previous.reports_fork
            state = WitnessState(previous.size, previous.cosigned_at, problem.detail, is_fork)
            level = logging.ERROR if is_fork else logging.WARNING
            log.log(level, "the witness %s did not cosign: %s", url, problem.detail)
        if state != previous:
            await self._index.db.run_write_transaction("jobs", self._save_result, url, state, note, line)

    async def _request_cosignature(self, url: str, note: str, old_size: int, size: int) -> str:
        """Return the witness's signature line. `old_size` is the size that it is assumed to have."""
        for _ in range(_MAX_ATTEMPTS):
            proof = await self._index.db.run_read_transaction(_build_proof_lines, old_size, size)
            response = await self._fetcher.request(
                f"{url}/add-checkpoint",
                method="POST",
                body=f"old {old_size}\n{proof}\n{note}".encode(),
                max_bytes=_MAX_RESPONSE_BYTES,
                trusted_origin=url,
            )
            body = response.body.decode(errors="replace")
            if response.status == 200:
                if cosignature := verify_cosignature(note + body, self._keys[url]):
                    return cosignature.line
                raise Unverifiable(f"its response has no cosignature by {self._keys[url].name}")
            if response.status == 422:
                raise _create_fork_error(f"its checkpoint of {old_size} entries is not a prefix of this log")
            if response.status != 409 or not re.fullmatch("[0-9]{1,18}\n?", body):
                cause = _STATUS_CAUSES.get(response.status, format_truncated_repr(body.strip()))
                raise Unavailable(f"status {response.status}: {cause}", reason=Reason.HTTP_STATUS)
            if int(body) == old_size:  # how tlog-witness v1.0.0 reports a different root
                raise _create_fork_error(f"it has a different root for {old_size} entries")
            old_size = int(body)
            if old_size > await self._index.db.run_read_transaction(transparency_log.get_tree_size):
                raise _create_fork_error(f"it has cosigned {old_size} entries, and this log has {size}")
            if old_size > size:
                break
        raise Unavailable("it has accepted a concurrent submission", reason=Reason.BUSY)

    def _save_result(
        self, connection: Connection, url: str, state: WitnessState, note: str, line: str | None
    ) -> None:
        stored = witness_store.get_witnessing(connection)
        stored.witnesses[url] = state
        if line:
            stored.checkpoints = _add_cosignature(stored.checkpoints, note, url, line)
        witness_store.save_witnessing(connection, stored)


def _create_fork_error(detail: str) -> Unverifiable:
    return Unverifiable(f"it reports a FORK of the log: {detail}", reason=Reason.FORK)


def _build_proof_lines(connection: Connection, old_size: int, size: int) -> str:
    @cache
    def read_tile(level: int, number: int) -> list[bytes]:
        return transparency_log.read_tile_hashes(connection, log_format.Tile(level, number))

    hashes = build_consistency_proof(read_tile, old_size, size)
    return "".join(base64.b64encode(item).decode() + "\n" for item in hashes)


def _add_cosignature(
    checkpoints: list[CosignedCheckpoint], note: str, url: str, line: str
) -> list[CosignedCheckpoint]:
    """Add `line` to the checkpoint `note`, and retain each older one that has a witness that it lacks.

    An auditor therefore finds a quorum also while some witnesses have yet to cosign `note`.
    """
    lines = next((item.cosignatures for item in checkpoints if item.note == note), {}) | {url: line}
    retained = [item for item in checkpoints if not item.cosignatures.keys() <= lines.keys()]
    return [CosignedCheckpoint(note, lines), *retained][:_MAX_STORED_CHECKPOINTS]
