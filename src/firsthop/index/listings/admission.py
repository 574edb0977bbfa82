"""Applies a publisher's listing choice within its publish, and decides whether it awaits the operator."""

import secrets
from typing import Literal, NamedTuple

from firsthop.core.errors import MalformedRequest, RateLimited, Reason, Unauthorized
from firsthop.core.statements import to_comparable_url
from firsthop.core.subjects import Subject, get_party
from firsthop.core.targets import Target
from firsthop.descriptors.media_types import DID_DOCUMENT, KINDS, canonicalize_media_type
from firsthop.index.listings.domains import list_enclosing_domains
from firsthop.index.registry.transaction import RegistryTransaction
from firsthop.index.settings import ListingMode
from firsthop.store import binding_store, listing_store
from firsthop.store.binding_store import Binding
from firsthop.store.listing_store import REJECTION, Listing, Review

_LISTABLE_TYPES = [media_type for media_type in KINDS if media_type != DID_DOCUMENT]


class ListingChoice(NamedTuple):
    """The index's `mode`, and the verified listing statement of one submission, if it has one."""

    mode: ListingMode = "review"
    action: Literal["list", "unlist"] | None = None
    token: str = ""


def apply_choice(transaction: RegistryTransaction, binding: Binding, choice: ListingChoice) -> Listing | None:
    """Create, carry over or end the listing of the newly published `binding`, and return it.

    Raises Unauthorized for a delegate or a closed index, MalformedRequest for a target without a
    descriptor, and RateLimited if the queue is full.
    """
    connection, subject, target = transaction.connection, binding.subject, binding.target
    previous = listing_store.get_listing(connection, str(subject), target.target_type)
    if choice.action == "list":
        _check_request(binding, choice.mode)
        signer, token = binding.publisher, choice.token
    elif previous is None:
        return None
    elif choice.action == "unlist":
        listing_store.delete_listing(connection, previous.id)
        transaction.log_event("unlisted", subject, binding.owner, binding.publisher)
        return None
    else:
        signer, token = previous.signer, previous.statement
    listing = Listing(
        id=secrets.token_hex(12),
        subject=str(subject),
        target_type=target.target_type,
        target_url=to_comparable_url(target.target_url),
        binding_id=target.id,
        anchor=binding.anchor,
        domain=binding.domain,
        owner=binding.owner,
        party=get_party(subject),
        signer=signer,
        statement=token,
        requested_at=transaction.now,
        review="queued",
        review_note="",
    )
    listing = _carry_over_review(transaction, listing, previous, subject, choice.mode)
    listing_store.save_listing(connection, listing)
    if previous is None:
        transaction.log_event("listed", subject, binding.owner, binding.publisher)
    return listing


def check_listable(target: Target) -> None:
    """Raise MalformedRequest unless `target` is a document that can describe skills or tools."""
    if target.method != "artifact" or canonicalize_media_type(target.target_type) not in _LISTABLE_TYPES:
        raise MalformedRequest(
            f"only an artifact with one of these targetTypes can be listed: {', '.join(_LISTABLE_TYPES)}",
            reason=Reason.UNSUPPORTED,
        )


def review_automatically(
    transaction: RegistryTransaction, listing: Listing, subject: Subject, mode: ListingMode
) -> tuple[Review, str]:
    """Return the review of `listing` under the operator's rules and `mode`, and a note for the publisher."""
    connection, subject_scope = transaction.connection, get_subject_scope(transaction, subject)
    rules = listing_store.list_rules(connection, subject_scope, *list_enclosing_domains(subject.domain or ""))
    for rule in rules:
        if rule.owner == REJECTION and rule.scope != subject_scope:
            return "rejected", rule.note
    if any(rule.scope == subject_scope for rule in rules):
        return "queued", "An earlier listing of this subject was rejected."
    quotas = [rule.quota for rule in rules if (rule.scope, rule.owner) == (listing.anchor, listing.owner)]
    if not quotas and mode == "open" and subject.anchor.type in ("domain", "platform"):
        quotas = [transaction.limits.listings_per_domain]
    if not quotas:
        return "queued", ""
    if listing_store.count_by_party(connection, listing.party, "admitted") >= quotas[0]:
        return "queued", f"{listing.party} has used its quota of {quotas[0]:,} listings."
    return "admitted", ""


def get_subject_scope(transaction: RegistryTransaction, subject: Subject) -> str:
    """Return the scope of the rule for `subject`. It is a keyed hash, so that it can outlast an erasure."""
    return "#" + transaction.fingerprinter.hash_subject(subject).hex()


def _check_request(binding: Binding, mode: ListingMode) -> None:
    if mode == "closed":
        raise Unauthorized(
            "this index accepts no listings, so nothing was published; publish without listing",
            reason=Reason.LISTING_CLOSED,
        )
    if binding.target.delegation:
        raise Unauthorized(
            f"only an owner of {binding.subject} can list it, and this key is a delegate; "
            "nothing was published"
        )
    check_listable(binding.target)


def _carry_over_review(
    transaction: RegistryTransaction,
    listing: Listing,
    previous: Listing | None,
    subject: Subject,
    mode: ListingMode,
) -> Listing:
    connection = transaction.connection
    # A listing with a revoked binding counts on no quota, so it is counted again when it returns.
    previous_status = previous and binding_store.get_status(connection, previous.binding_id)
    is_counted = previous_status is not None and previous_status[0] != "revoked"
    if previous and previous.target_url == listing.target_url:
        listing = listing._replace(id=previous.id, requested_at=previous.requested_at)
        if previous.review in ("approved", "rejected") or (previous.review == "admitted" and is_counted):
            return listing._replace(review=previous.review, review_note=previous.review_note)
    if previous:
        listing_store.delete_listing(connection, previous.id)
    review, note = review_automatically(transaction, listing, subject, mode)
    if review == "queued" and not is_counted:
        _check_queue_capacity(transaction, listing.party)
    return listing._replace(review=review, review_note=note)


def _check_queue_capacity(transaction: RegistryTransaction, party: str) -> None:
    connection, limits = transaction.connection, transaction.limits
    if listing_store.count_by_party(connection, party, "queued") >= limits.queued_listings_per_domain:
        cause = f"{party} has {limits.queued_listings_per_domain:,} listings that await review"
    elif listing_store.count_queued(connection) >= limits.queued_listings:
        cause = f"this index has {limits.queued_listings:,} listings that await review"
    else:
        return
    raise RateLimited(
        f"{cause}, which is the maximum; nothing was published. Publish without listing, or ask the operator",
        reason=Reason.QUOTA,
        retryAfter=3600,
    )
