"""The `demo` command."""

import io
import shlex
import signal
import sys
import tempfile
import textwrap
import time
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import click

from firsthop.cli.main import run_command
from firsthop.cli.options import option, output_options
from firsthop.cli.output import Output
from firsthop.core.errors import Problem
from firsthop.demo.environment import DemoEnvironment, open_environment
from firsthop.demo.tour import run_tour

_EXAMPLE_COMMANDS = (
    "resolve billing@acme.example --explain",
    'search "when is high water in Bergen?"',
    "status --key bakery.key",
    "check $FIRSTHOP_INDEX",
    "token new    # to sign in at /console",
)


class _TerminalPresenter:
    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self.steps: list[dict[str, Any]] = []

    def print_heading(self, title: str) -> None:
        self._print_styled(f"\n━━ {title}", bold=True, fg="cyan")

    def print_text(self, text: str) -> None:
        self._print_styled(f"\n{text}")

    def run_command(self, *arguments: str, expect: int = 0, show: bool = True) -> str:
        command, out, err = shlex.join(["firsthop", *arguments]), io.StringIO(), io.StringIO()
        with redirect_stdout(out), redirect_stderr(err):
            status = run_command(arguments)
        output_text = (out.getvalue() + err.getvalue()).rstrip()
        if status == 130:
            raise click.Abort
        if status != expect:
            raise Problem(f"`{command}` exited with {status}, not {expect}:\n{output_text}")
        if show:
            self.steps.append({"command": command, "status": status, "output": output_text})
            self._print_styled(f"\n$ {command}", bold=True)
            self._print_styled(textwrap.indent(output_text, "  "), fg="yellow" if status else None)
        return out.getvalue()

    def _print_styled(self, text: str, **style: Any) -> None:
        if not self._quiet:
            click.secho(text, **style)


@click.command("demo")
@option("--keep", is_flag=True, help="Leave it running, and print commands to try.")
@output_options
def run_demo(keep: bool, out: Output) -> None:
    """Take a tour on loopback, with real TLS, DNS and mail. It needs no network and no root.

    \b
    Example:
      firsthop demo --keep
    """
    presenter = _TerminalPresenter(quiet=out.json)
    out.print_message("Starting three indexes, a web host, DNS and mail on loopback…")
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(signal_number, signal.default_int_handler)  # so that the servers stop with us
    with (
        tempfile.TemporaryDirectory(prefix="firsthop-demo-") as directory,
        open_environment(Path(directory)) as environment,
    ):
        run_tour(environment, presenter)
        document = {"steps": presenter.steps} | (
            {"environment": environment.variables, "folder": directory} if keep else {}
        )
        out.print_result(
            document,
            _format_instructions(environment)
            if keep
            else "\nThat was all real. To play on: firsthop demo --keep",
        )
        sys.stdout.flush()
        with suppress(KeyboardInterrupt):
            while keep:
                time.sleep(3600)


def _format_instructions(environment: DemoEnvironment) -> list[str]:
    return [
        f"\nStill running. The pages are at {environment.urls['index']}, under the demo's own certificate.",
        "In another terminal:\n",
        f"  . {shlex.quote(str(environment.write_shell_file()))}",
        *(f"  firsthop {command}" for command in _EXAMPLE_COMMANDS),
        "\nCtrl-C stops it, and removes its directory.",
    ]
