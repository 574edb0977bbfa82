"""The Jinja2 environment and its filters. Imported lazily, when the first page is rendered."""

import re
from datetime import datetime
from typing import Any

import msgspec
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from firsthop.core.errors import MalformedRequest
from firsthop.core.formatting import format_count, format_time, parse_time, to_utc_datetime
from firsthop.core.limits import KB
from firsthop.core.urls import parse_origin
from firsthop.descriptors import media_types
from firsthop.web.pages import remedies, rendering

_MAX_INDENTED_BYTES = 32 * KB
_TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\dZ")
_TARGET_TYPES = {
    media_types.A2A_CARD: "A2A agent card",
    media_types.MCP_SERVER: "MCP server card",
    media_types.AI_CATALOG: "AI Catalog",
    media_types.AGENTFACTS: "AgentFacts document",
}


def create_environment(**template_globals: Any) -> Environment:
    """Return the environment, with `template_globals` available in every template."""
    environment = Environment(
        loader=PackageLoader("firsthop.web.pages"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.globals |= {
        "static": f"/static/{rendering.get_static_version()}/",
        "target_types": _TARGET_TYPES,
        "remedies": remedies.REMEDIES,
        "find_remedy": remedies.find_remedy,
        **template_globals,
    }
    environment.filters |= {
        "format_time": _format_time_element,
        "format_timestamps": _format_timestamps,
        "format_sentence": _format_sentence,
        "format_count": format_count,
        "format_json": _format_json,
        "strip_https": lambda url: url.removeprefix("https://"),
    }
    environment.tests["https"] = _is_https
    return environment


def _format_json(value: object) -> str:
    """Indent `value` only if it is small: indentation can grow deeply nested JSON a hundredfold."""
    compact = msgspec.json.encode(value)
    return msgspec.json.format(compact, indent=2 if len(compact) <= _MAX_INDENTED_BYTES else 0).decode()


def _format_time_element(time: float | datetime | str) -> Markup:
    if isinstance(time, str):
        time = parse_time(time)
    utc = to_utc_datetime(time.timestamp() if isinstance(time, datetime) else time)
    return Markup(f'<time datetime="{format_time(utc)}">{utc.day} {utc:%b %Y, %H:%M} UTC</time>')


def _format_timestamps(text: str) -> Markup:
    """Escape `text`, and put each RFC 3339 timestamp in a <time> element, which the browser localizes."""
    return Markup(_TIMESTAMP.sub(r'<time datetime="\g<0>">\g<0></time>', str(escape(text))))


def _format_sentence(text: str) -> str:
    """Add a full stop, and capitalize the first word unless it could be a case-sensitive identifier."""
    first_word = text.partition(" ")[0]
    return (
        text[0].upper() + text[1:] if first_word.isalpha() and first_word.islower() else text
    ).removesuffix(".") + "."


def _is_https(url: str) -> bool:
    try:
        return parse_origin(url)[0] == "https"
    except MalformedRequest:
        return False
