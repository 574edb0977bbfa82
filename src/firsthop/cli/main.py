"""The `firsthop` command. Subcommand modules are imported lazily, so client commands load no server code."""

import io
import os
import sys
from collections.abc import Sequence

import click

from firsthop.cli.installation import import_command_module, print_version
from firsthop.cli.output import Output, is_json_requested
from firsthop.core.errors import FileError, MalformedRequest, Problem, Reason, Unavailable

# Section title -> command name -> (module that defines the click command, help summary).
_SECTIONS = {
    "Start here": {
        "demo": ("demo", "Run a demonstration on loopback, with no network."),
    },
    "Find and check": {
        "resolve": ("client.resolve", "Resolve an identity to a verified descriptor."),
        "search": ("client.search", "Find capabilities by what they do."),
        "inspect": ("client.inspect", "Identify and validate a descriptor."),
        "verify": ("client.verify", "Verify an index's signed catalogue."),
        "audit": ("client.audit", "Verify that an index's log is append-only."),
        "tlog-proof": ("client.tlog_proof", "Export and verify offline proofs of a change."),
        "check": ("client.check", "Test any index against the discovery draft."),
        "pins": ("client.pins", "List, accept and forget index keys."),
        "mcp": ("client.mcp", "Offer resolve, verify and search as MCP tools."),
    },
    "Publish": {
        "key": ("publisher.key", "Create, migrate or bar a publisher key."),
        "publish": ("publisher.bindings", "Bind an identity to its next hop."),
        "apply": ("publisher.apply", "Make the index match a manifest of bindings."),
        "export": ("publisher.export", "Write a manifest as ard.json or DNS records."),
        "status": ("publisher.status", "Show a key's bindings and their status."),
        "history": ("publisher.status", "List and prove a key's changes."),
        "renew": ("publisher.bindings", "Renew evidence that expires."),
        "recheck": ("publisher.recheck", "Have the index fetch a domain's proof now."),
        "suspend": ("publisher.bindings", "Suspend a binding."),
        "reactivate": ("publisher.bindings", "Reactivate a suspended binding."),
        "revoke": ("publisher.bindings", "Revoke a binding, within a second."),
        "erase": ("publisher.bindings", "Revoke a subject and remove its data."),
        "delegate": ("publisher.bindings", "Let another key publish a subject."),
        "undelegate": ("publisher.bindings", "Revoke a delegation."),
    },
    "Run an index": {
        "serve": ("operator.serve", "Run an index."),
        "catalogue": ("operator.catalogue", "Add, list, remove and export capabilities."),
        "bindings": ("operator.bindings", "Import, suspend and revoke bindings as the operator."),
        "listings": ("operator.listings", "Approve and reject publishers' listings."),
        "mirrors": ("operator.mirrors", "Mirror MCP registries."),
        "peers": ("operator.peers", "Federate with other indexes."),
        "token": ("operator.token", "Create and revoke operator credentials."),
        "rotate": ("operator.rotate", "Rotate the index's signing key."),
        "backup": ("operator.backup", "Copy a running index."),
        "restore": ("operator.backup", "Restore an index from a backup."),
        "move": ("operator.backup", "Move an index from SQLite to PostgreSQL."),
    },
}
COMMANDS = {name: entry for section in _SECTIONS.values() for name, entry in section.items()}


class _LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        members = vars(import_command_module(cmd_name, COMMANDS[cmd_name][0])).values()
        # A subcommand of a group in the same module may have the same name, and is defined later.
        return next(item for item in members if isinstance(item, click.Command) and item.name == cmd_name)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        try:
            return super().resolve_command(ctx, args)
        except click.NoSuchCommand as error:
            raise click.NoSuchCommand(error.command_name, possibilities=COMMANDS, ctx=ctx) from None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(10), text) for name, (_, text) in commands.items()])


@click.group(
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=print_version,
    help="Show the version and exit.",
)
def firsthop() -> None:
    """Find an agent or a capability, and check the answer.

    Every option also reads FIRSTHOP_<OPTION>. Exit status: 0 done, 1 refused or a negative answer,
    2 wrong usage, 3 could not be reached.

    \b
    Example:
      firsthop resolve orders@moon-bakery.example --index https://index.example
    """


def run_command(arguments: Sequence[str]) -> int:
    """Run one command line, print any error, and return the exit status."""
    out = Output(is_json_requested(arguments))
    try:
        return int(firsthop.main(list(arguments), "firsthop", standalone_mode=False) or 0)
    except Problem as problem:
        _print_error(out, problem)
        return 3 if isinstance(problem, Unavailable) else 1
    except click.ClickException as error:
        if out.json:
            error_type = FileError if isinstance(error.__cause__, FileError) else MalformedRequest
            _print_error(out, error_type(error.format_message(), reason=Reason.USAGE))
        else:
            error.show()
        return 2
    except click.Abort:
        out.print_message("Interrupted.")
        return 130
    except OSError as error:
        _print_error(
            out,
            FileError(f"{error.filename or 'file'}: {error.strerror or error}", reason=Reason.FILE),
        )
        return 1


def _print_error(out: Output, problem: Problem) -> None:
    if out.json:
        out.print_result(problem.document(), ())
    else:
        sys.stdout.flush()
        out.print_message(f"{problem.code}: " + problem.detail.replace("\n", "\n  "))


def main() -> None:
    """Entry point of the console script."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Results may contain characters that the terminal's encoding cannot represent.
        sys.stdout.reconfigure(errors="backslashreplace")
    status = run_command(sys.argv[1:])
    try:
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(status)
