"""The console's overview page: counts, the federation graph, the log state and the index's keys."""

import base64
import math

from firsthop.core import transparency_log as log_format
from firsthop.core.limits import DAY
from firsthop.index import transparency_log
from firsthop.index.witnessing import get_witness_states
from firsthop.store import listing_store
from firsthop.store.database import Connection
from firsthop.web.http import Request, Response, Route
from firsthop.web.pages import listing_queue, sources
from firsthop.web.pages.bindings import EXPIRY_WARNING_DAYS, MAX_EXPIRING_ROWS
from firsthop.web.pages.federation_graph import compute_graph_layout
from firsthop.web.pages.peers import count_peers, sort_by_urgency
from firsthop.web.pages.sessions import Session
from firsthop.web.services import WebServices


def create_routes(services: WebServices) -> list[Route]:
    """Return the routes of the overview, the sources, the listings, sign-in and sign-out."""
    settings, auth = services.index.settings, services.console_auth

    async def show_overview(_: Request, session: Session) -> Response:
        context: dict[str, object] = {
            "replica_lag": await services.measure_replica_lag(),
            "infinity": math.inf,
        }
        if settings.catalogue:
            context |= await _build_catalogue_context(services)
        if settings.resolution:
            context |= await _build_resolution_context(services)
        return services.renderer.render_page("overview", session=session, **context)

    routes = [auth.create_route("GET", "/console", show_overview), *auth.create_session_routes()]
    if settings.catalogue:
        routes += sources.create_routes(services)
        if settings.resolution:
            routes += listing_queue.create_routes(services)
    return routes


async def _build_catalogue_context(services: WebServices) -> dict[str, object]:
    federation = await services.create_peer_manager().get_overview()
    peers = sort_by_urgency(federation.peers)
    return {
        "peers": peers,
        "peer_counts": count_peers(peers),
        "graph": compute_graph_layout(peers, federation.leads),
        "failing_source_count": (await sources.load_source_overview(services)).failing_count,
        "queued_count": await services.index.db.run_read_transaction(listing_store.count_queued),
    }


async def _build_resolution_context(services: WebServices) -> dict[str, object]:
    index, operator = services.index, services.operator
    log_origin = log_format.get_log_origin(index.identity.url)
    size, root = await index.db.run_read_transaction(_read_tree_head)
    expiring = await operator.list_expiring_bindings(EXPIRY_WARNING_DAYS * DAY, MAX_EXPIRING_ROWS)
    return {
        "suspension_count": await operator.count_suspensions(),
        "expiring_count": len(expiring),
        "max_expiring_rows": MAX_EXPIRING_ROWS,
        "log_size": size,
        "log_root": base64.b64encode(root).decode(),
        "verifier_key": log_format.format_verifier_key(log_origin, index.identity.keys[0].public),
        "witnesses": await index.db.run_read_transaction(get_witness_states, index.settings.witnesses),
    }


def _read_tree_head(connection: Connection) -> tuple[int, bytes]:
    size = transparency_log.get_tree_size(connection)
    return size, transparency_log.compute_tree_root(connection, size)
