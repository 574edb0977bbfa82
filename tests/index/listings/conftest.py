import pytest

from firsthop.core.limits import Limits
from tests.support.listings import ListingHarness


@pytest.fixture
def create_harness(open_index, sandbox, clock):
    harnesses = []

    def create(listing="open", network=None, limits=None, **settings):
        limits = Limits(**{"proof_lifetime": 100 * 86400} | (limits or {}))
        settings |= {"smtp": sandbox.smtp, "mail_from": sandbox.mail_from}
        index = open_index(network=network or sandbox.network, listing=listing, limits=limits, **settings)
        harnesses.append(ListingHarness(index, sandbox, clock))
        return harnesses[-1]

    yield create
    for harness in harnesses:
        harness.close()


@pytest.fixture
def harness(create_harness):
    """An index with `--listing open`."""
    return create_harness()


@pytest.fixture
def owner(harness):
    return harness.create_domain_owner("bakery.example")
