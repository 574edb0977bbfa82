"""Removes the skills and tools that contain a lone surrogate, which would make a whole card unreadable."""

import json
from collections.abc import Iterator
from itertools import chain
from typing import Any

from firsthop.core.formatting import format_truncated_repr
from firsthop.descriptors.json_documents import JsonObject, as_dict, as_dict_list, encode_json, get_string
from firsthop.descriptors.mcp import unwrap_server
from firsthop.descriptors.read import find_parser
from firsthop.descriptors.read_result import Notice
from firsthop.index.catalogue.document_rows import SURROGATE_ESCAPE
from firsthop.index.catalogue.entry_parser import has_entry_members
from firsthop.index.catalogue.json_size import is_small_enough_to_decode


def remove_unencodable_items(text: bytes) -> tuple[bytes, list[Notice]]:
    """Return `text`, a card or a list of cards, without such items, and a notice for each.

    Any other input is returned unchanged.
    """
    if not (SURROGATE_ESCAPE.search(text) and is_small_enough_to_decode(text)):
        return text, []
    try:
        # Unlike msgspec, `json` accepts a lone surrogate.
        value = json.loads(text, object_pairs_hook=_create_object)
        lists = as_dict(value).get("agents"), as_dict(value).get("servers"), value, [value]
        notices = [
            notice
            for document in chain.from_iterable(map(as_dict_list, lists))
            if not has_entry_members(document) and find_parser(document)
            for notice in _filter_items(unwrap_server(document))
        ]
        return (json.dumps(value).encode() if notices else text), notices
    except ValueError, RecursionError:  # The strict decoder reports the cause.
        return text, []


def _create_object(pairs: list[tuple[str, Any]]) -> JsonObject:
    if len(document := dict(pairs)) < len(pairs):
        raise ValueError("encoding the object again would drop a duplicate member")
    return document


def _filter_items(card: JsonObject) -> Iterator[Notice]:
    for member in ("skills", "tools"):
        if isinstance(items := card.get(member), list):
            card[member] = []
            for item_index, item in enumerate(items):
                if _is_encodable(item):
                    card[member].append(item)
                else:
                    yield _create_notice(item, f"{member}[{item_index}]")


def _is_encodable(value: Any) -> bool:
    try:
        encode_json(value)
    except UnicodeEncodeError:
        return False
    return True


def _create_notice(item: Any, location: str) -> Notice:
    name = get_string(as_dict(item), "name", "id")
    detail = f"{location} contains a lone surrogate, which is not valid Unicode"
    return Notice("skipped", format_truncated_repr(name) if name else location, detail)
