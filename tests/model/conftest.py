import os

import pytest

from tests.support.embedded_server import EmbeddedServer
from tests.support.simulated_deployment import SimulatedDeployment


@pytest.fixture(scope="module")
def embedded_server():
    with EmbeddedServer() as server:
        yield server


@pytest.fixture
def create_deployment(embedded_server, sandbox_module, new_data, tmp_path_factory, monkeypatch):
    """A factory that takes the subject. Close each deployment before creating the next."""
    monkeypatch.setenv("SSL_CERT_FILE", os.devnull)  # Loading the system CAs would dominate the run time.
    return lambda subject: SimulatedDeployment(
        embedded_server, sandbox_module, new_data, tmp_path_factory.mktemp("homes"), subject
    )
