"""Registry write transactions and group commit.

Every change to a binding goes through RegistryTransaction, which assigns a revision, signs it and logs
it.
"""

import asyncio
import hashlib
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from firsthop.core.errors import Reason, Unavailable
from firsthop.core.formatting import to_utc_datetime
from firsthop.core.keys import encode_base64url
from firsthop.core.receipts import compute_commitment
from firsthop.core.reports import EventRecord
from firsthop.core.subjects import Subject
from firsthop.core.targets import Authority, PublisherId, Target, sign_target_entry
from firsthop.index import transparency_log
from firsthop.index.context import Index
from firsthop.index.identity import Identity, require_recovery_complete
from firsthop.store import binding_store, event_store, subject_state_store
from firsthop.store.binding_store import OPERATOR, Binding
from firsthop.store.database import Connection
from firsthop.store.event_store import Event
from firsthop.store.subject_state_store import SubjectState

_encode_json = msgspec.json.Encoder().encode


def sign_target(target: Target, identity: Identity) -> tuple[Target, bytes]:
    """Return `target` updated for and signed by `identity`, and its encoded entry."""
    target = replace(target, revocation_url=f"{identity.url}/revocations/{target.id}", signatures=())
    if target.statement is None and target.authority.issuer != identity.url:
        authority: Authority = replace(target.authority, issuer=identity.url)
        target = replace(target, authority=authority, publisher=PublisherId(identity.url, "operator"))
    return sign_target_entry(target, identity.keys, identity.host)


class Fingerprinter:
    """Computes keyed hashes of values that must be matched later but not stored in clear text."""

    def __init__(self, index: Index) -> None:
        self._key = index.key_store.derive_secret("registry fingerprints")

    def __call__(self, *parts: str) -> bytes:
        return hashlib.blake2b("\n".join(parts).encode(), key=self._key, digest_size=16).digest()

    def hash_subject(self, subject: Subject) -> bytes:
        """Return the fingerprint of `subject`."""
        return self(subject.type, subject.name)

    def get_subject_state(self, connection: Connection, subject: Subject) -> SubjectState:
        """Return the suspension and erasure state stored under the fingerprint of `subject`."""
        fingerprint = self.hash_subject(subject)
        return (
            subject_state_store.get_subject_states(connection, [fingerprint]).get(fingerprint)
            or SubjectState()
        )


class RegistryTransaction:
    """One write transaction, with a fixed time and identity. Create it with `open`."""

    def __init__(self, index: Index, connection: Connection) -> None:
        self.connection, self.limits, self.now = connection, index.limits, index.clock()
        self.identity = index.read_identity(connection)
        require_recovery_complete(self.identity)
        self.is_private = bool(index.settings.resolve_token)
        self.fingerprinter = Fingerprinter(index)
        self.statement_digest: str | None = None
        """The digest of the statement being applied."""
        self._operational_errors = index.db.operational_errors
        self._events: list[Event] = []
        self._first_leaf_index = transparency_log.get_tree_size(connection)
        # Revisions are at least the time in microseconds, so they also increase across a restore.
        self._revision = max(
            binding_store.get_last_revision(connection), self.identity.feed_start, int(self.now * 1_000_000)
        )

    @classmethod
    @contextmanager
    def open(cls, index: Index, *, is_urgent: bool = False) -> Iterator[RegistryTransaction]:
        """Lock the registry of `index`; on exit, append the events to the log and commit.

        `is_urgent` is as for `Database.write`. Raises Unavailable if the database is unreachable or a
        recovery is pending.
        """
        with index.db.write(is_urgent=is_urgent) as connection:
            transaction = cls(index, connection)
            yield transaction
            if transaction._events:
                event_store.insert_events(connection, transaction._events)
                transparency_log.append_entries(
                    connection,
                    [compute_commitment(event.salt, event.record) for event in transaction._events],
                )

    @contextmanager
    def open_savepoint(self) -> Iterator[None]:
        """Roll back the writes and events of the enclosed block if it raises."""
        event_count = len(self._events)
        self.statement_digest = None
        self.connection.execute("SAVEPOINT step")
        try:
            yield
        except self._operational_errors:
            raise  # the whole transaction fails, and the database may have rolled it back already
        except Exception:
            self.connection.execute("ROLLBACK TO step")
            del self._events[event_count:]
            raise
        self.connection.execute("RELEASE step")

    @property
    def next_leaf_index(self) -> int:
        """The leaf index of the next event."""
        return self._first_leaf_index + len(self._events)

    def get_events_between(self, first: int, end: int) -> list[Event]:
        """Return the events with leaf indexes in [`first`, `end`), including uncommitted ones."""
        start = self._first_leaf_index
        stored = event_store.list_range(self.connection, first, end) if first < start else []
        return stored + self._events[max(first - start, 0) : max(end - start, 0)]

    def generate_binding_id(self) -> str:
        """Return a new id: a timestamp for index locality, followed by 72 random bits."""
        self._revision += 1
        return f"{self._revision:014x}{os.urandom(9).hex()}"

    def get_subject_state(self, subject: Subject) -> SubjectState:
        """Return the suspension and erasure state of `subject`."""
        return self.fingerprinter.get_subject_state(self.connection, subject)

    def update_subject_state(self, subject: Subject, **changes: Any) -> None:
        """Replace the fields `changes` in the stored state of `subject`."""
        subject_state_store.save_subject_state(
            self.connection,
            self.fingerprinter.hash_subject(subject),
            replace(self.get_subject_state(subject), **changes),
        )

    def save_binding(self, binding: Binding, event: str | None, note: str | None = None) -> Binding:
        """Save one binding as `save_bindings` does, and return it."""
        return self.save_bindings([(binding, event)], note)[0]

    def save_bindings(
        self, changes: Sequence[tuple[Binding, str | None]], note: str | None = None
    ) -> list[Binding]:
        """Give each binding in `changes` a new revision, sign and store it, and return the results.

        An event with `note` is logged for each pair whose event name is not None.
        """
        saved = []
        for binding, event in changes:
            self._revision += 1
            target, entry = sign_target(replace(binding.target, revision=self._revision), self.identity)
            saved.append((replace(binding, target=target), entry))
            if event:
                self.log_event(
                    event,
                    binding.subject,
                    binding.owner,
                    binding.publisher,
                    binding=target.id,
                    status=target.status,
                    revision=target.revision,
                    target_type=target.target_type,
                    target_url=target.target_url,
                    successor=target.successor,
                    note=note,
                )
        binding_store.save_bindings(self.connection, saved, self.identity.epoch)
        return [binding for binding, _ in saved]

    def resign_bindings(self, bindings: Sequence[Binding]) -> None:
        """Store `bindings` signed by the current keys, with no new revision or event."""
        rows = [(binding, sign_target(binding.target, self.identity)[1]) for binding in bindings]
        binding_store.save_bindings(self.connection, rows, self.identity.epoch)

    def log_event(
        self,
        event: str,
        subject: Subject | None,
        owner: str = OPERATOR,
        publisher: str = OPERATOR,
        **fields: Any,
    ) -> None:
        """Queue `event` for the log. `fields` are additional EventRecord fields."""
        record = EventRecord(
            event=event,
            time=to_utc_datetime(self.now),
            subject=subject.name if subject else None,
            subject_type=subject.type if subject else None,
            owner=owner or None,
            publisher=publisher or None,
            statement_digest=self.statement_digest,
            **fields,
        )
        name, salt = str(subject or ""), encode_base64url(os.urandom(16))
        self._events.append(
            Event(self.next_leaf_index, name, owner, publisher, salt, _encode_json(record).decode())
        )

    def erase_events(self, subject: Subject) -> None:
        """Delete the stored and queued events of `subject`. Their salted commitments remain in the log."""
        event_store.delete_by_subject(self.connection, str(subject))
        for event_index, event in enumerate(self._events):
            if event.subject == str(subject):
                record = _encode_json(EventRecord(event="erased", time=to_utc_datetime(self.now))).decode()
                self._events[event_index] = Event(
                    event.leaf_index, "", OPERATOR, OPERATOR, event.salt, record
                )


type _QueuedOperation = tuple[Callable[[RegistryTransaction], Any], asyncio.Future[Any]]
_MAX_BATCH_SIZE, _MAX_QUEUE_SIZE = 64, 10_000
_MAX_IDLE_ITERATIONS = 4  # event loop iterations that a request needs from the socket to the queue


class BatchWriter:
    """Group commit: operations queued during one transaction share the next one and its fsync."""

    def __init__(self, index: Index) -> None:
        self._queues = {is_urgent: _CommitQueue(index, is_urgent) for is_urgent in (False, True)}

    async def run_operation[T](
        self, operation: Callable[[RegistryTransaction], T], *, is_urgent: bool = False
    ) -> T:
        """Run `operation` in a savepoint and return its result once it is committed.

        `is_urgent` selects a separate queue, for withdrawals. `operation` is called again if its
        transaction must be repeated. An exception from it is propagated after a rollback. Raises
        Unavailable if the queue is full.
        """
        return await self._queues[is_urgent].run_operation(operation)

    async def aclose(self) -> None:
        """Wait until all queued operations have finished."""
        for queue in self._queues.values():
            await queue.aclose()


class _CommitQueue:
    def __init__(self, index: Index, is_urgent: bool) -> None:
        self._index, self._is_urgent = index, is_urgent
        self._queue: list[_QueuedOperation] = []
        self._task: asyncio.Task[None] | None = None
        # Long catalogue operations can occupy every thread of the default executor.
        self._executor = ThreadPoolExecutor(1)

    async def run_operation[T](self, operation: Callable[[RegistryTransaction], T]) -> T:
        if len(self._queue) >= _MAX_QUEUE_SIZE:
            raise Unavailable("too many writes are waiting", reason=Reason.BUSY, retryAfter=1)
        loop = asyncio.get_running_loop()
        future: asyncio.Future[T] = loop.create_future()
        self._queue.append((operation, future))
        if self._task is None or self._task.done():
            self._task = loop.create_task(self._drain_queue())
        return await future

    async def aclose(self) -> None:
        if self._task:
            await self._task

    async def _drain_queue(self) -> None:
        while self._queue:
            await self._wait_for_batch()
            batch, self._queue = self._queue[:_MAX_BATCH_SIZE], self._queue[_MAX_BATCH_SIZE:]
            try:
                results = await asyncio.get_running_loop().run_in_executor(
                    self._executor, self._commit_with_retries, [operation for operation, _ in batch]
                )
            except Exception as error:  # noqa: BLE001 - propagated to every caller
                # Fail the whole queue; otherwise each batch would wait for the same database timeout.
                batch, self._queue = batch + self._queue, []
                results = [error] * len(batch)
            for (_, future), result in zip(batch, results, strict=True):
                if not future.done():
                    (future.set_exception if isinstance(result, Exception) else future.set_result)(result)

    async def _wait_for_batch(self) -> None:
        """Yield to the event loop until operations stop arriving, so that a single write needs no timer."""
        idle_iterations = 0
        while (
            idle_iterations < _MAX_IDLE_ITERATIONS and (previous_size := len(self._queue)) < _MAX_BATCH_SIZE
        ):
            await asyncio.sleep(0)
            idle_iterations = 0 if len(self._queue) > previous_size else idle_iterations + 1

    def _commit_with_retries(self, batch: list[Callable[[RegistryTransaction], Any]]) -> list[Any]:
        database = self._index.db
        commit = partial(database.retry_if_preempted, partial(self._commit_batch, batch))
        return database.retry_with_disk_reserve(commit) if self._is_urgent else commit()

    def _commit_batch(self, batch: list[Callable[[RegistryTransaction], Any]]) -> list[Any]:
        results = []
        with RegistryTransaction.open(self._index, is_urgent=self._is_urgent) as transaction:
            for operation in batch:
                try:
                    with transaction.open_savepoint():
                        result = operation(transaction)
                except self._index.db.operational_errors:
                    raise
                except Exception as error:  # noqa: BLE001 - propagated only to this operation's caller
                    result = error
                results.append(result)
        return results
