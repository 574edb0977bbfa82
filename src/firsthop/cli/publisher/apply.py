"""The `apply` command."""

import sys
from collections.abc import Iterator
from pathlib import Path

import click
import msgspec

from firsthop.cli.options import EXISTING_FILE, option, output_options
from firsthop.cli.output import Output
from firsthop.cli.publisher.options import PublisherConfig, format_proof_steps, publisher_options
from firsthop.client.fleet.manifest import Manifest
from firsthop.client.fleet.plan import Plan
from firsthop.core.errors import MalformedRequest, Problem
from firsthop.core.formatting import format_count
from firsthop.evidence.model import ProofStep

_CREDENTIAL_OPTIONS = {"mail-code": "--code CODE", "token": "--token-file FILE"}


class _MissingProof(msgspec.Struct):
    subject: str
    steps: list[ProofStep]


class _MissingProofs(msgspec.Struct, rename="camel"):
    missing_proofs: list[_MissingProof]


@click.command("apply")
@click.argument("file", type=EXISTING_FILE)
@option("--dry-run", is_flag=True, help="Print the plan, and write nothing.")
@option("--prune", is_flag=True, help="Revoke this key's other bindings under the manifest's domains.")
@option("--yes", is_flag=True, help="Prune without asking.")
@option("--restore", is_flag=True, help="End the suspension or revocation of a binding in the manifest.")
@publisher_options
@output_options
def apply_manifest(
    file: Path, dry_run: bool, prune: bool, yes: bool, restore: bool, config: PublisherConfig, out: Output
) -> None:
    """Make the index match a manifest: a TOML file with a [[binding]] table for each binding.

    A table has subject, target and target_type, and any other option of `publish` in snake case. This
    prints its plan first, and writes only what differs, so it is safe to repeat.

    \b
    Example:
      firsthop apply agents.toml --index https://index.example --prune
    """
    manifest = Manifest.read(file)
    for warning in manifest.list_warnings():
        out.print_message(f"Warning: {warning}")
    if not manifest.entries:
        out.print_message(f"{file} has no bindings, so it names no domain and nothing is pruned.")
    applied_count = 0
    with config.open_publisher() as publisher:
        plan = publisher.create_plan(manifest, prune=prune, restore=restore)
        if not out.json:
            out.print_result(None, _format_plan(plan))
            sys.stdout.flush()
        if not dry_run:
            if not yes:
                _confirm_revocations(plan, out)
            try:
                with out.show_progress("Applying", sum(step.is_write for step in plan.steps)) as advance:
                    applied_count = publisher.apply_plan(plan, on_step=lambda _: advance(1))
            except Problem as problem:
                problem.members |= plan.to_document()
                if not out.json and (missing := problem.parse_members(_MissingProofs)):
                    out.print_result(None, _format_missing_proofs(missing.missing_proofs))
                raise
    summary = (
        f"Applied {format_count(applied_count, 'step', 'steps')}."
        if applied_count
        else "Nothing was written."
    )
    out.print_result({"dryRun": dry_run, "applied": applied_count} | plan.to_document(), summary)


def _confirm_revocations(plan: Plan, out: Output) -> None:
    if not (revocation_count := plan.count_steps()["revoke"]):
        return
    bindings = format_count(revocation_count, "binding", "bindings")
    if out.json or not sys.stdin.isatty() or not click.confirm(f"Revoke {bindings}?", err=True):
        raise MalformedRequest(
            f"--prune would revoke {bindings}, which needs confirmation or --yes; nothing was written",
            **plan.to_document(),
        )


def _format_plan(plan: Plan) -> Iterator[str]:
    for step in plan.steps:
        detail = f"  ({step.detail})" if step.detail else ""
        yield f"{step.action:<10}{step.subject} → {step.target_url}{detail}"
    counts = ", ".join(f"{count} {action}" for action, count in plan.count_steps().items() if count)
    yield f"Plan: {counts or 'no bindings'}."


def _format_missing_proofs(proofs: list[_MissingProof]) -> Iterator[str]:
    for proof in proofs:
        yield f"\nEvidence for {proof.subject}\n"
        yield from format_proof_steps(proof.steps)
        if credential_option := proof.steps and _CREDENTIAL_OPTIONS.get(proof.steps[0].kind):
            yield f"Then run `firsthop publish {proof.subject}` with its target and {credential_option}."
