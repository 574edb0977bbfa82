"""Normalization of host names and URLs."""

import ipaddress
import re
from urllib.parse import SplitResult, quote, urlsplit

import idna

from firsthop.core.errors import MalformedRequest
from firsthop.core.formatting import format_truncated_repr

DISCOVERY_PATH = "/.well-known/agent-marketplace"
DEPLOYED_DISCOVERY_PATH = "/.well-known/ai-market.json"

_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_HOST_NAME = re.compile(rf"(?:{_LABEL}\.)*(?!\d+$|0x[0-9a-f]*$){_LABEL}")
# Fast path for most URLs: urlsplit would dominate the time to import a row.
_SIMPLE_HTTPS_URL = re.compile(r"https://([a-z0-9.-]*[a-z])(?:/[\w./~-]*)?", re.ASCII)
_PERCENT_ESCAPE = re.compile("%([0-9A-Fa-f]{2})")
_FORBIDDEN_CHARACTER = re.compile(r"[\s\x00-\x1f\x7f-\x9f\\\ud800-\udfff]|%(?![0-9A-Fa-f]{2})")
_UNRESERVED = frozenset("ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-._~")
_DEFAULT_PORTS = {"http": 80, "https": 443}


def normalize_host_name(text: str) -> str:
    """Return the host name `text` as lower-case A-labels with no trailing dot.

    Raise MalformedRequest if it is invalid or an IP address.
    """
    name = text.lower().removesuffix(".")
    if not text.isascii() or "xn--" in name:
        try:
            name = idna.encode(text, uts46=True).decode().removesuffix(".")
        except (idna.IDNAError, UnicodeError) as error:
            raise MalformedRequest(f"{format_truncated_repr(text)} is not a domain name: {error}") from None
    if len(name) > 253 or not _HOST_NAME.fullmatch(name):
        raise MalformedRequest(
            f"{format_truncated_repr(text)} is not a domain name: expected labels of "
            "letters, digits and inner hyphens, "
            "joined by dots, and not an IP address"
        )
    return name


def is_loopback(host: str) -> bool:
    """Return whether `host` is localhost or a loopback IP literal."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def normalize_url(text: str) -> str:
    """Normalize `text` as in RFC 3986. Raise MalformedRequest unless it is an absolute http(s) URL."""
    parts, port = _split_url(text)
    authority = _normalize_host(parts.hostname or "")
    if port is not None and port != _DEFAULT_PORTS[parts.scheme]:
        authority += f":{port}"
    url = f"{parts.scheme}://{authority}{_remove_dot_segments(_normalize_escapes(parts.path))}"
    if "?" in text.partition("#")[0]:
        url += "?" + _normalize_escapes(parts.query)
    if "#" in text:
        url += "#" + _normalize_escapes(parts.fragment)
    return url


def normalize_index_url(text: str) -> str:
    """Return the base URL of an index from `text`: its host, base URL or discovery document URL.

    Raise MalformedRequest if `text` is invalid or has a query.
    """
    text = text.strip()
    if "://" not in text:
        uses_http = is_loopback(_split_url("http://" + text)[0].hostname or "")
        text = ("http://" if uses_http else "https://") + text
    url = normalize_url(text).partition("#")[0]
    if "?" in url:
        raise MalformedRequest(f"an index URL must not have a query, but {format_truncated_repr(text)} does")
    return url.rstrip("/").removesuffix(DISCOVERY_PATH).removesuffix(DEPLOYED_DISCOVERY_PATH).rstrip("/")


def parse_origin(url: str) -> tuple[str, str, int]:
    """Return the scheme, host and port of `url`. Raise MalformedRequest if it is invalid."""
    if match := _SIMPLE_HTTPS_URL.fullmatch(url):
        return "https", normalize_host_name(match[1]), 443
    parts, port = _split_url(url)
    return (
        parts.scheme,
        _normalize_host(parts.hostname or "").strip("[]"),
        port or _DEFAULT_PORTS[parts.scheme],
    )


def _split_url(text: str) -> tuple[SplitResult, int | None]:
    if match := _FORBIDDEN_CHARACTER.search(text):
        raise MalformedRequest(f"{format_truncated_repr(text)} is not a URL: it contains {match[0]!r}")
    try:
        parts = urlsplit(text)
        port = parts.port
    except ValueError as error:
        raise MalformedRequest(f"{format_truncated_repr(text)} is not a URL: {error}") from None
    if parts.scheme not in _DEFAULT_PORTS or not parts.hostname:
        raise MalformedRequest(
            f"{format_truncated_repr(text)} is not an absolute URL that starts with https://"
        )
    if parts.username is not None:
        raise MalformedRequest(
            f"the URL for {format_truncated_repr(parts.hostname)} contains a user name or password"
        )
    return parts, port


def _normalize_host(text: str) -> str:
    if not (":" in text or text[-1].isdigit()):
        return normalize_host_name(text)
    try:
        address = ipaddress.ip_address(text)
    except ValueError:
        return normalize_host_name(text)
    return f"[{address}]" if address.version == 6 else str(address)


def _normalize_escapes(text: str) -> str:
    def normalize_escape(escape: re.Match[str]) -> str:
        character = chr(int(escape[1], 16))
        return character if character in _UNRESERVED else escape[0].upper()

    return _PERCENT_ESCAPE.sub(normalize_escape, quote(text, safe="%/?:@!$&'()*+,;="))


def _remove_dot_segments(path: str) -> str:
    segments = path.split("/")[1:]
    output_segments: list[str] = []
    for segment in segments:
        if segment == "..":
            del output_segments[-1:]
        elif segment != ".":
            output_segments.append(segment)
    if segments and segments[-1] in (".", ".."):
        output_segments.append("")
    return "/" + "/".join(output_segments)
