"""A real HTTP proxy, Tinyproxy, on a free loopback port."""

import re
import socket
import subprocess
from contextlib import suppress

from firsthop.demo.index_process import reserve_port
from tests.support.system import require_program, wait_until


class Tinyproxy:
    """Requires a login, and tunnels to loopback only. `url` is the value for --proxy."""

    user, password = "agent", "s3cret.value"

    def __init__(self, directory):
        self.directory, self.port = directory, reserve_port()
        self.url = f"http://{self.user}:{self.password}@127.0.0.1:{self.port}"
        self._log = directory / "tinyproxy.log"

    def __enter__(self):
        config, allowlist = self.directory / "tinyproxy.conf", self.directory / "allowlist"
        allowlist.write_text("^127\\.0\\.0\\.[12]$\n^localhost$\n")
        config.write_text(
            f"Port {self.port}\nListen 127.0.0.1\nBasicAuth {self.user} {self.password}\nLogLevel Connect\n"
            f'LogFile "{self._log}"\nFilter "{allowlist}"\nFilterDefaultDeny Yes\n'
        )
        self.process = subprocess.Popen([require_program("tinyproxy"), "-d", "-c", config])
        try:
            wait_until(self._is_listening)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def list_tunnels(self):
        """Return the HOST:PORT of every CONNECT request so far."""
        return re.findall(r"CONNECT (\S+) HTTP", self._log.read_text())

    def _is_listening(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True
        return False
