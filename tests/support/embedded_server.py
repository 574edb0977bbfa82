"""Serves an in-process index over HTTP, so that a test can set its clock and restart it in milliseconds."""

import asyncio
import socket
import threading

from granian.server.embed.asyncio import Server

from firsthop.demo.index_process import reserve_port
from firsthop.web.app import create_routes
from firsthop.web.rate_limit import create_client_identifier
from firsthop.web.router import Router
from firsthop.web.services import WebServices
from tests.support.system import wait_until


class EmbeddedServer:
    """Granian in a thread. Without an index it responds 502, like a reverse proxy. It runs no jobs."""

    def __init__(self):
        self.port = reserve_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.services = self._router = None
        self.response_overrides = {}
        """A status and JSON body by path, which replace the index's response, as a faulty proxy would."""
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=lambda: self._loop.run_until_complete(self._run_server()))

    def __enter__(self):
        self._thread.start()
        wait_until(self._is_listening)
        return self

    def __exit__(self, *_):
        self.stop_index()
        self._loop.call_soon_threadsafe(self._server.stop)
        self._thread.join()
        self._loop.close()

    async def __rsgi__(self, scope, protocol):
        if override := self.response_overrides.get(scope.path):
            protocol.write_bytes(override[0], [("content-type", "application/json")], override[1])
        elif self._router:
            await self._router.handle_request(scope, protocol)
        else:
            protocol.write(502, [])

    def run_coroutine(self, coroutine):
        """Run `coroutine` on the server's event loop, and return its result."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(60)

    def start_index(self, index):
        """Serve `index` with new services, as a new worker process does."""
        self.services = services = WebServices(index)
        self._router = Router(
            create_routes(services),
            "",
            index.limits,
            create_client_identifier(()),
            lambda *_: None,
            services.renderer.render_error,
        )

    def stop_index(self):
        """Close the index, if one is being served."""
        services, self.services, self._router = self.services, None, None
        if services:
            self.run_coroutine(services.aclose())

    async def _run_server(self):
        self._server = Server(self, port=self.port, log_enabled=False)
        await self._server.serve()

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
