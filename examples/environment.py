"""The loopback environment of the examples: an index, DNS, and HTTPS hosting for an agent."""

import socket
import ssl
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import uvicorn

from firsthop import PrivateKey, Publisher, Searcher
from firsthop.demo.index_process import IndexProcess, wait_for_listing
from firsthop.demo.sandbox import Sandbox
from firsthop.evidence.domain import format_txt_record, get_txt_name
from firsthop.evidence.model import Grant


@contextmanager
def serve_asgi_app(app, **options):
    """Run the ASGI application `app` in a thread, with uvicorn `options`, and yield its port."""
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", **options))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


class ExampleEnvironment(ExitStack):
    """A context manager that runs a sandbox, agents and an index in a temporary directory."""

    def __enter__(self):
        with ExitStack() as exit_stack:
            self.home = Path(exit_stack.enter_context(TemporaryDirectory()))
            self.sandbox = exit_stack.enter_context(Sandbox(self.home / "sandbox"))
            self.push(exit_stack.pop_all())
        return self

    @property
    def client_options(self):
        """The arguments that direct a firsthop client to the sandbox. A real deployment needs none."""
        return {"network": self.sandbox.network, "home": self.home}

    def serve_app(self, host_name, app):
        """Serve `app` at https://HOST_NAME, and return the httpx client options that connect to it."""
        certificate, key = self.sandbox.authority.write_certificate(host_name)
        port = self.enter_context(serve_asgi_app(app, ssl_certfile=certificate, ssl_keyfile=key))
        self.sandbox.add_route(host_name, port)

        async def redirect_to_loopback(request):
            request.extensions["sni_hostname"] = request.url.host
            request.url = request.url.copy_with(host="127.0.0.1", port=port)

        tls_context = ssl.create_default_context(cafile=self.sandbox.authority.file)
        return {"verify": tls_context, "trust_env": False, "event_hooks": {"request": [redirect_to_loopback]}}

    def start_index(self):
        """Start an index that admits listings without review. Call it after `serve_app`."""
        arguments = "--listing", "open", *self.sandbox.server_arguments
        self.index = self.enter_context(IndexProcess(self.home / "data", *arguments))

    def publish_listing(self, subject, target, target_type):
        """Prove the domain of `subject` with a TXT record, bind it to `target`, and list it."""
        with Publisher(self.index.url, PrivateKey.generate(), **self.client_options) as publisher:
            record = format_txt_record(Grant(publisher.did, self.index.url))
            self.sandbox.zone.put(get_txt_name(subject.partition("@")[2]), "TXT", record)
            publisher.publish(subject, target, target_type, list=True)
        with Searcher(self.index.url) as searcher:
            wait_for_listing(searcher, subject)
