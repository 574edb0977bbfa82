"""The listing statement, with which a publisher offers a binding to the catalogue, and its status report."""

import hashlib
from typing import Literal

import msgspec

from firsthop.core import jws
from firsthop.core.errors import MalformedRequest, Reason, Unauthorized, Unverifiable
from firsthop.core.keys import PrivateKey
from firsthop.core.statements import AwareDatetime, SignedStatement

LISTING_TYP = "firsthop-listing+jws"

ListingStatus = Literal["queued", "live", "rejected", "failing", "inactive"]


class ListingStatement(msgspec.Struct, frozen=True, rename="camel", forbid_unknown_fields=True):
    """Lists or unlists the binding of one publish statement. No answer embeds it."""

    action: Literal["list", "unlist"]
    statement_digest: str
    """The digest of the publish statement, which names the index, the subject and the sequence."""


class ListingReport(msgspec.Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True):
    """The status of one listing."""

    status: ListingStatus
    """A queued listing awaits review or its first fetch. An inactive one's binding does not resolve."""
    explanation: str
    entry_count: int = 0
    """The number of entries that search can return."""
    fetched_at: AwareDatetime | None = None
    """When the descriptor was last read successfully."""


def compute_statement_digest(token: str) -> str:
    """Return the digest that identifies the signed statement `token`."""
    return "sha256:" + hashlib.sha256(token.encode()).hexdigest()


def sign_listing_statement(key: PrivateKey, publish_token: str, is_listed: bool) -> str:
    """Return the JWS that lists or unlists the binding of the statement `publish_token`."""
    statement = ListingStatement("list" if is_listed else "unlist", compute_statement_digest(publish_token))
    return jws.sign_payload(key, LISTING_TYP, msgspec.json.encode(statement))


def verify_listing_statement(token: str, publish: SignedStatement) -> ListingStatement:
    """Verify that the signer of `publish` signed `token` for that statement.

    Raises Unauthorized for the signature, signer or digest, and MalformedRequest for the payload.
    """
    if publish.statement.action != "publish":
        raise MalformedRequest(
            f"listing accompanies only a publish statement, not {publish.statement.action}"
        )
    try:
        signer, payload = jws.verify_self_signed_jws(token, LISTING_TYP)
        statement = msgspec.json.decode(payload, type=ListingStatement)
    except Unverifiable as problem:
        raise Unauthorized(f"listing: {problem.detail}", reason=problem.reason) from None
    except ValueError as error:
        raise MalformedRequest(f"listing: {error}") from None
    if (signer.did, statement.statement_digest) != (publish.key, compute_statement_digest(publish.token)):
        raise Unauthorized(
            "listing: its key or statementDigest differs from the publish statement's",
            reason=Reason.STATEMENT_MISMATCH,
        )
    return statement
