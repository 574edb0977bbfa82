"""CatalogueReader and the `verify` and `pins` commands, against a faulty index."""

import json
import subprocess
import sys
import time

import pytest

from firsthop.client.catalogue import AsyncCatalogueReader, CatalogueReader
from firsthop.client.catalogue_fetch import CatalogueFetcher
from firsthop.client.pins import PinStore, get_or_pin_key
from firsthop.core.discovery import parse_discovery
from firsthop.core.errors import NotFound, Problem, Unverifiable
from firsthop.core.formatting import format_time
from firsthop.core.keys import PrivateKey
from firsthop.core.limits import DAY, DEFAULT_LIMITS, HOUR, Limits
from firsthop.demo.sandbox import SiteResponse
from firsthop.net.http import Fetcher
from firsthop.net.policy import NetworkPolicy
from tests.support.catalogue_simulator import CatalogueSimulator, create_entry, create_signed_catalogue


@pytest.fixture
def simulator(sandbox):
    return CatalogueSimulator(sandbox)


@pytest.fixture
def reader(sandbox, clock):
    with CatalogueReader(network=sandbox.network, clock=clock) as catalogue_reader:
        yield catalogue_reader


def get_error_reason(call, *arguments, **options):
    with pytest.raises(Problem) as caught:
        call(*arguments, **options)
    return caught.value.reason


@pytest.mark.parametrize("array", ["capabilities", "tools"])
def test_first_read_pins_key_with_timestamp(sandbox, reader, clock, array):
    simulator = CatalogueSimulator(sandbox, "https://hub.example/under/path", array=array)
    assert reader.read(" HUB.example/under/path/ ").entries == simulator.entries
    pin = reader.pins.get_pin(simulator.url)
    assert (pin.key, pin.pinned_at) == (simulator.key.public.base64, format_time(clock()))


def test_changed_key_is_rejected_and_key_urls_are_not_fetched(sandbox, simulator, reader):
    first = reader.read(simulator.url).key
    simulator.rotate_key()
    simulator.discovery["jwks_uri"] = simulator.catalogue["signature"]["key_url"] = (
        "https://keys.example/b.json"
    )
    assert (
        get_error_reason(reader.read, simulator.url)
        == get_error_reason(reader.read, simulator.url)
        == "key-changed"
    )
    pin = reader.pins.get_pin(simulator.url)
    [rejected_key] = pin.refused
    assert pin.public_key == first
    assert (rejected_key.key, json.loads(rejected_key.document)) == (
        simulator.key.public.base64,
        simulator.discovery,
    )
    assert not any("keys.example" in request.url for request in sandbox.site.requests)


def test_catalogue_under_another_key_is_refused_and_recorded(simulator, reader):
    reader.read(simulator.url)
    other = PrivateKey.generate()
    simulator.catalogue = create_signed_catalogue(other, simulator.entries)
    assert get_error_reason(reader.read, simulator.url) == "key-changed"
    assert reader.pins.get_pin(simulator.url).candidate_keys == [other.public.base64]


def test_invalid_catalogue_does_not_replace_cached_copy(simulator, reader):
    verified_entries = reader.read(simulator.url).entries
    simulator.catalogue["capabilities"] = [create_entry("evil")]
    assert get_error_reason(reader.read, simulator.url) == "bad-signature"
    assert reader.stored(simulator.url).entries == verified_entries


def test_index_name_does_not_affect_pin(sandbox, simulator, reader):
    same_name_index = CatalogueSimulator(sandbox, "https://other.example")
    assert reader.read(simulator.url).key != reader.read(same_name_index.url).key
    simulator.discovery["name"] = "Renamed"
    assert reader.read(simulator.url).key == simulator.key.public


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"protocol_versions": ["v9", "V2"]}, "unknown-version"),
        ({"protocol_versions": ["v1"]}, "unknown-version"),
        ({"signature_profile": "rsa-pipe-9", "signer_public_key": "-----BEGIN"}, "unknown-profile"),
    ],
)
def test_unknown_version_or_profile_is_refused(simulator, reader, change, expected):
    simulator.discovery |= change
    assert get_error_reason(reader.read, simulator.url) == expected
    assert reader.pins.get_pin(simulator.url) is None


@pytest.mark.parametrize("member", ["name", "protocol_versions", "catalogue_url", "signature_profile"])
def test_discovery_without_a_required_member_is_refused(simulator, reader, member):
    del simulator.discovery[member]
    assert get_error_reason(reader.read, simulator.url) == "bad-discovery"


@pytest.mark.parametrize("body", [b"<html>", b"[]", b'{"name": "a", "name": "b"}', b"[" * 100_000, b"\xff"])
def test_discovery_that_is_not_a_document_is_refused(simulator, reader, body):
    simulator.discovery = body
    assert get_error_reason(reader.read, simulator.url) == "bad-discovery"


def test_unsigned_catalogue_from_pinned_index_is_rejected(simulator, reader):
    reader.read(simulator.url)
    del simulator.catalogue["signature"]
    assert get_error_reason(reader.read, simulator.url) == "unsigned"
    del simulator.discovery["signer_public_key"], simulator.discovery["signature_profile"]
    assert get_error_reason(reader.read, simulator.url) == "unsigned"


def test_unknown_members_and_mismatched_hints_are_ignored(simulator, reader):
    simulator.discovery |= {
        "new": {"a": [1]},
        "capabilities_count": 99.5,
        "generated_at": "2001-01-01T00:00:00Z",
    }
    assert len(reader.read(simulator.url)) == 1


def test_peer_urls_are_normalized(simulator):
    simulator.discovery["peers"] = [
        "https://A.example/.well-known/agent-marketplace",
        "https://b.example/x/.well-known/ai-market.json",
        {"url": "https://c.example/"},
        *("https://a.example", "file:///etc", 7, {}),
    ]
    peers = parse_discovery(json.dumps(simulator.discovery).encode()).peers
    assert peers == ["https://a.example", "https://b.example/x", "https://c.example"]


def test_catalogue_may_be_on_another_host(sandbox, simulator, reader):
    sandbox.site.put("https://cdn.example/c.json", simulator.catalogue)
    simulator.discovery["catalogue_url"] = "https://cdn.example/c.json"
    assert reader.read(simulator.url).entries == simulator.entries


def test_catalogue_url_passes_the_address_guard(sandbox, simulator):
    route = f"hub.example:443:127.0.0.1:{sandbox.https_port}"
    network = NetworkPolicy(ca_file=sandbox.network.ca_file, dns=sandbox.network.dns, connect_to=(route,))
    with CatalogueReader(network=network) as reader:
        for scheme in ("https", "http"):
            simulator.discovery["catalogue_url"] = f"{scheme}://127.0.0.1:{sandbox.https_port}/catalogue"
            assert get_error_reason(reader.read, simulator.url) == "blocked-address"
    assert simulator.statuses == [("discovery", 200)] * 2


def test_redirect_is_not_followed_and_size_and_time_are_bounded(sandbox, simulator):
    limits = Limits(catalogue_bytes=1000, catalogue_fetch_seconds=1)
    responses = {
        "http-status": SiteResponse(b"", 302, {"Location": "https://cdn.example/c.json"}),
        "too-large": SiteResponse(b" " * 1001),
        "timeout": SiteResponse(simulator.catalogue, delay=3),
    }
    with CatalogueReader(network=sandbox.network, limits=limits) as reader:
        for expected, simulator.catalogue in responses.items():
            assert get_error_reason(reader.read, simulator.url) == expected
    assert not any("cdn.example" in request.url for request in sandbox.site.requests)


def test_rollback_is_refused_until_the_operator_resets_the_time(simulator, reader, cli):
    reader.read(simulator.url)
    simulator.sign_documents(time.time() - HOUR)
    assert get_error_reason(reader.read, simulator.url) == "rollback"
    cli("pins", "reset", simulator.url)
    assert reader.read(simulator.url).generated_at == simulator.catalogue["generated_at"]


@pytest.mark.parametrize(("offset", "expected"), [(-8 * DAY, "too-old"), (2 * HOUR, "ahead")])
def test_catalogue_outside_the_window_is_refused_and_its_time_not_kept(simulator, reader, offset, expected):
    simulator.sign_documents(time.time() + offset)
    assert get_error_reason(reader.read, simulator.url) == expected
    simulator.sign_documents()
    assert len(reader.read(simulator.url)) == 1


def test_second_read_is_conditional_and_checks_age_after_304(simulator, reader, clock):
    assert reader.read(simulator.url) == reader.read(simulator.url)
    assert simulator.statuses[2:] == [("discovery", 304), ("catalogue", 304)]
    clock.advance(8 * DAY)
    assert get_error_reason(reader.read, simulator.url) == "too-old"


def test_304_to_unconditional_request_is_an_error(simulator, reader):
    simulator.catalogue = SiteResponse(b"", 304)
    assert get_error_reason(reader.read, simulator.url) == "http-status"


def test_altered_stored_copy_is_refused_offline_and_fetched_again_online(simulator, reader, home):
    reader.read(simulator.url)
    [copy] = (home / "catalogues").glob("*.json")
    copy.write_bytes(copy.read_bytes().replace(b"Does", b"Evil"))
    assert get_error_reason(reader.stored, simulator.url) == "bad-signature"
    assert reader.read(simulator.url).entries == reader.stored(simulator.url).entries == simulator.entries


def test_corrupt_pin_is_not_treated_as_absent(simulator, reader, home, cli):
    reader.read(simulator.url)
    next((home / "pins").glob("*.json")).write_text("{")
    with pytest.raises(Unverifiable, match="damaged"):
        reader.read(simulator.url)
    cli("pins", "forget", simulator.url)
    assert len(reader.read(simulator.url)) == 1


def test_explicit_key_is_pinned_only_after_verification_and_never_replaces_pin(simulator, reader):
    assert get_error_reason(reader.read, simulator.url, PrivateKey.generate().public) == "key-changed"
    assert reader.pins.get_pin(simulator.url) is None
    first = reader.read(simulator.url, simulator.key.public.base64).key
    simulator.rotate_key()
    assert reader.read(simulator.url, simulator.key.public).key == simulator.key.public
    assert reader.pins.get_key(simulator.url) == first


async def test_fetch_reports_unchanged_entries_after_new_signature(sandbox):
    simulator, fetcher = CatalogueSimulator(sandbox, array="tools", etags=False), Fetcher(sandbox.network)
    reader = CatalogueFetcher(
        fetcher=fetcher,
        pins=PinStore(),
        limits=DEFAULT_LIMITS,
        max_age=DAY,
        max_bytes=9999,
        headers={"X-Who": "us"},
    )
    first = await reader.fetch_catalogue(simulator.url, trusted=False)
    simulator.sign_documents(time.time() + 5)
    second = await reader.fetch_catalogue(simulator.url, first.metadata, trusted=False)
    simulator.entries.append(create_entry("more"))
    simulator.sign_documents(time.time() + 9)
    third = await reader.fetch_catalogue(simulator.url, second.metadata, trusted=False)
    await fetcher.aclose()
    assert [result.changed for result in (first, second, third)] == [True, False, True]
    assert sandbox.site.requests[0].headers["X-Who"] == "us"


async def test_get_or_pin_key_keeps_first_key_and_rejects_non_index(sandbox, simulator):
    fetcher, first = Fetcher(sandbox.network), simulator.key.public
    assert await get_or_pin_key(fetcher, PinStore(), simulator.url) == first
    simulator.rotate_key()
    assert await get_or_pin_key(fetcher, PinStore(), simulator.url) == first
    with pytest.raises(NotFound):
        await get_or_pin_key(fetcher, PinStore(), "https://plain.example")
    await fetcher.aclose()


async def test_async_reader_returns_entries(sandbox, simulator):
    async with AsyncCatalogueReader(network=sandbox.network) as reader:
        assert (await reader.read(simulator.url)).entries == simulator.entries


def test_concurrent_processes_store_one_pin():
    script = (
        "from firsthop.client.pins import PinStore; from firsthop.core.keys import PrivateKey\n"
        "key = PrivateKey.generate().public\n"
        "for n in range(30): print(PinStore().pin_if_absent(f'https://{n}.example', key))"
    )
    processes = [subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) for _ in range(3)]
    assert len({process.communicate()[0] for process in processes}) == 1
    assert len(PinStore().list_pins()) == 30


def test_verify_and_pins_commands_handle_key_rotation(sandbox, simulator, cli):
    verify = ("verify", simulator.url, *sandbox.client_arguments)
    assert cli(*verify, "--json").json["firstContact"]
    simulator.rotate_key()
    assert f"pins accept {simulator.url} {simulator.key.public.base64}" in cli(*verify, expect=1).err
    assert f"refused    {simulator.key.public.base64}" in cli("pins", "list").out
    simulator.rotate_key()
    cli(*verify, expect=1)
    assert "several keys" in cli("pins", "accept", simulator.url, expect=1).err
    cli("pins", "accept", simulator.url, simulator.key.public.base64)
    assert cli(*verify, "--json").json["key"] == simulator.key.public.base64
    request_count = len(sandbox.site.requests)
    assert cli(*verify, "--offline", "--json").json["entries"] == 1
    assert len(sandbox.site.requests) == request_count
    cli("pins", "forget", simulator.url)
    assert cli("pins", "list", "--json").json == {"pins": []}
    cli(*verify, "--offline", expect=1)
    cli("pins", "forget", simulator.url, expect=1)


def test_verify_claims_continuity_only(sandbox, simulator, cli):
    assert "says nothing of who they are" in cli("verify", simulator.url, *sandbox.client_arguments).out


def test_verify_exits_with_status_3_if_index_is_unavailable(sandbox, simulator, cli):
    simulator.discovery = SiteResponse(b"", 503)
    cli("verify", simulator.url, *sandbox.client_arguments, expect=3)


def test_verify_a_file(tmp_path, cli, monkeypatch):
    key, path = PrivateKey.generate(), tmp_path / "catalogue.json"
    path.write_text(
        json.dumps(
            create_signed_catalogue(key, [create_entry()], generated_at=format_time(time.time() - 10 * DAY))
        )
    )
    verify = ("verify", path, "--key", key.public.base64)
    assert cli(*verify, "--json", expect=1).json["reason"] == "too-old"
    assert cli(*verify, "--max-age", "none", "--json").json["entries"] == 1
    cli(*verify, "--max-age", "11d")
    cli(*verify, "--max-age", "soon", expect=2)
    monkeypatch.setenv("FIRSTHOP_KEY", str(path))
    assert "needs --key" in cli("verify", path, expect=2).err
    assert "No such file" in cli("verify", tmp_path / "typo.json", expect=1).err
    assert PinStore().list_pins() == []


def test_oversized_file_is_rejected_without_reading(cli, tmp_path):
    with (tmp_path / "huge.json").open("wb") as sparse:
        sparse.truncate(DEFAULT_LIMITS.catalogue_bytes + 1)
    key = PrivateKey.generate().public.base64
    assert "over the limit" in cli("verify", tmp_path / "huge.json", "--key", key, expect=1).err
