"""Verifies that an index's transparency log is append-only and includes the publisher's receipts."""

import asyncio
import hashlib
from collections.abc import Iterable, Sequence
from math import inf
from pathlib import Path
from typing import Self

import msgspec

from firsthop.client.checkpoints import AUDITOR_FILE, CheckpointStore
from firsthop.client.pins import PinStore, get_or_pin_key
from firsthop.client.receipts import ReceiptStore, archive_audit_state, get_audit_directory
from firsthop.client.sync import SyncClient, create_sync_method
from firsthop.client.witnessing import fetch_cosigned_notes, fetch_witness_notes, select_witnessed_checkpoint
from firsthop.core import transparency_log
from firsthop.core.checkpoint_header import CHECKPOINT_HEADER, encode_checkpoints
from firsthop.core.errors import NotFound, Reason, Unavailable, Unverifiable
from firsthop.core.keys import PublicKey
from firsthop.core.limits import DEFAULT_LIMITS, HOUR, Limits
from firsthop.core.merkle_proofs import build_inclusion_proof
from firsthop.core.receipts import Receipt
from firsthop.core.tlog_proof import format_tlog_proof
from firsthop.core.transparency_log import Checkpoint, Tile, VerifiedTree
from firsthop.core.urls import normalize_index_url
from firsthop.core.witness_policy import WitnessPolicy
from firsthop.files import write_atomically
from firsthop.net.http import Fetcher
from firsthop.net.policy import NetworkPolicy

_MAX_RESPONSE_BYTES = 64 * 1024
_MAX_CONCURRENCY = 8


class AuditResult(msgspec.Struct, frozen=True, rename="camel"):
    """The result of a successful audit."""

    index: str
    size: int
    previous_size: int | None
    """Size of the saved checkpoint that the log was proved to extend; None on the first audit."""
    receipts: int
    """Number of receipts proved to be in the log."""
    checkpoint: str
    """The signed note, to compare with other auditors'."""
    verifier_key: str
    witnessed_size: int | None = None
    """Size of the newest checkpoint that meets the policy's quorum; None without a quorum to check."""
    witnesses: dict[str, int] = {}
    """The Unix time of each cosignature on that checkpoint, by the witness's name in the policy."""


class AsyncAuditor:
    """Audits the transparency log of one index.

    Args:
        index: The index's base URL.
        index_key: The index's public key in base64, used instead of the stored pin.
        network: DNS, TLS and private-address settings.
        home: The client state directory, used instead of FIRSTHOP_HOME.
        limits: Size limits and timeouts.

    Raises:
        MalformedRequest: `index` or `index_key` is invalid.
    """

    def __init__(
        self,
        index: str,
        *,
        index_key: str | None = None,
        network: NetworkPolicy | None = None,
        home: Path | None = None,
        limits: Limits = DEFAULT_LIMITS,
    ) -> None:
        self._url, self._home = normalize_index_url(index), home
        self._key = PublicKey.parse(index_key) if index_key else None
        self._fetcher = Fetcher(network or NetworkPolicy(), limits)
        self._directory = get_audit_directory(home, self._url)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        """Close the HTTP connections."""
        await self._fetcher.aclose()

    async def audit(
        self,
        receipts: Iterable[Receipt] = (),
        checkpoints: Iterable[str] = (),
        *,
        policy: WitnessPolicy | None = None,
        max_age: float = HOUR,
    ) -> AuditResult:
        """Verify the saved checkpoint and receipts against the current log, and save the new checkpoint.

        Args:
            receipts: Receipts to verify in addition to the saved ones.
            checkpoints: Signed checkpoints from other auditors, which the log must also extend.
            policy: The witnesses that must have cosigned a checkpoint that the log extends.
            max_age: The maximum age in seconds of a cosignature that counts toward the quorum.

        Raises:
            Unverifiable: The log forked (reason "fork"), omits a receipt ("not-included"), lacks
                the policy's quorum ("no-quorum"), or a checkpoint or tile failed verification.
            NotFound: The index serves no log.
            Unavailable: The checkpoint or a tile could not be fetched.
        """
        key = await get_or_pin_key(self._fetcher, PinStore(self._home), self._url, self._key)
        # Read local state first, so that all of it predates the fetched checkpoint.
        expected_receipts = list(
            dict.fromkeys([*ReceiptStore(self._home).list_receipts(self._url), *receipts])
        )
        previous_checkpoints = {note: transparency_log.verify_checkpoint(note, key) for note in checkpoints}
        presented_notes = [
            *CheckpointStore(self._home, self._url).list_notes(),
            *sorted(previous_checkpoints, key=lambda note: -previous_checkpoints[note].size),
        ]
        headers = {CHECKPOINT_HEADER: encode_checkpoints(presented_notes)}
        if saved_note := self._read_saved_note():
            # Not verified again, because its signing key may have been rotated since.
            previous_checkpoints[saved_note] = transparency_log.parse_unverified_checkpoint(saved_note)
        witnessed = None
        if policy and policy.requires_witnesses:
            notes = await fetch_cosigned_notes(self._fetcher, self._url)
            witnessed = select_witnessed_checkpoint(notes, key, policy, max_age)
            # A witness's latest checkpoint exposes a fork that began after the cosigned one.
            notes = await fetch_witness_notes(self._fetcher, policy, witnessed.checkpoint.origin, key)
            for cosigned_note in (witnessed.note, *notes):
                previous_checkpoints[cosigned_note] = transparency_log.verify_checkpoint(cosigned_note, key)
        note = (await self._fetch_log_file("checkpoint", headers)).decode(errors="surrogateescape")
        current = transparency_log.verify_checkpoint(note, key)
        if policy and policy.logs:
            policy.verify_log_signature(note)
        last_leaf_indexes = [checkpoint.size - 1 for checkpoint in previous_checkpoints.values()]
        tree = await self._fetch_verified_tree(
            current, [*last_leaf_indexes, *(receipt.position for receipt in expected_receipts)]
        )
        for previous_note, previous in previous_checkpoints.items():
            if previous.size > current.size or tree.compute_root_at(previous.size) != previous.root:
                raise self._record_fork(
                    previous_note,
                    previous,
                    note,
                    current,
                    transparency_log.format_verifier_key(current.origin, key),
                )
        if note != saved_note:
            with write_atomically(self._directory / AUDITOR_FILE) as file:
                file.write(note.encode())
        _require_included(expected_receipts, tree, current.size)
        previous_size = previous_checkpoints[saved_note].size if saved_note else None
        return AuditResult(
            self._url,
            current.size,
            previous_size,
            len(expected_receipts),
            note,
            transparency_log.format_verifier_key(current.origin, key),
            witnessed.checkpoint.size if witnessed else None,
            witnessed.timestamps if witnessed else {},
        )

    async def export_proofs(
        self, receipts: Iterable[Receipt] | None = None, *, policy: WitnessPolicy | None = None
    ) -> dict[int, str]:
        """Return a C2SP tlog-proof for each receipt, by its position in the log.

        Args:
            receipts: The receipts to prove. The default is all saved ones.
            policy: If it has a quorum, the proofs use the newest checkpoint that meets it. Otherwise they
                use the current checkpoint, with any cosignatures that it has.

        Raises:
            Unavailable: A receipt is newer than the cosigned checkpoint (reason "not-witnessed").
            Problem: As `audit` does.
        """
        receipts = ReceiptStore(self._home).list_receipts(self._url) if receipts is None else list(receipts)
        note = (await self.audit(receipts, policy=policy, max_age=inf)).checkpoint
        if policy and policy.requires_witnesses:
            key = await get_or_pin_key(self._fetcher, PinStore(self._home), self._url, self._key)
            notes = await fetch_cosigned_notes(self._fetcher, self._url)
            note = select_witnessed_checkpoint(notes, key, policy, inf).note
        checkpoint = transparency_log.parse_unverified_checkpoint(note)
        positions = [receipt.position for receipt in receipts]
        if max(positions, default=-1) >= checkpoint.size:
            raise Unavailable(
                f"the witnesses have not yet cosigned position {max(positions)}; try again later",
                reason=Reason.NOT_WITNESSED,
            )
        tree = await self._fetch_verified_tree(checkpoint, positions)
        _require_included(receipts, tree, checkpoint.size)
        return {
            receipt.position: format_tlog_proof(
                receipt, build_inclusion_proof(tree.get_tile_hashes, receipt.position, checkpoint.size), note
            )
            for receipt in receipts
        }

    async def start_over(self) -> Path | None:
        """Archive the saved checkpoints and receipts, so that audits no longer report a known fork.

        Returns:
            The archive's directory, or None if nothing was saved.

        Raises:
            OSError: The directory could not be renamed.
        """
        return archive_audit_state(self._home, self._url)

    def _read_saved_note(self) -> str | None:
        path = self._directory / AUDITOR_FILE
        return path.read_bytes().decode(errors="surrogateescape") if path.exists() else None

    async def _fetch_log_file(self, path: str, headers: dict[str, str] | None = None) -> bytes:
        url = f"{self._url}/log/{path}"
        response = await self._fetcher.request(
            url, headers=headers, max_bytes=_MAX_RESPONSE_BYTES, trusted_origin=self._url
        )
        if response.status == 404 and path == "checkpoint":
            raise NotFound(f"{self._url} serves no log")
        if response.status != 200:
            raise Unavailable(f"{url} answered with status {response.status}", reason=Reason.STATUS)
        return response.body

    async def _fetch_verified_tree(self, checkpoint: Checkpoint, positions: Iterable[int]) -> VerifiedTree:
        valid_positions = (position for position in positions if 0 <= position < checkpoint.size)
        pending_tiles = transparency_log.list_proof_tiles(checkpoint.size, valid_positions)
        tile_data: dict[Tile, bytes] = {}

        async def fetch_pending_tiles() -> None:
            try:
                while pending_tiles:
                    tile = pending_tiles.pop()
                    tile_data[tile] = await self._fetch_log_file(tile.format_path())
            finally:
                pending_tiles.clear()

        await asyncio.gather(*(fetch_pending_tiles() for _ in range(_MAX_CONCURRENCY)))
        return VerifiedTree(checkpoint.size, checkpoint.root, tile_data)

    def _record_fork(
        self, previous_note: str, previous: Checkpoint, note: str, current: Checkpoint, key: str
    ) -> Unverifiable:
        evidence = {"index": self._url, "verifierKey": key, "earlier": previous_note, "later": note}
        # Named after the previous checkpoint and never overwritten, to retain the first evidence.
        path = self._directory / f"fork-{hashlib.sha256(previous.text.encode()).hexdigest()[:12]}.json"
        if not path.exists():
            with write_atomically(path) as file:
                file.write(msgspec.json.format(msgspec.json.encode(evidence)) + b"\n")
        conflict = (
            f"now has only {current.size}"
            if current.size < previous.size
            else "its log now starts with different entries"
        )
        return Unverifiable(
            f"the log has forked: {self._url} signed a checkpoint of {previous.size} entries, "
            f"and {conflict}. Both checkpoints are kept in {path}",
            reason=Reason.FORK,
            evidence=str(path),
            checkpoints=[previous_note, note],
        )


def _require_included(receipts: Sequence[Receipt], tree: VerifiedTree, size: int) -> None:
    missing_positions = [
        receipt.position
        for receipt in receipts
        if not (0 <= receipt.position < size and tree.contains_entry(receipt.position, receipt.leaf))
    ]
    if missing_positions:
        raise Unverifiable(
            f"the log lacks {len(missing_positions)} of {len(receipts)} receipts, "
            f"the first at position {missing_positions[0]}",
            reason=Reason.NOT_INCLUDED,
            positions=missing_positions[:100],
        )


class Auditor(SyncClient[AsyncAuditor]):
    """Synchronous `AsyncAuditor`, with the same arguments and methods."""

    def __init__(
        self,
        index: str,
        *,
        index_key: str | None = None,
        network: NetworkPolicy | None = None,
        home: Path | None = None,
        limits: Limits = DEFAULT_LIMITS,
    ) -> None:
        super().__init__(AsyncAuditor(index, index_key=index_key, network=network, home=home, limits=limits))

    audit = create_sync_method(AsyncAuditor.audit)
    export_proofs = create_sync_method(AsyncAuditor.export_proofs)
    start_over = create_sync_method(AsyncAuditor.start_over)
