"""Chooses the `namespace/name` under which the MCP Registry API serves a server."""

import re
from contextlib import suppress
from urllib.parse import urlsplit

from firsthop.core.errors import MalformedRequest
from firsthop.core.subjects import Subject, parse_subject
from firsthop.descriptors.json_documents import get_string
from firsthop.index.servers.view import ServerView
from firsthop.store.record_store import compute_id
from firsthop.store.server_store import Precedence

_REGISTRY_NAME = re.compile(r"(?=.{3,200}\Z)[A-Za-z0-9.-]+/[A-Za-z0-9._-]+")


def is_registry_name(name: str) -> bool:
    """Return whether the schema of server.json permits `name`."""
    return _REGISTRY_NAME.fullmatch(name) is not None


def choose_registry_name(server: ServerView) -> str | None:
    """Return the name of `server`, or None if it is not an MCP server.

    A valid name is kept, unless a listing claims a namespace that its subject does not prove. Otherwise the
    namespace is derived from the listing's subject, or from the host of the endpoint.
    """
    if server.precedence == Precedence.MIRROR:
        return server.records[0].name if server.records else None
    entry = server.newest_entry
    if entry.get("protocol") != "mcp" or not any(
        member in entry for member in ("invoke_url", "packages", "record_key")
    ):
        return None
    name = get_string(entry, "name" if "identifier" in entry else "server", "name")
    if server.precedence == Precedence.LISTING or (entry.get("subject") and entry.get("subject_type")):
        namespace = _get_subject_namespace(get_string(entry, "subject"), get_string(entry, "subject_type"))
        if is_registry_name(name) and name.partition("/")[0].lower() == namespace:
            return name
    elif is_registry_name(name):
        return name
    else:
        namespace = _get_endpoint_namespace(get_string(entry, "invoke_url"))
    slug = re.sub(r"[^a-z0-9._]+", "-", name.rpartition("/")[2].lower())[:80].strip("-.")
    return f"{namespace}/{slug or 'server'}"


def _get_subject_namespace(text: str, subject_type: str) -> str:
    subject: Subject | None = None
    with suppress(MalformedRequest):
        subject = parse_subject(text, subject_type)
    if subject and (anchor := subject.anchor).type == "domain":
        return _reverse_host(anchor.name)
    if subject and subject.name.startswith("github:"):
        return _reverse_host(subject.name.removeprefix("github:").partition("/")[0] + ".github.io")
    # A mailbox or a key proves no domain. The top-level domain `invalid` is reserved (RFC 2606).
    return f"invalid.{compute_id(text, subject_type)}"


def _get_endpoint_namespace(url: str) -> str:
    try:
        return _reverse_host(urlsplit(url).hostname or "local")
    except ValueError:
        return "local"


def _reverse_host(host: str) -> str:
    return re.sub(r"[^a-z0-9.]", "-", ".".join(reversed(host.split("."))))[:110]
