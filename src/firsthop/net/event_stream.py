"""Incremental parser for server-sent events (HTML Living Standard, section 9.2)."""

from collections.abc import AsyncIterator, Mapping
from typing import NamedTuple

EVENT_STREAM = "text/event-stream"


class ServerSentEvent(NamedTuple):
    """One event with non-empty data. `type` is empty if the event has no `event` field."""

    type: str
    data: bytes


def is_event_stream(headers: Mapping[str, str]) -> bool:
    """Return whether the response `headers` announce server-sent events."""
    return headers.get("Content-Type", "").lower().startswith(EVENT_STREAM)


async def iterate_events(chunks: AsyncIterator[bytes]) -> AsyncIterator[ServerSentEvent]:
    """Yield each event as soon as `chunks` has delivered it. An unterminated last event is also yielded."""
    event_type, data_lines = "", []
    async for line in _iterate_lines(chunks):
        field, _, value = line.partition(b":")
        if field == b"data":
            data_lines.append(value)
        elif field == b"event":
            event_type = value.strip().decode(errors="replace")
        elif not line:
            if data := b"\n".join(data_lines).strip():
                yield ServerSentEvent(event_type, data)
            event_type, data_lines = "", []


async def _iterate_lines(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    partial_line, ended_with_carriage_return = bytearray(), False
    async for chunk in chunks:
        parts = chunk.removeprefix(b"\n" if ended_with_carriage_return else b"").splitlines(keepends=True)
        ended_with_carriage_return = chunk.endswith(b"\r")
        for part in parts:
            partial_line += part
            if part.endswith((b"\r", b"\n")):
                yield bytes(partial_line.rstrip(b"\r\n"))
                partial_line.clear()
    yield bytes(partial_line)
    yield b""
