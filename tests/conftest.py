"""Shared fixtures: an in-process index, a server process, and the command line."""

import asyncio
import json
import os
from contextlib import ExitStack
from dataclasses import dataclass

import pytest
from hypothesis import HealthCheck
from hypothesis import settings as hypothesis_settings

from firsthop.cli.main import run_command
from firsthop.demo.index_process import IndexProcess
from firsthop.demo.sandbox import Sandbox
from firsthop.index.context import Index
from firsthop.index.services import Services
from firsthop.index.settings import Settings
from tests.support.postgres import PostgresCluster
from tests.support.system import FakeClock

hypothesis_settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
hypothesis_settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--database", choices=["sqlite", "postgresql"], default="sqlite")


def pytest_itemcollected(item):
    """Mark the tests that depend on --database, so that the pass on the second engine can select them."""
    if "new_data" in item.fixturenames:
        item.add_marker("database")


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """An empty client home directory. Also removes the developer's FIRSTHOP_* variables."""
    for name in [name for name in os.environ if name.startswith("FIRSTHOP_") and "_TESTS_" not in name]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("FIRSTHOP_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session", autouse=True)
def unchanged_process_priority():
    """Stops `bindings import` from permanently lowering the priority of the pytest process."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "setpriority", lambda *_: None)
        yield


@pytest.fixture(scope="session")
def cluster():
    with PostgresCluster() as instance:
        yield instance


@pytest.fixture(scope="session")
def new_data(request, tmp_path_factory):
    """A factory for data directories, each configured with a new database of the engine under test."""

    def create_data_directory():
        data = tmp_path_factory.mktemp("index") / "data"
        data.mkdir()
        if request.config.getoption("--database") == "postgresql":
            url = request.getfixturevalue("cluster").create_database()
            (data / "firsthop.toml").write_text(f'database = "{url}"\n')
        return data

    return create_data_directory


def get_database_url(data):
    config = data / "firsthop.toml"
    return config.read_text().split('"')[1] if config.exists() else None


@pytest.fixture
def clock():
    return FakeClock()


@pytest.fixture
def open_index(new_data, clock):
    """A factory for in-process indexes that use the fake clock. Keyword arguments are Settings fields."""
    indexes = []

    def create_index(data=None, **fields):
        data = data or new_data()
        fields = {"database": get_database_url(data), "public_url": "https://index.example"} | fields
        indexes.append(Index(Settings(data=data, **fields), clock))
        return indexes[-1]

    yield create_index
    for index in indexes:
        index.db.close()


@pytest.fixture
async def index(open_index):
    index = open_index()
    yield index
    await index.db.aclose()


@pytest.fixture
async def services(index):
    services = Services(index)
    yield services
    await services.aclose()


def _yield_server_factory(new_data):
    with ExitStack() as stack:
        yield lambda *arguments, data=None, port=None: stack.enter_context(
            IndexProcess(data or new_data(), *arguments, port=port)
        )


@pytest.fixture
def serve(new_data):
    """A factory that starts `firsthop serve` with extra arguments, and stops it after the test."""
    yield from _yield_server_factory(new_data)


@pytest.fixture(scope="module")
def serve_module(new_data):
    """A module-scoped `serve`, because a server takes one or two seconds to start."""
    yield from _yield_server_factory(new_data)


@pytest.fixture
def sandbox(tmp_path):
    """HTTPS, DNS and SMTP servers on loopback, for any host name."""
    with Sandbox(tmp_path / "sandbox") as instance:
        yield instance


@pytest.fixture(scope="module")
def sandbox_module(tmp_path_factory):
    with Sandbox(tmp_path_factory.mktemp("sandbox")) as instance:
        yield instance


@dataclass
class CommandResult:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys):
    """A function that runs a command line in-process, and asserts that its exit status is `expect`."""

    def run_cli(*arguments, expect=0):
        assert asyncio._get_running_loop() is None, "the cli fixture requires a synchronous test"
        capsys.readouterr()
        result = CommandResult(run_command([str(argument) for argument in arguments]), *capsys.readouterr())
        assert expect in (None, result.status), result
        return result

    return run_cli
