"""The part of `publish` that handles a proof with other keys: replace or keep them, and take over names."""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import click
import msgspec

from firsthop.cli.options import create_option_group, option
from firsthop.cli.output import Output
from firsthop.cli.publisher.options import format_proof_steps
from firsthop.client.publisher import Publisher
from firsthop.core.errors import MalformedRequest, Problem
from firsthop.core.reports import BindingReport, ControlReport
from firsthop.core.targets import Target
from firsthop.evidence.model import ProofStep


class _OtherKeys(msgspec.Struct, rename="camel"):
    other_keys: list[str]
    replacement_steps: list[ProofStep]


@dataclass
class KeyRecovery:
    """The publisher's choice about the proof's other keys, and the state of one `publish` command."""

    earlier_keys: str | None
    take_over: bool
    _control: ControlReport | None = None
    _has_printed_keys: bool = False

    def run_publish(
        self,
        out: Output,
        publisher: Publisher,
        subject: str,
        subject_type: str | None,
        publish: Callable[[], Target],
    ) -> Target:
        """Return `publish()`. If the choice is to replace, first require a proof without the other keys."""
        try:
            if self.earlier_keys == "replace" or (self.take_over and not self.earlier_keys):
                self._control = publisher.replace_keys(subject, subject_type=subject_type)
            return publish()
        except Problem as problem:
            if out.json or self._has_printed_keys or not (rejection := problem.parse_members(_OtherKeys)):
                raise
            self._has_printed_keys = True
            out.print_result(None, _format_other_keys(rejection.other_keys))
            if affected := problem.parse_members(ControlReport):
                out.print_result(None, _format_bindings("Replacing them stops", affected.bindings))
            else:
                out.print_result(None, _REPLACEMENT_WARNING)
            if self.earlier_keys or self.take_over:
                raise
            if not sys.stdin.isatty():
                out.print_result(None, _format_choices(rejection.replacement_steps))
                raise
        self.earlier_keys = click.prompt(
            "Replace these keys (if one is lost or stolen), or keep them",
            type=click.Choice(["replace", "keep"]),
            err=True,
        )
        return self.run_publish(out, publisher, subject, subject_type, publish)

    def finish_publish(self, out: Output, publisher: Publisher, target: Target) -> dict[str, Any]:
        """Report other keys and their bindings, take those over if asked, and return the JSON members."""
        control = self._control
        if control is None and (self.earlier_keys or target.owner_changed_at == target.issued_at):
            # The binding is published, so a failure here, as with an older index, must not fail the command.
            with suppress(Problem):
                control = publisher.get_control(target.subject, subject_type=target.subject_type)
        if control is None:
            return {}
        published = target.subject, target.target_type
        others = [report for report in control.bindings if (report.subject, report.target_type) != published]
        stopped = [report for report in others if report.status == "unverifiable"]
        lines = [
            *_format_other_keys(control.other_keys),
            *_format_bindings("Other keys published", others),
        ]
        for line in lines:
            out.print_message(line)
        taken_over = []
        if stopped and (self.take_over or _confirm_take_over(out)):
            for report in stopped:
                try:
                    taken_over.append(publisher.take_over(report))
                    out.print_message(f"Took over {report.subject} → {report.target_url}")
                except MalformedRequest as problem:  # its end date has passed
                    out.print_message(f"Skipped {report.subject}: {problem.detail}")
        elif stopped:
            out.print_message(
                "To publish the unverifiable ones under your key, run this again with --take-over."
            )
        return {"otherKeys": control.other_keys, "otherBindings": others, "takenOver": taken_over}


_REPLACEMENT_WARNING = (
    "Replacing them stops every name that they published under this proof. Once your key is proved, those\n"
    "names are listed, and you can take them over.\n"
)

recovery_options = create_option_group(
    "recovery",
    KeyRecovery,
    option(
        "--earlier-keys",
        type=click.Choice(["replace", "keep"]),
        help="If the proof lists other keys: replace them (a lost key), or keep them.",
    ),
    option("--take-over", is_flag=True, help="Replace them, and publish their other bindings with your key."),
)


def _confirm_take_over(out: Output) -> bool:
    question = "Publish the unverifiable ones under your key, with the targets shown?"
    return sys.stdin.isatty() and not out.json and click.confirm(question, err=True)


def _format_other_keys(keys: list[str]) -> Iterator[str]:
    if keys:
        yield "The proof also lists these keys, and each can change or take back every name under it:"
        yield from (f"    {key}" for key in keys)


def _format_bindings(heading: str, reports: list[BindingReport]) -> Iterator[str]:
    if reports:
        yield f"{heading} these bindings:"
        yield from (f"    {report.subject} → {report.target_url}: {report.status}" for report in reports)


def _format_choices(replacement_steps: list[ProofStep]) -> Iterator[str]:
    yield "To replace them, because one is lost or stolen (--earlier-keys replace):\n"
    yield from format_proof_steps(replacement_steps)
    yield "To keep them (--earlier-keys keep):\n"
