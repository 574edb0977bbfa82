"""The `firsthop token` commands."""

import click

from firsthop.cli.config import index_options, run_with_services
from firsthop.cli.options import option, output_options
from firsthop.cli.output import Output, format_table
from firsthop.core.formatting import format_time
from firsthop.index.settings import Settings
from firsthop.store.token_store import Scope


@click.group("token")
def manage_tokens() -> None:
    """Manage tokens for the console, the admin API and lookups.

    \b
    Example:
      firsthop token new laptop --data /var/lib/firsthop
    """


@manage_tokens.command("new")
@click.argument("name", default="operator")
@option(
    "--scope",
    type=click.Choice(["operator", "source", "lookup"]),
    help="operator: the console and admin API. source: one source's entries. lookup: lookups, with "
    "a separate rate limit.  [default: operator, or source with --source]",
)
@option("--source", metavar="NAME", help="The source whose entries the token may change.  [default: NAME]")
@index_options
@output_options
def create_token(name: str, scope: Scope | None, source: str | None, settings: Settings, out: Output) -> None:
    """Create a token and print it. It cannot be shown again.

    \b
    Example:
      firsthop token new laptop
      firsthop token new ci --source billing
      firsthop token new fleet --scope lookup
    """
    scope = scope or ("operator" if source is None else "source")
    if source is not None and scope != "source":
        raise click.UsageError(f"--source excludes --scope {scope}")
    secret = run_with_services(
        settings, lambda services: services.operator_tokens.create_token(name, scope, source)
    )
    out.print_result({"name": name, "token": secret, "scope": scope}, secret)


@manage_tokens.command("list")
@index_options
@output_options
def list_tokens(settings: Settings, out: Output) -> None:
    """List the name and scope of each token.

    \b
    Example:
      firsthop token list
    """
    tokens = run_with_services(settings, lambda services: services.operator_tokens.list_tokens())
    documents = [
        {"name": token.name, "createdAt": format_time(token.created_at), "scope": token.scope}
        | ({"source": token.source} if token.source else {})
        for token in tokens
    ]
    rows = [(token.name, format_time(token.created_at), token.scope, token.source or "") for token in tokens]
    out.print_result({"tokens": documents}, format_table(("NAME", "CREATED", "SCOPE", "SOURCE"), rows))


@manage_tokens.command("remove")
@click.argument("name")
@index_options
@output_options
def remove_token(name: str, settings: Settings, out: Output) -> None:
    """Revoke a token, and sign out its console sessions.

    \b
    Example:
      firsthop token remove laptop
    """
    run_with_services(settings, lambda services: services.operator_tokens.remove_token(name))
    out.print_result({"removed": name}, f"Removed {name}.")
