"""Tells the two distributions apart: `firsthop`, and `firsthop-client`, which omits the server's modules."""

from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import click

from firsthop.core.errors import MissingDependency, Reason
from firsthop.version import __version__


def import_command_module(command_name: str, module_name: str) -> ModuleType:
    """Import `firsthop.cli.<module_name>`, which defines `command_name`.

    Raises MissingDependency if this distribution omits the module.
    """
    if find_spec(f"firsthop.cli.{module_name.partition('.')[0]}") is None:
        raise MissingDependency(
            f"`firsthop {command_name}` needs the full distribution, and only firsthop-client is installed. "
            "In the root of a firsthop checkout, run: pip uninstall firsthop-client && pip install .",
            reason=Reason.MISSING_EXTRA,
        )
    return import_module(f"firsthop.cli.{module_name}")


def print_version(context: click.Context, _: click.Parameter, is_requested: bool) -> None:
    """Callback of --version: print the version, warn if both distributions are installed, and exit."""
    if not is_requested or context.resilient_parsing:
        return
    from importlib.metadata import distributions

    click.echo(f"firsthop, version {__version__}")
    if all(list(distributions(name=name)) for name in ("firsthop", "firsthop-client")):
        click.echo(
            "firsthop and firsthop-client are both installed, and share their files. After you uninstall "
            "one, restore the other with: pip install --force-reinstall --no-deps PATH_OR_URL",
            err=True,
        )
    context.exit()
