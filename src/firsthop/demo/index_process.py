"""Runs `firsthop serve` on loopback as a child process."""

import os
import signal
import socket
import ssl
import subprocess
import sys
import time
import urllib.request
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from firsthop.client.search import Searcher
from firsthop.core.errors import Unavailable


def reserve_port() -> int:
    """Return a free port, left in TIME_WAIT so that the kernel does not assign it again meanwhile."""
    with socket.create_server(("127.0.0.1", 0)) as probe, socket.create_connection(probe.getsockname()):
        probe.accept()[0].close()
        return int(probe.getsockname()[1])


def wait_for_listing(searcher: Searcher, subject: str, timeout_seconds: float = 90) -> None:
    """Poll until `searcher` finds an entry of `subject`. Raises Unavailable after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not any(match.subject == subject for match in searcher.search(listed=True).matches):
        if time.monotonic() > deadline:
            raise Unavailable(f"the listing of {subject} was not searchable within {timeout_seconds:g} s")
        time.sleep(0.05)


class IndexProcess:
    """A server process that runs for the duration of a `with` block."""

    def __init__(
        self, data: Path, *arguments: object, port: int | None = None, launcher: Sequence[str] = ()
    ) -> None:
        """`arguments` are additional `serve` options, and `launcher` is a command prefix."""
        self.data, self.port = data, port or reserve_port()
        self.arguments = [str(argument) for argument in arguments]
        self.url = f"{'https' if '--tls-cert' in self.arguments else 'http'}://127.0.0.1:{self.port}"
        self.log = data.parent / f"{data.name}-{self.port}.log"
        self._launcher = launcher
        self.process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self, *, wait: bool = True) -> Self:
        """Start the server and, if `wait` is True, wait until it is ready."""
        command = [*self._launcher, sys.executable, "-m", "firsthop", "serve", "--data", str(self.data)]
        self.log.parent.mkdir(parents=True, exist_ok=True)
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [*command, "--port", str(self.port), *self.arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
                # The caller's own settings may name a real database or mail server.
                env={name: value for name, value in os.environ.items() if not name.startswith("FIRSTHOP_")},
            )
        return self.wait_until_ready() if wait else self

    def wait_until_ready(self, timeout_seconds: float = 90) -> Self:
        """Poll /health. Raises Unavailable with the log if the process exits or `timeout_seconds` pass."""
        # This only probes our own child process, so the certificate is not verified.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        )
        deadline = time.monotonic() + timeout_seconds
        while self.process and self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), opener.open(self.url + "/health", timeout=5):
                return self
            time.sleep(0.05)
        self.kill()
        raise Unavailable(f"the index did not start:\n{self.log.read_text()[-4000:]}")

    def stop(self) -> None:
        """Send SIGTERM, and SIGKILL after 15 seconds."""
        if self.process:
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(15)
        self.kill()

    def kill(self) -> None:
        """Send SIGKILL to the server and all its workers."""
        if self.process:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self.process = None
