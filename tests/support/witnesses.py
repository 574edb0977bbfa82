"""aics-witness on loopback, and an independent cosigner for tests that need no server."""

import base64
import hashlib
import re
import subprocess
from contextlib import suppress

import httpx
from cryptography.hazmat.primitives.asymmetric import ed25519, mldsa

from firsthop.demo.index_process import reserve_port
from tests.support.system import require_peer, wait_until


class WitnessProcess:
    def __init__(self, directory, name):
        directory.mkdir()
        self._program, self._directory = require_peer("aics-witness") / "aics-witness", directory
        address = f"127.0.0.1:{reserve_port()}"
        self.url, self._process = f"http://{address}", None
        output = self._run_command("init", "--name", name, "--listen", address)
        self.verifier_key = re.search(rf"{re.escape(name)}\+\S+", output)[0]
        self.setting = f"{self.url}={self.verifier_key}"

    def add_log(self, verifier_key):
        self._run_command("add-log", "--origin", verifier_key.partition("+")[0], "--vkey", verifier_key)

    def start(self):
        self._process = subprocess.Popen([self._program, "serve"], cwd=self._directory)
        wait_until(self._is_listening)

    def stop(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def _is_listening(self):
        with suppress(httpx.TransportError):
            return httpx.get(self.url).status_code

    def _run_command(self, *arguments):
        return subprocess.check_output([self._program, *arguments], cwd=self._directory, text=True)


class Cosigner:
    def __init__(self, name, algorithm="ed25519"):
        self.name, self._is_ed25519 = name, algorithm == "ed25519"
        self._key = (ed25519.Ed25519PrivateKey if self._is_ed25519 else mldsa.MLDSA44PrivateKey).generate()
        typed_key = (b"\x04" if self._is_ed25519 else b"\x06") + self._key.public_key().public_bytes_raw()
        self._key_id = hashlib.sha256(f"{name}\n".encode() + typed_key).digest()[:4]
        self.verifier_key = f"{name}+{self._key_id.hex()}+{base64.b64encode(typed_key).decode()}"

    def create_line(self, note, timestamp):
        text = note.partition("\n\n")[0] + "\n"
        origin, size, root = text.splitlines()
        message = f"cosignature/v1\ntime {timestamp}\n{text}".encode()
        if not self._is_ed25519:
            message = b"subtree/v1\n\0" + bytes([len(self.name)]) + self.name.encode() + timestamp.to_bytes(8)
            message += bytes([len(origin)]) + origin.encode() + bytes(8) + int(size).to_bytes(8)
            message += base64.b64decode(root)
        signature = self._key_id + timestamp.to_bytes(8) + self._key.sign(message)
        return f"— {self.name} {base64.b64encode(signature).decode()}\n"
