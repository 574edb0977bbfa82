"""Each conformance requirement, checked against a server that violates it."""

import base64
import json
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from firsthop.client.conformance import check_index
from firsthop.client.conformance.catalogue import ParsedCatalogue, check_catalogue
from firsthop.client.conformance.discovery import check_discovery
from firsthop.client.conformance.findings import REQUIREMENTS
from firsthop.client.conformance.signature import check_signature
from firsthop.client.pins import PinStore
from firsthop.core.keys import PrivateKey
from firsthop.core.limits import DAY, DEFAULT_LIMITS
from firsthop.core.urls import DISCOVERY_PATH
from firsthop.demo.sandbox import SiteResponse
from tests.support.catalogue_simulator import (
    CatalogueSimulator,
    compute_sha256,
    create_entry,
    create_signature,
    create_signed_catalogue,
)
from tests.support.system import require_shared_file

GROUP_ORDER = 2**252 + 27742317777372353535851937790883648493


class ConformingIndex(CatalogueSimulator):
    """Meets every requirement, including the recommended ones, until a test injects a fault."""

    def __init__(self, sandbox):
        super().__init__(sandbox, entries=[create_entry("übersetzen", price=0.00001, weight=2)])
        self.site, self.network = sandbox.site, sandbox.network
        self.discovery |= {"capabilities_count": 99, "generated_at": "2027-01-01T00:00:00+01:00", "new": {}}
        self.discovery["peers"] = ["https://other.example" + DISCOVERY_PATH]

    async def run_checks(self):
        report = await check_index(self.url, network=self.network)
        assert report.conforms == all(finding.result != "fail" for finding in report.findings)
        return {finding.id: finding for finding in report.findings}

    def update_discovery(self, **members):
        self.discovery = {
            name: value for name, value in (self.discovery | members).items() if value is not None
        }

    def rebuild_catalogue(self, entries=None, array="capabilities", **members):
        self.catalogue = create_signed_catalogue(
            self.key, self.entries if entries is None else entries, array, **members
        )

    def update_signature(self, **members):
        self.catalogue["signature"] |= members

    def sign_entries_text(self, text):
        self.catalogue["signature"] = create_signature(self.key, self.catalogue, text)

    def set_discovery_headers(self, **headers):
        self.discovery = SiteResponse(self.discovery, headers=headers)

    def reject_head_requests(self):
        original_handler = self._handle_request
        self._handle_request = lambda name, request: (
            SiteResponse("", 405) if request.method == "HEAD" else original_handler(name, request)
        )

    def sign_without_by_hub(self):
        digest = compute_sha256(json.dumps(self.entries, sort_keys=True, ensure_ascii=False))
        head = f"capabilities_count:0|generated_at:{self.catalogue['generated_at']}|protocol_version:v2"
        self.update_signature(value=encode_base64(self.key.sign(f"{head}|tools_hash:{digest}".encode())))

    def add_group_order_to_s(self):
        raw = base64.b64decode(self.catalogue["signature"]["value"])
        self.update_signature(
            value=encode_base64(
                raw[:32] + (int.from_bytes(raw[32:], "little") + GROUP_ORDER).to_bytes(32, "little")
            )
        )


def encode_base64(raw):
    return base64.b64encode(raw).decode()


def serialize_entries(hub, **options):
    return json.dumps(hub.entries, **{"sort_keys": True, "ensure_ascii": False} | options)


def format_past_time(seconds):
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() - seconds))


# (requirement id, expected result, substring of the detail, fault injector)
FAULTS = [
    ("well-known", "fail", "HTTP 404", lambda hub: hub.site.remove(hub.url + DISCOVERY_PATH)),
    (
        "well-known",
        "fail",
        "redirects",
        lambda hub: setattr(hub, "discovery", SiteResponse("", 301, {"Location": "/"})),
    ),
    ("head", "fail", "HTTP 405", ConformingIndex.reject_head_requests),
    ("conditional", "warning", "neither", ConformingIndex.set_discovery_headers),
    (
        "conditional",
        "warning",
        "If-None-Match got HTTP 200",
        lambda hub: hub.set_discovery_headers(ETag='"1"'),
    ),
    (
        "conditional",
        "warning",
        "If-Modified-Since",
        lambda hub: hub.set_discovery_headers(**{"Last-Modified": "yesterday"}),
    ),
    (
        "media-type",
        "fail",
        "text/html",
        lambda hub: hub.set_discovery_headers(**{"Content-Type": "text/html"}),
    ),
    ("discovery-json", "fail", "[]", lambda hub: setattr(hub, "discovery", b"[]")),
    ("discovery-json", "fail", "twice", lambda hub: setattr(hub, "discovery", b'{"name": "a", "name": "b"}')),
    ("name", "fail", "missing", lambda hub: hub.update_discovery(name=None)),
    ("protocol-versions", "fail", "2", lambda hub: hub.update_discovery(protocol_versions=["v2", 2])),
    ("catalogue-url", "fail", "/catalogue", lambda hub: hub.update_discovery(catalogue_url="/catalogue")),
    (
        "catalogue-url",
        "fail",
        "http://",
        lambda hub: hub.update_discovery(catalogue_url="http://hub.example/catalogue"),
    ),
    ("signer-public-key", "fail", "missing", lambda hub: hub.update_discovery(signer_public_key=None)),
    ("signature-profile", "fail", "missing", lambda hub: hub.update_discovery(signature_profile=None)),
    (
        "signature-profile",
        "warning",
        "not tested",
        lambda hub: hub.update_discovery(signature_profile="other"),
    ),
    ("capabilities-count", "fail", "True", lambda hub: hub.update_discovery(capabilities_count=True)),
    (
        "capabilities-count",
        "warning",
        "recommended",
        lambda hub: hub.update_discovery(capabilities_count=None),
    ),
    ("discovery-time", "fail", "2027-01-01", lambda hub: hub.update_discovery(generated_at="2027-01-01")),
    ("peers", "fail", "url", lambda hub: hub.update_discovery(peers=[{"url": "https://other.example"}])),
    ("peers", "fail", "https URI", lambda hub: hub.update_discovery(peers=["other.example"])),
    ("peers", "warning", "does not end", lambda hub: hub.update_discovery(peers=["https://other.example"])),
    ("catalogue-json", "fail", "object", lambda hub: setattr(hub, "catalogue", b"[]")),
    (
        "catalogue-json",
        "fail",
        "twice",
        lambda hub: setattr(hub, "catalogue", b'{"tools": [{"a": 1, "a": 2}]}'),
    ),
    ("protocol-version", "fail", "v1", lambda hub: hub.rebuild_catalogue(protocol_version="v1")),
    ("catalogue-time", "fail", "noon", lambda hub: hub.rebuild_catalogue(generated_at="noon")),
    ("capabilities", "fail", "only tools", lambda hub: hub.rebuild_catalogue(array="tools")),
    ("capabilities", "fail", "differs", lambda hub: hub.catalogue.update(tools=[])),
    (
        "entries",
        "fail",
        "entry 2 has no description",
        lambda hub: hub.rebuild_catalogue([create_entry(), {"name": "bare"}]),
    ),
    ("signature-object", "fail", "c2ln", lambda hub: hub.catalogue.update(signature="c2ln")),
    ("signature-object", "fail", "missing", lambda hub: hub.catalogue.pop("signature")),
    ("algorithm", "fail", "Ed25519", lambda hub: hub.update_signature(algorithm="Ed25519")),
    (
        "encodings",
        "fail",
        "signer_public_key",
        lambda hub: hub.update_discovery(signer_public_key=hub.key.public.base64[:-1]),
    ),
    ("encodings", "fail", "signature.value", lambda hub: hub.update_signature(value="é")),
    ("signature", "fail", "does not verify over", lambda hub: hub.catalogue.update(by_hub={"added": {}})),
    (
        "signature",
        "fail",
        "names the key",
        lambda hub: (setattr(hub, "key", PrivateKey.generate()), hub.rebuild_catalogue()),
    ),
    ("signature", "fail", "capabilities_count", lambda hub: hub.rebuild_catalogue(capabilities_count="1")),
    ("signature", "fail", "lacks by_hub_hash", ConformingIndex.sign_without_by_hub),
    (
        "signature",
        "fail",
        "rule 1",
        lambda hub: hub.sign_entries_text(serialize_entries(hub, sort_keys=False)),
    ),
    (
        "signature",
        "fail",
        "rule 2",
        lambda hub: hub.sign_entries_text(serialize_entries(hub, separators=(",", ":"))),
    ),
    (
        "signature",
        "fail",
        "rule 3",
        lambda hub: hub.sign_entries_text(serialize_entries(hub, ensure_ascii=True)),
    ),
    ("numbers", "warning", "1.0", lambda hub: hub.rebuild_catalogue([create_entry(price=1.0)])),
    (
        "strict-signature",
        "fail",
        "small order",
        lambda hub: hub.update_discovery(signer_public_key=encode_base64(b"\1" + bytes(31))),
    ),
    ("strict-signature", "fail", "group order", ConformingIndex.add_group_order_to_s),
    (
        "retrieval",
        "fail",
        "redirects",
        lambda hub: setattr(hub, "catalogue", SiteResponse("", 302, {"Location": "/"})),
    ),
    (
        "retrieval",
        "fail",
        "loopback",
        lambda hub: hub.update_discovery(catalogue_url="https://127.0.0.1/catalogue"),
    ),
    (
        "rotation",
        "warning",
        "is gone",
        lambda hub: PinStore().accept_key(hub.url, PrivateKey.generate().public),
    ),
    (
        "freshness",
        "warning",
        "nothing before",
        lambda hub: hub.rebuild_catalogue(generated_at=format_past_time(8 * DAY)),
    ),
    ("freshness", "warning", "clock", lambda hub: hub.rebuild_catalogue(generated_at=format_past_time(-DAY))),
]


@pytest.fixture
def hub(sandbox_module):
    return ConformingIndex(sandbox_module)


async def test_conforming_index_passes_and_pin_is_unchanged(hub):
    pin = PinStore().accept_key(hub.url, hub.key.public)
    assert {finding.result for finding in (await hub.run_checks()).values()} == {"pass"}
    assert PinStore().list_pins() == [pin]


@pytest.mark.parametrize(
    ("id", "result", "expected_detail", "inject_fault"), FAULTS, ids=[f"{row[0]}: {row[2]}" for row in FAULTS]
)
async def test_fault_fails_only_its_requirement(hub, id, result, expected_detail, inject_fault):
    inject_fault(hub)
    findings = await hub.run_checks()
    assert (findings[id].result, expected_detail in findings[id].detail) == (result, True), findings[id]
    dependent_failures = {"catalogue-url": {"retrieval"}, "signer-public-key": {"encodings"}}.get(id, set())
    assert {finding.id for finding in findings.values() if finding.result == "fail"} <= {
        id
    } | dependent_failures


def test_every_requirement_has_a_fault_case():
    assert {row[0] for row in FAULTS} | {"https"} == set(REQUIREMENTS)


def test_plain_http_fails_without_connecting(cli, sandbox_module):
    report = cli("check", "http://hub.example", "--json", *sandbox_module.client_arguments, expect=1).json
    assert [finding["id"] for finding in report["findings"] if finding["result"] == "fail"] == ["https"]


async def test_literal_number_format_passes(hub):
    hub.entries = [create_entry(price=0.00001, weight=2.0)]
    hub.rebuild_catalogue()
    hub.sign_entries_text(serialize_entries(hub).replace("1e-05", "0.00001").replace("2.0", "2"))
    assert (await hub.run_checks())["numbers"].result == "pass"


async def test_mixed_number_formats_are_reported(hub):
    hub.entries = [create_entry(price=0.00001, weight=2.0)]
    hub.rebuild_catalogue()
    hub.sign_entries_text(serialize_entries(hub).replace("2.0", "2"))
    assert "`firsthop verify` refuse" in (await hub.run_checks())["numbers"].detail


async def test_an_unsigned_index_conforms(hub):
    hub.update_discovery(signer_public_key=None, signature_profile=None)
    del hub.catalogue["signature"]
    findings = await hub.run_checks()
    assert {finding.result for finding in findings.values()} == {"pass", "not-applicable"}
    assert "not signed" in findings["signature"].detail


def test_text_report_lists_sections_and_details_and_creates_no_pin(cli, hub, sandbox_module, home):
    hub.update_discovery(name=["\x1b[2J\npass"])
    lines = cli("check", " HUB.example/ ", *sandbox_module.client_arguments, expect=1).out.splitlines()
    line_index = lines.index("FAIL     2        name is a string")
    assert lines[line_index + 1].strip() == r"it is ['\x1b[2J\npass']"
    assert lines[-1] == "Does not conform: 26 passed, 1 failed, 0 warned, 1 not applicable."
    assert not home.exists()


def test_unreachable_index_exits_with_status_3(cli, hub, sandbox_module):
    arguments_without_ca = sandbox_module.client_arguments[2:]
    assert cli("check", hub.url, "--json", *arguments_without_ca, expect=3).json["reason"] == "tls"


@pytest.mark.parametrize(
    ("vector", "expected_failures"),
    [
        ("manifest-signed", {}),
        ("negative/manifest-legacy-3field-canonical", {"signature": "lacks both digests"}),
        ("negative/manifest-signature-bare-string", {"signature-object": "it is"}),
        ("negative/manifest-tampered-by-hub", {"signature": "does not verify"}),
        ("negative/manifest-tampered-price", {"signature": "does not verify"}),
    ],
)
def test_published_vectors_have_expected_results(vector, expected_failures):
    vector_directory = require_shared_file("data/aimarket/vectors")
    catalogue = ParsedCatalogue.from_bytes((vector_directory / f"{vector}.json").read_bytes(), DEFAULT_LIMITS)
    results = check_signature(catalogue, json.loads((vector_directory / "well-known.json").read_bytes()))
    details = {id: detail for id, (result, detail) in results.items() if result == "fail"}
    assert details.keys() == expected_failures.keys()
    assert all(expected_detail in details[id] for id, expected_detail in expected_failures.items())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("altchars", "expected"), [(b"+/", "pass"), (b"-_", "fail")])
def test_signature_is_verified_in_either_base64_alphabet_without_a_warning(altchars, expected):
    document = create_signed_catalogue(KEY, [create_entry()], generated_at="2027-01-01T00:00:00Z")
    value = base64.b64encode(base64.b64decode(document["signature"]["value"]), altchars)
    assert set(value) & set(altchars)
    document["signature"]["value"] = value.decode()
    catalogue = ParsedCatalogue.from_bytes(json.dumps(document).encode(), DEFAULT_LIMITS)
    results = check_signature(catalogue, {"signer_public_key": KEY.public.base64})
    assert (results["encodings"][0], results["signature"][0]) == (expected, "pass")


KEY = PrivateKey(bytes(32))
scalars = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
)
values = st.recursive(
    scalars, lambda v: st.lists(v, max_size=3) | st.dictionaries(st.text(), v, max_size=3), max_leaves=5
)
names = [
    "name",
    "protocol_versions",
    "protocol_version",
    "catalogue_url",
    "signer_public_key",
    "signature_profile",
    "peers",
]
names += ["capabilities_count", "generated_at", "capabilities", "tools", "by_hub", "signature"]


@settings(max_examples=150)
@given(st.dictionaries(st.sampled_from(names), values, max_size=3))
def test_arbitrary_member_values_produce_results(changes):
    document = (
        create_signed_catalogue(KEY, [create_entry()]) | {"signer_public_key": KEY.public.base64} | changes
    )
    catalogue = ParsedCatalogue.from_bytes(json.dumps(document).encode(), DEFAULT_LIMITS)
    results = check_discovery(document, signed=True) | check_signature(catalogue, document)
    results |= check_catalogue(catalogue, document.get("protocol_versions"), time.time())
    assert results.keys() <= REQUIREMENTS.keys()
    assert all(detail for result, detail in results.values() if result != "pass")
