"""The `tlog-proof` commands."""

import time
from pathlib import Path

import click

from firsthop.cli.options import EXISTING_FILE, network_options, option, output_options
from firsthop.cli.output import Output
from firsthop.client.audit import Auditor
from firsthop.client.receipts import read_receipts
from firsthop.client.witnessing import read_policy
from firsthop.core.formatting import format_count, format_time
from firsthop.core.tlog_proof import verify_tlog_proof
from firsthop.files import open_utf8_file, write_atomically
from firsthop.net.policy import NetworkPolicy


@click.group("tlog-proof")
def manage_proofs() -> None:
    """Export and verify offline proofs that a change is in an index's log.

    \b
    Example:
      firsthop tlog-proof export proofs --index https://index.example
    """


@manage_proofs.command("export")
@click.argument("directory", type=click.Path(file_okay=False, path_type=Path))
@option("--index", required=True, metavar="URL", help="The index whose log has the changes.")
@option("--index-key", metavar="KEY", help="The index's key, used instead of the pin.")
@option(
    "--receipt",
    "receipt_files",
    type=EXISTING_FILE,
    multiple=True,
    help="The receipts to prove.  [default: all saved ones]",
)
@option("--policy", type=EXISTING_FILE, help="A tlog-policy file whose quorum the proofs must meet.")
@network_options
@output_options
def export_proofs(
    directory: Path,
    index: str,
    index_key: str | None,
    receipt_files: tuple[Path, ...],
    policy: Path | None,
    network: NetworkPolicy,
    out: Output,
) -> None:
    """Write POSITION.tlog-proof for each receipt. A proof discloses the record of its change.

    \b
    Example:
      firsthop tlog-proof export proofs --index https://index.example --policy witnesses.policy
    """
    receipts = [receipt for path in receipt_files for receipt in read_receipts(path)]
    witness_policy = read_policy(policy) if policy else None
    with Auditor(index, index_key=index_key, network=network) as auditor:
        proofs = auditor.export_proofs(receipts if receipt_files else None, policy=witness_policy)
    paths = [directory / f"{position}.tlog-proof" for position in proofs]
    for path, proof in zip(paths, proofs.values(), strict=True):
        with write_atomically(path) as file:
            file.write(proof.encode())
    out.print_result({"files": paths}, f"Wrote {format_count(len(paths), 'proof', 'proofs')} to {directory}.")


@manage_proofs.command("verify")
@click.argument("file", type=EXISTING_FILE)
@option("--policy", required=True, type=EXISTING_FILE, help="A tlog-policy file that lists the log.")
@output_options
def verify_proof(file: Path, policy: Path, out: Output) -> None:
    """Verify a proof's log signature, witness quorum and inclusion, with no network.

    \b
    Example:
      firsthop tlog-proof verify proofs/0.tlog-proof --policy witnesses.policy
    """
    with open_utf8_file(file) as proof_file:
        proof = verify_tlog_proof(proof_file.read(), read_policy(policy), time.time())
    out.print_result(
        proof,
        [
            f"Included:   at position {proof.receipt.position:,} of {proof.size:,} in {proof.origin}",
            *(f"Cosigned:   by {name} at {format_time(at)}" for name, at in proof.witnesses.items()),
            f"Record:     {proof.receipt.record}",
        ],
    )
