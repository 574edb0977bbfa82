import json

import msgspec
import pytest
import rfc8785
from hypothesis import given
from hypothesis import strategies as st
from joserfc import jws as jose
from joserfc.jwk import OKPKey

from firsthop.core import jws
from firsthop.core.errors import MalformedRequest, Unverifiable
from firsthop.core.formatting import parse_time, to_utc_datetime
from firsthop.core.keys import PrivateKey, PublicKey, decode_base64url, encode_base64url
from firsthop.core.statements import Statement, sign_statement, verify_statement
from firsthop.core.targets import (
    Authority,
    BindingStatus,
    Feed,
    PublisherId,
    Target,
    sign_notice,
    sign_target_entry,
    verify_notice,
    verify_target,
)
from firsthop.core.urls import normalize_index_url

KEY, OTHER_KEY = PrivateKey(bytes(range(32))), PrivateKey(bytes(32))
GROUP_ORDER = 2**252 + 27742317777372353535851937790883648493
NOW = to_utc_datetime(1_800_000_000)
TARGET = Target(
    id="01",
    subject="a.example",
    subject_type="domain",
    method="artifact",
    target_type="a/b",
    target_url='https://a.example/é"\u2028\x7f',
    authority=Authority(type="dns-txt", issuer="https://index.example", expires_at=NOW),
    revocation_url="https://index.example/revocations/01",
    publisher=PublisherId(OTHER_KEY.public.did, "did"),
    status="active",
    ttl=1,
    valid_from=NOW,
    issued_at=NOW,
    expires_at=NOW,
    sequence=2**53 - 1,
    revision=1,
)


def create_signed_target(*keys):
    return json.loads(sign_target_entry(TARGET, keys, "index.example")[1])["data"]


@pytest.mark.filterwarnings("ignore:EdDSA is deprecated")
def test_target_verifies_with_standard_jose_and_jcs_libraries():
    data = create_signed_target(KEY)
    header, _, signature = data.pop("signatures")[0].split(".")
    payload = rfc8785.dumps(data)
    verified_jws = jose.deserialize_compact(
        f"{header}.{encode_base64url(payload)}.{signature}",
        OKPKey.import_key(json.loads(KEY.to_jwk())),
        ["EdDSA"],
    )
    assert verified_jws.payload == payload
    assert verified_jws.protected["typ"] == "firsthop-target+jws"


def test_either_key_verifies_during_rotation():
    assert verify_target(create_signed_target(KEY, OTHER_KEY), KEY.public) == verify_target(
        create_signed_target(KEY, OTHER_KEY), OTHER_KEY.public
    )


def test_other_signing_key_raises_key_changed():
    with pytest.raises(Unverifiable) as error_info:
        verify_target(create_signed_target(OTHER_KEY), KEY.public)
    assert (error_info.value.reason, error_info.value.members) == (
        "key-changed",
        {"offeredKey": OTHER_KEY.public.base64},
    )


def test_member_added_after_signing_is_rejected():
    with pytest.raises(Unverifiable):
        verify_target(create_signed_target(KEY) | {"note": "x"}, KEY.public)


@given(st.data())
def test_statement_with_changed_character_is_rejected(data):
    token = sign_statement(KEY, Statement(action="bar", index="https://index.example", issued_at=NOW))
    character_index = data.draw(st.integers(0, len(token) - 1))
    replacement = data.draw(st.characters().filter(lambda c: c != token[character_index]))
    with pytest.raises(Unverifiable):
        verify_statement(token[:character_index] + replacement + token[character_index + 1 :])


def test_signature_with_wrong_typ_is_rejected():
    with pytest.raises(Unverifiable, match="typ"):
        verify_statement(jws.sign_payload(KEY, "firsthop-target+jws", b"{}"))
    status = json.loads(sign_notice(BindingStatus(id="1", status="active", revision=1, issued_at=NOW), [KEY]))
    assert verify_notice(json.dumps(status).encode(), BindingStatus, KEY.public).status == "active"
    with pytest.raises(Unverifiable):
        verify_notice(json.dumps(status).encode(), Feed, KEY.public)


IDENTITY, BASE_POINT = b"\x01" + bytes(31), bytes.fromhex("58" + "66" * 31)


@pytest.mark.parametrize(
    ("key", "signature", "reason"),
    [
        (IDENTITY, BASE_POINT + IDENTITY, "small-order-key"),
        (b"\x01" + bytes(30) + b"\x80", BASE_POINT + IDENTITY, "small-order-key"),
        (KEY.public.raw, IDENTITY + KEY.sign(b"m")[32:], "small-order-r"),
        (
            KEY.public.raw,
            KEY.sign(b"m")[:32]
            + (int.from_bytes(KEY.sign(b"m")[32:], "little") + GROUP_ORDER).to_bytes(32, "little"),
            "large-s",
        ),
        (KEY.public.raw, KEY.sign(b"n"), "bad-signature"),
        (KEY.public.raw, b"short", "bad-signature"),
    ],
)
def test_strict_verification_rejects_invalid_signature(key, signature, reason):
    with pytest.raises(Unverifiable) as error_info:
        PublicKey(key).verify(b"m", signature)
    assert error_info.value.reason == reason


@given(st.binary(min_size=32, max_size=32))
def test_key_round_trips_through_each_encoding(seed):
    key = PrivateKey(seed)
    for text in (key.public.did, key.public.base64, encode_base64url(key.public.raw)):
        assert PublicKey.parse(text) == key.public
    assert PrivateKey.from_jwk(key.to_jwk()).seed == seed


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"target_url": "http://a.example/"}, "https://"),
        ({"target_url": "javascript:alert(1)"}, "https://"),
        ({"target_url": "https://a.example/\r\nx: y"}, "not a URL"),
        ({"target_url": "dns:_index._agents.a.example"}, "vnd.dns-aid"),
        ({"target_url": None}, "needs targetUrl"),
        ({"target_type": "card"}, "not a media type"),
        ({"target_digest": "abc"}, "sha256:"),
        ({"valid_from": NOW, "expires_at": NOW}, "after validFrom"),
        ({"subject": "a@b.example"}, "agent-name or an email"),
        ({"sequence": 2**53}, "sequence"),
    ],
)
def test_invalid_statement_error_names_member(members, cause):
    valid_statement = Statement(
        action="publish",
        index="i",
        issued_at=NOW,
        subject="a.example",
        target_type="a/b",
        target_url="https://a.example",
    )
    with pytest.raises(MalformedRequest, match=cause):
        verify_statement(sign_statement(KEY, msgspec.structs.replace(valid_statement, **members)))


@pytest.mark.parametrize(
    ("input_url", "url"),
    [
        (" HTTPS://Index.Example.:443/ ", "https://index.example"),
        ("index.example/Nanda/", "https://index.example/Nanda"),
        ("https://bücher.example/.well-known/agent-marketplace", "https://xn--bcher-kva.example"),
        ("https://index.example/a/.well-known/ai-market.json", "https://index.example/a"),
        ("localhost:8420", "http://localhost:8420"),
        ("[::1]:8420/", "http://[::1]:8420"),
    ],
)
def test_index_url_is_normalized(input_url, url):
    assert normalize_index_url(input_url) == url


def test_parse_time_accepts_only_rfc_3339():
    assert parse_time("1970-01-01t01:00:01.5+01:00") == 1.5
    for invalid_time in ("2027-01-02", "2027-01-02T10:00:00", "20270102T100000Z", "2027-02-30T10:00:00Z"):
        with pytest.raises(MalformedRequest):
            parse_time(invalid_time)


@given(st.binary(min_size=32, max_size=32))
def test_did_key_round_trips(raw):
    assert PublicKey.parse(PublicKey(raw).did).raw == raw


@pytest.mark.parametrize("suffix", ["z" * 47, "1" * 47, "1" + KEY.public.did[9:-1], "6Mk" + "é" * 44])
def test_invalid_did_key_of_correct_length_is_rejected(suffix):
    with pytest.raises(MalformedRequest, match="not an Ed25519 did:key"):
        PublicKey.parse("did:key:z" + suffix)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("text", ["+/" * 21 + "8=", "+/" * 21 + "8", "-_" * 21 + "8=", "-_" * 21 + "8"])
def test_public_key_parses_from_both_alphabets_without_warning(text):
    assert PublicKey.parse(text).raw == b"\xfb\xff\xbf" * 10 + b"\xfb\xff"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("text", ["+/8", "-_8=", "-_9", "-_ 8", "-_8\n", "A", "é", "\ud800"])
def test_non_canonical_base64url_is_rejected_without_warning(text):
    with pytest.raises(ValueError):
        decode_base64url(text)
