"""Option types and option groups that several commands share."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from firsthop.cli.output import Output
from firsthop.core.errors import FileError
from firsthop.core.limits import DAY, HOUR, MINUTE
from firsthop.net.policy import NetworkPolicy

_SECONDS_PER_UNIT = {"": 1, "s": 1, "m": MINUTE, "h": HOUR, "d": DAY}


class Duration(click.ParamType[float]):
    """A duration such as `90s` or `7d`, converted to seconds. `none` converts to infinity."""

    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        text = str(value).strip().lower()
        if text == "none":
            return float("inf")
        match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) ?([smhd]?)", text)
        if not match:
            self.fail(f"{value!r} is not a duration such as 90s, 30m, 12h, 7d or none", param, ctx)
        return float(match[1]) * _SECONDS_PER_UNIT[match[2]]


type Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


class _ExistingFile(click.Path):
    """Marks its usage errors with a FileError cause, which selects the code of the problem document."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return super().convert(value, param, ctx)
        except click.BadParameter as error:
            raise error from FileError(error.message)


EXISTING_FILE = _ExistingFile(exists=True, dir_okay=False, path_type=Path)
NEW_PATH = click.Path(path_type=Path)


def option(*names: str, **attributes: Any) -> Decorator:
    """Return a `click.option` decorator that also reads the environment variable FIRSTHOP_<OPTION>."""
    long_name = next(name for name in names if name.startswith("--")).partition("/")[0]
    variable = "FIRSTHOP_" + long_name.removeprefix("--").upper().replace("-", "_")
    return click.option(*names, envvar=variable, **attributes)


def create_option_group(name: str, build: Callable[..., object], *options: Decorator) -> Decorator:
    """Return a decorator that adds `options` and passes `build(**values)` as the parameter `name`."""

    def add_options(command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def invoke_command(**values: Any) -> Any:
            group_value = build(**{option_name: values.pop(option_name) for option_name in option_names})
            return command(**values, **{name: group_value})

        existing_parameters = list(getattr(command, "__click_params__", []))
        invoke_command.__click_params__ = list(existing_parameters)  # type: ignore[attr-defined]
        for add_option in reversed(options):
            add_option(invoke_command)
        added_parameters = invoke_command.__click_params__[len(existing_parameters) :]  # type: ignore[attr-defined]
        option_names = [parameter.name for parameter in added_parameters]
        return invoke_command

    return add_options


output_options = create_option_group(
    "out", Output, option("--json", is_flag=True, help="Print one JSON document.")
)

NETWORK_OPTIONS = (
    option(
        "--allow-network",
        "allow_networks",
        multiple=True,
        metavar="CIDR",
        help="A private address range to allow connections to.",
    ),
    option("--ca-file", type=EXISTING_FILE, help="CA certificates to add to the system's."),
    option("--dns", metavar="HOST:PORT", help="The DNS resolver to use."),
    option("--dns-validates", is_flag=True, help="Trust the DNSSEC AD bit of the --dns resolver."),
    option(
        "--connect-to",
        multiple=True,
        metavar="HOST:PORT:HOST:PORT",
        help="Override a host and port, as in curl.",
    ),
    option("--proxy", metavar="URL", help="Tunnel https through http://[USER:PASSWORD@]HOST:PORT."),
    option("--no-proxy", multiple=True, metavar="HOST", help="A host or domain to reach without --proxy."),
    option("--unsafe-proxy-dns", is_flag=True, help="Let the proxy resolve names, with no address check."),
)
network_options = create_option_group("network", NetworkPolicy, *NETWORK_OPTIONS)
