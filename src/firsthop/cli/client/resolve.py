"""The `resolve` command, and the resolver options that it shares with `search` and `mcp`."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import msgspec

from firsthop.cli.client.trust_options import trust_options
from firsthop.cli.options import EXISTING_FILE, create_option_group, network_options, option, output_options
from firsthop.cli.output import Output
from firsthop.client.resolver import Policy, Resolution, Resolver, Trust
from firsthop.client.resolver.config import (
    DEFAULT_CONCURRENCY,
    PATH_STRATEGIES,
    PathStrategy,
    parse_per_index_values,
    parse_replica_arguments,
)
from firsthop.client.tracing import Hop
from firsthop.core.errors import FileError, Problem, Unavailable
from firsthop.core.subjects import SUBJECT_TYPES
from firsthop.files import open_utf8_file
from firsthop.net.policy import NetworkPolicy


class _Trace(msgspec.Struct):
    hops: list[Hop]


def _build_resolver_arguments(
    index: tuple[str, ...],
    index_key: tuple[str, ...],
    index_token: tuple[str, ...],
    index_replica: tuple[str, ...],
    timeout: float | None,
) -> dict[str, Any]:
    return {
        "index": index,
        "index_key": parse_per_index_values(index_key),
        "index_token": parse_per_index_values(index_token),
        "index_replicas": parse_replica_arguments(index_replica),
        "timeout": timeout,
    }


registry_options = create_option_group(
    "resolver_arguments",
    _build_resolver_arguments,
    option("--index", multiple=True, metavar="URL", help="A registry. Several are queried in order."),
    option(
        "--index-key", multiple=True, metavar="[URL=]KEY", help="An index's key, used instead of the pin."
    ),
    option("--index-token", multiple=True, metavar="[URL=]TOKEN", help="The token of a private index."),
    option(
        "--index-replica",
        multiple=True,
        metavar="[URL=]URL",
        help="Another URL of an index, used when it fails.",
    ),
    option(
        "--timeout",
        type=click.FloatRange(0, min_open=True),
        metavar="SECONDS",
        help="Timeout of the whole resolve.  [default: 10]",
    ),
)
"""Passes `resolver_arguments`, the keyword arguments of a Resolver, to the command."""


def _build_policy(
    paths: PathStrategy | None, recheck: bool, signed_only: bool, unsafe_fail_open: bool
) -> Policy:
    return Policy(
        paths=paths, recheck=recheck, allow_unsigned=not signed_only, unsafe_fail_open=unsafe_fail_open
    )


policy_options = create_option_group(
    "policy",
    _build_policy,
    option(
        "--paths",
        type=click.Choice(PATH_STRATEGIES, case_sensitive=False),
        help="[default: direct-first, or registry-first with --no-fetch]",
    ),
    option("--recheck", is_flag=True, help="Check a binding against the subject's own proof too."),
    option("--signed-only", is_flag=True, help="Refuse registries that sign nothing."),
    option(
        "--unsafe-fail-open",
        is_flag=True,
        help="Use a direct answer although an index cannot be reached. It may have been revoked.",
    ),
)
"""Passes `policy`, a Policy with the default `trust`, to the command."""


@click.command("resolve")
@click.argument("subjects", metavar="SUBJECT...", nargs=-1)
@option("--subjects-file", type=EXISTING_FILE, help="A file with one subject on each line.")
@option(
    "--concurrency",
    type=click.IntRange(1),
    default=DEFAULT_CONCURRENCY,
    show_default=True,
    help="Concurrent resolves of a list.",
)
@registry_options
@option("--no-fetch", is_flag=True, help="Stop at the pointer.")
@option(
    "--subject-type",
    type=click.Choice(SUBJECT_TYPES, case_sensitive=False),
    help="Distinguishes an agent-name from an email.",
)
@option("--target-type", metavar="MEDIA_TYPE", help="Selects the target of this media type.")
@option("--explain", is_flag=True, help="Draw the hops as a tree, with timings.")
@policy_options
@trust_options
@network_options
@output_options
def resolve_subject(
    subjects: tuple[str, ...],
    subjects_file: Path | None,
    concurrency: int,
    resolver_arguments: dict[str, Any],
    no_fetch: bool,
    subject_type: str | None,
    target_type: str | None,
    explain: bool,
    policy: Policy,
    trust: Trust,
    network: NetworkPolicy,
    out: Output,
) -> int:
    """Resolve an identity to a verified descriptor, and list what was checked or only asserted.

    SUBJECT is a domain, name@domain, mailto:, https://, urn:, did:, spiffe:// or github:owner/repo.
    With several, or - for a list on standard input, each gets its own result or error.

    \b
    Examples:
      firsthop resolve orders@moon-bakery.example --index https://index.example
      firsthop resolve moon-bakery.example --explain
      firsthop resolve --subjects-file agents.txt --index https://index.example --json
    """
    if not (subjects or subjects_file):
        raise click.UsageError("Missing argument 'SUBJECT'.")
    with Resolver(
        **resolver_arguments, policy=msgspec.structs.replace(policy, trust=trust), network=network
    ) as resolver:
        results = resolver.resolve_many(
            _read_subjects(subjects, subjects_file),
            fetch=not no_fetch,
            subject_type=subject_type,
            target_type=target_type,
            concurrency=concurrency,
        )
    if subjects_file or len(subjects) > 1 or subjects == ("-",):
        return _print_result_list(results, explain, out)
    result = results[subjects[0]]
    if isinstance(result, Problem):
        if explain and not out.json:
            out.print_result(None, _format_hop_tree(_get_hops(result)))
        raise result
    tree_lines = ["", result.subject, *_format_hop_tree(result.hops)] if explain else []
    out.print_result(result.to_json(), [*_format_resolution(result), *tree_lines])
    return 0


def _read_subjects(arguments: Sequence[str], file: Path | None) -> list[str]:
    subjects = [argument for argument in arguments if argument != "-"]
    if file:
        with open_utf8_file(file) as lines:
            subjects += _parse_subject_lines(lines)
    if "-" in arguments:
        try:
            subjects += _parse_subject_lines(sys.stdin.buffer.read().decode("utf-8-sig").splitlines())
        except UnicodeDecodeError:
            raise FileError("standard input is not UTF-8 text") from None
    return subjects


def _parse_subject_lines(lines: Iterable[str]) -> list[str]:
    return [line for line in map(str.strip, lines) if line and not line.startswith("#")]


def _print_result_list(results: Mapping[str, Resolution | Problem], explain: bool, out: Output) -> int:
    """Print `results`, and return the highest exit status that any of them has alone."""
    documents: list[dict[str, Any]] = []
    lines: list[str] = []
    for subject, result in results.items():
        printable_subject = subject.encode(errors="backslashreplace").decode()
        if isinstance(result, Problem):
            documents.append({"subject": printable_subject, "error": result.document()})
            lines += format_rows({"subject": [subject], "error": [f"{result.code}: {result.detail}"]})
        else:
            documents.append({"subject": printable_subject, "resolution": result.to_json()})
            lines += _format_resolution(result)
        lines += [*(_format_hop_tree(_get_hops(result)) if explain else ()), ""]
    out.print_result({"results": documents}, lines)
    errors = [result for result in results.values() if isinstance(result, Problem)]
    out.print_message(f"Resolved {len(results) - len(errors):,} of {len(results):,}.")
    return 3 if any(isinstance(error, Unavailable) for error in errors) else int(bool(errors))


def _get_hops(result: Resolution | Problem) -> Sequence[Hop]:
    trace = result.parse_members(_Trace) if isinstance(result, Problem) else result
    return trace.hops if trace else ()


def _format_resolution(resolution: Resolution) -> Iterator[str]:
    target, descriptor, endpoint = resolution.target, resolution.descriptor, resolution.endpoint
    signature_note = (
        "" if resolution.path == "direct" else " (signed)" if resolution.signed else " (UNSIGNED)"
    )
    rows: dict[str, Sequence[object]] = {
        "subject": [f"{resolution.subject} ({resolution.subject_type})"],
        "target": [
            f"{target.target_url} ({target.target_type}{', a gateway' * (target.method == 'gateway')})"
        ],
        "descriptor": [f"{descriptor.name} ({descriptor.format})"] if descriptor else [],
        "endpoint": [f"{endpoint.url} {endpoint.protocol} {endpoint.transport}"] if endpoint else [],
        "agents": resolution.agents,
        "path": [f"{resolution.path}: {resolution.source}{signature_note}"],
        "also": [
            f"{alternative.target_url} ({alternative.target_type})" for alternative in resolution.alternatives
        ],
        "checked": resolution.checked,
        "asserted": resolution.asserted,
        "notice": resolution.notices,
    }
    return format_rows(rows)


def format_rows(rows: Mapping[str, Sequence[object]]) -> Iterator[str]:
    """Yield one labelled line for each value in `rows`."""
    for label, values in rows.items():
        for value in values:
            yield f"{label:<12}{_collapse_whitespace(value)}"


def _format_hop_tree(hops: Sequence[Hop], indent: str = "") -> Iterator[str]:
    for hop_number, hop in enumerate(hops, 1):
        branch, child_indent = ("└─ ", "   ") if hop_number == len(hops) else ("├─ ", "│  ")
        yield (
            indent
            + branch
            + _collapse_whitespace(f"{hop.action} {hop.where} → {hop.outcome} ({hop.milliseconds:.1f} ms)")
        )
        yield from _format_hop_tree(hop.hops, indent + child_indent)


def _collapse_whitespace(value: object) -> str:
    """Remove newlines, with which untrusted text could forge an output row."""
    return " ".join(str(value).split())
