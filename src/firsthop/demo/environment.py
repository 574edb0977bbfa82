"""The demo's environment: three indexes over TLS, a web host, DNS and mail, all on loopback."""

import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import dataclass
from pathlib import Path

from firsthop.demo.index_process import IndexProcess
from firsthop.demo.sandbox import Sandbox

INDEXES = ("index", "harbour", "observatory")


@dataclass(frozen=True)
class DemoEnvironment:
    """The running servers, and the settings that commands need to reach them."""

    directory: Path
    sandbox: Sandbox
    urls: dict[str, str]
    """Index URLs by name. The name is also the index's data directory."""
    variables: dict[str, str]
    """The environment variables that configure a command for these servers."""

    def write_shell_file(self) -> Path:
        """Write a script that exports `variables`, and return its path."""
        file = self.directory / "demo.sh"
        exports = [f"export {name}={shlex.quote(value)}" for name, value in self.variables.items()]
        # The command may be in a virtual environment that the other terminal has not activated.
        exports.append(f'export PATH={shlex.quote(str(Path(sys.executable).parent))}:"$PATH"')
        file.write_text("\n".join([f"cd {shlex.quote(str(self.directory))}", *exports, ""]))
        return file


@contextmanager
def open_environment(directory: Path) -> Iterator[DemoEnvironment]:
    """Start the servers in `directory`, and set this process's environment to use them."""
    with ExitStack() as exit_stack:
        sandbox = exit_stack.enter_context(Sandbox(directory / "authority"))
        servers = {
            name: IndexProcess(
                directory / name,
                "--name",
                name,
                *sandbox.server_arguments,
                *sandbox.get_tls_arguments(f"{name}.example"),
            )
            for name in INDEXES
        }
        for server in servers.values():
            exit_stack.callback(server.kill)
            server.start(wait=False)
        for server in servers.values():
            server.wait_until_ready()
        network = sandbox.network
        variables = {
            "FIRSTHOP_HOME": str(directory / "home"),
            "FIRSTHOP_INDEX": servers["index"].url,
            "FIRSTHOP_DATA": "index",
            "FIRSTHOP_CA_FILE": str(network.ca_file),
            "FIRSTHOP_DNS": str(network.dns),
            "FIRSTHOP_CONNECT_TO": " ".join(network.connect_to),
        }
        exit_stack.enter_context(_override_environment(variables))
        exit_stack.enter_context(chdir(directory))
        yield DemoEnvironment(
            directory, sandbox, {name: server.url for name, server in servers.items()}, variables
        )


@contextmanager
def _override_environment(variables: dict[str, str]) -> Iterator[None]:
    """Replace all FIRSTHOP_* variables, since the user's may name a real index or database."""
    user_variables = {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("FIRSTHOP_")}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(user_variables)
