"""The `recheck` command."""

from collections.abc import Iterator

import click

from firsthop.cli.options import output_options
from firsthop.cli.output import Output
from firsthop.cli.publisher.options import PublisherConfig, get_default_key_path, publisher_options
from firsthop.client.publisher import Publisher
from firsthop.core.errors import Reason, Unavailable
from firsthop.core.formatting import format_time
from firsthop.core.keys import PrivateKey
from firsthop.core.reports import RecheckReport


@click.command("recheck")
@click.argument("subject")
@publisher_options
@output_options
def recheck_proof(subject: str, config: PublisherConfig, out: Output) -> None:
    """Have the index fetch a domain's or a did:web's proof now. This needs no key.

    To withdraw a key at once, remove it from the proof, and then run this command.

    \b
    Example:
      firsthop recheck moon-bakery.example --index https://index.example
    """
    has_key = config.key != get_default_key_path() or config.key.exists()
    key = config.key if has_key else PrivateKey.generate()
    with Publisher(config.index, key, network=config.network) as publisher:
        report = publisher.recheck_proof(subject)
    if report.result == "unknown":
        raise Unavailable(
            f"could not check the proof of {report.anchor}, so nothing changed: {report.finding}",
            reason=Reason.EVIDENCE_UNREACHABLE,
        )
    out.print_result(report, _format_report(report))


def _format_report(report: RecheckReport) -> Iterator[str]:
    if report.result == "found":
        yield f"The proof of {report.anchor} authorizes only these keys at this index:"
        yield from (f"  {key}" for key in report.keys)
    elif report.result == "removed":
        yield f"No proof of {report.anchor} authorizes a key at this index."
    else:
        yield f"The host of {report.anchor} returns status 403 or an HTML page instead of the proof."
        if report.removed_at:
            yield f"If that continues, its keys stay authorized until {format_time(report.removed_at)}."
        yield "To withdraw them at once, serve a proof that lists no key, and run this command again."
