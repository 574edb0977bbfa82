"""Checks of the catalogue's content (section 3). Unlike a reader, they continue after a failure."""

from dataclasses import dataclass
from typing import Any, Self

import msgspec

from firsthop.client.conformance.findings import PASS, CheckResult, check_condition, check_timestamp
from firsthop.core import strict_json
from firsthop.core.catalogue import ENTRY_ARRAY_NAMES, check_catalogue_age
from firsthop.core.catalogue_signature import ArrayDigest, NumberFormat, NumberFormatter, iterate_batches
from firsthop.core.errors import Stale
from firsthop.core.limits import Limits

_ENTRY_MEMBERS = {"name": str, "description": str, "input_schema": dict}


@dataclass
class ParsedCatalogue:
    """A leniently parsed catalogue, with the digests and the invalid entries of its arrays."""

    head: dict[str, Any]
    """The document, with its arrays of entries emptied."""
    arrays: dict[str, list[msgspec.Raw]]
    limits: Limits

    @classmethod
    def from_bytes(cls, body: bytes, limits: Limits) -> Self:
        """Parse `body` within `limits`. Raise ValueError or RecursionError if it is not a JSON object."""
        members, arrays = strict_json.split_members(body), {}
        for name in ENTRY_ARRAY_NAMES:
            if name in members and memoryview(members[name])[0] == ord("["):
                arrays[name] = msgspec.json.decode(members[name], type=list[msgspec.Raw])
        head_members = {name: [] if name in arrays else raw for name, raw in members.items()}
        return cls(
            strict_json.decode_document(msgspec.json.encode(head_members), limits.json_depth)[0],
            arrays,
            limits,
        )

    def __post_init__(self) -> None:
        self.elements = next(iter(self.arrays.values()), [])
        self.invalid_entries: dict[int, str] = {}
        self._numbers = NumberFormatter()
        self.digests = {
            name: self._compute_digest(array, self._numbers) for name, array in self.arrays.items()
        }

    def get_entries_digest(self, number_format: NumberFormat) -> str:
        """Return the entries digest under `number_format`, reusing the first one if the format is
        irrelevant.
        """
        if self.digests and self._numbers.number_format in (None, number_format):
            return next(iter(self.digests.values()))
        return self._compute_digest(self.elements, NumberFormatter(number_format))

    def _compute_digest(self, elements: list[msgspec.Raw], numbers: NumberFormatter) -> str:
        """Also fill `invalid_entries` in the same pass, because decoding dominates the cost."""
        array, decoder, position = ArrayDigest(), numbers.decoder, 0
        for batch in iterate_batches(elements):
            entries, compact = strict_json.decode_document(batch, self.limits.json_depth, decoder)
            array.add_batch(compact)
            for entry in entries:
                position += 1
                for name, expected_type in _ENTRY_MEMBERS.items():
                    if not (type(entry) is dict and type(entry.get(name)) is expected_type):
                        self.invalid_entries.setdefault(position, name)
        return array.finalize_digest()


def check_catalogue(catalogue: ParsedCatalogue, versions: object, now: float) -> dict[str, CheckResult]:
    """Check `catalogue` against the advertised protocol `versions`, at the Unix time `now`."""
    version, generated_at = catalogue.head.get("protocol_version"), catalogue.head.get("generated_at")
    is_listed = isinstance(version, str) and isinstance(versions, list) and version in versions
    results = {
        "protocol-version": check_condition(is_listed, version),
        "catalogue-time": check_timestamp(generated_at),
        "capabilities": _check_entry_array(catalogue),
    }
    if catalogue.arrays:
        results["entries"] = _check_entries(catalogue)
    if results["catalogue-time"] == PASS:
        results["freshness"] = _check_freshness(str(generated_at), now, catalogue.limits)
    return results


def _check_entry_array(catalogue: ParsedCatalogue) -> CheckResult:
    if "tools" in catalogue.head and "capabilities" not in catalogue.head:
        return "fail", "there is only tools, its deployed name"
    if len(set(catalogue.digests.values())) > 1:
        return "fail", "it differs from tools, and the signature can cover only one of them"
    return check_condition("capabilities" in catalogue.arrays, catalogue.head.get("capabilities"))


def _check_entries(catalogue: ParsedCatalogue) -> CheckResult:
    if not catalogue.invalid_entries:
        return PASS
    position, member = min(catalogue.invalid_entries.items())
    summary = f"{len(catalogue.invalid_entries)} of {len(catalogue.elements)} are invalid"
    return "fail", f"{summary}: entry {position} has no {member} of the right type"


def _check_freshness(generated_at: str, now: float, limits: Limits) -> CheckResult:
    try:
        check_catalogue_age(generated_at, now, limits.catalogue_max_age, limits)
    except Stale as problem:
        return "warning", problem.detail
    return PASS
