"""The read routes of the MCP Registry API, as a sub-registry serves them."""

import re
from typing import Any

import msgspec

from firsthop.core.errors import NotFound
from firsthop.index.servers import release_queries
from firsthop.index.servers.release_queries import ServerList, ServerListQuery, VersionQuery
from firsthop.web.http import Request, Response, Route, build_json_response
from firsthop.web.services import WebServices

_SERVERS_PATH = "/v0.1/servers"
_VERSIONS_PATH = _SERVERS_PATH + "/{serverName:path}/versions"
# The server has already decoded %2F. A name has exactly one slash, and a version may have any number.
_NAME_AND_VERSION = re.compile(r"([^/]+/[^/]+)/versions(?:/(.+))?", re.DOTALL)


def create_mcp_registry_routes(services: WebServices) -> list[Route]:
    """Return the routes under /v0.1/servers."""
    index, run_transaction = services.read_index, services.read_index.db.run_read_transaction

    async def prepare_request(request: Request) -> None:
        services.search_rate_limiter.consume_token(request.client)
        await services.server_view.wait_until_current()

    async def list_servers(request: Request) -> Response:
        query = request.parse_query(ServerListQuery)
        await prepare_request(request)
        return build_json_response(await run_transaction(release_queries.list_server_page, index, query))

    async def get_versions(request: Request) -> Response:
        query = request.parse_query(VersionQuery)
        name, version = _parse_name_and_version(request.path_parameters)
        await prepare_request(request)
        if version is None:
            return build_json_response(
                await run_transaction(release_queries.list_versions, index, name, query)
            )
        body = await run_transaction(release_queries.get_version, index, name, version, query)
        return build_json_response(msgspec.Raw(body))

    return [
        Route(
            "GET",
            _SERVERS_PATH,
            list_servers,
            "List the versions of MCP servers",
            ServerListQuery,
            response=ServerList,
        ),
        Route(
            "GET",
            _VERSIONS_PATH,
            get_versions,
            "List the versions of one MCP server",
            VersionQuery,
            response=ServerList,
        ),
        Route(
            "GET",
            _VERSIONS_PATH + "/{version:path}",
            get_versions,
            "Get one version of an MCP server, or `latest`",
            VersionQuery,
            response=dict[str, Any],
        ),
    ]


def _parse_name_and_version(parameters: dict[str, str]) -> tuple[str, str | None]:
    version = f"/{parameters['version']}" if "version" in parameters else ""
    if not (match := _NAME_AND_VERSION.fullmatch(f"{parameters['serverName']}/versions{version}")):
        detail = "a server name has the form namespace/name"
        raise NotFound(detail, error=detail)
    return match[1], match[2]
