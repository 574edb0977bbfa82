import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from firsthop.core.errors import Unavailable
from firsthop.core.keys import PrivateKey
from firsthop.core.limits import Limits
from firsthop.evidence.domain import format_proof_file, format_txt_record, parse_proof_file, parse_txt_records
from firsthop.evidence.model import Grant
from tests.support.knot import Knot

DOMAIN, TXT_NAME, FILE_URL = (
    "shop.example",
    "_firsthop.shop.example",
    "https://shop.example/.well-known/proof.json",
)
WWW_FILE_URL = FILE_URL.replace("//", "//www.")
INDEX = "https://index.example"
KEY, OLD_KEY = (PrivateKey(bytes([n]) * 32).public.did for n in (1, 2))
RECORD, OLD_RECORD = (f"v=firsthop1 key={key} index={INDEX}" for key in (KEY, OLD_KEY))
PROOF = {"firsthop": [{"key": KEY, "index": INDEX}]}
PROOF_JSON = json.dumps(PROOF, indent=2)


@pytest.mark.parametrize(
    "subject", [DOMAIN, "a@shop.example", "https://shop.example/a", "urn:air:shop.example:a"]
)
async def test_file_step_proves_all_subjects_of_domain(sandbox, harness, subject):
    assert not await harness.is_authorized(subject)
    step = harness.list_steps(subject)[0]
    sandbox.site.put(step.where, step.content)
    proof = await harness.check_claim(subject)
    assert (proof.type, proof.evidence_url) == ("https-domain-challenge", FILE_URL)
    assert (proof.grants, proof.lifetime) == ((Grant(KEY, INDEX),), 7 * 86400)
    assert not await harness.is_authorized("sub.shop.example")


async def test_txt_proof_takes_precedence_over_file(sandbox, harness):
    sandbox.site.put(FILE_URL, PROOF)
    step = harness.list_steps(DOMAIN, key=OLD_KEY)[1]
    sandbox.zone.put(step.where, "TXT", step.content)
    proof = await harness.check_claim(DOMAIN)
    assert (proof.type, proof.grants) == ("dns-txt-challenge", (Grant(OLD_KEY, INDEX),))
    assert not sandbox.site.requests
    [step] = harness.list_steps(DOMAIN, proof)
    assert step.content.splitlines() == [OLD_RECORD, RECORD]


async def test_txt_tag_without_entries_disables_file(sandbox, harness):
    sandbox.site.put(FILE_URL, PROOF)
    sandbox.zone.put(TXT_NAME, "TXT", "v=firsthop1")
    assert (await harness.check_claim(DOMAIN)).grants == ()


@pytest.mark.parametrize("rcode", ["SERVFAIL", "REFUSED"])
async def test_dns_failure_does_not_fall_back_to_file(sandbox, harness, rcode):
    sandbox.site.put(FILE_URL, PROOF)
    sandbox.zone.set_failure(TXT_NAME, rcode)
    with pytest.raises(Unavailable, match=rcode):
        await harness.check_claim(DOMAIN)


async def test_unparsable_only_record_raises_unavailable(sandbox, harness):
    sandbox.site.put(FILE_URL, PROOF)
    sandbox.zone.put(TXT_NAME, "TXT", RECORD.replace(KEY, KEY[:-1]))
    with pytest.raises(Unavailable, match="not an Ed25519 did:key"):
        await harness.check_claim(DOMAIN)
    sandbox.zone.put(TXT_NAME, "TXT", RECORD.replace(KEY, KEY[:-1]), OLD_RECORD)
    proof = await harness.check_claim(DOMAIN)
    assert proof.grants == (Grant(OLD_KEY, INDEX),)
    assert "cannot be read" in proof.finding


async def test_grant_for_other_index_does_not_authorize(sandbox, harness):
    sandbox.site.put(FILE_URL, PROOF)
    proof = await harness.check_claim(DOMAIN, index="https://second.example")
    assert proof.find_grant(KEY, "https://second.example") is None
    assert "this key for another index" in proof.finding


async def test_steps_retain_existing_grants(sandbox, harness):
    sandbox.site.put(FILE_URL, {"firsthop": [{"key": OLD_KEY, "index": INDEX, "lowestSequence": 7}]})
    file, txt = harness.list_steps(DOMAIN, await harness.check_claim(DOMAIN))
    expected_grants = (Grant(OLD_KEY, INDEX, 7), Grant(KEY, INDEX))
    assert (
        parse_proof_file(file.content.encode()).grants
        == parse_txt_records(txt.content.splitlines()).grants
        == expected_grants
    )


@pytest.mark.parametrize(("body", "status"), [("", 404), ("", 410), ({"firsthop": []}, 200)])
async def test_removed_file_gives_proof_without_grants(sandbox, harness, body, status):
    sandbox.site.put(FILE_URL, body, status)
    assert (await harness.check_claim(DOMAIN)).grants == ()


@pytest.mark.parametrize(
    ("response", "expected_message"),
    [
        ({"body": PROOF, "status": 403}, "HTTP 403"),
        ({"body": "", "status": 503}, "HTTP 503"),
        ({"body": "\n<!doctype html>"}, "an HTML page"),
        ({"body": r"{\rtf1\ansi"}, "rich text"),
        ({"body": ""}, "an empty file"),
        ({"body": {"error": "no route"}}, "no list named"),
        ({"body": PROOF_JSON.replace('"key"', "“key”")}, "line 4 column 7"),
        ({"body": PROOF_JSON.replace('"index"', f'"key": "{OLD_KEY}", "index"')}, "given twice"),
        ({"body": PROOF_JSON.replace('"index"', '"lowest_sequence": 3, "index"')}, "unknown field"),
        ({"body": "[" * 50_000}, "not valid JSON"),
        ({"body": " " * 70_000}, "larger than the limit"),
        (
            {"body": "", "status": 301, "headers": {"Location": "https://cdn.example/proof.json"}},
            "cdn.example",
        ),
        ({"body": "", "status": 301, "headers": {"Location": "https://www.shop.example/"}}, "redirect"),
        ({"body": "", "status": 301, "headers": {"Location": "//["}}, "redirect"),
    ],
)
async def test_inconclusive_response_raises_unavailable_with_diagnostics(
    sandbox, harness, response, expected_message
):
    sandbox.site.put(FILE_URL, **response)
    with pytest.raises(Unavailable, match=expected_message) as error_info:
        await harness.check_claim(DOMAIN)
    assert all(part in error_info.value.detail for part in (TXT_NAME, FILE_URL, KEY))
    assert len(sandbox.site.requests) == 1


async def test_slow_host_raises_unavailable(sandbox, create_harness):
    sandbox.site.put(FILE_URL, PROOF, delay=30)
    with pytest.raises(Unavailable, match="did not answer"):
        await create_harness(limits=Limits(fetch_seconds=0.1)).check_claim(DOMAIN)


async def test_one_redirect_to_www_is_followed(sandbox, harness):
    sandbox.site.put(FILE_URL, "", 308, {"Location": WWW_FILE_URL})
    sandbox.site.put(WWW_FILE_URL, PROOF)
    assert await harness.is_authorized(DOMAIN)
    sandbox.site.put(WWW_FILE_URL, "", 308, {"Location": WWW_FILE_URL})
    with pytest.raises(Unavailable, match="not followed"):
        await harness.check_claim(DOMAIN)


async def test_proof_fetch_requires_proof_networks(sandbox, create_harness):
    sandbox.site.put(FILE_URL, PROOF)
    sandbox.zone.put(DOMAIN, "A", "127.0.0.1")
    loopback = ("127.0.0.1/32",)
    network = replace(sandbox.network, connect_to=(f":443::{sandbox.https_port}",), allow_networks=loopback)
    with pytest.raises(Unavailable, match="not on the public internet"):
        await create_harness(network=network).check_claim(DOMAIN)
    assert await create_harness(network=network, proof_networks=loopback).is_authorized(DOMAIN)


@pytest.fixture(scope="module")
def knot():
    with Knot({DOMAIN: "", "broken.example": None}) as server:
        yield server


async def test_finding_distinguishes_txt_mistakes(sandbox, create_harness, knot):
    harness = create_harness(network=replace(sandbox.network, dns=knot.address))
    findings = []
    for zone, expected_finding in [
        (f'{TXT_NAME} TXT "{RECORD}"', f"wrong name, {TXT_NAME}.{DOMAIN}: '{RECORD}'"),
        (f'@ TXT "{RECORD}"', f"wrong name, {DOMAIN}: '{RECORD}'"),
        (f'_firsthop TXT "{OLD_RECORD}"', f"found another key, {OLD_KEY}"),
        ("", "NXDOMAIN"),
    ]:
        knot.replace_zone(DOMAIN, zone)
        proof = await harness.check_claim(DOMAIN)
        assert proof.find_grant(KEY, INDEX) is None
        assert all(
            part in proof.finding for part in (f"TXT at {TXT_NAME}", expected_finding, f"Expected '{RECORD}'")
        )
        findings.append(proof.finding)
    assert len(set(findings)) == 4

    knot.replace_zone(DOMAIN, f'_firsthop TXT "{OLD_RECORD}"\n_firsthop TXT "{RECORD}"')
    assert await harness.is_authorized(DOMAIN)
    with pytest.raises(
        Unavailable, match=rf"_firsthop.broken.example.*SERVFAIL. Try again. Expected '{RECORD}"
    ):
        await harness.check_claim("broken.example")


async def test_unrelated_wildcard_record_falls_back_to_file(sandbox, create_harness, knot):
    knot.replace_zone(DOMAIN, '* TXT "v=spf1 -all"')
    sandbox.site.put(FILE_URL, PROOF)
    assert await create_harness(network=replace(sandbox.network, dns=knot.address)).is_authorized(DOMAIN)


@pytest.mark.parametrize("zone", ["", '@ TXT "a name with no address"'])
async def test_removed_record_without_web_host_gives_no_grants(sandbox, create_harness, knot, zone):
    harness = create_harness(network=replace(sandbox.network, dns=knot.address, connect_to=()))
    knot.replace_zone(DOMAIN, f'_firsthop.a TXT "{RECORD}"')
    assert await harness.is_authorized("a.shop.example")
    knot.replace_zone(DOMAIN, zone.replace("@", "a"))
    assert (await harness.check_claim("a.shop.example")).grants == ()


@pytest.mark.parametrize(
    "record",
    [
        f'"{RECORD}"',
        f"'{RECORD}'",
        f"“{RECORD}”",
        f'\\"{RECORD}\\"',
        f' "{RECORD[:40]}" "{RECORD[40:]}"\n',
        RECORD.replace(" ", ""),
        RECORD.replace(" ", "; ") + ";",
        RECORD.replace(" ", "\\;"),
        RECORD.replace(" ", "\u00a0"),
        f"V=FirstHop1 Index=HTTPS://Index.Example/ Key={KEY}",
    ],
)
def test_txt_parser_accepts_pasted_variants(record):
    assert parse_txt_records([record]) == ((Grant(KEY, INDEX),), ())


def test_multiple_entries_in_one_record_are_parsed():
    assert parse_txt_records([f"{OLD_RECORD}\n{RECORD}"]).grants == (Grant(OLD_KEY, INDEX), Grant(KEY, INDEX))


@pytest.mark.parametrize("record", [f"see {RECORD}", RECORD.replace("firsthop1", "firsthop12"), "", KEY])
def test_txt_record_without_leading_tag_is_ignored(record):
    assert parse_txt_records([record]) is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_proof_file_accepts_windows_encodings(encoding):
    assert parse_proof_file(PROOF_JSON.replace("\n", "\r\n").encode(encoding)).grants == (Grant(KEY, INDEX),)


@given(
    st.lists(
        st.builds(Grant, st.sampled_from([KEY, OLD_KEY]), st.just(INDEX + "/a;b"), st.integers(0, 2**53 - 1))
    )
)
def test_txt_and_file_formats_round_trip(grants):
    assert parse_proof_file(format_proof_file(grants).encode()) == (tuple(grants), ())
    assert parse_txt_records(map(format_txt_record, grants)) == ((tuple(grants), ()) if grants else None)


@given(st.integers(0, 90), st.integers(0, 5), st.text(st.characters(), max_size=5))
def test_corrupted_entry_gives_one_grant_or_one_error(offset, length, replacement):
    def corrupt_text(text):
        return text[:offset] + replacement + text[offset + length :]

    txt = parse_txt_records(["v=firsthop1 " + corrupt_text(RECORD.removeprefix("v=firsthop1"))])
    file = parse_proof_file(json.dumps({"firsthop": [{"key": KEY, "index": corrupt_text(INDEX)}]}).encode())
    assert [len(parsed_proof.grants + parsed_proof.errors) for parsed_proof in (txt, file)] == [1, 1]
