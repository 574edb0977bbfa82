"""The real resolver against the real index, with a stepped clock, a faulty proxy or a long feed."""

import json

import pytest

from firsthop import Policy, Revoked, Stale, Unavailable
from firsthop.client.resolver import clocks
from tests.support.registry_simulator import CARD, MCP
from tests.support.simulated_deployment import AGENT_NAME, MCP_URL, OTHER_CARD_URL
from tests.support.workload import send_request


@pytest.fixture
def deployment(create_deployment):
    with create_deployment(AGENT_NAME) as instance:
        instance.publish_proof({"owner"})
        yield instance


@pytest.fixture
def binding(deployment):
    return deployment.get_publisher("owner").publish(AGENT_NAME, OTHER_CARD_URL, CARD)


def create_resolver(deployment):
    return deployment.create_resolver("client", policy=Policy(paths="registry-only"))


def test_backward_clock_step_does_not_extend_the_cache(deployment, binding):
    resolver = create_resolver(deployment)
    resolver.resolve(AGENT_NAME)
    deployment.get_publisher("owner").revoke(AGENT_NAME)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(clocks, "get_system_uptime", lambda: 2)
        deployment.clock.advance(2 - 5)
        with pytest.raises(Revoked):
            resolver.resolve(AGENT_NAME)


def test_replayed_response_is_rejected_after_a_status_outage(deployment, binding):
    overrides = deployment.server.response_overrides
    old_response = send_request(deployment.server.url + "/resolve", {"identity": AGENT_NAME})
    sibling = deployment.get_publisher("owner").publish(AGENT_NAME, MCP_URL, MCP)
    create_resolver(deployment).resolve(AGENT_NAME)
    overrides["/resolve"] = 200, json.dumps(old_response.json).encode()
    overrides[f"/revocations/{sibling.id}"] = 503, b"{}"
    with pytest.raises(Unavailable):
        create_resolver(deployment).resolve(AGENT_NAME)
    del overrides[f"/revocations/{sibling.id}"]
    with pytest.raises(Stale, match="rollback"):
        create_resolver(deployment).resolve(AGENT_NAME)


def test_revision_of_an_unsigned_error_is_not_stored(deployment, binding):
    target = {"id": binding.id, "status": "revoked", "targetType": CARD, "targetUrl": OTHER_CARD_URL}
    error = Revoked("forged", subjectType="agent-name", targets=[target | {"revision": 2**52}])
    deployment.server.response_overrides["/resolve"] = 410, json.dumps(error.document()).encode()
    with pytest.raises(Revoked):
        create_resolver(deployment).resolve(AGENT_NAME)
    deployment.server.response_overrides.clear()
    assert create_resolver(deployment).resolve(AGENT_NAME).signed


def test_cache_renews_after_a_feed_over_the_response_limit(deployment, binding):
    resolver = create_resolver(deployment)
    resolver.resolve(AGENT_NAME)
    deployment.import_bindings(
        (f"a{number}@sun.example", "agent-name", MCP, MCP_URL) for number in range(4900)
    )
    for _ in range(2):
        deployment.clock.advance(2)
        resolution = resolver.resolve(AGENT_NAME)
    assert resolution.cached
