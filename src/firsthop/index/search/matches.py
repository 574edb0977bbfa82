"""Converts stored entries to search matches. Members are allowlisted, so an entry cannot forge `origin`."""

from functools import lru_cache
from typing import Any, cast

import msgspec

from firsthop.core.catalogue import SerializedEntry
from firsthop.core.formatting import format_time
from firsthop.core.search import SearchMatch
from firsthop.core.subjects import SUBJECT_TYPES
from firsthop.descriptors.model import get_invoke_caution
from firsthop.store.entry_store import LOCAL, Origin

_STRING_MEMBERS = (
    "invoke_url", "protocol", "server", "capability_id", "product_id", "subject", "descriptor_url",
    "input_schema_error", "transport", "protocol_version", "tenant",
)  # fmt: skip


class SearchableEntry(msgspec.Struct):
    """The members of an entry that search uses. An optional member of the wrong type becomes None."""

    name: str
    description: str
    input_schema: msgspec.Raw
    invoke_url: Any = None
    protocol: Any = None
    server: Any = None
    capability_id: Any = None
    product_id: Any = None
    price_per_call_usd: Any = None
    subject: Any = None
    subject_type: Any = None
    descriptor_url: Any = None
    input_schema_error: Any = None
    transport: Any = None
    protocol_version: Any = None
    tenant: Any = None
    headers: Any = None
    packages: Any = None
    annotations: Any = None

    def __post_init__(self) -> None:
        for member in _STRING_MEMBERS:
            if not isinstance(getattr(self, member), str):
                setattr(self, member, None)
        if not (self.subject and self.subject_type in SUBJECT_TYPES):
            self.subject = self.subject_type = None
        price = self.price_per_call_usd
        # JSON integers are unbounded, so clamp the price to the range of a float.
        self.price_per_call_usd = (
            float(min(price, 1e300)) if type(price) in (int, float) and price >= 0 else None
        )


decode_searchable_entry = msgspec.json.Decoder(SearchableEntry).decode
_format_time_cached = lru_cache(maxsize=1024)(format_time)


def is_searchable(origin: Origin, now: float) -> bool:
    """Return whether `origin` has entries that have not expired at `now`."""
    return origin.entry_count > 0 and (origin.expires_at is None or now < origin.expires_at)


def build_match(
    entry: SerializedEntry, origin: Origin, local_url: str, score: float | None = None
) -> SearchMatch:
    """Return `entry` as a match for JSON encoding.

    Its `input_schema` remains raw JSON, because parsing twenty schemas costs as much as ranking.
    """
    members = decode_searchable_entry(entry.body)
    return SearchMatch(
        name=members.name,
        description=members.description,
        input_schema=cast(Any, members.input_schema),
        input_schema_error=members.input_schema_error,
        invoke_url=members.invoke_url,
        invoke_caution=get_invoke_caution(members.invoke_url, members.transport),
        transport=members.transport,
        protocol_version=members.protocol_version,
        tenant=members.tenant,
        headers=members.headers if isinstance(members.headers, list) else None,
        packages=members.packages if isinstance(members.packages, list) else None,
        annotations=members.annotations if isinstance(members.annotations, dict) else None,
        protocol=members.protocol,
        server=members.server,
        subject=members.subject,
        subject_type=members.subject_type,
        descriptor_url=members.descriptor_url,
        price_per_call_usd=members.price_per_call_usd,
        capability_id=members.capability_id or members.name,
        product_id=members.product_id,
        id=entry.entry_id,
        origin=local_url if origin.origin == LOCAL else origin.origin,
        source_hub=origin.origin,
        verified_at=None if origin.origin == LOCAL else _format_time_cached(origin.verified_at),
        score=score,
    )
