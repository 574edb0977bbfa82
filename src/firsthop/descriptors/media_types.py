"""The media types of descriptors, and their deprecated aliases."""

A2A_CARD = "application/a2a-agent-card+json"
AI_CATALOG = "application/ai-catalog+json"
MCP_SERVER = "application/mcp-server-card+json"
AGENTFACTS = "application/agentfacts+json"
DID_DOCUMENT = "application/did+json"

ALIASES = {
    "application/mcp-server+json": MCP_SERVER,
    "application/did+ld+json": DID_DOCUMENT,
    "application/ai-skill": "application/agent-skills+md",
    "application/ai-skill+md": "application/agent-skills+md",
    "application/agentskill+zip": "application/agent-skills+zip",
}

KINDS = {
    A2A_CARD: "a2a-agent-card",
    AI_CATALOG: "ai-catalog",
    MCP_SERVER: "mcp-server",
    AGENTFACTS: "agentfacts",
    DID_DOCUMENT: "did-document",
}


def canonicalize_media_type(media_type: str) -> str:
    """Return `media_type` in lower case, without parameters, and with any alias resolved."""
    essence = media_type.partition(";")[0].strip().lower()
    return ALIASES.get(essence, essence)


def get_descriptor_kind(media_type: str) -> str | None:
    """Return the descriptor kind for `media_type`, or None if there is no parser for it."""
    return KINDS.get(canonicalize_media_type(media_type))


def suggest_media_type(media_type: str) -> str | None:
    """Return the known type that `media_type` is probably a misspelling of, or None."""
    import difflib  # only `publish` needs it, and every resolve imports this module

    known_types = [*KINDS, "application/vnd.dns-aid+json"]
    canonical = canonicalize_media_type(media_type)
    if canonical in known_types or canonical in ALIASES.values():
        return None
    # Compare only the distinctive part: most types share the prefix application/ and the suffix +json.
    types_by_stem = {_get_stem(known_type): known_type for known_type in known_types}
    types_by_stem |= {"a2a": A2A_CARD, "agent-card": A2A_CARD, "mcp": MCP_SERVER}
    matches = difflib.get_close_matches(_get_stem(canonical), types_by_stem, n=1, cutoff=0.8)
    return types_by_stem[matches[0]] if matches else None


def _get_stem(media_type: str) -> str:
    return media_type.partition("/")[2].removesuffix("json").rstrip("+-.").removeprefix("vnd.")
