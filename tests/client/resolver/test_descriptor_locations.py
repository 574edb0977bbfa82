"""Which of a domain's descriptors, catalog entries and SVCB records a resolve selects."""

import pytest

from firsthop import MalformedRequest, NotFound
from tests.support.descriptors import create_server_card
from tests.support.registry_simulator import CATALOG, create_card, create_catalog, create_entry

WELL_KNOWN_URL, CARD_URL = "https://moon.example/.well-known/", "https://moon.example/orders.json"


@pytest.fixture
def publish_catalog(sandbox):
    sandbox.site.put(CARD_URL, create_card())

    def put_catalog(*names, file_name="ard.json"):
        entries = [create_entry(f"urn:air:moon.example:{name}", CARD_URL) for name in names]
        sandbox.site.put(WELL_KNOWN_URL + file_name, create_catalog(*entries))

    return put_catalog


@pytest.mark.parametrize("name", ["mcp:orders", "a2a:orders", "orders:mcp"])
def test_identifier_with_a_kind_is_found(create_resolver, publish_catalog, name):
    publish_catalog(name, "mcp:other")
    assert create_resolver([]).resolve("orders@moon.example").target.target_url == CARD_URL


def test_ambiguous_name_lists_both_identifiers(create_resolver, publish_catalog):
    publish_catalog("mcp:orders", "a2a:orders")
    with pytest.raises(MalformedRequest, match=r"a2a:orders.*mcp:orders"):
        create_resolver([]).resolve("orders@moon.example")


def test_ard_manifest_precedes_its_predecessor(create_resolver, publish_catalog):
    publish_catalog("orders")
    publish_catalog("orders", file_name="ai-catalog.json")
    assert create_resolver([]).resolve("orders@moon.example").source == WELL_KNOWN_URL + "ard.json"


@pytest.mark.parametrize("card_url", [WELL_KNOWN_URL + "agent-card.json", "https://cards.example/moon.json"])
def test_card_precedes_the_catalog_beside_it(create_resolver, sandbox, registry, publish_catalog, card_url):
    publish_catalog("api:rest")
    sandbox.site.put(card_url, create_card())
    registry.publish_binding("moon.example", card_url)
    resolution = create_resolver().resolve("moon.example")
    assert resolution.endpoint.url == "https://agents.example/orders"
    assert [pointer.target_url for pointer in resolution.alternatives] == [WELL_KNOWN_URL + "ard.json"]
    assert create_resolver().resolve("moon.example", target_type=CATALOG).descriptor.kind == "ai-catalog"


def test_redirect_to_www_is_followed_with_the_a2a_version(create_resolver, sandbox):
    www_url = "https://www.moon.example/.well-known/agent-card.json"
    sandbox.site.put(WELL_KNOWN_URL + "agent-card.json", "", 301, {"Location": www_url})
    sandbox.site.put(www_url, create_card())
    assert create_resolver([]).resolve("moon.example").descriptor.name == "Orders"
    assert {request.headers["A2A-Version"] for request in sandbox.site.requests} == {"1.0"}


def test_other_redirect_is_named_and_not_followed(create_resolver, sandbox):
    sandbox.site.put(WELL_KNOWN_URL + "agent-card.json", "", 307, {"Location": "https://worker.example/card"})
    with pytest.raises(NotFound, match=r"worker\.example/card"):
        create_resolver([]).resolve("moon.example")
    assert not any("worker" in request.url for request in sandbox.site.requests)


def test_svcb_record_without_a_path(create_resolver, sandbox):
    sandbox.zone.put("orders.moon.example", "SVCB", "1 mcp.moon.example. alpn=mcp")
    resolution = create_resolver([]).resolve("orders@moon.example")
    assert resolution.endpoint is None and "path is unknown" in resolution.notices[0]
    card = create_server_card("https://mcp.moon.example/v1/mcp")
    sandbox.site.put("https://mcp.moon.example/.well-known/mcp/server-card.json", card)
    assert (
        create_resolver([]).resolve("orders@moon.example").endpoint.url == "https://mcp.moon.example/v1/mcp"
    )


@pytest.mark.parametrize(
    "first_record",
    ["other.example. alpn=a2a", "moon.example. alpn=h2", "moon.example. key65409=/missing.json"],
)
def test_second_svcb_record_is_tried(create_resolver, sandbox, first_record):
    sandbox.site.put(CARD_URL, create_card())
    sandbox.zone.put(
        "orders.moon.example", "SVCB", "2 moon.example. key65409=/orders.json", f"1 {first_record}"
    )
    assert create_resolver([]).resolve("orders@moon.example").target.target_url == CARD_URL
