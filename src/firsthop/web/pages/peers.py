"""The console's peer pages: the peer list, and the details and actions of one peer."""

from typing import Literal

import msgspec

from firsthop.core.errors import MalformedRequest, NotFound, Problem, Stale
from firsthop.core.keys import PublicKey
from firsthop.index.federation.models import Peer
from firsthop.web.http import Request, Response, Route
from firsthop.web.pages.auth import STATE_CHANGED_MESSAGE
from firsthop.web.pages.parameters import Offset, parse_page_query
from firsthop.web.pages.sessions import Message, Session
from firsthop.web.services import WebServices

_PAGE_SIZE = 50
_LIST_PATH, _DETAIL_PATH = "/console/peers", "/console/peer"
_CONFIRMATIONS = {
    "admit": "Admitted.",
    "check": "Checked again.",
    "accept-key": "The new key is pinned.",
    "reset-time": "The date of its last catalogue is forgotten.",
}
_REMOVED_MESSAGE = Message("Removed, with its entries and its pinned key.")


class _PeerQuery(msgspec.Struct):
    url: str = ""
    offset: Offset = 0


class _ActionForm(msgspec.Struct):
    action: Literal["admit", "remove", "check", "accept-key", "reset-time"]
    url: str
    key: str = ""
    state: str = ""


def sort_by_urgency(peers: list[Peer]) -> list[Peer]:
    """Return admitted peers, then pending ones. In each group, those that need an operator's action are
    first.
    """

    def get_sort_key(peer: Peer) -> tuple[bool, bool, bool]:
        is_pending = peer.standing == "pending"
        return is_pending, not peer.offered_key, (peer.failure is None) != is_pending

    return sorted(peers, key=get_sort_key)


def count_peers(peers: list[Peer]) -> dict[str, int]:
    """Return the numbers of admitted, pending and failing `peers`, which the overview and the list share."""
    admitted_count = sum(peer.standing == "admitted" for peer in peers)
    failing_count = sum(peer.failure is not None for peer in peers)
    return {"admitted": admitted_count, "pending": len(peers) - admitted_count, "failing": failing_count}


class _PeerPages:
    def __init__(self, services: WebServices) -> None:
        self._renderer, self._auth = services.renderer, services.console_auth
        self._peers = services.create_peer_manager()

    async def show_peers(self, request: Request, session: Session) -> Response:
        return await self._render_peer_list(session, parse_page_query(request, _PeerQuery))

    async def add_peer(self, request: Request, session: Session) -> Response:
        form = request.parse_form(_PeerQuery)
        try:
            peer = await self._peers.add_peer(form.url, trusted=False)
        except Problem as problem:
            return await self._render_peer_list(session, form, problem)
        return self._renderer.build_redirect(_DETAIL_PATH, url=peer.url)

    async def show_peer(self, request: Request, session: Session) -> Response:
        if not (url := parse_page_query(request, _PeerQuery).url):
            return self._renderer.build_redirect(_LIST_PATH)
        try:
            peer = await self._peers.get_peer(url)
        except (MalformedRequest, NotFound) as problem:
            return await self._render_peer_list(session, _PeerQuery(url), problem)
        preview = (await self._peers.get_preview(peer.url)).entries if peer.standing == "pending" else []
        return self._renderer.render_page("peer", session=session, peer=peer, preview=preview)

    async def apply_action(self, request: Request, _: Session) -> Response:
        form = request.parse_form(_ActionForm)
        try:
            if form.action == "remove":
                await self._peers.remove_peer(form.url, shown_state=form.state)
                return self._auth.build_redirect(_REMOVED_MESSAGE, _LIST_PATH)
            message = _describe_result(form.action, await self._update_peer(form))
        except NotFound:
            message = _REMOVED_MESSAGE if form.action == "remove" else STATE_CHANGED_MESSAGE
            return self._auth.build_redirect(message, _LIST_PATH)
        except Stale:
            message = STATE_CHANGED_MESSAGE
        return self._auth.build_redirect(message, _DETAIL_PATH, url=form.url)

    async def _update_peer(self, form: _ActionForm) -> Peer:
        match form.action:
            case "admit":
                return await self._peers.admit_peer(form.url, shown_state=form.state)
            case "accept-key":
                # The peer can present yet another key by now, so pin the one that was shown.
                return await self._peers.accept_key(
                    form.url, PublicKey.parse(form.key), shown_state=form.state
                )
            case "reset-time":
                return await self._peers.reset_time(form.url, shown_state=form.state)
            case _:
                return await self._peers.crawl_peer(form.url)

    async def _render_peer_list(
        self, session: Session, query: _PeerQuery, problem: Problem | None = None
    ) -> Response:
        overview = await self._peers.get_overview()
        peers = sort_by_urgency(overview.peers)
        return self._renderer.render_page(
            "peers",
            problem,
            session=session,
            query=query,
            overview=overview,
            peers=peers,
            counts=count_peers(peers),
            max_rows=_PAGE_SIZE,
        )


def _describe_result(action: str, peer: Peer) -> Message:
    if peer.failure:
        return Message(f"{_CONFIRMATIONS[action]} One of its checks fails: see below.", "warning")
    return Message("A check has begun." if action == "check" and not peer.checks else _CONFIRMATIONS[action])


def create_routes(services: WebServices) -> list[Route]:
    """Return the routes of /console/peers and /console/peer."""
    auth, pages = services.console_auth, _PeerPages(services)
    return [
        auth.create_route("GET", _LIST_PATH, pages.show_peers),
        auth.create_route("POST", _LIST_PATH, pages.add_peer),
        auth.create_route("GET", _DETAIL_PATH, pages.show_peer),
        auth.create_route("POST", _DETAIL_PATH, pages.apply_action),
    ]
