"""The request router: selects the route, reads a bounded body, and converts errors to problem documents."""

import asyncio
import logging
import re
import time
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import quote

from granian.rsgi import RSGIProtocolClosed, RSGIProtocolError, RSGIReadError

from firsthop.core.errors import MalformedRequest, NotFound, Problem, Reason
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.limits import Limits
from firsthop.web.http import ANY_ORIGIN, Request, Response, Route, build_problem_response

log = logging.getLogger(__name__)
_TIMEOUT_CHECK_INTERVAL_SECONDS = 0.25

type RoutesByMethod = dict[str, Route]
type RequestRecorder = Callable[[str, int, float], None]
"""Called with the path template, status and duration in seconds of each request."""


class Router:
    """Dispatches RSGI requests to `routes`.

    `prefix` is the path of the public URL. `identify_client` maps a scope to its rate-limit key,
    `record_request` receives the metrics, and `render_error_page` builds the 404 page for browsers.
    """

    def __init__(
        self,
        routes: Iterable[Route],
        prefix: str,
        limits: Limits,
        identify_client: Callable[[Any], str],
        record_request: RequestRecorder,
        render_error_page: Callable[[Problem], Response],
    ) -> None:
        self._limits, self._identify_client, self._record_request = limits, identify_client, record_request
        self._render_error_page = render_error_page
        self._body_read_start_times: dict[asyncio.Timeout, float] = {}
        routes_by_path: dict[str, RoutesByMethod] = {}
        for route in routes:
            for method in ("GET", "HEAD") if route.method == "GET" else (route.method,):
                routes_by_path.setdefault(route.path, {})[method] = route
        # A reverse proxy may strip `prefix`, so register each path with and without it.
        prefixed_routes = {
            path_prefix + path: methods
            for path_prefix in ("", prefix)
            for path, methods in routes_by_path.items()
        }
        self._static_routes = {path: methods for path, methods in prefixed_routes.items() if "{" not in path}
        self._template_routes = [
            (_compile_path_template(path), methods)
            for path, methods in prefixed_routes.items()
            if "{" in path
        ]
        if prefix and "/" in routes_by_path:
            self._static_routes[prefix] = routes_by_path["/"]

    async def handle_request(self, scope: Any, protocol: Any) -> None:
        """Handle the request in the RSGI `scope`, and write its response or error to `protocol`."""
        started_at, path_template, method = time.monotonic(), "other", scope.method
        route = None
        try:
            request = Request(scope, self._identify_client(scope))
            methods = self._static_routes.get(scope.path) or self._match_template(scope.path, request)
            route = methods.get(method)
            if route is None:
                response = (
                    _build_allow_response(method, methods)
                    if methods
                    else self._build_not_found_response(request)
                )
            else:
                path_template = route.path
                if route.authorize:
                    await route.authorize(request)
                if route.method != "GET":
                    request.body = await self._read_body(request, protocol, route)
                response = await route.handler(request)
        except Problem as problem:
            response = _build_error_response(route, problem)
        except Exception:
            log.exception("unexpected error at %s", path_template)
            response = _build_error_response(
                route, Problem("internal server error; the server log has the cause")
            )
        status, headers, content = response
        if isinstance(content, bytes) and method != "HEAD":
            protocol.write_bytes(status, headers, content)
        else:
            _send_with_content_length(protocol, method, response)
        self._record_request(path_template, status, time.monotonic() - started_at)

    async def enforce_body_timeouts(self) -> None:
        """Expire the body reads that exceed the limit `request_body_seconds`, until cancelled.

        One periodic check replaces a timer per request, which would add about 4 µs to each resolve.
        """
        while True:
            await asyncio.sleep(_TIMEOUT_CHECK_INTERVAL_SECONDS)
            cutoff = time.monotonic() - self._limits.request_body_seconds
            for timeout, started_at in self._body_read_start_times.items():
                if started_at < cutoff and not timeout.expired():
                    timeout.reschedule(0)

    def _match_template(self, path: str, request: Request) -> RoutesByMethod:
        for pattern, methods in self._template_routes:
            if match := pattern.fullmatch(path):
                request.path_parameters = match.groupdict()
                return methods
        return {}

    def _build_not_found_response(self, request: Request) -> Response:
        problem = NotFound(
            f"no route matches the path {format_truncated_repr(request.scope.path)}",
            reason=Reason.NO_SUCH_PATH,
        )
        accepts_html = "text/html" in (request.get_header("accept") or "")
        if not accepts_html:
            return build_problem_response(problem)
        path, query = request.scope.path.rstrip("/"), request.scope.query_string
        if "GET" not in (self._static_routes.get(path) or self._match_template(path, request)):
            return self._render_error_page(problem)
        # The location is relative, because a reverse proxy may have stripped the prefix.
        location = "../" * (len(request.scope.path) - len(path)) + quote(path.rpartition("/")[2])
        return 308, [("location", location + (f"?{quote(query, safe='%&=+')}" if query else ""))], b""

    async def _read_body(self, request: Request, protocol: Any, route: Route) -> bytes:
        max_bytes = route.max_body_bytes or self._limits.request_bytes
        content_length = int(request.get_header("content-length") or 0)
        if content_length > max_bytes:
            raise _build_too_large_error(max_bytes)
        timeout = asyncio.timeout(None)
        self._body_read_start_times[timeout] = time.monotonic()
        try:
            async with timeout:
                # Content-Length bounds the body unless Transfer-Encoding overrides it (RFC 9112, 6.3).
                if content_length and "transfer-encoding" not in request.headers:
                    body: bytes = await protocol.read()
                    return body
                return await _read_chunks(protocol, max_bytes)
        except RSGIReadError, RSGIProtocolError, RSGIProtocolClosed:
            raise MalformedRequest("the request body is truncated") from None
        except TimeoutError:
            raise MalformedRequest("timed out reading the request body", status=408) from None
        finally:
            del self._body_read_start_times[timeout]


def _build_error_response(route: Route | None, problem: Problem) -> Response:
    return route.render_error(problem) if route and route.render_error else build_problem_response(problem)


async def _read_chunks(protocol: Any, max_bytes: int) -> bytes:
    body = bytearray()
    async for chunk in protocol.reader():
        body += chunk
        if len(body) > max_bytes:
            raise _build_too_large_error(max_bytes)
    return bytes(body)


def _send_with_content_length(protocol: Any, method: str, response: Response) -> None:
    """Send a HEAD response or a file, for which Granian does not set Content-Length."""
    status, headers, content = response
    size = len(content) if isinstance(content, bytes) else content.stat().st_size
    headers = headers if status == 304 else [*headers, ("content-length", str(size))]
    if method == "HEAD":
        protocol.write(status, headers)
    else:
        protocol.write_file(status, headers, str(content))


def _compile_path_template(path: str) -> re.Pattern[str]:
    pattern = re.sub(r"\\{(\w+):path\\}", r"(?P<\1>[^\\0]+)", re.escape(path))
    return re.compile(re.sub(r"\\{(\w+)\\}", r"(?P<\1>[^/\\0]+)", pattern))


def _build_too_large_error(max_bytes: int) -> MalformedRequest:
    return MalformedRequest(f"the request body exceeds the limit of {max_bytes} bytes", status=413)


def _build_allow_response(method: str, methods: RoutesByMethod) -> Response:
    allowed_methods = ", ".join([*methods, "OPTIONS"])
    if method == "OPTIONS":
        cors_headers = [
            ("access-control-allow-methods", allowed_methods),
            ("access-control-allow-headers", "authorization, content-type, if-none-match"),
            ("access-control-max-age", "86400"),
        ]
        return 204, [("allow", allowed_methods), ANY_ORIGIN, *cors_headers], b""
    status, headers, body = build_problem_response(
        MalformedRequest(f"the methods allowed for this path are {allowed_methods}", status=405)
    )
    return status, [*headers, ("allow", allowed_methods)], body
