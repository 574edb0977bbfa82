"""docs/vectors.json agrees with the code, and with the algorithms that docs/wire-formats.md specifies."""

import base64
import hashlib
import json

import msgspec
import pytest
import rfc8785
from nacl.signing import VerifyKey

from firsthop.core.keys import PrivateKey, PublicKey, decode_base64url, encode_base64url
from firsthop.core.listings import sign_listing_statement
from firsthop.core.receipts import Receipt
from firsthop.core.statements import sign_statement, verify_statement
from firsthop.core.targets import (
    BindingStatus,
    Feed,
    encode_envelope,
    sign_target_entry,
    verify_notice,
    verify_target,
)
from tests.support.system import ROOT

VECTORS = json.loads((ROOT / "docs" / "vectors.json").read_text())
INDEX_KEY = PublicKey.parse(VECTORS["indexKey"])
TARGET = VECTORS["answer"]["entries"][0]["data"]


def test_signing_reproduces_vectors():
    key = PrivateKey.from_jwk(json.dumps(VECTORS["publisherKey"]))
    assert sign_statement(key, verify_statement(VECTORS["statement"]).statement) == VECTORS["statement"]
    assert sign_listing_statement(key, VECTORS["statement"], True) == VECTORS["listingStatement"]
    unsigned = msgspec.structs.replace(verify_target(TARGET, INDEX_KEY), signatures=())
    _, entry = sign_target_entry(unsigned, [PrivateKey(b"\x02" * 32)], "index.example")
    assert json.loads(encode_envelope([entry])) == VECTORS["answer"]


def test_feed_status_and_receipt_vectors_are_accepted():
    assert verify_notice(json.dumps(VECTORS["feed"]).encode(), Feed, INDEX_KEY).changes[0].id == TARGET["id"]
    assert verify_notice(json.dumps(VECTORS["status"]).encode(), BindingStatus, INDEX_KEY).status == "revoked"
    assert Receipt(**VECTORS["receipt"]).leaf.decode() == VECTORS["logEntry"]


@pytest.mark.parametrize(
    ("kind", "signed_document"),
    [("target", TARGET), ("feed", VECTORS["feed"]), ("status", VECTORS["status"])],
)
def test_documented_algorithm_verifies_signatures(kind, signed_document):
    header, _, signature = signed_document["signatures"][0].split(".")
    payload = rfc8785.dumps({name: value for name, value in signed_document.items() if name != "signatures"})
    VerifyKey(base64.b64decode(VECTORS["indexKey"])).verify(
        f"{header}.{encode_base64url(payload)}".encode(), decode_base64url(signature)
    )
    assert json.loads(decode_base64url(header))["typ"] == f"firsthop-{kind}+jws"


def test_documented_algorithm_computes_listing_payload():
    digest = hashlib.sha256(VECTORS["statement"].encode()).hexdigest()
    payload = json.loads(decode_base64url(VECTORS["listingStatement"].split(".")[1]))
    assert payload == {"action": "list", "statementDigest": f"sha256:{digest}"}


def test_documented_algorithm_computes_log_entry():
    receipt = VECTORS["receipt"]
    assert (
        encode_base64url(hashlib.sha256(f"{receipt['salt']}.{receipt['record']}".encode()).digest())
        == VECTORS["logEntry"]
    )
