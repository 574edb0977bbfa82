"""Search request and response types, with the member names that deployed hubs use."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta

from firsthop.core.errors import MalformedRequest
from firsthop.core.limits import Limits
from firsthop.core.urls import normalize_index_url

SEARCH_PATH = "/ai-market/v2/search"
ANY_ORIGIN, LOCAL_ORIGIN = "any", "local"


class SearchQuery(msgspec.Struct, frozen=True):
    """The parameters of a search request."""

    intent: Annotated[str, Meta(description="A sentence, keywords or a name. Empty lists all entries.")] = ""
    hub: Annotated[str, Meta(description='"any", "local", or the URL of one origin.')] = ANY_ORIGIN
    budget: Annotated[float, Meta(ge=0, description="The highest price of a call, in USD.")] | None = None
    limit: Annotated[int, Meta(ge=0, description="Page size. 0 selects the maximum, which also caps it.")] = (
        20
    )
    offset: Annotated[int, Meta(ge=0, le=2**31)] = 0
    protocol: Annotated[str, Meta(max_length=64, description="Such as a2a or mcp. Empty is any.")] = ""
    listed: Annotated[bool, Meta(description="Rank only the entries that have a subject.")] = False

    def to_normalized(self, limits: Limits) -> SearchQuery:
        """Return a copy with `hub` normalized and `limit` capped at `limits.search_page`.

        Raise MalformedRequest if a field is invalid.
        """
        if len(self.intent) > limits.query_characters:
            raise MalformedRequest(f"the search text is over {limits.query_characters} characters long")
        hub = self.hub.strip() or ANY_ORIGIN
        fields = msgspec.structs.asdict(self) | {
            "intent": self.intent.strip().encode(errors="replace").decode(),
            "hub": hub.lower() if hub.lower() in (ANY_ORIGIN, LOCAL_ORIGIN) else normalize_index_url(hub),
            "protocol": self.protocol.strip().lower().encode(errors="replace").decode(),
            "limit": min(self.limit or limits.search_page, limits.search_page),
        }
        try:
            return msgspec.convert(fields, SearchQuery)
        except msgspec.ValidationError as error:
            raise MalformedRequest(f"search: {error}") from None


class SearchMatch(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One search result. The index sets `origin` and `verified_at`; descriptive fields are unverified."""

    name: str
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    """Deployed hubs omit this member, `id` and `verified_at`."""
    input_schema_error: str | None = None
    """Why `input_schema` is not valid JSON Schema."""
    invoke_url: str | None = None
    invoke_caution: str | None = None
    """If set, `invoke_url` must not be called as it is: it is local, private, not https or a template."""
    transport: str | None = None
    protocol_version: str | None = None
    tenant: str | None = None
    headers: list[Any] | None = None
    """The names of the HTTP headers that a call takes."""
    packages: list[Any] | None = None
    """The packages of a server.json, which run the server locally."""
    annotations: dict[str, Any] | None = None
    """An MCP tool's hints, such as `destructiveHint`."""
    protocol: str | None = None
    server: str | None = None
    subject: str | None = None
    """The identity under which a publisher listed the entry. It is a claim until it is resolved."""
    subject_type: str | None = None
    descriptor_url: str | None = None
    """The URL of the descriptor from which the entry was read."""
    price_per_call_usd: float | None = None
    capability_id: str | None = None
    product_id: str | None = None
    id: str | None = None
    """Unique within the origin."""
    origin: str = ""
    """The URL of the index whose signed catalogue contains the entry."""
    source_hub: str | None = None
    """Equal to `origin`, or "local" for an entry of the responding index."""
    verified_at: str | None = None
    """When the signature of a peer's catalogue was last verified. None for the index's own entries."""
    score: float | None = None
    """From 0 to 1; an exact name match scores 1. None for an empty query."""


class SearchResults(msgspec.Struct, kw_only=True):
    """One page of `matches`, out of `total`."""

    query: str = ""
    matches: list[SearchMatch]
    total: int
    offset: int = 0
    limit: int
    has_more: bool
    complete: bool = True
    """False if the latest changes are still being indexed, so that matches may be missing."""
    protocol_version: str = "v2"
