"""The `firsthop serve` command."""

import sys

import click

from firsthop.cli.config import server_options
from firsthop.cli.options import output_options
from firsthop.cli.output import Output
from firsthop.index.context import Index
from firsthop.index.settings import Settings
from firsthop.web import server


@click.command("serve")
@server_options
@output_options
def serve_index(settings: Settings, out: Output) -> None:
    """Run an index. It needs no configuration: a key and a SQLite database are created at first start.

    \b
    Example:
      firsthop serve --data ./index
      firsthop serve --data ./index --public-url https://index.example --trusted-proxy 127.0.0.1
    """
    if bool(settings.tls_cert) != bool(settings.tls_key):
        raise click.UsageError("--tls-cert and --tls-key must be given together")

    def print_startup_message(index: Index) -> None:
        url, key, listening = (
            index.identity.url,
            index.identity.keys[0].public.base64,
            index.settings.listen_url,
        )
        out.print_result(
            {"url": url, "listening": listening, "key": key},
            [f"firsthop is at {url}" + (f", listening on {listening}" * (url != listening)), f"Key: {key}"],
        )
        sys.stdout.flush()

    server.run_server(settings, print_startup_message)
