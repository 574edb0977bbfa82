import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from firsthop.core.errors import MalformedRequest, Problem, Unverifiable
from firsthop.core.keys import PrivateKey
from firsthop.core.limits import Limits
from firsthop.descriptors.a2a_payloads import iterate_payloads
from firsthop.descriptors.catalogue_entries import create_descriptor_entries
from firsthop.descriptors.did import create_ed25519_jwk, get_document_url, get_public_jwk
from firsthop.descriptors.media_types import canonicalize_media_type, get_descriptor_kind
from firsthop.descriptors.read import read_descriptor
from tests.support.descriptors import (
    CATALOG,
    MCP,
    create_card,
    create_catalog,
    create_entry,
    create_facts,
    create_server_card,
    create_v03_card,
    encode_document,
    parse_document,
)
from tests.support.system import require_shared_file

KINDS = {
    "a2a": "a2a-agent-card",
    "agentfacts": "agentfacts",
    "ai-catalog": "ai-catalog",
    "ard": "ai-catalog",
    "did": "did-document",
    "mcp": "mcp-server",
}


def read_real_descriptor(name):
    return read_descriptor(require_shared_file(f"data/descriptors/{name}.json").read_bytes())


@pytest.mark.parametrize("directory", KINDS)
def test_real_files_are_parsed_or_rejected(directory):
    paths = sorted(require_shared_file(f"data/descriptors/{directory}").glob("*.json"))
    assert paths
    for path in paths:
        if "not-a-card" in path.name:
            with pytest.raises(MalformedRequest, match=r"not an A2A card.*primaryTools"):
                read_descriptor(path.read_bytes())
            continue
        descriptor, published = read_descriptor(path.read_bytes()), json.loads(path.read_bytes())
        assert (descriptor.kind, descriptor.document) == (KINDS[directory], published), path
        assert descriptor.name
        assert len(getattr(descriptor, "entries", ())) == len(published.get("entries", ()))


@pytest.mark.parametrize(
    ("name", "url", "warning"),
    [
        ("a2a/aishield", "https://aishield.tools/api/v1/mcp", "lacks the required defaultInputModes"),
        ("a2a/asiai", None, "'local://asiai-mcp' is not"),
        ("a2a/gloria", "https://lucid.itsgloria.ai/", "claims A2A 1.0"),
        ("a2a/seamless", None, "loopback"),
        ("a2a/sigstore-v1", "https://georoute-agent.example.com/a2a/v1", "lacks the required capabilities"),
        ("agentfacts/device-agent", None, "no endpoint"),
        ("did/intelligentium-no-keys", None, "no key"),
        ("mcp/convalytics.card", "https://api.convalytics.dev/mcp", "does not follow"),
        ("mcp/github.server", "https://api.githubcopilot.com/mcp/", "placeholder"),
        ("mcp/playwright.server", None, "only a package"),
        ("mcp/seamless.card", None, "loopback"),
    ],
)
def test_real_file_defects_produce_warnings(name, url, warning):
    descriptor = read_real_descriptor(name)
    assert (descriptor.endpoint and descriptor.endpoint.url) == url
    assert warning in "\n".join(descriptor.warnings)


@pytest.mark.parametrize(
    "document",
    [
        create_card(),
        create_v03_card(),
        create_server_card(),
        create_facts(),
        create_catalog(create_entry("a", create_card())),
    ],
)
def test_valid_document_has_no_warnings(document):
    assert parse_document(document).warnings == ()


@pytest.mark.parametrize(
    ("url", "expected_caution"),
    [
        ("http://agent.example/", "not https"),
        ("https://localhost/", "loopback"),
        ("https://a.LOCALHOST./", "loopback"),
        ("https://127.0.0.9/", "loopback"),
        ("https://[::1]/", "loopback"),
        ("https://[::ffff:10.0.0.1]/", "private"),
        ("https://192.168.0.1/", "private"),
        ("https://printer.local/", "private"),
        ("https://intranet/", "private"),
        ("https://2130706433/", "not a plain"),
        ("https://127.1/", "not a plain"),
        ("https://good.example@other.example/", "not a plain"),
        ("javascript:alert(1)", "not a plain"),
        ("https://{tenant}.example/", "template"),
        ("/mcp", "path"),
    ],
)
def test_unsafe_endpoint_is_listed_but_not_selected(url, expected_caution):
    descriptor = parse_document(create_card(url))
    [endpoint] = descriptor.endpoints
    assert (descriptor.endpoint, endpoint.url, endpoint.safe) == (None, url, False)
    assert expected_caution in endpoint.caution


def test_first_safe_endpoint_is_selected():
    others = [{"url": "https://b.example/rest", "transport": "REST"}]
    endpoint = parse_document(create_v03_card(url="http://localhost:1", additionalInterfaces=others)).endpoint
    assert (endpoint.url, endpoint.protocol, endpoint.transport) == (
        "https://b.example/rest",
        "a2a",
        "HTTP+JSON",
    )


@pytest.mark.parametrize(
    ("document", "kind", "url"),
    [
        ({"server": create_server_card(), "_meta": {}}, "mcp-server", "https://tools.bakery.example/mcp"),
        (
            {"serverInfo": {"name": "x"}, "transport": {"endpoint": "https://x.example"}},
            "mcp-server",
            "https://x.example",
        ),
        ({"name": "x", "packages": [{"registry_name": "npm"}]}, "mcp-server", None),
        (
            {"@context": "https://x.example/agentfacts/v1", "id": "did:x:y", "endpoint": "https://x.example"},
            "agentfacts",
            "https://x.example",
        ),
        (create_card(label="x", agent_name="x"), "a2a-agent-card", "https://agent.bakery.example/a2a"),
        ({"entries": []}, "ai-catalog", None),
    ],
)
def test_format_variants_are_recognized(document, kind, url):
    descriptor = parse_document(document)
    assert (descriptor.kind, descriptor.endpoint and descriptor.endpoint.url) == (kind, url)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (b"", "not-json"),
        (b"\n<!doctype html>", "html"),
        (b'{"name": NaN}', "not-json"),
        (b'{"name": "\\ud800", "skills": [], "url": "x"}', "not-json"),
        (json.dumps(create_card()).encode("utf-16"), "not-json"),
        (b"[" * 100_000, "not-json"),
        (b'{"a":1,"a":' + b"[" * 70 + b"]" * 70 + b"}", "not-json"),
        (b"[]", "unrelated"),
        (b'{"error": "not descriptor"}', "unrelated"),
        (b'{"name": "app", "version": "1", "url": "https://a.example", "packages": {"": {}}}', "unrelated"),
        (b'{"name": "Ann", "skills": ["Python"]}', "unrelated"),
        (b'{"title": "A feed", "entries": [{"id": 1, "type": "post"}]}', "unrelated"),
        (b"eyJhbGciOiJub25lIn0.eyJzdWIiOiJ4In0.", "unrelated"),
        (encode_document(create_catalog(specVersion="2.0")), "unsupported"),
        (b" " * (Limits().descriptor_bytes + 1), "too-large"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_non_descriptor_is_rejected_with_reason(body, reason):
    with pytest.raises(MalformedRequest) as error:
        read_descriptor(body)
    assert error.value.reason == reason


def test_byte_order_mark_and_crlf_are_ignored():
    body = b"\xef\xbb\xbf" + json.dumps(create_card(), indent=1).replace("\n", "\r\n").encode()
    descriptor = read_descriptor(body)
    assert (descriptor.document, descriptor.body) == (create_card(), body)


def test_duplicate_member_is_accepted_only_if_unsigned():
    def duplicate_name_member(document):
        return b'{"name": "Other",' + encode_document(document)[1:]

    assert "'name' appears twice" in read_descriptor(duplicate_name_member(create_card())).warnings[0]
    with pytest.raises(Unverifiable, match="twice"):
        read_descriptor(duplicate_name_member(create_card(signatures=[{"protected": "", "signature": ""}])))


def test_descriptor_is_immutable():
    descriptor = parse_document(create_catalog(create_entry("a", create_card())))
    descriptor.document["entries"].clear()
    descriptor.entries[0].data.clear()
    assert (descriptor.document, descriptor.entries[0].data) == (
        create_catalog(create_entry("a", create_card())),
        create_card(),
    )


def test_deprecated_members_are_parsed_and_invalid_entry_is_skipped():
    old = {"identifier": "urn:ai:bakery.example:a", "mediaType": MCP, "inline": create_server_card()}
    both = create_entry("b", "https://b.example", data={})
    descriptor = parse_document(
        create_catalog(old, both, 7, collections=[{"displayName": "More", "url": "https://c.example/c.json"}])
    )
    assert [(e.type, e.url, e.data) for e in descriptor.entries] == [
        (MCP, None, create_server_card()),
        (CATALOG, "https://c.example/c.json", None),
    ]
    assert "entries[1] was left out" in descriptor.warnings[0]
    assert "mediaType is now called type" in "\n".join(descriptor.warnings)


def test_media_type_ignores_case_and_parameters():
    assert get_descriptor_kind("Application/MCP-Server+JSON; version=1") == "mcp-server"
    assert (get_descriptor_kind("text/x-new"), canonicalize_media_type("text/x-new")) == (None, "text/x-new")


def test_did_document_returns_keys_of_requested_relationship():
    key, did = PrivateKey.generate().public, "did:web:a.example"
    methods = [{"id": "#a", "publicKeyMultibase": key.did.removeprefix("did:key:")}, {"id": did + "#b"}]
    descriptor = parse_document(
        {"id": did, "verificationMethod": methods, "assertionMethod": [did + "#a"], "authentication": ["#b"]}
    )
    [method] = descriptor.get_verification_methods("assertionMethod")
    assert (method["id"], get_public_jwk(method)) == (did + "#a", create_ed25519_jwk(key.raw))
    assert get_document_url(did) == "https://a.example/.well-known/did.json"
    assert get_document_url(did + "%3A8443:u:x") == "https://a.example:8443/u/x/did.json"


def iterate_member_paths(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from iterate_member_paths(value[key], (*path, key))


SECURED = {"securitySchemes": {"k": {"type": "apiKey", "in": "header"}}, "security": [{"k": []}]}
SAMPLES = [
    create_card(),
    create_v03_card(**SECURED),
    create_server_card(tools=[{"name": "t"}]),
    create_facts(),
    create_catalog(create_entry("a", create_card())),
]
ARBITRARY_VALUES = (
    st.sampled_from([None, True, 0, 1.5, 2**70, "", "x", "https://[", [], [None], [[]], {}, {"url": {}}])
    | st.text()
)


@pytest.mark.parametrize("sample", SAMPLES)
@given(data=st.data())
def test_wrong_member_type_does_not_crash_parser(sample, data):
    document = parent = copy.deepcopy(sample)
    *path, last = data.draw(st.sampled_from(list(iterate_member_paths(sample))[1:]))
    for key in path:
        parent = parent[key]
    parent[last] = data.draw(ARBITRARY_VALUES)
    try:
        descriptor = parse_document(document)
        assert all(
            isinstance(catalogue_entry["name"], str)
            for catalogue_entry in create_descriptor_entries(descriptor)
        )
        if descriptor.kind == "a2a-agent-card":
            assert all(json.loads(payload.content) for payload in iterate_payloads(document))
    except Problem as problem:
        assert problem.reason in ("unrelated", "unsupported", "malformed")
    else:
        assert descriptor.document == document
