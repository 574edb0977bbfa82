"""docs/conformance.md must refer to existing tests."""

import re

from tests.support.system import ROOT


def test_every_requirement_names_tests_that_exist():
    sources = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    defined_tests = set(re.findall(r"def (test_\w+)", sources))
    lines = (ROOT / "docs" / "conformance.md").read_text().splitlines()
    rows = [line for line in lines if line.startswith("| ") and not line.endswith("| Tests |")]
    assert rows
    for row in rows:
        referenced_tests = set(re.findall(r"`(test_\w+)`", row))
        assert referenced_tests and referenced_tests <= defined_tests, row
