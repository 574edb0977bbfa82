"""Disambiguates entries that have the same name and may be different tools, so that none is overwritten."""

from collections import Counter
from collections.abc import Callable, Iterator

import msgspec

from firsthop.core.catalogue import SerializedEntry, create_serialized_entry
from firsthop.core.formatting import format_truncated_repr
from firsthop.core.strict_json import encode_compact
from firsthop.store.entry_store import EntryState

_SUFFIXED_WARNING = "New entries got a suffix because another file or URL uses the same name"
_REPLACED_WARNING = "Entries without a `server` replaced existing entries of the same name"


class _EntryIdentity(msgspec.Struct):
    name: str
    product_id: str = ""
    capability_id: str = ""


_decode_identity = msgspec.json.Decoder(_EntryIdentity).decode
_decode_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class SuffixAllocator:
    """Gives colliding entries a distinct `capability_id`, such as `search~2`."""

    def __init__(self) -> None:
        self._last_suffixes: dict[tuple[str, str], int] = {}

    def assign_free_suffix(
        self, entry: SerializedEntry, is_taken: Callable[[SerializedEntry], bool]
    ) -> SerializedEntry:
        """Return `entry` with the next numeric suffix for which `is_taken` is false."""
        identity, members = _decode_identity(entry.body), _decode_members(entry.body)
        suffix_key = identity.product_id, identity.name
        while is_taken(entry):
            self._last_suffixes[suffix_key] = self._last_suffixes.get(suffix_key, 1) + 1
            suffixed_id = {"capability_id": f"{identity.name}~{self._last_suffixes[suffix_key]}"}
            entry = create_serialized_entry(
                msgspec.structs.asdict(identity) | suffixed_id, encode_compact(members | suffixed_id)
            )
        return entry


class NameCollisionResolver:
    """Adds a suffix to each new entry from `source` that would overwrite a possibly different tool.

    Args:
        new_ids: The IDs of all new entries.
        get_states: Returns the states of the stored entries among the given IDs.
        source: The source of the new entries.
    """

    def __init__(
        self, new_ids: set[str], get_states: Callable[[list[str]], dict[str, EntryState]], source: str | None
    ) -> None:
        self._used_ids, self._get_states, self._source = new_ids, get_states, source
        self._allocator = SuffixAllocator()
        self._counts_by_warning: Counter[str] = Counter()
        self._examples_by_warning: dict[str, str] = {}

    def resolve_batch(self, entries: list[SerializedEntry]) -> Iterator[SerializedEntry]:
        """Yield each of `entries`, with a suffix if it needs one."""
        states = self._get_states([entry.entry_id for entry in entries])
        for entry in entries:
            state = states.get(entry.entry_id)
            if (
                state
                and self._conflicts_with_other_source(entry, state)
                and _has_ambiguous_identity(entry, state.source, self._source)
            ):
                entry = self._allocator.assign_free_suffix(entry, self._is_taken)
                self._used_ids.add(entry.entry_id)
                if (state := self._get_state(entry)) is None:
                    self._count_warning(_SUFFIXED_WARNING, entry)
            if state and state.digest != entry.digest and _has_ambiguous_identity(entry):
                self._count_warning(_REPLACED_WARNING, entry)
            yield entry

    def format_warnings(self) -> list[str]:
        """Return the warnings for the operator about the entries resolved so far."""
        return [
            f"{warning}: {self._counts_by_warning[warning]:,}, such as {format_truncated_repr(name)}. "
            "Set `server` or `capability_id` to identify each entry."
            for warning in (_SUFFIXED_WARNING, _REPLACED_WARNING)
            if (name := self._examples_by_warning.get(warning))
        ]

    def _get_state(self, entry: SerializedEntry) -> EntryState | None:
        return self._get_states([entry.entry_id]).get(entry.entry_id)

    def _conflicts_with_other_source(self, entry: SerializedEntry, state: EntryState | None) -> bool:
        return state is not None and state.digest != entry.digest and state.source != self._source

    def _is_taken(self, entry: SerializedEntry) -> bool:
        return entry.entry_id in self._used_ids or self._conflicts_with_other_source(
            entry, self._get_state(entry)
        )

    def _count_warning(self, warning: str, entry: SerializedEntry) -> None:
        self._counts_by_warning[warning] += 1
        self._examples_by_warning.setdefault(warning, _decode_identity(entry.body).name)


def _has_ambiguous_identity(entry: SerializedEntry, *sources: str | None) -> bool:
    """Return whether `entry` is identified only by its name, or comes from two URLs in `sources`.

    In the second case `product_id` is not sufficient, because server names are not unique.
    """
    name, product_id, capability_id = msgspec.structs.astuple(_decode_identity(entry.body))
    if capability_id and capability_id.rpartition("~")[0] != name:
        return False
    return not product_id or sum("://" in (source or "") for source in sources) == 2
