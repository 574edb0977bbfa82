"""Options, evidence prompts and output shared by the publisher's commands."""

import re
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import click
import msgspec

from firsthop.cli.options import NETWORK_OPTIONS, NEW_PATH, create_option_group, option
from firsthop.cli.output import GITHUB_PAGES_HINT, Output
from firsthop.client.publisher import Publisher
from firsthop.client.state import get_home_directory
from firsthop.core.errors import Problem
from firsthop.core.formatting import format_time, to_utc_datetime
from firsthop.core.subjects import SUBJECT_TYPES
from firsthop.core.targets import Target
from firsthop.evidence.model import ProofStep
from firsthop.net.policy import NetworkPolicy

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400, "y": 365 * 86400}
_POLL_INTERVAL_SECONDS = 3


class _EvidenceRequest(msgspec.Struct):
    steps: list[ProofStep]


def get_default_key_path() -> Path:
    """Return the key file that is used when --key is not given."""
    return get_home_directory() / "publisher.key"


@dataclass(frozen=True)
class PublisherConfig:
    """The index, key file and network settings from the command line."""

    index: str
    key: Path
    index_key: str | None
    network: NetworkPolicy

    def open_publisher(self) -> Publisher:
        """Create a Publisher. Raise MalformedRequest if the key file or the index URL is invalid."""
        return Publisher(self.index, self.key, index_key=self.index_key, network=self.network)


def _build_publisher_config(
    index: str, key: Path | None, index_key: str | None, **network: Any
) -> PublisherConfig:
    return PublisherConfig(index, key or get_default_key_path(), index_key, NetworkPolicy(**network))


publisher_options = create_option_group(
    "config",
    _build_publisher_config,
    option("--index", required=True, metavar="URL", help="The index."),
    option("--key", type=NEW_PATH, metavar="FILE", help="Your key.  [default: FIRSTHOP_HOME/publisher.key]"),
    option("--index-key", metavar="KEY", help="The index's key, used instead of the pin."),
    *NETWORK_OPTIONS,
)
subject_type_option = option(
    "--subject-type",
    type=click.Choice(SUBJECT_TYPES, case_sensitive=False),
    help="Distinguishes an agent-name from an email.",
)
target_type_option = option("--target-type", metavar="MEDIA_TYPE", help="Only the binding of this type.")


@dataclass(frozen=True)
class EvidenceHandler:
    """Handles missing evidence: prompts for a mailed code, prints instructions, or polls for a proof."""

    credential: str | None
    timeout_seconds: float

    def run_write[T](self, out: Output, write: Callable[[str | None], T]) -> T:
        """Return `write(credential)`, retrying while evidence can still arrive. Raise its last Problem."""
        credential, deadline, printed_instructions = (
            self.credential,
            time.monotonic() + self.timeout_seconds,
            False,
        )
        while True:
            try:
                return write(credential)
            except Problem as problem:
                request = problem.parse_members(_EvidenceRequest)
                if request is None or not (steps := request.steps):
                    raise
                if steps[0].kind == "mail-code" and not credential and sys.stdin.isatty() and not out.json:
                    out.print_message(problem.detail)
                    credential = click.prompt("Code", err=True)
                    continue
                will_retry = steps[0].kind not in ("mail-code", "token") and time.monotonic() < deadline
                if not (printed_instructions or out.json):
                    out.print_result(None, _format_instructions(steps, will_retry))
                    sys.stdout.flush()
                printed_instructions = True
                if not will_retry:
                    raise
            time.sleep(_POLL_INTERVAL_SECONDS)


def _build_evidence_handler(
    code: str | None, token: str | None, token_file: Any, wait: float
) -> EvidenceHandler:
    return EvidenceHandler(code or token or (token_file and token_file.read()), wait)


evidence_options = create_option_group(
    "evidence",
    _build_evidence_handler,
    option("--code", help="The code that the index mailed."),
    option("--token", help="An OIDC token or a JWT-SVID. In GitHub Actions one is fetched for you."),
    option(
        "--token-file",
        type=click.File(encoding="utf-8-sig", errors="replace"),
        help="The same, from a file or from -.",
    ),
    option("--wait", type=float, default=0, metavar="SECONDS", help="Keep checking for the proof this long."),
)


def format_proof_steps(steps: list[ProofStep]) -> Iterator[str]:
    """Yield the summary, location and content of each of the alternative `steps`."""
    for step_index, step in enumerate(steps):
        summary = f"Or {step.summary[:1].lower()}{step.summary[1:]}" if step_index else step.summary
        yield f"{summary}:\n\n    {step.where}\n"
        if step.content:
            yield "\n".join(f"    {line}" for line in step.content.splitlines()) + "\n"
        if step.where.startswith("https://") and "/.well-known/" in step.where:
            yield GITHUB_PAGES_HINT + "\n"


def _format_instructions(steps: list[ProofStep], will_retry: bool) -> Iterator[str]:
    yield from format_proof_steps(steps)
    if steps[0].kind == "mail-code":
        yield "Then run this command again with --code CODE."
        yield "If you meant an agent's name at a domain of yours, run it with --subject-type agent-name."
    elif steps[0].kind == "token":
        yield "Then run this command again with --token-file FILE."
    else:
        yield "Waiting for it…" if will_retry else "Then run this command again, or add --wait 600."


class TimeParameter(click.ParamType[datetime]):
    """A time, given as a duration from now, a date or an RFC 3339 timestamp."""

    name = "time"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> datetime:
        """Return `value` as a UTC datetime. Raise click.BadParameter if it has none of those forms."""
        text = str(value).strip()
        try:
            if match := re.fullmatch(r"\+?(\d{1,9}) ?([smhdwy])", text.lower()):
                return to_utc_datetime(time.time() + int(match[1]) * _SECONDS_PER_UNIT[match[2]])
            parsed = datetime.fromisoformat(text.upper())
            return parsed.astimezone(UTC) if parsed.tzinfo else parsed.replace(tzinfo=UTC)
        except ValueError, OverflowError:
            self.fail(f"{text!r} is none of 90d, 12h, 2027-06-30 or 2027-06-30T12:00:00Z", param, ctx)


def print_bindings(out: Output, bindings: list[Target], empty_message: str = "") -> None:
    """Print one line for each of `bindings`, or `empty_message` if there are none."""

    def format_binding(target: Target) -> str:
        expiry = f" until {format_time(target.expires_at)}" if target.status == "active" else ""
        return f"{target.subject} → {target.target_url}: {target.status}{expiry}"

    out.print_result({"bindings": bindings}, list(map(format_binding, bindings)) or empty_message)
