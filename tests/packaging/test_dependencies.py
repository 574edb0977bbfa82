"""The declared dependencies of both distributions agree with each other and with the code's imports."""

import ast
import sys
import tomllib
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.system import ROOT

PACKAGE_DIRECTORY = ROOT / "src" / "firsthop"
FULL_CONFIG = tomllib.loads((ROOT / "pyproject.toml").read_text())
CLIENT_CONFIG = tomllib.loads((ROOT / "packages" / "client" / "pyproject.toml").read_text())
SERVER_PATHS = [
    PACKAGE_DIRECTORY / path
    for path in CLIENT_CONFIG["tool"]["hatch"]["build"]["hooks"]["custom"]["server-paths"]
]
SOURCE_FILES = sorted(PACKAGE_DIRECTORY.rglob("*.py"))
CLIENT_FILES = [path for path in SOURCE_FILES if not any(map(path.is_relative_to, SERVER_PATHS))]


def list_requirements(config):
    """Return the requirement strings of `config`, with every extra but `dev`."""
    project = config["project"]
    extras = [
        requirements for name, requirements in project["optional-dependencies"].items() if name != "dev"
    ]
    return set(project["dependencies"]).union(*extras)


def list_declared_distributions(config):
    return {canonicalize_name(Requirement(requirement).name) for requirement in list_requirements(config)}


def list_imported_modules(source_files):
    modules = set()
    for node in (node for path in source_files for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            modules.update(f"{node.module}.{alias.name}" for alias in node.names)
    return modules


def list_imported_distributions(source_files):
    packages = {module.partition(".")[0] for module in list_imported_modules(source_files)}
    distributions = packages_distributions()
    # A library of an extra may be absent from this environment.
    return {
        canonicalize_name(distributions.get(package, [package])[0])
        for package in packages - sys.stdlib_module_names - {"firsthop"}
    }


def test_full_distribution_declares_every_import():
    assert list_imported_distributions(SOURCE_FILES) - list_declared_distributions(FULL_CONFIG) == set()


def test_client_declares_exactly_its_imports():
    # Only operator commands draw a progress bar, and the function that does imports rich itself.
    assert list_imported_distributions(CLIENT_FILES) - {"rich"} == list_declared_distributions(CLIENT_CONFIG)


def test_client_requirements_are_those_of_the_full_distribution():
    assert list_requirements(CLIENT_CONFIG) - list_requirements(FULL_CONFIG) == set()


@pytest.mark.parametrize("key", ["requires-python", "scripts", "license"])
def test_both_distributions_have_the_same_metadata(key):
    assert CLIENT_CONFIG["project"][key] == FULL_CONFIG["project"][key]


def test_neither_distribution_requires_the_other():
    declared = list_declared_distributions(FULL_CONFIG) | list_declared_distributions(CLIENT_CONFIG)
    assert not declared & {"firsthop", "firsthop-client"}


def test_client_files_import_no_server_module():
    assert [path for path in SERVER_PATHS if not path.exists()] == []
    module_paths = {ROOT / "src" / module.replace(".", "/") for module in list_imported_modules(CLIENT_FILES)}
    server_prefixes = [path.with_suffix("") for path in SERVER_PATHS]
    assert [path for path in module_paths if any(map(path.is_relative_to, server_prefixes))] == []


def test_constraints_pin_every_dependency_within_its_specifier():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = dict(line.split("==") for line in lines if line and not line.startswith("#"))
    for requirement in map(Requirement, FULL_CONFIG["project"]["dependencies"]):
        assert pins[canonicalize_name(requirement.name)] in requirement.specifier, requirement
