"""Routes for liveness, readiness, metrics and the OpenAPI document."""

import asyncio
import ipaddress
from typing import Annotated

import msgspec

from firsthop.core.errors import Reason, Unavailable
from firsthop.index.identity import require_recovery_complete
from firsthop.web.http import NO_STORE, Request, Response, Route, build_json_response
from firsthop.web.services import WebServices
from firsthop.web.write_probe import WriteProbe

_PROMETHEUS_MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_FORWARDING_HEADERS = ("x-forwarded-for", "forwarded", "x-real-ip")


class Health(msgspec.Struct):
    """The body of a successful health check."""

    status: str = "ok"


class ReadinessQuery(msgspec.Struct):
    """The query of GET /ready."""

    writes: Annotated[bool, msgspec.Meta(description="If false, a node that only reads is ready.")] = True


def create_monitoring_routes(services: WebServices, other_routes: list[Route]) -> list[Route]:
    """Return the monitoring routes. /openapi.json describes them and `other_routes`."""
    index, write_probe = services.index, WriteProbe(services.index.db)
    openapi_by_url: dict[str, Response] = {}

    async def get_health(request: Request) -> Response:
        return build_json_response(Health())

    async def get_readiness(request: Request) -> Response:
        require_recovery_complete(await index.db.run_read_transaction(index.read_identity))
        if services.replica:
            await services.replica.db.wait_until_current()
        if request.parse_query(ReadinessQuery).writes and not await write_probe.is_writable():
            raise Unavailable(
                "writes are failing: the database is full, read-only or locked; see the server log",
                reason=Reason.NOT_WRITABLE,
            )
        return build_json_response(Health())

    async def get_metrics(request: Request) -> Response:
        if not _is_from_private_network(request):
            await services.operator_tokens.authorize_token(request.bearer_token, "lookup")
        is_writable, lag_seconds = await asyncio.gather(
            write_probe.is_writable(), services.measure_replica_lag()
        )
        return (
            200,
            [("content-type", _PROMETHEUS_MEDIA_TYPE), NO_STORE],
            await asyncio.to_thread(_render_metrics, services, is_writable, lag_seconds),
        )

    async def get_openapi(request: Request) -> Response:
        url = index.identity.url
        if url not in openapi_by_url:
            openapi_by_url[url] = await asyncio.to_thread(
                _build_openapi_response, url, [*other_routes, *routes]
            )
        return openapi_by_url[url]

    routes = [
        Route("GET", "/health", get_health, "Liveness: the process responds", response=Health),
        Route(
            "GET",
            "/ready",
            get_readiness,
            "Readiness: the database accepts reads and writes, and no recovery is pending",
            query=ReadinessQuery,
            response=Health,
        ),
        Route(
            "GET",
            "/metrics",
            get_metrics,
            "Prometheus metrics of this node. A public or proxied client needs a lookup token.",
            media_type=_PROMETHEUS_MEDIA_TYPE,
        ),
        Route("GET", "/openapi.json", get_openapi, "This document"),
    ]
    return routes


def _is_from_private_network(request: Request) -> bool:
    """Return whether `request` came from a non-public address, and through no proxy."""
    if any(name in request.headers for name in _FORWARDING_HEADERS):
        return False
    return not ipaddress.ip_address(request.scope.client.rpartition(":")[0].strip("[]")).is_global


# These functions import lazily, in a thread, to keep worker start-up short.
def _render_metrics(services: WebServices, is_writable: bool, replica_lag_seconds: float | None) -> bytes:
    from firsthop.web.exposition import render_metrics

    return render_metrics(services.index, services.request_metrics, is_writable, replica_lag_seconds)


def _build_openapi_response(url: str, routes: list[Route]) -> Response:
    from firsthop.web.openapi import build_openapi_document

    return build_json_response(build_openapi_document(url, routes))
