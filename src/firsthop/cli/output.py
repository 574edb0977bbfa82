"""Terminal and JSON output of commands."""

import functools
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import click
import msgspec

_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

GITHUB_PAGES_HINT = (
    "GitHub Pages omits .well-known by default: add a .nojekyll file or, with "
    "actions/upload-pages-artifact, set include-hidden-files: true."
)


def escape_control_characters(text: str) -> str:
    """Escape terminal control codes, bidirectional overrides and lone surrogates in untrusted `text`."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


class Output:
    """Writes results to stdout, as text or as one JSON document, and all other messages to stderr."""

    def __init__(self, json: bool) -> None:
        self.json = json

    def print_result(self, document: object, text: str | Iterable[str]) -> None:
        """Print `document` in JSON mode, and otherwise `text`, which is a string or an iterable of lines."""
        if self.json:
            click.echo(msgspec.json.format(msgspec.json.encode(document, enc_hook=str), indent=2).decode())
        else:
            for line in [text] if isinstance(text, str) else text:
                sys.stdout.write(escape_control_characters(line) + "\n")

    def print_message(self, text: str) -> None:
        """Print `text` to stderr."""
        click.echo(escape_control_characters(text), err=True)

    @contextmanager
    def show_progress(
        self, description: str, total: float | None = None
    ) -> Iterator[Callable[[float], None]]:
        """Yield a callback that advances a progress bar. The bar is drawn only if stderr is a terminal."""
        if not sys.stderr.isatty():
            yield lambda _: None
            return
        from rich.console import Console
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), transient=True) as bar:
            yield functools.partial(bar.advance, bar.add_task(description, total=total))


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    """Return aligned lines without borders or wrapping, so that values can be copied and grepped."""
    cells = [list(header), *([" ".join(str(cell).split()) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths, strict=False)).rstrip() for row in cells]


def is_json_requested(arguments: Sequence[str]) -> bool:
    """Return whether to report errors as JSON. An error can occur before click parses the options."""
    return "--json" in arguments or os.environ.get("FIRSTHOP_JSON", "").lower() in ("1", "true", "yes", "on")
