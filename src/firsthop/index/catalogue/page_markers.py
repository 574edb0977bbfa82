"""Recognizes a list that is one page of a longer one, by the members that registries use for paging."""

from collections.abc import Mapping

import msgspec

from firsthop.descriptors.json_documents import as_dict

_MAX_MEMBER_BYTES = 16_384
_CONTAINER_NAMES = frozenset(("pagination", "paging", "pageinfo", "metadata", "meta", "links"))
_NEXT_PAGE_NAMES = frozenset(
    ("next", "nextcursor", "nextpage", "nextpagetoken", "nexturl", "pagetoken", "hasmore", "hasnextpage")
)
_TOTAL_NAMES = frozenset(("total", "totalcount"))


def find_page_marker(members: Mapping[str, msgspec.Raw], row_count: int) -> str | None:
    """Return the name of a member that shows that the list has more than its `row_count` rows, or None."""
    values = {
        name: msgspec.json.decode(raw)
        for name, raw in members.items()
        if len(raw) <= _MAX_MEMBER_BYTES and _is_paging_name(_normalize_name(name))
    }
    containers = [
        as_dict(value) for name, value in values.items() if _normalize_name(name) in _CONTAINER_NAMES
    ]
    for container in (values, *containers):
        for name, value in container.items():
            key, count = _normalize_name(name), value if isinstance(value, int) else 0
            if (
                (key in _NEXT_PAGE_NAMES and value)
                or (key in _TOTAL_NAMES and count > row_count)
                or (key == "totalpages" and count > 1)
            ):
                return name
    return None


def _is_paging_name(key: str) -> bool:
    return key in _CONTAINER_NAMES | _NEXT_PAGE_NAMES | _TOTAL_NAMES | {"totalpages"}


def _normalize_name(name: str) -> str:
    return "".join(filter(str.isalnum, name)).lower()
