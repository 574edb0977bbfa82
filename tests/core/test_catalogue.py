"""Verification of encoded catalogues under the ed25519-pipe-2 profile."""

import base64
import json
import tracemalloc

import pytest
import rfc8785
from hypothesis import given
from hypothesis import strategies as st

from firsthop.core import strict_json
from firsthop.core.catalogue import verify_catalogue
from firsthop.core.catalogue_signature import (
    NumberFormatter,
    compute_json_digest,
    format_deployed_number,
    format_number_for_signing,
    sign_catalogue_header,
)
from firsthop.core.discovery import parse_discovery
from firsthop.core.errors import Unverifiable
from firsthop.core.keys import PrivateKey, PublicKey
from firsthop.core.limits import Limits
from tests.support.catalogue_simulator import (
    compute_sha256,
    create_entry,
    create_signature,
    create_signed_catalogue,
)
from tests.support.system import require_shared_file

KEY, OTHER_KEY = PrivateKey(b"k" * 32), PrivateKey(b"o" * 32)
VECTOR_KEY = PublicKey.parse("11qYAYKxCrfVS/7TyWQHOg7hcvPapiMlrwIaaPcHURo=")
GROUP_ORDER = 2**252 + 27742317777372353535851937790883648493

JSON_STRINGS = st.text(st.characters(codec="utf-8") | st.sampled_from(':"\\{}[],u003a'), max_size=8)
JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | JSON_STRINGS,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(JSON_STRINGS, inner, max_size=4),
    max_leaves=12,
)


def encode_document(document):
    return document if isinstance(document, bytes) else json.dumps(document).encode()


def verify_document(document, key=KEY.public, **options):
    return verify_catalogue(encode_document(document), key, **options)


def get_verification_error(document, key=KEY.public, **options):
    with pytest.raises(Unverifiable) as error_info:
        verify_document(document, key, **options)
    return error_info.value


def create_catalogue_with_number(written, hashed):
    """Return a catalogue that contains the token `written`, but whose digest covers the token `hashed`."""
    document = create_signed_catalogue(KEY, [create_entry(n="?")])
    text = json.dumps(document["capabilities"], sort_keys=True).replace('"?"', hashed)
    document["signature"] = create_signature(KEY, document, text)
    return encode_document(document).replace(b'"?"', written.encode())


def test_published_vector_verifies():
    catalogue = verify_document(
        require_shared_file("data/aimarket/vectors/manifest-signed.json").read_bytes(), VECTOR_KEY
    )
    assert [catalogue_entry["name"] for catalogue_entry in catalogue] == ["prod-001.translate.multi@v2"]
    discovery = parse_discovery(require_shared_file("data/aimarket/vectors/well-known.json").read_bytes())
    assert discovery.key == VECTOR_KEY


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("legacy-3field-canonical", "bad-signature"),
        ("signature-bare-string", "unsigned"),
        ("tampered-by-hub", "bad-signature"),
        ("tampered-price", "bad-signature"),
    ],
)
def test_published_negative_vector_is_rejected(name, reason):
    body = require_shared_file(f"data/aimarket/vectors/negative/manifest-{name}.json").read_bytes()
    assert get_verification_error(body, VECTOR_KEY).reason == reason


def test_published_small_order_signature_is_rejected():
    vector = json.loads(
        require_shared_file("data/aimarket/vectors/negative/receipt-small-order-key.json").read_bytes()
    )
    forged = create_signed_catalogue(KEY, [create_entry()]) | {"signature": vector["signature"]}
    assert (
        get_verification_error(forged, PublicKey.parse(vector["signature"]["public_key"])).reason
        == "small-order-key"
    )


@pytest.mark.parametrize("hub", ["hubA", "hubC-ed25519-only"])
def test_recorded_hub_catalogue_verifies(hub):
    directory = require_shared_file("data/aimarket/hub-3.16.0")
    body = (directory / f"{hub}-manifest.json").read_bytes()
    catalogue = verify_document(body, parse_discovery((directory / f"{hub}-ai-market.json").read_bytes()).key)
    assert catalogue.entries == json.loads(body)["tools"]


def test_recorded_digests_match_except_for_ambiguous_json():
    ambiguous = ("[1E400]", "[NaN]", "[-Infinity]", '[{"a":1,"a":2}]')
    for case in json.loads(require_shared_file("data/aimarket/hub-3.16.0/digest-cases.json").read_bytes()):
        if "error" in case or case["input"] in ambiguous:
            with pytest.raises(ValueError):
                compute_json_digest(case["input"].encode(), 64, NumberFormatter(format_deployed_number))
        else:
            assert (
                compute_json_digest(case["input"].encode(), 64, NumberFormatter(format_deployed_number))
                == case["sha256"]
            ), case


@given(st.lists(JSON_VALUES, max_size=4), st.sampled_from([None, 0, 2, "\t"]), st.booleans())
def test_catalogue_verifies_with_any_whitespace_and_escaping(values, indent, escaped):
    entries = [create_entry(value=value) for value in values]
    body = json.dumps(create_signed_catalogue(KEY, entries), indent=indent, ensure_ascii=escaped).encode()
    assert verify_document(body).entries == entries


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_ecmascript_number_format_verifies(number):
    text = rfc8785.dumps(number).decode()
    assert float(verify_document(create_catalogue_with_number(text, text)).entries[0]["n"]) == number


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_signing_format_preserves_value_and_matches_deployed_format(number):
    text = format_number_for_signing(number)
    assert float(text) == number
    assert json.dumps(json.loads(text)) == text
    assert isinstance(json.loads(text), int) == number.is_integer()


@pytest.mark.parametrize(
    ("written", "hashed"),
    [
        ("1.0", "1.0"),
        ("1.0", "1"),
        ("0.00001", "1e-05"),
        ("1e-05", "0.00001"),
        ("1e2", "100"),
        ("1e-7", "1e-7"),
    ],
)
def test_both_number_formats_verify(written, hashed):
    assert verify_document(create_catalogue_with_number(written, hashed)).entries[0]["n"] == float(written)


@pytest.mark.parametrize(
    ("written", "hashed"),
    [
        ("9007199254740993", "9007199254740992"),
        ("9007199254740993.0", "9007199254740993"),
        ("1.2345678901234567e19", "12345678901234567000"),
        ("[1.0, 2.0]", "[1.0, 2]"),
    ],
)
def test_changed_number_fails_in_both_formats(written, hashed):
    assert get_verification_error(create_catalogue_with_number(written, hashed)).reason == "bad-signature"


@pytest.mark.parametrize(
    "token", ["NaN", "Infinity", "-Infinity", "1E400", '"\\ud800"', '"\\udc00 "', "9" * 5000]
)
def test_ambiguous_json_value_is_rejected(token):
    assert get_verification_error(create_catalogue_with_number(token, token)).reason == "bad-catalogue"
    unsigned_member = encode_document(
        create_signed_catalogue(KEY, [create_entry()]) | {"extra": "?"}
    ).replace(b'"?"', token.encode())
    assert get_verification_error(unsigned_member).reason == "bad-catalogue"


@pytest.mark.parametrize(
    ("marker", "duplicate_member"),
    [
        (b'"protocol_version"', b'"protocol_version": "v2", '),
        (b'"protocol_version"', b'"capabilities": [], '),
        (b'"protocol_version"', b'"capabilit\\u0069es": [], '),
        (b'"name"', b'"name": "evil", '),
        (b'"name"', b'"n\\u0061me": "evil", '),
        (b'"type"', b'"type": "evil", '),
        (b'"algorithm"', b'"value": "", '),
        (b'"trust"', b'"trust": 1, '),
    ],
)
@pytest.mark.parametrize("colon", [b":", b"\\u003a", b"\\u003A"])
def test_duplicate_member_is_rejected_at_any_depth(marker, duplicate_member, colon):
    body = encode_document(
        create_signed_catalogue(KEY, [create_entry(note="a:b")], by_hub={"local": {"trust": 0}})
    )
    body = body.replace(b"a:b", b"a%bb" % colon)
    assert verify_document(body).entries[0]["note"] == "a:b"
    assert "twice" in get_verification_error(body.replace(marker, duplicate_member + marker)).detail


@given(
    st.lists(st.tuples(st.sampled_from(["a", "b", "c", ":", '"', "\\"]), JSON_VALUES), max_size=4),
    st.booleans(),
)
def test_duplicate_detection_has_no_false_results(pairs, escape_colons):
    def encode_value(value):
        text = json.dumps(value)
        return text.replace(":", "\\u003a") if escape_colons and isinstance(value, str) else text

    text = (
        "{" + " , ".join(f"{encode_value(name)} : {encode_value(value)}" for name, value in pairs) + "}"
    ).encode()
    for decode_members in (strict_json.split_members, lambda text: strict_json.decode_document(text, 64)[0]):
        if len(dict(pairs)) == len(pairs):
            assert list(decode_members(text)) == list(dict(pairs))
        else:
            with pytest.raises(ValueError, match="twice"):
                decode_members(text)


def test_depth_limit_is_exact_and_ignores_brackets_in_strings():
    def create_nested_catalogue(depth):
        return create_signed_catalogue(
            KEY, [create_entry(deep=json.loads('["]]",' * (depth - 4) + "{}" + "]" * (depth - 4)))]
        )

    assert len(verify_document(create_nested_catalogue(64))) == 1
    assert "nested" in get_verification_error(create_nested_catalogue(65)).detail
    assert (
        "nested"
        in get_verification_error(create_catalogue_with_number("[" * 200_000 + "]" * 200_000, "0")).detail
    )


def test_count_and_size_limits_are_enforced():
    document = create_signed_catalogue(KEY, [create_entry("a"), create_entry("b")])
    assert (
        "more than 1 entries" in get_verification_error(document, limits=Limits(catalogue_entries=1)).detail
    )
    assert "limit of 20 bytes" in get_verification_error(document, limits=Limits(entry_bytes=20)).detail
    assert "1000 members" in get_verification_error(document | dict.fromkeys(map(str, range(1000)))).detail
    assert "excluding its entries" in get_verification_error(document | {"padding": [[]] * 300_000}).detail


def test_many_invalid_elements_are_rejected_in_bounded_memory():
    body = encode_document(create_signed_catalogue(KEY, [create_entry()])).replace(
        b"}}]", b"}}" + b",0" * 2_000_000 + b"]"
    )
    tracemalloc.start()
    try:
        assert get_verification_error(body).reason == "bad-catalogue"
        assert tracemalloc.get_traced_memory()[1] < len(body)
    finally:
        tracemalloc.stop()


def test_signature_verifies_with_either_array_name():
    document = create_signed_catalogue(KEY, [create_entry()])
    entries = document.pop("capabilities")
    for arrays in (["tools"], ["capabilities"], ["tools", "capabilities"]):
        assert verify_document(document | dict.fromkeys(arrays, entries)).entries == entries


@pytest.mark.parametrize(("covered", "added"), [("tools", "capabilities"), ("capabilities", "tools")])
def test_differing_arrays_are_rejected(covered, added):
    assert (
        "differ"
        in get_verification_error(
            create_signed_catalogue(KEY, [create_entry()], covered) | {added: [create_entry("evil")]}
        ).detail
    )


@pytest.mark.parametrize(
    "members",
    [
        {"generated_at": "yesterday"},
        {"generated_at": "2027-01-02 10:00:00"},
        {"generated_at": "2027-01-02T10:00:00Z|protocol_version:v2"},
        {"protocol_version": "v2|tools_hash:0"},
        {"protocol_version": "v3"},
        {"by_hub": None},
        {"capabilities": {}},
        *({"capabilities_count": count} for count in (1.0, "1", None, True)),
    ],
)
def test_invalid_signed_member_is_rejected(members):
    assert get_verification_error(create_signed_catalogue(KEY, [create_entry()], **members)).reason in (
        "bad-catalogue",
        "unknown-version",
    )


@pytest.mark.parametrize("member", ["protocol_version", "generated_at", "capabilities"])
def test_missing_required_member_is_rejected(member):
    document = create_signed_catalogue(KEY, [])
    del document[member]
    document["signature"] = create_signature(KEY, document)
    assert member in get_verification_error(document).detail


@pytest.mark.parametrize(
    "invalid_entry",
    ["text", create_entry(name=1), create_entry(description=None), create_entry(input_schema=[]), {}],
)
def test_entry_without_required_members_is_rejected(invalid_entry):
    assert (
        "$[1]" in get_verification_error(create_signed_catalogue(KEY, [create_entry(), invalid_entry])).detail
    )


@pytest.mark.parametrize(
    "change",
    [
        {"capabilities_count": 2},
        {"generated_at": "2020-01-01T00:00:00Z"},
        {"protocol_version": "v1"},
        {"capabilities": [create_entry(price=0)]},
        {"by_hub": {"evil": {}}},
    ],
)
def test_signature_covers_all_five_members(change):
    assert (
        get_verification_error(create_signed_catalogue(KEY, [create_entry()]) | change).reason
        == "bad-signature"
    )


def test_absent_by_hub_is_digested_as_empty_object():
    assert verify_document(create_signed_catalogue(KEY, [create_entry()]) | {"by_hub": {}}).by_hub == {}


def test_signed_string_matches_draft():
    entries = [create_entry("übersetzen")]
    array = compute_sha256(json.dumps(entries, sort_keys=True, ensure_ascii=False))
    header = sign_catalogue_header([KEY], 1, "2027-01-02T10:00:00Z", array)
    assert header["signature"] == create_signature(KEY, header | {"tools": entries})


@pytest.mark.parametrize("signature", ["c2lnbmF0dXJl", None, [], 1])
def test_non_object_signature_is_reported_as_unsigned(signature):
    assert (
        get_verification_error(
            create_signed_catalogue(KEY, [create_entry()]) | {"signature": signature}
        ).reason
        == "unsigned"
    )


@pytest.mark.parametrize(
    "change", [{"algorithm": "none"}, {"value": None}, {"value": "é"}, {"value": "AAAA"}]
)
def test_malformed_signature_object_is_rejected(change):
    document = create_signed_catalogue(KEY, [create_entry()])
    document["signature"] |= change
    assert get_verification_error(document).reason in ("bad-signature", "unknown-profile")


def test_signature_object_allows_missing_key_and_unknown_members():
    document = create_signed_catalogue(KEY, [create_entry()])
    del document["signature"]["public_key"]
    document["signature"] |= {"pq_value": "AAAA", "successor_public_key": 7}
    assert verify_document(document).key == KEY.public


def test_embedded_public_key_is_not_trusted():
    assert (
        get_verification_error(create_signed_catalogue(OTHER_KEY, [create_entry()])).reason == "key-changed"
    )


def test_small_order_r_and_large_s_are_rejected():
    document = create_signed_catalogue(KEY, [create_entry()])
    valid_signature = base64.b64decode(document["signature"]["value"])
    large_scalar = (int.from_bytes(valid_signature[32:], "little") + GROUP_ORDER).to_bytes(32, "little")
    for reason, value in {
        "large-s": valid_signature[:32] + large_scalar,
        "small-order-r": b"\1" + bytes(31) + valid_signature[32:],
    }.items():
        document["signature"]["value"] = base64.b64encode(value).decode()
        assert get_verification_error(document).reason == reason


def test_unsigned_members_are_not_exposed():
    catalogue = verify_document(
        create_signed_catalogue(KEY, [create_entry()]) | {"base_url": "https://evil.example"}
    )
    assert "evil" not in repr(vars(catalogue))


def test_successor_requires_signatures_by_both_keys():
    def create_rotation_catalogue(*keys):
        return sign_catalogue_header(keys, 0, "2027-01-02T10:00:00Z", compute_sha256("[]")) | {"tools": []}

    assert verify_document(create_rotation_catalogue(KEY, OTHER_KEY)).successor == OTHER_KEY.public
    assert verify_document(create_rotation_catalogue(KEY, OTHER_KEY), OTHER_KEY.public).successor is None
    unendorsed_catalogue = create_rotation_catalogue(OTHER_KEY, OTHER_KEY)
    unendorsed_catalogue["signature"] |= create_rotation_catalogue(KEY)["signature"]
    assert verify_document(unendorsed_catalogue).successor is None
    unsigned_successor_catalogue = create_rotation_catalogue(KEY, OTHER_KEY)
    unsigned_successor_catalogue["signature"]["successor_value"] = unsigned_successor_catalogue["signature"][
        "value"
    ]
    assert verify_document(unsigned_successor_catalogue).successor is None
    assert get_verification_error(unsigned_successor_catalogue, OTHER_KEY.public).reason == "bad-signature"


def test_cached_summary_applies_only_to_identical_entries():
    first = create_signed_catalogue(KEY, [create_entry(price=1.0)])
    summary = verify_document(first).entries_summary
    resigned_catalogue = create_signed_catalogue(
        KEY, [create_entry(price=1.0)], generated_at="2027-01-03T00:00:00Z"
    )
    assert verify_document(resigned_catalogue, cached_summary=summary).entries_summary == summary
    assert (
        get_verification_error(
            first | {"capabilities": [create_entry(price=2.0)]}, cached_summary=summary
        ).reason
        == "bad-signature"
    )
    assert (
        get_verification_error(
            resigned_catalogue | {"signature": first["signature"]}, cached_summary=summary
        ).reason
        == "bad-signature"
    )


def test_many_entries_verify_across_batches():
    entries = [create_entry(f"tool {number}", price=number / 4) for number in range(3000)]
    assert verify_document(create_signed_catalogue(KEY, entries)).entries == entries


@given(st.data())
def test_corrupted_body_is_rejected_or_decodes_identically(data):
    entries = [create_entry(price=0.5, tags=["é", None])]
    body = encode_document(create_signed_catalogue(KEY, entries, generated_at="2027-01-02T10:00:00Z"))
    byte_offset = data.draw(st.integers(0, len(body)))
    corrupted_body = (
        body[:byte_offset]
        + data.draw(st.binary(max_size=2))
        + body[byte_offset + data.draw(st.integers(0, 2)) :]
    )
    try:
        catalogue = verify_document(corrupted_body)
    except Unverifiable:
        return
    assert (catalogue.entries, catalogue.generated_at) == (entries, "2027-01-02T10:00:00Z")
