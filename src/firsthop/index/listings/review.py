"""The operator's review of listings, shared by the command line and the console."""

from collections.abc import Iterable

import msgspec

from firsthop.core.errors import MalformedRequest, NotFound
from firsthop.core.formatting import to_utc_datetime
from firsthop.core.listings import ListingStatus
from firsthop.core.statements import AwareDatetime
from firsthop.core.subjects import Subject, SubjectType, parse_subject
from firsthop.index.context import Index
from firsthop.index.listings.admission import get_subject_scope, review_automatically
from firsthop.index.listings.domains import list_enclosing_domains
from firsthop.index.listings.reports import build_listing_report
from firsthop.index.operator_actions import compute_state_digest, normalize_reason, require_shown_state
from firsthop.index.registry.transaction import BatchWriter, RegistryTransaction
from firsthop.store import binding_store, grant_store, listing_store
from firsthop.store.database import Connection
from firsthop.store.listing_store import REJECTION, Listing, ListingRule, Review


class ListingSummary(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    """One listing, as shown to the operator."""

    subject: str
    subject_type: SubjectType
    target_type: str
    target_url: str
    owner: str
    requested_at: AwareDatetime
    review: Review
    status: ListingStatus
    explanation: str
    entry_count: int


class DomainDecision(msgspec.Struct, frozen=True, rename="camel"):
    """A decision that also applies to later listings under `domain`. An approval is for one `owner`."""

    domain: str
    is_approved: bool
    owner: str | None
    quota: int | None
    reason: str | None


class ListingReview:
    """Lists, approves and rejects the listings of `index`. A bare x@y is disambiguated as in a lookup.

    A decision with a `shown_state`, from `get_subject_state` or `get_domain_state`, raises Stale if that
    state has changed, unless the decision is already in force. All methods raise Unavailable if the
    database fails.
    """

    def __init__(self, index: Index, writer: BatchWriter) -> None:
        self._index, self._writer = index, writer

    async def list_listings(
        self, *, status: ListingStatus | None = None, domain: str | None = None
    ) -> list[ListingSummary]:
        """Return all listings, oldest first, or only those with `status` or under `domain`."""
        name, now = domain and _parse_domain(domain), self._index.clock()
        summaries = await self._index.db.run_read_transaction(
            lambda connection: _summarize(connection, listing_store.list_by_domain(connection, name), now)
        )
        return [summary for summary in summaries if status in (None, summary.status)]

    async def list_domain_decisions(self) -> list[DomainDecision]:
        """Return the decisions of `approve_domain` and `reject_domain` that are in force."""
        return [
            DomainDecision(scope, owner != REJECTION, owner or None, quota or None, note or None)
            for scope, owner, quota, note in await self._index.db.run_read_transaction(
                listing_store.list_domain_rules
            )
        ]

    async def approve_subject(
        self, subject: Subject, target_url: str | None = None, *, shown_state: str | None = None
    ) -> list[ListingSummary]:
        """Approve and return the listings of `subject`, regardless of quotas.

        `target_url` selects the listing that was reviewed, in case the publisher has changed it since.
        Raises NotFound if no listing matches.
        """

        def approve(transaction: RegistryTransaction) -> list[ListingSummary]:
            scope, listings = _require_listings(transaction, subject, target_url)
            _require_subject_state(transaction.connection, listings, "approved", shown_state)
            listing_store.replace_rules(transaction.connection, scope)
            return _save_reviews(transaction, listings, "approved", "")

        return await self._writer.run_operation(approve)

    async def reject_subject(
        self, subject: Subject, reason: str = "", *, shown_state: str | None = None
    ) -> list[ListingSummary]:
        """Reject and return the listings of `subject`. Its later listings always await review.

        The publisher sees `reason`. Raises NotFound without a listing, and MalformedRequest for `reason`.
        """
        note = normalize_reason(reason)

        def reject(transaction: RegistryTransaction) -> list[ListingSummary]:
            scope, listings = _require_listings(transaction, subject, None)
            _require_subject_state(transaction.connection, listings, "rejected", shown_state)
            listing_store.replace_rules(transaction.connection, scope, ListingRule(scope, REJECTION, 0, ""))
            return _save_reviews(transaction, listings, "rejected", note)

        return await self._writer.run_operation(reject)

    async def approve_domain(
        self, domain: str, quota: int | None = None, *, shown_state: str | None = None
    ) -> list[ListingSummary]:
        """Admit up to `quota` present and later listings by the keys that prove `domain` now.

        Return the listings under it. Raises NotFound if no key has proved it, and
        MalformedRequest if it is invalid or a parent domain is rejected.
        """
        name, max_count = _parse_domain(domain), quota or self._index.limits.listings_per_domain

        def approve(transaction: RegistryTransaction) -> list[ListingSummary]:
            connection = transaction.connection
            for rule in listing_store.list_rules(connection, *list_enclosing_domains(name)):
                if rule.owner == REJECTION and rule.scope != name:
                    raise MalformedRequest(
                        f"{name} is under the rejected domain {rule.scope}; approve that first"
                    )
            owners = _list_owners(connection, name, transaction.now)
            if not (owners or listing_store.list_rules(connection, name)):
                raise NotFound(f"no key has proved {name} at this index, so there is no owner to approve")
            rules = [ListingRule(name, owner, max_count, "") for owner in owners]
            _replace_domain_rules(transaction, name, rules, shown_state)
            return [
                summary
                for listing in listing_store.list_by_domain(connection, name)
                for summary in self._review_again(transaction, listing)
            ]

        return await self._writer.run_operation(approve)

    async def reject_domain(
        self, domain: str, reason: str = "", *, shown_state: str | None = None
    ) -> list[ListingSummary]:
        """Reject all present and later listings under `domain` and its subdomains, and return the former.

        Raises MalformedRequest if `domain` or `reason` is invalid.
        """
        name, note = _parse_domain(domain), normalize_reason(reason)

        def reject(transaction: RegistryTransaction) -> list[ListingSummary]:
            connection = transaction.connection
            _replace_domain_rules(transaction, name, [ListingRule(name, REJECTION, 0, note)], shown_state)
            return _save_reviews(
                transaction, listing_store.list_by_domain(connection, name), "rejected", note
            )

        return await self._writer.run_operation(reject)

    def _review_again(self, transaction: RegistryTransaction, listing: Listing) -> list[ListingSummary]:
        subject, review, note = parse_subject(listing.subject), listing.review, listing.review_note
        has_own_rejection = review == "rejected" and listing_store.list_rules(
            transaction.connection, get_subject_scope(transaction, subject)
        )
        if review in ("queued", "rejected") and not has_own_rejection:
            review, note = review_automatically(transaction, listing, subject, self._index.settings.listing)
        return _save_reviews(transaction, [listing], review, note)


def get_subject_state(connection: Connection, subject: str) -> str:
    """Return a digest of the targets, owners and reviews of the listings of the canonical `subject`."""
    listings = listing_store.list_by_subject(connection, subject)
    return compute_state_digest([(listing.target_url, listing.owner, listing.review) for listing in listings])


def get_domain_state(connection: Connection, domain: str, now: float) -> str:
    """Return a digest of the decision on the canonical `domain`, and of the keys that prove it at `now`."""
    return compute_state_digest(
        sorted(listing_store.list_rules(connection, domain)), _list_owners(connection, domain, now)
    )


def _list_owners(connection: Connection, domain: str, now: float) -> list[str]:
    grants = grant_store.get_grants_by_anchor(connection, domain)
    return sorted(owner for owner, grant in grants.items() if grant.is_valid_at(now))


def _require_subject_state(
    connection: Connection, listings: list[Listing], review: Review, shown_state: str | None
) -> None:
    if any(listing.review != review for listing in listings):
        subject = listings[0].subject
        require_shown_state(shown_state, get_subject_state(connection, subject), f"the listing of {subject}")


def _replace_domain_rules(
    transaction: RegistryTransaction, domain: str, rules: list[ListingRule], shown_state: str | None
) -> None:
    connection = transaction.connection
    if sorted(listing_store.list_rules(connection, domain)) != rules:
        require_shown_state(shown_state, get_domain_state(connection, domain, transaction.now), domain)
        listing_store.replace_rules(connection, domain, *rules)


def _require_listings(
    transaction: RegistryTransaction, subject: Subject, target_url: str | None
) -> tuple[str, list[Listing]]:
    subject = binding_store.disambiguate_subject(transaction.connection, subject)
    listings = listing_store.list_by_subject(transaction.connection, str(subject))
    listings = [listing for listing in listings if target_url in (None, listing.target_url)]
    if not listings:
        raise NotFound(
            f"{subject} has no listing"
            + (f" with the target {target_url}" if target_url else "")
            + ("; for all names under it, use --domain" if subject.type == "domain" else "")
        )
    return get_subject_scope(transaction, subject), listings


def _save_reviews(
    transaction: RegistryTransaction, listings: list[Listing], review: Review, note: str
) -> list[ListingSummary]:
    reviewed = [listing._replace(review=review, review_note=note) for listing in listings]
    for previous, listing in zip(listings, reviewed, strict=True):
        if listing != previous:
            listing_store.save_listing(transaction.connection, listing)
            subject = parse_subject(listing.subject)
            transaction.log_event(f"listing-{review}", subject, listing.owner, note=note or None)
    return _summarize(transaction.connection, reviewed, transaction.now)


def _summarize(connection: Connection, listings: Iterable[Listing], now: float) -> list[ListingSummary]:
    summaries = []
    for listing in listings:
        subject, report = parse_subject(listing.subject), build_listing_report(connection, listing, now)
        summaries.append(
            ListingSummary(
                subject=subject.name,
                subject_type=subject.type,
                target_type=listing.target_type,
                target_url=listing.target_url,
                owner=listing.owner,
                requested_at=to_utc_datetime(listing.requested_at),
                review=listing.review,
                status=report.status,
                explanation=report.explanation,
                entry_count=report.entry_count,
            )
        )
    return summaries


def _parse_domain(text: str) -> str:
    return parse_subject(text, "domain").name
