"""The `status` and `history` commands."""

from collections.abc import Iterator

import click
import msgspec

from firsthop.cli.binding_reports import format_binding_reports
from firsthop.cli.options import output_options
from firsthop.cli.output import Output, format_table
from firsthop.cli.publisher.options import PublisherConfig, publisher_options, subject_type_option
from firsthop.client.audit import Auditor
from firsthop.core.errors import Reason, Unverifiable
from firsthop.core.formatting import format_time
from firsthop.core.reports import EventRecord, StatusReport


@click.command("status")
@click.argument("subject", required=False)
@subject_type_option
@publisher_options
@output_options
def show_status(subject: str | None, subject_type: str | None, config: PublisherConfig, out: Output) -> None:
    """List your key's bindings and delegations, with each one's status and next step.

    \b
    Example:
      firsthop status --index https://index.example
    """
    with config.open_publisher() as publisher:
        report = publisher.status(subject, subject_type=subject_type)
    out.print_result(report, _format_status(report, subject))


def _format_status(report: StatusReport, subject: str | None) -> Iterator[str]:
    yield f"Key {report.key}" + " is barred: make a new one with `firsthop key new`." * report.barred
    yield from format_binding_reports(report.bindings)
    for delegation in report.delegations:
        direction = (
            f"from {delegation.owner}" if delegation.delegate == report.key else f"to {delegation.delegate}"
        )
        expires_at = format_time(delegation.expires_at)
        yield f"{delegation.subject}: delegated {direction}, {delegation.status}, until {expires_at}"
    if not (report.bindings or report.delegations):
        yield f"It has nothing here{f' for {subject}' if subject else ''}. Next: `firsthop publish`."


@click.command("history")
@click.argument("subject", required=False)
@subject_type_option
@publisher_options
@output_options
def show_history(subject: str | None, subject_type: str | None, config: PublisherConfig, out: Output) -> None:
    """List every change to your subjects, and prove that each is in the index's log.

    \b
    Example:
      firsthop history orders@moon-bakery.example --index https://index.example
    """
    with config.open_publisher() as publisher:
        receipts = publisher.history(subject, subject_type=subject_type)
    with Auditor(config.index, index_key=config.index_key, network=config.network) as auditor:
        auditor.audit(receipts)
    try:
        records = [msgspec.json.decode(receipt.record, type=EventRecord) for receipt in receipts]
    except ValueError as error:
        raise Unverifiable(f"a receipt holds no record: {error}", reason=Reason.MALFORMED) from None
    rows = [
        (
            receipt.position,
            format_time(record.time),
            record.event,
            record.subject or "",
            record.note or record.target_url or "",
        )
        for receipt, record in zip(receipts, records, strict=True)
    ]
    out.print_result(
        {"events": records, "receipts": receipts},
        [
            *format_table(("LEAF", "TIME", "EVENT", "SUBJECT", ""), rows),
            f"{len(rows)} proved to be in the log.",
        ],
    )
