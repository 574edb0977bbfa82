"""The `verify` command."""

import math
from pathlib import Path

import click
from click.core import ParameterSource

from firsthop.cli.client.catalogue_token import catalogue_token_option, select_catalogue_tokens
from firsthop.cli.options import Duration, network_options, option, output_options
from firsthop.cli.output import Output
from firsthop.client.catalogue import CatalogueReader
from firsthop.client.catalogue_fetch import KeyChange
from firsthop.client.pins import Pin
from firsthop.core.catalogue import Catalogue
from firsthop.core.errors import MalformedRequest, Problem, Reason
from firsthop.core.limits import DAY, DEFAULT_LIMITS
from firsthop.core.urls import normalize_index_url
from firsthop.net.policy import NetworkPolicy

_DISCLAIMER = (
    "The holder of this key signed it. That says nothing of who they are, or whether its entries are true."
)


@click.command("verify")
@click.argument("source", metavar="URL|FILE")
@option("--key", metavar="BASE64", help="The key that must have signed it. A FILE needs one.")
@option("--index-key", metavar="BASE64", help="The same as --key. Becomes the pin if the index has none.")
@option(
    "--max-age",
    type=Duration(),
    default=f"{DEFAULT_LIMITS.catalogue_max_age // DAY}d",
    show_default=True,
    help="Refuse an older catalogue; `none` takes any.",
)
@option("--offline", is_flag=True, help="Verify the stored copy of URL's catalogue, with no network.")
@catalogue_token_option
@network_options
@output_options
def verify_catalogue(
    source: str,
    key: str | None,
    index_key: str | None,
    max_age: float,
    offline: bool,
    catalogue_token: tuple[str, ...],
    network: NetworkPolicy,
    out: Output,
) -> None:
    """Verify an index's signed catalogue. The first contact pins its key.

    \b
    Example:
      firsthop verify https://index.example
      firsthop verify catalogue.json --key 11qYAYKxCrfVS/7TyWQHOg7hcvPapiMlrwIaaPcHURo= --max-age none
    """
    # FIRSTHOP_KEY also names a publisher's key file, which must not be read as the index's key.
    is_from_environment = (
        click.get_current_context().get_parameter_source("key") is ParameterSource.ENVIRONMENT
    )
    key = index_key if key is None or (is_from_environment and Path(key).is_file()) else key
    with CatalogueReader(max_age=None if math.isinf(max_age) else max_age, network=network) as reader:
        if _is_file(source):
            body = _read_catalogue_file(Path(source))
            if key is None:
                raise click.UsageError("a file needs --key: a key inside a catalogue proves nothing")
            _print_verification(out, source, reader.verify(body, key), None, False)
            return
        url = normalize_index_url(source)
        token = select_catalogue_tokens(catalogue_token, [url]).get(url)
        is_first_contact = reader.pins.get_pin(url) is None
        try:
            catalogue = reader.stored(url, key) if offline else reader.read(url, key, token=token)
        except Problem as problem:
            problem.detail += _format_remedy(problem, url)
            raise
        pin = reader.pins.get_pin(url)
        _print_verification(
            out, url, catalogue, pin if pin and pin.key == catalogue.key.base64 else None, is_first_contact
        )


def _is_file(source: str) -> bool:
    """Also match missing files, so that a mistyped file name is not resolved as a host name."""
    return "://" not in source and (
        Path(source).is_file() or source.lower().endswith(".json") or source.startswith(("/", "."))
    )


def _read_catalogue_file(path: Path) -> bytes:
    if path.stat().st_size > DEFAULT_LIMITS.catalogue_bytes:
        raise MalformedRequest(f"{path} is over the limit of {DEFAULT_LIMITS.catalogue_bytes:,} bytes")
    return path.read_bytes()


def _format_remedy(problem: Problem, url: str) -> str:
    if problem.reason == Reason.KEY_CHANGED and (change := problem.parse_members(KeyChange)):
        return f". If it is, run `firsthop pins accept {url} {change.offered_key}`"
    if problem.status == 401:
        return ". Pass its token as --catalogue-token"
    if problem.reason == Reason.ROLLBACK:
        return f". If the index was restored on purpose, run `firsthop pins reset {url}`"
    return ""


def _print_verification(
    out: Output, source: str, catalogue: Catalogue, pin: Pin | None, is_first_contact: bool
) -> None:
    successor = catalogue.successor.base64 if catalogue.successor else None
    key_source = (
        f"pinned {'now, at first contact' if is_first_contact else 'since ' + pin.pinned_at}"
        if pin
        else "given"
    )
    lines = [
        f"Verified:  {source}",
        f"Entries:   {len(catalogue)}",
        f"Generated: {catalogue.generated_at}",
        f"Key:       {catalogue.key.base64} ({key_source})",
    ]
    if successor:
        advice = f" (to move to it: firsthop pins accept {source})" if pin else ""
        lines.append(f"Successor: {successor}{advice}")
    document = {
        "verified": True,
        "source": source,
        "entries": len(catalogue),
        "generatedAt": catalogue.generated_at,
        "protocolVersion": catalogue.protocol_version,
        "key": catalogue.key.base64,
        "pinnedAt": pin.pinned_at if pin else None,
        "firstContact": is_first_contact,
        "successor": successor,
        "meaning": _DISCLAIMER,
    }
    out.print_result(document, [*lines, _DISCLAIMER])
