from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from firsthop.core.errors import MalformedRequest
from firsthop.core.keys import PrivateKey
from firsthop.core.subjects import get_registered_domain, parse_subject

DID = PrivateKey(bytes(32)).public.did

SUBJECT_VARIANTS = [
    ("domain", "moon.example", [" Moon.EXAMPLE. ", "moon.example/", "URN:AI:Domain:MOON.example"]),
    ("domain", "xn--bcher-kva.example", ["Bücher.example", "bu\u0308cher.example.", "bücher\u3002example"]),
    ("domain", "xn--strae-oqa.example", ["straße.example"]),
    (
        "agent-name",
        "orders@moon.example",
        [
            "Orders@Moon.Example.",
            "urn:ai:domain:moon.example:agent:Orders",
            "urn:air:Moon.example:agent:orders",
        ],
    ),
    (
        "email",
        "j.o+tag@mail.example",
        ["MAILTO:J.O+Tag@Mail.example?subject=hi", "urn:ai:email:j.o%2Btag@mail.example"],
    ),
    ("email", "a%b?c@mail.example", ["mailto:a%25b%3fc@mail.example"]),
    ("email", "someone@iki.fi", ["mailto:someone@iki.fi"]),
    ("uri", "https://shop.example/A/~b%2F", ["HTTPS://Shop.Example:443/x/../A/./%7eb%2f"]),
    ("uri", "https://xn--bcher-kva.example/%C3%A9?q=%C3%A9", ["https://bücher.example/é?q=é"]),
    ("uri", "https://shop.example/", ["https://shop.example", "https://shop.example./.."]),
    ("urn", "urn:air:acme.example:Billing:v2", ["URN:AIR:Acme.Example:Billing:v2?+r?=q#f"]),
    ("urn", "urn:example:a%2Cb", ["urn:EXAMPLE:a%2cb"]),
    ("did", DID, [f" {DID}\n"]),
    ("did", "did:web:acme.example%3A8443:Users:a", ["did:web:ACME.example%3a8443:Users:a"]),
    ("platform", "github:owner/repo", ["GitHub:Owner/Repo/"]),
    ("workload", "spiffe://prod.example/Api", ["SPIFFE://Prod.Example/Api"]),
]


@pytest.mark.parametrize(("type", "name", "variants"), SUBJECT_VARIANTS)
def test_variants_parse_to_canonical_subject(type, name, variants):
    subject = parse_subject(name, type)
    assert (subject.type, subject.name) == (type, name)
    for variant in [*variants, str(subject)]:
        parsed_variant = parse_subject(variant)
        assert (parsed_variant.type, parsed_variant.name, parsed_variant.domain) == (
            type,
            name,
            subject.domain,
        )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "1 to 2048"),
        ("a" * 3000, "1 to 2048"),
        ("image generator", "catalogue search"),
        ("weather", "catalogue search"),
        ("co.uk", "public suffix"),
        ("github.io", "public suffix"),
        ("orders@co.uk", "public suffix"),
        ("192.0.2.1", "not an IP address"),
        ("-a.example", "not a domain name"),
        ("a..example", "not a domain name"),
        ("xn--a.example", "not a domain name"),
        ("a\0.example", "not a domain name"),
        ("a@b@c.example", "before the @"),
        ("\u212aate@c.example", "before the @"),
        ("https://user:secret@shop.example/", "user name or password"),
        ("https://shop.example/%zz", "not a URL"),
        ("https://[::1]/", "not a domain name"),
        ("urn:x", "RFC 8141"),
        ("urn:example:é", "percent-encode"),
        ("did:key:z6MkBad", "Ed25519"),
        ("did:web:acme.example#key-1", "no path, query or fragment"),
        ("did:web:acme.example:..:x", "dot or slash"),
        ("spiffe://prod.example/api/", "final slash"),
        ("spiffe://prod.example/../api", "dot segment"),
        ("shop.example:8080", "not an identity"),
    ],
)
def test_invalid_identity_error_names_cause(text, cause):
    with pytest.raises(MalformedRequest, match=cause):
        parse_subject(text)


def test_conflicting_subject_type_is_rejected():
    with pytest.raises(MalformedRequest, match="of type email, not agent-name"):
        parse_subject("mailto:a@b.example", "agent-name")


def test_only_untyped_address_is_bare():
    assert parse_subject("a@b.example").bare
    assert not parse_subject("a@b.example", "agent-name").bare
    assert not parse_subject("urn:air:b.example:agent:a").bare


@pytest.mark.parametrize(
    ("text", "anchor"),
    [
        ("a@sub.shop.example", "sub.shop.example"),
        ("https://shop.example/a", "shop.example"),
        ("urn:air:shop.example:billing", "shop.example"),
        ("mailto:a@shop.example", "mailto:a@shop.example"),
        ("did:web:shop.example", "did:web:shop.example"),
        ("spiffe://shop.example/a", "spiffe://shop.example/a"),
        ("urn:isbn:0451450523", "urn:isbn:0451450523"),
    ],
)
def test_anchor_is_domain_only_for_domain_scoped_types(text, anchor):
    assert str(parse_subject(text).anchor) == anchor


def test_registered_domain_uses_public_suffix_list():
    assert get_registered_domain("a.b.shop.co.uk") == "shop.co.uk"
    assert get_registered_domain("a.someone.github.io") == "someone.github.io"


SUBJECT_FRAGMENTS = st.sampled_from(
    ["urn:ai:", "urn:air:", "domain:", "email:", ":agent:", "did:web:", "https://", "mailto:", "spiffe://",
     "A.example", "ü", "@", "%2e", "%3A", "%41", "/", "..", ":", "?", "#", "a", "1", "."]
)  # fmt: skip


@given(st.lists(SUBJECT_FRAGMENTS | st.characters(), max_size=8).map("".join))
def test_parse_subject_is_idempotent(text):
    subject = None
    with suppress(MalformedRequest):
        subject = parse_subject(text)
    if subject:
        assert subject.name.isascii()
        assert parse_subject(subject.name, subject.type) == subject.with_type(subject.type)
