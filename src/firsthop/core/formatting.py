"""Formatting of timestamps, counts and untrusted values, and RFC 3339 parsing.

Timestamps are Unix seconds internally and RFC 3339 strings on the wire.
"""

import re
from collections.abc import Callable
from datetime import UTC, datetime

from firsthop.core.errors import MalformedRequest

type Clock = Callable[[], float]

_RFC3339 = re.compile(r"(\d{4}-\d\d-\d\d)[Tt](\d\d:\d\d):(\d\d)(\.\d+)?([Zz]|[+-]\d\d:[0-5]\d)", re.ASCII)


def to_utc_datetime(seconds: float) -> datetime:
    """Convert the Unix time `seconds` to a UTC datetime, truncated to whole seconds."""
    return datetime.fromtimestamp(int(seconds), UTC)


def format_time(time: float | datetime) -> str:
    """Format `time`, a Unix time or a datetime, as RFC 3339 in UTC with whole seconds."""
    seconds = time.timestamp() if isinstance(time, datetime) else time
    return to_utc_datetime(seconds).isoformat().replace("+00:00", "Z")


def parse_time(text: str, member: str = "time") -> float:
    """Parse the RFC 3339 timestamp `text` to Unix time. Raise MalformedRequest, naming `member`.

    `datetime.fromisoformat` alone also accepts ISO 8601 formats that RFC 3339 excludes.
    """
    if match := _RFC3339.fullmatch(text):
        date, hour_and_minute, second, fraction, offset = match.groups("")
        try:
            minute_start = datetime.fromisoformat(f"{date}T{hour_and_minute}{offset.upper()}").timestamp()
        except ValueError:
            pass
        else:
            if int(second) <= 60:  # 60 is a leap second
                return minute_start + float(second + fraction)
    raise MalformedRequest(
        f"{member} {format_truncated_repr(text)} is not an RFC 3339 time such as 2027-01-31T09:00:00Z"
    )


def format_count(count: int, singular: str = "", plural: str = "") -> str:
    """Format `count` with thousands separators, followed by `singular` or `plural`."""
    return f"{count:,} {singular if count == 1 else plural}".rstrip()


def format_truncated_repr(value: object, max_length: int = 120) -> str:
    """Return `repr(value)` truncated to `max_length` characters, for quoting untrusted input in a message."""
    text = repr(value)
    return text if len(text) <= max_length else text[: max_length - 1] + "…"
