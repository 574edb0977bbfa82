"""The route of the MCP server."""

from typing import Any
from urllib.parse import urlsplit

from firsthop.core.errors import Unauthorized
from firsthop.web.http import Request, Response, Route
from firsthop.web.services import WebServices


def create_mcp_routes(services: WebServices) -> list[Route]:
    """Return POST /mcp. The router's 405 for GET tells clients that there is no event stream."""

    async def handle_message(request: Request) -> Response:
        # Imported on first use, to keep worker start-up short.
        from firsthop.web.mcp.protocol import handle_post
        from firsthop.web.mcp.tools import IndexTools

        url = urlsplit(services.index.identity.url)
        # The transport requires this check against DNS rebinding.
        if request.get_header("origin") not in (None, f"{url.scheme}://{url.netloc}"):
            raise Unauthorized("/mcp does not accept requests from a web page of another origin")
        return await handle_post(request, IndexTools(services, request).create_tools())

    summary = "Search and resolve as MCP tools, by Streamable HTTP"
    message = dict[str, Any] | list[dict[str, Any]]
    return [
        Route("POST", "/mcp", handle_message, summary, body=message, response=message, error_response=message)
    ]
