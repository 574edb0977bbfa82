"""A SQLite connection in a child process, for commands that write while a server is running.

No other process can break SQLite's write lock, so a command that is stopped (Ctrl-Z, SIGSTOP, a debugger)
in a transaction would block revocations. The child runs in its own session and is not stopped with the
command. It rolls back a transaction that is idle while an urgent writer waits.
"""

import os
import sqlite3
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import batched, count
from pathlib import Path
from typing import IO, Any

import msgspec

from firsthop.store.database import PREEMPTION_SECONDS, Row
from firsthop.store.sqlite_priority import is_urgent_writer_waiting

_BATCH_ROW_COUNT = 1000
_LENGTH_BYTES = 8
_WATCHDOG_INTERVAL_SECONDS = 0.02
_decode_request = msgspec.msgpack.Decoder(tuple[str, list[Any]]).decode


class PreemptedError(sqlite3.OperationalError):
    """The transaction was idle for too long, and was rolled back."""


class _Response(msgspec.Struct):
    rowcount: int = -1
    rows: list[Row] = []
    cursor_id: int | None = None
    """Set if the cursor has more rows."""
    error: tuple[str, str, int] | None = None
    """The class name, message and SQLite error code."""


_decode_response = msgspec.msgpack.Decoder(_Response).decode


class ProxyConnection:
    """The part of `sqlite3.Connection` that the store uses, for the file at `path`. Raises its errors."""

    def __init__(self, path: Path) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )

    def execute(self, sql: str, parameters: Sequence[Any] = ()) -> ProxyCursor:
        """Execute one statement."""
        return ProxyCursor(self, self.call_method("execute", sql, parameters))

    def executemany(self, sql: str, rows: Iterable[Sequence[Any]]) -> None:
        """Execute one statement for each parameter sequence in `rows`."""
        for batch in batched(rows, _BATCH_ROW_COUNT, strict=False):
            self.call_method("execute_many", sql, batch)

    def call_method(self, name: str, *arguments: object) -> _Response:
        """Call the method `name` of the child's `_Session`."""
        assert self._process.stdin and self._process.stdout
        if self._process.stdin.closed:
            raise sqlite3.OperationalError("the connection is closed")
        try:
            _send_message(self._process.stdin, (name, arguments))
            response = _decode_response(_receive_message(self._process.stdout))
        except BrokenPipeError, EOFError:
            raise sqlite3.OperationalError("the SQLite writer process has exited") from None
        except BaseException:
            self.close()  # after an interrupt, the next response would belong to this request
            raise
        if response.error:
            class_name, message, code = response.error
            error = getattr(sqlite3, class_name, PreemptedError)(message)
            error.sqlite_errorcode = code
            raise error
        return response

    def close(self) -> None:
        """End the child process, which rolls back any open transaction."""
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            with suppress(BrokenPipeError):
                pipe.close()
        self._process.wait()


class ProxyCursor:
    """The result of one statement on `connection`, starting with `response`."""

    def __init__(self, connection: ProxyConnection, response: _Response) -> None:
        self.rowcount = response.rowcount
        self._rows = self._iterate_rows(connection, response)

    def __iter__(self) -> Iterator[Row]:
        return self._rows

    def fetchone(self) -> Row | None:
        """Return the next row, or None at the end."""
        return next(self._rows, None)

    def fetchall(self) -> list[Row]:
        """Return the remaining rows."""
        return list(self._rows)

    @staticmethod
    def _iterate_rows(connection: ProxyConnection, response: _Response) -> Iterator[Row]:
        yield from response.rows
        while response.cursor_id is not None:
            response = connection.call_method("fetch_rows", response.cursor_id)
            yield from response.rows


class _Session:
    """The child's side of a ProxyConnection."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
        self._cursors: dict[int, sqlite3.Cursor] = {}
        self._cursor_ids = count()
        self._lock = threading.Lock()
        self._idle_since, self._was_preempted = time.monotonic(), False
        self._idle_timeout_seconds: float | None = None

    def serve_requests(self) -> None:
        threading.Thread(target=self._run_watchdog, daemon=True).start()
        with suppress(EOFError, BrokenPipeError):
            while True:
                response = self._handle_request(*_decode_request(_receive_message(sys.stdin.buffer)))
                _send_message(sys.stdout.buffer, response)
        with self._lock:
            self._connection.close()
            os._exit(0)  # a normal exit would flush the broken pipe again

    def execute(self, sql: str, parameters: list[Any]) -> _Response:
        cursor_id = next(self._cursor_ids)
        self._cursors[cursor_id] = self._connection.execute(sql, parameters)
        return self.fetch_rows(cursor_id)

    def execute_many(self, sql: str, rows: list[list[Any]]) -> _Response:
        return _Response(self._connection.executemany(sql, rows).rowcount)

    def fetch_rows(self, cursor_id: int) -> _Response:
        cursor = self._cursors[cursor_id]
        rows = cursor.fetchmany(_BATCH_ROW_COUNT)
        if len(rows) == _BATCH_ROW_COUNT:
            return _Response(cursor.rowcount, rows, cursor_id)
        return _Response(self._cursors.pop(cursor_id).rowcount, rows)

    def set_idle_timeout(self, seconds: float | None) -> _Response:
        self._idle_timeout_seconds = seconds
        return _Response()

    def _handle_request(self, name: str, arguments: list[Any]) -> _Response:
        with self._lock:
            try:
                # Permanent, so that the rest of the transaction cannot run in autocommit mode.
                if self._was_preempted:
                    raise PreemptedError("this process stalled in a transaction, which was rolled back")
                response: _Response = getattr(self, name)(*arguments)
            except sqlite3.Error as error:
                response = _Response(
                    error=(type(error).__name__, str(error), getattr(error, "sqlite_errorcode", 0))
                )
            if not self._connection.in_transaction:
                self._cursors.clear()
            self._idle_since = time.monotonic()
            return response

    def _run_watchdog(self) -> None:
        while True:
            time.sleep(_WATCHDOG_INTERVAL_SECONDS)
            with self._lock:
                idle_seconds, timeout = time.monotonic() - self._idle_since, self._idle_timeout_seconds
                if self._connection.in_transaction and (
                    (timeout is not None and idle_seconds > timeout)
                    or (idle_seconds > PREEMPTION_SECONDS and is_urgent_writer_waiting(self._path))
                ):
                    self._cursors.clear()
                    self._connection.rollback()
                    self._was_preempted = True


def _send_message(stream: IO[bytes], message: object) -> None:
    encoded = msgspec.msgpack.encode(message)
    stream.write(len(encoded).to_bytes(_LENGTH_BYTES) + encoded)
    stream.flush()


def _receive_message(stream: IO[bytes]) -> bytes:
    length = int.from_bytes(stream.read(_LENGTH_BYTES))
    if not length or len(encoded := stream.read(length)) < length:
        raise EOFError
    return encoded


if __name__ == "__main__":
    _Session(Path(sys.argv[1])).serve_requests()
