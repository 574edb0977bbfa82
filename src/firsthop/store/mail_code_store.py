"""Email verification codes, stored as keyed hashes and shared by all nodes."""

from firsthop.core.limits import HOUR, Limits
from firsthop.store.database import Connection
from firsthop.store.table import Table

_CODES = Table("mail_codes", "code claim mailbox sent_at expires_at tries_left")


def insert_code(
    connection: Connection, code: bytes, claim: bytes, mailbox: bytes, now: float, limits: Limits
) -> float:
    """Insert `code` and return 0, or return the seconds to wait if `mailbox` reached its hourly limit."""
    count, oldest = connection.fetch_all(
        "SELECT count(*), min(sent_at) FROM mail_codes WHERE mailbox = ? AND sent_at > ?",
        (mailbox, now - HOUR),
    )[0]
    if count >= limits.mails_per_address_per_hour:
        return float(oldest + HOUR - now)
    row = (code, claim, mailbox, now, now + limits.mail_code_lifetime, limits.mail_code_tries)
    connection.execute(_CODES.insert, row)
    return 0


def delete_code(connection: Connection, code: bytes) -> None:
    connection.execute("DELETE FROM mail_codes WHERE code = ?", (code,))


def check_code(connection: Connection, code: bytes, claim: bytes, now: float) -> float | None:
    """Return the expiry time of a valid `code`. Otherwise decrement the attempts of `claim`'s codes."""
    expires_at: float | None = connection.fetch_scalar(
        "SELECT expires_at FROM mail_codes WHERE code = ? AND expires_at > ? AND tries_left > 0", (code, now)
    )
    if expires_at is None:
        connection.execute(
            "UPDATE mail_codes SET tries_left = tries_left - 1 WHERE claim = ? AND tries_left > 0", (claim,)
        )
    return expires_at


def delete_expired(connection: Connection, now: float) -> None:
    """Delete expired codes that no longer count towards the hourly limit of their mailbox."""
    connection.execute("DELETE FROM mail_codes WHERE expires_at <= ? AND sent_at <= ?", (now, now - HOUR))
