"""Strict JSON decoding, which rejects duplicate member names, NaN, lone surrogates and deep nesting."""

import gc
import json
import re
from collections import Counter
from typing import Any

import msgspec

from firsthop.core.formatting import format_truncated_repr

encode_compact = msgspec.json.Encoder(order="deterministic").encode
"""Encode with no whitespace and with member names sorted by code point."""

_DEFAULT_DECODER = msgspec.json.Decoder()
_MAX_TOP_LEVEL_MEMBERS = 1000
_ESCAPED_COLON = re.compile(rb"\\u003[aA]")


class _MemberName(str):
    """A custom key type, which makes msgspec call `dec_hook` for each member name."""


def decode_document(
    text: bytes, max_depth: int, decoder: msgspec.json.Decoder[Any] = _DEFAULT_DECODER
) -> tuple[Any, bytes]:
    """Decode `text` with `decoder`, and return the value and its `encode_compact` encoding.

    Raise ValueError for invalid JSON, a duplicate member name, or nesting deeper than `max_depth`.
    """
    try:
        value = decoder.decode(text)
        _check_depth(value, max_depth)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    compact_json = encode_compact(value)
    # Dropping a duplicate member reduces the colon count, unless an escaped colon offsets the loss. The
    # slower standard library parser runs only in those two cases.
    if compact_json != text and (
        text.count(b":") != compact_json.count(b":") or (b"\\" in text and _ESCAPED_COLON.search(text))
    ):
        json.loads(text, object_pairs_hook=_reject_duplicate_names)
    return value, compact_json


def split_members(text: bytes) -> dict[str, msgspec.Raw]:
    """Return the members of the JSON object `text` as views, each to be checked with `decode_document`.

    Raise ValueError for invalid JSON, a duplicate top-level name, or too many members.
    """
    names: set[str] = set()

    def record_name(_: type, name: str) -> _MemberName:
        if name in names:
            raise _build_duplicate_error(name)
        if len(names) == _MAX_TOP_LEVEL_MEMBERS:
            raise ValueError(f"it has more than {_MAX_TOP_LEVEL_MEMBERS} members")
        names.add(name)
        return _MemberName(name)

    members = msgspec.json.decode(text, type=dict[_MemberName, msgspec.Raw], dec_hook=record_name)
    return {str(name): value for name, value in members.items()}


def _reject_duplicate_names(pairs: list[tuple[str, Any]]) -> None:
    if len(dict(pairs)) < len(pairs):
        raise _build_duplicate_error(Counter(name for name, _ in pairs).most_common(1)[0][0])


def _build_duplicate_error(name: str) -> ValueError:
    return ValueError(f"the member name {format_truncated_repr(name)} appears twice in one object")


def _check_depth(value: object, max_depth: int) -> None:
    # gc.get_referents returns the children of a whole level in one C call, with no Python loop per value.
    # This assumes that it reports every list or dict inside a list or dict, and nothing for a scalar.
    # That is CPython behaviour, not a documented guarantee, so tests/core/test_strict_json.py checks it.
    level = [value]
    for _ in range(max_depth):
        if not (level := gc.get_referents(*level)):
            return
    if any(isinstance(item, dict | list) for item in level):
        raise ValueError("it is nested too deeply")
