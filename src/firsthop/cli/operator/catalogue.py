"""The `firsthop catalogue` commands."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import click

from firsthop.cli.config import index_options, open_index, run_with_services
from firsthop.cli.operator.catalogue_add import add_entries, print_update_result
from firsthop.cli.options import option, output_options
from firsthop.cli.output import GITHUB_PAGES_HINT, Output, format_table
from firsthop.core.formatting import format_count
from firsthop.core.urls import normalize_index_url
from firsthop.index.catalogue import builds, local_entries
from firsthop.index.catalogue.export import export_catalogue
from firsthop.index.catalogue.sources import list_source_statuses
from firsthop.index.services import Services
from firsthop.index.settings import Settings


@click.group("catalogue")
def manage_catalogue() -> None:
    """Manage the capabilities that this index publishes, also while the server runs.

    \b
    Example:
      firsthop catalogue add tools.jsonl --data /var/lib/firsthop
    """


manage_catalogue.add_command(add_entries)


@manage_catalogue.command("list")
@index_options
@output_options
def list_entries(settings: Settings, out: Output) -> None:
    """List this index's own entries.

    \b
    Example:
      firsthop catalogue list --json
    """
    entry_list = run_with_services(
        settings, lambda services: services.index.db.run_read_transaction(local_entries.list_entries)
    )

    def format_lines() -> Iterator[str]:
        summaries = (
            (listed.id, local_entries.decode_entry_summary(listed.entry)) for listed in entry_list.entries
        )
        rows = (
            (entry_id, summary.name[:60], summary.server[:40], summary.description[:60])
            for entry_id, summary in summaries
        )
        yield from format_table(("ID", "NAME", "SERVER", "DESCRIPTION"), rows)

    out.print_result(entry_list, format_lines())


@manage_catalogue.command("sources")
@index_options
@output_options
def list_sources(settings: Settings, out: Output) -> None:
    """List the URLs that entries come from, and the result of their last refresh.

    \b
    Example:
      firsthop catalogue sources
    """
    statuses = run_with_services(
        settings, lambda services: services.index.db.run_read_transaction(list_source_statuses)
    )
    rows = (
        (
            status.url,
            status.entries,
            f"{status.refresh_seconds:.0f}s" if status.refresh_seconds else "none",
            status.read_at,
            status.error or "",
        )
        for status in statuses
    )
    out.print_result(
        {"sources": statuses}, format_table(("URL", "ENTRIES", "REFRESH", "READ", "ERROR"), rows)
    )


@manage_catalogue.command("remove")
@click.argument("names", metavar="[NAME|ID]...", nargs=-1)
@option("--server", metavar="NAME", help="Among this server's entries; with no NAME, all of them.")
@option("--source", metavar="URL", help="Remove this source and its entries.")
@index_options
@output_options
def remove_entries(
    names: tuple[str, ...], server: str | None, source: str | None, settings: Settings, out: Output
) -> None:
    """Remove entries, all or none.

    \b
    Example:
      firsthop catalogue remove get_forecast --server weather
      firsthop catalogue remove --source https://tools.example/mcp
    """
    if bool(source) == bool(names or server):
        raise click.UsageError("name entries or a --server, or else a --source")
    index = open_index(settings)
    with closing(index.db), out.show_progress("Removing and signing"):
        result = (
            Services(index).sources.remove_source(source)
            if source
            else local_entries.remove_entries(index, names, server or None)
        )
    print_update_result(out, result)


@manage_catalogue.command("resign")
@index_options
@output_options
def resign_catalogue(settings: Settings, out: Output) -> None:
    """Sign the catalogue again at the current time, after the host's clock was ahead.

    \b
    Example:
      firsthop catalogue resign --data /var/lib/firsthop
    """
    index = open_index(settings)
    with closing(index.db):
        generated_at = builds.format_generated_at(builds.reset_timestamp(index))
    out.print_result({"generatedAt": generated_at}, f"Signed the catalogue at {generated_at}.")


@manage_catalogue.command("export")
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
@option("--url", metavar="URL", help="Where the directory will be served.  [default: the index's public URL]")
@index_options
@output_options
def export_site(directory: Path, url: str | None, settings: Settings, out: Output) -> None:
    """Write the signed catalogue as a static site, for any web host.

    \b
    Example:
      firsthop catalogue export public --url https://tools.example
    """
    index = open_index(settings)
    with closing(index.db), out.show_progress("Exporting"):
        if not (url or index.identity.url_is_configured):
            raise click.UsageError("say with --url where the directory will be served: the files name it")
        site = export_catalogue(index, directory, normalize_index_url(url or index.identity.url))
    lines = [
        f"Wrote {format_count(site.entries, 'entry', 'entries')} to {directory}.",
        f"Serve it at {site.url}, with its .well-known directory.",
        GITHUB_PAGES_HINT,
        f"Clients will reject it as too old after {site.too_old_at}. Export it again before then.",
    ]
    out.print_result(site, lines)
