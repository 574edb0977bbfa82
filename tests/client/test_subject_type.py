"""How Publisher selects the type of a bare x@y, against the current and the 0.1.0 server."""

from datetime import UTC, datetime, timedelta

import pytest

from firsthop import NotFound, PrivateKey, Publisher, Unauthorized
from tests.support.publishing import CARD, URL, get_mailed_code, publish_domain_proof
from tests.support.releases import Release, extract_release


@pytest.fixture(scope="module")
def sandbox(sandbox_module):
    return sandbox_module


@pytest.fixture(scope="module", params=["current", "current-private", "released", "released-private"])
def server(request, sandbox, new_data, tmp_path_factory):
    release = Release()
    if request.param.startswith("released"):
        release = Release(extract_release(tmp_path_factory.mktemp("release")) / "src")
    token_arguments = ["--resolve-token", "resolve-token-for-tests"] if "private" in request.param else []
    with release.create_server(new_data(), *sandbox.server_arguments, *token_arguments) as process:
        process.is_private = bool(token_arguments)
        yield process


@pytest.fixture
def open_publisher(server):
    return lambda: Publisher(server.url, PrivateKey.generate())


def list_statuses(publisher):
    return [(report.subject_type, report.status) for report in publisher.status().bindings]


def test_address_at_a_proved_domain_is_an_agent_name(server, sandbox, open_publisher):
    with open_publisher() as publisher:
        publish_domain_proof(sandbox, "proved.example", server.url, publisher.did)
        for name in ("orders", "billing"):
            assert publisher.publish(f"{name}@proved.example", URL, CARD).subject_type == "agent-name"
        assert list_statuses(publisher) == [("agent-name", "active")] * 2
        assert len(publisher.history()) == 2


def test_address_at_a_domain_without_a_proof_is_an_email(sandbox, open_publisher):
    with open_publisher() as publisher:
        with pytest.raises(Unauthorized):
            publisher.publish("john@provider.example", URL, CARD)
        assert list_statuses(publisher) == [("email", "pending")]
        publisher.publish("john@provider.example", URL, CARD, credential=get_mailed_code(sandbox))
        assert list_statuses(publisher) == [("email", "active")]


def test_other_keys_proof_makes_an_agent_name_and_sends_no_mail(server, sandbox, open_publisher):
    publish_domain_proof(sandbox, "other.example", server.url, PrivateKey.generate().public.did)
    message_count = len(sandbox.mailbox.messages)
    with open_publisher() as publisher:
        with pytest.raises(Unauthorized):
            publisher.publish("orders@other.example", URL, CARD)
        assert list_statuses(publisher) == [("agent-name", "pending")]
    assert len(sandbox.mailbox.messages) == message_count


def test_selecting_the_type_keeps_other_bindings_and_delegations(server, sandbox, open_publisher):
    subject = "orders@hosted.example"
    with open_publisher() as owner, open_publisher() as host, open_publisher() as co_owner:
        publish_domain_proof(sandbox, "hosted.example", server.url, owner.did, co_owner.did)
        owner.delegate(subject, host.did, datetime.now(UTC) + timedelta(days=1))
        assert host.publish(subject, URL, CARD).subject_type == "agent-name"
        co_owner.publish(subject, URL, "application/json")
        assert list_statuses(host) == [("agent-name", "active")]
        assert [delegation.status for delegation in host.status().delegations] == ["active"]


def test_only_a_public_index_reveals_whether_a_binding_exists(server, sandbox, open_publisher):
    with open_publisher() as owner, open_publisher() as other_publisher:
        publish_domain_proof(sandbox, "secret.example", server.url, owner.did)
        owner.publish("orders@secret.example", URL, CARD)
        error_types = []
        for subject in ("orders@secret.example", "absent@secret.example"):
            with pytest.raises((NotFound, Unauthorized)) as raised:
                other_publisher.revoke(subject)
            error_types.append(raised.type)
        assert error_types == [Unauthorized, Unauthorized if server.is_private else NotFound]
        assert list_statuses(owner) == [("agent-name", "active")]
