"""Reads from a PostgreSQL streaming standby that are as current as reads from the primary.

Each read first takes the primary's WAL position, and waits until the standby has replayed it. A merely
bounded lag is not safe: a client could take its feed position from one node, cache an older answer from
another, and never be told of the revocation between the two.
"""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from typing import Concatenate, NamedTuple

from psycopg import ProgrammingError
from psycopg.conninfo import conninfo_to_dict

from firsthop.core.errors import ConfigurationError, Reason, Unavailable
from firsthop.store.binding_store import LAST_REVISION_KEY
from firsthop.store.database import Connection, Database, Lookup, Row
from firsthop.store.postgres import PostgresDatabase

MAX_LAG_SECONDS = 1
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.001, 0.02

# PostgreSQL flushes whole WAL pages of an open transaction, so a position at a page boundary may be inside a
# record, which the standby cannot replay. Committing an empty message flushes the rest of that record.
_PRIMARY_POSITION = """(SELECT CASE
WHEN mod(position, current_setting('wal_block_size')::int) <> 0 THEN position
WHEN set_config('synchronous_commit', 'local', true) || pg_logical_emit_message(true, 'firsthop', '') > ''
THEN position END FROM (SELECT pg_current_wal_flush_lsn() - '0/0' AS position OFFSET 0) AS flushed)"""
_STATE_QUERY = f"""SELECT name, pg_is_in_recovery(),
(CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() - '0/0' ELSE {_PRIMARY_POSITION} END)::bigint,
(SELECT coalesce(max(revision), 0) FROM bindings), value, date_part('epoch', pg_postmaster_start_time()),
date_part('epoch', CASE WHEN pg_is_in_recovery() THEN pg_last_xact_replay_timestamp() ELSE now() END)
FROM meta WHERE name = ?"""


class _ServerState(NamedTuple):
    is_standby: bool
    wal_position: int
    last_revision: int
    identity: bytes
    started_at: float
    primary_time: float | None
    """By the primary's clock: the present on the primary, and the last replayed commit on a standby."""


class _ReplicaLagError(Unavailable):
    """The standby responds, but is `lag_seconds` behind the primary."""

    lag_seconds = math.inf


def validate_replica_url(url: str) -> None:
    """Raise ConfigurationError unless `url` is a postgresql:// URL of one host."""
    try:
        options = conninfo_to_dict(url) if url.startswith(("postgresql://", "postgres://")) else None
    except ProgrammingError:
        options = None  # The driver's message would include the password.
    if options is None:
        raise ConfigurationError("--replica-database is not a URL like postgresql://user@host/name")
    # The replay position of one host says nothing about a connection to another.
    if any("," in str(options.get(name, "")) for name in ("host", "hostaddr")):
        raise ConfigurationError("--replica-database must name one host; run a node for each standby")


class ReplicaDatabase(PostgresDatabase):
    """The standby of `primary` at `url`.

    Lookups and `run_read_transaction` see every write that was acknowledged before they were called, or
    raise Unavailable. The blocking `read` has no such guarantee.
    """

    def __init__(self, url: str, primary: Database) -> None:
        super().__init__(url, primary.limits, "firsthop replica", accept_standby=True)
        self._query_primary = primary.create_lookup(_STATE_QUERY)
        self._query_standby = super().create_lookup(_STATE_QUERY)
        self._overdue_position = 0
        self.primary_revision = 0
        """The primary's last revision at the latest check. A standby can show a commit before the primary."""

    def create_lookup(self, sql: str) -> Lookup:
        query_rows = super().create_lookup(sql)

        async def query_current_rows(key: str, /) -> Sequence[Row]:
            await self.wait_until_current()
            return await query_rows(key)

        return query_current_rows

    async def run_read_transaction[**P, T](
        self, function: Callable[Concatenate[Connection, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        await self.wait_until_current()
        return await super().run_read_transaction(function, *args, **kwargs)

    async def wait_until_current(self) -> float:
        """Wait until the standby has the primary's present state, and return its lag in seconds.

        Raises Unavailable if either server fails, or the lag exceeds MAX_LAG_SECONDS.
        """
        primary = await self._fetch_primary_state()
        sampled_at = time.monotonic()
        while True:
            lag_seconds = time.monotonic() - sampled_at
            standby = await _fetch_state(self._query_standby, "the standby")
            if not standby.is_standby and standby.started_at != primary.started_at:
                raise _create_error("--replica-database is neither a standby nor the primary")
            has_replayed = standby.wal_position >= primary.wal_position
            # WAL positions are meaningless for a standby of another cluster or of a former primary.
            if (
                has_replayed
                and standby.last_revision >= primary.last_revision
                and standby.identity == primary.identity
            ):
                self._overdue_position = 0
                return lag_seconds
            # After one timeout, fail at once until the standby has replayed that position.
            if lag_seconds >= MAX_LAG_SECONDS or standby.wal_position < self._overdue_position:
                self._overdue_position = self._overdue_position or primary.wal_position
                raise _create_lag_error(primary, standby)
            self._overdue_position = 0
            await asyncio.sleep(min(max(lag_seconds / 2, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS))
            if has_replayed:  # A later write may have changed the identity, or erased the last revision.
                primary = await self._fetch_primary_state()

    async def measure_lag(self) -> float:
        """Return the standby's lag in seconds, or infinity if it cannot be determined."""
        try:
            return await self.wait_until_current()
        except Unavailable as error:
            return error.lag_seconds if isinstance(error, _ReplicaLagError) else math.inf

    async def _fetch_primary_state(self) -> _ServerState:
        state = await _fetch_state(self._query_primary, "the primary")
        self.primary_revision = state.last_revision
        return state


async def _fetch_state(query_rows: Lookup, server_name: str) -> _ServerState:
    try:
        rows = await query_rows(LAST_REVISION_KEY)
    except Unavailable as error:
        raise _create_error(f"{server_name} failed: {error.detail}") from error
    if not rows:
        raise _create_error(f"{server_name} contains no index")
    return _ServerState._make(rows[0][1:])


def _create_error(cause: str) -> Unavailable:
    return Unavailable(f"this replica cannot show that it is current: {cause}", reason=Reason.DATABASE)


def _create_lag_error(primary: _ServerState, standby: _ServerState) -> _ReplicaLagError:
    error = _ReplicaLagError(
        f"this replica's standby is over {MAX_LAG_SECONDS} s behind the primary, or follows another server",
        reason=Reason.DATABASE,
    )
    if primary.primary_time and standby.primary_time:
        error.lag_seconds = max(primary.primary_time - standby.primary_time, MAX_LAG_SECONDS)
    return error
