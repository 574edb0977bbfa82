import pytest

from tests.support.publishing import RegistryHarness


@pytest.fixture
def create_registry(open_index, sandbox, clock):
    harnesses = []

    def create_harness(**settings):
        mail = {"smtp": sandbox.smtp, "mail_from": sandbox.mail_from}
        harnesses.append(
            RegistryHarness(open_index(**{"network": sandbox.network} | mail | settings), sandbox, clock)
        )
        return harnesses[-1]

    yield create_harness
    for registry in harnesses:
        registry.close()


@pytest.fixture
def registry(create_registry):
    return create_registry()


@pytest.fixture
def domain_owner(registry):
    """A publisher listed in the TXT proof of bakery.example."""
    return registry.create_domain_owner("bakery.example")
