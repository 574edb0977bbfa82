"""The `export` commands."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import click

from firsthop.cli.options import (
    EXISTING_FILE,
    NEW_PATH,
    create_option_group,
    network_options,
    option,
    output_options,
)
from firsthop.cli.output import GITHUB_PAGES_HINT, Output
from firsthop.cli.publisher.options import PublisherConfig, get_default_key_path
from firsthop.client.fleet.ard_export import export_ard
from firsthop.client.fleet.dns_export import export_dns
from firsthop.client.fleet.export import Export
from firsthop.client.fleet.manifest import Manifest
from firsthop.core.formatting import format_count
from firsthop.files import write_atomically
from firsthop.net.policy import NetworkPolicy

_MAX_SUBJECTS_PER_REASON = 10


@dataclass(frozen=True)
class _ExportRequest:
    file: Path
    domain: str
    include_unlisted: bool
    output: Path | None
    live_only: bool
    index: str | None
    index_key: str | None
    key: Path | None

    def run_export(self, build_export: Callable[..., Export], network: NetworkPolicy, out: Output) -> None:
        manifest, plan = Manifest.read(self.file), None
        if self.live_only:
            if not self.index:
                raise click.UsageError("--live-only needs --index")
            config = PublisherConfig(self.index, self.key or get_default_key_path(), self.index_key, network)
            with config.open_publisher() as publisher:
                plan = publisher.create_plan(manifest)
        export = build_export(manifest, self.domain, include_unlisted=self.include_unlisted, plan=plan)
        if self.output:
            with write_atomically(self.output, 0o644) as output_file:
                output_file.write(export.content.encode())
        out.print_result(export, () if self.output else export.content.splitlines())
        for line in _format_report(export):
            out.print_message(line)


_export_options = create_option_group(
    "request",
    _ExportRequest,
    click.argument("file", type=EXISTING_FILE),
    option("--domain", required=True, help="The domain whose agents to export."),
    option("--include-unlisted", is_flag=True, help="Let anyone enumerate names without list = true."),
    option("--output", type=click.Path(dir_okay=False, path_type=Path), help="The file.  [default: stdout]"),
    option(
        "--live-only", is_flag=True, help="Leave out what is not live at --index, such as a revoked name."
    ),
    option("--index", metavar="URL", help="The index, for --live-only."),
    option("--index-key", metavar="KEY", help="The index's key, used instead of the pin."),
    option("--key", type=NEW_PATH, metavar="FILE", help="Your key, for --live-only."),
)


@click.group("export")
def export_manifest() -> None:
    """Write one domain's agents from a manifest, for clients that use no index.

    \b
    Example:
      firsthop export ard agents.toml --domain moon-bakery.example
    """


@export_manifest.command("ard")
@_export_options
@network_options
@output_options
def export_ard_file(request: _ExportRequest, network: NetworkPolicy, out: Output) -> None:
    """Write /.well-known/ard.json, with the listed agents.

    \b
    Example:
      firsthop export ard agents.toml --domain moon-bakery.example --output site/.well-known/ard.json
    """
    request.run_export(export_ard, network, out)
    out.print_message(f"Serve it at https://{request.domain}/.well-known/ard.json. {GITHUB_PAGES_HINT}")


@export_manifest.command("dns")
@_export_options
@network_options
@output_options
def export_zone_records(request: _ExportRequest, network: NetworkPolicy, out: Output) -> None:
    """Write DNS-AID zone records: one for each agent name, and an index of the listed ones.

    \b
    Example:
      firsthop export dns agents.toml --domain moon-bakery.example --output agents.zone
    """
    request.run_export(export_dns, network, out)
    out.print_message(f"Put these records in the zone of {request.domain}, replacing any earlier export.")


def _format_report(export: Export) -> Iterator[str]:
    yield f"Exported {format_count(len(export.subjects), 'agent', 'agents')}."
    subjects_by_reason = defaultdict(list)
    for omission in export.omitted:
        subjects_by_reason[omission.reason].append(omission.subject)
    for reason, subjects in subjects_by_reason.items():
        hidden_count = len(subjects) - _MAX_SUBJECTS_PER_REASON
        suffix = f" and {hidden_count} more, which --json lists" if hidden_count > 0 else ""
        yield f"Left out {', '.join(subjects[:_MAX_SUBJECTS_PER_REASON])}{suffix}: {reason}"
    yield from (f"Warning: {warning}" for warning in export.warnings)
