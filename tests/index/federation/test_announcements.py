"""Sending, verifying and receiving federation announcements."""

import json

import httpx
import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from firsthop.core import discovery
from firsthop.core.discovery import Announcement
from firsthop.core.errors import Problem, Unauthorized, Unavailable, Unverifiable
from firsthop.core.keys import PrivateKey
from firsthop.index.federation.announce import send_announcement
from tests.support.system import require_shared_file

DRAFT_ANNOUNCEMENT = {
    "index_url": "https://a.example",
    "discovery_url": "https://a.example/.well-known/agent-marketplace",
}


def verify_body(body):
    return discovery.verify_announcement(msgspec.json.decode(body, type=Announcement))


def test_the_published_vector_verifies():
    announced = verify_body(
        require_shared_file("data/aimarket/vectors/federation-announce-signed.json").read_bytes()
    )
    assert announced.url == "https://test-hub.example.com"
    assert announced.signer.base64 == "11qYAYKxCrfVS/7TyWQHOg7hcvPapiMlrwIaaPcHURo="


def test_tampered_vector_is_rejected():
    with pytest.raises(Unverifiable, match="does not verify"):
        verify_body(
            require_shared_file("data/aimarket/vectors/negative/announce-tampered-hub-url.json").read_bytes()
        )


@pytest.mark.parametrize(
    "omitted_members", [(), ("index_url", "discovery_url"), ("hub_url", "well_known_url")]
)
async def test_sent_announcement_verifies_in_both_namings(local_index, sandbox, omitted_members):
    response = require_shared_file("data/aimarket/hub-3.16.0/announce-reply.json").read_bytes()
    sandbox.site.put("https://hub.example" + discovery.ANNOUNCE_PATH, response)
    assert (
        await send_announcement(
            local_index.index, local_index.services.admission, "https://hub.example/", trusted=True
        )
    ).status == "pending"
    sent = json.loads(sandbox.site.requests[0].body)
    announced = verify_body(
        json.dumps({name: value for name, value in sent.items() if name not in omitted_members})
    )
    assert (announced.url, announced.signer) == (
        "https://index.example",
        local_index.index.identity.keys[0].public,
    )


@pytest.mark.parametrize(
    ("body", "status", "error_type"),
    [
        ({"detail": "closed"}, 403, Unauthorized),
        ("<html>", 200, Unavailable),
        ({"acknowledged": False}, 200, Unavailable),
    ],
)
async def test_unacknowledged_announcement_raises_error(local_index, sandbox, body, status, error_type):
    sandbox.site.put("https://hub.example" + discovery.ANNOUNCE_PATH, body, status)
    with pytest.raises(error_type, match=f"did not accept .* HTTP {status}"):
        await send_announcement(
            local_index.index, local_index.services.admission, "https://hub.example", trusted=True
        )


texts = st.text() | st.sampled_from(
    [*DRAFT_ANNOUNCEMENT.values(), "https://[", PrivateKey(bytes(32)).public.base64]
)
members = dict.fromkeys([*DRAFT_ANNOUNCEMENT, "hub_url", "well_known_url", "signer_public_key"], texts)


@given(st.fixed_dictionaries({}, optional=members | {"signature": st.fixed_dictionaries({"value": texts})}))
def test_arbitrary_announcement_is_unsigned_or_raises_problem(document):
    try:
        assert verify_body(json.dumps(document)).signer is None
    except Problem as problem:
        assert problem.status in (400, 409)


@pytest.fixture(scope="module")
def post_announcement(serve_module, sandbox_module):
    options = ["--open-admission", "--limit", "pending_peers=2", "--public-url", "https://index.example"]
    server = serve_module(*options, *sandbox_module.client_arguments)
    return lambda body: httpx.post(server.url + discovery.ANNOUNCE_PATH, json=body, trust_env=False)


def test_open_admission_adds_pending_peers_in_both_namings_up_to_limit(post_announcement):
    assert post_announcement(DRAFT_ANNOUNCEMENT).json() == {
        "acknowledged": True,
        "peer_added": True,
        "status": "pending",
    }
    assert post_announcement({"hub_url": "https://b.example", "unknown": 1}).json()["status"] == "pending"
    rate_limited = post_announcement({"hub_url": "https://c.example"})
    assert (rate_limited.status_code, rate_limited.headers["retry-after"]) == (429, "3600")
    assert post_announcement(DRAFT_ANNOUNCEMENT).json() == {
        "acknowledged": True,
        "peer_added": False,
        "status": "known",
    }


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "needs index_url"),
        ({"index_url": "https://a.example"}, "needs discovery_url"),
        (DRAFT_ANNOUNCEMENT | {"hub_url": "https://b.example"}, "differ"),
        (DRAFT_ANNOUNCEMENT | {"index_url": "https://victim.example"}, "is not at"),
        (DRAFT_ANNOUNCEMENT | {"signature": "bare"}, "signature"),
        ({"hub_url": "a.example"}, "absolute URL"),
        ({"hub_url": "https://a.example/\0"}, "not a URL"),
        ({"hub_url": "https://a.example/" + "é" * 900}, "characters long"),
        ({"hub_url": "https://INDEX.example/"}, "is never its own peer"),
    ],
)
def test_invalid_announcement_is_rejected_with_cause(post_announcement, body, cause):
    response = post_announcement(body)
    assert (response.status_code, cause in response.json()["detail"]) == (400, True), response.text


def test_closed_admission_requires_operator_token(serve, sandbox, cli):
    server = serve(*sandbox.client_arguments)
    token = cli("token", "new", "--data", server.data).out.strip()
    for headers, status, peer_count in (({}, 403, 0), ("Bearer wrong", 401, 0), (f"Bearer {token}", 200, 1)):
        headers = headers and {"Authorization": headers}
        response = httpx.post(
            server.url + discovery.ANNOUNCE_PATH, json=DRAFT_ANNOUNCEMENT, headers=headers, trust_env=False
        )
        assert response.status_code == status
        assert len(cli("peers", "list", "--data", server.data, "--json").json["peers"]) == peer_count
