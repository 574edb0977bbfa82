import pytest

from firsthop.demo.index_process import reserve_port
from tests.support.releases import Release, extract_release
from tests.upgrade.deployment import Deployment


@pytest.fixture(scope="module")
def old_release(tmp_path_factory):
    with Release(extract_release(tmp_path_factory.mktemp("release")) / "src") as release:
        yield release


@pytest.fixture(scope="module")
def new_release():
    with Release() as release:
        yield release


@pytest.fixture(scope="module")
def create_deployment(sandbox_module, new_data, tmp_path_factory):
    """A function from a Release to a Deployment with an empty database and no client homes."""
    return lambda release: Deployment(
        release, sandbox_module, new_data(), tmp_path_factory.mktemp("homes"), reserve_port()
    )
