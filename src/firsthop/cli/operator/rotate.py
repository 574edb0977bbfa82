"""The `firsthop rotate` commands."""

import click

from firsthop.cli.config import index_options, open_index
from firsthop.cli.options import output_options
from firsthop.cli.output import Output
from firsthop.index.identity import Identity
from firsthop.index.settings import Settings


@click.group("rotate")
def rotate_key() -> None:
    """Change the index's key. The server keeps running throughout.

    \b
    Example:
      firsthop rotate announce    # then give peers and clients time to accept the successor
      firsthop rotate finish
    """


def _print_keys(out: Output, identity: Identity, message: str) -> None:
    current, *successors = (key.public.base64 for key in identity.keys)
    lines = [f"Key:       {current}", *(f"Successor: {key}" for key in successors), message]
    out.print_result({"key": current, "successor": next(iter(successors), None)}, filter(None, lines))


@rotate_key.command("announce")
@index_options
@output_options
def announce_successor(settings: Settings, out: Output) -> None:
    """Generate a successor key, and sign with both keys.

    \b
    Example:
      firsthop rotate announce --data /var/lib/firsthop
    """
    message = "Clients now see the successor, and can pin it with `firsthop pins accept`."
    _print_keys(out, open_index(settings).announce_successor(), message)


@rotate_key.command("finish")
@index_options
@output_options
def finish_rotation(settings: Settings, out: Output) -> None:
    """Drop the old key. Clients still pinned to it will refuse this index until they accept the new one.

    \b
    Example:
      firsthop rotate finish --data /var/lib/firsthop
    """
    _print_keys(
        out,
        open_index(settings).end_rotation(keep_successor=True),
        "The old key is no longer used for signing.",
    )


@rotate_key.command("cancel")
@index_options
@output_options
def cancel_rotation(settings: Settings, out: Output) -> None:
    """Drop the successor. Clients that accepted it must accept the old key again.

    \b
    Example:
      firsthop rotate cancel --data /var/lib/firsthop
    """
    _print_keys(
        out,
        open_index(settings).end_rotation(keep_successor=False),
        "The successor is no longer used for signing.",
    )


@rotate_key.command("show")
@index_options
@output_options
def show_keys(settings: Settings, out: Output) -> None:
    """Print the key, for clients to pass as --index-key, and any successor.

    \b
    Example:
      firsthop rotate show --data /var/lib/firsthop
    """
    _print_keys(out, open_index(settings).identity, "")
