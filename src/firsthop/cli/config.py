"""The options of the operator commands, and their conversion to `Settings` and an open `Index`."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any

import click
import msgspec
from click.core import ParameterSource

from firsthop.cli.config_file import read_config_file, read_environment
from firsthop.cli.database_errors import translate_database_errors
from firsthop.cli.options import (
    EXISTING_FILE,
    NETWORK_OPTIONS,
    NEW_PATH,
    Decorator,
    create_option_group,
    option,
)
from firsthop.core.errors import FileError
from firsthop.core.limits import Limits, reject_renamed_limits
from firsthop.core.urls import normalize_index_url
from firsthop.index.context import Index
from firsthop.index.data_directory import open_data_directory, read_database_url
from firsthop.index.services import Services
from firsthop.index.settings import DEFAULT_PORT, Settings
from firsthop.net.policy import NetworkPolicy

CONFIG_FILE = "firsthop.toml"
_DEFAULT_DATA_DIRECTORY = Path("firsthop-data")


def _parse_limits(assignments: Iterable[str]) -> Limits:
    """Parse NAME=N strings. A later assignment overrides an earlier one."""
    parts = (assignment.partition("=") for assignment in assignments)
    values = {name.strip().lower().replace("-", "_"): value.strip() for name, _, value in parts}
    reject_renamed_limits(values)
    try:
        limits = msgspec.convert(values, Limits, strict=False)
    except msgspec.ValidationError as error:
        raise click.BadParameter(f"{error} (docs/limits.md lists them)", param_hint="--limit") from None
    for name in values:
        if not getattr(limits, name) > 0:
            raise click.BadParameter(f"{name} must be above zero", param_hint="--limit")
    return limits


def _create_settings(*, config: Path | None, limits: tuple[str, ...], **options: Any) -> Settings:
    """Merge flags, environment variables, the configuration file and defaults, in that order of precedence.

    A setting for which the command has no flag still comes from the environment or the file.
    """
    context = click.get_current_context()
    path = config or (options["data"] or _DEFAULT_DATA_DIRECTORY) / CONFIG_FILE
    file_values = read_config_file(path) if path.exists() else {}
    file_limits = file_values.pop("limits", ())
    explicit_options = {
        name: value
        for name, value in options.items()
        if context.get_parameter_source(name) is not ParameterSource.DEFAULT
    }
    environment_values = read_environment(excluded_names={*options, "limits"})
    values: dict[str, Any] = {"data": _DEFAULT_DATA_DIRECTORY}
    values |= file_values | environment_values | explicit_options
    values["database"] = values.get("database") or read_database_url(values["data"])
    for name in ("ca_file", "tls_cert", "tls_key"):
        if name in options and name in values and not values[name].exists():
            raise FileError(f"{path}: {name.replace('_', '-')} names a missing file, {values[name]}")
    network_values = {name: values.pop(name) for name in NetworkPolicy.__struct_fields__ if name in values}
    settings = Settings(
        network=NetworkPolicy(**network_values), limits=_parse_limits((*file_limits, *limits)), **values
    )
    if settings.database and not settings.database.startswith(("postgresql://", "postgres://")):
        raise click.BadParameter("it must start with postgresql://", param_hint="--database")
    for peer in settings.peers:
        normalize_index_url(peer)  # Validation only: a bare domain is resolved through DNS later.
    return settings


_DATA_OPTIONS = (
    option(
        "--data",
        type=click.Path(file_okay=False, path_type=Path),
        help="The data directory.  [default: firsthop-data]",
    ),
    option(
        "--config",
        type=EXISTING_FILE,
        help=f"A TOML file of these options.  [default: DATA/{CONFIG_FILE}]",
    ),
    option(
        "--database", metavar="URL", help="postgresql://…, instead of SQLite. The data directory records it."
    ),
    option(
        "--secret-file",
        type=NEW_PATH,
        help="Encrypts the signing keys; shared by nodes.  [default: DATA/index.key]",
    ),
    option("--public-url", metavar="URL", help="The URL that clients use. It is stored in the database."),
    option(
        "--limit", "limits", multiple=True, metavar="NAME=N", help="Override a limit from docs/limits.md."
    ),
    *NETWORK_OPTIONS,
)
_SERVER_OPTIONS = (
    option("--host", default="127.0.0.1", show_default=True, help="The address to listen on."),
    option("--port", type=click.IntRange(0, 65535), default=DEFAULT_PORT, show_default=True),
    option("--workers", type=click.IntRange(1, 256), default=1, show_default=True),
    option(
        "--replica-database",
        metavar="URL",
        help="A PostgreSQL streaming standby of --database, from which lookups are read.",
    ),
    option("--name", default="firsthop index", help="A label for the discovery document."),
    option("--tls-cert", type=EXISTING_FILE, help="Serve TLS with this certificate chain."),
    option("--tls-key", type=EXISTING_FILE, help="The certificate's private key."),
    option(
        "--trusted-proxy",
        "trusted_proxies",
        multiple=True,
        metavar="CIDR",
        help="A proxy whose X-Forwarded-For is trusted.",
    ),
    option("--resolution/--no-resolution", default=True, help="Serve the resolution plane."),
    option("--catalogue/--no-catalogue", default=True, help="Serve the catalogue plane."),
    option("--resolve-token", metavar="TOKEN", help="Make the index private: lookups need this token."),
    option(
        "--catalogue-token", metavar="TOKEN", help="Make the catalogue private: reading it needs this token."
    ),
    option(
        "--peer-token",
        "peer_tokens",
        multiple=True,
        metavar="URL=TOKEN",
        help="The catalogue token of a private peer.",
    ),
    option("--peer", "peers", multiple=True, metavar="URL", help="An index to admit and crawl."),
    option("--open-admission", is_flag=True, help="Let other indexes propose themselves as pending peers."),
    option(
        "--allow-proof-network",
        "proof_networks",
        multiple=True,
        metavar="CIDR",
        help="A private address range from which proofs may be fetched.",
    ),
    option(
        "--listing",
        type=click.Choice(["review", "open", "closed"]),
        default="review",
        show_default=True,
        help="Queue publishers' listings for approval, admit those of domains and platforms, or refuse them.",
    ),
    option(
        "--allow-listing-network",
        "listing_networks",
        multiple=True,
        metavar="CIDR",
        help="A private address range from which listed descriptors may be fetched.",
    ),
    option(
        "--search-model",
        metavar="NAME|DIRECTORY",
        help="An ONNX sentence encoder that improves search, such as Xenova/all-MiniLM-L6-v2.",
    ),
    option("--smtp", metavar="URL", help="smtp://user:password@host:587 (STARTTLS) or smtps://…"),
    option("--mail-from", metavar="ADDRESS", help="The sender of mailed codes."),
    option(
        "--oidc-issuer",
        "oidc_issuers",
        multiple=True,
        metavar="PLATFORM=URL",
        help="An issuer for platform subjects. GitHub Actions is built in.",
    ),
    option(
        "--oidc-environment",
        "oidc_environments",
        multiple=True,
        metavar="NAME",
        help="A deployment environment that may publish, in addition to the default branch.",
    ),
    option(
        "--witness",
        "witnesses",
        multiple=True,
        metavar="URL=VKEY",
        help="A tlog-witness that cosigns the log's checkpoints.",
    ),
    option(
        "--spiffe-bundle",
        "spiffe_bundles",
        multiple=True,
        metavar="DOMAIN=FILE",
        help="The trust bundle of a SPIFFE trust domain.",
    ),
)


def _create_settings_group(*options: Decorator) -> Decorator:
    add_options = create_option_group("settings", _create_settings, *options)

    def decorate_command(command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def invoke_command(**values: Any) -> Any:
            with translate_database_errors(values["settings"]):
                return command(**values)

        return add_options(invoke_command)

    return decorate_command


index_options = _create_settings_group(*_DATA_OPTIONS)
server_options = _create_settings_group(*_DATA_OPTIONS, *_SERVER_OPTIONS)


def run_with_services[T](
    settings: Settings, function: Callable[[Services], Awaitable[T]], *, create: bool = False
) -> T:
    """Open the index as `open_index` does, return the result of `function(index)`, and close the index."""

    async def call_function() -> T:
        services = Services(open_index(settings, create=create))
        try:
            return await function(services)
        finally:
            await services.aclose()

    return asyncio.run(call_function())


def format_creation_notice(settings: Settings) -> str:
    """Return the sentence that tells the operator where an index was created."""
    return f"Created an index in {settings.data}, on {'PostgreSQL' if settings.database else 'SQLite'}."


def open_index(settings: Settings, *, create: bool = False) -> Index:
    """Open the index as `open_data_directory` does, and print a notice if that created it."""
    index = open_data_directory(settings, create=create)
    if index.was_created:
        click.echo(format_creation_notice(settings), err=True)
    if settings.public_url:
        index.update_public_url(listening=False)
    return index
