"""Verification of a signed catalogue (sections 3 and 5 of the draft), and serialization of its entries."""

import hashlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import msgspec

from firsthop.core import strict_json
from firsthop.core.catalogue_signature import (
    ArrayDigest,
    NumberFormatter,
    build_signed_string,
    compute_json_digest,
    iterate_batches,
    verify_catalogue_signature,
)
from firsthop.core.discovery import SUPPORTED_VERSIONS
from firsthop.core.errors import MalformedRequest, Reason, Stale, Unverifiable
from firsthop.core.formatting import format_time, format_truncated_repr, parse_time
from firsthop.core.keys import PublicKey
from firsthop.core.limits import DEFAULT_LIMITS, Limits

ENTRY_ARRAY_NAMES = ("capabilities", "tools")


class _AnyObject(msgspec.Struct, gc=False):
    pass


class _RequiredEntryMembers(msgspec.Struct, gc=False):
    name: str
    description: str
    input_schema: _AnyObject


class _CatalogueHeader(msgspec.Struct):
    protocol_version: str
    generated_at: str
    capabilities_count: int = 0
    by_hub: dict[str, Any] = {}


_ENTRY_ARRAY_DECODER = msgspec.json.Decoder(list[_RequiredEntryMembers])
_RAW_ARRAY_DECODER = msgspec.json.Decoder(list[msgspec.Raw])


class EntriesSummary(msgspec.Struct, frozen=True):
    """The cached result of validating an entry array, so that identical bytes are not parsed again."""

    fingerprint: str
    """SHA-256 of the array's raw bytes."""
    entries_digest: str
    count: int


@dataclass(frozen=True, kw_only=True, repr=False)
class Catalogue:
    """The members of a catalogue that a verified signature covers. Iterate over it to get the entries.

    The signature proves only that the holder of `key` produced the catalogue. It does not establish the
    holder's identity or the accuracy of the entries.
    """

    key: PublicKey
    protocol_version: str
    generated_at: str
    entries_digest: str
    by_hub: dict[str, Any]
    successor: PublicKey | None
    """A key that `key` endorsed and that also signed this catalogue. It is never pinned automatically."""
    _raw_entries: msgspec.Raw = field(compare=False)
    _entry_count: int

    def __repr__(self) -> str:
        return f"<Catalogue of {len(self)} entries, generated at {self.generated_at}>"

    def __len__(self) -> int:
        return self._entry_count

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Decode the entries one at a time, so that a large catalogue is not in memory twice."""
        return map(msgspec.json.decode, _RAW_ARRAY_DECODER.decode(self._raw_entries))

    @cached_property
    def entries(self) -> list[dict[str, Any]]:
        """All entries, decoded."""
        return list(self)

    @cached_property
    def entries_summary(self) -> EntriesSummary:
        """The value to pass as `cached_summary` when verifying a later version of this catalogue."""
        return EntriesSummary(_compute_fingerprint(self._raw_entries), self.entries_digest, self._entry_count)


def verify_catalogue(
    body: bytes, key: PublicKey, limits: Limits = DEFAULT_LIMITS, cached_summary: EntriesSummary | None = None
) -> Catalogue:
    """Verify the structure of `body` and its signature under `key`. The age is not checked.

    Entries whose bytes match `cached_summary` are not parsed again. Raise Unverifiable on any failure.
    """
    try:
        return _verify_body(body, key, limits, cached_summary)
    except RecursionError:
        cause = "it is nested too deeply"
    except (ValueError, MalformedRequest) as error:
        cause = str(error)
    raise Unverifiable(f"the catalogue is not valid: {cause}", reason=Reason.BAD_CATALOGUE)


def check_catalogue_age(
    generated_at: str, now: float, max_age: float | None, limits: Limits = DEFAULT_LIMITS
) -> None:
    """Raise Stale if `generated_at` is over `max_age` seconds before `now`, or too far after it."""
    age = now - parse_time(generated_at)
    if max_age is not None and age > max_age:
        raise Stale(
            f"the catalogue was generated at {generated_at}, and nothing before "
            f"{format_time(now - max_age)} is accepted",
            reason=Reason.TOO_OLD,
        )
    if -age > limits.catalogue_max_ahead:
        raise Stale(
            f"the catalogue's generated_at, {generated_at}, is after the local time {format_time(now)}; "
            "check the local clock and the index's clock",
            reason=Reason.AHEAD,
        )


def _verify_body(
    body: bytes, key: PublicKey, limits: Limits, cached_summary: EntriesSummary | None
) -> Catalogue:
    members = strict_json.split_members(body)
    arrays = [members[name] for name in ENTRY_ARRAY_NAMES if name in members]
    if len(body) - sum(map(len, arrays)) > limits.discovery_bytes:
        raise ValueError(f"excluding its entries, it has more than {limits.discovery_bytes} bytes")
    header, signature = _parse_header(members, limits)
    if not arrays:
        raise ValueError("it has neither `capabilities` nor `tools`")

    def verify_signature(formatter: NumberFormatter, summary: EntriesSummary | None = None) -> Catalogue:
        entries_digest, entry_count = (
            (summary.entries_digest, summary.count) if summary else _digest_arrays(arrays, formatter, limits)
        )
        by_hub_digest = compute_json_digest(bytes(members.get("by_hub", b"{}")), limits.json_depth, formatter)
        message = build_signed_string(
            header.capabilities_count,
            header.generated_at,
            header.protocol_version,
            entries_digest,
            by_hub_digest,
        )
        return Catalogue(
            successor=verify_catalogue_signature(signature, message, key),
            key=key,
            protocol_version=header.protocol_version,
            generated_at=header.generated_at,
            entries_digest=entries_digest,
            by_hub=header.by_hub,
            _raw_entries=arrays[0],
            _entry_count=entry_count,
        )

    if cached_summary and all(_compute_fingerprint(array) == cached_summary.fingerprint for array in arrays):
        with suppress(Unverifiable):
            return verify_signature(NumberFormatter(), cached_summary)
    formatter = NumberFormatter()
    try:
        return verify_signature(formatter)
    except Unverifiable:
        if (alternative_formatter := formatter.get_alternative()) is None:
            raise
    return verify_signature(alternative_formatter)


def _parse_header(members: dict[str, msgspec.Raw], limits: Limits) -> tuple[_CatalogueHeader, dict[str, Any]]:
    """Return the signed members other than the entries, and the signature object."""
    header_members = {name: value for name, value in members.items() if name not in ENTRY_ARRAY_NAMES}
    document, _ = strict_json.decode_document(msgspec.json.encode(header_members), limits.json_depth)
    signature = document.get("signature")
    if not isinstance(signature, dict):
        cause = "it has no signature" if signature is None else "its signature member is not an object"
        raise Unverifiable(f"the catalogue is unsigned: {cause}", reason=Reason.UNSIGNED)
    if (algorithm := signature.get("algorithm")) != "ed25519":
        raise Unverifiable(
            f"the signature's algorithm is {format_truncated_repr(algorithm)}, not 'ed25519'",
            reason=Reason.UNKNOWN_PROFILE,
        )
    header = msgspec.convert(document, _CatalogueHeader)
    # These two checks also exclude the separator `|` from the values in the signed string.
    parse_time(header.generated_at, "generated_at")
    if (version := header.protocol_version) not in SUPPORTED_VERSIONS:
        raise Unverifiable(
            f"the catalogue's protocol_version is {format_truncated_repr(version)}, not v1 or v2",
            reason=Reason.UNKNOWN_VERSION,
        )
    return header, signature


def _digest_arrays(arrays: list[msgspec.Raw], formatter: NumberFormatter, limits: Limits) -> tuple[str, int]:
    first_result, *other_results = (_digest_entries(array, formatter, limits) for array in arrays)
    if other_results not in ([], [first_result]):
        raise ValueError("`capabilities` and `tools` differ, and the signature can cover only one")
    return first_result


def _digest_entries(array: msgspec.Raw, formatter: NumberFormatter, limits: Limits) -> tuple[str, int]:
    # Typed decoding stops at the first invalid entry, so many tiny elements cannot exhaust memory.
    if (entry_count := len(_ENTRY_ARRAY_DECODER.decode(array))) > limits.catalogue_entries:
        raise ValueError(f"it has more than {limits.catalogue_entries} entries")
    raw_entries, digest = _RAW_ARRAY_DECODER.decode(array), ArrayDigest()
    if max(map(len, raw_entries), default=0) > limits.entry_bytes:
        raise ValueError(f"an entry is over the limit of {limits.entry_bytes} bytes")
    for batch in iterate_batches(raw_entries):
        digest.add_batch(strict_json.decode_document(batch, limits.json_depth - 1, formatter.decoder)[1])
    return digest.finalize_digest(), entry_count


def _compute_fingerprint(array: msgspec.Raw) -> str:
    return hashlib.sha256(array).hexdigest()


class SerializedEntry(NamedTuple):
    """A catalogue entry in its stored form."""

    entry_id: str
    """Derived from the identifying members, so it is stable when other members change."""
    digest: bytes
    body: bytes
    """Compact JSON with sorted member names."""

    @property
    def document(self) -> dict[str, Any]:
        """The decoded `body`."""
        document: dict[str, Any] = msgspec.json.decode(self.body)
        return document


def create_serialized_entry(document: dict[str, Any], body: bytes) -> SerializedEntry:
    """Compute the id and digest of the entry `document`, whose compact encoding is `body`.

    As in deployed hubs, an entry is identified by `product_id` and by `capability_id` or else `name`.
    """
    identity = document.get("product_id") or "", document.get("capability_id") or document["name"]
    entry_id = _compute_short_hash(strict_json.encode_compact(identity)).hex()[:24]
    return SerializedEntry(entry_id, _compute_short_hash(body), body)


def serialize_entries(documents: Iterable[dict[str, Any]]) -> list[SerializedEntry]:
    """Serialize a peer's verified `documents`. On an id collision, an entry's digest becomes its id."""
    entries_by_id: dict[str, SerializedEntry] = {}
    for document in documents:
        entry = create_serialized_entry(document, strict_json.encode_compact(document))
        if entries_by_id.setdefault(entry.entry_id, entry).digest != entry.digest:
            entry_id = entry.digest.hex()[:24]
            entries_by_id[entry_id] = entry._replace(entry_id=entry_id)
    return list(entries_by_id.values())


def _compute_short_hash(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()[:16]
