"""The application that one worker process runs: its routes and its background tasks."""

import asyncio
import signal
from contextlib import suppress
from urllib.parse import unquote, urlsplit

from firsthop.core.errors import Unavailable
from firsthop.index.context import Index
from firsthop.web.catalogue_access import CatalogueAccess
from firsthop.web.http import Route
from firsthop.web.pages.routes import create_page_routes
from firsthop.web.rate_limit import create_client_identifier
from firsthop.web.router import Router
from firsthop.web.routes import (
    ard,
    catalogue,
    discovery,
    mcp,
    mcp_registry,
    monitoring,
    nanda_v2,
    registry,
    search,
    transparency_log,
)
from firsthop.web.services import WebServices

_POLL_INTERVAL_SECONDS = 0.25


def create_routes(services: WebServices) -> list[Route]:
    """Return the routes of the planes that the settings of `services.index` enable.

    Every route of the catalogue plane passes through `CatalogueAccess`.
    """
    index = services.index
    factories, catalogue_factories = [discovery.create_discovery_routes], [mcp.create_mcp_routes]
    if index.settings.resolution:
        factories += [
            registry.create_resolution_routes,
            registry.create_publishing_routes,
            nanda_v2.create_nanda_routes,
            transparency_log.create_log_routes,
        ]
    if index.settings.catalogue:
        catalogue_factories += [
            ard.create_ard_routes,
            catalogue.create_catalogue_routes,
            search.create_search_routes,
            mcp_registry.create_mcp_registry_routes,
            discovery.create_announcement_routes,
        ]
    access = CatalogueAccess(index, services.operator_tokens)
    routes = [
        *(route for factory in factories for route in factory(services)),
        *access.protect_routes(route for factory in catalogue_factories for route in factory(services)),
        *create_page_routes(services, access),
    ]
    return [*routes, *monitoring.create_monitoring_routes(services, routes)]


class Worker:
    """The RSGI application of one worker. Granian calls its `__rsgi*__` members."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._services = services = WebServices(index)
        self._router = Router(
            create_routes(services),
            unquote(urlsplit(index.identity.url).path),
            index.limits,
            create_client_identifier(index.settings.trusted_proxies),
            services.request_metrics.record_request,
            services.renderer.render_error,
        )
        self.__rsgi__ = self._router.handle_request

    def __rsgi_init__(self) -> None:
        self._loop = asyncio.get_event_loop()
        # uvloop dispatches a signal that arrives before the loop runs only together with the next signal.
        # Without this no-op signal, a worker that receives SIGINT or SIGTERM now would never stop.
        self._loop.add_signal_handler(signal.SIGURG, lambda: None)
        self._loop.call_soon(signal.raise_signal, signal.SIGURG)
        self._tasks = [
            self._loop.create_task(self._router.enforce_body_timeouts()),
            self._loop.create_task(self._poll_identity()),
        ]

    def __rsgi_del__(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._loop.run_until_complete(self._services.aclose())

    async def _poll_identity(self) -> None:
        """Refresh the cached identity, which other processes change by a key rotation or a restore."""
        while True:
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
            with suppress(Unavailable):
                await self._index.db.run_read_transaction(self._index.read_identity)
