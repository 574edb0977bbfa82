"""The `firsthop backup`, `restore` and `move` commands."""

from contextlib import closing
from pathlib import Path

import click

from firsthop.cli.config import format_creation_notice, index_options, open_index
from firsthop.cli.options import EXISTING_FILE, NEW_PATH, option, output_options
from firsthop.cli.output import Output
from firsthop.client.receipts import read_checkpoint
from firsthop.index import backup, transparency_log
from firsthop.index.data_directory import record_database_url
from firsthop.index.settings import Settings

_RECOVERY_INSTRUCTIONS = (
    "The index is held (it answers 503): changes made after the backup, such as revocations, may be "
    "missing. Run `firsthop restore` on it with one of:",
    "  --replay SOURCE    the old database, or a later backup",
    "  --checkpoint FILE  the last checkpoint that the old index signed, to show that nothing is missing",
    "  --accept-loss      continue without them: later revocations are undone, and auditors will see a fork",
)


@click.command("backup")
@click.argument("directory", type=NEW_PATH)
@index_options
@output_options
def create_backup(directory: Path, settings: Settings, out: Output) -> None:
    """Copy a running index, with its keys, into the new directory DIRECTORY.

    \b
    Example:
      firsthop backup /backups/2027-01-31 --data /var/lib/firsthop
    """
    index = open_index(settings)
    with closing(index.db), out.show_progress("Backing up") as progress:
        result = backup.create_backup(index, directory, progress)
    text = f"Backed up {result.rows:,} rows to {directory}, at log size {result.log_size:,}."
    out.print_result(result, [text, "It contains the index's keys: keep it private."])


@click.command("restore")
@click.argument("directory", type=NEW_PATH, required=False)
@option("--replay", metavar="SOURCE", help="A later copy of the index: a directory or a postgresql:// URL.")
@option(
    "--checkpoint",
    type=EXISTING_FILE,
    help="The last checkpoint signed; releases the index if its log ends there.",
)
@option("--accept-loss", is_flag=True, help="Release the index although later changes may be lost.")
@index_options
@output_options
def restore_backup(
    directory: Path | None,
    replay: str | None,
    checkpoint: Path | None,
    accept_loss: bool,
    settings: Settings,
    out: Output,
) -> None:
    """Restore the backup in DIRECTORY into a new data directory or an empty database.

    The index then answers 503 until you pass --replay, --checkpoint or --accept-loss.
    Omit DIRECTORY to do that as a second step.

    \b
    Example:
      firsthop restore /backups/2027-01-31 --data /var/lib/firsthop
      firsthop restore --replay /mnt/old-disk/firsthop --data /var/lib/firsthop
    """
    if not (directory or replay or checkpoint or accept_loss):
        raise click.UsageError("name a backup, or give --replay, --checkpoint or --accept-loss")
    if checkpoint and accept_loss:
        raise click.UsageError("--checkpoint shows that nothing is lost, so it excludes --accept-loss")
    if directory:
        with out.show_progress("Restoring") as progress:
            row_count = backup.restore_backup(directory, settings, progress).rows
        out.print_message(f"Restored {row_count:,} rows. {format_creation_notice(settings)}")
    index = open_index(settings)
    record_database_url(settings)
    with closing(index.db):
        if replay:
            with out.show_progress("Replaying") as progress:
                replayed_count = backup.replay_copy(
                    index, replay if "://" in replay else Path(replay), progress
                )
            out.print_message(f"Replayed {replayed_count:,} later changes.")
        if (checkpoint or accept_loss) and (index.identity.recovery_pending or not replay):
            backup.complete_recovery(
                index, read_checkpoint(checkpoint) if checkpoint else None, accept_loss=accept_loss
            )
        with index.db.read() as connection:
            recovery_pending = index.read_identity(connection).recovery_pending
            log_size = transparency_log.get_tree_size(connection)
    out.print_result(
        {"held": recovery_pending, "logSize": log_size},
        _RECOVERY_INSTRUCTIONS if recovery_pending else f"The index is live, at log size {log_size:,}.",
    )


@click.command("move")
@index_options
@output_options
def move_index(settings: Settings, out: Output) -> None:
    """Move the SQLite index in --data to the empty PostgreSQL database in --database.

    The SQLite file is held afterwards, so that a server left running on it answers 503.

    \b
    Example:
      firsthop move --data /var/lib/firsthop --database postgresql://firsthop@db.internal/firsthop
    """
    if not settings.database:
        raise click.UsageError("name the PostgreSQL database with --database")
    with out.show_progress("Moving") as progress:
        result = backup.move_to_postgres(settings, progress)
    next_steps = (
        "Restart the server. The data directory now records this database, without its password. "
        "Each further node needs --database and a copy of index.key."
    )
    out.print_result(
        result, [f"Moved and checked {result.rows:,} rows, at log size {result.log_size:,}.", next_steps]
    )
