"""The reference pages list every command, public name, route and limit, and every link target exists."""

import inspect
import re
from itertools import product

import click
import pytest

import firsthop
from firsthop.cli.main import COMMANDS
from firsthop.cli.main import firsthop as command_line
from firsthop.core.limits import DAY, DEFAULT_LIMITS, HOUR, KB, MB, MINUTE
from firsthop.web.app import create_routes
from firsthop.web.services import WebServices
from tests.support.system import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
UNITS = {"": 1, "s": 1, "min": MINUTE, "h": HOUR, "d": DAY, "KB": KB, "MB": MB}


def read_page(name):
    return (ROOT / "docs" / name).read_text()


def iterate_commands(command=command_line, path=()):
    yield pytest.param(command, id=" ".join(path) or "firsthop")
    for name in command.list_commands(None) if isinstance(command, click.Group) else ():
        yield from iterate_commands(command.get_command(None, name), (*path, name))


def test_limits_table_matches_defaults():
    rows = re.findall(r"^\| `(\w+)` \| ([\d,]+) ?(\w*) \|", read_page("limits.md"), re.M)
    documented = {name: int(number.replace(",", "")) * UNITS[unit] for name, number, unit in rows}
    assert documented == {name: getattr(DEFAULT_LIMITS, name) for name in DEFAULT_LIMITS.__struct_fields__}


def test_every_command_is_listed():
    assert [name for name in COMMANDS if f"`{name}`" not in read_page("cli.md")] == []


def test_every_public_name_is_listed_and_can_be_imported():
    assert [name for name in firsthop.__all__ if not re.search(rf"\b{name}\b", read_page("python.md"))] == []
    assert [getattr(firsthop, name).__name__ for name in firsthop.__all__] == firsthop.__all__


def test_every_documented_method_and_argument_exists():
    page = read_page("python.md")
    classes = re.findall(r"^\| `(\w+)\([^)]*\)` \| (`.*`) \| \[", page, re.M)
    assert len(classes) >= 5
    for class_name, methods in classes:
        for prefix, name in product(("", "Async"), re.findall(r"`(\w+)`", methods)):
            client_type = getattr(firsthop, prefix + class_name)
            # CatalogueReader binds some methods in its constructor.
            assert callable(getattr(client_type() if "Catalogue" in class_name else client_type, name))
    for class_name, section in re.findall(r"^## (\w+)\n(.*?)(?=^## |\Z)", page, re.M | re.S):
        if class_name in firsthop.__all__:
            for name, arguments in re.findall(r"`(\w+)\(([^)]*)\)`", section):
                parameters = inspect.signature(getattr(getattr(firsthop, class_name), name)).parameters
                assert set(re.findall(r"(?<![=\w\"])[a-z_]+", arguments)) <= set(parameters), name


def test_every_documented_name_occurs_in_the_package():
    source = "".join(path.read_text() for path in ROOT.glob("src/firsthop/**/*.py"))
    spans = re.findall(r"`([^`\n]+)`", read_page("python.md"))
    assert set(re.findall(r"\w+", " ".join(spans))) - set(re.findall(r"\w+", source)) == set()


async def test_every_api_path_is_listed(index):
    paths = {route.path.replace(":path", "") for route in create_routes(WebServices(index)) if route.summary}
    assert [path for path in paths if f"{path}`" not in read_page("http.md")] == []


@pytest.mark.parametrize("command", list(iterate_commands()))
def test_each_command_has_example_and_environment_variables(command):
    assert re.search(r"Examples?:\n +\S*.*firsthop ", command.help)
    options = [
        parameter
        for parameter in command.params
        if isinstance(parameter, click.Option) and parameter.name != "version"
    ]
    assert [option.name for option in options if not option.envvar] == []


@pytest.mark.parametrize("source", PAGES, ids=lambda source: source.stem)
def test_link_targets_exist(source):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", source.read_text()):
        target = source.parent / path if path else source
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings]
