"""Bounds the memory needed to decode large JSON text, in which a two-byte value can take 100 bytes."""

from itertools import count

import msgspec

_MAX_DECODED_VALUES = 2_000_000
_MAX_TOP_LEVEL_MEMBERS = 10_000


def is_small_enough_to_decode(text: bytes) -> bool:
    """Return whether an upper bound on the number of values in `text` permits decoding it whole."""
    return sum(map(text.count, (b",", b"[", b"{"))) <= _MAX_DECODED_VALUES


def check_array_length(text: bytes) -> None:
    """Raise ValueError if `text` is an array with too many elements to split. It decodes none of them."""
    if text.count(b",") <= _MAX_DECODED_VALUES:
        return
    counter = count(1)

    class Element(msgspec.Struct, gc=False):
        def __post_init__(self) -> None:
            if next(counter) > _MAX_DECODED_VALUES:
                raise ValueError(f"an array may have at most {_MAX_DECODED_VALUES:,} elements")

    msgspec.json.decode(text, type=list[Element])


def check_member_count(text: bytes) -> None:
    """Raise ValueError if `text` is an object with too many members to split. It decodes no value."""
    if text.count(b",") <= _MAX_DECODED_VALUES:
        return
    counter = count(1)

    class MemberName:
        pass

    def count_member(*_: object) -> MemberName:
        if next(counter) > _MAX_TOP_LEVEL_MEMBERS:
            raise ValueError(f"a large object may have at most {_MAX_TOP_LEVEL_MEMBERS:,} members")
        return MemberName()

    msgspec.json.decode(text, type=dict[MemberName, msgspec.Raw], dec_hook=count_member)
