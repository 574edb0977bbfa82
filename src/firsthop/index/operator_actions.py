"""Validation that operator actions share: the reason text, and the state on which a decision was based."""

import hashlib
import re

import msgspec

from firsthop.core.errors import MalformedRequest, Reason, Stale

_MAX_REASON_LENGTH = 500
# Control characters, surrogates and bidirectional overrides. `str.isprintable` would also reject the
# zero-width joiners and direction marks that Persian, Hebrew and emoji require.
_FORBIDDEN_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


def normalize_reason(reason: str) -> str:
    """Return `reason` with whitespace collapsed, or "" if nothing in it is visible.

    Raises MalformedRequest if it is too long or contains a control character.
    """
    reason = " ".join(reason.split())
    if len(reason) > _MAX_REASON_LENGTH:
        raise MalformedRequest(f"the reason has {len(reason)} characters; the limit is {_MAX_REASON_LENGTH}")
    if match := _FORBIDDEN_CHARACTER.search(reason):
        raise MalformedRequest(f"the reason contains the control character U+{ord(match[0]):04X}; remove it")
    return reason if any(map(str.isprintable, reason.replace(" ", ""))) else ""


def compute_state_digest(*values: object) -> str:
    """Return a digest of the JSON-encodable `values`, which a form returns as its `shown_state`."""
    return hashlib.sha256(msgspec.json.encode(values)).hexdigest()[:32]


def require_shown_state(shown_state: str | None, current_state: str, name: object) -> None:
    """Raise Stale unless `shown_state` is None or equals the `current_state` of the object `name`."""
    if shown_state not in (None, current_state):
        raise Stale(f"{name} changed after it was shown, so nothing was done", reason=Reason.STATE_CHANGED)
