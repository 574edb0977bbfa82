"""HTTP tests of the lookup and catalogue pages."""

import re
from collections import Counter

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firsthop.core.formatting import to_utc_datetime
from firsthop.core.limits import DAY
from firsthop.web.app import create_routes
from firsthop.web.services import WebServices
from tests.support.catalogue_simulator import create_entry
from tests.support.pages import HTML_MARKUP, ParsedPage, add_catalogue_entries, create_token, import_bindings
from tests.support.publishing import URL, RegistryHarness
from tests.support.system import ROOT, wait_until

PAGES = ["/", "/publish", "/manage", "/recover", "/capabilities", "/console", "/renew/wrong"]
UNSAFE_URLS = ["javascript:alert(1)", "http://plain.example/", "data:text/html,x", "https://a@b.example/"]
UNUSUAL_SCHEMAS = [
    {"properties": [1], "required": "a"},
    {"properties": {"a": True, "b": {"type": ["string"], "description": 7}}, "required": [["a"], {}]},
    {"enum": [10**30, 1e-300]},
]


@pytest.fixture(scope="module")
def server(serve_module):
    index_process = serve_module("--public-url", "https://index.example", "--name", HTML_MARKUP)
    nested_list = list(range(20_000))
    for _ in range(50):
        nested_list = [nested_list]
    add_catalogue_entries(
        index_process,
        [
            *(create_entry(f"tool_{number}") for number in range(30)),
            create_entry(
                "forecast", description="Tomorrow's weather.", invoke_url="https://sky.example/call"
            ),
            create_entry(
                "markup",
                description=HTML_MARKUP,
                server=HTML_MARKUP,
                input_schema={"properties": {HTML_MARKUP: {}}},
            ),
            *(create_entry(f"unsafe_{n}", invoke_url=url) for n, url in enumerate(UNSAFE_URLS)),
            *(create_entry(f"odd_{n}", input_schema=schema) for n, schema in enumerate(UNUSUAL_SCHEMAS)),
            create_entry("deep", input_schema={"enum": nested_list}),
        ],
    )
    return index_process


@pytest.fixture(scope="module")
def http_client(server):
    with httpx.Client(base_url=server.url, timeout=60) as client:
        wait_until(lambda: client.get("/ai-market/v2/search").json()["complete"])
        yield client


@pytest.fixture
def harness(server, open_index, sandbox, clock):
    """A harness that publishes into the server's database, using the test clock."""
    index = open_index(server.data, network=sandbox.network)
    registry_harness = RegistryHarness(index, sandbox, clock)
    yield registry_harness
    registry_harness.close()


def look_up_identity(http_client, identity, **fields):
    return ParsedPage(http_client.post("/", data={"identity": identity, **fields}))


def get_entry_page(http_client, name):
    links = ParsedPage(http_client.get("/capabilities", params={"q": name})).get_attribute_values("href")
    return http_client.get(next(link for link in links if "/entry?" in link))


@pytest.mark.parametrize("path", PAGES)
def test_page_has_security_headers_and_only_local_assets(http_client, path):
    response = http_client.get(path)
    policy, page = response.headers["content-security-policy"], ParsedPage(response)
    assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
    assert response.headers["cache-control"] == "no-store"
    assert not {"set-cookie", "access-control-allow-origin"} & set(response.headers)
    assert HTML_MARKUP in page.text and not page.get_attribute_values("onerror")
    for url in page.get_attribute_values("src") + page.get_attribute_values("href", rel="stylesheet"):
        assert url.startswith("/static/") and "immutable" in http_client.get(url).headers["cache-control"]


def test_only_packaged_static_files_are_served(http_client):
    assert http_client.get("/static/other-release/base.css").headers["cache-control"] == "no-store"
    assert (
        http_client.get("/static/x/..%2Frendering.py").status_code
        == http_client.get("/static/x/no.css").status_code
        == 404
    )


async def test_routes_are_unique(index):
    assert (
        max(Counter((route.method, route.path) for route in create_routes(WebServices(index))).values()) == 1
    )


def test_pages_contain_no_endorsement_terms():
    files = [path for path in (ROOT / "src/firsthop/web/pages").rglob("*") if path.suffix in (".html", ".js")]
    endorsement_pattern = re.compile(
        r"trusted|trustworthy|genuine|authentic|official|legitimate", re.IGNORECASE
    )
    assert files and not [path.name for path in files if endorsement_pattern.search(path.read_text())]


def test_lookup_page_explains_each_error(http_client, harness, clock):
    clock.advance(-DAY)
    owner = harness.create_domain_owner("why.example")
    owner.publish_binding("old@why.example", expires_at=to_utc_datetime(clock() + 60))
    owner.publish_binding("soon@why.example", valid_from=to_utc_datetime(clock() + 2 * DAY))
    for name, action in ("paused", "suspend"), ("gone", "revoke"):
        owner.publish_binding(f"{name}@why.example")
        owner.submit_statement(
            action, f"{name}@why.example", successor="next.example" if action == "revoke" else None
        )
    harness.create_domain_owner("lost.example").publish_binding("lost.example")
    harness.prove_domain("lost.example")
    harness.advance_days_and_recheck(1)
    for identity, status, expected_text in [
        ("old@why.example", 409, "Expired"),
        ("soon@why.example", 409, "Not valid yet"),
        ("paused@why.example", 409, "has paused it"),
        ("gone@why.example", 410, "Look up next.example"),
        ("lost.example", 409, "Evidence gone"),
        ("why.example", 404, "Nothing is published here"),
        ("https://why.example/", 404, "Look up why.example"),
        ("a good bakery", 400, "search the catalogue"),
        ("why..example", 400, "Enter a domain such as"),
        ("www.why.example", 404, "Look up why.example"),
        ("jo@why.example", 404, "Look up mailto:jo@why.example"),
        ("mailto:jo@why.example", 404, "Look up jo@why.example"),
        ("Gone <gone@why.example>", 410, "Revoked"),
    ]:
        page = look_up_identity(http_client, identity)
        assert (page.status, expected_text in page.text, URL in page.text) == (status, True, False), page.text


def test_lookup_page_labels_attestation_and_owner_change(http_client, server, harness):
    import_bindings(server, "said.example")
    assert "Its owner has proved nothing" in look_up_identity(http_client, " SAID.example. ").text
    harness.create_domain_owner("sold.example").publish_binding("sold.example")
    assert "changed owner" not in look_up_identity(http_client, "sold.example").text
    harness.create_domain_owner("sold.example").publish_binding("sold.example")
    assert "changed owner" in look_up_identity(http_client, "sold.example").text
    assert "sold.example" not in server.log.read_text()


def test_dns_target_is_rendered_as_text(http_client, harness):
    url = "dns:_index._agents.aid.example"
    harness.create_domain_owner("aid.example").publish_binding(
        "aid.example", url, "application/vnd.dns-aid+json"
    )
    page = look_up_identity(http_client, "aid.example")
    assert url in page.text and not [
        link for link in page.get_attribute_values("href") if link.startswith("dns:")
    ]


def test_lookup_page_enforces_token_and_miss_limit(serve):
    server = serve("--resolve-token", "sesame", "--limit", "misses_per_minute=4", "--no-catalogue")
    import_bindings(server, "inside.example")
    with httpx.Client(base_url=server.url) as http_client:
        existing_page, missing_page = (
            look_up_identity(http_client, "inside.example", token="wrong"),
            look_up_identity(http_client, "absent.example", token="wrong"),
        )
        assert (existing_page.status, existing_page.text) == (401, missing_page.text)
        assert URL in look_up_identity(http_client, "inside.example", token="sesame").text
        assert [look_up_identity(http_client, "absent.example", token="sesame").status for _ in range(2)] == [
            404,
            404,
        ]
        response = http_client.post("/", data={"identity": "inside.example", "token": "sesame"})
        assert response.status_code == 429 and "retry-after" in response.headers and URL not in response.text
        assert (
            http_client.post("/resolve", json={}, headers={"authorization": "Bearer sesame"}).status_code
            == 429
        )


@pytest.mark.parametrize("flag", ["--no-resolution", "--no-catalogue"])
def test_no_link_is_broken_with_a_plane_disabled(serve, flag):
    server = serve(flag)
    with httpx.Client(base_url=server.url, follow_redirects=True, timeout=60) as http_client:
        http_client.post("/console", data={"token": create_token(server)})
        visited_paths, pending_paths = set(), {"/"}
        while pending_paths:
            response = http_client.get(path := pending_paths.pop())
            assert response.status_code == 200, path
            visited_paths.add(path)
            if "html" in response.headers["content-type"]:
                pending_paths |= {
                    link for link in ParsedPage(response).get_attribute_values("href") if link[0] == "/"
                } - visited_paths
    assert ("/publish" in visited_paths, "/console/peers" in visited_paths) == (
        flag == "--no-catalogue",
        flag != "--no-catalogue",
    )


def test_pagination_lists_every_entry_once(http_client):
    entries, next_links = [], ["/capabilities"]
    while next_links:
        page = ParsedPage(http_client.get(next_links[0]))
        entries += [href for href in page.get_attribute_values("href") if "/entry?" in href]
        next_links = page.get_attribute_values("href", rel="next")
    assert len(entries) == len(set(entries)) == 40
    assert "nothing on this page" in ParsedPage(http_client.get("/capabilities?offset=500")).text


def test_entry_page_shows_schema_origin_and_address(http_client):
    page = ParsedPage(get_entry_page(http_client, "what will the weather be"))
    assert "forecast" in page.text and '"type": "object"' in page.text and "this index" in page.text
    assert "https://sky.example/call" in page.get_attribute_values("href")
    assert not page.get_attribute_values("datetime")  # only a peer's entry has a verification time


def test_entry_text_is_escaped_and_only_https_is_linked(http_client):
    for page in (
        ParsedPage(http_client.get("/capabilities", params={"q": HTML_MARKUP})),
        ParsedPage(get_entry_page(http_client, "markup")),
    ):
        assert page.text.count(HTML_MARKUP) > 3 and not page.get_attribute_values("onerror")
    for number, url in enumerate(UNSAFE_URLS):
        page = ParsedPage(get_entry_page(http_client, f"unsafe_{number}"))
        has_credentials = "@" in url  # `catalogue add` removes them
        assert (url in page.text) != has_credentials and url not in page.get_attribute_values("href")


def test_entry_page_size_is_bounded_for_any_schema(http_client):
    for name in "odd_0", "odd_1", "odd_2", "deep":
        response = get_entry_page(http_client, name)
        assert response.status_code == 200 and name in response.text and len(response.content) < 200_000


@settings(max_examples=40)
@given(st.text() | st.sampled_from(["local", "https://[", "-1", "9" * 30, "\0", HTML_MARKUP]))
def test_arbitrary_input_causes_no_server_error(http_client, text):
    responses = [
        http_client.post("/", data={"identity": text}),
        *(http_client.get("/capabilities", params={name: text}) for name in ("q", "origin", "offset")),
        *(
            http_client.get("/capabilities/entry", params={"id": "a", name: text})
            for name in ("id", "origin")
        ),
    ]
    assert all(
        page.status < 500 and not page.get_attribute_values("onerror") for page in map(ParsedPage, responses)
    )
