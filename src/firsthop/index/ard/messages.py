"""The requests and responses of the ARD API."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

type Scalar = str | bool | int | float
ArdEntry = dict[str, Any]

_PageSize = Annotated[int, Meta(ge=0, description="0 selects the default. The maximum page size caps it.")]


class ArdQuery(msgspec.Struct, forbid_unknown_fields=True):
    """Selects the entries that are relevant to `text` and match every key of `filter`."""

    text: str | None = None
    filter: Annotated[dict[str, Scalar | list[Scalar]], Meta(max_length=32)] | None = None
    context: Any = msgspec.field(name="@context", default=None)


class ArdSearchRequest(msgspec.Struct, rename="camel"):
    """The body of POST /search."""

    query: ArdQuery
    federation: Literal["auto", "referrals", "none"] | None = None
    page_size: _PageSize | None = None
    page_token: str | None = None


class ArdSearchResponse(msgspec.Struct, rename="camel", omit_defaults=True):
    """One page of entries, each with `score` and `source`."""

    results: list[ArdEntry]
    referrals: list[ArdEntry] | None = None
    page_token: str | None = None


class FacetRequest(msgspec.Struct, rename="camel"):
    """A field whose values are to be counted."""

    field: str
    limit: Annotated[int, Meta(ge=0)] = 20
    min_count: int = 1


class FacetSelection(msgspec.Struct):
    """The `resultType` of POST /explore."""

    facets: Annotated[list[FacetRequest], Meta(max_length=20)]


class ArdExploreRequest(msgspec.Struct, rename="camel"):
    """The body of POST /explore."""

    result_type: FacetSelection
    query: ArdQuery | None = None


class FacetBucket(msgspec.Struct):
    """The number of entries that have `value`."""

    value: str
    count: int


class Facet(msgspec.Struct, rename="camel"):
    """The largest buckets, and the number of entries in the buckets beyond the limit."""

    buckets: list[FacetBucket]
    other_count: int


class ArdExploreResponse(msgspec.Struct, rename="camel"):
    """The facets by field."""

    facets: dict[str, Facet]
    result_type: Literal["facets"] = "facets"


class ArdListQuery(msgspec.Struct, rename="camel"):
    """The query of GET /agents."""

    filter: Annotated[str, Meta(description="Such as type = 'a/b,c/d' AND publisherId = 'x.example'")] = ""
    order_by: Annotated[str, Meta(description="identifier, displayName or updatedAt; then DESC.")] = ""
    page_size: _PageSize = 0
    page_token: str = ""


class ArdListResponse(msgspec.Struct, rename="camel", omit_defaults=True):
    """One page of entries."""

    items: list[ArdEntry]
    page_token: str | None = None
