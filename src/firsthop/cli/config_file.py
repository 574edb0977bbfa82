"""Reads index settings from `firsthop.toml` and from environment variables."""

import difflib
import os
import tomllib
from collections.abc import Container
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, TypedDict, get_type_hints

import click
import msgspec

from firsthop.core.errors import ConfigurationError
from firsthop.files import open_utf8_file
from firsthop.index.settings import ListingMode


class ConfigValues(TypedDict, total=False):
    """The type of each configurable setting, under its field name in `Settings` or `NetworkPolicy`."""

    data: Path
    database: str
    replica_database: str
    secret_file: Path
    public_url: str
    limits: tuple[str, ...]
    allow_networks: tuple[str, ...]
    ca_file: Path
    dns: str
    dns_validates: bool
    connect_to: tuple[str, ...]
    proxy: str
    no_proxy: tuple[str, ...]
    unsafe_proxy_dns: bool
    host: str
    port: Annotated[int, msgspec.Meta(ge=0, le=65535)]
    workers: Annotated[int, msgspec.Meta(ge=1, le=256)]
    name: str
    tls_cert: Path
    tls_key: Path
    trusted_proxies: tuple[str, ...]
    resolution: bool
    catalogue: bool
    resolve_token: str
    catalogue_token: str
    peer_tokens: tuple[str, ...]
    peers: tuple[str, ...]
    open_admission: bool
    proof_networks: tuple[str, ...]
    listing: ListingMode
    listing_networks: tuple[str, ...]
    search_model: str
    smtp: str
    mail_from: str
    oidc_issuers: tuple[str, ...]
    oidc_environments: tuple[str, ...]
    spiffe_bundles: tuple[str, ...]
    witnesses: tuple[str, ...]


_TYPES = get_type_hints(ConfigValues, include_extras=True)
_REPEATABLE = tuple[str, ...]
_IRREGULAR_KEYS = {
    "witnesses": "witness",
    "trusted_proxies": "trusted-proxy",
    "proof_networks": "allow-proof-network",
    "listing_networks": "allow-listing-network",
}


def _get_key(name: str) -> str:
    """Return the key of a setting, which is its flag name. A repeatable flag has a singular name."""
    singular = name.removesuffix("s") if _TYPES[name] == _REPEATABLE else name
    return _IRREGULAR_KEYS.get(name, singular.replace("_", "-"))


SETTING_NAMES_BY_KEY = {_get_key(name): name for name in _TYPES}


def read_config_file(path: Path) -> dict[str, Any]:
    """Return the `ConfigValues` in the TOML file at `path`. Relative paths are relative to the file.

    Keys are case-insensitive, may use `_` for `-`, and may end in a plural `s`.

    Raises:
        ConfigurationError: The file is not TOML, or has an unknown key or an invalid value.
    """
    with open_utf8_file(path) as file:
        try:
            document = tomllib.loads(file.read())
        except tomllib.TOMLDecodeError as error:
            raise ConfigurationError(f"{path} is not TOML: {error}") from None
    values: dict[str, Any] = {}
    for raw_key, value in document.items():
        key = raw_key.strip().lower().replace("_", "-")
        name = SETTING_NAMES_BY_KEY.get(key) or SETTING_NAMES_BY_KEY.get(key.removesuffix("s"))
        if name is None:
            matches = difflib.get_close_matches(key, SETTING_NAMES_BY_KEY, 1)
            suggestion = f"; did you mean {matches[0]!r}?" if matches else ""
            raise ConfigurationError(f"{path}: no setting {raw_key!r}{suggestion}")
        try:
            values[name] = _convert_value(name, value, path.parent)
        except (ValueError, click.BadParameter) as error:
            raise ConfigurationError(f"{path}: invalid value for {raw_key}: {error}") from None
    return values


def read_environment(excluded_names: Container[str]) -> dict[str, Any]:
    """Return the `ConfigValues` in FIRSTHOP_* variables, except for the settings in `excluded_names`."""
    values = {}
    for key, name in SETTING_NAMES_BY_KEY.items():
        text = os.environ.get("FIRSTHOP_" + key.upper().replace("-", "_"))
        if text and name not in excluded_names:
            # Only commands that have the flag reject an invalid value. Kubernetes sets FIRSTHOP_PORT
            # to a tcp:// URL if a service is named firsthop, and that must not break other commands.
            with suppress(ValueError, click.BadParameter):
                value = text.split() if _TYPES[name] == _REPEATABLE else text
                values[name] = _convert_value(name, value, Path())
    return values


def _convert_value(name: str, value: object, base_directory: Path) -> Any:
    value_type = _TYPES[name]
    if value_type == _REPEATABLE:
        if isinstance(value, dict):
            return tuple(f"{key}={item}" for key, item in value.items())
        return tuple(map(str, value if isinstance(value, list) else [value]))
    if isinstance(value, list | dict):
        raise ValueError("it takes one value")
    if value_type is Path:
        return base_directory / Path(msgspec.convert(value, str)).expanduser()
    if name == "search_model" and value and (base_directory / str(value)).is_dir():
        return str(base_directory / str(value))
    if value_type is bool:
        return click.BOOL(str(value))
    return msgspec.convert(str(value), value_type, strict=False)
