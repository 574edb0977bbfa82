"""The ARD API of a running index, over HTTP and through two independent clients."""

import json
import os
import subprocess

import httpx
import pytest

from firsthop import Publisher
from tests.support.descriptors import A2A
from tests.support.served_catalogue import (
    MCP,
    SLIDES_SKILL,
    TRANSLATOR_COUNT,
    WEATHER_SERVER,
    add_documents,
    add_sample_documents,
    publish_agent,
)
from tests.support.system import require_peer, wait_until

SLIDES_ID = "urn:air:acme.example:office.slides"


def search_entries(server, text, filter=None, context=None, **members):
    query = {"text": text, "filter": filter, "@context": context}
    return httpx.post(server.url + "/search", json={"query": query} | members).raise_for_status().json()


def search_names(server, text, *arguments, **members):
    return [entry["displayName"] for entry in search_entries(server, text, *arguments, **members)["results"]]


def list_names(server, **parameters):
    items = httpx.get(server.url + "/agents", params=parameters).raise_for_status().json()["items"]
    return [item["displayName"] for item in items]


def count_values(server, field, query=None, **members):
    body = {"query": query, "resultType": {"facets": [{"field": field} | members]}}
    facet = httpx.post(server.url + "/explore", json=body).raise_for_status().json()["facets"][field]
    return {bucket["value"]: bucket["count"] for bucket in facet["buckets"]}, facet["otherCount"]


@pytest.fixture(scope="module")
def server(serve_module, sandbox_module):
    server = serve_module(
        *sandbox_module.server_arguments, "--listing", "open", "--allow-listing-network", "127.0.0.0/8"
    )
    add_sample_documents(server)
    wait_until(lambda: search_names(server, "storm forecast"))
    return server


def test_manifests_and_pages_name_the_registry(server):
    for name in ("ard.json", "ai-catalog.json"):
        [entry] = httpx.get(f"{server.url}/.well-known/{name}").json()["entries"]
        assert (entry["type"], entry["url"]) == ("application/ai-registry+json", server.url)
    assert '<link rel="ard" href="/.well-known/ard.json">' in httpx.get(server.url).text


def test_server_json_is_returned_inline(server):
    entry = search_entries(server, "storm forecast")["results"][0]

    assert (entry["type"], entry["data"], entry["source"]) == (MCP, WEATHER_SERVER, server.url)
    assert "url" not in entry


def test_ard_entry_keeps_its_members_but_cannot_set_provenance_or_score(server):
    entry = search_entries(server, "make a slide deck")["results"][0]

    assert 0 < entry["score"] <= 100
    assert entry["identifier"] == SLIDES_ID
    assert entry["metadata"] == {
        "tier": "gold",
        "firsthopOrigin": server.url,
        "firsthopIdentifier": SLIDES_SKILL["identifier"],
    }
    for member in SLIDES_SKILL.keys() - {"identifier", "metadata", "score"}:
        assert entry[member] == SLIDES_SKILL[member]


@pytest.mark.parametrize(
    ("filter", "expected"),
    [
        ({"type": MCP}, {"com.acme/weather"}),
        ({"type": ["application/ai-skill", MCP]}, {"Slides", "com.acme/weather"}),
        ({"publisher": "ACME.example", "tags": ["office", "other"]}, {"Slides"}),
        ({"publisher": "acme.example", "tags": "other"}, set()),
        ({"trustManifest.attestations.type": "SOC2", "metadata.tier": "gold"}, {"Slides"}),
        ({"other:region": "eu"}, {"Slides"}),
        ({"unbound:region": "eu"}, set()),
    ],
)
def test_search_filter(server, filter, expected):
    context = {"other": "https://acme.example/vocab#"}
    assert set(search_names(server, "weather slides", filter, context)) == expected


def test_search_pages_cover_each_match_once(server):
    page = search_entries(server, "translates text", pageSize=5)
    results = page["results"]
    while "pageToken" in page:
        page = search_entries(server, "translates text", pageSize=5, pageToken=page["pageToken"])
        results += page["results"]

    assert len(results) >= TRANSLATOR_COUNT
    assert results == search_entries(server, "translates text", pageSize=1000)["results"]


def test_list_is_filtered_ordered_and_paged(server):
    parameters = {"filter": "displayName = 'TRANSLATE'", "orderBy": "displayName DESC", "pageSize": 7}
    token = httpx.get(server.url + "/agents", params=parameters).json()["pageToken"]

    names = list_names(server, **parameters) + list_names(server, **parameters, pageToken=token)

    assert names == sorted((f"translate {number}" for number in range(TRANSLATOR_COUNT)), reverse=True)
    assert list_names(server, filter=f"type={MCP},a/b AND updatedAfter > '2020-01-01T00:00:00Z'") == [
        "com.acme/weather"
    ]
    assert list_names(server, filter="updatedAfter > '2999-01-01T00:00:00Z'") == []


def test_explore_counts_the_whole_match(server):
    assert count_values(server, "type", limit=1) == (
        {"application/vnd.firsthop.capabilities+json": TRANSLATOR_COUNT},
        3,
    )
    assert count_values(server, "tags", {"text": "slides", "filter": {"publisher": "acme.example"}}) == (
        {"office": 1},
        0,
    )
    assert count_values(server, "tags", minCount=2) == ({}, 0)


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/search", {"query": {"text": " "}}, "query.text"),
        ("/search", {"query": {"text": "a", "filters": {}}}, "filters"),
        ("/search", {"query": {"text": "a"}, "pageToken": "é"}, "pageToken"),
        ("/search", {"query": {"text": "a", "filter": {"data.name": "a"}}}, "data.name"),
        ("/search", {"query": {"text": "a" * 70_000}}, "limit"),
        ("/explore", {}, "resultType"),
        ("/agents?filter=type", None, "FIELD"),
        ("/agents?filter=createdAfter>2020", None, "createdAfter"),
        ("/agents?orderBy=size", None, "orderBy"),
    ],
)
def test_error_names_its_cause(server, path, body, cause):
    error = httpx.request("GET" if body is None else "POST", server.url + path, json=body).json()

    assert error["errorCode"] == "INVALID_ARGUMENT"
    assert cause in error["message"]


def test_listing_is_served_until_its_revocation_and_unlisted_binding_never(server, sandbox_module):
    publish_agent(server, sandbox_module, "secret@hidden.example", "Tunes pianos", is_listed=False)
    key = publish_agent(server, sandbox_module, "tuner@piano.example", "Tunes pianos", is_listed=True)
    wait_until(lambda: "tuner" in search_names(server, "tunes pianos"))

    entry = search_entries(server, "tunes pianos", {"type": A2A})["results"][0]
    assert (entry["identifier"], entry["url"]) == (
        "urn:air:piano.example:agent:tuner",
        "https://piano.example/card.json",
    )
    assert entry["metadata"]["firsthopSubject"] == "tuner@piano.example"
    assert {"tuner", "secret"} & set(list_names(server, pageSize=100)) == {"tuner"}
    assert "piano.example" in count_values(server, "publisher")[0]

    with Publisher(server.url, key) as publisher:
        publisher.revoke("tuner@piano.example")

    assert "tuner" not in search_names(server, "tunes pianos") + list_names(server, pageSize=100)
    assert "piano.example" not in count_values(server, "publisher")[0]


def test_peer_entries_are_marked_or_referred_and_do_not_override_an_identifier(server, serve):
    other = serve("--peer", server.url)
    add_documents(other, {"entries": [SLIDES_SKILL | {"displayName": "Our slides"}]})
    wait_until(lambda: "com.acme/weather" in search_names(other, "weather slides"))

    entries = search_entries(other, "weather slides")["results"]
    assert [entry["source"] for entry in entries if entry["type"] == MCP] == [server.url]
    assert [entry["displayName"] for entry in entries if entry["identifier"] == SLIDES_ID] == ["Our slides"]
    assert search_names(other, "weather slides", federation="none") == ["Our slides"]
    response = search_entries(other, "weather slides", federation="referrals")
    assert [entry["displayName"] for entry in response["results"]] == ["Our slides"]
    assert [referral["url"] for referral in response["referrals"]] == [server.url + "/search"]


@pytest.mark.parametrize("arguments", [("search", "--registry-url"), ("navigate",)], ids=lambda item: item[0])
def test_hf_discover_finds_an_mcp_server(server, arguments, tmp_path):
    # Without a URL it would call Hugging Face, and with the real home it could read a token.
    command = [require_peer("hf-discover") / "hf-discover", *arguments, server.url, "storm forecast"]
    environment = {"HOME": str(tmp_path), "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

    output = subprocess.check_output([*command, "--kind", "mcp", "--json"], env=environment, timeout=60)

    assert [entry["data"] for entry in json.loads(output)["results"]] == [WEATHER_SERVER]


ARD_SDK_PROGRAM = """
import asyncio, json, sys
from ard.http import ArdClient

async def main():
    async with ArdClient() as client:
        registry = client.registry(sys.argv[1], token="secret")
        pages = [page async for page in registry.pages("translates text", page_size=5)]
        facets = (await registry.explore(["type"])).facets
        print(json.dumps({
            "names": [item.display_name for page in pages for item in page],
            "item_count": len((await registry.list(page_size=100)).items),
            "bucket_count": len(facets["type"].buckets),
        }))

asyncio.run(main())
"""


def test_ard_sdk_searches_explores_and_lists_a_private_catalogue(serve, sandbox_module):
    python = require_peer("ard-sdk") / "python"
    server = serve(*sandbox_module.get_tls_arguments("index.example"), "--catalogue-token", "secret")
    add_sample_documents(server)
    environment = {"PATH": os.environ["PATH"], "SSL_CERT_FILE": str(sandbox_module.network.ca_file)}

    def run_program():
        result = json.loads(
            subprocess.check_output([python, "-c", ARD_SDK_PROGRAM, server.url], env=environment)
        )
        return result if len(result["names"]) >= TRANSLATOR_COUNT else None

    result = wait_until(run_program)

    assert len(set(result["names"])) == len(result["names"])
    assert (result["item_count"], result["bucket_count"]) == (TRANSLATOR_COUNT + 3, 4)
