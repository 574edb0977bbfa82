"""The `firsthop peers` commands."""

from collections.abc import Iterator, Sequence

import click
import msgspec

from firsthop.cli.config import index_options, run_with_services
from firsthop.cli.options import option, output_options
from firsthop.cli.output import Output, format_table
from firsthop.core.errors import Unavailable
from firsthop.core.keys import PublicKey
from firsthop.index.federation import announce
from firsthop.index.federation.models import FederationOverview, Peer, PeerPreview
from firsthop.index.federation.peers import PeerManager
from firsthop.index.services import Services
from firsthop.index.settings import Settings

_CHECK_LABELS = {True: "pass", False: "FAIL", None: "not run"}


@click.group("peers")
def manage_peers() -> None:
    """Federate with other indexes. Only an admitted peer's entries are searchable.

    A command that crawls a peer exits with 1 if the peer fails a check, and 3 if it cannot be reached.

    \b
    Example:
      firsthop peers add https://other.example
      firsthop peers preview https://other.example
      firsthop peers admit https://other.example
    """


@manage_peers.command("add")
@click.argument("url")
@option("--admit", is_flag=True, help="Admit it immediately.")
@option("--index-key", metavar="KEY", help="Pin this key, instead of the first one seen.")
@index_options
@output_options
def add_peer(url: str, admit: bool, index_key: str | None, settings: Settings, out: Output) -> None:
    """Add a pending peer, by its URL or its domain, and check it.

    \b
    Example:
      firsthop peers add https://other.example
      firsthop peers add other.example --admit
    """
    key = PublicKey.parse(index_key) if index_key else None
    peer = run_with_services(
        settings,
        lambda services: _create_peer_manager(services).add_peer(url, trusted=True, admit=admit, key=key),
        create=True,
    )
    _print_crawled_peer(out, peer)


@manage_peers.command("list")
@index_options
@output_options
def list_peers(settings: Settings, out: Output) -> None:
    """Show the peers, the indexes that they list, and the indexes that report crawling this one.

    \b
    Example:
      firsthop peers list
    """
    overview = run_with_services(settings, lambda services: _create_peer_manager(services).get_overview())
    out.print_result(overview, _format_overview(overview))


@manage_peers.command("show")
@click.argument("url")
@index_options
@output_options
def show_peer(url: str, settings: Settings, out: Output) -> None:
    """Show a peer's key and its last checks, without contacting it.

    \b
    Example:
      firsthop peers show https://other.example
    """
    peer = run_with_services(settings, lambda services: _create_peer_manager(services).get_peer(url))
    out.print_result(peer, _format_peer_details(peer))


@manage_peers.command("preview")
@click.argument("url")
@index_options
@output_options
def preview_peer(url: str, settings: Settings, out: Output) -> None:
    """Crawl a pending peer now, and show its first entries.

    \b
    Example:
      firsthop peers preview https://other.example
    """

    async def fetch_preview(services: Services) -> PeerPreview:
        peer = await _create_peer_manager(services).crawl_peer(url)
        if peer.problem:
            raise peer.problem
        return await _create_peer_manager(services).get_preview(peer.url)

    preview = run_with_services(settings, fetch_preview)
    peer = preview.peer
    title = f"NOT ADMITTED: {len(preview.entries)} of the {peer.entry_count} entries of {peer.url}"
    rows = [(entry.name, entry.description[:100]) for entry in preview.entries]
    out.print_result(preview, [title, *format_table(("NAME", "DESCRIPTION"), rows)])


@manage_peers.command("admit")
@click.argument("url")
@index_options
@output_options
def admit_peer(url: str, settings: Settings, out: Output) -> None:
    """Make a pending peer's entries searchable, and list it in the discovery document.

    \b
    Example:
      firsthop peers admit https://other.example
    """
    _print_crawled_peer(
        out, run_with_services(settings, lambda services: _create_peer_manager(services).admit_peer(url))
    )


@manage_peers.command("remove")
@click.argument("url")
@index_options
@output_options
def remove_peer(url: str, settings: Settings, out: Output) -> None:
    """Remove a peer with its entries and its pin. Only `peers add` restores it.

    \b
    Example:
      firsthop peers remove https://other.example
    """
    removed = run_with_services(settings, lambda services: _create_peer_manager(services).remove_peer(url))
    out.print_result({"removed": removed}, f"Removed {removed}.")


@manage_peers.command("crawl")
@click.argument("url", required=False)
@index_options
@output_options
def crawl_peers(url: str | None, settings: Settings, out: Output) -> None:
    """Crawl one peer now, or every admitted one. A running server does this on a schedule.

    \b
    Example:
      firsthop peers crawl
    """
    if url:
        _print_crawled_peer(
            out, run_with_services(settings, lambda services: _create_peer_manager(services).crawl_peer(url))
        )
        return
    with out.show_progress("Crawling") as advance:
        crawled = run_with_services(
            settings, lambda services: _create_peer_manager(services).crawl_admitted_peers(advance)
        )
    _print_crawl_results(out, crawled, {"peers": crawled}, _format_peer_table(crawled))


@manage_peers.command("accept-key")
@click.argument("url")
@click.argument("key", required=False)
@index_options
@output_options
def accept_key(url: str, key: str | None, settings: Settings, out: Output) -> None:
    """Pin a peer's new key. Ask its operator first whether the key is theirs.

    KEY may be omitted if the peer has presented only one other key.

    \b
    Example:
      firsthop peers accept-key https://other.example 11qYAYKxCrfVS/7TyWQHOg7hcvPapiMlrwIaaPcHURo=
    """
    public_key = PublicKey.parse(key) if key else None
    _print_crawled_peer(
        out,
        run_with_services(
            settings, lambda services: _create_peer_manager(services).accept_key(url, public_key)
        ),
    )


@manage_peers.command("reset-time")
@click.argument("url")
@index_options
@output_options
def reset_time(url: str, settings: Settings, out: Output) -> None:
    """Accept a catalogue that was refused as a rollback.

    \b
    Example:
      firsthop peers reset-time https://other.example
    """
    _print_crawled_peer(
        out, run_with_services(settings, lambda services: _create_peer_manager(services).reset_time(url))
    )


@manage_peers.command("announce")
@click.argument("url")
@index_options
@output_options
def announce_index(url: str, settings: Settings, out: Output) -> None:
    """Announce this index to another one, whose operator decides whether to admit it.

    \b
    Example:
      firsthop peers announce https://other.example
    """
    reply = run_with_services(
        settings,
        lambda services: announce.send_announcement(services.index, services.admission, url, trusted=True),
    )
    out.print_result(reply, f"Announced. This index is now {reply.status} there.")


def _create_peer_manager(services: Services) -> PeerManager:
    return services.create_peer_manager(any_size=True)


def _print_crawled_peer(out: Output, peer: Peer) -> None:
    _print_crawl_results(out, [peer], peer, list(_format_peer_details(peer)))


def _print_crawl_results(out: Output, crawled: Sequence[Peer], document: object, text: list[str]) -> None:
    """Print the result, and raise if a crawl failed. A failed check takes precedence over Unavailable."""
    failed = [(problem, peer) for peer in crawled if (problem := peer.problem)]
    if not (failed and out.json):
        out.print_result(document, text)
    if failed:
        problem, peer = min(failed, key=lambda pair: isinstance(pair[0], Unavailable))
        raise type(problem)(
            f"the {peer.standing} peer {peer.url} failed its checks: {problem.detail}",
            reason=problem.reason,
            peers=msgspec.to_builtins(crawled),
        )


def _format_peer_table(peers: Sequence[Peer]) -> list[str]:
    rows = [
        (
            peer.url,
            peer.standing,
            peer.condition,
            _format_entry_count(peer),
            peer.verified_at or "never",
            peer.name or "",
        )
        for peer in peers
    ]
    return format_table(("PEER", "STANDING", "LAST CRAWL", "ENTRIES", "VERIFIED", "CALLS ITSELF"), rows)


def _format_entry_count(peer: Peer) -> str:
    return str(peer.entry_count) if peer.searchable else f"{peer.entry_count}, not searchable"


def _format_overview(overview: FederationOverview) -> Iterator[str]:
    yield from (
        _format_peer_table(overview.peers) if overview.peers else ["No peers yet: `firsthop peers add URL`."]
    )
    if leads := [(lead.url, lead.listed_by) for lead in overview.leads]:
        yield from ["", *format_table(("NOT A PEER", "LISTED BY"), leads)]
    if readers := [(reader.url, reader.last_seen_at) for reader in overview.readers]:
        yield from ["", *format_table(("SAYS THAT IT READS US", "LAST SEEN"), readers)]


def _format_peer_details(peer: Peer) -> Iterator[str]:
    pin = peer.pin
    fields = [
        ("Calls itself", peer.name),
        ("Added", f"{peer.added_at}, by {peer.introduced_by or peer.source}"),
        ("Last crawl", peer.attempted_at),
        ("Last verified", peer.verified_at or "never"),
        ("Entries", _format_entry_count(peer) + (f", until {peer.expires_at}" if peer.searchable else "")),
        ("Pinned key", pin and f"{pin.key} since {pin.pinned_at}"),
        ("Announced key", pin and pin.successor),
        *(
            ("Refused key", f"{refused_key.key} at {refused_key.refused_at}")
            for refused_key in (pin.refused if pin else ())
        ),
    ]
    yield from format_table((peer.standing.capitalize(), peer.url), [field for field in fields if field[1]])
    if rows := [(check.name, _CHECK_LABELS[check.passed], check.detail) for check in peer.checks]:
        yield from ["", *format_table(("CHECK", "RESULT", ""), rows)]
    if peer.offered_key:
        yield f"\nIf the new key is theirs: firsthop peers accept-key {peer.url} {peer.offered_key}"
    elif peer.condition == "rollback":
        yield f"\nIf its operator restored a backup: firsthop peers reset-time {peer.url}"
    elif (peer.standing, peer.condition) == ("pending", "ok"):
        yield f"\nTo make its entries searchable: firsthop peers admit {peer.url}"
