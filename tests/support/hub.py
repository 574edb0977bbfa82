"""Runs aimarket-hub on loopback, with all outbound requests disabled."""

import json
import os
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from firsthop.demo.index_process import reserve_port
from tests.support.system import require_peer, wait_until

_APP_SCRIPT = Path(__file__).with_name("hub_app.py")
_OFFLINE_ENVIRONMENT = {
    "AIMARKET_AUTO_CRAWL": "0",
    "AIMARKET_UPDATE_CHECK": "0",
    "AIMARKET_ORACLE_FAMILY_URL": "off",
    "AIMARKET_ANSWER_PROBE": "0",
    "AIMARKET_FEDERATION_ASSAY": "0",
    "AIMARKET_FEDERATION_AUTO_ADMIT": "0",
    "AIMARKET_SUPPLY_CHAIN_ADMISSION_MODE": "off",
    "AIFACTORY_CRYPTO_ENABLED": "0",
    "AIMARKET_SKIP_SEED": "1",
}


class Hub:
    """As a context manager, serves `entries` at `url`.

    `run_program` and `validate_documents` need no server.
    """

    def __init__(self, directory, entries=(), *, programs=None, launcher=(), **environment):
        self.programs = Path(programs or require_peer("aimarket"))
        self.directory, self.entries, self.port = Path(directory), list(entries), reserve_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.directory.mkdir(parents=True, exist_ok=True)
        (self.directory / "seeds.json").write_text('{"seeds": []}')
        self._launcher = launcher
        self._environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.directory),
            "AIMARKET_SEEDS_FILE": str(self.directory / "seeds.json"),
            "AIMARKET_HUB_URL": self.url,
            **_OFFLINE_ENVIRONMENT,
            **environment,
        }

    def __enter__(self):
        (self.directory / "entries.json").write_text(json.dumps(self.entries))
        command = [
            *self._launcher,
            self.programs / "python",
            "-P",
            _APP_SCRIPT,
            "serve",
            str(self.port),
            "entries.json",
        ]
        with (self.directory / "hub.log").open("ab") as log:
            self.process = subprocess.Popen(
                command,
                cwd=self.directory,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            wait_until(self._is_listening, 180)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def run_program(self, program, *arguments):
        """Run `aimarket`, `aimarket-agent` or `python`, and return the completed process."""
        command = [self.programs / program, *map(str, arguments)]
        return subprocess.run(
            command, cwd=self.directory, env=self._environment, capture_output=True, text=True, timeout=180
        )

    def validate_documents(self, discovery, catalogue):
        """Return the result of the hub's validators and signature check for the two documents."""
        (self.directory / "discovery.json").write_bytes(discovery)
        (self.directory / "catalogue.json").write_bytes(catalogue)
        process = self.run_program(
            "python", "-P", _APP_SCRIPT, "validate", "discovery.json", "catalogue.json"
        )
        assert process.returncode == 0, process.stderr
        return json.loads(process.stdout)

    def _is_listening(self):
        assert self.process.poll() is None, (self.directory / "hub.log").read_text()[-4000:]
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port), 1):
            return True
        return False
