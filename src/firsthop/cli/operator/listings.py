"""The `firsthop listings` commands."""

from collections.abc import Iterator, Sequence
from typing import get_args

import click

from firsthop.cli.config import index_options, run_with_services
from firsthop.cli.options import option, output_options
from firsthop.cli.output import Output
from firsthop.core.listings import ListingStatus
from firsthop.core.subjects import Subject, parse_subject
from firsthop.index.listings.review import DomainDecision, ListingSummary
from firsthop.index.services import Services
from firsthop.index.settings import Settings

_domain_option = option(
    "--domain", metavar="DOMAIN", help="All listings under this domain, present and later."
)


@click.group("listings")
def manage_listings() -> None:
    """Review the agents that publishers offer to the catalogue, also while the server runs.

    \b
    Example:
      firsthop listings list --status queued --data ./index
    """


@manage_listings.command("list")
@option("--status", type=click.Choice(get_args(ListingStatus)), help="Only listings with this status.")
@option("--domain", metavar="DOMAIN", help="Only listings under this domain.")
@index_options
@output_options
def list_listings(status: ListingStatus | None, domain: str | None, settings: Settings, out: Output) -> None:
    """Show the listings, oldest first, and the decisions about whole domains.

    \b
    Example:
      firsthop listings list --status queued --data ./index
    """

    async def read_listings(services: Services) -> tuple[list[ListingSummary], list[DomainDecision]]:
        review = services.listing_review
        return await review.list_listings(status=status, domain=domain), await review.list_domain_decisions()

    listings, decisions = run_with_services(settings, read_listings)
    out.print_result(
        {"listings": listings, "domains": decisions},
        [*_format_listings(listings), *map(_format_decision, decisions)],
    )


@manage_listings.command("approve")
@click.argument("subject", required=False)
@_domain_option
@option(
    "--quota", type=click.IntRange(1, 2**31), help="The most listings that --domain admits.  [default: 100]"
)
@option("--target", metavar="URL", help="Approve SUBJECT only if its target is still this URL.")
@index_options
@output_options
def approve_listings(
    subject: str | None,
    domain: str | None,
    quota: int | None,
    target: str | None,
    settings: Settings,
    out: Output,
) -> None:
    """Admit a subject's listings, or a domain's, to the catalogue. An approval does not pass to a new owner.

    \b
    Example:
      firsthop listings approve orders@moon-bakery.example --data ./index
    """
    parsed = _parse_selection(subject, domain)
    if (parsed and quota) or (domain and target):
        raise click.UsageError("--quota applies only to --domain, and --target only to a SUBJECT")
    listings = run_with_services(
        settings,
        lambda services: (
            services.listing_review.approve_subject(parsed, target)
            if parsed
            else services.listing_review.approve_domain(str(domain), quota)
        ),
    )
    out.print_result({"listings": listings}, [f"Approved {parsed or domain}.", *_format_listings(listings)])


@manage_listings.command("reject")
@click.argument("subject", required=False)
@_domain_option
@option("--reason", default="", help="Shown to the publisher.")
@index_options
@output_options
def reject_listings(
    subject: str | None, domain: str | None, reason: str, settings: Settings, out: Output
) -> None:
    """Refuse a subject's listings, or a domain's, and remove live ones. The bindings still resolve.

    \b
    Example:
      firsthop listings reject --domain spam.example --reason "Misleading descriptions." --data ./index
    """
    parsed = _parse_selection(subject, domain)
    listings = run_with_services(
        settings,
        lambda services: (
            services.listing_review.reject_subject(parsed, reason)
            if parsed
            else services.listing_review.reject_domain(str(domain), reason)
        ),
    )
    out.print_result({"listings": listings}, [f"Rejected {parsed or domain}.", *_format_listings(listings)])


def _parse_selection(subject: str | None, domain: str | None) -> Subject | None:
    if (subject is None) == (domain is None):
        raise click.UsageError("give either a SUBJECT or --domain")
    return None if subject is None else parse_subject(subject)


def _format_listings(listings: Sequence[ListingSummary]) -> Iterator[str]:
    for listing in listings:
        yield f"{listing.subject} ({listing.subject_type}): {listing.status}"
        yield f"  → {listing.target_url} ({listing.target_type})"
        yield f"  {listing.explanation}"
    if not listings:
        yield "No listings."


def _format_decision(decision: DomainDecision) -> str:
    if decision.is_approved:
        return f"Domain {decision.domain}: approved for {decision.owner}, with a quota of {decision.quota:,}"
    return f"Domain {decision.domain}: rejected. {decision.reason or ''}".rstrip()
