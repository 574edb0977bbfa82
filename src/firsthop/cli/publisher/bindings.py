"""Commands that publish, renew, withdraw and delegate bindings."""

import asyncio
from collections.abc import Iterator
from functools import partial
from typing import Any

import click
import msgspec

from firsthop.cli.options import option, output_options
from firsthop.cli.output import Output
from firsthop.cli.publisher.options import (
    EvidenceHandler,
    PublisherConfig,
    TimeParameter,
    evidence_options,
    print_bindings,
    publisher_options,
    subject_type_option,
    target_type_option,
)
from firsthop.cli.publisher.recovery import KeyRecovery, recovery_options
from firsthop.client.state import create_key_file
from firsthop.client.target_check import check_target
from firsthop.core.formatting import format_time
from firsthop.core.listings import ListingReport
from firsthop.core.subjects import parse_subject
from firsthop.core.targets import Target
from firsthop.descriptors.media_types import suggest_media_type


@click.command("publish")
@click.argument("subject")
@option("--target", required=True, metavar="URL", help="The next hop: https, or dns: for a DNS-AID path.")
@option("--target-type", metavar="MEDIA_TYPE", help="The target's media type.  [default: read from it]")
@option("--no-fetch", is_flag=True, help="Do not read the target first.")
@subject_type_option
@option("--method", type=click.Choice(["artifact", "gateway"]), default="artifact", show_default=True)
@option("--target-digest", metavar="sha256:HEX", help="Resolvers refuse a target with other bytes.")
@option(
    "--ttl", type=click.IntRange(0), metavar="SECONDS", help="How long it may be cached.  [default: 3600]"
)
@option("--valid-from", type=TimeParameter(), help="When it starts: 2d, 2027-06-01 or an RFC 3339 time.")
@option("--expires-at", "--expires", type=TimeParameter(), help="Expiry, even if the evidence is valid.")
@option("--successor", metavar="SUBJECT", help="The subject to use after the expiry.")
@option(
    "--list/--no-list",
    default=None,
    help="Offer the subject and its skills or tools to the public catalogue.  [default: unchanged]",
)
@recovery_options
@evidence_options
@publisher_options
@output_options
def publish_binding(
    subject: str,
    no_fetch: bool,
    recovery: KeyRecovery,
    evidence: EvidenceHandler,
    config: PublisherConfig,
    out: Output,
    **binding: Any,
) -> None:
    """Bind an identity to its next hop. It resolves immediately, unless it is suspended.

    This reads the target first, and refuses a descriptor of another type. If evidence is missing, it
    prints how to supply it; then run the command again. A missing key file is created.

    \b
    Example:
      firsthop publish moon-bakery.example --index https://index.example \\
        --target https://cards.example/orders.json --target-type application/a2a-agent-card+json
    """
    parse_subject(subject, binding["subject_type"])
    warnings = _check_binding_target(binding, no_fetch, config, out)
    if not config.key.exists():
        out.print_message(
            f"Made the key {create_key_file(config.key).public.did} in {config.key}. Keep that file."
        )
    with config.open_publisher() as publisher:
        target = evidence.run_write(
            out,
            lambda credential: recovery.run_publish(
                out,
                publisher,
                subject,
                binding["subject_type"],
                partial(publisher.publish, subject, credential=credential, **binding),
            ),
        )
        members: dict[str, Any] = {"receipts": list(publisher.receipts), "warnings": warnings}
        if listing := publisher.listing:
            members["listing"] = listing
        members |= recovery.finish_publish(out, publisher, target)
    if likely_type := suggest_media_type(target.target_type):
        out.print_message(
            f"Warning: no resolver reads {target.target_type}. Did you mean {likely_type}? If so, publish "
            f"with that, and run `firsthop revoke {subject} --target-type {target.target_type}`."
        )
        members["likelyTargetType"] = likely_type
    out.print_result(msgspec.to_builtins(target) | members, _format_published_binding(target, listing))


def _check_binding_target(
    binding: dict[str, Any], no_fetch: bool, config: PublisherConfig, out: Output
) -> tuple[str, ...]:
    """Set the target type in `binding`, and print and return the warnings about its target."""
    check = asyncio.run(
        check_target(
            binding["target"],
            binding["target_type"],
            config.network,
            target_digest=binding["target_digest"],
            fetch=not no_fetch and binding["method"] != "gateway",  # a gateway's URL is the agent itself
        )
    )
    if not check.target_type:
        raise click.UsageError("Missing option '--target-type': it is inferred only from a fetched target.")
    if not binding["target_type"]:
        out.print_message(f"The target is {check.target_type}.")
    binding["target_type"] = check.target_type
    for warning in check.warnings:
        out.print_message(f"Warning: {warning}")
    return check.warnings


def _format_published_binding(target: Target, listing: ListingReport | None) -> Iterator[str]:
    yield f"Published {target.subject} ({target.subject_type}) → {target.target_url}"
    if target.status == "suspended":
        yield "It is still suspended, and does not resolve until `firsthop reactivate`."
    if listing:
        yield f"Listing: {listing.status}. {listing.explanation}"
    yield f"Evidence: {target.authority.type}, good until {format_time(target.authority.expires_at)}"
    if target.subject.startswith("github:"):
        yield "Publish again before then. GitHub disables a public repository's schedules after 60 days idle."
    if target.expires_at < target.authority.expires_at:
        yield f"It ends at {format_time(target.expires_at)}."
    if target.not_before:
        yield f"It does not resolve until {format_time(target.valid_from)}."
    if target.owner_changed_at == target.issued_at:
        yield "No previous owner endorsed this key, so answers show this as a change of owner."


@click.command("renew")
@click.argument("subject")
@subject_type_option
@evidence_options
@publisher_options
@output_options
def renew_evidence(
    subject: str, subject_type: str | None, evidence: EvidenceHandler, config: PublisherConfig, out: Output
) -> None:
    """Renew the evidence: once a year for an email or a did:key. A domain needs no renewal.

    \b
    Example:
      firsthop renew mailto:john@example.net --index https://index.example
    """
    with config.open_publisher() as publisher:
        renewed = evidence.run_write(
            out, lambda code: publisher.renew(subject, subject_type=subject_type, credential=code)
        )
    print_bindings(out, renewed)


@click.command("revoke")
@click.argument("subject")
@subject_type_option
@target_type_option
@option("--successor", metavar="SUBJECT", help="The subject that resolvers should use instead.")
@evidence_options
@publisher_options
@output_options
def revoke_bindings(
    evidence: EvidenceHandler, config: PublisherConfig, out: Output, **arguments: Any
) -> None:
    """Revoke a subject's bindings. No client uses them two seconds later, cached or not.

    \b
    Example:
      firsthop revoke orders@moon-bakery.example --index https://index.example
    """
    with config.open_publisher() as publisher:
        revoked = evidence.run_write(
            out, lambda credential: publisher.revoke(credential=credential, **arguments)
        )
    print_bindings(out, revoked, "Dropped the pending claim.")


@click.command("suspend")
@click.argument("subject")
@subject_type_option
@target_type_option
@evidence_options
@publisher_options
@output_options
def suspend_bindings(
    evidence: EvidenceHandler, config: PublisherConfig, out: Output, **arguments: Any
) -> None:
    """Suspend a subject's bindings until `firsthop reactivate`.

    \b
    Example:
      firsthop suspend orders@moon-bakery.example --index https://index.example
    """
    with config.open_publisher() as publisher:
        print_bindings(
            out,
            evidence.run_write(out, lambda credential: publisher.suspend(credential=credential, **arguments)),
        )


@click.command("reactivate")
@click.argument("subject")
@subject_type_option
@target_type_option
@evidence_options
@publisher_options
@output_options
def reactivate_bindings(
    evidence: EvidenceHandler, config: PublisherConfig, out: Output, **arguments: Any
) -> None:
    """End your own suspension. Only the operator can end an operator's suspension.

    \b
    Example:
      firsthop reactivate orders@moon-bakery.example --index https://index.example
    """
    with config.open_publisher() as publisher:
        print_bindings(
            out,
            evidence.run_write(
                out, lambda credential: publisher.reactivate(credential=credential, **arguments)
            ),
        )


@click.command("erase")
@click.argument("subject")
@subject_type_option
@evidence_options
@publisher_options
@output_options
def erase_subject(evidence: EvidenceHandler, config: PublisherConfig, out: Output, **arguments: Any) -> None:
    """Revoke a subject, and have the index remove its name and history. The log stays verifiable.

    \b
    Example:
      firsthop erase mailto:john@example.net --index https://index.example
    """
    with config.open_publisher() as publisher:
        evidence.run_write(out, lambda credential: publisher.erase(credential=credential, **arguments))
    out.print_result({"erased": arguments["subject"]}, f"Erased {arguments['subject']}.")


_delegate_key_option = option("--to", required=True, metavar="DID", help="The other party's did:key.")


@click.command("delegate")
@click.argument("subject")
@_delegate_key_option
@option(
    "--expires-at", "--expires", type=TimeParameter(), default="1y", show_default=True, help="90d, or a date."
)
@subject_type_option
@evidence_options
@publisher_options
@output_options
def delegate_subject(
    evidence: EvidenceHandler, config: PublisherConfig, out: Output, **arguments: Any
) -> None:
    """Let a card host's key publish one subject of yours, for a time. Run it again to extend that.

    \b
    Example:
      firsthop delegate orders@moon-bakery.example --to did:key:z6Mk… --expires 90d --index https://index.example
    """
    with config.open_publisher() as publisher:
        evidence.run_write(out, lambda credential: publisher.delegate(credential=credential, **arguments))
    expires_at = format_time(arguments["expires_at"])
    document = {"subject": arguments["subject"], "delegate": arguments["to"], "expiresAt": expires_at}
    out.print_result(document, f"{arguments['to']} may publish {arguments['subject']} until {expires_at}.")


@click.command("undelegate")
@click.argument("subject")
@_delegate_key_option
@subject_type_option
@evidence_options
@publisher_options
@output_options
def undelegate_subject(
    evidence: EvidenceHandler, config: PublisherConfig, out: Output, **arguments: Any
) -> None:
    """End a delegation, and revoke the bindings published under it.

    \b
    Example:
      firsthop undelegate orders@moon-bakery.example --to did:key:z6Mk… --index https://index.example
    """
    with config.open_publisher() as publisher:
        revoked = evidence.run_write(
            out, lambda credential: publisher.undelegate(credential=credential, **arguments)
        )
    print_bindings(out, revoked, "Ended the delegation. Nothing was published under it.")
