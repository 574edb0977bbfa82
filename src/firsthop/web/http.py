"""The request, response and route types of the HTTP server, and functions that build responses."""

import logging
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal
from urllib.parse import parse_qsl

import msgspec

from firsthop.core import errors
from firsthop.core.errors import MalformedRequest, Problem, Reason
from firsthop.core.formatting import format_truncated_repr

log = logging.getLogger(__name__)

type Headers = list[tuple[str, str]]
type Response = tuple[int, Headers, bytes | Path]
"""The status, headers with lower-case names, and body. Granian sends a Path body itself."""

JSON = "application/json"
ANY_ORIGIN = ("access-control-allow-origin", "*")
NO_STORE = ("cache-control", "no-store")


class Request:
    """An HTTP request: Granian's RSGI `scope`, the rate-limit key `client`, and the buffered body."""

    __slots__ = ("body", "client", "headers", "path_parameters", "scope")

    def __init__(self, scope: Any, client: str) -> None:
        self.scope = scope
        self.headers: Any = scope.headers
        self.client = client
        """The rate-limit key: the client's IPv4 address or IPv6 /64, resolved through trusted proxies."""
        self.body = b""
        self.path_parameters: dict[str, str] = {}

    def get_header(self, name: str) -> str | None:
        """Return the header `name` (lower case), or None. Raise MalformedRequest if it is not ASCII."""
        try:
            value: str | None = self.headers.get(name)
        except ValueError:
            raise MalformedRequest(f"the {name} header is not ASCII") from None
        return value

    @property
    def bearer_token(self) -> str | None:
        """The token of an `Authorization: Bearer` header, or None."""
        scheme, _, token = (self.get_header("authorization") or "").partition(" ")
        return token.strip() if scheme.lower() == "bearer" else None

    def parse_query[T](self, schema: type[T]) -> T:
        """Convert the query string to `schema`. Raise MalformedRequest if it is invalid."""
        return _parse_urlencoded(self.scope.query_string, schema)

    def parse_form[T](self, schema: type[T]) -> T:
        """Convert the URL-encoded body to `schema`. Raise MalformedRequest if it is invalid."""
        return _parse_urlencoded(self.body.decode(errors="replace"), schema)

    def parse_json[T](self, schema: type[T]) -> T:
        """Decode the body as `schema`. Raise MalformedRequest if it or its Content-Type is invalid."""
        content_type = self.get_header("content-type") or ""
        if content_type != JSON and content_type.partition(";")[0].strip().lower() != JSON:
            raise MalformedRequest(
                f"Content-Type must be {JSON}, not {format_truncated_repr(content_type)}", status=415
            )
        try:
            value: T = _get_json_decoder(schema)(self.body)  # type: ignore[arg-type]
        except (ValueError, RecursionError) as error:
            raise MalformedRequest(f"request body: {error}") from None
        return value

    def matches_etag(self, etag: str) -> bool:
        """Return whether If-None-Match matches `etag` by the weak comparison of RFC 9110."""
        if_none_match = self.get_header("if-none-match")
        if if_none_match is None:
            return False
        tags = {tag.strip().removeprefix("W/") for tag in if_none_match.split(",")}
        return "*" in tags or etag.removeprefix("W/") in tags


@dataclass(frozen=True)
class Route:
    """A method and path with their handler. `query`, `body` and `response` are the OpenAPI schema types."""

    method: Literal["GET", "POST", "PUT", "DELETE"]
    """A GET route also handles HEAD."""
    path: str
    """A path template: `{name}` matches one segment, and `{name:path}` matches the remainder."""
    handler: Callable[[Request], Awaitable[Response]]
    summary: str | None = None
    """The OpenAPI summary. If None, as for HTML pages, the OpenAPI document omits the route."""
    query: Any = None
    body: Any = None
    response: Any = None
    media_type: str = JSON
    max_body_bytes: int | None = None
    """Overrides the limit `request_bytes` for this route."""
    authorize: Callable[[Request], Awaitable[None]] | None = None
    """Runs before the body is read. Raises Unauthorized if the bearer token is missing or invalid."""
    error_response: Any = None
    """The OpenAPI schema type of JSON errors that the handler returns instead of a problem document."""
    render_error: Callable[[Problem], Response] | None = None
    """Replaces `build_problem_response` for this route."""


def build_json_response(value: object, status: int = 200) -> Response:
    """Return an uncacheable response with `value` encoded as JSON."""
    return status, [("content-type", JSON), NO_STORE, ANY_ORIGIN], msgspec.json.encode(value)


def build_problem_response(problem: Problem) -> Response:
    """Return `problem` as an RFC 9457 problem document, with the headers that its status requires."""
    headers = [("content-type", errors.PROBLEM_MEDIA_TYPE), NO_STORE, ANY_ORIGIN]
    if "retryAfter" in problem.members:
        headers.append(("retry-after", str(problem.members["retryAfter"])))
    if problem.status == 401:
        headers.append(("www-authenticate", "Bearer"))
    if problem.reason == Reason.DATABASE:
        log.warning("%s", problem.detail)
    return problem.status, headers, msgspec.json.encode(build_problem_document(problem))


def build_problem_document(problem: Problem) -> dict[str, Any]:
    """Return the document of `problem` that a remote client may see."""
    document = problem.document()
    if problem.reason == Reason.DATABASE:
        # The driver's message can contain host and user names.
        document["detail"] = "the database is not available"
    return document


@cache
def _get_json_decoder(schema: type) -> Callable[[bytes], Any]:
    return msgspec.json.Decoder(schema).decode


def _parse_urlencoded[T](text: str, schema: type[T]) -> T:
    try:
        fields = dict(parse_qsl(text, max_num_fields=100))
        if any("\0" in value for value in fields.values()):
            raise ValueError("a value contains a NUL character")
        return msgspec.convert(fields, schema, strict=False)
    except ValueError as error:
        raise MalformedRequest(f"parameters: {error}") from None


_DOCUMENT_HEADERS = [
    ("cache-control", "no-cache"),
    ("vary", "accept-encoding"),
    ANY_ORIGIN,
    ("access-control-expose-headers", "etag"),
]
_UNCOMPRESSED_HEADERS = [*_DOCUMENT_HEADERS, ("content-type", JSON)]
_GZIP_HEADERS = [*_UNCOMPRESSED_HEADERS, ("content-encoding", "gzip")]
_ZERO_WEIGHT = re.compile(r"q=0(\.0*)?")


def accepts_gzip(request: Request) -> bool:
    """Return whether the Accept-Encoding header of `request` gives gzip a nonzero weight."""
    accept_encoding = request.get_header("accept-encoding")
    if not accept_encoding:
        return False
    weights = dict(
        coding.partition(";")[::2] for coding in "".join(accept_encoding.lower().split()).split(",")
    )
    return not _ZERO_WEIGHT.fullmatch(weights.get("gzip", weights.get("*", "q=0")))


def build_document_response(request: Request, etag: str, body: bytes | Path, compressed: bool) -> Response:
    """Return a public JSON document, or 304 if `request` has its `etag`.

    `compressed` states whether `body` is gzipped. `etag` must be weak, because both encodings share it.
    """
    if request.matches_etag(etag):
        return 304, [*_DOCUMENT_HEADERS, ("etag", etag)], b""
    return 200, [*(_GZIP_HEADERS if compressed else _UNCOMPRESSED_HEADERS), ("etag", etag)], body
