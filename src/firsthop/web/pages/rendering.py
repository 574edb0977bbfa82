"""Page rendering and static files: security headers, the same-origin check of forms, and error pages."""

import hashlib
from collections.abc import Awaitable, Callable
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal
from urllib.parse import urlencode, urlsplit

import msgspec

from firsthop.core.errors import NotFound, Problem, Unauthorized
from firsthop.index.context import Index
from firsthop.web.http import NO_STORE, Request, Response, Route, build_problem_response

if TYPE_CHECKING:
    from jinja2 import Environment

type Handler = Callable[[Request], Awaitable[Response]]

_NO_SNIFF = ("x-content-type-options", "nosniff")
_CACHE_IMMUTABLE = ("cache-control", "public, max-age=31536000, immutable")
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


@cache
def _load_static_files() -> dict[str, tuple[str, bytes]]:
    paths = sorted(
        path for path in Path(__file__).with_name("static").iterdir() if path.suffix in _MEDIA_TYPES
    )
    return {path.name: (f"{_MEDIA_TYPES[path.suffix]}; charset=utf-8", path.read_bytes()) for path in paths}


@cache
def get_static_version() -> str:
    """Return a digest of all static files. Their URLs contain it, so browsers can cache them indefinitely."""
    return hashlib.sha256(b"".join(body for _, body in _load_static_files().values())).hexdigest()[:12]


async def serve_static_file(request: Request) -> Response:
    """Return the file in the path parameter `name`, or raise NotFound."""
    if (static_file := _load_static_files().get(request.path_parameters["name"])) is None:
        raise NotFound("there is no such file")
    # During a rolling upgrade, `version` can belong to another release; do not cache under its URL.
    cache_control = (
        _CACHE_IMMUTABLE if request.path_parameters["version"] == get_static_version() else NO_STORE
    )
    return 200, [("content-type", static_file[0]), cache_control, _NO_SNIFF], static_file[1]


_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_PAGE_HEADERS = [
    ("content-type", "text/html; charset=utf-8"),
    ("content-security-policy", _CONTENT_SECURITY_POLICY),
    # With no-referrer, browsers would send "Origin: null" for same-origin forms.
    ("referrer-policy", "same-origin"),
    ("cross-origin-opener-policy", "same-origin"),
    _NO_SNIFF,
    NO_STORE,
]


class PageRenderer:
    """Renders the templates of `index`, and builds URLs under its path prefix."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._prefix = urlsplit(index.identity.url).path

    def create_route(self, method: Literal["GET", "POST"], path: str, handler: Handler) -> Route:
        """Return a route that rejects cross-origin POSTs, and renders a Problem as an error page."""

        async def handle_request(request: Request) -> Response:
            try:
                if method == "POST":
                    self._require_same_origin(request)
                return await handler(request)
            except Problem as problem:
                return self.render_error(problem)

        return Route(method, path, handle_request)

    def render_page(self, template: str, problem: Problem | None = None, /, **context: object) -> Response:
        """Render `template` with `context`. A `problem` sets the same status and detail as in the API."""
        status, headers, document = 200, list(_PAGE_HEADERS), None
        if problem:
            status, api_headers, body = build_problem_response(problem)
            assert isinstance(body, bytes)
            document = {"reason": None, **msgspec.json.decode(body)}
            headers += [header for header in api_headers if header[0] in ("retry-after", "www-authenticate")]
        text = self._environment.get_template(template + ".html").render(context, problem=document)
        return status, headers, text.encode(errors="replace")

    def render_error(self, problem: Problem) -> Response:
        """Render the error page for `problem`."""
        return self.render_page("error", problem)

    def build_url(self, path: str, **query: object) -> str:
        """Return `path` under the path prefix, with the non-empty values of `query`."""
        parameters = {name: value for name, value in query.items() if value}
        return self._prefix + path + (f"?{urlencode(parameters)}" if parameters else "")

    def build_redirect(self, path: str, **query: object) -> Response:
        """Return a 303 response to `build_url(path, **query)`."""
        return 303, [("location", self.build_url(path, **query)), NO_STORE], b""

    @cached_property
    def _environment(self) -> Environment:
        from firsthop.web.pages.templating import create_environment

        return create_environment(index=self._index, settings=self._index.settings, build_url=self.build_url)

    def _require_same_origin(self, request: Request) -> None:
        """Raise Unauthorized for a cross-origin form. Over plain http, browsers omit Sec-Fetch-Site."""
        if fetch_site := request.get_header("sec-fetch-site"):
            is_same_origin = fetch_site in ("same-origin", "none")
        elif origin := request.get_header("origin"):
            hosts = (request.get_header("host"), urlsplit(self._index.identity.url).netloc)
            is_same_origin = origin.partition("://")[2] in hosts
        else:
            is_same_origin = True
        if not is_same_origin:
            raise Unauthorized("this form was sent from another site, so nothing was done")
