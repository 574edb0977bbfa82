"""The `key` command group."""

import dataclasses
from functools import partial
from pathlib import Path

import click

from firsthop.cli.options import EXISTING_FILE, NEW_PATH, option, output_options
from firsthop.cli.output import Output
from firsthop.cli.publisher.options import (
    EvidenceHandler,
    PublisherConfig,
    evidence_options,
    get_default_key_path,
    print_bindings,
    publisher_options,
)
from firsthop.client.publisher import Publisher
from firsthop.client.state import create_key_file, read_key_file
from firsthop.core.errors import MalformedRequest, Reason, Unauthorized, Unverifiable
from firsthop.core.reports import BindingReport
from firsthop.core.statements import verify_statement
from firsthop.core.targets import Target


@click.group("key")
def manage_keys() -> None:
    """Manage publisher keys. A key identifies a publisher: there are no accounts and no passwords.

    \b
    Example:
      firsthop key new bakery.key
    """


@manage_keys.command("new")
@click.argument("file", type=NEW_PATH, required=False)
@output_options
def create_key(file: Path | None, out: Output) -> None:
    """Make a key, readable by you alone, and print its did:key.

    \b
    Example:
      firsthop key new bakery.key
    """
    did = create_key_file(file or get_default_key_path()).public.did
    out.print_result({"did": did}, did)


@manage_keys.command("show")
@click.argument("file", type=EXISTING_FILE, required=False)
@output_options
def show_key(file: Path | None, out: Output) -> None:
    """Print a key's did:key.

    \b
    Example:
      firsthop key show bakery.key
    """
    did = read_key_file(file or get_default_key_path()).public.did
    out.print_result({"did": did}, did)


@manage_keys.command("migrate")
@option("--to", "new_file", type=EXISTING_FILE, required=True, help="The new key.")
@evidence_options
@publisher_options
@output_options
def migrate_key(new_file: Path, evidence: EvidenceHandler, config: PublisherConfig, out: Output) -> None:
    """Publish all of your key's live bindings again under a new key.

    The old key endorses the new one, so that it is no change of owner. List both keys in a domain's proof
    first, and remove the old one afterwards. If it stops for evidence, supply that and run it again.

    \b
    Example:
      firsthop key migrate --key old.key --to new.key --index https://index.example
    """
    migrated = []
    with (
        config.open_publisher() as old_publisher,
        dataclasses.replace(config, key=new_file).open_publisher() as new_publisher,
    ):
        report = old_publisher.status()
        for binding in report.bindings:
            target = binding.target
            if not target:
                continue
            is_own = target.publisher.identifier == old_publisher.did != target.subject
            if is_own:
                _verify_previous_statement(old_publisher, target)
            is_owner = target.publisher.identifier != old_publisher.did or (is_own and not target.delegation)
            if is_owner and target.subject_type not in ("platform", "workload"):
                _endorse_key(out, old_publisher, target, new_publisher.did)
            if binding.status == "revoked":
                continue
            if binding.status == "active" and is_own:
                migrated.append(evidence.run_write(out, partial(_take_over_binding, new_publisher, binding)))
            else:
                out.print_message(
                    f"Skipped {target.subject}: it is inactive, a delegate's, or the old key's own DID."
                )
    for delegation in report.delegations:
        out.print_message(
            f"The delegation of {delegation.subject} depends on the old key; run `firsthop delegate` again."
        )
    print_bindings(out, migrated, "The old key has nothing left to move.")


def _verify_previous_statement(old_publisher: Publisher, target: Target) -> None:
    """Require the old key's signature, or a malicious index could make the new key sign any target."""
    signed = verify_statement(str(target.statement))
    if (signed.key, signed.statement.action) != (old_publisher.did, "publish"):
        raise Unverifiable(
            f"the index lists a binding of {target.subject} that the old key never published",
            reason=Reason.STATEMENT_MISMATCH,
        )


def _endorse_key(out: Output, old_publisher: Publisher, target: Target, new_key: str) -> None:
    try:
        old_publisher.endorse(target.subject, new_key, subject_type=target.subject_type)
    except (Unauthorized, MalformedRequest) as problem:  # the key is not an owner, or the index predates this
        out.print_message(f"The old key could not endorse the new one for {target.subject}: {problem.detail}")


def _take_over_binding(publisher: Publisher, binding: BindingReport, credential: str | None) -> Target:
    uses_credential = binding.subject_type in ("email", "platform", "workload")
    return publisher.take_over(binding, credential=credential if uses_credential else None)


@manage_keys.command("bar")
@publisher_options
@output_options
def bar_key(config: PublisherConfig, out: Output) -> None:
    """For a compromised key: revoke all that it published or delegated, and bar it permanently.

    \b
    Example:
      firsthop key bar --key stolen.key --index https://index.example
    """
    with config.open_publisher() as publisher:
        revoked = publisher.bar()
    print_bindings(out, revoked, "It had published nothing.")
    out.print_message(f"{publisher.did} is barred. Remove it from your proofs, and publish with a new key.")
