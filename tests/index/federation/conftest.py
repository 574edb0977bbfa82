import pytest

from tests.support.catalogue_simulator import CatalogueSimulator
from tests.support.federation import FederationHarness


@pytest.fixture
async def create_harness(open_index, sandbox):
    """Return a factory that opens an index with the given limits and settings."""
    harnesses = []

    def open_harness(limits=None, **settings):
        harnesses.append(FederationHarness(open_index, sandbox, limits, **settings))
        return harnesses[-1]

    yield open_harness
    for harness in harnesses:
        await harness.services.aclose()


@pytest.fixture
async def local_index(create_harness):
    return create_harness()


@pytest.fixture
def hub(sandbox):
    return CatalogueSimulator(sandbox)
