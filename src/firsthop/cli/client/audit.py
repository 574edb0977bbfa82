"""The `audit` command."""

from pathlib import Path

import click

from firsthop.cli.options import EXISTING_FILE, Duration, network_options, option, output_options
from firsthop.cli.output import Output
from firsthop.client.audit import Auditor
from firsthop.client.receipts import read_checkpoint, read_receipts
from firsthop.client.witnessing import read_policy
from firsthop.core.formatting import format_count
from firsthop.net.policy import NetworkPolicy


@click.command("audit")
@option("--index", required=True, metavar="URL", help="The index whose log is checked.")
@option("--index-key", metavar="KEY", help="The index's key, used instead of the pin.")
@option(
    "--receipt",
    "receipts",
    type=EXISTING_FILE,
    multiple=True,
    help="Receipts to prove, in addition to the saved ones.",
)
@option(
    "--checkpoint",
    "checkpoints",
    type=EXISTING_FILE,
    multiple=True,
    help="A checkpoint from another auditor.",
)
@option("--policy", type=EXISTING_FILE, help="A tlog-policy file whose witness quorum is required.")
@option(
    "--max-age",
    type=Duration(),
    default="1h",
    show_default=True,
    help="The oldest cosignature that counts toward the quorum; `none` takes any.",
)
@option("--start-over", is_flag=True, help="After a fork: archive the saved checkpoint and receipts.")
@network_options
@output_options
def audit_log(
    index: str,
    index_key: str | None,
    receipts: tuple[Path, ...],
    checkpoints: tuple[Path, ...],
    policy: Path | None,
    max_age: float,
    start_over: bool,
    network: NetworkPolicy,
    out: Output,
) -> None:
    """Check that an index's log extends the last checkpoint seen, and includes your receipts.

    A fork exits with 1, and both signed checkpoints are kept as evidence.

    \b
    Example:
      firsthop audit --index https://index.example
      firsthop audit --index https://index.example --receipt history.json
    """
    extra_receipts = [receipt for path in receipts for receipt in read_receipts(path)]
    extra_checkpoints = [read_checkpoint(path) for path in checkpoints]
    witness_policy = read_policy(policy) if policy else None
    with Auditor(index, index_key=index_key, network=network) as auditor:
        if start_over and (archive_path := auditor.start_over()):
            out.print_message(f"Archived the saved checkpoint and receipts in {archive_path}.")
        result = auditor.audit(extra_receipts, extra_checkpoints, policy=witness_policy, max_age=max_age)
    size = format_count(result.size, "entry", "entries")
    lines = [
        f"Log:          {size} at {result.index}, signed by the pinned key",
        "Consistency:  no earlier checkpoint; this one is saved for the next audit"
        if result.previous_size is None
        else f"Consistency:  extends the {format_count(result.previous_size, 'entry', 'entries')} "
        "seen last time",
        f"Inclusion:    {result.receipts:,} of {format_count(result.receipts, 'receipt', 'receipts')} proven"
        if result.receipts
        else "Inclusion:    no receipts to prove",
    ]
    if result.witnessed_size is not None:
        lines.append(f"Witnessed:    up to {result.witnessed_size:,}, by {', '.join(result.witnesses)}")
    out.print_result(
        result, [*lines, *(f"Compared:     extends the checkpoint in {path}" for path in checkpoints)]
    )
