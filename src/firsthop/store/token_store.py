"""Access tokens. Only their digests are stored."""

from typing import Literal, NamedTuple

from firsthop.store.database import Connection
from firsthop.store.table import Table

type Scope = Literal["operator", "lookup", "source"]


class TokenRow(NamedTuple):
    """One row of the `operator_tokens` table."""

    name: str
    digest: bytes
    created_at: int
    scope: Scope
    source: str | None
    """For the scope "source", the name of the source whose entries the token may change."""


_TOKENS = Table("operator_tokens", "name digest created_at scope source")


def insert_token(connection: Connection, token: TokenRow) -> bool:
    """Insert `token`. Return False if its name or digest already exists."""
    return connection.execute(f"{_TOKENS.insert} ON CONFLICT DO NOTHING", token).rowcount == 1


def delete_token(connection: Connection, name: str) -> bool:
    return connection.execute("DELETE FROM operator_tokens WHERE name = ?", (name,)).rowcount == 1


def get_token(connection: Connection, digest: bytes) -> TokenRow | None:
    row = connection.fetch_one(f"{_TOKENS.select} WHERE digest = ?", (digest,))
    return TokenRow(*row) if row else None


def list_tokens(connection: Connection) -> list[TokenRow]:
    return [TokenRow(*row) for row in connection.fetch_all(f"{_TOKENS.select} ORDER BY name")]
