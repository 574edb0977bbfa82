"""The `inspect` command."""

import asyncio
from collections.abc import Iterator
from pathlib import Path

import click

from firsthop.cli.client.trust_options import trust_options
from firsthop.cli.options import network_options, option, output_options
from firsthop.cli.output import Output
from firsthop.client import inspection
from firsthop.client.descriptor_checks import Trust
from firsthop.core.limits import DEFAULT_LIMITS, Limits
from firsthop.net.http import Fetcher
from firsthop.net.policy import NetworkPolicy


@click.command("inspect")
@click.argument("location", metavar="FILE|URL", type=click.Path(dir_okay=False))
@option(
    "--timeout",
    type=click.FloatRange(0, 3600, min_open=True),
    default=DEFAULT_LIMITS.fetch_seconds,
    show_default=True,
    help="Seconds to wait for each request.",
)
@trust_options
@network_options
@output_options
def inspect_descriptor(
    location: str, timeout: float, trust: Trust, network: NetworkPolicy, out: Output
) -> None:
    """Identify a descriptor's format, and report its errors.

    Reads A2A cards, AI Catalogs and ARD manifests, MCP server cards and server.json, AgentFacts and DID
    documents, and checks their signatures. It calls no agent:
    a valid descriptor does not prove that it works.

    \b
    Example:
      firsthop inspect https://moon-bakery.example/.well-known/agent-card.json
      firsthop inspect card.json --trust-key signer.jwk --require-signature
    """
    source = location.strip() if "://" in location else Path(location)
    if isinstance(source, Path) and not source.exists():
        raise click.BadParameter(
            f"there is no file {location}. A URL starts with https://; for a name, use `firsthop resolve`."
        )
    result = asyncio.run(_inspect_source(source, trust, network, Limits(fetch_seconds=timeout)))
    out.print_result(result.to_document(), _format_inspection(result))


async def _inspect_source(
    source: str | Path, trust: Trust, network: NetworkPolicy, limits: Limits
) -> inspection.Inspection:
    fetcher = Fetcher(network, limits)
    try:
        return await inspection.inspect_location(fetcher, source, trust, limits)
    finally:
        await fetcher.aclose()


def _format_inspection(result: inspection.Inspection) -> Iterator[str]:
    summary = result.summary
    rows = [(name, summary.get(name)) for name in ("kind", "format", "name", "version", "advice")]
    for endpoint in summary.get("endpoints", ()):
        protocol = " ".join(filter(None, (endpoint["protocol"], endpoint["transport"])))
        rows.append(("endpoint" if endpoint["safe"] else "unsafe", f"{endpoint['url']}  {protocol}"))
    rows.append(("offers", ", ".join(summary.get("capabilities", ()))))
    rows += [("entry", f"{entry['identifier']}  {entry['type']}") for entry in summary.get("entries", ())]
    rows += [("checked", finding) for finding in result.verification.checked]
    rows += [("asserted", finding) for finding in result.verification.asserted]
    rows += [("warning", warning) for warning in result.warnings]
    # Collapse whitespace, so that a newline in a value cannot forge an output row.
    return (f"{label:<10}{' '.join(str(value).split())}" for label, value in rows if value)
