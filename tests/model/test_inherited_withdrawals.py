"""A withdrawn URL stays withdrawn on the direct path when its binding is superseded or its owner changes."""

from datetime import UTC, datetime, timedelta

import pytest

from firsthop import NotFound, Revoked, Suspended
from firsthop.core.subjects import parse_subject
from tests.support.registry_simulator import CARD, MCP
from tests.support.simulated_deployment import DIRECT_URL, DOMAIN, MCP_URL, OTHER_CARD_URL


@pytest.fixture
def deployment(create_deployment):
    with create_deployment(DOMAIN) as instance:
        instance.publish_proof({"owner"})
        instance.get_publisher("owner").publish(DOMAIN, DIRECT_URL, CARD)
        yield instance


def resolve_url(deployment):
    deployment.clock.advance(2)
    return deployment.create_resolver("client").resolve(DOMAIN).target.target_url


def run_operator_action(deployment, action, *arguments):
    method = getattr(deployment.server.services.operator, action)
    deployment.server.run_coroutine(method(parse_subject(DOMAIN), *arguments))


def delegate_as_new_owner(deployment):
    deployment.publish_proof({"new owner"})
    expires_at = datetime.now(UTC) + timedelta(days=1)
    deployment.get_publisher("new owner").delegate(
        DOMAIN, deployment.get_publisher("delegate").did, expires_at
    )


@pytest.mark.parametrize("is_erased", [False, True])
def test_revoking_the_replacement_of_a_suspended_url_does_not_lift_it(deployment, is_erased):
    owner = deployment.get_publisher("owner")
    owner.suspend(DOMAIN)
    owner.publish(DOMAIN, OTHER_CARD_URL, CARD)
    owner.revoke(DOMAIN)
    if is_erased:
        owner.erase(DOMAIN)
    with pytest.raises(Suspended):
        resolve_url(deployment)
    owner.publish(DOMAIN, DIRECT_URL, CARD)
    assert resolve_url(deployment) == DIRECT_URL


def test_removing_a_co_owner_does_not_lift_its_suspension(deployment):
    deployment.publish_proof({"owner", "co-owner"})
    co_owner = deployment.get_publisher("co-owner")
    co_owner.publish(DOMAIN, MCP_URL, MCP)
    deployment.get_publisher("owner").suspend(DOMAIN, target_type=CARD)
    deployment.publish_proof({"co-owner"})
    co_owner.publish(DOMAIN, MCP_URL, MCP)
    with pytest.raises(Suspended):
        resolve_url(deployment)


@pytest.mark.parametrize("is_erased", [False, True])
def test_operator_suspension_outlasts_a_change_of_owner(deployment, is_erased):
    run_operator_action(deployment, "suspend_subject", "abuse")
    if is_erased:
        run_operator_action(deployment, "erase_subject")
    delegate_as_new_owner(deployment)
    with pytest.raises(Suspended):
        resolve_url(deployment)
    run_operator_action(deployment, "reinstate_subject")
    assert resolve_url(deployment) == DIRECT_URL


def test_new_owners_delegation_supersedes_the_previous_owners_bindings(deployment):
    """Otherwise a revocation of such a binding is acknowledged, and has no effect on the direct path."""
    delegate_as_new_owner(deployment)
    new_owner = deployment.get_publisher("new owner")
    with pytest.raises(NotFound):
        new_owner.revoke(DOMAIN)
    new_owner.publish(DOMAIN, DIRECT_URL, CARD)
    new_owner.revoke(DOMAIN)
    with pytest.raises(Revoked):
        resolve_url(deployment)
