"""A real authoritative DNS server, Knot, on a free loopback port."""

import base64
import os
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import dns.exception
import dns.message
import dns.query

from firsthop.demo.index_process import reserve_port
from tests.support.system import require_program, wait_until

CONFIG_TEMPLATE = """\
server:
  listen: 127.0.0.1@{port}
  rundir: {directory}
  udp-workers: 1
  tcp-workers: 1
  background-workers: 1
key:
  - id: {key_name}
    algorithm: hmac-sha256
    secret: {secret}
acl:
  - id: updates
    key: {key_name}
    action: [update, transfer]
database:
  storage: {directory}
template:
  - id: default
    storage: {directory}
    acl: updates
    dnssec-signing: {is_signed}
    journal-content: none
    zonefile-sync: -1
zone:
"""
ZONE_HEADER = "$TTL 1\n@ SOA ns.invalid. hostmaster.invalid. {serial} 3600 600 86400 1\n@ NS ns.invalid.\n"


class Knot:
    """Serves {origin: zone text}; the SOA and NS are added. A zone given as None answers SERVFAIL.

    `address` is the value for --dns. A name outside every zone is REFUSED, because Knot does not recurse.
    RFC 2136 updates and zone transfers are signed with the hmac-sha256 key `key_name` and `secret`.
    `is_signed` enables DNSSEC signing.
    """

    def __init__(self, zones, is_signed=False):
        self.is_signed = str(is_signed).lower()
        self.zones, self.port, self.serial = dict(zones), reserve_port(), 0
        self.address = f"127.0.0.1:{self.port}"
        self.key_name, self.secret = "updater", base64.b64encode(os.urandom(32)).decode()

    def __enter__(self):
        knotd = require_program("knotd")
        # A short path, because a Unix socket path is limited to about 100 bytes.
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="knot")
        self.directory = Path(self._temporary_directory.name)
        self.config = self.directory / "knot.conf"
        zone_lines = "".join(f"  - domain: {origin}\n" for origin in self.zones)
        self.config.write_text(CONFIG_TEMPLATE.format_map(vars(self)) + zone_lines)
        serials = {
            origin: self._write_zone(origin, text) for origin, text in self.zones.items() if text is not None
        }
        self.process = subprocess.Popen([knotd, "-c", self.config])
        try:
            for origin, serial in serials.items():
                self._wait_for_serial(origin, serial)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._temporary_directory.cleanup()

    def replace_zone(self, origin, text):
        """Replace the zone `origin` with `text`, and wait until the change is served."""
        serial = self._write_zone(origin, text)
        subprocess.run([require_program("knotc"), "-c", self.config, "zone-reload", origin], check=True)
        self._wait_for_serial(origin, serial)

    def _write_zone(self, origin, text):
        self.serial += 100  # signing increments the serial too
        (self.directory / f"{origin}.zone").write_text(ZONE_HEADER.format(serial=self.serial) + text + "\n")
        return self.serial

    def _wait_for_serial(self, origin, serial):
        def is_serial_served():
            with suppress(dns.exception.Timeout, OSError):
                response = dns.query.udp(dns.message.make_query(origin, "SOA"), "127.0.0.1", 0.2, self.port)
                return response.answer and response.answer[0][0].serial >= serial
            return False

        wait_until(is_serial_served)
