"""Installs both distributions with pip, outside the checkout. Run with -m install."""

import json
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from firsthop.cli.main import COMMANDS
from firsthop.demo.sample_data import CARD_TYPE, create_agent_card
from firsthop.version import __version__
from tests.support.releases import extract_release
from tests.support.system import ROOT

pytestmark = [pytest.mark.install, pytest.mark.timeout(900)]

PROJECT_PATHS = {"firsthop": ".", "firsthop-client": "packages/client"}
MAX_CLIENT_PACKAGES, MAX_CLIENT_BYTES = 25, 60_000_000


def run_checked(*command, expect=0, **options):
    """Run `command` without this checkout on its module path, and return its stdout and stderr."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, **options)
    assert result.returncode == expect, result.stdout + result.stderr
    return result


class VirtualEnvironment:
    """A new virtual environment in `directory`, managed by the pip of the test environment."""

    def __init__(self, directory):
        self.directory = directory
        venv.create(directory, symlinks=True)

    def run_pip(self, *arguments):
        return run_checked(sys.executable, "-m", "pip", "--python", self.directory, *arguments).stdout

    def install_packages(self, *arguments):
        """Install from wheels only, as on a machine with no compiler."""
        self.run_pip("install", "--only-binary=:all:", "--constraint", ROOT / "constraints.txt", *arguments)

    def list_packages(self):
        return {item["name"]: item["version"] for item in json.loads(self.run_pip("list", "--format=json"))}

    def run_program(self, name, *arguments, expect=0):
        return run_checked(self.directory / "bin" / name, *arguments, expect=expect, cwd=self.directory)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository with a copy of the working tree, so that uncommitted changes are tested too."""
    directory = tmp_path_factory.mktemp("repository")
    file_list = run_checked("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in file_list.stdout.split("\0"):
        if (ROOT / name).is_file():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, directory / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "."], [*identity, "commit", "--message=Snapshot"]):
        run_checked("git", *arguments, cwd=directory)
    return directory


@pytest.fixture(scope="module")
def wheels(repository, tmp_path_factory):
    """The wheel of each distribution, built from its sdist."""
    wheel_files = {}
    for name, path in PROJECT_PATHS.items():
        output_directory = tmp_path_factory.mktemp(name)
        run_checked(
            sys.executable, "-m", "build", "--no-isolation", "-o", output_directory, repository / path
        )
        [wheel_files[name]] = output_directory.glob("*.whl")
    return wheel_files


@pytest.fixture(scope="module")
def environments(wheels, tmp_path_factory):
    """For each distribution, an environment into which only its wheel was installed."""
    environment_by_name = {name: VirtualEnvironment(tmp_path_factory.mktemp("venv")) for name in wheels}
    for name, environment in environment_by_name.items():
        environment.install_packages(wheels[name])
    return environment_by_name


@pytest.fixture(scope="module")
def assert_resolves(serve_module, sandbox_module):
    """A function that checks that an environment publishes a name to a running index and resolves it."""
    index = serve_module(*sandbox_module.server_arguments)
    card_url, endpoint_url = "https://cards.example/orders.json", "https://agents.example/orders"
    sandbox_module.site.put(card_url, create_agent_card("Orders", endpoint_url, "Takes orders."))
    options = ["--index", index.url, *sandbox_module.client_arguments]

    def check_environment(environment):
        assert __version__ in environment.run_program("firsthop", "--version").stdout
        key_file = environment.directory / "publisher.key"
        key_file.unlink(missing_ok=True)
        did = environment.run_program("firsthop", "key", "new", key_file).stdout.strip()
        target = ["--target", card_url, "--target-type", CARD_TYPE]
        environment.run_program("firsthop", "publish", did, *target, "--key", key_file, *options)
        resolution = environment.run_program("firsthop", "resolve", did, "--json", *options).stdout
        assert json.loads(resolution)["endpoint"]["url"] == endpoint_url

    return check_environment


def test_client_is_small(environments):
    environment = environments["firsthop-client"]
    assert len(environment.list_packages()) + 1 <= MAX_CLIENT_PACKAGES  # A user's environment also has pip.
    files = filter(Path.is_file, (environment.directory / "lib").rglob("*"))
    assert sum(path.stat().st_size for path in files) <= MAX_CLIENT_BYTES


def test_client_has_the_whole_python_api(environments):
    code = "from firsthop import *; import firsthop.client.conformance, firsthop.descriptors.read"
    environments["firsthop-client"].run_program("python", "-c", code)


def test_each_command_of_the_client_loads_or_names_the_distribution_to_install(environments):
    environment = environments["firsthop-client"]
    for command, (module_name, _) in COMMANDS.items():
        if module_name.startswith(("client.", "publisher.")):
            environment.run_program("firsthop", command, "--help")
        else:
            assert "pip install ." in environment.run_program("firsthop", command, expect=1).stderr


@pytest.mark.parametrize("name", PROJECT_PATHS)
def test_wheel_resolves_a_name(name, environments, assert_resolves):
    assert environments[name].list_packages().keys() & PROJECT_PATHS.keys() == {name}
    assert_resolves(environments[name])


def test_full_wheel_runs_the_demo(environments):
    assert "revoked:" in environments["firsthop"].run_program("firsthop", "demo").stdout


@pytest.mark.parametrize("name", PROJECT_PATHS)
def test_git_url_resolves_a_name(name, repository, environments, assert_resolves):
    environment = environments[name]
    environment.run_pip("uninstall", "--yes", name)
    environment.install_packages(f"git+{repository.as_uri()}#subdirectory={PROJECT_PATHS[name]}")
    assert_resolves(environment)


@pytest.mark.parametrize(
    ("removed", "kept"), [("firsthop", "firsthop-client"), ("firsthop-client", "firsthop")]
)
def test_documented_command_repairs_the_removal_of_one_of_both(
    removed, kept, wheels, environments, assert_resolves
):
    environment = environments[kept]
    environment.install_packages("--no-deps", wheels[removed])
    assert_resolves(environment)
    assert "--force-reinstall --no-deps" in environment.run_program("firsthop", "--version").stderr
    environment.run_pip("uninstall", "--yes", removed)
    environment.install_packages("--force-reinstall", "--no-deps", wheels[kept])
    assert_resolves(environment)
    assert environment.run_program("firsthop", "--version").stderr == ""


def test_pip_upgrades_release_0_1_0(repository, environments, assert_resolves, tmp_path):
    environment = environments["firsthop"]
    # Without its dependencies: 0.1.0 requires wordllama 0.4, which has no wheel for this Python.
    environment.install_packages("--no-deps", extract_release(tmp_path))
    assert environment.list_packages()["firsthop"] == "0.1.0"
    environment.install_packages("--upgrade", repository)
    assert environment.list_packages()["firsthop"] == __version__
    assert_resolves(environment)


def test_run_script_replaces_an_environment_of_another_python(repository):
    python_link = repository / ".venv" / "bin" / "python"
    python_link.parent.mkdir(parents=True)
    python_link.symlink_to("/removed/python3.11")
    result = run_checked(sys.executable, repository / "run", "firsthop", "--version")
    assert "Rebuilding" in result.stderr
    assert __version__ in result.stdout
    assert run_checked(sys.executable, repository / "run", "firsthop", "--version").stderr == ""
