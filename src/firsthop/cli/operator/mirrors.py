"""The `firsthop mirrors` commands."""

import asyncio
import math
from collections.abc import Iterator

import click

from firsthop.cli.config import index_options, run_with_services
from firsthop.cli.options import Duration, option, output_options
from firsthop.cli.output import Output, format_table
from firsthop.core.formatting import format_count
from firsthop.index.mirrors.manager import MirrorOptions, MirrorStatus
from firsthop.index.settings import Settings


@click.group("mirrors")
def manage_mirrors() -> None:
    """Mirror MCP registries into this index's catalogue, also while the server runs.

    \b
    Example:
      firsthop mirrors add https://registry.example --data /var/lib/firsthop
    """


@manage_mirrors.command("add")
@click.argument("url")
@option(
    "--allow", multiple=True, metavar="PATTERN", help="Mirror only names that match, such as 'com.acme/*'."
)
@option("--deny", multiple=True, metavar="PATTERN", help="Skip names that match. It overrides --allow.")
@option("--refresh", type=Duration(), default="1h", show_default=True, help="Refresh interval, or `none`.")
@option("--registry-token", metavar="TOKEN", help="A bearer token for the registry. It is stored encrypted.")
@option("--publish-values", is_flag=True, help="Publish header, environment and query values.")
@index_options
@output_options
def add_mirror(
    url: str,
    allow: tuple[str, ...],
    deny: tuple[str, ...],
    refresh: float,
    registry_token: str | None,
    publish_values: bool,
    settings: Settings,
    out: Output,
) -> None:
    """Mirror the registry at URL now and on a schedule, or replace the options of its mirror.

    \b
    Example:
      firsthop mirrors add https://registry.example --deny 'io.github.*'
    """
    options = MirrorOptions(
        url, 0 if refresh == math.inf else refresh, allow, deny, registry_token, publish_values
    )
    with out.show_progress("Mirroring") as advance:
        status = run_with_services(
            settings, lambda services: services.mirrors.add_mirror(options, advance), create=True
        )
    out.print_result(status, _format_run(status))


@manage_mirrors.command("refresh")
@click.argument("url")
@option("--full", is_flag=True, help="Read the whole list, and remove what it no longer has.")
@index_options
@output_options
def refresh_mirror(url: str, full: bool, settings: Settings, out: Output) -> None:
    """Read a registry's changes now, or resume an interrupted walk.

    \b
    Example:
      firsthop mirrors refresh https://registry.example
    """
    with out.show_progress("Mirroring") as advance:
        status = run_with_services(
            settings,
            lambda services: services.mirrors.refresh_mirror(url, full=full, report_progress=advance),
        )
    out.print_result(status, _format_run(status))


@manage_mirrors.command("list")
@index_options
@output_options
def list_mirrors(settings: Settings, out: Output) -> None:
    """List the mirrors in order of precedence, with the result of their last run.

    \b
    Example:
      firsthop mirrors list --json
    """
    statuses = run_with_services(settings, lambda services: services.mirrors.list_statuses())
    rows = (
        (
            status.url,
            status.entries,
            f"{status.refresh_seconds:.0f}s" if status.refresh_seconds else "none",
            status.read_at or "never",
            status.error or "",
        )
        for status in statuses
    )
    out.print_result(
        {"mirrors": statuses}, format_table(("URL", "ENTRIES", "REFRESH", "READ", "ERROR"), rows)
    )


@manage_mirrors.command("remove")
@click.argument("url")
@index_options
@output_options
def remove_mirror(url: str, settings: Settings, out: Output) -> None:
    """Remove a mirror and its servers.

    \b
    Example:
      firsthop mirrors remove https://registry.example
    """
    result = run_with_services(
        settings, lambda services: asyncio.to_thread(services.mirrors.remove_mirror, url)
    )
    out.print_result(result, f"Removed the mirror and {format_count(result.removed, 'entry', 'entries')}.")


def _format_run(status: MirrorStatus) -> Iterator[str]:
    run = status.last_run
    yield (
        f"Read {format_count(run.read, 'version', 'versions')}: {run.changed:,} changed, "
        f"{run.skipped:,} skipped. Entries from {status.url}: {status.entries:,}."
    )
    yield from run.notices
    if any(notice.startswith("withheld") for notice in run.notices):
        yield "If these values are public, add the mirror again with --publish-values."
