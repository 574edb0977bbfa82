import pytest
import rfc8785

from firsthop.core.errors import MalformedRequest, Unavailable, Unverifiable
from firsthop.core.limits import DEFAULT_LIMITS, Limits
from firsthop.core.subjects import parse_subject
from firsthop.descriptors.ai_catalog_traversal import find_subject_entries, load_entry_descriptor
from tests.support.descriptors import (
    CATALOG,
    compute_digest,
    create_card,
    create_catalog,
    create_entry,
    encode_document,
    parse_document,
)

ROOT = "https://bakery.example/.well-known/ai-catalog.json"


class FakeFetcher(dict):
    def __init__(self, **pages):
        super().__init__({f"https://bakery.example/{name}": page for name, page in pages.items()})
        self.fetched = []

    async def __call__(self, url):
        self.fetched.append(url)
        if url not in self:
            raise Unavailable("down", reason="connection")
        return encode_document(self[url])


async def find_entries(document, fetch=None, subject="orders@bakery.example", limits=DEFAULT_LIMITS):
    return await find_subject_entries(
        parse_document(document),
        ROOT,
        parse_subject(subject),
        FakeFetcher() if fetch is None else fetch,
        limits,
    )


def create_catalog_link(name, **members):
    return create_entry(f"catalog:{name}", f"/{name}", CATALOG, **members)


def nest_catalog(document, times):
    for _ in range(times):
        document = create_catalog(create_entry("catalog:inner", document, CATALOG))
    return document


def create_entry_with_identifier(identifier):
    return create_entry("x", create_card()) | {"identifier": identifier}


@pytest.mark.parametrize(
    "identifier",
    [
        "urn:air:bakery.example:agent:orders",
        "urn:air:bakery.example:orders:agent",
        "urn:air:Bakery.Example:orders",
        "urn:ai:bakery.example:agent:orders",
        "urn:ai:domain:bakery.example:agent:orders",
        "orders@bakery.example",
        "orders",
    ],
)
async def test_agent_matches_each_identifier_form(identifier):
    [matches] = await find_entries(
        create_catalog(create_entry("agent:payroll", create_card()), create_entry_with_identifier(identifier))
    )
    assert matches.entry.identifier == identifier


@pytest.mark.parametrize(
    "identifier",
    [
        "urn:air:bakery.example:agent:orders2",
        "urn:air:bakery.example:agent:order",
        "urn:air:bakery.example:team:agent:orders",
        "urn:air:bakery.example:dataset:orders",
        "urn:air:other.example:agent:orders",
        "urn:air:shop.bakery.example:agent:orders",
        "urn:ai:email:orders@bakery.example",
        "urn:ai:domain:bakery.example",
    ],
)
async def test_other_agents_entry_does_not_match(identifier):
    assert (
        await find_entries(
            create_catalog(create_entry_with_identifier(identifier) | {"displayName": "orders"})
        )
        == []
    )


async def test_short_name_in_nested_catalog_does_not_match():
    assert await find_entries(nest_catalog(create_catalog(create_entry_with_identifier("orders")), 1)) == []


async def test_urn_matches_deprecated_prefix():
    assert await find_entries(
        create_catalog(create_entry_with_identifier("urn:ai:bakery.example:a:b")),
        subject="urn:air:bakery.example:a:b",
    )


async def test_newest_release_is_sorted_first():
    versions = ["1.9.0", "1.10.0-rc1", "1.10.0", "old"]
    matches = await find_entries(
        create_catalog(*(create_entry("orders", create_card(), version=version) for version in versions))
    )
    assert [located_entry.entry.version for located_entry in matches] == [
        "1.10.0",
        "1.10.0-rc1",
        "1.9.0",
        "old",
    ]


async def test_relative_url_resolves_against_nested_catalog():
    fetch = FakeFetcher(
        **{"a/c": nest_catalog(create_catalog(create_entry("orders", "card")), 1), "a/card": create_card()}
    )
    [matches] = await find_entries(create_catalog(create_catalog_link("a/c")), fetch)
    assert (await load_entry_descriptor(matches, fetch, DEFAULT_LIMITS)).name == "Orders"


async def test_traversal_stops_at_first_match():
    fetch = FakeFetcher()
    assert await find_entries(
        create_catalog(create_catalog_link("a"), create_entry("orders", create_card())), fetch
    )
    assert fetch.fetched == []


async def test_cycle_is_fetched_once():
    fetch = FakeFetcher(
        a=create_catalog(create_catalog_link("b"), create_catalog_link("a#again")),
        b=create_catalog(create_catalog_link("a"), create_entry("catalog:root", ROOT, CATALOG)),
    )
    assert await find_entries(create_catalog(create_catalog_link("a")), fetch) == []
    assert len(fetch.fetched) == 2


async def test_depth_is_limited():
    assert await find_entries(nest_catalog(create_catalog(create_entry("orders", create_card())), 4))
    with pytest.raises(MalformedRequest, match="more than 4 deep"):
        await find_entries(nest_catalog(create_catalog(create_entry("orders", create_card())), 5))


async def test_fetch_count_is_limited():
    fetch = FakeFetcher(**{f"c{n}": create_catalog() for n in range(9)})
    with pytest.raises(MalformedRequest, match="more than 3 others"):
        await find_entries(
            create_catalog(*(create_catalog_link(f"c{n}") for n in range(9))),
            fetch,
            limits=Limits(catalog_fetches=3),
        )
    assert len(fetch.fetched) == 3


async def test_unavailable_catalog_raises_only_without_match():
    fetch = FakeFetcher(up=create_catalog(create_entry("orders", create_card())))
    assert await find_entries(create_catalog(create_catalog_link("down"), create_catalog_link("up")), fetch)
    with pytest.raises(Unavailable, match="catalog:down"):
        await find_entries(
            create_catalog(create_catalog_link("down"), create_catalog_link("up")),
            fetch,
            "payroll@bakery.example",
        )


async def test_nested_catalog_digest_mismatch_stops_traversal():
    fetch = FakeFetcher(a=create_catalog(), b=create_catalog(create_entry("orders", create_card())))
    with pytest.raises(Unverifiable, match="not the expected"):
        await find_entries(
            create_catalog(
                create_catalog_link("a", digest=compute_digest(b"other")), create_catalog_link("b")
            ),
            fetch,
        )


async def test_inline_digest_uses_canonical_json_and_rejects_weak_hash():
    [good] = await find_entries(
        create_catalog(
            create_entry("orders", create_card(), digest=compute_digest(rfc8785.dumps(create_card())))
        )
    )
    assert (await load_entry_descriptor(good, None, DEFAULT_LIMITS)).document == create_card()
    [weak] = await find_entries(
        create_catalog(create_entry("orders", create_card(), digest="md5:" + "0" * 32))
    )
    with pytest.raises(Unverifiable, match="is not sha256"):
        await load_entry_descriptor(weak, None, DEFAULT_LIMITS)
