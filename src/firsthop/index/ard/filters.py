"""ARD's field paths, and the filters and facets that use them."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from firsthop.core.errors import MalformedRequest
from firsthop.core.formatting import format_truncated_repr, parse_time
from firsthop.descriptors.media_types import canonicalize_media_type
from firsthop.index.ard.identifiers import get_publisher
from firsthop.index.ard.messages import ArdEntry, ArdQuery, Facet, FacetBucket, FacetRequest, Scalar

type Predicate = Callable[[ArdEntry], bool]

_CONDITION = re.compile(
    r"""\s*(\w+)\s*(?:[=:>])\s*(?:'([^']*)'|"([^"]*)"|([^\s'"]+))\s*(?:\Z|AND\s+(?=\S))""", re.I
)


class FieldPath:
    """The filter or facet key `key`, whose prefix is bound by the JSON-LD `context`.

    Raises MalformedRequest for a path into `data`.
    """

    def __init__(self, key: str, context: Any) -> None:
        self._key = key
        term, *self._segments = [key] if "://" in key else key.split(".")
        if term == "data":
            raise MalformedRequest(f"the field {format_truncated_repr(key)} is not indexed: it is in `data`")
        self._term = _expand_term(term, context)

    def normalize_value(self, value: Scalar) -> str:
        """Return the string by which `value` is compared and counted."""
        if not isinstance(value, str):
            return msgspec.json.encode(value).decode()
        if self._key == "type":
            return canonicalize_media_type(value)
        return value.lower() if self._key == "publisher" else value

    def get_values(self, entry: ArdEntry) -> set[str]:
        """Return the normalized scalars at this path in `entry`."""
        if self._key == "publisher":
            return {get_publisher(entry["identifier"])}
        if ":" in self._term:
            context = entry.get("@context")
            values = [value for name, value in entry.items() if _expand_term(name, context) == self._term]
        else:
            values = [entry.get(self._term)]
        for segment in self._segments:
            if not (values := [item.get(segment) for item in _flatten(values) if isinstance(item, dict)]):
                break
        return {
            self.normalize_value(item) for item in _flatten(values) if isinstance(item, str | int | float)
        }


def _flatten(values: list[Any]) -> list[Any]:
    return [item for value in values for item in (value if isinstance(value, list) else [value])]


def _expand_term(term: str, context: Any) -> str:
    """Return the IRI of a prefixed `term`, or `term` itself. Remote contexts are not fetched."""
    prefix, separator, suffix = term.partition(":")
    for bindings in reversed(_flatten([context])) if separator else ():
        if isinstance(bindings, dict) and isinstance(iri := bindings.get(prefix), str):
            return iri + suffix
    return term


def compile_filter(query: ArdQuery) -> Predicate:
    """Return the predicate of `query.filter`: OR within a key, AND across keys. Raises MalformedRequest."""
    conditions = []
    for key, values in (query.filter or {}).items():
        path = FieldPath(key, query.context)
        conditions.append((path, set(map(path.normalize_value, _flatten([values])))))
    return lambda entry: all(not values.isdisjoint(path.get_values(entry)) for path, values in conditions)


def compile_list_filter(expression: str) -> Predicate:
    """Return the predicate of the `filter` parameter of GET /agents. Raises MalformedRequest."""
    predicates: dict[str, Predicate] = {}
    position, expression = 0, expression.strip()
    while position < len(expression):
        if not (match := _CONDITION.match(expression, position)):
            raise MalformedRequest(
                f"filter: expected FIELD = 'VALUE' at {format_truncated_repr(expression[position:])}; "
                "conditions are joined by AND"
            )
        if match[1] in predicates:
            raise MalformedRequest(f"filter: {match[1]} is repeated; separate its values with commas")
        predicates[match[1]] = _compile_condition(match[1], match[2] or match[3] or match[4] or "")
        position = match.end()
    return lambda entry: all(predicate(entry) for predicate in predicates.values())


def _compile_condition(field: str, value: str) -> Predicate:
    if field == "displayName":
        return lambda entry: value.casefold() in entry["displayName"].casefold()
    if field == "updatedAfter":
        cutoff = parse_time(value)
        return lambda entry: parse_time(entry["updatedAt"]) > cutoff
    if field in ("type", "publisherId"):
        values: list[Scalar] = [item.strip() for item in value.split(",")]
        return compile_filter(ArdQuery(filter={field.removesuffix("Id"): values}))
    raise MalformedRequest(
        f"filter: the field {format_truncated_repr(field)} is not one of displayName, type, publisherId "
        "and updatedAfter"
    )


def compute_facet(request: FacetRequest, path: FieldPath, entries: Sequence[ArdEntry]) -> Facet:
    """Count the values at `path` in `entries`. Buckets are ordered by descending count, then by value."""
    value_sets = list(map(path.get_values, entries))
    counts = Counter(value for values in value_sets for value in values)
    ranked_values = sorted(
        (value for value, count in counts.items() if count >= request.min_count),
        key=lambda value: (-counts[value], value),
    )
    omitted_values = set(ranked_values[request.limit :])
    return Facet(
        [FacetBucket(value, counts[value]) for value in ranked_values[: request.limit]],
        sum(not values.isdisjoint(omitted_values) for values in value_sets),
    )
