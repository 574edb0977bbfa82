"""Converts a signed withdrawal, received or stored, to Revoked or Suspended."""

from firsthop.client.withdrawals import StoredWithdrawal
from firsthop.core.errors import Revoked, Suspended
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.subjects import Subject
from firsthop.core.targets import Withdrawal

type RouteStep = tuple[Subject, str]
"""A URL, preceded by the subject for which it may have been withdrawn."""


def create_withdrawal_error(
    step: RouteStep, index_url: str, withdrawal: Withdrawal, suffix: str = ""
) -> Revoked | Suspended:
    """Return the error for the `withdrawal` of `step` at `index_url`, with `suffix` after its detail."""
    (subject, url), status, successor = step, withdrawal.status, withdrawal.successor
    error_type, state = (Revoked, "was revoked") if status == "revoked" else (Suspended, "is suspended")
    successor_suffix = f"; its successor is {successor}" if successor else ""
    return error_type(
        f"the binding of {subject} to {format_truncated_repr(url)} {state}{successor_suffix}{suffix}",
        index=index_url,
        subject=subject.name,
        subjectType=subject.type,
        successor=successor,
        targets=[{"status": status, "targetUrl": url}],
    )


def create_stored_withdrawal_error(step: RouteStep, stored: StoredWithdrawal) -> Revoked | Suspended:
    """Return the error for a withdrawal of `step` that the index has not confirmed in this resolve."""
    url = stored.index_url
    suffix = (
        f". This is stored from an earlier response of {url}, and applies until that index lifts it; "
        f"`firsthop pins forget {url}` deletes it"
    )
    return create_withdrawal_error(step, url, stored.withdrawal, suffix)
