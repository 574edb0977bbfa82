"""The `firsthop catalogue add` command."""

import asyncio
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import click

from firsthop.cli.config import index_options, run_with_services
from firsthop.cli.options import Duration, option, output_options
from firsthop.cli.output import Output
from firsthop.core.errors import MalformedRequest, Problem
from firsthop.core.urls import parse_origin
from firsthop.files import open_utf8_file
from firsthop.index.catalogue.local_entries import CatalogueUpdateResult, SourceNotice
from firsthop.index.catalogue.source_storage import SourceContent, get_file_source
from firsthop.index.catalogue.url_reader import SourceOptions
from firsthop.index.services import Services
from firsthop.index.settings import Settings

_FILE_SUFFIXES = (".json", ".jsonl", ".ndjson", ".jwt")
_HEADER = re.compile(r"([!#$%&'*+.^`|~\w-]+):[ \t]*(\S[ -~]*)", re.ASCII)
_EXIT_UNREACHABLE = 3
_MAX_NOTICES_PER_KIND = 20


class _Header(click.ParamType[tuple[str, str]]):
    """`Name: value`. The error message omits the text, which is a secret."""

    name = "header"
    envvar_list_splitter = "\n"

    def convert(
        self, value: str, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[str, str]:
        if not (match := _HEADER.fullmatch(value.strip())):
            self.fail("expected 'Name: value' in ASCII, such as 'X-API-Key: 1234'", param, ctx)
        return match[1], match[2]


@click.command("add")
@click.argument("locations", metavar="FILE|DIRECTORY|URL...", nargs=-1, required=True)
@option("--server", metavar="NAME", help="Default server name for the entries of a file.")
@option("--refresh", type=Duration(), help="Refresh interval for a URL; `none` disables it.")
@option(
    "--source-token", metavar="TOKEN", help="Bearer token for the URL. Stored for refreshes, never published."
)
@option(
    "--source-header",
    "source_headers",
    type=_Header(),
    multiple=True,
    metavar="'NAME: VALUE'",
    help="Like --source-token, for any header.",
)
@option(
    "--publish-values",
    is_flag=True,
    help="Publish header, environment and query values, which may be secrets.",
)
@index_options
@output_options
def add_entries(
    locations: tuple[str, ...],
    server: str | None,
    refresh: float | None,
    source_token: str | None,
    source_headers: tuple[tuple[str, str], ...],
    publish_values: bool,
    settings: Settings,
    out: Output,
) -> int:
    """Add or update entries: from JSON, JSON Lines, MCP servers, registry lists, A2A cards or AI Catalogs.

    If a named file or URL is unreadable, nothing is added. Each skipped item is reported.

    \b
    Example:
      firsthop catalogue add tools.jsonl cards/
      firsthop catalogue add https://tools.example/mcp --refresh 1h --source-token "$TOKEN"
    """
    locations = tuple(dict.fromkeys(locations))
    urls = [location for location in locations if "://" in location]
    if (server is not None and len(urls) == len(locations)) or (refresh is not None and not urls):
        raise click.UsageError("--server is for a file, and --refresh for a URL")
    credentials = dict(source_headers) | (
        {"Authorization": f"Bearer {source_token.strip()}"} if source_token else {}
    )
    if credentials and len({parse_origin(url.strip()) for url in urls}) > 1:
        raise click.UsageError("--source-token and --source-header are for the URLs of one origin")
    named_paths = [Path(location) for location in locations if location not in urls]
    paths, notices = _expand_paths(named_paths, settings.limits.catalogue_bytes)

    async def read_file(services: Services, path: Path) -> SourceContent:
        with out.show_progress(f"Reading {path.name}", path.stat().st_size) as advance:
            parsed = await services.sources.parse_lines(
                _read_lines(path, advance), server, publish_values=publish_values
            )
        return SourceContent(str(path), get_file_source(path), parsed)

    async def read_and_store(services: Services) -> CatalogueUpdateResult:
        contents, locations_by_label = [], {str(path): path for path in paths} | dict.fromkeys(urls)
        for number, (label, path) in enumerate(locations_by_label.items(), 1):
            if len(locations_by_label) > 1 and not out.json:
                out.print_message(f"[{number}/{len(locations_by_label)}] {label.partition('?')[0]}")
            try:
                if path:
                    contents.append(await read_file(services, path))
                else:
                    with out.show_progress("Fetching"):
                        options = SourceOptions(credentials, publish_values)
                        contents.append(
                            await services.sources.fetch_source(
                                label, 0 if refresh == math.inf else refresh, options, trusted=True
                            )
                        )
            except Problem as problem:
                if path is None or path in named_paths:
                    raise (
                        _prefix_problem(problem, label) if path and len(locations_by_label) > 1 else problem
                    ) from None
                notices.append(SourceNotice(label, "skipped", "the file", problem.detail))
        if not contents:
            causes = "".join(f"; {notice.source}: {notice.detail}" for notice in notices[:3])
            raise MalformedRequest(
                f"there is no readable {', '.join(_FILE_SUFFIXES)} file in {', '.join(locations)}{causes}"
            )
        with out.show_progress("Storing and signing"):
            return await asyncio.to_thread(services.sources.store_sources, contents)

    result = run_with_services(settings, read_and_store, create=True)
    result.notices += notices
    print_update_result(out, result)
    return _EXIT_UNREACHABLE if result.has_stale_entries else 0


def print_update_result(out: Output, result: CatalogueUpdateResult) -> None:
    """Print the notices, counts and warnings of `result`."""
    notice_counts = Counter[str]()
    for notice in result.notices:
        notice_counts[notice.kind] += 1
        if not out.json and notice_counts[notice.kind] <= _MAX_NOTICES_PER_KIND:
            out.print_message(f"{notice.kind.capitalize()}: {notice.source}: {notice.item}: {notice.detail}")
    for kind, count in notice_counts.items():
        if not out.json and count > _MAX_NOTICES_PER_KIND:
            out.print_message(
                f"{kind.capitalize()}: {count - _MAX_NOTICES_PER_KIND:,} more; --json lists all."
            )
    skipped = f", skipped {notice_counts['skipped']}" if notice_counts["skipped"] else ""
    counts = f"Added {result.added}, updated {result.updated}, removed {result.removed}{skipped}."
    out.print_result(result, f"{counts} Entries in the catalogue: {result.total}.")
    for warning in result.warnings:
        out.print_message(f"Warning: {warning}")


def _expand_paths(named_paths: Sequence[Path], max_bytes: int) -> tuple[list[Path], list[SourceNotice]]:
    """Return the distinct files to read, and a notice for each other file in a directory."""
    paths_by_target: dict[Path, Path] = {}
    notices = []
    for named_path in named_paths:
        for path in _iterate_files(named_path) if named_path.is_dir() else [named_path]:
            if path is not named_path and not (path.suffix.lower() in _FILE_SUFFIXES and path.is_file()):
                notices.append(
                    SourceNotice(
                        str(path), "skipped", "the file", f"it is not a {', '.join(_FILE_SUFFIXES)} file"
                    )
                )
            elif path.stat().st_size > max_bytes:
                raise MalformedRequest(f"{path} is over the limit of {max_bytes:,} bytes")
            else:
                paths_by_target.setdefault(path.resolve(), path)
    return list(paths_by_target.values()), notices


def _iterate_files(directory: Path) -> Iterator[Path]:
    """Hidden files and directories, such as .git and .vscode, are not read. .well-known is."""
    for path in sorted(directory.iterdir()):
        if not path.name.startswith(".") or path.name == ".well-known":
            yield from _iterate_files(path) if path.is_dir() and not path.is_symlink() else [path]


def _read_lines(path: Path, advance: Callable[[float], None]) -> Iterator[bytes]:
    with open_utf8_file(path) as file:
        while lines := [line.encode() for line in file.readlines(1 << 18)]:
            yield from lines
            advance(sum(map(len, lines)))


def _prefix_problem(problem: Problem, label: str) -> Problem:
    return type(problem)(f"{label}: {problem.detail}", reason=problem.reason, **problem.members)
