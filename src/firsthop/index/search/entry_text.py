"""Selects the text of an entry that is searched."""

import re
from typing import Any, NamedTuple

import msgspec

from firsthop.index.search.matches import SearchableEntry
from firsthop.index.search.tokenizer import extract_schema_text

_MAX_TAG_COUNT = 20
_MAX_EXAMPLE_COUNT = 10
_REVERSE_DNS_NAME = re.compile(r"(?:io\.git(?:hub|lab)|[a-z]+)\.([a-z0-9.-]+)/(\S+)", re.IGNORECASE)


class IndexedEntry(SearchableEntry):
    """Adds the members that are searched but are not part of a match. Any of them may have a wrong type."""

    title: Any = None
    server_title: Any = None
    server_description: Any = None
    tags: Any = None
    capability_names: Any = None
    examples: Any = None


decode_indexed_entry = msgspec.json.Decoder(IndexedEntry).decode


class EntryText(NamedTuple):
    """The text fields of an entry."""

    name: str
    description: str
    details: str
    """The server's names and the input schema."""
    tags: str
    """Tags and capability names."""
    examples: list[str]
    server_description: str
    namespace: str

    @property
    def sentences(self) -> str:
        """The text other than examples. A sentence encoder truncates it, so the most specific is first."""
        fields = self.name, self.description, self.tags, self.server_description, self.details
        return ". ".join(filter(None, fields))


def extract_entry_text(entry: IndexedEntry) -> EntryText:
    """Return the text of `entry`."""
    name_namespace, name = split_namespace(entry.name)
    namespace, server = split_namespace(entry.server or "")
    schema_text = extract_schema_text(msgspec.json.decode(entry.input_schema))
    return EntryText(
        name=_join_strings([name, entry.title]),
        description=entry.description,
        details=_join_strings([server, entry.server_title, schema_text]),
        tags=_join_strings(
            _take_items(entry.tags, _MAX_TAG_COUNT) + _take_items(entry.capability_names, _MAX_TAG_COUNT)
        ),
        examples=[text for text in _take_items(entry.examples, _MAX_EXAMPLE_COUNT) if isinstance(text, str)],
        server_description=_join_strings([entry.server_description]),
        namespace=namespace or name_namespace,
    )


def split_namespace(name: str) -> tuple[str, str]:
    """Return the owner and short name of a reverse-DNS `name`, or "" and any other `name`.

    The owner omits the top-level domain and a code host: io.github.acme/maps gives "acme" and "maps".
    """
    match = _REVERSE_DNS_NAME.fullmatch(name) if "/" in name else None
    return (match[1], match[2]) if match else ("", name)


def _take_items(value: object, max_count: int) -> list[object]:
    return value[:max_count] if isinstance(value, list) else []


def _join_strings(values: list[object]) -> str:
    return " ".join([value for value in values if value and isinstance(value, str)])
