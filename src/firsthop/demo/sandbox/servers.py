"""Runs the sandbox's servers in one thread, and provides the options that connect to them."""

import asyncio
import logging
import socket
import threading
from contextlib import suppress
from pathlib import Path
from typing import Self

from aiohttp import web
from aiosmtpd.smtp import SMTP

from firsthop.demo.sandbox.certificates import CertificateAuthority
from firsthop.demo.sandbox.mailbox import Mailbox
from firsthop.demo.sandbox.site import Site
from firsthop.demo.sandbox.zone import Zone
from firsthop.net.policy import NetworkPolicy

LOOPBACK = "127.0.0.1"


class Sandbox:
    """With the policy `network`, port 443 of every host connects to `site`, and DNS queries go to `zone`."""

    mail_from = "index@index.example"

    def __init__(self, directory: Path) -> None:
        self.authority, self.site, self.zone, self.mailbox = (
            CertificateAuthority(directory),
            Site(),
            Zone(),
            Mailbox(),
        )
        self._routes: dict[str, int] = {}

    def __enter__(self) -> Self:
        self._https, self._smtp = socket.create_server((LOOPBACK, 0)), socket.create_server((LOOPBACK, 0))
        self._dns_stream, self._dns_datagrams = _bind_both_protocols()
        self.https_port, self.smtp_port, self.dns_port = (
            int(bound.getsockname()[1]) for bound in (self._https, self._smtp, self._dns_stream)
        )
        self.smtp = f"smtp://{LOOPBACK}:{self.smtp_port}"
        self._loop, self._stopping = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run_loop, name="sandbox", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()

    def add_route(self, host: str, port: int) -> None:
        """Route https://`host` to the loopback `port` in all options that are read afterwards."""
        self._routes[host] = port

    @property
    def network(self) -> NetworkPolicy:
        """The network policy that connects a client to the sandbox."""
        routes = [*self._routes.items(), ("", self.https_port)]
        return NetworkPolicy(
            ca_file=self.authority.file,
            dns=f"{LOOPBACK}:{self.dns_port}",
            connect_to=tuple(f"{host}:443:{LOOPBACK}:{port}" for host, port in routes),
        )

    @property
    def client_arguments(self) -> list[str]:
        """The command-line options that are equivalent to `network`."""
        network = self.network
        routes = [argument for route in network.connect_to for argument in ("--connect-to", route)]
        return ["--ca-file", str(network.ca_file), "--dns", str(network.dns), *routes]

    @property
    def server_arguments(self) -> list[str]:
        """`client_arguments`, plus the `serve` options for the sandbox's SMTP server."""
        return [*self.client_arguments, "--smtp", self.smtp, "--mail-from", self.mail_from]

    def get_tls_arguments(self, name: str) -> list[str]:
        """Return the `serve` options for a certificate that is valid for `name` and 127.0.0.1."""
        certificate, key = self.authority.write_certificate(name)
        return ["--tls-cert", str(certificate), "--tls-key", str(key)]

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._run_servers())

    async def _run_servers(self) -> None:
        tls = self.authority.create_sni_context()
        http = web.Server(self.site.handle_request, access_log=None, handler_cancellation=True)
        logging.getLogger("mail.log").setLevel(logging.ERROR)

        def create_smtp_protocol() -> SMTP:
            return SMTP(self.mailbox, hostname="mail.example", tls_context=tls, require_starttls=True)

        datagrams, _ = await self._loop.create_datagram_endpoint(lambda: self.zone, sock=self._dns_datagrams)
        servers = [
            await self._loop.create_server(http, sock=self._https, ssl=tls, backlog=1024),
            await self._loop.create_server(create_smtp_protocol, sock=self._smtp),
            await asyncio.start_server(self.zone.handle_stream, sock=self._dns_stream),
        ]
        await self._stopping.wait()
        datagrams.close()
        for server in servers:
            server.close()
        for connection in http.connections:
            if connection.transport:
                connection.transport.abort()


def _bind_both_protocols() -> tuple[socket.socket, socket.socket]:
    """Bind TCP and UDP to the same port, as DNS requires. The kernel assigns the two independently."""
    while True:
        stream, datagrams = socket.create_server((LOOPBACK, 0)), socket.socket(type=socket.SOCK_DGRAM)
        with suppress(OSError):
            datagrams.bind(stream.getsockname())
            return stream, datagrams
        stream.close()
        datagrams.close()
