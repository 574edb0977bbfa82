"""Chooses ARD identifiers. Clients reject a whole response for one identifier outside their grammar."""

import re
from contextlib import suppress
from urllib.parse import urlsplit

from firsthop.core.errors import MalformedRequest
from firsthop.core.subjects import parse_subject
from firsthop.descriptors.json_documents import get_string
from firsthop.descriptors.media_types import A2A_CARD
from firsthop.index.servers.view import ServerView

_DOMAIN = re.compile(r"(?=.{1,253}\Z)(?:[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?\.)+[a-z]{2,63}", re.I | re.A)
_URN = re.compile(r"urn:air?:([^:]+):(.+)", re.IGNORECASE)
_FALLBACK_PUBLISHER = "firsthop.invalid"  # reserved by RFC 2606


def get_publisher(identifier: str) -> str:
    """Return the publisher domain of a valid `identifier`, in lower case."""
    return identifier.split(":")[2].lower()


def create_identifier(index_url: str, name: str) -> str:
    """Return the identifier `name` under the host of `index_url`, or a reserved one if that is no domain."""
    host = urlsplit(index_url).hostname or ""
    return f"urn:air:{host if _DOMAIN.fullmatch(host) else _FALLBACK_PUBLISHER}:{name}"


def choose_identifier(server: ServerView, media_type: str, name: str, origin_url: str) -> str:
    """Return the identifier of `server`, which has `media_type` and `name` at the index `origin_url`.

    A listing is named by its subject only. Without a proved domain or an identifier from its source, a
    server is named under the host of `origin_url`.
    """
    entry = server.newest_entry
    unique_name = f"{_replace_invalid_characters(name)[:80].strip('.-') or 'entry'}-{server.server_id[:12]}"
    identifier = None
    if text := get_string(entry, "subject"):
        with suppress(MalformedRequest):
            subject = parse_subject(text, get_string(entry, "subject_type"))
            if subject.type == "agent-name" and media_type == A2A_CARD:
                identifier = f"urn:air:{subject.domain}:agent:{subject.name.rpartition('@')[0]}"
            elif subject.type == "urn":
                identifier = subject.name
            elif subject.anchor.type == "domain":
                identifier = f"urn:air:{subject.anchor.name}:{unique_name}"
    else:
        identifier = get_string(entry, "identifier")
    if (match := _URN.fullmatch(identifier or "")) and _DOMAIN.fullmatch(match[1]):
        segments = (_replace_invalid_characters(segment) or "-" for segment in match[2].split(":"))
        return f"urn:air:{match[1]}:{':'.join(segments)}"
    return create_identifier(origin_url, unique_name)


def _replace_invalid_characters(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9._-]+", "-", name.replace("/", "."))
