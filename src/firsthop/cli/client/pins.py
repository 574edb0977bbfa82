"""The `pins` command group."""

from collections.abc import Iterator

import click

from firsthop.cli.options import output_options
from firsthop.cli.output import Output
from firsthop.client.catalogue import AsyncCatalogueReader
from firsthop.client.pins import Pin, PinStore
from firsthop.core.keys import PublicKey
from firsthop.core.urls import normalize_index_url


@click.group("pins")
def manage_pins() -> None:
    """Manage the pinned key of each index. Only these commands change a pinned key.

    \b
    Example:
      firsthop pins list
    """


def _format_pin(pin: Pin) -> Iterator[str]:
    yield pin.index
    yield f"  key        {pin.key}  pinned {pin.pinned_at}"
    if pin.newest:
        yield f"  catalogue  nothing before {pin.newest} is accepted"
    if pin.successor:
        yield f"  successor  {pin.successor}  announced by the pinned key, not accepted"
    for rejected_key in pin.refused:
        yield f"  refused    {rejected_key.key}  first seen {rejected_key.refused_at}"


@manage_pins.command("list")
@output_options
def list_pins(out: Output) -> None:
    """Show each pin, its announced successor, and the keys that were refused.

    \b
    Example:
      firsthop pins list --json    # also gives the document in which each refused key came
    """
    pins = PinStore().list_pins()
    out.print_result(
        {"pins": pins}, [line for pin in pins for line in _format_pin(pin)] or "No key is pinned yet."
    )


@manage_pins.command("accept")
@click.argument("url")
@click.argument("key", required=False)
@output_options
def accept_key(url: str, key: str | None, out: Output) -> None:
    """Pin KEY, or else the only announced or refused key of the index.

    \b
    Example:
      firsthop pins accept https://index.example
    """
    pin = PinStore().accept_key(normalize_index_url(url), PublicKey.parse(key) if key else None)
    out.print_result(pin, f"Pinned {pin.key} for {pin.index}.")


@manage_pins.command("reset")
@click.argument("url")
@output_options
def reset_pin(url: str, out: Output) -> None:
    """Keep the pin, but accept a catalogue older than the newest one seen.

    \b
    Example:
      firsthop pins reset https://index.example
    """
    pin = PinStore().reset_newest_time(normalize_index_url(url))
    out.print_result(pin, f"The next catalogue of {pin.index} may be older than the last.")


@manage_pins.command("forget")
@click.argument("url")
@output_options
def forget_pin(url: str, out: Output) -> None:
    """Delete the pin, the stored catalogue and the stored withdrawals. The next request pins anew.

    \b
    Example:
      firsthop pins forget https://index.example
    """
    url = normalize_index_url(url)
    AsyncCatalogueReader().forget(url)
    out.print_result({"forgotten": url}, f"Forgot {url}.")
