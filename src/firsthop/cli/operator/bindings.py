"""The `firsthop bindings` commands."""

import os
from pathlib import Path

import click

from firsthop.cli.binding_reports import format_binding_reports
from firsthop.cli.config import index_options, open_index, run_with_services
from firsthop.cli.options import EXISTING_FILE, option, output_options
from firsthop.cli.output import Output
from firsthop.core.statements import Method, normalize_media_type, normalize_target_url
from firsthop.core.subjects import Subject, parse_subject
from firsthop.index.registry.attestation import Attestation
from firsthop.index.registry.bulk_import import import_bindings
from firsthop.index.settings import Settings

_SKIP_REASONS = {
    "proven": "their owners have published with evidence",
    "withdrawn": "they were revoked or erased; `bindings attest` restores one",
    "full": "their subjects have the maximum number of bindings",
    "inactive": "they are not active in the export",
}


@click.group("bindings")
def manage_bindings() -> None:
    """Manage bindings as the operator, also while the server runs. Prefix an email with mailto:.

    \b
    Example:
      firsthop bindings import agents.csv --data ./index
    """


@manage_bindings.command("import")
@click.argument("file", type=EXISTING_FILE)
@index_options
@output_options
def import_file(file: Path, settings: Settings, out: Output) -> None:
    """Attest bindings from CSV, JSON Lines or a nanda-index-v2 export.

    Rows have subject, targetType and targetUrl, and optionally subjectType, method and ttl. One invalid row
    rejects the whole file. An import is idempotent: run it again to resume after an interruption.

    \b
    Example:
      firsthop bindings import agents.csv --data ./index
    """
    # Lower the CPU priority, so that a server on the same host keeps its lookup latency.
    os.setpriority(os.PRIO_PROCESS, 0, max(10, os.getpriority(os.PRIO_PROCESS, 0)))
    index = open_index(settings, create=True)
    try:
        counts = import_bindings(index, file, out.show_progress)
    finally:
        index.db.close()
    applied = {name: counts[name] for name in ("added", "updated", "renewed", "unchanged")}
    skipped = {name: counts[name] for name in _SKIP_REASONS}
    lines = [", ".join(f"{count:,} {name}" for name, count in applied.items()) + "."]
    lines += [f"{count:,} left out: {_SKIP_REASONS[name]}." for name, count in skipped.items() if count]
    out.print_result(applied | {"leftOut": skipped}, lines)
    if counts["as-email"]:
        out.print_message(
            f"{counts['as-email']:,} rows of the form x@y were taken as emails, since their domains are not "
            "known here. For agent names, give the subjectType agent-name."
        )


@manage_bindings.command("attest")
@click.argument("subject")
@option("--target", required=True, metavar="URL")
@option("--target-type", required=True, metavar="MEDIA_TYPE")
@option("--subject-type", metavar="TYPE", help="Distinguishes an agent-name from an email.")
@option("--method", type=click.Choice(["artifact", "gateway"]), default="artifact")
@index_options
@output_options
def attest_binding(
    subject: str,
    target: str,
    target_type: str,
    subject_type: str | None,
    method: Method,
    settings: Settings,
    out: Output,
) -> None:
    """Attest one binding, even one that was revoked.

    \b
    Example:
      firsthop bindings attest urn:isbn:0451450523 --target https://cards.example/a.json \\
        --target-type application/a2a-agent-card+json
    """
    media_type = normalize_media_type(target_type)
    attestation = Attestation(
        parse_subject(subject, subject_type), media_type, normalize_target_url(target, media_type), method
    )
    reports = run_with_services(settings, lambda services: services.operator.attest_binding(attestation))
    out.print_result({"bindings": reports}, format_binding_reports(reports))


@manage_bindings.command("show")
@click.argument("subject", type=parse_subject)
@index_options
@output_options
def show_bindings(subject: Subject, settings: Settings, out: Output) -> None:
    """Show a subject's bindings, with the reason for any that is not live.

    \b
    Example:
      firsthop bindings show orders@moon-bakery.example
    """
    reports = run_with_services(settings, lambda services: services.operator.get_binding_reports(subject))
    out.print_result({"bindings": reports}, format_binding_reports(reports))


@manage_bindings.command("suspend")
@click.argument("subject", type=parse_subject)
@option("--reason", required=True, help="Shown to the publisher, and to nobody else.")
@index_options
@output_options
def suspend_subject(subject: Subject, reason: str, settings: Settings, out: Output) -> None:
    """Suspend a subject. Its publisher cannot undo that, not even with a new key.

    \b
    Example:
      firsthop bindings suspend phish.example --reason "Reported for phishing"
    """
    run_with_services(settings, lambda services: services.operator.suspend_subject(subject, reason))
    out.print_result({"suspended": str(subject)}, f"Suspended {subject}.")


@manage_bindings.command("reinstate")
@click.argument("subject", type=parse_subject)
@index_options
@output_options
def reinstate_subject(subject: Subject, settings: Settings, out: Output) -> None:
    """End a suspension.

    \b
    Example:
      firsthop bindings reinstate phish.example
    """
    run_with_services(settings, lambda services: services.operator.reinstate_subject(subject))
    out.print_result({"reinstated": str(subject)}, f"Reinstated {subject}.")


@manage_bindings.command("revoke")
@click.argument("subject", type=parse_subject)
@option(
    "--target-type", type=normalize_media_type, metavar="MEDIA_TYPE", help="Only the binding of this type."
)
@index_options
@output_options
def revoke_bindings(subject: Subject, target_type: str | None, settings: Settings, out: Output) -> None:
    """Revoke a subject's bindings. An import does not restore them; its owner can publish again.

    \b
    Example:
      firsthop bindings revoke old.example
    """
    count = run_with_services(
        settings, lambda services: services.operator.revoke_bindings(subject, target_type)
    )
    out.print_result({"revoked": count}, f"Revoked {count} of {subject}.")


@manage_bindings.command("erase")
@click.argument("subject", type=parse_subject)
@index_options
@output_options
def erase_subject(subject: Subject, settings: Settings, out: Output) -> None:
    """Revoke a subject and remove its data. This also releases a platform name from its account.

    \b
    Example:
      firsthop bindings erase mailto:john@example.net
    """
    run_with_services(settings, lambda services: services.operator.erase_subject(subject))
    out.print_result({"erased": str(subject)}, f"Erased {subject}.")


@manage_bindings.command("bar")
@click.argument("did")
@index_options
@output_options
def bar_key(did: str, settings: Settings, out: Output) -> None:
    """Bar a publisher's key, and revoke all that it published.

    \b
    Example:
      firsthop bindings bar did:key:z6Mk…
    """
    count = run_with_services(settings, lambda services: services.operator.bar_key(did))
    out.print_result({"barred": did, "revoked": count}, f"Barred {did}, and revoked {count}.")
